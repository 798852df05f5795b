// Large calls that waited for a connection or for credit. The linker replaces the encoder, so that
// a test can look at the thread that copies a call, and hold it there.
#include "rig.h"

#include "base/lock.h"
#include "value/codec.h"

#include <sys/wait.h>
#include <unistd.h>

#define LARGE_BYTES MIB

static counter copies = COUNTER_INIT;
static counter locked_copies = COUNTER_INIT;
static counter copy_gate = COUNTER_INIT;

// NOLINTNEXTLINE(bugprone-reserved-identifier): the linker chooses these names.
__typeof__(ferry_value_encode) __real_ferry_value_encode, __wrap_ferry_value_encode;
void __wrap_ferry_value_encode(const ferry_value *value, uint8_t *out_bytes,
                               ferry_span *out_spans) {
    ferry_extent extent;
    if (ferry_value_measure(value, &extent, NULL) == FERRY_OK && extent.size_bytes > LARGE_BYTES) {
        counter_raise(&copies);
        if (ferry_lock_is_held()) {
            counter_raise(&locked_copies);
        } else {
            counter_await(&copy_gate, 1);
        }
    }
    __real_ferry_value_encode(value, out_bytes, out_spans);
}

static int setup(void **state) {
    copies.count = 0;
    locked_copies.count = 0;
    copy_gate.count = 0;
    return rig_setup_started(state);
}

static int teardown(void **state) {
    counter_raise(&copy_gate);
    return rig_teardown(state) || counter_get(&locked_copies) != 0;
}

static ferry_future *submit_numbered(int number, size_t size_bytes) {
    ferry_value *args = FERRY_TUPLE(INT(number), random_block(1, size_bytes));
    return submit_request(rig.client,
                          (ferry_request){.method = "queued", .args = args, .no_wait = true});
}

static void assert_next_call_is(int number, size_t size_bytes) {
    ferry_batch *batch = rig_next_batch();
    assert_value(ferry_batch_args(batch), FERRY_TUPLE(INT(number), random_block(1, size_bytes)));
    ferry_value *none = ferry_none_create();
    assert_ok(ferry_batch_reply(batch, none, &last_error));
    ferry_value_release(none);
    ferry_batch_destroy(batch);
}

static void test_large_calls_are_copied_without_the_lock_and_keep_their_order(void **state) {
    ferry_future *futures[8];
    futures[0] = submit_numbered(0, LARGE_BYTES);
    assert_true(counter_await(&copies, 1));
    for (int i = 1; i < (int)LENGTH(futures); i++) {
        futures[i] = submit_numbered(i, i % 2 ? 1 : LARGE_BYTES);
    }
    ferry_client *other = rig_client_create((ferry_client_options){0});
    assert_ok(try_echo(other, "echo", FERRY_TUPLE(INT(1)), &last_error));
    ferry_client_destroy(other);

    counter_raise(&copy_gate);
    for (int i = 0; i < (int)LENGTH(futures); i++) {
        assert_next_call_is(i, i % 2 ? 1 : LARGE_BYTES);
        assert_ok(finish(futures[i], NULL));
    }
    assert_int_equal(counter_get(&copies), LENGTH(futures) / 2);
}

static void test_call_that_is_cancelled_during_its_copy_leaves_the_queue(void **state) {
    ferry_future *future = submit_numbered(0, LARGE_BYTES);
    assert_true(counter_await(&copies, 1));
    assert_true(ferry_future_cancel(future));
    counter_raise(&copy_gate);
    assert_fails(future, FERRY_CANCELLED);
    await_arrival();
    assert_int_equal(rig_stat("queued", "calls"), 1);
    assert_int_equal(rig_stat("queued", "pending"), 0);
}

static void test_client_may_go_during_a_copy(void **state) {
    ferry_future *future = submit_numbered(0, LARGE_BYTES);
    assert_true(counter_await(&copies, 1));
    ferry_client_close(rig.client);
    ferry_client_destroy(rig.client);
    rig.client = NULL;
    assert_fails(future, FERRY_CANCELLED);
    counter_raise(&copy_gate);
    rig_await_connections(0);
    assert_int_equal(rig_stat("queued", "calls"), 0);
}

#ifndef __SANITIZE_THREAD__ // It allows no threads after a fork.
static void test_child_that_is_forked_during_a_copy_makes_calls_of_its_own(void **state) {
    ferry_future *future = submit_numbered(0, LARGE_BYTES);
    assert_true(counter_await(&copies, 1));
    pid_t child = fork_at_rest();
    if (child == 0) {
        _exit(try_echo(rig.client, "echo", FERRY_TUPLE(INT(1)), NULL));
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    counter_raise(&copy_gate);
    assert_next_call_is(0, LARGE_BYTES);
    assert_ok(finish(future, NULL));
}
#endif

#define copy_test(test) cmocka_unit_test_setup_teardown(test, setup, teardown)

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        copy_test(test_large_calls_are_copied_without_the_lock_and_keep_their_order),
        copy_test(test_call_that_is_cancelled_during_its_copy_leaves_the_queue),
        copy_test(test_client_may_go_during_a_copy),
#ifndef __SANITIZE_THREAD__
        copy_test(test_child_that_is_forked_during_a_copy_makes_calls_of_its_own),
#endif
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
