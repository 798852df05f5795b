// Holds sampled rows over inserted items near a ratio.
//
// A side waits while it is more than the slack ahead, whatever it is about to do. So a batch of any
// size goes through once its side is not ahead, and the two sides cannot both be.
#ifndef FERRY_SERVICE_REPLAY_LIMITER_H
#define FERRY_SERVICE_REPLAY_LIMITER_H

#include "base/common.h"

// The slack that follows the size of the samples.
#define FERRY_DEFAULT_SLACK (-1.0)

typedef struct ferry_limiter {
    double samples_per_insert; // 0 limits nothing.
    double slack;              // In rows.
    int64_t sampled;
    int64_t largest_batch; // 0 before the first sample.
} ferry_limiter;

static inline double ferry_limiter_slack(const ferry_limiter *limiter) {
    const double batch_count = 4;
    const int64_t assumed_batch = 32;
    double batch = (double)(limiter->largest_batch ?: assumed_batch);
    return limiter->slack >= 0 ? limiter->slack
                               : batch_count * FERRY_MAX(batch, limiter->samples_per_insert);
}

// Above 0 if the inserts have to wait, and below 0 if the samples do.
static inline int ferry_limiter_compare(const ferry_limiter *limiter, int64_t inserted) {
    if (limiter->samples_per_insert == 0) {
        return 0;
    }
    double lead = (double)inserted * limiter->samples_per_insert - (double)limiter->sampled;
    double slack = ferry_limiter_slack(limiter);
    return (lead > slack) - (lead < -slack);
}

static inline void ferry_limiter_note_sample(ferry_limiter *limiter, size_t rows) {
    limiter->sampled += (int64_t)rows;
    limiter->largest_batch = FERRY_MAX(limiter->largest_batch, (int64_t)rows);
}

#endif
