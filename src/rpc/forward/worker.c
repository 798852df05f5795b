// A worker's side. A forwarded call arrives as an outer call of a reserved method, whose peer is
// the parent. It becomes an inner call of the method that it names, whose peer stands for the
// parent's client. So turns, contexts and sequences see each caller as they would without a parent.
//
// The inner call holds the outer one, and its answer is the outer one's.
#include "ferry/forward.h"
#include "rpc/forward/mirror.h"
#include "rpc/forward/protocol.h"

// One parent's callers, in a slot of its peer.
typedef struct caller_set {
    ferry_table by_serial;
    ferry_list list;
} caller_set;

// It exists while it has calls. One with sequences or unread replies is kept until it has gone.
typedef struct caller {
    ferry_peer peer;
    size_t references;
    ferry_server *server;
    ferry_node in_set;
    ferry_slot slot;
    bool is_kept;
} caller;

typedef struct inner_call {
    ferry_call call;
    ferry_call *outer;
    bool is_step;
} inner_call;

static const char caller_set_tag;

static inner_call *inner_of(const ferry_call *call) {
    return FERRY_OWNER((ferry_call *)call, inner_call, call);
}

static caller *caller_of(const ferry_call *call) {
    return FERRY_OWNER(call->peer, caller, peer);
}

static void leave(caller *self) {
    if (self->in_set.list) {
        ferry_table_remove(&FERRY_OWNER(self->in_set.list, caller_set, list)->by_serial,
                           &self->slot);
        ferry_node_unlink(&self->in_set);
        ferry_peer_leave(&self->peer, self->server->is_inherited);
    }
}

static void release_caller(caller *self) {
    if (--self->references == 0) {
        leave(self);
        ferry_server_remove_peer(self->server, &self->peer);
        free(self);
    }
}

static void keep(caller *self) {
    self->references += !self->is_kept;
    self->is_kept = true;
}

// For one who holds a reference. It cannot be kept again.
static void dismiss(caller *self) {
    self->references -= self->is_kept;
    self->is_kept = true;
    leave(self);
}

static void on_parent_gone(void *context) {
    caller_set *set = context;
    while (set->list.first) {
        caller *first = FERRY_OWNER(set->list.first, caller, in_set);
        first->references++;
        dismiss(first);
        release_caller(first);
    }
    ferry_table_clear(&set->by_serial);
    free(set);
}

static caller_set *find_set(ferry_peer *parent) {
    caller_set *set = ferry_peer_state(parent, &caller_set_tag);
    if (set) {
        return set;
    }
    set = calloc(1, sizeof *set);
    if (set && ferry_peer_set_state(parent, &caller_set_tag, set, on_parent_gone, NULL)) {
        free(set);
        return NULL;
    }
    return set;
}

// A new reference, or NULL when memory runs out.
static caller *find_caller(ferry_server *server, ferry_peer *parent, uint64_t serial) {
    caller_set *set = find_set(parent);
    ferry_slot *slot = set ? ferry_table_find(&set->by_serial, serial) : NULL;
    if (slot) {
        FERRY_OWNER(slot, caller, slot)->references++;
        return FERRY_OWNER(slot, caller, slot);
    }
    caller *self = set ? malloc(sizeof *self) : NULL;
    if (self) {
        *self = (caller){.peer.serial = serial, .references = 1, .server = server};
        ferry_list_append(&set->list, &self->in_set);
        ferry_table_insert(&set->by_serial, &self->slot, serial);
        ferry_server_add_peer(server, &self->peer);
    }
    return self;
}

static ferry_status reply(ferry_call *call, const ferry_value *result, ferry_error *error) {
    if (call->takes_items) {
        ferry_call_end(inner_of(call)->outer);
    } else {
        ferry_call_reply_locked(inner_of(call)->outer, result);
    }
    ferry_server_end_call(caller_of(call)->server, call);
    return FERRY_OK;
}

FERRY_PINNED static void fail(ferry_call *call, const ferry_error *cause,
                              const ferry_value *details) {
    ferry_call *outer = inner_of(call)->outer;
    ferry_server_end_call(caller_of(call)->server, call);
    if (!outer->is_complete) {
        outer->has_started = call->has_started;
        ferry_call_fail(outer, cause, details);
    }
}

static void release_credit(ferry_call *call) {
}

static void destroy(ferry_call *call) {
    ferry_call_release(inner_of(call)->outer);
    release_caller(caller_of(call));
    free(inner_of(call));
}

static size_t room(const ferry_call *call) {
    const ferry_call *outer = inner_of(call)->outer;
    return outer->frontend->room(outer);
}

