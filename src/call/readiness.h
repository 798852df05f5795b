// Whether a method, and with it its server, should be sent calls. Whatever keeps it from serving
// takes a hold. Calls that come all the same are treated as ever.
#ifndef FERRY_CALL_READINESS_H
#define FERRY_CALL_READINESS_H

#include "base/lock.h"

#include <stdatomic.h>

// Zeroed memory is ready, and is part of nothing.
typedef struct ferry_readiness {
    atomic_size_t hold_count;      // Changes under the lock, and may be read without it.
    struct ferry_readiness *whole; // Is held as often as this is. May be NULL.
    ferry_task *changed;           // Is deferred at each change. May be NULL.
} ferry_readiness;

static inline bool ferry_readiness_is_held(const ferry_readiness *readiness) {
    return atomic_load(&readiness->hold_count) > 0;
}

// Under the lock. Each hold gets one release.
static inline void ferry_readiness_hold(ferry_readiness *readiness) {
    for (; readiness; readiness = readiness->whole) {
        if (readiness->hold_count++ == 0 && readiness->changed) {
            ferry_lock_defer(readiness->changed);
        }
    }
}

static inline void ferry_readiness_release(ferry_readiness *readiness) {
    for (; readiness; readiness = readiness->whole) {
        if (--readiness->hold_count == 0 && readiness->changed) {
            ferry_lock_defer(readiness->changed);
        }
    }
}

#endif
