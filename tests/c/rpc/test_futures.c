// How a call ends: futures, deadlines, cancellation and callbacks, on each link.
#include "rig.h"

static ferry_future *submit_until(const char *method, int64_t deadline_ns) {
    return submit_request(rig.client,
                          (ferry_request){.method = method, .deadline_ns = deadline_ns});
}

// Keeps the one thread of "hold" busy until the gate opens.
static ferry_future *occupy_handler(void) {
    ferry_future *future = submit("hold", NULL);
    assert_true(counter_await(&rig.entered, 1));
    return future;
}

static void assert_nothing_else_ran(ferry_future *occupier) {
    rig_await_pending("hold", 0);
    counter_raise(&rig.gate);
    assert_ok(finish(occupier, NULL));
    assert_ok(finish(submit("hold", NULL), NULL));
    assert_int_equal(counter_get(&rig.entered), 2);
}

static void test_replies_may_come_in_any_order(void **state) {
    ferry_future *first = submit("queued", FERRY_TUPLE(INT(1)));
    ferry_future *second = submit("queued", FERRY_TUPLE(INT(2)));
    ferry_batch *overtaken = rig_next_batch();
    echo_batch(rig_next_batch());
    assert_returns(second, FERRY_TUPLE(INT(2)));
    assert_false(ferry_future_is_done(first));
    echo_batch(overtaken);
    assert_returns(first, FERRY_TUPLE(INT(1)));
}

static void test_wait_running_out_leaves_the_call_running(void **state) {
    ferry_future *future = submit("queued", FERRY_TUPLE(INT(1)));
    assert_status(ferry_future_wait(future, in_a_moment(), &last_error), FERRY_DEADLINE_EXCEEDED);
    assert_status(ferry_future_result(future, NULL, NULL, &last_error), FERRY_FAILED_PRECONDITION);
    echo_batch(rig_next_batch());
    assert_returns(ferry_future_retain(future), FERRY_TUPLE(INT(1)));
    assert_returns(future, FERRY_TUPLE(INT(1)));
}

static void test_expired_call_never_reaches_the_handler(void **state) {
    ferry_future *occupier = occupy_handler();
    int64_t deadline_ns = in_a_moment();
    assert_fails(submit_until("hold", deadline_ns), FERRY_DEADLINE_EXCEEDED);
    assert_true(ferry_now_ns() >= deadline_ns);
    await_arrival();
    assert_nothing_else_ran(occupier);
}

static void test_call_past_its_deadline_is_not_sent(void **state) {
    assert_next_call_works();
    assert_fails(submit_until("queued", ferry_now_ns() - 1), FERRY_DEADLINE_EXCEEDED);
    assert_false(last_error.may_have_run);
    await_arrival();
    assert_int_equal(rig_stat("queued", "calls"), 0);
}

static void test_blocking_call_returns_while_its_handler_runs_on(void **state) {
    assert_next_call_works();
    ferry_request request = {.method = "hold", .deadline_ns = in_a_moment()};
    assert_status(ferry_client_call(rig.client, &request, NULL, NULL, &last_error),
                  FERRY_DEADLINE_EXCEEDED);
    assert_true(last_error.may_have_run);
    counter_raise(&rig.gate);
    assert_returns(submit("hold", FERRY_TUPLE(INT(2))), FERRY_TUPLE(INT(2)));
}

static void test_cancelled_call_never_reaches_the_handler(void **state) {
    ferry_future *occupier = occupy_handler();
    ferry_future *future = submit("hold", NULL);
    rig_await_pending("hold", 1);
    assert_true(ferry_future_cancel(future));
    assert_false(ferry_future_cancel(future));
    assert_fails(future, FERRY_CANCELLED);
    assert_nothing_else_ran(occupier);
}

static void test_call_of_a_closed_client_never_reaches_the_handler(void **state) {
    ferry_future *occupier = occupy_handler();
    ferry_client *other = rig_client_create((ferry_client_options){0});
    ferry_future *future = submit_request(other, (ferry_request){.method = "hold"});
    rig_await_pending("hold", 1);
    ferry_client_close(other);
    ferry_client_destroy(other);
    assert_fails(future, FERRY_CANCELLED);
    assert_nothing_else_ran(occupier);
}

static void test_late_reply_to_a_cancelled_call_is_dropped(void **state) {
    ferry_future *future = submit("queued", FERRY_TUPLE(random_block(1, MIB)));
    ferry_batch *batch = rig_next_batch();
    assert_true(ferry_future_cancel(future));
    echo_batch(batch);
    assert_next_call_works();
    assert_fails(future, FERRY_CANCELLED);
    assert_true(last_error.may_have_run);
}

