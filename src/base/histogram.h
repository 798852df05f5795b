// Counts of numbers, for quantiles. Exact up to 64, and within 1/32 above. Zeroed memory is empty.
#ifndef FERRY_BASE_HISTOGRAM_H
#define FERRY_BASE_HISTOGRAM_H

#include "base/common.h"

enum {
    FERRY_HISTOGRAM_STEP_BITS = 5,
    FERRY_HISTOGRAM_BUCKETS = 44 << FERRY_HISTOGRAM_STEP_BITS // Up to 2^48: three days of ns.
};

typedef struct ferry_histogram {
    uint64_t count;
    uint64_t least;
    uint64_t greatest;
    double sum;
    uint64_t buckets[FERRY_HISTOGRAM_BUCKETS];
} ferry_histogram;

void ferry_histogram_add(ferry_histogram *histogram, uint64_t number);
void ferry_histogram_merge(ferry_histogram *total, const ferry_histogram *part);

// The least number that counts in `bucket`.
uint64_t ferry_histogram_floor(size_t bucket);

// 0 for an empty histogram.
uint64_t ferry_histogram_quantile(const ferry_histogram *histogram, double fraction);

#endif
