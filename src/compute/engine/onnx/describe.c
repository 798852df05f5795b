#include "compute/engine/onnx/describe.h"

#include "compute/engine/onnx/scope.h"
#include "value/text.h"

// Before it, every initializer had to be listed as an input, and was a constant all the same.
#define FIRST_IR_WITH_DEFAULTS 4

#define MAX_TYPE_DEPTH 8
#define MAX_AXIS_NAME_BYTES 255

// Types. Each reader returns NULL, or a phrase for why there is none. `*out_type` stays NULL when
// memory runs out.

// NULL for an axis whose name is no text, which then only has any length.
static const char *read_axis_name(ferry_proto_span dim, char *out_name) {
    ferry_proto_span name = ferry_onnx_bytes(dim, ONNX_DIM_NAME);
    if (name.size_bytes == 0 || name.size_bytes > MAX_AXIS_NAME_BYTES ||
        memchr(name.data, 0, name.size_bytes) ||
        !ferry_is_strict_text(name.data, name.size_bytes)) {
        return NULL;
    }
    *(char *)mempcpy(out_name, name.data, name.size_bytes) = 0;
    return out_name;
}

static const char *read_tensor_type(ferry_proto_span tensor, ferry_value **out_type) {
    ferry_dtype dtype = ferry_onnx_dtype_of(ferry_onnx_integer(tensor, ONNX_TENSOR_TYPE_ELEMENT));
    if (dtype == FERRY_DTYPE_COUNT) {
        return "has elements that no tensor here can hold, such as numbers of under 8 bits";
    }
    ferry_proto_field field;
    if (!ferry_proto_find(tensor, ONNX_TENSOR_TYPE_SHAPE, FERRY_PROTO_BYTES, &field)) {
        *out_type = ferry_int_create(dtype);
        return NULL;
    }
    int64_t shape[FERRY_MAX_RANK];
    const char *names[FERRY_MAX_RANK];
    char texts[FERRY_MAX_RANK][MAX_AXIS_NAME_BYTES + 1];
    size_t rank = 0;
    FERRY_ONNX_EACH(dim, field.bytes, ONNX_SHAPE_DIM) {
        if (rank == FERRY_MAX_RANK) {
            return "has more than 32 axes";
        }
        bool is_fixed = ferry_proto_find(dim, ONNX_DIM_VALUE, FERRY_PROTO_VARINT, &field) &&
                        field.integer <= INT64_MAX;
        names[rank] = is_fixed ? NULL : read_axis_name(dim, texts[rank]);
        shape[rank++] = is_fixed ? (int64_t)field.integer : FERRY_ANY_LENGTH;
    }
    *out_type = ferry_spec_create_named(dtype, rank, shape, names);
    return NULL;
}

// The last of the fields that exclude each other. Its number is 0 if there is none.
static ferry_proto_field find_variant(ferry_proto_span type) {
    ferry_proto_reader reader = {.rest = type};
    ferry_proto_field field;
    ferry_proto_field found = {0};
    while (ferry_proto_next(&reader, &field)) {
        if (field.type == FERRY_PROTO_BYTES && field.number != ONNX_TYPE_DENOTATION) {
            found = field;
        }
    }
    return found;
}

static const char *read_type(ferry_proto_span type, size_t depth, ferry_value **out_type) {
    ferry_proto_field variant = find_variant(type);
    if (variant.number == ONNX_TYPE_TENSOR) {
        return read_tensor_type(variant.bytes, out_type);
    }
    bool is_map = variant.number == ONNX_TYPE_MAP;
    if (!is_map && variant.number != ONNX_TYPE_SEQUENCE && variant.number != ONNX_TYPE_OPTIONAL) {
        return "is not declared as a dense tensor, a sequence, a map or an optional";
    }
    if (depth == MAX_TYPE_DEPTH) {
        return "has a type that nests too deeply";
    }
    ferry_value *item = NULL;
    const char *reason =
        read_type(ferry_onnx_bytes(variant.bytes, is_map ? ONNX_MAP_TYPE_VALUE : ONNX_INNER_TYPE),
                  depth + 1, &item);
    if (is_map) {
        ferry_dtype key = ferry_onnx_dtype_of(ferry_onnx_integer(variant.bytes, ONNX_MAP_TYPE_KEY));
        *out_type = FERRY_MAP(
            key == FERRY_DTYPE_STRING ? ferry_string_create("") : ferry_int_create(0), item);
    } else {
        *out_type = variant.number == ONNX_TYPE_SEQUENCE ? FERRY_LIST(item) : FERRY_TUPLE(item);
    }
    return reason;
}

// Ports.

// What a name is in a scope that holds nothing else.
enum {
    INITIALIZED = 1,
    LISTED = 2
};

typedef struct port_reader {
    uint32_t number; // Of the graph's inputs, or of its outputs.
    ferry_onnx_scope names;
    ferry_value *ports;    // These have room for all that is listed.
    ferry_value *defaults; // NULL where initializers are constants.
    ferry_error *error;
} port_reader;

static ferry_status refuse(const port_reader *self, ferry_proto_span name, const char *reason) {
    return ferry_fail(self->error, FERRY_INVALID_ARGUMENT, "the graph's %s \"%.*s\" %s",
                      self->number == ONNX_GRAPH_INPUT ? "input" : "output",
                      (int)FERRY_MIN(name.size_bytes, 200),
                      name.data ? (const char *)name.data : "", reason);
}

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

