// A request's calls, and the frontend through which their results come back.
#include "frontend/grpc/http2/connection.h"
#include "frontend/grpc/http2/request.h"
#include "value/codec.h"

#include <assert.h>

// How far a producer may be ahead of what HTTP/2's windows and the socket have taken.
#define WINDOW_ITEMS ((size_t)64)
#define WINDOW_BYTES (256 * FERRY_KIB)

typedef struct grpc_call {
    ferry_call call;
    ferry_grpc_request *request;
    size_t index;
    ferry_node in_request;
    bool holds_credit;
} grpc_call;

static grpc_call *grpc_call_of(ferry_call *call) {
    return FERRY_OWNER(call, grpc_call, call);
}

static void refund_call(grpc_call *self) {
    ferry_grpc_session *session = self->request->stream->session;
    session->held_calls -= self->holds_credit;
    session->server->budget.used.calls -= self->holds_credit;
    self->holds_credit = false;
}

static void release_credit(ferry_call *call) {
    refund_call(grpc_call_of(call));
    ferry_grpc_request_hold(grpc_call_of(call)->request, 0);
}

static void end_call(grpc_call *self) {
    ferry_node_unlink(&self->in_request);
    ferry_server_end_call(self->request->stream->session->server, &self->call);
}

static ferry_status encode(const ferry_grpc_request *self, const ferry_value *result, bool is_large,
                           ferry_grpc_message **out_reply, ferry_error *error) {
    bool was_suspended = is_large && ferry_lock_suspend();
    ferry_grpc_reply written = {0};
    ferry_status status = self->stream->route->encode(&self->exchange, result, &written, error);
    if (status == FERRY_OK) {
        status = ferry_grpc_reply_pack(&written, out_reply, error);
    }
    ferry_grpc_reply_clear(&written);
    ferry_lock_resume(was_suspended);
    return status;
}

// Keeps the result of one of several calls, and encodes them all after the last.
static ferry_status collect(grpc_call *self, const ferry_value *result, size_t size_bytes,
                            ferry_grpc_message **out_reply, ferry_error *error) {
    ferry_grpc_request *owner = self->request;
    bool was_suspended = size_bytes > FERRY_MAX_INLINE_BYTES && ferry_lock_suspend();
    ferry_value *copy = ferry_value_copy(result);
    ferry_lock_resume(was_suspended);
    if (!copy) {
        return ferry_fail_memory(error, "a result");
    }
    owner->results->items[self->index] = copy;
    if (owner->is_done) {
        return FERRY_OK;
    }
    ferry_grpc_request_hold(owner, owner->held_bytes + size_bytes);
    bool is_large = owner->held_bytes > FERRY_MAX_INLINE_BYTES;
    return --owner->missing_results > 0 ? FERRY_OK
                                        : encode(owner, owner->results, is_large, out_reply, error);
}

// Leaves `*out_message` as it is while other calls' results are missing.
static ferry_status take_result(grpc_call *self, const ferry_value *result,
                                ferry_grpc_message **out_message, ferry_error *error) {
    const ferry_grpc_request *owner = self->request;
    const ferry_grpc_session *session = owner->stream->session;
    ferry_extent extent;
    FERRY_TRY(ferry_budget_check_reply(&session->server->budget, session->unread_bytes, error));
    FERRY_TRY(ferry_value_measure(result, &extent, error));
    return owner->results ? collect(self, result, extent.size_bytes, out_message, error)
                          : encode(owner, result, extent.size_bytes > FERRY_MAX_INLINE_BYTES,
                                   out_message, error);
}

static size_t room_of(const ferry_grpc_request *producer) {
    return producer->unsent_bytes < WINDOW_BYTES ? WINDOW_ITEMS - producer->unsent_items : 0;
}

static size_t room(const ferry_call *call) {
    return room_of(grpc_call_of((ferry_call *)call)->request);
}

static ferry_status send_item(ferry_call *call, const ferry_value *item, ferry_error *error) {
    ferry_grpc_request *owner = grpc_call_of(call)->request;
    ferry_grpc_message *message = NULL;
    FERRY_TRY(take_result(grpc_call_of(call), item, &message, error));
    assert(message); // A producer has one call.
    if (owner->is_done) {
        ferry_buffer_release(message->buffer);
        return FERRY_OK;
    }
    message->producer = owner;
    owner->references++;
    owner->unsent_items++;
    owner->unsent_bytes += message->size_bytes;
    ferry_grpc_stream_add_reply(owner->stream, message);
    ferry_grpc_stream_push(owner->stream);
    return FERRY_OK;
}

void ferry_grpc_item_leave(const ferry_grpc_message *item) {
    ferry_grpc_request *owner = item->producer;
    bool was_full = room_of(owner) == 0;
    owner->unsent_items--;
    owner->unsent_bytes -= item->size_bytes;
    if (was_full && room_of(owner) > 0 && owner->calls.first) {
        ferry_call_notify_room(&FERRY_OWNER(owner->calls.first, grpc_call, in_request)->call);
    }
    ferry_grpc_request_release(owner);
}

static ferry_status encode_end(const ferry_grpc_request *self, ferry_grpc_message **out_message,
                               ferry_error *error) {
    ferry_grpc_reply written = {0};
    self->stream->route->encode_end(&self->exchange, &written);
    return ferry_grpc_reply_pack(&written, out_message, error);
}

