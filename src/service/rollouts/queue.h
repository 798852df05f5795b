// The inside of a rollout queue.
//
// Rollouts that consumers hold are in deliveries and not in the line, and leave producers their
// room. The line still keeps a slot for each, since putting them back cannot fail. The line changes
// only under the library's lock, so a forked child has a whole one.
#ifndef FERRY_SERVICE_ROLLOUTS_QUEUE_H
#define FERRY_SERVICE_ROLLOUTS_QUEUE_H

#include "ferry/rollouts.h"
#include "service/rollouts/line.h"
#include "service/service.h"

struct ferry_rollout_queue {
    ferry_service service;
    ferry_line line;
    size_t capacity;
    size_t max_bytes;
    int64_t added;
    int64_t stale;
    bool is_closed;
    size_t most_held;     // At least as many as consumers hold. Confirming does not lower it.
    size_t fewest_wanted; // By a get that waits, or 0. Until there are that many, puts wake nobody.
    // In a connected queue, that of the last answer.
    _Atomic int64_t known_incarnation;
};

// The last argument of all but stats is the incarnation that the caller knows, or 0. They answer
// with the queue's and their result, which is None if the two differ. Otherwise a get's is a
// parcel, and the others' True. The parcel is empty if the get has only dropped stale rollouts, and
// is to be repeated.
typedef enum ferry_rollout_operation {
    FERRY_ROLLOUTS_STATS,
    FERRY_ROLLOUTS_PUT,
    FERRY_ROLLOUTS_GET,
    FERRY_ROLLOUTS_CLOSE,
    FERRY_ROLLOUTS_OPERATION_COUNT
} ferry_rollout_operation;

extern const ferry_service_type ferry_rollout_queue_type;

// With the turn.
void ferry_rollout_queue_mark_closed(ferry_rollout_queue *queue);

#endif
