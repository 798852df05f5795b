// Seeded test data. A generator's whole state is one number, which starts as the seed.
#ifndef FERRY_TESTS_RANDOM_H
#define FERRY_TESTS_RANDOM_H

#include <ferry/value.h>

uint64_t random_next(uint64_t *state);
size_t random_below(uint64_t *state, size_t bound);
void random_fill(uint64_t *state, void *data, size_t size_bytes);

// A uint8 vector that depends only on its size and `seed`.
ferry_value *random_block(uint64_t seed, size_t size_bytes);

// A nest of every kind and dtype, at most `depth` containers deep. No axis is above `max_axis`.
ferry_value *random_value(uint64_t *state, int depth, size_t max_axis);

#endif
