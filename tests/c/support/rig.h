// A server and a client in this process, joined by the link that the command line names.
//
// Every server of the rig has these methods:
//
//     echo    returns its arguments, as a tuple
//     ping    the same, inline, so its answer shows that all earlier calls have arrived
//     hold    raises `entered`, waits for `gate`, and echoes, on one thread
//     queued  puts calls into `queue` one by one, for the test to answer
#ifndef FERRY_TESTS_RIG_H
#define FERRY_TESTS_RIG_H

#include "random.h"
#include "support.h"

typedef struct test_rig {
    char address[128];     // After a start, the address in use.
    const char *transport; // What the client should report.
    ferry_server *server;
    ferry_client *client;
    ferry_queue *queue;
    counter entered;
    counter gate;
} test_rig;

extern test_rig rig;

// Reads the command line, and ends the program as skipped if this machine lacks the link.
void rig_init(int argc, char **argv);

// A test that starts the rig itself, and one that finds it started with the default options.
#define rig_test(test) cmocka_unit_test_setup_teardown(test, rig_setup, rig_teardown)
#define started_test(test) cmocka_unit_test_setup_teardown(test, rig_setup_started, rig_teardown)
int rig_setup(void **state);
int rig_setup_started(void **state);
int rig_teardown(void **state);

// A certificate for localhost and 127.0.0.1, and trust in it. The link "tls" uses them.
extern const ferry_tls_options rig_server_tls;
extern const ferry_tls_options rig_client_tls;

// `options`, which may be NULL, with what the link needs.
ferry_server_options rig_server_options(const ferry_server_options *options);

// Replaces `rig.server` with one that has not started, so that the test can bind more.
void rig_create_server(const ferry_server_options *options);

// Starts `rig.server`, and makes `rig.client` unless there is one.
void rig_start(void);

// For a task. The grace is as long as a test's patience.
ferry_status rig_stop(task *self, ferry_error *error);

// A client of the rig's address and link. The caller owns it.
ferry_client *rig_client_create(ferry_client_options options);
void rig_replace_client(ferry_client_options options);

// The server's statistics. They raise no event, so the waits poll.
int64_t rig_stat(const char *method, const char *name);
void rig_await_pending(const char *method, int64_t count);
void rig_await_connections(int64_t count);

// The next batch of `rig.queue`, however small.
ferry_batch *rig_next_batch(void);

// Answers `batch` with its own arguments, and destroys it.
void echo_batch(ferry_batch *batch);

ferry_status echo_handler(void *context, const ferry_value *args, const ferry_value *kwargs,
                          ferry_value **out_result, ferry_error *error);

// These take over the arguments, and assert that the client accepted the call.
ferry_future *submit(const char *method, ferry_value *args);
ferry_future *submit_request(ferry_client *client, ferry_request request);

// Waits for the call and releases its future. A failure is left in `last_error`.
ferry_status finish(ferry_future *future, ferry_value **out_result);

// Both release the future. The first takes over `expected`.
#define assert_returns(future, expected) check_returns(future, expected, __FILE__, __LINE__)
#define assert_fails(future, code) assert_status(finish(future, NULL), code)
void check_returns(ferry_future *future, ferry_value *expected, const char *file, int line);

// Makes a blocking call and checks that `args`, which it takes over, came back. It asserts nothing,
// so it suits any thread or process.
ferry_status try_echo(ferry_client *client, const char *method, ferry_value *args,
                      ferry_error *error);

#define assert_next_call_works()                                                                   \
    assert_ok(try_echo(rig.client, "echo", FERRY_TUPLE(INT(__LINE__)), &last_error))
#define await_arrival() assert_ok(try_echo(rig.client, "ping", FERRY_TUPLE(INT(0)), &last_error))

#endif
