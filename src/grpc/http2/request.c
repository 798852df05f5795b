// A request's life: its dialect decodes it, its calls run, and its reply takes its turn.
#include "grpc/http2/state.h"
#include "value/codec.h"

// A larger message, or one that describes larger tensors, is decoded by a worker.
#define MAX_INLINE_MESSAGE_BYTES (64 * FERRY_KIB)
#define MAX_INLINE_TENSOR_BYTES (256 * FERRY_KIB)

typedef struct request {
    ferry_node in_stream; // Linked, with a reference, until its reply has its turn.
    ferry_node in_undecoded;
    size_t references;
    ferry_grpc_stream *stream;
    ferry_grpc_exchange exchange; // A worker has it while it decodes. Afterwards it is only read.
    uint64_t held_bytes;
    ferry_list calls;
    ferry_value *results; // For several calls, a list that fills up.
    size_t missing_results;
    ferry_grpc_message *reply;
    bool is_done;
} request;

typedef struct grpc_call {
    ferry_call call;
    request *request;
    size_t index;
    ferry_node in_request;
    ferry_node in_server;
    bool holds_credit;
} grpc_call;

// What decoding made of a request that has not failed.
typedef struct decoded {
    ferry_grpc_message *answer; // NULL if there are calls to make.
    uint64_t cost_bytes;
} decoded;

static void release_request(request *self) {
    if (--self->references == 0) {
        ferry_value_release(self->exchange.args);
        ferry_value_release(self->exchange.memo);
        ferry_value_release(self->results);
        ferry_grpc_stream_release(self->stream);
        free(self);
    }
}

static void set_held(request *self, uint64_t held_bytes) {
    ferry_grpc_session *session = self->stream->session;
    ferry_grpc_charge(session, &session->held_bytes, held_bytes - self->held_bytes);
    self->held_bytes = held_bytes;
    if (session->waiting.first || session->undecoded.first) {
        ferry_grpc_session_wake(session);
    }
}

// Gives back the message that was kept for a worker.
static void release_message(request *self) {
    ferry_grpc_session *session = self->stream->session;
    session->admitted_bytes -= self->exchange.message.size_bytes;
    ferry_grpc_charge(session, &session->raw_bytes, -self->exchange.message.size_bytes);
    ferry_buffer_release(self->exchange.buffer);
    self->exchange.buffer = NULL;
    self->exchange.message = (ferry_proto_span){0};
    self->stream->awaits_decoding = false;
}

static void cancel_calls(request *self) {
    self->is_done = true;
    while (self->calls.first) {
        ferry_call_cancel(&FERRY_OWNER(ferry_list_pop(&self->calls), grpc_call, in_request)->call,
                          NULL);
    }
}

// Takes the request out of its stream, with whatever it has not handed on.
static void retire(request *self) {
    ferry_node_unlink(&self->in_stream);
    if (self->in_undecoded.list) {
        ferry_node_unlink(&self->in_undecoded);
        release_message(self);
    }
    if (self->reply) {
        ferry_buffer_release(self->reply->buffer);
        self->reply = NULL;
    }
    set_held(self, 0);
    cancel_calls(self);
    release_request(self);
}

void ferry_grpc_requests_drop(ferry_grpc_stream *stream, const ferry_node *kept) {
    while (stream->requests.last && stream->requests.last != kept) {
        retire(FERRY_OWNER(stream->requests.last, request, in_stream));
    }
}

static void pass_replies_on(ferry_grpc_stream *stream) {
    while (stream->requests.first) {
        request *first = FERRY_OWNER(stream->requests.first, request, in_stream);
        if (!first->reply) {
            break;
        }
        ferry_grpc_stream_add_reply(stream, first->reply);
        first->reply = NULL;
        retire(first);
    }
    ferry_grpc_stream_push(stream);
}

