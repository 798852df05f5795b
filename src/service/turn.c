// Whose turn it is at a service. Functions here expect the library's lock unless they take it.
#include "service/turn.h"

#include "base/loop.h"
#include "call/call.h"
#include "rpc/server/method.h"
#include "value/codec.h"

// A place in the queue. A thread's is on its stack, and a call's is allocated and retains the call.
typedef struct ticket {
    ferry_node node;
    ferry_condition is_due; // For a thread.
    ferry_call *call;
    const ferry_binding *binding;
    ferry_service_job job;
} ticket;

static ticket *first_ticket(const ferry_service *service) {
    return service->tickets.first ? FERRY_OWNER(service->tickets.first, ticket, node) : NULL;
}

static bool is_free(const ferry_service *service) {
    return !service->is_busy && !service->tickets.first && !service->returns.first;
}

static ferry_status plan(ferry_service *service, const ferry_service_operation *operation,
                         ferry_service_job *job, ferry_error *error) {
    job->cost_bytes = 0;
    job->awaited = NULL;
    job->side = FERRY_SIDE_NONE;
    return operation->plan ? operation->plan(service, job, error) : FERRY_OK;
}

// With or without the lock.
static ferry_status run(ferry_service *service, const ferry_service_operation *operation,
                        ferry_service_job *job, ferry_error *error) {
    ferry_status status = operation->run(service, job, error);
    return status == FERRY_OK && !job->result ? ferry_fail_memory(error, "a result") : status;
}

// Fails the call if it returns NULL.
static ticket *create_ticket(const ferry_binding *binding, ferry_call *call,
                             const ferry_service_job *job) {
    ticket *made = malloc(sizeof *made);
    if (!made) {
        ferry_error cause;
        ferry_fail_memory(&cause, "a waiting call");
        ferry_call_fail(call, &cause, NULL);
        return NULL;
    }
    *made = (ticket){.call = ferry_call_retain(call), .binding = binding, .job = *job};
    return made;
}

static void destroy_ticket(ticket *used) {
    ferry_call_release(used->call);
    free(used);
}

static void begin_wait(ferry_wait_meter *meter) {
    if (meter->count++ == 0) {
        meter->since_ns = ferry_now_ns();
    }
}

static void end_wait(ferry_wait_meter *meter) {
    if (--meter->count == 0) {
        meter->waited_ns += ferry_now_ns() - meter->since_ns;
    }
}

static void stop_waiting(ticket *self) {
    end_wait(&self->binding->service->waits[self->job.side]);
    self->call->stats->kept_bytes -= self->job.kept_bytes;
    ferry_node_unlink(&self->node);
}

static void drop_waiting(void *context, ferry_call *call) {
    stop_waiting(context);
    destroy_ticket(context);
}

// A call that waits gives its credit back, so that its client can still make the call that ends the
// wait. Its arguments count against its method instead. Each client may always have one waiting.
static ferry_status admit_waiter(const ferry_service *service, const ferry_call *call,
                                 ferry_service_job *job, ferry_error *error) {
    const ferry_method *method = FERRY_OWNER(call->stats, ferry_method, stats);
    if (method->stats.kept_bytes > method->item_limits.budget_bytes) {
        FERRY_LIST_EACH (node, &service->waiting) {
            const ferry_call *other = FERRY_OWNER(node, ticket, node)->call;
            if (other->peer == call->peer && other->stats == call->stats) {
                return ferry_fail(
                    error, FERRY_RESOURCE_EXHAUSTED,
                    "the calls of \"%s\" that wait for %s fill the server's budget of %" PRIu64
                    " bytes; wait for this client's earlier ones, or raise %s",
                    method->name, job->awaited, method->item_limits.budget_bytes,
                    ferry_option("max_buffered_bytes"));
            }
        }
    }
    ferry_extent extent;
    FERRY_TRY(ferry_value_measure(call->args, &extent, error));
    job->kept_bytes = extent.size_bytes;
    return FERRY_OK;
}

static void park(const ferry_binding *binding, ferry_call *call, ferry_service_job *job) {
    ferry_error cause;
    if (!job->was_woken && admit_waiter(binding->service, call, job, &cause) != FERRY_OK) {
        ferry_call_fail(call, &cause, NULL);
        return;
    }
    ticket *made = create_ticket(binding, call, job);
    if (made && ferry_call_on_cancel(call, drop_waiting, made)) {
        ferry_list_append(&binding->service->waiting, &made->node);
        begin_wait(&binding->service->waits[job->side]);
        call->stats->kept_bytes += job->kept_bytes;
        ferry_wait_list_park_idle(binding->service->parked, call);
    } else if (made) {
        destroy_ticket(made);
    }
}

// A call that waits has had its turn, so it came before all that have not.
void ferry_service_wake_waiters(ferry_service *service) {
    service->change_count++;
    ferry_condition_broadcast(&service->changed);
    while (service->waiting.last) {
        ticket *woken = FERRY_OWNER(service->waiting.last, ticket, node);
        woken->job.was_woken = true;
        stop_waiting(woken);
        ferry_list_prepend(&service->tickets, &woken->node);
        ferry_call_on_cancel(woken->call, NULL, NULL);
        ferry_wait_list_park(service->parked, woken->call);
    }
}

