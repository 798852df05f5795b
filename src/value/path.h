// Where a walk is in a nest and what it found, for messages such as `args[0]["obs"] has 3 rows`.
#ifndef FERRY_VALUE_PATH_H
#define FERRY_VALUE_PATH_H

#include "value/node.h"

// Steps live on the walk's stack, so a path costs nothing until it is printed.
typedef struct ferry_path {
    const struct ferry_path *parent;
    const char *root;             // At the root, such as "args".
    const ferry_value *container; // Elsewhere, with the index in it.
    size_t index;
} ferry_path;

// Long keys are cut, and so is the text if there is no room, but only between characters.
void ferry_path_print(const ferry_path *path, char *text, size_t capacity) __attribute__((cold));

// Fails with FERRY_INVALID_ARGUMENT and the message "<path> <format>".
ferry_status ferry_fail_at(ferry_error *error, const ferry_path *path, const char *format, ...)
    __attribute__((cold, format(printf, 3, 4)));

// A value in a few words, such as `float32[3, 4]`, `the int 7` or `a map with the keys "a", "b"`.
typedef struct ferry_phrase {
    char text[176];
} ferry_phrase;
ferry_phrase ferry_phrase_of(const ferry_value *value) __attribute__((cold));

#endif
