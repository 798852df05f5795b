// Ops that pick elements, and those that add to the picked ones.
#include "compute/graph/emit.h"

static int64_t axis_of(const ferry_op_use *use) {
    return use->attributes.ints.items[0];
}

// Slices.

// Where Python starts or stops on an axis of `length` when it steps forward.
static int64_t clamp(int64_t position, int64_t length) {
    return position < 0 ? FERRY_MAX(position + length, 0) : FERRY_MIN(position, length);
}

// ONNX clamps otherwise than Python when it steps back, so that becomes a step forward over the
// reversed axis, where position i is ~i.
static ferry_status check_slice(ferry_op_use *use) {
    ferry_attributes *slice = &use->attributes;
    use->result_shape = ferry_shape_of(use->operands[0]);
    FERRY_TRY(ferry_attributes_check_axis(use, use->result_shape.count, 0));
    int64_t mirror = slice->step < 0 ? -1 : 0;
    slice->start = ferry_use_has(use, FERRY_KEYWORD_START) ? slice->start ^ mirror : 0;
    slice->stop = ferry_use_has(use, FERRY_KEYWORD_STOP) ? slice->stop ^ mirror : INT64_MAX;
    slice->step = FERRY_MAX(slice->step, -INT64_MAX);
    int64_t *length = &use->result_shape.items[axis_of(use)];
    if (*length != FERRY_ANY_LENGTH) {
        int64_t span = clamp(slice->stop, *length) - clamp(slice->start, *length);
        *length = span > 0 ? (span - 1) / llabs(slice->step) + 1 : 0;
    }
    return FERRY_OK;
}

static ferry_wire cut(ferry_onnx *onnx, ferry_wire x, int64_t axis, int64_t start, int64_t stop,
                      int64_t step) {
    return NODE("Slice", x, emit_one_int(onnx, start), emit_one_int(onnx, stop),
                emit_one_int(onnx, axis), emit_one_int(onnx, step));
}

static ferry_wire lower_slice(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    const ferry_attributes *slice = &use->attributes;
    ferry_wire x = slice->step < 0 ? cut(onnx, in[0], axis_of(use), -1, INT64_MIN, -1) : in[0];
    return cut(onnx, x, axis_of(use), slice->start, slice->stop, llabs(slice->step));
}

// The shape of `x`, with the lengths `middle` in place of that of `axis`.
static ferry_wire splice_shape(ferry_onnx *onnx, ferry_wire x, int64_t axis, ferry_wire middle) {
    ferry_wire before = emit_shape(onnx, x);
    ferry_onnx_set(onnx, "end", axis);
    ferry_wire after = emit_shape(onnx, x);
    ferry_onnx_set(onnx, "start", axis + 1);
    ferry_wire shape = NODE("Concat", before, middle, after);
    ferry_onnx_set(onnx, "axis", 0);
    return shape;
}

// The same indices for each line along the axis.

static ferry_status check_take(ferry_op_use *use) {
    ferry_ints shape = ferry_shape_of(use->operands[0]);
    if (!ferry_use_has(use, FERRY_KEYWORD_AXIS)) {
        shape = (ferry_ints){1, {ferry_shape_size(&shape)}};
    }
    FERRY_TRY(ferry_attributes_check_axis(use, shape.count, 0));
    ferry_ints indices = ferry_shape_of(use->operands[1]);
    size_t along = (size_t)axis_of(use);
    int64_t length = shape.items[along];
    int64_t index = ferry_int_get(use->operands[1]);
    if (use->operands[1]->kind == FERRY_KIND_INT && length != FERRY_ANY_LENGTH &&
        (index < -length || index >= length)) {
        return ferry_use_fail(use, "index %" PRId64 " is out of bounds for a length of %" PRId64,
                              index, length);
    }
    if (shape.count - 1 + indices.count > FERRY_MAX_RANK) {
        return ferry_use_fail(use, "a tensor has at most %d axes", FERRY_MAX_RANK);
    }
    ferry_ints *result = &use->result_shape;
    for (size_t axis = 0; axis < shape.count; axis++) {
        size_t count = axis == along ? indices.count : 1;
        memcpy(result->items + result->count, axis == along ? indices.items : &shape.items[axis],
               count * sizeof result->items[0]);
        result->count += count;
    }
    return FERRY_OK;
}

static ferry_wire lower_take(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire x = ferry_use_has(use, FERRY_KEYWORD_AXIS) ? in[0] : emit_flatten(onnx, in[0]);
    ferry_wire taken = NODE("Gather", x, in[1]);
    ferry_onnx_set(onnx, "axis", axis_of(use));
    return taken;
}

// Indices of its own for each line.

static ferry_status check_take_along_axis(ferry_op_use *use) {
    ferry_ints shape = ferry_shape_of(use->operands[0]);
    FERRY_TRY(ferry_attributes_check_axis(use, shape.count, -1));
    shape.items[axis_of(use)] = 1;
    use->result_shape = ferry_shape_of(use->operands[1]);
    if (use->result_shape.count != shape.count ||
        !ferry_shape_broadcast(&use->result_shape, &shape)) {
        return ferry_use_fail(use, "the indices %s do not match %s off axis %" PRId64,
                              FERRY_OPERAND_TEXT(use, 1), FERRY_OPERAND_TEXT(use, 0), axis_of(use));
    }
    return FERRY_OK;
}

