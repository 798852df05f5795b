#include "value/path.h"

#include <stdio.h>

// Appends up to `max_bytes` of `more`, as far as there is room for whole UTF-8 sequences.
static void append_text(char *text, size_t capacity, const char *more, size_t max_bytes) {
    size_t size = strlen(text);
    size_t added = strnlen(more, FERRY_MIN(max_bytes, capacity - size - 1));
    while (added > 0 && (more[added] & 0xc0) == 0x80) {
        added--;
    }
    memcpy(text + size, more, added);
    text[size + added] = '\0';
}

void ferry_path_print(const ferry_path *path, char *text, size_t capacity) {
    if (!path->parent) {
        *text = '\0';
        append_text(text, capacity, path->root, capacity);
        return;
    }
    ferry_path_print(path->parent, text, capacity);
    const ferry_value *key = ferry_map_key(path->container, path->index);
    if (ferry_value_kind(key) == FERRY_KIND_STRING) {
        append_text(text, capacity, "[\"", capacity);
        append_text(text, capacity, ferry_string_get(key, NULL), 64);
        append_text(text, capacity, "\"]", capacity);
    } else {
        size_t size = strlen(text);
        snprintf(text + size, capacity - size, "[%" PRId64 "]",
                 key ? key->integer : (int64_t)path->index);
    }
}

ferry_status ferry_fail_at(ferry_error *error, const ferry_path *path, const char *format, ...) {
    char place[256];
    char problem[2 * sizeof(ferry_phrase) + 64];
    ferry_path_print(path, place, sizeof place);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s %s", place, problem);
}

// Ends in "..." once there is no more room.
__attribute__((format(printf, 2, 3))) static void append(ferry_phrase *phrase, const char *format,
                                                         ...) {
    size_t size = strlen(phrase->text);
    va_list arguments;
    va_start(arguments, format);
    size += (size_t)vsnprintf(phrase->text + size, sizeof phrase->text - size, format, arguments);
    va_end(arguments);
    if (size >= sizeof phrase->text) {
        memset(phrase->text + sizeof phrase->text - sizeof "...", '.', 3);
    }
}

static void append_shape(ferry_phrase *phrase, const ferry_value *value) {
    append(phrase, "%s[", ferry_dtype_name(value->dtype));
    for (size_t axis = 0; axis < value->rank; axis++) {
        append(phrase, "%s", axis > 0 ? ", " : "");
        if (value->shape[axis] == FERRY_ANY_LENGTH) {
            append(phrase, "%.64s", ferry_spec_axis_name(value, axis) ?: "?");
        } else {
            append(phrase, "%" PRId64, value->shape[axis]);
        }
    }
    append(phrase, "]");
}

static void append_keys(ferry_phrase *phrase, const ferry_value *map) {
    append(phrase, "a map with %s",
           map->size == 0   ? "no keys"
           : map->size == 1 ? "the key"
                            : "the keys");
    for (size_t index = 0; index < FERRY_MIN(map->size, sizeof phrase->text); index++) {
        const ferry_value *key = ferry_map_key(map, index);
        append(phrase, "%s", index > 0 ? ", " : " ");
        if (key->kind == FERRY_KIND_STRING) {
            append(phrase, "\"%.64s\"", ferry_string_get(key, NULL));
        } else {
            append(phrase, "%" PRId64, key->integer);
        }
    }
}

ferry_phrase ferry_phrase_of(const ferry_value *value) {
    ferry_phrase phrase = {""};
    switch (value->kind) {
    case FERRY_KIND_INT:
        append(&phrase, "the int %" PRId64, value->integer);
        break;
    case FERRY_KIND_FLOAT:
        append(&phrase, "the float %.15g", value->real);
        break;
    case FERRY_KIND_TENSOR:
    case FERRY_KIND_SPEC:
        append_shape(&phrase, value);
        break;
    case FERRY_KIND_LIST:
    case FERRY_KIND_TUPLE:
        append(&phrase, "%s of %zu", ferry_kind_phrase(value->kind), value->size);
        break;
    case FERRY_KIND_MAP:
        append_keys(&phrase, value);
        break;
    default:
        append(&phrase, "%s", ferry_kind_phrase(value->kind));
    }
    return phrase;
}
