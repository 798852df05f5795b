#include "compute/executor/transfer/exchange.h"

#include "compute/executor/backlog.h"
#include "compute/executor/operations.h"
#include "compute/executor/program/outbound.h"

#define UNFETCHED "could not fetch a value from "

static ferry_handle ticket_of(const ferry_call *call) {
    const ferry_value *args = ferry_call_args(call);
    return (ferry_handle){(uint64_t)ferry_int_get(ferry_value_item(args, 0)),
                          (uint64_t)ferry_int_get(ferry_value_item(args, 1))};
}

static bool refuse(void *unused, ferry_call *call) {
    ferry_call_fail(
        call,
        FERRY_CAUSE(FERRY_UNAVAILABLE,
                    "the session that made it has ended, or its executor has restarted"),
        NULL);
    return true;
}

static bool try_claim(void *context, ferry_call *call) {
    ferry_workspace *workspace = context;
    ferry_handle ticket = ticket_of(call);
    ferry_cell *cell;
    if (workspace->end) {
        return refuse(NULL, call);
    }
    if (ferry_cell_find(workspace, ticket, &cell, NULL) != FERRY_OK) {
        return true;
    }
    ferry_value *operands = FERRY_TUPLE(ferry_handle_create(ticket));
    if (!operands) {
        ferry_call_fail(call, FERRY_CAUSE(FERRY_RESOURCE_EXHAUSTED, "no memory for a claim"), NULL);
    } else if (cell->node.list != &workspace->pinned_cells) {
        ferry_call_fail(
            call, FERRY_CAUSE(FERRY_NOT_FOUND, "ref %" PRIu64 " is no export", ticket.id), NULL);
    } else {
        ferry_wait_list_park(workspace->claims, call);
        ferry_workspace_submit(workspace, &(ferry_order){.operation = &ferry_claim_operation,
                                                         .deadline_ns = FERRY_FOREVER,
                                                         .operands = operands,
                                                         .call = call});
    }
    ferry_value_release(operands);
    return true;
}

static ferry_workspace *find_workspace(const ferry_executor *executor, uint64_t scope) {
    FERRY_LIST_EACH (node, &executor->workspaces) {
        if (FERRY_OWNER(node, ferry_workspace, node)->scope == scope) {
            return FERRY_OWNER(node, ferry_workspace, node);
        }
    }
    return NULL;
}

static ferry_status make_lists(ferry_workspace *workspace, ferry_error *error) {
    ferry_status status =
        workspace->claims ? FERRY_OK : ferry_wait_list_create(&workspace->claims, error);
    return status != FERRY_OK || workspace->early_claims
               ? status
               : ferry_wait_list_create(&workspace->early_claims, error);
}

void ferry_claim(ferry_executor *executor, ferry_call *call) {
    ferry_workspace *workspace = find_workspace(executor, ticket_of(call).scope);
    ferry_error cause;
    if (!workspace) {
        refuse(NULL, call);
    } else if (make_lists(workspace, &cause) != FERRY_OK) {
        ferry_call_fail(call, &cause, NULL);
    } else {
        workspace->references++; // An answer that cannot be sent may end the session's connection.
        ferry_wait_list_park(workspace->early_claims, call);
        try_claim(workspace, call);
        ferry_workspace_release(workspace);
    }
}

void ferry_claims_retry(ferry_workspace *workspace) {
    if (workspace->early_claims) {
        ferry_wait_list_visit(workspace->early_claims, try_claim, workspace);
    }
}

void ferry_claims_refuse(ferry_workspace *workspace) {
    if (workspace->early_claims) {
        ferry_wait_list_visit(workspace->early_claims, refuse, NULL);
        ferry_wait_list_visit(workspace->claims, refuse, NULL);
    }
}

static const char *text_of(const ferry_value *source, const char *key) {
    return ferry_string_get(ferry_map_find(source, key), NULL);
}

// A failure to reach the value names where it was, once. The value's own failure stays as it is.
static void end_import(ferry_job *job) {
    const ferry_error *cause = job->failure ? &job->failure->error : NULL;
    if (cause && job->failure != job->workspace->end && !job->failure->details &&
        (cause->code == FERRY_UNAVAILABLE || cause->code == FERRY_UNAUTHENTICATED) &&
        strncmp(cause->message, UNFETCHED, strlen(UNFETCHED)) != 0) {
        ferry_error named;
        ferry_fail(&named, cause->code, UNFETCHED "%s: %s", text_of(job->operand, "address"),
                   cause->message);
        ferry_failure_release(job->failure);
        job->failure = ferry_failure_create(&named, NULL);
    }
    ferry_job_end(job);
}

void ferry_import(ferry_job *job) {
    job->operand = job->operands->items[0];
    job->input = ferry_value_retain(job->operands->items[1]);
    if (!text_of(job->operand, "address") || !text_of(job->operand, "method")) {
        ferry_job_raise(
            job, FERRY_CAUSE(FERRY_INVALID_ARGUMENT,
                             "an import's source is a map with an \"address\" and a \"method\""));
        return;
    }
    job->on_return = end_import;
    if (job->waiter) {
        ferry_outbound_call_on(job, job->waiter->source);
    } else {
        ferry_outbound_call_remote(job);
    }
}

static void end_expecting(ferry_job *job) {
    ferry_table_remove(&job->workspace->expectations, &job->expectation);
    ferry_job_return_received(job);
}

void ferry_expect(ferry_job *job) {
    ferry_table_insert(&job->workspace->expectations, &job->expectation, job->id);
    job->next = end_expecting;
}

void ferry_deliver(ferry_workspace *workspace, const ferry_value *operands) {
    ferry_backlog_unreserve(workspace, ferry_value_weight(operands));
    ferry_slot *slot =
        ferry_table_find(&workspace->expectations, (uint64_t)ferry_int_get(operands->items[0]));
    ferry_job *job = slot ? FERRY_OWNER(slot, ferry_job, expectation) : NULL;
    if (!job || job->output || job->failure) {
        return;
    }
    const ferry_value *value = operands->items[1];
    const ferry_value *failure = operands->items[2];
    if (failure->kind == FERRY_KIND_NONE) {
        job->output = ferry_value_retain(value);
    } else {
        int64_t code = ferry_int_get(ferry_value_item(failure, 0));
        size_t size_bytes;
        const char *text = ferry_bytes_get(ferry_value_item(failure, 1), &size_bytes);
        ferry_error cause;
        ferry_fail(&cause, code > 0 && code <= FERRY_UNAUTHENTICATED ? code : FERRY_UNKNOWN, "%.*s",
                   (int)FERRY_MIN(size_bytes, sizeof cause.message), text ?: "");
        job->failure = ferry_failure_create(&cause, value->kind == FERRY_KIND_NONE ? NULL : value);
    }
    ferry_job_resume(job);
}