static ferry_status reply(ferry_call *call, const ferry_value *result, ferry_error *error) {
    grpc_call *self = grpc_call_of(call);
    ferry_grpc_request *owner = self->request;
    ferry_grpc_message *message = NULL;
    if (!owner->is_done && !owner->is_producer) {
        FERRY_TRY(take_result(self, result, &message, error));
    } else if (!owner->is_done && owner->exchange.wants_end) {
        FERRY_TRY(encode_end(owner, &message, error));
    }
    refund_call(self);
    end_call(self);
    if (message || owner->is_producer) {
        ferry_grpc_request_answer(owner, message);
    }
    return FERRY_OK;
}

static void fail(ferry_call *call, const ferry_error *cause, const ferry_value *details) {
    grpc_call *self = grpc_call_of(call);
    // A call that is given up counts until its handler ends, or resets would buy more of them.
    if (cause && cause->code != FERRY_DEADLINE_EXCEEDED) {
        refund_call(self);
    }
    end_call(self);
    if (cause) {
        ferry_grpc_request_fail(self->request, *cause, details);
    }
}

static void destroy(ferry_call *call) {
    grpc_call *self = grpc_call_of(call);
    refund_call(self);
    ferry_grpc_request_release(self->request);
    free(self);
}

const ferry_frontend ferry_grpc_frontend = {
    .calls = {.reply = reply,
              .fail = fail,
              .release_credit = release_credit,
              .destroy = destroy,
              .room = room,
              .send_item = send_item},
    .protocol = {ferry_grpc_recognizes, ferry_grpc_open},
    .announce = ferry_grpc_announce,
    // A client that is slow to read may find the socket closed before it finds the GOAWAY.
    .answer_timeout_ns = 5 * FERRY_SECOND,
    .has_calls_on_way = ferry_grpc_has_calls_on_way,
    .say_goodbye = ferry_grpc_say_goodbye,
    .close = ferry_grpc_close,
};

static bool start_call(ferry_grpc_request *owner, size_t index, const ferry_value *args,
                       int64_t now_ns) {
    ferry_grpc_session *session = owner->stream->session;
    ferry_method *method = owner->exchange.method;
    grpc_call *self = malloc(sizeof *self);
    if (!self) {
        return false;
    }
    *self = (grpc_call){.call = {.frontend = &ferry_grpc_frontend.calls,
                                 .peer = &session->peer,
                                 .stats = &method->stats,
                                 .args = ferry_value_retain(args),
                                 .arrived_ns = now_ns,
                                 .deadline_ns = owner->stream->deadline_ns,
                                 .takes_items = owner->is_producer},
                        .request = owner,
                        .index = index,
                        .holds_credit = true};
    owner->references++;
    session->held_calls++;
    session->server->budget.used.calls++;
    ferry_list_append(&owner->calls, &self->in_request);
    ferry_server_open_call(session->server, &self->call);
    if (owner->sequence) {
        ferry_grpc_step_dispatch(owner, index, &self->call);
    } else {
        ferry_method_dispatch(method, &self->call);
    }
    ferry_call_release(&self->call);
    return true;
}

// A two-way stream could bring requests for ever. Once its client has heard of a stop, only those
// of sequences go on.
static bool is_too_late(const ferry_grpc_request *self) {
    const ferry_grpc_session *session = self->stream->session;
    return session->server->is_past_grace ||
           (session->has_last_stream && self->stream->route->form == FERRY_GRPC_STREAM &&
            !self->exchange.sequence_id);
}

ferry_status ferry_grpc_request_start_calls(ferry_grpc_request *self, const ferry_value *args,
                                            ferry_error *error) {
    if (self->stream->session->server->state != FERRY_SERVER_RUNNING && is_too_late(self)) {
        return ferry_fail(error, FERRY_UNAVAILABLE, "the server is stopping");
    }
    const ferry_method *method = self->exchange.method;
    bool is_one_call = args->kind == FERRY_KIND_TUPLE;
    if (!is_one_call && args->size > method->max_pending) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "a request for %zu calls of \"%s\" is over its limit of %zu; raise %s",
                          args->size, method->name, method->max_pending,
                          ferry_option("max_pending"));
    }
    if (self->exchange.sequence_id) {
        FERRY_TRY(ferry_grpc_step_begin(self, is_one_call ? 1 : args->size, error));
    } else if (is_one_call && method->streams && self->stream->route->encode_end) {
        ferry_grpc_request_make_producer(self);
    }
    int64_t now_ns = ferry_now_ns();
    if (is_one_call) {
        return start_call(self, 0, args, now_ns) ? FERRY_OK : ferry_fail_memory(error, "a call");
    }
    self->results = ferry_container_create(FERRY_KIND_LIST, args->size);
    self->missing_results = args->size;
    bool has_memory = self->results != NULL;
    for (size_t index = 0; has_memory && index < args->size && !self->is_done; index++) {
        has_memory = start_call(self, index, args->items[index], now_ns);
    }
    return has_memory ? FERRY_OK : ferry_fail_memory(error, "a call");
}

void ferry_grpc_request_cancel_calls(ferry_grpc_request *self) {
    self->is_done = true;
    while (self->calls.first) {
        ferry_call_cancel(&FERRY_OWNER(ferry_list_pop(&self->calls), grpc_call, in_request)->call,
                          NULL);
    }
}
