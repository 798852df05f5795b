// A method as a model: its ports, and their names.
#include "frontend/grpc/inference.h"
#include "value/path.h"

#include <stdio.h>

const ferry_inference_type ferry_inference_types[FERRY_DTYPE_COUNT] = {
    [FERRY_DTYPE_BOOL] = {"BOOL", 1, 1},      [FERRY_DTYPE_INT8] = {"INT8", 2, 6},
    [FERRY_DTYPE_INT16] = {"INT16", 2, 7},    [FERRY_DTYPE_INT32] = {"INT32", 2, 8},
    [FERRY_DTYPE_INT64] = {"INT64", 3, 9},    [FERRY_DTYPE_UINT8] = {"UINT8", 4, 2},
    [FERRY_DTYPE_UINT16] = {"UINT16", 4, 3},  [FERRY_DTYPE_UINT32] = {"UINT32", 4, 4},
    [FERRY_DTYPE_UINT64] = {"UINT64", 5, 5},  [FERRY_DTYPE_FLOAT16] = {"FP16", 0, 10},
    [FERRY_DTYPE_BFLOAT16] = {"BF16", 0, 14}, [FERRY_DTYPE_FLOAT32] = {"FP32", 6, 11},
    [FERRY_DTYPE_FLOAT64] = {"FP64", 7, 12},  [FERRY_DTYPE_BYTES] = {"BYTES", 8, 13},
};

typedef struct walk {
    ferry_ports *ports;
    const ferry_method *method;
    bool is_of_inputs;
    bool holds_specs;
    ferry_error *error;
} walk;

static void append_numbered(ferry_proto_writer *out, const char *prefix, int64_t number) {
    char text[sizeof "OUTPUT-9223372036854775808"];
    ferry_proto_append(out, text,
                       (size_t)snprintf(text, sizeof text, "%s%" PRId64, prefix, number));
}

static void append_name(const walk *self, const ferry_path *path) {
    ferry_proto_writer *out = &self->ports->names;
    bool is_outermost = !path->parent || !path->parent->parent;
    const ferry_value *name = ferry_map_key(path->container, path->index);
    if (!is_outermost) {
        append_name(self, path->parent);
        ferry_proto_append(out, ".", 1);
    } else if (!name) {
        name = self->is_of_inputs ? ferry_value_item(self->method->parameters, path->index)
               : path->parent     ? NULL
                                  : self->method->result_name;
        name = name && name->size > 0 ? name : NULL;
    }
    if (name && name->kind == FERRY_KIND_STRING) {
        ferry_proto_append(out, name->data, name->size);
    } else if (name || !is_outermost) {
        append_numbered(out, "", name ? name->integer : (int64_t)path->index);
    } else {
        append_numbered(out, self->is_of_inputs ? "INPUT" : "OUTPUT", (int64_t)path->index);
    }
}

static ferry_status add_port(const walk *self, const ferry_value *leaf, const ferry_path *path) {
    ferry_ports *ports = self->ports;
    size_t count = ports->count;
    bool is_full = (count & (count - 1)) == 0;
    ferry_port *list =
        is_full ? realloc(ports->list, FERRY_MAX(2 * count, 1) * sizeof *list) : ports->list;
    ports->list = list ?: ports->list;
    size_t offset = ports->names.size_bytes;
    append_name(self, path);
    if (!list || ports->names.has_failed) {
        return ferry_fail_memory(self->error, "a model's ports");
    }
    list[ports->count++] = (ferry_port){leaf, offset, ports->names.size_bytes - offset};
    return FERRY_OK;
}

static ferry_status add_ports(const walk *self, const ferry_value *value, const ferry_path *path) {
    ferry_grpc_layout layout;
    bool is_leaf =
        ferry_grpc_layout_of(value, !self->holds_specs && !self->method->returns, &layout);
    if (ferry_grpc_is_foreign(value) || (value->kind == FERRY_KIND_SPEC && !self->holds_specs) ||
        (is_leaf && !ferry_inference_types[layout.dtype].name)) {
        return ferry_fail_at(self->error, path, "is %s, which the inference protocol cannot carry",
                             ferry_phrase_of(value).text);
    }
    if (is_leaf) {
        return add_port(self, value, path);
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < ferry_value_count(value); index++) {
        ferry_path step = {.parent = path, .container = value, .index = index};
        status = add_ports(self, *ferry_item_place(value, index), &step);
    }
    return status;
}

static int compare_names(const void *left_name, const void *right_name) {
    const ferry_proto_span *left = left_name;
    const ferry_proto_span *right = right_name;
    if (left->size_bytes != right->size_bytes) {
        return left->size_bytes < right->size_bytes ? -1 : 1;
    }
    return left->size_bytes > 0 ? memcmp(left->data, right->data, left->size_bytes) : 0;
}

// The key "a.b" reads like "b" inside "a", and the key 0 like "0".
static ferry_status check_names_differ(const walk *self) {
    size_t count = self->ports->count;
    ferry_proto_span *names = malloc(count * sizeof *names);
    if (!names) {
        return ferry_fail_memory(self->error, "a model's ports");
    }
    for (size_t index = 0; index < count; index++) {
        names[index] = ferry_ports_name(self->ports, index);
    }
    qsort(names, count, sizeof *names, compare_names);
    ferry_status status = FERRY_OK;
    for (size_t index = 1; status == FERRY_OK && index < count; index++) {
        if (ferry_proto_span_equal(names[index - 1], names[index])) {
            status = ferry_fail(self->error, FERRY_INVALID_ARGUMENT,
                                "two %s have the name \"%.*s\" in the inference protocol, which "
                                "joins nested keys with dots; rename a key",
                                self->is_of_inputs ? "inputs" : "outputs",
                                FERRY_GRPC_QUOTE(names[index]));
        }
    }
    free(names);
    return status;
}

