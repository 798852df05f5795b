// Padding, batch axes and allowed sizes: `ferry_collate_options`.
#include "rig.h"

#define ANY FERRY_ANY_LENGTH
#define NAMED(shape, ...)                                                                          \
    ferry_spec_create_named(FERRY_DTYPE_INT32, shape, (const char *[]){__VA_ARGS__})
#define NONE ferry_none_create()

// What a test binds. `try_bind` takes over the values.
typedef struct binding {
    ferry_collate collate;
    ferry_value *signature, *returns, *pad, *in_axes, *out_axes, *buckets, *allowed_batch_sizes;
    uint64_t max_batch_elements;
    ferry_toggle retry_alone;
} binding;

static ferry_status try_bind(const char *name, binding given) {
    ferry_collate_options collating = {.pad = given.pad,
                                       .in_axes = given.in_axes,
                                       .out_axes = given.out_axes,
                                       .buckets = given.buckets,
                                       .allowed_batch_sizes = given.allowed_batch_sizes,
                                       .max_batch_elements = given.max_batch_elements};
    ferry_method_options options = {.collate = given.collate,
                                    .parameters = (const char *[]){"x", "y", NULL},
                                    .signature = given.signature,
                                    .returns = given.returns,
                                    .retry_alone = given.retry_alone,
                                    .collating = &collating};
    ferry_status status =
        ferry_server_bind_queue(rig.server, name, rig.queue, &options, &last_error);
    ferry_value_release(FERRY_TUPLE(given.signature, given.returns, given.pad, given.in_axes,
                                    given.out_axes, given.buckets, given.allowed_batch_sizes));
    return status;
}

static void start(size_t batch_size, binding given) {
    assert_ok(ferry_queue_set_batch_size(rig.queue, batch_size, &last_error));
    assert_ok(try_bind("f", given));
    rig_start();
}

// These take over the values.

static ferry_future *call(ferry_value *args) {
    ferry_future *future = submit("f", args);
    await_arrival();
    return future;
}

#define next_batch(args) check_batch(args, __LINE__)
static ferry_batch *check_batch(ferry_value *args, int line) {
    ferry_batch *batch = rig_next_batch();
    check_value(ferry_batch_args(batch), args, __FILE__, line);
    return batch;
}

static void answer(ferry_batch *batch, ferry_value *result) {
    assert_ok(ferry_batch_reply(batch, result, &last_error));
    ferry_value_release(result);
    ferry_batch_destroy(batch);
}

static void echo_first(ferry_batch *batch) {
    answer(batch, ferry_value_retain(ferry_value_item(ferry_batch_args(batch), 0)));
}

static void test_pad_fills_the_ends_and_results_are_cut_back(void **state) {
    start(2, (binding){.pad = INT(-1), .returns = NAMED(SHAPE(ANY), "n")});
    ferry_future *first = call(FERRY_TUPLE(VECTOR(1, 2, 3, 4)));
    ferry_future *second = call(FERRY_TUPLE(VECTOR(5, 6, 7, 8, 9)));
    echo_first(next_batch(FERRY_TUPLE(TENSOR(SHAPE(2, 5), 1, 2, 3, 4, -1, 5, 6, 7, 8, 9))));
    assert_returns(first, VECTOR(1, 2, 3, 4));
    assert_returns(second, VECTOR(5, 6, 7, 8, 9));
}

static void test_each_named_axis_has_its_own_buckets(void **state) {
    start(2, (binding){.signature = FERRY_TUPLE(NAMED(SHAPE(ANY, ANY), "h", "w")),
                       .returns = NAMED(SHAPE(ANY, ANY), "h", "w"),
                       .pad = FERRY_MAP(TEXT("x"), INT(0)),
                       .buckets =
                           FERRY_MAP(TEXT("h"), INT(3), TEXT("w"), FERRY_LIST(INT(9), INT(2)))});
    ferry_future *future = call(FERRY_TUPLE(TENSOR(SHAPE(2, 1), 1, 2)));
    echo_first(next_batch(FERRY_TUPLE(TENSOR(SHAPE(1, 3, 2), 1, 0, 2, 0, 0, 0))));
    assert_returns(future, TENSOR(SHAPE(2, 1), 1, 2));
}

