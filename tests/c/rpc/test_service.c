// What services stand on: inline methods, late replies, wait lists, peer slots and workers.
#include "rig.h"

// The library's lock guards all but the counters.
static struct service {
    ferry_wait_list *parked;
    ferry_call *kept;
    int64_t arrivals;
    size_t parked_when_gone;
    counter cancelled;
    counter gone;
} service;

static void reply_with(ferry_call *call, ferry_value *result) {
    ferry_call_reply(call, result);
    ferry_value_release(result);
}

static void take_number(void *context, ferry_call *call) {
    reply_with(call, INT(service.arrivals++));
}

static void ignore(void *context, ferry_call *call) {
}

static void on_cancel(void *context, ferry_call *call) {
    counter_raise(context);
}

static void keep(void *context, ferry_call *call) {
    service.kept = ferry_call_retain(call);
    ferry_call_on_cancel(call, on_cancel, &service.cancelled);
    counter_raise(&rig.entered);
}

static void park(void *context, ferry_call *call) {
    ferry_call_on_cancel(call, on_cancel, &service.cancelled);
    ferry_wait_list_park(service.parked, call);
    counter_raise(&rig.entered);
}

static void on_gone(void *visits) {
    free(visits);
    service.parked_when_gone = ferry_wait_list_count(service.parked);
    counter_raise(&service.gone);
}

// Returns how often this connection has called it.
static void visit(void *context, ferry_call *call) {
    ferry_peer *peer = ferry_call_peer(call);
    int64_t *visits = ferry_peer_state(peer, &service);
    if (!visits) {
        visits = calloc(1, sizeof *visits);
        if (!visits || ferry_peer_set_state(peer, &service, visits, on_gone, NULL) != FERRY_OK) {
            free(visits);
            return;
        }
    }
    reply_with(call, INT(++*visits));
}

static void echo_as_work(void *call) {
    counter_raise(&rig.entered);
    counter_await(&rig.gate, 1);
    ferry_call_reply(call, ferry_call_args(call));
    ferry_call_release(call);
}

static void offload(void *context, ferry_call *call) {
    if (ferry_work_submit(echo_as_work, ferry_call_retain(call), NULL) != FERRY_OK) {
        ferry_call_release(call);
    }
}

static void try_to_block(void *context, ferry_call *call) {
    ferry_batch *batch = NULL;
    reply_with(call, FERRY_TUPLE(INT(try_echo(rig.client, "echo", FERRY_TUPLE(INT(1)), NULL)),
                                 INT(ferry_queue_get(rig.queue, 0, patiently(), &batch, NULL))));
}

static int service_setup(void **state) {
    static const struct {
        const char *name;
        ferry_inline_fn run;
    } methods[] = {
        {"number", take_number}, {"ignore", ignore},   {"keep", keep},          {"park", park},
        {"visit", visit},        {"offload", offload}, {"block", try_to_block},
    };
    rig_setup(state);
    rig_create_server(&(ferry_server_options){.max_buffered_bytes = 4 * MIB});
    service = (struct service){.cancelled = COUNTER_INIT, .gone = COUNTER_INIT};
    assert_ok(ferry_wait_list_create(&service.parked, &last_error));
    for (size_t i = 0; i < LENGTH(methods); i++) {
        assert_ok(ferry_server_bind_inline(rig.server, methods[i].name, methods[i].run, NULL, NULL,
                                           &last_error));
    }
    rig_start();
    assert_next_call_works();
    return 0;
}

static int service_teardown(void **state) {
    int status = rig_teardown(state);
    if (service.kept) {
        ferry_call_release(service.kept);
    }
    ferry_wait_list_destroy(service.parked);
    return status;
}

#define service_test(test) cmocka_unit_test_setup_teardown(test, service_setup, service_teardown)

static ferry_future *submit_and_await_entry(const char *method, int64_t tag) {
    int64_t entered = counter_get(&rig.entered);
    ferry_future *future = submit(method, FERRY_TUPLE(INT(tag)));
    assert_true(counter_await(&rig.entered, entered + 1));
    return future;
}

static void assert_parked_call_was_dropped(void) {
    assert_true(counter_await(&service.cancelled, 1));
    assert_int_equal(ferry_wait_list_count(service.parked), 0);
    assert_int_equal(rig_stat("park", "pending"), 0);
    assert_int_equal(counter_get(&service.cancelled), 1);
}

