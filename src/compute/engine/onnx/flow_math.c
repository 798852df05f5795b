// Where the rows go in ops that compute.
#include "compute/engine/onnx/flow.h"

// Ops on each element. Those that graphs compute shapes with are evaluated.

enum {
    OPAQUE,
    SAME,
    ABS,
    ADD,
    SUB,
    MUL,
    DIV,
    MOD,
    EQUAL,
    WHERE
};

static ferry_length evaluate(int op, ferry_length first, ferry_length second, ferry_length third) {
    bool are_fixed = length_is_fixed(first) && length_is_fixed(second);
    bool can_divide = are_fixed && first.factor >= 0 && second.factor > 0;
    if (op == SAME || (op == ABS && first.factor >= 0)) {
        return first;
    }
    if (op == ABS || op == MUL) {
        return length_multiply(first, op == ABS ? length_of(-1) : second);
    }
    if (op == ADD || op == SUB) {
        second = length_multiply(second, length_of(op == ADD ? 1 : -1));
        return length_is(second, 0) ? first : length_add(first, second);
    }
    if (op == DIV && length_is_fixed(second)) {
        return can_divide ? length_of(first.factor / second.factor) : length_divide(first, second);
    }
    if (op == MOD && can_divide) {
        return length_of(first.factor % second.factor);
    }
    if (op == EQUAL &&
        (are_fixed || length_equal(first, second) || (first.factor < 0) != (second.factor < 0))) {
        return length_of(length_equal(first, second));
    }
    if (op == WHERE && length_is_fixed(first)) {
        return first.factor ? second : third;
    }
    return length_unknown(first.rows || second.rows || third.rows);
}

static void each_element(ferry_flow_node *node) {
    int count = node->rule->detail != OPAQUE && node->input_count <= 3;
    for (size_t index = 0; index < node->input_count; index++) {
        const ferry_flow *input = ferry_flow_input(node, index);
        if (input && ferry_flow_is_in(node->rule->data, index)) {
            ferry_flow_broadcast(node, input->shape, input->rank);
        }
        count = count && input && input->element_count ? FERRY_MAX(count, input->element_count) : 0;
    }
    for (int place = 0; place < count; place++) {
        ferry_length operands[] = {length_of(0), length_of(0), length_of(0)};
        for (size_t index = 0; index < node->input_count; index++) {
            const ferry_flow *input = &node->inputs[index];
            operands[index] = input->elements[place % input->element_count];
        }
        node->output.elements[node->output.element_count++] =
            evaluate(node->rule->detail, operands[0], operands[1], operands[2]);
    }
}

static void cast(ferry_flow_node *node) {
    ferry_dtype dtype = ferry_onnx_dtype_of((uint64_t)ferry_flow_integer(node, "to", 0));
    if (dtype == FERRY_DTYPE_INT32 || dtype == FERRY_DTYPE_INT64) {
        each_element(node);
    }
}

// The second input only gives a dtype.
static void cast_like(ferry_flow_node *node) {
    node->input_count = 1;
}

// Ops along some axes.

static int axis_of(ferry_flow_node *node, int fallback) {
    return ferry_flow_axis(node, ferry_flow_integer(node, "axis", fallback), node->output.rank);
}

static void along_axis(ferry_flow_node *node) {
    ferry_flow_work_along(node, node->inputs, 1U << axis_of(node, -1));
}

static void from_axis(ferry_flow_node *node) {
    ferry_flow_work_along(node, node->inputs, ~0U << axis_of(node, node->rule->detail));
}

static void softmax(ferry_flow_node *node) {
    (node->opset < 13 ? from_axis : along_axis)(node);
}

static void top_k(ferry_flow_node *node) {
    along_axis(node);
    node->output.shape[axis_of(node, -1)] = length_unknown(false);
}

static void accumulate(ferry_flow_node *node) {
    ferry_flow axis = ferry_flow_list(node, NULL, 1);
    ferry_flow_work_along(node, node->inputs, ferry_flow_axes(node, &axis, node->output.rank));
}

static void normalize_batch(ferry_flow_node *node) {
    // Before that attribute, it was more outputs that meant training.
    size_t output_count = 0;
    FERRY_ONNX_EACH(name, node->bytes, ONNX_NODE_OUTPUT) {
        output_count += name.size_bytes > 0;
    }
    bool is_training = ferry_flow_integer(node, "training_mode", 0) || output_count > 1;
    ferry_flow_work_along(node, node->inputs, is_training ? ~0U : 1U << 1);
}

static void normalize_axes(ferry_flow_node *node) {
    ferry_flow axes = ferry_flow_list(node, "axes", SIZE_MAX);
    ferry_flow_work_along(node, node->inputs,
                          ferry_flow_axes(node, &axes, node->output.rank) ?: ~(1U << 1));
}

