// Starting, stopping, closing, reconnecting and authenticating, on each link.
#include "rig.h"

#include <dirent.h>
#include <unistd.h>

static void restart_server(void) {
    rig_create_server(NULL);
    rig_start();
}

static void start_with_token(const char *token) {
    rig_create_server(&(ferry_server_options){.token = token});
    rig_start();
}

static ferry_status stop_with_grace(task *self, ferry_error *error) {
    ferry_server_stop(rig.server, PATIENCE_NS);
    return FERRY_OK;
}

static void test_names_are_bound_once_and_before_start(void **state) {
    assert_status(ferry_server_bind(rig.server, "ping", echo_handler, NULL, NULL, &last_error),
                  FERRY_ALREADY_EXISTS);
    assert_status(ferry_server_bind(rig.server, "ferry.x", echo_handler, NULL, NULL, &last_error),
                  FERRY_INVALID_ARGUMENT);
    rig_start();
    assert_status(ferry_server_bind(rig.server, "late", echo_handler, NULL, NULL, &last_error),
                  FERRY_FAILED_PRECONDITION);
}

static void test_address_in_use_fails_until_its_server_stops(void **state) {
    ferry_server *second = NULL;
    assert_ok(ferry_server_create(rig.address, NULL, &second, &last_error));
    assert_int_not_equal(ferry_server_start(second, &last_error), FERRY_OK);
    assert_next_call_works();
    ferry_server_stop(rig.server, 0);
    assert_ok(ferry_server_start(second, &last_error));
    assert_int_equal(ferry_server_port(second), ferry_server_port(rig.server));
    ferry_server_destroy(second);
}

static void test_stop_may_be_repeated_and_is_final(void **state) {
    assert_status(ferry_server_wait(rig.server, in_a_moment(), &last_error),
                  FERRY_DEADLINE_EXCEEDED);
    ferry_server_stop(rig.server, PATIENCE_NS);
    ferry_server_stop(rig.server, PATIENCE_NS);
    assert_ok(ferry_server_wait(rig.server, patiently(), &last_error));
    assert_status(ferry_server_start(rig.server, &last_error), FERRY_FAILED_PRECONDITION);
}

static bool is_serving(void) {
    ferry_value *states;
    assert_ok(ferry_client_replicas(rig.client, &states, &last_error));
    bool result = strcmp(ferry_string_get(ferry_value_item(states, 0), NULL), "serving") == 0;
    ferry_value_release(states);
    return result;
}

static void test_stop_lets_accepted_calls_finish_and_new_ones_wait_for_a_successor(void **state) {
    ferry_future *running = submit("hold", FERRY_TUPLE(random_block(1, 12 * MIB)));
    ferry_future *waiting = submit("hold", FERRY_TUPLE(INT(2)));
    assert_true(counter_await(&rig.entered, 1));
    await_arrival();
    task stopper = {.run = stop_with_grace};
    task_start(&stopper);
    for (int64_t end_ns = patiently(); is_serving() && ferry_now_ns() < end_ns;) {
        usleep(1000);
    }
    ferry_error cause = {0};
    ferry_request late = {.method = "ping", .deadline_ns = in_a_moment()};
    ferry_status status = ferry_client_call(rig.client, &late, NULL, NULL, &cause);
    counter_raise(&rig.gate);
    assert_ok(task_join(&stopper));
    assert_status(status, FERRY_DEADLINE_EXCEEDED);
    assert_false(cause.may_have_run);
    assert_returns(running, FERRY_TUPLE(random_block(1, 12 * MIB)));
    assert_returns(waiting, FERRY_TUPLE(INT(2)));
}

static void test_stop_fails_calls_that_outlast_the_grace(void **state) {
    ferry_future *running = submit("hold", NULL);
    ferry_future *waiting = submit("hold", NULL);
    assert_true(counter_await(&rig.entered, 1));
    await_arrival();
    ferry_server_stop(rig.server, MOMENT_NS);
    assert_fails(running, FERRY_UNAVAILABLE);
    assert_true(last_error.may_have_run);
    assert_fails(waiting, FERRY_UNAVAILABLE);
    assert_false(last_error.may_have_run);
}

