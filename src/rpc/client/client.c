// A client's life, and what it does when a subchannel connects, hears of a stop or is lost.
#include "rpc/client/client.h"

#include "base/loop.h"
#include "net/advertise.h"
#include "rpc/client/replicas.h"

static ferry_future *sent_at(const ferry_node *node) {
    return node ? FERRY_OWNER(node, ferry_future, attempt.node) : NULL;
}

// The first call in flight on the subchannel at `node`, or on one after it.
static ferry_future *first_sent(const ferry_node *node) {
    while (node && !ferry_subchannel_at(node)->attempts.first) {
        node = node->next;
    }
    return node ? sent_at(ferry_subchannel_at(node)->attempts.first) : NULL;
}

ferry_future *ferry_client_next_call(const ferry_client *client, const ferry_future *previous) {
    bool is_queued = previous && previous->queued;
    ferry_future *sent = NULL;
    if (!previous) {
        sent = first_sent(client->subchannels.first);
    } else if (!is_queued) {
        sent = sent_at(previous->attempt.node.next)
                   ?: first_sent(ferry_attempt_subchannel(&previous->attempt)->in_client.next);
    }
    ferry_node *queued = is_queued ? previous->in_backlog.next : client->backlog.first;
    return sent ?: queued ? FERRY_OWNER(queued, ferry_future, in_backlog) : NULL;
}

void ferry_client_visit(ferry_client *client, void (*visit)(ferry_subchannel *subchannel)) {
    ferry_lock_pin();
    client->references++;
    for (size_t left = client->subchannels.count; left > 0; left--) {
        ferry_subchannel *subchannel = ferry_subchannel_at(ferry_list_rotate(&client->subchannels));
        if (subchannel->connection) {
            visit(subchannel);
        }
    }
    ferry_client_release(client);
    ferry_lock_unpin();
}

void ferry_client_poll(ferry_client *client) {
    ferry_client_visit(client, ferry_subchannel_poll);
}

bool ferry_client_has_connection(const ferry_client *client) {
    FERRY_LIST_EACH (node, &client->subchannels) {
        if (ferry_subchannel_at(node)->connection) {
            return true;
        }
    }
    return false;
}

static void fail_all_sent(ferry_client *client, ferry_error cause) {
    cause.may_have_run = true;
    for (ferry_future *future; (future = first_sent(client->subchannels.first));) {
        ferry_future_end(future, &cause, NULL);
    }
}

// Closing one may free it, or run callbacks.
static void close_subchannels(ferry_client *client, const ferry_error *cause) {
    for (ferry_node *node = client->subchannels.first; node;) {
        ferry_subchannel *subchannel = ferry_subchannel_at(node);
        bool was_connected = subchannel->connection;
        node = node->next;
        ferry_subchannel_close(subchannel, cause);
        node = was_connected ? client->subchannels.first : node;
    }
}

// The wait for a connection begins now.
static void restart_timers(ferry_client *client) {
    FERRY_LIST_EACH (node, &client->backlog) {
        ferry_future_start_timer(FERRY_OWNER(node, ferry_future, in_backlog));
    }
}

void ferry_client_on_loss(ferry_subchannel *subchannel, const ferry_error *reason,
                          uint64_t received_bytes, bool has_unsent_no_reply) {
    ferry_client *client = subchannel->client;
    const char *address = subchannel->address_text;
    client->references++;
    if (has_unsent_no_reply && !client->is_internal) {
        ferry_log(FERRY_LOG_WARNING, "calls that need no reply never left for %s: %s", address,
                  reason->message);
    }
    if (!subchannel->is_retired) {
        restart_timers(client);
    }
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "lost the connection to %s: %s", address,
               reason->message);
    if (client->no_reconnect) {
        client->loss = cause;
    }
    // A call that ends after the first `received_bytes` of the connection's stream never ran.
    for (ferry_future *future; (future = sent_at(subchannel->attempts.first));) {
        cause.may_have_run = future->attempt.end_bytes <= received_bytes;
        if (!ferry_route_take_back(future, &cause, subchannel->has_goodbye_for_all)) {
            ferry_future_end(future, &cause, NULL);
        }
    }
    if (client->no_reconnect) {
        ferry_backlog_fail_all(client, cause, false);
    }
    if (subchannel->is_retired) {
        ferry_subchannel_clear(subchannel);
        free(subchannel);
        subchannel = &client->subchannel;
    }
    ferry_client_on_change(subchannel, false);
    ferry_client_release(client);
}

