// Text tensors, the names of axes, wide ints and maps with metadata.
#include "support.h"
#include "value/assembly.h"
#include "value/spec.h"

#define NAMES(...) ((const char *[]){__VA_ARGS__})

static void test_entries_keep_their_lengths_and_zero_bytes(void **state) {
    ferry_text entries[] = {{NULL, 0}, {"\xff\0", 2}, {"abc", 3}, {"", 0}};
    ferry_value *tensor = ferry_text_tensor_create(FERRY_DTYPE_BYTES, SHAPE(2, 2), entries);
    assert_int_equal(ferry_value_kind(tensor), FERRY_KIND_TENSOR);
    assert_int_equal(tensor->size, 4 * 8 + 5);
    for (size_t index = 0; index < LENGTH(entries); index++) {
        ferry_text text = ferry_tensor_text(tensor, index);
        assert_non_null(text.data);
        assert_int_equal(text.size_bytes, entries[index].size_bytes);
        assert_memory_equal(text.data, entries[index].data ?: "", text.size_bytes);
    }
    assert_null(ferry_tensor_text(tensor, LENGTH(entries)).data);
    assert_value(tensor, ferry_value_copy(tensor));
    ferry_value_release(tensor);
}

static void test_text_is_no_run_of_elements(void **state) {
    ferry_value *texts = STRINGS(SHAPE(1), "a");
    ferry_value *numbers = VECTOR(1);
    assert_null(ferry_tensor_data(texts));
    assert_int_equal(ferry_tensor_size_bytes(texts), 0);
    assert_null(ferry_tensor_text(numbers, 0).data);
    assert_null(ferry_tensor_text(NULL, 0).data);
    assert_null(ferry_tensor_create(FERRY_DTYPE_STRING, SHAPE(1), "12345678"));
    assert_null(ferry_tensor_borrow(FERRY_DTYPE_BYTES, SHAPE(1), "12345678"));
    ferry_value_release(texts);
    ferry_value_release(numbers);
}

static void test_impossible_text_tensors_are_null(void **state) {
    ferry_text huge[] = {{"", SIZE_MAX / 2}, {"", SIZE_MAX / 2}};
    assert_null(ferry_text_tensor_create(FERRY_DTYPE_BYTES, SHAPE(2), huge));
    assert_null(ferry_text_tensor_create(FERRY_DTYPE_BYTES, SHAPE(-1), huge));
    assert_null(ferry_text_tensor_create(FERRY_DTYPE_BYTES, SHAPE(1), NULL));
    assert_null(ferry_text_tensor_create(FERRY_DTYPE_UINT8, SHAPE(0), NULL));
    assert_null(STRINGS(SHAPE(1), "\xed\xa0\x80"));
    // Together they would be one character.
    assert_null(STRINGS(SHAPE(2), "\xc3", "\xa9"));
}

static void test_equal_text_in_other_entries_is_another_tensor(void **state) {
    ferry_value *pair = FERRY_TUPLE(STRINGS(SHAPE(2), "ab", "c"), STRINGS(SHAPE(2), "a", "bc"));
    assert_false(ferry_value_equal(ferry_value_item(pair, 0), ferry_value_item(pair, 1)));
    ferry_value_release(pair);
}

// Takes over all three.
static void assert_assembled(ferry_value *source, ferry_value *part, ferry_value *expected) {
    ferry_value *middle = ferry_tensor_part(source, 1, SHAPE(2));
    assert_value(middle, part);
    ferry_value *tensor = ferry_tensor_begin(source->dtype, SHAPE(7));
    ferry_tensor_put(tensor, 0, middle, 0, 2);
    ferry_tensor_fill(tensor, 2, source, 5);
    ferry_tensor_fill(tensor, 7, source, 0);
    tensor = ferry_tensor_finish(tensor);
    ferry_value_release(middle);
    ferry_value_release(source);
    assert_value(tensor, expected);
    ferry_value_release(tensor);
}

static void test_text_and_numbers_are_assembled_alike(void **state) {
    assert_assembled(VECTOR(1, 2, 3, 4), VECTOR(2, 3), VECTOR(2, 3, 1, 1, 1, 1, 1));
    assert_assembled(STRINGS(SHAPE(4), "a", "", "ccc", "dd"), STRINGS(SHAPE(2), "", "ccc"),
                     STRINGS(SHAPE(7), "", "ccc", "a", "a", "a", "a", "a"));
}

