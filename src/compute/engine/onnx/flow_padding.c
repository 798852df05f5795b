// Whether an op lets padding reach a call's own elements.
//
// An op that works along no padded axis, and keeps each, ignores padding. One that works along such
// an axis ignores it if the tail, which is what lies past the call's length, is neutral for it:
// zero in a sum, or very low in a softmax. So tails are followed from the fill values through
// masks.
#include "compute/engine/onnx/flow.h"

#include "value/halves.h"
#include "value/node.h"

#include <math.h>
#include <stdio.h>

enum {
    ONNX_ATTRIBUTE_FLOAT = 2,
    ONNX_TENSOR_FLOAT_DATA = 4,
    ONNX_TENSOR_DOUBLE_DATA = 10,
};

// What masks add to a score, and what they put in the place of an element before a maximum.
#define MASKED_SCORE (-1e4)
#define MASKED_ELEMENT (-1e9)

static ferry_flow_number number_of(double value) {
    return (ferry_flow_number){!isnan(value), value};
}

// NaN if it is not known.
static double value_of(ferry_flow_number number) {
    return number.is_known ? number.value : NAN;
}

static bool is_among(const ferry_flow_node *node, const char *ops) {
    return ferry_onnx_is_among(ferry_onnx_bytes(node->bytes, ONNX_NODE_OP), ops);
}

// Constants.

static ferry_flow_number decode(uint64_t bits, ferry_dtype dtype) {
    union {
        uint64_t bits;
        float single;
        double real;
    } element = {bits};
    switch (dtype) {
    case FERRY_DTYPE_FLOAT16:
        return number_of(ferry_widen_float16((uint16_t)bits));
    case FERRY_DTYPE_FLOAT32:
        return number_of(element.single);
    case FERRY_DTYPE_FLOAT64:
        return number_of(element.real);
    case FERRY_DTYPE_BOOL:
    case FERRY_DTYPE_INT32:
        return number_of((int32_t)bits);
    default:
        return number_of(dtype == FERRY_DTYPE_INT64 ? (double)(int64_t)bits : NAN);
    }
}

ferry_flow_number ferry_flow_read_number(ferry_proto_span tensor) {
    ferry_dtype dtype = ferry_onnx_dtype_of(ferry_onnx_integer(tensor, ONNX_TENSOR_ELEMENT));
    ferry_proto_reader reader = {.rest = tensor};
    for (ferry_proto_field field; ferry_proto_next(&reader, &field);) {
        ferry_proto_reader packed = {.rest = field.bytes};
        bool is_plain = field.number == ONNX_TENSOR_RAW_DATA ||
                        field.number == ONNX_TENSOR_FLOAT_DATA ||
                        field.number == ONNX_TENSOR_DOUBLE_DATA;
        if (!is_plain && field.number != ONNX_TENSOR_INT32_DATA &&
            field.number != ONNX_TENSOR_INT64_DATA) {
            continue;
        }
        uint64_t bits = 0;
        if (field.type != FERRY_PROTO_BYTES) {
            return decode(field.integer, dtype);
        }
        if (is_plain && field.bytes.size_bytes > 0 && field.bytes.size_bytes <= sizeof bits) {
            memcpy(&bits, field.bytes.data, field.bytes.size_bytes);
            return decode(bits, dtype);
        }
        if (!is_plain && ferry_proto_next_varint(&packed, &bits)) {
            return decode(bits, dtype);
        }
    }
    return number_of(NAN);
}

ferry_flow_number ferry_flow_read_float(ferry_proto_span attribute) {
    ferry_proto_field field;
    return ferry_proto_find(attribute, ONNX_ATTRIBUTE_FLOAT, FERRY_PROTO_FIXED32, &field)
               ? decode(field.integer, FERRY_DTYPE_FLOAT32)
               : number_of(NAN);
}

// Tails. In these functions NaN stands for any number.

static double cast(ferry_flow_node *node, double value) {
    ferry_dtype dtype = ferry_onnx_dtype_of((uint64_t)ferry_flow_integer(node, "to", 0));
    if (value == 0 || value == 1 || dtype == FERRY_DTYPE_FLOAT32 || dtype == FERRY_DTYPE_FLOAT64) {
        return value;
    }
    bool is_float = dtype == FERRY_DTYPE_FLOAT16 || ferry_flow_is_op(node, "CastLike");
    return isnan(value) ? NAN : dtype == FERRY_DTYPE_BOOL ? 1 : is_float ? value : NAN;
}