static ferry_status read_port(port_reader *self, ferry_proto_span value) {
    ferry_proto_span name = ferry_onnx_bytes(value, ONNX_VALUE_NAME);
    if (name.size_bytes == 0 || memchr(name.data, 0, name.size_bytes)) {
        return refuse(self, name, "has no usable name");
    }
    ferry_onnx_symbol *symbol = ferry_onnx_scope_enter(&self->names, name);
    if (self->names.has_failed || !symbol) {
        return ferry_fail_memory(self->error, "a graph's names");
    }
    bool is_initialized = symbol->definitions & INITIALIZED;
    ferry_value *map = is_initialized ? self->defaults : self->ports;
    ferry_proto_span declared = ferry_onnx_bytes(value, ONNX_VALUE_TYPE);
    ferry_value *type = NULL;
    const char *reason = NULL;
    if (symbol->definitions & LISTED) {
        reason = "is listed twice";
    } else if (self->number == ONNX_GRAPH_OUTPUT && declared.size_bytes == 0) {
        type = ferry_none_create();
    } else if (map) {
        reason = read_type(declared, 0, &type);
    }
    symbol->definitions |= LISTED;
    // A default that no caller could replace is just a weight.
    if (reason || !map) {
        return is_initialized ? FERRY_OK : refuse(self, name, reason);
    }
    ferry_value **pair = &map->items[2 * map->size++];
    pair[0] = ferry_string_create_sized((const char *)name.data, name.size_bytes);
    pair[1] = type;
    return pair[0] && pair[1] ? FERRY_OK : ferry_fail_memory(self->error, "a graph's types");
}

static ferry_status reserve(ferry_proto_span graph, uint32_t number, ferry_value **out_map,
                            ferry_error *error) {
    size_t count = ferry_onnx_count(graph, number);
    if (count > FERRY_MAX_LEAVES) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the graph has %zu inputs or outputs, and the limit is %d", count,
                          FERRY_MAX_LEAVES);
    }
    *out_map = ferry_container_create(FERRY_KIND_MAP, count);
    if (!*out_map) {
        return ferry_fail_memory(error, "a graph's types");
    }
    (*out_map)->size = 0;
    return FERRY_OK;
}

static ferry_status read_ports(port_reader *self, ferry_proto_span graph) {
    if (self->number == ONNX_GRAPH_INPUT) {
        enter_initializers(&self->names, graph);
    }
    ferry_status status = FERRY_OK;
    ferry_proto_span value;
    while (status == FERRY_OK && ferry_onnx_next(&graph, self->number, &value)) {
        status = read_port(self, value);
    }
    ferry_onnx_scope_clear(&self->names);
    return status;
}

// `*ports` is the caller's to clear on failure too.
static ferry_status describe(ferry_proto_span model, ferry_onnx_ports *ports, ferry_error *error) {
    FERRY_TRY(ferry_onnx_check(model, &ports->has_external_data, error));
    ferry_proto_span graph = ferry_onnx_bytes(model, ONNX_MODEL_GRAPH);
    FERRY_TRY(reserve(graph, ONNX_GRAPH_INPUT, &ports->inputs, error));
    FERRY_TRY(reserve(graph, ONNX_GRAPH_INPUT, &ports->defaults, error));
    FERRY_TRY(reserve(graph, ONNX_GRAPH_OUTPUT, &ports->outputs, error));
    bool has_defaults = ferry_onnx_integer(model, ONNX_MODEL_IR_VERSION) >= FIRST_IR_WITH_DEFAULTS;
    port_reader inputs = {ONNX_GRAPH_INPUT, .ports = ports->inputs,
                          .defaults = has_defaults ? ports->defaults : NULL, .error = error};
    port_reader outputs = {ONNX_GRAPH_OUTPUT, .ports = ports->outputs, .error = error};
    FERRY_TRY(read_ports(&inputs, graph));
    FERRY_TRY(read_ports(&outputs, graph));
    return ports->outputs->size > 0
               ? FERRY_OK
               : ferry_fail(error, FERRY_INVALID_ARGUMENT, "the graph has no outputs");
}

ferry_status ferry_onnx_describe(const char *path, ferry_proto_span model,
                                 ferry_onnx_ports *out_ports, ferry_error *error) {
    *out_ports = (ferry_onnx_ports){0};
    ferry_error cause;
    ferry_status status = describe(model, out_ports, &cause);
    if (status == FERRY_OK) {
        return status;
    }
    ferry_onnx_ports_clear(out_ports);
    return ferry_fail(error, status, "%s%s%s", path ? path : "", path ? ": " : "", cause.message);
}

void ferry_onnx_ports_clear(ferry_onnx_ports *ports) {
    ferry_value_release(ports->inputs);
    ferry_value_release(ports->defaults);
    ferry_value_release(ports->outputs);
    *ports = (ferry_onnx_ports){0};
}

ferry_value *ferry_onnx_specs_of(const ferry_value *types) {
    ferry_value *specs = ferry_container_create_like(types);
    for (size_t index = 0; specs && index < types->size; index++) {
        const ferry_value *type = *ferry_item_place(types, index);
        *ferry_item_place(specs, index) =
            type->kind == FERRY_KIND_SPEC ? ferry_spec_create(type->dtype, type->rank, type->shape)
                                          : ferry_none_create();
    }
    return ferry_container_finish(specs);
}