static void test_row_of_another_length_fails_its_call(void **state) {
    start(2, (binding){.pad = INT(0), .buckets = INT(4), .returns = NAMED(SHAPE(ANY), "n")});
    ferry_future *future = call(FERRY_TUPLE(VECTOR(1, 2)));
    answer(rig_next_batch(), FERRY_LIST(VECTOR(1, 2, 3)));
    assert_fails(future, FERRY_INVALID_ARGUMENT);
    assert_non_null(strstr(last_error.message, "padded to 4"));
}

static void test_stack_puts_the_batch_axis_where_it_is_asked_for(void **state) {
    start(2,
          (binding){.in_axes = FERRY_MAP(TEXT("x"), INT(-1), TEXT("1"), NONE), .out_axes = INT(1)});
    ferry_future *first = call(FERRY_TUPLE(VECTOR(1, 2, 3), VECTOR(0)));
    ferry_future *other = call(FERRY_TUPLE(VECTOR(7, 8, 9), VECTOR(1)));
    ferry_future *second = call(FERRY_TUPLE(VECTOR(4, 5, 6), VECTOR(0)));
    echo_first(next_batch(FERRY_TUPLE(TENSOR(SHAPE(3, 2), 1, 4, 2, 5, 3, 6), VECTOR(0))));
    echo_first(next_batch(FERRY_TUPLE(TENSOR(SHAPE(3, 1), 7, 8, 9), VECTOR(1))));
    assert_returns(first, VECTOR(1, 2, 3));
    assert_returns(second, VECTOR(4, 5, 6));
    assert_returns(other, VECTOR(7, 8, 9));
}

static void test_split_call_is_cut_and_joined_on_its_batch_axis(void **state) {
    start(2, (binding){.collate = FERRY_COLLATE_CONCAT,
                       .in_axes = FERRY_LIST(INT(1), INT(0)),
                       .out_axes = INT(1),
                       .allowed_batch_sizes = INT(2)});
    ferry_future *future = call(FERRY_TUPLE(TENSOR(SHAPE(2, 3), 1, 2, 3, 4, 5, 6), TEXT("a")));
    echo_first(
        next_batch(FERRY_TUPLE(TENSOR(SHAPE(2, 2), 1, 2, 4, 5), FERRY_LIST(TEXT("a"), TEXT("a")))));
    ferry_batch *rest =
        next_batch(FERRY_TUPLE(TENSOR(SHAPE(2, 2), 3, 3, 6, 6), FERRY_LIST(TEXT("a"), TEXT("a"))));
    assert_int_equal(ferry_batch_size(rest), 2);
    echo_first(rest);
    assert_returns(future, TENSOR(SHAPE(2, 3), 1, 2, 3, 4, 5, 6));
    assert_int_equal(rig_stat("f", "rows"), 3);
}

static void test_call_that_runs_again_is_padded_for_its_new_batch(void **state) {
    start(2, (binding){
                 .pad = INT(0), .returns = NAMED(SHAPE(ANY), "n"), .retry_alone = FERRY_TOGGLE_ON});
    ferry_future *first = call(FERRY_TUPLE(VECTOR(1, 2, 3, 4)));
    ferry_future *second = call(FERRY_TUPLE(VECTOR(5, 6, 7, 8, 9)));
    ferry_batch *both = rig_next_batch();
    assert_int_equal(ferry_batch_size(both), 2);
    assert_ok(ferry_batch_fail(both, &(ferry_error){.code = FERRY_ABORTED}, NULL, &last_error));
    ferry_batch_destroy(both);
    echo_first(next_batch(FERRY_TUPLE(TENSOR(SHAPE(1, 4), 1, 2, 3, 4))));
    echo_first(next_batch(FERRY_TUPLE(TENSOR(SHAPE(1, 5), 5, 6, 7, 8, 9))));
    assert_returns(first, VECTOR(1, 2, 3, 4));
    assert_returns(second, VECTOR(5, 6, 7, 8, 9));
}

