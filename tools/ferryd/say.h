// ferryd's messages, and leaving with one.
#ifndef FERRYD_SAY_H
#define FERRYD_SAY_H

#include <stdlib.h>

#define EXIT_USAGE 2

// Prints "ferryd: " and one line to standard error, with control characters escaped.
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define QUIT(status, ...)                                                                          \
    do {                                                                                           \
        say(__VA_ARGS__);                                                                          \
        exit(status);                                                                              \
    } while (0)
#define MISUSE(format, ...) QUIT(EXIT_USAGE, format " (see 'ferryd --help')", ##__VA_ARGS__)

// Returns what was just allocated, or exits if that is NULL.
static inline void *needed(void *allocated) {
    if (!allocated) {
        QUIT(EXIT_FAILURE, "no memory for the settings");
    }
    return allocated;
}

#endif
