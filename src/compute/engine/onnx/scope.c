#include "compute/engine/onnx/scope.h"

static const ferry_onnx_facts unknown = {.dtype = FERRY_DTYPE_COUNT};

static uint64_t hash_of(ferry_proto_span name) {
    return name.size_bytes > 0 ? ferry_hash_bytes(0, name.data, name.size_bytes) : 0;
}

static ferry_onnx_symbol *find_here(ferry_onnx_scope *scope, ferry_proto_span name) {
    for (ferry_slot *slot = ferry_table_find(&scope->table, hash_of(name)); slot;
         slot = ferry_table_find_next(slot)) {
        ferry_onnx_symbol *symbol = FERRY_OWNER(slot, ferry_onnx_symbol, slot);
        if (ferry_proto_span_equal(symbol->name, name)) {
            return symbol;
        }
    }
    return NULL;
}

ferry_onnx_symbol *ferry_onnx_scope_enter(ferry_onnx_scope *scope, ferry_proto_span name) {
    ferry_onnx_symbol *symbol = find_here(scope, name);
    if (symbol) {
        return symbol;
    }
    symbol = malloc(sizeof *symbol);
    if (!symbol) {
        scope->has_failed = true;
        return NULL;
    }
    *symbol = (ferry_onnx_symbol){.older = scope->newest, .name = name, .facts = unknown};
    scope->newest = symbol;
    ferry_table_insert(&scope->table, &symbol->slot, hash_of(name));
    return symbol;
}

void ferry_onnx_scope_clear(ferry_onnx_scope *scope) {
    ferry_table_clear(&scope->table);
    while (scope->newest) {
        ferry_onnx_symbol *symbol = scope->newest;
        scope->newest = symbol->older;
        free(symbol);
    }
}

ferry_onnx_facts ferry_onnx_scope_find(ferry_onnx_scope *scope, ferry_proto_span name) {
    for (; scope && !scope->has_failed && name.size_bytes > 0; scope = scope->outer) {
        const ferry_onnx_symbol *symbol = find_here(scope, name);
        if (symbol) {
            return symbol->definitions == 1 ? symbol->facts : unknown;
        }
    }
    return unknown;
}

// The low half decides, so that one rule serves int32 and int64.
static bool is_safe(uint64_t bits) {
    return (uint32_t)bits != 0 && (uint32_t)bits != UINT32_MAX;
}

static bool holds_safe_divisors(const ferry_proto_field *field, size_t element_bytes) {
    bool is_all_safe = true;
    uint64_t bits = 0;
    if (field->number == ONNX_TENSOR_RAW_DATA) {
        for (size_t offset = 0; offset + element_bytes <= field->bytes.size_bytes;
             offset += element_bytes) {
            memcpy(&bits, field->bytes.data + offset, element_bytes);
            is_all_safe &= is_safe(bits);
        }
    } else if (field->number == ONNX_TENSOR_INT32_DATA || field->number == ONNX_TENSOR_INT64_DATA) {
        ferry_proto_reader packed = {.rest = field->bytes};
        while (ferry_proto_next_varint(&packed, &bits)) {
            is_all_safe &= is_safe(bits);
        }
        is_all_safe &= field->type == FERRY_PROTO_BYTES || is_safe(field->integer);
    }
    return is_all_safe && field->number != ONNX_TENSOR_EXTERNAL_DATA;
}

static ferry_onnx_facts facts_of_tensor(ferry_proto_span tensor) {
    ferry_dtype dtype = ferry_onnx_dtype_of(ferry_onnx_integer(tensor, ONNX_TENSOR_ELEMENT));
    bool is_safe_divisor = dtype == FERRY_DTYPE_INT32 || dtype == FERRY_DTYPE_INT64;
    ferry_proto_reader reader = {.rest = tensor};
    ferry_proto_field field;
    while (is_safe_divisor && ferry_proto_next(&reader, &field)) {
        is_safe_divisor = holds_safe_divisors(&field, ferry_dtype_size(dtype));
    }
    return (ferry_onnx_facts){dtype, is_safe_divisor};
}

static ferry_onnx_facts facts_of_declaration(ferry_proto_span value) {
    ferry_proto_span type =
        ferry_onnx_bytes(ferry_onnx_bytes(value, ONNX_VALUE_TYPE), ONNX_TYPE_TENSOR);
    return (ferry_onnx_facts){
        .dtype = ferry_onnx_dtype_of(ferry_onnx_integer(type, ONNX_TENSOR_TYPE_ELEMENT))};
}

