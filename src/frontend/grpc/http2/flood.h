// The limit on idle frames: all that carry no data, such as resets, pings and empty ones.
//
// They come out of an allowance, which time and real traffic refill, since both bring such frames
// with them. The frames are counted here because nghttp2 does not report those that it ignores.
#ifndef FERRY_FRONTEND_GRPC_HTTP2_FLOOD_H
#define FERRY_FRONTEND_GRPC_HTTP2_FLOOD_H

#include "base/common.h"

#define FERRY_GRPC_FRAME_HEADER_BYTES 9

typedef struct ferry_grpc_flood_gauge {
    int64_t allowance;
    int64_t burst; // The most that it can be.
    int64_t refilled_ns;
    size_t skipped_bytes; // Before the next frame.
    size_t header_bytes;
    uint8_t header[FERRY_GRPC_FRAME_HEADER_BYTES];
} ferry_grpc_flood_gauge;

void ferry_grpc_flood_init(ferry_grpc_flood_gauge *gauge);

// Takes all of a client's bytes, in order. Returns false if they are a flood.
bool ferry_grpc_flood_admit(ferry_grpc_flood_gauge *gauge, const uint8_t *bytes, size_t size_bytes);

// Allows bursts of `count` frames more, from now on.
void ferry_grpc_flood_widen(ferry_grpc_flood_gauge *gauge, int64_t count);

// A frame with a reply or a status went out.
void ferry_grpc_flood_note_answer(ferry_grpc_flood_gauge *gauge);

#endif
