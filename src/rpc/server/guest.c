#include "rpc/server/server.h"

#include "value/codec.h"

typedef struct remote_call {
    ferry_call call;
    ferry_guest *guest;
    ferry_node in_server;
    ferry_node in_guest; // Unlinked if nobody waits for an answer.
    ferry_slot slot;     // Its key is the call's id.
    uint64_t size_bytes;
    uint64_t unconfirmed_bytes; // What its delivery keeps alive.
    bool holds_credit;
    bool needs_no_reply;
} remote_call;

static remote_call *remote_of(ferry_call *call) {
    return FERRY_OWNER(call, remote_call, call);
}

static void release_guest(ferry_guest *guest) {
    if (--guest->references == 0) {
        ferry_table_clear(&guest->calls_by_id);
        ferry_server_release(guest->server);
        free(guest);
    }
}

static void release_credit(ferry_call *call) {
    remote_call *self = remote_of(call);
    if (self->holds_credit) {
        self->holds_credit = false;
        ferry_account_refund(&self->guest->account, self->size_bytes);
    }
    ferry_account_review(&self->guest->account);
}

// Returns whether somebody waited.
static bool forget(remote_call *self) {
    bool is_awaited = self->in_guest.list;
    if (is_awaited) {
        ferry_node_unlink(&self->in_guest);
        ferry_table_remove(&self->guest->calls_by_id, &self->slot);
    }
    return is_awaited;
}

static void end_call(remote_call *self) {
    ferry_server *server = self->guest->server;
    forget(self);
    ferry_node_unlink(&self->in_server);
    release_credit(&self->call);
    if (server->state == FERRY_SERVER_STOPPING && !server->calls.first) {
        ferry_condition_broadcast(&server->changed);
    }
}

static ferry_status send_reply(ferry_connection *connection, uint64_t id, uint8_t flags,
                               const ferry_value *value, ferry_error *error) {
    ferry_extent extent;
    ferry_status status = ferry_value_measure(value, &extent, error);
    if (status != FERRY_OK) {
        return status;
    }
    if (extent.size_bytes > connection->peer.max_message_bytes && !(flags & FERRY_FLAG_ERROR)) {
        return ferry_fail_oversized(error, extent.size_bytes, connection->peer.max_message_bytes,
                                    "client");
    }
    ferry_frame frame = {.type = FERRY_FRAME_REPLY, .flags = flags, .id = id};
    return ferry_connection_send(connection, frame, NULL, value, &extent, error);
}

// The call stays with its guest and its server until it is settled, so a stop gives it the grace.
// That may come while the reply is still being sent.
static ferry_status deliver(remote_call *self, const ferry_value *result, ferry_error *error) {
    ferry_guest *guest = self->guest;
    ferry_extent extent;
    ferry_status status =
        ferry_budget_check_reply(&guest->server->budget, guest->unconfirmed_bytes, error)
            ?: ferry_value_measure(result, &extent, error)
            ?: send_reply(guest->connection, self->slot.key, FERRY_FLAG_DELIVERY, result, error);
    if (status == FERRY_OK && self->call.on_settled) {
        self->unconfirmed_bytes =
            sizeof *self + extent.size_bytes + extent.node_count * FERRY_NODE_COST_BYTES;
        guest->unconfirmed_bytes += self->unconfirmed_bytes;
        self->call.awaits_confirmation = true;
        self->call.references++;
        release_credit(&self->call);
    } else if (status == FERRY_OK) {
        end_call(self);
    }
    return status;
}

// The client has said its last word on the call. Before the reply, that can only be a cancel.
static void settle(remote_call *self, bool is_confirmed) {
    ferry_call *call = &self->call;
    if (!call->is_complete) {
        ferry_call_cancel(call, NULL);
        return;
    }
    ferry_call_settle(call, is_confirmed);
    if (call->awaits_confirmation) {
        call->awaits_confirmation = false;
        self->guest->unconfirmed_bytes -= self->unconfirmed_bytes;
        end_call(self);
        ferry_call_release(call);
    }
}

static ferry_status reply(ferry_call *call, const ferry_value *result, ferry_error *error) {
    remote_call *self = remote_of(call);
    ferry_guest *guest = self->guest;
    ferry_status status = FERRY_OK;
    if (self->in_guest.list) {
        status = ferry_account_check_reply(&guest->account, error);
        if (status == FERRY_OK && call->on_settled) {
            return deliver(self, result, error);
        }
        if (status == FERRY_OK) {
            status = send_reply(guest->connection, self->slot.key, 0, result, error);
        }
    }
    if (status == FERRY_OK) {
        end_call(self);
    }
    if (call->on_settled) {
        ferry_call_settle(call, false);
    }
    return status;
}

