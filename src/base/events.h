// What the loop reacts to: descriptors, timers and shared memory. Every callback runs with the
// lock pinned. loop.h decides which thread runs them.
#ifndef FERRY_BASE_EVENTS_H
#define FERRY_BASE_EVENTS_H

#include "base/heap.h"
#include "base/lock.h"

#include <sys/epoll.h>

// A descriptor in the loop's epoll set. Zeroed memory is a stopped watch.
typedef struct ferry_watch {
    void (*on_ready)(struct ferry_watch *watch, uint32_t events) FERRY_PINNED;
    int fd;
    uint32_t events;
    uint32_t serial; // 0 while stopped.
} ferry_watch;

// The loop must be running. The descriptor stays the caller's, and open until the watch stops.
ferry_status ferry_watch_start(ferry_watch *watch, int fd, uint32_t mask,
                               void (*on_ready)(ferry_watch *, uint32_t), ferry_error *error);
void ferry_watch_change(ferry_watch *watch, uint32_t mask);
void ferry_watch_stop(ferry_watch *watch);

// Zeroed memory is a stopped timer. Timers fire only while the loop runs.
typedef struct ferry_timer {
    ferry_heap_node node;
    void (*on_due)(struct ferry_timer *timer) FERRY_PINNED;
} ferry_timer;

// Moves a timer that is running. FERRY_FOREVER stops it.
void ferry_timer_start(ferry_timer *timer, int64_t deadline_ns, void (*on_due)(ferry_timer *));
void ferry_timer_stop(ferry_timer *timer);

static inline bool ferry_timer_is_running(const ferry_timer *timer) {
    return timer->node.place != NULL;
}

// Memory that has to be looked at, because writing to it raises no event.
typedef struct ferry_poller {
    ferry_node node; // Unlinking it removes the poller. Not from `poll`.
    // Handles what has come, and returns whether anything had.
    bool (*poll)(struct ferry_poller *poller) FERRY_PINNED;
    // Tells the writers whether they have to raise an event. A `poll` follows each `true`.
    void (*set_asleep)(struct ferry_poller *poller, bool is_asleep);
    int64_t
        rest_ns; // How long a busy thread skips it after a poll. For one that is costly to poll.
    int64_t polled_ns;
} ferry_poller;

void ferry_poller_add(ferry_poller *poller);

// Says that sockets carry calls just now, so that a spinning thread looks at them on each turn.
void ferry_events_expect_sockets(void);

// For loop.c.

ferry_status ferry_events_open(ferry_error *error);
void ferry_events_close(void);

// Handles what is ready, and returns whether that was any traffic. `skips_resting` leaves out the
// pollers whose `rest_ns` has not passed.
bool ferry_events_poll(int64_t now_ns, bool skips_resting);

// Sleeps without the lock, and handles what woke it. The next poll reports that traffic, so that
// the thread spins for more. One thread at a time.
FERRY_LETS_GO void ferry_events_sleep(int64_t deadline_ns);
void ferry_events_interrupt(void);

#endif
