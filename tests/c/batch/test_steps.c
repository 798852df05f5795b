// Streams that are made in steps: turns, stalls, drops, pauses, and a queue that closes.
#include "counting.h"
#include "rig.h"

enum {
    FIRST_WINDOW = 16,
    ENDLESS = -1
};

static counting counts;

static int setup(void **state) {
    rig_setup(state);
    counts = (counting){.dropped = COUNTER_INIT};
    rig_create_server(NULL);
    assert_ok(counting_bind(rig.server, "count", &counts, 3, &last_error));
    rig_start();
    return 0;
}

static int teardown(void **state) {
    rig_teardown(state);
    assert_int_equal(counts.open, 0);
    return 0;
}

#define step_test(test) cmocka_unit_test_setup_teardown(test, setup, teardown)

static ferry_stream *open_stream(const char *method, int64_t count) {
    ferry_stream *stream;
    ferry_value *args = FERRY_TUPLE(INT(count));
    ferry_request request = {.method = method, .args = args, .deadline_ns = patiently()};
    assert_ok(ferry_client_stream(rig.client, &request, &stream, &last_error));
    ferry_value_release(args);
    return stream;
}

static void expect_items(ferry_stream *stream, int64_t first, int64_t end) {
    for (int64_t index = first; index < end; index++) {
        ferry_value *item;
        assert_ok(ferry_stream_next(stream, &item, NULL, &last_error));
        assert_non_null(item);
        assert_value(item, INT(index));
        ferry_value_release(item);
    }
}

static void expect_end(ferry_stream *stream, ferry_status status) {
    ferry_value *item;
    assert_status(ferry_stream_next(stream, &item, NULL, &last_error), status);
    assert_null(item);
    ferry_stream_destroy(stream);
}

static void test_streams_share_steps_and_each_is_dropped_once(void **state) {
    ferry_stream *streams[7];
    assert_ok(ferry_server_pause(rig.server, "count", patiently(), &last_error));
    for (int64_t index = 0; index < 7; index++) {
        streams[index] = open_stream("count", 10 * index);
    }
    rig_await_pending("count", 7);
    ferry_server_resume(rig.server, "count");
    for (int64_t index = 0; index < 7; index++) {
        expect_items(streams[index], 0, 10 * index);
        expect_end(streams[index], FERRY_OK);
    }
    assert_true(counter_await(&counts.dropped, 7));
    assert_int_equal(counts.largest_step, 3);
}

static void test_stalled_stream_holds_up_no_other_and_is_dropped_when_left(void **state) {
    ferry_stream *stalled = open_stream("count", ENDLESS);
    ferry_stream *eager = open_stream("count", 1000);
    expect_items(eager, 0, 1000);
    expect_end(eager, FERRY_OK);
    assert_true(counter_await(&counts.dropped, 1));
    assert_int_equal(counts.sent, 1000 + FIRST_WINDOW);
    ferry_stream_destroy(stalled);
    assert_true(counter_await(&counts.dropped, 2));
}

static void test_failures_of_start_and_of_step_reach_their_callers(void **state) {
    expect_end(open_stream("count", COUNTING_BAD_START), FERRY_INVALID_ARGUMENT);
    expect_end(open_stream("count", COUNTING_BAD_STEP), FERRY_ABORTED);
    assert_non_null(strstr(last_error.message, "\"count\" failed"));
    assert_true(counter_await(&counts.dropped, 1));
    assert_returns(submit("count", FERRY_TUPLE(INT(1))),
                   ferry_list_create(1, (ferry_value *[]){INT(0)}));
}

static void test_stop_cuts_and_drops_a_stalled_stream(void **state) {
    ferry_stream *stream = open_stream("count", ENDLESS);
    assert_ok(ferry_stream_wait(stream, patiently(), &last_error));
    ferry_server_stop(rig.server, 0);
    assert_true(counter_await(&counts.dropped, 1));
    expect_items(stream, 0, 1);
    ferry_stream_destroy(stream);
}

static void test_handler_needs_a_start_and_a_step(void **state) {
    assert_status(ferry_server_bind_stream(rig.server, "f", &(ferry_stream_handler){0}, NULL, NULL,
                                           &last_error),
                  FERRY_INVALID_ARGUMENT);
}

static ferry_batch *next_batch(ferry_batch_kind kind) {
    ferry_batch *batch = rig_next_batch();
    assert_int_equal(ferry_batch_kind_of(batch), kind);
    return batch;
}

