// The library on one thread and on a clock that only the input moves, so that an input does the
// same on every run. The linker puts these in place of the real ones.
//
// Nothing may wait here. Call what might with the lock held, where it does not.
#ifndef FERRY_TESTS_WORLD_H
#define FERRY_TESTS_WORLD_H

#include "fuzz.h"

#include "base/loop.h"

// How many actions an input may ask for.
#define MAX_STEPS 64

// Around each input. The second requires that no descriptor was left open.
void world_begin(void);
void world_end(void);

// Runs the loop for a few turns.
void world_settle(void);

// Moves the clock, and settles.
void world_pass(int64_t duration_ns);

// From 1 ms to a minute, by one byte of the input.
int64_t take_duration_ns(fuzz_input *input);

#endif