static void test_cancel_after_the_end_changes_nothing(void **state) {
    ferry_future *future = submit("echo", FERRY_TUPLE(INT(1)));
    assert_ok(ferry_future_wait(future, patiently(), &last_error));
    assert_false(ferry_future_cancel(future));
    assert_returns(future, FERRY_TUPLE(INT(1)));
}

static void test_cancelling_large_calls_midway_keeps_the_link_in_step(void **state) {
    assert_next_call_works();
    for (int i = 0; i < 6; i++) {
        ferry_future *future = submit("queued", FERRY_TUPLE(random_block(i, 12 * MIB)));
        assert_true(ferry_future_cancel(future));
        assert_fails(future, FERRY_CANCELLED);
    }
    await_arrival();
    rig_await_pending("queued", 0);
}

// Deadlines, cancels and replies meet in every order, and each call still ends once.
static ferry_status race_endings(task *self, ferry_error *error) {
    uint64_t seed = self->number;
    for (int i = 0; i < 300; i++) {
        ferry_value *args = FERRY_TUPLE(random_block(seed, i % 8 ? 8 : 100 * KIB));
        int64_t timeout_ns = (int64_t)random_below(&seed, FERRY_MILLISECOND / 2);
        ferry_request request = {
            .method = "echo", .args = args, .deadline_ns = ferry_deadline_after(timeout_ns)};
        ferry_future *future = NULL;
        ferry_value *result = NULL;
        ferry_status status = ferry_client_submit(rig.client, &request, &future, error);
        bool is_right = false;
        if (status == FERRY_OK) {
            bool is_cancelled = i % 3 == 0 && ferry_future_cancel(future);
            ferry_future_wait(future, patiently(), error);
            status = ferry_future_result(future, &result, NULL, error);
            is_right = is_cancelled ? status == FERRY_CANCELLED
                                    : status == FERRY_DEADLINE_EXCEEDED ||
                                          (status == FERRY_OK && ferry_value_equal(result, args));
        }
        ferry_value_release(result);
        ferry_value_release(args);
        ferry_future_release(future);
        if (!is_right) {
            return ferry_fail(error, FERRY_INTERNAL, "call %d: %s", i, ferry_status_name(status));
        }
    }
    return FERRY_OK;
}

static void test_racing_endings_leave_the_connection_usable(void **state) {
    assert_next_call_works();
    run_tasks(4, race_endings, NULL);
    assert_next_call_works();
    rig_await_pending("echo", 0);
}

static void test_dropped_future_still_runs_its_call(void **state) {
    counter_raise(&rig.gate);
    for (int i = 0; i < 100; i++) {
        ferry_future_release(submit("hold", FERRY_TUPLE(random_block(i, i * KIB))));
    }
    assert_true(counter_await(&rig.entered, 100));
}

static void test_no_reply_call_runs_after_its_client_has_gone(void **state) {
    ferry_future *occupier = occupy_handler();
    ferry_client *other = rig_client_create((ferry_client_options){0});
    ferry_request request = {.method = "hold", .no_reply = true};
    assert_returns(submit_request(other, request), ferry_none_create());
    ferry_client_destroy(other);
    rig_await_pending("hold", 1);
    rig_await_connections(1);
    counter_raise(&rig.gate);
    assert_true(counter_await(&rig.entered, 2));
    assert_ok(finish(occupier, NULL));
}

static void test_no_reply_calls_give_their_credit_back(void **state) {
    counter_raise(&rig.gate);
    for (int i = 0; i < 20000; i++) {
        ferry_request request = {.method = "hold", .no_reply = true, .deadline_ns = patiently()};
        ferry_future_release(submit_request(rig.client, request));
    }
    assert_true(counter_await(&rig.entered, 20000));
}

static void raise_counter(void *context, ferry_future *future) {
    if (ferry_future_is_done(future)) {
        counter_raise(context);
    }
}

static void test_callback_runs_once_with_nobody_waiting(void **state) {
    ferry_future *future = submit("queued", NULL);
    assert_ok(ferry_future_on_done(future, raise_counter, &rig.entered, &last_error));
    assert_status(ferry_future_on_done(future, raise_counter, &rig.entered, &last_error),
                  FERRY_ALREADY_EXISTS);
    ferry_future_release(future);
    assert_int_equal(counter_get(&rig.entered), 0);
    echo_batch(rig_next_batch());
    assert_true(counter_await(&rig.entered, 1));
    ferry_client_close(rig.client);
    assert_int_equal(counter_get(&rig.entered), 1);
}

