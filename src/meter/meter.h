// A meter's settings and counts.
#ifndef FERRY_METER_METER_H
#define FERRY_METER_METER_H

#include "base/wait.h"
#include "ferry/meter.h"

// Up to here a double holds every whole number.
#define FERRY_MAX_EXACT (INT64_C(1) << 53)

// What two meters must share for their counts to add up. Unused fields are zero.
typedef struct ferry_meter_settings {
    int64_t kind;
    int64_t clips_train;
    int64_t clips_test;
    int64_t topk_count;
    int64_t topk[FERRY_METER_MAX_TOPK]; // Ascending.
} ferry_meter_settings;

typedef struct ferry_tally {
    double rows;
    double weight;                     // The sum of all targets, or of a mean's weights.
    double sums[FERRY_METER_MAX_TOPK]; // A numerator for each k, or a mean's one.
} ferry_tally;

// A total of all ranks, and what this rank has offered to syncs on top of it.
typedef struct ferry_anchor {
    ferry_tally total;
    ferry_tally offered;
    double origin; // Names the sync that made `total`. 0 for a loaded one, which may be any's.
} ferry_anchor;

// sync.c says why there are two anchors.
typedef struct ferry_meter_counts {
    ferry_anchor latest;   // What the last successful sync gave.
    ferry_anchor previous; // What that sync built on.
    ferry_tally fresh;     // Not yet offered.
    bool is_in_doubt;      // Other ranks may have counted `latest.offered`.
} ferry_meter_counts;

struct ferry_meter {
    ferry_meter_settings settings;
    // The rest is under the lock.
    ferry_meter_counts counts;
    uint64_t replacements; // Of `counts`, by a reset or a state.
    bool is_syncing;
    unsigned sync_generation; // The fork generation in which `is_syncing` was set.
    ferry_condition sync_ended;
};

typedef struct ferry_meter_phrase {
    char text[200];
} ferry_meter_phrase;

// Such as "accuracy with topk (1, 5)". Takes settings from anywhere.
ferry_meter_phrase ferry_meter_describe(const ferry_meter_settings *settings);

// The kind's name in a state, or NULL if there is no such kind.
const char *ferry_meter_kind_name(int64_t kind);

static inline size_t ferry_meter_sum_count(const ferry_meter_settings *settings) {
    return settings->kind == FERRY_METER_MEAN ? 1 : (size_t)settings->topk_count;
}

void ferry_tally_add(ferry_tally *tally, const ferry_tally *more);

// Whether counting could have given it.
bool ferry_tally_is_valid(const ferry_meter_settings *settings, const ferry_tally *tally);

// These take the lock.
ferry_meter_counts ferry_meter_read(const ferry_meter *meter);
ferry_status ferry_meter_add(ferry_meter *meter, const ferry_tally *batch, ferry_error *error);
void ferry_meter_replace(ferry_meter *meter, const ferry_meter_counts *counts);

#endif
