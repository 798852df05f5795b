// A method's `handler_timeout`. One timer looks at the oldest running batch when that could first
// be overdue, so a batch costs nothing. All of it is under the lock.
#ifndef FERRY_RPC_SERVER_WATCHDOG_H
#define FERRY_RPC_SERVER_WATCHDOG_H

#include "base/events.h"

// A method embeds this. Zeroed memory is one that never fires.
typedef struct ferry_watchdog {
    int64_t timeout_ns;
    ferry_timer timer;
    bool is_overdue; // It then has a hold on the method's readiness.
} ferry_watchdog;

// Starts it, or has it look again as if the time were `now_ns`. The loop must be running.
void ferry_watchdog_check(ferry_watchdog *watchdog, int64_t now_ns);

// May be repeated.
void ferry_watchdog_stop(ferry_watchdog *watchdog);

#endif
