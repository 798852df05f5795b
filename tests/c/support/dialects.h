// The gRPC dialects without the frontend: some methods, and protobuf written by hand.
#ifndef FERRY_TESTS_DIALECTS_H
#define FERRY_TESTS_DIALECTS_H

#include "frontend/grpc/dialect.h"
#include "support.h"

#define TENSORFLOW "/tensorflow.rpc.RpcService/"
#define INFERENCE "/inference.GRPCInferenceService/"
#define REFLECTION "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
#define POSTMAN "/postman.RPC/Call"

// Messages and fields are values of bytes, and each of these takes over what it is given.
#define MESSAGE(...) message_join(FERRY_TUPLE(__VA_ARGS__))
#define NESTED(number, ...) field_of(number, MESSAGE(__VA_ARGS__))
#define LITERAL(text) ferry_bytes_create(text, sizeof(text) - 1)
#define STRING(number, text) field_of(number, LITERAL(text))
#define RAW(number, type, ...)                                                                     \
    field_of(number, ferry_bytes_create((type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__})))
#define PACKED(number, ...) packed_field(number, SHAPE(__VA_ARGS__))
ferry_value *message_join(ferry_value *fields);
ferry_value *field_of(uint32_t number, ferry_value *bytes);
ferry_value *varint_field(uint32_t number, int64_t integer);
ferry_value *packed_field(uint32_t number, size_t count, const int64_t *integers);

// Sound requests, each of which has all of its dialect's kinds of message in it.
ferry_value *tensorflow_sample(void);
ferry_value *inference_sample(void);
ferry_value *postman_sample(void);

// Calls of "words": ["a", "", ""] from TensorFlow, and the rows ["a"] and ["bc"].
ferry_value *tensorflow_words(void);
ferry_value *inference_words(void);

// TensorFlow's shape field, an input of the inference protocol, and postman's array of int32.
#define AXES(...) tensorflow_shape(SHAPE(__VA_ARGS__))
ferry_value *tensorflow_shape(size_t rank, const int64_t *shape);
#define INPUT(name, type, ...) NESTED(5, STRING(1, name), STRING(2, type), __VA_ARGS__)
#define PARAMETER(key, value) NESTED(4, STRING(1, key), NESTED(2, value))
#define ARRAY(shape, ...) NESTED(1, varint_field(1, 3), shape, RAW(3, int32_t, __VA_ARGS__))

// They live as long as the process. With `x` for int32[2] and `rows` for int32[?, 2]:
//
//     any      no signature
//     nest     ({"b": x, "a": [x, None]}, str), and returns the same
//     stack    (x=x, text=bytes) under FERRY_COLLATE_STACK
//     concat   (rows=rows, scale=float32[]) under FERRY_COLLATE_CONCAT
//     keys     ({"in:0": x},), and returns x as "logits"
//     complex  ({7: complex64[]},)
//     words    (words=str[?],) under FERRY_COLLATE_STACK
//     items    (x=x,) under FERRY_COLLATE_STACK, and streams
//     steps    (x=x,) under FERRY_COLLATE_STACK, and has a state
ferry_methods *dialect_methods(void);

// Decodes `message`, which outlives the exchange. On FERRY_OK the caller owns `*out_reply`, which
// is NULL if there is a call to make. The limit is 1 GiB unless `exchange` has one.
ferry_status dialect_decode(const char *path, const ferry_value *message,
                            ferry_grpc_exchange *exchange, ferry_value **out_reply);

// The reply for a result, or NULL with `last_error`. It takes over `result`.
ferry_value *dialect_encode(const char *path, const ferry_grpc_exchange *exchange,
                            ferry_value *result);

// The reply for `last_error`, or NULL if that ends the stream.
ferry_value *dialect_encode_failure(const char *path, const ferry_grpc_exchange *exchange,
                                    const ferry_value *details);

void dialect_clear(ferry_grpc_exchange *exchange);

#endif
