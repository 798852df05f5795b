#include "value/collate/rule.h"

#include "value/spec.h"

bool ferry_key_to_index(const ferry_value *key, int64_t *out_index) {
    if (key->kind == FERRY_KIND_INT) {
        *out_index = key->integer;
        return true;
    }
    const char *text = ferry_string_get(key, NULL);
    size_t sign_bytes = text[0] == '-';
    size_t digit_count = strspn(text + sign_bytes, "0123456789");
    bool is_number = digit_count > 0 && digit_count <= 18 && sign_bytes + digit_count == key->size;
    *out_index = is_number ? strtoll(text, NULL, 10) : 0;
    return is_number;
}

// Whether a key of an option's map means item `index` of `container`.
static bool names_item(const ferry_value *name, const ferry_value *container, size_t index) {
    const ferry_value *key = ferry_map_key(container, index);
    if (key && key->kind == FERRY_KIND_STRING) {
        return ferry_value_equal(name, key);
    }
    int64_t number;
    return ferry_key_to_index(name, &number) && number == (key ? key->integer : (int64_t)index);
}

static const ferry_value *entry_of(const ferry_value *nest, const ferry_value *container,
                                   size_t index) {
    if (!nest || !ferry_is_container(nest)) {
        return nest;
    }
    if (nest->kind != FERRY_KIND_MAP) {
        return container->kind == FERRY_KIND_MAP ? NULL : ferry_value_item(nest, index);
    }
    // Keys mostly come in the same order, so the search starts at the same place.
    for (size_t step = 0; step < nest->size; step++) {
        size_t place = (index + step) % nest->size;
        if (names_item(nest->items[2 * place], container, index)) {
            return *ferry_item_place(nest, place);
        }
    }
    return NULL;
}

ferry_rule ferry_rule_item(const ferry_rule *rule, const ferry_value *container, size_t index) {
    if (!rule) {
        return (ferry_rule){0};
    }
    bool has_specs = rule->specs && rule->specs->kind == container->kind;
    return (ferry_rule){.axes = entry_of(rule->axes, container, index),
                        .fill = entry_of(rule->fill, container, index),
                        .specs = has_specs ? entry_of(rule->specs, container, index) : NULL,
                        .is_result = rule->is_result};
}

static bool has_place(const ferry_value *value, const ferry_value *name) {
    for (size_t index = 0; index < value->size; index++) {
        if (names_item(name, value, index)) {
            return true;
        }
    }
    return false;
}

static ferry_status check_nest(const ferry_value *nest, const char *option,
                               const ferry_value *value, const ferry_path *path,
                               ferry_error *error) {
    // None stands for an argument that is left out, whatever it would hold.
    if (!nest || !ferry_is_container(nest) || value->kind == FERRY_KIND_NONE) {
        return FERRY_OK;
    }
    bool is_map = nest->kind == FERRY_KIND_MAP;
    if (is_map ? !ferry_is_container(value)
               : !ferry_is_sequence(value) || value->size != nest->size) {
        return ferry_fail_at(error, path, "is %s, but %s has %s there", ferry_phrase_of(value).text,
                             ferry_option(option), ferry_phrase_of(nest).text);
    }
    for (size_t index = 0; is_map && index < nest->size; index++) {
        const ferry_value *name = ferry_map_key(nest, index);
        if (has_place(value, name)) {
            continue;
        }
        return name->kind == FERRY_KIND_INT
                   ? ferry_fail_at(error, path, "is %s, but %s names its item %" PRId64,
                                   ferry_phrase_of(value).text, ferry_option(option), name->integer)
                   : ferry_fail_at(error, path, "is %s, but %s names its item \"%.64s\"",
                                   ferry_phrase_of(value).text, ferry_option(option),
                                   ferry_string_get(name, NULL));
    }
    return FERRY_OK;
}

static const char *axes_option(const ferry_rule *rule) {
    return rule->is_result ? "out_axes" : "in_axes";
}

