// Between our values and ONNX Runtime's. Both are for inside `ferry_ort_enter`.
#ifndef FERRY_COMPUTE_ENGINE_ORT_VALUES_H
#define FERRY_COMPUTE_ENGINE_ORT_VALUES_H

#include "compute/engine/ort/runtime.h"
#include "ferry/value.h"

// `value` is no None, and was prepared for `type` (onnx/describe.h). `*out_value` may point into
// it, and is the caller's to release on failure too.
ferry_status ferry_ort_value_create(const ferry_value *value, const ferry_value *type,
                                    OrtValue **out_value, ferry_error *error);

// A large tensor stays where it is: `*value` is then taken over, and set to NULL.
ferry_status ferry_ort_value_take(OrtValue **value, ferry_value **out_value, ferry_error *error);

#endif
