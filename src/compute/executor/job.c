// A job from its start to its end.
#include "compute/executor/backlog.h"
#include "compute/executor/operations.h"
#include "compute/executor/program/program.h"

void ferry_job_fail(ferry_job *job, const ferry_error *cause) {
    if (!job->failure) {
        job->failure = ferry_failure_create(cause, NULL);
    }
}

void ferry_job_return(ferry_job *job, ferry_value *output) {
    if (!output && !job->failure) {
        ferry_job_fail(job, FERRY_CAUSE(FERRY_RESOURCE_EXHAUSTED, "no memory for a result"));
    }
    job->executor->used_bytes -= job->copied_bytes;
    job->copied_bytes = 0;
    job->output = output;
    job->next = job->on_return;
    ferry_job_resume(job);
}

void ferry_job_raise(ferry_job *job, const ferry_error *cause) {
    ferry_job_fail(job, cause);
    ferry_job_return(job, job->output);
}

void ferry_job_return_status(ferry_job *job, ferry_status status, const ferry_error *cause) {
    if (status != FERRY_OK) {
        ferry_job_fail(job, cause);
    }
    ferry_job_return(job, ferry_none_create());
}

void ferry_job_return_output(ferry_job *job) {
    ferry_job_return(job, job->output);
}

static ferry_status own_output(ferry_job *job, ferry_error *error) {
    ferry_value *owned = ferry_value_own(job->output);
    ferry_value_release(job->output);
    job->output = owned;
    return FERRY_OK;
}

void ferry_job_return_received(ferry_job *job) {
    ferry_job_work(job, ferry_value_weight(job->output), own_output, ferry_job_return_output);
}

// One input or turn fewer to wait for.
static void unblock(ferry_job *job) {
    if (--job->blocker_count == 0 && !job->failure) {
        ferry_job_resume(job);
    }
}

// Somebody gave up waiting for the call before it had changed anything, and so does not count on
// its effects. It must not take items any more.
static bool is_abandoned_dequeue(const ferry_job *job) {
    if (!job->is_given_up || job->has_had_effect) {
        return false;
    }
    bool dequeues = false;
    for (size_t index = 0; index < job->use_count; index++) {
        dequeues |= job->uses[index].dequeues;
    }
    return dequeues;
}

void ferry_job_stop_if_unwanted(ferry_job *job) {
    static ferry_failure unwanted = {
        .references = 1,
        .error = {.code = FERRY_CANCELLED, .message = "nobody can use the result any more"},
    };
    if (!job->cell && (!job->has_effects || is_abandoned_dequeue(job))) {
        ferry_job_abort_with(job, &unwanted);
    }
}

void ferry_job_review_effects(ferry_job *job) {
    // Only a call can have a computation as its first operand and effects.
    if (job->has_effects && !job->failure && job->operands->items[0]->kind == FERRY_KIND_HANDLE) {
        const ferry_cell *function = job->inputs[0].cell;
        if (function && function->program && !function->program->has_effects) {
            job->has_effects = false;
            ferry_job_stop_if_unwanted(job);
        }
    }
}

static void leave_lines(ferry_job *job) {
    for (size_t index = 0; index < job->use_count; index++) {
        ferry_node *node = &job->uses[index].in_line;
        ferry_node *successor = node->list && !node->previous ? node->next : NULL;
        ferry_node_unlink(node);
        if (successor) {
            unblock(FERRY_OWNER(successor, ferry_use, in_line)->job);
        }
    }
}

static void release_inputs(ferry_job *job) {
    while (job->input_count > 0) {
        ferry_input *input = &job->inputs[--job->input_count];
        if (input->cell) {
            if (input->cell->job) {
                input->cell->job->is_given_up |= job->is_given_up;
            }
            ferry_node_unlink(&input->in_cell);
            ferry_cell_release(input->cell);
        }
    }
}