static ferry_status send_error(ferry_connection *connection, uint64_t id, const ferry_error *cause,
                               bool may_have_run, const ferry_value *details, ferry_error *error) {
    // As bytes, since a message may quote what is not text.
    size_t message_bytes = strnlen(cause->message, sizeof cause->message);
    ferry_value *value = FERRY_TUPLE(ferry_int_create(cause->code), ferry_bool_create(may_have_run),
                                     ferry_bytes_create(cause->message, message_bytes),
                                     details ? ferry_value_retain(details) : ferry_none_create());
    ferry_status status = value ? send_reply(connection, id, FERRY_FLAG_ERROR, value, error)
                                : ferry_fail_memory(error, "an error reply");
    ferry_value_release(value);
    return status;
}

// At most one line a second, since a client can send any number of these.
static void log_untold_failure(const ferry_error *cause) {
    static int64_t quiet_until_ns;
    if (ferry_now_ns() >= quiet_until_ns) {
        quiet_until_ns = ferry_deadline_after(FERRY_SECOND);
        ferry_log(FERRY_LOG_WARNING, "a call that needs no reply failed: %s", cause->message);
    }
}

static void fail(ferry_call *call, const ferry_error *cause, const ferry_value *details) {
    remote_call *self = remote_of(call);
    ferry_guest *guest = self->guest;
    ferry_error error;
    // A service that needs every call notices a missing one, and tells its client.
    if (self->needs_no_reply && cause && !guest->peer.needs_every_call) {
        log_untold_failure(cause);
    }
    // A caller that cannot be told of its error would wait for ever, so then its connection goes.
    if (forget(self) && cause &&
        send_error(guest->connection, self->slot.key, cause, call->has_started, details, &error) &&
        send_error(guest->connection, self->slot.key, cause, call->has_started, NULL, &error)) {
        ferry_connection_close(guest->connection, &error);
    }
    end_call(self);
}

static void destroy(ferry_call *call) {
    release_guest(remote_of(call)->guest);
    free(remote_of(call));
}

static const ferry_frontend frontend = {reply, fail, release_credit, destroy};

// A client pays for the nodes that it declares, so it may not send more.
static ferry_status check_nodes(const ferry_message *message, ferry_error *error) {
    unsigned bits = FERRY_MIN(message->frame.node_bits, FERRY_MAX_NODE_BITS);
    size_t bound = (size_t)1 << FERRY_MAX(bits, FERRY_MIN_NODE_BITS);
    if (message->node_count >= bound) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a call has %zu nodes, but its frame declares fewer than %zu",
                          message->node_count, bound);
    }
    return FERRY_OK;
}

// Takes a call's arguments out of its message's value.
static ferry_status unpack(const ferry_message *message, ferry_call *call, ferry_error *error) {
    if (message->error) {
        return ferry_fail_with(error, message->error);
    }
    if (check_nodes(message, error) != FERRY_OK) {
        return FERRY_INVALID_ARGUMENT;
    }
    const ferry_value *args = message->value;
    const ferry_value *kwargs = NULL;
    bool is_valid = true;
    if (message->frame.flags & FERRY_FLAG_KEYWORDS) {
        args = ferry_value_item(message->value, 0);
        kwargs = ferry_value_item(message->value, 1);
        is_valid = ferry_value_kind(kwargs) == FERRY_KIND_MAP;
    }
    for (size_t index = 0; index < ferry_value_count(kwargs); index++) {
        is_valid &= ferry_value_kind(ferry_map_key(kwargs, index)) == FERRY_KIND_STRING;
    }
    if (!is_valid || ferry_value_kind(args) != FERRY_KIND_TUPLE) {
        return ferry_fail(
            error, FERRY_INVALID_ARGUMENT,
            "a call's arguments must be a tuple, and its keywords a map with string keys");
    }
    call->args = ferry_value_retain(args);
    call->kwargs = ferry_value_retain(kwargs);
    return FERRY_OK;
}

static ferry_status route(ferry_server *server, const ferry_message *message, ferry_call *call,
                          ferry_method **out_method, ferry_error *error) {
    if (server->state != FERRY_SERVER_RUNNING) {
        return ferry_fail(error, FERRY_UNAVAILABLE, "the server is stopping");
    }
    ferry_status status = ferry_methods_find(&server->methods, message->name,
                                             message->frame.name_bytes, out_method, error);
    if (status != FERRY_OK) {
        return status;
    }
    call->stats = &(*out_method)->stats;
    return unpack(message, call, error);
}

