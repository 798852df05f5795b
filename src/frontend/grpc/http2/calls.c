// A request's calls, and the frontend through which their results come back.
#include "frontend/grpc/http2/connection.h"
#include "frontend/grpc/http2/request.h"
#include "value/codec.h"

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

static ferry_status reply(ferry_call *call, const ferry_value *result, ferry_error *error) {
    grpc_call *self = grpc_call_of(call);
    ferry_grpc_request *owner = self->request;
    ferry_grpc_session *session = owner->stream->session;
    ferry_grpc_message *message = NULL;
    ferry_extent extent;
    if (!owner->is_done) {
        ferry_status status =
            ferry_budget_check_reply(&session->server->budget, session->unread_bytes, error);
        if (status == FERRY_OK) {
            status = ferry_value_measure(result, &extent, error);
        }
        if (status == FERRY_OK) {
            status = owner->results
                         ? collect(self, result, extent.size_bytes, &message, error)
                         : encode(owner, result, extent.size_bytes > FERRY_MAX_INLINE_BYTES,
                                  &message, error);
        }
        if (status != FERRY_OK) {
            return status;
        }
    }
    refund_call(self);
    end_call(self);
    if (message) {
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
    .calls = {.reply = reply, .fail = fail, .release_credit = release_credit, .destroy = destroy},
    .protocol = {ferry_grpc_recognizes, ferry_grpc_open},
    .announce_stop = ferry_grpc_announce_stop,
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
                                 .deadline_ns = owner->stream->deadline_ns},
                        .request = owner,
                        .index = index,
                        .holds_credit = true};
    owner->references++;
    session->held_calls++;
    session->server->budget.used.calls++;
    ferry_list_append(&owner->calls, &self->in_request);
    ferry_server_open_call(session->server, &self->call);
    ferry_method_dispatch(method, &self->call);
    ferry_call_release(&self->call);
    return true;
}

ferry_status ferry_grpc_request_start_calls(ferry_grpc_request *self, const ferry_value *args,
                                            ferry_error *error) {
    if (self->stream->session->server->state != FERRY_SERVER_RUNNING) {
        return ferry_fail(error, FERRY_UNAVAILABLE, "the server is stopping");
    }
    int64_t now_ns = ferry_now_ns();
    if (args->kind == FERRY_KIND_TUPLE) {
        return start_call(self, 0, args, now_ns) ? FERRY_OK : ferry_fail_memory(error, "a call");
    }
    const ferry_method *method = self->exchange.method;
    if (args->size > method->max_pending) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "a request for %zu calls of \"%s\" is over its limit of %zu; raise %s",
                          args->size, method->name, method->max_pending,
                          ferry_option("max_pending"));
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
