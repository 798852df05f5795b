// Uses of the lock that clang-tidy has to report, each on a line that ends in "// Wrong", among
// uses that it has to accept. scripts/check-lock-analysis compares.
#include "base/loop.h"

FERRY_LETS_GO void sleeps(void) {
    ferry_unlock();
    ferry_lock();
}

void runs_a_callback(ferry_timer *timer) {
    ferry_lock();
    timer->on_due(timer); // Wrong
    ferry_lock_pin();
    timer->on_due(timer);
    ferry_lock_unpin();
    ferry_unlock();
}

void waits_without_the_lock(ferry_condition *condition) {
    ferry_wait(condition, NULL, FERRY_FOREVER); // Wrong
}

void lets_go(void) {
    sleeps(); // Wrong
    ferry_lock();
    sleeps();
    ferry_lock_pin();
    sleeps(); // Wrong
    ferry_lock_unpin();
    ferry_unlock();
}

void unlocks_what_it_pinned(void) {
    ferry_lock();
    ferry_lock_pin();
    ferry_unlock(); // Wrong
    ferry_lock_unpin();
}

FERRY_LETS_GO void locks_twice(void) {
    ferry_lock(); // Wrong
}

FERRY_UNLOCKED void blocks(void);

void blocks_with_the_lock(void) {
    blocks();
    ferry_lock();
    blocks(); // Wrong
    ferry_unlock();
}

void returns_with_the_lock(bool is_early) {
    ferry_lock();
    if (is_early) {
        return;
    }
    ferry_unlock();
} // Wrong