// Moves the job's output into its cell, or fails the job.
static void keep_output(ferry_job *job, ferry_cell *cell) {
    ferry_error cause;
    size_t size_bytes = 0;
    ferry_status status = ferry_value_weigh(job->output, &size_bytes, &cause);
    // The items had room in their queues, and the output usually shares their tensors.
    size_t taken_bytes = ferry_items_move(&job->taken, &cell->taken);
    size_bytes = cell->loan ? 0 : FERRY_MAX(size_bytes, taken_bytes);
    if (status == FERRY_OK) {
        status = ferry_executor_charge(job->executor, size_bytes - taken_bytes, &cause);
    }
    if (status != FERRY_OK) {
        ferry_items_give_back(&cell->taken);
        ferry_job_fail(job, &cause);
        return;
    }
    job->executor->used_bytes += taken_bytes;
    if (cell->backlog_of) {
        ferry_backlog_add(cell->backlog_of, size_bytes);
    }
    cell->is_item = job->operation == &ferry_operations[FERRY_OPERATION_DEQUEUE];
    cell->size_bytes += size_bytes;
    cell->value = job->output;
    job->output = NULL;
    if (job->operation->passes_on) {
        cell->program = job->program;
        job->program = NULL;
    }
}

static void settle_cell(ferry_job *job, ferry_cell *cell) {
    cell->job = NULL;
    cell->failure = ferry_failure_retain(job->failure);
    while (cell->dependents.first) {
        ferry_job *dependent =
            FERRY_OWNER(ferry_list_pop(&cell->dependents), ferry_input, in_cell)->job;
        if (cell->failure) {
            ferry_job_abort_with(dependent, cell->failure);
        } else {
            ferry_job_review_effects(dependent);
            unblock(dependent);
        }
    }
}

void ferry_local_waiter_answer(ferry_local_waiter *waiter, ferry_value *value,
                               ferry_failure *failure) {
    waiter->value = value;
    waiter->failure = failure;
    waiter->job = NULL;
    ferry_condition_signal(&waiter->answered);
    if (waiter->on_answer) {
        ferry_lock_pin();
        waiter->on_answer(waiter);
        ferry_lock_unpin();
    }
}

// Whether the answer goes to another executor, where nobody may ever read it.
static bool is_transfer(const ferry_job *job) {
    return job->operation == &ferry_claim_operation ||
           (job->operation == &ferry_operations[FERRY_OPERATION_GET] && job->waiter &&
            job->waiter->on_answer);
}

static void answer(ferry_job *job) {
    ferry_failure *failure = job->failure;
    if (failure && (job->call || job->waiter)) {
        if (is_transfer(job) && (failure->in_unreported.list || failure->is_logged_if_unread)) {
            ferry_warn_unless_repeated(
                "an update or a call of a method failed, and its error went to another task",
                failure->error.message);
        }
        ferry_failure_set_reported(failure);
    }
    if (job->call && failure) {
        ferry_call_fail(job->call, &failure->error, failure->details);
    } else if (job->call) {
        ferry_call_reply(job->call, job->output ?: ferry_none_create());
    } else if (job->waiter) {
        ferry_local_waiter *waiter = job->waiter;
        job->waiter = NULL;
        ferry_local_waiter_answer(waiter, failure ? NULL : ferry_value_retain(job->output),
                                  ferry_failure_retain(failure));
    }
}

// Lets everybody who waits for the job know how it went. A failed job may still be working.
static void publish(ferry_job *job) {
    if (job->is_published) {
        return;
    }
    job->is_published = true;
    ferry_timer_stop(&job->expiry);
    ferry_job_discharge(job);
    if (job->cell && !job->failure) {
        keep_output(job, job->cell);
    }
    ferry_items_give_back(&job->taken);
    if (!job->operation->is_untraced) {
        ferry_workspace_trace(job->workspace, job->operation->name,
                              ferry_string_get(job->detail, NULL), job->id,
                              job->failure ? job->failure->error.code : FERRY_OK, job->arrived_ns);
    }
    if (job->failure && job->operation->outlet == FERRY_OUTLET_RESOURCE) {
        job->resource->failure = ferry_failure_retain(job->failure);
    } else if (job->failure) {
        ferry_variable_note_failure(job);
    }
    leave_lines(job);
    if (job->cell) {
        settle_cell(job, job->cell);
        job->cell = NULL;
    }
    answer(job);
}

void ferry_job_abort_with(ferry_job *job, ferry_failure *failure) {
    if (job->failure || job->is_published || ferry_executor_is_inherited(job->executor)) {
        return;
    }
    job->failure = ferry_failure_retain(failure);
    if (job->is_working) {
        // Only jobs that have not started depend on others, so this recurses one level deep.
        ferry_lock_pin();
        ferry_cancel_request(job->cancel);
        publish(job);
        ferry_lock_unpin();
    } else {
        ferry_job_resume(job);
    }
}

