// What a flush needs: the variables that it may have to wait for, and the updates that have failed.
#include "executor/resource.h"

void ferry_variable_set_active(ferry_resource *resource) {
    if (!resource->in_active.list) {
        ferry_list_append(&resource->workspace->active_variables, &resource->in_active);
    }
}

static ferry_resource *active_at(const ferry_node *node) {
    return FERRY_OWNER(node, ferry_resource, in_active);
}

void ferry_variables_drop_idle(ferry_workspace *workspace) {
    for (ferry_node *next = workspace->active_variables.first; next;) {
        ferry_resource *resource = active_at(next);
        next = next->next;
        if (!resource->line.first && !resource->update_failure) {
            ferry_node_unlink(&resource->in_active);
        }
    }
}

void ferry_variable_note_failure(ferry_job *job) {
    ferry_resource *resource = job->resource;
    if (!resource && !job->workspace->update_failure) {
        job->workspace->update_failure = ferry_failure_retain(job->failure);
    } else if (resource && (!resource->update_failure || job->serial < resource->update_serial)) {
        ferry_failure_release(resource->update_failure);
        resource->update_failure = ferry_failure_retain(job->failure);
        resource->update_serial = job->serial;
        ferry_variable_set_active(resource);
    }
}

void ferry_variable_report(ferry_job *job, ferry_resource *resource) {
    if (!job->failure && resource->update_failure && resource->update_serial < job->serial) {
        job->failure = resource->update_failure;
        resource->update_failure = NULL;
    }
}

void ferry_variables_report(ferry_job *job) {
    job->failure = job->workspace->update_failure;
    job->workspace->update_failure = NULL;
    ferry_resource *first = NULL;
    FERRY_LIST_EACH (node, &job->workspace->active_variables) {
        ferry_resource *each = active_at(node);
        if (each->update_failure && (!first || each->update_serial < first->update_serial)) {
            first = each;
        }
    }
    if (first) {
        ferry_variable_report(job, first);
    }
}

void ferry_variable_clear(ferry_resource *resource) {
    ferry_node_unlink(&resource->in_active);
    // A variable that could not be made has reported that at each use.
    if (resource->workspace->update_failure || resource->failure) {
        ferry_failure_release(resource->update_failure);
    } else {
        resource->workspace->update_failure = resource->update_failure;
    }
    ferry_variable_release(resource->variable);
}
