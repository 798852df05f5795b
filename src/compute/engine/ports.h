// The checks of what goes into a model and what comes out, which are the same for every engine.
#ifndef FERRY_COMPUTE_ENGINE_PORTS_H
#define FERRY_COMPUTE_ENGINE_PORTS_H

#include "compute/engine/onnx/describe.h"

// In both, `*out_changed` starts as NULL and stays so if the tuple will do as it is. Otherwise it
// is what to use instead, and the caller's on failure too.

// Makes tensors of numbers, strings and lists of them, and copies what a peer could still change.
ferry_status ferry_model_prepare_inputs(const ferry_onnx_ports *ports, const ferry_value *inputs,
                                        ferry_value **out_changed, ferry_error *error);

// Copies the tensors among an engine's `outputs`, which may be NULL, that are not their own.
ferry_status ferry_model_accept_outputs(const ferry_onnx_ports *ports, const ferry_value *inputs,
                                        const ferry_value *outputs, ferry_value **out_changed,
                                        ferry_error *error);

#endif
