// Ops that let a gradient be written down before any shape, rank or dtype is known.
#include "compute/graph/emit.h"

// A gradient has the shape and the dtype of the operand that it is for.
static ferry_status check_gradient_for(ferry_op_use *use, size_t index) {
    use->result_shape = ferry_shape_of(use->operands[index]);
    use->result_dtype = ferry_dtype_of(use->operands[index]);
    ferry_dtype dtype = ferry_dtype_is_float(use->dtype) ? use->result_dtype : use->dtype;
    return ferry_dtype_is_float(dtype) ? FERRY_OK
                                       : ferry_fail(use->error, FERRY_UNIMPLEMENTED,
                                                    "%s: only floats have gradients, not %s",
                                                    use->op->name, ferry_dtype_name(dtype));
}

// The reverse of broadcasting.

static ferry_status check_sum_like(ferry_op_use *use) {
    ferry_ints shape = ferry_shape_of(use->operands[0]);
    ferry_status status = check_gradient_for(use, 1);
    if (status == FERRY_OK && !ferry_shape_stretches_to(&use->result_shape, &shape)) {
        return ferry_use_fail(use, "%s does not broadcast to %s", FERRY_OPERAND_TEXT(use, 1),
                              FERRY_OPERAND_TEXT(use, 0));
    }
    return status;
}

// The axes to sum over are those where `like`, padded by `added` axes, has the length 1.
static ferry_wire sum_like(ferry_onnx *onnx, ferry_wire x, ferry_wire like, size_t added) {
    ferry_wire one = emit_scalar(onnx, FERRY_DTYPE_INT64, 1);
    ferry_wire target = emit_shape(onnx, like);
    ferry_wire padding = NODE("Expand", one, emit_one_int(onnx, (int64_t)added));
    ferry_wire padded = NODE("Concat", padding, target);
    ferry_onnx_set(onnx, "axis", 0);
    ferry_wire is_summed = TEST("Equal", padded, one);
    ferry_wire axes = ferry_onnx_node(onnx, "NonZero", FERRY_DTYPE_INT64, 1, &is_summed);
    ferry_wire sum = NODE("ReduceSum", emit_widen(onnx, x), emit_flatten(onnx, axes));
    ferry_onnx_set(onnx, "noop_with_empty_axes", 1);
    return emit_reshape(onnx, sum, target);
}

static ferry_wire lower_sum_like(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    size_t rank = ferry_use_rank(use, 0);
    return rank == 0 ? in[0] : sum_like(onnx, in[0], in[1], rank - ferry_use_rank(use, 1));
}

// Positions along an axis, for putting a slice's gradient in its place.

static ferry_status check_arange_like(ferry_op_use *use) {
    ferry_ints shape = ferry_shape_of(use->operands[0]);
    FERRY_TRY(ferry_attributes_check_axis(use, shape.count, 0));
    use->result_dtype = FERRY_DTYPE_INT64;
    use->result_shape = (ferry_ints){1, {shape.items[use->attributes.ints.items[0]]}};
    return FERRY_OK;
}

static ferry_wire lower_arange_like(ferry_onnx *onnx, const ferry_op_use *use,
                                    const ferry_wire *in) {
    ferry_wire axis = emit_scalar(onnx, FERRY_DTYPE_INT64, (double)use->attributes.ints.items[0]);
    ferry_wire length = NODE("Gather", emit_shape(onnx, in[0]), axis);
    ferry_wire zero = emit_scalar(onnx, FERRY_DTYPE_INT64, 0);
    return NODE("Range", zero, length, emit_scalar(onnx, FERRY_DTYPE_INT64, 1));
}

// Matrix products. The operands are the product's gradient and the two factors.

enum {
    GRADIENT,
    LEFT,
    RIGHT
};

