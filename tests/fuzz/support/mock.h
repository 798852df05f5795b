// A link whose other end is the input. All that is written to it must be well-formed.
#ifndef FERRY_TESTS_MOCK_H
#define FERRY_TESTS_MOCK_H

#include "frames.h"
#include "world.h"

#include "net/handshake/handshake.h"

typedef enum mock_action {
    MOCK_SEND,       // Frames follow.
    MOCK_SEND_OFTEN, // A byte for how often, and frames.
    MOCK_SET_PIECE,  // Two bytes: the most that one read returns.
    MOCK_SET_ROOM,   // Three bytes: how much more the link takes.
    MOCK_STOP_READING,
    MOCK_HANG_UP,
    MOCK_ACTION_COUNT
} mock_action;

// There is one link at a time, and it must be gone before the next. Two bytes of the input choose
// what the peer said of itself.
ferry_link *mock_open(fuzz_input *input, ferry_terms *out_peer);
bool mock_is_gone(void);

// Reads an action and what follows it, and does that unless the link is closed.
void mock_act(fuzz_input *input);

#endif
