// Remote values: dataflow, errors, freeing, limits and the ends of a session.
#include "executor_rig.h"

#include <sys/wait.h>
#include <unistd.h>

static ferry_handle add(ferry_value *left, ferry_value *right) {
    ferry_value *operands = FERRY_TUPLE(left, right);
    ferry_handle ref;
    assert_ok(ferry_session_apply(lab.session, "add", operands, NULL, &ref, &last_error));
    ferry_value_release(operands);
    return ref;
}

static ferry_value *zeros_create(size_t size_bytes) {
    ferry_value *tensor = ferry_tensor_create(FERRY_DTYPE_UINT8, SHAPE((int64_t)size_bytes), NULL);
    memset(ferry_tensor_data(tensor), 0, size_bytes);
    return tensor;
}

static void test_values_are_put_called_and_fetched(void **state) {
    ferry_handle x = put(SCALAR(10));
    assert_gets(x, SCALAR(10));
    ferry_handle function = put(increment_create(scalar_spec_create(), 0));
    assert_gets(call(REF(function), FERRY_TUPLE(REF(x))), SCALAR(11));
    assert_gets(call(REF(function), FERRY_TUPLE(INT(4))), SCALAR(5));
    ferry_value *step = step_create("constant", REF(x), NULL, scalar_spec_create());
    assert_gets(call(REF(put(computation_create(NO_ARGS, FERRY_LIST(step), INT(0)))), NULL),
                SCALAR(10));
}

static void test_sender_and_receiver_may_change_their_tensors(void **state) {
    for (size_t size_bytes = 16; size_bytes <= 4 * MIB; size_bytes *= 64) {
        ferry_value *sent = zeros_create(size_bytes);
        ferry_handle ref = put(ferry_value_retain(sent));
        memset(ferry_tensor_data(sent), 1, size_bytes);
        ferry_value *fetched;
        assert_ok(get(ref, &fetched));
        memset(ferry_tensor_data(fetched), 2, size_bytes);
        assert_gets(ref, zeros_create(size_bytes));
        ferry_value_release(sent);
        ferry_value_release(fetched);
    }
}

static void test_selection_by_name_index_and_row(void **state) {
    ferry_handle pair =
        put(FERRY_MAP(TEXT("a"), REF(put(VECTOR(7, 8))), TEXT("b"), REF(increment(INT(1)))));
    assert_gets(pick(pair, TEXT("b")), SCALAR(2));
    assert_gets(pick(pair, INT(0)), VECTOR(7, 8));
    assert_gets(pick(pick(pair, INT(-2)), INT(-1)), SCALAR(8));
    assert_get_fails(pick(pair, TEXT("c")), FERRY_NOT_FOUND);
    assert_mentions("\"a\", \"b\"");
    assert_get_fails(pick(pair, INT(2)), FERRY_NOT_FOUND);
    assert_get_fails(pick(pair, INT(INT64_MIN)), FERRY_NOT_FOUND);
    assert_get_fails(pick(pick(pair, INT(0)), INT(2)), FERRY_NOT_FOUND);
    assert_get_fails(pick(pick(pair, INT(1)), INT(0)), FERRY_INVALID_ARGUMENT);
    assert_gets(pick(put(FERRY_MAP(INT(1), TEXT("one"), INT(0), TEXT("zero"))), INT(0)),
                TEXT("zero"));
}

static void test_describe_gives_specs(void **state) {
    ferry_handle specs;
    assert_ok(ferry_session_describe(lab.session, put(FERRY_LIST(VECTOR(1, 2), INT(3))), &specs,
                                     &last_error));
    assert_gets(specs, FERRY_LIST(ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(2)), INT(3)));
}

