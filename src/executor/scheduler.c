// Who runs jobs: whichever thread holds the lock runs continuations, and workers do the long work.
//
// A worker that ends one job goes on with what that made runnable, so a chain stays on one thread.
// There is a worker for each core. More are added, one at a time, while all are stuck in long work,
// so that slow values do not hold up the others.
#include "base/loop.h"
#include "base/workers.h"
#include "executor/job.h"

// Less than this costs less than handing it to another thread.
#define MAX_INLINE_BYTES (64 * FERRY_KIB)
// A backlog of such work may become ready at once. What is past this goes to workers after all.
#define MAX_DRAIN_BYTES FERRY_MIB
#define STALL_NS (10 * FERRY_MILLISECOND)

enum {
    MAX_EXTRA_WORKERS = 32
};

typedef struct worker {
    ferry_executor *executor;
    ferry_cancel *cancel;
} worker;

static void run_ready(ferry_executor *executor) {
    while (executor->ready.first) {
        ferry_job *job = ferry_job_at(ferry_list_pop(&executor->ready));
        job->next(job);
    }
}

void ferry_executor_drain(ferry_executor *executor) {
    if (executor->is_draining || ferry_executor_is_inherited(executor)) {
        return;
    }
    ferry_lock();
    executor->is_draining = true;
    executor->drained_bytes = 0;
    executor->holds++;
    run_ready(executor);
    // A watcher that ends may change what the others see.
    for (size_t count = 0; executor->watchers.first && executor->watchers.count != count;) {
        count = executor->watchers.count;
        ferry_jobs_resume(&executor->watchers);
        run_ready(executor);
    }
    ferry_node_unlink(&executor->drain_task.node);
    executor->is_draining = false;
    ferry_executor_drop_hold(executor);
    ferry_unlock();
}

void ferry_executor_drain_later(ferry_task *drain_task) {
    ferry_executor_drain(FERRY_OWNER(drain_task, ferry_executor, drain_task));
}

void ferry_job_resume(ferry_job *job) {
    ferry_node_unlink(&job->node);
    ferry_list_append(&job->executor->ready, &job->node);
    ferry_lock_defer(&job->executor->drain_task);
}

void ferry_jobs_resume(ferry_list *parked) {
    while (parked->first) {
        ferry_job_resume(ferry_job_at(parked->first));
    }
}

void ferry_job_park(ferry_job *job, ferry_list *list, ferry_continuation *next) {
    job->next = next;
    ferry_list_append(list, &job->node);
}

static void work_on(worker *self, ferry_job *job) {
    ferry_executor *executor = self->executor;
    executor->seeking_count--;
    executor->has_progressed = true;
    job->is_working = true;
    job->cancel = self->cancel;
    ferry_unlock();
    ferry_error cause;
    ferry_status status = job->work(job, &cause);
    ferry_lock();
    job->is_working = false;
    job->cancel = NULL;
    if (job->failure) {
        ferry_cancel_reset(self->cancel);
    } else if (status != FERRY_OK) {
        ferry_job_fail(job, &cause);
    }
    executor->seeking_count++;
    ferry_job_resume(job);
    ferry_executor_drain(executor);
}

// The next op of a pipeline is often microseconds away, and waking a thread for it costs more than
// the op. So the last worker spins for a moment.
static bool await_more(ferry_executor *executor) {
    if (executor->seeking_count > 1 || executor->is_closed ||
        !ferry_spinner_begin(&executor->spinner)) {
        return false;
    }
    atomic_store_explicit(&executor->has_news, false, memory_order_relaxed);
    ferry_unlock();
    int64_t until_ns = ferry_deadline_after(FERRY_SPIN_NS);
    while (!atomic_load_explicit(&executor->has_news, memory_order_relaxed) &&
           ferry_now_ns() < until_ns) {
        ferry_cpu_relax();
    }
    ferry_lock();
    bool has_work = executor->runnable.first;
    (has_work ? ferry_spinner_note_hit : ferry_spinner_note_miss)(&executor->spinner);
    return has_work;
}

