#include "say.h"

#include <ferry/status.h>

#include <stdarg.h>
#include <stdio.h>

void say(const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    ferry_error line;
    ferry_fail(&line, FERRY_UNKNOWN, "%s", text);
    fprintf(stderr, "ferryd: %s\n", line.message);
}
