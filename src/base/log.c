#include "base/common.h"
#include "base/lock.h"
#include "base/table.h"

#include <stdio.h>

static ferry_log_fn log_callback;
static void *log_context;

void ferry_log_set_callback(ferry_log_fn callback, void *context) {
    ferry_lock();
    log_callback = callback;
    log_context = context;
    ferry_unlock();
}

void ferry_log(ferry_log_level level, const char *format, ...) {
    char line[768];
    va_list arguments;
    va_start(arguments, format);
    ferry_format_line(line, sizeof line, format, arguments);
    va_end(arguments);
    ferry_lock();
    if (log_callback) {
        log_callback(log_context, level, line);
    } else if (level >= FERRY_LOG_WARNING) {
        fprintf(stderr, "tensorferry: %s\n", line);
    }
    ferry_unlock();
}

void ferry_warn_unless_repeated(const char *event, const char *cause) {
    static uint64_t last_hash;
    static int64_t quiet_until_ns;
    uint64_t hash = ferry_hash_bytes((uintptr_t)event, cause, strlen(cause));
    if (hash != last_hash || ferry_now_ns() >= quiet_until_ns) {
        last_hash = hash;
        quiet_until_ns = ferry_deadline_after(FERRY_SECOND);
        ferry_log(FERRY_LOG_WARNING, "%s: %s", event, cause);
    }
}
