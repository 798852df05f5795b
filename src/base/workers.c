// Pools of threads. Threads start when work waits, and end after a while without any.
#include "base/workers.h"

enum {
    MAX_WAITING = 65536,
    MIN_THREADS = 4 // Some work blocks, such as writing a file.
};

#define IDLE_NS (5 * FERRY_SECOND)

typedef struct job {
    ferry_node node;
    void (*work)(void *context);
    void *context;
    bool is_long;
} job;

static ferry_pool shared_pool = {.thread_name = "ferry-worker"};

static void *run_worker(void *context) {
    ferry_pool *pool = context;
    ferry_lock();
    for (;;) {
        if (!pool->jobs.first &&
            ferry_wait(&pool->has_jobs, NULL, ferry_deadline_after(IDLE_NS)) != FERRY_OK &&
            !pool->jobs.first) {
            break;
        }
        if (pool->jobs.first) {
            job *next = FERRY_OWNER(ferry_list_pop(&pool->jobs), job, node);
            if (pool->jobs.first) {
                ferry_condition_signal(&pool->has_jobs);
            }
            pool->busy_count++;
            ferry_unlock();
            next->work(next->context);
            ferry_lock();
            pool->long_count -= next->is_long;
            free(next);
            pool->busy_count--;
        }
    }
    pool->thread_count--;
    ferry_unlock();
    return NULL;
}

static void on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    ferry_pool *pool = FERRY_OWNER(hook, ferry_pool, fork_hook);
    if (stage == FERRY_FORK_CHILD) {
        while (pool->jobs.first) {
            free(FERRY_OWNER(ferry_list_pop(&pool->jobs), job, node));
        }
        pool->thread_count = 0;
        pool->busy_count = 0;
        pool->long_count = 0;
    }
}

static ferry_status add_job(ferry_pool *pool, job *added, ferry_error *error) {
    if (!pool->fork_hook.run) {
        pool->max_threads = pool->max_threads ?: FERRY_MAX(ferry_core_count(), MIN_THREADS);
        pool->fork_hook.run = on_fork;
        ferry_fork_add_hook(&pool->fork_hook);
    }
    if (pool->jobs.count >= MAX_WAITING) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "%d pieces of work wait already",
                          MAX_WAITING);
    }
    if (pool->busy_count + pool->jobs.count >= pool->thread_count &&
        pool->thread_count < pool->max_threads + pool->long_count + added->is_long) {
        ferry_status status = ferry_thread_start(pool->thread_name, run_worker, pool, NULL, error);
        if (status == FERRY_OK) {
            pool->thread_count++;
        } else if (pool->thread_count == 0) {
            return status;
        }
    }
    pool->long_count += added->is_long;
    ferry_list_append(&pool->jobs, &added->node);
    ferry_condition_signal(&pool->has_jobs);
    return FERRY_OK;
}

static ferry_status submit(ferry_pool *pool, job model, ferry_error *error) {
    job *added = malloc(sizeof *added);
    if (!added) {
        return ferry_fail_memory(error, "a piece of work");
    }
    *added = model;
    ferry_lock();
    ferry_status status = add_job(pool, added, error);
    ferry_unlock();
    if (status != FERRY_OK) {
        free(added);
    }
    return status;
}

ferry_status ferry_pool_submit(ferry_pool *pool, void (*work)(void *context), void *context,
                               ferry_error *error) {
    return submit(pool, (job){.work = work, .context = context}, error);
}

ferry_status ferry_work_submit(void (*work)(void *context), void *context, ferry_error *error) {
    return ferry_pool_submit(&shared_pool, work, context, error);
}

ferry_status ferry_work_submit_long(void (*work)(void *context), void *context,
                                    ferry_error *error) {
    return submit(&shared_pool, (job){.work = work, .context = context, .is_long = true}, error);
}

// It outlives `ferry_work_share` while a helper has yet to find that it came too late.
typedef struct shared_work {
    void (*work)(void *context);
    void *context;
    atomic_size_t references;
    pthread_mutex_t mutex; // Guards the rest.
    pthread_cond_t has_left;
    size_t running_count;
    bool is_over;
} shared_work;

static void release_shared(shared_work *self) {
    if (atomic_fetch_sub_explicit(&self->references, 1, memory_order_acq_rel) == 1) {
        free(self);
    }
}

static void help(void *context) {
    shared_work *self = context;
    pthread_mutex_lock(&self->mutex);
    if (!self->is_over) {
        self->running_count++;
        pthread_mutex_unlock(&self->mutex);
        self->work(self->context);
        pthread_mutex_lock(&self->mutex);
        self->running_count--;
        pthread_cond_signal(&self->has_left);
    }
    pthread_mutex_unlock(&self->mutex);
    release_shared(self);
}

void ferry_work_share(void (*work)(void *context), void *context, size_t most_helpers) {
    // Under the lock, no helper could begin.
    size_t spare_cores = most_helpers > 0 && !ferry_lock_is_held() ? ferry_core_count() - 1 : 0;
    shared_work *self = spare_cores > 0 ? malloc(sizeof *self) : NULL;
    if (!self) {
        work(context);
        return;
    }
    size_t helper_count = FERRY_MIN(most_helpers, spare_cores);
    *self = (shared_work){.work = work,
                          .context = context,
                          .references = helper_count + 1,
                          .mutex = PTHREAD_MUTEX_INITIALIZER,
                          .has_left = PTHREAD_COND_INITIALIZER};
    for (size_t index = 0; index < helper_count; index++) {
        if (ferry_work_submit(help, self, NULL) != FERRY_OK) {
            atomic_fetch_sub_explicit(&self->references, 1, memory_order_relaxed);
        }
    }
    work(context);
    pthread_mutex_lock(&self->mutex);
    self->is_over = true;
    while (self->running_count > 0) {
        pthread_cond_wait(&self->has_left, &self->mutex);
    }
    pthread_mutex_unlock(&self->mutex);
    release_shared(self);
}
