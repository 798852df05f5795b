#include "base/common.h"
#include "base/lock.h"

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
