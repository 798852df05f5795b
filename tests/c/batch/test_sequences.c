// Sequences through the C API, with the test as the handler.
#include "rig.h"

#include "rpc/server/server.h"

static ferry_sequence *open_sequence(void) {
    ferry_sequence *sequence;
    assert_ok(ferry_sequence_open(rig.client, &sequence, &last_error));
    return sequence;
}

static ferry_future *step(ferry_sequence *sequence, ferry_value *x) {
    return submit_request(
        rig.client, (ferry_request){.method = "f", .args = FERRY_TUPLE(x), .sequence = sequence});
}

// Takes over `rows`, which may be NULL.
static void reset(ferry_sequence *sequence, ferry_value *rows) {
    assert_ok(ferry_sequence_reset(sequence, rows, &last_error));
    ferry_value_release(rows);
}

// Binds "f" to the rig's queue as f(x, state), and starts. Takes over the initial state.
static void start_with(ferry_collate collate, ferry_state_options state) {
    ferry_method_options options = {
        .collate = collate, .parameters = (const char *[]){"x", "state", NULL}, .state = &state};
    assert_ok(ferry_queue_set_batch_size(rig.queue, 4, &last_error));
    assert_ok(ferry_server_bind_queue(rig.server, "f", rig.queue, &options, &last_error));
    ferry_value_release((ferry_value *)state.initial);
    rig_start();
}

// Answers the next batch with its states, and makes its x the new ones. Takes over `expected`.
static void swap_next(ferry_value *expected) {
    await_arrival();
    ferry_batch *batch = rig_next_batch();
    const ferry_value *args = ferry_batch_args(batch);
    assert_value(ferry_value_item(args, 1), expected);
    ferry_value *pair = FERRY_TUPLE(ferry_value_retain(ferry_value_item(args, 1)),
                                    ferry_value_retain(ferry_value_item(args, 0)));
    assert_ok(ferry_batch_reply(batch, pair, &last_error));
    ferry_value_release(pair);
    ferry_batch_destroy(batch);
}

static void test_states_are_gathered_and_steps_keep_their_order(void **state) {
    start_with(FERRY_COLLATE_STACK, (ferry_state_options){.initial = VECTOR(0)});
    ferry_sequence *one = open_sequence();
    ferry_sequence *other = open_sequence();
    ferry_future *futures[] = {step(one, VECTOR(1)), step(one, VECTOR(2)), step(other, VECTOR(3)),
                               step(other, VECTOR(4)), step(one, VECTOR(5))};
    ferry_sequence_destroy(one);
    swap_next(TENSOR(SHAPE(2, 1), 0, 0));
    swap_next(TENSOR(SHAPE(2, 1), 1, 3));
    swap_next(TENSOR(SHAPE(1, 1), 2));
    const int32_t before[] = {0, 1, 0, 3, 2};
    for (size_t index = 0; index < LENGTH(futures); index++) {
        assert_returns(futures[index], VECTOR(before[index]));
    }
    await_arrival();
    assert_int_equal(rig_stat("f", "sequences"), 1);
    ferry_sequence_destroy(other);
    await_arrival();
    assert_int_equal(rig_stat("f", "sequences"), 0);
}

static void test_rows_are_reset_in_a_call_that_is_split(void **state) {
    start_with(FERRY_COLLATE_CONCAT,
               (ferry_state_options){
                   .initial = ferry_tensor_create(FERRY_DTYPE_INT32, 0, NULL, &(int32_t){9})});
    ferry_sequence *sequence = open_sequence();
    ferry_future *first = step(sequence, VECTOR(1, 2, 3, 4, 5));
    reset(sequence, VECTOR(4));
    reset(sequence, FERRY_LIST(INT(1)));
    ferry_future *second = step(sequence, VECTOR(0, 0, 0, 0, 0));
    swap_next(VECTOR(9, 9, 9, 9));
    swap_next(VECTOR(9));
    swap_next(VECTOR(1, 9, 3, 4));
    swap_next(VECTOR(9));
    assert_returns(first, VECTOR(9, 9, 9, 9, 9));
    assert_returns(second, VECTOR(1, 9, 3, 4, 9));
    ferry_sequence_destroy(sequence);
}