static void test_names_of_one_queue_share_a_batch_only_under_equal_options(void **state) {
    assert_ok(try_bind("same", (binding){.in_axes = INT(1)}));
    assert_ok(try_bind("plain", (binding){0}));
    start(4, (binding){.in_axes = INT(1)});
    ferry_future_release(submit("plain", FERRY_TUPLE(VECTOR(1, 2))));
    ferry_future_release(submit("same", FERRY_TUPLE(VECTOR(3, 4))));
    ferry_future_release(call(FERRY_TUPLE(VECTOR(5, 6))));
    ferry_batch_destroy(next_batch(FERRY_TUPLE(TENSOR(SHAPE(1, 2), 1, 2))));
    ferry_batch_destroy(next_batch(FERRY_TUPLE(TENSOR(SHAPE(2, 2), 3, 5, 4, 6))));
}

static void test_empty_tensor_cannot_claim_a_huge_padded_batch(void **state) {
    start(2, (binding){.pad = INT(0), .buckets = INT(8), .returns = ferry_tuple_create(0, NULL)});
    ferry_value *empty = ferry_tensor_create(FERRY_DTYPE_INT8, SHAPE(0, 1000000000), NULL);
    assert_fails(submit("f", FERRY_TUPLE(empty)), FERRY_INVALID_ARGUMENT);
    assert_false(last_error.may_have_run);
}

static void test_options_that_cannot_work_are_refused_with_the_cause(void **state) {
    struct {
        binding given;
        const char *cause;
    } cases[] = {
        {{.pad = INT(0)}, "pad needs returns="},
        {{.pad = INT(0), .returns = ferry_spec_create(FERRY_DTYPE_INT8, SHAPE(ANY))},
         "mate's length"},
        {{.in_axes = FERRY_MAP(TEXT("z"), INT(0))}, "names \"z\", which is no parameter"},
        {{.in_axes = FERRY_MAP(TEXT("x"), INT(0), INT(0), INT(1))}, "args[0] twice"},
        {{.in_axes = INT(2), .signature = FERRY_TUPLE(NAMED(SHAPE(3), NULL))}, "out of range"},
        {{.in_axes = VECTOR(1)}, "must be an int or None"},
        {{.in_axes = INT(0), .collate = FERRY_COLLATE_LIST}, "stacked or joined"},
        {{.in_axes = INT(0), .collate = FERRY_COLLATE_NONE}, "needs batch_size"},
        {{.max_batch_elements = 5}, "needs pad"},
        {{.allowed_batch_sizes = FERRY_LIST(INT(0))}, "from 1 to"},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        assert_status(try_bind("f", cases[i].given), FERRY_INVALID_ARGUMENT);
        if (!strstr(last_error.message, cases[i].cause)) {
            fail_msg("case %zu: %s", i, last_error.message);
        }
    }
    start(1, (binding){.pad = NONE, .in_axes = NONE, .buckets = NONE});
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        rig_test(test_pad_fills_the_ends_and_results_are_cut_back),
        rig_test(test_each_named_axis_has_its_own_buckets),
        rig_test(test_row_of_another_length_fails_its_call),
        rig_test(test_stack_puts_the_batch_axis_where_it_is_asked_for),
        rig_test(test_split_call_is_cut_and_joined_on_its_batch_axis),
        rig_test(test_call_that_runs_again_is_padded_for_its_new_batch),
        rig_test(test_names_of_one_queue_share_a_batch_only_under_equal_options),
        rig_test(test_empty_tensor_cannot_claim_a_huge_padded_batch),
        rig_test(test_options_that_cannot_work_are_refused_with_the_cause),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
