// The reader's side of a stream: a future, and in front of it the items that have come.
//
// The items are read before the future's outcome, and the reply that ends a stream says how many it
// had. So only a whole stream ends without an error.
//
// The window bounds the queue. It is opened again whenever half of it has been read. It starts
// small, so that little is made for a reader that leaves, and doubles whenever it was what kept the
// reader waiting.
#include "rpc/client/stream.h"

#include "net/window.h"
#include "rpc/client/client.h"

typedef struct queued_item {
    ferry_value *value;
    uint64_t cost_bytes;
    bool fills_window;
} queued_item;

struct ferry_stream {
    ferry_future *future;
    unsigned generation; // Of the process that it belongs to.
    bool is_cancelled;
    bool is_finished; // A reader has seen the end, or the error.

    queued_item *queue; // A ring whose capacity is a power of two. Item n is at n mod that.
    size_t capacity;
    ferry_window window;
    uint64_t taken_items;
    uint64_t taken_bytes;
    size_t scale;    // Of the window, against the first.
    bool was_filled; // The server had no room left after the item that was taken last.

    void (*on_ready)(void *context, ferry_stream *stream) FERRY_PINNED;
    void *context;
};

bool ferry_stream_has_items(const ferry_stream *self) {
    return self->taken_items < self->window.items;
}

static queued_item *place_of(const ferry_stream *self, uint64_t index) {
    return &self->queue[index & (self->capacity - 1)];
}

static bool make_place(ferry_stream *self) {
    if (self->window.items - self->taken_items < self->capacity) {
        return true;
    }
    size_t capacity = FERRY_MAX(2 * self->capacity, FERRY_FIRST_WINDOW_ITEMS);
    queued_item *queue = malloc(capacity * sizeof *queue);
    if (!queue) {
        return false;
    }
    for (uint64_t index = self->taken_items; index < self->window.items; index++) {
        queue[index & (capacity - 1)] = *place_of(self, index);
    }
    free(self->queue);
    self->queue = queue;
    self->capacity = capacity;
    return true;
}

static ferry_status check_item(ferry_stream *self, const ferry_message *item, ferry_error *error) {
    if (!self || ferry_window_room(&self->window) == 0) {
        return ferry_fail(error, FERRY_INTERNAL, "the server sent an item %s",
                          self ? "beyond the stream's window" : "for a call that is no stream");
    }
    FERRY_TRY(ferry_message_check(item, error));
    return make_place(self) ? FERRY_OK : ferry_fail_memory(error, "a stream's items");
}

// The future's `on_done` stands for the stream's callback, so a fork or the exit forgets that too.
FERRY_PINNED static void run_callback(void *context, ferry_future *future) {
    ferry_stream *self = context;
    future->on_done = NULL;
    self->on_ready(self->context, self);
}

FERRY_PINNED void ferry_client_on_item(ferry_attempt *attempt, const ferry_message *item) {
    ferry_future *future = FERRY_OWNER(attempt, ferry_future, attempt);
    ferry_stream *self = future->stream;
    ferry_error cause;
    if (check_item(self, item, &cause) != FERRY_OK) {
        ferry_value_release(item->value);
        ferry_future_give_up(ferry_future_retain(future), &cause);
        ferry_future_release(future);
        return;
    }
    queued_item *place = place_of(self, self->window.items);
    *place = (queued_item){item->value, ferry_window_charge(&self->window, &item->frame),
                           item->frame.flags & FERRY_FLAG_FILLS_WINDOW};
    ferry_condition_broadcast(&future->ended);
    // Whoever waited has its item. The next ones wake nobody until somebody asks again.
    if (future->is_eager) {
        ferry_future_set_eager(future, false);
    }
    if (future->on_done) {
        run_callback(self, future);
    }
}

static void open_window(ferry_stream *self) {
    ferry_window *window = &self->window;
    uint64_t items = self->scale * FERRY_FIRST_WINDOW_ITEMS;
    uint64_t bytes = self->scale * FERRY_FIRST_WINDOW_BYTES;
    if (self->taken_items + items / 2 < window->item_limit &&
        self->taken_bytes + bytes / 2 < window->byte_limit) {
        return;
    }
    window->item_limit = self->taken_items + items;
    window->byte_limit = self->taken_bytes + bytes;
    const ferry_attempt *attempt = &self->future->attempt;
    const ferry_subchannel *subchannel = ferry_attempt_subchannel(attempt);
    if (subchannel && subchannel->connection) {
        ferry_connection_send_frame(subchannel->connection, FERRY_UNORDERED,
                                    (ferry_frame){.type = FERRY_FRAME_WINDOW,
                                                  .id = attempt->slot.key,
                                                  .byte_limit = window->byte_limit,
                                                  .item_limit = window->item_limit});
    }
}

static ferry_value *take_item(ferry_stream *self) {
    queued_item item = *place_of(self, self->taken_items++);
    self->taken_bytes += item.cost_bytes;
    self->was_filled = item.fills_window;
    return item.value;
}

static bool is_ready(const ferry_stream *self) {
    return ferry_stream_has_items(self) || !self->future->client;
}

// Items that nobody waits for are read lazily, so look before saying that there is none.
static bool look(ferry_stream *self) {
    if (!is_ready(self)) {
        ferry_future_is_done(self->future);
    }
    if (!is_ready(self) && self->was_filled && self->scale < FERRY_MAX_WINDOW_SCALE) {
        self->was_filled = false;
        self->scale *= 2;
        open_window(self);
    }
    return is_ready(self);
}

