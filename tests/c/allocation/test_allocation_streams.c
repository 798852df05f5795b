// Every allocation fails once, in turn, in streams and in the lists of plain calls.
#include "counting.h"
#include "producer.h"
#include "sweep.h"

static producer_counts counts;

static void bind_count(void) {
    assert_ok(producer_bind(rig.server, "count", &counts, NULL, &last_error));
    start_and_connect();
}

// Takes over `args`. NULL if the client did not accept the call.
static ferry_stream *try_open(const char *method, ferry_value *args) {
    ferry_stream *stream = NULL;
    ferry_request request = {.method = method, .args = args, .deadline_ns = patiently()};
    went_well(ferry_client_stream(rig.client, &request, &stream, &last_error));
    ferry_value_release(args);
    return stream;
}

// Whatever comes is in order, and a stream that ends well is whole.
static void read_count(int64_t count, size_t size_bytes, bool fails) {
    ferry_stream *stream = try_open("count", SPARED(producer_args(count, size_bytes, fails)));
    for (int64_t index = 0; stream; index++) {
        ferry_value *item;
        ferry_status status = ferry_stream_next(stream, &item, NULL, &last_error);
        if (!item) {
            assert_true(!went_as(status, fails ? FERRY_ABORTED : FERRY_OK) || index == count);
            break;
        }
        assert_value(item, SPARED(producer_item(index, size_bytes)));
        ferry_value_release(item);
    }
    ferry_stream_destroy(stream);
}

static void read_streams(void) {
    read_count(20, 0, false);
    read_count(2, 200 * KIB, true);
    ferry_stream_destroy(try_open("count", SPARED(producer_args(-1, 0, false))));
}

static void test_streams_that_end_fail_and_are_left(void **state) {
    sweep((scenario){bind_count, read_streams, NULL});
    assert_int_equal(counts.open, 0);
}

static void mix_kinds_of_call(void) {
    ferry_future *future =
        try_submit((ferry_request){.method = "count", .args = SPARED(producer_args(2, 0, false))});
    expect_result(future, SPARED(ferry_list_create(2, (ferry_value *[]){INT(0), INT(1)})));
    ferry_stream *stream = try_open("echo", SPARED(FERRY_TUPLE(INT(7))));
    ferry_value *item;
    if (stream && went_well(ferry_stream_next(stream, &item, NULL, &last_error))) {
        assert_value(item, SPARED(FERRY_TUPLE(INT(7))));
        ferry_value_release(item);
    }
    ferry_stream_destroy(stream);
}

static void test_plain_call_of_a_stream_and_stream_of_a_plain_method(void **state) {
    sweep((scenario){bind_count, mix_kinds_of_call, NULL});
    assert_int_equal(counts.open, 0);
}

static counting steps = {.dropped = COUNTER_INIT};

static void bind_steps(void) {
    assert_ok(counting_bind(rig.server, "steps", &steps, 2, &last_error));
    start_and_connect();
}

static void take_steps(void) {
    ferry_stream *endless = try_open("steps", SPARED(FERRY_TUPLE(INT(-1))));
    ferry_future *future =
        try_submit((ferry_request){.method = "steps", .args = SPARED(FERRY_TUPLE(INT(2)))});
    expect_result(future, SPARED(ferry_list_create(2, (ferry_value *[]){INT(0), INT(1)})));
    ferry_stream_destroy(endless);
}

static void test_streams_in_steps_drop_every_state(void **state) {
    sweep((scenario){bind_steps, take_steps, NULL});
    assert_int_equal(steps.open, 0);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        sweep_test(test_streams_that_end_fail_and_are_left),
        sweep_test(test_streams_in_steps_drop_every_state),
        sweep_test(test_plain_call_of_a_stream_and_stream_of_a_plain_method),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