static ferry_status check_factor(ferry_op_use *use, size_t factor) {
    ferry_ints product;
    FERRY_TRY(ferry_check_product(use, LEFT, &product));
    ferry_ints given = ferry_shape_of(use->operands[GRADIENT]);
    bool does_fit = given.count == product.count;
    for (size_t axis = 0; does_fit && axis < given.count; axis++) {
        does_fit = ferry_length_merge(&given.items[axis], product.items[axis]);
    }
    return does_fit ? check_gradient_for(use, factor)
                    : ferry_use_fail(use, "%s does not have the product's shape %s",
                                     FERRY_OPERAND_TEXT(use, GRADIENT),
                                     ferry_ints_phrase(&product).text);
}

static ferry_status check_left(ferry_op_use *use) {
    return check_factor(use, LEFT);
}

static ferry_status check_right(ferry_op_use *use) {
    return check_factor(use, RIGHT);
}

static ferry_wire add_axis(ferry_onnx *onnx, ferry_wire x, int64_t axis) {
    return NODE("Unsqueeze", x, emit_one_int(onnx, axis));
}

// The gradient with the axes that a vector's product lacks.
static ferry_wire gradient_matrices(ferry_onnx *onnx, const ferry_op_use *use,
                                    const ferry_wire *in) {
    ferry_wire x = emit_widen(onnx, in[GRADIENT]);
    x = ferry_use_rank(use, RIGHT) == 1 ? add_axis(onnx, x, -1) : x;
    return ferry_use_rank(use, LEFT) == 1 ? add_axis(onnx, x, -2) : x;
}

// A vector is a row on the left and a column on the right.
static ferry_wire transposed(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in,
                             size_t factor) {
    ferry_wire x = emit_widen(onnx, in[factor]);
    size_t rank = ferry_use_rank(use, factor);
    if (rank == 1) {
        return add_axis(onnx, x, factor == LEFT ? 1 : 0);
    }
    int64_t axes[FERRY_MAX_RANK];
    for (size_t axis = 0; axis < rank; axis++) {
        axes[axis] = (int64_t)(axis + 2 < rank ? axis : 2 * rank - 3 - axis);
    }
    x = NODE("Transpose", x);
    ferry_onnx_set_list(onnx, "perm", rank, axes);
    return x;
}

// Sums `matrices` over the stack's axes that `factor` was broadcast along.
static ferry_wire fit_factor(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in,
                             size_t factor, ferry_wire matrices) {
    size_t rank = FERRY_MAX(ferry_use_rank(use, LEFT), ferry_use_rank(use, RIGHT));
    rank = FERRY_MAX(rank, 2);
    if (ferry_use_rank(use, factor) == 1) {
        matrices = NODE("Squeeze", matrices, emit_one_int(onnx, factor == LEFT ? -2 : -1));
        return rank == 2 ? matrices : sum_like(onnx, matrices, in[factor], rank - 2);
    }
    return rank == 2 ? matrices
                     : sum_like(onnx, matrices, in[factor], rank - ferry_use_rank(use, factor));
}

static ferry_wire lower_left(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire gradient = gradient_matrices(onnx, use, in);
    ferry_wire matrices = NODE("MatMul", gradient, transposed(onnx, use, in, RIGHT));
    return fit_factor(onnx, use, in, LEFT, matrices);
}

static ferry_wire lower_right(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire gradient = gradient_matrices(onnx, use, in);
    ferry_wire matrices = NODE("MatMul", transposed(onnx, use, in, LEFT), gradient);
    return fit_factor(onnx, use, in, RIGHT, matrices);
}

#define OP(name, roles, check, lower, keywords)                                                    \
    {name, roles, FERRY_TYPING_SAME, check, lower, NULL, keywords, 0}

const ferry_op ferry_gradient_ops[] = {
    OP("sum_like", "VS", check_sum_like, lower_sum_like, 0),
    OP("arange_like", "S", check_arange_like, lower_arange_like, FERRY_KEYWORD_AXIS),
    OP("matmul_left_gradient", "VSV", check_left, lower_left, 0),
    OP("matmul_right_gradient", "VVS", check_right, lower_right, 0),
    {0},
};