static void receive_call(ferry_guest *guest, const ferry_message *message) {
    const ferry_frame *frame = &message->frame;
    ferry_server *server = guest->server;
    ferry_error cause;
    remote_call *self = malloc(sizeof *self);
    uint64_t size_bytes = ferry_call_cost(
        FERRY_MIN(frame->value_bytes, server->party.terms.max_message_bytes), frame->node_bits);
    if (!self || !ferry_account_charge(&guest->account, size_bytes)) {
        ferry_fail(&cause, FERRY_RESOURCE_EXHAUSTED, "%s",
                   self ? "a call came without credit" : "no memory for a call");
        free(self);
        ferry_connection_refuse(guest->connection, &cause);
        return;
    }
    int64_t now_ns = ferry_now_ns();
    *self = (remote_call){
        .call = {.frontend = &frontend,
                 .peer = &guest->peer,
                 .stats = &server->methods.strays,
                 .arrived_ns = now_ns,
                 .deadline_ns = ferry_time_add(now_ns, FERRY_MAX(frame->timeout_ns, 0))},
        .guest = guest,
        .size_bytes = size_bytes,
        .holds_credit = true,
        .needs_no_reply = frame->flags & FERRY_FLAG_NO_REPLY,
    };
    guest->references++;
    ferry_list_append(&server->calls, &self->in_server);
    if (!self->needs_no_reply) {
        ferry_list_append(&guest->calls, &self->in_guest);
        ferry_table_insert(&guest->calls_by_id, &self->slot, frame->id);
    }
    ferry_method *method = NULL;
    ferry_status status = route(server, message, &self->call, &method, &cause);
    ferry_call_open(&self->call);
    if (status == FERRY_OK) {
        ferry_method_dispatch(method, &self->call);
    } else {
        ferry_call_fail(&self->call, &cause, NULL);
    }
    if (message->error && guest->peer.needs_every_call) {
        ferry_connection_refuse(guest->connection, message->error);
    }
    ferry_account_review(&guest->account);
    ferry_call_release(&self->call);
}

static void on_message(void *context, const ferry_message *message) {
    ferry_guest *guest = context;
    ferry_error cause;
    ferry_slot *slot;
    switch (message->frame.type) {
    case FERRY_FRAME_CALL:
        receive_call(guest, message);
        break;
    case FERRY_FRAME_CANCEL:
    case FERRY_FRAME_CONFIRM:
        slot = ferry_table_find(&guest->calls_by_id, message->frame.id);
        if (slot) {
            settle(FERRY_OWNER(slot, remote_call, slot),
                   message->frame.type == FERRY_FRAME_CONFIRM);
        }
        break;
    case FERRY_FRAME_GOODBYE:
        ferry_fail(&cause, FERRY_CANCELLED, "the client said goodbye");
        ferry_connection_close(guest->connection, &cause);
        break;
    default:
        ferry_fail(&cause, FERRY_INVALID_ARGUMENT, "malformed frame: a server takes no type %u",
                   message->frame.type);
        ferry_connection_refuse(guest->connection, &cause);
    }
    ferry_value_release(message->value);
}

static void on_close(void *context, const ferry_error *cause) {
    ferry_guest *guest = context;
    ferry_server *server = guest->server;
    ferry_node_unlink(&guest->node);
    ferry_account_close(&guest->account);
    while (guest->calls.last) {
        remote_call *last = FERRY_OWNER(guest->calls.last, remote_call, in_guest);
        forget(last);
        settle(last, false);
    }
    ferry_connection_release(guest->connection);
    guest->connection = NULL;
    ferry_peer_leave(&guest->peer, server->is_inherited);
    if (server->state == FERRY_SERVER_STOPPING && !server->guests.first) {
        ferry_condition_broadcast(&server->changed);
    }
    release_guest(guest);
}

void ferry_guest_open(void *context, ferry_link *link, const ferry_terms *client) {
    static const ferry_connection_handlers handlers = {on_message, on_close};
    ferry_server *server = context;
    ferry_guest *guest = malloc(sizeof *guest);
    if (!guest) {
        ferry_link_discard(link);
        return;
    }
    *guest = (ferry_guest){.references = 1, .server = server};
    guest->connection =
        ferry_connection_create(link, &server->party.terms, client, &handlers, guest);
    if (!guest->connection) {
        free(guest);
        return;
    }
    server->references++;
    ferry_list_append(&server->guests, &guest->node);
    ferry_account_open(&guest->account, &server->budget, guest->connection, &guest->peer);
}

void ferry_guests_cancel_calls(ferry_server *server, const ferry_error *cause) {
    for (size_t left = server->calls.count; left > 0 && server->calls.first; left--) {
        ferry_node *node = ferry_list_pop(&server->calls);
        ferry_list_append(&server->calls, node);
        ferry_call_cancel(&FERRY_OWNER(node, remote_call, in_server)->call, cause);
    }
}
