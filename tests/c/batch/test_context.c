// A batch's context, and failing one of its calls.
#include "rig.h"

static const ferry_error refusal = {.code = FERRY_NOT_FOUND, .message = "no such row"};

static void start_with(size_t batch_size, ferry_method_options options) {
    assert_ok(ferry_queue_set_batch_size(rig.queue, batch_size, &last_error));
    assert_ok(ferry_server_bind_queue(rig.server, "f", rig.queue, &options, &last_error));
    rig_start();
}

static ferry_future *send_in(ferry_value *argument) {
    ferry_future *future = submit("f", FERRY_TUPLE(argument));
    await_arrival();
    return future;
}

static ferry_context *context_of(ferry_batch *batch) {
    ferry_context *context = NULL;
    assert_ok(ferry_batch_context(batch, &context, &last_error));
    return context;
}

// Takes over `result`, and destroys the batch.
static void reply_with(ferry_batch *batch, ferry_value *result) {
    assert_ok(ferry_batch_reply(batch, result, &last_error));
    ferry_value_release(result);
    ferry_batch_destroy(batch);
}

// Takes over `args` and `kwargs`.
static void assert_specs(const ferry_context *context, size_t index, ferry_value *args,
                         ferry_value *kwargs) {
    ferry_value *specs = ferry_context_call_specs(context, index);
    assert_value(specs, FERRY_TUPLE(args, kwargs ?: ferry_map_create(0, NULL)));
    ferry_value_release(specs);
}

static void test_calls_have_their_rows_callers_and_deadlines(void **state) {
    start_with(4, (ferry_method_options){.collate = FERRY_COLLATE_CONCAT});
    ferry_client *other = rig_client_create((ferry_client_options){0});
    int64_t earliest_ns = patiently();
    ferry_future *timed = submit_request(
        other,
        (ferry_request){.method = "f", .args = FERRY_TUPLE(VECTOR(1)), .deadline_ns = patiently()});
    rig_await_pending("f", 1);
    ferry_future *whole = send_in(VECTOR(2));
    ferry_future *split = send_in(VECTOR(3, 4, 5, 6, 7));
    ferry_batch *batch = rig_next_batch();
    ferry_context *context = context_of(batch);
    assert_int_equal(ferry_context_call_count(context), 3);
    const ferry_call_info *calls[3];
    for (size_t index = 0; index < 3; index++) {
        calls[index] = ferry_context_call(context, index);
        assert_int_equal(calls[index]->first_row, index);
        assert_int_equal(calls[index]->rows, index < 2 ? 1 : 2);
    }
    assert_int_not_equal(calls[0]->caller, calls[1]->caller);
    assert_int_equal(calls[1]->caller, calls[2]->caller);
    assert_in_range(calls[0]->deadline_ns, earliest_ns - FERRY_SECOND, patiently());
    assert_specs(context, 2, FERRY_TUPLE(ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(5))), NULL);
    ferry_context_release(context);
    echo_batch(batch);
    echo_batch(rig_next_batch());
    assert_returns(timed, FERRY_TUPLE(VECTOR(1)));
    assert_returns(whole, FERRY_TUPLE(VECTOR(2)));
    assert_returns(split, FERRY_TUPLE(VECTOR(3, 4, 5, 6, 7)));
    ferry_client_destroy(other);
}

static void test_batch_is_cancelled_once_every_caller_has_gone(void **state) {
    start_with(2, (ferry_method_options){0});
    ferry_future *futures[] = {send_in(VECTOR(1)), send_in(VECTOR(2))};
    ferry_batch *batch = rig_next_batch();
    ferry_context *context = context_of(batch);
    for (size_t index = 0; index < 2; index++) {
        assert_false(ferry_context_is_cancelled(context));
        assert_false(ferry_context_call_is_cancelled(context, index));
        assert_true(ferry_future_cancel(futures[index]));
        ferry_future_release(futures[index]);
        await_arrival();
        assert_true(ferry_context_call_is_cancelled(context, index));
    }
    assert_true(ferry_context_is_cancelled(context));
    ferry_context_release(context);
    ferry_batch_destroy(batch);
}

