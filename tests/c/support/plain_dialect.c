#include "plain_dialect.h"

#include "frontend/grpc/decoder.h"
#include "frontend/grpc/dialect.h"
#include "producer.h"
#include "random.h"

enum {
    METHOD = 1,
    ZEROS,
    CALLS,
    SEQUENCE,
    ITEMS,
    FLAGS,
    DATA
};

enum {
    MAX_CALLS = 100000
};

void stream_add_http2(stream *frames, uint8_t type, uint8_t flags, int32_t id, const void *payload,
                      size_t size_bytes) {
    uint32_t words[] = {__builtin_bswap32((uint32_t)size_bytes << 8 | type),
                        __builtin_bswap32((uint32_t)id)};
    stream_add(frames, &words[0], 4);
    stream_add(frames, &flags, 1);
    stream_add(frames, &words[1], 4);
    stream_add(frames, payload, size_bytes);
}

void stream_add_message(stream *self, const void *bytes, size_t size_bytes) {
    uint32_t length = __builtin_bswap32((uint32_t)size_bytes);
    stream_add(self, "", 1);
    stream_add(self, &length, sizeof length);
    stream_add(self, bytes, size_bytes);
}

void stream_add_request(stream *self, plain_request request) {
    ferry_proto_writer writer = {0};
    ferry_value *block = random_block(request.seed, request.size_bytes);
    ferry_proto_put_string(&writer, METHOD, request.method);
    ferry_proto_put_varint(&writer, ZEROS, request.zero_bytes);
    ferry_proto_put_varint(&writer, CALLS, request.calls);
    if (request.sequence != 0 || request.items != 0 || request.flags != 0) {
        ferry_proto_put_varint(&writer, SEQUENCE, (uint64_t)request.sequence);
        ferry_proto_put_varint(&writer, ITEMS, (uint64_t)request.items);
        ferry_proto_put_varint(&writer, FLAGS, request.flags);
    }
    ferry_proto_put_bytes(&writer, DATA, ferry_tensor_data(block), request.size_bytes);
    stream_add_message(self, writer.data, writer.size_bytes);
    ferry_value_release(block);
    free(writer.data);
}

static ferry_value *argument_of(const ferry_grpc_exchange *exchange, ferry_proto_span data,
                                size_t zero_bytes) {
    int64_t length = (int64_t)(zero_bytes ?: data.size_bytes);
    if (zero_bytes == 0 && data.size_bytes > 0 && exchange->buffer) {
        return ferry_tensor_view(FERRY_DTYPE_UINT8, 1, &length, data.data, exchange->buffer);
    }
    ferry_value *tensor =
        ferry_tensor_create(FERRY_DTYPE_UINT8, 1, &length, zero_bytes ? NULL : data.data);
    if (tensor && zero_bytes > 0) {
        memset(ferry_tensor_data(tensor), 0, zero_bytes);
    }
    return tensor;
}

static ferry_status read_step(ferry_grpc_exchange *exchange, int64_t id, uint64_t flags,
                              ferry_error *error) {
    exchange->sequence_id = ferry_int_create(id);
    exchange->starts_sequence = flags & PLAIN_STARTS;
    exchange->ends_sequence = flags & PLAIN_ENDS;
    if (!exchange->sequence_id) {
        exchange->method = NULL; // So that the failure ends the stream.
        return ferry_fail_memory(error, "an id");
    }
    return flags & PLAIN_FAILS ? ferry_fail(error, FERRY_INVALID_ARGUMENT, "a bad step") : FERRY_OK;
}

