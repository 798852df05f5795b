// Ops that combine the elements along some axes.
#include "compute/graph/emit.h"

#include <math.h>

enum {
    MAX_SHORT_SUM = 256
};

// Leaves the reduced axes in the attributes, in order, and their lengths in `*out_reduced`.
static ferry_status reduce_shape(ferry_op_use *use, ferry_ints *out_reduced) {
    ferry_ints shape = ferry_shape_of(use->operands[0]);
    uint64_t mask = UINT64_MAX;
    if (ferry_use_has(use, FERRY_KEYWORD_AXIS)) {
        FERRY_TRY(ferry_attributes_check_axes(use, shape.count, &mask));
    }
    ferry_ints *axes = &use->attributes.ints;
    ferry_ints *result = &use->result_shape;
    axes->count = 0;
    out_reduced->count = 0;
    for (size_t axis = 0; axis < shape.count; axis++) {
        bool is_reduced = mask >> axis & 1;
        if (is_reduced) {
            axes->items[axes->count++] = (int64_t)axis;
            out_reduced->items[out_reduced->count++] = shape.items[axis];
        }
        if (!is_reduced || use->attributes.keepdims) {
            result->items[result->count++] = is_reduced ? 1 : shape.items[axis];
        }
    }
    return FERRY_OK;
}

static ferry_status check_reduce(ferry_op_use *use) {
    ferry_ints reduced;
    return reduce_shape(use, &reduced);
}

// Along the last axis NumPy adds pairwise, which keeps a long sum accurate. An engine may not.
static ferry_status check_sum(ferry_op_use *use) {
    ferry_ints reduced;
    ferry_status status = reduce_shape(use, &reduced);
    const ferry_ints *axes = &use->attributes.ints;
    if (status == FERRY_OK && axes->count > 0 &&
        axes->items[axes->count - 1] + 1 == (int64_t)ferry_use_rank(use, 0)) {
        int64_t count = ferry_shape_size(&reduced);
        use->is_long_sum = count == FERRY_ANY_LENGTH || count > MAX_SHORT_SUM;
    }
    return status;
}

static ferry_status check_extreme(ferry_op_use *use) {
    ferry_ints reduced;
    FERRY_TRY(reduce_shape(use, &reduced));
    int64_t count = ferry_shape_size(&reduced);
    use->may_reduce_nothing = count == FERRY_ANY_LENGTH;
    return count == 0 ? ferry_use_fail(use, "%s has no elements along the axes %s",
                                       FERRY_OPERAND_TEXT(use, 0),
                                       ferry_ints_phrase(&use->attributes.ints).text)
                      : FERRY_OK;
}

static ferry_status check_position(ferry_op_use *use) {
    use->result_dtype = FERRY_DTYPE_INT64;
    ferry_status status = ferry_use_has(use, FERRY_KEYWORD_AXIS)
                              ? ferry_attributes_check_axis(use, ferry_use_rank(use, 0), 0)
                              : FERRY_OK;
    return status == FERRY_OK ? check_extreme(use) : status;
}

static ferry_status check_size(ferry_op_use *use) {
    ferry_status status = check_reduce(use);
    use->result_dtype = FERRY_DTYPE_INT64;
    use->result_shape.count = 0;
    return status;
}

static ferry_wire reduce(ferry_onnx *onnx, const ferry_op_use *use, const char *type,
                         ferry_wire x) {
    if (use->attributes.ints.count == 0) {
        return x;
    }
    ferry_wire reduced = NODE(type, x, emit_ints(onnx, &use->attributes.ints));
    ferry_onnx_set(onnx, "keepdims", use->attributes.keepdims);
    return reduced;
}

// How many elements go into each of the result's.
static ferry_wire lower_size(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    if (use->attributes.ints.count == 0) {
        return emit_scalar(onnx, FERRY_DTYPE_INT64, 1);
    }
    ferry_wire axes = emit_ints(onnx, &use->attributes.ints);
    ferry_wire count = NODE("ReduceProd", NODE("Gather", emit_shape(onnx, in[0]), axes));
    ferry_onnx_set(onnx, "keepdims", 0);
    return count;
}

// Sums.

// ONNX Runtime's ReduceSum adds ints as doubles, which rounds them. A running sum is exact, and a
// zero at the end gives an empty one a last element.
static ferry_wire sum_ints(ferry_onnx *onnx, const ferry_op_use *use, ferry_wire x) {
    const ferry_ints *axes = &use->attributes.ints;
    for (size_t index = axes->count; index-- > 0;) {
        int64_t axis = axes->items[index];
        ferry_wire padded = NODE("Pad", x, emit_ints(onnx, &(ferry_ints){2, {0, 1}}),
                                 emit_scalar(onnx, x.dtype, 0), emit_one_int(onnx, axis));
        ferry_wire sums = NODE("CumSum", padded, emit_scalar(onnx, x.dtype, (double)axis));
        x = NODE("Gather", sums,
                 use->attributes.keepdims ? emit_one_int(onnx, -1)
                                          : emit_scalar(onnx, x.dtype, -1));
        ferry_onnx_set(onnx, "axis", axis);
    }
    return x;
}

static ferry_wire lower_sum(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    if (!ferry_dtype_is_float(use->dtype)) {
        return sum_ints(onnx, use, emit_widen(onnx, in[0]));
    }
    ferry_wire x =
        use->is_long_sum ? emit_cast(onnx, in[0], FERRY_DTYPE_FLOAT64) : emit_widen(onnx, in[0]);
    return reduce(onnx, use, "ReduceSum", x);
}