// Broadcasts `x` with `other` on all axes but the op's.
static ferry_wire match(ferry_onnx *onnx, const ferry_op_use *use, ferry_wire x, ferry_wire other) {
    return emit_expand(onnx, x, splice_shape(onnx, other, axis_of(use), emit_one_int(onnx, 1)));
}

static ferry_wire lower_take_along_axis(ferry_onnx *onnx, const ferry_op_use *use,
                                        const ferry_wire *in) {
    ferry_wire x = match(onnx, use, in[0], in[1]);
    ferry_wire taken = NODE("GatherElements", x, match(onnx, use, in[1], in[0]));
    ferry_onnx_set(onnx, "axis", axis_of(use));
    return taken;
}

// Adding to what either would take.

// The result's shape is that of what is taken, and becomes the first operand's.
static ferry_status check_addends(ferry_op_use *use) {
    ferry_ints addends = ferry_shape_of(use->operands[2]);
    if (!ferry_shape_stretches_to(&addends, &use->result_shape)) {
        return ferry_use_fail(use, "%s does not broadcast to the picked elements' shape %s",
                              FERRY_OPERAND_TEXT(use, 2),
                              ferry_ints_phrase(&use->result_shape).text);
    }
    use->result_shape = ferry_shape_of(use->operands[0]);
    return FERRY_OK;
}

static ferry_wire scatter_add(ferry_onnx *onnx, const ferry_op_use *use, ferry_wire x,
                              ferry_wire indices, ferry_wire addends) {
    ferry_wire sums = NODE("ScatterElements", x, indices, addends);
    ferry_onnx_set(onnx, "axis", axis_of(use));
    ferry_onnx_set_text(onnx, "reduction", "add");
    return sums;
}

static ferry_status check_add_at(ferry_op_use *use) {
    ferry_status status = check_take(use);
    return status == FERRY_OK ? check_addends(use) : status;
}

static ferry_wire lower_add_at(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    bool is_flat = !ferry_use_has(use, FERRY_KEYWORD_AXIS);
    int64_t axis = axis_of(use);
    ferry_wire x = emit_widen(onnx, is_flat ? emit_flatten(onnx, in[0]) : in[0]);
    ferry_wire taken_shape = splice_shape(onnx, x, axis, emit_shape(onnx, in[1]));
    ferry_wire addends = emit_stretch(onnx, emit_widen(onnx, in[2]), taken_shape);

    // The indices become one line along the axis, which is repeated over the others.
    ferry_wire line = emit_flatten(onnx, in[1]);
    ferry_wire shape = splice_shape(onnx, x, axis, emit_shape(onnx, line));
    ferry_ints upright = {.count = is_flat ? 1 : ferry_use_rank(use, 0)};
    for (size_t index = 0; index < upright.count; index++) {
        upright.items[index] = (int64_t)index == axis ? -1 : 1;
    }
    ferry_wire indices = NODE("Expand", emit_reshape(onnx, line, emit_ints(onnx, &upright)), shape);
    ferry_wire sums = scatter_add(onnx, use, x, indices, emit_reshape(onnx, addends, shape));
    return is_flat ? emit_reshape(onnx, sums, emit_shape(onnx, in[0])) : sums;
}

static ferry_status check_add_along_axis(ferry_op_use *use) {
    ferry_status status = check_take_along_axis(use);
    ferry_ints broadcast = use->result_shape;
    if (status == FERRY_OK) {
        status = check_addends(use);
    }
    if (status == FERRY_OK) {
        broadcast.items[axis_of(use)] = use->result_shape.items[axis_of(use)];
        use->result_shape = broadcast;
    }
    return status;
}

static ferry_wire lower_add_along_axis(ferry_onnx *onnx, const ferry_op_use *use,
                                       const ferry_wire *in) {
    ferry_wire x = match(onnx, use, emit_widen(onnx, in[0]), in[1]);
    ferry_wire indices = match(onnx, use, in[1], in[0]);
    ferry_wire addends = emit_stretch(onnx, emit_widen(onnx, in[2]), emit_shape(onnx, indices));
    return scatter_add(onnx, use, x, indices, addends);
}

#define OP(name, roles, keywords)                                                                  \
    {#name, roles, FERRY_TYPING_SAME, check_##name, lower_##name, NULL, keywords, 0}

const ferry_op ferry_indexing_ops[] = {
    OP(slice, "V",
       FERRY_KEYWORD_AXIS | FERRY_KEYWORD_START | FERRY_KEYWORD_STOP | FERRY_KEYWORD_STEP),
    OP(take, "VI", FERRY_KEYWORD_AXIS),
    OP(take_along_axis, "VI", FERRY_KEYWORD_AXIS),
    OP(add_at, "VIV", FERRY_KEYWORD_AXIS),
    OP(add_along_axis, "VIV", FERRY_KEYWORD_AXIS),
    {0},
};
