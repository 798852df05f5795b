// A dialect for the tests of the frontend. Linking it replaces the library's routes, but for
// health.
//
// A call's one argument is a uint8 vector. A reply has the first item of each result in field 1.
// On the stream, the failure of a request that names a method is a reply with the code in field 2.
// A method that streams gets the arguments of producer.h, and the end of its items is field 3.
#ifndef FERRY_TESTS_PLAIN_DIALECT_H
#define FERRY_TESTS_PLAIN_DIALECT_H

#include "wire.h"

#define PLAIN_CALL "/test.Plain/Call"
#define PLAIN_STREAM "/test.Plain/Stream"
#define HEALTH_CHECK "/grpc.health.v1.Health/Check"
#define HEALTH_WATCH "/grpc.health.v1.Health/Watch"

enum {
    PLAIN_RESULT = 1,
    PLAIN_FAILURE = 2,
    PLAIN_END = 3
};

enum {
    PLAIN_STARTS = 1,
    PLAIN_ENDS = 2, // Its sequence, or its items with a reply.
    PLAIN_FAILS = 4 // A step as it is decoded, or a stream after its items.
};

typedef struct plain_request {
    const char *method;
    size_t size_bytes; // Of the argument, which is `random_block(seed, size_bytes)`.
    uint64_t seed;
    size_t zero_bytes; // Instead, so many zeros that the message only describes.
    size_t calls;      // Above 0, the request is so many equal calls.
    int64_t sequence;  // Other than 0, the id of its sequence.
    int64_t items;     // For a method that streams, each of `size_bytes`.
    unsigned flags;
} plain_request;

void stream_add_http2(stream *frames, uint8_t type, uint8_t flags, int32_t id, const void *payload,
                      size_t size_bytes);

// Both add a message with its gRPC prefix.
void stream_add_message(stream *self, const void *bytes, size_t size_bytes);
void stream_add_request(stream *self, plain_request request);

#endif
