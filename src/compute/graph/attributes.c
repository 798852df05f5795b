// An op's attributes, from the map that a caller sent.
#include "compute/graph/op.h"

static const char *const keyword_names[] = {"axis",  "axes",  "shape", "keepdims",
                                            "dtype", "start", "stop",  "step"};

static bool is_text(const ferry_value *value, const char *text) {
    size_t size_bytes = 0;
    const char *given = ferry_string_get(value, &size_bytes);
    return given && size_bytes == strlen(text) && memcmp(given, text, size_bytes) == 0;
}

static bool parse_int(const ferry_value *value, int64_t *out_integer) {
    *out_integer = ferry_int_get(value);
    return value->kind == FERRY_KIND_INT;
}

static bool parse_ints(const ferry_value *value, ferry_ints *out_ints) {
    if (value->kind != FERRY_KIND_LIST && value->kind != FERRY_KIND_TUPLE) {
        out_ints->count = 1;
        return parse_int(value, &out_ints->items[0]);
    }
    if (value->size > FERRY_MAX_RANK) {
        return false;
    }
    out_ints->count = value->size;
    for (size_t index = 0; index < value->size; index++) {
        if (!parse_int(value->items[index], &out_ints->items[index])) {
            return false;
        }
    }
    return true;
}

static bool parse_dtype(const ferry_value *value, ferry_dtype *out_dtype) {
    for (ferry_dtype dtype = 0; dtype < FERRY_DTYPE_COUNT; dtype++) {
        if (is_text(value, ferry_dtype_name(dtype))) {
            *out_dtype = dtype;
            return true;
        }
    }
    return false;
}

// Returns NULL, or else what `value` should have been.
static const char *parse(ferry_attributes *attributes, unsigned keyword, const ferry_value *value) {
    switch (keyword) {
    case FERRY_KEYWORD_KEEPDIMS:
        attributes->keepdims = ferry_bool_get(value);
        return value->kind == FERRY_KIND_BOOL ? NULL : "a bool";
    case FERRY_KEYWORD_DTYPE:
        return parse_dtype(value, &attributes->dtype) ? NULL : "a name such as \"float32\"";
    case FERRY_KEYWORD_START:
        return parse_int(value, &attributes->start) ? NULL : "an int";
    case FERRY_KEYWORD_STOP:
        return parse_int(value, &attributes->stop) ? NULL : "an int";
    case FERRY_KEYWORD_STEP:
        return parse_int(value, &attributes->step) && attributes->step != 0 ? NULL
                                                                            : "an int other than 0";
    default:
        return parse_ints(value, &attributes->ints) ? NULL : "an int or a tuple of up to 32 ints";
    }
}

static ferry_status parse_entry(ferry_op_use *use, const ferry_value *key,
                                const ferry_value *value) {
    for (size_t bit = 0; bit < FERRY_LENGTH(keyword_names); bit++) {
        unsigned keyword = 1U << bit;
        if (!(use->op->keywords & keyword) || !is_text(key, keyword_names[bit])) {
            continue;
        }
        if (value->kind == FERRY_KIND_NONE) {
            return FERRY_OK;
        }
        use->attributes.given |= keyword;
        const char *expected = parse(&use->attributes, keyword, value);
        return expected ? ferry_use_fail(use, "%s must be %s, not %s", keyword_names[bit], expected,
                                         ferry_phrase_of(value).text)
                        : FERRY_OK;
    }
    const char *name = ferry_string_get(key, NULL);
    return ferry_use_fail(use, "there is no attribute \"%.64s\"", name ? name : "");
}

ferry_status ferry_attributes_parse(ferry_op_use *use, const ferry_value *attributes) {
    if (attributes && attributes->kind != FERRY_KIND_MAP && attributes->kind != FERRY_KIND_NONE) {
        return ferry_use_fail(use, "the attributes must be a map, not %s",
                              ferry_phrase_of(attributes).text);
    }
    use->attributes.step = 1;
    for (size_t index = 0; index < ferry_value_count(attributes); index++) {
        FERRY_TRY(parse_entry(use, ferry_map_key(attributes, index),
                              ferry_value_item(attributes, index)));
    }
    unsigned missing = use->op->required_keywords & ~use->attributes.given;
    return missing ? ferry_use_fail(use, "%s must be given", keyword_names[__builtin_ctz(missing)])
                   : FERRY_OK;
}

ferry_status ferry_attributes_check_axes(ferry_op_use *use, size_t rank, uint64_t *out_mask) {
    ferry_ints *axes = &use->attributes.ints;
    uint64_t mask = 0;
    for (size_t index = 0; index < axes->count; index++) {
        int64_t axis = axes->items[index];
        if (axis < -(int64_t)rank || axis >= (int64_t)rank) {
            return ferry_use_fail(use, "axis %" PRId64 " is out of bounds for rank %zu", axis,
                                  rank);
        }
        axis += axis < 0 ? (int64_t)rank : 0;
        if (mask >> axis & 1) {
            return ferry_use_fail(use, "axis %" PRId64 " is repeated", axis);
        }
        mask |= UINT64_C(1) << axis;
        axes->items[index] = axis;
    }
    if (out_mask) {
        *out_mask = mask;
    }
    return FERRY_OK;
}

ferry_status ferry_attributes_check_axis(ferry_op_use *use, size_t rank, int64_t fallback) {
    ferry_ints *axes = &use->attributes.ints;
    if (!ferry_use_has(use, FERRY_KEYWORD_AXIS)) {
        axes->count = 1;
        axes->items[0] = fallback;
    }
    if (axes->count != 1) {
        return ferry_use_fail(use, "axis must be one int, not %s", ferry_ints_phrase(axes).text);
    }
    return ferry_attributes_check_axes(use, rank, NULL);
}