// A masked score stays one, whatever is added. A constant lowers all scores, and so masks none.
static double add(const ferry_flow_node *node, double left, double right) {
    bool has_constant = false;
    for (size_t index = 0; index < node->input_count; index++) {
        has_constant |= node->inputs[index].constant.is_known;
    }
    double either = isnan(left) ? right : left;
    return isnan(left + right) && !has_constant && either <= MASKED_SCORE ? either : left + right;
}

static double compare(const ferry_flow_node *node, double left, double right) {
    const char *ops = left < right   ? " Less LessOrEqual "
                      : left > right ? " Greater GreaterOrEqual "
                                     : " Equal GreaterOrEqual LessOrEqual ";
    return isnan(left) || isnan(right) ? NAN : (double)is_among(node, ops);
}

static double evaluate(ferry_flow_node *node, const double *operands) {
    double first = operands[0];
    double second = operands[1];
    if (is_among(node, " Expand Identity ")) {
        return first;
    }
    if (is_among(node, " Cast CastLike ")) {
        return cast(node, first);
    }
    if (is_among(node, " Add Sub ")) {
        return add(node, first, ferry_flow_is_op(node, "Add") ? second : -second);
    }
    if (is_among(node, " And Mul ")) {
        return first == 0 || second == 0 ? 0 : first * second;
    }
    if (is_among(node, " Equal Greater GreaterOrEqual Less LessOrEqual ")) {
        return compare(node, first, second);
    }
    if (ferry_flow_is_op(node, "Where")) {
        return isnan(first) ? NAN : first != 0 ? second : operands[2];
    }
    if (ferry_flow_is_op(node, "Exp")) {
        return first <= MASKED_SCORE ? 0 : first == 0 ? 1 : NAN;
    }
    if (is_among(node, " Neg Not ")) {
        return ferry_flow_is_op(node, "Not") ? 1 - first : -first;
    }
    return first == 0 && is_among(node, " Abs Div Gelu LeakyRelu Relu Sqrt Tanh ") ? 0 : NAN;
}

// Of the output of an op on each element: the tail on `axis`, or with -1 the constant.
static ferry_flow_number evaluate_at(ferry_flow_node *node, int axis) {
    double operands[] = {NAN, NAN, NAN};
    for (size_t index = 0; index < FERRY_MIN(node->input_count, FERRY_LENGTH(operands)); index++) {
        const ferry_flow *input = &node->inputs[index];
        int own = axis - (node->output.rank - input->rank);
        bool has_tail = axis >= 0 && own >= 0 && own < input->rank && !input->constant.is_known;
        operands[index] = value_of(has_tail ? input->padding.tails[own] : input->constant);
    }
    return number_of(evaluate(node, operands));
}

// The first padded axis from `axis` on, or the rank.
static int next_padded(const ferry_flow *flow, int axis) {
    while (axis < flow->rank && !length_is_padded(flow->shape[axis])) {
        axis++;
    }
    return axis;
}

static int count_padded(const ferry_flow *flow, uint32_t mask) {
    int count = 0;
    for (int axis = 0; axis < flow->rank; axis++) {
        count += (mask >> axis & 1) && length_is_padded(flow->shape[axis]);
    }
    return count;
}

// For an op that keeps the elements' order. Returns whether each padded axis keeps its stride.
static bool keep_tails(const ferry_flow *input, ferry_flow *output) {
    int from = next_padded(input, 0);
    int to = next_padded(output, 0);
    for (; from < input->rank && to < output->rank;
         from = next_padded(input, from + 1), to = next_padded(output, to + 1)) {
        if (!length_equal(length_product(input->shape, from, input->rank),
                          length_product(output->shape, to, output->rank))) {
            return false;
        }
        output->padding.tails[to] = input->padding.tails[from];
    }
    return from == input->rank && to == output->rank;
}

