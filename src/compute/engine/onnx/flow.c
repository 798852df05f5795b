// Applying the rule of one op, and what the rules have in common.
#include "compute/engine/onnx/flow.h"

#include "value/node.h"

#include <stdio.h>

#define ALONG_ROWS "works along the batch axis of the arguments"

ferry_flow ferry_flow_of_spec(const ferry_value *spec, int rows_axis) {
    if (spec->kind != FERRY_KIND_SPEC || spec->rank > FERRY_FLOW_MAX_RANK) {
        return (ferry_flow){rows_axis >= 0 ? FERRY_FLOW_UNKNOWN : FERRY_FLOW_SHARED, .rank = -1};
    }
    ferry_flow flow = {.rank = spec->rank, .run = length_of(1)};
    for (int axis = 0; axis < flow.rank; axis++) {
        bool is_fixed = spec->shape[axis] != FERRY_ANY_LENGTH;
        flow.shape[axis] = is_fixed ? length_of(spec->shape[axis]) : length_unknown(false);
    }
    if (rows_axis >= 0 && rows_axis < flow.rank) {
        flow.kind = FERRY_FLOW_ROWS;
        flow.shape[rows_axis] = (ferry_length){1, 1, FERRY_LENGTH_PER_ROW};
    }
    return flow;
}

bool ferry_flow_has_rows_on(const ferry_flow *flow, int axis) {
    return axis >= 0 && axis < flow->rank && flow->shape[axis].rows == FERRY_LENGTH_PER_ROW &&
           (flow->shape[axis].factor == 1 || flow->shape[axis].symbol != 1);
}

int ferry_flow_rows_axis(const ferry_flow *flow) {
    for (int axis = 0; axis < flow->rank; axis++) {
        if (flow->shape[axis].rows) {
            return axis;
        }
    }
    return -1;
}

ferry_length ferry_flow_per_row(const ferry_flow *flow) {
    ferry_length length = flow->shape[FERRY_MAX(ferry_flow_rows_axis(flow), 0)];
    length.rows = FERRY_LENGTH_FREE;
    return length;
}

// Constants.

// Reads a repeated field, packed or not. Returns `capacity` + 1 if there are more than that.
static int read_integers(ferry_proto_span message, uint32_t number, ferry_length *out_lengths,
                         int capacity) {
    int count = 0;
    ferry_proto_reader reader = {.rest = message};
    ferry_proto_field field;
    while (ferry_proto_next(&reader, &field)) {
        ferry_proto_reader packed = {.rest = field.bytes};
        bool is_single = field.type == FERRY_PROTO_VARINT;
        while (field.number == number &&
               (is_single || ferry_proto_next_varint(&packed, &field.integer))) {
            if (count == capacity) {
                return capacity + 1;
            }
            out_lengths[count++] = length_of((int64_t)field.integer);
            is_single = false;
        }
    }
    return count;
}

ferry_flow ferry_flow_of_tensor(ferry_proto_span tensor) {
    ferry_flow flow = {0};
    flow.rank = read_integers(tensor, ONNX_TENSOR_DIMS, flow.shape, FERRY_FLOW_MAX_RANK);
    flow.rank = flow.rank > FERRY_FLOW_MAX_RANK ? -1 : flow.rank;
    if (flow.rank >= 0 && length_is(length_product(flow.shape, 0, flow.rank), 1)) {
        flow.constant = ferry_flow_read_number(tensor);
    }
    int64_t count = flow.rank == 0 ? 1 : flow.rank == 1 ? flow.shape[0].factor : 0;
    ferry_dtype dtype = ferry_onnx_dtype_of(ferry_onnx_integer(tensor, ONNX_TENSOR_ELEMENT));
    bool is_long = dtype == FERRY_DTYPE_INT64;
    if (count < 1 || count > FERRY_FLOW_MAX_ELEMENTS || !(is_long || dtype == FERRY_DTYPE_INT32)) {
        return flow;
    }
    ferry_proto_span raw = ferry_onnx_bytes(tensor, ONNX_TENSOR_RAW_DATA);
    size_t size_bytes = ferry_dtype_size(dtype);
    bool is_raw = raw.size_bytes == (size_t)count * size_bytes;
    for (size_t index = 0; is_raw && index < (size_t)count; index++) {
        int64_t bits = 0;
        memcpy(&bits, raw.data + index * size_bytes, size_bytes);
        flow.elements[index] = length_of(is_long ? bits : (int32_t)bits);
    }
    uint32_t number = is_long ? ONNX_TENSOR_INT64_DATA : ONNX_TENSOR_INT32_DATA;
    if (is_raw || read_integers(tensor, number, flow.elements, (int)count) == count) {
        flow.element_count = (int)count;
    }
    return flow;
}