ferry_status ferry_rule_check(const ferry_rule *rule, const ferry_value *value,
                              const ferry_path *path, ferry_error *error) {
    // The parameters were checked at binding, and a call may leave some to their defaults.
    if (!rule || (!rule->is_result && !path->parent)) {
        return FERRY_OK;
    }
    FERRY_TRY(check_nest(rule->axes, axes_option(rule), value, path, error));
    return check_nest(rule->fill, "pad", value, path, error);
}

ferry_status ferry_rule_check_axis(const ferry_rule *rule, size_t rank, const ferry_path *path,
                                   ferry_error *error) {
    if (!ferry_rule_has_axis(rule) || ferry_rule_axis(rule, rank) < rank) {
        return FERRY_OK;
    }
    return ferry_fail_at(
        error, path, "has %zu ax%ss in a batch, so the axis %" PRId64 " of %s is out of range",
        rank, rank == 1 ? "i" : "e", rule->axes->integer, ferry_option(axes_option(rule)));
}

uint32_t ferry_rule_padded_axes(const ferry_rule *rule, size_t rank, ferry_collate collate) {
    if (!rule || !rule->fill || rule->fill->kind == FERRY_KIND_NONE) {
        return 0;
    }
    const ferry_value *spec = rule->specs;
    bool has_spec = spec && spec->kind == FERRY_KIND_SPEC && spec->rank == rank;
    size_t batch_axis = collate == FERRY_COLLATE_CONCAT ? ferry_rule_axis(rule, rank) : SIZE_MAX;
    uint32_t named = 0;
    for (size_t axis = 0; has_spec && axis < rank; axis++) {
        named |= (uint32_t)(axis != batch_axis && ferry_spec_axis_name(spec, axis)) << axis;
    }
    size_t first = batch_axis == 0;
    if (named || first >= rank) {
        return named;
    }
    return !has_spec || spec->shape[first] == FERRY_ANY_LENGTH ? 1U << first : 0;
}

// One 0 fills tensors of any dtype, such as tokens, their mask and their words.
static ferry_value *adapt_fill(const ferry_value *fill, ferry_dtype dtype) {
    bool is_bit =
        ferry_is_plain_number(fill) && (ferry_real_of(fill) == 0 || ferry_real_of(fill) == 1);
    if (!is_bit) {
        return ferry_value_retain(fill);
    }
    bool bit = ferry_real_of(fill) == 1;
    if (ferry_is_text_dtype(dtype) && !bit) {
        return dtype == FERRY_DTYPE_STRING ? ferry_string_create("") : ferry_bytes_create("", 0);
    }
    if (dtype == FERRY_DTYPE_BOOL) {
        return ferry_bool_create(bit);
    }
    return fill->kind == FERRY_KIND_BOOL ? ferry_int_create(bit) : ferry_value_retain(fill);
}

ferry_status ferry_rule_fill(const ferry_rule *rule, ferry_dtype dtype, const ferry_path *path,
                             ferry_value **out_scalar, ferry_error *error) {
    ferry_value *fill = adapt_fill(rule->fill, dtype);
    ferry_value *spec = ferry_spec_create(dtype, 0, NULL);
    ferry_status status = fill && spec ? ferry_value_conform(fill, spec, "", out_scalar, NULL)
                                       : FERRY_RESOURCE_EXHAUSTED;
    ferry_value_release(fill);
    ferry_value_release(spec);
    if (status == FERRY_INVALID_ARGUMENT) {
        return ferry_fail_at(error, path, "is of dtype %s, which cannot hold %s that %s fills in",
                             ferry_dtype_name(dtype), ferry_phrase_of(rule->fill).text,
                             ferry_option("pad"));
    }
    return status == FERRY_OK ? status : ferry_fail_memory(error, "a fill value");
}

static bool holds_axis(const ferry_value *value) {
    bool does = value->kind == FERRY_KIND_TENSOR && value->rank > 0;
    for (size_t index = 0; !does && ferry_is_container(value) && index < value->size; index++) {
        does = holds_axis(*ferry_item_place(value, index));
    }
    return does;
}

bool ferry_is_list_of_rows(const ferry_value *value) {
    return value->kind == FERRY_KIND_LIST && !holds_axis(value);
}
