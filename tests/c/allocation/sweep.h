// Runs a scenario again and again, with its first allocation failing, then its second, and so on.
#ifndef FERRY_TESTS_SWEEP_H
#define FERRY_TESTS_SWEEP_H

#include "famine.h"
#include "rig.h"

typedef struct scenario {
    void (*prepare)(void); // Gets a rig that has not started. Nothing fails yet.
    void (*run)(void);     // Passes the outcome of each step to `went_well`.
    void (*mend)(void);    // Afterwards, to leave a running server and a client. May be NULL.
} scenario;

// After each run, the next call must work, no call may be left waiting, and once the rig is gone
// nothing may be left allocated.
void sweep(scenario steps);

// Returns whether `status` is `expected`. Otherwise it must be what a lack of memory may cause,
// with its message in `last_error`, and an allocation must have failed in this run.
#define went_well(status) went_as(status, FERRY_OK)
#define went_as(status, expected) check_outcome(status, expected, __FILE__, __LINE__)
bool check_outcome(ferry_status status, ferry_status expected, const char *file, int line);

// Steps that many scenarios share.

void start_and_connect(void);

// Takes over the request's values. Returns NULL if the client did not accept the call.
ferry_future *try_submit(ferry_request request);

// Takes over both. `future` may be NULL.
void expect_result(ferry_future *future, ferry_value *expected);

// Takes over `args`.
void echo(const char *method, ferry_value *args);

// Says where a failed sweep was.
#define sweep_test(test) cmocka_unit_test_teardown(test, sweep_teardown)
int sweep_teardown(void **state);

#endif