static ferry_status decode(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                           ferry_error *error) {
    ferry_proto_field fields[DATA + 1] = {0};
    ferry_proto_reader reader = {.rest = exchange->message};
    for (ferry_proto_field field; ferry_proto_next(&reader, &field);) {
        fields[field.number <= DATA ? field.number : 0] = field;
    }
    ferry_proto_span name = fields[METHOD].bytes;
    size_t calls = fields[CALLS].integer;
    if (reader.damage || name.size_bytes == 0 || calls > MAX_CALLS) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a malformed request");
    }
    ferry_grpc_decoder decoder = {.exchange = exchange, .error = error};
    ferry_status status = ferry_grpc_find_method(&decoder, name) ? FERRY_OK : decoder.status;
    uint64_t flags = fields[FLAGS].integer;
    exchange->wants_end = flags & PLAIN_ENDS;
    if (status == FERRY_OK && fields[SEQUENCE].integer != 0) {
        status = read_step(exchange, (int64_t)fields[SEQUENCE].integer, flags, error);
    }
    if (status == FERRY_OK) {
        status = ferry_grpc_reserve(exchange,
                                    fields[ZEROS].integer ?: fields[DATA].bytes.size_bytes, error);
    }
    if (status == FERRY_OK && calls > 0) {
        status =
            ferry_grpc_reserve(exchange, (calls - 1) * (exchange->reserved_bytes + 256), error);
    }
    if (status != FERRY_OK) {
        return status;
    }
    ferry_value *args =
        exchange->method->streams
            ? producer_args((int64_t)fields[ITEMS].integer, fields[DATA].bytes.size_bytes,
                            flags & PLAIN_FAILS)
            : FERRY_TUPLE(argument_of(exchange, fields[DATA].bytes, fields[ZEROS].integer));
    if (args) {
        exchange->args =
            calls > 0 ? ferry_container_create(FERRY_KIND_LIST, calls) : ferry_value_retain(args);
    }
    for (size_t index = 0; exchange->args && index < calls; index++) {
        exchange->args->items[index] = ferry_value_retain(args);
    }
    ferry_value_release(args);
    return exchange->args ? FERRY_OK : ferry_fail_memory(error, "arguments");
}

static ferry_status encode_one(const ferry_value *result, ferry_grpc_reply *reply,
                               ferry_error *error) {
    const ferry_value *tensor = ferry_value_item(result, 0) ?: result;
    if (ferry_tensor_dtype(tensor) != FERRY_DTYPE_UINT8) {
        return ferry_fail(error, FERRY_UNIMPLEMENTED, "a result that the dialect cannot carry");
    }
    ferry_grpc_put_data(reply, PLAIN_RESULT, ferry_tensor_data(tensor),
                        ferry_tensor_size_bytes(tensor));
    return FERRY_OK;
}

static ferry_status encode(const ferry_grpc_exchange *exchange, const ferry_value *result,
                           ferry_grpc_reply *reply, ferry_error *error) {
    if (ferry_value_kind(result) != FERRY_KIND_LIST) {
        return encode_one(result, reply, error);
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < ferry_value_count(result); index++) {
        status = encode_one(ferry_value_item(result, index), reply, error);
    }
    return status;
}

static bool encode_failure(const ferry_grpc_exchange *exchange, ferry_error *cause,
                           const ferry_value *details, ferry_grpc_reply *reply) {
    ferry_proto_put_varint(&reply->fields, PLAIN_FAILURE, cause->code);
    return exchange->method != NULL;
}

static void encode_end(const ferry_grpc_exchange *exchange, ferry_grpc_reply *reply) {
    ferry_proto_put_varint(&reply->fields, PLAIN_END, true);
}

static const ferry_grpc_route routes[] = {
    {PLAIN_CALL, FERRY_GRPC_UNARY, decode, encode, NULL, NULL, false},
    {PLAIN_STREAM, FERRY_GRPC_STREAM, decode, encode, encode_failure, encode_end, false},
    {0},
};

static const ferry_grpc_route *find_in(const ferry_grpc_route *route, ferry_proto_span path) {
    while (route->path && !ferry_proto_span_equal(ferry_proto_span_of(route->path), path)) {
        route++;
    }
    return route->path ? route : NULL;
}

const ferry_grpc_route *ferry_grpc_route_find(ferry_proto_span path) {
    return find_in(routes, path) ?: find_in(ferry_grpc_health_routes, path);
}

bool ferry_grpc_has_service(ferry_proto_span name) {
    return false;
}
