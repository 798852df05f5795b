// A dialect maps the messages of one gRPC service to a server's methods. It knows no HTTP/2.
//
// Its functions are pure, apart from logging. They run on any thread, with or without the lock, and
// may run twice for one request. Of a method they read only atomics and what binding has fixed.
#ifndef FERRY_FRONTEND_GRPC_DIALECT_H
#define FERRY_FRONTEND_GRPC_DIALECT_H

#include "proto/wire.h"
#include "rpc/server/method.h"
#include "value/node.h"

// A reply being written, which starts as `{0}`. Small things go straight into `fields`. Large data
// stays where it lies until the frontend gathers the whole message, so it is copied once.
typedef struct ferry_grpc_reply {
    ferry_proto_writer
        fields; // Its `has_failed` covers the whole reply, and the frontend checks it.
    struct ferry_grpc_loan *loans;
    size_t loan_count;
    size_t lent_bytes;
} ferry_grpc_reply;

// A field of bytes. `data` must outlive the reply, as all of a result does.
void ferry_grpc_put_data(ferry_grpc_reply *reply, uint32_t number, const void *data,
                         size_t size_bytes);

// `ferry_proto_begin` and `ferry_proto_end` for a field that may contain such data.
size_t ferry_grpc_begin(ferry_grpc_reply *reply, uint32_t number);
void ferry_grpc_end(ferry_grpc_reply *reply, size_t mark);

static inline size_t ferry_grpc_reply_size(const ferry_grpc_reply *reply) {
    return reply->fields.size_bytes + reply->lent_bytes;
}

// Writes the whole message, of a reply that has not failed.
void ferry_grpc_reply_gather(const ferry_grpc_reply *reply, uint8_t *out_bytes);
void ferry_grpc_reply_clear(ferry_grpc_reply *reply);

// How a refusal for want of the token ends.
#define FERRY_GRPC_TOKEN_ADVICE "send the metadata \"authorization: Bearer TOKEN\""

// One request, from its bytes to its reply.
typedef struct ferry_grpc_exchange {
    // What the frontend gives.
    ferry_methods *methods; // For `ferry_grpc_find_method`, and under the lock to list.
    uint64_t max_message_bytes;
    bool is_serving;  // False once the server is stopping.
    bool lacks_token; // The route `is_public`, and the client has not shown the server's token.
    ferry_proto_span message; // Only during `decode`. It has no particular alignment.
    ferry_buffer *buffer;     // Holds `message`, so that values may be views of it. May be NULL.

    // What `decode` sets, and the frontend releases whatever it returns.
    ferry_method *method; // As soon as it is known, so that a failure counts as that method's.
    // A tuple for one call, or a list of tuples for a call each, of which the first to fail fails
    // the request. Without it the reply is the answer.
    ferry_value *args;
    ferry_value *memo; // Whatever `encode` has to know of the request. May be NULL.
    // An int or bytes, if the request is a step of a sequence. It is set as soon as it is known, so
    // that a failure ends that sequence. Each call of a list has a state of its own.
    ferry_value *sequence_id;
    bool starts_sequence;
    bool ends_sequence;
    bool wants_end; // Whether a method's items are followed by a reply from `encode_end`.

    // For `ferry_grpc_reserve`.
    uint64_t reserved_bytes;
    uint64_t max_inline_bytes; // What may be made on this thread. 0 for no limit.
} ferry_grpc_exchange;

// Releases what `decode` has set. Under the lock.
void ferry_grpc_exchange_clear(ferry_grpc_exchange *exchange);

// Whether `method`, or with NULL the whole server, should be sent calls.
static inline bool ferry_grpc_is_ready(const ferry_grpc_exchange *exchange,
                                       const ferry_method *method) {
    const ferry_methods *methods = exchange->methods;
    return exchange->is_serving && !ferry_readiness_is_held(&methods->readiness) &&
           !ferry_readiness_is_held(method ? &method->stats.readiness : &methods->overall);
}

// `decode` calls this before it makes a tensor, view or not, and returns a failure as it is. The
// sum is held to `max_message_bytes`, since a tiny message can describe a huge tensor. It also
// fails to move a long decoding away from the lock.
ferry_status ferry_grpc_reserve(ferry_grpc_exchange *exchange, uint64_t size_bytes,
                                ferry_error *error);

typedef enum ferry_grpc_form {
    FERRY_GRPC_UNARY,
    // Any number of requests, which may run at once, and a reply for each in their order.
    FERRY_GRPC_STREAM,
    // One request, which `decode` answers at once and again when the answer may have changed.
    FERRY_GRPC_WATCH,
} ferry_grpc_form;

// A failure of `decode` or `encode` is the request's failure, like that of its call.
typedef struct ferry_grpc_route {
    const char *path; // "/package.Service/Method". NULL ends a table.
    ferry_grpc_form form;
    // Either sets `method` and `args`, or writes the answer to `reply`.
    ferry_status (*decode)(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                           ferry_error *error);
    // Writes a call's result, which fits the method's `returns`, or the list of several calls'
    // results. NULL if `decode` makes no calls.
    ferry_status (*encode)(const ferry_grpc_exchange *exchange, const ferry_value *result,
                           ferry_grpc_reply *reply, ferry_error *error);
    // Writes a failure as a reply and returns true, and then a stream goes on. Otherwise, or if
    // this is NULL, `cause` ends the stream as its status, and may be reworded. `details` is what
    // `ferry_call_fail` got, or NULL.
    bool (*encode_failure)(const ferry_grpc_exchange *exchange, ferry_error *cause,
                           const ferry_value *details, ferry_grpc_reply *reply);
    // With this, one call of a method that streams gets a reply from `encode` for each item, as
    // they come and whatever the order of the requests. Without it the result is their list.
    void (*encode_end)(const ferry_grpc_exchange *exchange, ferry_grpc_reply *reply);
    bool is_public; // It needs no token, and makes no calls.
} ferry_grpc_route;

// Each dialect's table. routes.c lists them, and schemas.c describes their messages.
extern const ferry_grpc_route ferry_grpc_health_routes[];
extern const ferry_grpc_route ferry_grpc_inference_routes[];
extern const ferry_grpc_route ferry_grpc_postman_routes[];
extern const ferry_grpc_route ferry_grpc_reflection_routes[];
extern const ferry_grpc_route ferry_grpc_tensorflow_routes[];

// NULL for a path that no dialect has.
const ferry_grpc_route *ferry_grpc_route_find(ferry_proto_span path);

// Whether some route belongs to the service `name`, such as "grpc.health.v1.Health".
bool ferry_grpc_has_service(ferry_proto_span name);

#endif
