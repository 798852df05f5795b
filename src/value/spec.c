#include "value/spec.h"

#include "value/codec.h"
#include "value/keys.h"
#include "value/number.h"
#include "value/path.h"

static ferry_status validate(const ferry_value *specs, const ferry_path *path, ferry_error *error) {
    if (ferry_is_plain_number(specs) || specs->kind == FERRY_KIND_TENSOR ||
        specs->kind == FERRY_KIND_HANDLE) {
        return ferry_fail_at(error, path, "must be a spec, not %s", ferry_phrase_of(specs).text);
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < ferry_value_count(specs); index++) {
        ferry_path step = {.parent = path, .container = specs, .index = index};
        status = validate(*ferry_item_place(specs, index), &step, error);
    }
    return status;
}

ferry_status ferry_specs_validate(const ferry_value *specs, const char *root, ferry_error *error) {
    ferry_extent extent;
    ferry_status status = ferry_value_measure(specs, &extent, error);
    return status == FERRY_OK ? validate(specs, &(ferry_path){.root = root}, error) : status;
}

__attribute__((cold, noinline)) static ferry_status fail_unlike(const ferry_value *value,
                                                                const ferry_value *specs,
                                                                const ferry_path *path,
                                                                ferry_error *error) {
    return ferry_fail_at(error, path, "must be %s, not %s", ferry_phrase_of(specs).text,
                         ferry_phrase_of(value).text);
}

static bool tensor_fits(const ferry_value *tensor, const ferry_value *spec) {
    bool fits = tensor->dtype == spec->dtype && tensor->rank == spec->rank;
    for (size_t axis = 0; fits && axis < spec->rank; axis++) {
        fits = spec->shape[axis] == tensor->shape[axis] || spec->shape[axis] == FERRY_ANY_LENGTH;
    }
    return fits;
}

static ferry_status convert_number(const ferry_value *value, const ferry_value *spec,
                                   const ferry_path *path, ferry_value **out_converted,
                                   ferry_error *error) {
    uint8_t element[FERRY_MAX_ELEMENT_BYTES];
    if (spec->rank > 0 || !ferry_is_plain_number(value) ||
        !ferry_number_store(value, spec->dtype, element)) {
        return fail_unlike(value, spec, path, error);
    }
    *out_converted = ferry_tensor_create(spec->dtype, 0, NULL, element);
    return *out_converted ? FERRY_OK : ferry_fail_memory(error, "a scalar");
}

// Takes over `item` and puts it in `*copy` of `container`, which it makes when first needed.
static ferry_status replace_item(const ferry_value *container, size_t index, ferry_value *item,
                                 ferry_value **copy, ferry_error *error) {
    if (!*copy) {
        *copy = ferry_container_create_like(container);
        if (!*copy) {
            ferry_value_release(item);
            return ferry_fail_memory(error, "a converted value");
        }
        for (size_t each = 0; each < container->size; each++) {
            *ferry_item_place(*copy, each) = ferry_value_retain(*ferry_item_place(container, each));
        }
    }
    ferry_value_release(*ferry_item_place(*copy, index));
    *ferry_item_place(*copy, index) = item;
    return FERRY_OK;
}

// The caller frees `*out_aligned`, which has the specs in the order of `map`'s keys.
static ferry_status align_specs(const ferry_value *map, const ferry_value *specs,
                                const ferry_path *path, const ferry_value ***out_aligned,
                                ferry_error *error) {
    *out_aligned = calloc(map->size, sizeof(ferry_value *));
    ferry_status status =
        *out_aligned ? ferry_map_align(map, specs, *out_aligned, 1) : FERRY_RESOURCE_EXHAUSTED;
    if (status == FERRY_NOT_FOUND) {
        return fail_unlike(map, specs, path, error);
    }
    return status == FERRY_OK ? status : ferry_fail_memory(error, "comparing maps");
}

// `*out_converted` starts as NULL, and is the caller's on failure too.
static ferry_status conform(const ferry_value *value, const ferry_value *specs,
                            const ferry_path *path, ferry_value **out_converted,
                            ferry_error *error) {
    if (specs->kind == FERRY_KIND_SPEC) {
        return value->kind == FERRY_KIND_TENSOR && tensor_fits(value, specs)
                   ? FERRY_OK
                   : convert_number(value, specs, path, out_converted, error);
    }
    size_t count = ferry_value_count(specs);
    if (value->kind != specs->kind || ferry_value_count(value) != count) {
        return fail_unlike(value, specs, path, error);
    }
    const ferry_value **aligned = NULL;
    ferry_status status = value->kind == FERRY_KIND_MAP && !ferry_map_has_keys_of(specs, value)
                              ? align_specs(value, specs, path, &aligned, error)
                              : FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < count; index++) {
        ferry_path step = {.parent = path, .container = value, .index = index};
        ferry_value *item = NULL;
        status = conform(*ferry_item_place(value, index),
                         aligned ? aligned[index] : *ferry_item_place(specs, index), &step, &item,
                         error);
        if (status != FERRY_OK) {
            ferry_value_release(item);
        } else if (item) {
            status = replace_item(value, index, item, out_converted, error);
        }
    }
    if (aligned) {
        free(aligned);
    }
    return status;
}

ferry_status ferry_value_conform(const ferry_value *value, const ferry_value *specs,
                                 const char *root, ferry_value **out_converted,
                                 ferry_error *error) {
    *out_converted = NULL;
    ferry_status status = conform(value, specs, &(ferry_path){.root = root}, out_converted, error);
    if (status != FERRY_OK) {
        ferry_value_release(*out_converted);
        *out_converted = NULL;
    }
    return status;
}
