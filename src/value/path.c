#include "value/path.h"

#include <stdio.h>

static void print_path(const ferry_path *path, char *text, size_t capacity) {
    if (!path->parent) {
        snprintf(text, capacity, "%s", path->root);
        return;
    }
    print_path(path->parent, text, capacity);
    size_t size = strlen(text);
    const ferry_value *key = ferry_map_key(path->container, path->index);
    if (ferry_value_kind(key) == FERRY_KIND_STRING) {
        snprintf(text + size, capacity - size, "[\"%.64s\"]", ferry_string_get(key, NULL));
    } else {
        snprintf(text + size, capacity - size, "[%" PRId64 "]",
                 key ? key->integer : (int64_t)path->index);
    }
}

ferry_status ferry_fail_at(ferry_error *error, const ferry_path *path, const char *format, ...) {
    char place[256];
    char problem[256];
    print_path(path, place, sizeof place);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem, sizeof problem, format, arguments);
    va_end(arguments);
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s %s", place, problem);
}
