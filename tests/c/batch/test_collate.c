// How calls become a batch, and a result becomes replies.
#include "rig.h"

// Serves "stack", "concat" and "list" from the rig's queue.
static void start_collating(size_t batch_size) {
    const char *names[] = {"stack", "concat", "list"};
    for (ferry_collate collate = 0; collate < LENGTH(names); collate++) {
        ferry_method_options options = {.collate = collate};
        assert_ok(
            ferry_server_bind_queue(rig.server, names[collate], rig.queue, &options, &last_error));
    }
    assert_ok(ferry_queue_set_batch_size(rig.queue, batch_size, &last_error));
    rig_start();
}

// These take over the values.

static ferry_future *submit_one(const char *method, ferry_value *argument) {
    ferry_future *future = submit(method, FERRY_TUPLE(argument));
    await_arrival();
    return future;
}

static ferry_status answer(ferry_batch *batch, ferry_value *result) {
    ferry_status status = ferry_batch_reply(batch, result, &last_error);
    ferry_value_release(result);
    ferry_batch_destroy(batch);
    return status;
}

// Checks the only argument of the next batch, and answers with it.
#define assert_next_batch(size, expected) check_next_batch(size, expected, __LINE__)
static void check_next_batch(size_t size, ferry_value *expected, int line) {
    ferry_batch *batch = rig_next_batch();
    const ferry_value *argument = ferry_value_item(ferry_batch_args(batch), 0);
    check_value(argument, expected, __FILE__, line);
    assert_int_equal(ferry_batch_size(batch), size);
    assert_ok(answer(batch, ferry_value_retain(argument)));
}

static void test_stack_adds_an_axis_even_for_one_call(void **state) {
    start_collating(4);
    ferry_future *future = submit_one("stack", VECTOR(1, 2));
    assert_next_batch(1, TENSOR(SHAPE(1, 2), 1, 2));
    assert_returns(future, VECTOR(1, 2));
}

static void test_stack_takes_at_most_the_batch_size_in_order(void **state) {
    start_collating(2);
    ferry_future *futures[3];
    for (int i = 0; i < 3; i++) {
        futures[i] = submit_one("stack", VECTOR(i, -i));
    }
    assert_next_batch(2, TENSOR(SHAPE(2, 2), 0, 0, 1, -1));
    assert_next_batch(1, TENSOR(SHAPE(1, 2), 2, -2));
    for (int i = 0; i < 3; i++) {
        assert_returns(futures[i], VECTOR(i, -i));
    }
}

static void test_maps_in_another_order_run_apart(void **state) {
    start_collating(4);
    ferry_future *first = submit_one("stack", FERRY_MAP(TEXT("a"), VECTOR(1), INT(0), VECTOR(2)));
    ferry_future *second = submit_one("stack", FERRY_MAP(INT(0), VECTOR(4), TEXT("a"), VECTOR(3)));
    assert_next_batch(1,
                      FERRY_MAP(TEXT("a"), TENSOR(SHAPE(1, 1), 1), INT(0), TENSOR(SHAPE(1, 1), 2)));
    assert_next_batch(1,
                      FERRY_MAP(INT(0), TENSOR(SHAPE(1, 1), 4), TEXT("a"), TENSOR(SHAPE(1, 1), 3)));
    assert_returns(first, FERRY_MAP(TEXT("a"), VECTOR(1), INT(0), VECTOR(2)));
    assert_returns(second, FERRY_MAP(INT(0), VECTOR(4), TEXT("a"), VECTOR(3)));
}

static void test_map_with_a_repeated_key_joins_no_other(void **state) {
    start_collating(4);
    ferry_future_release(submit_one("stack", FERRY_MAP(INT(0), VECTOR(1), INT(0), VECTOR(2))));
    ferry_future *good = submit_one("stack", FERRY_MAP(INT(0), VECTOR(3), INT(1), VECTOR(4)));
    ferry_batch_destroy(rig_next_batch());
    assert_next_batch(1, FERRY_MAP(INT(0), TENSOR(SHAPE(1, 1), 3), INT(1), TENSOR(SHAPE(1, 1), 4)));
    assert_ok(finish(good, NULL));
}

