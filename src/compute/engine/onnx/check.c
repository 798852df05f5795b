// Whether bytes are a sound ONNX model, and where it names other files.
#include "compute/engine/onnx/onnx.h"

// Google's readers stop at the same depth.
#define MAX_DEPTH 100

typedef enum message_kind {
    MODEL,
    OPSET,
    TRAINING,
    FUNCTION,
    GRAPH,
    NODE,
    ATTRIBUTE,
    TENSOR,
    SPARSE_TENSOR,
    VALUE,
    TYPE,
    TENSOR_TYPE,
    OUTER_TYPE, // A sequence's or an optional's.
    MAP_TYPE,
    SHAPE,
    DIM,
} message_kind;

// Protobuf merges two copies of a single message, where we would read one. So that is refused.
static const struct edge {
    message_kind parent;
    uint32_t number;
    message_kind child;
    bool is_single;
} edges[] = {
    {MODEL, ONNX_MODEL_GRAPH, GRAPH, true},
    {MODEL, ONNX_MODEL_OPSET, OPSET, false},
    {MODEL, ONNX_MODEL_TRAINING, TRAINING, false},
    {MODEL, ONNX_MODEL_FUNCTION, FUNCTION, false},
    {TRAINING, ONNX_TRAINING_INITIALIZATION, GRAPH, true},
    {TRAINING, ONNX_TRAINING_ALGORITHM, GRAPH, true},
    {FUNCTION, ONNX_FUNCTION_NODE, NODE, false},
    {FUNCTION, ONNX_FUNCTION_OPSET, OPSET, false},
    {FUNCTION, ONNX_FUNCTION_ATTRIBUTE, ATTRIBUTE, false},
    {GRAPH, ONNX_GRAPH_NODE, NODE, false},
    {GRAPH, ONNX_GRAPH_INITIALIZER, TENSOR, false},
    {GRAPH, ONNX_GRAPH_SPARSE_INITIALIZER, SPARSE_TENSOR, false},
    {GRAPH, ONNX_GRAPH_INPUT, VALUE, false},
    {GRAPH, ONNX_GRAPH_OUTPUT, VALUE, false},
    {GRAPH, ONNX_GRAPH_VALUE_INFO, VALUE, false},
    {NODE, ONNX_NODE_ATTRIBUTE, ATTRIBUTE, false},
    {ATTRIBUTE, ONNX_ATTRIBUTE_TENSOR, TENSOR, true},
    {ATTRIBUTE, ONNX_ATTRIBUTE_TENSORS, TENSOR, false},
    {ATTRIBUTE, ONNX_ATTRIBUTE_GRAPH, GRAPH, true},
    {ATTRIBUTE, ONNX_ATTRIBUTE_GRAPHS, GRAPH, false},
    {ATTRIBUTE, ONNX_ATTRIBUTE_SPARSE_TENSOR, SPARSE_TENSOR, true},
    {ATTRIBUTE, ONNX_ATTRIBUTE_SPARSE_TENSORS, SPARSE_TENSOR, false},
    {SPARSE_TENSOR, ONNX_SPARSE_VALUES, TENSOR, true},
    {SPARSE_TENSOR, ONNX_SPARSE_INDICES, TENSOR, true},
    {VALUE, ONNX_VALUE_TYPE, TYPE, true},
    {TYPE, ONNX_TYPE_TENSOR, TENSOR_TYPE, true},
    {TYPE, ONNX_TYPE_SEQUENCE, OUTER_TYPE, true},
    {TYPE, ONNX_TYPE_OPTIONAL, OUTER_TYPE, true},
    {TYPE, ONNX_TYPE_MAP, MAP_TYPE, true},
    {OUTER_TYPE, ONNX_INNER_TYPE, TYPE, true},
    {MAP_TYPE, ONNX_MAP_TYPE_VALUE, TYPE, true},
    {TENSOR_TYPE, ONNX_TENSOR_TYPE_SHAPE, SHAPE, true},
    {SHAPE, ONNX_SHAPE_DIM, DIM, false},
};