static void define(ferry_onnx_scope *scope, ferry_proto_span name, ferry_onnx_facts facts) {
    ferry_onnx_symbol *symbol = ferry_onnx_scope_enter(scope, name);
    if (symbol) {
        symbol->facts = facts;
        symbol->definitions++;
    }
}

// Old exporters list every initializer as an input too, which is not a second definition.
static void define_input(ferry_onnx_scope *scope, ferry_proto_span value) {
    ferry_proto_span name = ferry_onnx_bytes(value, ONNX_VALUE_NAME);
    ferry_onnx_facts declared = facts_of_declaration(value);
    ferry_onnx_symbol *symbol = find_here(scope, name);
    if (symbol && symbol->facts.dtype == declared.dtype) {
        symbol->facts = declared;
    } else {
        define(scope, name, declared);
    }
}

static void define_graph_values(ferry_onnx_scope *scope, ferry_proto_span graph) {
    FERRY_ONNX_EACH(item, graph, ONNX_GRAPH_INITIALIZER) {
        define(scope, ferry_onnx_bytes(item, ONNX_TENSOR_NAME), facts_of_tensor(item));
    }
    FERRY_ONNX_EACH(item, graph, ONNX_GRAPH_SPARSE_INITIALIZER) {
        ferry_proto_span values = ferry_onnx_bytes(item, ONNX_SPARSE_VALUES);
        define(scope, ferry_onnx_bytes(values, ONNX_TENSOR_NAME), unknown);
    }
    FERRY_ONNX_EACH(item, graph, ONNX_GRAPH_INPUT) {
        define_input(scope, item);
    }
}

static void learn(ferry_onnx_scope *scope, ferry_proto_span name, ferry_onnx_facts facts) {
    ferry_onnx_symbol *symbol = find_here(scope, name);
    if (symbol && facts.dtype != FERRY_DTYPE_COUNT) {
        symbol->facts = facts;
    }
}

void ferry_onnx_scope_fill(ferry_onnx_scope *scope, ferry_proto_span body, bool is_function) {
    FERRY_ONNX_EACH(node, body, is_function ? ONNX_FUNCTION_NODE : ONNX_GRAPH_NODE) {
        FERRY_ONNX_EACH(output, node, ONNX_NODE_OUTPUT) {
            define(scope, output, unknown);
        }
    }
    if (is_function) {
        FERRY_ONNX_EACH(item, body, ONNX_FUNCTION_INPUT) {
            define(scope, item, unknown);
        }
        return;
    }
    // An engine refuses a node whose output is not of the type that was declared for it.
    FERRY_ONNX_EACH(item, body, ONNX_GRAPH_VALUE_INFO) {
        learn(scope, ferry_onnx_bytes(item, ONNX_VALUE_NAME), facts_of_declaration(item));
    }
    define_graph_values(scope, body);
}

static const char floating_ops[] =
    " Acos Acosh Asin Asinh Atan Atanh Attention AveragePool BatchNormalization Ceil Celu Conv "
    "ConvTranspose Cos Cosh DequantizeLinear Dropout Elu Exp Floor GRU Gelu GlobalAveragePool "
    "GlobalLpPool GlobalMaxPool GroupNormalization HardSigmoid HardSwish Hardmax "
    "InstanceNormalization LRN LSTM LayerNormalization LeakyRelu Log LogSoftmax LpNormalization "
    "LpPool Mean Mish RMSNormalization RNN RandomNormal RandomNormalLike RandomUniform "
    "RandomUniformLike Reciprocal Round Selu Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Sum "
    "Tan Tanh ";
static const char ops_like_any_input[] =
    " Add Clip Concat Div Einsum Gemm MatMul Max Min Mod Mul PRelu Range Sub ";
static const char ops_like_first_input[] =
    " Abs Compress CumSum DepthToSpace Erf Expand Flatten Gather GatherElements GatherND "
    "GridSample "
    "Identity MaxPool Neg Pad Pow ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax "
    "ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ScatterElements "
    "ScatterND Sign Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unsqueeze ";

// The dtype of the first input from `first` to `last` that has a known one.
static ferry_dtype dtype_of_inputs(ferry_onnx_scope *scope, ferry_proto_span node, size_t first,
                                   size_t last) {
    ferry_dtype dtype = FERRY_DTYPE_COUNT;
    ferry_proto_span name;
    for (size_t index = 0; dtype == FERRY_DTYPE_COUNT && index <= last &&
                           ferry_onnx_next(&node, ONNX_NODE_INPUT, &name);
         index++) {
        dtype = index >= first ? ferry_onnx_scope_find(scope, name).dtype : dtype;
    }
    return dtype;
}

