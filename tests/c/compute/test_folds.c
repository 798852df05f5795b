// Accumulators, and the folds that run clients into them.
#include "executor_rig.h"

#include <math.h>

#define NONE ferry_none_create()
#define REAL(number) ferry_float_create(number)
#define TYPED(dtype, type, ...)                                                                    \
    ferry_tensor_create(FERRY_DTYPE_##dtype, SHAPE(LENGTH(((type[]){__VA_ARGS__}))),               \
                        (type[]){__VA_ARGS__})
#define FLOATS(...) TYPED(FLOAT32, float, __VA_ARGS__)
#define STEP(kind, operand, inputs) FERRY_TUPLE(TEXT(kind), operand, inputs)

// Takes over both values.
static ferry_status add(ferry_accumulator *accumulator, ferry_value *value, ferry_value *weight) {
    ferry_status status = ferry_accumulator_add(accumulator, value, weight, &last_error);
    ferry_value_release(value);
    ferry_value_release(weight);
    return status;
}

// Takes over both.
static void assert_result(ferry_accumulator *accumulator, ferry_value *expected) {
    ferry_value *result = NULL;
    assert_ok(ferry_accumulator_result(accumulator, &result, &last_error));
    assert_value(result, expected);
    ferry_value_release(result);
    ferry_accumulator_destroy(accumulator);
}

static void test_mean_is_weighted_and_keeps_dtypes(void **state) {
    ferry_accumulator *mean = ferry_accumulator_create(true);
    assert_ok(add(mean, FERRY_TUPLE(FLOATS(1, 2), VECTOR(0, -10), INT(1), NONE), SCALAR(3)));
    assert_ok(add(mean, FERRY_TUPLE(FLOATS(5, 6), VECTOR(3, -1), REAL(2), NONE), NULL));
    assert_ok(add(mean, FERRY_TUPLE(FLOATS(NAN, 0), VECTOR(9, 9), REAL(NAN), NONE), REAL(0)));
    assert_result(mean, FERRY_TUPLE(FLOATS(2, 3), VECTOR(1, -8), REAL(1.25), NONE));
}

static void test_sum_loses_nothing_to_a_narrow_dtype(void **state) {
    ferry_accumulator *sum = ferry_accumulator_create(false);
    const float reals[] = {0x1p30F, 1, -0x1p30F};
    const int8_t integers[] = {100, 100, -100};
    for (size_t index = 0; index < 3; index++) {
        ferry_value *value = FERRY_LIST(FLOATS(reals[index]), TYPED(INT8, int8_t, integers[index]),
                                        TYPED(BOOL, bool, true), INT((INT64_C(1) << 60) + 1));
        assert_ok(add(sum, value, NULL));
    }
    assert_result(sum, FERRY_LIST(FLOATS(1), TYPED(INT8, int8_t, 100), TYPED(INT64, int64_t, 3),
                                  INT(3 * (INT64_C(1) << 60) + 3)));
}

static void test_states_merge_whatever_the_order_of_keys(void **state) {
    ferry_accumulator *first = ferry_accumulator_create(true);
    ferry_accumulator *second = ferry_accumulator_create(true);
    assert_ok(add(first, FERRY_MAP(TEXT("a"), FLOATS(1), TEXT("b"), VECTOR(4, 4)), INT(1)));
    assert_ok(add(second, FERRY_MAP(TEXT("b"), VECTOR(8, 0), TEXT("a"), FLOATS(5)), INT(3)));
    for (int round = 0; round < 2; round++) { // The second state is empty.
        ferry_value *taken = ferry_accumulator_take_state(second);
        assert_ok(ferry_accumulator_merge(first, taken, &last_error));
        ferry_value_release(taken);
    }
    ferry_accumulator_destroy(second);
    assert_result(first, FERRY_MAP(TEXT("a"), FLOATS(4), TEXT("b"), VECTOR(7, 1)));
}

