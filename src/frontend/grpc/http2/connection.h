// The gRPC frontend's connections: each joins a link to a session.
#ifndef FERRY_FRONTEND_GRPC_HTTP2_CONNECTION_H
#define FERRY_FRONTEND_GRPC_HTTP2_CONNECTION_H

#include "rpc/server/server.h"

extern const ferry_frontend ferry_grpc_frontend;

// Its slots for connections. Those for calls are in calls.c.
bool ferry_grpc_recognizes(const uint8_t *bytes, size_t size_bytes);
void ferry_grpc_open(void *context, ferry_link *link, const uint8_t *early, size_t early_bytes);
bool ferry_grpc_has_calls_on_way(const ferry_server_connection *base);
void ferry_grpc_announce(ferry_server_connection *base);
bool ferry_grpc_say_goodbye(ferry_server_connection *base);
void ferry_grpc_close(ferry_server_connection *base, const ferry_error *cause);

#endif
