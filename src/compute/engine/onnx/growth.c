// How much a model grows as an engine loads it. A few bytes can declare a sparse tensor of any
// size, and functions that each call the next one twice. Sizes are doubles, so that they cannot
// wrap.
#include "base/table.h"
#include "compute/engine/onnx/onnx.h"

// About what ONNX Runtime keeps for one.
#define NODE_BYTES 4096.0
#define MAX_ELEMENT_BYTES 32

// Of graphs and calls together.
#define MAX_DEPTH 200

typedef struct function {
    ferry_slot slot;
    ferry_proto_span body;
    ferry_proto_span identity[3]; // Its name, domain and overload.
    bool is_weighed;
    double size_bytes;
} function;

typedef struct estimate {
    ferry_table functions;
    size_t depth;
    bool is_too_deep;
} estimate;

static double weigh_body(estimate *self, ferry_proto_span body, uint32_t node_number, bool is_copy);

static double weigh_sparse(ferry_proto_span tensor) {
    ferry_dtype dtype = ferry_onnx_dtype_of(
        ferry_onnx_integer(ferry_onnx_bytes(tensor, ONNX_SPARSE_VALUES), ONNX_TENSOR_ELEMENT));
    double size_bytes = (double)(ferry_dtype_size(dtype) ?: MAX_ELEMENT_BYTES);
    ferry_proto_reader reader = {.rest = tensor};
    ferry_proto_field field;
    while (ferry_proto_next(&reader, &field)) {
        if (field.number != ONNX_SPARSE_DIMS) {
            continue;
        }
        size_bytes *= field.type == FERRY_PROTO_VARINT ? (double)field.integer : 1;
        ferry_proto_reader packed = {.rest = field.bytes};
        for (uint64_t length; ferry_proto_next_varint(&packed, &length);) {
            size_bytes *= (double)length;
        }
    }
    return size_bytes;
}

// With `is_copy`, inlining may repeat them, so what they hold counts in full.
static double weigh_attributes(estimate *self, ferry_proto_span owner, uint32_t number,
                               bool is_copy) {
    double size_bytes = 0;
    FERRY_ONNX_EACH(attribute, owner, number) {
        ferry_proto_reader reader = {.rest = attribute};
        ferry_proto_field field;
        while (ferry_proto_next(&reader, &field)) {
            if (field.number == ONNX_ATTRIBUTE_GRAPH || field.number == ONNX_ATTRIBUTE_GRAPHS) {
                size_bytes += weigh_body(self, field.bytes, ONNX_GRAPH_NODE, is_copy);
            } else if (field.number == ONNX_ATTRIBUTE_SPARSE_TENSOR ||
                       field.number == ONNX_ATTRIBUTE_SPARSE_TENSORS) {
                size_bytes += weigh_sparse(field.bytes);
            } else if (is_copy && field.number == ONNX_ATTRIBUTE_TENSOR) {
                size_bytes += (double)field.bytes.size_bytes;
            }
        }
    }
    return size_bytes;
}

static uint64_t hash_of(const ferry_proto_span *identity) {
    uint64_t hash = 0;
    for (size_t index = 0; index < 3; index++) {
        if (identity[index].size_bytes > 0) {
            hash = ferry_hash_bytes(hash, identity[index].data, identity[index].size_bytes);
        }
    }
    return hash;
}

static function *find_callee(estimate *self, ferry_proto_span node) {
    ferry_proto_span identity[] = {ferry_onnx_bytes(node, ONNX_NODE_OP),
                                   ferry_onnx_bytes(node, ONNX_NODE_DOMAIN),
                                   ferry_onnx_bytes(node, ONNX_NODE_OVERLOAD)};
    for (ferry_slot *slot = ferry_table_find(&self->functions, hash_of(identity)); slot;
         slot = ferry_table_find_next(slot)) {
        function *found = FERRY_OWNER(slot, function, slot);
        if (ferry_proto_span_equal(found->identity[0], identity[0]) &&
            ferry_proto_span_equal(found->identity[1], identity[1]) &&
            ferry_proto_span_equal(found->identity[2], identity[2])) {
            return found;
        }
    }
    return NULL;
}

// Each of a function's nodes may refer to what it was passed.
static double with_attributes(double body_bytes, double attribute_bytes) {
    return body_bytes * (1 + attribute_bytes / NODE_BYTES);
}

static double weigh_node(estimate *self, ferry_proto_span node, bool is_copy) {
    function *callee = find_callee(self, node);
    double own_bytes = is_copy ? NODE_BYTES : 0;
    double attribute_bytes = weigh_attributes(self, node, ONNX_NODE_ATTRIBUTE, is_copy || callee);
    if (!callee) {
        return own_bytes + attribute_bytes;
    }
    if (!callee->is_weighed) {
        self->depth++; // A default attribute may call the function too.
        double default_bytes = weigh_attributes(self, callee->body, ONNX_FUNCTION_ATTRIBUTE, true);
        self->depth--;
        callee->size_bytes = with_attributes(
            weigh_body(self, callee->body, ONNX_FUNCTION_NODE, true), default_bytes);
        callee->is_weighed = true;
    }
    return own_bytes + with_attributes(callee->size_bytes, attribute_bytes);
}

static double weigh_body(estimate *self, ferry_proto_span body, uint32_t node_number,
                         bool is_copy) {
    self->is_too_deep |= ++self->depth > MAX_DEPTH;
    double size_bytes = 0;
    bool is_graph = node_number == ONNX_GRAPH_NODE;
    ferry_proto_reader reader = {.rest = body};
    ferry_proto_field field;
    while (!self->is_too_deep && ferry_proto_next(&reader, &field)) {
        if (field.number == node_number) {
            size_bytes += weigh_node(self, field.bytes, is_copy);
        } else if (is_graph && field.number == ONNX_GRAPH_SPARSE_INITIALIZER) {
            size_bytes += weigh_sparse(field.bytes);
        } else if (is_graph && is_copy && field.number == ONNX_GRAPH_INITIALIZER) {
            size_bytes += (double)field.bytes.size_bytes;
        }
    }
    self->depth--;
    return size_bytes;
}

ferry_status ferry_onnx_check_growth(ferry_proto_span model, uint64_t max_bytes,
                                     ferry_error *error) {
    size_t count = ferry_onnx_count(model, ONNX_MODEL_FUNCTION);
    function *functions = calloc(count + 1, sizeof *functions);
    if (!functions) {
        return ferry_fail_memory(error, "a graph's functions");
    }
    estimate self = {0};
    function *each = functions;
    FERRY_ONNX_EACH(body, model, ONNX_MODEL_FUNCTION) {
        *each = (function){.body = body,
                           .identity = {ferry_onnx_bytes(body, ONNX_FUNCTION_NAME),
                                        ferry_onnx_bytes(body, ONNX_FUNCTION_DOMAIN),
                                        ferry_onnx_bytes(body, ONNX_FUNCTION_OVERLOAD)}};
        ferry_table_insert(&self.functions, &each->slot, hash_of(each->identity));
        each++;
    }
    double size_bytes =
        weigh_body(&self, ferry_onnx_bytes(model, ONNX_MODEL_GRAPH), ONNX_GRAPH_NODE, false);
    ferry_table_clear(&self.functions);
    free(functions);
    if (self.is_too_deep) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the graph's functions call themselves, or nest too deeply");
    }
    return size_bytes <= (double)max_bytes
               ? FERRY_OK
               : ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                            "with its sparse tensors made dense and its functions inlined, the "
                            "graph needs more memory than %s (%" PRIu64 ")",
                            ferry_option("max_bytes"), max_bytes);
}
