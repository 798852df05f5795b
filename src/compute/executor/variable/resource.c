#include "compute/executor/variable/resource.h"

#include "value/path.h"

ferry_resource *ferry_resource_create(ferry_workspace *workspace, ferry_resource_kind kind,
                                      uint64_t id) {
    ferry_resource *resource = calloc(1, sizeof *resource);
    if (resource) {
        resource->references = 1;
        resource->workspace = workspace;
        resource->kind = kind;
        workspace->references++;
        workspace->executor->used_bytes += sizeof *resource;
        ferry_list_append(&workspace->resources, &resource->node);
        ferry_table_insert(&workspace->resources_by_id, &resource->slot, id);
    }
    return resource;
}

ferry_resource *ferry_resource_retain(ferry_resource *resource) {
    resource->references++;
    return resource;
}

void ferry_resource_release(ferry_resource *resource) {
    if (!resource || --resource->references > 0) {
        return;
    }
    if (resource->is_elder) {
        ferry_table_remove(&resource->workspace->elders, &resource->in_elders);
    }
    ferry_resource_release(resource->elder);
    if (resource->kind == FERRY_RESOURCE_VARIABLE) {
        ferry_variable_clear(resource);
    } else {
        ferry_fifo_clear(resource);
    }
    ferry_workspace *workspace = resource->workspace;
    workspace->executor->used_bytes -= sizeof *resource;
    ferry_node_unlink(&resource->node);
    ferry_table_remove(&workspace->resources_by_id, &resource->slot);
    ferry_failure_release(resource->failure);
    free(resource);
    ferry_workspace_release(workspace);
}

ferry_status ferry_resource_find(ferry_workspace *workspace, const ferry_value *handle,
                                 ferry_resource_kind kind, ferry_resource **out_resource,
                                 ferry_error *error) {
    const char *wanted = kind == FERRY_RESOURCE_VARIABLE ? "variable" : "queue";
    if (handle->kind != FERRY_KIND_HANDLE) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "expected a %s, not %s", wanted,
                          ferry_phrase_of(handle).text);
    }
    ferry_slot *slot = handle->handle.scope == workspace->scope
                           ? ferry_table_find(&workspace->resources_by_id, handle->handle.id)
                           : NULL;
    if (!slot || FERRY_OWNER(slot, ferry_resource, slot)->kind != kind) {
        return ferry_fail(error, FERRY_NOT_FOUND, "ref %" PRIu64 " is no %s of this session",
                          handle->handle.id, wanted);
    }
    *out_resource = FERRY_OWNER(slot, ferry_resource, slot);
    return FERRY_OK;
}

bool ferry_resource_refuses(ferry_job *job) {
    if (!job->failure) {
        job->failure = ferry_failure_retain(job->resource->failure);
    }
    if (job->failure) {
        ferry_job_return(job, NULL);
    }
    return job->failure;
}
