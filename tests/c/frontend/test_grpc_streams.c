// Items and sequences through the gRPC frontend.
#include "grpc_client.h"
#include "producer.h"

#include "base/lock.h"

static grpc_client *client;
static producer_counts counts;

// "step" is answered by the test, and has room for four states.
static int start_rig(void **state) {
    rig_setup(state);
    counts = (producer_counts){0};
    ferry_value *initial = producer_item(0, 1);
    ferry_method_options options = {
        .collate = FERRY_COLLATE_NONE,
        .parameters = (const char *[]){"x", "state", NULL},
        .state = &(ferry_state_options){.initial = initial, .max_sequences = 4}};
    assert_ok(ferry_server_bind_queue(rig.server, "step", rig.queue, &options, &last_error));
    assert_ok(producer_bind(rig.server, "count", &counts, NULL, &last_error));
    ferry_value_release(initial);
    rig_start_grpc();
    client = grpc_connect();
    return 0;
}

static int end_rig(void **state) {
    grpc_disconnect(client);
    return rig_teardown(state);
}

#define frontend_test(test) cmocka_unit_test_setup_teardown(test, start_rig, end_rig)

static producer_counts counts_now(void) {
    ferry_lock();
    producer_counts now = counts;
    ferry_unlock();
    return now;
}

static grpc_call *ask_for(grpc_call *call, int64_t items, size_t size_bytes, unsigned flags) {
    return grpc_send(
        call, (plain_request){
                  .method = "count", .items = items, .size_bytes = size_bytes, .flags = flags});
}

// Of a result or an item, or of the last row's.
static void expect_last_byte(grpc_call *call, int64_t expected) {
    size_t size_bytes;
    const uint8_t *reply = grpc_next_reply(call, &size_bytes);
    assert_non_null(reply);
    assert_int_equal(reply[0] >> 3, PLAIN_RESULT);
    assert_int_equal(reply[size_bytes - 1], expected);
}

static void expect_items(grpc_call *call, int64_t count) {
    for (int64_t index = 0; index < count; index++) {
        expect_last_byte(call, index % 251);
    }
}

static void expect_failure(grpc_call *call, ferry_status code) {
    grpc_assert_reply(call, (char[]){PLAIN_FAILURE << 3, (char)code, 0});
}

static void expect_end(grpc_call *call) {
    assert_null(grpc_next_reply(grpc_end(call), &(size_t){0}));
    assert_ok(grpc_finish(call));
}

static void test_items_of_any_size_come_in_order_before_the_end_or_the_error(void **state) {
    grpc_call *call = grpc_open(client, PLAIN_STREAM);
    expect_items(ask_for(call, 300, 1, PLAIN_ENDS), 300);
    grpc_assert_reply(call, (char[]){PLAIN_END << 3, 1, 0});
    expect_items(ask_for(call, 4, 300 * KIB, PLAIN_FAILS), 4);
    expect_failure(call, FERRY_ABORTED);
    expect_items(grpc_end(ask_for(ask_for(call, 0, 1, 0), 100, 5 * KIB, 0)), 100);
    assert_null(grpc_next_reply(call, &(size_t){0}));
    assert_ok(grpc_finish(call));
}

static void test_items_wait_for_no_earlier_request(void **state) {
    grpc_call *call =
        grpc_send(grpc_open(client, PLAIN_STREAM), (plain_request){.method = "queued"});
    expect_items(ask_for(call, 3, 1, 0), 3);
    echo_batch(rig_next_batch());
    grpc_assert_echo(call, (plain_request){0});
    expect_end(call);
}

static void test_a_reader_without_window_pauses_its_producer_and_a_reset_ends_it(void **state) {
    client->withholds_window = true;
    grpc_call *call = ask_for(grpc_open(client, PLAIN_STREAM), -1, KIB, 0);
    grpc_await(client, counts_now().sent > 64);
    grpc_settle(client);
    assert_in_range(counts_now().sent, 65, 128);
    grpc_open_window(client);
    expect_items(call, 1000);
    assert_int_equal(rig_stat("count", "streams"), 1);
    grpc_cancel(call);
    grpc_await(client, counts_now().open == 0);
    assert_int_equal(rig_stat("count", "streams"), 0);
    grpc_assert_call_works(client);
}

static void test_a_reply_waits_for_no_earlier_producer(void **state) {
    plain_request request = {.method = "echo", .size_bytes = 5};
    grpc_call *call = grpc_send(ask_for(grpc_open(client, PLAIN_STREAM), -1, KIB, 0), request);
    size_t size_bytes = KIB;
    while (size_bytes >= KIB) {
        assert_non_null(grpc_next_reply(call, &size_bytes));
    }
    assert_int_equal(size_bytes, 2 + request.size_bytes);
}

static void test_a_deadline_ends_a_paused_producer(void **state) {
    client->withholds_window = true;
    grpc_call *call = ask_for(grpc_open(client, PLAIN_STREAM, "grpc-timeout", "50m"), -1, KIB, 0);
    assert_int_not_equal(grpc_finish(call), FERRY_OK);
    assert_int_equal(counts_now().open, 0);
}