ferry_flow ferry_flow_of_attribute(ferry_proto_span attribute) {
    ferry_flow flow = {0};
    switch (ferry_onnx_integer(attribute, ONNX_ATTRIBUTE_TYPE)) {
    case ONNX_HOLDS_TENSOR:
        return ferry_flow_of_tensor(ferry_onnx_bytes(attribute, ONNX_ATTRIBUTE_TENSOR));
    case ONNX_HOLDS_FLOAT:
        flow.constant = ferry_flow_read_float(attribute);
        return flow;
    case ONNX_HOLDS_INT:
        flow.element_count = 1;
        flow.elements[0] = length_of((int64_t)ferry_onnx_integer(attribute, ONNX_ATTRIBUTE_INT));
        flow.constant = (ferry_flow_number){true, (double)flow.elements[0].factor};
        return flow;
    case ONNX_HOLDS_INTS:
        flow.rank = 1;
        flow.element_count =
            read_integers(attribute, ONNX_ATTRIBUTE_INTS, flow.elements, FERRY_FLOW_MAX_ELEMENTS);
        flow.shape[0] = length_of(flow.element_count);
        return flow.element_count <= FERRY_FLOW_MAX_ELEMENTS ? flow : (ferry_flow){.rank = -1};
    default:
        return (ferry_flow){.rank = -1};
    }
}

// A node's attributes and operands.

bool ferry_flow_is_op(const ferry_flow_node *node, const char *op) {
    return ferry_onnx_is(ferry_onnx_bytes(node->bytes, ONNX_NODE_OP), op);
}

static ferry_proto_span find_attribute(ferry_proto_span node, ferry_proto_span name) {
    FERRY_ONNX_EACH(attribute, node, ONNX_NODE_ATTRIBUTE) {
        if (ferry_proto_span_equal(ferry_onnx_bytes(attribute, ONNX_ATTRIBUTE_NAME), name)) {
            return attribute;
        }
    }
    return (ferry_proto_span){0};
}

ferry_proto_span ferry_flow_attribute(ferry_flow_node *node, const char *name) {
    ferry_proto_span attribute = find_attribute(node->bytes, ferry_proto_span_of(name));
    for (const ferry_flow_node *caller = node->caller; caller; caller = caller->caller) {
        ferry_proto_span reference = ferry_onnx_bytes(attribute, ONNX_ATTRIBUTE_REFERENCE);
        if (reference.size_bytes > 0) {
            attribute = find_attribute(caller->bytes, reference);
            node->is_unknown |= attribute.size_bytes == 0;
        }
    }
    return attribute;
}

int64_t ferry_flow_integer(ferry_flow_node *node, const char *name, int64_t fallback) {
    ferry_proto_span attribute = ferry_flow_attribute(node, name);
    return attribute.size_bytes > 0 ? (int64_t)ferry_onnx_integer(attribute, ONNX_ATTRIBUTE_INT)
                                    : fallback;
}

int64_t ferry_flow_fixed(ferry_flow_node *node, ferry_length length) {
    node->is_unknown |= !length_is_fixed(length);
    return length.factor;
}

ferry_flow ferry_flow_list(ferry_flow_node *node, const char *name, size_t index) {
    ferry_proto_span attribute = name ? ferry_flow_attribute(node, name) : (ferry_proto_span){0};
    const ferry_flow *input = ferry_flow_input(node, index);
    if (attribute.size_bytes == 0 && !input) {
        return (ferry_flow){0};
    }
    ferry_flow list = attribute.size_bytes > 0 ? ferry_flow_of_attribute(attribute) : *input;
    int64_t count = list.rank == 1   ? ferry_flow_fixed(node, list.shape[0])
                    : list.rank == 0 ? 1
                                     : -1;
    node->is_unknown |= count < 0 || count > FERRY_FLOW_MAX_ELEMENTS;
    while (!node->is_unknown && list.element_count < count) {
        list.elements[list.element_count++] = length_unknown(list.kind != FERRY_FLOW_SHARED);
    }
    return list;
}

int ferry_flow_axis(ferry_flow_node *node, int64_t axis, int rank) {
    bool is_valid = axis >= -rank && axis < rank;
    node->is_unknown |= !is_valid;
    return is_valid ? (int)(axis < 0 ? axis + rank : axis) : 0;
}

uint32_t ferry_flow_axes(ferry_flow_node *node, const ferry_flow *list, int rank) {
    uint32_t mask = 0;
    for (int index = 0; index < list->element_count; index++) {
        mask |= 1U << ferry_flow_axis(node, ferry_flow_fixed(node, list->elements[index]), rank);
    }
    return mask;
}

