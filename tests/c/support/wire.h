// Frames written by hand, for tests that stand in for a peer.
#ifndef FERRY_TESTS_WIRE_H
#define FERRY_TESTS_WIRE_H

#include "ferry/value.h"
#include "net/frame.h"

// Zeroed memory is an empty stream.
typedef struct stream {
    uint8_t *bytes;
    size_t size_bytes;
} stream;

void stream_add(stream *self, const void *bytes, size_t size_bytes);
void stream_add_frame(stream *self, ferry_frame frame);
void stream_clear(stream *self);

// A call whose frame holds `body`, whatever that is.
void stream_add_raw_call(stream *self, uint64_t id, const char *method, const void *body,
                         size_t size_bytes);

// The frame that announces a call of `size_bytes` in chunks.
void stream_add_chunked_head(stream *self, uint64_t id, const char *method, uint64_t size_bytes);

// Takes over `args`. With `chunk_bytes` above 0 it goes in chunks, with a ping before each.
void stream_add_call(stream *self, uint64_t id, const char *method, ferry_value *args,
                     size_t chunk_bytes);

#endif
