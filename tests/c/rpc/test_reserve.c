// One method's waiting calls have used up a client's credit, and its other methods go on.
#include "rig.h"

#define BUDGET_BYTES (3 * MIB)
#define BLOCK_BYTES (128 * KIB)

enum {
    BLOCK_CALLS = 24,    // Three times the client's share of the budget.
    SMALL_CALLS = 24000, // More than its third of 65,536.
    OTHER_CALLS = 700,   // More than the reserve, and than twice that.
};

static ferry_future *futures[SMALL_CALLS];

static ferry_future *submit_without_waiting(const char *method, ferry_value *args) {
    return submit_request(rig.client,
                          (ferry_request){.method = method, .args = args, .no_wait = true});
}

static void fill_with_blocks(void) {
    rig_create_server(&(ferry_server_options){.max_buffered_bytes = BUDGET_BYTES});
    rig_start();
    for (size_t index = 0; index < BLOCK_CALLS; index++) {
        futures[index] =
            submit_without_waiting("queued", FERRY_TUPLE(random_block(index, BLOCK_BYTES)));
    }
}

// They got no more room than the credit, and kept their order.
static void answer_blocks(void) {
    for (size_t index = 0; index < BLOCK_CALLS; index++) {
        assert_in_range(rig_stat("queued", "pending"), 0, BLOCK_CALLS / 2);
        echo_batch(rig_next_batch());
        assert_returns(futures[index], FERRY_TUPLE(random_block(index, BLOCK_BYTES)));
    }
}

static void test_calls_of_any_size_pass_the_large_calls_of_another_method(void **state) {
    fill_with_blocks();
    for (size_t size_bytes = 1; size_bytes <= 8 * MIB; size_bytes *= 14) {
        ferry_value *args = FERRY_TUPLE(random_block(size_bytes, size_bytes));
        assert_ok(try_echo(rig.client, "echo", args, &last_error));
    }
    ferry_request request = {.method = FERRY_METHOD_STATS, .deadline_ns = patiently()};
    assert_ok(ferry_client_call(rig.client, &request, NULL, NULL, &last_error));
    answer_blocks();
}

static void test_calls_that_pass_keep_their_order_and_give_the_reserve_back(void **state) {
    static ferry_future *others[OTHER_CALLS];
    ferry_queue *queue = NULL;
    assert_ok(ferry_queue_create(1, &queue, &last_error));
    assert_ok(ferry_server_bind_queue(rig.server, "other", queue,
                                      &(ferry_method_options){.collate = FERRY_COLLATE_NONE},
                                      &last_error));
    rig_start();
    for (int64_t index = 0; index < SMALL_CALLS; index++) {
        futures[index] = submit_without_waiting("queued", FERRY_TUPLE(INT(index)));
    }
    for (int64_t index = 0; index < OTHER_CALLS; index++) {
        others[index] = submit_without_waiting("other", FERRY_TUPLE(INT(index)));
    }
    assert_next_call_works();
    assert_true(ferry_future_cancel(others[OTHER_CALLS - 2]));
    ferry_future_release(others[OTHER_CALLS - 2]);
    for (int64_t index = 0; index < OTHER_CALLS; index += index == OTHER_CALLS - 3 ? 2 : 1) {
        ferry_batch *batch = NULL;
        assert_ok(ferry_queue_get(queue, 0, patiently(), &batch, &last_error));
        assert_value(ferry_batch_args(batch), FERRY_TUPLE(INT(index)));
        echo_batch(batch);
        assert_returns(others[index], FERRY_TUPLE(INT(index)));
    }
    assert_in_range(rig_stat("queued", "pending"), 1, SMALL_CALLS - 1);
    // Both sides still agree on the credit, so the rest arrives as room is made.
    for (size_t index = 0; index < SMALL_CALLS - 1; index++) {
        assert_true(ferry_future_cancel(futures[index]));
        ferry_future_release(futures[index]);
    }
    assert_next_call_works();
    rig_await_pending("queued", 1);
    echo_batch(rig_next_batch());
    assert_returns(futures[SMALL_CALLS - 1], FERRY_TUPLE(INT(SMALL_CALLS - 1)));
    ferry_queue_release(queue);
}

static void test_a_second_method_that_waits_leaves_room_for_a_third(void **state) {
    fill_with_blocks();
    ferry_future *held[3];
    for (size_t index = 0; index < LENGTH(held); index++) {
        held[index] = submit_without_waiting("hold", FERRY_TUPLE(random_block(index, 5 * MIB)));
    }
    assert_true(counter_await(&rig.entered, 1));
    assert_next_call_works();
    assert_int_equal(rig_stat("hold", "calls"), 1);
    for (size_t index = LENGTH(held); index-- > 0;) {
        assert_true(ferry_future_cancel(held[index]));
        ferry_future_release(held[index]);
    }
    counter_raise(&rig.gate);
    answer_blocks();
}

static void test_calls_that_need_no_reply_hold_up_no_other_method(void **state) {
    rig_create_server(&(ferry_server_options){.max_buffered_bytes = BUDGET_BYTES});
    rig_start();
    for (size_t index = 0; index < BLOCK_CALLS; index++) {
        ferry_request request = {.method = "queued",
                                 .args = FERRY_TUPLE(random_block(index, BLOCK_BYTES)),
                                 .no_wait = true,
                                 .no_reply = true};
        futures[index] = submit_request(rig.client, request);
    }
    assert_next_call_works();
    for (size_t index = 0; index < BLOCK_CALLS; index++) {
        echo_batch(rig_next_batch());
        assert_ok(finish(futures[index], NULL));
    }
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        rig_test(test_calls_of_any_size_pass_the_large_calls_of_another_method),
        rig_test(test_calls_that_pass_keep_their_order_and_give_the_reserve_back),
        rig_test(test_a_second_method_that_waits_leaves_room_for_a_third),
        rig_test(test_calls_that_need_no_reply_hold_up_no_other_method),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
