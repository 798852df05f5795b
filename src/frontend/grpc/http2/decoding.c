// A request's start: its dialect decodes it, at once or on a worker.
#include "frontend/grpc/http2/request.h"
#include "value/codec.h"

// A larger message, or one that describes larger tensors, is decoded by a worker.
#define MAX_INLINE_MESSAGE_BYTES (64 * FERRY_KIB)
#define MAX_INLINE_TENSOR_BYTES (256 * FERRY_KIB)

// What decoding made of a request that has not failed.
typedef struct decoded {
    ferry_grpc_message *answer; // NULL if there are calls to make.
    uint64_t cost_bytes;
} decoded;

// Needs no lock.
static ferry_status decode(ferry_grpc_request *self, decoded *out_decoded, ferry_error *error) {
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
        status = ferry_grpc_reply_pack(&written, &out_decoded->answer, error);
    }
    if (args && status == FERRY_OK) {
        // Views keep all of the message alive.
        out_decoded->cost_bytes = FERRY_MAX(extent.size_bytes, exchange->message.size_bytes) +
                                  FERRY_NODE_COST_BYTES * extent.node_count;
    }
    ferry_grpc_reply_clear(&written);
    return status;
}

static void refuse(ferry_grpc_request *self, const ferry_error *cause) {
    ferry_grpc_exchange *exchange = &self->exchange;
    if (self->stream->route->encode) {
        ferry_method_stats *stats =
            exchange->method ? &exchange->method->stats : &exchange->methods->strays;
        stats->calls++;
        stats->errors++;
    }
    ferry_grpc_step_skip(self);
    ferry_grpc_request_fail(self, *cause, NULL);
}

// `cause` is NULL if decoding went well.
static void proceed(ferry_grpc_request *self, const decoded *outcome, const ferry_error *cause) {
    ferry_value *args = self->exchange.args;
    self->exchange.args = NULL;
    ferry_error error;
    if (cause) {
        refuse(self, cause);
    } else if (outcome->answer) {
        ferry_grpc_request_answer(self, outcome->answer);
    } else if (self->is_done) {
        ferry_grpc_step_skip(self);
    } else {
        ferry_grpc_request_hold(self, outcome->cost_bytes);
        if (ferry_grpc_request_start_calls(self, args, &error) != FERRY_OK) {
            refuse(self, &error);
        }
    }
    ferry_value_release(args);
}

static void end_decoding(ferry_grpc_request *self, const decoded *outcome,
                         const ferry_error *cause) {
    ferry_grpc_stream *stream = self->stream;
    ferry_grpc_request_release_message(self);
    stream->session->is_decoding = false;
    proceed(self, outcome, cause);
    ferry_grpc_inbox_resume(stream, false);
    ferry_grpc_session_wake(stream->session);
    ferry_grpc_request_release(self);
}

static void decode_on_worker(void *context) {
    decoded outcome;
    ferry_error cause;
    ferry_status status = decode(context, &outcome, &cause);
    ferry_lock_pin(); // Methods run.
    end_decoding(context, &outcome, status == FERRY_OK ? NULL : &cause);
    ferry_lock_unpin();
}

// One at a time, since nobody knows beforehand how much a message expands.
void ferry_grpc_requests_decode_next(ferry_grpc_session *session) {
    if (session->is_decoding || !session->undecoded.first ||
        !ferry_grpc_session_has_room(session, 0)) {
        return;
    }
    ferry_grpc_request *self =
        FERRY_OWNER(ferry_list_pop(&session->undecoded), ferry_grpc_request, in_undecoded);
    self->references++;
    session->is_decoding = true;
    ferry_error cause;
    if (ferry_work_submit(decode_on_worker, self, &cause) != FERRY_OK) {
        end_decoding(self, NULL, &cause);
    }
}

static ferry_status keep_for_worker(ferry_grpc_request *self, ferry_error *error) {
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
    ferry_grpc_exchange_clear(exchange);
    *exchange = (ferry_grpc_exchange){.methods = exchange->methods,
                                      .max_message_bytes = exchange->max_message_bytes,
                                      .is_serving = exchange->is_serving,
                                      .lacks_token = exchange->lacks_token,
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
    ferry_grpc_request *self = malloc(sizeof *self);
    if (!self) {
        ferry_fail_memory(&cause, "a request");
        ferry_grpc_stream_end(stream, &cause);
        return;
    }
    *self = (ferry_grpc_request){
        .references = 2,
        .stream = stream,
        .exchange = {.methods = &server->methods,
                     .max_message_bytes = server->party.terms.max_message_bytes,
                     .is_serving = server->state == FERRY_SERVER_RUNNING,
                     .lacks_token = stream->lacks_token,
                     .message = message,
                     .buffer = buffer,
                     .max_inline_bytes = MAX_INLINE_TENSOR_BYTES}};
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
    ferry_grpc_request_release(self);
}