static ferry_status list_ports(const walk *self, const ferry_value *nest, const char *root) {
    ferry_status status = add_ports(self, nest, &(ferry_path){.root = root});
    return status == FERRY_OK && self->ports->count > 1 ? check_names_differ(self) : status;
}

ferry_status ferry_ports_of_inputs(ferry_ports *ports, const ferry_method *method,
                                   ferry_error *error) {
    const ferry_value *specs = method->signature;
    bool is_one_map = specs->size == 1 && specs->items[0]->kind == FERRY_KIND_MAP;
    return list_ports(&(walk){ports, method, true, true, error},
                      is_one_map ? specs->items[0] : specs, is_one_map ? "args[0]" : "args");
}

ferry_status ferry_ports_of_outputs(ferry_ports *ports, const ferry_method *method,
                                    const ferry_value *result, ferry_error *error) {
    return list_ports(&(walk){ports, method, false, result == method->returns, error}, result,
                      "result");
}

void ferry_ports_clear(ferry_ports *ports) {
    free(ports->list);
    free(ports->names.data);
    *ports = (ferry_ports){0};
}

ferry_proto_span ferry_ports_name(const ferry_ports *ports, size_t index) {
    const ferry_port *port = &ports->list[index];
    return (ferry_proto_span){port->name_bytes > 0 ? ports->names.data + port->name_offset : NULL,
                              port->name_bytes};
}

ferry_grpc_layout ferry_ports_layout(const ferry_ports *ports, size_t index) {
    ferry_grpc_layout layout;
    ferry_grpc_layout_of(ports->list[index].leaf, true, &layout);
    return layout;
}

ferry_status ferry_ports_find(const ferry_ports *ports, ferry_proto_span name, const char *role,
                              size_t *index, ferry_error *error) {
    for (size_t step = 0; step < ports->count; step++) {
        size_t place = (*index + step) % ports->count;
        if (ferry_proto_span_equal(ferry_ports_name(ports, place), name)) {
            *index = place;
            return FERRY_OK;
        }
    }
    char known[320] = " none";
    for (size_t place = 0, size = 0; place < ports->count && size < sizeof known; place++) {
        size +=
            (size_t)snprintf(known + size, sizeof known - size, "%s \"%.*s\"", place > 0 ? "," : "",
                             FERRY_GRPC_QUOTE(ferry_ports_name(ports, place)));
    }
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, "the model has no %s \"%.*s\"; it has%s", role,
                      FERRY_GRPC_QUOTE(name), known);
}

ferry_status ferry_inference_model_open(ferry_inference_model *model, const ferry_method *method,
                                        ferry_error *error) {
    model->method = method;
    ferry_error cause;
    ferry_status status = method->signature && !ferry_is_reserved(method->name)
                              ? ferry_ports_of_inputs(&model->inputs, method, &cause)
                              : ferry_fail(&cause, FERRY_INVALID_ARGUMENT,
                                           "it needs a signature, to name and type its inputs");
    if (status == FERRY_OK && method->returns) {
        status = ferry_ports_of_outputs(&model->outputs, method, method->returns, &cause);
    }
    if (status == FERRY_INVALID_ARGUMENT) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION, "the method \"%s\" is no model: %s",
                          method->name, cause.message);
    }
    return status == FERRY_OK ? status : ferry_fail_with(error, &cause);
}

bool ferry_inference_model_find(ferry_inference_model *model, ferry_grpc_decoder *decoder,
                                const ferry_grpc_field *request) {
    if (!ferry_grpc_find_method(decoder, request[INFERENCE_MODEL_NAME].bytes)) {
        return false;
    }
    const ferry_method *method = decoder->exchange->method;
    ferry_proto_span version = request[INFERENCE_MODEL_VERSION].bytes;
    if (version.size_bytes > 0 &&
        !ferry_proto_span_equal(version, ferry_proto_span_of(FERRY_INFERENCE_VERSION))) {
        return ferry_grpc_stop(decoder, FERRY_NOT_FOUND,
                               "the model \"%s\" has only version %s, not \"%.*s\"", method->name,
                               FERRY_INFERENCE_VERSION, FERRY_GRPC_QUOTE(version));
    }
    decoder->status = ferry_inference_model_open(model, method, decoder->error);
    return decoder->status == FERRY_OK;
}

void ferry_inference_model_clear(ferry_inference_model *model) {
    ferry_ports_clear(&model->inputs);
    ferry_ports_clear(&model->outputs);
}

void ferry_inference_put_tensor(ferry_proto_writer *out, uint32_t number, ferry_proto_span name,
                                const ferry_grpc_layout *layout) {
    size_t mark = ferry_proto_begin(out, number);
    ferry_proto_put_bytes(out, INFERENCE_TENSOR_NAME, name.data, name.size_bytes);
    ferry_proto_put_string(out, INFERENCE_TENSOR_TYPE, ferry_inference_types[layout->dtype].name);
    ferry_grpc_put_shape(out, INFERENCE_TENSOR_SHAPE, layout->rank, layout->shape);
    ferry_proto_end(out, mark);
}