// Takes over `reply`. The caller holds a reference.
static void answer(request *self, ferry_grpc_message *reply) {
    ferry_grpc_stream *stream = self->stream;
    if (!self->is_done) {
        cancel_calls(self);
    }
    if (!self->in_stream.list || self->reply) {
        ferry_buffer_release(reply->buffer);
        return;
    }
    self->reply = reply;
    set_held(self, ferry_grpc_message_cost(reply));
    if (stream->route->form == FERRY_GRPC_UNARY) {
        stream->status.code = FERRY_OK;
        ferry_grpc_stream_end(stream, NULL);
    }
    pass_replies_on(stream);
}

// Turns what a dialect wrote into a message, and clears it. Needs no lock.
static ferry_status pack(ferry_grpc_reply *written, ferry_grpc_message **out_message,
                         ferry_error *error) {
    size_t size_bytes = ferry_grpc_reply_size(written);
    ferry_buffer *buffer =
        written->fields.has_failed || size_bytes > UINT32_MAX
            ? NULL
            : ferry_buffer_create(sizeof **out_message + FERRY_GRPC_PREFIX_BYTES + size_bytes);
    if (buffer) {
        ferry_grpc_message *message = (ferry_grpc_message *)buffer->data;
        *message = (ferry_grpc_message){.buffer = buffer,
                                        .size_bytes = FERRY_GRPC_PREFIX_BYTES + size_bytes};
        uint32_t length = __builtin_bswap32((uint32_t)size_bytes);
        message->data[0] = 0;
        memcpy(message->data + 1, &length, sizeof length);
        ferry_grpc_reply_gather(written, message->data + FERRY_GRPC_PREFIX_BYTES);
        *out_message = message;
    }
    ferry_grpc_reply_clear(written);
    if (size_bytes > UINT32_MAX) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "a reply of %zu bytes is over gRPC's limit of 4 GiB", size_bytes);
    }
    return buffer ? FERRY_OK : ferry_fail_memory(error, "a reply");
}

// The caller holds a reference.
static void fail_request(request *self, ferry_error cause, const ferry_value *details) {
    ferry_grpc_stream *stream = self->stream;
    const ferry_grpc_route *route = stream->route;
    if (self->is_done) {
        return;
    }
    // A call's deadline is its whole stream's.
    bool is_late = cause.code == FERRY_DEADLINE_EXCEEDED && ferry_now_ns() >= stream->deadline_ns;
    ferry_grpc_reply written = {0};
    ferry_grpc_message *reply;
    if (route->encode_failure && !is_late &&
        route->encode_failure(&self->exchange, &cause, details, &written) &&
        pack(&written, &reply, &cause) == FERRY_OK) {
        answer(self, reply);
        return;
    }
    ferry_grpc_reply_clear(&written);
    self->is_done = true;
    ferry_grpc_stream_abort(stream, self->in_stream.previous, &cause);
}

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
    set_held(grpc_call_of(call)->request, 0);
}

static void end_call(grpc_call *self) {
    ferry_server *server = self->request->stream->session->server;
    ferry_node_unlink(&self->in_request);
    ferry_node_unlink(&self->in_server);
    if (server->state == FERRY_SERVER_STOPPING && !server->annex.calls.first) {
        ferry_condition_broadcast(&server->changed);
    }
}

static ferry_status encode(const request *self, const ferry_value *result, bool is_large,
                           ferry_grpc_message **out_reply, ferry_error *error) {
    bool was_suspended = is_large && ferry_lock_suspend();
    ferry_grpc_reply written = {0};
    ferry_status status = self->stream->route->encode(&self->exchange, result, &written, error);
    if (status == FERRY_OK) {
        status = pack(&written, out_reply, error);
    }
    ferry_grpc_reply_clear(&written);
    ferry_lock_resume(was_suspended);
    return status;
}

// Keeps the result of one of several calls, and encodes them all after the last.
static ferry_status collect(grpc_call *self, const ferry_value *result, size_t size_bytes,
                            ferry_grpc_message **out_reply, ferry_error *error) {
    request *owner = self->request;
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
    set_held(owner, owner->held_bytes + size_bytes);
    bool is_large = owner->held_bytes > FERRY_MAX_INLINE_BYTES;
    return --owner->missing_results > 0 ? FERRY_OK
                                        : encode(owner, owner->results, is_large, out_reply, error);
}