// Empty unless the node has just one, with a value of its own.
static ferry_proto_span only_attribute(ferry_proto_span node) {
    ferry_proto_span attribute = ferry_onnx_bytes(node, ONNX_NODE_ATTRIBUTE);
    bool is_only = ferry_onnx_count(node, ONNX_NODE_ATTRIBUTE) == 1 &&
                   ferry_onnx_bytes(attribute, ONNX_ATTRIBUTE_REFERENCE).size_bytes == 0;
    return is_only ? attribute : (ferry_proto_span){0};
}

static ferry_onnx_facts facts_of_constant(ferry_proto_span attribute) {
    switch (ferry_onnx_integer(attribute, ONNX_ATTRIBUTE_TYPE)) {
    case ONNX_HOLDS_TENSOR:
        return facts_of_tensor(ferry_onnx_bytes(attribute, ONNX_ATTRIBUTE_TENSOR));
    case ONNX_HOLDS_FLOAT:
    case ONNX_HOLDS_FLOATS:
        return (ferry_onnx_facts){.dtype = FERRY_DTYPE_FLOAT32};
    case ONNX_HOLDS_INT:
        return (ferry_onnx_facts){FERRY_DTYPE_INT64,
                                  is_safe(ferry_onnx_integer(attribute, ONNX_ATTRIBUTE_INT))};
    case ONNX_HOLDS_INTS:
        return (ferry_onnx_facts){.dtype = FERRY_DTYPE_INT64};
    default:
        return unknown;
    }
}

static ferry_dtype dtype_of_cast(ferry_proto_span node) {
    ferry_dtype dtype = FERRY_DTYPE_COUNT;
    size_t count = 0;
    FERRY_ONNX_EACH(attribute, node, ONNX_NODE_ATTRIBUTE) {
        if (ferry_onnx_is(ferry_onnx_bytes(attribute, ONNX_ATTRIBUTE_NAME), "to")) {
            dtype = ferry_onnx_dtype_of(ferry_onnx_integer(attribute, ONNX_ATTRIBUTE_INT));
            count += 1 + ferry_onnx_bytes(attribute, ONNX_ATTRIBUTE_REFERENCE).size_bytes;
        }
    }
    return count == 1 ? dtype : FERRY_DTYPE_COUNT;
}

static ferry_dtype dtype_of_output(ferry_onnx_scope *scope, ferry_proto_span node,
                                   ferry_proto_span op) {
    if (ferry_onnx_is_among(op, ops_like_any_input)) {
        return dtype_of_inputs(scope, node, 0, SIZE_MAX);
    }
    if (ferry_onnx_is_among(op, ops_like_first_input)) {
        return dtype_of_inputs(scope, node, 0, 0);
    }
    if (ferry_onnx_is_among(op, floating_ops)) {
        return FERRY_DTYPE_FLOAT32;
    }
    if (ferry_onnx_is_among(op, " CastLike Where ")) {
        return dtype_of_inputs(scope, node, 1, 2);
    }
    if (ferry_onnx_is_among(op, " ArgMax ArgMin NonZero Shape Size ")) {
        return FERRY_DTYPE_INT64;
    }
    return ferry_onnx_is(op, "Cast") ? dtype_of_cast(node) : FERRY_DTYPE_COUNT;
}

void ferry_onnx_scope_infer(ferry_onnx_scope *scope, ferry_proto_span node) {
    ferry_proto_span op = ferry_onnx_bytes(node, ONNX_NODE_OP);
    ferry_proto_span rest = node;
    ferry_proto_span output;
    if (!ferry_onnx_is_standard(ferry_onnx_bytes(node, ONNX_NODE_DOMAIN)) ||
        !ferry_onnx_next(&rest, ONNX_NODE_OUTPUT, &output)) {
        return;
    }
    ferry_onnx_facts facts = ferry_onnx_is_among(op, " Constant ConstantOfShape ")
                                 ? facts_of_constant(only_attribute(node))
                                 : (ferry_onnx_facts){.dtype = dtype_of_output(scope, node, op)};
    learn(scope, output, facts);
    while (ferry_onnx_is(op, "Split") && ferry_onnx_next(&rest, ONNX_NODE_OUTPUT, &output)) {
        learn(scope, output, facts);
    }
}