static ferry_status send_item(ferry_call *call, const ferry_value *item, ferry_error *error) {
    ferry_call *outer = inner_of(call)->outer;
    ferry_status status = ferry_call_send(outer, item, error);
    // Asking is what brings the hook, if the parent is behind with reading too.
    ferry_call_room(outer);
    return status;
}

static const ferry_call_ops inner_ops = {.reply = reply,
                                         .fail = fail,
                                         .release_credit = release_credit,
                                         .destroy = destroy,
                                         .room = room,
                                         .send_item = send_item};

static void on_outer_cancel(void *inner, ferry_call *outer) {
    ferry_call_cancel(inner, NULL);
}

static void on_outer_room(void *inner, ferry_call *outer) {
    ferry_call_notify_room(inner);
}

// The parent could rewrite the bytes, so they are read once.
static ferry_status open_envelope(ferry_server *server, const ferry_value *args,
                                  ferry_envelope *out_envelope, ferry_method **out_method,
                                  ferry_error *error) {
    size_t size_bytes = 0;
    const char *bytes =
        ferry_bytes_get(ferry_value_item(args, FERRY_FORWARDED_ENVELOPE), &size_bytes);
    char name[FERRY_MAX_NAME_BYTES + 1];
    size_t name_bytes = size_bytes - sizeof *out_envelope;
    ferry_kind id_kind = ferry_value_kind(ferry_value_item(args, FERRY_FORWARDED_SEQUENCE));
    if (!bytes || args->size < FERRY_FORWARDED_COUNT || size_bytes < sizeof *out_envelope ||
        name_bytes >= sizeof name || (id_kind != FERRY_KIND_NONE && id_kind != FERRY_KIND_INT)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a forwarded call must begin with its envelope, its sequence's id and "
                          "its resets");
    }
    memcpy(out_envelope, bytes, sizeof *out_envelope);
    memcpy(name, bytes + sizeof *out_envelope, name_bytes);
    name[name_bytes] = '\0';
    return ferry_is_reserved(name)
               ? ferry_fail(error, FERRY_INVALID_ARGUMENT, "\"%s\" cannot be forwarded", name)
               : ferry_methods_find(&server->methods, name, name_bytes, out_method, error);
}

static ferry_value *own_arguments(const ferry_value *all) {
    ferry_value *args = ferry_container_create(FERRY_KIND_TUPLE, all->size - FERRY_FORWARDED_COUNT);
    for (size_t index = 0; args && index < args->size; index++) {
        args->items[index] = ferry_value_retain(all->items[FERRY_FORWARDED_COUNT + index]);
    }
    return args;
}

static void dispatch(ferry_method *method, inner_call *self, const ferry_envelope *envelope) {
    if (!self->is_step) {
        ferry_method_dispatch(method, &self->call);
        return;
    }
    ferry_value *const *items = self->outer->args->items;
    const ferry_value *resets = items[FERRY_FORWARDED_RESETS];
    keep(caller_of(&self->call));
    ferry_step_name name = {.id = items[FERRY_FORWARDED_SEQUENCE],
                            .is_first = envelope->flags & FERRY_ENVELOPE_FIRST_STEP,
                            .is_last = envelope->flags & FERRY_ENVELOPE_LAST_STEP,
                            .number = envelope->step_number,
                            .previous = envelope->previous_step,
                            .resets = resets->kind == FERRY_KIND_TUPLE ? resets : NULL};
    ferry_method_dispatch_step(method, &self->call, &name);
}

static ferry_status start(ferry_server *server, ferry_call *outer, ferry_error *error) {
    ferry_envelope envelope = {0};
    ferry_method *method = NULL;
    FERRY_TRY(open_envelope(server, outer->args, &envelope, &method, error));
    ferry_value *args = own_arguments(outer->args);
    inner_call *self = args ? malloc(sizeof *self) : NULL;
    caller *owner = self ? find_caller(server, outer->peer, envelope.caller) : NULL;
    if (!owner) {
        ferry_value_release(args);
        free(self);
        return ferry_fail_memory(error, "a forwarded call");
    }
    *self = (inner_call){
        .call = {.frontend = &inner_ops,
                 .peer = &owner->peer,
                 .stats = &method->stats,
                 .args = args,
                 .kwargs = outer->kwargs,
                 .arrived_ns = outer->arrived_ns,
                 .deadline_ns =
                     ferry_time_add(outer->arrived_ns, FERRY_MAX(envelope.timeout_ns, 0)),
                 .takes_items = outer->takes_items,
                 .runs_alone = envelope.flags & FERRY_ENVELOPE_ALONE},
        .outer = ferry_call_retain(outer),
        .is_step = outer->args->items[FERRY_FORWARDED_SEQUENCE]->kind != FERRY_KIND_NONE};
    outer->kwargs = NULL; // A method changes them in place.
    ferry_call_on_cancel(outer, on_outer_cancel, &self->call);
    if (outer->takes_items) {
        ferry_call_on_room(outer, on_outer_room, &self->call);
    }
    ferry_server_open_call(server, &self->call);
    // The call counts against its caller in the parent. Here all callers have one account, which
    // a greedy one would use up.
    outer->frontend->release_credit(outer);
    if (!self->call.is_complete) {
        dispatch(method, self, &envelope);
    }
    ferry_call_release(&self->call);
    return FERRY_OK;
}

