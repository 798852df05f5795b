#include "value/spec.h"

#include "value/assembly.h"
#include "value/codec.h"
#include "value/number.h"
#include "value/pairing.h"
#include "value/path.h"

static ferry_status validate(const ferry_value *specs, const ferry_path *path, ferry_error *error) {
    if (ferry_is_plain_number(specs) || specs->kind == FERRY_KIND_TENSOR ||
        specs->kind == FERRY_KIND_HANDLE || specs->kind == FERRY_KIND_WIDE_INT) {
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

// Writes a string or bytes as the `ferry_text` of an unfinished tensor. A string's UTF-8 is bytes
// too.
static bool store_text(const ferry_value *value, ferry_dtype dtype, uint8_t *out_element) {
    bool fits = value->kind == FERRY_KIND_STRING
                    ? ferry_is_strict_text(value->data, value->size)
                    : value->kind == FERRY_KIND_BYTES && dtype == FERRY_DTYPE_BYTES;
    if (fits) {
        memcpy(out_element, &(ferry_text){(const char *)value->data, value->size},
               sizeof(ferry_text));
    }
    return fits;
}

// Writes nested lists of numbers or text at `*place` and moves it on. With no `place` it only
// checks.
static bool store_rows(const ferry_value *value, ferry_dtype dtype, size_t rank,
                       const int64_t *shape, uint8_t **place) {
    if (rank == 0) {
        uint8_t element[FERRY_MAX_ELEMENT_BYTES];
        bool is_number = ferry_is_plain_number(value) || value->kind == FERRY_KIND_WIDE_INT;
        bool fits = ferry_is_text_dtype(dtype)
                        ? store_text(value, dtype, element)
                        : is_number && ferry_number_store(value, dtype, element);
        if (fits && place) {
            *place = mempcpy(*place, element, ferry_dtype_size(dtype) ?: sizeof(ferry_text));
        }
        return fits;
    }
    bool fits = ferry_is_sequence(value) && (int64_t)value->size == shape[0];
    for (size_t index = 0; fits && index < value->size; index++) {
        fits = store_rows(value->items[index], dtype, rank - 1, shape + 1, place);
    }
    return fits;
}

// A number or text, or with a spec that has axes, lists of them.
static ferry_status convert(const ferry_value *value, const ferry_value *spec,
                            const ferry_path *path, ferry_value **out_converted,
                            ferry_error *error) {
    int64_t shape[FERRY_MAX_RANK];
    const ferry_value *row = value;
    for (size_t axis = 0; axis < spec->rank; axis++) {
        bool is_open = spec->shape[axis] == FERRY_ANY_LENGTH;
        shape[axis] = is_open ? (int64_t)ferry_value_count(row) : spec->shape[axis];
        row = ferry_value_item(row, 0);
    }
    if (!store_rows(value, spec->dtype, spec->rank, shape, NULL)) {
        return fail_unlike(value, spec, path, error);
    }
    ferry_value *tensor = ferry_tensor_begin(spec->dtype, spec->rank, shape);
    if (tensor) {
        store_rows(value, spec->dtype, spec->rank, shape, &(uint8_t *){tensor->data});
    }
    *out_converted = ferry_tensor_finish(tensor);
    if (!*out_converted) {
        return ferry_fail_memory(error, spec->rank > 0 ? "a tensor" : "a scalar");
    }
    // A string stays one for a Python handler.
    (*out_converted)->is_scalar = spec->rank == 0 && ferry_is_text_dtype(spec->dtype);
    return FERRY_OK;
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
        ferry_container_inherit(*copy, container);
        for (size_t each = 0; each < container->size; each++) {
            *ferry_item_place(*copy, each) = ferry_value_retain(*ferry_item_place(container, each));
        }
    }
    ferry_value_release(*ferry_item_place(*copy, index));
    *ferry_item_place(*copy, index) = item;
    return FERRY_OK;
}

// What becomes a tensor besides lists of text. Numbers and text for scalars are checked anyway.
typedef enum conversion {
    NO_SCALARS,
    SCALARS,
    SCALARS_AND_LISTS
} conversion;

static ferry_status conform_tensor(const ferry_value *value, const ferry_value *spec,
                                   conversion converts, const ferry_path *path,
                                   ferry_value **out_converted, ferry_error *error) {
    if (value->kind == FERRY_KIND_TENSOR && tensor_fits(value, spec)) {
        return FERRY_OK;
    }
    if (spec->rank == 0 && converts == NO_SCALARS) {
        return store_rows(value, spec->dtype, 0, NULL, NULL)
                   ? FERRY_OK
                   : fail_unlike(value, spec, path, error);
    }
    return converts == SCALARS_AND_LISTS || spec->rank == 0 || ferry_is_text_dtype(spec->dtype)
               ? convert(value, spec, path, out_converted, error)
               : fail_unlike(value, spec, path, error);
}

// A row of a text tensor is as good as the string or bytes that it holds.
static ferry_status conform_text(const ferry_value *scalar, const ferry_value *specs,
                                 const ferry_path *path, ferry_value **out_converted,
                                 ferry_error *error) {
    bool is_string = scalar->dtype == FERRY_DTYPE_STRING;
    if (specs->kind != (is_string ? FERRY_KIND_STRING : FERRY_KIND_BYTES)) {
        return fail_unlike(scalar, specs, path, error);
    }
    ferry_text text = ferry_tensor_text(scalar, 0);
    *out_converted = is_string ? ferry_string_create_sized(text.data, text.size_bytes)
                               : ferry_bytes_create(text.data, text.size_bytes);
    return *out_converted ? FERRY_OK : ferry_fail_memory(error, "a string");
}

// `*out_converted` starts as NULL, and is the caller's on failure too.
static ferry_status conform(const ferry_value *value, const ferry_value *specs, conversion converts,
                            const ferry_path *path, ferry_value **out_converted,
                            ferry_error *error) {
    if (specs->kind == FERRY_KIND_SPEC) {
        return conform_tensor(value, specs, converts, path, out_converted, error);
    }
    if (value->is_scalar && ferry_is_text_dtype(value->dtype)) {
        return conform_text(value, specs, path, out_converted, error);
    }
    size_t count = ferry_value_count(specs);
    if (value->kind != specs->kind || ferry_value_count(value) != count) {
        return fail_unlike(value, specs, path, error);
    }
    ferry_pairing paired;
    ferry_status status = ferry_pairing_init(&paired, value, specs, error);
    if (status == FERRY_NOT_FOUND) {
        return fail_unlike(value, specs, path, error);
    }
    for (size_t index = 0; status == FERRY_OK && index < count; index++) {
        ferry_path step = {.parent = path, .container = value, .index = index};
        ferry_value *item = NULL;
        status = conform(*ferry_item_place(value, index), ferry_pairing_item(&paired, index),
                         converts, &step, &item, error);
        if (status != FERRY_OK) {
            ferry_value_release(item);
        } else if (item) {
            status = replace_item(value, index, item, out_converted, error);
        }
    }
    ferry_pairing_clear(&paired);
    return status;
}

static ferry_status conform_root(const ferry_value *value, const ferry_value *specs,
                                 conversion converts, const char *root, ferry_value **out_converted,
                                 ferry_error *error) {
    *out_converted = NULL;
    ferry_status status =
        conform(value, specs, converts, &(ferry_path){.root = root}, out_converted, error);
    if (status != FERRY_OK) {
        ferry_value_release(*out_converted);
        *out_converted = NULL;
    }
    return status;
}

ferry_status ferry_value_conform(const ferry_value *value, const ferry_value *specs,
                                 const char *root, ferry_value **out_converted,
                                 ferry_error *error) {
    return conform_root(value, specs, SCALARS, root, out_converted, error);
}

ferry_status ferry_value_conform_rows(const ferry_value *value, const ferry_value *specs,
                                      const char *root, ferry_value **out_converted,
                                      ferry_error *error) {
    return conform_root(value, specs, NO_SCALARS, root, out_converted, error);
}

ferry_status ferry_value_conform_lists(const ferry_value *value, const ferry_value *specs,
                                       const char *root, ferry_value **out_converted,
                                       ferry_error *error) {
    return conform_root(value, specs, SCALARS_AND_LISTS, root, out_converted, error);
}
