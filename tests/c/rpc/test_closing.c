// What becomes of submitted calls when their client stops, or the process exits.
#include "rig.h"

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    CALL_COUNT = 200 // More than a connection's first credit.
};

static char last_line[1024];
static counter lines = COUNTER_INIT;

static void keep_line(void *context, ferry_log_level level, const char *line) {
    if (level == FERRY_LOG_WARNING) {
        snprintf(last_line, sizeof last_line, "%s", line);
        counter_raise(&lines);
    }
}

static int setup(void **state) {
    lines.count = 0;
    return rig_setup_started(state);
}

static void assert_one_line_says(const char *text) {
    assert_true(counter_await(&lines, 1));
    assert_int_equal(counter_get(&lines), 1);
    ferry_fail(&last_error, FERRY_UNKNOWN, "%s", last_line);
    assert_mentions(text);
}

static void test_stop_lets_submitted_calls_end(void **state) {
    ferry_future *futures[CALL_COUNT];
    for (int i = 0; i < CALL_COUNT; i++) {
        futures[i] = submit("echo", FERRY_TUPLE(INT(i)));
    }
    assert_int_equal(ferry_client_stop(rig.client, PATIENCE_NS), 0);
    for (int i = 0; i < CALL_COUNT; i++) {
        assert_returns(futures[i], FERRY_TUPLE(INT(i)));
    }
    assert_int_equal(counter_get(&lines), 0);
}

static void test_calls_that_outlast_the_grace_are_cancelled_and_logged_once(void **state) {
    ferry_future *kept = submit("queued", FERRY_TUPLE(INT(1)));
    ferry_future_release(submit("queued", FERRY_TUPLE(INT(2))));
    await_arrival();
    assert_int_equal(ferry_client_stop(rig.client, MOMENT_NS), 2);
    assert_int_equal(ferry_client_stop(rig.client, PATIENCE_NS), 0);
    assert_fails(kept, FERRY_CANCELLED);
    assert_one_line_says("cancelled 2 submitted calls");
}

static void test_failure_is_logged_only_if_nobody_reads_it(void **state) {
    assert_fails(submit("read", NULL), FERRY_NOT_FOUND);
    ferry_future *cancelled = submit("queued", FERRY_TUPLE(INT(1)));
    assert_true(ferry_future_cancel(cancelled));
    ferry_future_release(cancelled);
    ferry_future_release(submit("unread", NULL));
    await_arrival();
    assert_one_line_says("unread");
}

static void test_server_logs_the_failure_of_a_call_that_needs_no_reply(void **state) {
    ferry_request request = {.method = "missing", .no_reply = true};
    assert_ok(finish(submit_request(rig.client, request), NULL));
    await_arrival();
    assert_one_line_says("missing");
}

static const char *program;
static const char *link_name;

// The whole life of another process, which never waits for its calls.
static int submit_and_leave(const char *address, bool no_reply) {
    snprintf(rig.address, sizeof rig.address, "%s", address);
    ferry_client *client = rig_client_create((ferry_client_options){0});
    for (int i = 0; i < CALL_COUNT; i++) {
        ferry_request request = {
            .method = "echo", .args = FERRY_TUPLE(random_block(1, 32 * KIB)), .no_reply = no_reply};
        ferry_future_release(submit_request(client, request));
    }
    ferry_client_destroy(client);
    return 0;
}

static void run_to_exit(const char *kind) {
    const char *arguments[] = {program, link_name, kind, rig.address, rig.transport, NULL};
    pid_t child;
    assert_int_equal(posix_spawn(&child, program, NULL, NULL, (char **)arguments, environ), 0);
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    if (WIFEXITED(status) && WEXITSTATUS(status) == 127) {
        skip(); // Under an emulator, the kernel cannot start this program.
    }
    assert_int_equal(status, 0);
    rig_await_connections(0);
    assert_int_equal(rig_stat("echo", "calls"), CALL_COUNT);
    assert_int_equal(rig_stat("echo", "errors"), 0);
}

static void test_exit_lets_submitted_calls_end(void **state) {
    run_to_exit("reply");
}

static void test_exit_lets_calls_that_need_no_reply_arrive(void **state) {
    run_to_exit("no_reply");
}

#define closing_test(test) cmocka_unit_test_setup_teardown(test, setup, rig_teardown)

int main(int argc, char **argv) {
    if (argc == 5) {
        rig_init(2, argv);
        rig.transport = argv[4];
        return submit_and_leave(argv[3], strcmp(argv[2], "no_reply") == 0);
    }
    rig_init(argc, argv);
    program = argv[0];
    link_name = argc > 1 ? argv[1] : "shm";
    ferry_log_set_callback(keep_line, NULL);
    const struct CMUnitTest tests[] = {
        closing_test(test_stop_lets_submitted_calls_end),
        closing_test(test_calls_that_outlast_the_grace_are_cancelled_and_logged_once),
        closing_test(test_failure_is_logged_only_if_nobody_reads_it),
        closing_test(test_server_logs_the_failure_of_a_call_that_needs_no_reply),
        closing_test(test_exit_lets_submitted_calls_end),
        closing_test(test_exit_lets_calls_that_need_no_reply_arrive),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