static void test_stack_makes_tensors_of_numbers_and_ints_run_apart_from_floats(void **state) {
    start_collating(4);
    ferry_future_release(submit("stack", FERRY_TUPLE(INT(1), INT(3))));
    ferry_future_release(submit("stack", FERRY_TUPLE(INT(2), ferry_float_create(0.5))));
    ferry_future_release(submit("stack", FERRY_TUPLE(INT(5), INT(6))));
    await_arrival();
    ferry_batch *batch = rig_next_batch();
    assert_value(ferry_batch_args(batch),
                 FERRY_TUPLE(ferry_tensor_create(FERRY_DTYPE_INT64, SHAPE(2), (int64_t[]){1, 5}),
                             ferry_tensor_create(FERRY_DTYPE_INT64, SHAPE(2), (int64_t[]){3, 6})));
    assert_true(ferry_tensor_is_from_numbers(ferry_value_item(ferry_batch_args(batch), 0)));
    echo_batch(batch);
    batch = rig_next_batch();
    assert_value(ferry_batch_args(batch),
                 FERRY_TUPLE(ferry_tensor_create(FERRY_DTYPE_INT64, SHAPE(1), (int64_t[]){2}),
                             ferry_tensor_create(FERRY_DTYPE_FLOAT64, SHAPE(1), (double[]){.5})));
    echo_batch(batch);
}

static void test_odd_calls_form_groups_of_their_own_oldest_first(void **state) {
    start_collating(8);
    ferry_value *odd[] = {
        FERRY_TUPLE(VECTOR(1, 2), TEXT("a")),
        FERRY_TUPLE(ferry_tensor_create(FERRY_DTYPE_UINT32, SHAPE(1), &(uint32_t){1}), TEXT("a")),
        FERRY_TUPLE(VECTOR(1), TEXT("b")),
        FERRY_LIST(VECTOR(1), TEXT("a")),
        FERRY_TUPLE(VECTOR(1)),
    };
    ferry_future *first = submit_one("stack", FERRY_TUPLE(VECTOR(7), TEXT("a")));
    ferry_future *futures[LENGTH(odd)];
    for (size_t i = 0; i < LENGTH(odd); i++) {
        futures[i] = submit_one("stack", ferry_value_retain(odd[i]));
    }
    ferry_future *last = submit_one("stack", FERRY_TUPLE(VECTOR(8), TEXT("a")));

    assert_next_batch(2, FERRY_TUPLE(TENSOR(SHAPE(2, 1), 7, 8), TEXT("a")));
    assert_returns(first, FERRY_TUPLE(VECTOR(7), TEXT("a")));
    assert_returns(last, FERRY_TUPLE(VECTOR(8), TEXT("a")));
    for (size_t i = 0; i < LENGTH(odd); i++) {
        ferry_batch *batch = rig_next_batch();
        assert_int_equal(ferry_batch_size(batch), 1);
        echo_batch(batch);
        assert_returns(futures[i], FERRY_TUPLE(odd[i]));
    }
}

static void test_other_result_leaves_go_to_every_caller(void **state) {
    start_collating(2);
    ferry_future *futures[] = {submit_one("stack", VECTOR(0)), submit_one("stack", VECTOR(0))};
    assert_ok(answer(rig_next_batch(), FERRY_TUPLE(TENSOR(SHAPE(2, 1), 0, 1), INT(9), TEXT("v"))));
    for (int i = 0; i < 2; i++) {
        assert_returns(futures[i], FERRY_TUPLE(VECTOR(i), INT(9), TEXT("v")));
    }
}

