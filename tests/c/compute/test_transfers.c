// Values that go from one session to another: between the lab's executor and a far one.
#include "executor_rig.h"

#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

static struct {
    ferry_executor *executor;
    ferry_server *server;
    ferry_session *session;
    char address[128];
} far;

static atomic_int client_count;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names.
ferry_status __real_ferry_client_create(const char *address, const ferry_client_options *options,
                                        ferry_client **out_client, ferry_error *error);
ferry_status __wrap_ferry_client_create(const char *address, const ferry_client_options *options,
                                        ferry_client **out_client, ferry_error *error) {
    client_count++;
    return __real_ferry_client_create(address, options, out_client, error);
}
// NOLINTEND(bugprone-reserved-identifier)

static void start_far(const char *address, const char *token) {
    ferry_client_options dialing = {.no_shared_memory = strcmp(rig.transport, "shm") != 0};
    ferry_executor_options options = {.client_options = &dialing};
    assert_ok(ferry_engine_create(&mock_engine, NULL, &options.engine, &last_error));
    assert_ok(ferry_executor_create(&options, &far.executor, &last_error));
    ferry_engine_release(options.engine);
    assert_ok(ferry_server_create(address, &(ferry_server_options){.token = token}, &far.server,
                                  &last_error));
    assert_ok(ferry_executor_mount(far.executor, far.server, "far", &last_error));
    assert_ok(ferry_server_start(far.server, &last_error));
    snprintf(far.address, sizeof far.address, "%s", ferry_server_address(far.server));
    dialing.token = token;
    assert_ok(ferry_session_connect(far.address, "far", &dialing, patiently(), &far.session,
                                    &last_error));
}

static void stop_far(void) {
    ferry_server_destroy(far.server);
    far.server = NULL;
    ferry_executor_release(far.executor);
    far.executor = NULL;
}

static int setup(void **state) {
    int result = lab_setup_started(state);
    start_far("127.0.0.1:0", NULL);
    return result;
}

static int teardown(void **state) {
    ferry_session_release(far.session);
    stop_far();
    return lab_teardown(state);
}

