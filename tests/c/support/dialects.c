#include "dialects.h"

static ferry_value *bytes_of(ferry_proto_writer out) {
    ferry_value *bytes = ferry_bytes_create(out.data, out.size_bytes);
    free(out.data);
    return bytes;
}

ferry_value *message_join(ferry_value *fields) {
    ferry_proto_writer out = {0};
    for (size_t index = 0; index < fields->size; index++) {
        ferry_proto_append(&out, fields->items[index]->data, fields->items[index]->size);
    }
    ferry_value_release(fields);
    return bytes_of(out);
}

ferry_value *field_of(uint32_t number, ferry_value *bytes) {
    ferry_proto_writer out = {0};
    ferry_proto_put_bytes(&out, number, bytes->data, bytes->size);
    ferry_value_release(bytes);
    return bytes_of(out);
}

ferry_value *varint_field(uint32_t number, int64_t integer) {
    ferry_proto_writer out = {0};
    ferry_proto_put_varint(&out, number, (uint64_t)integer);
    return bytes_of(out);
}

ferry_value *packed_field(uint32_t number, size_t count, const int64_t *integers) {
    ferry_proto_writer out = {0};
    for (size_t index = 0; index < count; index++) {
        ferry_proto_append_varint(&out, (uint64_t)integers[index]);
    }
    return field_of(number, bytes_of(out));
}

ferry_value *tensorflow_shape(size_t rank, const int64_t *shape) {
    ferry_value *axes = LITERAL("");
    for (size_t axis = 0; axis < rank; axis++) {
        axes = MESSAGE(axes, NESTED(2, varint_field(1, shape[axis])));
    }
    return field_of(2, axes);
}

ferry_value *tensorflow_sample(void) {
    return MESSAGE(STRING(1, "nest"), NESTED(2, varint_field(1, 3), AXES(2), PACKED(7, 1, -2)),
                   NESTED(2, varint_field(1, 3), AXES(2), RAW(4, int32_t, 3, 4)),
                   NESTED(2, varint_field(1, 7), STRING(8, "h\xc3\xa9")));
}

ferry_value *inference_sample(void) {
    return MESSAGE(STRING(1, "stack"), STRING(3, "id"), INPUT("text", "BYTES", PACKED(3, 2, 1)),
                   INPUT("x", "INT32", PACKED(3, 2, 2)), NESTED(6, STRING(1, "OUTPUT1")),
                   NESTED(6, STRING(1, "OUTPUT0")), STRING(7, "\1\0\0\0p\0\0\0\0"),
                   RAW(7, int32_t, 1, 2, 3, 4));
}

ferry_value *tensorflow_words(void) {
    return MESSAGE(STRING(1, "words"),
                   NESTED(2, varint_field(1, 7), AXES(3), STRING(8, "a"), STRING(8, "")));
}

ferry_value *inference_words(void) {
    return MESSAGE(STRING(1, "words"), INPUT("words", "BYTES", PACKED(3, 2, 1)),
                   STRING(7, "\1\0\0\0a\2\0\0\0bc"));
}

ferry_value *postman_sample(void) {
    return MESSAGE(STRING(1, "any"),
                   NESTED(2, NESTED(2, ARRAY(PACKED(2, 2), 1, 2)), STRING(2, ""),
                          NESTED(2, NESTED(3, STRING(1, "b"), NESTED(2, ARRAY(STRING(2, ""), 3))),
                                 NESTED(3, STRING(1, "a"), STRING(2, "")))));
}

// Takes over the specs.
static ferry_method *add(ferry_methods *methods, const char *name, ferry_method_options options) {
    ferry_method *method;
    if (ferry_methods_add(methods, name, &options, &method, NULL) != FERRY_OK ||
        ferry_queue_create(8, &method->queue, NULL) != FERRY_OK) {
        abort();
    }
    method->collate = options.batch_size > 0 ? options.collate : FERRY_COLLATE_NONE;
    ferry_value_release((ferry_value *)options.signature);
    ferry_value_release((ferry_value *)options.returns);
    return method;
}

static ferry_value *pair(void) {
    return ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(2));
}

static ferry_value *nest(void) {
    return FERRY_TUPLE(
        FERRY_MAP(TEXT("b"), pair(), TEXT("a"), FERRY_LIST(pair(), ferry_none_create())), TEXT(""));
}

