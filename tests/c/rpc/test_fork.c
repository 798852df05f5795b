// Processes that fork after the server has started, and peers that die.
#include "rig.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#if defined(__SANITIZE_THREAD__)
#define HAS_THREAD_SANITIZER
#elif defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define HAS_THREAD_SANITIZER
#endif
#endif

// TSan cannot start a thread in the child of a threaded process, and every client needs one.
static void skip_if_children_cannot_call(void) {
#ifdef HAS_THREAD_SANITIZER
    skip();
#endif
}

static pid_t fork_child(ferry_status (*run)(void *context, ferry_error *error), void *context) {
    // The sanitizers' own locks do not survive a fork, so let every thread finish starting.
    counter_raise(&rig.gate);
    assert_ok(finish(submit("hold", NULL), NULL));
    assert_next_call_works();

    pid_t child = fork_at_rest();
    assert_true(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        alarm(2 * PATIENCE_NS / FERRY_SECOND);
        // A crash must end the child, not resume cmocka's run inside it.
        const int crashes[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};
        for (size_t i = 0; i < LENGTH(crashes); i++) {
            signal(crashes[i], SIG_DFL);
        }
        ferry_error error = {0};
        ferry_status status = run(context, &error);
        if (status != FERRY_OK) {
            fprintf(stderr, "child: %s: %s\n", ferry_status_name(status), error.message);
        }
        _exit(status != FERRY_OK);
    }
    return child;
}

static int await_exit(pid_t child) {
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    return status;
}

static void kill_child(pid_t child) {
    assert_int_equal(kill(child, SIGKILL), 0);
    assert_int_equal(await_exit(child), SIGKILL);
}

static ferry_status echo_blocks(void *client, ferry_error *error) {
    ferry_status status = FERRY_OK;
    for (size_t i = 0; i < 100 && status == FERRY_OK; i++) {
        ferry_value *block = random_block(getpid() + i, i % 10 ? 32 : 200 * KIB);
        status = try_echo(client, "echo", FERRY_TUPLE(block), error);
    }
    return status;
}

static void test_inherited_client_reconnects_in_each_child(void **state) {
    skip_if_children_cannot_call();
    pid_t children[4];
    for (size_t i = 0; i < LENGTH(children); i++) {
        children[i] = fork_child(echo_blocks, rig.client);
    }
    assert_ok(echo_blocks(rig.client, &last_error));
    for (size_t i = 0; i < LENGTH(children); i++) {
        assert_int_equal(await_exit(children[i]), 0);
    }
    rig_await_connections(1);
    assert_next_call_works();
}

static ferry_status destroy_everything(void *context, ferry_error *error) {
    ferry_future_release(context);
    ferry_client_close(rig.client);
    ferry_client_destroy(rig.client);
    ferry_server_stop(rig.server, PATIENCE_NS);
    ferry_server_destroy(rig.server);
    ferry_queue_release(rig.queue);
    return FERRY_OK;
}

static void test_child_that_destroys_its_copies_leaves_the_parent_running(void **state) {
    ferry_future *future = submit("queued", FERRY_TUPLE(random_block(1, MIB)));
    assert_int_equal(await_exit(fork_child(destroy_everything, future)), 0);
    echo_batch(rig_next_batch());
    assert_returns(future, FERRY_TUPLE(random_block(1, MIB)));
    rig_replace_client((ferry_client_options){0});
    assert_next_call_works();
}

static ferry_status expect_failed(void *future, ferry_error *error) {
    ferry_status status = ferry_future_wait(future, patiently(), error);
    if (status == FERRY_OK && ferry_future_result(future, NULL, NULL, NULL) == FERRY_OK) {
        return ferry_fail(error, FERRY_INTERNAL, "the child got its parent's reply");
    }
    return status;
}

static void test_inherited_future_fails_only_in_the_child(void **state) {
    ferry_future *future = submit("queued", FERRY_TUPLE(INT(1)));
    assert_int_equal(await_exit(fork_child(expect_failed, future)), 0);
    echo_batch(rig_next_batch());
    assert_returns(future, FERRY_TUPLE(INT(1)));
}

typedef struct shared_view {
    ferry_value *result;
    int parent_wrote[2];
} shared_view;

