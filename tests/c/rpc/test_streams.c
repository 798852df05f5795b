// Calls that are answered with items: order, windows, ends, and the list of a plain call.
#include "producer.h"
#include "rig.h"

#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    FIRST_WINDOW = 16,
    ENDLESS = -1
};

static producer_counts counts;
static ferry_call *kept;
static counter cancelled;

static void on_cancel(void *context, ferry_call *call) {
    counter_raise(&cancelled);
}

// Leaves the call to the test's own thread.
static void keep(void *context, ferry_call *call) {
    kept = ferry_call_retain(call);
    ferry_call_on_cancel(call, on_cancel, NULL);
    counter_raise(&rig.entered);
}

static void start_with(const ferry_server_options *options, const ferry_method_options *method) {
    counts = (producer_counts){0};
    cancelled = (counter)COUNTER_INIT;
    rig_create_server(options);
    assert_ok(producer_bind(rig.server, "count", &counts, method, &last_error));
    assert_ok(ferry_server_bind_inline(rig.server, "keep", keep, NULL,
                                       &(ferry_method_options){.streams = true}, &last_error));
    assert_ok(ferry_server_bind_inline(rig.server, "undeclared", keep, NULL, NULL, &last_error));
    rig_start();
}

static int setup(void **state) {
    rig_setup(state);
    start_with(NULL, NULL);
    return 0;
}

static int teardown(void **state) {
    ferry_call_release(kept);
    kept = NULL;
    rig_teardown(state);
    assert_int_equal(counts.open, 0);
    return 0;
}

#define stream_test(test) cmocka_unit_test_setup_teardown(test, setup, teardown)
#define custom_test(test) cmocka_unit_test_setup_teardown(test, rig_setup, teardown)

// Takes over the request's arguments.
static ferry_stream *open_request(ferry_request request) {
    ferry_stream *stream;
    assert_ok(ferry_client_stream(rig.client, &request, &stream, &last_error));
    ferry_value_release((ferry_value *)request.args);
    return stream;
}

static ferry_stream *open_count(int64_t count, size_t size_bytes, bool fails) {
    return open_request(
        (ferry_request){.method = "count", .args = producer_args(count, size_bytes, fails)});
}

static ferry_stream *open_kept(const char *method) {
    ferry_stream *stream = open_request((ferry_request){.method = method});
    assert_true(counter_await(&rig.entered, 1));
    return stream;
}

static ferry_status next(ferry_stream *stream, ferry_value **out_item) {
    assert_ok(ferry_stream_wait(stream, patiently(), &last_error));
    return ferry_stream_next(stream, out_item, NULL, &last_error);
}

static void expect_items(ferry_stream *stream, int64_t first, int64_t end, size_t size_bytes) {
    for (int64_t index = first; index < end; index++) {
        ferry_value *item;
        assert_ok(next(stream, &item));
        assert_non_null(item);
        assert_value(item, producer_item(index, size_bytes));
        ferry_value_release(item);
    }
}

// It says the same each time. Destroys the stream.
static void expect_outcome(ferry_stream *stream, ferry_status status) {
    for (int round = 0; round < 2; round++) {
        ferry_value *item;
        assert_status(next(stream, &item), status);
        assert_null(item);
    }
    ferry_stream_destroy(stream);
}

static producer_counts counts_now(void) {
    await_arrival();
    ferry_lock();
    producer_counts now = counts;
    ferry_unlock();
    return now;
}

static ferry_status send_number(int64_t number) {
    ferry_value *item = INT(number);
    ferry_status status = ferry_call_send(kept, item, &last_error);
    ferry_value_release(item);
    return status;
}

static void test_items_come_in_order_whatever_their_size(void **state) {
    static const struct {
        int64_t count;
        size_t size_bytes;
    } cases[] = {{0, 0}, {1, 0}, {FIRST_WINDOW, 0}, {30000, 0}, {300, 10 * KIB}, {12, 3 * MIB}};
    for (size_t index = 0; index < LENGTH(cases); index++) {
        ferry_stream *stream = open_count(cases[index].count, cases[index].size_bytes, false);
        expect_items(stream, 0, cases[index].count, cases[index].size_bytes);
        expect_outcome(stream, FERRY_OK);
    }
    assert_int_equal(rig_stat("count", "errors"), 0);
}

