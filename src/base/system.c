#include "base/system.h"

#include "base/cgroup.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Thread_local int64_t recent_ns;

int64_t ferry_recent_ns(void) {
    return recent_ns;
}

FERRY_HOT int64_t ferry_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    recent_ns = now.tv_sec * FERRY_SECOND + now.tv_nsec;
    return recent_ns;
}

int64_t ferry_deadline_after(int64_t timeout_ns) {
    if (timeout_ns == FERRY_FOREVER) {
        return FERRY_FOREVER;
    }
    return ferry_time_add(ferry_now_ns(), FERRY_MAX(timeout_ns, 0));
}

static void futex_wait(atomic_uint *word, int flags, unsigned expected, unsigned bits,
                       int64_t deadline_ns) {
    struct timespec deadline = ferry_timespec(deadline_ns);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET | flags, expected,
            deadline_ns == FERRY_FOREVER ? NULL : &deadline, NULL, bits);
}

void ferry_futex_wait(atomic_uint *word, unsigned expected, int64_t deadline_ns) {
    futex_wait(word, FUTEX_PRIVATE_FLAG, expected, FUTEX_BITSET_MATCH_ANY, deadline_ns);
}

void ferry_futex_wake_one(atomic_uint *word) {
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
}

void ferry_futex_wait_shared(atomic_uint *word, unsigned expected, unsigned bits) {
    futex_wait(word, 0, expected, bits, FERRY_FOREVER);
}

void ferry_futex_wake_shared(atomic_uint *word, unsigned bits) {
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, bits);
}

ferry_status ferry_thread_start(const char *name, void *(*run)(void *), void *context,
                                pthread_t *out_thread, ferry_error *error) {
    sigset_t all;
    sigset_t previous;
    sigfillset(&all);
    // A fault whose signal is blocked ends the process without its handler, and so without a trace.
    const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
    for (size_t index = 0; index < FERRY_LENGTH(faults); index++) {
        sigdelset(&all, faults[index]);
    }
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_t thread;
    int failure = pthread_create(&thread, NULL, run, context);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (failure) {
        errno = failure == EAGAIN ? ENOMEM : failure;
        return ferry_fail_errno(error, "cannot start a thread");
    }
    pthread_setname_np(thread, name);
    if (out_thread) {
        *out_thread = thread;
    } else {
        pthread_detach(thread);
    }
    return FERRY_OK;
}

static ferry_cgroup_limits cgroup_limits;

static void read_cgroup_limits(void) {
    cgroup_limits = ferry_cgroup_read("/proc/self");
}

static const ferry_cgroup_limits *own_limits(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_cgroup_limits);
    return &cgroup_limits;
}

size_t ferry_core_count(void) {
    // The affinity covers a cpuset too. It fails on a machine with more cores than the set holds.
    cpu_set_t usable;
    long count = sched_getaffinity(0, sizeof usable, &usable) == 0 ? CPU_COUNT(&usable)
                                                                   : sysconf(_SC_NPROCESSORS_ONLN);
    uint64_t quota = own_limits()->cores;
    return FERRY_MIN((size_t)FERRY_MAX(count, 1), quota);
}

uint64_t ferry_half_of_ram(void) {
    uint64_t machine_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t limit_bytes = own_limits()->memory_bytes;
    return FERRY_MIN(machine_bytes, limit_bytes) / 2;
}

// From the kernel, which spares a process without a token the milliseconds that OpenSSL takes to
// start.
ferry_status ferry_random_fill(void *bytes, size_t size_bytes, ferry_error *error) {
    return getentropy(bytes, size_bytes) == 0 ? FERRY_OK
                                              : ferry_fail_errno(error, "cannot get random bytes");
}

void ferry_close(int *fd) {
    int closed = *fd;
    if (closed >= 0) {
        *fd = -1; // First, so that a child forked meanwhile cannot close the number again.
        close(closed);
    }
}
