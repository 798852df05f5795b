// Values as bytes, and bytes that are not values.
#include "random.h"
#include "support.h"
#include "value/codec.h"

#define BYTES(...) ((const uint8_t[]){__VA_ARGS__}), sizeof((const uint8_t[]){__VA_ARGS__})
#define U32(low) low, 0, 0, 0
#define U64(low) low, 0, 0, 0, 0, 0, 0, 0
#define ONES 255, 255, 255, 255

typedef struct encoding {
    uint8_t *bytes;
    size_t size_bytes;
} encoding;

static encoding encode(const ferry_value *value) {
    ferry_extent extent;
    assert_ok(ferry_value_measure(value, &extent, &last_error));
    encoding result = {malloc(extent.size_bytes), extent.size_bytes};
    assert_non_null(result.bytes);
    ferry_value_encode(value, result.bytes, NULL);
    return result;
}

// Decodes from memory of exactly the right size, so that ASan sees any read past the end.
static ferry_status decode(const uint8_t *bytes, size_t size_bytes, ferry_value **out_value) {
    uint8_t *exact = malloc(size_bytes + 1);
    assert_non_null(exact);
    memcpy(exact + 1, bytes, size_bytes);
    ferry_value *value = NULL;
    ferry_status status = ferry_value_decode(exact + 1, size_bytes, NULL, &value, &last_error);
    free(exact);
    assert_int_equal(value != NULL, status == FERRY_OK);
    if (out_value) {
        *out_value = value;
    } else {
        ferry_value_release(value);
    }
    return status;
}

static void assert_round_trip(const ferry_value *value) {
    encoding encoded = encode(value);
    ferry_value *decoded = NULL;
    ferry_status status = decode(encoded.bytes, encoded.size_bytes, &decoded);
    free(encoded.bytes);
    assert_ok(status);
    assert_value(value, decoded);
}

#define assert_refused(bytes, text)                                                                \
    do {                                                                                           \
        assert_status(decode(bytes, NULL), FERRY_INVALID_ARGUMENT);                                \
        assert_mentions(text);                                                                     \
    } while (0)

static void test_wire_format_does_not_drift(void **state) {
    ferry_value *value = FERRY_TUPLE(ferry_none_create(), ferry_bool_create(true),
                                     FERRY_MAP(TEXT("k"), INT(5)), FERRY_LIST(VECTOR(7)));
    // clang-format off
    const uint8_t expected[] = {
        9, U32(4),
        0,
        1, 1,
        10, U32(1), 4, U64(1), 'k', 2, U64(5),
        8, U32(1), 6, 3, 1, U64(1), U32(7),
    };
    // clang-format on
    encoding encoded = encode(value);
    assert_int_equal(encoded.size_bytes, sizeof expected);
    assert_memory_equal(encoded.bytes, expected, sizeof expected);
    free(encoded.bytes);
    ferry_value_release(value);
}

static void test_any_value_survives_encoding(void **state) {
    for (uint64_t seed = 0; seed < 2000; seed++) {
        ferry_value *value = random_value(&(uint64_t){seed}, 4, seed % 10 ? 4 : 30);
        assert_round_trip(value);
        ferry_value_release(value);
    }
}

static void test_spans_fill_the_gaps_of_an_encoding(void **state) {
    ferry_value *value = FERRY_LIST(random_block(1, FERRY_MIN_SPAN_BYTES + 1), TEXT("between"),
                                    random_block(2, FERRY_MIN_SPAN_BYTES - 1),
                                    random_block(3, FERRY_MIN_SPAN_BYTES), INT(1));
    encoding whole = encode(value);
    ferry_extent extent;
    assert_ok(ferry_value_measure(value, &extent, &last_error));
    assert_int_equal(extent.span_count, 2);
    size_t rest_bytes = extent.size_bytes - extent.span_bytes;
    uint8_t *rest = malloc(rest_bytes);
    ferry_span spans[2];
    ferry_value_encode(value, rest, spans);

    size_t done = 0;
    const uint8_t *expected = whole.bytes;
    for (size_t i = 0; i < LENGTH(spans); i++) {
        assert_memory_equal(rest + done, expected, spans[i].offset - done);
        expected += spans[i].offset - done;
        assert_memory_equal(spans[i].data, expected, spans[i].size_bytes);
        expected += spans[i].size_bytes;
        done = spans[i].offset;
    }
    assert_memory_equal(rest + done, expected, rest_bytes - done);
    free(rest);
    free(whole.bytes);
    ferry_value_release(value);
}

