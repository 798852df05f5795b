// Thin wrappers over the kernel: time, futexes, threads, the machine's size and randomness.
#ifndef FERRY_BASE_SYSTEM_H
#define FERRY_BASE_SYSTEM_H

#include "base/common.h"

#include <pthread.h>
#include <stdatomic.h>
#include <time.h>

static inline struct timespec ferry_timespec(int64_t time_ns) {
    return (struct timespec){.tv_sec = time_ns / FERRY_SECOND, .tv_nsec = time_ns % FERRY_SECOND};
}

// The calling thread's latest reading of the clock, where a new one would cost more than it tells.
int64_t ferry_recent_ns(void);

// Tells the processor that this thread spins.
static inline void ferry_cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Sleeps while `*word` is `expected`. May return early.
void ferry_futex_wait(atomic_uint *word, unsigned expected, int64_t deadline_ns);
void ferry_futex_wake_one(atomic_uint *word);

// The same between processes, with no deadline. A wake reaches every sleeper whose `bits` overlap
// its own.
void ferry_futex_wait_shared(atomic_uint *word, unsigned expected, unsigned bits);
void ferry_futex_wake_shared(atomic_uint *word, unsigned bits);

// Starts a thread that blocks all signals but those of its own faults. With NULL `out_thread` it is
// detached.
ferry_status ferry_thread_start(const char *name, void *(*run)(void *), void *context,
                                pthread_t *out_thread, ferry_error *error);

// The default limit on what an engine, and again an executor, may take: half of the machine's RAM,
// or of the process's cgroup limit if that is lower.
uint64_t ferry_half_of_ram(void);

// Up to 256 bytes that are fit for secrets.
ferry_status ferry_random_fill(void *bytes, size_t size_bytes, ferry_error *error);

// Closes `*fd` unless it is negative, and sets it to -1.
void ferry_close(int *fd);

#endif
