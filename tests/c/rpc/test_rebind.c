// Replacing the methods of a server that runs.
#include "rig.h"

#include <stdatomic.h>

typedef struct version {
    int64_t number;
    counter released;
} version;

static version versions[3];
static atomic_int running_count;
static atomic_bool has_overlapped;

// Waits at the rig's gate, and answers with its version.
static ferry_status answer(void *context, const ferry_value *args, const ferry_value *kwargs,
                           ferry_value **out_result, ferry_error *error) {
    has_overlapped |= running_count++ > 0;
    counter_raise(&rig.entered);
    counter_await(&rig.gate, 1);
    *out_result = INT(((version *)context)->number);
    running_count--;
    return FERRY_OK;
}

static void release(void *context) {
    counter_raise(&((version *)context)->released);
}

static ferry_status bind_version(const char *name, int64_t number, ferry_method_options options) {
    versions[number] = (version){number, COUNTER_INIT};
    options.release = release;
    options.replaces = number > 0;
    return ferry_server_bind(rig.server, name, answer, &versions[number], &options, &last_error);
}

static void start(void) {
    has_overlapped = false;
    assert_ok(bind_version("f", 0, (ferry_method_options){0}));
    rig_start();
}

static ferry_future *call(void) {
    ferry_future *future = submit("f", FERRY_TUPLE(INT(1)));
    await_arrival();
    return future;
}

static void test_a_call_is_answered_by_the_method_that_it_arrived_at(void **state) {
    start();
    ferry_future *futures[6];
    for (int64_t index = 0; index < 6; index++) {
        if (index == 2 || index == 4) {
            assert_ok(bind_version("f", index / 2, (ferry_method_options){0}));
        }
        futures[index] = call();
    }
    assert_true(counter_await(&rig.entered, 1));
    assert_int_equal(rig_stat("f", "calls"), 6);
    assert_int_equal(rig_stat("f", "pending"), 5);
    assert_status(ferry_server_wait_replaced(rig.server, "f", in_a_moment(), &last_error),
                  FERRY_DEADLINE_EXCEEDED);
    assert_int_equal(counter_get(&rig.entered), 1);
    counter_raise(&rig.gate);
    for (int64_t index = 0; index < 6; index++) {
        assert_returns(futures[index], INT(index / 2));
    }
    assert_ok(ferry_server_wait_replaced(rig.server, "f", patiently(), &last_error));
    assert_true(counter_await(&versions[0].released, 1));
    assert_true(counter_await(&versions[1].released, 1));
    assert_int_equal(counter_get(&versions[2].released), 0);
    assert_false(has_overlapped);
    assert_int_equal(rig_stat("f", "calls"), 6);
    assert_int_equal(rig_stat("f", "batches"), 6);
}

static void test_a_replacement_that_fails_leaves_the_old_method(void **state) {
    start();
    counter_raise(&rig.gate);
    assert_status(bind_version("g", 1, (ferry_method_options){0}), FERRY_NOT_FOUND);
    assert_int_equal(counter_get(&versions[1].released), 0);
    ferry_value *no_tuple = INT(3);
    assert_status(bind_version("f", 1, (ferry_method_options){.signature = no_tuple}),
                  FERRY_INVALID_ARGUMENT);
    ferry_value_release(no_tuple);
    assert_returns(call(), INT(0));
    ferry_server_stop(rig.server, 0);
    assert_status(bind_version("f", 1, (ferry_method_options){0}), FERRY_FAILED_PRECONDITION);
}

static void test_a_pause_passes_to_the_replacement(void **state) {
    start();
    counter_raise(&rig.gate);
    assert_ok(ferry_server_pause(rig.server, "f", patiently(), &last_error));
    ferry_future *before = call();
    assert_ok(bind_version("f", 1, (ferry_method_options){0}));
    ferry_future *after = call();
    assert_status(ferry_server_wait_replaced(rig.server, "f", in_a_moment(), &last_error),
                  FERRY_DEADLINE_EXCEEDED);
    assert_int_equal(rig_stat("f", "pending"), 2);
    ferry_server_resume(rig.server, "f");
    assert_returns(before, INT(0));
    assert_returns(after, INT(1));
}

static void test_a_partial_batch_of_the_old_method_is_released(void **state) {
    ferry_method_options full = {.batch_size = 2, .max_wait_ns = FERRY_FOREVER};
    assert_ok(ferry_server_bind(rig.server, "f", echo_handler, NULL, &full, &last_error));
    rig_start();
    ferry_future *future = submit("f", FERRY_TUPLE(VECTOR(7)));
    await_arrival();
    assert_ok(bind_version("f", 1, (ferry_method_options){0}));
    assert_returns(future, FERRY_TUPLE(VECTOR(7)));
}

static void test_a_method_is_replaced_before_start(void **state) {
    assert_ok(bind_version("f", 0, (ferry_method_options){0}));
    assert_ok(bind_version("f", 1, (ferry_method_options){0}));
    counter_raise(&rig.gate);
    rig_start();
    assert_returns(call(), INT(1));
    assert_true(counter_await(&versions[0].released, 1));
}

static void test_a_queue_that_the_replacement_shares_stays_open(void **state) {
    rig_start();
    ferry_future *before = submit("queued", FERRY_TUPLE(VECTOR(1)));
    await_arrival();
    assert_ok(ferry_server_bind_queue(rig.server, "queued", rig.queue,
                                      &(ferry_method_options){.replaces = true}, &last_error));
    echo_batch(rig_next_batch());
    assert_ok(finish(before, NULL));
    assert_ok(ferry_server_wait_replaced(rig.server, "queued", patiently(), &last_error));
    ferry_future *after = submit("queued", FERRY_TUPLE(VECTOR(2)));
    echo_batch(rig_next_batch());
    assert_returns(after, FERRY_TUPLE(VECTOR(2)));
}

static void test_a_stop_answers_the_calls_of_both(void **state) {
    start();
    ferry_future *before = call();
    assert_ok(bind_version("f", 1, (ferry_method_options){0}));
    ferry_future *after = call();
    task stopper = {.run = rig_stop};
    task_start(&stopper);
    counter_raise(&rig.gate);
    assert_returns(before, INT(0));
    assert_returns(after, INT(1));
    assert_ok(task_join(&stopper));
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        rig_test(test_a_call_is_answered_by_the_method_that_it_arrived_at),
        rig_test(test_a_replacement_that_fails_leaves_the_old_method),
        rig_test(test_a_pause_passes_to_the_replacement),
        rig_test(test_a_partial_batch_of_the_old_method_is_released),
        rig_test(test_a_method_is_replaced_before_start),
        rig_test(test_a_queue_that_the_replacement_shares_stays_open),
        rig_test(test_a_stop_answers_the_calls_of_both),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