void ferry_client_stop_dialing(ferry_client *client) {
    client->refusal_count++;
    ferry_error refusal;
    ferry_client_fail_unsent(client, client->subchannel.dial_error.code, &refusal);
    ferry_backlog_fail_all(client, refusal, false);
    ferry_condition_broadcast(&client->changed);
}

void ferry_client_on_change(ferry_subchannel *subchannel, bool is_refused) {
    ferry_client *client = subchannel->client;
    client->references++;
    if (subchannel->connection && subchannel->health == FERRY_HEALTH_STOPPING &&
        !subchannel->is_retired && !client->no_reconnect) {
        ferry_subchannel_retire(subchannel);
        restart_timers(client);
    }
    if (subchannel != &client->subchannel && !subchannel->is_retired) {
        is_refused = ferry_replicas_note(subchannel, is_refused);
    }
    if (is_refused) {
        ferry_client_stop_dialing(client);
    }
    ferry_condition_broadcast(&client->changed);
    ferry_client_update(client);
    if (client->on_change) {
        client->on_change(client->change_context);
    }
    ferry_client_release(client);
}

void ferry_client_disconnect(ferry_client *client, const ferry_error *cause) {
    if (ferry_client_has_connection(client)) {
        client->references++;
        close_subchannels(client, cause);
        ferry_client_release(client);
    }
}

// The parent's calls stay the parent's, which may yet run those that it has not sent. The child
// connects anew when it makes its own.
static void on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    if (stage != FERRY_FORK_CHILD) {
        return;
    }
    ferry_client *client = FERRY_OWNER(hook, ferry_client, fork_hook);
    FERRY_CLIENT_EACH_CALL (future, client) {
        future->on_done = NULL;
        future->is_reported = true;
    }
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "the call belongs to the process that forked this one");
    client->references += !client->has_sender; // Or else the sender's, which the child lacks.
    client->has_sender = false;
    FERRY_LIST_EACH (node, &client->subchannels) {
        ferry_subchannel_reset_in_child(ferry_subchannel_at(node));
    }
    fail_all_sent(client, cause);
    ferry_backlog_fail_all(client, cause, true);
    close_subchannels(client, &cause);
    if (client->replicas) {
        ferry_replicas_reset_in_child(client);
    }
    ferry_client_release(client);
}

static void close_or_linger(ferry_subchannel *subchannel) {
    ferry_error cause;
    ferry_fail_client_closed(&cause);
    if (subchannel->needs_linger) {
        ferry_connection_finish(subchannel->connection, cause.message, 0);
    } else {
        ferry_subchannel_close(subchannel, &cause);
    }
}

// Ends all calls. Returns whether to wait for servers to hang up: calls that need no reply may
// still be on their way, and a socket that is closed first can lose them.
static bool begin_closing(ferry_client *client) {
    ferry_error cause;
    ferry_fail_client_closed(&cause);
    client->is_closed = true;
    ferry_backlog_fail_all(client, cause, false);
    fail_all_sent(client, cause);
    ferry_condition_broadcast(&client->changed);
    ferry_client_visit(client, close_or_linger);
    return ferry_client_has_connection(client);
}

static void finish_closing(ferry_client *client) {
    ferry_error cause;
    ferry_fail_client_closed(&cause);
    close_subchannels(client, &cause);
}

void ferry_client_close_and_wait(ferry_client *client, int64_t deadline_ns) {
    deadline_ns = FERRY_MAX(deadline_ns, ferry_deadline_after(FERRY_CLIENT_LINGER_NS));
    if (begin_closing(client)) {
        while (ferry_client_has_connection(client) &&
               ferry_wait(&client->changed, NULL, deadline_ns) == FERRY_OK) {
        }
    }
    finish_closing(client);
}

