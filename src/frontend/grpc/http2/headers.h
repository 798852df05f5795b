// What gRPC keeps in HTTP headers. Nothing here needs the lock.
#ifndef FERRY_FRONTEND_GRPC_HTTP2_HEADERS_H
#define FERRY_FRONTEND_GRPC_HTTP2_HEADERS_H

#include "frontend/grpc/dialect.h"

// As HTTP/2 counts them: names, values, and 32 bytes for each header.
#define FERRY_GRPC_MAX_HEADER_BYTES (16 * FERRY_KIB)

// Room for an error's message with every byte escaped.
#define FERRY_GRPC_MESSAGE_CAPACITY (3 * sizeof((ferry_error *)0)->message)

// A request's headers so far. `ferry_grpc_head_begin` starts it.
typedef struct ferry_grpc_head {
    size_t size_bytes;
    const ferry_grpc_route *route;
    int64_t timeout_ns;
    bool is_post;
    bool is_grpc;
    bool has_right_token;
    bool has_wrong_token;
    ferry_error flaw; // In the path, the encoding or the timeout, if its code is set.
} ferry_grpc_head;

void ferry_grpc_head_begin(ferry_grpc_head *head);

// `token` is the server's, or NULL.
void ferry_grpc_head_add(ferry_grpc_head *head, ferry_proto_span name, ferry_proto_span value,
                         const char *token);

// Fails if the request is to be refused, with the HTTP status for that. A client without the token
// learns nothing of the server's paths.
ferry_status ferry_grpc_head_check(const ferry_grpc_head *head, const char *token,
                                   const char **out_http_status, ferry_error *error);

// Writes the value of `grpc-message`, which is printable ASCII, and returns its length.
size_t ferry_grpc_escape(const ferry_error *cause, char out_text[FERRY_GRPC_MESSAGE_CAPACITY]);

#endif
