// Who runs jobs: whichever thread holds the lock runs continuations, and workers do the long work.
//
// A worker that ends one job goes on with what that made runnable, so a chain stays on one thread.
// There is a worker for each core. More are added, one at a time, while all are stuck in long work,
// so that slow values do not hold up the others.
//
// Results can be made faster than updates use them up. So an update goes before the jobs that
// arrived after it, and once a session's results crowd the executor, its further ones are deferred.
// Those run oldest first, and while the crowding lasts only when no worker runs anything else of
// that session. Such a worker looks at them when it is done. A result that a get waits for is
// exempt.
#include "base/loop.h"
#include "base/workers.h"
#include "compute/executor/backlog.h"
#include "compute/executor/operations.h"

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

FERRY_PINNED static void run_ready(ferry_executor *executor) {
    while (executor->ready.first) {
        ferry_job *job = ferry_job_at(ferry_list_pop(&executor->ready));
        job->next(job);
    }
}

void ferry_executor_drain(ferry_executor *executor) {
    if (executor->is_draining || ferry_executor_is_inherited(executor)) {
        return;
    }
    ferry_lock_pin();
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
    ferry_lock_unpin();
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

FERRY_LETS_GO static void work_on(worker *self, ferry_job *job) {
    ferry_executor *executor = self->executor;
    executor->seeking_count--;
    executor->has_progressed = true;
    job->is_working = true;
    job->cancel = self->cancel;
    job->workspace->working_count++;
    ferry_unlock();
    ferry_error cause;
    ferry_status status = job->work(job, &cause);
    ferry_lock();
    job->workspace->working_count--;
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
FERRY_LETS_GO static bool await_more(ferry_executor *executor) {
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

// Before the first job that arrived later. That is usually at one of the ends.
static void insert_by_arrival(ferry_list *jobs, ferry_job *job) {
    ferry_node *previous = jobs->last;
    if (previous && ferry_job_at(previous)->serial > job->serial) {
        ferry_node *later = jobs->first;
        while (ferry_job_at(later)->serial < job->serial) {
            later = later->next;
        }
        previous = later->previous;
    }
    ferry_list_insert(jobs, previous, &job->node);
}

static bool may_defer(const ferry_job *job) {
    return job->cell && job->cell->get_count == 0;
}

static void defer(ferry_job *job) {
    ferry_node_unlink(&job->node);
    insert_by_arrival(&job->workspace->deferred, job);
    job->executor->has_deferred = true;
}

static void defer_results(const ferry_workspace *workspace) {
    for (ferry_node *next = workspace->executor->runnable.first; next;) {
        ferry_job *job = ferry_job_at(next);
        next = next->next;
        if (job->workspace == workspace && may_defer(job)) {
            defer(job);
        }
    }
}

static ferry_job *first_of(const ferry_list *jobs) {
    return jobs->first ? ferry_job_at(jobs->first) : NULL;
}

// The oldest deferred job that may go on, or NULL.
static ferry_job *find_deferred(ferry_executor *executor) {
    ferry_job *oldest = NULL;
    ferry_node *node = executor->has_deferred ? executor->workspaces.first : NULL;
    executor->has_deferred = false;
    for (; node; node = node->next) {
        const ferry_workspace *workspace = FERRY_OWNER(node, ferry_workspace, node);
        ferry_job *job = first_of(&workspace->deferred);
        executor->has_deferred |= job != NULL;
        if (job && (!oldest || job->serial < oldest->serial) &&
            (workspace->working_count == 0 || !ferry_backlog_crowds(workspace))) {
            oldest = job;
        }
    }
    return oldest;
}

static void watch_for_stall(ferry_executor *executor);

// The older of that and the first runnable job, or NULL.
static ferry_job *take_next(ferry_executor *executor) {
    ferry_job *next;
    while ((next = first_of(&executor->runnable)) && may_defer(next) &&
           ferry_backlog_crowds(next->workspace)) {
        defer_results(next->workspace);
    }
    ferry_job *deferred = find_deferred(executor);
    if (executor->has_deferred) {
        watch_for_stall(executor);
    }
    next = deferred && (!next || deferred->serial < next->serial) ? deferred : next;
    if (next) {
        ferry_node_unlink(&next->node);
    }
    return next;
}

static void run_worker(void *context) {
    worker *self = context;
    ferry_executor *executor = self->executor;
    ferry_lock();
    for (ferry_job *job; (job = take_next(executor)) || await_more(executor);) {
        if (job) {
            work_on(self, job);
        }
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

static void on_stall_timer(ferry_timer *timer) {
    ferry_executor *executor = FERRY_OWNER(timer, ferry_executor, stall_timer);
    if (ferry_executor_is_inherited(executor)) {
        return;
    }
    bool has_work = find_deferred(executor) || executor->runnable.count > executor->seeking_count;
    if (!has_work && !executor->has_deferred) {
        return;
    }
    if (has_work && !executor->has_progressed &&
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

static void make_runnable(ferry_job *job) {
    if (job->operation->is_update) {
        insert_by_arrival(&job->executor->runnable, job);
    } else if (job->workspace->deferred.first && may_defer(job)) {
        defer(job);
    } else {
        ferry_list_append(&job->executor->runnable, &job->node);
    }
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
        make_runnable(job);
        atomic_store_explicit(&job->executor->has_news, true, memory_order_relaxed);
    } else {
        next(job);
    }
}

void ferry_cell_note_get(ferry_cell *cell) {
    cell->get_count++;
    ferry_job *job = cell->job;
    if (job && job->node.list == &job->workspace->deferred) {
        ferry_node_unlink(&job->node);
        staff(job->executor, NULL); // It cannot fail, since deferred jobs have a worker.
        ferry_list_append(&job->executor->runnable, &job->node);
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