static void test_result_with_the_wrong_rows_fails_the_batch(void **state) {
    start_collating(2);
    struct {
        const char *method;
        ferry_value *result;
    } cases[] = {
        {"stack", VECTOR(1, 2, 3)},
        {"stack", FERRY_TUPLE(VECTOR(1, 2), VECTOR(1))},
        {"stack", ferry_tensor_create(FERRY_DTYPE_INT32, 0, NULL, &(int32_t){1})},
        {"stack", FERRY_LIST(INT(1), INT(2), INT(3))},
        {"concat", FERRY_MAP(TEXT("labels"), ferry_list_create(0, NULL))},
        {"concat", VECTOR(1)},
        {"list", FERRY_LIST(INT(1))},
        {"list", INT(1)},
    };
    for (size_t i = 0; i < LENGTH(cases); i++) {
        ferry_future *first = submit_one(cases[i].method, VECTOR(1));
        ferry_future *second = submit_one(cases[i].method, VECTOR(2));
        assert_status(answer(rig_next_batch(), cases[i].result), FERRY_INVALID_ARGUMENT);
        assert_fails(first, FERRY_INVALID_ARGUMENT);
        assert_fails(second, FERRY_INVALID_ARGUMENT);
        assert_true(last_error.may_have_run);
    }
    assert_next_call_works();
}

static void test_concat_joins_rows_and_gives_each_caller_its_own(void **state) {
    start_collating(8);
    ferry_future *first = submit_one("concat", TENSOR(SHAPE(2, 2), 1, 2, 3, 4));
    ferry_future *second = submit_one("concat", TENSOR(SHAPE(1, 2), 5, 6));
    assert_next_batch(3, TENSOR(SHAPE(3, 2), 1, 2, 3, 4, 5, 6));
    assert_returns(first, TENSOR(SHAPE(2, 2), 1, 2, 3, 4));
    assert_returns(second, TENSOR(SHAPE(1, 2), 5, 6));
}

static void test_concat_passes_numbers_that_agree(void **state) {
    start_collating(8);
    for (int i = 0; i < 3; i++) {
        ferry_future_release(submit_one("concat", FERRY_TUPLE(VECTOR(i), INT(i % 2))));
    }
    assert_next_batch(2, FERRY_TUPLE(VECTOR(0, 2), INT(0)));
    assert_next_batch(1, FERRY_TUPLE(VECTOR(1), INT(1)));
}

static void test_concat_refuses_calls_without_one_row_count(void **state) {
    start_collating(8);
    ferry_value *refused[] = {
        FERRY_TUPLE(VECTOR(1, 2), VECTOR(1)),
        FERRY_TUPLE(ferry_tensor_create(FERRY_DTYPE_INT32, SHAPE(0), NULL), VECTOR(1)),
        FERRY_TUPLE(ferry_tensor_create(FERRY_DTYPE_INT32, 0, NULL, &(int32_t){1})),
        FERRY_TUPLE(INT(1)),
    };
    for (size_t i = 0; i < LENGTH(refused); i++) {
        assert_fails(submit("concat", refused[i]), FERRY_INVALID_ARGUMENT);
        assert_false(last_error.may_have_run);
    }
}

static void test_concat_splits_a_large_call_and_joins_parts_in_order(void **state) {
    start_collating(2);
    ferry_future *future = submit_one("concat", VECTOR(1, 2, 3, 4, 5));
    ferry_batch *first = rig_next_batch();
    assert_value(ferry_batch_args(first), FERRY_TUPLE(VECTOR(1, 2)));
    assert_next_batch(2, VECTOR(3, 4));
    assert_next_batch(1, VECTOR(5));
    assert_ok(answer(first, VECTOR(10, 20)));
    assert_returns(future, VECTOR(10, 20, 3, 4, 5));
}