static void reduce_along(ferry_flow_node *node, uint32_t mask) {
    const ferry_flow *input = node->inputs;
    bool keeps_axes = ferry_flow_integer(node, "keepdims", 1);
    ferry_flow_note_along(node, input, mask);
    node->output.rank = 0;
    for (int axis = 0; axis < input->rank; axis++) {
        if (!(mask >> axis & 1) || keeps_axes) {
            ferry_flow_append(node, mask >> axis & 1 ? length_of(1) : input->shape[axis]);
        }
    }
}

static void reduce(ferry_flow_node *node) {
    ferry_flow axes = ferry_flow_list(node, "axes", 1);
    uint32_t otherwise = ferry_flow_integer(node, "noop_with_empty_axes", 0) ? 0 : ~0U;
    reduce_along(node, ferry_flow_axes(node, &axes, node->output.rank) ?: otherwise);
}

static void find_extreme(ferry_flow_node *node) {
    reduce_along(node, 1U << axis_of(node, 0));
}

// Ops that take their first axis for a batch, and give the others new lengths.
static void each_sample(ferry_flow_node *node) {
    for (size_t index = 0; index < node->input_count; index++) {
        if (ferry_flow_is_in(node->rule->data, index)) {
            ferry_flow_work_along(node, &node->inputs[index], ~1U);
        }
    }
    for (int axis = 1; axis < node->output.rank; axis++) {
        bool is_global = node->rule->detail && axis > 1;
        node->output.shape[axis] = is_global ? length_of(1) : length_unknown(false);
    }
}

// Products.

static void multiply(ferry_flow_node *node) {
    const ferry_flow *left = node->inputs;
    const ferry_flow *right = ferry_flow_input(node, (size_t)node->rule->detail);
    if (!right || left->rank == 0 || right->rank == 0) {
        node->is_unknown = true;
        return;
    }
    int right_depth = FERRY_MAX(right->rank - 2, 0);
    ferry_flow_work_along(node, left, 1U << (left->rank - 1));
    ferry_flow_work_along(node, right, 1U << right_depth);
    node->output.rank = FERRY_MAX(left->rank - 2, 0);
    ferry_flow_broadcast(node, right->shape, right_depth);
    if (left->rank > 1) {
        ferry_flow_append(node, left->shape[left->rank - 2]);
    }
    if (right->rank > 1) {
        ferry_flow_append(node, right->shape[right->rank - 1]);
    }
}

static void gemm(ferry_flow_node *node) {
    node->output.rank = 0;
    for (size_t index = 0; index < 2; index++) {
        const ferry_flow *matrix = ferry_flow_input(node, index);
        if (!matrix || matrix->rank != 2) {
            node->is_unknown = true;
            return;
        }
        size_t kept = index ^ (ferry_flow_integer(node, index ? "transB" : "transA", 0) != 0);
        ferry_flow_work_along(node, matrix, 1U << (1 - kept));
        ferry_flow_append(node, matrix->shape[kept]);
    }
    if (ferry_flow_input(node, 2)) {
        ferry_flow_broadcast(node, node->inputs[2].shape, node->inputs[2].rank);
    }
}

// The labels of one tensor's axes in an Einsum. Those of "..." count down to 1, so they line up.
typedef struct term {
    uint8_t labels[2 * FERRY_FLOW_MAX_RANK];
    int rank;
    int letter_count;
} term;

static term read_term(ferry_flow_node *node, ferry_proto_span equation, size_t index, int dots) {
    term found = {0};
    for (size_t place = 0, passed = 0; place < equation.size_bytes; place++) {
        uint8_t label = equation.data[place];
        passed += label == ',' || label == '>';
        if (passed == index && label >= 'A' && found.rank < (int)sizeof found.labels) {
            found.labels[found.rank++] = label;
            found.letter_count++;
        }
        while (passed == index && label == '.' && dots > 0 &&
               found.rank < (int)sizeof found.labels) {
            found.labels[found.rank++] = (uint8_t)dots--;
        }
    }
    node->is_unknown |= found.rank > FERRY_FLOW_MAX_RANK;
    return found;
}

static int dots_of(ferry_flow_node *node, ferry_proto_span equation, size_t index) {
    return node->inputs[index].rank - read_term(node, equation, index, 0).letter_count;
}