#define transfer_test(test)                                                                        \
    {#test " (local)", test, setup, teardown, &lab},                                               \
        cmocka_unit_test_setup_teardown(test, setup, teardown)

// Also drops `ref`.
static ferry_handle move(ferry_session *from, ferry_handle ref, ferry_session *to) {
    ferry_handle moved;
    assert_ok(ferry_session_transfer(from, ref, to, &moved, &last_error));
    ferry_session_dispose(from, ref);
    return moved;
}

static ferry_handle there_and_back(ferry_handle ref) {
    return move(far.session, move(lab.session, ref, far.session), lab.session);
}

static ferry_status get_far(ferry_handle ref, ferry_value **out_value) {
    return ferry_session_get(far.session, ref, patiently(), out_value, NULL, &last_error);
}

static void await_far_stat(const char *name, int64_t count) {
    int64_t found = -1;
    for (int64_t deadline_ns = patiently(); found != count && ferry_now_ns() < deadline_ns;
         usleep(1000)) {
        ferry_value *stats = ferry_executor_stats(far.executor);
        found = ferry_int_get(ferry_map_find(stats, name));
        ferry_value_release(stats);
    }
    assert_int_equal(found, count);
}

// A dequeue that nothing will ever satisfy.
static ferry_handle far_promise(void) {
    ferry_handle fifo;
    ferry_handle ref;
    assert_ok(ferry_session_fifo(far.session, 1, &fifo, &last_error));
    assert_ok(ferry_session_dequeue(far.session, fifo, FERRY_FOREVER, &ref, &last_error));
    ferry_session_dispose(far.session, fifo);
    return ref;
}

static ferry_value *nest_create(size_t size_bytes) {
    ferry_value *tensor = ferry_tensor_create(FERRY_DTYPE_UINT8, SHAPE((int64_t)size_bytes), NULL);
    for (size_t index = 0; index < size_bytes; index++) {
        ((uint8_t *)ferry_tensor_data(tensor))[index] = (uint8_t)(index % 251);
    }
    return FERRY_MAP(TEXT("x"), tensor, TEXT("y"), FERRY_LIST(INT(1), ferry_none_create()));
}

static void test_values_of_any_size_arrive_and_leave_nothing_behind(void **state) {
    for (size_t size_bytes = 3; size_bytes < 4 * MIB; size_bytes *= 100) {
        ferry_handle ref = there_and_back(put(nest_create(size_bytes)));
        assert_gets(ref, nest_create(size_bytes));
        ferry_session_dispose(lab.session, ref);
    }
    lab_await_stat("bytes", 0);
    await_far_stat("bytes", 0);
}

static void test_executors_fetch_from_each_other(void **state) {
    assert_gets(there_and_back(put(INT(1))), INT(1));
    assert_int_equal(rig_stat("executor.claim", "calls"), !lab.is_local);
    assert_int_equal(rig_stat("executor.get", "calls"), !lab.is_local);
}

static void test_long_pipeline_back_and_forth(void **state) {
    ferry_handle ref = put(SCALAR(0));
    for (int round = 0; round < 300; round++) {
        ref = there_and_back(increment(REF(ref)));
    }
    assert_gets(ref, SCALAR(300));
}

static int64_t count_of(const char *method, const char *key) {
    ferry_value *stats = ferry_server_stats(rig.server);
    const ferry_value *map =
        method ? ferry_map_find(ferry_map_find(stats, "methods"), method) : stats;
    int64_t count = ferry_int_get(ferry_map_find(map, key));
    ferry_value_release(stats);
    return count;
}

static void test_burst_of_first_fetches_shares_one_connection(void **state) {
    ferry_handle slow = increment(SCALAR(BLOCKS));
    ferry_handle last = slow;
    client_count = 0;
    ferry_lock(); // So that they arrive together.
    for (int fetch = 0; fetch < 50; fetch++) {
        assert_ok(ferry_session_transfer(lab.session, slow, far.session, &last, &last_error));
    }
    ferry_unlock();
    for (int64_t end_ns = patiently(); count_of("executor.claim", "calls") < 50; usleep(1000)) {
        assert_true(ferry_now_ns() < end_ns);
    }
    assert_int_equal(count_of(NULL, "connections"), 2); // The session's, and the far executor's.
    assert_int_equal(client_count, 1);
    counter_raise(&lab.gate);
    assert_gets(move(far.session, last, lab.session), SCALAR(BLOCKS + 1));
}

static void test_fetch_waits_for_the_value_and_survives_a_clear(void **state) {
    ferry_handle moved = move(lab.session, increment(SCALAR(BLOCKS)), far.session);
    assert_true(counter_await(&lab.blocked, 1));
    assert_ok(ferry_session_clear(lab.session, &last_error));
    moved = move(far.session, moved, lab.session);
    assert_waits(moved);
    counter_raise(&lab.gate);
    assert_gets(moved, SCALAR(BLOCKS + 1));
}

static void test_variable_is_read_in_program_order(void **state) {
    ferry_handle variable = variable_create(SCALAR(1));
    assign_add(variable, REF(increment(SCALAR(BLOCKS))));
    ferry_handle moved;
    assert_ok(ferry_session_transfer(lab.session, variable, far.session, &moved, &last_error));
    assign_add(variable, SCALAR(100));
    counter_raise(&lab.gate);
    assert_gets(move(far.session, moved, lab.session), SCALAR(BLOCKS + 2));
}

static void test_failure_travels_with_its_first_cause(void **state) {
    assert_get_fails(there_and_back(increment(SCALAR(RAISES))), FERRY_INTERNAL);
    assert_string_equal(last_error.message, "the engine raised");
    ferry_handle gone = put(INT(1));
    ferry_session_dispose(lab.session, gone);
    assert_get_fails(there_and_back(gone), FERRY_NOT_FOUND);
}

static void test_sessions_of_one_executor(void **state) {
    ferry_session *other = lab_open();
    ferry_handle ref = move(lab.session, put(nest_create(MIB)), other);
    ref = move(other, move(other, ref, other), lab.session);
    assert_gets(ref, nest_create(MIB));
    ferry_session_release(other);
}

static void test_close_waits_for_an_update_whose_value_is_on_its_way(void **state) {
    ferry_session *other = lab_open();
    ferry_handle variable;
    ferry_value *moved = REF(move(lab.session, increment(SCALAR(BLOCKS)), other));
    assert_ok(ferry_session_variable(other, moved, NULL, &variable, &last_error));
    ferry_value_release(moved);
    counter_raise(&lab.gate);
    assert_ok(ferry_session_close(other, patiently(), &last_error));
    ferry_session_release(other);
}

static void test_export_that_nobody_will_claim_is_freed(void **state) {
    ferry_session_dispose(lab.session, move(far.session, far_promise(), lab.session));
    ferry_session_cancel(lab.session, move(far.session, far_promise(), lab.session));
    ferry_session *other = lab_open();
    move(far.session, far_promise(), other);
    ferry_session_release(other);
    assert_ok(ferry_session_flush(far.session, patiently(), &last_error));
    await_far_stat("values", 0);
    await_far_stat("pending", 0);
}

static void test_closing_the_producer_fails_the_fetch(void **state) {
    ferry_handle ref = move(far.session, far_promise(), lab.session);
    assert_waits(ref);
    assert_ok(ferry_session_close(far.session, patiently(), &last_error));
    assert_get_fails(ref, FERRY_UNAVAILABLE);
    assert_mentions(far.address);
}

static void test_closed_producer_is_not_taken_for_a_closed_consumer(void **state) {
    ferry_handle ref = move(lab.session, increment(SCALAR(BLOCKS)), far.session);
    assert_true(counter_await(&lab.blocked, 1));
    assert_ok(ferry_session_close(lab.session, patiently(), &last_error));
    assert_status(get_far(ref, NULL), FERRY_UNAVAILABLE);
    assert_mentions("could not fetch");
}

static void test_producer_that_ends_in_this_process_fails_the_fetch(void **state) {
    ferry_handle ref = move(lab.session, dequeue(fifo_create(1)), far.session);
    assert_ok(ferry_executor_close(lab.executor, patiently(), &last_error));
    assert_status(get_far(ref, NULL), FERRY_UNAVAILABLE);
}

static void test_restarted_worker_says_so_and_new_sessions_go_on(void **state) {
    ferry_handle old = far_promise();
    ferry_handle waiting;
    assert_ok(ferry_session_transfer(far.session, old, lab.session, &waiting, &last_error));
    assert_waits(waiting);
    assert_false(ferry_session_is_lost(far.session));
    stop_far();
    assert_get_fails(waiting, FERRY_UNAVAILABLE);
    assert_mentions(far.address);
    assert_status(get_far(old, NULL), FERRY_UNAVAILABLE);
    assert_mentions("has stopped or restarted");
    assert_true(ferry_session_is_lost(far.session));
    assert_status(ferry_session_transfer(far.session, old, lab.session, &waiting, &last_error),
                  FERRY_UNAVAILABLE);
    assert_mentions("has stopped or restarted");
    ferry_session_release(far.session);
    start_far(far.address, NULL);
    assert_gets(there_and_back(put(INT(2))), INT(2));
}

// The lab's executor has no token, and only a session in this process can do without.
static void test_worker_dials_with_its_own_credentials(void **state) {
    ferry_session_release(far.session);
    stop_far();
    start_far("127.0.0.1:0", "a secret of some length");
    ferry_value *three = INT(3);
    ferry_handle ref;
    assert_ok(ferry_session_put(far.session, three, &ref, &last_error));
    ferry_value_release(three);
    assert_status(get(move(far.session, ref, lab.session), NULL),
                  lab.is_local ? FERRY_OK : FERRY_UNAUTHENTICATED);
    await_far_stat("values", 0);
}

static ferry_future *ask(const char *method, ferry_value *args) {
    return submit_request(rig.client, (ferry_request){.method = method, .args = args});
}

static void test_claim_that_overtakes_its_export_waits(void **state) {
    assert_returns(ask("executor.open", FERRY_TUPLE(REF(((ferry_handle){7, 0})))),
                   ferry_none_create());
    ferry_future *claim = ask("executor.claim", FERRY_TUPLE(INT(7), INT(1)));
    assert_fails(ask("executor.claim", FERRY_TUPLE(INT(8), INT(1))), FERRY_UNAVAILABLE);
    assert_false(ferry_future_is_done(claim));
    assert_returns(ask("executor.export",
                       FERRY_TUPLE(INT(1), INT(FERRY_FOREVER), ferry_none_create(), TEXT("here"))),
                   ferry_none_create());
    assert_returns(claim, TEXT("here"));
}

static void test_dead_producer_is_not_waited_for(void **state) {
    stop_far();
    assert_returns(ask("executor.open", FERRY_TUPLE(REF(((ferry_handle){7, 0})))),
                   ferry_none_create());
    ferry_value *source =
        FERRY_MAP(TEXT("address"), TEXT(far.address), TEXT("method"), TEXT("far.claim"));
    assert_fails(ask("executor.import", FERRY_TUPLE(INT(1), INT(FERRY_FOREVER), ferry_none_create(),
                                                    source, FERRY_TUPLE(INT(1), INT(1)))),
                 FERRY_UNAVAILABLE);
    assert_mentions(far.address);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        transfer_test(test_values_of_any_size_arrive_and_leave_nothing_behind),
        transfer_test(test_executors_fetch_from_each_other),
        transfer_test(test_long_pipeline_back_and_forth),
        transfer_test(test_fetch_waits_for_the_value_and_survives_a_clear),
        transfer_test(test_variable_is_read_in_program_order),
        transfer_test(test_failure_travels_with_its_first_cause),
        transfer_test(test_sessions_of_one_executor),
        transfer_test(test_close_waits_for_an_update_whose_value_is_on_its_way),
        transfer_test(test_export_that_nobody_will_claim_is_freed),
        transfer_test(test_closing_the_producer_fails_the_fetch),
        transfer_test(test_closed_producer_is_not_taken_for_a_closed_consumer),
        transfer_test(test_producer_that_ends_in_this_process_fails_the_fetch),
        transfer_test(test_restarted_worker_says_so_and_new_sessions_go_on),
        transfer_test(test_worker_dials_with_its_own_credentials),
        cmocka_unit_test_setup_teardown(test_claim_that_overtakes_its_export_waits, setup,
                                        teardown),
        cmocka_unit_test_setup_teardown(test_dead_producer_is_not_waited_for, setup, teardown),
        cmocka_unit_test_setup_teardown(test_burst_of_first_fetches_shares_one_connection, setup,
                                        teardown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
