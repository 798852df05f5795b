// The library's one lock. Internal functions expect it held, unless they only touch values.
//
// Callbacks run with it held at least twice. So a thread that holds it once knows that no caller up
// its stack relies on it, and may let go to wait or to copy.
#ifndef FERRY_BASE_LOCK_H
#define FERRY_BASE_LOCK_H

#include "base/list.h"
#include "base/system.h"
#include "ferry/service.h"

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
bool ferry_lock_is_nested(void);

// Lets go unless the lock is nested, and returns whether it did. Pass that to resume.
bool ferry_lock_suspend(void);
void ferry_lock_resume(bool was_suspended);

// Gives the threads that wait for the lock a turn, unless it is nested.
void ferry_lock_yield(void);

// Wakes a sleeper on `word` once the lock is let go, so that it does not wake only to queue for it.
void ferry_lock_wake_later(atomic_uint *word);

// Forgets the threads that a forked child does not have.
void ferry_lock_reset_in_child(void);

#endif
