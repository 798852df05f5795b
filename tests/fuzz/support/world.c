#include "world.h"

#include <poll.h>

// So far ahead that the kernel's timer never rings.
#define START_NS (INT64_C(1) << 60)

static int64_t now_ns = START_NS;
static int free_fds_before;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker gives these names.

__typeof__(clock_gettime) __wrap_clock_gettime;
int __wrap_clock_gettime(clockid_t clock, struct timespec *out_time) {
    // It creeps, as a timer that sets itself to "now" would otherwise ring for ever.
    *out_time = ferry_timespec(now_ns++);
    return 0;
}

__typeof__(ferry_thread_start) __wrap_ferry_thread_start;
ferry_status __wrap_ferry_thread_start(const char *name, void *(*run)(void *), void *context,
                                       pthread_t *out_thread, ferry_error *error) {
    require(strcmp(name, "ferry-loop") == 0);
    return FERRY_OK;
}

// NOLINTEND(bugprone-reserved-identifier)

static int count_free_fds(void) {
    struct pollfd fds[64];
    for (size_t fd = 0; fd < LENGTH(fds); fd++) {
        fds[fd] = (struct pollfd){.fd = (int)fd};
    }
    poll(fds, LENGTH(fds), 0);
    int count = 0;
    for (size_t fd = 0; fd < LENGTH(fds); fd++) {
        count += fds[fd].revents == POLLNVAL;
    }
    return count;
}

void world_begin(void) {
    now_ns = START_NS;
    ferry_lock();
    require_ok(ferry_loop_start(NULL));
    ferry_unlock();
    free_fds_before = count_free_fds();
}

static void turn(void) {
    ferry_lock();
    ferry_loop_catch_up();
    ferry_unlock();
}

void world_end(void) {
    // Two trims empty the pool of buffers.
    for (int trims = 0; trims < 2; trims++) {
        now_ns += 2 * FERRY_SECOND;
        turn();
    }
    require(count_free_fds() == free_fds_before);
}

void world_settle(void) {
    for (int turns = 0; turns < 3; turns++) {
        turn();
    }
}

void world_pass(int64_t duration_ns) {
    now_ns += duration_ns;
    world_settle();
}

int64_t take_duration_ns(fuzz_input *input) {
    int64_t root = (int64_t)take_number(input, 1) + 1;
    return root * root * FERRY_MILLISECOND;
}
