#include "compute/executor/ending.h"

#include "base/loop.h"
#include "compute/executor/operations.h"
#include "compute/executor/program/program.h"

// Nothing more will be enqueued or dequeued, so a flush would wait for such waits for ever.
void ferry_end_waits(ferry_workspace *workspace, const ferry_value *operands) {
    workspace->is_closing = true;
    FERRY_LIST_EACH (node, &workspace->resources) {
        ferry_resource *resource = FERRY_OWNER(node, ferry_resource, node);
        if (resource->kind == FERRY_RESOURCE_FIFO) {
            ferry_fifo_wake(resource);
        }
    }
}

void ferry_close_arrive(ferry_job *job) {
    ferry_end_waits(job->workspace, job->operands);
}

void ferry_leave_arrive(ferry_job *job) {
    ferry_close_arrive(job);
    ferry_workspace_dispose_all(job->workspace);
}

// Whether the job is a call whose effects may outlive the session. A worker may own a working job's
// operands and program, and then it counts until that is known.
static bool may_call_method(const ferry_job *job) {
    if (job->operation != &ferry_operations[FERRY_OPERATION_CALL] || !job->has_effects ||
        job->failure) {
        return false;
    }
    if (job->activation) {
        return job->program->calls_methods;
    }
    bool awaits_start = !job->is_working && job->input_count > 0 &&
                        job->operands->items[0]->kind == FERRY_KIND_HANDLE;
    const ferry_cell *function = awaits_start ? job->inputs[0].cell : NULL;
    return !function || !function->program || function->program->calls_methods;
}

size_t ferry_workspace_count_calls(const ferry_workspace *workspace, size_t max_count) {
    size_t count = 0;
    for (ferry_node *node = workspace->jobs.first; node && count < max_count; node = node->next) {
        count += may_call_method(FERRY_OWNER(node, ferry_job, in_workspace));
    }
    return count;
}

static void end_workspace(ferry_job *job) {
    if (job->failure) {
        ferry_job_return(job, NULL);
        return;
    }
    size_t count = ferry_workspace_count_calls(job->workspace, SIZE_MAX);
    ferry_variables_report(job);
    ferry_error cause;
    ferry_fail(&cause, FERRY_FAILED_PRECONDITION, "the session is closed");
    ferry_node_unlink(&job->in_workspace); // It outlasts the others.
    ferry_workspace_end(job->workspace, &cause);
    ferry_job_return(job, ferry_int_create((int64_t)count));
}

static void await_calls(ferry_job *job) {
    if (!job->failure && ferry_workspace_count_calls(job->workspace, 1) > 0) {
        ferry_job_park(job, &job->executor->watchers, await_calls);
    } else {
        end_workspace(job);
    }
}

static void on_grace_over(ferry_timer *timer) {
    ferry_job *job = FERRY_OWNER(timer, ferry_job, expiry);
    job->next = end_workspace;
    ferry_job_resume(job);
}

void ferry_close_start(ferry_job *job) {
    int64_t grace_ns = ferry_int_get(ferry_value_item(job->operands, 0));
    if (grace_ns <= 0 || ferry_workspace_count_calls(job->workspace, 1) == 0 ||
        ferry_loop_start(NULL) != FERRY_OK) {
        end_workspace(job);
        return;
    }
    ferry_timer_start(&job->expiry, ferry_deadline_after(grace_ns), on_grace_over);
    await_calls(job);
}