static void test_stop_releases_a_partial_batch(void **state) {
    ferry_method_options options = {.batch_size = 8, .max_wait_ns = FERRY_FOREVER};
    assert_ok(ferry_server_bind(rig.server, "full", echo_handler, NULL, &options, &last_error));
    rig_start();
    ferry_future *future = submit("full", FERRY_TUPLE(VECTOR(1)));
    rig_await_pending("full", 1);
    ferry_server_stop(rig.server, PATIENCE_NS);
    assert_returns(future, FERRY_TUPLE(VECTOR(1)));
}

static void test_batch_may_outlive_its_server(void **state) {
    ferry_future *future = submit("queued", FERRY_TUPLE(random_block(1, MIB)));
    ferry_batch *batch = rig_next_batch();
    rig_create_server(NULL);
    assert_fails(future, FERRY_UNAVAILABLE);
    assert_value(ferry_batch_args(batch), FERRY_TUPLE(random_block(1, MIB)));
    echo_batch(batch);
}

static void test_call_waits_for_a_server_that_starts_later(void **state) {
    ferry_server_stop(rig.server, 0);
    ferry_future *future = submit("echo", FERRY_TUPLE(INT(1)));
    assert_status(ferry_future_wait(future, in_a_moment(), &last_error), FERRY_DEADLINE_EXCEEDED);
    restart_server();
    assert_returns(future, FERRY_TUPLE(INT(1)));
}

static void test_missing_server_ends_at_the_deadline_or_the_connect_timeout(void **state) {
    ferry_server_stop(rig.server, 0);
    ferry_request request = {.method = "echo", .deadline_ns = in_a_moment()};
    assert_fails(submit_request(rig.client, request), FERRY_DEADLINE_EXCEEDED);
    assert_false(last_error.may_have_run);

    rig_replace_client((ferry_client_options){.connect_timeout_ns = MOMENT_NS});
    assert_fails(submit("echo", NULL), FERRY_UNAVAILABLE);
    assert_mentions(rig.address);
    assert_false(last_error.may_have_run);
    assert_status(ferry_client_connect(rig.client, patiently(), &last_error), FERRY_UNAVAILABLE);
}

static void test_sent_call_fails_on_a_restart_and_later_ones_reconnect(void **state) {
    for (int i = 0; i < 3; i++) {
        ferry_future *future = submit("queued", NULL);
        rig_await_pending("queued", 1);
        restart_server();
        assert_fails(future, FERRY_UNAVAILABLE);
        assert_next_call_works();
        assert_int_equal(rig_stat("queued", "calls"), 0);
        assert_string_equal(ferry_client_transport(rig.client), rig.transport);
    }
}

static void test_idle_client_outlives_a_restart(void **state) {
    for (int i = 0; i < 10; i++) {
        assert_next_call_works();
        restart_server();
    }
}

static void test_close_fails_unfinished_and_later_calls(void **state) {
    ferry_future *future = submit("queued", NULL);
    rig_await_pending("queued", 1);
    ferry_client_close(rig.client);
    ferry_client_close(rig.client);
    assert_fails(future, FERRY_CANCELLED);
    assert_status(try_echo(rig.client, "echo", FERRY_TUPLE(INT(1)), &last_error),
                  FERRY_FAILED_PRECONDITION);
    rig_await_connections(0);
}

static ferry_status call_queued(task *self, ferry_error *error) {
    return try_echo(rig.client, "queued", FERRY_TUPLE(INT(1)), error);
}

static void test_close_wakes_every_blocked_caller(void **state) {
    task callers[3] = {{.run = call_queued}, {.run = call_queued}, {.run = call_queued}};
    for (size_t i = 0; i < LENGTH(callers); i++) {
        task_start(&callers[i]);
    }
    rig_await_pending("queued", LENGTH(callers));
    ferry_client_close(rig.client);
    for (size_t i = 0; i < LENGTH(callers); i++) {
        assert_status(task_join(&callers[i]), FERRY_CANCELLED);
    }
}

