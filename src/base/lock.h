// The library's one lock. Internal functions expect it held, unless they only touch values.
//
// A function may let go of the lock for a while, to wait or to copy, and any state may change
// meanwhile. A caller that cannot allow this pins the lock. Under a pin, copies keep the lock and
// waits fail with FERRY_FAILED_PRECONDITION. Whoever calls a public function while holding the lock
// relies on it too, so taking it again is also a pin.
//
// `make lint` checks the annotations below, that locks and pins are balanced on every path, and
// that no function locks twice. It sees one function at a time, so pins are counted at run time
// too.
#ifndef FERRY_BASE_LOCK_H
#define FERRY_BASE_LOCK_H

#include "base/list.h"
#include "base/system.h"
#include "ferry/service.h"

#ifdef __clang_analyzer__
#define FERRY_ANALYZED(...) __attribute__((__VA_ARGS__))
// These exist only for the analysis.
extern struct FERRY_ANALYZED(capability("lock")) ferry_lock_capability ferry_the_lock;
extern struct FERRY_ANALYZED(capability("pin"),
                             reentrant_capability) ferry_pin_capability ferry_the_pin;
#else
#define FERRY_ANALYZED(...)
#endif

// For a function or a callback's field: the caller has pinned the lock.
#define FERRY_PINNED FERRY_ANALYZED(requires_capability(ferry_the_pin))
// For a function that is of no use under a pin.
#define FERRY_UNPINNED FERRY_ANALYZED(locks_excluded(ferry_the_pin))
// For a function that may unlock its caller's lock to wait, and locks it again before it returns.
#define FERRY_LETS_GO FERRY_UNPINNED FERRY_ANALYZED(requires_capability(ferry_the_lock))
// For a function that returns with the lock, and one that unlocks its caller's.
#define FERRY_LOCKS FERRY_UNPINNED FERRY_ANALYZED(acquire_capability(ferry_the_lock))
#define FERRY_UNLOCKS FERRY_UNPINNED FERRY_ANALYZED(release_capability(ferry_the_lock))
// For a function that must not be called with the lock.
#define FERRY_UNLOCKED FERRY_ANALYZED(locks_excluded(ferry_the_lock, ferry_the_pin))

// NOLINTBEGIN(readability-redundant-declaration): the public header has no annotations.
FERRY_LOCKS void ferry_lock(void);
FERRY_UNLOCKS void ferry_unlock(void);
// NOLINTEND(readability-redundant-declaration)

// Takes the lock, which the thread may hold already, and keeps callees from letting go of it.
void ferry_lock_pin(void) FERRY_ANALYZED(acquire_capability(ferry_the_pin));
void ferry_lock_unpin(void) FERRY_ANALYZED(release_capability(ferry_the_pin));

// Work that is put off until the lock is next let go, so that many requests become one run.
typedef struct ferry_task {
    ferry_node node;
    void (*run)(struct ferry_task *task);
} ferry_task;

// Does nothing if `task` is already due. Unlinking its node cancels it.
void ferry_lock_defer(ferry_task *task);
void ferry_lock_run_deferred(void);

// By the calling thread.
bool ferry_lock_is_held(void);
bool ferry_lock_is_pinned(void);

// Lets go unless the lock is pinned, and returns whether it did. Pass that to resume.
bool ferry_lock_suspend(void) FERRY_UNPINNED;
void ferry_lock_resume(bool was_suspended);

// Gives the threads that wait for the lock a turn, unless it is pinned.
void ferry_lock_yield(void) FERRY_UNPINNED;

// Wakes a sleeper on `word` once the lock is let go, so that it does not wake only to queue for it.
void ferry_lock_wake_later(atomic_uint *word);

// Forgets the threads that a forked child does not have.
void ferry_lock_reset_in_child(void);

#endif