static const struct edge *find_edge(message_kind parent, const ferry_proto_field *field) {
    for (size_t index = 0; field->type == FERRY_PROTO_BYTES && index < FERRY_LENGTH(edges);
         index++) {
        if (edges[index].parent == parent && edges[index].number == field->number) {
            return &edges[index];
        }
    }
    return NULL;
}

// An EPContext node holds a provider's compiled code, or the path of a file with it.
static bool names_a_file(message_kind kind, const ferry_proto_field *field) {
    if (kind == NODE) {
        return field->number == ONNX_NODE_OP && ferry_onnx_is(field->bytes, "EPContext");
    }
    return kind == TENSOR && (field->number == ONNX_TENSOR_EXTERNAL_DATA ||
                              (field->number == ONNX_TENSOR_LOCATION && field->integer != 0));
}

// NULL, or a phrase for what is wrong.
static const char *find_damage(ferry_proto_span message, message_kind kind, size_t depth,
                               bool *has_external_data) {
    if (depth > MAX_DEPTH) {
        return "its messages nest too deeply";
    }
    if (kind == FUNCTION &&
        ferry_onnx_is_standard(ferry_onnx_bytes(message, ONNX_FUNCTION_DOMAIN))) {
        return "it defines a function in the domain of the standard ops";
    }
    ferry_proto_reader reader = {.rest = message};
    ferry_proto_field field;
    uint32_t seen = 0;
    while (ferry_proto_next(&reader, &field)) {
        *has_external_data |= names_a_file(kind, &field);
        const struct edge *edge = find_edge(kind, &field);
        if (!edge) {
            continue;
        }
        if (edge->is_single && (seen >> edge->number & 1)) {
            return "a field that must be single is repeated";
        }
        seen |= UINT32_C(1) << edge->number;
        const char *damage = find_damage(field.bytes, edge->child, depth + 1, has_external_data);
        if (damage) {
            return damage;
        }
    }
    if (!reader.damage && kind == MODEL && !(seen >> ONNX_MODEL_GRAPH & 1)) {
        return "it has no graph";
    }
    return reader.damage;
}

ferry_status ferry_onnx_check(ferry_proto_span model, bool *out_has_external_data,
                              ferry_error *error) {
    *out_has_external_data = false;
    if (model.size_bytes > INT32_MAX) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "an ONNX model has at most 2 GiB, not %zu bytes; save its weights as "
                          "external data",
                          model.size_bytes);
    }
    const char *damage = find_damage(model, MODEL, 0, out_has_external_data);
    return damage ? ferry_fail(error, FERRY_INVALID_ARGUMENT, "not a valid ONNX model: %s", damage)
                  : FERRY_OK;
}

static void rewrite_entries(ferry_proto_span message, message_kind kind,
                            ferry_onnx_entry_writer *write, void *context,
                            ferry_proto_writer *out) {
    ferry_proto_reader reader = {.rest = message};
    ferry_proto_field field;
    while (ferry_proto_next(&reader, &field)) {
        const struct edge *edge = find_edge(kind, &field);
        bool is_entry = kind == TENSOR && field.number == ONNX_TENSOR_EXTERNAL_DATA &&
                        field.type == FERRY_PROTO_BYTES;
        if (!edge && !is_entry) {
            ferry_proto_append(out, field.whole.data, field.whole.size_bytes);
            continue;
        }
        size_t mark = ferry_proto_begin(out, field.number);
        if (edge) {
            rewrite_entries(field.bytes, edge->child, write, context, out);
        } else {
            write(context, field.bytes, out);
        }
        ferry_proto_end(out, mark);
    }
}

void ferry_onnx_rewrite_external_data(ferry_proto_span model, ferry_onnx_entry_writer *write,
                                      void *context, ferry_proto_writer *out_model) {
    rewrite_entries(model, MODEL, write, context, out_model);
}