static void test_long_line_of_steps_fails_behind_one_that_ran(void **state) {
    start_with(FERRY_COLLATE_NONE, (ferry_state_options){.initial = INT(0)});
    ferry_sequence *sequence = open_sequence();
    static ferry_future *futures[20000];
    for (size_t index = 0; index < LENGTH(futures); index++) {
        ferry_value *args = FERRY_TUPLE(INT(1));
        ferry_request request = {
            .method = "f", .args = args, .sequence = sequence, .no_wait = true};
        assert_ok(ferry_client_submit(rig.client, &request, &futures[index], &last_error));
        ferry_value_release(args);
    }
    rig_await_connections(1);
    ferry_batch_destroy(rig_next_batch());
    assert_fails(futures[0], FERRY_CANCELLED);
    for (size_t index = 1; index < LENGTH(futures); index++) {
        assert_fails(futures[index], FERRY_FAILED_PRECONDITION);
        assert_false(last_error.may_have_run);
    }
    assert_fails(step(sequence, INT(2)), FERRY_FAILED_PRECONDITION);
    assert_mentions("may have run");
    reset(sequence, NULL);
    ferry_future *again = step(sequence, INT(3));
    swap_next(INT(0));
    assert_returns(again, INT(0));
    ferry_sequence_destroy(sequence);
}

static void test_invalidated_sequence_needs_a_reset(void **state) {
    start_with(FERRY_COLLATE_STACK, (ferry_state_options){.initial = VECTOR(0)});
    ferry_sequence *sequence = open_sequence();
    for (int round = 0; round < 2; round++) {
        ferry_future *first = step(sequence, VECTOR(1));
        swap_next(TENSOR(SHAPE(1, 1), 0));
        assert_returns(first, VECTOR(0));
        ferry_sequence_invalidate(sequence);
        assert_fails(step(sequence, VECTOR(2)), FERRY_FAILED_PRECONDITION);
        reset(sequence, NULL);
    }
    ferry_sequence_destroy(sequence);
}

static void note_key(void *forgotten, int64_t key) {
    counter_raise(forgotten);
}

static int64_t key_of(const ferry_batch *batch) {
    return ferry_int_get(ferry_value_item(ferry_batch_args(batch), 1));
}

static void test_key_is_forgotten_only_when_no_batch_has_it(void **state) {
    static counter forgotten = COUNTER_INIT;
    start_with(FERRY_COLLATE_NONE,
               (ferry_state_options){.forget = note_key, .context = &forgotten});
    ferry_sequence *sequence = open_sequence();
    ferry_future *first = step(sequence, INT(1));
    ferry_future *second = step(sequence, INT(2));
    ferry_batch *batch = rig_next_batch();
    int64_t key = key_of(batch);
    echo_batch(batch);
    assert_returns(first, FERRY_TUPLE(INT(1), INT(key)));
    ferry_batch *held = rig_next_batch();
    assert_int_equal(key_of(held), key);

    assert_true(ferry_future_cancel(second));
    ferry_future_release(second);
    reset(sequence, NULL);
    ferry_future *third = step(sequence, INT(3));
    batch = rig_next_batch();
    assert_int_not_equal(key_of(batch), key);
    echo_batch(batch);
    assert_ok(finish(third, NULL));
    assert_int_equal(counter_get(&forgotten), 0);
    echo_batch(held);
    assert_int_equal(counter_get(&forgotten), 1);
    ferry_sequence_destroy(sequence);
    assert_true(counter_await(&forgotten, 2));
}

