#include "base/common.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdio.h>

static const char *const (*_Atomic option_names)[2];

const char *ferry_version(void) {
    return FERRY_VERSION;
}

const char *ferry_status_name(ferry_status code) {
    switch (code) {
#define NAME_CASE(name, number)                                                                    \
    case FERRY_##name:                                                                             \
        return #name;
        FERRY_STATUSES(NAME_CASE)
#undef NAME_CASE
    }
    return "UNKNOWN";
}

void ferry_option_set_names(const char *const (*rows)[2]) {
    option_names = rows;
}

const char *ferry_option(const char *keyword) {
    for (const char *const(*row)[2] = option_names; row && (*row)[0]; row++) {
        if (strcmp((*row)[0], keyword) == 0) {
            return (*row)[1];
        }
    }
    return keyword;
}

void ferry_format_line(char *line, size_t capacity, const char *format, va_list arguments) {
    char raw[1024];
    vsnprintf(raw, sizeof raw, format, arguments);
    const unsigned char *next = (const unsigned char *)raw;
    size_t size = 0;
    // Stop early enough for one more escape or UTF-8 sequence, and only between sequences.
    while (*next && size + 5 <= capacity && (size + 8 <= capacity || (*next & 0xc0) == 0x80)) {
        bool is_c1_control = next[0] == 0xc2 && next[1] >= 0x80 && next[1] < 0xa0;
        next += is_c1_control;
        if (is_c1_control || *next < 0x20 || *next == 0x7f) {
            size += (size_t)snprintf(line + size, 5, "\\x%02x", *next++);
        } else {
            line[size++] = (char)*next++;
        }
    }
    line[size] = '\0';
}

ferry_status(ferry_fail)(ferry_error *error, ferry_status code, const char *format, ...) {
    if (error) {
        va_list arguments;
        va_start(arguments, format);
        ferry_format_line(error->message, sizeof error->message, format, arguments);
        va_end(arguments);
        error->code = code;
        error->may_have_run = false;
    }
    return code;
}

ferry_status ferry_fail_with(ferry_error *error, const ferry_error *cause) {
    if (error) {
        *error = *cause;
    }
    return cause->code;
}

ferry_status ferry_fail_errno(ferry_error *error, const char *action) {
    int number = errno;
    char text[128];
    bool is_exhausted = number == EMFILE || number == ENFILE || number == ENOMEM ||
                        number == ENOBUFS || number == ENOSPC;
    return ferry_fail(error, is_exhausted ? FERRY_RESOURCE_EXHAUSTED : FERRY_UNAVAILABLE,
                      "%s: %s%s", action, strerror_r(number, text, sizeof text),
                      number == EMFILE ? " (raise `ulimit -n`)" : "");
}
