// The streams that stay in a queue between their steps. All of it is under the lock.
#ifndef FERRY_BATCH_STEPS_H
#define FERRY_BATCH_STEPS_H

#include "base/list.h"
#include "ferry/steps.h"

// Zeroed memory has none.
typedef struct ferry_streams {
    size_t count;       // Those in the lists and in running steps.
    ferry_list ready;   // In the order of their turns. Their room is checked when that comes.
    ferry_list stalled; // Their readers are behind.
    ferry_list ended;   // They have yet to be dropped.
    size_t calls_since_step;
} ferry_streams;

// The call that `batch` would answer with a stream, if it can.
ferry_status ferry_streams_find_opener(const ferry_batch *batch, ferry_call **out_call,
                                       ferry_error *error);

// Gives such a batch to its queue, once its call is complete or answers in items.
void ferry_streams_open(ferry_batch *batch, void *state);

// A drop or a step, or NULL if there is none or it is the turn of the calls that wait.
ferry_status ferry_streams_take(ferry_queue *queue, bool has_calls, ferry_batch **out_batch,
                                ferry_error *error);

void ferry_streams_end_step(const ferry_batch *step);

// For a stream whose call has just been completed.
void ferry_streams_notice_end(ferry_batch *stream);

// For a queue that has just closed.
void ferry_streams_close(ferry_queue *queue);

#endif