static void test_error_comes_after_the_items_before_it(void **state) {
    ferry_stream *stream = open_count(5, 20 * KIB, true);
    await_arrival();
    expect_items(stream, 0, 5, 20 * KIB);
    ferry_value *item;
    ferry_value *details;
    assert_status(ferry_stream_next(stream, &item, &details, &last_error), FERRY_ABORTED);
    assert_true(last_error.may_have_run);
    assert_value(details, INT(5));
    ferry_value_release(details);
    expect_outcome(stream, FERRY_ABORTED);
}

static void test_stalled_reader_pauses_only_its_own_stream(void **state) {
    ferry_stream *stalled = open_count(ENDLESS, 0, false);
    ferry_stream *other = open_count(1000, 0, false);
    expect_items(other, 0, 1000, 0);
    expect_outcome(other, FERRY_OK);
    assert_int_equal(counts_now().sent, 1000 + FIRST_WINDOW);
    assert_int_equal(rig_stat("count", "streams"), 1);
    expect_items(stalled, 0, FIRST_WINDOW / 2, 0);
    assert_int_equal(counts_now().sent, 1000 + FIRST_WINDOW + FIRST_WINDOW / 2);
    ferry_stream_destroy(stalled);
    assert_int_equal(counts_now().open, 0);
    assert_int_equal(rig_stat("count", "streams"), 0);
}

static void test_window_counts_bytes_too(void **state) {
    ferry_stream *stream = open_count(ENDLESS, MIB, false);
    assert_int_equal(counts_now().sent, 1);
    expect_items(stream, 0, 1, MIB);
    assert_int_equal(counts_now().sent, 2);
    ferry_stream_destroy(stream);
}

static void test_window_grows_only_when_it_keeps_the_reader_waiting(void **state) {
    ferry_stream *stream = open_kept("keep");
    int64_t sent = 0;
    for (; sent < 100; sent++) {
        assert_false(ferry_stream_is_ready(stream));
        assert_ok(send_number(sent));
        expect_items(stream, sent, sent + 1, 0);
        await_arrival();
        assert_in_range(ferry_call_room(kept), 1, FIRST_WINDOW);
    }
    for (size_t window = FIRST_WINDOW; window <= 16384; window *= 2) {
        int64_t first = sent;
        while (ferry_call_room(kept) > 0) {
            assert_ok(send_number(sent++));
        }
        expect_items(stream, first, sent, 0);
        assert_false(ferry_stream_is_ready(stream));
        await_arrival();
        assert_int_equal(ferry_call_room(kept), window < 4096 ? 2 * window : 4096);
    }
    ferry_stream_destroy(stream);
}

static ferry_stream *open_with_ballast(void) {
    ferry_value *args =
        FERRY_TUPLE(INT(ENDLESS), INT(0), ferry_bool_create(false), producer_item(0, 64 * KIB));
    return open_request(
        (ferry_request){.method = "count", .args = args, .deadline_ns = patiently()});
}