static void end_linger(ferry_timer *timer) {
    ferry_client *client = FERRY_OWNER(timer, ferry_client, linger_timer);
    finish_closing(client);
    ferry_client_release(client);
}

static void free_client(ferry_client *client) {
    ferry_replicas_destroy(client);
    ferry_subchannel_clear(&client->subchannel);
    ferry_party_clear(&client->party);
    free(client);
}

__attribute__((cold, noinline)) static void release_last(ferry_client *client) {
    if (begin_closing(client)) {
        // The timer keeps the last reference.
        ferry_timer_start(&client->linger_timer, ferry_deadline_after(FERRY_CLIENT_LINGER_NS),
                          end_linger);
        return;
    }
    finish_closing(client);
    ferry_timer_stop(&client->tick_timer);
    ferry_node_unlink(&client->update_task.node);
    ferry_node_unlink(&client->fork_hook.node);
    ferry_node_unlink(&client->in_process);
    free_client(client);
}

void ferry_client_release(ferry_client *client) {
    if (client->references > 1) {
        client->references--;
    } else {
        release_last(client);
    }
}

static ferry_status parse(const char *text, ferry_address_list *addresses, ferry_error *error) {
    FERRY_TRY(ferry_address_list_parse(addresses, text, error));
    for (size_t index = 0; index < addresses->count; index++) {
        const ferry_address *address = &addresses->items[index];
        if (address->scheme == FERRY_SCHEME_TCP && address->port == 0) {
            char printed[FERRY_MAX_ADDRESS_BYTES];
            ferry_address_print(address, printed);
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "cannot dial %s: a server has its real port only once it has started",
                              printed);
        }
    }
    return FERRY_OK;
}

static ferry_status allocate(const ferry_address *address, const ferry_client_options *options,
                             ferry_client **out_client, ferry_error *error) {
    ferry_client *client = *out_client = malloc(sizeof *client);
    if (!client) {
        return ferry_fail_memory(error, "a client");
    }
    *client = (ferry_client){
        .references = 1,
        .address_text = client->subchannel.address_text,
        .connect_timeout_ns = options->connect_timeout_ns ?: FERRY_DEFAULT_CONNECT_TIMEOUT_NS,
        .no_reconnect = options->no_reconnect,
        .fork_hook.run = on_fork,
        .update_task.run = ferry_client_run_update,
    };
    ferry_subchannel_init(&client->subchannel, client, &client->party, address);
    ferry_list_append(&client->subchannels, &client->subchannel.in_client);
    ferry_status status =
        ferry_party_init(&client->party, options->token, options->max_message_bytes,
                         options->peer_timeout_ns, error);
    if (status == FERRY_OK && options->tls) {
        status = ferry_tls_create(options->tls, false, &client->party.tls, error);
    }
    client->party.terms.offers_shared_memory = !options->no_shared_memory;
    return status;
}

// Under the lock. Takes over `client`, which may be NULL or half built unless `status` is FERRY_OK.
static ferry_status hand_over(ferry_client *client, ferry_status status,
                              ferry_client **out_client) {
    if (status == FERRY_OK) {
        ferry_fork_add_hook(&client->fork_hook);
        ferry_client_watch_exit(client);
        *out_client = client;
    } else if (client) {
        free_client(client);
    }
    return status;
}

ferry_status ferry_client_create(const char *address, const ferry_client_options *options,
                                 ferry_client **out_client, ferry_error *error) {
    options = options ? options : &(const ferry_client_options){0};
    ferry_address_list addresses = {0};
    ferry_client *client = NULL;
    ferry_status status = parse(address, &addresses, error);
    if (status == FERRY_OK) {
        status = allocate(addresses.items, options, &client, error);
    }
    if (status == FERRY_OK && (addresses.count > 1 || ferry_address_is_folder(addresses.items))) {
        status = ferry_replicas_create(client, &addresses, options, error);
    }
    free(addresses.items);
    if (status == FERRY_OK) {
        ferry_clients_prepare_exit(&client->party);
    }
    ferry_lock();
    status = hand_over(client, status, out_client);
    ferry_unlock();
    return status;
}

