#include "base/lock.h"

#include "base/fork.h"

// The analysis checks the lock's users, and cannot follow its implementation.
#ifdef __clang_analyzer__
#pragma clang diagnostic ignored "-Wthread-safety-analysis"
#endif

enum {
    FREE,
    HELD,
    HELD_WITH_SLEEPERS
};

enum {
    SPINS_BEFORE_SLEEP = 100,
    MAX_LATE_WAKES = 32
};

#define MAX_YIELD_NS (50 * FERRY_MICROSECOND)

static atomic_uint state;
static atomic_uint contenders;
// Not a thread-local depth, since a shared library calls a function for each use of one.
static _Atomic(void *) owner;
static unsigned depth; // Above 1, the lock is pinned.

static ferry_list deferred;
static atomic_uint *late_wakes[MAX_LATE_WAKES];
static size_t late_wake_count;

static bool try_acquire(void) {
    unsigned expected = FREE;
    return atomic_compare_exchange_strong_explicit(&state, &expected, HELD, memory_order_acquire,
                                                   memory_order_relaxed);
}

__attribute__((noinline)) static void acquire_contended(void) {
    for (int spin = 0; spin < SPINS_BEFORE_SLEEP; spin++) {
        ferry_cpu_relax();
        if (atomic_load_explicit(&state, memory_order_relaxed) == FREE && try_acquire()) {
            return;
        }
    }
    while (atomic_exchange_explicit(&state, HELD_WITH_SLEEPERS, memory_order_acquire) != FREE) {
        ferry_futex_wait(&state, HELD_WITH_SLEEPERS, FERRY_FOREVER);
    }
}

FERRY_HOT __attribute__((noinline)) static void acquire(void) {
    ferry_fork_install();
    if (!try_acquire()) {
        atomic_fetch_add_explicit(&contenders, 1, memory_order_relaxed);
        acquire_contended();
        atomic_fetch_sub_explicit(&contenders, 1, memory_order_relaxed);
    }
    atomic_store_explicit(&owner, __builtin_thread_pointer(), memory_order_relaxed);
    depth = 1;
}

FERRY_HOT void ferry_lock(void) {
    if (ferry_lock_is_held()) {
        depth++;
    } else {
        acquire();
    }
}

static void let_go(void) {
    atomic_store_explicit(&owner, NULL, memory_order_relaxed);
    if (atomic_exchange_explicit(&state, FREE, memory_order_release) == HELD_WITH_SLEEPERS) {
        ferry_futex_wake_one(&state);
    }
}

FERRY_HOT __attribute__((noinline)) static void let_go_and_wake(void) {
    atomic_uint *wakes[MAX_LATE_WAKES];
    size_t wake_count = late_wake_count;
    for (size_t index = 0; index < wake_count; index++) {
        wakes[index] = late_wakes[index];
    }
    late_wake_count = 0;
    let_go();
    // A word may be gone by now. The kernel only hashes its address, and sleepers expect stray
    // wakes.
    for (size_t index = 0; index < wake_count; index++) {
        ferry_futex_wake_one(wakes[index]);
    }
}

FERRY_HOT __attribute__((noinline)) static void release(void) {
    ferry_lock_run_deferred();
    if (late_wake_count > 0) {
        let_go_and_wake();
    } else {
        let_go();
    }
}

FERRY_HOT void ferry_unlock(void) {
    if (depth > 1) {
        depth--;
    } else {
        release();
    }
}

FERRY_HOT void ferry_lock_pin(void) {
    ferry_lock();
    depth++;
}

FERRY_HOT void ferry_lock_unpin(void) {
    depth--;
    ferry_unlock();
}

FERRY_HOT void ferry_lock_defer(ferry_task *task) {
    if (!task->node.list) {
        ferry_list_append(&deferred, &task->node);
    }
}

FERRY_HOT void ferry_lock_run_deferred(void) {
    while (deferred.first) {
        ferry_task *task = FERRY_OWNER(ferry_list_pop(&deferred), ferry_task, node);
        depth++;
        task->run(task);
        depth--;
    }
}

// Only this thread writes its own pointer there, and it clears it before it lets go.
bool ferry_lock_is_held(void) {
    return atomic_load_explicit(&owner, memory_order_relaxed) == __builtin_thread_pointer();
}

bool ferry_lock_is_pinned(void) {
    return ferry_lock_is_held() && depth > 1;
}

bool ferry_lock_suspend(void) {
    if (depth > 1) {
        return false;
    }
    ferry_unlock();
    return true;
}

void ferry_lock_resume(bool was_suspended) {
    if (was_suspended) {
        ferry_lock();
    }
}

static bool is_contended(void) {
    return atomic_load_explicit(&contenders, memory_order_relaxed) > 0;
}

void ferry_lock_yield(void) {
    if ((!is_contended() && late_wake_count == 0) || !ferry_lock_suspend()) {
        return;
    }
    // Taking the lock straight back would beat a contender that has yet to wake up.
    int64_t until_ns = ferry_now_ns() + MAX_YIELD_NS;
    while (is_contended() && atomic_load_explicit(&state, memory_order_relaxed) == FREE &&
           ferry_now_ns() < until_ns) {
        ferry_cpu_relax();
    }
    ferry_lock();
}

void ferry_lock_wake_later(atomic_uint *word) {
    if (late_wake_count < MAX_LATE_WAKES) {
        late_wakes[late_wake_count++] = word;
    } else {
        ferry_futex_wake_one(word);
    }
}

void ferry_lock_reset_in_child(void) {
    atomic_store(&contenders, 0);
    late_wake_count = 0;
}
