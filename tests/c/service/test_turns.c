// The base of services, through a bounded queue in which both puts and gets wait.
#include "rig.h"

#include "service/service.h"

enum {
    CAPACITY = 2
};

typedef struct queue {
    ferry_service service;
    int64_t items[CAPACITY];
    size_t count;
} queue;

enum {
    PUT,
    PUT_NEGATED,
    GET,
    SUM = 9
};

static ferry_status plan_put(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    job->awaited = ((queue *)service)->count == CAPACITY ? "room" : NULL;
    return FERRY_OK;
}

static ferry_status put(ferry_service *service, ferry_service_job *job, int64_t sign) {
    queue *self = (queue *)service;
    self->items[self->count++] = sign * ferry_int_get(ferry_job_arg(job, 0));
    job->result = ferry_none_create();
    job->wakes_waiters = true;
    return FERRY_OK;
}

static ferry_status run_put(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    return put(service, job, 1);
}

static ferry_status run_put_negated(ferry_service *service, ferry_service_job *job,
                                    ferry_error *error) {
    return put(service, job, -1);
}

static ferry_status plan_get(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    job->awaited = ((queue *)service)->count == 0 ? "an item" : NULL;
    return FERRY_OK;
}

static ferry_status run_get(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    queue *self = (queue *)service;
    job->result = INT(self->items[0]);
    self->count--;
    memmove(self->items, self->items + 1, self->count * sizeof *self->items);
    job->wakes_waiters = true;
    return FERRY_OK;
}

// A large get, which keeps the turn until `gate` opens.
static ferry_status plan_slow_get(ferry_service *service, ferry_service_job *job,
                                  ferry_error *error) {
    job->cost_bytes = SIZE_MAX;
    return plan_get(service, job, error);
}

static ferry_status run_slow_get(ferry_service *service, ferry_service_job *job,
                                 ferry_error *error) {
    counter_await(&rig.gate, 1);
    return run_get(service, job, error);
}

static ferry_status run_sum(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    int64_t sum = 0;
    for (size_t index = 0; index < 4; index++) {
        sum += ferry_int_get(ferry_job_arg(job, index));
    }
    job->result = INT(sum);
    return FERRY_OK;
}

#define SUM_NAMED(name) {name, "Adds up.", FERRY_PARAMETERS("a", "b", "c", "d"), 3, NULL, run_sum}

static const ferry_service_operation operations[] = {
    [PUT] = {"put", "Waits for room.", FERRY_PARAMETERS("item"), 1, plan_put, run_put},
    [PUT_NEGATED] = {"put_negated", "Waits for room.", FERRY_PARAMETERS("item"), 1, plan_put,
                     run_put_negated},
    [GET] = {"get", "Waits for an item.", NULL, 0, plan_get, run_get},
    {"slow_get", "Waits for an item and the gate.", NULL, 0, plan_slow_get, run_slow_get},
    SUM_NAMED("sum4"),
    SUM_NAMED("sum5"),
    SUM_NAMED("sum6"),
    SUM_NAMED("sum7"),
    SUM_NAMED("sum8"),
    [SUM] = SUM_NAMED("sum"),
};

static void clear(ferry_service *service) {
}

static const ferry_service_type type = {.noun = "queue",
                                        .size_bytes = sizeof(queue),
                                        .operations = operations,
                                        .operation_count = LENGTH(operations),
                                        .clear = clear};

static ferry_service *local;
static ferry_service *remote;

static int setup(void **state) {
    rig_setup(state);
    rig_create_server(NULL);
    assert_ok(ferry_service_create(&type, NULL, NULL, &local, &last_error));
    assert_ok(ferry_service_mount(local, rig.server, "q", &last_error));
    rig_start();
    assert_ok(ferry_service_create(&type, rig.client, "q", &remote, &last_error));
    return 0;
}

static int teardown(void **state) {
    rig_teardown(state);
    ferry_service_release(remote);
    ferry_service_release(local);
    return 0;
}

static void assert_gives(ferry_service *service, size_t operation, ferry_service_args args,
                         ferry_value *expected) {
    ferry_value *result = NULL;
    assert_ok(ferry_service_call(service, operation, args, patiently(), &result, &last_error));
    assert_value(result, expected);
    ferry_value_release(result);
}

static void fill(void) {
    for (int item = 1; item <= CAPACITY; item++) {
        assert_gives(local, PUT, FERRY_ARGS(INT(item)), ferry_none_create());
    }
}

static void test_gets_and_puts_each_wait_for_the_other(void **state) {
    ferry_future *getting = submit("q.get", ferry_tuple_create(0, NULL));
    rig_await_pending("q.get", 1);
    assert_gives(local, PUT, FERRY_ARGS(INT(7)), ferry_none_create());
    assert_returns(getting, INT(7));

    fill();
    ferry_future *putting = submit("q.put", FERRY_TUPLE(INT(3)));
    rig_await_pending("q.put", 1);
    for (int item = 1; item <= 3; item++) {
        assert_gives(remote, GET, FERRY_NO_ARGS, INT(item));
    }
    assert_returns(putting, ferry_none_create());
}