static void test_large_leaves_are_aligned_views_that_keep_their_buffer(void **state) {
    ferry_value *value = FERRY_LIST(random_block(1, 3), random_block(2, MIB));
    encoding encoded = encode(value);
    ferry_buffer *buffer = ferry_buffer_create(encoded.size_bytes);
    assert_non_null(buffer);
    memcpy(buffer->data, encoded.bytes, encoded.size_bytes);
    free(encoded.bytes);
    ferry_value *decoded = NULL;
    assert_ok(ferry_value_decode(buffer->data, encoded.size_bytes, buffer, &decoded, &last_error));

    uintptr_t start = (uintptr_t)buffer->data;
    uintptr_t small = (uintptr_t)ferry_tensor_data(ferry_value_item(decoded, 0));
    uintptr_t large = (uintptr_t)ferry_tensor_data(ferry_value_item(decoded, 1));
    assert_not_in_range(small, start, start + encoded.size_bytes);
    assert_in_range(large, start, start + encoded.size_bytes);
    assert_int_equal(large % FERRY_BUFFER_ALIGNMENT, 0);
    ferry_buffer_release(buffer);
    assert_value(decoded, value);
    ferry_value_release(decoded);
}

static void test_every_truncation_is_an_error(void **state) {
    for (uint64_t seed = 0; seed < 150; seed++) {
        ferry_value *value = seed ? random_value(&(uint64_t){seed}, 3, 3)
                                  : FERRY_LIST(INT(1), random_block(0, FERRY_MIN_ALIGNED_BYTES));
        encoding encoded = encode(value);
        for (size_t size_bytes = 0; size_bytes < encoded.size_bytes; size_bytes++) {
            assert_status(decode(encoded.bytes, size_bytes, NULL), FERRY_INVALID_ARGUMENT);
        }
        free(encoded.bytes);
        ferry_value_release(value);
    }
}

static void test_corruption_gives_an_error_or_a_sound_value(void **state) {
    const uint8_t edges[] = {0, 1, FERRY_KIND_TENSOR, FERRY_KIND_MAP, 0x7f, 0x80, 0xff};
    int refused = 0;
    int accepted = 0;
    for (uint64_t round = 0; round < 20000; round++) {
        uint64_t seed = round;
        ferry_value *value = random_value(&seed, 3, 2);
        encoding encoded = encode(value);
        ferry_value_release(value);
        for (size_t changes = 1 + random_below(&seed, 3); changes > 0; changes--) {
            encoded.bytes[random_below(&seed, encoded.size_bytes)] =
                round % 2 ? edges[random_below(&seed, sizeof edges)] : (uint8_t)random_next(&seed);
        }
        ferry_status status = decode(encoded.bytes, encoded.size_bytes, &value);
        free(encoded.bytes);
        if (status == FERRY_OK) {
            assert_round_trip(value);
            ferry_value_release(value);
            accepted++;
        } else {
            assert_status(status, FERRY_INVALID_ARGUMENT);
            refused++;
        }
    }
    assert_true(refused > 1000 && accepted > 1000);
}

static void test_malformed_fields_are_named(void **state) {
    assert_refused(BYTES(99), "kind 99");
    assert_refused(BYTES(FERRY_KIND_NONE, 0), "left over");
    assert_refused(BYTES(FERRY_KIND_TENSOR, FERRY_DTYPE_COUNT, 0), "dtype");
    assert_refused(BYTES(FERRY_KIND_TENSOR, FERRY_DTYPE_INT8, 1, ONES, ONES), "shape");
    assert_refused(BYTES(FERRY_KIND_TENSOR, FERRY_DTYPE_INT64, 1, 0, 0, 0, 0, 0, 0, 0, 32),
                   "shape");
    assert_refused(BYTES(FERRY_KIND_BYTES, ONES, ONES), "ends");
    assert_refused(BYTES(FERRY_KIND_LIST, ONES), "count");
    // Each count fits what follows it, but not all of them together.
    assert_refused(BYTES(FERRY_KIND_LIST, U32(18), FERRY_KIND_LIST, U32(16), U64(0), U64(0)),
                   "count");
    assert_refused(BYTES(FERRY_KIND_MAP, U32(1), FERRY_KIND_NONE, FERRY_KIND_NONE), "key");
    assert_refused(BYTES(FERRY_KIND_STRING, U64(1), 0x80), "UTF-8");
    assert_refused(BYTES(FERRY_KIND_STRING, U64(2), 0xc0, 0x80), "UTF-8");
    assert_refused(BYTES(FERRY_KIND_STRING, U64(2), 0xe2, 0x98), "UTF-8");
}

