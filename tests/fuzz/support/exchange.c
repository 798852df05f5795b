#include "exchange.h"

#include "value/codec.h"

#define LIMIT_BYTES (256 * KIB)

static void require_sound(const ferry_value *reply) {
    ferry_proto_reader reader = {.rest = {reply->data, reply->size}};
    for (ferry_proto_field field; ferry_proto_next(&reader, &field);) {
    }
    require(!reader.damage);
}

ferry_value *fuzz_exchange(const char *path, const uint8_t *bytes, size_t size_bytes,
                           ferry_value **out_reply) {
    // Over the fuzzer's own bytes, so that ASan sees a read of one more.
    ferry_value *message = ferry_bytes_view(bytes, size_bytes, NULL);
    ferry_grpc_exchange exchange = {.max_message_bytes = LIMIT_BYTES};
    ferry_value *args = NULL;
    if (dialect_decode(path, message, &exchange, out_reply) == FERRY_OK && exchange.args) {
        // Each node has paid for more than its head and its padding take.
        ferry_extent extent;
        require_ok(ferry_value_measure(exchange.args, &extent, NULL));
        require(exchange.method && extent.size_bytes <= 5 * LIMIT_BYTES);
        *out_reply = dialect_encode(path, &exchange, ferry_value_retain(exchange.args));
        args = *out_reply ? ferry_value_retain(exchange.args) : NULL;
    }
    if (!*out_reply) {
        require(last_error.code != FERRY_OK && last_error.message[0]);
        require_plain_text(last_error.message);
        *out_reply = dialect_encode_failure(path, &exchange, NULL);
    }
    if (*out_reply) {
        require_sound(*out_reply);
    }
    dialect_clear(&exchange);
    ferry_value_release(message);
    return args;
}

static void require_echo(const char *path, const ferry_value *reply, const ferry_value *args) {
    ferry_proto_writer out = {0};
    ferry_proto_put_string(&out, 1, "any");
    ferry_proto_reader reader = {.rest = {reply->data, reply->size}};
    for (ferry_proto_field field; ferry_proto_next(&reader, &field);) {
        ferry_proto_put_bytes(&out, 2, field.bytes.data, field.bytes.size_bytes);
    }
    ferry_value *second_reply;
    ferry_value *again = fuzz_exchange(path, out.data, out.size_bytes, &second_reply);
    require(ferry_value_equal(again, args) && ferry_value_equal(second_reply, reply));
    ferry_value_release(again);
    ferry_value_release(second_reply);
    free(out.data);
}

void fuzz_round_trip(const char *path, const uint8_t *bytes, size_t size_bytes) {
    ferry_value *reply;
    ferry_value *args = fuzz_exchange(path, bytes, size_bytes, &reply);
    ferry_proto_field name;
    ferry_proto_find((ferry_proto_span){bytes, size_bytes}, 1, FERRY_PROTO_BYTES, &name);
    if (args && ferry_proto_span_equal(name.bytes, ferry_proto_span_of("any"))) {
        require_echo(path, reply, args);
    }
    ferry_value_release(args);
    ferry_value_release(reply);
}

void save_message(ferry_value *message) {
    stream seed = {0};
    stream_add(&seed, message->data, message->size);
    seed_save(&seed);
    ferry_value_release(message);
}
