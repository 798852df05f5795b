// Ending a request. Its reply or failure joins the stream after those of earlier requests.
#include "frontend/grpc/http2/request.h"

void ferry_grpc_request_release(ferry_grpc_request *self) {
    if (--self->references == 0) {
        ferry_grpc_exchange_clear(&self->exchange);
        ferry_value_release(self->results);
        ferry_grpc_stream_release(self->stream);
        free(self);
    }
}

void ferry_grpc_request_hold(ferry_grpc_request *self, uint64_t held_bytes) {
    ferry_grpc_session *session = self->stream->session;
    ferry_grpc_charge(session, &session->held_bytes, held_bytes - self->held_bytes);
    self->held_bytes = held_bytes;
    if (session->waiting.first || session->undecoded.first) {
        ferry_grpc_session_wake(session);
    }
}

void ferry_grpc_request_release_message(ferry_grpc_request *self) {
    ferry_grpc_session *session = self->stream->session;
    session->admitted_bytes -= self->exchange.message.size_bytes;
    ferry_grpc_charge(session, &session->raw_bytes, -self->exchange.message.size_bytes);
    ferry_buffer_release(self->exchange.buffer);
    self->exchange.buffer = NULL;
    self->exchange.message = (ferry_proto_span){0};
    self->stream->awaits_decoding = false;
}

static void end_step(ferry_grpc_request *self, bool has_succeeded) {
    if (self->sequence) {
        ferry_grpc_step_end(self, has_succeeded);
    }
}

// Takes the request out of its stream, with whatever it has not handed on.
static void retire(ferry_grpc_request *self) {
    ferry_node_unlink(&self->in_stream);
    if (self->in_undecoded.list) {
        ferry_node_unlink(&self->in_undecoded);
        ferry_grpc_request_release_message(self);
    }
    if (self->reply) {
        ferry_buffer_release(self->reply->buffer);
        self->reply = NULL;
    }
    ferry_grpc_request_hold(self, 0);
    ferry_grpc_request_cancel_calls(self);
    end_step(self, false);
    ferry_grpc_request_release(self);
}

void ferry_grpc_requests_drop(ferry_grpc_stream *stream, const ferry_node *kept) {
    while (stream->producers.last) {
        retire(FERRY_OWNER(stream->producers.last, ferry_grpc_request, in_stream));
    }
    while (stream->requests.last && stream->requests.last != kept) {
        retire(FERRY_OWNER(stream->requests.last, ferry_grpc_request, in_stream));
    }
}

static void pass_replies_on(ferry_grpc_stream *stream) {
    while (stream->requests.first) {
        ferry_grpc_request *first =
            FERRY_OWNER(stream->requests.first, ferry_grpc_request, in_stream);
        if (!first->reply) {
            break;
        }
        ferry_grpc_stream_add_reply(stream, first->reply);
        first->reply = NULL;
        end_step(first, true);
        retire(first);
    }
    ferry_grpc_stream_push(stream);
}

// It is the stream's latest request, so no reply has waited for it.
void ferry_grpc_request_make_producer(ferry_grpc_request *self) {
    self->is_producer = true;
    ferry_node_unlink(&self->in_stream);
    ferry_list_append(&self->stream->producers, &self->in_stream);
}

static void end_producer(ferry_grpc_request *self, ferry_grpc_message *last) {
    ferry_grpc_stream *stream = self->stream;
    if (last) {
        ferry_grpc_stream_add_reply(stream, last);
    }
    retire(self);
    ferry_grpc_stream_push(stream);
}

void ferry_grpc_request_answer(ferry_grpc_request *self, ferry_grpc_message *reply) {
    ferry_grpc_stream *stream = self->stream;
    if (self->is_producer && self->in_stream.list) {
        end_producer(self, reply);
        return;
    }
    if (!self->is_done) {
        ferry_grpc_request_cancel_calls(self);
    }
    if (!self->in_stream.list || self->reply) {
        ferry_buffer_release(reply ? reply->buffer : NULL);
        return;
    }
    self->reply = reply;
    ferry_grpc_request_hold(self, ferry_grpc_message_cost(reply));
    if (stream->route->form == FERRY_GRPC_UNARY) {
        stream->status.code = FERRY_OK;
        ferry_grpc_stream_end(stream, NULL);
    }
    pass_replies_on(stream);
}

void ferry_grpc_request_fail(ferry_grpc_request *self, ferry_error cause,
                             const ferry_value *details) {
    ferry_grpc_stream *stream = self->stream;
    const ferry_grpc_route *route = stream->route;
    if (self->is_done) {
        return;
    }
    if (self->sequence) {
        ferry_grpc_request_cancel_calls(self);
        end_step(self, false);
    }
    // A call's deadline is its whole stream's.
    bool is_late = cause.code == FERRY_DEADLINE_EXCEEDED && ferry_now_ns() >= stream->deadline_ns;
    ferry_grpc_reply written = {0};
    ferry_grpc_message *reply;
    if (route->encode_failure && !is_late &&
        route->encode_failure(&self->exchange, &cause, details, &written) &&
        ferry_grpc_reply_pack(&written, &reply, &cause) == FERRY_OK) {
        ferry_grpc_request_answer(self, reply);
        return;
    }
    ferry_grpc_reply_clear(&written);
    self->is_done = true;
    ferry_node *kept = self->is_producer ? stream->requests.last : self->in_stream.previous;
    ferry_grpc_stream_abort(stream, kept, &cause);
}