// The parent overwrites the first half, and the child the second.
static ferry_status check_and_overwrite(void *context, ferry_error *error) {
    shared_view *view = context;
    char byte;
    ferry_value *expected = FERRY_TUPLE(random_block(1, MIB));
    bool is_intact =
        read(view->parent_wrote[0], &byte, 1) == 1 && ferry_value_equal(view->result, expected);
    memset((char *)ferry_tensor_data(ferry_value_item(view->result, 0)) + MIB / 2, 0, MIB / 2);
    ferry_value_release(view->result);
    ferry_value_release(expected);
    return is_intact ? FERRY_OK : ferry_fail(error, FERRY_DATA_LOSS, "saw the parent's write");
}

static void test_parent_and_child_do_not_see_each_others_writes(void **state) {
    shared_view view = {0};
    assert_int_equal(pipe(view.parent_wrote), 0);
    assert_ok(finish(submit("echo", FERRY_TUPLE(random_block(1, MIB))), &view.result));
    pid_t child = fork_child(check_and_overwrite, &view);

    ferry_value *expected = random_block(1, MIB);
    memset(ferry_tensor_data(expected), 0, MIB / 2);
    memset(ferry_tensor_data(ferry_value_item(view.result, 0)), 0, MIB / 2);
    assert_int_equal(write(view.parent_wrote[1], "", 1), 1);
    assert_int_equal(await_exit(child), 0);
    assert_ok(echo_blocks(rig.client, &last_error));
    assert_value(view.result, FERRY_TUPLE(expected));
    ferry_value_release(view.result);
    close(view.parent_wrote[0]);
    close(view.parent_wrote[1]);
}

static ferry_status call_queued(void *context, ferry_error *error) {
    return try_echo(rig.client, "queued", FERRY_TUPLE(random_block(1, MIB)), error);
}

static void test_killed_client_loses_its_waiting_call(void **state) {
    skip_if_children_cannot_call();
    pid_t child = fork_child(call_queued, NULL);
    rig_await_pending("queued", 1);
    kill_child(child);
    rig_await_pending("queued", 0);
    rig_await_connections(1);
}

static void test_live_child_does_not_keep_the_address_in_use(void **state) {
    skip_if_children_cannot_call();
    pid_t child = fork_child(call_queued, NULL);
    rig_await_pending("queued", 1);
    assert_int_equal(kill(child, SIGSTOP), 0);
    rig_create_server(NULL);
    assert_ok(ferry_server_start(rig.server, &last_error));
    kill_child(child);
}

// Takes the rig's address once the parent has left it, and dies in the middle of a call.
static ferry_status serve_and_die(void *context, ferry_error *error) {
    ferry_server *server = NULL;
    ferry_queue *queue = NULL;
    ferry_batch *batch = NULL;
    char byte;
    ferry_server_options options = rig_server_options(NULL);
    if (read(*(int *)context, &byte, 1) != 1 ||
        ferry_server_create(rig.address, &options, &server, error) != FERRY_OK ||
        ferry_queue_create(1, &queue, error) != FERRY_OK ||
        ferry_server_bind_queue(server, "die", queue, NULL, error) != FERRY_OK ||
        ferry_server_start(server, error) != FERRY_OK ||
        ferry_queue_get(queue, 0, patiently(), &batch, error) != FERRY_OK) {
        return FERRY_INTERNAL;
    }
    raise(SIGKILL);
    return FERRY_INTERNAL;
}

static void test_killed_server_fails_its_call_and_can_be_replaced(void **state) {
    skip_if_children_cannot_call();
    int go[2];
    assert_int_equal(pipe(go), 0);
    pid_t child = fork_child(serve_and_die, &go[0]);
    rig_create_server(NULL);
    rig_replace_client((ferry_client_options){0});
    assert_int_equal(write(go[1], "", 1), 1);

    assert_fails(submit("die", FERRY_TUPLE(VECTOR(1))), FERRY_UNAVAILABLE);
    assert_true(last_error.may_have_run);
    assert_int_equal(await_exit(child), SIGKILL);
    assert_ok(ferry_server_start(rig.server, &last_error));
    assert_next_call_works();
    close(go[0]);
    close(go[1]);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        started_test(test_inherited_client_reconnects_in_each_child),
        started_test(test_child_that_destroys_its_copies_leaves_the_parent_running),
        started_test(test_inherited_future_fails_only_in_the_child),
        started_test(test_parent_and_child_do_not_see_each_others_writes),
        started_test(test_killed_client_loses_its_waiting_call),
        started_test(test_live_child_does_not_keep_the_address_in_use),
        started_test(test_killed_server_fails_its_call_and_can_be_replaced),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