static void test_callback_of_an_ended_call_runs_at_once(void **state) {
    ferry_future *future = submit("echo", NULL);
    assert_ok(ferry_future_wait(future, patiently(), &last_error));
    assert_ok(ferry_future_on_done(future, raise_counter, &rig.entered, &last_error));
    assert_int_equal(counter_get(&rig.entered), 1);
    ferry_future_release(future);
}

static void test_callback_runs_on_a_deadline_with_nobody_waiting(void **state) {
    ferry_future *future = submit_until("queued", in_a_moment());
    assert_ok(ferry_future_on_done(future, raise_counter, &rig.entered, &last_error));
    assert_true(counter_await(&rig.entered, 1));
    assert_fails(future, FERRY_DEADLINE_EXCEEDED);
}

static void submit_next(void *context, ferry_future *ended) {
    if (ferry_future_result(ended, NULL, NULL, NULL) != FERRY_OK) {
        return;
    }
    counter_raise(&rig.entered);
    ferry_future *next = NULL;
    if (counter_get(&rig.entered) < 50 &&
        ferry_client_submit(rig.client, &(ferry_request){.method = "echo"}, &next, NULL) ==
            FERRY_OK) {
        ferry_future_on_done(next, submit_next, NULL, NULL);
        ferry_future_release(next);
    }
}

static void test_callback_may_submit_the_next_call(void **state) {
    ferry_future *first = submit("echo", NULL);
    assert_ok(ferry_future_on_done(first, submit_next, NULL, &last_error));
    ferry_future_release(first);
    assert_true(counter_await(&rig.entered, 50));
}

static void cancel_other(void *other, ferry_future *ended) {
    if (!ferry_future_is_done(other) && ferry_future_cancel(other)) {
        counter_raise(&rig.entered);
    }
}

static void test_callback_may_cancel_a_call_of_the_connection_that_closes(void **state) {
    assert_next_call_works();
    ferry_future *first = submit("queued", NULL);
    ferry_future *second = submit("queued", NULL);
    assert_ok(ferry_future_on_done(first, cancel_other, second, &last_error));
    ferry_client_close(rig.client);
    assert_int_equal(counter_get(&rig.entered), 1);
    assert_fails(first, FERRY_CANCELLED);
    assert_fails(second, FERRY_CANCELLED);
}

static void test_no_reply_calls_outlive_a_client_that_never_connected(void **state) {
    for (size_t i = 0; i < 30; i++) {
        ferry_request request = {
            .method = "queued", .args = FERRY_TUPLE(random_block(i, 8000)), .no_reply = true};
        ferry_future_release(submit_request(rig.client, request));
    }
    rig_replace_client((ferry_client_options){0});
    rig_await_pending("queued", 30);
}

static bool interrupt_once_entered(void) {
    return counter_get(&rig.entered) > 0;
}

static void test_interrupt_cancels_a_blocking_call(void **state) {
    ferry_request request = {.method = "hold", .deadline_ns = patiently()};
    ferry_interrupt_set_check(interrupt_once_entered);
    ferry_status status = ferry_client_call(rig.client, &request, NULL, NULL, &last_error);
    ferry_interrupt_set_check(NULL);
    assert_status(status, FERRY_CANCELLED);
    assert_next_call_works();
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        started_test(test_replies_may_come_in_any_order),
        started_test(test_wait_running_out_leaves_the_call_running),
        started_test(test_expired_call_never_reaches_the_handler),
        started_test(test_call_past_its_deadline_is_not_sent),
        started_test(test_blocking_call_returns_while_its_handler_runs_on),
        started_test(test_cancelled_call_never_reaches_the_handler),
        started_test(test_call_of_a_closed_client_never_reaches_the_handler),
        started_test(test_late_reply_to_a_cancelled_call_is_dropped),
        started_test(test_cancel_after_the_end_changes_nothing),
        started_test(test_cancelling_large_calls_midway_keeps_the_link_in_step),
        started_test(test_racing_endings_leave_the_connection_usable),
        started_test(test_dropped_future_still_runs_its_call),
        started_test(test_no_reply_call_runs_after_its_client_has_gone),
        started_test(test_no_reply_calls_give_their_credit_back),
        started_test(test_callback_runs_once_with_nobody_waiting),
        started_test(test_callback_of_an_ended_call_runs_at_once),
        started_test(test_callback_runs_on_a_deadline_with_nobody_waiting),
        started_test(test_callback_may_submit_the_next_call),
        started_test(test_callback_may_cancel_a_call_of_the_connection_that_closes),
        started_test(test_no_reply_calls_outlive_a_client_that_never_connected),
        started_test(test_interrupt_cancels_a_blocking_call),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
