#include "frontend/local/local.h"

#include "rpc/server/server.h"
#include "value/node.h"

typedef struct local_call {
    ferry_call call;
    ferry_server *server;
    ferry_peer peer; // Each call is a client of its own.
    ferry_local_done_fn *on_done FERRY_PINNED;
    void *context;
} local_call;

static local_call *local_of(ferry_call *call) {
    return FERRY_OWNER(call, local_call, call);
}

static void finish(local_call *self, ferry_value *result, const ferry_error *cause,
                   const ferry_value *details) {
    ferry_server_end_call(self->server, &self->call);
    if (!self->on_done) {
        ferry_value_release(result);
        return;
    }
    ferry_lock_pin();
    self->on_done(self->context, result, cause, details);
    ferry_lock_unpin();
}

static ferry_status reply(ferry_call *call, const ferry_value *result, ferry_error *error) {
    bool was_suspended = ferry_lock_suspend();
    ferry_value *copy = ferry_value_copy(result);
    ferry_lock_resume(was_suspended);
    if (!copy) {
        return ferry_fail_memory(error, "a result");
    }
    finish(local_of(call), copy, NULL, NULL);
    return FERRY_OK;
}

static void fail(ferry_call *call, const ferry_error *cause, const ferry_value *details) {
    ferry_error told;
    if (cause) {
        told = *cause;
    } else {
        ferry_fail(&told, FERRY_UNAVAILABLE, "the server has stopped");
    }
    told.may_have_run = call->has_started;
    finish(local_of(call), NULL, &told, details);
}

static void release_credit(ferry_call *call) {
}

static void destroy(ferry_call *call) {
    local_call *self = local_of(call);
    ferry_peer_leave(&self->peer, self->server->is_inherited);
    ferry_server_remove_peer(self->server, &self->peer);
    free(self);
}

static const ferry_frontend frontend = {
    .calls = {.reply = reply, .fail = fail, .release_credit = release_credit, .destroy = destroy}};

ferry_status ferry_local_call_start(ferry_server *server, const ferry_local_request *request,
                                    ferry_call **out_call, ferry_error *error) {
    if (server->state != FERRY_SERVER_RUNNING) {
        return ferry_fail(error, FERRY_UNAVAILABLE, "cannot call \"%s\": the server %s",
                          request->method,
                          server->state == FERRY_SERVER_NEW ? "has not started" : "has stopped");
    }
    ferry_method *method;
    FERRY_TRY(ferry_methods_find(&server->methods, request->method, strlen(request->method),
                                 &method, error));
    local_call *self = malloc(sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "a call");
    }
    *self = (local_call){.call = {.frontend = &frontend.calls,
                                  .peer = &self->peer,
                                  .stats = &method->stats,
                                  .args = ferry_value_retain(request->args),
                                  .kwargs = ferry_value_retain(request->kwargs),
                                  .arrived_ns = ferry_now_ns(),
                                  .deadline_ns = request->deadline_ns},
                         .server = server,
                         .on_done = request->on_done,
                         .context = request->context};
    ferry_server_add_peer(server, &self->peer);
    ferry_server_open_call(server, &self->call);
    *out_call = &self->call;
    ferry_method_dispatch(method, &self->call);
    return FERRY_OK;
}

void ferry_local_call_end(ferry_call *call) {
    local_of(call)->on_done = NULL;
    ferry_call_cancel(call, NULL);
    ferry_call_release(call);
}