static void expect_no_batch(ferry_status status) {
    ferry_batch *batch;
    assert_status(ferry_queue_get(rig.queue, 0, 0, &batch, &last_error), status);
}

static ferry_stream *open_queued(void *state) {
    ferry_stream *stream = open_stream("queued", 0);
    assert_ok(ferry_batch_open_stream(next_batch(FERRY_BATCH_CALLS), state, &last_error));
    return stream;
}

static void send_number(const ferry_batch *step, int64_t number) {
    ferry_value *item = INT(number);
    assert_ok(ferry_call_send(ferry_step_call(step, 0), item, &last_error));
    ferry_value_release(item);
}

static void expect_drop(const void *state) {
    ferry_batch *drop = next_batch(FERRY_BATCH_DROP);
    assert_ptr_equal(ferry_step_state(drop, 0), state);
    ferry_batch_destroy(drop);
}

static void test_step_repeats_until_it_has_no_room_or_something_waits(void **state) {
    int mine = 0;
    ferry_stream *stream = open_queued(&mine);
    ferry_batch *step = next_batch(FERRY_BATCH_STEP);
    assert_ptr_equal(ferry_step_state(step, 0), &mine);
    assert_status(ferry_batch_reply(step, NULL, &last_error), FERRY_FAILED_PRECONDITION);
    assert_status(ferry_batch_open_stream(step, NULL, &last_error), FERRY_FAILED_PRECONDITION);
    int64_t count = 0;
    do {
        send_number(step, count++);
    } while (ferry_step_repeat(step));
    assert_int_equal(count, FIRST_WINDOW);
    ferry_batch_destroy(step);
    expect_no_batch(FERRY_DEADLINE_EXCEEDED);

    expect_items(stream, 0, FIRST_WINDOW);
    step = next_batch(FERRY_BATCH_STEP);
    assert_true(ferry_step_repeat(step));
    ferry_future *waiting = submit("queued", FERRY_TUPLE(INT(1)));
    rig_await_pending("queued", 1);
    assert_false(ferry_step_repeat(step));
    assert_true(ferry_call_end(ferry_step_call(step, 0)));
    ferry_batch_destroy(step);
    expect_end(stream, FERRY_OK);
    expect_drop(&mine);
    echo_batch(next_batch(FERRY_BATCH_CALLS));
    assert_returns(waiting, FERRY_TUPLE(INT(1)));
}

static void test_closed_queue_drops_a_stream_only_after_its_step(void **state) {
    int mine = 0;
    ferry_stream *stream = open_queued(&mine);
    ferry_batch *step = next_batch(FERRY_BATCH_STEP);
    ferry_queue_close(rig.queue);
    expect_no_batch(FERRY_DEADLINE_EXCEEDED);
    send_number(step, 0);
    ferry_batch_destroy(step);
    expect_drop(&mine);
    expect_no_batch(FERRY_OUT_OF_RANGE);
    expect_items(stream, 0, 1);
    expect_end(stream, FERRY_OUT_OF_RANGE);
}

static void test_max_running_holds_back_calls_and_steps_but_no_drop(void **state) {
    int mine = 0;
    ferry_queue_set_max_running(rig.queue, 1);
    ferry_stream *stream = open_queued(&mine);
    ferry_future *first = submit("queued", FERRY_TUPLE(INT(1)));
    ferry_future *second = submit("queued", FERRY_TUPLE(INT(2)));
    rig_await_pending("queued", 2);
    ferry_batch *running = next_batch(FERRY_BATCH_CALLS);
    expect_no_batch(FERRY_DEADLINE_EXCEEDED);
    ferry_stream_destroy(stream);
    expect_drop(&mine);
    echo_batch(running);
    echo_batch(next_batch(FERRY_BATCH_CALLS));
    assert_returns(first, FERRY_TUPLE(INT(1)));
    assert_returns(second, FERRY_TUPLE(INT(2)));
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        step_test(test_streams_share_steps_and_each_is_dropped_once),
        step_test(test_stalled_stream_holds_up_no_other_and_is_dropped_when_left),
        step_test(test_failures_of_start_and_of_step_reach_their_callers),
        step_test(test_stop_cuts_and_drops_a_stalled_stream),
        step_test(test_handler_needs_a_start_and_a_step),
        step_test(test_step_repeats_until_it_has_no_room_or_something_waits),
        step_test(test_closed_queue_drops_a_stream_only_after_its_step),
        step_test(test_max_running_holds_back_calls_and_steps_but_no_drop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