static ferry_status reply(ferry_call *call, const ferry_value *result, ferry_error *error) {
    grpc_call *self = grpc_call_of(call);
    request *owner = self->request;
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
        answer(owner, message);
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
        fail_request(self->request, *cause, details);
    }
}

static void destroy(ferry_call *call) {
    grpc_call *self = grpc_call_of(call);
    refund_call(self);
    release_request(self->request);
    free(self);
}

static const ferry_door door = {reply, fail, release_credit, destroy};

static bool start_call(request *owner, size_t index, const ferry_value *args, int64_t now_ns) {
    ferry_grpc_session *session = owner->stream->session;
    ferry_method *method = owner->exchange.method;
    grpc_call *self = malloc(sizeof *self);
    if (!self) {
        return false;
    }
    *self = (grpc_call){.call = {.door = &door,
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
    ferry_list_append(&session->server->annex.calls, &self->in_server);
    ferry_call_open(&self->call);
    ferry_method_dispatch(method, &self->call);
    ferry_call_release(&self->call);
    return true;
}

static ferry_status start_calls(request *self, const ferry_value *args, ferry_error *error) {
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
                          "a request for %zu calls of \"%s\" is over its limit of %zu; raise "
                          "max_pending",
                          args->size, method->name, method->max_pending);
    }
    self->results = ferry_container_create(FERRY_KIND_LIST, args->size);
    self->missing_results = args->size;
    bool has_memory = self->results != NULL;
    for (size_t index = 0; has_memory && index < args->size && !self->is_done; index++) {
        has_memory = start_call(self, index, args->items[index], now_ns);
    }
    return has_memory ? FERRY_OK : ferry_fail_memory(error, "a call");
}

// Needs no lock.
static ferry_status decode(request *self, decoded *out_decoded, ferry_error *error) {
    const ferry_grpc_route *route = self->stream->route;
    ferry_grpc_exchange *exchange = &self->exchange;
    ferry_grpc_reply written = {0};
    ferry_extent extent;
    *out_decoded = (decoded){0};
    ferry_status status = route->decode(exchange, &written, error);
    const ferry_value *args = status == FERRY_OK ? exchange->args : NULL;
    if (args && args->kind == FERRY_KIND_LIST && args->size == 0) {
        status = route->encode(exchange, args, &written, error);
        args = NULL;
    }
    if (args) {
        status = ferry_value_measure(args, &extent, error);
    } else if (status == FERRY_OK) {
        status = pack(&written, &out_decoded->answer, error);
    }
    if (args && status == FERRY_OK) {
        // Views keep all of the message alive.
        out_decoded->cost_bytes = FERRY_MAX(extent.size_bytes, exchange->message.size_bytes) +
                                  FERRY_NODE_COST_BYTES * extent.node_count;
    }
    ferry_grpc_reply_clear(&written);
    return status;
}

static void refuse(request *self, const ferry_error *cause) {
    ferry_grpc_exchange *exchange = &self->exchange;
    if (self->stream->route->encode) {
        ferry_method_stats *stats =
            exchange->method ? &exchange->method->stats : &exchange->methods->strays;
        stats->calls++;
        stats->errors++;
    }
    fail_request(self, *cause, NULL);
}

// `cause` is NULL if decoding went well.
static void proceed(request *self, const decoded *outcome, const ferry_error *cause) {
    ferry_value *args = self->exchange.args;
    self->exchange.args = NULL;
    ferry_error error;
    if (cause) {
        refuse(self, cause);
    } else if (outcome->answer) {
        answer(self, outcome->answer);
    } else if (!self->is_done) {
        set_held(self, outcome->cost_bytes);
        if (start_calls(self, args, &error) != FERRY_OK) {
            refuse(self, &error);
        }
    }
    ferry_value_release(args);
}

static void end_decoding(request *self, const decoded *outcome, const ferry_error *cause) {
    ferry_grpc_stream *stream = self->stream;
    release_message(self);
    stream->session->is_decoding = false;
    proceed(self, outcome, cause);
    ferry_grpc_inbox_resume(stream, false);
    ferry_grpc_session_wake(stream->session);
    release_request(self);
}