static void test_what_cannot_be_added_is_refused(void **state) {
    struct {
        bool is_mean;
        ferry_value *first, *second, *weight;
        const char *text;
    } cases[] = {
        {true, FERRY_LIST(VECTOR(1)), FERRY_LIST(VECTOR(1, 2)), NULL, "value[0] is int32[2]"},
        {true, FERRY_MAP(TEXT("a"), NONE), FERRY_MAP(TEXT("b"), NONE), NULL, "an earlier one"},
        {true, VECTOR(1), ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(1)), NULL, "cannot be added"},
        {true, INT(1), INT(1), REAL(-1), "not negative"},
        {true, INT(1), INT(1), VECTOR(1, 2), "one number"},
        {false, INT(1), INT(1), INT(1), "no weight"},
        {false, INT(1), INT(INT64_MAX), NULL, "does not fit"},
        {false, TYPED(UINT64, uint64_t, 1), TYPED(UINT64, uint64_t, UINT64_MAX), NULL, "uint64"},
    };
    for (size_t index = 0; index < LENGTH(cases); index++) {
        ferry_accumulator *accumulator = ferry_accumulator_create(cases[index].is_mean);
        assert_ok(add(accumulator, cases[index].first, NULL));
        assert_status(add(accumulator, cases[index].second, cases[index].weight),
                      FERRY_INVALID_ARGUMENT);
        assert_mentions(cases[index].text);
        ferry_accumulator_destroy(accumulator);
    }
}

static void test_state_that_its_totals_do_not_back_is_refused(void **state) {
    ferry_value *huge = ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(INT64_C(1) << 40));
    ferry_value *pair = ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(2));
    ferry_value *states[] = {INT(1), FERRY_TUPLE(huge, TYPED(FLOAT64, double, 1), REAL(1)),
                             FERRY_TUPLE(pair, VECTOR(1, 2), REAL(1))};
    for (size_t index = 0; index < LENGTH(states); index++) {
        ferry_accumulator *mean = ferry_accumulator_create(true);
        assert_status(ferry_accumulator_merge(mean, states[index], &last_error),
                      FERRY_INVALID_ARGUMENT);
        ferry_accumulator_destroy(mean);
        ferry_value_release(states[index]);
    }
}

// Reduces the last step's register. Takes over `steps`.
static ferry_value *plan_create(const char *reduction, bool tolerates, ferry_value *steps) {
    return FERRY_MAP(TEXT("steps"), steps, TEXT("reduction"), TEXT(reduction), TEXT("inputs"),
                     FERRY_TUPLE(INT((int64_t)ferry_value_count(steps) - 1)), TEXT("tolerates"),
                     ferry_bool_create(tolerates));
}

static ferry_value *increments_create(const char *reduction, bool tolerates, ferry_value *list) {
    return plan_create(
        reduction, tolerates,
        FERRY_LIST(STEP("each", list, NONE),
                   STEP("call", increment_create(scalar_spec_create(), 0), FERRY_TUPLE(INT(0)))));
}

static ferry_handle fold(ferry_value *plan, size_t first, size_t end, int64_t deadline_ns) {
    ferry_handle ref;
    assert_ok(ferry_session_fold(lab.session, plan, first, end, deadline_ns, &ref, &last_error));
    ferry_value_release(plan);
    return ref;
}

// Takes over `expected`, the list of (client, code).
static void assert_failures(ferry_handle ref, bool has_stopped, ferry_value *expected) {
    ferry_value *result = NULL;
    assert_ok(get(ref, &result));
    const ferry_value *failures = ferry_value_item(result, 1);
    assert_int_equal(ferry_value_count(failures), ferry_value_count(expected));
    for (size_t index = 0; index < 2 * ferry_value_count(expected); index++) {
        assert_true(
            ferry_value_equal(ferry_value_item(ferry_value_item(failures, index / 2), index % 2),
                              ferry_value_item(ferry_value_item(expected, index / 2), index % 2)));
    }
    assert_int_equal(ferry_bool_get(ferry_value_item(result, 2)), has_stopped);
    ferry_value_release(result);
    ferry_value_release(expected);
}