ferry_status ferry_client_create_beside(const ferry_client *other, const ferry_address *address,
                                        const ferry_client_options *options,
                                        ferry_client **out_client, ferry_error *error) {
    ferry_client_options same = *options;
    same.token = other->party.token ?: ""; // The environment may have changed.
    ferry_client *client = NULL;
    ferry_status status = allocate(address, &same, &client, error);
    return hand_over(client, status, out_client);
}

void ferry_client_destroy(ferry_client *client) {
    if (client) {
        ferry_lock();
        if (client->references == 1 && !ferry_lock_is_pinned()) {
            ferry_client_close_and_wait(client, 0);
        }
        client->is_abandoned = true;
        ferry_client_update(client);
        ferry_client_release(client);
        ferry_unlock();
    }
}

const char *ferry_client_transport(ferry_client *client) {
    ferry_lock();
    const char *transport = client->subchannel.transport;
    ferry_unlock();
    return transport;
}

ferry_status ferry_client_fail_unsent(const ferry_client *client, ferry_status status,
                                      ferry_error *error) {
    const char *address = client->address_text;
    const char *why = client->subchannel.dial_error.code ? client->subchannel.dial_error.message
                                                         : "still connecting";
    switch (status) {
    case FERRY_DEADLINE_EXCEEDED:
        return ferry_client_is_connected(client)
                   ? ferry_fail(error, status,
                                "the deadline passed before %s had room for the call", address)
                   : ferry_fail(error, status, "the deadline passed before %s was reached (%s)",
                                address, why);
    case FERRY_UNAVAILABLE:
        if (client->dials_once) {
            return ferry_fail(error, status, "could not reach %s (%s)", address, why);
        }
        return ferry_fail(error, status, "could not reach %s within %s of %g s (%s)", address,
                          ferry_option("connect_timeout"),
                          (double)client->connect_timeout_ns / FERRY_SECOND, why);
    default:
        return ferry_fail(error, status, "cannot use %s: %s", address, why);
    }
}

ferry_status ferry_client_wait(ferry_client *client, int64_t deadline_ns,
                               int64_t connect_deadline_ns, ferry_error *error) {
    if (client->loss.code) {
        return ferry_fail_with(error, &client->loss);
    }
    bool is_connect_limited =
        !ferry_client_is_connected(client) && connect_deadline_ns < deadline_ns;
    size_t refusals_before = client->refusal_count;
    ferry_client_update(client);
    ferry_status status =
        ferry_subchannel_wait(&client->subchannel, &client->changed,
                              is_connect_limited ? connect_deadline_ns : deadline_ns);
    if (client->is_closed) {
        return ferry_fail_client_closed(error);
    }
    if (status == FERRY_OK && client->refusal_count != refusals_before &&
        !ferry_client_is_connected(client)) {
        return ferry_client_fail_unsent(client, client->subchannel.dial_error.code, error);
    }
    if (status == FERRY_DEADLINE_EXCEEDED) {
        return ferry_client_fail_unsent(client, is_connect_limited ? FERRY_UNAVAILABLE : status,
                                        error);
    }
    return status == FERRY_OK ? status : ferry_fail_wait(error, status, client->address_text);
}

ferry_status ferry_client_connect(ferry_client *client, int64_t deadline_ns, ferry_error *error) {
    int64_t connect_deadline_ns = ferry_deadline_after(client->connect_timeout_ns);
    ferry_lock();
    client->references++;
    ferry_status status = client->is_closed
                              ? ferry_fail(error, FERRY_FAILED_PRECONDITION, "the client is closed")
                              : ferry_loop_start(error);
    while (status == FERRY_OK && !ferry_client_is_connected(client)) {
        status = ferry_client_wait(client, deadline_ns, connect_deadline_ns, error);
    }
    ferry_client_release(client);
    ferry_unlock();
    return status;
}
