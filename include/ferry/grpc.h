// The gRPC frontend: stock gRPC clients reach a server's methods, on the port that it has already.
#ifndef FERRY_GRPC_H
#define FERRY_GRPC_H

#include "ferry/server.h"

FERRY_BEGIN_DECLS

// Makes `server` answer gRPC too, under its own token, TLS and limits. May be repeated.
// FERRY_FAILED_PRECONDITION after start, and FERRY_UNIMPLEMENTED in a build without nghttp2.
FERRY_API ferry_status ferry_grpc_install(ferry_server *server, ferry_error *error);

FERRY_END_DECLS

#endif