static void test_concat_splits_a_small_call_only_to_fill_a_batch(void **state) {
    start_collating(3);
    ferry_future_release(submit_one("concat", VECTOR(1, 2)));
    ferry_future_release(submit_one("concat", VECTOR(3, 4)));
    ferry_future *last = submit_one("concat", VECTOR(5, 6));
    assert_next_batch(2, VECTOR(1, 2));

    ferry_batch *full = NULL;
    assert_ok(ferry_queue_get(rig.queue, FERRY_FOREVER, patiently(), &full, &last_error));
    assert_value(ferry_batch_args(full), FERRY_TUPLE(VECTOR(3, 4, 5)));
    assert_ok(answer(full, VECTOR(3, 4, 5)));
    assert_next_batch(1, VECTOR(6));
    assert_returns(last, VECTOR(5, 6));
}

static void test_split_call_fails_with_its_first_failing_part(void **state) {
    start_collating(2);
    ferry_future *future = submit_one("concat", VECTOR(1, 2, 3, 4, 5, 6));
    assert_next_batch(2, VECTOR(1, 2));
    ferry_batch *batch = rig_next_batch();
    ferry_error cause = {.code = FERRY_ABORTED, .message = "second part"};
    assert_ok(ferry_batch_fail(batch, &cause, NULL, &last_error));
    ferry_batch_destroy(batch);
    assert_fails(future, FERRY_ABORTED);

    ferry_future_release(submit_one("concat", VECTOR(7)));
    assert_next_batch(1, VECTOR(7));
}

static void test_split_call_fails_if_its_results_cannot_be_joined(void **state) {
    start_collating(1);
    ferry_future *future = submit_one("concat", VECTOR(1, 2));
    assert_ok(answer(rig_next_batch(), TENSOR(SHAPE(1, 1), 1)));
    answer(rig_next_batch(), TENSOR(SHAPE(1, 2), 1, 2));
    assert_fails(future, FERRY_INVALID_ARGUMENT);
}

static void test_list_without_tensors_has_an_entry_for_each_row(void **state) {
    start_collating(2);
    ferry_future *futures[] = {submit_one("stack", VECTOR(0)), submit_one("stack", VECTOR(0))};
    assert_ok(answer(rig_next_batch(), FERRY_TUPLE(FERRY_LIST(TEXT("a"), INT(1)), VECTOR(5, 6))));
    assert_returns(futures[0], FERRY_TUPLE(TEXT("a"), ferry_tensor_create(FERRY_DTYPE_INT32, 0,
                                                                          NULL, &(int32_t){5})));
    assert_returns(futures[1], FERRY_TUPLE(INT(1), ferry_tensor_create(FERRY_DTYPE_INT32, 0, NULL,
                                                                       &(int32_t){6})));

    ferry_future *split = submit_one("concat", VECTOR(1, 2, 3));
    assert_ok(answer(rig_next_batch(), FERRY_LIST(TEXT("a"), TEXT("b"))));
    assert_ok(answer(rig_next_batch(), FERRY_LIST(TEXT("c"))));
    assert_returns(split, FERRY_LIST(TEXT("a"), TEXT("b"), TEXT("c")));
}

static ferry_value *no_rows_create(void) {
    return ferry_tensor_create(FERRY_DTYPE_INT32, SHAPE(0, 2), NULL);
}

static void test_call_of_no_rows_gets_none(void **state) {
    start_collating(4);
    ferry_future *alone = submit_one("concat", no_rows_create());
    assert_next_batch(0, no_rows_create());
    assert_returns(alone, no_rows_create());

    ferry_future *first = submit_one("concat", no_rows_create());
    ferry_future *second = submit_one("concat", TENSOR(SHAPE(1, 2), 1, 2));
    assert_next_batch(0, no_rows_create());
    assert_next_batch(1, TENSOR(SHAPE(1, 2), 1, 2));
    assert_returns(first, no_rows_create());
    assert_returns(second, TENSOR(SHAPE(1, 2), 1, 2));
    assert_int_equal(rig_stat("concat", "batches"), 3);
    assert_int_equal(rig_stat("concat", "rows"), 1);
}

