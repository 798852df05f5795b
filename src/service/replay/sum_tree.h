// Finds the slot in which a running sum of masses passes a target, in O(log n).
//
// A node is one cache line with the sums of eight children. A sum is always recomputed from its
// children, so it does not drift, and equal masses give an equal tree whatever came before.
#ifndef FERRY_SERVICE_REPLAY_SUM_TREE_H
#define FERRY_SERVICE_REPLAY_SUM_TREE_H

#include "base/common.h"

enum {
    FERRY_SUM_TREE_MAX_LEVELS = 14 // For 2^42 slots.
};

// No sum of masses up to this one overflows.
#define FERRY_MAX_MASS 0x1p980

typedef struct ferry_sum_tree {
    double *masses; // A slot each. After a change, `refresh` brings the sums up to date.
    double total;
    size_t level_count;
    double *levels[FERRY_SUM_TREE_MAX_LEVELS]; // From the masses up to a single node.
    size_t size_bytes;
} ferry_sum_tree;

// All masses start at 0. Returns false without memory.
bool ferry_sum_tree_init(ferry_sum_tree *tree, size_t slot_count);
void ferry_sum_tree_clear(ferry_sum_tree *tree);

// After a change to `count` slots in a row, where `count` is above 0.
void ferry_sum_tree_refresh_range(ferry_sum_tree *tree, size_t first, size_t count);

// After a change to `slots`, which it overwrites.
void ferry_sum_tree_refresh(ferry_sum_tree *tree, size_t *slots, size_t count);

// Finds a slot for each of `targets`, which it overwrites. They lie from 0 to about the total,
// which is above 0. Whatever the rounding, each slot has a mass above 0.
void ferry_sum_tree_find(const ferry_sum_tree *tree, double *targets, size_t *out_slots,
                         size_t count);

#endif
