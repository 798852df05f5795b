// The computation of a model file.
#include "compute/engine/engine.h"
#include "ferry/session.h"
#include "value/path.h"

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

// A tuple of the keys of `map` if `column` is 0, else of its items. It takes over neither.
static ferry_value *list(const ferry_value *map, size_t column) {
    ferry_value *tuple = map ? ferry_container_create(FERRY_KIND_TUPLE, map->size) : NULL;
    for (size_t index = 0; tuple && index < map->size; index++) {
        tuple->items[index] = ferry_value_retain(map->items[2 * index + column]);
    }
    return tuple;
}

static ferry_value *first_registers(size_t count) {
    ferry_value *tuple = ferry_container_create(FERRY_KIND_TUPLE, count);
    for (size_t index = 0; tuple && index < count; index++) {
        tuple->items[index] = ferry_int_create((int64_t)index);
    }
    return ferry_container_finish(tuple);
}

// The same map with a bool for each type that is no spec: whether a value must be given for it.
// Accepts NULL.
static ferry_value *specs_of(const ferry_value *types) {
    ferry_value *specs = types ? ferry_container_create_like(types) : NULL;
    for (size_t index = 0; specs && index < types->size; index++) {
        const ferry_value *type = *ferry_item_place(types, index);
        *ferry_item_place(specs, index) =
            type->kind == FERRY_KIND_SPEC ? ferry_value_retain(type)
                                          : ferry_bool_create(!ferry_onnx_type_is_optional(type));
    }
    return ferry_container_finish(specs);
}

static ferry_value *list_specs(const ferry_value *types) {
    ferry_value *specs = specs_of(types);
    ferry_value *tuple = list(specs, 1);
    ferry_value_release(specs);
    return tuple;
}

// The result.

static ferry_status refuse_output(const ferry_value *outputs, const ferry_value *name,
                                  ferry_error *error) {
    char names[256] = "";
    for (size_t index = 0, size = 0; index < outputs->size && size < sizeof names; index++) {
        size += (size_t)snprintf(names + size, sizeof names - size, "%s\"%s\"", index ? ", " : "",
                                 ferry_string_get(ferry_map_key(outputs, index), NULL));
    }
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, "the model has no output \"%.64s\"; it has %s",
                      ferry_string_get(name, NULL), names);
}

// The place of the output `name`, if `picked`, a map of earlier ones, lacks it.
static ferry_status find_output(const ferry_value *outputs, const ferry_value *picked,
                                const ferry_value *name, size_t *out_index, ferry_error *error) {
    if (name->kind != FERRY_KIND_STRING) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s must be a name or a list of names, not %s", ferry_option("outputs"),
                          ferry_phrase_of(name).text);
    }
    if (ferry_map_find(picked, ferry_string_get(name, NULL))) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s has \"%.64s\" twice",
                          ferry_option("outputs"), ferry_string_get(name, NULL));
    }
    for (*out_index = 0; *out_index < outputs->size; ++*out_index) {
        if (ferry_value_equal(name, ferry_map_key(outputs, *out_index))) {
            return FERRY_OK;
        }
    }
    return refuse_output(outputs, name, error);
}

// Maps from the names of the outputs that a call gives.
typedef struct picks {
    ferry_value *registers;
    ferry_value *types;
} picks;

// The caller releases the two maps, on failure too.
static ferry_status pick(const ferry_onnx_ports *ports, const ferry_value *wanted, picks *picked,
                         ferry_error *error) {
    const ferry_value *outputs = ports->outputs;
    size_t count = !wanted ? outputs->size : ferry_is_sequence(wanted) ? wanted->size : 1;
    if (count == 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s must name at least one output",
                          ferry_option("outputs"));
    }
    picked->registers = ferry_container_create(FERRY_KIND_MAP, count);
    picked->types = ferry_container_create(FERRY_KIND_MAP, count);
    if (!picked->registers || !picked->types) {
        return ferry_fail_memory(error, "a computation");
    }
    picked->registers->size = picked->types->size = 0;
    for (size_t place = 0; place < count; place++) {
        size_t index = place;
        if (wanted) {
            const ferry_value *name = ferry_is_sequence(wanted) ? wanted->items[place] : wanted;
            FERRY_TRY(find_output(outputs, picked->types, name, &index, error));
        }
        ferry_value **pair = &picked->types->items[2 * picked->types->size++];
        pair[0] = ferry_value_retain(ferry_map_key(outputs, index));
        pair[1] = ferry_value_retain(ferry_value_item(outputs, index));
        pair = &picked->registers->items[2 * picked->registers->size++];
        pair[0] = ferry_value_retain(ferry_map_key(outputs, index));
        pair[1] = ferry_int_create((int64_t)(ports->inputs->size + ports->defaults->size + index));
        if (!pair[1]) {
            return ferry_fail_memory(error, "a computation");
        }
    }
    return FERRY_OK;
}