static void serve_call(void *server, ferry_call *outer) {
    ferry_error cause;
    if (start(server, outer, &cause) != FERRY_OK) {
        outer->has_started = false;
        ferry_call_fail(outer, &cause, NULL);
    }
}

static void serve_caller(void *server, ferry_call *call) {
    uint64_t serial = (uint64_t)ferry_int_get(ferry_value_item(call->args, 0));
    int64_t event = ferry_int_get(ferry_value_item(call->args, 1));
    const ferry_value *id = ferry_value_item(call->args, 2);
    caller *found = find_caller(server, call->peer, serial);
    if (!found) {
        ferry_call_reply(call, NULL);
        return;
    }
    if (event == FERRY_CALLER_GONE) {
        dismiss(found);
    } else if (event == FERRY_CALLER_CONGESTED) {
        keep(found);
        ferry_peer_set_congested(&found->peer, true);
    } else if (event == FERRY_CALLER_READING) {
        ferry_peer_set_congested(&found->peer, false);
    } else if (ferry_value_kind(id) == FERRY_KIND_INT) {
        ferry_sequences_end(&found->peer, id);
    }
    release_caller(found);
    ferry_call_reply(call, ferry_none_create());
}

// Each failure may end other calls, or the connection.
static void serve_recall(void *server, ferry_call *call) {
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "the worker gave the call back");
    ferry_list *calls = &call->peer->calls;
    for (size_t left = calls->count; left > 0 && calls->first; left--) {
        const ferry_call *outer = FERRY_OWNER(ferry_list_rotate(calls), ferry_call, in_peer);
        if (outer->on_cancel == on_outer_cancel && !outer->is_complete) {
            inner_call *inner = inner_of(outer->cancel_context);
            if (!inner->is_step && !inner->call.has_started) {
                ferry_call_cancel(&inner->call, &cause);
            }
        }
    }
    ferry_call_reply(call, ferry_none_create());
}

static void serve_hurry(void *server, ferry_call *call) {
    ferry_server_hurry(server);
    ferry_call_reply(call, ferry_none_create());
}

static void serve_attach(void *server, ferry_call *call) {
    ferry_value *methods = ferry_mirror_describe(&((ferry_server *)server)->methods);
    ferry_call_reply(call, methods);
    ferry_value_release(methods);
}

// The limits are those of the inner calls' methods.
static ferry_status add(ferry_server *server, const char *name, ferry_inline_fn run, bool streams,
                        ferry_error *error) {
    ferry_method_options options = {.max_pending = SIZE_MAX, .keeps_keywords = true};
    ferry_method *method;
    if (ferry_methods_find(&server->methods, name, strlen(name), &method, NULL) != FERRY_OK) {
        FERRY_TRY(ferry_methods_add(&server->methods, name, &options, &method, error));
    }
    method->run_inline = run;
    method->context = server;
    method->streams = streams;
    method->item_limits = (ferry_item_limits){.budget_bytes = UINT64_MAX};
    return FERRY_OK;
}

ferry_status ferry_server_accept_forwarder(ferry_server *server, ferry_error *error) {
    ferry_lock();
    ferry_status status =
        server->state != FERRY_SERVER_NEW
            ? ferry_fail(error, FERRY_FAILED_PRECONDITION,
                         "a server becomes a worker before it starts")
            : add(server, FERRY_METHOD_CALL, serve_call, false, error)
                  ?: add(server, FERRY_METHOD_STREAM, serve_call, true, error)
                  ?: add(server, FERRY_METHOD_CALLER, serve_caller, false, error)
                  ?: add(server, FERRY_METHOD_HURRY, serve_hurry, false, error)
?: add(server, FERRY_METHOD_RECALL, serve_recall, false, error)
                  ?: add(server, FERRY_METHOD_ATTACH, serve_attach, false, error);
    ferry_unlock();
    return status;
}
