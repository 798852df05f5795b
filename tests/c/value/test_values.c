// Values and errors, through the public headers.
#include "random.h"
#include "support.h"

#include <math.h>

static void assert_differ(ferry_value *left, ferry_value *right) {
    assert_non_null(left);
    assert_non_null(right);
    assert_false(ferry_value_equal(left, right));
    assert_false(ferry_value_equal(right, left));
    ferry_value_release(left);
    ferry_value_release(right);
}

static void test_scalars_keep_their_contents(void **state) {
    ferry_value *all =
        FERRY_LIST(ferry_none_create(), ferry_bool_create(true), INT(INT64_MIN),
                   ferry_float_create(0.5), ferry_handle_create((ferry_handle){3, 4}));
    assert_int_equal(ferry_value_kind(ferry_value_item(all, 0)), FERRY_KIND_NONE);
    assert_true(ferry_bool_get(ferry_value_item(all, 1)));
    assert_true(ferry_int_get(ferry_value_item(all, 2)) == INT64_MIN);
    assert_true(ferry_float_get(ferry_value_item(all, 3)) == 0.5);
    assert_int_equal(ferry_handle_get(ferry_value_item(all, 4)).scope, 3);
    assert_int_equal(ferry_handle_get(ferry_value_item(all, 4)).id, 4);
    ferry_value_release(all);
}

static void test_strings_and_bytes_may_hold_zero_bytes(void **state) {
    ferry_value *text = ferry_string_create_sized("a\0bcd", 3);
    ferry_value *bytes = ferry_bytes_create("\0\xff", 2);
    size_t size_bytes = 0;
    assert_memory_equal(ferry_string_get(text, &size_bytes), "a\0b\0", 4);
    assert_int_equal(size_bytes, 3);
    assert_memory_equal(ferry_bytes_get(bytes, &size_bytes), "\0\xff", 2);
    assert_int_equal(size_bytes, 2);
    ferry_value_release(text);
    ferry_value_release(bytes);
}

static void test_getters_give_zero_for_null_or_another_kind(void **state) {
    ferry_value *others[] = {NULL, ferry_none_create()};
    for (size_t i = 0; i < LENGTH(others); i++) {
        assert_false(ferry_bool_get(others[i]));
        assert_int_equal(ferry_int_get(others[i]), 0);
        assert_true(ferry_float_get(others[i]) == 0);
        assert_int_equal(ferry_handle_get(others[i]).id, 0);
        assert_null(ferry_string_get(others[i], NULL));
        assert_null(ferry_bytes_get(others[i], NULL));
        assert_int_equal(ferry_tensor_dtype(others[i]), FERRY_DTYPE_COUNT);
        assert_int_equal(ferry_tensor_size_bytes(others[i]), 0);
        assert_null(ferry_tensor_data(others[i]));
        assert_int_equal(ferry_value_count(others[i]), 0);
        assert_null(ferry_value_item(others[i], 0));
        assert_null(ferry_map_find(others[i], "key"));
        ferry_value_release(others[i]);
    }
}

static void test_tensor_size_follows_dtype_and_shape(void **state) {
    for (ferry_dtype dtype = 0; dtype < FERRY_DTYPE_STRING; dtype++) {
        ferry_value *tensor = ferry_tensor_create(dtype, SHAPE(2, 3), NULL);
        assert_int_equal(ferry_tensor_dtype(tensor), dtype);
        assert_int_equal(ferry_tensor_rank(tensor), 2);
        assert_int_equal(ferry_tensor_shape(tensor)[1], 3);
        assert_int_equal(ferry_tensor_size_bytes(tensor), 6 * ferry_dtype_size(dtype));
        assert_int_equal((uintptr_t)ferry_tensor_data(tensor) % ferry_dtype_size(dtype), 0);
        ferry_value_release(tensor);
    }
    assert_string_equal(ferry_dtype_name(FERRY_DTYPE_BFLOAT16), "bfloat16");
    assert_string_equal(ferry_dtype_name(FERRY_DTYPE_COUNT), "unknown");
    assert_int_equal(ferry_dtype_size(FERRY_DTYPE_COUNT), 0);
}