static void test_long_chain_needs_no_stack(void **state) {
    const int32_t starts[] = {BLOCKS, RAISES};
    ferry_handle ends[2];
    for (size_t chain = 0; chain < 2; chain++) {
        ends[chain] =
            increment(REF(add(REF(increment(INT(BLOCKS))), INT(starts[chain] - BLOCKS - 1))));
        for (int link = 0; link < 20000; link++) {
            ferry_handle previous = ends[chain];
            ends[chain] = link % 100 ? put(REF(previous)) : add(REF(previous), INT(1));
            ferry_session_dispose(lab.session, previous);
        }
    }
    counter_raise(&lab.gate);
    assert_gets(ends[0], SCALAR(BLOCKS + 1 + 200));
    assert_get_fails(ends[1], FERRY_INTERNAL);
}

static void test_slow_values_hold_up_only_their_dependents(void **state) {
    // More than there are cores, or threads in the shared pool.
    long count = sysconf(_SC_NPROCESSORS_ONLN) + 6;
    ferry_handle slow = {0};
    for (long index = 0; index < count; index++) {
        slow = increment(INT(BLOCKS));
    }
    ferry_handle dependent = increment(REF(slow));
    assert_gets(increment(INT(1)), SCALAR(2));
    assert_waits(dependent);
    counter_raise(&lab.gate);
    assert_gets(dependent, SCALAR(BLOCKS + 2));
}

static void test_failure_reaches_its_dependents_alone(void **state) {
    ferry_handle before = increment(INT(1));
    ferry_handle slow = increment(INT(BLOCKS));
    ferry_handle failed = increment(INT(RAISES));
    assert_get_fails(pick(put(FERRY_LIST(REF(slow), REF(increment(REF(failed))))), INT(0)),
                     FERRY_INTERNAL);
    assert_mentions("the engine raised");
    assert_get_fails(increment(REF(failed)), FERRY_INTERNAL);
    assert_gets(increment(REF(before)), SCALAR(3));
    counter_raise(&lab.gate);
    assert_gets(slow, SCALAR(BLOCKS + 1));
}

static void test_freed_and_foreign_refs_are_not_found(void **state) {
    ferry_handle x = put(INT(1));
    ferry_session_dispose(lab.session, x);
    ferry_session_dispose(lab.session, x);
    assert_get_fails(increment(REF(x)), FERRY_NOT_FOUND);
    assert_get_fails(x, FERRY_NOT_FOUND);
    ferry_session *other = lab_open();
    assert_status(ferry_session_get(other, put(INT(2)), patiently(), NULL, NULL, &last_error),
                  FERRY_NOT_FOUND);
    assert_mentions("another session");
    ferry_session_release(other);
}

static void test_work_chained_on_a_disposed_value_finishes(void **state) {
    ferry_handle slow = increment(INT(BLOCKS));
    ferry_handle dependent = increment(REF(slow));
    ferry_session_dispose(lab.session, slow);
    assert_int_equal(lab_stat("values"), 1);
    counter_raise(&lab.gate);
    assert_gets(dependent, SCALAR(BLOCKS + 2));
}

static void test_graph_stops_when_nobody_can_use_its_result(void **state) {
    ferry_handle slow = increment(INT(BLOCKS));
    ferry_handle function = put(increment_create(scalar_spec_create(), 0));
    ferry_handle called = call(REF(function), FERRY_TUPLE(REF(slow)));
    ferry_handle picked = pick(called, INT(0));
    assert_true(counter_await(&lab.blocked, 1));
    const ferry_handle refs[] = {slow, function, called, picked};
    for (size_t index = 0; index < LENGTH(refs); index++) {
        ferry_session_dispose(lab.session, refs[index]);
    }
    assert_true(counter_await(&lab.stopped, 1));
    lab_await_stat("bytes", 0);
}

static void test_deadline_stops_the_graph(void **state) {
    ferry_handle function = put(increment_create(scalar_spec_create(), 0));
    // On a busy machine the deadline may pass before the graph starts.
    while (counter_get(&lab.blocked) == 0) {
        assert_get_fails(call_until(REF(function), FERRY_TUPLE(INT(BLOCKS)), in_a_moment()),
                         FERRY_DEADLINE_EXCEEDED);
        assert_mentions("deadline of the call");
    }
    assert_true(counter_await(&lab.stopped, 1));
    assert_gets(call(REF(function), FERRY_TUPLE(INT(1))), SCALAR(2));
}