// Returns whether the elements stay at their places on the padded axes.
static bool follow_tails(ferry_flow_node *node) {
    const ferry_flow *input = node->inputs;
    ferry_flow *output = &node->output;
    if (is_among(node, " Flatten Reshape Squeeze Unsqueeze ")) {
        output->constant = input->constant;
        return keep_tails(input, output);
    }
    if (ferry_flow_is_op(node, "Transpose")) {
        ferry_flow order = ferry_flow_list(node, "perm", SIZE_MAX);
        for (int axis = 0; axis < output->rank; axis++) {
            int64_t from = axis < order.element_count ? order.elements[axis].factor : -1 - axis;
            output->padding.tails[axis] =
                input->padding.tails[ferry_flow_axis(node, from, output->rank)];
        }
    } else if (node->rule->data) {
        output->constant = evaluate_at(node, -1);
        for (int axis = next_padded(output, 0); axis < output->rank;
             axis = next_padded(output, axis + 1)) {
            output->padding.tails[axis] = evaluate_at(node, axis);
        }
    }
    return true;
}

// Ops along a padded axis.

// The one tail that the node's input at `index` has on the padded axes that it works along.
static double tail_along(const ferry_flow_node *node, size_t index) {
    const ferry_flow *input = &node->inputs[index];
    double tail = NAN;
    for (int axis = 0, count = 0; axis < input->rank; axis++) {
        if ((node->along[index] >> axis & 1) && length_is_padded(input->shape[axis])) {
            double own = value_of(input->padding.tails[axis]);
            tail = count++ == 0 || own == tail ? own : NAN;
        }
    }
    return tail;
}

static ferry_padding_effect judge_tail(double tail, bool is_neutral) {
    return is_neutral    ? FERRY_PADDING_IGNORED
           : isnan(tail) ? FERRY_PADDING_UNKNOWN
                         : FERRY_PADDING_SEEN;
}

static ferry_padding_effect judge_recurrence(ferry_flow_node *node) {
    ferry_proto_span direction =
        ferry_onnx_bytes(ferry_flow_attribute(node, "direction"), ONNX_ATTRIBUTE_STRING);
    bool is_forward = direction.size_bytes == 0 || ferry_onnx_is(direction, "forward");
    if (ferry_flow_input(node, 4)) {
        return FERRY_PADDING_UNKNOWN; // It is told lengths, which may be the calls' own.
    }
    return is_forward && node->output_index == 0 ? FERRY_PADDING_IGNORED : FERRY_PADDING_SEEN;
}

static ferry_padding_effect judge_along(ferry_flow_node *node) {
    double tail = tail_along(node, 0);
    if (is_among(node, " ReduceL1 ReduceL2 ReduceLogSum ReduceSum ReduceSumSquare ")) {
        return judge_tail(tail, tail == 0);
    }
    if (is_among(node, " Gemm MatMul ")) {
        return judge_tail(NAN, tail == 0 || tail_along(node, 1) == 0);
    }
    if (is_among(node, " LogSoftmax ReduceLogSumExp Softmax ")) {
        for (int axis = 0; ferry_flow_is_op(node, "Softmax") && axis < node->output.rank; axis++) {
            bool is_zero =
                tail <= MASKED_SCORE && count_padded(node->inputs, node->along[0] & 1U << axis) > 0;
            node->output.padding.tails[axis] = number_of(is_zero ? 0 : NAN);
        }
        return judge_tail(tail, tail <= MASKED_SCORE);
    }
    if (is_among(node, " ArgMax ArgMin ReduceMax ReduceMin ")) {
        double lowest = is_among(node, " ArgMax ReduceMax ") ? tail : -tail;
        return lowest <= MASKED_ELEMENT ? FERRY_PADDING_IGNORED : FERRY_PADDING_SEEN;
    }
    if (is_among(node, " GRU LSTM RNN ")) {
        return judge_recurrence(node);
    }
    if (is_among(node, " CumProd CumSum Trilu ")) {
        return judge_tail(NAN, !ferry_flow_integer(node, "reverse", 0));
    }
    const ferry_flow *place = ferry_flow_is_op(node, "Gather") ? ferry_flow_input(node, 1) : NULL;
    if (place && place->constant.is_known && place->constant.value <= 0) {
        return place->constant.value == 0 ? FERRY_PADDING_IGNORED : FERRY_PADDING_SEEN;
    }
    return is_among(node, " GlobalAveragePool GlobalMaxPool GroupNormalization Hardmax "
                          "InstanceNormalization LayerNormalization MaxPool ReduceMean TopK ")
               ? FERRY_PADDING_SEEN
               : FERRY_PADDING_UNKNOWN;
}