void ferry_flow_note_along(ferry_flow_node *node, const ferry_flow *operand, uint32_t mask) {
    for (size_t index = 0; index < FERRY_MIN(node->input_count, FERRY_FLOW_NOTED_INPUTS); index++) {
        node->along[index] |= operand == &node->inputs[index] ? mask : 0;
    }
}

void ferry_flow_work_along(ferry_flow_node *node, const ferry_flow *operand, uint32_t mask) {
    ferry_flow_note_along(node, operand, mask);
    int axis = operand ? ferry_flow_rows_axis(operand) : -1;
    if (axis >= 0 && (mask >> axis & 1)) {
        node->how = ALONG_ROWS;
    }
}

void ferry_flow_append(ferry_flow_node *node, ferry_length length) {
    if (node->output.rank == FERRY_FLOW_MAX_RANK) {
        node->is_unknown = true;
    } else {
        node->output.shape[node->output.rank++] = length;
    }
}

void ferry_flow_broadcast(ferry_flow_node *node, const ferry_length *shape, int rank) {
    ferry_flow *output = &node->output;
    node->is_unknown |= rank > FERRY_FLOW_MAX_RANK;
    for (; output->rank < rank && !node->is_unknown; output->rank++) {
        memmove(output->shape + 1, output->shape, (size_t)output->rank * sizeof *shape);
        output->shape[0] = length_of(1);
    }
    for (int axis = 0; axis < rank && !node->is_unknown; axis++) {
        ferry_length *own = &output->shape[output->rank - rank + axis];
        if (length_is(*own, 1) || length_is(shape[axis], 1)) {
            *own = length_is(*own, 1) ? shape[axis] : *own;
        } else if (!own->rows == !shape[axis].rows) {
            bool tells_more = length_is_fixed(shape[axis]) ||
                              (length_is_padded(shape[axis]) && !length_is_fixed(*own));
            *own = tells_more ? shape[axis] : *own;
        } else if (length_is_fixed(*own) || length_is_fixed(shape[axis])) {
            node->how = "lines the rows up with an axis that is not theirs";
        } else {
            node->is_unknown = true; // The other length may be 1.
        }
    }
}

// From the rule's findings to the output's kind.

static ferry_flow_kind later(ferry_flow_kind one, ferry_flow_kind other) {
    if (one > other) {
        return one;
    }
    return other;
}

static void raise_kind(ferry_flow *flow, ferry_flow_kind kind, const ferry_flow *source) {
    if (kind == FERRY_FLOW_MIXED && flow->kind != kind) {
        memcpy(flow->op, source->op, sizeof flow->op);
        flow->how = source->how;
    }
    flow->kind = later(flow->kind, kind);
    flow->holds_finds |= source->holds_finds;
}

void ferry_flow_blur(ferry_flow *flow, const ferry_flow *source) {
    ferry_flow_blur_padding(&flow->padding, source);
    if (source->kind != FERRY_FLOW_SHARED) {
        raise_kind(flow, later(source->kind, FERRY_FLOW_UNKNOWN), source);
    }
}

static void mix(ferry_flow_node *node, const char *how) {
    ferry_proto_span op = ferry_onnx_bytes(node->bytes, ONNX_NODE_OP);
    ferry_flow source = {.how = how};
    snprintf(source.op, sizeof source.op, "%.*s", (int)op.size_bytes, (const char *)op.data);
    raise_kind(&node->output, FERRY_FLOW_MIXED, &source);
}

// Whether equal places on the rows' axes of two tensors belong to the same row.
static bool are_in_step(const ferry_flow *left, const ferry_flow *right) {
    return length_equal(left->run, right->run) ||
           (length_equal(left->run, ferry_flow_per_row(left)) &&
            length_equal(right->run, ferry_flow_per_row(right)));
}

