// The rig's server with an executor on the mock engine, and a session with it. Each test runs
// twice: with the session in this process, and over the link that the command line names.
#ifndef FERRY_TESTS_EXECUTOR_RIG_H
#define FERRY_TESTS_EXECUTOR_RIG_H

#include "computations.h"
#include "rig.h"

// First elements that make the mock engine misbehave.
enum {
    BLOCKS = -1001, // Until `gate` is raised or the run is cancelled.
    STICKS = -1002, // Until `gate` is raised, whatever else happens.
    RAISES = -1003,
};

typedef struct executor_rig {
    bool is_local;
    ferry_executor *executor;
    ferry_session *session;
    counter gate;
    counter blocked; // Runs that began to wait,
    counter stopped; // and those that were cancelled.
    counter compiles;
    counter runs;
    counter releases;
    counter closes;
} executor_rig;

extern executor_rig lab;

#define LAB_TEST(test, setup)                                                                      \
    {#test " (local)", test, setup, lab_teardown, &lab},                                           \
        cmocka_unit_test_setup_teardown(test, setup, lab_teardown)

// A test that finds everything started, and one that calls `lab_create` and `lab_start` itself.
#define session_test(test) LAB_TEST(test, lab_setup_started)
#define lab_test(test) LAB_TEST(test, lab_setup)
int lab_setup(void **state);
int lab_setup_started(void **state);
int lab_teardown(void **state);

// Makes the executor, and mounts it on a server that has not started.
void lab_create(ferry_executor_options options);
void lab_start(void);

// One more session of the same kind. The caller owns it.
ferry_session *lab_open(void);

// Operations on `lab.session`, which take over their values and assert that they were sent.
#define REF(handle) ferry_handle_create(handle)
#define SCALAR(number) scalar_create(number)
#define NO_ARGS ferry_tuple_create(0, NULL)
ferry_handle put(ferry_value *value);
ferry_handle call(ferry_value *function, ferry_value *args);
ferry_handle call_until(ferry_value *function, ferry_value *args, int64_t deadline_ns);
ferry_handle increment(ferry_value *x);
ferry_handle pick(ferry_handle ref, ferry_value *key);
ferry_handle variable_create(ferry_value *initial);
void assign_add(ferry_handle variable, ferry_value *value);
ferry_handle fifo_create(size_t capacity);
ferry_handle enqueue(ferry_handle fifo, ferry_value *item);
ferry_handle dequeue(ferry_handle fifo);

// A failure is left in `last_error`.
ferry_status get(ferry_handle ref, ferry_value **out_value);
#define assert_gets(ref, expected) check_gets(ref, expected, __FILE__, __LINE__)
#define assert_get_fails(ref, code) assert_status(get(ref, NULL), code)
#define assert_waits(ref)                                                                          \
    assert_status(ferry_session_get(lab.session, ref, in_a_moment(), NULL, NULL, &last_error),     \
                  FERRY_DEADLINE_EXCEEDED)
void check_gets(ferry_handle ref, ferry_value *expected, const char *file, int line);

// One of the executor's counts, once it has all that `lab.session` sent.
int64_t lab_stat(const char *name);

// The same without the session. Counts raise no event, so this polls.
void lab_await_stat(const char *name, int64_t count);

#endif
