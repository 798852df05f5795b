// Ops that give the same elements another shape.
#include "compute/graph/emit.h"

// Reshaping.

static ferry_status check_reshape(ferry_op_use *use) {
    const ferry_ints *target = &use->attributes.ints;
    ferry_ints shape = ferry_shape_of(use->operands[0]);
    int64_t size = ferry_shape_size(&shape);
    ferry_ints *result = &use->result_shape;
    *result = *target;
    int64_t *open = NULL;
    for (size_t axis = 0; axis < result->count; axis++) {
        if (result->items[axis] < -1 || (result->items[axis] == -1 && open)) {
            return ferry_use_fail(use, "the shape %s may have one -1 and no other negative length",
                                  ferry_ints_phrase(target).text);
        }
        if (result->items[axis] == -1) {
            open = &result->items[axis];
            *open = 1;
        }
    }
    int64_t others = ferry_shape_size(result);
    bool does_fit = open ? others > 0 && (size == FERRY_ANY_LENGTH || size % others == 0)
                         : ferry_length_merge(&size, others);
    if (!does_fit) {
        return ferry_use_fail(use, "cannot give %s the shape %s", FERRY_OPERAND_TEXT(use, 0),
                              ferry_ints_phrase(target).text);
    }
    if (open) {
        *open = size == FERRY_ANY_LENGTH ? FERRY_ANY_LENGTH : size / others;
    }
    return FERRY_OK;
}

static ferry_wire lower_reshape(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    return emit_reshape(onnx, in[0], emit_ints(onnx, &use->attributes.ints));
}

static ferry_status check_reshape_like(ferry_op_use *use) {
    ferry_ints shape = ferry_shape_of(use->operands[0]);
    int64_t size = ferry_shape_size(&shape);
    use->result_shape = ferry_shape_of(use->operands[1]);
    return ferry_length_merge(&size, ferry_shape_size(&use->result_shape))
               ? FERRY_OK
               : ferry_use_fail(use, "cannot give %s the shape of %s", FERRY_OPERAND_TEXT(use, 0),
                                FERRY_OPERAND_TEXT(use, 1));
}

static ferry_wire lower_reshape_like(ferry_onnx *onnx, const ferry_op_use *use,
                                     const ferry_wire *in) {
    return emit_reshape(onnx, in[0], emit_shape(onnx, in[1]));
}

// Axes of length 1.

static ferry_status check_expand_dims(ferry_op_use *use) {
    ferry_ints shape = ferry_shape_of(use->operands[0]);
    size_t rank = shape.count + use->attributes.ints.count;
    if (rank > FERRY_MAX_RANK) {
        return ferry_use_fail(use, "a tensor has at most %d axes", FERRY_MAX_RANK);
    }
    uint64_t mask = 0;
    ferry_status status = ferry_attributes_check_axes(use, rank, &mask);
    use->result_shape.count = rank;
    for (size_t axis = 0, next = 0; status == FERRY_OK && axis < rank; axis++) {
        use->result_shape.items[axis] = mask >> axis & 1 ? 1 : shape.items[next++];
    }
    return status;
}

static ferry_status check_squeeze(ferry_op_use *use) {
    ferry_ints shape = ferry_shape_of(use->operands[0]);
    ferry_ints *axes = &use->attributes.ints;
    for (size_t axis = 0; !ferry_use_has(use, FERRY_KEYWORD_AXIS) && axis < shape.count; axis++) {
        if (shape.items[axis] == FERRY_ANY_LENGTH) {
            return ferry_use_fail(use, "give an axis, since %s has a length that is not known",
                                  FERRY_OPERAND_TEXT(use, 0));
        }
        if (shape.items[axis] == 1) {
            axes->items[axes->count++] = (int64_t)axis;
        }
    }
    uint64_t mask = 0;
    ferry_status status = ferry_attributes_check_axes(use, shape.count, &mask);
    for (size_t axis = 0; status == FERRY_OK && axis < shape.count; axis++) {
        if (!(mask >> axis & 1)) {
            use->result_shape.items[use->result_shape.count++] = shape.items[axis];
        } else if (!ferry_length_merge(&shape.items[axis], 1)) {
            return ferry_use_fail(use, "axis %zu of %s does not have the length 1", axis,
                                  FERRY_OPERAND_TEXT(use, 0));
        }
    }
    return status;
}

static ferry_wire lower_with_axes(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    const ferry_ints *axes = &use->attributes.ints;
    return axes->count == 0 ? in[0] : NODE(use->op->type, in[0], emit_ints(onnx, axes));
}

// Transposing.

static ferry_status permute(ferry_op_use *use) {
    ferry_ints shape = ferry_shape_of(use->operands[0]);
    const ferry_ints *axes = &use->attributes.ints;
    if (axes->count != shape.count) {
        return ferry_use_fail(use, "the axes %s do not match %s", ferry_ints_phrase(axes).text,
                              FERRY_OPERAND_TEXT(use, 0));
    }
    ferry_status status = ferry_attributes_check_axes(use, shape.count, NULL);
    use->result_shape.count = shape.count;
    for (size_t axis = 0; status == FERRY_OK && axis < shape.count; axis++) {
        use->result_shape.items[axis] = shape.items[axes->items[axis]];
    }
    return status;
}

static ferry_status check_transpose(ferry_op_use *use) {
    ferry_ints *axes = &use->attributes.ints;
    if (!ferry_use_has(use, FERRY_KEYWORD_AXES)) {
        for (size_t axis = ferry_use_rank(use, 0); axis-- > 0;) {
            axes->items[axes->count++] = (int64_t)axis;
        }
    }
    return permute(use);
}

