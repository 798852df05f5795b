// A real client that dials nowhere. The target hands it its links.
#ifndef FERRY_TESTS_CALLER_H
#define FERRY_TESTS_CALLER_H

#include "service.h"

typedef enum caller_action {
    CALLER_SUBMIT, // As `put_submit` writes it.
    CALLER_CANCEL, // A byte: which of the latest calls.
    CALLER_FLOOD,  // More small calls than the first credit allows.
    CALLER_STREAM, // Replaces its stream. Three bytes: how many items, their KiB, and flags.
    CALLER_READ,   // A byte: how many of the items that have come.
    CALLER_STEP,   // Two bytes: flags, and rows.
    CALLER_CLOSE,
    CALLER_ACTION_COUNT
} caller_action;

enum {
    SUBMIT_NO_REPLY = 1 << 0,
    SUBMIT_KEYWORDS = 1 << 1,
    SUBMIT_DEADLINE = 1 << 2,
    STEP_RESET = 1 << 3,
    STEP_RESET_ROW = 1 << 4,
    STEP_REOPEN = 1 << 5,
};

void caller_open(void);

// Whether the client waits for `caller_connect`, which takes over `link`. NULL is a refusal.
bool caller_is_dialing(void);
void caller_connect(ferry_link *link, const ferry_terms *server);

// Reads an action and what follows it, and does that.
void caller_act(fuzz_input *input);
void put_submit(stream *seed, service_method method, uint8_t flags, uint8_t rows, uint8_t row_kib);

// Until this is called, whatever "echo" and "park" return must be what was sent.
void caller_expect_lies(void);

// Requires that each call ended exactly once.
void caller_close(void);

#endif
