// The queue, as a server sees it.
#ifndef FERRY_BATCH_QUEUE_H
#define FERRY_BATCH_QUEUE_H

#include "ferry/batch.h"
#include "ferry/service.h"

// Queues `call`, or fails it if it cannot be batched this way.
void ferry_queue_put(ferry_queue *queue, ferry_call *call, ferry_collate collate);

// Stops the calls that wait now from waiting for their batches to fill.
void ferry_queue_hurry(ferry_queue *queue);

// Runs `hook` once, under the lock, when no caller waits for the batch any more, or now if none
// does. NULL takes the hook back, which has to happen before the batch is answered.
void ferry_batch_on_deserted(ferry_batch *batch, void (*hook)(void *context), void *context);

#endif