static void decode_on_worker(void *context) {
    decoded outcome;
    ferry_error cause;
    ferry_status status = decode(context, &outcome, &cause);
    // Twice, since methods run.
    ferry_lock();
    ferry_lock();
    end_decoding(context, &outcome, status == FERRY_OK ? NULL : &cause);
    ferry_unlock();
    ferry_unlock();
}

// One at a time, since nobody knows beforehand how much a message expands.
void ferry_grpc_requests_decode_next(ferry_grpc_session *session) {
    if (session->is_decoding || !session->undecoded.first ||
        !ferry_grpc_session_has_room(session, 0)) {
        return;
    }
    request *self = FERRY_OWNER(ferry_list_pop(&session->undecoded), request, in_undecoded);
    self->references++;
    session->is_decoding = true;
    ferry_error cause;
    if (ferry_work_submit(decode_on_worker, self, &cause) != FERRY_OK) {
        end_decoding(self, NULL, &cause);
    }
}

static ferry_status keep_for_worker(request *self, ferry_error *error) {
    ferry_grpc_session *session = self->stream->session;
    ferry_grpc_exchange *exchange = &self->exchange;
    size_t size_bytes = exchange->message.size_bytes;
    ferry_buffer *buffer =
        exchange->buffer ? ferry_buffer_retain(exchange->buffer) : ferry_buffer_create(size_bytes);
    if (!buffer) {
        return ferry_fail_memory(error, "a request");
    }
    if (!exchange->buffer) {
        exchange->message.data = memcpy(buffer->data, exchange->message.data, size_bytes);
    }
    ferry_value_release(exchange->args);
    ferry_value_release(exchange->memo);
    *exchange = (ferry_grpc_exchange){.methods = exchange->methods,
                                      .max_message_bytes = exchange->max_message_bytes,
                                      .is_serving = exchange->is_serving,
                                      .message = exchange->message,
                                      .buffer = buffer};
    session->admitted_bytes += size_bytes;
    ferry_grpc_charge(session, &session->raw_bytes, size_bytes);
    self->stream->awaits_decoding = true;
    ferry_list_append(&session->undecoded, &self->in_undecoded);
    ferry_grpc_session_wake(session);
    return FERRY_OK;
}

void ferry_grpc_request_start(ferry_grpc_stream *stream, ferry_proto_span message,
                              ferry_buffer *buffer) {
    ferry_server *server = stream->session->server;
    ferry_error cause;
    request *self = malloc(sizeof *self);
    if (!self) {
        ferry_fail_memory(&cause, "a request");
        ferry_grpc_stream_end(stream, &cause);
        return;
    }
    *self = (request){.references = 2,
                      .stream = stream,
                      .exchange = {.methods = &server->methods,
                                   .max_message_bytes = server->party.terms.max_message_bytes,
                                   .is_serving = server->state == FERRY_SERVER_RUNNING,
                                   .message = message,
                                   .buffer = buffer,
                                   .patience_bytes = MAX_INLINE_TENSOR_BYTES}};
    stream->references++;
    ferry_list_append(&stream->requests, &self->in_stream);
    decoded outcome = {0};
    bool is_small = message.size_bytes <= MAX_INLINE_MESSAGE_BYTES;
    ferry_status status = is_small ? decode(self, &outcome, &cause) : FERRY_ABORTED;
    if (!is_small ||
        (status != FERRY_OK && self->exchange.reserved_bytes > MAX_INLINE_TENSOR_BYTES)) {
        if (keep_for_worker(self, &cause) != FERRY_OK) {
            refuse(self, &cause);
        }
    } else {
        proceed(self, &outcome, status == FERRY_OK ? NULL : &cause);
    }
    release_request(self);
}

void ferry_grpc_calls_cancel(ferry_server *server, const ferry_error *cause) {
    ferry_list *calls = &server->annex.calls;
    for (size_t left = calls->count; left > 0 && calls->first; left--) {
        ferry_node *node = ferry_list_pop(calls);
        ferry_list_append(calls, node);
        ferry_call_cancel(&FERRY_OWNER(node, grpc_call, in_server)->call, cause);
    }
}
