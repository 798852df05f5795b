// A model's inputs and outputs, and their types.
//
// A type is a value:
//
//     a spec        a tensor
//     an int        a tensor of that dtype, whose rank is not given
//     [T]           a sequence of T
//     {"": T}       a map from strings to T, and {0: T} one from ints
//     (T,)          an optional T
//     None          an output whose type is not given
#ifndef FERRY_COMPUTE_ENGINE_ONNX_DESCRIBE_H
#define FERRY_COMPUTE_ENGINE_ONNX_DESCRIBE_H

#include "compute/engine/onnx/onnx.h"
#include "value/node.h"

// Maps from name to type, in the graph's order. Zeroed memory can be cleared.
typedef struct ferry_onnx_ports {
    ferry_value *inputs;
    ferry_value *defaults; // The inputs that have an initializer, which a run may replace.
    ferry_value *outputs;
    bool has_external_data;
} ferry_onnx_ports;

// Checks a model, and reads its ports. `path` may be NULL, and only names the model in messages.
// On FERRY_OK the caller clears `*out_ports`.
ferry_status ferry_onnx_describe(const char *path, ferry_proto_span model,
                                 ferry_onnx_ports *out_ports, ferry_error *error);
void ferry_onnx_ports_clear(ferry_onnx_ports *ports);

// One of those maps with no names on its axes, and None for each type that is no spec. NULL when
// memory runs out.
ferry_value *ferry_onnx_specs_of(const ferry_value *types);

// The dtype of a tensor's type. FERRY_DTYPE_COUNT for any other.
static inline ferry_dtype ferry_onnx_type_dtype(const ferry_value *type) {
    return type->kind == FERRY_KIND_INT ? (ferry_dtype)type->integer : ferry_tensor_dtype(type);
}

static inline bool ferry_onnx_type_is_optional(const ferry_value *type) {
    return type->kind == FERRY_KIND_TUPLE;
}

#endif