static ferry_status check_matrix_transpose(ferry_op_use *use) {
    ferry_ints *axes = &use->attributes.ints;
    size_t rank = ferry_use_rank(use, 0);
    if (rank < 2) {
        return ferry_use_fail(use, "%s has fewer than two axes", FERRY_OPERAND_TEXT(use, 0));
    }
    for (size_t axis = 0; axis < rank - 2; axis++) {
        axes->items[axes->count++] = (int64_t)axis;
    }
    axes->items[axes->count++] = -1;
    axes->items[axes->count++] = -2;
    return permute(use);
}

static ferry_wire lower_transpose(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    const ferry_ints *axes = &use->attributes.ints;
    if (axes->count < 2) {
        return in[0];
    }
    ferry_wire result = NODE("Transpose", in[0]);
    ferry_onnx_set_list(onnx, "perm", axes->count, axes->items);
    return result;
}

// Broadcasting.

static ferry_status check_broadcast_like(ferry_op_use *use) {
    ferry_ints shape = ferry_shape_of(use->operands[0]);
    use->result_shape = ferry_shape_of(use->operands[1]);
    return ferry_shape_stretches_to(&shape, &use->result_shape)
               ? FERRY_OK
               : ferry_use_fail(use, "%s does not broadcast to %s", FERRY_OPERAND_TEXT(use, 0),
                                FERRY_OPERAND_TEXT(use, 1));
}

static ferry_wire lower_broadcast_like(ferry_onnx *onnx, const ferry_op_use *use,
                                       const ferry_wire *in) {
    return emit_stretch(onnx, in[0], emit_shape(onnx, in[1]));
}

static ferry_status check_broadcast_to(ferry_op_use *use) {
    ferry_ints shape = ferry_shape_of(use->operands[0]);
    ferry_status status = ferry_check_shape_attribute(use);
    if (status == FERRY_OK && !ferry_shape_stretches_to(&shape, &use->result_shape)) {
        return ferry_use_fail(use, "%s does not broadcast to %s", FERRY_OPERAND_TEXT(use, 0),
                              ferry_ints_phrase(&use->result_shape).text);
    }
    return status;
}

static ferry_wire lower_broadcast_to(ferry_onnx *onnx, const ferry_op_use *use,
                                     const ferry_wire *in) {
    return emit_stretch(onnx, in[0], emit_ints(onnx, &use->attributes.ints));
}

// Joining.

static bool join(ferry_ints *joined, const ferry_ints *shape, size_t along) {
    if (shape->count != joined->count) {
        return false;
    }
    for (size_t axis = 0; axis < shape->count; axis++) {
        int64_t *length = &joined->items[axis];
        if (axis != along) {
            if (!ferry_length_merge(length, shape->items[axis])) {
                return false;
            }
        } else if (*length == FERRY_ANY_LENGTH || shape->items[axis] == FERRY_ANY_LENGTH) {
            *length = FERRY_ANY_LENGTH;
        } else if (__builtin_add_overflow(*length, shape->items[axis], length)) {
            return false;
        }
    }
    return true;
}

static ferry_status check_concatenate(ferry_op_use *use) {
    use->result_shape = ferry_shape_of(use->operands[0]);
    ferry_status status = ferry_attributes_check_axis(use, use->result_shape.count, 0);
    size_t along = (size_t)use->attributes.ints.items[0];
    for (size_t index = 1; status == FERRY_OK && index < use->count; index++) {
        ferry_ints shape = ferry_shape_of(use->operands[index]);
        if (!join(&use->result_shape, &shape, along)) {
            return ferry_use_fail(use, "cannot join operand %zu, %s, to %s along axis %zu", index,
                                  FERRY_OPERAND_TEXT(use, index), FERRY_OPERAND_TEXT(use, 0),
                                  along);
        }
    }
    return status;
}

static ferry_wire lower_concatenate(ferry_onnx *onnx, const ferry_op_use *use,
                                    const ferry_wire *in) {
    ferry_wire result = emit_node(onnx, "Concat", use->count, in);
    ferry_onnx_set(onnx, "axis", use->attributes.ints.items[0]);
    return result;
}

enum {
    AXES = FERRY_KEYWORD_AXES,
    AXIS = FERRY_KEYWORD_AXIS,
    SHAPE = FERRY_KEYWORD_SHAPE,
};

#define OP(name, roles, lower, type, keywords, required_keywords)                                  \
    {#name, roles, FERRY_TYPING_SAME, check_##name, lower, type, keywords, required_keywords}

const ferry_op ferry_layout_ops[] = {
    OP(reshape, "V", lower_reshape, NULL, SHAPE, SHAPE),
    OP(reshape_like, "VS", lower_reshape_like, NULL, 0, 0),
    OP(expand_dims, "V", lower_with_axes, "Unsqueeze", AXIS, AXIS),
    OP(squeeze, "V", lower_with_axes, "Squeeze", AXIS, 0),
    OP(transpose, "V", lower_transpose, NULL, AXES, 0),
    OP(matrix_transpose, "V", lower_transpose, NULL, 0, 0),
    OP(broadcast_to, "V", lower_broadcast_to, NULL, SHAPE, SHAPE),
    OP(broadcast_like, "VS", lower_broadcast_like, NULL, 0, 0),
    OP(concatenate, "V+", lower_concatenate, NULL, AXIS, 0),
    {0},
};
