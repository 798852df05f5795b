// The one way to wait. The waiting thread does the work that it waits for.
//
// A thread waits on a condition, and names the source that its answer will come from: the loop, or
// one connection. The first such thread leads the source: it polls, spins and sleeps on it. Later
// ones follow, asleep until they are signalled or made leader.
#ifndef FERRY_BASE_WAIT_H
#define FERRY_BASE_WAIT_H

#include "base/lock.h"
#include "base/spinner.h"

typedef struct ferry_source ferry_source;

// Zeroed memory is a condition that nobody waits on.
typedef struct ferry_condition {
    ferry_list waiters;
} ferry_condition;

typedef struct ferry_waiter {
    ferry_node in_condition;
    ferry_node in_source;
    ferry_node in_process;
    ferry_condition *condition;
    ferry_source *source;
    atomic_uint is_roused;
    bool is_signalled;
    int64_t since_ns;
    int64_t absence_ns; // How long its thread was away before this wait; see loop.h.
} ferry_waiter;

typedef struct ferry_source_ops {
    // A thread starts or stops leading.
    void (*set_led)(ferry_source *source, bool is_led);
    // Handles what has come, and returns whether anything had. Never blocks.
    bool (*poll)(ferry_source *source, int64_t now_ns);
    // Sleeps without the lock until something may have come.
    void (*sleep)(ferry_source *source, int64_t deadline_ns) FERRY_LETS_GO;
    // Ends a `sleep` that has begun. Does nothing otherwise.
    void (*interrupt)(ferry_source *source);
    // Another thread wakes a follower. May be NULL.
    void (*on_follower_signalled)(ferry_source *source, const ferry_waiter *follower);
} ferry_source_ops;

struct ferry_source {
    const ferry_source_ops *ops;
    ferry_waiter *leader;
    ferry_list followers; // Newest first.
    bool is_relieved;     // Asks the leader to step down, for a thread that is about to come back.
    ferry_spinner spinner;
};

// Lets go of the lock until `condition` is signalled, and leaves `ferry_recent_ns` up to
// date. With a NULL `source` the thread only sleeps. Returns FERRY_OK, which may be spurious,
// FERRY_DEADLINE_EXCEEDED, FERRY_CANCELLED after an interrupt, or FERRY_FAILED_PRECONDITION under
// a pin.
FERRY_LETS_GO ferry_status ferry_wait(ferry_condition *condition, ferry_source *source,
                                      int64_t deadline_ns);

// For long work between waits, however slow its steps: lets an interrupt in, if it is time to look.
// Fails as `ferry_wait` does, but has no deadline.
FERRY_LETS_GO ferry_status ferry_wait_check_interrupt(void);

// Describes a failure of `ferry_wait`. `what` completes "waiting for".
ferry_status ferry_fail_wait(ferry_error *error, ferry_status status, const char *what);

// Makes sure that one waiter, if there is any, is on its way out. It prefers a leader, which is
// most likely the calling thread.
void ferry_condition_signal(ferry_condition *condition);
void ferry_condition_broadcast(ferry_condition *condition);

// Leads `source`, which has no leader, until the waiter is signalled, relieved or out of time.
FERRY_LETS_GO void ferry_source_lead(ferry_source *source, ferry_waiter *waiter, int64_t now_ns,
                                     int64_t deadline_ns);

// Wakes the newest follower, if there is one, to lead.
void ferry_source_promote(ferry_source *source);

// Sets `absence_ns` for the calling thread's next waits.
void ferry_wait_set_absence(int64_t absence_ns);

#endif
