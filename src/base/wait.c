#include "base/wait.h"

#include "base/fork.h"

#include <unistd.h>

// Reading the clock takes longer than a look at shared memory, and news waits meanwhile.
#define LOOKS_FOR_A_READING 4

#define INTERRUPT_PERIOD_NS (100 * FERRY_MILLISECOND)

static ferry_list all_waiters;
static bool (*interrupt_check)(void);

static _Thread_local struct {
    bool is_known;
    bool is_main;
    int64_t next_check_ns;
    int64_t absence_ns;
} self;

static void on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    if (stage == FERRY_FORK_CHILD_MEMORY) {
        self.is_known = false;
        while (all_waiters.first) {
            ferry_waiter *waiter =
                FERRY_OWNER(ferry_list_pop(&all_waiters), ferry_waiter, in_process);
            ferry_node_unlink(&waiter->in_condition);
            ferry_node_unlink(&waiter->in_source);
            if (waiter->source) {
                waiter->source->leader = NULL;
            }
        }
    }
}

static ferry_fork_hook fork_hook = {.run = on_fork};

void ferry_interrupt_set_check(bool (*check)(void)) {
    ferry_lock();
    interrupt_check = check;
    ferry_unlock();
}

void ferry_wait_set_absence(int64_t absence_ns) {
    self.absence_ns = absence_ns;
}

FERRY_HOT void ferry_source_lead(ferry_source *source, ferry_waiter *waiter, int64_t now_ns,
                                 int64_t deadline_ns) {
    source->leader = waiter;
    source->is_relieved = false;
    source->ops->set_led(source, true);
    ferry_lock_run_deferred();
    int64_t spin_until_ns = -1; // Not begun.
    unsigned looks = 0;
    while (!waiter->is_signalled && !source->is_relieved && now_ns < deadline_ns) {
        if (source->ops->poll(source, now_ns)) {
            if (spin_until_ns > 0) {
                ferry_spinner_note_hit(&source->spinner);
            }
            spin_until_ns = -1;
        } else if (spin_until_ns < 0) {
            spin_until_ns = ferry_spinner_begin(&source->spinner) ? now_ns + FERRY_SPIN_NS : 0;
        }
        ferry_lock_run_deferred();
        if (waiter->is_signalled || source->is_relieved) {
            break;
        }
        if (spin_until_ns < 0 || now_ns < spin_until_ns) {
            ferry_lock_yield();
        } else {
            if (spin_until_ns > 0) {
                ferry_spinner_note_miss(&source->spinner);
            }
            source->ops->sleep(source, deadline_ns);
            // What woke the thread may still be in memory, and a relieved leader must not leave it.
            now_ns = ferry_now_ns();
            spin_until_ns = source->ops->poll(source, now_ns) ? -1 : 0;
            continue;
        }
        if (spin_until_ns < 0 || ++looks % LOOKS_FOR_A_READING == 0) {
            now_ns = ferry_now_ns();
        }
    }
    source->leader = NULL;
    source->ops->set_led(source, false);
}

static void rouse(ferry_waiter *waiter) {
    ferry_node_unlink(&waiter->in_source);
    if (!atomic_exchange_explicit(&waiter->is_roused, true, memory_order_relaxed)) {
        ferry_lock_wake_later(&waiter->is_roused);
    }
}

void ferry_source_promote(ferry_source *source) {
    if (source->followers.first) {
        rouse(FERRY_OWNER(source->followers.first, ferry_waiter, in_source));
    }
}

// Returns the time.
FERRY_LETS_GO static int64_t follow(ferry_waiter *waiter, int64_t deadline_ns) {
    atomic_store_explicit(&waiter->is_roused, false, memory_order_relaxed);
    if (waiter->source) {
        ferry_list_prepend(&waiter->source->followers, &waiter->in_source);
    }
    ferry_unlock();
    ferry_futex_wait(&waiter->is_roused, false, deadline_ns);
    ferry_lock();
    ferry_node_unlink(&waiter->in_source);
    return ferry_now_ns();
}

FERRY_LETS_GO static void wait_until(ferry_waiter *waiter, int64_t deadline_ns) {
    ferry_source *source = waiter->source;
    for (int64_t now_ns = waiter->since_ns; !waiter->is_signalled && now_ns < deadline_ns;) {
        if (source && !source->leader) {
            ferry_source_lead(source, waiter, now_ns, deadline_ns);
            bool has_stepped_down = source->is_relieved && !waiter->is_signalled;
            now_ns = has_stepped_down ? follow(waiter, deadline_ns) : ferry_recent_ns();
            continue;
        }
        if (source) {
            source->is_relieved = false;
        }
        now_ns = follow(waiter, deadline_ns);
        // It may have been promoted, and so owe the source a leader.
        if (source && !source->leader && (waiter->is_signalled || now_ns >= deadline_ns)) {
            source->ops->set_led(source, false);
        }
    }
}