static void test_list_takes_ragged_calls(void **state) {
    start_collating(4);
    ferry_future *first = submit_one("list", VECTOR(1, 2, 3));
    ferry_future *second = submit_one("list", TEXT("words"));
    assert_next_batch(2, FERRY_LIST(VECTOR(1, 2, 3), TEXT("words")));
    assert_returns(first, VECTOR(1, 2, 3));
    assert_returns(second, TEXT("words"));
}

static ferry_status send_tagged_rows(task *self, ferry_error *error) {
    ferry_client *client = ((ferry_client **)self->context)[self->number];
    uint64_t seed = self->number;
    ferry_status status = FERRY_OK;
    for (int i = 0; i < 150 && status == FERRY_OK; i++) {
        int64_t rows = 1 + (int64_t)random_below(&seed, 40);
        ferry_value *tags = ferry_tensor_create(FERRY_DTYPE_INT64, SHAPE(rows), NULL);
        ferry_value *wide = ferry_tensor_create(FERRY_DTYPE_INT8, SHAPE(rows, 999), NULL);
        random_fill(&seed, ferry_tensor_data(tags), ferry_tensor_size_bytes(tags));
        random_fill(&seed, ferry_tensor_data(wide), ferry_tensor_size_bytes(wide));
        status = try_echo(client, "rows", FERRY_TUPLE(tags, FERRY_MAP(TEXT("x"), wide)), error);
    }
    return status;
}

static ferry_status echo_few_rows(void *context, const ferry_value *args, const ferry_value *kwargs,
                                  ferry_value **out_result, ferry_error *error) {
    if (ferry_tensor_shape(ferry_value_item(args, 0))[0] > 16) {
        return ferry_fail(error, FERRY_INTERNAL, "the batch is above its size");
    }
    return echo_handler(context, args, kwargs, out_result, error);
}

static void test_many_clients_get_back_exactly_their_own_rows(void **state) {
    ferry_method_options options = {
        .batch_size = 16, .collate = FERRY_COLLATE_CONCAT, .num_threads = 3};
    assert_ok(ferry_server_bind(rig.server, "rows", echo_few_rows, NULL, &options, &last_error));
    rig_start();
    ferry_client *clients[8];
    for (size_t i = 0; i < LENGTH(clients); i++) {
        clients[i] = rig_client_create((ferry_client_options){0});
    }
    run_tasks(LENGTH(clients), send_tagged_rows, clients);
    for (size_t i = 0; i < LENGTH(clients); i++) {
        ferry_client_destroy(clients[i]);
    }
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        rig_test(test_stack_adds_an_axis_even_for_one_call),
        rig_test(test_stack_takes_at_most_the_batch_size_in_order),
        rig_test(test_maps_in_another_order_run_apart),
        rig_test(test_map_with_a_repeated_key_joins_no_other),
        rig_test(test_stack_makes_tensors_of_numbers_and_ints_run_apart_from_floats),
        rig_test(test_odd_calls_form_groups_of_their_own_oldest_first),
        rig_test(test_other_result_leaves_go_to_every_caller),
        rig_test(test_result_with_the_wrong_rows_fails_the_batch),
        rig_test(test_concat_joins_rows_and_gives_each_caller_its_own),
        rig_test(test_concat_passes_numbers_that_agree),
        rig_test(test_concat_refuses_calls_without_one_row_count),
        rig_test(test_concat_splits_a_large_call_and_joins_parts_in_order),
        rig_test(test_concat_splits_a_small_call_only_to_fill_a_batch),
        rig_test(test_split_call_fails_with_its_first_failing_part),
        rig_test(test_split_call_fails_if_its_results_cannot_be_joined),
        rig_test(test_list_without_tensors_has_an_entry_for_each_row),
        rig_test(test_call_of_no_rows_gets_none),
        rig_test(test_list_takes_ragged_calls),
        rig_test(test_many_clients_get_back_exactly_their_own_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
