// Streams that are made in steps, many at a time: continuous batching.
//
// A stream has a state of its method's own, and stays in the method's queue. A step takes up to
// `batch_size` streams that have room, those that have waited longest first, and sends an item on
// each. So callers join and leave between steps, and a reader that falls behind holds no thread.
// New calls go first, but no more than `batch_size` of them between two steps.
#ifndef FERRY_STEPS_H
#define FERRY_STEPS_H

#include "ferry/server.h"
#include "ferry/stream.h"

FERRY_BEGIN_DECLS

// The three run on the method's threads, and may block. Each gets the method's context first, and
// has its batch in `ferry_handled_batch`. With several threads, one at a time has a stream.
typedef struct ferry_stream_handler {
    // Runs once for each call. Unless it gives FERRY_OK, the caller gets `error`.
    ferry_status (*start)(void *context, const ferry_value *args, const ferry_value *kwargs,
                          void **out_state, ferry_error *error);
    // Sends an item on each of the step's streams, or ends or fails it. One that gets nothing comes
    // again too. Unless it gives FERRY_OK, all that are still open fail with `error`.
    ferry_status (*step)(void *context, ferry_batch *step, ferry_error *error);
    // Gets each state that `start` gave, once, when its stream has ended in any way. May be NULL.
    void (*drop)(void *context, void *state);
} ferry_stream_handler;

// Serves `name` with streams, as `ferry_server_bind` does with results. `batch_size` is the most
// streams in a step, by default 1, and `collate` and `max_wait_ns` have no effect. A pause holds
// all three functions back.
FERRY_API ferry_status ferry_server_bind_stream(ferry_server *server, const char *name,
                                                const ferry_stream_handler *handler, void *context,
                                                const ferry_method_options *options,
                                                ferry_error *error);

// The state of stream `index` of a step, which has `ferry_batch_size` of them. Not once the step
// has been failed.
FERRY_API void *ferry_step_state(const ferry_batch *step, size_t index);

// Its call, for `ferry_call_send`, `ferry_call_end` and `ferry_call_fail` during the step. It had
// room for one item when the step began. Its hooks are the library's.
FERRY_API ferry_call *ferry_step_call(const ferry_batch *step, size_t index);

// The rest is for a program that takes the batches from a queue itself. Once it has opened a
// stream, `ferry_queue_get` gives it batches of all these kinds. A closed queue still hands out a
// drop for each stream, and only then is FERRY_OUT_OF_RANGE.
typedef enum ferry_batch_kind {
    FERRY_BATCH_CALLS, // New calls.
    FERRY_BATCH_STEP,  // Destroying it puts its streams back. It can be failed, but takes no reply.
    FERRY_BATCH_DROP,  // The batch that opened a stream that has ended. Free state 0, and destroy
                       // it.
} ferry_batch_kind;

// It stays the same for as long as the caller owns the batch.
FERRY_API ferry_batch_kind ferry_batch_kind_of(const ferry_batch *batch);

// Answers the one call of a batch under FERRY_COLLATE_NONE with a stream, whether or not its method
// has the option `streams`. On FERRY_OK the queue owns the batch until it comes back as a drop, and
// its context follows the call for that long. Otherwise new calls have been failed with `error`.
FERRY_API ferry_status ferry_batch_open_stream(ferry_batch *batch, void *state, ferry_error *error);

// Makes a step that has sent its items the next step too, with no trip through the queue, if all of
// its streams have room and nothing waits for it to end. Returns whether it did.
FERRY_API bool ferry_step_repeat(ferry_batch *step);

FERRY_END_DECLS

#endif
