// One call's way to a worker, and its answer's way back.
#include "rpc/client/stream.h"
#include "rpc/forward/forwarder.h"

static ferry_forwarder *forwarder_of(const ferry_relay *self) {
    return ferry_mirror_of(self->method)->forwarder;
}

static void release(ferry_relay *self) {
    if (--self->references == 0) {
        ferry_value_release((ferry_value *)self->step.id);
        ferry_value_release((ferry_value *)self->step.resets);
        ferry_call_release(self->call);
        free(self);
    }
}

static void set_sent(ferry_relay *self, bool is_sent) {
    ferry_mirror_of(self->method)->waiting_count += (size_t)self->is_sent - is_sent;
    self->is_sent = is_sent;
}

// Tells the worker, if it has not answered.
static void end_attempt(ferry_relay *self) {
    ferry_future *future = self->future;
    ferry_stream *stream = self->stream;
    self->future = NULL;
    self->stream = NULL;
    self->is_reading = false;
    if (future) {
        future->on_done = NULL;
    }
    if (future && future->client) {
        ferry_error cause;
        ferry_fail(&cause, FERRY_CANCELLED, "the call was cancelled");
        ferry_future_give_up(future, &cause);
    }
    ferry_future_release(future);
    ferry_stream_destroy(stream);
}

void ferry_relay_detach(ferry_relay *relay) {
    ferry_worker *worker = relay->worker;
    relay->worker = NULL;
    ferry_node_unlink(&relay->node);
    set_sent(relay, false);
    if (worker) {
        worker->suspect_count -= relay->call->runs_alone;
        if (relay->call->runs_alone || worker->is_draining) {
            ferry_forwarder_review(worker->forwarder);
        }
    }
    end_attempt(relay);
    ferry_worker_release(worker);
}

// The caller releases the relay, once it has completed the call.
FERRY_PINNED static void end(ferry_relay *self, bool has_succeeded) {
    self->has_ended = true;
    ferry_call_on_cancel(self->call, NULL, NULL);
    ferry_relay_detach(self);
    ferry_mirror_of(self->method)->waiting_count--;
    if (self->sequence) {
        ferry_relay_leave_sequence(self, has_succeeded);
    }
}

FERRY_PINNED static void fail_with(ferry_relay *self, const ferry_error *cause,
                                   const ferry_value *details) {
    self->call->has_started = self->may_have_run || cause->may_have_run;
    end(self, false);
    ferry_call_fail(self->call, cause, details);
    release(self);
}

void ferry_relay_fail(ferry_relay *relay, ferry_error *cause) {
    cause->may_have_run = false;
    fail_with(relay, cause, NULL);
}

// A stream that is being read ends when the reading has returned.
FERRY_PINNED static void on_cancel(void *context, ferry_call *call) {
    ferry_relay *self = context;
    if (self->references == 1 || !self->is_reading) {
        end(self, false);
        release(self);
    }
}

FERRY_PINNED static void place_again(ferry_relay *self) {
    self->call->has_started = self->may_have_run;
    self->references++;
    ferry_relay_detach(self);
    if (!self->has_ended) {
        ferry_relay_place(self);
    }
    release(self);
}

FERRY_PINNED static void on_worker_lost(ferry_relay *self, bool may_have_run) {
    ferry_call *call = self->call;
    if (self->method->is_idempotent && !call->runs_alone && !call->takes_items && !self->sequence) {
        self->worker->suspect_count++;
        self->may_have_run = true;
        self->may_take_last = ferry_forwarder_count_open(forwarder_of(self)) == 0;
        call->runs_alone = true;
        place_again(self);
        return;
    }
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "worker %s was lost while it had the call%s",
               self->worker->name,
               call->runs_alone ? ", for the second time, so the call may be the cause" : "");
    cause.may_have_run = may_have_run;
    fail_with(self, &cause, NULL);
}

