// Where the rows go in ops that make, move and pick elements.
#include "compute/engine/onnx/flow.h"

// Gives a short output the elements of `source`, from `first` on and `step` apart.
static void copy_elements(ferry_flow_node *node, const ferry_flow *source, int64_t first,
                          int64_t step) {
    ferry_flow *output = &node->output;
    ferry_length count = length_product(output->shape, 0, output->rank);
    if (source->element_count == 0 || output->rank > 1 || !length_is_fixed(count) ||
        count.factor > FERRY_FLOW_MAX_ELEMENTS) {
        return;
    }
    for (int64_t index = 0; index < count.factor; index++) {
        output->elements[output->element_count++] =
            source->elements[(first + index * step) % source->element_count];
    }
}

static void set_shape(ferry_flow_node *node, const ferry_flow *list) {
    node->output.rank = 0;
    for (int index = 0; index < list->element_count; index++) {
        ferry_flow_append(node, list->elements[index]);
    }
}

static int64_t clamp(int64_t index, int64_t length) {
    return index < 0 ? FERRY_MAX(index + length, 0) : FERRY_MIN(index, length);
}

// Constants and shapes.

static void constant(ferry_flow_node *node) {
    ferry_proto_span name =
        ferry_onnx_bytes(ferry_onnx_bytes(node->bytes, ONNX_NODE_ATTRIBUTE), ONNX_ATTRIBUTE_NAME);
    const char *const names[] = {"value", "value_float", "value_int", "value_ints"};
    node->output.rank = -1;
    for (size_t index = 0; index < FERRY_LENGTH(names); index++) {
        if (ferry_onnx_is(name, names[index])) {
            node->output = ferry_flow_of_attribute(ferry_flow_attribute(node, names[index]));
        }
    }
}

static void fill(ferry_flow_node *node) {
    ferry_flow shape = ferry_flow_list(node, NULL, 0);
    ferry_flow value = ferry_flow_of_attribute(ferry_flow_attribute(node, "value"));
    set_shape(node, &shape);
    copy_elements(node, &value, 0, 0);
    node->output.constant = value.constant;
}

// One that counts the rows tells them apart by their places, which only running it can judge.
static void range(ferry_flow_node *node) {
    const ferry_flow *inputs = node->inputs;
    bool counts_places = node->input_count == 3 && inputs[0].element_count == 1 &&
                         length_is(inputs[0].elements[0], 0) && inputs[2].element_count == 1 &&
                         length_is(inputs[2].elements[0], 1) && inputs[1].element_count == 1 &&
                         length_is_padded(inputs[1].elements[0]);
    ferry_flow_append(node, counts_places ? inputs[1].elements[0] : length_unknown(false));
    for (size_t index = 0; index < node->input_count; index++) {
        node->is_unknown |= node->inputs[index].kind != FERRY_FLOW_SHARED;
    }
}

static void measure(ferry_flow_node *node) {
    const ferry_flow *input = node->inputs;
    ferry_flow *output = &node->output;
    int64_t end = clamp(ferry_flow_integer(node, "end", input->rank), input->rank);
    for (int64_t axis = clamp(ferry_flow_integer(node, "start", 0), input->rank); axis < end;
         axis++) {
        output->elements[output->element_count++] = input->shape[axis];
    }
    output->rank = ferry_flow_is_op(node, "Shape");
    output->shape[0] = length_of(output->element_count);
    if (output->rank == 0) {
        output->elements[0] = length_product(input->shape, 0, input->rank);
        output->element_count = 1;
    }
    // A length that looks free may then depend on the batch.
    if (input->kind > FERRY_FLOW_ROWS) {
        output->element_count = 0;
    } else if (output->element_count == 0) {
        node->input_count = 0;
    }
}

// New shapes for the same elements.

static bool leads_whole(const ferry_flow *flow, int axis) {
    return length_is(length_product(flow->shape, 0, axis), 1);
}

