// The dialects that the frontend speaks.
#include "frontend/grpc/dialect.h"

static const ferry_grpc_route *const dialects[] = {
    ferry_grpc_tensorflow_routes, ferry_grpc_postman_routes,    ferry_grpc_inference_routes,
    ferry_grpc_health_routes,     ferry_grpc_reflection_routes,
};

static const ferry_grpc_route *find(bool (*matches)(ferry_proto_span path, ferry_proto_span wanted),
                                    ferry_proto_span wanted) {
    for (size_t index = 0; index < FERRY_LENGTH(dialects); index++) {
        for (const ferry_grpc_route *route = dialects[index]; route->path; route++) {
            if (matches(ferry_proto_span_of(route->path), wanted)) {
                return route;
            }
        }
    }
    return NULL;
}

const ferry_grpc_route *ferry_grpc_route_find(ferry_proto_span path) {
    return find(ferry_proto_span_equal, path);
}

static bool is_in_service(ferry_proto_span path, ferry_proto_span name) {
    return path.size_bytes > name.size_bytes + 1 && path.data[name.size_bytes + 1] == '/' &&
           ferry_proto_span_equal((ferry_proto_span){path.data + 1, name.size_bytes}, name);
}

bool ferry_grpc_has_service(ferry_proto_span name) {
    return find(is_in_service, name) != NULL;
}
