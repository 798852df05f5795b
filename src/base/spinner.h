// Whether to spin before sleeping.
//
// A spin pays only if the peer runs on another core and answers soon. After the n-th miss in a row
// the next 2^n - 1 spins are skipped, so a crowded machine loses next to nothing.
#ifndef FERRY_BASE_SPINNER_H
#define FERRY_BASE_SPINNER_H

#include "base/common.h"

#define FERRY_SPIN_NS (30 * FERRY_MICROSECOND)
#define FERRY_MAX_SPIN_MISSES 10

// Zeroed memory has not missed yet.
typedef struct ferry_spinner {
    unsigned misses;
    unsigned spins_to_skip;
} ferry_spinner;

// False if this spin is to be skipped.
static inline bool ferry_spinner_begin(ferry_spinner *spinner) {
    if (spinner->spins_to_skip > 0) {
        spinner->spins_to_skip--;
        return false;
    }
    return true;
}

static inline void ferry_spinner_note_hit(ferry_spinner *spinner) {
    spinner->misses = 0;
}

static inline void ferry_spinner_note_miss(ferry_spinner *spinner) {
    spinner->misses = FERRY_MIN(spinner->misses + 1, FERRY_MAX_SPIN_MISSES);
    spinner->spins_to_skip = (1U << spinner->misses) - 1;
}

#endif