// Only a worker that is lost or takes no more calls makes a call go to another. So a handler's own
// FERRY_UNAVAILABLE is an answer, and a call meets no worker twice.
FERRY_PINNED static void on_failure(ferry_relay *self, const ferry_error *cause,
                                    const ferry_value *details) {
    ferry_worker_state state = ferry_worker_state_of(self->worker);
    bool is_leaving =
        cause->code == FERRY_UNAVAILABLE && !details && state >= FERRY_WORKER_DRAINING;
    if (is_leaving && !cause->may_have_run && !self->sequence) {
        place_again(self);
    } else if (is_leaving && state == FERRY_WORKER_LOST) {
        on_worker_lost(self, cause->may_have_run);
    } else {
        fail_with(self, cause, details);
    }
}

FERRY_PINNED static void on_done(void *context, ferry_future *future) {
    ferry_relay *self = context;
    ferry_value *result = NULL;
    ferry_value *details = NULL;
    ferry_error cause;
    if (ferry_future_result(future, &result, &details, &cause) != FERRY_OK) {
        on_failure(self, &cause, details);
        ferry_value_release(details);
        return;
    }
    ferry_worker *worker = ferry_worker_retain(self->worker);
    end(self, true);
    ferry_call_reply_locked(self->call, result);
    if (self->call->peer->is_congested) {
        ferry_worker_hold_back(worker, self->call->peer);
    }
    ferry_worker_release(worker);
    ferry_value_release(result);
    release(self);
}

// An item is taken from the worker only when the reader has room for it. So the worker's window
// closes behind the reader's.
FERRY_PINNED static void pass_items(void *context, ferry_stream *stream) {
    ferry_relay *self = context;
    ferry_call *call = self->call;
    ferry_value *item = NULL;
    ferry_value *details = NULL;
    ferry_error cause;
    ferry_status status = FERRY_OK;
    bool is_over = false;
    self->references++;
    self->is_reading = true;
    while (!is_over && ferry_stream_is_ready(stream) &&
           (!ferry_stream_has_items(stream) || ferry_call_room(call) > 0)) {
        status = ferry_stream_next(stream, &item, &details, &cause);
        is_over = !item || ferry_call_send(call, item, NULL) != FERRY_OK;
        ferry_value_release(item);
    }
    self->references--;
    self->is_reading = false;
    if (status != FERRY_OK && !call->is_complete) {
        on_failure(self, &cause, details);
    } else if (is_over || call->is_complete) {
        end(self, false);
        ferry_call_end(call);
        release(self);
    } else if (!ferry_stream_has_items(stream)) {
        self->is_reading = true;
        ferry_stream_await_item(stream, pass_items, self);
    }
    ferry_value_release(details);
}

FERRY_PINNED static void on_room(void *context, ferry_call *call) {
    ferry_relay *self = context;
    if (self->stream && !self->is_reading) {
        pass_items(self, self->stream);
    }
}

static ferry_value *create_envelope(const ferry_relay *self) {
    const ferry_call *call = self->call;
    struct {
        ferry_envelope envelope;
        char name[FERRY_MAX_NAME_BYTES];
    } bytes;
    bytes.envelope = (ferry_envelope){
        .caller = ferry_peer_serial(call->peer),
        .timeout_ns =
            call->deadline_ns == FERRY_FOREVER ? FERRY_FOREVER : call->deadline_ns - ferry_now_ns(),
        .flags = (call->runs_alone ? FERRY_ENVELOPE_ALONE : 0) |
                 (self->step.is_first ? FERRY_ENVELOPE_FIRST_STEP : 0) |
                 (self->step.is_last ? FERRY_ENVELOPE_LAST_STEP : 0),
        .step_number = self->step.number,
        .previous_step = self->step.previous};
    memcpy(bytes.name, self->method->name, self->method->name_bytes);
    return ferry_bytes_create(&bytes, sizeof bytes.envelope + self->method->name_bytes);
}

