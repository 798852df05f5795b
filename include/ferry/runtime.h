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

// What a zero field of these names means in options, and the usual `grace_ns` of a stop.
#define FERRY_DEFAULT_CONNECT_TIMEOUT_NS (60 * FERRY_SECOND)
#define FERRY_DEFAULT_PEER_TIMEOUT_NS (30 * FERRY_SECOND)
#define FERRY_DEFAULT_MAX_MESSAGE_BYTES (UINT64_C(4) << 30)
#define FERRY_DEFAULT_MAX_BUFFERED_BYTES (UINT64_C(2) << 30)
#define FERRY_DEFAULT_MAX_PENDING 65536
#define FERRY_DEFAULT_MAX_SEQUENCES 65536
#define FERRY_DEFAULT_REPLAY_ALPHA 0.6
#define FERRY_DEFAULT_REPLAY_BETA 0.4
#define FERRY_DEFAULT_ROLLOUT_BYTES (UINT64_C(1) << 30)
#define FERRY_DEFAULT_GRACE_NS (5 * FERRY_SECOND)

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

// Messages name an option by Python's keyword, such as "max_pending" or "insecure=True". A program
// with flags gives rows of a keyword and its own name for it, ending in a row of NULL. They apply
// to the messages that this process writes, also for its peers, and must last until it exits. NULL
// restores the keywords.
FERRY_API void ferry_option_set_names(const char *const (*rows)[2]);

// While the process's main thread waits in this library, it calls `check` every 100 ms with no
// lock held. If that returns true, the wait ends with FERRY_CANCELLED. This is how a program gets
// Ctrl-C through, since the library installs no signal handler. NULL removes the check.
FERRY_API void ferry_interrupt_set_check(bool (*check)(void));

FERRY_END_DECLS

#endif