// ReduceMean leaves the mean of nothing undefined, where this gives NaN.
static ferry_wire lower_mean(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire sum = lower_sum(onnx, use, in);
    return NODE("Div", sum, emit_cast(onnx, lower_size(onnx, use, in), sum.dtype));
}

static ferry_wire any_of(ferry_onnx *onnx, const ferry_op_use *use, ferry_wire flags) {
    ferry_wire count = reduce(onnx, use, "ReduceSum", emit_cast(onnx, flags, FERRY_DTYPE_FLOAT32));
    return emit_cast(onnx, count, FERRY_DTYPE_BOOL);
}

static ferry_wire lower_any(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    return any_of(onnx, use, in[0]);
}

static ferry_wire lower_all(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    return NODE("Not", any_of(onnx, use, NODE("Not", in[0])));
}

// Extremes. NumPy lets a NaN win, and ONNX leaves open what happens to one.

static ferry_wire candidates_of(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire x = emit_widen_ordered(onnx, in[0]);
    if (!use->may_reduce_nothing) {
        return x;
    }
    ferry_wire zero = emit_scalar(onnx, FERRY_DTYPE_INT64, 0);
    return emit_unless(onnx, x, TEST("Equal", lower_size(onnx, use, in), zero),
                       "there are no elements to find an extreme of");
}

static ferry_wire lower_extreme(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire x = candidates_of(onnx, use, in);
    ferry_wire extreme = reduce(onnx, use, use->op->type, x);
    if (!ferry_dtype_is_float(x.dtype)) {
        return emit_flip(onnx, extreme, use->dtype);
    }
    return emit_where(onnx, any_of(onnx, use, TEST("IsNaN", x)), emit_scalar(onnx, x.dtype, NAN),
                      extreme);
}

static ferry_wire find(ferry_onnx *onnx, const ferry_op_use *use, const char *type, ferry_wire x) {
    const ferry_ints *axes = &use->attributes.ints;
    bool is_flat = axes->count != 1;
    x = is_flat ? emit_flatten(onnx, x) : x;
    ferry_wire position = ferry_onnx_node(onnx, type, FERRY_DTYPE_INT64, 1, &x);
    ferry_onnx_set(onnx, "axis", is_flat ? 0 : axes->items[0]);
    ferry_onnx_set(onnx, "keepdims", !is_flat && use->attributes.keepdims);
    bool needs_axes = is_flat && use->attributes.keepdims && axes->count > 0;
    return needs_axes ? NODE("Unsqueeze", position, emit_ints(onnx, axes)) : position;
}

static ferry_wire lower_position(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire x = candidates_of(onnx, use, in);
    ferry_wire position = find(onnx, use, use->op->type, x);
    if (!ferry_dtype_is_float(x.dtype)) {
        return position;
    }
    ferry_wire is_nan = TEST("IsNaN", x);
    ferry_wire first_nan = find(onnx, use, "ArgMax", emit_cast(onnx, is_nan, FERRY_DTYPE_FLOAT32));
    return emit_where(onnx, any_of(onnx, use, is_nan), first_nan, position);
}

// Softmax.

static ferry_status check_softmax(ferry_op_use *use) {
    use->result_shape = ferry_shape_of(use->operands[0]);
    return ferry_attributes_check_axis(use, use->result_shape.count, -1);
}

static ferry_wire lower_softmax(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire result = NODE(use->op->type, emit_widen(onnx, in[0]));
    ferry_onnx_set(onnx, "axis", use->attributes.ints.items[0]);
    return result;
}

// Matrix products.

static ferry_status check_matmul(ferry_op_use *use) {
    return ferry_check_product(use, 0, &use->result_shape);
}

static ferry_wire lower_matmul(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire left = emit_widen(onnx, in[0]);
    return NODE("MatMul", left, emit_widen(onnx, in[1]));
}

#define REDUCTION(name, typing, check, lower, type)                                                \
    {name,                                                                                         \
     "V",                                                                                          \
     FERRY_TYPING_##typing,                                                                        \
     check,                                                                                        \
     lower,                                                                                        \
     type,                                                                                         \
     FERRY_KEYWORD_AXIS | FERRY_KEYWORD_KEEPDIMS,                                                  \
     0}
#define SOFTMAX(name, type)                                                                        \
    {name, "V", FERRY_TYPING_FLOAT, check_softmax, lower_softmax, type, FERRY_KEYWORD_AXIS, 0}

const ferry_op ferry_reduction_ops[] = {
    {"matmul", "VV", FERRY_TYPING_SAME, check_matmul, lower_matmul, NULL, 0, 0},
    REDUCTION("sum", SUM, check_sum, lower_sum, NULL),
    REDUCTION("mean", QUOTIENT, check_sum, lower_mean, NULL),
    REDUCTION("max", SAME, check_extreme, lower_extreme, "ReduceMax"),
    REDUCTION("min", SAME, check_extreme, lower_extreme, "ReduceMin"),
    REDUCTION("argmax", SAME, check_position, lower_position, "ArgMax"),
    REDUCTION("argmin", SAME, check_position, lower_position, "ArgMin"),
    REDUCTION("any", TRUTH, check_reduce, lower_any, NULL),
    REDUCTION("all", TRUTH, check_reduce, lower_all, NULL),
    SOFTMAX("softmax", "Softmax"),
    SOFTMAX("log_softmax", "LogSoftmax"),
    {"size", "S", FERRY_TYPING_SAME, check_size, lower_size, NULL, FERRY_KEYWORD_AXIS, 0},
    {0},
};
