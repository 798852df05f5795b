// Where a class stands among a row's scores. Of equal scores the lower index comes first.
#ifndef FERRY_SERVICE_METER_PLACE_H
#define FERRY_SERVICE_METER_PLACE_H

#include "base/common.h"
#include "ferry/value.h"

// Each is a superset of the one before.
typedef enum ferry_instructions {
    FERRY_INSTRUCTIONS_BASELINE, // What the compiler makes of 16-byte vectors: SSE2 or NEON.
    FERRY_INSTRUCTIONS_AVX2,
    FERRY_INSTRUCTIONS_AVX512,
} ferry_instructions;

// The best that this processor has.
ferry_instructions ferry_instructions_detect(void);

// Floats of any of the four widths, which need not be aligned.
typedef struct ferry_score_row {
    const unsigned char *data;
    size_t classes;
    ferry_dtype dtype;
    ferry_instructions instructions;
} ferry_score_row;

// How many classes come before `label`, or -1 if any score is NaN. One pass and no sort.
int64_t ferry_place_of(const ferry_score_row *row, size_t label);

// Writes the first `count` classes in order. No score is NaN, and 1 <= count <= classes.
void ferry_place_best(const double *scores, size_t classes, size_t count, size_t *out_best);

#endif