#define MARKED(kind) (FERRY_KIND_##kind | FERRY_KIND_MARK)
#define TEXT_OF_TWO(size) FERRY_KIND_TENSOR, FERRY_DTYPE_STRING, 1, U64(2), U64(size)
#define NAMED(size) MARKED(SPEC), FERRY_DTYPE_INT8, 1, ONES, ONES, U64(size)

static void test_text_tensors_names_and_marks_are_checked(void **state) {
    assert_ok(decode(BYTES(TEXT_OF_TWO(18), U64(0), U64(2), 0xc3, 0xa9), NULL));
    assert_refused(BYTES(TEXT_OF_TWO(18), U64(1), U64(2), 0xc3, 0xa9), "text tensor");
    assert_refused(BYTES(TEXT_OF_TWO(18), U64(2), U64(1), 'a', 'b'), "text tensor");
    assert_refused(BYTES(TEXT_OF_TWO(18), U64(1), U64(3), 'a', 'b'), "text tensor");
    assert_refused(BYTES(TEXT_OF_TWO(18), U64(1), U64(1), 'a', 'b'), "text tensor");
    assert_refused(BYTES(TEXT_OF_TWO(8), U64(0)), "text tensor");
    assert_ok(decode(BYTES(NAMED(2), 'n', 0), NULL));
    assert_refused(BYTES(NAMED(0)), "names");
    assert_refused(BYTES(NAMED(1), 0), "names");
    assert_refused(BYTES(NAMED(1), 'n'), "names");
    assert_refused(BYTES(NAMED(3), 'n', 0, 0), "names");
    assert_refused(BYTES(NAMED(2), 0xff, 0), "names");
    assert_refused(BYTES(MARKED(SPEC), FERRY_DTYPE_INT8, 1, U64(3), U64(2), 'n', 0), "names");
    assert_refused(BYTES(MARKED(TENSOR), FERRY_DTYPE_INT8, 1, U64(1), 0), "a scalar of rank 1");
    assert_refused(BYTES(MARKED(LIST), U32(0)), "unknown kind");
    assert_refused(BYTES(MARKED(MAP), U32(0)), "ends");
    assert_refused(BYTES(FERRY_KIND_WIDE_INT, U64(1), U64(0), U64(0), U64(0), 0), "wide int");
}

static void test_metadata_counts_as_nesting(void **state) {
    uint8_t bytes[5 * (FERRY_MAX_ENCODED_DEPTH + 1) + 1] = {0};
    for (size_t level = 0; level <= FERRY_MAX_ENCODED_DEPTH; level++) {
        bytes[5 * level] = MARKED(MAP);
    }
    assert_ok(decode(bytes + 5, sizeof bytes - 5, NULL));
    assert_status(decode(bytes, sizeof bytes, NULL), FERRY_INVALID_ARGUMENT);
    assert_mentions("nesting");
}

static void test_rank_is_limited(void **state) {
    uint8_t bytes[3 + 8 * (FERRY_MAX_RANK + 1)] = {FERRY_KIND_TENSOR, 0, FERRY_MAX_RANK};
    assert_ok(decode(bytes, sizeof bytes - 8, NULL));
    bytes[2]++;
    assert_status(decode(bytes, sizeof bytes, NULL), FERRY_INVALID_ARGUMENT);
    assert_mentions("32");
}

static ferry_status decode_nested_lists(size_t depth) {
    uint8_t *bytes = calloc(5 * depth + 1, 1);
    assert_non_null(bytes);
    for (size_t i = 0; i < depth; i++) {
        memcpy(bytes + 5 * i, BYTES(FERRY_KIND_LIST, U32(1)));
    }
    ferry_status status = decode(bytes, 5 * depth + 1, NULL);
    free(bytes);
    return status;
}