static void test_tensors_may_have_no_axes_or_no_elements(void **state) {
    ferry_value *scalar = ferry_tensor_create(FERRY_DTYPE_FLOAT64, 0, NULL, &(double){1.5});
    ferry_value *empty = ferry_tensor_create(FERRY_DTYPE_FLOAT64, SHAPE(4, 0), NULL);
    assert_int_equal(ferry_tensor_size_bytes(scalar), sizeof(double));
    assert_int_equal(ferry_tensor_rank(empty), 2);
    assert_int_equal(ferry_tensor_size_bytes(empty), 0);
    ferry_value_release(scalar);
    ferry_value_release(empty);
}

static void test_impossible_tensors_are_null(void **state) {
    int64_t zeros[FERRY_MAX_RANK + 1] = {0};
    assert_null(ferry_tensor_create(FERRY_DTYPE_COUNT, SHAPE(1), NULL));
    assert_null(ferry_tensor_create(FERRY_DTYPE_INT8, SHAPE(-1), NULL));
    assert_null(ferry_tensor_create(FERRY_DTYPE_INT8, SHAPE(0, -1), NULL));
    assert_null(ferry_tensor_create(FERRY_DTYPE_INT8, LENGTH(zeros), zeros, NULL));
    assert_null(ferry_tensor_create(FERRY_DTYPE_INT64, SHAPE(INT64_C(1) << 61), NULL));
    assert_null(ferry_tensor_create(FERRY_DTYPE_INT8, SHAPE(INT64_MAX, INT64_MAX), NULL));
}

static void test_create_copies_and_borrow_does_not(void **state) {
    int32_t data[] = {1, 2};
    ferry_value *copied = ferry_tensor_create(FERRY_DTYPE_INT32, SHAPE(2), data);
    ferry_value *borrowed = ferry_tensor_borrow(FERRY_DTYPE_INT32, SHAPE(2), data);
    data[0] = 9;
    assert_value(copied, VECTOR(1, 2));
    assert_value(borrowed, VECTOR(9, 2));
    ferry_value_release(copied);
    ferry_value_release(borrowed);
}

static void test_own_copies_only_borrowed_leaves(void **state) {
    int32_t data[] = {1, 2};
    ferry_value *nest =
        FERRY_LIST(VECTOR(7), FERRY_TUPLE(ferry_tensor_borrow(FERRY_DTYPE_INT32, SHAPE(2), data)));
    ferry_value *owned = ferry_value_own(nest);
    data[0] = 9;
    assert_value(owned, FERRY_LIST(VECTOR(7), FERRY_TUPLE(VECTOR(1, 2))));
    assert_ptr_equal(ferry_tensor_data(ferry_value_item(owned, 0)),
                     ferry_tensor_data(ferry_value_item(nest, 0)));
    ferry_value_release(nest);
    ferry_value_release(owned);
}

static void test_copy_shares_no_tensor_memory(void **state) {
    ferry_value *nest = FERRY_MAP(TEXT("x"), VECTOR(1));
    ferry_value *copy = ferry_value_copy(nest);
    *(int32_t *)ferry_tensor_data(ferry_map_find(nest, "x")) = 2;
    assert_value(copy, FERRY_MAP(TEXT("x"), VECTOR(1)));
    ferry_value_release(nest);
    ferry_value_release(copy);
}

static void test_any_value_equals_its_copy(void **state) {
    for (uint64_t seed = 0; seed < 500; seed++) {
        ferry_value *value = random_value(&(uint64_t){seed}, 4, 4);
        assert_value(value, ferry_value_copy(value));
        assert_value(value, ferry_value_own(value));
        ferry_value_release(value);
    }
}

static void test_equality_sees_kind_order_shape_and_bits(void **state) {
    assert_differ(INT(1), ferry_bool_create(true));
    assert_differ(INT(0), ferry_float_create(0));
    assert_differ(ferry_float_create(0.0), ferry_float_create(-0.0));
    assert_differ(TEXT("a"), ferry_bytes_create("a", 1));
    assert_differ(TEXT("a"), TEXT("ab"));
    assert_differ(FERRY_LIST(INT(1)), FERRY_TUPLE(INT(1)));
    assert_differ(FERRY_LIST(INT(1)), FERRY_LIST(INT(1), INT(1)));
    assert_differ(VECTOR(1, 2), VECTOR(1, 3));
    assert_differ(TENSOR(SHAPE(1, 2), 1, 2), TENSOR(SHAPE(2, 1), 1, 2));
    assert_differ(VECTOR(0), ferry_tensor_create(FERRY_DTYPE_UINT32, SHAPE(1), &(uint32_t){0}));
    assert_differ(FERRY_MAP(INT(1), INT(0), INT(2), INT(0)),
                  FERRY_MAP(INT(2), INT(0), INT(1), INT(0)));

    ferry_value *not_a_number = ferry_float_create(NAN);
    assert_value(not_a_number, ferry_float_create(NAN));
    ferry_value_release(not_a_number);
}

