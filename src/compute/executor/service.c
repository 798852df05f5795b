// The executor's methods on a server. A connection has at most one session, in its peer's slot.
#include "call/peer.h"
#include "compute/executor/operations.h"
#include "compute/executor/transfer/exchange.h"
#include "net/frame.h"

#include <stdio.h>

// A request is (id, timeout_ns, disposed ids, operands...).
enum {
    HEADER_COUNT = 3
};

typedef struct endpoint {
    struct service *service;
    const ferry_operation *operation; // NULL for "open" and "claim".
} endpoint;

typedef struct service {
    ferry_mount mount;
    size_t references; // One for each method.
    ferry_wait_list *questions;
    endpoint endpoints[FERRY_OPERATION_COUNT + 2];
} service;

static void release_service(service *self) {
    if (--self->references == 0) {
        ferry_node_unlink(&self->mount.node);
        ferry_wait_list_destroy(self->questions);
        ferry_executor_release(self->mount.executor);
        free(self);
    }
}

static void release_endpoint(void *context) {
    release_service(((endpoint *)context)->service);
}

static void on_gone(void *workspace) {
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "the session's client has gone");
    size_t count =
        ((ferry_workspace *)workspace)->end ? 0 : ferry_variables_count_named_updates(workspace);
    if (count > 0) {
        ferry_log(FERRY_LOG_WARNING,
                  "a session's connection has ended, which cancels %zu of its updates of named "
                  "variables",
                  count);
    }
    ferry_workspace_end(workspace, &cause);
    ferry_workspace_release(workspace);
}

static ferry_status open_session(service *self, ferry_call *call, ferry_error *error) {
    const ferry_value *handle = ferry_value_item(ferry_call_args(call), 0);
    if (ferry_value_kind(handle) != FERRY_KIND_HANDLE) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a session opens with a handle");
    }
    ferry_workspace *workspace;
    FERRY_TRY(ferry_workspace_create(self->mount.executor, self->mount.server, handle->handle.scope,
                                     &workspace, error));
    ferry_status status =
        ferry_peer_set_state(ferry_call_peer(call), self, workspace, on_gone, error);
    if (status != FERRY_OK) {
        on_gone(workspace);
    } else {
        // Another executor could wait for ever for an export that was lost.
        ferry_call_peer(call)->needs_every_call = true;
    }
    return status;
}

static ferry_status unpack(const ferry_value *args, ferry_order *order, ferry_error *error) {
    const ferry_value *disposed = ferry_value_item(args, 2);
    if (!disposed || args->items[0]->kind != FERRY_KIND_INT ||
        args->items[1]->kind != FERRY_KIND_INT ||
        (disposed->kind != FERRY_KIND_NONE && disposed->kind != FERRY_KIND_BYTES) ||
        disposed->size % sizeof(uint64_t) != 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a request must begin with an id, a timeout and the disposed ids");
    }
    ferry_value *operands = ferry_container_create(FERRY_KIND_TUPLE, args->size - HEADER_COUNT);
    if (!operands) {
        return ferry_fail_memory(error, "an operation");
    }
    for (size_t index = 0; index < operands->size; index++) {
        operands->items[index] = ferry_value_retain(args->items[HEADER_COUNT + index]);
    }
    int64_t timeout_ns = FERRY_MAX(args->items[1]->integer, 0);
    order->id = (uint64_t)args->items[0]->integer;
    order->deadline_ns =
        timeout_ns == FERRY_FOREVER ? timeout_ns : ferry_deadline_after(timeout_ns);
    order->operands = operands;
    return FERRY_OK;
}

static void dispose_all(ferry_workspace *workspace, const ferry_value *ids) {
    for (size_t offset = 0; offset < ids->size; offset += sizeof(uint64_t)) {
        uint64_t id;
        memcpy(&id, ids->data + offset, sizeof id);
        ferry_workspace_dispose(workspace, id);
    }
    ferry_executor_drain(workspace->executor);
}

