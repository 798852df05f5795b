// Small helpers that every folder uses.
#ifndef FERRY_BASE_COMMON_H
#define FERRY_BASE_COMMON_H

#include "ferry/runtime.h"
#include "ferry/status.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8,
               "libferry needs a little-endian 64-bit machine");

#define FERRY_KIB ((size_t)1 << 10)
#define FERRY_MIB ((size_t)1 << 20)
#define FERRY_GIB ((size_t)1 << 30)
#define FERRY_MICROSECOND INT64_C(1000)

#define FERRY_MIN(a, b) ((a) < (b) ? (a) : (b))
#define FERRY_MAX(a, b) ((a) > (b) ? (a) : (b))
#define FERRY_LENGTH(array) (sizeof(array) / sizeof((array)[0]))

// The struct whose `member` is at `pointer`.
#define FERRY_OWNER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

// `alignment` is a power of two.
static inline size_t ferry_round_up(size_t size, size_t alignment) {
    return (size + alignment - 1) & ~(alignment - 1);
}

// `time_ns + duration_ns`, saturating at FERRY_FOREVER. `time_ns` is not negative.
static inline int64_t ferry_time_add(int64_t time_ns, int64_t duration_ns) {
    return duration_ns > FERRY_FOREVER - time_ns ? FERRY_FOREVER : time_ns + duration_ns;
}

// Formats one line of text, with control characters escaped and no UTF-8 sequence cut in half.
void ferry_format_line(char *line, size_t capacity, const char *format, va_list arguments)
    __attribute__((format(printf, 3, 0)));

// A macro over the function, so that static analysis sees which code comes back.
#define ferry_fail(error, code, ...)                                                               \
    __extension__({                                                                                \
        ferry_status failed_with_ = (ferry_status)(code);                                          \
        (ferry_fail)(error, failed_with_, __VA_ARGS__);                                            \
        failed_with_;                                                                              \
    })

#define ferry_fail_memory(error, what)                                                             \
    ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "no memory for %s", what)

// Returns the status of `call` unless it is FERRY_OK. For where there is nothing to undo.
#define FERRY_TRY(call)                                                                            \
    do {                                                                                           \
        ferry_status tried_ = (call);                                                              \
        if (tried_ != FERRY_OK) {                                                                  \
            return tried_;                                                                         \
        }                                                                                          \
    } while (0)

// How a message names an option: `keyword`, or what `ferry_option_set_names` gave for it.
__attribute__((cold)) const char *ferry_option(const char *keyword);

// Copies `cause` into `error`, which may be NULL, and returns its code.
ferry_status ferry_fail_with(ferry_error *error, const ferry_error *cause);

// "`action`: <errno's text>". Running out of something is FERRY_RESOURCE_EXHAUSTED, and anything
// else FERRY_UNAVAILABLE.
ferry_status ferry_fail_errno(ferry_error *error, const char *action);

void ferry_log(ferry_log_level level, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

// Logs "event: cause", but not twice in a row within a second, since one cause can fail many calls.
// Under the lock. `event` is a literal.
void ferry_warn_unless_repeated(const char *event, const char *cause);

// For what a small blocking call runs in its client. The linker puts these side by side, and a
// client that wakes after a process switch pays for each page of code that it touches.
#define FERRY_HOT __attribute__((hot))

#endif