static void test_a_named_axis_has_any_length(void **state) {
    ferry_value *spec =
        ferry_spec_create_named(FERRY_DTYPE_INT32, SHAPE(5, 2, -1, 0), NAMES("n", NULL, "", "m"));
    assert_string_equal(ferry_spec_axis_name(spec, 0), "n");
    assert_null(ferry_spec_axis_name(spec, 1));
    assert_null(ferry_spec_axis_name(spec, 2));
    assert_string_equal(ferry_spec_axis_name(spec, 3), "m");
    assert_null(ferry_spec_axis_name(spec, 4));
    assert_memory_equal(ferry_tensor_shape(spec), ((int64_t[]){-1, 2, -1, -1}),
                        4 * sizeof(int64_t));
    ferry_value *plain = ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(-1, 2, -1, -1));
    assert_false(ferry_value_equal(spec, plain));
    assert_value(plain, ferry_spec_create_named(FERRY_DTYPE_INT32, SHAPE(-1, 2, -1, -1),
                                                NAMES(NULL, "", NULL, "")));
    assert_null(ferry_spec_create_named(FERRY_DTYPE_INT32, SHAPE(-1), NAMES("\xff")));
    ferry_value_release(spec);
    ferry_value_release(plain);
}

static void test_loose_names_stay_and_hold_nothing_together(void **state) {
    ferry_value *specs = ferry_spec_create_named(FERRY_DTYPE_INT32, SHAPE(-1, -1), NAMES("n", "n"));
    ferry_value *tensor = TENSOR(SHAPE(1, 2), 7, 8);
    assert_int_equal(ferry_specs_count_names(specs), 2);
    assert_status(ferry_value_check_names(tensor, specs, 2, "x", &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("x has the length 2 on its axis \"n\"");
    specs = ferry_specs_loosen(specs);
    assert_string_equal(ferry_spec_axis_name(specs, 1), "n");
    assert_int_equal(ferry_specs_count_names(specs), 0);
    assert_ok(ferry_value_check_names(tensor, specs, 0, "x", &last_error));
    ferry_value_release(specs);
    ferry_value_release(tensor);
}

static void test_an_int_is_wide_only_if_it_has_to_be(void **state) {
    const uint64_t edge = UINT64_C(1) << 63;
    const struct {
        ferry_wide_int number;
        ferry_kind kind;
    } cases[] = {
        {{{edge - 1}, false}, FERRY_KIND_INT},       {{{edge}, true}, FERRY_KIND_INT},
        {{{edge}, false}, FERRY_KIND_WIDE_INT},      {{{edge + 1}, true}, FERRY_KIND_WIDE_INT},
        {{{1, 0, 0, 2}, true}, FERRY_KIND_WIDE_INT},
    };
    for (size_t index = 0; index < LENGTH(cases); index++) {
        ferry_value *value = ferry_wide_int_create(cases[index].number);
        ferry_wide_int number = ferry_wide_int_get(value);
        assert_int_equal(ferry_value_kind(value), cases[index].kind);
        assert_memory_equal(number.magnitude, cases[index].number.magnitude,
                            sizeof number.magnitude);
        assert_int_equal(number.is_negative, cases[index].number.is_negative);
        ferry_value_release(value);
    }
}

static void test_metadata_is_owned_copied_and_compared(void **state) {
    int32_t lent = 3;
    ferry_value *plain = FERRY_MAP(TEXT("w"), VECTOR(1));
    ferry_value *map = ferry_map_with_metadata(
        ferry_value_retain(plain), ferry_tensor_borrow(FERRY_DTYPE_INT32, SHAPE(1), &lent));
    lent = 4;
    ferry_value *copy = ferry_value_copy(map);
    assert_value(ferry_map_metadata(copy), VECTOR(3));
    assert_int_equal(ferry_value_count(map), 1);
    assert_null(ferry_map_metadata(plain));
    assert_false(ferry_value_equal(map, plain));
    assert_value(map, copy);
    assert_null(ferry_map_with_metadata(FERRY_LIST(INT(1)), INT(1)));
    assert_null(ferry_map_with_metadata(plain, NULL));
    ferry_value_release(map);
}

static void test_a_scalar_stays_one_when_it_is_copied(void **state) {
    ferry_value *pair = FERRY_TUPLE(ferry_scalar_create(FERRY_DTYPE_INT8, "a"),
                                    ferry_tensor_create(FERRY_DTYPE_INT8, 0, NULL, "a"));
    ferry_value *copy = ferry_value_copy(pair);
    assert_true(ferry_tensor_is_scalar(ferry_value_item(copy, 0)));
    assert_false(ferry_tensor_is_scalar(ferry_value_item(copy, 1)));
    ferry_value_release(pair);
    ferry_value_release(copy);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_entries_keep_their_lengths_and_zero_bytes),
        cmocka_unit_test(test_text_is_no_run_of_elements),
        cmocka_unit_test(test_impossible_text_tensors_are_null),
        cmocka_unit_test(test_equal_text_in_other_entries_is_another_tensor),
        cmocka_unit_test(test_text_and_numbers_are_assembled_alike),
        cmocka_unit_test(test_a_named_axis_has_any_length),
        cmocka_unit_test(test_loose_names_stay_and_hold_nothing_together),
        cmocka_unit_test(test_an_int_is_wide_only_if_it_has_to_be),
        cmocka_unit_test(test_metadata_is_owned_copied_and_compared),
        cmocka_unit_test(test_a_scalar_stays_one_when_it_is_copied),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
