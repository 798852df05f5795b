// Frames from an input. Chance alone seldom makes a frame whose sizes add up, so an input can also
// ask for one that is right in all but what it holds.
#ifndef FERRY_TESTS_FRAMES_H
#define FERRY_TESTS_FRAMES_H

#include "fuzz.h"

// The limit of whatever receives them. A blob can exceed it.
#define FUZZ_MAX_MESSAGE_BYTES (200 * KIB)

// Adds to `out` any bytes at all, or a frame with no payload, or a whole message.
void take_frames(fuzz_input *input, stream *out);

void put_raw_frames(stream *seed, const void *bytes, size_t size_bytes);
void put_bare_frame(stream *seed, ferry_frame frame);

// Takes over `value`. With FERRY_FLAG_IN_CHUNKS it goes in several.
void put_message(stream *seed, ferry_frame frame, const char *name, ferry_value *value);

#endif
