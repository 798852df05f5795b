// The lengths of a call's padded axes, or the longest among several calls that agree.
#ifndef FERRY_VALUE_COLLATE_LENGTHS_H
#define FERRY_VALUE_COLLATE_LENGTHS_H

#include "value/collate/plan.h"

// The plan's names come first, and then the axes without one, of which the last may stand for many.
enum {
    FERRY_MAX_PADDED_AXES = FERRY_MAX_PADDED_NAMES + 4,
    FERRY_MAX_LENGTH_TERMS = 8
};

// The elements in a row of a padded tensor: `factor` times each padded length to its power.
typedef struct ferry_length_term {
    uint64_t factor;
    uint8_t powers[FERRY_MAX_PADDED_AXES];
} ferry_length_term;

// Starts zeroed.
typedef struct ferry_lengths {
    size_t count;                          // The same for calls that agree.
    uint32_t present;                      // A bit for each axis that the call has.
    int64_t own[FERRY_MAX_PADDED_AXES];    // As sent,
    int64_t padded[FERRY_MAX_PADDED_AXES]; // and rounded up to a bucket.
    size_t unnamed_count;
    size_t term_count;
    ferry_length_term terms[FERRY_MAX_LENGTH_TERMS];
} ferry_lengths;

// Adds one call's tensor, which has the padded `axes` of `ferry_rule_padded_axes`. Fails if a name
// has another length already.
ferry_status ferry_lengths_add(ferry_lengths *lengths, const ferry_plan *plan,
                               const ferry_rule *rule, const ferry_value *tensor, uint32_t axes,
                               const ferry_path *path, ferry_error *error);

// Makes `longest` those of a batch that also has a call with `other`.
void ferry_lengths_widen(ferry_lengths *longest, const ferry_lengths *other);

// Fails unless a result's `length` on the axis with that index of a name is the batch's.
ferry_status ferry_lengths_check(const ferry_lengths *longest, const ferry_plan *plan, size_t name,
                                 int64_t length, const ferry_path *path, ferry_error *error);

// The elements in one row of the largest padded tensor, up to UINT64_MAX. 0 if there is none.
uint64_t ferry_lengths_row_elements(const ferry_lengths *lengths);

#endif
