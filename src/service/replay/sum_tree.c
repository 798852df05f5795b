#include "service/replay/sum_tree.h"

#include "service/replay/pages.h"

enum {
    FAN_OUT = 8
};

bool ferry_sum_tree_init(ferry_sum_tree *tree, size_t slot_count) {
    *tree = (ferry_sum_tree){0};
    size_t starts[FERRY_SUM_TREE_MAX_LEVELS];
    size_t length = 0;
    size_t width = slot_count;
    do {
        width = ferry_round_up(width, FAN_OUT);
        starts[tree->level_count++] = length;
        length += width;
        width /= FAN_OUT;
    } while (width > 1);
    tree->size_bytes = length * sizeof(double);
    tree->masses = ferry_pages_create(tree->size_bytes);
    for (size_t level = 0; tree->masses && level < tree->level_count; level++) {
        tree->levels[level] = tree->masses + starts[level];
    }
    return tree->masses != NULL;
}

void ferry_sum_tree_clear(ferry_sum_tree *tree) {
    ferry_pages_destroy(tree->masses, tree->size_bytes);
}

static inline double sum_of(const double *level, size_t node) {
    const double *sums = level + node * FAN_OUT;
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) +
           ((sums[4] + sums[5]) + (sums[6] + sums[7]));
}

static void refresh_total(ferry_sum_tree *tree) {
    tree->total = sum_of(tree->levels[tree->level_count - 1], 0);
}

void ferry_sum_tree_refresh_range(ferry_sum_tree *tree, size_t first, size_t count) {
    size_t last = first + count - 1;
    for (size_t level = 1; level < tree->level_count; level++) {
        first /= FAN_OUT;
        last /= FAN_OUT;
        for (size_t node = first; node <= last; node++) {
            tree->levels[level][node] = sum_of(tree->levels[level - 1], node);
        }
    }
    refresh_total(tree);
}

void ferry_sum_tree_refresh(ferry_sum_tree *tree, size_t *slots, size_t count) {
    for (size_t level = 1; level < tree->level_count; level++) {
        // A sample's slots are in order, so near the root most repeat the one before.
        size_t kept = 0;
        size_t previous = SIZE_MAX;
        for (size_t index = 0; index < count; index++) {
            size_t node = slots[index] / FAN_OUT;
            slots[kept] = node;
            kept += node != previous;
            previous = node;
        }
        count = kept;
        for (size_t index = 0; index < count; index++) {
            tree->levels[level][slots[index]] = sum_of(tree->levels[level - 1], slots[index]);
        }
    }
    refresh_total(tree);
}

// Has no branch to mispredict. A child of mass 0 starts where the next does, and so is passed.
static inline size_t choose_child(const double *sums, double *target) {
    double starts[FAN_OUT];
    size_t child = 0;
    starts[0] = 0;
#pragma GCC unroll 8
    for (size_t index = 1; index < FAN_OUT; index++) {
        starts[index] = starts[index - 1] + sums[index - 1];
        child += starts[index] <= *target;
    }
    // Rounding can carry a target past the last child that has mass.
    while (__builtin_expect(sums[child] == 0, 0)) {
        child--;
    }
    *target -= starts[child];
    return child;
}

// The whole batch goes down a level at a time, so that its cache misses overlap.
void ferry_sum_tree_find(const ferry_sum_tree *tree, double *targets, size_t *out_slots,
                         size_t count) {
    memset(out_slots, 0, count * sizeof *out_slots);
    for (size_t level = tree->level_count; level-- > 0;) {
        const double *sums = tree->levels[level];
        for (size_t index = 0; index < count; index++) {
            size_t first = out_slots[index] * FAN_OUT;
            out_slots[index] = first + choose_child(sums + first, &targets[index]);
            if (level > 0) {
                __builtin_prefetch(tree->levels[level - 1] + out_slots[index] * FAN_OUT);
            }
        }
    }
}