static void test_long_fold_sums_its_range_and_keeps_nothing_else(void **state) {
    static ferry_value *items[20000];
    for (size_t index = 0; index < LENGTH(items); index++) {
        items[index] = SCALAR((int32_t)index);
    }
    ferry_handle data = put(ferry_list_create(LENGTH(items), items));
    ferry_handle mapped = fold(increments_create("sum", false, REF(data)), 10, 1010, 0);
    ferry_handle plain = fold(plan_create("sum", false, FERRY_LIST(STEP("each", REF(data), NONE))),
                              0, LENGTH(items), 0);
    ferry_accumulator *sum = ferry_accumulator_create(false);
    ferry_handle refs[] = {mapped, plain};
    for (size_t index = 0; index < LENGTH(refs); index++) {
        ferry_value *result = NULL;
        assert_ok(get(refs[index], &result));
        assert_ok(ferry_accumulator_merge(sum, ferry_value_item(result, 0), &last_error));
        ferry_value_release(result);
    }
    assert_result(sum, SCALAR(510500 + 199990000));
    assert_ok(ferry_session_clear(lab.session, &last_error));
    assert_int_equal(lab_stat("bytes") < 4096, true);
}

static void test_steps_pack_select_and_call_methods(void **state) {
    ferry_value *steps = FERRY_LIST(
        STEP("each", FERRY_LIST(TEXT("a"), TEXT("b"), TEXT("c")), FERRY_LIST(INT(2), INT(0))),
        STEP("state", NONE, NONE), STEP("all", INT(7), NONE),
        STEP("pack", NONE, FERRY_MAP(TEXT("name"), INT(0), TEXT("seven"), INT(2))),
        STEP("item", TEXT("name"), INT(3)),
        STEP("call", TEXT("echo"), FERRY_TUPLE(INT(1), INT(4), INT(2))));
    assert_gets(pick(fold(plan_create("last", false, steps), 0, 2, 0), INT(0)),
                FERRY_TUPLE(FERRY_TUPLE(NONE, TEXT("c"), INT(7)), TEXT("a"), INT(7)));
}

static void test_failing_client_stops_the_fold_unless_that_is_tolerated(void **state) {
    for (int tolerates = 0; tolerates < 2; tolerates++) {
        ferry_value *data = FERRY_LIST(SCALAR(1), TEXT("no number"), SCALAR(3));
        ferry_handle ref = fold(increments_create("collect", tolerates, data), 0, 3, 0);
        assert_failures(ref, !tolerates,
                        FERRY_LIST(FERRY_TUPLE(INT(1), INT(FERRY_INVALID_ARGUMENT))));
        assert_gets(pick(ref, INT(0)),
                    tolerates ? FERRY_LIST(SCALAR(2), SCALAR(4)) : FERRY_LIST(SCALAR(2)));
    }
}

static void test_value_that_cannot_be_reduced_is_never_tolerated(void **state) {
    ferry_value *steps = FERRY_LIST(STEP("each", FERRY_LIST(INT(1), VECTOR(1), INT(1)), NONE));
    assert_failures(fold(plan_create("mean", true, steps), 0, 3, 0), true,
                    FERRY_LIST(FERRY_TUPLE(INT(1), INT(FERRY_INVALID_ARGUMENT))));
}

static void test_deadline_fails_the_running_method_and_those_after_it(void **state) {
    ferry_value *steps = FERRY_LIST(STEP("call", TEXT("hold"), NO_ARGS));
    assert_failures(fold(plan_create("collect", true, steps), 0, 2, in_a_moment()), false,
                    FERRY_LIST(FERRY_TUPLE(INT(0), INT(FERRY_DEADLINE_EXCEEDED)),
                               FERRY_TUPLE(INT(1), INT(FERRY_DEADLINE_EXCEEDED))));
    counter_raise(&rig.gate);
}

