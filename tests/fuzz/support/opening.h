// What the two handshake targets share: the side under test, and a socket to play the other on.
#ifndef FERRY_TESTS_OPENING_H
#define FERRY_TESTS_OPENING_H

#include "world.h"

#include "net/handshake/handshake.h"

// The first byte of an input. Each target has more bits of its own, from OPENING_OWN on.
enum {
    OPENING_TOKEN = 1 << 0,       // The side under test has one.
    OPENING_RIGHT_PROOF = 1 << 1, // The input's proof is laid over the right one, not over zeros.
    OPENING_NO_MEMORY = 1 << 2,
    OPENING_OWN = 1 << 3,
};

typedef struct opening {
    ferry_party party;
    ferry_transcript transcript;
    int fd;
    size_t piece_bytes;
    size_t left_bytes; // After these the peer falls silent.
} opening;

// Returns the first byte. The caller sets `fd`.
uint8_t opening_begin(opening *self, fuzz_input *input);
void put_opening(stream *seed, uint8_t flags);

// Sends in pieces, and lets the other side read each. Returns whether the peer had not yet fallen
// silent.
bool opening_send(opening *self, const void *bytes, size_t size_bytes);
bool opening_receive(opening *self, void *bytes, size_t size_bytes);

// Mixes the right proof into the input's if `flags` say so. Returns whether the result is right.
bool opening_prove(opening *self, uint8_t flags, bool is_server, uint8_t *proof);

// Puts the hello that a real peer of a side with `flags` would send.
void put_hello(stream *seed, uint8_t flags);

#endif
