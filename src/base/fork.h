// The process's one fork handler. It holds the lock across the fork.
#ifndef FERRY_BASE_FORK_H
#define FERRY_BASE_FORK_H

#include "base/lock.h"

typedef enum ferry_fork_stage {
    FERRY_FORK_BEFORE,
    FERRY_FORK_PARENT,
    FERRY_FORK_CHILD_MEMORY, // Nothing may be freed yet.
    FERRY_FORK_CHILD,        // The loop is gone. Close what was inherited; touch nothing shared.
} ferry_fork_stage;

typedef struct ferry_fork_hook {
    ferry_node node; // Unlinking it removes the hook, which any hook may do.
    void (*run)(struct ferry_fork_hook *hook, ferry_fork_stage stage) FERRY_PINNED;
} ferry_fork_hook;

// Called by whoever takes the lock.
FERRY_UNLOCKED void ferry_fork_install(void);

// Takes the lock itself. Does nothing if `hook` was added before.
void ferry_fork_add_hook(ferry_fork_hook *hook);

// Changes in each child. What was made under another generation is inherited.
unsigned ferry_fork_generation(void);

#endif