// After a job's run. `call` is NULL for a thread's.
static void finish(ferry_service *service, ferry_service_job *job, ferry_call *call) {
    ferry_delivery_open(job, call);
    if (service->reported && job->cost_bytes > FERRY_MAX_SMALL_COST_BYTES) {
        ferry_service_renew_report(service);
    }
    if (job->wakes_waiters) {
        ferry_service_wake_waiters(service);
    }
}

// With or without the lock.
static void answer(ferry_call *call, ferry_status status, ferry_service_job *job,
                   const ferry_error *cause) {
    if (status == FERRY_OK) {
        ferry_call_reply(call, job->result);
    } else {
        ferry_call_fail(call, cause, NULL);
    }
    ferry_value_release(job->result);
}

// A worker has the turn. It passes that on before it replies, so large replies go out side by side.
static void work(void *context) {
    ticket *self = context;
    ferry_service *service = self->binding->service;
    ferry_error cause;
    ferry_status status = ferry_call_is_complete(self->call)
                              ? ferry_fail(&cause, FERRY_CANCELLED, "nobody waits for the call")
                              : run(service, self->binding->operation, &self->job, &cause);
    ferry_lock();
    service->is_busy = false;
    finish(service, &self->job, self->call);
    ferry_service_advance(service);
    ferry_unlock();
    answer(self->call, status, &self->job, &cause);
    destroy_ticket(self);
    ferry_service_release(service);
}

static void hand_over(const ferry_binding *binding, ferry_call *call,
                      const ferry_service_job *job) {
    ticket *made = create_ticket(binding, call, job);
    ferry_error cause;
    if (made && ferry_work_submit(work, made, &cause) == FERRY_OK) {
        // The worker begins by taking the lock.
        atomic_fetch_add_explicit(&binding->service->references, 1, memory_order_relaxed);
        binding->service->is_busy = true;
    } else if (made) {
        ferry_call_fail(call, &cause, NULL);
        destroy_ticket(made);
    }
}

// It is the call's turn.
static void start(const ferry_binding *binding, ferry_call *call, ferry_service_job *job) {
    ferry_service *service = binding->service;
    ferry_error cause;
    if (plan(service, binding->operation, job, &cause) != FERRY_OK) {
        ferry_call_fail(call, &cause, NULL);
    } else if (job->awaited) {
        park(binding, call, job);
    } else if (job->cost_bytes > FERRY_MAX_SMALL_COST_BYTES) {
        hand_over(binding, call, job);
    } else {
        ferry_status status = run(service, binding->operation, job, &cause);
        finish(service, job, call);
        answer(call, status, job, &cause);
    }
}

void ferry_service_queue_return(ferry_delivery *delivery) {
    ferry_list_append(&delivery->service->returns, &delivery->in_returns);
}

// With the turn, which it gives up, and with or without the lock.
static void put_back(ferry_delivery *delivery) {
    ferry_service *service = delivery->service;
    service->type->put_back(service, delivery->contents);
    ferry_lock();
    ferry_node_unlink(&delivery->node);
    service->is_busy = false;
    ferry_service_wake_waiters(service);
    ferry_unlock();
    ferry_delivery_destroy(delivery);
}

static void work_on_return(void *context) {
    ferry_service *service = ((ferry_delivery *)context)->service;
    ferry_lock(); // Whoever handed it over has then added the reference.
    ferry_unlock();
    put_back(context);
    ferry_lock();
    ferry_service_advance(service);
    ferry_unlock();
    ferry_service_release(service);
}

// A large one runs under the lock too if no worker can have it, since it must not fail.
static void start_returns(ferry_service *service) {
    while (!service->is_busy && service->returns.first) {
        ferry_delivery *delivery =
            FERRY_OWNER(ferry_list_pop(&service->returns), ferry_delivery, in_returns);
        service->is_busy = true;
        if (delivery->cost_bytes > FERRY_MAX_SMALL_COST_BYTES &&
            ferry_work_submit(work_on_return, delivery, NULL) == FERRY_OK) {
            atomic_fetch_add_explicit(&service->references, 1, memory_order_relaxed);
        } else {
            put_back(delivery);
        }
    }
}

void ferry_service_advance(ferry_service *service) {
    start_returns(service);
    for (ticket *next; !service->is_busy && (next = first_ticket(service));) {
        if (next->is_due.waiters.first) {
            ferry_condition_signal(&next->is_due);
            return;
        }
        ferry_node_unlink(&next->node);
        // A thread that is away for the interrupt check loses its place. The check can run a
        // program's signal handler, which may take long or want this very object.
        if (!next->call) {
            continue;
        }
        if (!ferry_call_is_complete(next->call)) {
            start(next->binding, next->call, &next->job);
        }
        destroy_ticket(next);
        start_returns(service);
    }
}

static bool can_take(const ferry_service_operation *operation, size_t argument_count) {
    size_t most = 0;
    while (operation->parameters && operation->parameters[most]) {
        most++;
    }
    return argument_count >= operation->required_count && argument_count <= most;
}

