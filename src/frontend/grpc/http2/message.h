// gRPC's framing of a message.
#ifndef FERRY_FRONTEND_GRPC_HTTP2_MESSAGE_H
#define FERRY_FRONTEND_GRPC_HTTP2_MESSAGE_H

#include "frontend/grpc/dialect.h"

// Before each message: whether it is compressed, and its length.
#define FERRY_GRPC_PREFIX_BYTES 5

// A reply with its prefix. It lies at the start of its own buffer.
typedef struct ferry_grpc_message {
    ferry_node node;
    ferry_buffer *buffer;
    struct ferry_grpc_request *producer; // With a reference, if it is an item of that request.
    size_t size_bytes;
    size_t sent_bytes;
    uint8_t data[];
} ferry_grpc_message;

// Turns what a dialect wrote into a message, and clears it. Needs no lock.
ferry_status ferry_grpc_reply_pack(ferry_grpc_reply *written, ferry_grpc_message **out_message,
                                   ferry_error *error);

#endif
