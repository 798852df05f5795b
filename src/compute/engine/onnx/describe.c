// A model's inputs and outputs as specs.
#include "compute/engine/onnx/scope.h"
#include "value/node.h"

static ferry_status refuse(const char *role, ferry_proto_span name, const char *reason,
                           ferry_error *error) {
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, "the graph's %s \"%.*s\" %s", role,
                      (int)FERRY_MIN(name.size_bytes, 200),
                      name.data ? (const char *)name.data : "", reason);
}

// NULL, or a phrase for why there is no spec. `*out_spec` is NULL when memory runs out.
static const char *read_spec(ferry_proto_span value, ferry_value **out_spec) {
    ferry_proto_span type = ferry_onnx_bytes(value, ONNX_VALUE_TYPE);
    ferry_proto_field field;
    if (!ferry_proto_find(type, ONNX_TYPE_TENSOR, FERRY_PROTO_BYTES, &field)) {
        return "is not declared as a tensor; sequences, maps and optionals cannot be served";
    }
    type = field.bytes;
    ferry_dtype dtype = ferry_onnx_dtype_of(ferry_onnx_integer(type, ONNX_TENSOR_TYPE_ELEMENT));
    if (dtype == FERRY_DTYPE_COUNT) {
        return "has elements that no tensor here can hold, such as strings or 8-bit floats";
    }
    if (!ferry_proto_find(type, ONNX_TENSOR_TYPE_SHAPE, FERRY_PROTO_BYTES, &field)) {
        *out_spec = ferry_none_create();
        return NULL;
    }
    int64_t shape[FERRY_MAX_RANK];
    size_t rank = 0;
    FERRY_ONNX_EACH (dim, field.bytes, ONNX_SHAPE_DIM) {
        if (rank == FERRY_MAX_RANK) {
            return "has more than 32 axes";
        }
        bool is_fixed = ferry_proto_find(dim, ONNX_DIM_VALUE, FERRY_PROTO_VARINT, &field) &&
                        field.integer <= INT64_MAX;
        shape[rank++] = is_fixed ? (int64_t)field.integer : FERRY_ANY_LENGTH;
    }
    *out_spec = ferry_spec_create(dtype, rank, shape);
    return NULL;
}

// Marks a name in a scope that holds nothing else.
enum {
    INITIALIZED = 1,
    LISTED = 2
};

static void enter_initializers(ferry_onnx_scope *names, ferry_proto_span graph) {
    ferry_proto_reader reader = {.rest = graph};
    ferry_proto_field field;
    while (ferry_proto_next(&reader, &field)) {
        if (field.number == ONNX_GRAPH_SPARSE_INITIALIZER) {
            field.bytes = ferry_onnx_bytes(field.bytes, ONNX_SPARSE_VALUES);
        } else if (field.number != ONNX_GRAPH_INITIALIZER) {
            continue;
        }
        ferry_onnx_symbol *symbol =
            ferry_onnx_scope_enter(names, ferry_onnx_bytes(field.bytes, ONNX_TENSOR_NAME));
        if (symbol) {
            symbol->definitions = INITIALIZED;
        }
    }
}

// Fills `map`, which has room for all that is listed, and sets its count.
static ferry_status read_values(ferry_proto_span graph, uint32_t number, ferry_onnx_scope *names,
                                ferry_value *map, ferry_error *error) {
    const char *role = number == ONNX_GRAPH_INPUT ? "input" : "output";
    map->size = 0;
    FERRY_ONNX_EACH (value, graph, number) {
        ferry_proto_span name = ferry_onnx_bytes(value, ONNX_VALUE_NAME);
        if (name.size_bytes == 0 || memchr(name.data, 0, name.size_bytes)) {
            return refuse(role, name, "has no usable name", error);
        }
        ferry_onnx_symbol *symbol = ferry_onnx_scope_enter(names, name);
        if (names->has_failed || !symbol) {
            return ferry_fail_memory(error, "a graph's names");
        }
        if (symbol->definitions == INITIALIZED) {
            continue;
        }
        ferry_value **pair = &map->items[2 * map->size++];
        const char *reason =
            symbol->definitions == LISTED ? "is listed twice" : read_spec(value, &pair[1]);
        if (reason) {
            return refuse(role, name, reason, error);
        }
        symbol->definitions = LISTED;
        pair[0] = ferry_string_create_sized((const char *)name.data, name.size_bytes);
        if (!pair[0] || !pair[1]) {
            return ferry_fail_memory(error, "a graph's specs");
        }
    }
    return FERRY_OK;
}

// `*out_map` is the caller's on failure too.
static ferry_status describe(ferry_proto_span graph, uint32_t number, ferry_value **out_map,
                             ferry_error *error) {
    size_t count = ferry_onnx_count(graph, number);
    if (count > FERRY_MAX_LEAVES) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the graph has %zu inputs or outputs, and the limit is %d", count,
                          FERRY_MAX_LEAVES);
    }
    *out_map = ferry_container_create(FERRY_KIND_MAP, count);
    if (!*out_map) {
        return ferry_fail_memory(error, "a graph's specs");
    }
    ferry_onnx_scope names = {0};
    if (number == ONNX_GRAPH_INPUT) {
        enter_initializers(&names, graph);
    }
    ferry_status status = read_values(graph, number, &names, *out_map, error);
    ferry_onnx_scope_clear(&names);
    return status;
}

ferry_status ferry_onnx_describe(ferry_proto_span model, ferry_value **out_inputs,
                                 ferry_value **out_outputs, ferry_error *error) {
    ferry_proto_span graph = ferry_onnx_bytes(model, ONNX_MODEL_GRAPH);
    ferry_value *inputs = NULL;
    ferry_value *outputs = NULL;
    ferry_status status = describe(graph, ONNX_GRAPH_INPUT, &inputs, error);
    if (status == FERRY_OK) {
        status = describe(graph, ONNX_GRAPH_OUTPUT, &outputs, error);
    }
    if (status == FERRY_OK && ferry_value_count(outputs) == 0) {
        status = ferry_fail(error, FERRY_INVALID_ARGUMENT, "the graph has no outputs");
    }
    if (status != FERRY_OK) {
        ferry_value_release(inputs);
        ferry_value_release(outputs);
        return status;
    }
    *out_inputs = inputs;
    *out_outputs = outputs;
    return FERRY_OK;
}