// The client's credit is half of the budget.
static void test_stalled_streams_hold_the_budget_and_no_credit(void **state) {
    start_with(&(ferry_server_options){.max_buffered_bytes = 512 * KIB}, NULL);
    ferry_stream *streams[8];
    for (size_t index = 0; index < LENGTH(streams); index++) {
        streams[index] = open_with_ballast();
    }
    expect_outcome(open_with_ballast(), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("the arguments of the 8 open streams");
    assert_false(last_error.may_have_run);
    assert_int_equal(counts_now().open, LENGTH(streams));
    ferry_stream_destroy(streams[0]);
    streams[0] = open_with_ballast();
    assert_ok(ferry_stream_wait(streams[0], patiently(), &last_error));
    assert_int_equal(counts_now().open, LENGTH(streams));
    for (size_t index = 0; index < LENGTH(streams); index++) {
        ferry_stream_destroy(streams[index]);
    }
}

static void test_open_streams_count_against_max_pending(void **state) {
    start_with(NULL, &(ferry_method_options){.max_pending = 1});
    ferry_stream *first = open_count(ENDLESS, 0, false);
    expect_outcome(open_count(1, 0, false), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("limit of 1 open streams");
    assert_false(last_error.may_have_run);
    ferry_stream_destroy(first);
    expect_outcome(open_count(0, 0, false), FERRY_OK);
}

static void test_cancel_drops_the_unread_items_and_tells_the_method(void **state) {
    ferry_stream *stream = open_kept("keep");
    assert_ok(send_number(0));
    assert_ok(ferry_stream_wait(stream, patiently(), &last_error));
    ferry_stream_cancel(stream);
    assert_true(counter_await(&cancelled, 1));
    assert_status(send_number(1), FERRY_CANCELLED);
    assert_int_equal(ferry_call_room(kept), 0);
    assert_false(ferry_call_end(kept));
    expect_outcome(stream, FERRY_CANCELLED);
}

static void test_cancel_of_a_whole_stream_that_is_unread_is_no_end(void **state) {
    ferry_stream *stream = open_count(3, 0, false);
    await_arrival();
    ferry_stream_cancel(stream);
    expect_outcome(stream, FERRY_CANCELLED);
    stream = open_count(0, 0, false);
    ferry_value *item;
    assert_ok(next(stream, &item));
    ferry_stream_cancel(stream);
    expect_outcome(stream, FERRY_OK);
}

static void test_deadline_cuts_a_stream_and_a_wait_does_not(void **state) {
    ferry_stream *stream = open_kept("keep");
    assert_status(ferry_stream_wait(stream, in_a_moment(), &last_error), FERRY_DEADLINE_EXCEEDED);
    assert_ok(send_number(0));
    expect_items(stream, 0, 1, 0);
    ferry_stream_destroy(stream);
    stream = open_request((ferry_request){
        .method = "count", .args = producer_args(ENDLESS, 0, false), .deadline_ns = in_a_moment()});
    ferry_value *item;
    ferry_status status;
    for (int64_t index = 0; (status = next(stream, &item)) == FERRY_OK; index++) {
        assert_value(item, INT(index));
        ferry_value_release(item);
    }
    assert_status(status, FERRY_DEADLINE_EXCEEDED);
    ferry_stream_destroy(stream);
}

static void test_stop_cuts_a_stream_after_its_items(void **state) {
    ferry_stream *stream = open_count(ENDLESS, 0, false);
    await_arrival();
    ferry_server_stop(rig.server, 0);
    expect_items(stream, 0, FIRST_WINDOW, 0);
    expect_outcome(stream, FERRY_UNAVAILABLE);
    assert_true(last_error.may_have_run);
}

static void test_stream_that_is_read_finishes_in_a_stops_grace(void **state) {
    ferry_stream *stream = open_count(20000, 0, false);
    await_arrival();
    task stopper = {.run = rig_stop};
    task_start(&stopper);
    expect_items(stream, 0, 20000, 0);
    expect_outcome(stream, FERRY_OK);
    assert_ok(task_join(&stopper));
}

static void test_closing_the_client_cuts_its_streams_at_once(void **state) {
    ferry_stream *stream = open_kept("keep");
    assert_ok(send_number(0));
    await_arrival();
    assert_int_equal(ferry_client_stop(rig.client, FERRY_FOREVER), 0);
    assert_true(counter_await(&cancelled, 1));
    expect_items(stream, 0, 1, 0);
    expect_outcome(stream, FERRY_CANCELLED);
}

static void test_stream_outlives_its_client(void **state) {
    ferry_stream *stream = open_count(1000, 0, false);
    rig_replace_client((ferry_client_options){0});
    expect_items(stream, 0, 1000, 0);
    expect_outcome(stream, FERRY_OK);
}

static void test_forked_child_gets_none_of_the_items(void **state) {
    ferry_stream *stream = open_count(100, 0, false);
    await_arrival();
    pid_t child = fork_at_rest();
    if (child == 0) {
        ferry_value *item;
        ferry_status status = ferry_stream_next(stream, &item, NULL, NULL);
        ferry_stream_destroy(stream);
        _exit(status != FERRY_UNAVAILABLE);
    }
    int exit_status;
    assert_int_equal(waitpid(child, &exit_status, 0), child);
    assert_int_equal(exit_status, 0);
    expect_items(stream, 0, 100, 0);
    expect_outcome(stream, FERRY_OK);
}

static void test_method_that_does_not_stream_gives_one_item(void **state) {
    ferry_stream *stream =
        open_request((ferry_request){.method = "echo", .args = FERRY_TUPLE(INT(7))});
    ferry_value *item;
    assert_ok(next(stream, &item));
    assert_value(item, FERRY_TUPLE(INT(7)));
    ferry_value_release(item);
    expect_outcome(stream, FERRY_OK);
    expect_outcome(open_request((ferry_request){.method = "absent"}), FERRY_NOT_FOUND);
}

static void test_reply_is_a_last_item(void **state) {
    ferry_stream *stream = open_kept("keep");
    assert_ok(send_number(0));
    ferry_value *last = INT(1);
    assert_true(ferry_call_reply(kept, last));
    ferry_value_release(last);
    expect_items(stream, 0, 2, 0);
    expect_outcome(stream, FERRY_OK);
}

static void test_item_without_room_fails_the_stream(void **state) {
    ferry_stream *stream = open_kept("keep");
    for (int64_t index = 0; index < FIRST_WINDOW; index++) {
        assert_ok(send_number(index));
    }
    assert_status(send_number(FIRST_WINDOW), FERRY_FAILED_PRECONDITION);
    expect_items(stream, 0, FIRST_WINDOW, 0);
    expect_outcome(stream, FERRY_FAILED_PRECONDITION);
    assert_mentions("item 17 of its stream without room");
}

static void test_items_need_the_option(void **state) {
    ferry_stream *stream = open_kept("undeclared");
    assert_status(send_number(0), FERRY_FAILED_PRECONDITION);
    expect_outcome(stream, FERRY_FAILED_PRECONDITION);
    assert_mentions("`streams`");
}

static void test_call_that_is_dropped_is_no_end(void **state) {
    ferry_stream *stream = open_kept("keep");
    assert_ok(send_number(0));
    ferry_call_release(kept);
    kept = NULL;
    expect_items(stream, 0, 1, 0);
    expect_outcome(stream, FERRY_CANCELLED);
}

static void test_each_item_is_checked(void **state) {
    ferry_value *returns = ferry_spec_create(FERRY_DTYPE_UINT8, SHAPE(FERRY_ANY_LENGTH));
    start_with(NULL, &(ferry_method_options){.returns = returns});
    ferry_value_release(returns);
    rig_replace_client((ferry_client_options){.max_message_bytes = 4 * KIB});
    ferry_stream *stream = open_count(20, KIB, false);
    expect_items(stream, 0, 20, KIB);
    expect_outcome(stream, FERRY_OK);
    expect_outcome(open_count(2, 0, false), FERRY_INVALID_ARGUMENT);
    assert_mentions("item");
    expect_outcome(open_count(2, 8 * KIB, false), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("client's limit");
}

static void test_plain_call_gets_the_list(void **state) {
    assert_returns(submit("count", producer_args(0, 0, false)), ferry_list_create(0, NULL));
    ferry_value *items[100];
    for (size_t index = 0; index < LENGTH(items); index++) {
        items[index] = producer_item((int64_t)index, 70 * KIB);
    }
    assert_returns(submit("count", producer_args(LENGTH(items), 70 * KIB, false)),
                   ferry_list_create(LENGTH(items), items));
    assert_fails(submit("count", producer_args(3, 0, true)), FERRY_ABORTED);
}

static void test_endless_list_stops_at_the_first_limit(void **state) {
    start_with(&(ferry_server_options){.max_message_bytes = 16 * MIB}, NULL);
    assert_fails(submit("count", producer_args(ENDLESS, MIB, false)), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("first 16 items is over the server's max_message_bytes");
    assert_fails(submit("count", producer_args(ENDLESS, 0, false)), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("more parts than one value may");
    rig_replace_client((ferry_client_options){.max_message_bytes = 4 * MIB});
    assert_fails(submit("count", producer_args(ENDLESS, MIB, false)), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("first 4 items is over the client's max_message_bytes");
}

static void test_lists_share_the_servers_budget(void **state) {
    start_with(&(ferry_server_options){.max_buffered_bytes = MIB}, NULL);
    ferry_value *item = producer_item(0, 2 * MIB);
    ferry_future *first = submit("keep", NULL);
    assert_true(counter_await(&rig.entered, 1));
    ferry_call *first_call = kept;
    assert_ok(ferry_call_send(first_call, item, &last_error));
    ferry_future *second = submit("keep", NULL);
    assert_true(counter_await(&rig.entered, 2));
    assert_status(send_number(0), FERRY_RESOURCE_EXHAUSTED);
    assert_fails(second, FERRY_RESOURCE_EXHAUSTED);
    assert_true(ferry_call_end(first_call));
    ferry_call_release(first_call);
    assert_returns(first, ferry_list_create(1, &item));
}

// Reads what there is, and asks again. `context` counts the items that came in order.
static void drain(void *context, ferry_stream *stream) {
    int64_t *count = context;
    while (ferry_stream_is_ready(stream)) {
        ferry_value *item;
        if (ferry_stream_next(stream, &item, NULL, NULL) != FERRY_OK || !item) {
            ferry_stream_destroy(stream);
            counter_raise(&rig.entered);
            return;
        }
        *count += ferry_int_get(item) == *count;
        ferry_value_release(item);
    }
    ferry_stream_on_ready(stream, drain, context, NULL);
}

static void test_callbacks_read_a_stream_with_no_thread_waiting(void **state) {
    int64_t count = 0;
    assert_ok(ferry_stream_on_ready(open_count(5000, 0, false), drain, &count, &last_error));
    assert_true(counter_await(&rig.entered, 1));
    assert_int_equal(count, 5000);
}

static atomic_long total;

static ferry_status add_up(task *self, ferry_error *error) {
    ferry_value *item;
    ferry_status status;
    while ((status = ferry_stream_next(self->context, &item, NULL, error)) == FERRY_OK && item) {
        total += ferry_int_get(item);
        ferry_value_release(item);
    }
    return status;
}

static void test_each_item_goes_to_one_of_several_readers(void **state) {
    ferry_stream *stream = open_count(20000, 0, false);
    run_tasks(4, add_up, stream);
    assert_int_equal(total, 20000L * 19999 / 2);
    ferry_stream_destroy(stream);
}

static void test_abandoned_streams_leave_nothing(void **state) {
    for (int index = 0; index < 3000; index++) {
        ferry_stream *stream = open_count(index % 3 ? ENDLESS : 2, 0, index % 2);
        expect_items(stream, 0, index % 5 == 0, 0);
        ferry_stream_destroy(stream);
    }
    assert_int_equal(counts_now().open, 0);
    assert_int_equal(rig_stat("count", "streams"), 0);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        stream_test(test_items_come_in_order_whatever_their_size),
        stream_test(test_error_comes_after_the_items_before_it),
        stream_test(test_stalled_reader_pauses_only_its_own_stream),
        stream_test(test_window_counts_bytes_too),
        stream_test(test_window_grows_only_when_it_keeps_the_reader_waiting),
        custom_test(test_stalled_streams_hold_the_budget_and_no_credit),
        custom_test(test_open_streams_count_against_max_pending),
        stream_test(test_cancel_drops_the_unread_items_and_tells_the_method),
        stream_test(test_cancel_of_a_whole_stream_that_is_unread_is_no_end),
        stream_test(test_deadline_cuts_a_stream_and_a_wait_does_not),
        stream_test(test_stop_cuts_a_stream_after_its_items),
        stream_test(test_stream_that_is_read_finishes_in_a_stops_grace),
        stream_test(test_closing_the_client_cuts_its_streams_at_once),
        stream_test(test_stream_outlives_its_client),
        stream_test(test_forked_child_gets_none_of_the_items),
        stream_test(test_method_that_does_not_stream_gives_one_item),
        stream_test(test_reply_is_a_last_item),
        stream_test(test_item_without_room_fails_the_stream),
        stream_test(test_items_need_the_option),
        stream_test(test_call_that_is_dropped_is_no_end),
        custom_test(test_each_item_is_checked),
        stream_test(test_plain_call_gets_the_list),
        custom_test(test_endless_list_stops_at_the_first_limit),
        custom_test(test_lists_share_the_servers_budget),
        stream_test(test_callbacks_read_a_stream_with_no_thread_waiting),
        stream_test(test_each_item_goes_to_one_of_several_readers),
        stream_test(test_abandoned_streams_leave_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