static void test_disposed_fold_stops_although_it_tolerates_failures(void **state) {
    ferry_value *data = FERRY_LIST(SCALAR(BLOCKS), SCALAR(1));
    ferry_handle ref = fold(increments_create("sum", true, data), 0, 2, 0);
    assert_true(counter_await(&lab.blocked, 1));
    ferry_session_dispose(lab.session, ref);
    assert_true(counter_await(&lab.stopped, 1));
    lab_await_stat("pending", 0);
    assert_int_equal(lab_stat("runs"), 1);
}

// Takes over both values.
static ferry_value *plan_extend(ferry_value *plan, const char *key, ferry_value *item) {
    ferry_value *pairs[16] = {TEXT(key), item};
    size_t count = ferry_value_count(plan);
    for (size_t index = 0; index < count; index++) {
        pairs[2 * index + 2] = ferry_value_retain(ferry_map_key(plan, index));
        pairs[2 * index + 3] = ferry_value_retain(ferry_value_item(plan, index));
    }
    ferry_value_release(plan);
    return ferry_map_create(count + 1, pairs);
}

static size_t count_failures(ferry_handle ref) {
    ferry_value *result = NULL;
    assert_ok(get(ref, &result));
    size_t count = ferry_value_count(ferry_value_item(result, 1));
    ferry_value_release(result);
    return count;
}

static void test_late_computation_holds_up_no_other_client(void **state) {
    ferry_value *data = FERRY_LIST(SCALAR(1), SCALAR(BLOCKS), SCALAR(3), SCALAR(4), SCALAR(5));
    ferry_value *plan = plan_extend(increments_create("collect", true, data), "threads", INT(2));
    // A loaded machine may need longer for the others. One that is held up is late every time.
    ferry_handle ref;
    int64_t timeout_ns = FERRY_SECOND / 16;
    do {
        timeout_ns *= 4;
        ref = fold(ferry_value_retain(plan), 0, 5, ferry_deadline_after(timeout_ns));
    } while (count_failures(ref) > 1 && timeout_ns < 16 * FERRY_SECOND);
    ferry_value_release(plan);
    assert_failures(ref, false, FERRY_LIST(FERRY_TUPLE(INT(1), INT(FERRY_DEADLINE_EXCEEDED))));
    assert_gets(pick(ref, INT(0)), FERRY_LIST(SCALAR(2), SCALAR(4), SCALAR(5), SCALAR(6)));
    assert_true(counter_await(&lab.stopped, 1));
    lab_await_stat("pending", 0);
}

static void test_threads_have_fixed_shares_without_a_deadline(void **state) {
    ferry_value *steps =
        FERRY_LIST(STEP("each", FERRY_LIST(INT(0), INT(1), INT(2), INT(3), INT(4)), NONE));
    ferry_value *plan = plan_extend(plan_create("last", true, steps), "threads", INT(2));
    assert_gets(pick(fold(plan, 0, 5, 0), INT(0)), FERRY_LIST(INT(1), INT(4)));
}

static void test_finite_step_fails_a_client_with_nan_or_an_infinity(void **state) {
    ferry_value *values = FERRY_LIST(FLOATS(1, NAN), FLOATS(2), FERRY_LIST(REAL(-INFINITY)),
                                     FLOATS(3), TYPED(FLOAT16, uint16_t, 0x7c00), FLOATS(INFINITY));
    ferry_value *weights = FERRY_LIST(INT(1), INT(1), INT(1), REAL(NAN), INT(1), INT(0));
    ferry_value *steps = FERRY_LIST(STEP("each", values, NONE), STEP("each", weights, NONE),
                                    STEP("finite", NONE, FERRY_TUPLE(INT(0), INT(1))));
    assert_gets(pick(fold(plan_create("collect", true, steps), 0, 6, 0), INT(0)),
                FERRY_LIST(FLOATS(2), FLOATS(INFINITY)));
}

