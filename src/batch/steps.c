// Which of a queue's streams make the next step.
//
// A stream is the batch of the call that opened it, which the queue keeps unanswered. It is in one
// of the queue's three lists, or else in a running step, which is a batch with a part for each of
// its streams. Only the end of that step puts it back, so one thread at a time has its state, and
// it is dropped exactly once.
#include "batch/steps.h"

#include "batch/entry.h"
#include "call/items.h"

static ferry_batch *stream_at(const ferry_node *node) {
    return FERRY_OWNER(node, ferry_batch, in_streams);
}

static ferry_call *call_of(const ferry_batch *stream) {
    return stream->parts[0].entry->call;
}

static void move(ferry_batch *stream, ferry_list *list) {
    ferry_node_unlink(&stream->in_streams);
    ferry_list_append(list, &stream->in_streams);
}

// For a stream that is in no step.
static void put_back(ferry_batch *stream) {
    ferry_queue *queue = stream->queue;
    ferry_call *call = call_of(stream);
    ferry_node_unlink(&stream->in_streams);
    if (queue->is_closed) {
        ferry_error cause;
        ferry_queue_fail_closed(&cause);
        ferry_call_cancel(call, &cause);
    }
    move(stream, call->is_complete ? &queue->streams.ended : &queue->streams.ready);
    ferry_queue_wake_getters(queue);
}

static void on_room(void *context, ferry_call *call) {
    ferry_batch *stream = context;
    if (stream->in_streams.list == &stream->queue->streams.stalled) {
        put_back(stream);
    }
}

void ferry_streams_notice_end(ferry_batch *stream) {
    const ferry_list *list = stream->in_streams.list;
    if (list && list != &stream->queue->streams.ended) {
        put_back(stream);
    }
}

ferry_status ferry_streams_find_opener(const ferry_batch *batch, ferry_call **out_call,
                                       ferry_error *error) {
    if (batch->is_answered || batch->kind != FERRY_BATCH_CALLS) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION, "the batch was answered already");
    }
    if (batch->collate != FERRY_COLLATE_NONE) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a batch of calls cannot be answered with one stream; bind a generator "
                          "without %s, or batch its steps with bind_stream",
                          ferry_option("batch_size"));
    }
    *out_call = call_of(batch);
    return FERRY_OK;
}

void ferry_streams_open(ferry_batch *batch, void *state) {
    ferry_batch_stop_running(batch);
    batch->parts[0].counts_for_method = false;
    batch->parts[0].entry->stream = batch;
    batch->parts[0].entry->retries_alone = false;
    batch->kind = FERRY_BATCH_DROP;
    batch->stream_state = state;
    batch->queue->streams.count++;
    ferry_call_on_room(call_of(batch), on_room, batch);
    put_back(batch);
}

// Whether the first of the ready streams has room, once those without have left that list.
static bool find_room(ferry_streams *streams) {
    while (streams->ready.first) {
        ferry_batch *stream = stream_at(streams->ready.first);
        if (ferry_call_room(call_of(stream)) > 0) {
            return true;
        }
        move(stream, &streams->stalled);
    }
    return false;
}

static ferry_batch *take_step(ferry_queue *queue) {
    ferry_streams *streams = &queue->streams;
    size_t capacity = FERRY_MIN(queue->batch_size, streams->ready.count);
    ferry_batch *step = ferry_batch_create(queue, FERRY_COLLATE_NONE, capacity);
    if (!step) {
        return NULL;
    }
    step->kind = FERRY_BATCH_STEP;
    do {
        ferry_batch_add_part(step, stream_at(ferry_list_pop(&streams->ready))->parts[0].entry, 0,
                             1);
    } while (step->part_count < capacity && find_room(streams));
    streams->calls_since_step = 0;
    return step;
}

ferry_status ferry_streams_take(ferry_queue *queue, bool has_calls, ferry_batch **out_batch,
                                ferry_error *error) {
    ferry_streams *streams = &queue->streams;
    *out_batch = NULL;
    if (queue->pause_count > 0 && !queue->is_closed) {
        return FERRY_OK;
    }
    if (streams->ended.first) {
        *out_batch = stream_at(ferry_list_pop(&streams->ended));
        if (--streams->count == 0 && queue->is_closed) {
            ferry_condition_broadcast(&queue->changed);
        }
        return FERRY_OK;
    }
    if (ferry_queue_is_busy(queue) ||
        (has_calls && streams->calls_since_step++ < queue->batch_size) || !find_room(streams)) {
        return FERRY_OK;
    }
    *out_batch = take_step(queue);
    return *out_batch ? FERRY_OK : ferry_fail_memory(error, "a step");
}

void ferry_streams_end_step(const ferry_batch *step) {
    for (size_t index = 0; index < step->part_count; index++) {
        put_back(step->parts[index].entry->stream);
    }
}

void ferry_streams_close(ferry_queue *queue) {
    ferry_streams *streams = &queue->streams;
    while (streams->ready.first || streams->stalled.first) {
        put_back(stream_at(streams->ready.first ?: streams->stalled.first));
    }
}

bool ferry_step_repeat(ferry_batch *step) {
    ferry_lock_pin();
    ferry_queue *queue = step->queue;
    bool goes_on = step->kind == FERRY_BATCH_STEP && !step->is_answered &&
                   queue->pause_count == 0 && !queue->is_closed && !queue->streams.ready.first &&
                   !queue->groups.first;
    for (size_t index = 0; goes_on && index < step->part_count; index++) {
        goes_on = ferry_call_room(ferry_step_call(step, index)) > 0;
    }
    if (goes_on) {
        ferry_batch_stop_running(step);
        ferry_list_append(&queue->running, &step->in_running);
        step->started_ns = ferry_now_ns();
        ferry_batch_count(step, step->started_ns);
    }
    ferry_lock_unpin();
    return goes_on;
}

ferry_batch_kind ferry_batch_kind_of(const ferry_batch *batch) {
    return batch->kind;
}

void *ferry_step_state(const ferry_batch *step, size_t index) {
    return step->parts[index].entry->stream->stream_state;
}

ferry_call *ferry_step_call(const ferry_batch *step, size_t index) {
    return step->parts[index].entry->call;
}