static grpc_call *step(grpc_call *call, int64_t id, size_t rows, unsigned flags) {
    return grpc_send(
        call, (plain_request){.method = "step", .sequence = id, .calls = rows, .flags = flags});
}

static ferry_batch *next_step(void) {
    ferry_batch *batch = NULL;
    grpc_await(client, ferry_queue_get(rig.queue, 0, 0, &batch, NULL) == FERRY_OK);
    return batch;
}

// A state counts its steps, and is their result too.
static void run_steps(size_t count) {
    while (count-- > 0) {
        ferry_batch *batch = next_step();
        const uint8_t *before = ferry_tensor_data(ferry_value_item(ferry_batch_args(batch), 1));
        ferry_value *answer =
            FERRY_TUPLE(producer_item(*before + 1, 1), producer_item(*before + 1, 1));
        assert_ok(ferry_batch_reply(batch, answer, &last_error));
        ferry_value_release(answer);
        ferry_batch_destroy(batch);
    }
}

static void await_sequences(int64_t count) {
    grpc_await(client, rig_stat("step", "sequences") == count);
}

static void test_a_step_that_cannot_be_decoded_stops_only_those_behind_it(void **state) {
    grpc_call *call = step(step(grpc_open(client, PLAIN_STREAM), 1, 0, PLAIN_STARTS), 1, 0, 0);
    step(step(step(call, 1, 0, PLAIN_FAILS), 1, 0, 0), 2, 0, PLAIN_STARTS | PLAIN_ENDS);
    grpc_settle(client);
    run_steps(3);
    expect_last_byte(call, 1);
    expect_last_byte(call, 2);
    expect_failure(call, FERRY_INVALID_ARGUMENT);
    expect_failure(call, FERRY_FAILED_PRECONDITION);
    expect_last_byte(call, 1);
    await_sequences(0);
}

static void test_a_row_that_fails_takes_the_others_but_not_a_restart(void **state) {
    grpc_call *call = step(step(grpc_open(client, PLAIN_STREAM), 1, 3, PLAIN_STARTS), 1, 3, 0);
    step(call, 1, 2, PLAIN_STARTS);
    grpc_settle(client);
    run_steps(1);
    ferry_batch_destroy(next_step());
    expect_failure(call, FERRY_CANCELLED);
    expect_failure(call, FERRY_FAILED_PRECONDITION);
    run_steps(2);
    expect_last_byte(call, 1);
    await_sequences(2);
    step(call, 1, 2, 0);
    run_steps(2);
    expect_last_byte(call, 2);
    expect_failure(step(call, 1, 1, 0), FERRY_INVALID_ARGUMENT);
    await_sequences(0);
    expect_failure(step(call, 1, 2, 0), FERRY_FAILED_PRECONDITION);
}

static void test_a_start_over_the_limit_keeps_no_row(void **state) {
    grpc_call *call = step(grpc_open(client, PLAIN_STREAM), 1, 5, PLAIN_STARTS);
    expect_failure(call, FERRY_RESOURCE_EXHAUSTED);
    await_sequences(0);
    expect_end(call);
}

static void test_a_sequence_outlives_its_streams_but_not_a_reset_step(void **state) {
    for (int64_t count = 1; count <= 2; count++) {
        grpc_call *call =
            grpc_end(step(grpc_open(client, PLAIN_CALL), 1, 2, count == 1 ? PLAIN_STARTS : 0));
        run_steps(2);
        expect_last_byte(call, count);
    }
    grpc_call *call = grpc_end(step(grpc_open(client, PLAIN_CALL), 1, 2, 0));
    run_steps(1);
    grpc_cancel(call);
    await_sequences(0);
    assert_status(grpc_finish(grpc_end(step(grpc_open(client, PLAIN_CALL), 1, 2, 0))),
                  FERRY_FAILED_PRECONDITION);
}

static void test_a_disconnect_ends_sequences_and_producers(void **state) {
    grpc_call *call = step(grpc_open(client, PLAIN_STREAM), 1, 2, PLAIN_STARTS);
    run_steps(2);
    step(call, 2, 0, PLAIN_STARTS);
    ask_for(grpc_open(client, PLAIN_STREAM), -1, KIB, 0);
    await_sequences(3);
    grpc_await(client, counts_now().open == 1);
    grpc_disconnect(client);
    client = grpc_connect();
    await_sequences(0);
    assert_int_equal(counts_now().open, 0);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        frontend_test(test_items_of_any_size_come_in_order_before_the_end_or_the_error),
        frontend_test(test_items_wait_for_no_earlier_request),
        frontend_test(test_a_reader_without_window_pauses_its_producer_and_a_reset_ends_it),
        frontend_test(test_a_reply_waits_for_no_earlier_producer),
        frontend_test(test_a_deadline_ends_a_paused_producer),
        frontend_test(test_a_step_that_cannot_be_decoded_stops_only_those_behind_it),
        frontend_test(test_a_row_that_fails_takes_the_others_but_not_a_restart),
        frontend_test(test_a_start_over_the_limit_keeps_no_row),
        frontend_test(test_a_sequence_outlives_its_streams_but_not_a_reset_step),
        frontend_test(test_a_disconnect_ends_sequences_and_producers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
