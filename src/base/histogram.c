#include "base/histogram.h"

enum {
    STEP_BITS = FERRY_HISTOGRAM_STEP_BITS,
    STEPS = 1 << STEP_BITS
};

void ferry_histogram_add(ferry_histogram *histogram, uint64_t number) {
    size_t shift = (size_t)(63 - __builtin_clzll(number | STEPS) - STEP_BITS);
    size_t bucket = shift * STEPS + (number >> shift);
    histogram->buckets[FERRY_MIN(bucket, FERRY_HISTOGRAM_BUCKETS - 1)]++;
    histogram->least = histogram->count++ == 0 ? number : FERRY_MIN(histogram->least, number);
    histogram->greatest = FERRY_MAX(histogram->greatest, number);
    histogram->sum += (double)number;
}

void ferry_histogram_merge(ferry_histogram *total, const ferry_histogram *part) {
    if (part->count == 0) {
        return;
    }
    for (size_t bucket = 0; bucket < FERRY_HISTOGRAM_BUCKETS; bucket++) {
        total->buckets[bucket] += part->buckets[bucket];
    }
    total->least = total->count == 0 ? part->least : FERRY_MIN(total->least, part->least);
    total->greatest = FERRY_MAX(total->greatest, part->greatest);
    total->count += part->count;
    total->sum += part->sum;
}

uint64_t ferry_histogram_floor(size_t bucket) {
    size_t shift = bucket < STEPS ? 0 : bucket / STEPS - 1;
    return (bucket - shift * STEPS) << shift;
}

uint64_t ferry_histogram_quantile(const ferry_histogram *histogram, double fraction) {
    uint64_t seen = 0;
    for (size_t bucket = 0; bucket < FERRY_HISTOGRAM_BUCKETS && histogram->count > 0; bucket++) {
        seen += histogram->buckets[bucket];
        if (seen > 0 && (double)seen >= fraction * (double)histogram->count) {
            return FERRY_MAX(ferry_histogram_floor(bucket), histogram->least);
        }
    }
    return 0;
}