// It works along each axis whose label the output lacks, or that an operand has twice.
static void einsum(ferry_flow_node *node) {
    ferry_proto_span equation =
        ferry_onnx_bytes(ferry_flow_attribute(node, "equation"), ONNX_ATTRIBUTE_STRING);
    node->is_unknown |= equation.size_bytes == 0 || equation.size_bytes > 256 ||
                        !memchr(equation.data, '>', equation.size_bytes);
    int most_dots = 0;
    for (size_t index = 0; index < node->input_count && !node->is_unknown; index++) {
        most_dots = FERRY_MAX(most_dots, dots_of(node, equation, index));
    }
    term output = read_term(node, equation, node->input_count, most_dots);
    node->output.rank = 0;
    for (size_t index = 0; index < node->input_count && !node->is_unknown; index++) {
        const ferry_flow *input = &node->inputs[index];
        term own = read_term(node, equation, index, dots_of(node, equation, index));
        node->is_unknown |= own.rank != input->rank;
        ferry_length shape[FERRY_FLOW_MAX_RANK];
        uint32_t kept = 0;
        for (int axis = 0; axis < output.rank && !node->is_unknown; axis++) {
            const uint8_t *first = memchr(own.labels, output.labels[axis], (size_t)own.rank);
            shape[axis] = first ? input->shape[first - own.labels] : length_of(1);
            if (first && first == memrchr(own.labels, *first, (size_t)own.rank)) {
                kept |= 1U << (first - own.labels);
            }
        }
        ferry_flow_work_along(node, input, ~kept);
        ferry_flow_broadcast(node, shape, output.rank);
    }
}

// The inputs are the sequences, three of weights, the lengths and the first states.
static void recur(ferry_flow_node *node) {
    const ferry_flow *weights = ferry_flow_input(node, 2);
    if (node->output.rank != 3 || !weights || weights->rank != 3) {
        node->is_unknown = true;
        return;
    }
    bool is_batch_first = ferry_flow_integer(node, "layout", 0);
    uint32_t others = is_batch_first ? ~1U : ~2U;
    ferry_flow_work_along(node, node->inputs, others);
    ferry_flow_work_along(node, ferry_flow_input(node, 5), others);
    ferry_flow_work_along(node, ferry_flow_input(node, 6), others);
    const ferry_length *shape = node->inputs[0].shape;
    node->output.rank = is_batch_first;
    if (node->output_index == 0) {
        ferry_flow_append(node, shape[is_batch_first]);
    }
    ferry_flow_append(node, weights->shape[0]);
    if (!is_batch_first) {
        ferry_flow_append(node, shape[1]);
    }
    ferry_flow_append(node, weights->shape[2]);
}

#define ALL UINT32_MAX

const ferry_flow_rule ferry_flow_math_rules[] = {
    {" Acos Acosh And Asin Asinh Atan Atanh Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr "
     "BitwiseXor Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid "
     "HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Neg Not Or Pow PRelu "
     "RandomNormalLike RandomUniformLike Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh "
     "Softplus Softsign Sqrt Sum Swish Tan Tanh ThresholdedRelu Xor ",
     each_element, .data = ALL},
    {" DequantizeLinear Dropout QuantizeLinear ", each_element, 1, .more_outputs = 1},
    {" Identity ", each_element, ALL, .detail = SAME},
    {" Abs ", each_element, ALL, .detail = ABS},
    {" Add ", each_element, ALL, .detail = ADD},
    {" Sub ", each_element, ALL, .detail = SUB},
    {" Mul ", each_element, ALL, .detail = MUL},
    {" Div ", each_element, ALL, .detail = DIV},
    {" Mod ", each_element, ALL, .detail = MOD},
    {" Equal ", each_element, ALL, .detail = EQUAL},
    {" Where ", each_element, ALL, .detail = WHERE},
    {" Cast ", cast, 1, .detail = SAME},
    {" CastLike ", cast_like, .data = 1},
    {" LpNormalization ", along_axis, .data = 1},
    {" Hardmax LogSoftmax Softmax ", softmax, 1, .detail = 1},
    {" LayerNormalization RMSNormalization ", from_axis, 1, .detail = -1},
    {" GroupNormalization InstanceNormalization LRN ", from_axis, 1, .detail = 1},
    {" Trilu ", from_axis, 1, .detail = -2},
    {" TopK ", top_k, 1, .more_outputs = 1},
    {" CumProd CumSum ", accumulate, .data = 1},
    {" BatchNormalization ", normalize_batch, .data = 1},
    {" MeanVarianceNormalization ", normalize_axes, .data = 1},
    {" ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd "
     "ReduceSum ReduceSumSquare ",
     reduce, .data = 1},
    {" ArgMax ArgMin ", find_extreme, .data = 1},
    {" AveragePool Conv ConvInteger ConvTranspose DepthToSpace LpPool MaxPool Multinomial "
     "QLinearConv SpaceToDepth Upsample ",
     each_sample, .data = 1},
    {" GlobalAveragePool GlobalLpPool GlobalMaxPool ", each_sample, 1, .detail = true},
    {" Resize ", each_sample, 1, .shapes = 1 << 3},
    {" GridSample ", each_sample, .data = 3},
    {" Attention RotaryEmbedding ", each_sample, .data = 7},
    {" MatMul MatMulInteger ", multiply, 3, .detail = 1},
    {" QLinearMatMul ", multiply, 1 | 1 << 3, .detail = 3},
    {" Gemm ", gemm, .data = 7},
    {" Einsum ", einsum, .data = ALL},
    {" GRU LSTM RNN ", recur, 1 | 7 << 4, .more_outputs = 2},
    {0},
};