static void test_inline_methods_run_in_order_whatever_the_size(void **state) {
    ferry_future *futures[400];
    for (size_t i = 0; i < LENGTH(futures); i++) {
        size_t size_bytes = i % 50 == 0 ? 3 * MIB : i % 7 == 0 ? 40 * KIB : 8;
        futures[i] = submit("number", FERRY_TUPLE(random_block(i, size_bytes)));
    }
    for (size_t i = 0; i < LENGTH(futures); i++) {
        assert_returns(futures[i], INT((int64_t)i));
    }
}

static void test_call_that_nobody_keeps_is_cancelled(void **state) {
    assert_fails(submit("ignore", NULL), FERRY_CANCELLED);
}

static void test_waiting_under_the_lock_is_refused(void **state) {
    assert_returns(submit("block", NULL),
                   FERRY_TUPLE(INT(FERRY_FAILED_PRECONDITION), INT(FERRY_FAILED_PRECONDITION)));
}

static void test_kept_call_is_answered_once_from_another_thread(void **state) {
    ferry_future *future = submit_and_await_entry("keep", 5);
    await_arrival();
    assert_false(ferry_call_is_complete(service.kept));
    assert_true(ferry_call_deadline_ns(service.kept) == FERRY_FOREVER);
    assert_true(ferry_call_reply(service.kept, ferry_call_args(service.kept)));
    assert_true(ferry_call_is_complete(service.kept));
    assert_false(ferry_call_reply(service.kept, ferry_call_args(service.kept)));
    assert_false(ferry_call_fail(service.kept, &(ferry_error){.code = FERRY_ABORTED}, NULL));
    assert_false(ferry_call_on_cancel(service.kept, on_cancel, &service.cancelled));
    assert_returns(future, FERRY_TUPLE(INT(5)));
    assert_int_equal(counter_get(&service.cancelled), 0);
}

static void test_call_carries_the_clients_deadline(void **state) {
    ferry_request request = {.method = "keep", .deadline_ns = patiently()};
    ferry_future_release(submit_request(rig.client, request));
    assert_true(counter_await(&rig.entered, 1));
    assert_in_range(ferry_call_deadline_ns(service.kept), request.deadline_ns, patiently());
}

static void test_kept_call_outlives_its_server(void **state) {
    ferry_future *future = submit_and_await_entry("keep", 5);
    rig_create_server(NULL);
    assert_int_equal(counter_get(&service.cancelled), 1);
    assert_value(ferry_call_args(service.kept), FERRY_TUPLE(INT(5)));
    assert_false(ferry_call_reply(service.kept, ferry_call_args(service.kept)));
    assert_status(ferry_peer_set_state(ferry_call_peer(service.kept), &service, &service, on_gone,
                                       &last_error),
                  FERRY_UNAVAILABLE);
    assert_fails(future, FERRY_UNAVAILABLE);
}

static bool answer_with_turn(void *context, ferry_call *call) {
    int64_t *turn = context;
    reply_with(call, INT((*turn)++));
    return *turn < 2;
}

static void test_visit_goes_oldest_first_until_told_to_stop(void **state) {
    ferry_future *futures[3];
    for (int i = 0; i < 3; i++) {
        futures[i] = submit_and_await_entry("park", i);
    }
    assert_int_equal(rig_stat("park", "pending"), 3);
    ferry_wait_list_visit(service.parked, answer_with_turn, &(int64_t){0});
    assert_returns(futures[0], INT(0));
    assert_returns(futures[1], INT(1));
    assert_int_equal(ferry_wait_list_count(service.parked), 1);

    ferry_wait_list_destroy(service.parked);
    service.parked = NULL;
    assert_fails(futures[2], FERRY_UNAVAILABLE);
}

static bool move_to(void *list, ferry_call *call) {
    ferry_wait_list_park(list, call);
    return true;
}

static void test_parking_again_moves_a_call(void **state) {
    ferry_future *futures[] = {submit_and_await_entry("park", 0),
                               submit_and_await_entry("park", 1)};
    ferry_wait_list *other = NULL;
    assert_ok(ferry_wait_list_create(&other, &last_error));
    ferry_wait_list_visit(service.parked, move_to, other);
    assert_int_equal(ferry_wait_list_count(service.parked), 0);
    ferry_wait_list_visit(other, move_to, other);
    assert_int_equal(ferry_wait_list_count(other), 2);
    ferry_wait_list_visit(other, answer_with_turn, &(int64_t){0});
    assert_returns(futures[0], INT(0));
    assert_returns(futures[1], INT(1));
    ferry_wait_list_destroy(other);
}

