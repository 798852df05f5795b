// A real server that listens nowhere, with a method of each kind.
#ifndef FERRY_TESTS_SERVICE_H
#define FERRY_TESTS_SERVICE_H

#include "fuzz.h"

#include "net/handshake/handshake.h"

// Each of these echoes its arguments, but for the last five.
#define SERVICE_METHODS(X)                                                                         \
    X(ECHO, "echo")                                                                                \
    X(PARK, "park")                                                                                \
    X(STACK, "stack")                                                                              \
    X(CONCAT, "concat")                                                                            \
    X(LIST, "list")                                                                                \
    X(NONE, "none")                                                                                \
    X(TYPED, "typed")                                                                              \
    X(STEP, "step")                                                                                \
    X(STREAM, "stream")                                                                            \
    X(FAIL, "fail")                                                                                \
    X(STATS, FERRY_METHOD_HISTOGRAMS)                                                              \
    X(METHODS, FERRY_METHOD_METHODS)

typedef enum service_method {
#define METHOD_ENUMERATOR(id, name) METHOD_##id,
    SERVICE_METHODS(METHOD_ENUMERATOR)
#undef METHOD_ENUMERATOR
    METHOD_COUNT
} service_method;

extern const char *const method_names[METHOD_COUNT];

typedef enum service_action {
    SERVICE_ANSWER_BATCHES,
    SERVICE_ANSWER_PARKED,
    SERVICE_HOLD_BATCH, // Answers the one that it held before.
    SERVICE_FAIL_BATCH,
    SERVICE_PAUSE_OR_RESUME,
    SERVICE_RESIZE_BATCHES,
    SERVICE_ACTION_COUNT
} service_action;

ferry_server *service_open(void);

// Takes over `link`.
void service_accept(ferry_link *link, const ferry_terms *client);

// Reads an action and does it.
void service_act(fuzz_input *input);

// Requires that all credit came back, and that no call is left.
void service_close(void);

#endif