// Finds the run of a row in an output that has the input's elements in their order.
static void keep_order(ferry_flow_node *node) {
    const ferry_flow *input = node->inputs;
    ferry_flow *output = &node->output;
    copy_elements(node, input, 0, 1);
    if (input->kind != FERRY_FLOW_ROWS) {
        return;
    }
    int from = ferry_flow_rows_axis(input);
    int to = ferry_flow_rows_axis(output);
    ferry_length per_row = ferry_flow_per_row(output);
    if (to >= 0 && leads_whole(input, from) && leads_whole(output, to) &&
        length_equal(input->run, ferry_flow_per_row(input))) {
        output->run = per_row;
        return;
    }
    ferry_length stride =
        length_multiply(input->run, length_product(input->shape, from + 1, input->rank));
    output->run = length_divide(stride, length_product(output->shape, to + 1, output->rank));
    node->is_unknown |= to < 0 || output->run.factor <= 0 ||
                        per_row.factor % output->run.factor != 0 ||
                        (output->run.symbol != 1 && output->run.symbol != per_row.symbol);
}

static void reshape(ferry_flow_node *node) {
    const ferry_flow *input = node->inputs;
    ferry_flow *output = &node->output;
    ferry_flow shape = ferry_flow_list(node, "shape", 1);
    set_shape(node, &shape);
    int open_axis = -1;
    for (int axis = 0; axis < output->rank; axis++) {
        ferry_length *length = &output->shape[axis];
        if (length_is(*length, -1)) {
            open_axis = axis;
            *length = length_of(1);
        } else if (length_is(*length, 0) && axis < input->rank &&
                   !ferry_flow_integer(node, "allowzero", 0)) {
            *length = input->shape[axis];
        }
    }
    if (open_axis >= 0) {
        ferry_length size = length_product(input->shape, 0, input->rank);
        ferry_length rest = length_product(output->shape, 0, output->rank);
        ferry_length *length = &output->shape[open_axis];
        *length = length_divide(size, rest);
        // A row of unknown size divides evenly too, or it could not run alone.
        if (length->rows && size.rows == FERRY_LENGTH_PER_ROW && size.symbol != 1 && !rest.rows) {
            length->rows = FERRY_LENGTH_PER_ROW;
        }
    }
    keep_order(node);
}

static void flatten(ferry_flow_node *node) {
    const ferry_flow *input = node->inputs;
    int axis = (int)clamp(ferry_flow_integer(node, "axis", 1), input->rank);
    node->output.rank = 0;
    ferry_flow_append(node, length_product(input->shape, 0, axis));
    ferry_flow_append(node, length_product(input->shape, axis, input->rank));
    keep_order(node);
}

static void squeeze(ferry_flow_node *node) {
    const ferry_flow *input = node->inputs;
    ferry_flow axes = ferry_flow_list(node, "axes", 1);
    uint32_t mask = ferry_flow_axes(node, &axes, input->rank);
    node->output.rank = 0;
    for (int axis = 0; axis < input->rank; axis++) {
        if (mask ? !(mask >> axis & 1) : ferry_flow_fixed(node, input->shape[axis]) != 1) {
            ferry_flow_append(node, input->shape[axis]);
        }
    }
    copy_elements(node, input, 0, 1);
}

static void unsqueeze(ferry_flow_node *node) {
    const ferry_flow *input = node->inputs;
    ferry_flow axes = ferry_flow_list(node, "axes", 1);
    int rank = input->rank + axes.element_count;
    uint32_t mask = ferry_flow_axes(node, &axes, rank);
    node->output.rank = 0;
    for (int axis = 0, next = 0; axis < rank; axis++) {
        bool is_new = (mask >> axis & 1) || next == input->rank;
        ferry_flow_append(node, is_new ? length_of(1) : input->shape[next++]);
    }
    copy_elements(node, input, 0, 1);
}

