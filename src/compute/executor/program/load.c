// The computation of a model file.
#include "ferry/session.h"
#include "value/node.h"

#include <limits.h>
#include <stdio.h>
#include <unistd.h>

// Registers `first` and up, in the place of a model's inputs or outputs.
static ferry_value *number(const ferry_value *ports, size_t first, ferry_kind kind) {
    ferry_value *nest = kind == FERRY_KIND_MAP ? ferry_container_create_like(ports)
                                               : ferry_container_create(kind, ports->size);
    for (size_t index = 0; nest && index < ports->size; index++) {
        *ferry_item_place(nest, index) = ferry_int_create((int64_t)(first + index));
    }
    return ferry_container_finish(nest);
}

// A tuple of the keys of `ports` if `column` is 0, else of its items.
static ferry_value *list(const ferry_value *ports, size_t column) {
    ferry_value *tuple = ferry_container_create(FERRY_KIND_TUPLE, ports->size);
    for (size_t index = 0; tuple && index < ports->size; index++) {
        tuple->items[index] = ferry_value_retain(ports->items[2 * index + column]);
    }
    return tuple;
}

static ferry_value *allow_any_rank(const ferry_value *spec, const void *context) {
    return spec->kind == FERRY_KIND_NONE ? ferry_bool_create(true) : ferry_value_retain(spec);
}

static ferry_value *describe_returns(const ferry_value *outputs) {
    for (size_t index = 0; index < outputs->size; index++) {
        if (ferry_value_item(outputs, index)->kind == FERRY_KIND_NONE) {
            return ferry_none_create();
        }
    }
    return ferry_value_retain(outputs->size == 1 ? ferry_value_item(outputs, 0) : outputs);
}

static ferry_value *build(const char *path, const ferry_value *inputs, const ferry_value *outputs) {
    ferry_value *specs = list(inputs, 1);
    ferry_value *signature = ferry_value_map(specs, allow_any_rank, NULL);
    ferry_value_release(specs);
    ferry_value *step = FERRY_TUPLE(ferry_string_create("model"), ferry_string_create(path),
                                    number(inputs, 0, FERRY_KIND_TUPLE), list(outputs, 1));
    ferry_value *result = outputs->size == 1 ? ferry_int_create((int64_t)inputs->size)
                                             : number(outputs, inputs->size, FERRY_KIND_MAP);
    ferry_value *name =
        outputs->size == 1 ? ferry_value_retain(ferry_map_key(outputs, 0)) : ferry_none_create();
#define ENTRY(key, item) ferry_string_create(key), item
    return FERRY_MAP(ENTRY("ferry.computation", ferry_int_create(1)),
                     ENTRY("parameters", list(inputs, 0)), ENTRY("signature", signature),
                     ENTRY("returns", describe_returns(outputs)), ENTRY("steps", FERRY_LIST(step)),
                     ENTRY("result", result), ENTRY("result_name", name));
#undef ENTRY
}

ferry_status ferry_computation_load(const char *path, ferry_value **out_computation,
                                    ferry_error *error) {
    // Absolute, since the working directory may change before the first call. Links stay as they
    // are, since external data lies beside a link and not beside its target.
    char absolute[2 * PATH_MAX] = "";
    if (path[0] != '/' && !getcwd(absolute, PATH_MAX)) {
        return ferry_fail_errno(error, path);
    }
    snprintf(absolute + strlen(absolute), PATH_MAX + 1, path[0] == '/' ? "%s" : "/%s", path);
    ferry_value *inputs;
    ferry_value *outputs;
    FERRY_TRY(ferry_model_describe(path, NULL, 0, &inputs, &outputs, NULL, error));
    *out_computation = build(absolute, inputs, outputs);
    ferry_value_release(inputs);
    ferry_value_release(outputs);
    return *out_computation ? FERRY_OK : ferry_fail_memory(error, "a computation");
}
