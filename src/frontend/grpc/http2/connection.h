// The gRPC frontend's connections: each joins a link to a session.
#ifndef FERRY_FRONTEND_GRPC_HTTP2_CONNECTION_H
#define FERRY_FRONTEND_GRPC_HTTP2_CONNECTION_H

#include "rpc/server/server.h"

extern const ferry_annex_ops ferry_grpc_annex_ops;

#endif
