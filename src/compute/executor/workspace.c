// A session's values on the executor.
#include "compute/executor/backlog.h"
#include "compute/executor/program/program.h"
#include "compute/executor/transfer/exchange.h"
#include "compute/executor/variable/loan.h"
#include "compute/executor/variable/resource.h"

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
    if (cell->backlog_of) {
        ferry_backlog_remove(cell->backlog_of, cell->size_bytes);
    }
    (cell->get_count > 0 ? ferry_items_drop : ferry_items_give_back)(&cell->taken);
    for (size_t index = 0; index < cell->use_count; index++) {
        ferry_resource_release(cell->uses[index].resource);
    }
    free(cell->uses);
    free(cell->keys);
    ferry_loan_release(cell->loan);
    ferry_resource_release(cell->resource);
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
    if (cell->references > 1) {
        cell->backlog_of = workspace;
        ferry_backlog_add(workspace, cell->size_bytes);
    }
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
    // A close tells its session how many it has cancelled.
    size_t call_count =
        cause->code == FERRY_UNAVAILABLE ? ferry_workspace_count_calls(workspace, SIZE_MAX) : 0;
    if (call_count > 0) {
        ferry_log(FERRY_LOG_WARNING, "%s, which cancels %zu of a session's calls of methods",
                  cause->message, call_count);
    }
    workspace->end = ferry_failure_create(cause, NULL);
    workspace->has_lost_updates = !ferry_variables_are_settled(workspace);
    ferry_failures_set_reported(workspace);
    ferry_backlog_unreserve(workspace, workspace->reserved_bytes);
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
    } else if (cell->taken.first && cell->references == 1 && (cell->is_item || !cell->get_count)) {
        ferry_items_give_back(&cell->taken);
        cell->failure = ferry_failure_create(&cause, NULL);
    }
}

void ferry_workspace_give_up(ferry_workspace *workspace, uint64_t id, bool was_sent) {
    ferry_cell *cell = find(workspace, id);
    if (cell && cell->job) {
        cell->job->is_given_up = true;
    }
    if (cell && was_sent && cell->get_count > 0) {
        cell->get_count--;
    }
}

void ferry_workspace_dispose_all(ferry_workspace *workspace) {
    dispose_all(workspace, &workspace->cells);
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