static void test_destroyed_client_closes_once_its_calls_end(void **state) {
    ferry_future *future = submit("queued", FERRY_TUPLE(INT(1)));
    ferry_client_destroy(rig.client);
    rig.client = NULL;
    echo_batch(rig_next_batch());
    rig_await_connections(0);
    assert_returns(future, FERRY_TUPLE(INT(1)));
}

static int count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    assert_non_null(folder);
    int count = 0;
    while (readdir(folder)) {
        count++;
    }
    closedir(folder);
    return count;
}

static void test_clients_that_come_and_go_leave_no_descriptors(void **state) {
    assert_next_call_works();
    int before = count_descriptors();
    for (int i = 0; i < 40; i++) {
        rig_replace_client((ferry_client_options){0});
        assert_next_call_works();
    }
    for (int64_t end_ns = patiently(); count_descriptors() > before && ferry_now_ns() < end_ns;) {
        usleep(500);
    }
    assert_in_range(count_descriptors(), 0, before);
}

static void test_matching_tokens_connect_whitespace_aside(void **state) {
    start_with_token("open sesame\n");
    rig_replace_client((ferry_client_options){.token = " open sesame"});
    assert_next_call_works();
    assert_string_equal(ferry_client_transport(rig.client), rig.transport);
}

static void test_wrong_or_missing_token_is_refused(void **state) {
    start_with_token("right");
    const char *tokens[] = {"wrong", "righ", "", NULL};
    for (size_t i = 0; i < LENGTH(tokens); i++) {
        rig_replace_client((ferry_client_options){.token = tokens[i]});
        assert_fails(submit("echo", NULL), FERRY_UNAUTHENTICATED);
        assert_false(last_error.may_have_run);
    }
    assert_int_equal(rig_stat("echo", "calls"), 0);
    rig_replace_client((ferry_client_options){.token = "right"});
    assert_next_call_works();
}

static void test_client_with_a_token_refuses_a_server_without(void **state) {
    rig_replace_client((ferry_client_options){.token = "secret"});
    assert_status(ferry_client_connect(rig.client, patiently(), &last_error),
                  FERRY_UNAUTHENTICATED);
}

static void test_token_defaults_to_the_environment(void **state) {
    setenv("FERRY_TOKEN", "from the environment", 1);
    start_with_token(NULL);
    unsetenv("FERRY_TOKEN");
    assert_next_call_works();
    rig_replace_client((ferry_client_options){0});
    assert_fails(submit("echo", NULL), FERRY_UNAUTHENTICATED);
}

static void test_listening_beyond_loopback_needs_a_token(void **state) {
    ferry_server *server = NULL;
    assert_ok(ferry_server_create("0.0.0.0:0", NULL, &server, &last_error));
    ferry_status status = ferry_server_start(server, &last_error);
    ferry_server_destroy(server);
    assert_status(status, FERRY_INVALID_ARGUMENT);
    assert_mentions("token");
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        rig_test(test_names_are_bound_once_and_before_start),
        started_test(test_address_in_use_fails_until_its_server_stops),
        started_test(test_stop_may_be_repeated_and_is_final),
        started_test(test_stop_lets_accepted_calls_finish_and_new_ones_wait_for_a_successor),
        started_test(test_stop_fails_calls_that_outlast_the_grace),
        rig_test(test_stop_releases_a_partial_batch),
        started_test(test_batch_may_outlive_its_server),
        started_test(test_call_waits_for_a_server_that_starts_later),
        started_test(test_missing_server_ends_at_the_deadline_or_the_connect_timeout),
        started_test(test_sent_call_fails_on_a_restart_and_later_ones_reconnect),
        started_test(test_idle_client_outlives_a_restart),
        started_test(test_close_fails_unfinished_and_later_calls),
        started_test(test_close_wakes_every_blocked_caller),
        started_test(test_destroyed_client_closes_once_its_calls_end),
        started_test(test_clients_that_come_and_go_leave_no_descriptors),
        rig_test(test_matching_tokens_connect_whitespace_aside),
        rig_test(test_wrong_or_missing_token_is_refused),
        started_test(test_client_with_a_token_refuses_a_server_without),
        rig_test(test_token_defaults_to_the_environment),
        started_test(test_listening_beyond_loopback_needs_a_token),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
