// What is shared by the whole process: version, features, cores, clock, log and interrupts.
#ifndef FERRY_RUNTIME_H
#define FERRY_RUNTIME_H

#include "ferry/status.h"

FERRY_BEGIN_DECLS

// That of these headers.
#define FERRY_VERSION "0.1.0"

// Durations are nanoseconds, and a deadline is a reading of `ferry_now_ns`.
#define FERRY_MILLISECOND INT64_C(1000000)
#define FERRY_SECOND INT64_C(1000000000)
#define FERRY_FOREVER INT64_MAX

// The FERRY_VERSION that the library was built with.
FERRY_API const char *ferry_version(void);

// A new map from each of the build's features to a line about it. NULL when memory runs out.
FERRY_API struct ferry_value *ferry_features(void);

// How many cores the calling thread may use, which sizes the library's pools of threads: those of
// its affinity, or its cgroup's quota of CPU time, rounded up, if that is less.
FERRY_API size_t ferry_core_count(void);

// The monotonic clock.
FERRY_API int64_t ferry_now_ns(void);

// The deadline `timeout_ns` from now. Saturates at FERRY_FOREVER.
FERRY_API int64_t ferry_deadline_after(int64_t timeout_ns);

// The numbers are those of Python's logging.
typedef enum ferry_log_level {
    FERRY_LOG_DEBUG = 10,
    FERRY_LOG_INFO = 20,
    FERRY_LOG_WARNING = 30,
} ferry_log_level;

// Runs on any thread under the library's lock, so it must not block. `line` has no control
// characters.
typedef void (*ferry_log_fn)(void *context, ferry_log_level level, const char *line);

// Replaces the log's destination. NULL restores the default, which prints warnings to stderr.
FERRY_API void ferry_log_set_callback(ferry_log_fn callback, void *context);

// While the process's main thread waits in this library, it calls `check` every 100 ms with no
// lock held. If that returns true, the wait ends with FERRY_CANCELLED. This is how a program gets
// Ctrl-C through, since the library installs no signal handler. NULL removes the check.
FERRY_API void ferry_interrupt_set_check(bool (*check)(void));

FERRY_END_DECLS

#endif