static void run_worker(void *context) {
    worker *self = context;
    ferry_executor *executor = self->executor;
    ferry_lock();
    while (executor->runnable.first || await_more(executor)) {
        work_on(self, ferry_job_at(ferry_list_pop(&executor->runnable)));
    }
    executor->seeking_count--;
    if (executor->is_closed && executor->worker_count == 1) {
        ferry_executor_retire(executor);
    }
    if (--executor->worker_count == 0) {
        ferry_timer_stop(&executor->stall_timer);
        ferry_condition_broadcast(&executor->has_no_workers);
    }
    ferry_executor_drop_hold(executor);
    ferry_cancel_destroy(self->cancel);
    free(self);
    ferry_unlock();
}

static ferry_status add_worker(ferry_executor *executor, ferry_error *error) {
    worker *added = malloc(sizeof *added);
    ferry_cancel *cancel = ferry_cancel_create();
    ferry_status status = added && cancel ? FERRY_OK : ferry_fail_memory(error, "a worker");
    if (status == FERRY_OK) {
        *added = (worker){.executor = executor, .cancel = cancel};
        status = ferry_work_submit_long(run_worker, added, error);
    }
    if (status != FERRY_OK) {
        ferry_cancel_destroy(cancel);
        free(added);
        return status;
    }
    executor->worker_count++;
    executor->seeking_count++;
    executor->holds++;
    return FERRY_OK;
}

static void watch_for_stall(ferry_executor *executor);

static void on_stall_timer(ferry_timer *timer) {
    ferry_executor *executor = FERRY_OWNER(timer, ferry_executor, stall_timer);
    if (ferry_executor_is_inherited(executor) ||
        executor->runnable.count <= executor->seeking_count) {
        return;
    }
    if (!executor->has_progressed &&
        executor->worker_count < ferry_core_count() + MAX_EXTRA_WORKERS) {
        add_worker(executor, NULL);
    }
    watch_for_stall(executor);
}

static void watch_for_stall(ferry_executor *executor) {
    if (!ferry_timer_is_running(&executor->stall_timer) && ferry_loop_start(NULL) == FERRY_OK) {
        executor->has_progressed = false;
        ferry_timer_start(&executor->stall_timer, ferry_deadline_after(STALL_NS), on_stall_timer);
    }
}

// Makes sure that one more runnable job will get a worker.
static ferry_status staff(ferry_executor *executor, ferry_error *error) {
    if (executor->runnable.count < executor->seeking_count) {
        return FERRY_OK;
    }
    if (executor->worker_count < ferry_core_count()) {
        ferry_status status = add_worker(executor, error);
        if (status == FERRY_OK || executor->worker_count == 0) {
            return status;
        }
    }
    watch_for_stall(executor);
    return FERRY_OK;
}

void ferry_job_work(ferry_job *job, size_t cost_bytes, ferry_work *work, ferry_continuation *next) {
    job->work = work;
    job->next = next;
    bool is_long = cost_bytes > MAX_INLINE_BYTES || job->executor->drained_bytes > MAX_DRAIN_BYTES;
    job->executor->drained_bytes += is_long ? 0 : cost_bytes + sizeof *job;
    ferry_error cause;
    if (!job->failure && (is_long ? staff(job->executor, &cause) : work(job, &cause)) != FERRY_OK) {
        ferry_job_fail(job, &cause);
    }
    if (is_long && !job->failure) {
        ferry_list_append(&job->executor->runnable, &job->node);
        atomic_store_explicit(&job->executor->has_news, true, memory_order_relaxed);
    } else {
        next(job);
    }
}

void ferry_job_copy(ferry_job *job, size_t size_bytes, ferry_work *work, ferry_continuation *next) {
    ferry_error cause;
    if (ferry_executor_charge(job->executor, size_bytes, &cause) == FERRY_OK) {
        job->copied_bytes = size_bytes;
    } else {
        ferry_job_fail(job, &cause);
    }
    ferry_job_work(job, size_bytes, work, next);
}
