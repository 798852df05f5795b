// An engine that needs no ONNX Runtime, and computations for it. Nothing here asserts.
#ifndef FERRY_TESTS_COMPUTATIONS_H
#define FERRY_TESTS_COMPUTATIONS_H

#include <ferry/ferry.h>

// What the mock engine makes of any graph: its first int32 input, plus its second or else one.
ferry_status mock_add(const ferry_value *inputs, ferry_value **out_outputs, ferry_error *error);

// An engine that does no more than that, and needs no context.
extern const ferry_engine_ops mock_engine;

// These return new values, or NULL when memory runs out, and take over their value arguments.

ferry_value *scalar_create(int32_t number);
ferry_value *scalar_spec_create(void);

// The bytes of a graph from `spec` to `spec`. Each `variant` has other bytes.
ferry_value *graph_create(ferry_value *spec, int variant);

// NULL `inputs` and `outputs` are None.
ferry_value *step_create(const char *kind, ferry_value *operand, ferry_value *inputs,
                         ferry_value *outputs);

// One parameter is named "x". NULL `result` is None.
ferry_value *computation_create(ferry_value *signature, ferry_value *steps, ferry_value *result);

// x + 1, for an `x` that fits `spec`.
ferry_value *increment_create(ferry_value *spec, int variant);

#endif