static void test_notes_hold_only_what_is_small(void **state) {
    static const float zeros[2000];
    ferry_value *large = ferry_tensor_create(FERRY_DTYPE_FLOAT32, SHAPE(LENGTH(zeros)), zeros);
    ferry_value *values = FERRY_LIST(INT(1), FERRY_TUPLE(ferry_value_retain(large), INT(2)),
                                     FERRY_MAP(TEXT("w"), large, TEXT("loss"), INT(3)));
    ferry_value *plan = plan_create("last", false, FERRY_LIST(STEP("each", values, NONE)));
    assert_gets(
        pick(fold(plan_extend(plan, "notes", FERRY_TUPLE(INT(0))), 0, 3, 0), INT(3)),
        FERRY_LIST(
            FERRY_TUPLE(FERRY_TUPLE(NONE, INT(1))),
            FERRY_TUPLE(FERRY_TUPLE(INT(2), FERRY_LIST(FERRY_TUPLE(INT(1), INT(2))))),
            FERRY_TUPLE(FERRY_TUPLE(INT(0), FERRY_LIST(FERRY_TUPLE(TEXT("loss"), INT(3)))))));
}

static void test_malformed_plan_is_refused(void **state) {
    ferry_value *plans[] = {
        INT(1),
        plan_create("median", false, FERRY_LIST(STEP("all", NONE, NONE))),
        plan_create("sum", false, FERRY_LIST(STEP("some", NONE, NONE))),
        plan_create("sum", false, FERRY_LIST(STEP("state", NONE, NONE))),
        plan_create("sum", false, FERRY_LIST(STEP("each", FERRY_LIST(INT(1)), NONE))),
        plan_create("sum", false,
                    FERRY_LIST(STEP("each", FERRY_LIST(INT(1)), FERRY_LIST(INT(0), INT(-1))))),
        plan_create("sum", false, FERRY_LIST(STEP("pack", NONE, FERRY_LIST(INT(0))))),
        plan_create("sum", false, FERRY_LIST(STEP("item", INT(0), INT(0)))),
        plan_create("sum", false, FERRY_LIST(STEP("call", INT(0), NO_ARGS))),
        plan_create("sum", false, FERRY_LIST(STEP("finite", NONE, FERRY_TUPLE(INT(0))))),
        plan_extend(plan_create("sum", false, FERRY_LIST(STEP("all", NONE, NONE))), "threads",
                    INT(0)),
        plan_extend(plan_create("sum", false, FERRY_LIST(STEP("all", NONE, NONE))), "notes",
                    FERRY_TUPLE(INT(1))),
    };
    for (size_t index = 0; index < LENGTH(plans); index++) {
        assert_get_fails(fold(plans[index], 0, 2, 0), FERRY_INVALID_ARGUMENT);
    }
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_mean_is_weighted_and_keeps_dtypes),
        cmocka_unit_test(test_sum_loses_nothing_to_a_narrow_dtype),
        cmocka_unit_test(test_states_merge_whatever_the_order_of_keys),
        cmocka_unit_test(test_what_cannot_be_added_is_refused),
        cmocka_unit_test(test_state_that_its_totals_do_not_back_is_refused),
        session_test(test_long_fold_sums_its_range_and_keeps_nothing_else),
        session_test(test_steps_pack_select_and_call_methods),
        session_test(test_failing_client_stops_the_fold_unless_that_is_tolerated),
        session_test(test_value_that_cannot_be_reduced_is_never_tolerated),
        session_test(test_deadline_fails_the_running_method_and_those_after_it),
        session_test(test_disposed_fold_stops_although_it_tolerates_failures),
        session_test(test_late_computation_holds_up_no_other_client),
        session_test(test_threads_have_fixed_shares_without_a_deadline),
        session_test(test_finite_step_fails_a_client_with_nan_or_an_infinity),
        session_test(test_notes_hold_only_what_is_small),
        session_test(test_malformed_plan_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
