#include "crash.h"

#include <execinfo.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_FRAMES = 64
};

#define HEADLINE(name) {name, "ferryd: crashed with " #name ", in\n"}

static const struct {
    int number;
    const char *text;
} headlines[] = {HEADLINE(SIGSEGV), HEADLINE(SIGBUS), HEADLINE(SIGFPE), HEADLINE(SIGILL),
                 HEADLINE(SIGABRT)};

#define HEADLINE_COUNT (sizeof headlines / sizeof *headlines)

static void on_crash(int number) {
    for (size_t index = 0; index < HEADLINE_COUNT; index++) {
        const char *text = headlines[index].text;
        if (headlines[index].number == number && write(STDERR_FILENO, text, strlen(text)) > 0) {
            void *frames[MAX_FRAMES];
            backtrace_symbols_fd(frames, backtrace(frames, MAX_FRAMES), STDERR_FILENO);
        }
    }
    raise(number);
}

void crash_install(void) {
    // Its first use loads a library, which a signal handler must not.
    void *frame;
    backtrace(&frame, 1);
    struct sigaction action = {.sa_handler = on_crash, .sa_flags = (int)SA_RESETHAND};
    for (size_t index = 0; index < HEADLINE_COUNT; index++) {
        sigaction(headlines[index].number, &action, NULL);
    }
}
