#include "base/loop.h"

#include "base/fork.h"

#define TICK_NS FERRY_MILLISECOND
#define TICKS_BEFORE_PARKING 4

// A thread whose last absence was shorter than this is expected back before a hand-over would pay.
#define BRIEF_ABSENCE_NS (150 * FERRY_MICROSECOND)

// A follower that has waited less than this is expected to have work again soon.
#define RECENT_NS (20 * FERRY_MILLISECOND)

static void set_led(ferry_source *source, bool is_led);
static bool poll_events(ferry_source *source, int64_t now_ns);
static void sleep_on_events(ferry_source *source, int64_t deadline_ns);
static void interrupt(ferry_source *source);
static void on_follower_signalled(ferry_source *source, const ferry_waiter *follower);

static const ferry_source_ops source_ops = {set_led, poll_events, sleep_on_events, interrupt,
                                            on_follower_signalled};

static struct {
    bool is_running;
    ferry_source source;
    ferry_waiter background;
    atomic_uint visits;    // Written under the lock, and read by the ticking thread without it.
    atomic_uint is_parked; // The background thread sleeps until the leader leaves.
} loop = {.source.ops = &source_ops};

static _Thread_local struct {
    int64_t left_ns;
    int64_t absence_ns;
} self;

static void count_visit(void) {
    unsigned visits = atomic_load_explicit(&loop.visits, memory_order_relaxed);
    atomic_store_explicit(&loop.visits, visits + 1, memory_order_relaxed);
}

static void set_led(ferry_source *source, bool is_led) {
    if (!is_led && atomic_load_explicit(&loop.is_parked, memory_order_relaxed)) {
        atomic_store_explicit(&loop.is_parked, false, memory_order_relaxed);
        ferry_lock_wake_later(&loop.is_parked);
    }
}

static bool poll_events(ferry_source *source, int64_t now_ns) {
    return ferry_events_poll(now_ns, false);
}

FERRY_LETS_GO static void sleep_on_events(ferry_source *source, int64_t deadline_ns) {
    ferry_events_sleep(deadline_ns);
}

static void interrupt(ferry_source *source) {
    ferry_events_interrupt();
}

// A thread that has work and will be back is the better leader, for its next call needs no
// hand-over.
static void offer_relief(int64_t absence_ns) {
    if (loop.source.leader == &loop.background || absence_ns < BRIEF_ABSENCE_NS) {
        loop.source.is_relieved = true;
    }
}

static void on_follower_signalled(ferry_source *source, const ferry_waiter *follower) {
    offer_relief(follower->absence_ns);
}

// Sleeps without the lock until a whole tick has passed with no visit.
FERRY_LETS_GO static void tick_while_visited(void) {
    static atomic_uint never_woken;
    ferry_unlock();
    unsigned visits;
    do {
        visits = atomic_load_explicit(&loop.visits, memory_order_relaxed);
        ferry_futex_wait(&never_woken, 0, ferry_now_ns() + TICK_NS);
    } while (visits != atomic_load_explicit(&loop.visits, memory_order_relaxed));
    ferry_lock();
}

FERRY_LETS_GO static void park(void) {
    atomic_store_explicit(&loop.is_parked, true, memory_order_relaxed);
    ferry_unlock();
    ferry_futex_wait(&loop.is_parked, true, FERRY_FOREVER);
    ferry_lock();
}

static void *run_background(void *unused) {
    ferry_lock();
    for (unsigned quiet_ticks = 0;; tick_while_visited()) {
        if (!loop.source.leader) {
            ferry_source_lead(&loop.source, &loop.background, ferry_now_ns(), FERRY_FOREVER);
            quiet_ticks = 0;
        } else if (++quiet_ticks == TICKS_BEFORE_PARKING) {
            park();
            quiet_ticks = 0;
        }
    }
    return NULL;
}

static void on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    if (stage == FERRY_FORK_CHILD_MEMORY) {
        ferry_events_close();
        loop.is_running = false;
        loop.source.leader = NULL;
        atomic_store(&loop.is_parked, false);
    }
}

FERRY_HOT ferry_status ferry_loop_start(ferry_error *error) {
    static ferry_fork_hook fork_hook = {.run = on_fork};
    if (loop.is_running) {
        return FERRY_OK;
    }
    ferry_fork_add_hook(&fork_hook);
    ferry_status status = ferry_events_open(error);
    if (status == FERRY_OK) {
        status = ferry_thread_start("ferry-loop", run_background, NULL, NULL, error);
    }
    if (status != FERRY_OK) {
        ferry_events_close();
        return status;
    }
    loop.is_running = true;
    return FERRY_OK;
}

bool ferry_loop_is_running(void) {
    return loop.is_running;
}

ferry_source *ferry_loop_source(void) {
    return &loop.source;
}

void ferry_loop_catch_up(void) {
    if (!ferry_lock_is_pinned()) {
        ferry_events_expect_sockets();
        ferry_events_poll(ferry_now_ns(), false);
    }
}

int64_t ferry_loop_arrive(bool has_work) {
    int64_t now_ns = ferry_now_ns();
    self.absence_ns = now_ns - self.left_ns;
    ferry_wait_set_absence(self.absence_ns);
    count_visit();
    if (!ferry_lock_is_pinned()) {
        offer_relief(self.absence_ns);
        ferry_events_poll(now_ns, has_work);
    }
    return now_ns;
}

int64_t ferry_loop_leave(const ferry_condition *condition) {
    self.left_ns = ferry_recent_ns();
    count_visit();
    if (self.absence_ns >= BRIEF_ABSENCE_NS && !loop.source.leader && loop.source.followers.first) {
        ferry_waiter *next = FERRY_OWNER(loop.source.followers.first, ferry_waiter, in_source);
        if (next->condition == condition || self.left_ns - next->since_ns < RECENT_NS) {
            ferry_source_promote(&loop.source);
        }
    }
    return self.left_ns;
}