static void test_maps_keep_order_and_find_by_name(void **state) {
    ferry_value *map = FERRY_MAP(TEXT("zz"), INT(1), INT(5), INT(2), TEXT("a"), INT(3));
    assert_int_equal(ferry_value_count(map), 3);
    assert_value(ferry_map_key(map, 0), TEXT("zz"));
    assert_value(ferry_map_key(map, 1), INT(5));
    assert_value(ferry_value_item(map, 1), INT(2));
    assert_value(ferry_map_find(map, "a"), INT(3));
    assert_null(ferry_map_find(map, "z"));
    assert_null(ferry_map_key(map, 3));
    assert_null(ferry_value_item(map, 3));
    ferry_value_release(map);
}

// The sanitizers check that the other items are released.
static void test_a_null_item_makes_the_whole_nest_null(void **state) {
    assert_null(FERRY_LIST(VECTOR(1), FERRY_TUPLE(TEXT("kept"), NULL), TEXT("too")));
    assert_null(FERRY_MAP(TEXT("key"), NULL));
    assert_null(FERRY_MAP(NULL, VECTOR(1)));
}

static void test_map_keys_are_strings_or_ints(void **state) {
    assert_null(FERRY_MAP(ferry_float_create(1), INT(1)));
    assert_null(FERRY_MAP(TEXT("a"), INT(1), VECTOR(1), INT(2)));
}

static void test_a_retained_item_outlives_its_container(void **state) {
    ferry_value *list = FERRY_LIST(VECTOR(1, 2, 3));
    ferry_value *item = ferry_value_retain(ferry_value_item(list, 0));
    ferry_value_release(list);
    assert_value(item, VECTOR(1, 2, 3));
    ferry_value_release(item);
}

static void test_error_messages_are_one_bounded_line(void **state) {
    assert_status(ferry_fail(NULL, FERRY_ABORTED, "unheard"), FERRY_ABORTED);
    assert_status(ferry_fail(&last_error, FERRY_NOT_FOUND, "a\n\033b %d", 7), FERRY_NOT_FOUND);
    assert_int_equal(last_error.code, FERRY_NOT_FOUND);
    assert_null(strpbrk(last_error.message, "\n\033"));
    assert_mentions("b 7");

    ferry_fail(&last_error, FERRY_INTERNAL, "%2000d", 1);
    assert_in_range(strlen(last_error.message), 400, sizeof last_error.message - 1);
    assert_string_equal(ferry_status_name(FERRY_NOT_FOUND), "NOT_FOUND");
}

static void test_deadlines_saturate(void **state) {
    assert_true(ferry_deadline_after(FERRY_FOREVER) == FERRY_FOREVER);
    assert_true(ferry_deadline_after(FERRY_FOREVER - 1) == FERRY_FOREVER);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_scalars_keep_their_contents),
        cmocka_unit_test(test_strings_and_bytes_may_hold_zero_bytes),
        cmocka_unit_test(test_getters_give_zero_for_null_or_another_kind),
        cmocka_unit_test(test_tensor_size_follows_dtype_and_shape),
        cmocka_unit_test(test_tensors_may_have_no_axes_or_no_elements),
        cmocka_unit_test(test_impossible_tensors_are_null),
        cmocka_unit_test(test_create_copies_and_borrow_does_not),
        cmocka_unit_test(test_own_copies_only_borrowed_leaves),
        cmocka_unit_test(test_copy_shares_no_tensor_memory),
        cmocka_unit_test(test_any_value_equals_its_copy),
        cmocka_unit_test(test_equality_sees_kind_order_shape_and_bits),
        cmocka_unit_test(test_maps_keep_order_and_find_by_name),
        cmocka_unit_test(test_a_null_item_makes_the_whole_nest_null),
        cmocka_unit_test(test_map_keys_are_strings_or_ints),
        cmocka_unit_test(test_a_retained_item_outlives_its_container),
        cmocka_unit_test(test_error_messages_are_one_bounded_line),
        cmocka_unit_test(test_deadlines_saturate),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