static void test_wait_list_drops_a_call_at_its_deadline(void **state) {
    // Long enough that the call arrives in time on a busy machine.
    ferry_request request = {.method = "park", .deadline_ns = ferry_deadline_after(FERRY_SECOND)};
    assert_fails(submit_request(rig.client, request), FERRY_DEADLINE_EXCEEDED);
    assert_parked_call_was_dropped();
}

static void test_wait_list_drops_a_cancelled_call(void **state) {
    ferry_future *future = submit_and_await_entry("park", 0);
    assert_true(ferry_future_cancel(future));
    ferry_future_release(future);
    assert_parked_call_was_dropped();
}

static void test_wait_list_drops_calls_before_their_peer_goes(void **state) {
    assert_returns(submit("visit", NULL), INT(1));
    ferry_future_release(submit_and_await_entry("park", 0));
    ferry_client_close(rig.client);
    assert_true(counter_await(&service.gone, 1));
    assert_int_equal(service.parked_when_gone, 0);
    assert_parked_call_was_dropped();
}

static void test_parked_calls_hold_no_credit(void **state) {
    for (int i = 0; i < 10000; i++) {
        ferry_request request = {.method = "park",
                                 .args = FERRY_TUPLE(random_block(i, 2 * KIB)),
                                 .deadline_ns = patiently()};
        ferry_future_release(submit_request(rig.client, request));
    }
    await_arrival();
    assert_int_equal(ferry_wait_list_count(service.parked), 10000);
}

static void test_each_connection_has_its_own_slot(void **state) {
    ferry_client *other = rig_client_create((ferry_client_options){0});
    assert_returns(submit("visit", NULL), INT(1));
    assert_returns(submit("visit", NULL), INT(2));
    assert_returns(submit_request(other, (ferry_request){.method = "visit"}), INT(1));
    ferry_client_destroy(other);
    assert_true(counter_await(&service.gone, 1));
    assert_returns(submit("visit", NULL), INT(3));
    ferry_server_stop(rig.server, 0);
    assert_true(counter_await(&service.gone, 2));
}

static void test_work_runs_without_the_lock(void **state) {
    ferry_future *future = submit_and_await_entry("offload", 5);
    await_arrival();
    counter_raise(&rig.gate);
    assert_returns(future, FERRY_TUPLE(INT(5)));
}

static void test_workers_give_large_replies(void **state) {
    counter_raise(&rig.gate);
    ferry_future *futures[40];
    for (size_t i = 0; i < LENGTH(futures); i++) {
        futures[i] = submit("offload", FERRY_TUPLE(random_block(i, MIB)));
    }
    for (size_t i = 0; i < LENGTH(futures); i++) {
        assert_returns(futures[i], FERRY_TUPLE(random_block(i, MIB)));
    }
}

static ferry_status add_arrivals(task *self, ferry_error *error) {
    ferry_status status = FERRY_OK;
    for (int i = 0; i < 300 && status == FERRY_OK; i++) {
        ferry_lock();
        ferry_lock();
        ferry_unlock();
        service.arrivals++;
        ferry_unlock();
        ferry_request request = {.method = "number", .deadline_ns = patiently()};
        status = ferry_client_call(rig.client, &request, NULL, NULL, error);
    }
    return status;
}

static void test_lock_shares_state_with_inline_methods(void **state) {
    run_tasks(4, add_arrivals, NULL);
    assert_returns(submit("number", NULL), INT(4 * 2 * 300));
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        service_test(test_inline_methods_run_in_order_whatever_the_size),
        service_test(test_call_that_nobody_keeps_is_cancelled),
        service_test(test_waiting_under_the_lock_is_refused),
        service_test(test_kept_call_is_answered_once_from_another_thread),
        service_test(test_call_carries_the_clients_deadline),
        service_test(test_kept_call_outlives_its_server),
        service_test(test_visit_goes_oldest_first_until_told_to_stop),
        service_test(test_parking_again_moves_a_call),
        service_test(test_wait_list_drops_a_call_at_its_deadline),
        service_test(test_wait_list_drops_a_cancelled_call),
        service_test(test_wait_list_drops_calls_before_their_peer_goes),
        service_test(test_parked_calls_hold_no_credit),
        service_test(test_each_connection_has_its_own_slot),
        service_test(test_work_runs_without_the_lock),
        service_test(test_workers_give_large_replies),
        service_test(test_lock_shares_state_with_inline_methods),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