FERRY_LETS_GO static ferry_status await_ready(ferry_stream *self, int64_t deadline_ns,
                                              ferry_error *error) {
    ferry_status status = FERRY_OK;
    while (status == FERRY_OK && !look(self)) {
        status = ferry_future_wait_once(self->future, deadline_ns);
    }
    if (status == FERRY_OK || (status != FERRY_CANCELLED && look(self))) {
        return FERRY_OK;
    }
    ferry_fail_wait(error, status, "an item of a stream that goes on");
    if (error) {
        error->may_have_run = true;
    }
    return status;
}

// For a stream whose future has ended, and whose items are read or lost.
static ferry_status report_outcome(ferry_stream *self, ferry_value **out_details,
                                   ferry_error *error) {
    ferry_status status;
    if (self->is_cancelled) {
        status = ferry_fail(error, FERRY_CANCELLED, "the stream was closed before its end");
    } else if (self->generation != ferry_fork_generation()) {
        status = ferry_fail(error, FERRY_UNAVAILABLE,
                            "the stream belongs to the process that forked this one");
    } else {
        self->is_finished = true;
        FERRY_TRY(ferry_future_result(self->future, NULL, out_details, error));
        const ferry_value *count = self->future->result;
        if (count->kind == FERRY_KIND_INT && (uint64_t)count->integer == self->window.items) {
            return FERRY_OK;
        }
        status = ferry_fail(error, FERRY_DATA_LOSS,
                            "the stream ended after %" PRIu64
                            " items, which is not the number that the server sent",
                            self->window.items);
    }
    if (error) {
        error->may_have_run = true;
    }
    return status;
}

ferry_status ferry_stream_next(ferry_stream *stream, ferry_value **out_item,
                               ferry_value **out_details, ferry_error *error) {
    *out_item = NULL;
    if (out_details) {
        *out_details = NULL;
    }
    ferry_lock();
    ferry_status status = await_ready(stream, FERRY_FOREVER, error);
    if (status == FERRY_OK && ferry_stream_has_items(stream) &&
        stream->generation == ferry_fork_generation()) {
        *out_item = take_item(stream);
        open_window(stream);
    } else if (status == FERRY_OK) {
        status = report_outcome(stream, out_details, error);
    }
    ferry_unlock();
    return status;
}

ferry_status ferry_stream_wait(ferry_stream *stream, int64_t deadline_ns, ferry_error *error) {
    ferry_lock();
    ferry_status status = await_ready(stream, deadline_ns, error);
    ferry_unlock();
    return status;
}

bool ferry_stream_is_ready(ferry_stream *stream) {
    ferry_lock();
    bool result = look(stream);
    ferry_unlock();
    return result;
}

void ferry_stream_await_item(ferry_stream *self,
                             void (*callback)(void *context, ferry_stream *stream), void *context) {
    self->on_ready = callback;
    self->context = context;
    ferry_future_on_done(self->future, run_callback, self, NULL);
}

ferry_status ferry_stream_on_ready(ferry_stream *stream,
                                   void (*callback)(void *context, ferry_stream *stream),
                                   void *context, ferry_error *error) {
    ferry_lock_pin();
    ferry_future *future = stream->future;
    bool is_taken = future->on_done != NULL;
    if (!is_taken && look(stream)) {
        callback(context, stream);
    } else if (!is_taken) {
        ferry_stream_await_item(stream, callback, context);
    }
    ferry_lock_unpin();
    return is_taken ? ferry_fail(error, FERRY_ALREADY_EXISTS, "the stream has a callback already")
                    : FERRY_OK;
}

// It does not read the connection first, so no item comes after those that it drops.
void ferry_stream_cancel(ferry_stream *stream) {
    ferry_lock();
    stream->is_cancelled = !stream->is_finished;
    while (ferry_stream_has_items(stream)) {
        ferry_value_release(take_item(stream));
    }
    ferry_future *future = ferry_future_retain(stream->future);
    if (future->client) {
        ferry_error cause;
        ferry_fail(&cause, FERRY_CANCELLED, "the stream was closed");
        ferry_future_give_up(future, &cause);
    }
    ferry_future_release(future);
    ferry_unlock();
}

void ferry_stream_destroy(ferry_stream *stream) {
    if (!stream) {
        return;
    }
    ferry_lock();
    stream->future->on_done = NULL;
    ferry_stream_cancel(stream);
    ferry_future_release(stream->future);
    ferry_unlock();
    free(stream->queue);
    free(stream);
}

ferry_status ferry_client_stream(ferry_client *client, const ferry_request *request,
                                 ferry_stream **out_stream, ferry_error *error) {
    if (request->no_reply || request->confirms_later) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a stream cannot be asked for with %s",
                          request->no_reply ? "no_reply" : "confirms_later");
    }
    ferry_stream *self = malloc(sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "a stream");
    }
    *self = (ferry_stream){
        .generation = ferry_fork_generation(), .window = FERRY_FIRST_WINDOW, .scale = 1};
    ferry_status status = ferry_client_start_stream(client, request, self, &self->future, error);
    if (status != FERRY_OK) {
        free(self);
        return status;
    }
    *out_stream = self;
    return FERRY_OK;
}