static ferry_value *only_item_or_all(const ferry_value *map) {
    return ferry_value_retain(map->size == 1 ? ferry_value_item(map, 0) : map);
}

static ferry_value *describe_returns(const ferry_value *types) {
    for (size_t index = 0; index < types->size; index++) {
        if (ferry_value_item(types, index)->kind != FERRY_KIND_SPEC) {
            return ferry_none_create();
        }
    }
    return only_item_or_all(types);
}

// The computation.

static ferry_value *build(const char *path, const ferry_onnx_ports *ports, const picks *picked) {
    // A trace computes with these, and knows nothing of names.
    ferry_value *outputs = ferry_onnx_specs_of(ports->outputs);
    ferry_value *step = FERRY_TUPLE(ferry_string_create("model"), ferry_string_create(path),
                                    first_registers(ports->inputs->size + ports->defaults->size),
                                    list_specs(outputs));
    ferry_value_release(outputs);
    ferry_value *name = picked->types->size == 1
                            ? ferry_value_retain(ferry_map_key(picked->types, 0))
                            : ferry_none_create();
#define ENTRY(key, item) ferry_string_create(key), item
    // clang-format off
    return FERRY_MAP(
        ENTRY("ferry.computation", ferry_int_create(1)),
        ENTRY("parameters", list(ports->inputs, 0)),
        ENTRY("signature", list_specs(ports->inputs)),
        ENTRY("defaults", specs_of(ports->defaults)),
        ENTRY("returns", describe_returns(picked->types)),
        ENTRY("steps", FERRY_LIST(step)),
        ENTRY("result", only_item_or_all(picked->registers)),
        ENTRY("result_name", name),
        ENTRY("has_external_data", ferry_bool_create(ports->has_external_data)));
    // clang-format on
#undef ENTRY
}

static ferry_status read_ports(const char *path, const ferry_load_options *options,
                               ferry_onnx_ports *out_ports, ferry_error *error) {
    if (options->data) {
        return ferry_onnx_describe(path, (ferry_proto_span){options->data, options->size_bytes},
                                   out_ports, error);
    }
    ferry_proto_span file = {0};
    ferry_status status = ferry_model_read(path, &file, error);
    if (status == FERRY_OK) {
        status = ferry_onnx_describe(path, file, out_ports, error);
    }
    free((void *)file.data);
    return status;
}

ferry_status ferry_computation_load_with(const char *path, const ferry_load_options *options,
                                         ferry_value **out_computation, ferry_error *error) {
    ferry_load_options given = options ? *options : (ferry_load_options){0};
    // Absolute, since the working directory may change before the first call. Links stay as they
    // are, since external data lies beside a link and not beside its target.
    char absolute[2 * PATH_MAX] = "";
    if (path[0] != '/' && !getcwd(absolute, PATH_MAX)) {
        return ferry_fail_errno(error, path);
    }
    snprintf(absolute + strlen(absolute), PATH_MAX + 1, path[0] == '/' ? "%s" : "/%s", path);
    ferry_onnx_ports ports;
    FERRY_TRY(read_ports(path, &given, &ports, error));
    picks picked = {0};
    bool wants_all = ferry_value_kind(given.outputs) == FERRY_KIND_NONE;
    ferry_status status = pick(&ports, wants_all ? NULL : given.outputs, &picked, error);
    if (status == FERRY_OK) {
        *out_computation = build(absolute, &ports, &picked);
        status = *out_computation ? FERRY_OK : ferry_fail_memory(error, "a computation");
    }
    ferry_value_release(picked.registers);
    ferry_value_release(picked.types);
    ferry_onnx_ports_clear(&ports);
    return status;
}

ferry_status ferry_computation_load(const char *path, ferry_value **out_computation,
                                    ferry_error *error) {
    return ferry_computation_load_with(path, NULL, out_computation, error);
}
