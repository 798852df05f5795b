// What every fuzz target uses. A target reads its input with the `take_` functions, and writes its
// seeds with the `put_` functions of the same names.
#ifndef FERRY_TESTS_FUZZ_H
#define FERRY_TESTS_FUZZ_H

#include "random.h"
#include "support.h"
#include "wire.h"

// Each target defines these two. The second calls `seed_save` for each of its seeds.
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes);
void fuzz_make_seeds(void);

// Aborts, so that libFuzzer keeps the input.
#define require(condition) ((condition) ? (void)0 : fuzz_abort(#condition, __FILE__, __LINE__))
#define require_ok(status) require((status) == FERRY_OK)
_Noreturn void fuzz_abort(const char *condition, const char *file, int line);

// What a terminal or a log may be shown: no control characters.
void require_plain_text(const char *text);

// What is left of an input. Past its end there are zeros.
typedef struct fuzz_input {
    const uint8_t *bytes;
    size_t size_bytes;
} fuzz_input;

void take_bytes(fuzz_input *input, void *out, size_t size_bytes);
uint64_t take_number(fuzz_input *input, size_t size_bytes);
void put_number(stream *seed, uint64_t number, size_t size_bytes);

// Puts each argument as one byte.
#define PUT(seed, ...) stream_add(seed, (uint8_t[]){__VA_ARGS__}, sizeof((uint8_t[]){__VA_ARGS__}))

// A blob is up to 64 KiB of the input and then up to 255 KiB of zeros, so that a short input can
// hold a large value. The caller clears the stream.
stream take_blob(fuzz_input *input);
void put_blob(stream *seed, const void *bytes, size_t size_bytes);

// Takes over `value`, and puts its encoding as a blob.
void put_value(stream *seed, ferry_value *value);

// Writes `seed` to the corpus, and clears it.
void seed_save(stream *seed);

// The caller clears the stream.
stream encoding_of(const ferry_value *value);

// A uint8 matrix of zeros.
ferry_value *zeros_create(size_t rows, size_t row_bytes);

#endif