// When the calling thread has to look for an interrupt.
static int64_t next_check_ns(int64_t now_ns) {
    if (!self.is_known) {
        self.is_known = true;
        self.is_main = gettid() == getpid();
        ferry_fork_add_hook(&fork_hook);
    }
    if (!interrupt_check || !self.is_main) {
        return FERRY_FOREVER;
    }
    // A check that is long overdue means that the thread has been out, and seen its signals there.
    if (now_ns - self.next_check_ns > INTERRUPT_PERIOD_NS) {
        self.next_check_ns = now_ns + INTERRUPT_PERIOD_NS;
    }
    return self.next_check_ns;
}

FERRY_LETS_GO static bool is_interrupted(void) {
    bool (*check)(void) = interrupt_check;
    ferry_unlock();
    bool result = check && check();
    ferry_lock();
    self.next_check_ns = ferry_now_ns() + INTERRUPT_PERIOD_NS;
    return result;
}

ferry_status ferry_wait_check_interrupt(void) {
    if (ferry_lock_is_pinned()) {
        return FERRY_FAILED_PRECONDITION;
    }
    int64_t now_ns = ferry_now_ns();
    bool is_due = now_ns >= self.next_check_ns;
    return next_check_ns(now_ns) != FERRY_FOREVER && is_due && is_interrupted() ? FERRY_CANCELLED
                                                                                : FERRY_OK;
}

FERRY_HOT ferry_status ferry_wait(ferry_condition *condition, ferry_source *source,
                                  int64_t deadline_ns) {
    if (ferry_lock_is_pinned()) {
        return FERRY_FAILED_PRECONDITION;
    }
    ferry_waiter waiter = {.condition = condition,
                           .source = source,
                           .since_ns = ferry_now_ns(),
                           .absence_ns = self.absence_ns};
    int64_t check_ns = next_check_ns(waiter.since_ns);
    ferry_list_prepend(&condition->waiters, &waiter.in_condition);
    ferry_list_append(&all_waiters, &waiter.in_process);
    wait_until(&waiter, FERRY_MIN(deadline_ns, check_ns));
    ferry_node_unlink(&waiter.in_condition);
    ferry_node_unlink(&waiter.in_process);
    if (waiter.is_signalled) {
        return FERRY_OK;
    }
    if (deadline_ns <= check_ns) {
        return FERRY_DEADLINE_EXCEEDED;
    }
    return is_interrupted() ? FERRY_CANCELLED : FERRY_OK;
}

ferry_status ferry_fail_wait(ferry_error *error, ferry_status status, const char *what) {
    const char *cause = status == FERRY_DEADLINE_EXCEEDED ? "time ran out while"
                        : status == FERRY_CANCELLED       ? "interrupted while"
                                                          : "a callback must not block by";
    return ferry_fail(error, status, "%s waiting for %s", cause, what);
}

static bool is_leader(const ferry_waiter *waiter) {
    return waiter->source && waiter->source->leader == waiter;
}

static void signal_waiter(ferry_waiter *waiter) {
    ferry_source *source = waiter->source;
    if (waiter->is_signalled) {
        return;
    }
    waiter->is_signalled = true;
    if (is_leader(waiter)) {
        source->ops->interrupt(source);
        return;
    }
    rouse(waiter);
    if (source && source->ops->on_follower_signalled) {
        source->ops->on_follower_signalled(source, waiter);
    }
}

void ferry_condition_signal(ferry_condition *condition) {
    ferry_waiter *chosen = NULL;
    FERRY_LIST_EACH (node, &condition->waiters) {
        ferry_waiter *waiter = FERRY_OWNER(node, ferry_waiter, in_condition);
        if (waiter->is_signalled) {
            return;
        }
        if (!chosen || is_leader(waiter)) {
            chosen = waiter;
        }
    }
    if (chosen) {
        signal_waiter(chosen);
    }
}

FERRY_HOT void ferry_condition_broadcast(ferry_condition *condition) {
    FERRY_LIST_EACH (node, &condition->waiters) {
        signal_waiter(FERRY_OWNER(node, ferry_waiter, in_condition));
    }
}