static void test_requests_that_cannot_be_steps_are_refused(void **state) {
    start_with(FERRY_COLLATE_NONE, (ferry_state_options){.initial = INT(0)});
    ferry_sequence *sequence = open_sequence();
    ferry_future *future;
    ferry_request request = {.method = "f", .sequence = sequence, .no_reply = true};
    assert_status(ferry_client_submit(rig.client, &request, &future, &last_error),
                  FERRY_INVALID_ARGUMENT);
    request.no_reply = false;
    ferry_client *stranger = rig_client_create((ferry_client_options){0});
    assert_status(ferry_client_submit(stranger, &request, &future, &last_error),
                  FERRY_INVALID_ARGUMENT);
    ferry_client_destroy(stranger);
    assert_status(ferry_client_call(rig.client, &request, NULL, NULL, &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("missing args[0]");
    ferry_sequence_close(sequence);
    assert_status(ferry_client_submit(rig.client, &request, &future, &last_error),
                  FERRY_FAILED_PRECONDITION);
    assert_status(ferry_sequence_reset(sequence, NULL, &last_error), FERRY_FAILED_PRECONDITION);
    ferry_sequence_destroy(sequence);
}

static void test_state_has_exactly_one_kind(void **state) {
    ferry_method_options options = {.state = &(ferry_state_options){0}};
    assert_status(ferry_server_bind(rig.server, "f", echo_handler, NULL, &options, &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("exactly one");
}

// The server alone, with steps that the test names as a frontend would.

static ferry_step_name next_name;

static void dispatch_as_step(void *context, ferry_call *call) {
    ferry_method *method;
    call->has_started = false; // As it came from its frontend.
    if (ferry_methods_find(&rig.server->methods, "f", 1, &method, NULL) == FERRY_OK) {
        ferry_method_dispatch_step(method, call, &next_name);
    }
}

static void start_naming(void) {
    assert_ok(
        ferry_server_bind_inline(rig.server, "step", dispatch_as_step, NULL, NULL, &last_error));
    start_with(FERRY_COLLATE_NONE, (ferry_state_options){.initial = INT(0)});
}

// Takes over `x`, which may be NULL for a call that lacks it.
static ferry_future *named_step(ferry_step_name name, ferry_value *x) {
    ferry_value *id = TEXT("robot");
    ferry_lock();
    next_name = name;
    next_name.id = id;
    ferry_unlock();
    ferry_future *future = submit("step", x ? FERRY_TUPLE(x) : NULL);
    await_arrival();
    ferry_value_release(id);
    return future;
}

static void assert_step_runs(ferry_step_name name, int64_t x, int64_t before) {
    ferry_future *future = named_step(name, INT(x));
    swap_next(INT(before));
    assert_returns(future, INT(before));
}

static void assert_step_is_refused(ferry_step_name name) {
    assert_fails(named_step(name, INT(-1)), FERRY_FAILED_PRECONDITION);
}

static void test_server_runs_only_the_next_numbered_step(void **state) {
    start_naming();
    assert_step_is_refused((ferry_step_name){.number = 2, .previous = 1});
    assert_step_runs((ferry_step_name){.number = 1, .is_first = true}, 10, 0);
    assert_step_runs((ferry_step_name){.number = 2, .previous = 1}, 20, 10);
    assert_step_is_refused((ferry_step_name){.number = 3, .previous = 1});
    assert_step_is_refused((ferry_step_name){.number = 4, .previous = 3});
    assert_step_is_refused((ferry_step_name){.number = 5, .previous = 4, .is_first = true});
    assert_step_is_refused((ferry_step_name){.number = 6});
    assert_step_runs((ferry_step_name){.number = 7, .previous = 2}, 70, 20);
}

static void test_steps_without_numbers_end_at_a_failure_or_the_last(void **state) {
    start_naming();
    assert_step_runs((ferry_step_name){.is_first = true}, 1, 0);
    assert_step_runs((ferry_step_name){0}, 2, 1);
    assert_fails(named_step((ferry_step_name){0}, NULL), FERRY_INVALID_ARGUMENT);
    assert_int_equal(rig_stat("f", "sequences"), 0);
    assert_step_is_refused((ferry_step_name){0});

    assert_step_runs((ferry_step_name){.is_first = true}, 3, 0);
    ferry_future *last = named_step((ferry_step_name){.is_last = true}, INT(4));
    ferry_future *late = named_step((ferry_step_name){0}, INT(5));
    swap_next(INT(3));
    assert_returns(last, INT(3));
    assert_fails(late, FERRY_FAILED_PRECONDITION);
    assert_int_equal(rig_stat("f", "sequences"), 0);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        rig_test(test_states_are_gathered_and_steps_keep_their_order),
        rig_test(test_rows_are_reset_in_a_call_that_is_split),
        rig_test(test_long_line_of_steps_fails_behind_one_that_ran),
        rig_test(test_invalidated_sequence_needs_a_reset),
        rig_test(test_key_is_forgotten_only_when_no_batch_has_it),
        rig_test(test_requests_that_cannot_be_steps_are_refused),
        rig_test(test_state_has_exactly_one_kind),
        rig_test(test_server_runs_only_the_next_numbered_step),
        rig_test(test_steps_without_numbers_end_at_a_failure_or_the_last),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