static void test_cancel_and_close_do_not_wait_for_a_stuck_graph(void **state) {
    ferry_handle stuck = increment(INT(STICKS));
    increment(INT(STICKS));
    increment(INT(BLOCKS));
    assert_true(counter_await(&lab.blocked, 3));
    ferry_session_cancel(lab.session, stuck);
    assert_get_fails(stuck, FERRY_CANCELLED);
    assert_ok(ferry_session_close(lab.session, patiently(), &last_error));
    assert_true(counter_await(&lab.stopped, 1));
    assert_status(ferry_executor_close(lab.executor, in_a_moment(), &last_error),
                  FERRY_DEADLINE_EXCEEDED);
    assert_int_equal(counter_get(&lab.closes), 0);
}

static ferry_status get_slow_value(task *self, ferry_error *error) {
    return ferry_session_get(lab.session, *(ferry_handle *)self->context, patiently(), NULL, NULL,
                             error);
}

static void test_closed_session_is_a_failed_precondition(void **state) {
    ferry_handle slow = increment(INT(BLOCKS));
    task getter = {.run = get_slow_value, .context = &slow};
    task_start(&getter);
    lab_await_stat("pending", 2);
    assert_ok(ferry_session_close(lab.session, patiently(), &last_error));
    assert_status(task_join(&getter), FERRY_FAILED_PRECONDITION);
    assert_ok(ferry_session_close(lab.session, patiently(), &last_error));
    assert_get_fails(slow, FERRY_FAILED_PRECONDITION);
    assert_status(ferry_session_clear(lab.session, &last_error), FERRY_FAILED_PRECONDITION);
    lab_await_stat("sessions", 0);
}

static void test_closed_executor_is_unavailable_and_has_closed_its_engine(void **state) {
    ferry_handle x = increment(INT(1));
    assert_gets(x, SCALAR(2));
    assert_ok(ferry_executor_close(lab.executor, patiently(), &last_error));
    assert_int_equal(counter_get(&lab.closes), 1);
    assert_get_fails(x, FERRY_UNAVAILABLE);
    assert_ok(ferry_session_close(lab.session, patiently(), &last_error));
}

static void test_lost_session_never_reconnects(void **state) {
    ferry_handle x = put(INT(1));
    assert_gets(x, INT(1));
    rig_create_server(NULL);
    assert_ok(ferry_executor_mount(lab.executor, rig.server, "executor", &last_error));
    rig_start();
    for (int attempt = 0; attempt < 2; attempt++) {
        assert_get_fails(x, FERRY_UNAVAILABLE);
    }
    assert_status(ferry_session_clear(lab.session, &last_error), FERRY_UNAVAILABLE);
    assert_ok(ferry_session_close(lab.session, patiently(), &last_error));
    ferry_session *session;
    assert_status(
        ferry_session_connect(rig.address, "other", NULL, patiently(), &session, &last_error),
        FERRY_NOT_FOUND);
    assert_mentions("no executor mounted as \"other\"");
}

static void test_values_go_when_dropped_cleared_or_left(void **state) {
    ferry_handle function = put(increment_create(scalar_spec_create(), 0));
    int64_t resting_bytes = 0;
    for (int32_t round = 0; round < 500; round++) {
        ferry_handle x = put(SCALAR(round));
        ferry_handle y = call(REF(function), FERRY_TUPLE(REF(x)));
        assert_gets(y, SCALAR(round + 1));
        ferry_session_dispose(lab.session, x);
        ferry_session_dispose(lab.session, y);
        resting_bytes = round == 0 ? lab_stat("bytes") : resting_bytes;
    }
    lab_await_stat("values", 1);
    assert_int_equal(lab_stat("bytes"), resting_bytes);
    assert_ok(ferry_session_clear(lab.session, &last_error));
    assert_int_equal(lab_stat("values") + lab_stat("graphs") + lab_stat("bytes"), 0);
    enqueue(fifo_create(1), REF(variable_create(SCALAR(1))));
    assert_int_equal(lab_stat("values"), 3);
    ferry_session_release(lab.session);
    lab.session = NULL;
    lab_await_stat("bytes", 0);
}