void ferry_service_serve(void *context, ferry_call *call) {
    const ferry_binding *binding = context;
    const ferry_service_operation *operation = binding->operation;
    size_t count = ferry_value_count(ferry_call_args(call));
    ferry_service_job job = {.args = {count, ferry_call_args(call)->items}, .is_remote = true};
    if (!can_take(operation, count)) {
        ferry_error cause;
        ferry_fail(&cause, FERRY_INVALID_ARGUMENT, "%s cannot take %zu arguments: %s",
                   operation->name, count, operation->doc);
        ferry_call_fail(call, &cause, NULL);
    } else if (is_free(binding->service)) {
        start(binding, call, &job);
    } else {
        ticket *made = create_ticket(binding, call, &job);
        if (made) {
            ferry_list_append(&binding->service->tickets, &made->node);
        }
    }
    ferry_service_advance(binding->service);
}

// On FERRY_OK the turn is the caller's for as long as it keeps the lock. `ferry_service_advance`
// follows.
FERRY_LETS_GO static ferry_status await_turn(ferry_service *service, int64_t deadline_ns,
                                             ferry_error *error) {
    if (is_free(service)) {
        return FERRY_OK;
    }
    ticket mine = {0};
    ferry_status status = FERRY_OK;
    while (status == FERRY_OK && (service->is_busy || first_ticket(service) != &mine)) {
        if (!mine.node.list) {
            ferry_service_advance(service);
            if (is_free(service)) {
                break;
            }
            ferry_list_append(&service->tickets, &mine.node);
        }
        status = ferry_wait(&mine.is_due, NULL, deadline_ns);
    }
    ferry_node_unlink(&mine.node);
    return status == FERRY_OK ? status : ferry_fail_wait(error, status, "earlier operations");
}

FERRY_LETS_GO static ferry_status await_change(ferry_service *service, ferry_service_job *job,
                                               int64_t deadline_ns, ferry_error *error) {
    uint64_t seen_count = service->change_count;
    begin_wait(&service->waits[job->side]);
    ferry_service_advance(service);
    // The change may come with a client's call, which this thread then reads itself.
    ferry_source *source = ferry_loop_is_running() ? ferry_loop_source() : NULL;
    if (source) {
        ferry_loop_arrive(false);
    }
    ferry_status status = FERRY_OK;
    while (status == FERRY_OK && service->change_count == seen_count) {
        status = ferry_wait(&service->changed, source, deadline_ns);
    }
    if (source) {
        ferry_loop_leave(&service->changed);
    }
    end_wait(&service->waits[job->side]);
    job->was_woken = true;
    return status == FERRY_OK ? status : ferry_fail_wait(error, status, job->awaited);
}

ferry_status ferry_service_run(ferry_service *service, const ferry_service_operation *operation,
                               ferry_service_job *job, int64_t deadline_ns, ferry_error *error) {
    ferry_lock();
    ferry_status status;
    do {
        status = await_turn(service, deadline_ns, error) ?: plan(service, operation, job, error);
    } while (status == FERRY_OK && job->awaited &&
             (status = await_change(service, job, deadline_ns, error)) == FERRY_OK);
    if (status == FERRY_OK) {
        service->is_busy = true;
        bool was_suspended = job->cost_bytes > FERRY_MAX_SMALL_COST_BYTES && ferry_lock_suspend();
        status = run(service, operation, job, error);
        ferry_lock_resume(was_suspended);
        service->is_busy = false;
        finish(service, job, NULL);
    }
    ferry_service_advance(service);
    ferry_unlock();
    return status;
}

// The child has none of the threads that had the turn or waited for it. Calls stay queued until
// their servers have closed, since dropping one would answer the parent's client.
void ferry_service_on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    ferry_service *service = FERRY_OWNER(hook, ferry_service, fork_hook);
    // Before any server closes, which would give its clients' deliveries back.
    while (stage == FERRY_FORK_CHILD_MEMORY && service->deliveries.first) {
        ferry_node *node = ferry_list_pop(&service->deliveries);
        ferry_node_unlink(&FERRY_OWNER(node, ferry_delivery, node)->in_returns);
    }
    if (stage != FERRY_FORK_CHILD) {
        return;
    }
    service->is_busy = false;
    for (size_t side = 0; side < FERRY_SIDE_COUNT; side++) {
        service->waits[side].count = 0;
    }
    FERRY_LIST_EACH (node, &service->waiting) {
        service->waits[FERRY_OWNER(node, ticket, node)->job.side].count++;
    }
    for (size_t left = service->tickets.count; left > 0; left--) {
        ticket *next = FERRY_OWNER(ferry_list_pop(&service->tickets), ticket, node);
        if (next->call) {
            ferry_list_append(&service->tickets, &next->node);
        }
    }
}

void ferry_service_close(ferry_service *service) {
    ferry_node_unlink(&service->fork_hook.node);
    ferry_wait_list_destroy(service->parked); // Its cancels drop the waiting tickets.
    while (service->tickets.first) {
        destroy_ticket(FERRY_OWNER(ferry_list_pop(&service->tickets), ticket, node));
    }
}
