// The shared pool. Threads start when work waits, and end after a while without any.
#include "base/workers.h"

#include "base/fork.h"
#include "base/wait.h"

enum {
    MAX_WAITING = 65536,
    MIN_THREADS = 4 // Some work blocks, such as looking up a host name.
};

#define IDLE_NS (5 * FERRY_SECOND)

typedef struct job {
    ferry_node node;
    void (*work)(void *context);
    void *context;
    bool is_long;
} job;

static struct {
    ferry_list jobs;
    ferry_condition has_jobs;
    size_t thread_count;
    size_t busy_count;
    size_t long_count; // Long jobs that wait or run.
} pool;

static void *run_worker(void *unused) {
    ferry_lock();
    for (;;) {
        if (!pool.jobs.first &&
            ferry_wait(&pool.has_jobs, NULL, ferry_deadline_after(IDLE_NS)) != FERRY_OK &&
            !pool.jobs.first) {
            break;
        }
        if (pool.jobs.first) {
            job *next = FERRY_OWNER(ferry_list_pop(&pool.jobs), job, node);
            if (pool.jobs.first) {
                ferry_condition_signal(&pool.has_jobs);
            }
            pool.busy_count++;
            ferry_unlock();
            next->work(next->context);
            ferry_lock();
            pool.long_count -= next->is_long;
            free(next);
            pool.busy_count--;
        }
    }
    pool.thread_count--;
    ferry_unlock();
    return NULL;
}

static void on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    if (stage == FERRY_FORK_CHILD) {
        while (pool.jobs.first) {
            free(FERRY_OWNER(ferry_list_pop(&pool.jobs), job, node));
        }
        pool.thread_count = 0;
        pool.busy_count = 0;
        pool.long_count = 0;
    }
}

static ferry_status add_job(job *added, ferry_error *error) {
    static ferry_fork_hook fork_hook = {.run = on_fork};
    static size_t max_threads;
    if (max_threads == 0) {
        max_threads = FERRY_MAX(ferry_core_count(), MIN_THREADS);
        ferry_fork_add_hook(&fork_hook);
    }
    if (pool.jobs.count >= MAX_WAITING) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "%d pieces of work wait already",
                          MAX_WAITING);
    }
    if (pool.busy_count + pool.jobs.count >= pool.thread_count &&
        pool.thread_count < max_threads + pool.long_count + added->is_long) {
        ferry_status status = ferry_thread_start("ferry-worker", run_worker, NULL, NULL, error);
        if (status == FERRY_OK) {
            pool.thread_count++;
        } else if (pool.thread_count == 0) {
            return status;
        }
    }
    pool.long_count += added->is_long;
    ferry_list_append(&pool.jobs, &added->node);
    ferry_condition_signal(&pool.has_jobs);
    return FERRY_OK;
}

static ferry_status submit(job model, ferry_error *error) {
    job *added = malloc(sizeof *added);
    if (!added) {
        return ferry_fail_memory(error, "a piece of work");
    }
    *added = model;
    ferry_lock();
    ferry_status status = add_job(added, error);
    ferry_unlock();
    if (status != FERRY_OK) {
        free(added);
    }
    return status;
}

ferry_status ferry_work_submit(void (*work)(void *context), void *context, ferry_error *error) {
    return submit((job){.work = work, .context = context}, error);
}

ferry_status ferry_work_submit_long(void (*work)(void *context), void *context,
                                    ferry_error *error) {
    return submit((job){.work = work, .context = context, .is_long = true}, error);
}
