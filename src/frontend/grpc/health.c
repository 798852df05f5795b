// gRPC's health service. It knows the server as a whole (""), each dialect's service and each
// method. Only the first needs no token, which a probe cannot send.
#include "frontend/grpc/dialect.h"

enum {
    REQUEST_SERVICE = 1,
    RESPONSE_STATUS = 1
};

enum {
    SERVING = 1,
    NOT_SERVING = 2,
    SERVICE_UNKNOWN = 3
};

static ferry_status check(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                          ferry_error *error) {
    ferry_proto_reader reader = {.rest = exchange->message};
    ferry_proto_span name = {0};
    for (ferry_proto_field field; ferry_proto_next(&reader, &field);) {
        if (field.number == REQUEST_SERVICE && field.type == FERRY_PROTO_BYTES) {
            name = field.bytes;
        }
    }
    if (reader.damage) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "malformed HealthCheckRequest: %s",
                          reader.damage);
    }
    if (name.size_bytes > 0 && exchange->lacks_token) {
        return ferry_fail(error, FERRY_UNAUTHENTICATED,
                          "only the whole server's health needs no token; leave the service empty, "
                          "or " FERRY_GRPC_TOKEN_ADVICE);
    }
    ferry_method *method = NULL;
    const char *text = (const char *)name.data;
    ferry_lock();
    bool is_known =
        name.size_bytes == 0 || ferry_grpc_has_service(name) ||
        ferry_methods_find(exchange->methods, text, name.size_bytes, &method, NULL) == FERRY_OK;
    bool is_ready = ferry_grpc_is_ready(exchange, method);
    ferry_unlock();
    if (!is_known) {
        return ferry_fail(error, FERRY_NOT_FOUND, "no service or method \"%.*s\"",
                          (int)FERRY_MIN(name.size_bytes, 256), text);
    }
    ferry_proto_put_varint(&reply->fields, RESPONSE_STATUS, is_ready ? SERVING : NOT_SERVING);
    return FERRY_OK;
}

// To a watcher an unknown name is a state, not an error.
static ferry_status watch(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                          ferry_error *error) {
    ferry_status status = check(exchange, reply, error);
    if (status != FERRY_NOT_FOUND) {
        return status;
    }
    ferry_proto_put_varint(&reply->fields, RESPONSE_STATUS, SERVICE_UNKNOWN);
    return FERRY_OK;
}

const ferry_grpc_route ferry_grpc_health_routes[] = {
    {.path = "/grpc.health.v1.Health/Check",
     .form = FERRY_GRPC_UNARY,
     .is_public = true,
     .decode = check},
    {.path = "/grpc.health.v1.Health/Watch",
     .form = FERRY_GRPC_WATCH,
     .is_public = true,
     .decode = watch},
    {0},
};
