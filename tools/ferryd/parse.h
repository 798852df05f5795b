// The values of flags, as people type them. These may change `text`, and exit after a mistake.
#ifndef FERRYD_PARSE_H
#define FERRYD_PARSE_H

#include <ferry/ferry.h>

#define MAX_TOKEN_BYTES 4096

// In place.
char *trim(char *text);

// Past the byte order mark that some editors begin a file with.
char *skip_bom(char *text);

// `label` names the flag in a message.
size_t parse_count(const char *label, char *text);
int64_t parse_seconds(const char *label, char *text); // In nanoseconds.

// K and KiB are 1,024 bytes, and KB is 1,000.
uint64_t parse_size(const char *label, char *text, double least);

ferry_collate parse_collate(const char *label, char *text);

typedef enum value_form {
    VALUE_ANY,
    VALUE_NUMBERS,
    VALUE_NAMES,
} value_form;

// A number, a bool or None, unless `form` keeps it text.
ferry_value *parse_word(const char *label, const char *word, value_form form);

// "0", "16,32", "h=1,scales=none", or JSON if it begins with a bracket or a brace.
ferry_value *parse_value(const char *label, char *text, value_form form);

// The token lies in `buffer`.
const char *read_token(const char *path, char buffer[MAX_TOKEN_BYTES + 1]);

#endif
