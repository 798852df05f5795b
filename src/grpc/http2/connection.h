// The gRPC door's connections: each joins a link to a session.
#ifndef FERRY_GRPC_HTTP2_CONNECTION_H
#define FERRY_GRPC_HTTP2_CONNECTION_H

#include "rpc/server.h"

extern const ferry_annex_ops ferry_grpc_annex_ops;

#endif