#define OPTIONS(...) ((ferry_method_options){__VA_ARGS__})
#define NAMES(...) ((const char *[]){__VA_ARGS__, NULL})

ferry_methods *dialect_methods(void) {
    static ferry_methods methods;
    if (methods.list.count > 0) {
        return &methods;
    }
    add(&methods, "any", OPTIONS(0));
    add(&methods, "nest",
        OPTIONS(.parameters = NAMES("obs"), .signature = nest(), .returns = nest()));
    add(&methods, "stack",
        OPTIONS(.batch_size = 8, .parameters = NAMES("x", "text"),
                .signature = FERRY_TUPLE(pair(), LITERAL(""))));
    add(&methods, "concat",
        OPTIONS(.batch_size = 8, .collate = FERRY_COLLATE_CONCAT,
                .parameters = NAMES("rows", "scale"),
                .signature = FERRY_TUPLE(ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(-1, 2)),
                                         ferry_spec_create(FERRY_DTYPE_FLOAT32, 0, NULL))));
    add(&methods, "keys",
        OPTIONS(.signature = FERRY_TUPLE(FERRY_MAP(TEXT("in:0"), pair())), .returns = pair(),
                .result_name = "logits"));
    add(&methods, "complex",
        OPTIONS(.signature = FERRY_TUPLE(
                    FERRY_MAP(INT(7), ferry_spec_create(FERRY_DTYPE_COMPLEX64, 0, NULL)))));
    add(&methods, "words",
        OPTIONS(.batch_size = 8, .parameters = NAMES("words"),
                .signature = FERRY_TUPLE(ferry_spec_create(FERRY_DTYPE_STRING, SHAPE(-1)))));
    ferry_method_options one_pair = OPTIONS(.batch_size = 8, .parameters = NAMES("x"));
    one_pair.signature = FERRY_TUPLE(pair());
    add(&methods, "items", one_pair)->streams = true;
    static ferry_state_plan plan = {.max_sequences = 4};
    one_pair.signature = FERRY_TUPLE(pair());
    add(&methods, "steps", one_pair)->sequences.plan = &plan;
    return &methods;
}

static const ferry_grpc_route *route_of(const char *path) {
    return ferry_grpc_route_find(ferry_proto_span_of(path));
}

// Clears `reply`.
static ferry_value *gather(ferry_grpc_reply *reply, bool is_sent) {
    ferry_value *bytes = is_sent ? ferry_bytes_create(NULL, ferry_grpc_reply_size(reply)) : NULL;
    if (bytes) {
        ferry_grpc_reply_gather(reply, bytes->data);
    }
    ferry_grpc_reply_clear(reply);
    return bytes;
}

ferry_status dialect_decode(const char *path, const ferry_value *message,
                            ferry_grpc_exchange *exchange, ferry_value **out_reply) {
    exchange->methods = dialect_methods();
    exchange->max_message_bytes = exchange->max_message_bytes ?: FERRY_GIB;
    exchange->is_serving = true;
    exchange->message = (ferry_proto_span){message->data, message->size};
    exchange->buffer = message->buffer;
    ferry_grpc_reply reply = {0};
    ferry_status status = route_of(path)->decode(exchange, &reply, &last_error);
    *out_reply = gather(&reply, status == FERRY_OK && !exchange->args);
    return status;
}

ferry_value *dialect_encode(const char *path, const ferry_grpc_exchange *exchange,
                            ferry_value *result) {
    ferry_grpc_reply reply = {0};
    ferry_value *bytes =
        gather(&reply, route_of(path)->encode(exchange, result, &reply, &last_error) == FERRY_OK);
    ferry_value_release(result);
    return bytes;
}

ferry_value *dialect_encode_failure(const char *path, const ferry_grpc_exchange *exchange,
                                    const ferry_value *details) {
    const ferry_grpc_route *route = route_of(path);
    ferry_grpc_reply reply = {0};
    return gather(&reply, route->encode_failure &&
                              route->encode_failure(exchange, &last_error, details, &reply));
}

void dialect_clear(ferry_grpc_exchange *exchange) {
    ferry_value_release(exchange->args);
    ferry_value_release(exchange->memo);
    ferry_value_release(exchange->sequence_id);
    *exchange = (ferry_grpc_exchange){0};
}
