// More of the shared pool than service.h shows, and pools beside it.
#ifndef FERRY_BASE_WORKERS_H
#define FERRY_BASE_WORKERS_H

#include "base/fork.h"
#include "base/wait.h"

// Threads for work that must neither hold up the shared pool nor wait for it. A pool is static, and
// its owner sets only the first two fields. A forked child runs none of its parent's work.
typedef struct ferry_pool {
    const char *thread_name;
    size_t max_threads; // Default: as many as the shared pool has.
    ferry_fork_hook fork_hook;
    ferry_list jobs;
    ferry_condition has_jobs;
    size_t thread_count;
    size_t busy_count;
    size_t long_count; // Long jobs that wait or run.
} ferry_pool;

// As `ferry_work_submit`.
ferry_status ferry_pool_submit(ferry_pool *pool, void (*work)(void *context), void *context,
                               ferry_error *error);

// Like `ferry_work_submit`, for work that may take any time. It does not count against the pool's
// threads, so it holds up no other work, and the caller bounds how much of it there is.
ferry_status ferry_work_submit_long(void (*work)(void *context), void *context, ferry_error *error);

// Runs `work` here, and at the same time on up to `most_helpers` threads of the shared pool, as far
// as there are cores. Each run takes pieces of one job until none is left. It waits only for the
// runs that have begun, so a pool that is busy or fails costs nothing but its help.
void ferry_work_share(void (*work)(void *context), void *context, size_t most_helpers);

#endif