static void transpose(ferry_flow_node *node) {
    ferry_flow order = ferry_flow_list(node, "perm", SIZE_MAX);
    int rank = node->output.rank;
    for (int axis = 0; axis < rank; axis++) {
        int64_t from = axis < order.element_count ? order.elements[axis].factor : -1 - axis;
        node->output.shape[axis] = node->inputs[0].shape[ferry_flow_axis(node, from, rank)];
    }
}

// More elements, and fewer.

static void expand(ferry_flow_node *node) {
    ferry_flow shape = ferry_flow_list(node, NULL, 1);
    ferry_flow_broadcast(node, shape.elements, shape.element_count);
    copy_elements(node, node->inputs, 0, 1);
}

static void tile(ferry_flow_node *node) {
    ferry_flow repeats = ferry_flow_list(node, NULL, 1);
    for (int axis = 0; axis < FERRY_MIN(node->output.rank, repeats.element_count); axis++) {
        node->output.shape[axis] =
            length_multiply(node->output.shape[axis], repeats.elements[axis]);
    }
}

static void pad(ferry_flow_node *node) {
    ferry_flow pads = ferry_flow_list(node, "pads", 1);
    ferry_flow axes = ferry_flow_list(node, NULL, 3);
    int count = pads.element_count / 2;
    for (int index = 0; index < count; index++) {
        int64_t axis =
            index < axes.element_count ? ferry_flow_fixed(node, axes.elements[index]) : index;
        ferry_length *length = &node->output.shape[ferry_flow_axis(node, axis, node->output.rank)];
        if (!length_is(pads.elements[index], 0) || !length_is(pads.elements[count + index], 0)) {
            // A margin that is not known may be zero.
            node->is_unknown |= length->rows && !length_is_fixed(pads.elements[index]);
            *length = length_unknown(false);
        }
    }
}

static void concatenate(ferry_flow_node *node) {
    ferry_flow *output = &node->output;
    int axis = ferry_flow_axis(node, ferry_flow_integer(node, "axis", 0), output->rank);
    ferry_length total = length_of(0);
    bool has_elements = true;
    for (size_t index = 0; index < node->input_count && !node->is_unknown; index++) {
        ferry_flow part = node->inputs[index];
        node->is_unknown |= part.rank != output->rank;
        ferry_flow_work_along(node, &part, 1U << axis);
        total = index > 0 ? length_add(total, part.shape[axis]) : part.shape[axis];
        if (part.rank == 1 && part.kind <= FERRY_FLOW_COUNTED && length_is_fixed(total) &&
            total.factor <= FERRY_FLOW_MAX_ELEMENTS) {
            ferry_flow list = ferry_flow_list(node, NULL, index);
            for (int place = 0; place < list.element_count && output->element_count < total.factor;
                 place++) {
                output->elements[output->element_count++] = list.elements[place];
            }
        } else {
            has_elements = false;
        }
        part.shape[axis] = length_of(1);
        ferry_flow_broadcast(node, part.shape, part.rank);
    }
    output->shape[axis] = node->how ? length_unknown(false) : total;
    output->element_count *= has_elements;
}

static void split(ferry_flow_node *node) {
    int axis = ferry_flow_axis(node, ferry_flow_integer(node, "axis", 0), node->output.rank);
    node->output.shape[axis] = length_unknown(false);
}

