// Status codes and errors.
#ifndef FERRY_STATUS_H
#define FERRY_STATUS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Marks what the shared library exports. All else in it is hidden.
#define FERRY_API __attribute__((visibility("default")))

// They enclose each header's declarations, so that C++ can include it.
#ifdef __cplusplus
#define FERRY_BEGIN_DECLS extern "C" {
#define FERRY_END_DECLS }
#else
#define FERRY_BEGIN_DECLS
#define FERRY_END_DECLS
#endif

FERRY_BEGIN_DECLS

// gRPC's codes, with gRPC's numbers. A handler's own exception is UNKNOWN, and a closed queue is
// OUT_OF_RANGE.
#define FERRY_STATUSES(X)                                                                          \
    X(OK, 0)                                                                                       \
    X(CANCELLED, 1)                                                                                \
    X(UNKNOWN, 2)                                                                                  \
    X(INVALID_ARGUMENT, 3)                                                                         \
    X(DEADLINE_EXCEEDED, 4)                                                                        \
    X(NOT_FOUND, 5)                                                                                \
    X(ALREADY_EXISTS, 6)                                                                           \
    X(PERMISSION_DENIED, 7)                                                                        \
    X(RESOURCE_EXHAUSTED, 8)                                                                       \
    X(FAILED_PRECONDITION, 9)                                                                      \
    X(ABORTED, 10)                                                                                 \
    X(OUT_OF_RANGE, 11)                                                                            \
    X(UNIMPLEMENTED, 12)                                                                           \
    X(INTERNAL, 13)                                                                                \
    X(UNAVAILABLE, 14)                                                                             \
    X(DATA_LOSS, 15)                                                                               \
    X(UNAUTHENTICATED, 16)

// FERRY_OK and so on, one for each row above. A function that returns one may fail with
// FERRY_RESOURCE_EXHAUSTED when memory runs out, whether or not its comment says so.
typedef enum ferry_status {
#define FERRY_STATUS_ENUMERATOR(name, number) FERRY_##name = (number),
    FERRY_STATUSES(FERRY_STATUS_ENUMERATOR)
#undef FERRY_STATUS_ENUMERATOR
} ferry_status;

// Owned by the caller, and written only on failure. Every `error` parameter may be NULL.
typedef struct ferry_error {
    ferry_status code;
    bool may_have_run; // Whether a retry of the failed call could repeat work.
    char message[507]; // One line, with no control characters.
} ferry_error;

// Fills `error` and returns `code`. A longer message is cut, and control characters are escaped.
FERRY_API ferry_status ferry_fail(ferry_error *error, ferry_status code, const char *format, ...)
    __attribute__((cold, format(printf, 3, 4)));

// A static string, such as "NOT_FOUND".
FERRY_API const char *ferry_status_name(ferry_status code);

FERRY_END_DECLS

#endif
