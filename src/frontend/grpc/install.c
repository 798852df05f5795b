#include "ferry/grpc.h"

#include "frontend/grpc/http2/connection.h"

ferry_status ferry_grpc_install(ferry_server *server, ferry_error *error) {
#ifdef FERRY_HAS_NGHTTP2
    ferry_lock();
    bool is_new = server->state == FERRY_SERVER_NEW;
    if (is_new) {
        server->secondary = &ferry_grpc_frontend;
        if (server->party.tls) {
            ferry_tls_offer_protocol(server->party.tls, "h2");
        }
    }
    ferry_unlock();
    return is_new ? FERRY_OK
                  : ferry_fail(error, FERRY_FAILED_PRECONDITION,
                               "gRPC is installed before the server starts");
#else
    return ferry_fail(error, FERRY_UNIMPLEMENTED,
                      "this build has no gRPC; install nghttp2 (libnghttp2-dev) and build again");
#endif
}