static ferry_value *wrap_arguments(const ferry_relay *self) {
    const ferry_value *own = self->call->args;
    ferry_value *envelope = create_envelope(self);
    ferry_value *args =
        envelope ? ferry_container_create(FERRY_KIND_TUPLE, FERRY_FORWARDED_COUNT + own->size)
                 : NULL;
    if (!args) {
        ferry_value_release(envelope);
        return NULL;
    }
    args->items[FERRY_FORWARDED_ENVELOPE] = envelope;
    args->items[FERRY_FORWARDED_SEQUENCE] =
        ferry_value_retain(self->step.id) ?: ferry_none_create();
    args->items[FERRY_FORWARDED_RESETS] =
        ferry_value_retain(self->step.resets) ?: ferry_none_create();
    for (size_t index = 0; index < own->size; index++) {
        args->items[FERRY_FORWARDED_COUNT + index] = ferry_value_retain(own->items[index]);
    }
    return args;
}

static ferry_status submit(ferry_relay *self, ferry_error *error) {
    const ferry_call *call = self->call;
    ferry_value *args = wrap_arguments(self);
    if (!args) {
        return ferry_fail_memory(error, "a forwarded call");
    }
    ferry_request request = {.method = call->takes_items ? FERRY_METHOD_STREAM : FERRY_METHOD_CALL,
                             .args = args,
                             .kwargs = call->kwargs};
    ferry_client *client = self->worker->client;
    ferry_status status = call->takes_items
                              ? ferry_client_stream(client, &request, &self->stream, error)
                              : ferry_client_submit(client, &request, &self->future, error);
    ferry_value_release(args);
    return status;
}

void ferry_relay_send(ferry_relay *relay) {
    ferry_node_unlink(&relay->node);
    ferry_list_append(&relay->worker->sent, &relay->node);
    set_sent(relay, true);
    relay->call->has_started = true; // For all that a deadline or a stop can know.
    relay->references++;
    ferry_error cause;
    ferry_status status = submit(relay, &cause);
    if (relay->has_ended) {
        end_attempt(relay);
        release(relay);
        return;
    }
    relay->references--;
    if (status != FERRY_OK) {
        cause.may_have_run = false;
        on_failure(relay, &cause, NULL);
    } else if (relay->stream) {
        pass_items(relay, relay->stream);
    } else {
        ferry_future_on_done(relay->future, on_done, relay, NULL);
    }
}

// The worker checks everything else, and makes the list for a plain call of a method that streams.
FERRY_PINNED static ferry_status admit(ferry_relay *self, const ferry_step_name *step,
                                       ferry_error *error) {
    ferry_call *call = self->call;
    if (step) {
        return call->takes_items ? ferry_fail(error, FERRY_INVALID_ARGUMENT, "a step is no stream")
                                 : ferry_relay_join_sequence(self, step, error);
    }
    if (call->takes_items) {
        FERRY_TRY(ferry_method_check_open_streams(self->method, error));
        FERRY_TRY(ferry_items_open(call, &self->method->item_limits, error));
        ferry_call_on_room(call, on_room, self);
    }
    return FERRY_OK;
}

void ferry_relay_start(ferry_method *method, ferry_call *call, const ferry_step_name *step) {
    ferry_error cause;
    ferry_relay *self = malloc(sizeof *self);
    if (!self) {
        ferry_fail_memory(&cause, "a forwarded call");
        ferry_call_fail(call, &cause, NULL);
        return;
    }
    *self = (ferry_relay){.references = 1, .call = ferry_call_retain(call), .method = method};
    ferry_mirror_of(method)->waiting_count++;
    // A client of replicas has sent it again.
    call->runs_alone &= !step;
    self->may_take_last = call->runs_alone && ferry_forwarder_count_open(forwarder_of(self)) <= 1;
    ferry_lock_pin();
    if (admit(self, step, &cause) == FERRY_OK && ferry_call_on_cancel(call, on_cancel, self)) {
        ferry_relay_place(self);
    } else {
        ferry_relay_fail(self, &cause);
    }
    ferry_lock_unpin();
}