static void test_failed_call_ends_at_once_and_is_not_retried(void **state) {
    start_with(3, (ferry_method_options){.retry_alone = FERRY_TOGGLE_ON});
    ferry_future *futures[] = {send_in(VECTOR(0)), send_in(VECTOR(1)), send_in(VECTOR(2))};
    ferry_batch *batch = rig_next_batch();
    ferry_context *context = context_of(batch);
    assert_ok(ferry_context_fail_call(context, 1, &refusal, NULL, &last_error));
    assert_ok(ferry_context_fail_call(context, 1, &refusal, NULL, &last_error));
    assert_fails(futures[1], FERRY_NOT_FOUND);
    assert_true(last_error.may_have_run);
    ferry_context_release(context);
    assert_ok(ferry_batch_fail(batch, &refusal, NULL, &last_error));
    ferry_batch_destroy(batch);
    batch = rig_next_batch();
    assert_value(ferry_batch_args(batch), FERRY_TUPLE(TENSOR(SHAPE(2, 1), 0, 2)));
    echo_batch(batch);
    assert_returns(futures[0], FERRY_TUPLE(VECTOR(0)));
    assert_returns(futures[2], FERRY_TUPLE(VECTOR(2)));
    assert_int_equal(rig_stat("f", "errors"), 1);
}

static void test_failing_a_part_takes_the_rest_of_its_call_out_of_the_queue(void **state) {
    start_with(2, (ferry_method_options){.collate = FERRY_COLLATE_CONCAT});
    ferry_future *split = send_in(VECTOR(1, 2, 3, 4, 5));
    ferry_future *later = send_in(VECTOR(6));
    ferry_batch *batch = rig_next_batch();
    ferry_context *context = context_of(batch);
    assert_ok(ferry_context_fail_call(context, 0, &refusal, NULL, &last_error));
    ferry_context_release(context);
    echo_batch(batch);
    echo_batch(rig_next_batch());
    assert_fails(split, FERRY_NOT_FOUND);
    assert_returns(later, FERRY_TUPLE(VECTOR(6)));
}

static void test_context_outlives_its_batch_and_its_server(void **state) {
    start_with(2, (ferry_method_options){.keeps_keywords = true});
    ferry_future *futures[2];
    for (size_t index = 0; index < 2; index++) {
        futures[index] = submit_request(
            rig.client, (ferry_request){.method = "f",
                                        .args = FERRY_TUPLE(VECTOR(1, 2), INT(3)),
                                        .kwargs = FERRY_MAP(TEXT("name"), TEXT("secret"))});
    }
    await_arrival();
    ferry_batch *batch = rig_next_batch();
    ferry_context *context = context_of(batch);
    assert_ptr_equal(context_of(batch), context);
    ferry_context_release(context);
    assert_true(ferry_future_cancel(futures[0]));
    await_arrival();
    assert_ok(ferry_batch_reply(batch, ferry_value_item(ferry_batch_args(batch), 0), &last_error));
    ferry_context *late = NULL;
    assert_status(ferry_batch_context(batch, &late, &last_error), FERRY_FAILED_PRECONDITION);
    ferry_batch_destroy(batch);
    ferry_future_release(futures[0]);
    assert_returns(futures[1], VECTOR(1, 2));
    rig_create_server(NULL);
    assert_true(ferry_context_call_is_cancelled(context, 0));
    assert_false(ferry_context_call_is_cancelled(context, 1));
    assert_specs(context, 1,
                 FERRY_TUPLE(ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(2)),
                             ferry_spec_create(FERRY_DTYPE_INT64, 0, NULL)),
                 FERRY_MAP(TEXT("name"), TEXT("")));
    assert_status(ferry_context_fail_call(context, 1, &refusal, NULL, &last_error),
                  FERRY_FAILED_PRECONDITION);
    ferry_context_release(context);
}

