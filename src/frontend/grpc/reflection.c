// gRPC's reflection service, with which a tool such as grpcurl needs no .proto file.
#include "frontend/grpc/dialect.h"
#include "frontend/grpc/schema.h"

// clang-format off
enum { ASKS_FILE = 3, ASKS_SYMBOL = 4, ASKS_EXTENSION = 5, ASKS_EXTENSIONS = 6, ASKS_SERVICES = 7 };
enum { RESPONSE_REQUEST = 2, RESPONSE_FILES = 4, RESPONSE_EXTENSIONS = 5, RESPONSE_SERVICES = 6,
       RESPONSE_ERROR = 7 };
enum { ITEM = 1, SERVICE_NAME = 1, EXTENSIONS_TYPE = 1, ERROR_CODE = 1, ERROR_MESSAGE = 2 };
// clang-format on

static const ferry_schema *find_schema(ferry_proto_field question) {
    for (const ferry_schema *schema = ferry_grpc_schemas; schema->file; schema++) {
        if (question.number == ASKS_FILE
                ? ferry_proto_span_equal(question.bytes, ferry_proto_span_of(schema->file))
                : ferry_schema_find(schema, question.bytes) != NULL) {
            return schema;
        }
    }
    return NULL;
}

static void put_services(ferry_proto_writer *out) {
    size_t mark = ferry_proto_begin(out, RESPONSE_SERVICES);
    for (const ferry_schema *schema = ferry_grpc_schemas; schema->file; schema++) {
        size_t item_mark = ferry_proto_begin(out, ITEM);
        size_t name_mark = ferry_proto_begin(out, SERVICE_NAME);
        ferry_proto_append(out, schema->package, strlen(schema->package));
        ferry_proto_append(out, ".", 1);
        ferry_proto_append(out, schema->rows->name, strlen(schema->rows->name));
        ferry_proto_end(out, name_mark);
        ferry_proto_end(out, item_mark);
    }
    ferry_proto_end(out, mark);
}

static void put_file(ferry_proto_writer *out, const ferry_schema *schema) {
    size_t mark = ferry_proto_begin(out, RESPONSE_FILES);
    size_t item_mark = ferry_proto_begin(out, ITEM);
    ferry_schema_describe(schema, out);
    ferry_proto_end(out, item_mark);
    ferry_proto_end(out, mark);
}

// No type has any.
static void put_extensions(ferry_proto_writer *out, ferry_proto_span type) {
    size_t mark = ferry_proto_begin(out, RESPONSE_EXTENSIONS);
    ferry_proto_put_bytes(out, EXTENSIONS_TYPE, type.data, type.size_bytes);
    ferry_proto_end(out, mark);
}

static void put_not_found(ferry_proto_writer *out) {
    size_t mark = ferry_proto_begin(out, RESPONSE_ERROR);
    ferry_proto_put_varint(out, ERROR_CODE, FERRY_NOT_FOUND);
    ferry_proto_put_string(out, ERROR_MESSAGE, "the server has no such file, symbol or extension");
    ferry_proto_end(out, mark);
}

static ferry_status answer(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                           ferry_error *error) {
    ferry_proto_reader reader = {.rest = exchange->message};
    ferry_proto_field question = {0};
    for (ferry_proto_field field; ferry_proto_next(&reader, &field);) {
        if (field.number >= ASKS_FILE && field.number <= ASKS_SERVICES &&
            field.type == FERRY_PROTO_BYTES) {
            question = field;
        }
    }
    if (reader.damage || question.number == 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "malformed ServerReflectionRequest: %s",
                          reader.damage ?: "it asks nothing");
    }
    ferry_proto_writer *out = &reply->fields;
    ferry_proto_put_bytes(out, RESPONSE_REQUEST, exchange->message.data,
                          exchange->message.size_bytes);
    const ferry_schema *schema = question.number == ASKS_EXTENSION ? NULL : find_schema(question);
    if (question.number == ASKS_SERVICES) {
        put_services(out);
    } else if (!schema) {
        put_not_found(out);
    } else if (question.number == ASKS_EXTENSIONS) {
        put_extensions(out, question.bytes);
    } else {
        put_file(out, schema);
    }
    return FERRY_OK;
}

// The two versions have the same messages.
const ferry_grpc_route ferry_grpc_reflection_routes[] = {
    {.path = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
     .form = FERRY_GRPC_STREAM,
     .decode = answer},
    {.path = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
     .form = FERRY_GRPC_STREAM,
     .decode = answer},
    {0},
};