// Holds the output's shape against the kinds of the operands.
static void settle(ferry_flow_node *node) {
    ferry_flow *output = &node->output;
    const ferry_flow *with_rows = NULL;
    bool has_count = false;
    for (size_t index = 0; index < node->input_count; index++) {
        const ferry_flow *input = &node->inputs[index];
        bool is_data = ferry_flow_is_in(node->rule->data, index);
        if (is_data && input->kind == FERRY_FLOW_ROWS) {
            node->is_unknown |= with_rows && !are_in_step(input, with_rows);
            with_rows = input;
        } else if (input->kind == FERRY_FLOW_COUNTED &&
                   (is_data || ferry_flow_is_in(node->rule->shapes, index))) {
            has_count |= is_data;
        } else {
            ferry_flow_blur(output, input);
        }
    }
    int axis = ferry_flow_rows_axis(output);
    int power = 0;
    for (int each = 0; each < output->rank; each++) {
        power += output->shape[each].rows;
        node->is_unknown |= output->shape[each].rows == FERRY_LENGTH_OTHER;
    }
    if (node->is_unknown || (power > 1 && !with_rows)) {
        output->kind = later(output->kind, FERRY_FLOW_UNKNOWN);
    } else if (node->how || (with_rows && power != 1)) {
        mix(node, node->how ?: power > 1 ? "pairs each row with the others" : ALONG_ROWS);
    } else if (has_count && axis >= 0) {
        mix(node, "computes with the number of rows");
    } else if (axis >= 0) {
        output->kind = later(output->kind, FERRY_FLOW_ROWS);
        if (!output->run.symbol) {
            output->run = with_rows ? with_rows->run : ferry_flow_per_row(output);
        }
    } else if (has_count) {
        output->kind = later(output->kind, FERRY_FLOW_COUNTED);
    }
}

static const ferry_flow_rule *find_rule(ferry_proto_span op) {
    const ferry_flow_rule *const tables[] = {ferry_flow_math_rules, ferry_flow_layout_rules};
    for (size_t index = 0; index < FERRY_LENGTH(tables); index++) {
        for (const ferry_flow_rule *rule = tables[index]; rule->ops; rule++) {
            if (ferry_onnx_is_among(op, rule->ops)) {
                return rule;
            }
        }
    }
    return NULL;
}

static bool apply_rule(ferry_flow_node *node) {
    const ferry_flow_rule *rule = node->rule;
    if (!rule || node->output_index > rule->more_outputs ||
        (rule->data && !ferry_flow_input(node, 0))) {
        return false;
    }
    for (size_t index = 0; index < node->input_count; index++) {
        if (ferry_flow_is_in(rule->data, index) && node->inputs[index].rank == -1) {
            return false;
        }
    }
    if (rule->data) {
        node->output.rank = node->inputs[0].rank;
        memcpy(node->output.shape, node->inputs[0].shape, sizeof node->output.shape);
    }
    rule->apply(node);
    return !node->is_unknown;
}

static bool reduces_all(ferry_flow_node *node, ferry_proto_span op) {
    return ferry_onnx_is_among(op,
                               " ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ") &&
           !ferry_flow_input(node, 1) && ferry_flow_attribute(node, "axes").size_bytes == 0 &&
           !ferry_flow_integer(node, "noop_with_empty_axes", 0);
}

void ferry_flow_apply(ferry_flow_node *node) {
    ferry_proto_span op = ferry_onnx_bytes(node->bytes, ONNX_NODE_OP);
    bool is_standard = ferry_onnx_is_standard(ferry_onnx_bytes(node->bytes, ONNX_NODE_DOMAIN));
    ferry_flow *output = &node->output;
    *output = (ferry_flow){0};
    node->rule = is_standard ? find_rule(op) : NULL;
    node->is_unknown = false;
    node->how = NULL;
    memset(node->along, 0, sizeof node->along);
    bool has_rule = apply_rule(node);
    if (!has_rule) {
        *output = (ferry_flow){.rank = -1};
        for (size_t index = 0; index < node->input_count; index++) {
            ferry_flow_blur(output, &node->inputs[index]);
        }
    } else if (output->element_count == 0) {
        settle(node);
    }
    for (int index = 0; index < output->element_count; index++) {
        output->kind = output->elements[index].rows ? FERRY_FLOW_COUNTED : output->kind;
    }
    ferry_flow_follow_padding(node, has_rule);
    // These take their inputs whole, wherever the rows are.
    bool has_rows = false;
    for (size_t index = 0; index < node->input_count; index++) {
        has_rows |= node->inputs[index].kind >= FERRY_FLOW_ROWS;
    }
    if (has_rows && ferry_onnx_is_among(
                        op, " DynamicQuantizeLinear DynamicQuantizeLSTM DynamicQuantizeMatMul ")) {
        mix(node, "takes one scale from the whole batch");
    } else if (has_rows && ferry_onnx_is_among(op, " Compress NonMaxSuppression NonZero Unique ")) {
        mix(node, "lists what it finds in the whole batch");
        output->holds_finds = true;
    } else if (has_rows && !node->is_in_loop && reduces_all(node, op)) {
        mix(node, ALONG_ROWS);
    } else if (output->kind == FERRY_FLOW_SHARED &&
               ferry_onnx_is_among(
                   op, " Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform "
                       "RandomUniformLike ")) {
        mix(node, "draws once for the whole batch");
    }
}