static void test_waiting_calls_of_two_kinds_run_in_the_order_in_which_they_came(void **state) {
    fill();
    ferry_future *futures[5];
    futures[0] = submit("q.put_negated", FERRY_TUPLE(INT(3)));
    futures[1] = submit("q.put", FERRY_TUPLE(INT(4)));
    futures[2] = submit("q.put_negated", FERRY_TUPLE(INT(5)));
    // The last two queue behind the operation that makes room for the first.
    ferry_future *getting = submit("q.slow_get", ferry_tuple_create(0, NULL));
    futures[3] = submit("q.put", FERRY_TUPLE(INT(6)));
    futures[4] = submit("q.put_negated", FERRY_TUPLE(INT(7)));
    await_arrival();
    counter_raise(&rig.gate);
    assert_returns(getting, INT(1));
    const int64_t expected[] = {2, -3, 4, -5, 6, -7};
    for (size_t index = 0; index < LENGTH(expected); index++) {
        assert_gives(local, GET, FERRY_NO_ARGS, INT(expected[index]));
    }
    for (size_t index = 0; index < LENGTH(futures); index++) {
        assert_returns(futures[index], ferry_none_create());
    }
}

static ferry_status put_all(task *self, ferry_error *error) {
    ferry_status status = FERRY_OK;
    for (int item = 0; status == FERRY_OK && item < 200; item++) {
        status =
            ferry_service_call(self->context, PUT, FERRY_ARGS(INT(item)), patiently(), NULL, error);
    }
    return status;
}

static void test_threads_here_and_there_pass_each_item_on(void **state) {
    for (int is_remote = 0; is_remote < 2; is_remote++) {
        task writer = {.run = put_all, .context = is_remote ? remote : local};
        task_start(&writer);
        for (int item = 0; item < 200; item++) {
            assert_gives(item % 2 ? remote : local, GET, FERRY_NO_ARGS, INT(item));
        }
        assert_ok(task_join(&writer));
    }
}

static void test_put_that_gave_up_waiting_never_runs(void **state) {
    fill();
    ferry_future *putting = submit("q.put", FERRY_TUPLE(INT(8)));
    rig_await_pending("q.put", 1);
    ferry_future_cancel(putting);
    assert_fails(putting, FERRY_CANCELLED);
    rig_await_pending("q.put", 0);
    assert_status(
        ferry_service_call(local, PUT, FERRY_ARGS(INT(9)), in_a_moment(), NULL, &last_error),
        FERRY_DEADLINE_EXCEEDED);
    assert_mentions("room");
    assert_gives(local, GET, FERRY_NO_ARGS, INT(1));
    assert_gives(local, GET, FERRY_NO_ARGS, INT(2));
    assert_status(ferry_service_call(local, GET, FERRY_NO_ARGS, in_a_moment(), NULL, &last_error),
                  FERRY_DEADLINE_EXCEEDED);
    assert_mentions("an item");
}

static void test_stop_fails_waiting_calls_of_every_kind(void **state) {
    fill();
    ferry_future *first = submit("q.put", FERRY_TUPLE(INT(3)));
    ferry_future *second = submit("q.put_negated", FERRY_TUPLE(INT(4)));
    await_arrival();
    ferry_server_stop(rig.server, PATIENCE_NS);
    assert_fails(first, FERRY_UNAVAILABLE);
    assert_fails(second, FERRY_UNAVAILABLE);
}

static void test_tenth_operation_takes_three_or_four_arguments(void **state) {
    assert_gives(local, SUM, FERRY_ARGS(INT(1), INT(2), INT(4), INT(8)), INT(15));
    assert_gives(remote, SUM, FERRY_ARGS(INT(1), INT(2), INT(4), INT(8)), INT(15));
    assert_gives(remote, SUM, FERRY_ARGS(INT(1), INT(2), INT(4)), INT(7));
    assert_fails(submit("q.sum", FERRY_TUPLE(INT(1), INT(2))), FERRY_INVALID_ARGUMENT);
    assert_fails(submit("q.sum", FERRY_TUPLE(INT(1), INT(2), INT(3), INT(4), INT(5))),
                 FERRY_INVALID_ARGUMENT);
    assert_mentions("cannot take 5 arguments");
}

#define mounted_test(test) cmocka_unit_test_setup_teardown(test, setup, teardown)

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        mounted_test(test_gets_and_puts_each_wait_for_the_other),
        mounted_test(test_waiting_calls_of_two_kinds_run_in_the_order_in_which_they_came),
        mounted_test(test_threads_here_and_there_pass_each_item_on),
        mounted_test(test_put_that_gave_up_waiting_never_runs),
        mounted_test(test_stop_fails_waiting_calls_of_every_kind),
        mounted_test(test_tenth_operation_takes_three_or_four_arguments),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
