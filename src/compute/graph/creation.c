// Ops that make a tensor where it is needed, so that its elements need not be sent.
#include "compute/graph/emit.h"

// For an op with no operand to take a dtype from.
static void default_to(ferry_op_use *use, ferry_dtype dtype) {
    if (!ferry_use_has(use, FERRY_KEYWORD_DTYPE)) {
        use->result_dtype = dtype;
    }
}

static ferry_status check_filled(ferry_op_use *use) {
    default_to(use, FERRY_DTYPE_FLOAT64);
    return ferry_check_shape_attribute(use);
}

static ferry_status check_filled_like(ferry_op_use *use) {
    default_to(use, ferry_dtype_of(use->operands[0]));
    use->result_shape = ferry_shape_of(use->operands[0]);
    return FERRY_OK;
}

static ferry_wire fill(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in,
                       double number) {
    ferry_wire shape =
        use->count > 0 ? emit_shape(onnx, in[0]) : emit_ints(onnx, &use->attributes.ints);
    return emit_expand(onnx, emit_scalar(onnx, use->result_dtype, number), shape);
}

static ferry_wire lower_zeros(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    return fill(onnx, use, in, 0);
}

static ferry_wire lower_ones(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    return fill(onnx, use, in, 1);
}

static ferry_status check_filling(const ferry_op_use *use) {
    size_t last = use->count - 1;
    ferry_ints shape = ferry_shape_of(use->operands[last]);
    return ferry_shape_stretches_to(&shape, &use->result_shape)
               ? FERRY_OK
               : ferry_use_fail(use, "%s does not broadcast to %s", FERRY_OPERAND_TEXT(use, last),
                                ferry_ints_phrase(&use->result_shape).text);
}

static ferry_status check_full(ferry_op_use *use) {
    ferry_status status = ferry_check_shape_attribute(use);
    return status == FERRY_OK ? check_filling(use) : status;
}

static ferry_status check_full_like(ferry_op_use *use) {
    use->result_shape = ferry_shape_of(use->operands[0]);
    return check_filling(use);
}

static ferry_wire lower_full(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire shape =
        use->count > 1 ? emit_shape(onnx, in[0]) : emit_ints(onnx, &use->attributes.ints);
    return emit_stretch(onnx, in[use->count - 1], shape);
}

static ferry_status check_arange(ferry_op_use *use) {
    const ferry_attributes *range = &use->attributes;
    __int128 span = ((__int128)range->stop - range->start) * (range->step < 0 ? -1 : 1);
    __int128 stride = range->step < 0 ? -(__int128)range->step : range->step;
    __int128 count = span > 0 ? (span - 1) / stride + 1 : 0;
    use->result_shape = (ferry_ints){1, {(int64_t)FERRY_MIN(count, INT64_MAX)}};
    use->attributes.ints = use->result_shape;
    default_to(use, FERRY_DTYPE_INT64);
    return FERRY_OK;
}

static ferry_wire exact_scalar(ferry_onnx *onnx, int64_t integer) {
    return ferry_onnx_constant(onnx, FERRY_DTYPE_INT64, 0, NULL, &integer);
}

// Range would count its elements in floating point, so it only counts up to a length made here.
static ferry_wire lower_arange(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    const ferry_attributes *range = &use->attributes;
    ferry_wire counter = NODE("Range", exact_scalar(onnx, 0),
                              exact_scalar(onnx, range->ints.items[0]), exact_scalar(onnx, 1));
    return NODE("Add", NODE("Mul", counter, exact_scalar(onnx, range->step)),
                exact_scalar(onnx, range->start));
}

enum {
    DTYPE = FERRY_KEYWORD_DTYPE,
    RANGE = FERRY_KEYWORD_START | FERRY_KEYWORD_STOP | FERRY_KEYWORD_STEP,
    SHAPE = FERRY_KEYWORD_SHAPE,
};

#define OP(name, roles, check, lower, keywords, required_keywords)                                 \
    {name, roles, FERRY_TYPING_SAME, check, lower, NULL, keywords, required_keywords}

const ferry_op ferry_creation_ops[] = {
    OP("zeros", "", check_filled, lower_zeros, SHAPE | DTYPE, SHAPE),
    OP("ones", "", check_filled, lower_ones, SHAPE | DTYPE, SHAPE),
    OP("full", "V", check_full, lower_full, SHAPE | DTYPE, SHAPE),
    OP("zeros_like", "S", check_filled_like, lower_zeros, DTYPE, 0),
    OP("ones_like", "S", check_filled_like, lower_ones, DTYPE, 0),
    {"full_like", "SV", FERRY_TYPING_FIRST, check_full_like, lower_full, NULL, DTYPE, 0},
    OP("arange", "", check_arange, lower_arange, RANGE | DTYPE, FERRY_KEYWORD_STOP),
    {0},
};
