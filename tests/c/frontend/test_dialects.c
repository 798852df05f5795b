// The codecs of the gRPC dialects, on messages that stock clients would not write.
#include "dialects.h"

#define CALL TENSORFLOW "Call"
#define INFER INFERENCE "ModelInfer"
#define NONE ferry_none_create()
#define EMPTY ferry_tuple_create(0, NULL)
#define TYPED(dtype, type, shape, ...)                                                             \
    ferry_tensor_create(FERRY_DTYPE_##dtype, shape, (type[]){__VA_ARGS__})

// Of the last request.
static ferry_grpc_exchange exchange;
static const char *route;
static ferry_value *request;
static ferry_value *reply;

static int forget(void **state) {
    dialect_clear(&exchange);
    ferry_value_release(request);
    ferry_value_release(reply);
    request = reply = NULL;
    return 0;
}

static ferry_status ask_within(uint64_t limit_bytes, const char *path, ferry_value *message) {
    forget(NULL);
    route = path;
    request = message;
    exchange.max_message_bytes = limit_bytes;
    return dialect_decode(path, message, &exchange, &reply);
}

static ferry_status ask(const char *path, ferry_value *message) {
    return ask_within(0, path, message);
}

static const ferry_value *keep(ferry_value *bytes) {
    ferry_value_release(reply);
    return reply = bytes;
}

static const ferry_value *answer(ferry_value *result) {
    return keep(dialect_encode(route, &exchange, result));
}

#define assert_refused(status, text)                                                               \
    do {                                                                                           \
        assert_status(status, FERRY_INVALID_ARGUMENT);                                             \
        assert_mentions(text);                                                                     \
    } while (0)

// A call of "any" with one tensor, in TensorFlow's dialect and in postman's.
#define SEND(code, ...)                                                                            \
    ask(CALL, MESSAGE(STRING(1, "any"), NESTED(2, varint_field(1, code), __VA_ARGS__)))
#define POST(...) ask(POSTMAN, MESSAGE(STRING(1, "any"), NESTED(2, NESTED(2, __VA_ARGS__))))
#define assert_argument(status, expected)                                                          \
    do {                                                                                           \
        assert_ok(status);                                                                         \
        assert_value(exchange.args, FERRY_TUPLE(expected));                                        \
    } while (0)

static void test_tensorflow_nests_are_flat_with_keys_sorted(void **state) {
    assert_ok(ask(CALL, tensorflow_sample()));
    assert_value(exchange.args, FERRY_TUPLE(FERRY_MAP(TEXT("b"), VECTOR(3, 4), TEXT("a"),
                                                      FERRY_LIST(VECTOR(1, -2), NONE)),
                                            TEXT("h\xc3\xa9")));
    assert_value(answer(ferry_value_retain(exchange.args)),
                 MESSAGE(NESTED(1, varint_field(1, 3), AXES(2), RAW(4, int32_t, 1, -2)),
                         NESTED(1, varint_field(1, 3), AXES(2), RAW(4, int32_t, 3, 4)),
                         NESTED(1, varint_field(1, 7), STRING(2, ""), STRING(8, "h\xc3\xa9"))));
    assert_refused(ask(CALL, STRING(1, "nest")), "takes 3 tensors, not 0");
    assert_refused(ask(CALL, STRING(1, "nets")), "nets is not registered.");
}

static void test_tensorflow_numbers_may_be_packed_or_not(void **state) {
    assert_argument(SEND(3, AXES(4), varint_field(7, -1), PACKED(7, 2, 3), varint_field(7, 4)),
                    VECTOR(-1, 2, 3, 4));
    assert_argument(SEND(1, AXES(2), LITERAL("\x2d\0\0\x80\x3f"), RAW(5, float, 2)),
                    TYPED(FLOAT32, float, SHAPE(2), 1, 2));
    assert_argument(SEND(10, AXES(2), PACKED(11, 256, 0)), TYPED(BOOL, uint8_t, SHAPE(2), 1, 0));
    assert_argument(SEND(6, AXES(2), PACKED(7, -128, 127)),
                    TYPED(INT8, int8_t, SHAPE(2), -128, 127));
}

static void test_tensorflow_repeats_the_last_element_of_a_short_field(void **state) {
    assert_argument(SEND(3, AXES(7), PACKED(7, 1, 2)), VECTOR(1, 2, 2, 2, 2, 2, 2));
    assert_argument(SEND(3, AXES(3)), VECTOR(0, 0, 0));
    assert_argument(SEND(8, AXES(2), RAW(9, float, 1, 2)),
                    TYPED(COMPLEX64, float, SHAPE(2), 1, 2, 1, 2));
    assert_argument(SEND(7, AXES(1, 3), STRING(8, "a"), STRING(8, "b")),
                    FERRY_LIST(FERRY_LIST(LITERAL("a"), LITERAL("b"), LITERAL("b"))));
}

static void test_tensorflow_refuses_tensors_that_disagree_with_themselves(void **state) {
    assert_refused(SEND(3, AXES(1), PACKED(7, 1, 2)), "int32[1] needs 4 bytes, but has 8");
    assert_refused(SEND(3, AXES(2), RAW(4, int32_t, 1)), "int32[2] needs 8 bytes, but has 4");
    assert_refused(SEND(8, AXES(2), RAW(9, float, 1)), "needs 16 bytes, but has 4");
    assert_refused(SEND(7, STRING(8, "a"), STRING(8, "b")), "needs 1 elements, but has 2");
    assert_refused(SEND(1, STRING(5, "abc")), "cut off");
    assert_refused(SEND(4, PACKED(7, 256)), "256 does not fit a tensor of uint8");
    assert_refused(SEND(6, PACKED(7, -129)), "-129 does not fit a tensor of int8");
    assert_refused(SEND(3, AXES(-1)), "no tensor can have the shape [-1]");
    assert_refused(SEND(3, AXES(1LL << 40, 1LL << 40)), "no tensor can have the shape");
    assert_refused(SEND(3, NESTED(2, varint_field(3, 1))), "rank must be known");
    assert_refused(SEND(3, tensorflow_shape(33, (int64_t[33]){0})), "at most 32");
    assert_refused(SEND(20, AXES(1)), "dtype 20 is not supported");
}

#define SEND_WORDS(...) MESSAGE(STRING(1, "words"), NESTED(2, varint_field(1, 7), __VA_ARGS__))

static void test_strings_become_a_text_tensor_where_a_spec_asks_for_one(void **state) {
    assert_argument(ask(CALL, tensorflow_words()), STRINGS(SHAPE(3), "a", "", ""));
    assert_value(answer(STRINGS(SHAPE(2), "a", "")),
                 NESTED(1, varint_field(1, 7), AXES(2), STRING(8, "a"), STRING(8, "")));
    assert_argument(ask(CALL, SEND_WORDS(AXES(2))), STRINGS(SHAPE(2), "", ""));
    assert_refused(ask(CALL, SEND_WORDS(AXES(1), STRING(8, "\xff"))), "not UTF-8");
    assert_status(ask(CALL, SEND_WORDS(AXES(1000000000))), FERRY_RESOURCE_EXHAUSTED);
    assert_status(ask_within(MIB, CALL,
                             SEND_WORDS(AXES(1000), field_of(8, ferry_bytes_create(
                                                                    (char[2 *KIB]){0}, 2 * KIB)))),
                  FERRY_RESOURCE_EXHAUSTED);
    assert_ok(ask(INFER, inference_words()));
    assert_value(exchange.args, FERRY_LIST(FERRY_TUPLE(STRINGS(SHAPE(1), "a")),
                                           FERRY_TUPLE(STRINGS(SHAPE(1), "bc"))));
    const ferry_value *bytes = answer(ferry_value_retain(exchange.args));
    static const char raw[] = "\1\0\0\0a\2\0\0\0bc";
    assert_non_null(memmem(bytes->data, bytes->size, raw, sizeof raw - 1));
}

static void test_8_bit_floats_travel_where_a_dialect_has_them(void **state) {
    assert_argument(SEND(25, AXES(3), STRING(18, "\x38\xb8")),
                    TYPED(FLOAT8_E4M3FN, uint8_t, SHAPE(3), 0x38, 0xb8, 0xb8));
    assert_refused(SEND(0, AXES(1)), "dtype 0 is not supported");
    assert_argument(POST(NESTED(1, varint_field(1, 23), PACKED(2, 1), STRING(3, "\x3c"))),
                    TYPED(FLOAT8_E5M2, uint8_t, SHAPE(1), 0x3c));
}

static void test_a_result_that_a_dialect_cannot_carry_is_named(void **state) {
    const char *paths[] = {CALL, INFER, POSTMAN};
    ferry_value *requests[] = {tensorflow_words(), inference_words(), postman_sample()};
    for (size_t index = 0; index < LENGTH(paths); index++) {
        assert_ok(ask(paths[index], requests[index]));
        ferry_value *wide = ferry_wide_int_create((ferry_wide_int){{0, 1}, false});
        assert_null(answer(FERRY_LIST(wide, NONE)));
        assert_mentions("is an int of over 64 bits, which");
        assert_null(answer(FERRY_LIST(TYPED(FLOAT8_E3M4, uint8_t, SHAPE(1), 0), NONE)));
        assert_mentions("is float8_e3m4[1], which");
    }
    assert_null(answer(STRINGS(SHAPE(1), "a")));
    assert_mentions("result is str[1], which postman cannot carry");
}

static void test_a_tiny_message_cannot_describe_a_huge_value(void **state) {
    assert_status(SEND(1, AXES(100000000)), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("send the elements");
    assert_status(SEND(7, AXES(1000, 1000, 1000)), FERRY_RESOURCE_EXHAUSTED);
    assert_status(SEND(7, AXES(1000, 1000, 1000, 0)), FERRY_RESOURCE_EXHAUSTED);
    assert_status(SEND(7, AXES(100000), field_of(8, ferry_bytes_create((char[1000]){0}, 1000))),
                  FERRY_RESOURCE_EXHAUSTED);
    assert_refused(SEND(7, AXES(1LL << 40)), "limit of 1048576 leaves");
    assert_status(
        ask_within(1000, CALL, MESSAGE(STRING(1, "any"), NESTED(2, varint_field(1, 1), AXES(300)))),
        FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("max_message_bytes");
    assert_refused(POST(ARRAY(PACKED(2, 1LL << 40), 1)), "but has 4");
    assert_refused(
        ask(INFER, MESSAGE(STRING(1, "concat"), INPUT("rows", "INT32", PACKED(3, 1LL << 40, 2)))),
        "but has 0");
}

static void test_scalars_reach_a_method_that_joins_rows_as_numbers(void **state) {
    assert_ok(ask(CALL, MESSAGE(STRING(1, "concat"), NESTED(2, varint_field(1, 3), AXES(1, 2)),
                                NESTED(2, varint_field(1, 1), RAW(5, float, 0.5F)))));
    assert_value(exchange.args, FERRY_TUPLE(TENSOR(SHAPE(1, 2), 0, 0), ferry_float_create(0.5)));
}

static void test_large_tensors_arrive_aligned_wherever_they_lie(void **state) {
    static const int32_t elements[4096] = {[4095] = 7};
    size_t views = 0;
    for (size_t padding = 0; padding < 4; padding++) {
        assert_ok(SEND(3, AXES(4096), field_of(99, ferry_bytes_create("...", padding)),
                       field_of(4, ferry_bytes_create(elements, sizeof elements))));
        const ferry_value *tensor = exchange.args->items[0];
        assert_int_equal((uintptr_t)tensor->data % 4, 0);
        assert_value(tensor, ferry_tensor_create(FERRY_DTYPE_INT32, SHAPE(4096), elements));
        views += tensor->buffer == request->buffer;
    }
    assert_int_equal(views, 1);
}

static void test_inference_rows_become_calls_and_are_joined_again(void **state) {
    assert_ok(ask(INFER, inference_sample()));
    assert_value(exchange.args, FERRY_LIST(FERRY_TUPLE(VECTOR(1, 2), LITERAL("p")),
                                           FERRY_TUPLE(VECTOR(3, 4), LITERAL(""))));
    assert_value(answer(ferry_value_retain(exchange.args)),
                 MESSAGE(STRING(1, "stack"), STRING(2, "1"), STRING(3, "id"),
                         INPUT("OUTPUT1", "BYTES", PACKED(3, 2)), STRING(6, "\1\0\0\0p\0\0\0\0"),
                         INPUT("OUTPUT0", "INT32", PACKED(3, 2, 2)), RAW(6, int32_t, 1, 2, 3, 4)));
    assert_null(
        answer(FERRY_LIST(FERRY_TUPLE(VECTOR(1), INT(0)), FERRY_TUPLE(VECTOR(1, 2), INT(0)))));
    assert_mentions("\"OUTPUT0\" is INT32[1] for row 0, but INT32[2] for row 1");
}

#define ONE_PAIR INPUT("x", "INT32", PACKED(3, 2)), RAW(7, int32_t, 1, 2)
#define TRUE_PARAMETER(key) PARAMETER(key, varint_field(1, 1))

static void test_inference_knows_a_steps_sequence_even_if_it_fails(void **state) {
    assert_ok(ask(INFER, MESSAGE(STRING(1, "steps"), ONE_PAIR, TRUE_PARAMETER("sequence_end"),
                                 PARAMETER("sequence_id", varint_field(5, 9)))));
    assert_int_equal(ferry_int_get(exchange.sequence_id), 9);
    assert_true(exchange.ends_sequence && !exchange.starts_sequence);
    assert_status(ask(INFER, MESSAGE(STRING(1, "steps"), ONE_PAIR,
                                     PARAMETER("sequence_start", STRING(3, "yes")),
                                     PARAMETER("sequence_id", varint_field(2, 4)))),
                  FERRY_INVALID_ARGUMENT);
    assert_int_equal(ferry_int_get(exchange.sequence_id), 4);
    assert_status(ask(INFER, MESSAGE(STRING(1, "steps"), ONE_PAIR, TRUE_PARAMETER("sequence_id"))),
                  FERRY_INVALID_ARGUMENT);
    assert_status(
        ask(INFER, MESSAGE(STRING(1, "steps"), ONE_PAIR, PARAMETER("sequence_id", STRING(3, "")))),
        FERRY_FAILED_PRECONDITION);
}

static void test_inference_streams_one_row(void **state) {
    const char *path = INFERENCE "ModelStreamInfer";
    assert_ok(ask(path, MESSAGE(STRING(1, "items"), ONE_PAIR,
                                TRUE_PARAMETER("triton_enable_empty_final_response"))));
    assert_true(exchange.wants_end);
    assert_status(ask(path, MESSAGE(STRING(1, "items"), INPUT("x", "INT32", PACKED(3, 2, 2)),
                                    RAW(7, int32_t, 1, 2, 3, 4))),
                  FERRY_INVALID_ARGUMENT);
}

static void test_inference_names_the_leaves_of_nests(void **state) {
    assert_ok(
        ask(INFER, MESSAGE(STRING(1, "nest"), INPUT("INPUT1", "BYTES", NESTED(5, STRING(8, "s"))),
                           INPUT("obs.a.0", "INT32", PACKED(3, 2), NESTED(5, PACKED(2, 1, 2))),
                           INPUT("obs.b", "INT32", PACKED(3, 2), NESTED(5, PACKED(2, 3, 4))))));
    assert_value(exchange.args, FERRY_TUPLE(FERRY_MAP(TEXT("b"), VECTOR(3, 4), TEXT("a"),
                                                      FERRY_LIST(VECTOR(1, 2), NONE)),
                                            TEXT("s")));
    assert_ok(ask(INFERENCE "ModelMetadata", STRING(1, "keys")));
    assert_value(reply, MESSAGE(STRING(1, "keys"), STRING(2, "1"), STRING(3, "tensorferry"),
                                NESTED(4, STRING(1, "in:0"), STRING(2, "INT32"), PACKED(3, 2)),
                                INPUT("logits", "INT32", PACKED(3, 2))));
}

static ferry_value *with_two_paths(const char *key) {
    return FERRY_MAP(TEXT(key), VECTOR(1), TEXT("z"), VECTOR(2), TEXT("a"),
                     FERRY_MAP(TEXT("b"), VECTOR(3)));
}

static void test_inference_refuses_two_outputs_of_one_name(void **state) {
    assert_ok(ask(INFER, MESSAGE(STRING(1, "stack"), INPUT("x", "INT32", PACKED(3, 1, 2)),
                                 INPUT("text", "BYTES", PACKED(3, 1)), RAW(7, int32_t, 1, 2),
                                 STRING(7, "\0\0\0\0"))));
    assert_non_null(answer(with_two_paths("a.c")));
    assert_null(answer(with_two_paths("a.b")));
    assert_mentions("two outputs have the name \"a.b\"");
    assert_null(answer(FERRY_MAP(INT(7), VECTOR(1), TEXT("7"), VECTOR(2))));
    assert_mentions("two outputs have the name \"7\"");
}

#define STACK(...) ask(INFER, MESSAGE(STRING(1, "stack"), __VA_ARGS__))
#define X(rows) INPUT("x", "INT32", PACKED(3, rows, 2))
#define TEXTS(rows) INPUT("text", "BYTES", PACKED(3, rows))
#define PAIR RAW(7, int32_t, 1, 2)

static void test_inference_refuses_inputs_that_do_not_fit(void **state) {
    assert_refused(STACK(X(1), PAIR), "the input \"text\" is missing");
    assert_refused(STACK(X(1), X(1), PAIR, PAIR), "\"x\" is given twice");
    assert_refused(STACK(INPUT("y", "INT32", PACKED(3, 2))),
                   "no input \"y\"; it has \"x\", \"text\"");
    assert_refused(STACK(INPUT("x", "FP8", PACKED(3, 1, 2))),
                   "must be INT32[-1, 2], not FP8[1, 2]");
    assert_refused(STACK(X(1), TEXTS(2), PAIR), "\"text\" must be BYTES[1], not BYTES[2]");
    assert_refused(STACK(X(2), PAIR), "needs 16 bytes, but has 8");
    assert_refused(STACK(X(-1), PAIR), "no tensor can have the shape [-1, 2]");
    assert_refused(STACK(X(0), TEXTS(0)), "0 rows");
    assert_refused(STACK(X(1), TEXTS(1), PAIR, STRING(7, "\xff\xff\xff\xff")), "cut off");
    assert_refused(STACK(X(1), TEXTS(1), PAIR), "needs 1 elements, but has 0");
    assert_refused(STACK(X(1), TEXTS(1), PAIR, STRING(7, "\0\0\0\0"), PAIR), "cannot have 3");
    assert_refused(STACK(INPUT("x", "INT32", PACKED(3, 2), NESTED(5, PACKED(2, 1, 2))), PAIR),
                   "has contents beside");
    assert_status(ask(INFER, STRING(1, "complex")), FERRY_FAILED_PRECONDITION);
    assert_mentions("args[0][7] is complex64[]");
}

static void test_postman_maps_arrive_sorted_and_the_last_of_equal_keys_counts(void **state) {
    assert_ok(ask(POSTMAN, postman_sample()));
    assert_value(exchange.args, FERRY_TUPLE(VECTOR(1, 2), EMPTY,
                                            FERRY_MAP(TEXT("a"), EMPTY, TEXT("b"),
                                                      ferry_tensor_create(FERRY_DTYPE_INT32, 0,
                                                                          NULL, &(int){3}))));
    assert_argument(POST(NESTED(3, STRING(1, "k")), STRING(2, "ignored"),
                         NESTED(3, STRING(1, "k"), NESTED(2, ARRAY(PACKED(2, 1), 5)))),
                    FERRY_MAP(TEXT("k"), VECTOR(5)));
    assert_argument(POST(NESTED(3, STRING(1, "k")), ARRAY(PACKED(2, 1), 5)), VECTOR(5));
    assert_refused(POST(NESTED(3, STRING(1, "\xff"))), "not UTF-8");
    assert_refused(POST(NESTED(1, varint_field(1, 12))), "scalar type 12 is not supported");
}

static void test_postman_nests_have_a_limit_of_depth(void **state) {
    ferry_value *nest = LITERAL("");
    for (int depth = 1; depth <= 5000; depth++) {
        if (depth == FERRY_MAX_DEPTH) {
            assert_ok(POST(ferry_value_retain(nest)));
        } else if (depth == FERRY_MAX_DEPTH + 1 || depth == 5000) {
            assert_refused(POST(ferry_value_retain(nest)), "deeper than the limit of 64");
        }
        nest = field_of(2, nest);
    }
    ferry_value_release(nest);
}

static const ferry_value *fail_with(const char *type, const char *message) {
    ferry_value *details = FERRY_MAP(TEXT("type"), TEXT(type), TEXT("message"), TEXT(message));
    ferry_fail(&last_error, FERRY_UNKNOWN, "a line");
    keep(dialect_encode_failure(POSTMAN, &exchange, details));
    ferry_value_release(details);
    return reply;
}

static void test_postman_errors_are_replies_that_name_a_type(void **state) {
    assert_ok(ask(POSTMAN, STRING(1, "any")));
    assert_value(fail_with("KeyError", "a\n\x1b[2J\xc2\x9b"),
                 NESTED(2, STRING(1, "KeyError: a\n\\x1b[2J\\x9b")));
    assert_value(fail_with("SystemExit", "3"), NESTED(2, STRING(1, "RuntimeError: SystemExit: 3")));
    assert_null(answer(FERRY_LIST(TEXT("no"))));
    assert_value(
        keep(dialect_encode_failure(POSTMAN, &exchange, NULL)),
        NESTED(2, STRING(1, "ValueError: result[0] is a string, which postman cannot carry")));
    assert_refused(ask(POSTMAN, LITERAL("\x0a\x7f")), "malformed CallRequest");
    assert_null(dialect_encode_failure(POSTMAN, &exchange, NULL));
}

static void test_a_message_that_is_cut_inside_a_field_is_malformed(void **state) {
    const char *paths[] = {CALL, INFER, POSTMAN};
    ferry_value *samples[] = {tensorflow_sample(), inference_sample(), postman_sample()};
    for (size_t index = 0; index < LENGTH(paths); index++) {
        const ferry_value *sample = samples[index];
        ferry_proto_reader reader = {.rest = {sample->data, sample->size}};
        for (ferry_proto_field field; ferry_proto_next(&reader, &field);) {
            for (size_t kept = 1; kept < field.whole.size_bytes; kept++) {
                size_t size_bytes = (size_t)(field.whole.data - sample->data) + kept;
                assert_refused(ask(paths[index], ferry_bytes_create(sample->data, size_bytes)),
                               "malformed");
            }
        }
        ferry_value_release(samples[index]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_tensorflow_nests_are_flat_with_keys_sorted),
        cmocka_unit_test(test_tensorflow_numbers_may_be_packed_or_not),
        cmocka_unit_test(test_tensorflow_repeats_the_last_element_of_a_short_field),
        cmocka_unit_test(test_tensorflow_refuses_tensors_that_disagree_with_themselves),
        cmocka_unit_test(test_strings_become_a_text_tensor_where_a_spec_asks_for_one),
        cmocka_unit_test(test_8_bit_floats_travel_where_a_dialect_has_them),
        cmocka_unit_test(test_a_result_that_a_dialect_cannot_carry_is_named),
        cmocka_unit_test(test_a_tiny_message_cannot_describe_a_huge_value),
        cmocka_unit_test(test_scalars_reach_a_method_that_joins_rows_as_numbers),
        cmocka_unit_test(test_large_tensors_arrive_aligned_wherever_they_lie),
        cmocka_unit_test(test_inference_rows_become_calls_and_are_joined_again),
        cmocka_unit_test(test_inference_knows_a_steps_sequence_even_if_it_fails),
        cmocka_unit_test(test_inference_streams_one_row),
        cmocka_unit_test(test_inference_names_the_leaves_of_nests),
        cmocka_unit_test(test_inference_refuses_two_outputs_of_one_name),
        cmocka_unit_test(test_inference_refuses_inputs_that_do_not_fit),
        cmocka_unit_test(test_postman_maps_arrive_sorted_and_the_last_of_equal_keys_counts),
        cmocka_unit_test(test_postman_nests_have_a_limit_of_depth),
        cmocka_unit_test(test_postman_errors_are_replies_that_name_a_type),
        cmocka_unit_test(test_a_message_that_is_cut_inside_a_field_is_malformed),
    };
    return cmocka_run_group_tests(tests, NULL, forget);
}