static void slice(ferry_flow_node *node) {
    ferry_flow starts = ferry_flow_list(node, "starts", 1);
    ferry_flow ends = ferry_flow_list(node, "ends", 2);
    ferry_flow axes = ferry_flow_list(node, "axes", 3);
    ferry_flow steps = ferry_flow_list(node, NULL, 4);
    for (int index = 0; index < FERRY_MIN(starts.element_count, ends.element_count); index++) {
        int64_t axis =
            index < axes.element_count ? ferry_flow_fixed(node, axes.elements[index]) : index;
        ferry_length *length = &node->output.shape[ferry_flow_axis(node, axis, node->output.rank)];
        ferry_length start = starts.elements[index];
        ferry_length end = ends.elements[index];
        bool has_all = index >= steps.element_count || length_is(steps.elements[index], 1);
        if (has_all && length_is_fixed(*length) && length->factor >= 0 && length_is_fixed(start) &&
            length_is_fixed(end)) {
            int64_t first = clamp(start.factor, length->factor);
            *length = length_of(FERRY_MAX(clamp(end.factor, length->factor) - first, 0));
            node->output.element_count = 0;
            copy_elements(node, node->inputs, first, 1);
        } else if (has_all && length_is(start, 0) && length_is_padded(end) &&
                   length_is_fixed(*length) && length->factor > 1) {
            *length = end; // As from a table of positions, which no call may outgrow.
        } else if (!has_all || !length_is(start, 0) ||
                   !(length_equal(end, *length) || end.factor >= INT32_MAX)) {
            node->is_unknown |= start.rows || end.rows;
            *length = length_unknown(false);
        }
    }
}

static void gather(ferry_flow_node *node) {
    const ferry_flow *data = node->inputs;
    const ferry_flow *indices = ferry_flow_input(node, 1) ?: data;
    ferry_flow *output = &node->output;
    int axis = ferry_flow_axis(node, ferry_flow_integer(node, "axis", 0), data->rank);
    ferry_flow_work_along(node, data, 1U << axis);
    output->rank = axis;
    for (int index = 0; index < indices->rank; index++) {
        ferry_flow_append(node, indices->shape[index]);
    }
    for (int index = axis + 1; index < data->rank; index++) {
        ferry_flow_append(node, data->shape[index]);
    }
    // Any index gives the only element, or fails the run. Traced graphs check operands that way.
    if (data->element_count == 1) {
        copy_elements(node, data, 0, 0);
        return;
    }
    for (int index = 0; data->element_count > 0 && index < indices->element_count; index++) {
        int64_t place = ferry_flow_fixed(node, indices->elements[index]);
        output->elements[output->element_count++] =
            data->elements[ferry_flow_axis(node, place, data->element_count)];
    }
}

// Each index picks along one axis, from its own place on the others.
static void index_elements(ferry_flow_node *node) {
    const ferry_flow *data = node->inputs;
    const ferry_flow *indices = ferry_flow_input(node, 1) ?: data;
    int axis = ferry_flow_axis(node, ferry_flow_integer(node, "axis", 0), data->rank);
    bool gathers = ferry_flow_is_op(node, "GatherElements");
    ferry_flow_work_along(node, data, 1U << axis);
    ferry_flow_work_along(node, gathers ? NULL : indices, 1U << axis);
    int rows_axis = ferry_flow_rows_axis(indices);
    node->is_unknown |= !node->how && rows_axis != axis && rows_axis != ferry_flow_rows_axis(data);
    if (gathers) {
        memcpy(node->output.shape, indices->shape, sizeof indices->shape);
    }
}

const ferry_flow_rule ferry_flow_layout_rules[] = {
    {" Constant ", constant, .data = 0},
    {" ConstantOfShape ", fill, .shapes = 1},
    {" Range ", range, .data = 0},
    {" Shape Size ", measure, .data = 1},
    {" Reshape ", reshape, 1, .shapes = 2},
    {" Flatten ", flatten, .data = 1},
    {" Squeeze ", squeeze, .data = 1},
    {" Unsqueeze ", unsqueeze, .data = 1},
    {" Transpose ", transpose, .data = 1},
    {" Expand ", expand, 1, .shapes = 2},
    {" Tile ", tile, 1, .shapes = 2},
    {" Pad ", pad, .data = 1},
    {" Concat ", concatenate, .data = UINT32_MAX},
    {" Split ", split, 1, .more_outputs = SIZE_MAX},
    {" Slice ", slice, 1, .shapes = 6},
    {" Gather ", gather, .data = 3},
    {" GatherElements ScatterElements ", index_elements, .data = 7},
    {0},
};
