// Failures, which everything that depends on what failed shares.
#include "compute/executor/state.h"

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
    if (failure && failure->references == 2 && failure->in_unreported.list) {
        // No ref holds it any more. A workspace keeps only the first of those.
        ferry_workspace *workspace =
            FERRY_OWNER(failure->in_unreported.list, ferry_workspace, unreported);
        ferry_node_unlink(&failure->in_unreported);
        if (workspace->update_failure) {
            failure->references--;
        } else {
            workspace->update_failure = failure;
        }
    }
    if (failure && --failure->references == 0) {
        if (failure->is_logged_if_unread) {
            ferry_warn_unless_repeated(
                "a session's call of a method failed, and nobody read its ref",
                failure->error.message);
        }
        ferry_value_release(failure->details);
        free(failure);
    }
}

void ferry_failure_set_unreported(ferry_failure *failure, ferry_workspace *workspace) {
    if (!failure->in_unreported.list && !workspace->end) {
        ferry_list_append(&workspace->unreported, &ferry_failure_retain(failure)->in_unreported);
    }
}

void ferry_failure_set_reported(ferry_failure *failure) {
    if (!failure) {
        return;
    }
    failure->is_logged_if_unread = false;
    if (failure->in_unreported.list) {
        ferry_node_unlink(&failure->in_unreported);
        ferry_failure_release(failure);
    }
}

void ferry_failures_set_reported(ferry_workspace *workspace) {
    while (workspace->unreported.first) {
        ferry_failure_set_reported(
            FERRY_OWNER(workspace->unreported.first, ferry_failure, in_unreported));
    }
}
