// Limits and back-pressure, on each link.
#include "rig.h"

#define BUDGET_BYTES (4 * MIB)
#define BLOCK_BYTES (256 * KIB)

static void start_with_small_budget(void) {
    rig_create_server(&(ferry_server_options){.max_buffered_bytes = BUDGET_BYTES});
    rig_start();
    assert_next_call_works();
}

// A refusal may come from either end.
static void assert_too_large(ferry_value *args) {
    assert_status(try_echo(rig.client, "echo", args, &last_error), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("max_message_bytes");
    assert_false(last_error.may_have_run);
    assert_next_call_works();
}

static void test_call_above_the_servers_limit_is_refused(void **state) {
    rig_create_server(&(ferry_server_options){.max_message_bytes = MIB});
    rig_start();
    assert_too_large(FERRY_TUPLE(random_block(1, MIB))); // Before the limit is known.
    assert_too_large(FERRY_TUPLE(random_block(1, MIB)));
    assert_ok(try_echo(rig.client, "echo", FERRY_TUPLE(random_block(1, MIB - KIB)), &last_error));
}

static void test_call_above_the_clients_limit_is_refused(void **state) {
    rig_replace_client((ferry_client_options){.max_message_bytes = 64 * KIB});
    assert_too_large(FERRY_TUPLE(random_block(1, 64 * KIB)));
}

static void test_reply_above_the_clients_limit_fails_only_its_call(void **state) {
    rig_replace_client((ferry_client_options){.max_message_bytes = 64 * KIB});
    ferry_future *oversized = submit("queued", NULL);
    ferry_future *other = submit("queued", FERRY_TUPLE(INT(1)));
    ferry_batch *batch = rig_next_batch();
    ferry_value *result = random_block(1, MIB);
    ferry_batch_reply(batch, result, NULL);
    ferry_value_release(result);
    ferry_batch_destroy(batch);
    assert_fails(oversized, FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("max_message_bytes");
    assert_true(last_error.may_have_run);
    echo_batch(rig_next_batch());
    assert_returns(other, FERRY_TUPLE(INT(1)));
}

static void test_nesting_passes_up_to_its_limit(void **state) {
    ferry_value *deepest = FERRY_TUPLE(nested_lists_create(FERRY_MAX_DEPTH));
    assert_ok(try_echo(rig.client, "echo", deepest, &last_error));
    ferry_value *too_deep = FERRY_TUPLE(nested_lists_create(2 * FERRY_MAX_DEPTH));
    assert_status(try_echo(rig.client, "echo", too_deep, &last_error), FERRY_INVALID_ARGUMENT);
    assert_mentions("64");
    assert_next_call_works();
}

static void test_calls_above_max_pending_are_refused(void **state) {
    ferry_method_options options = {.collate = FERRY_COLLATE_NONE, .max_pending = 2};
    assert_ok(ferry_server_bind_queue(rig.server, "few", rig.queue, &options, &last_error));
    rig_start();
    ferry_future *futures[] = {submit("few", NULL), submit("few", NULL)};
    assert_fails(submit("few", NULL), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("max_pending");
    assert_false(last_error.may_have_run);
    for (size_t i = 0; i < 2 * LENGTH(futures); i++) {
        echo_batch(rig_next_batch());
        assert_ok(finish(futures[i % 2], NULL));
        futures[i % 2] = submit("few", NULL);
    }
    ferry_future_release(futures[0]);
    ferry_future_release(futures[1]);
}

static void test_sender_of_more_than_max_pending_waits_instead_of_failing(void **state) {
    static ferry_future *futures[70000];
    for (size_t i = 0; i < LENGTH(futures); i++) {
        futures[i] = submit("echo", FERRY_TUPLE(INT((int64_t)i)));
    }
    for (size_t i = 0; i < LENGTH(futures); i++) {
        assert_returns(futures[i], FERRY_TUPLE(INT((int64_t)i)));
    }
}

static ferry_status send_blocks(task *self, ferry_error *error) {
    ferry_client *client = ((ferry_client **)self->context)[self->number];
    ferry_future *futures[100] = {0};
    ferry_value *args = FERRY_TUPLE(random_block(self->number, BLOCK_BYTES));
    ferry_request request = {.method = "echo", .args = args, .deadline_ns = patiently()};
    ferry_status status = FERRY_OK;
    for (size_t i = 0; i < LENGTH(futures) && status == FERRY_OK; i++) {
        status = ferry_client_submit(client, &request, &futures[i], error);
    }
    for (size_t i = 0; i < LENGTH(futures); i++) {
        if (status == FERRY_OK) {
            ferry_future_wait(futures[i], FERRY_FOREVER, error);
            status = ferry_future_result(futures[i], NULL, NULL, error);
        }
        ferry_future_release(futures[i]);
    }
    ferry_value_release(args);
    return status;
}

static void test_fast_senders_share_a_small_budget_without_failing(void **state) {
    start_with_small_budget();
    ferry_client *clients[6];
    for (size_t i = 0; i < LENGTH(clients); i++) {
        clients[i] = rig_client_create((ferry_client_options){0});
    }
    run_tasks(LENGTH(clients), send_blocks, clients);
    for (size_t i = 0; i < LENGTH(clients); i++) {
        ferry_client_destroy(clients[i]);
    }
}

static void test_message_larger_than_the_budget_still_passes(void **state) {
    start_with_small_budget();
    for (int i = 0; i < 3; i++) {
        ferry_value *args = FERRY_TUPLE(random_block(i, 3 * BUDGET_BYTES));
        assert_ok(try_echo(rig.client, "echo", args, &last_error));
    }
}

// Submits numbered blocks that nobody answers, until the client's own queue is full too.
static size_t fill_with_no_wait(ferry_future **futures, size_t capacity) {
    ferry_status status = FERRY_OK;
    size_t count = 0;
    while (status == FERRY_OK && count < capacity) {
        ferry_value *args = FERRY_TUPLE(random_block(count, BLOCK_BYTES));
        ferry_request request = {.method = "queued", .args = args, .no_wait = true};
        status = ferry_client_submit(rig.client, &request, &futures[count], &last_error);
        ferry_value_release(args);
        count += status == FERRY_OK;
    }
    assert_status(status, FERRY_ABORTED);
    return count;
}

static void test_no_wait_queues_calls_in_order_until_the_queue_is_full(void **state) {
    start_with_small_budget();
    ferry_future *futures[4096];
    size_t count = fill_with_no_wait(futures, LENGTH(futures));
    for (size_t i = 0; i < count; i++) {
        assert_in_range(rig_stat("queued", "pending"), 0, 2 * BUDGET_BYTES / BLOCK_BYTES);
        echo_batch(rig_next_batch());
        assert_returns(futures[i], FERRY_TUPLE(random_block(i, BLOCK_BYTES)));
    }
}

static void test_sender_without_credit_waits_until_its_deadline(void **state) {
    start_with_small_budget();
    ferry_future *futures[4096];
    size_t count = fill_with_no_wait(futures, LENGTH(futures));
    ferry_request request = {.method = "queued",
                             .args = FERRY_TUPLE(random_block(0, BLOCK_BYTES)),
                             .deadline_ns = in_a_moment()};
    ferry_future *blocked = submit_request(rig.client, request);
    assert_true(ferry_now_ns() >= request.deadline_ns);
    assert_fails(blocked, FERRY_DEADLINE_EXCEEDED);
    assert_false(last_error.may_have_run);

    // Cancels need no credit, and bring it back.
    for (size_t i = count; i-- > 0;) {
        assert_true(ferry_future_cancel(futures[i]));
        ferry_future_release(futures[i]);
    }
    assert_next_call_works();
    rig_await_pending("queued", 0);
}

static void test_budget_comes_back_when_a_client_goes(void **state) {
    start_with_small_budget();
    for (int round = 0; round < 4; round++) {
        for (size_t i = 0; i < 2 * BUDGET_BYTES / BLOCK_BYTES; i++) {
            ferry_request request = {.method = "queued",
                                     .args = FERRY_TUPLE(random_block(i, BLOCK_BYTES)),
                                     .no_wait = true};
            ferry_future_release(submit_request(rig.client, request));
        }
        ferry_client_close(rig.client);
        rig_replace_client((ferry_client_options){0});
        assert_ok(try_echo(rig.client, "echo", FERRY_TUPLE(random_block(0, MIB)), &last_error));
    }
}

static void test_batch_past_its_handler_timeout_fails_and_makes_the_server_unready(void **state) {
    ferry_method_options options = {.handler_timeout_ns = -1};
    assert_status(ferry_server_bind_queue(rig.server, "timed", rig.queue, &options, &last_error),
                  FERRY_INVALID_ARGUMENT);
    options.handler_timeout_ns = MOMENT_NS;
    assert_ok(ferry_server_bind_queue(rig.server, "timed", rig.queue, &options, &last_error));
    rig_start();
    ferry_future *future = submit("timed", FERRY_TUPLE(INT(1)));
    ferry_batch *batch = rig_next_batch();
    assert_fails(future, FERRY_DEADLINE_EXCEEDED);
    assert_mentions("handler_timeout");
    assert_true(last_error.may_have_run);
    assert_false(ferry_server_is_ready(rig.server));
    assert_int_equal(rig_stat("timed", "running"), 1);
    echo_batch(batch);
    for (int64_t deadline_ns = patiently(); !ferry_server_is_ready(rig.server);) {
        assert_true(ferry_now_ns() < deadline_ns);
        ferry_server_wait(rig.server, ferry_deadline_after(FERRY_MILLISECOND), NULL);
    }
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        rig_test(test_call_above_the_servers_limit_is_refused),
        started_test(test_call_above_the_clients_limit_is_refused),
        started_test(test_reply_above_the_clients_limit_fails_only_its_call),
        started_test(test_nesting_passes_up_to_its_limit),
        rig_test(test_calls_above_max_pending_are_refused),
        started_test(test_sender_of_more_than_max_pending_waits_instead_of_failing),
        rig_test(test_batch_past_its_handler_timeout_fails_and_makes_the_server_unready),
        rig_test(test_fast_senders_share_a_small_budget_without_failing),
        rig_test(test_message_larger_than_the_budget_still_passes),
        rig_test(test_no_wait_queues_calls_in_order_until_the_queue_is_full),
        rig_test(test_sender_without_credit_waits_until_its_deadline),
        rig_test(test_budget_comes_back_when_a_client_goes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
