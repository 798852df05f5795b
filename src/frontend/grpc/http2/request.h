// One message of a stream, from its decoding through its calls to its reply.
#ifndef FERRY_FRONTEND_GRPC_HTTP2_REQUEST_H
#define FERRY_FRONTEND_GRPC_HTTP2_REQUEST_H

#include "frontend/grpc/http2/session.h"

typedef struct ferry_grpc_request {
    ferry_node in_stream; // Linked, with a reference, until its reply joins the stream.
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
    bool is_producer;
    size_t unsent_items; // Those of its own that are among its stream's replies.
    size_t unsent_bytes;
    struct ferry_grpc_sequence *sequence; // While it is a step under way.
    uint64_t sequence_start_count;
} ferry_grpc_request;

// request.c

void ferry_grpc_request_release(ferry_grpc_request *self);

// Sets what it takes of the server's budget.
void ferry_grpc_request_hold(ferry_grpc_request *self, uint64_t held_bytes);

// Gives back the message that was kept for a worker.
void ferry_grpc_request_release_message(ferry_grpc_request *self);

// Takes the request out of its stream's order, to be answered with items.
void ferry_grpc_request_make_producer(ferry_grpc_request *self);

// The caller of either holds a reference. The first takes over `reply`, which for a producer may
// be NULL.
void ferry_grpc_request_answer(ferry_grpc_request *self, ferry_grpc_message *reply);
void ferry_grpc_request_fail(ferry_grpc_request *self, ferry_error cause,
                             const ferry_value *details);

// calls.c

// `args` is a tuple for one call, or a list of tuples for a call each.
ferry_status ferry_grpc_request_start_calls(ferry_grpc_request *self, const ferry_value *args,
                                            ferry_error *error);
void ferry_grpc_request_cancel_calls(ferry_grpc_request *self);

// sequences.c

// Makes a request with a sequence's id its next step, of so many calls.
ferry_status ferry_grpc_step_begin(ferry_grpc_request *request, size_t rows, ferry_error *error);
void ferry_grpc_step_dispatch(const ferry_grpc_request *request, size_t row, ferry_call *call);

// For a step that has begun, once its calls have ended.
void ferry_grpc_step_end(ferry_grpc_request *request, bool has_succeeded);

// For any request that was decoded, and will not run. No step that comes later continues its
// sequence, if it names one.
void ferry_grpc_step_skip(const ferry_grpc_request *request);

#endif
