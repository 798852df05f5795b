// The batches that run, as a server sees them. All of it is under the lock.
#ifndef FERRY_BATCH_RUNNING_H
#define FERRY_BATCH_RUNNING_H

#include "call/call.h"
#include "ferry/batch.h"

// A method's part of the batches that have been handed out and not answered.
typedef struct ferry_running {
    size_t call_count; // Those whose callers have gone too.
    int64_t oldest_ns; // For how long the first of the batches has run,
    int64_t total_ns;  // and all of them together.
} ferry_running;

// Adds that of the method with those statistics to `total`.
void ferry_queue_add_running(const ferry_queue *queue, const ferry_method_stats *method,
                             int64_t now_ns, ferry_running *total);

// Fails that method's calls in the batches that have run since `started_by_ns` or longer. The
// batches still count as running until they are answered.
void ferry_queue_fail_overdue(const ferry_queue *queue, const ferry_method_stats *method,
                              int64_t started_by_ns, const ferry_error *cause);

#endif
