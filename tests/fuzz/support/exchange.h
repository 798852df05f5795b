// What the fuzz targets of the gRPC dialects share.
#ifndef FERRY_TESTS_EXCHANGE_H
#define FERRY_TESTS_EXCHANGE_H

#include "dialects.h"
#include "fuzz.h"

// Decodes a request, and answers each of its calls with its arguments. Returns those, or NULL if it
// made none or failed. The caller owns them and `*out_reply`, which may be NULL.
ferry_value *fuzz_exchange(const char *path, const uint8_t *bytes, size_t size_bytes,
                           ferry_value **out_reply);

// The same for a dialect whose reply differs from a request only in the numbers of its fields. Sent
// again, the arguments of a call of "any" must be as they were.
void fuzz_round_trip(const char *path, const uint8_t *bytes, size_t size_bytes);

// Takes over `message`.
void save_message(ferry_value *message);

#endif
