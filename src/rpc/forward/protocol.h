// What a parent and its workers say to each other. All of it is calls of reserved methods, which
// only a worker has. docs/wire.md has the formats.
#ifndef FERRY_RPC_FORWARD_PROTOCOL_H
#define FERRY_RPC_FORWARD_PROTOCOL_H

#include "base/common.h"

#define FERRY_METHOD_ATTACH "ferry.attach"
#define FERRY_METHOD_CALL "ferry.call"
#define FERRY_METHOD_STREAM "ferry.stream"
#define FERRY_METHOD_CALLER "ferry.caller"
#define FERRY_METHOD_HURRY "ferry.hurry"
#define FERRY_METHOD_RECALL "ferry.recall"

// A forwarded call's arguments are these, and then its own. So its values are no deeper than they
// were.
enum {
    FERRY_FORWARDED_ENVELOPE, // Bytes: a `ferry_envelope`, and then the method's name.
    FERRY_FORWARDED_SEQUENCE, // A step's id, or None.
    FERRY_FORWARDED_RESETS,   // A step's, or None.
    FERRY_FORWARDED_COUNT
};

enum {
    FERRY_ENVELOPE_ALONE = 1 << 0,
    FERRY_ENVELOPE_FIRST_STEP = 1 << 1,
    FERRY_ENVELOPE_LAST_STEP = 1 << 2,
};

typedef struct ferry_envelope {
    uint64_t caller;
    int64_t timeout_ns; // FERRY_FOREVER for none.
    uint64_t flags;
    uint64_t step_number;
    uint64_t previous_step;
} ferry_envelope;

// The arguments of FERRY_METHOD_CALLER are a caller, one of these, and a sequence's id or None.
typedef enum ferry_caller_event {
    FERRY_CALLER_CONGESTED,
    FERRY_CALLER_READING,
    FERRY_CALLER_ENDS_SEQUENCE,
    FERRY_CALLER_GONE,
} ferry_caller_event;

#endif