static void test_depth_is_limited_both_ways(void **state) {
    ferry_value *value = nested_lists_create(FERRY_MAX_ENCODED_DEPTH);
    assert_round_trip(value);
    value = FERRY_LIST(value);
    assert_status(ferry_value_measure(value, &(ferry_extent){0}, &last_error),
                  FERRY_INVALID_ARGUMENT);
    ferry_value_release(value);

    assert_ok(decode_nested_lists(FERRY_MAX_ENCODED_DEPTH));
    assert_status(decode_nested_lists(FERRY_MAX_ENCODED_DEPTH + 1), FERRY_INVALID_ARGUMENT);
    assert_status(decode_nested_lists(1000000), FERRY_INVALID_ARGUMENT);
    assert_mentions("64");
}

static ferry_status decode_nones(uint32_t count, ferry_value **out_list) {
    uint8_t *bytes = calloc(5 + (size_t)count, 1);
    assert_non_null(bytes);
    bytes[0] = FERRY_KIND_LIST;
    memcpy(bytes + 1, &count, sizeof count);
    ferry_status status = decode(bytes, 5 + (size_t)count, out_list);
    free(bytes);
    return status;
}

static void test_leaves_are_limited_both_ways(void **state) {
    assert_status(decode_nones(FERRY_MAX_LEAVES + 1, NULL), FERRY_INVALID_ARGUMENT);
    assert_mentions("1048576");

    ferry_value *value = NULL;
    assert_ok(decode_nones(FERRY_MAX_LEAVES, &value));
    assert_ok(ferry_value_measure(value, &(ferry_extent){0}, &last_error));
    value = FERRY_LIST(value, INT(1));
    assert_status(ferry_value_measure(value, &(ferry_extent){0}, &last_error),
                  FERRY_INVALID_ARGUMENT);
    ferry_value_release(value);
}

static void test_large_buffers_begin_half_way_through_a_page(void **state) {
    const size_t sizes[] = {64 * KIB, 64 * KIB + 1, MIB, 5 * MIB};
    for (size_t index = 0; index < LENGTH(sizes); index++) {
        ferry_buffer *buffer = ferry_buffer_create(sizes[index]);
        assert_non_null(buffer);
        assert_int_equal((uintptr_t)buffer->data % 4096, 2048);
        memset(buffer->data, 1, sizes[index]); // ASan checks that the end is still inside.
        ferry_buffer_release(buffer);
    }
}

static void test_leaves_that_pass_the_caches_by_arrive_whole(void **state) {
    ferry_value *items[4];
    for (size_t index = 0; index < LENGTH(items); index++) {
        size_t size_bytes = (index == 0 ? 9 * MIB : 64 * KIB) + 7 * index;
        items[index] = ferry_tensor_create(FERRY_DTYPE_UINT8, SHAPE((int64_t)size_bytes), NULL);
        uint8_t *data = ferry_tensor_data(items[index]);
        for (size_t place = 0; place < size_bytes; place++) {
            data[place] = (uint8_t)(place % 251 + index);
        }
    }
    ferry_value *value = ferry_list_create(LENGTH(items), items);
    encoding encoded = encode(value);
    ferry_value *decoded;
    assert_ok(decode(encoded.bytes, encoded.size_bytes, &decoded));
    assert_value(decoded, value);
    ferry_value_release(decoded);
    free(encoded.bytes);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_wire_format_does_not_drift),
        cmocka_unit_test(test_any_value_survives_encoding),
        cmocka_unit_test(test_spans_fill_the_gaps_of_an_encoding),
        cmocka_unit_test(test_large_leaves_are_aligned_views_that_keep_their_buffer),
        cmocka_unit_test(test_large_buffers_begin_half_way_through_a_page),
        cmocka_unit_test(test_leaves_that_pass_the_caches_by_arrive_whole),
        cmocka_unit_test(test_every_truncation_is_an_error),
        cmocka_unit_test(test_corruption_gives_an_error_or_a_sound_value),
        cmocka_unit_test(test_malformed_fields_are_named),
        cmocka_unit_test(test_text_tensors_names_and_marks_are_checked),
        cmocka_unit_test(test_metadata_counts_as_nesting),
        cmocka_unit_test(test_rank_is_limited),
        cmocka_unit_test(test_depth_is_limited_both_ways),
        cmocka_unit_test(test_leaves_are_limited_both_ways),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