static void test_max_bytes_refuses_a_value_and_the_session_goes_on(void **state) {
    lab_create((ferry_executor_options){.max_bytes = MIB});
    lab_start();
    ferry_handle first = put(zeros_create(600 * KIB));
    assert_get_fails(put(zeros_create(600 * KIB)), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("max_bytes");
    assert_gets(first, zeros_create(600 * KIB));
    ferry_session_dispose(lab.session, first);
    assert_gets(put(zeros_create(600 * KIB)), zeros_create(600 * KIB));
}

static void test_copies_of_a_value_count_against_max_bytes(void **state) {
    lab_create((ferry_executor_options){.max_bytes = MIB});
    lab_start();
    ferry_handle x = put(zeros_create(400 * KIB));
    ferry_handle waiting = call(TEXT("queued"), FERRY_TUPLE(REF(x)));
    rig_await_pending("queued", 1);
    assert_get_fails(call(TEXT("echo"), FERRY_TUPLE(REF(x))), FERRY_RESOURCE_EXHAUSTED);
    ferry_session_cancel(lab.session, waiting);
    assert_get_fails(waiting, FERRY_CANCELLED);
    assert_ok(get(call(TEXT("echo"), FERRY_TUPLE(REF(x))), NULL));
    assert_ok(ferry_session_clear(lab.session, &last_error));
    lab_await_stat("bytes", 0);
}

static void test_rows_that_wait_for_a_queue_count_against_max_bytes_once(void **state) {
    lab_create((ferry_executor_options){.max_bytes = MIB});
    lab_start();
    ferry_value *rows = ferry_tensor_create(FERRY_DTYPE_UINT8, SHAPE(8, 50 * KIB), NULL);
    memset(ferry_tensor_data(rows), 0, 400 * KIB);
    ferry_handle x = put(rows);
    ferry_value *twice = FERRY_TUPLE(REF(x), REF(x));
    ferry_handle refs[2];
    assert_ok(ferry_session_enqueue_many(lab.session, fifo_create(1), twice, FERRY_FOREVER,
                                         &refs[0], &last_error));
    assert_get_fails(refs[0], FERRY_RESOURCE_EXHAUSTED);
    assert_ok(ferry_session_enqueue_many(lab.session, fifo_create(8), ferry_value_item(twice, 0),
                                         FERRY_FOREVER, &refs[1], &last_error));
    assert_ok(get(refs[1], NULL));
    ferry_value_release(twice);
    assert_ok(ferry_session_clear(lab.session, &last_error));
    lab_await_stat("bytes", 0);
}

static void test_refs_cannot_build_a_value_past_the_limits(void **state) {
    ferry_handle wide = put(INT(1));
    ferry_handle deep = wide;
    for (int level = 0; level < 80; level++) {
        wide = put(FERRY_LIST(REF(wide), REF(wide), REF(wide), REF(wide), REF(wide), REF(wide)));
        deep = put(FERRY_LIST(REF(deep)));
    }
    assert_get_fails(wide, FERRY_INVALID_ARGUMENT);
    assert_mentions("leaves");
    assert_get_fails(deep, FERRY_INVALID_ARGUMENT);
    assert_mentions("nesting");
}

static void test_graphs_compile_once_in_a_bounded_cache(void **state) {
    lab_create((ferry_executor_options){.max_graphs = 2});
    lab_start();
    ferry_handle refs[20];
    for (int32_t index = 0; index < 20; index++) {
        refs[index] = index % 2 ? increment(INT(index)) : add(SCALAR(1), INT(index));
    }
    for (int32_t index = 0; index < 20; index++) {
        assert_gets(refs[index], SCALAR(index + 1));
    }
    assert_int_equal(counter_get(&lab.compiles), 2);
    for (int variant = 1; variant <= 3; variant++) {
        assert_ok(
            get(call(increment_create(scalar_spec_create(), variant), FERRY_TUPLE(INT(0))), NULL));
    }
    assert_int_equal(lab_stat("graphs"), 2);
    assert_true(counter_await(&lab.releases, 3));
}

static void test_equal_pure_calls_are_computed_once(void **state) {
    lab_create((ferry_executor_options){.cache_bytes = 2 * KIB});
    lab_start();
    ferry_handle first = increment(INT(BLOCKS));
    assert_true(counter_await(&lab.blocked, 1));
    ferry_handle second = increment(REF(put(SCALAR(BLOCKS))));
    ferry_handle third = increment(INT(BLOCKS));
    // The one that was computing goes, and another takes its place.
    ferry_session_cancel(lab.session, first);
    assert_true(counter_await(&lab.blocked, 2));
    counter_raise(&lab.gate);
    assert_gets(second, SCALAR(BLOCKS + 1));
    assert_gets(third, SCALAR(BLOCKS + 1));
    assert_gets(increment(INT(BLOCKS)), SCALAR(BLOCKS + 1));
    assert_int_equal(counter_get(&lab.runs), 2);
    for (int32_t number = 0; number < 50; number++) {
        assert_gets(increment(INT(number)), SCALAR(number + 1));
    }
    assert_in_range(lab_stat("cache_bytes"), KIB, 2 * KIB);
    assert_ok(ferry_session_clear(lab.session, &last_error));
    assert_gets(increment(INT(49)), SCALAR(50));
    assert_int_equal(counter_get(&lab.runs), 53);
}

static void note_event(void *text, const ferry_trace_event *event) {
    size_t size = strlen(text);
    snprintf((char *)text + size, 256 - size, "%s %s %d %d;", event->operation, event->detail,
             (int)event->ref.id, event->status);
}

static void test_trace_is_told_of_each_operation(void **state) {
    static char text[256];
    text[0] = '\0';
    lab_create((ferry_executor_options){.trace = note_event, .trace_context = text});
    lab_start();
    ferry_handle sum = add(REF(put(SCALAR(1))), INT(2));
    assert_gets(sum, SCALAR(3));
    ferry_session_dispose(lab.session, sum);
    assert_get_fails(sum, FERRY_NOT_FOUND);
    ferry_lock();
    bool is_right =
        !strcmp(text, "put  1 0;compile add 2 0;apply add 2 0;get  2 0;dispose  2 0;get  2 5;");
    ferry_unlock();
    assert_true(is_right);
}

static void test_forked_child_loses_the_session_and_can_make_an_executor(void **state) {
#ifdef __SANITIZE_THREAD__
    skip(); // It cannot start threads after a fork.
#endif
    ferry_handle slow = increment(INT(BLOCKS));
    assert_true(counter_await(&lab.blocked, 1));
    pid_t child = fork_at_rest();
    if (child == 0) {
        ferry_executor *executor;
        ferry_session *session;
        ferry_handle ref;
        bool is_right =
            get(slow, NULL) == FERRY_UNAVAILABLE &&
            ferry_session_close(lab.session, patiently(), NULL) == FERRY_OK &&
            ferry_executor_close(lab.executor, patiently(), NULL) == FERRY_OK &&
            ferry_executor_create(NULL, &executor, NULL) == FERRY_OK &&
            ferry_session_open(executor, &session, NULL) == FERRY_OK &&
            ferry_session_variable(session, zeros_create(MIB), NULL, &ref, NULL) == FERRY_OK &&
            ferry_session_assign_add(session, ref, INT(1), NULL) == FERRY_OK &&
            ferry_session_get(session, ref, patiently(), NULL, NULL, NULL) == FERRY_OK;
        _exit(!is_right);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    counter_raise(&lab.gate);
    assert_gets(slow, SCALAR(BLOCKS + 1));
}

static void test_malformed_request_ends_only_its_session(void **state) {
    ferry_handle kept = put(INT(1));
    ferry_value *own_ref = REF(((ferry_handle){5, 1}));
    ferry_value *requests[] = {
        FERRY_TUPLE(INT(1)),
        FERRY_TUPLE(INT(1), INT(0), ferry_bytes_create("odd", 3), INT(7)),
        FERRY_TUPLE(INT(1), INT(0), ferry_none_create()),
        FERRY_TUPLE(INT(0), INT(0), ferry_none_create(), INT(7)),
        FERRY_TUPLE(INT(1), INT(0), ferry_none_create(), FERRY_LIST(ferry_value_retain(own_ref))),
    };
    for (size_t index = 0; index < LENGTH(requests); index++) {
        rig_replace_client((ferry_client_options){0});
        assert_fails(submit("executor.put", NULL), FERRY_FAILED_PRECONDITION);
        assert_returns(submit("executor.open", FERRY_TUPLE(ferry_value_retain(own_ref))),
                       ferry_none_create());
        finish(submit("executor.put", requests[index]), NULL);
        assert_fails(
            submit("executor.stats", FERRY_TUPLE(INT(0), INT(FERRY_FOREVER), ferry_none_create())),
            FERRY_INVALID_ARGUMENT);
    }
    ferry_value_release(own_ref);
    assert_gets(kept, INT(1));
}

static void test_question_notices_a_request_that_was_lost(void **state) {
    assert_returns(submit("executor.open", FERRY_TUPLE(REF((ferry_handle){0}))),
                   ferry_none_create());
    assert_fails(
        submit("executor.flush", FERRY_TUPLE(INT(1), INT(FERRY_FOREVER), ferry_none_create())),
        FERRY_DATA_LOSS);
}

#define remote_test(test) cmocka_unit_test_setup_teardown(test, lab_setup_started, lab_teardown)

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        session_test(test_values_are_put_called_and_fetched),
        session_test(test_sender_and_receiver_may_change_their_tensors),
        session_test(test_selection_by_name_index_and_row),
        session_test(test_describe_gives_specs),
        session_test(test_long_chain_needs_no_stack),
        session_test(test_slow_values_hold_up_only_their_dependents),
        session_test(test_failure_reaches_its_dependents_alone),
        session_test(test_freed_and_foreign_refs_are_not_found),
        session_test(test_work_chained_on_a_disposed_value_finishes),
        session_test(test_graph_stops_when_nobody_can_use_its_result),
        session_test(test_deadline_stops_the_graph),
        session_test(test_cancel_and_close_do_not_wait_for_a_stuck_graph),
        session_test(test_closed_session_is_a_failed_precondition),
        session_test(test_closed_executor_is_unavailable_and_has_closed_its_engine),
        remote_test(test_lost_session_never_reconnects),
        session_test(test_values_go_when_dropped_cleared_or_left),
        lab_test(test_max_bytes_refuses_a_value_and_the_session_goes_on),
        lab_test(test_copies_of_a_value_count_against_max_bytes),
        lab_test(test_rows_that_wait_for_a_queue_count_against_max_bytes_once),
        session_test(test_refs_cannot_build_a_value_past_the_limits),
        lab_test(test_graphs_compile_once_in_a_bounded_cache),
        lab_test(test_equal_pure_calls_are_computed_once),
        lab_test(test_trace_is_told_of_each_operation),
        session_test(test_forked_child_loses_the_session_and_can_make_an_executor),
        remote_test(test_malformed_request_ends_only_its_session),
        remote_test(test_question_notices_a_request_that_was_lost),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