static void take_request(const endpoint *self, ferry_workspace *workspace, ferry_call *call) {
    const ferry_value *args = ferry_call_args(call);
    bool is_question = self->operation->outlet == FERRY_OUTLET_ANSWER;
    bool is_answered = is_question || self->operation->is_acknowledged;
    ferry_order order = {.operation = self->operation, .call = is_answered ? call : NULL};
    ferry_error cause;
    ferry_status status = unpack(args, &order, &cause);
    // A question's id counts the jobs before it, since nobody hears of one that was refused.
    if (status == FERRY_OK && is_question && order.id > workspace->received_count) {
        status =
            ferry_fail(&cause, FERRY_DATA_LOSS,
                       "the session has ended, as the server had to refuse one of its requests");
    }
    if (status == FERRY_OK) {
        workspace->received_count += ferry_operation_is_counted(self->operation);
        order.id = is_question ? 0 : order.id;
        dispose_all(workspace, args->items[2]);
        ferry_workspace_submit(workspace, &order);
    } else {
        ferry_workspace_end(workspace, &cause);
        ferry_call_fail(call, &cause, NULL);
    }
    ferry_value_release((ferry_value *)order.operands);
    if (self->operation == &ferry_operations[FERRY_OPERATION_EXPORT]) {
        ferry_claims_retry(workspace);
    }
    if (is_answered) {
        ferry_wait_list_park(self->service->questions, call);
    } else {
        ferry_call_reply(call, ferry_none_create());
    }
}

static void serve(void *context, ferry_call *call) {
    const endpoint *self = context;
    ferry_workspace *workspace = ferry_peer_state(ferry_call_peer(call), self->service);
    ferry_error cause;
    if (workspace) {
        workspace->references++; // An answer that cannot be sent ends the connection.
        take_request(self, workspace, call);
        ferry_workspace_release(workspace);
    } else {
        ferry_fail(&cause, FERRY_FAILED_PRECONDITION, "this connection has opened no session");
        ferry_call_fail(call, &cause, NULL);
    }
}

static void serve_open(void *context, ferry_call *call) {
    ferry_error cause;
    if (open_session(((endpoint *)context)->service, call, &cause) == FERRY_OK) {
        ferry_call_reply(call, ferry_none_create());
    } else {
        ferry_call_fail(call, &cause, NULL);
    }
}

static void serve_claim(void *context, ferry_call *call) {
    ferry_claim(((endpoint *)context)->service->mount.executor, call);
}

static ferry_status bind_endpoint(service *self, size_t index, const char *prefix,
                                  ferry_error *error) {
    static const struct {
        const char *name;
        void (*serve)(void *context, ferry_call *call);
    } others[] = {{"open", serve_open}, {"claim", serve_claim}};
    bool is_other = index < FERRY_LENGTH(others);
    endpoint *bound = &self->endpoints[index];
    *bound = (endpoint){self, is_other ? NULL : &ferry_operations[index - FERRY_LENGTH(others)]};
    char name[2 * FERRY_MAX_NAME_BYTES];
    snprintf(name, sizeof name, "%s.%s", prefix,
             is_other ? others[index].name : bound->operation->name);
    ferry_method_options options = {.doc = "Part of an executor. Use it through a session.",
                                    .release = release_endpoint};
    ferry_status status = ferry_server_bind_inline(
        self->mount.server, name, is_other ? others[index].serve : serve, bound, &options, error);
    self->references += status == FERRY_OK;
    return status;
}

ferry_status ferry_executor_mount(ferry_executor *executor, ferry_server *server, const char *name,
                                  ferry_error *error) {
    service *self = calloc(1, sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "an executor's methods");
    }
    ferry_lock();
    self->mount = (ferry_mount){.executor = ferry_executor_retain(executor), .server = server};
    self->references = 1;
    ferry_status status = ferry_wait_list_create(&self->questions, error);
    for (size_t index = 0; status == FERRY_OK && index < FERRY_LENGTH(self->endpoints); index++) {
        status = bind_endpoint(self, index, name ?: "executor", error);
    }
    if (status == FERRY_OK) {
        ferry_list_append(&executor->mounts, &self->mount.node);
    }
    release_service(self);
    ferry_unlock();
    return status;
}