void ferry_job_abort(ferry_job *job, const ferry_error *cause) {
    ferry_failure *failure = ferry_failure_create(cause, NULL);
    ferry_job_abort_with(job, failure);
    ferry_failure_release(failure);
}

void ferry_job_end(ferry_job *job) {
    publish(job);
    release_inputs(job);
    for (size_t index = 0; index < job->use_count; index++) {
        ferry_resource_release(job->uses[index].resource);
    }
    free(job->uses);
    ferry_resource_release(job->resource);
    ferry_program_release(job->program);
    ferry_value_release(job->operands);
    ferry_value_release(job->detail);
    ferry_value_release(job->input);
    ferry_value_release(job->output);
    ferry_failure_release(job->failure);
    ferry_call_release(job->call);
    ferry_node_unlink(&job->node);
    ferry_node_unlink(&job->in_workspace);
    ferry_workspace_release(job->workspace);
    free(job);
}

static ferry_value *substitute(const ferry_value *leaf, const void *context) {
    const ferry_input **cursor = (const ferry_input **)context;
    const ferry_cell *cell = leaf->kind == FERRY_KIND_HANDLE ? (*cursor)++->cell : NULL;
    return ferry_value_retain(cell ? cell->value : leaf);
}

static ferry_status resolve(ferry_job *job, ferry_error *error) {
    // The ref of a variable or queue that is the operation's target stays as it is.
    if (job->input_count == 0 || (job->input_count == 1 && !job->inputs[0].cell)) {
        return FERRY_OK;
    }
    // A first operand that is a ref may have been prepared as a computation already.
    ferry_cell *first = job->inputs[0].cell;
    bool is_about_a_ref = job->operands->items[0]->kind == FERRY_KIND_HANDLE && first;
    if (is_about_a_ref) {
        job->program = ferry_program_retain(first->program);
    }
    const ferry_input *cursor = job->inputs;
    ferry_value *resolved = ferry_value_map(job->operands, substitute, (const void *)&cursor);
    ferry_value_release(job->operands);
    job->operands = resolved;
    // A select must not walk its container, or taking each item of it would take quadratic time.
    if (resolved && is_about_a_ref && job->operation == &ferry_operations[FERRY_OPERATION_SELECT]) {
        job->operand = ferry_select_item(first->value, resolved->items[1], &first->keys);
        return FERRY_OK;
    }
    // Refs share their values, so a small message can stand for a nest too large to walk.
    size_t size_bytes;
    return resolved ? ferry_value_weigh(resolved, &size_bytes, error)
                    : ferry_fail_memory(error, "an operation's operands");
}

// A get counts itself on arrival, and a describe gives nobody the elements.
static void use_up_items(ferry_job *job) {
    if (job->operation->outlet == FERRY_OUTLET_ANSWER ||
        job->operation == &ferry_operations[FERRY_OPERATION_DESCRIBE]) {
        return;
    }
    for (size_t index = 0; index < job->input_count; index++) {
        if (job->inputs[index].cell) {
            ferry_items_drop(&job->inputs[index].cell->taken);
        }
    }
}

static void start(ferry_job *job) {
    ferry_error cause;
    if (!job->failure && resolve(job, &cause) != FERRY_OK) {
        ferry_job_fail(job, &cause);
    }
    if (job->failure) {
        ferry_job_end(job);
        return;
    }
    use_up_items(job);
    release_inputs(job);
    if (job->operation->turns == FERRY_TURNS_PASSING) {
        leave_lines(job);
    }
    job->operation->start(job);
}

static ferry_status own_operands(ferry_job *job, ferry_error *error) {
    ferry_value *owned = ferry_value_own(job->operands);
    ferry_value_release(job->operands);
    job->operands = owned;
    return owned ? FERRY_OK : ferry_fail_memory(error, "an operation's operands");
}

void ferry_job_begin(ferry_job *job) {
    if (job->shared_bytes > 0 && !job->operation->reads_shared) {
        ferry_job_work(job, job->shared_bytes, own_operands, start);
    } else {
        start(job);
    }
}
