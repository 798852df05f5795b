// The words in which ops are lowered to ONNX nodes.
//
// Engines have kernels for few dtypes, so ops compute in float32, float64, int32 or int64, and
// their results are narrowed again. For ints that wraps as NumPy does, and NumPy itself computes
// float16 in float32.
#ifndef FERRY_COMPUTE_GRAPH_EMIT_H
#define FERRY_COMPUTE_GRAPH_EMIT_H

#include "compute/graph/op.h"
#include "value/number.h"

// A node whose result has its first input's dtype, and one whose result is bool. Both need a
// variable named `onnx`.
#define NODE(type, ...) emit_node(onnx, type, WIRE_COUNT_(__VA_ARGS__), WIRES_(__VA_ARGS__))
#define TEST(type, ...)                                                                            \
    ferry_onnx_node(onnx, type, FERRY_DTYPE_BOOL, WIRE_COUNT_(__VA_ARGS__), WIRES_(__VA_ARGS__))
#define WIRES_(...) ((ferry_wire[]){__VA_ARGS__})
#define WIRE_COUNT_(...) FERRY_LENGTH(WIRES_(__VA_ARGS__))

static inline ferry_wire emit_node(ferry_onnx *onnx, const char *type, size_t count,
                                   const ferry_wire *inputs) {
    return ferry_onnx_node(onnx, type, inputs[0].dtype, count, inputs);
}

// Constants: a scalar, and vectors of int64.

static inline ferry_wire emit_scalar(ferry_onnx *onnx, ferry_dtype dtype, double number) {
    ferry_value plain = {.kind = FERRY_KIND_FLOAT, .real = number};
    uint8_t element[FERRY_MAX_ELEMENT_BYTES] = {number != 0};
    if (dtype != FERRY_DTYPE_BOOL) {
        ferry_number_store(&plain, dtype, element);
    }
    return ferry_onnx_constant(onnx, dtype, 0, NULL, element);
}

static inline ferry_wire emit_ints(ferry_onnx *onnx, const ferry_ints *ints) {
    return ferry_onnx_constant(onnx, FERRY_DTYPE_INT64, 1, &(int64_t){(int64_t)ints->count},
                               ints->items);
}

static inline ferry_wire emit_one_int(ferry_onnx *onnx, int64_t integer) {
    return ferry_onnx_constant(onnx, FERRY_DTYPE_INT64, 1, &(int64_t){1}, &integer);
}

// Dtypes.

static inline ferry_wire emit_cast(ferry_onnx *onnx, ferry_wire x, ferry_dtype dtype) {
    if (x.dtype == dtype) {
        return x;
    }
    ferry_wire cast = ferry_onnx_node(onnx, "Cast", dtype, 1, &x);
    ferry_onnx_set(onnx, "to", ferry_onnx_element_of(dtype));
    return cast;
}

// To a dtype that has kernels. A uint64 becomes the int64 of the same bits.
static inline ferry_wire emit_widen(ferry_onnx *onnx, ferry_wire x) {
    bool is_long = ferry_dtype_size(x.dtype) == 8;
    if (ferry_dtype_is_float(x.dtype)) {
        return emit_cast(onnx, x, is_long ? FERRY_DTYPE_FLOAT64 : FERRY_DTYPE_FLOAT32);
    }
    is_long = is_long || x.dtype == FERRY_DTYPE_UINT32;
    return emit_cast(onnx, x, is_long ? FERRY_DTYPE_INT64 : FERRY_DTYPE_INT32);
}

// Flips the top bit of a wide `x` that holds a uint64, so that it sorts as an int64, or back.
static inline ferry_wire emit_flip(ferry_onnx *onnx, ferry_wire x, ferry_dtype dtype) {
    return dtype == FERRY_DTYPE_UINT64 ? NODE("BitwiseXor", x, emit_scalar(onnx, x.dtype, -0x1p63))
                                       : x;
}

// To a dtype that has kernels, in the same order.
static inline ferry_wire emit_widen_ordered(ferry_onnx *onnx, ferry_wire x) {
    return emit_flip(onnx, emit_widen(onnx, x), x.dtype);
}

// `x` and `y` are wide.
static inline ferry_wire emit_where(ferry_onnx *onnx, ferry_wire condition, ferry_wire x,
                                    ferry_wire y) {
    return ferry_onnx_node(onnx, "Where", x.dtype, 3, WIRES_(condition, x, y));
}

// Shapes, as vectors of int64.

static inline ferry_wire emit_shape(ferry_onnx *onnx, ferry_wire x) {
    return ferry_onnx_node(onnx, "Shape", FERRY_DTYPE_INT64, 1, &x);
}

static inline ferry_wire emit_reshape(ferry_onnx *onnx, ferry_wire x, ferry_wire shape) {
    ferry_wire reshaped = NODE("Reshape", x, shape);
    ferry_onnx_set(onnx, "allowzero", 1);
    return reshaped;
}

static inline ferry_wire emit_flatten(ferry_onnx *onnx, ferry_wire x) {
    return emit_reshape(onnx, x, emit_one_int(onnx, -1));
}

// Broadcasts `x` and `shape` with each other. The result may be wide.
static inline ferry_wire emit_expand(ferry_onnx *onnx, ferry_wire x, ferry_wire shape) {
    return NODE("Expand", x.dtype == FERRY_DTYPE_BFLOAT16 ? emit_widen(onnx, x) : x, shape);
}

// The same, but the run fails unless the result has that very shape.
static inline ferry_wire emit_stretch(ferry_onnx *onnx, ferry_wire x, ferry_wire shape) {
    return emit_reshape(onnx, emit_expand(onnx, x, shape), shape);
}

// Passes `x` on, but fails the run if the scalar `is_wrong` holds. ONNX has no assertion, so this
// reads past the end of a vector, in a node whose name is the message.
static inline ferry_wire emit_unless(ferry_onnx *onnx, ferry_wire x, ferry_wire is_wrong,
                                     const char *message) {
    ferry_wire index = emit_cast(onnx, is_wrong, FERRY_DTYPE_INT64);
    const char *label = onnx->label;
    onnx->label = message;
    ferry_wire zero = NODE("Gather", emit_one_int(onnx, 0), index);
    onnx->label = label;
    return emit_reshape(onnx, x, NODE("Add", emit_shape(onnx, x), zero));
}

#endif
