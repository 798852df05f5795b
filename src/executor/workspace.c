// A session's values on the executor.
#include "executor/exchange.h"
#include "executor/loan.h"
#include "executor/program.h"
#include "executor/resource.h"

static ferry_failure no_memory = {
    .references = 1,
    .error = {.code = FERRY_RESOURCE_EXHAUSTED, .message = "no memory for an error"},
};

ferry_failure *ferry_failure_create(const ferry_error *error, const ferry_value *details) {
    ferry_failure *failure = malloc(sizeof *failure);
    if (!failure) {
        return ferry_failure_retain(&no_memory);
    }
    *failure =
        (ferry_failure){.references = 1, .error = *error, .details = ferry_value_copy(details)};
    return failure;
}

ferry_failure *ferry_failure_retain(ferry_failure *failure) {
    if (failure) {
        failure->references++;
    }
    return failure;
}

void ferry_failure_release(ferry_failure *failure) {
    if (failure && --failure->references == 0) {
        ferry_value_release(failure->details);
        free(failure);
    }
}

ferry_cell *ferry_cell_create(ferry_workspace *workspace, uint64_t id) {
    ferry_cell *cell = malloc(sizeof *cell);
    if (!cell) {
        return NULL;
    }
    *cell =
        (ferry_cell){.references = 1, .executor = workspace->executor, .size_bytes = sizeof *cell};
    cell->executor->used_bytes += cell->size_bytes;
    if (id != 0) {
        ferry_list_append(&workspace->cells, &cell->node);
        ferry_table_insert(&workspace->cells_by_id, &cell->slot, id);
    }
    return cell;
}

static ferry_cell *find(ferry_workspace *workspace, uint64_t id) {
    ferry_slot *slot = ferry_table_find(&workspace->cells_by_id, id);
    return slot ? FERRY_OWNER(slot, ferry_cell, slot) : NULL;
}

ferry_status ferry_cell_find(ferry_workspace *workspace, ferry_handle handle, ferry_cell **out_cell,
                             ferry_error *error) {
    if (handle.scope != workspace->scope) {
        return ferry_fail(error, FERRY_NOT_FOUND, "ref %" PRIu64 " belongs to another session",
                          handle.id);
    }
    *out_cell = find(workspace, handle.id);
    return *out_cell
               ? FERRY_OK
               : ferry_fail(error, FERRY_NOT_FOUND,
                            "ref %" PRIu64 " is gone: it was disposed of or cleared", handle.id);
}

void ferry_cell_release(ferry_cell *cell) {
    if (--cell->references > 0) {
        return;
    }
    if (cell->job) {
        cell->job->cell = NULL;
        ferry_job_stop_if_unwanted(cell->job);
    }
    cell->executor->used_bytes -= cell->size_bytes;
    for (size_t index = 0; index < cell->use_count; index++) {
        ferry_resource_release(cell->uses[index].resource);
    }
    free(cell->uses);
    free(cell->keys);
    ferry_loan_release(cell->loan);
    ferry_resource_release(cell->resource);
    ferry_resource_release(cell->origin);
    ferry_program_release(cell->program);
    ferry_failure_release(cell->failure);
    ferry_value_release(cell->value);
    free(cell);
}

ferry_status ferry_workspace_create(ferry_executor *executor, ferry_server *server, uint64_t scope,
                                    ferry_workspace **out_workspace, ferry_error *error) {
    if (executor->is_closed || ferry_executor_is_inherited(executor)) {
        return ferry_fail(error, FERRY_UNAVAILABLE, "the executor %s",
                          executor->is_closed ? "was closed"
                                              : "belongs to the process that forked this one");
    }
    ferry_workspace *workspace = malloc(sizeof *workspace);
    if (!workspace) {
        return ferry_fail_memory(error, "a session");
    }
    *workspace =
        (ferry_workspace){.references = 1, .executor = executor, .server = server, .scope = scope};
    executor->holds++;
    ferry_list_append(&executor->workspaces, &workspace->node);
    *out_workspace = workspace;
    return FERRY_OK;
}

void ferry_workspace_release(ferry_workspace *workspace) {
    if (--workspace->references > 0) {
        return;
    }
    ferry_table_clear(&workspace->cells_by_id);
    ferry_table_clear(&workspace->resources_by_id);
    ferry_table_clear(&workspace->elders);
    ferry_table_clear(&workspace->expectations);
    ferry_wait_list_destroy(workspace->claims);
    ferry_wait_list_destroy(workspace->early_claims);
    ferry_failure_release(workspace->update_failure);
    ferry_failure_release(workspace->end);
    ferry_executor_drop_hold(workspace->executor);
    free(workspace);
}

static void dispose(ferry_workspace *workspace, ferry_cell *cell) {
    ferry_node_unlink(&cell->node);
    ferry_table_remove(&workspace->cells_by_id, &cell->slot);
    ferry_cell_release(cell);
}

static void dispose_all(ferry_workspace *workspace, const ferry_list *cells) {
    while (cells->last) {
        dispose(workspace, FERRY_OWNER(cells->last, ferry_cell, node));
    }
}

void ferry_workspace_end(ferry_workspace *workspace, const ferry_error *cause) {
    if (workspace->end) {
        return;
    }
    workspace->end = ferry_failure_create(cause, NULL);
    ferry_node_unlink(&workspace->node);
    ferry_claims_refuse(workspace);
    FERRY_LIST_EACH (node, &workspace->jobs) {
        ferry_job_abort_with(FERRY_OWNER(node, ferry_job, in_workspace), workspace->end);
    }
    dispose_all(workspace, &workspace->cells);
    dispose_all(workspace, &workspace->pinned_cells);
}

void ferry_workspace_dispose(ferry_workspace *workspace, uint64_t id) {
    ferry_cell *cell = find(workspace, id);
    if (cell) {
        ferry_workspace_trace(workspace, "dispose", NULL, id, FERRY_OK, 0);
        dispose(workspace, cell);
    }
}

void ferry_workspace_cancel(ferry_workspace *workspace, uint64_t id) {
    ferry_cell *cell = find(workspace, id);
    if (!cell) {
        return;
    }
    ferry_workspace_trace(workspace, "cancel", NULL, id, FERRY_OK, 0);
    ferry_error cause;
    ferry_fail(&cause, FERRY_CANCELLED, "the operation was cancelled");
    if (cell->job) {
        ferry_job_abort(cell->job, &cause);
    } else if (cell->origin && cell->references == 1 && !cell->is_used && !cell->failure &&
               ferry_fifo_give_back(cell->origin, cell->value, NULL) == FERRY_OK) {
        cell->failure = ferry_failure_create(&cause, NULL);
    }
}

void ferry_workspace_clear(ferry_workspace *workspace) {
    ferry_workspace_trace(workspace, "clear", NULL, 0, FERRY_OK, 0);
    dispose_all(workspace, &workspace->cells);
    ferry_cache_clear(&workspace->executor->graphs);
    ferry_cache_clear(&workspace->executor->results);
}

void ferry_workspace_trace(const ferry_workspace *workspace, const char *operation,
                           const char *detail, uint64_t id, ferry_status status, int64_t since_ns) {
    const ferry_executor *executor = workspace->executor;
    if (executor->trace) {
        executor->trace(
            executor->trace_context,
            &(ferry_trace_event){.operation = operation,
                                 .detail = detail ?: "",
                                 .ref = {workspace->scope, id},
                                 .status = status,
                                 .duration_ns = since_ns ? ferry_now_ns() - since_ns : 0});
    }
}