// Whether it picks elements where padding may be, or by values that padding may have changed. That
// goes well for most calls, so comparisons would not show it.
static bool picks_in_doubt(const ferry_flow_node *node, bool has_rule) {
    ferry_flow_padding padding = {0};
    const ferry_flow *input = ferry_flow_input(node, 0);
    if (!input) {
        return false;
    }
    if (has_rule) {
        padding = input->padding;
    } else {
        ferry_flow_blur_padding(&padding, input);
    }
    bool is_open = !has_rule;
    for (int axis = 0; axis < input->rank; axis++) {
        is_open |= (node->along[0] >> axis & 1) && input->shape[axis].symbol != 1 &&
                   !length_is_padded(input->shape[axis]);
    }
    return padding.effect != FERRY_PADDING_IGNORED &&
           (is_among(node, " ArgMax ArgMin Hardmax TopK ") ||
            (is_open && is_among(node, " GlobalMaxPool ReduceMax ReduceMin ")));
}

// Lengths as numbers.

bool ferry_flow_holds_padded_length(const ferry_flow *flow) {
    bool holds = false;
    for (int index = 0; index < flow->element_count; index++) {
        holds |= length_is_padded(flow->elements[index]);
    }
    return holds;
}

// Whether a padded length among the elements of an input stays one, or becomes that of an axis.
static bool keeps_lengths(const ferry_flow_node *node, size_t index) {
    const ferry_flow *output = &node->output;
    if (ferry_flow_is_in(node->rule->shapes, index) || ferry_flow_is_op(node, "Range")) {
        bool cuts = is_among(node, " Resize Slice Tile ");
        bool keeps = count_padded(output, ~0U) > 0;
        for (int axis = 0; cuts && axis < output->rank; axis++) {
            keeps &= length_is_padded(output->shape[axis]) ||
                     length_equal(output->shape[axis], node->inputs[0].shape[axis]);
        }
        return keeps;
    }
    bool are_known = output->element_count > 0;
    for (int place = 0; place < output->element_count; place++) {
        are_known &=
            output->elements[place].symbol == 1 || length_is_padded(output->elements[place]);
    }
    return are_known || (output->element_count > 0 && is_among(node, " Concat Gather Slice "));
}

static ferry_padding_effect judge_rule(ferry_flow_node *node) {
    bool is_plain = follow_tails(node);
    bool is_measured = ferry_flow_is_op(node, "Shape") && node->output.element_count > 0;
    bool works_along = false;
    int kept_count = count_padded(&node->output, ~0U);
    for (size_t index = 0; index < node->input_count; index++) {
        const ferry_flow *input = &node->inputs[index];
        uint32_t along = index < FERRY_FLOW_NOTED_INPUTS ? node->along[index] : 0;
        works_along |= count_padded(input, along) > 0;
        is_plain &= count_padded(input, ~along) <= kept_count || is_measured;
        is_plain &= !ferry_flow_holds_padded_length(input) || keeps_lengths(node, index);
    }
    ferry_padding_effect effect = works_along ? judge_along(node) : FERRY_PADDING_IGNORED;
    return is_plain || effect == FERRY_PADDING_SEEN ? effect : FERRY_PADDING_UNKNOWN;
}

static void raise_effect(ferry_flow_padding *padding, const ferry_flow_padding *source) {
    if (source->effect > padding->effect) {
        padding->effect = source->effect;
        memcpy(padding->op, source->op, sizeof padding->op);
    }
}

void ferry_flow_blur_padding(ferry_flow_padding *padding, const ferry_flow *source) {
    raise_effect(padding, &source->padding);
    if (count_padded(source, ~0U) > 0 || ferry_flow_holds_padded_length(source)) {
        raise_effect(padding, &(ferry_flow_padding){.effect = FERRY_PADDING_UNKNOWN});
    }
}

void ferry_flow_follow_padding(ferry_flow_node *node, bool has_rule) {
    ferry_flow_padding *padding = &node->output.padding;
    ferry_flow_padding own = {0};
    if (has_rule) {
        *padding = own;
        for (size_t index = 0; index < node->input_count; index++) {
            raise_effect(padding, &node->inputs[index].padding);
        }
        own.effect = judge_rule(node);
    }
    own.effect = picks_in_doubt(node, has_rule) ? FERRY_PADDING_SEEN : own.effect;
    ferry_proto_span op = ferry_onnx_bytes(node->bytes, ONNX_NODE_OP);
    if (own.effect == FERRY_PADDING_SEEN) {
        snprintf(own.op, sizeof own.op, "%.*s", (int)op.size_bytes, (const char *)op.data);
    }
    raise_effect(padding, &own);
}