static void test_context_outlives_a_batch_that_was_dropped(void **state) {
    start_with(1, (ferry_method_options){0});
    ferry_future *future = send_in(VECTOR(1));
    ferry_batch *batch = rig_next_batch();
    ferry_context *context = context_of(batch);
    ferry_batch_destroy(batch);
    assert_fails(future, FERRY_CANCELLED);
    assert_status(ferry_context_fail_call(context, 0, &refusal, NULL, &last_error),
                  FERRY_FAILED_PRECONDITION);
    ferry_context_release(context);
}

static void test_failure_in_a_result_fails_only_the_call_that_gets_it(void **state) {
    start_with(5, (ferry_method_options){.collate = FERRY_COLLATE_LIST});
    ferry_future *futures[5];
    for (int index = 0; index < 5; index++) {
        futures[index] = send_in(INT(index));
    }
    ferry_batch *batch = rig_next_batch();
    ferry_error other = {.code = FERRY_ABORTED, .message = "another"};
    ferry_value *given = TEXT("why");
    ferry_value *detailed = ferry_batch_failure_create(batch, &other, given);
    ferry_value_release(given);
    ferry_value *handle = ferry_handle_create((ferry_handle){0, 0});
    reply_with(batch, FERRY_LIST(ferry_batch_failure_create(batch, &refusal, NULL), INT(1),
                                 FERRY_MAP(TEXT("deep"), detailed), ferry_value_retain(handle),
                                 ferry_batch_failure_create(batch, &refusal, NULL)));
    assert_fails(futures[0], FERRY_NOT_FOUND);
    assert_mentions("no such row");
    assert_returns(futures[1], INT(1));
    ferry_value *details = NULL;
    assert_ok(ferry_future_wait(futures[2], patiently(), &last_error));
    assert_status(ferry_future_result(futures[2], NULL, &details, &last_error), FERRY_ABORTED);
    assert_value(details, TEXT("why"));
    ferry_value_release(details);
    ferry_future_release(futures[2]);
    assert_returns(futures[3], handle);
    assert_fails(futures[4], FERRY_NOT_FOUND);
}

static ferry_status refuse_odd(void *unused, const ferry_value *args, const ferry_value *kwargs,
                               ferry_value **out_result, ferry_error *error) {
    ferry_context *context = NULL;
    ferry_status status = ferry_batch_context(ferry_handled_batch(), &context, error);
    const int32_t *numbers = ferry_tensor_data(ferry_value_item(args, 0));
    for (size_t index = 0; status == FERRY_OK && index < ferry_context_call_count(context);
         index++) {
        if (numbers[ferry_context_call(context, index)->first_row] % 2) {
            status = ferry_context_fail_call(context, index, &refusal, NULL, error);
        }
    }
    ferry_context_release(context);
    *out_result = status == FERRY_OK ? ferry_value_retain(args) : NULL;
    return status;
}

static void test_handler_reaches_the_context_of_its_batch(void **state) {
    ferry_method_options options = {.batch_size = 2, .max_wait_ns = PATIENCE_NS};
    assert_ok(ferry_server_bind(rig.server, "f", refuse_odd, NULL, &options, &last_error));
    rig_start();
    ferry_future *odd = send_in(VECTOR(1));
    assert_returns(send_in(VECTOR(2)), FERRY_TUPLE(VECTOR(2)));
    assert_fails(odd, FERRY_NOT_FOUND);
    assert_null(ferry_handled_batch());
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        rig_test(test_calls_have_their_rows_callers_and_deadlines),
        rig_test(test_batch_is_cancelled_once_every_caller_has_gone),
        rig_test(test_failed_call_ends_at_once_and_is_not_retried),
        rig_test(test_failing_a_part_takes_the_rest_of_its_call_out_of_the_queue),
        rig_test(test_context_outlives_its_batch_and_its_server),
        rig_test(test_context_outlives_a_batch_that_was_dropped),
        rig_test(test_failure_in_a_result_fails_only_the_call_that_gets_it),
        rig_test(test_handler_reaches_the_context_of_its_batch),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
