// A client's life, and what it does when its subchannel connects or is lost.
#include "rpc/client/client.h"

#include "base/loop.h"

static ferry_future *sent_at(const ferry_node *node) {
    return node ? FERRY_OWNER(node, ferry_future, attempt.node) : NULL;
}

ferry_future *ferry_client_next_call(const ferry_client *client, const ferry_future *previous) {
    bool is_queued = previous && previous->queued;
    ferry_node *sent = previous ? previous->attempt.node.next : client->subchannel.attempts.first;
    if (sent && !is_queued) {
        return sent_at(sent);
    }
    ferry_node *queued = is_queued ? previous->in_backlog.next : client->backlog.first;
    return queued ? FERRY_OWNER(queued, ferry_future, in_backlog) : NULL;
}

// A call that ends after the first `received_bytes` of the connection's stream never ran.
static void fail_sent(ferry_client *client, ferry_error cause, uint64_t received_bytes) {
    for (ferry_future *future; (future = sent_at(client->subchannel.attempts.first));) {
        cause.may_have_run = future->attempt.end_bytes <= received_bytes;
        ferry_future_end(future, &cause, NULL);
    }
}

void ferry_client_on_loss(ferry_client *client, const ferry_error *reason, uint64_t received_bytes,
                          bool has_unsent_no_reply) {
    const char *address = client->address_text;
    client->references++;
    client->loss_count++;
    if (has_unsent_no_reply && !client->is_internal) {
        ferry_log(FERRY_LOG_WARNING, "calls that need no reply never left for %s: %s", address,
                  reason->message);
    }
    // The wait for a connection begins now.
    FERRY_LIST_EACH (node, &client->backlog) {
        ferry_future_start_timer(FERRY_OWNER(node, ferry_future, in_backlog));
    }
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "lost the connection to %s: %s", address,
               reason->message);
    if (client->no_reconnect) {
        client->loss = cause;
    }
    fail_sent(client, cause, received_bytes);
    if (client->no_reconnect) {
        ferry_backlog_fail_all(client, cause, false);
    }
    ferry_client_on_change(client, false);
    ferry_client_release(client);
}

// Fails whoever waits for a connection with `dial_error`, instead of trying again.
static void stop_dialing(ferry_client *client) {
    client->refusal_count++;
    ferry_error refusal;
    ferry_client_fail_unsent(client, client->subchannel.dial_error.code, &refusal);
    ferry_backlog_fail_all(client, refusal, false);
    ferry_condition_broadcast(&client->changed);
}

void ferry_client_on_change(ferry_client *client, bool is_refused) {
    client->references++;
    if (is_refused) {
        stop_dialing(client);
    }
    ferry_condition_broadcast(&client->changed);
    ferry_client_update(client);
    ferry_client_release(client);
}

// Which input should wake the loop while no caller reads the connection.
static ferry_interest interest_of(const ferry_client *client) {
    bool has_sent = client->subchannel.attempts.first;
    if (client->backlog.first || client->eager_count > 0 || (client->is_abandoned && has_sent)) {
        return FERRY_INTEREST_ALL;
    }
    return has_sent ? FERRY_INTEREST_BULK : FERRY_INTEREST_NONE;
}

FERRY_HOT static void update(ferry_task *task) {
    ferry_client *client = FERRY_OWNER(task, ferry_client, update_task);
    client->references++;
    ferry_backlog_send(client);
    bool is_wanted = client->backlog.first || client->changed.waiters.first;
    if (client->subchannel.connection) {
        ferry_connection_set_interest(client->subchannel.connection, interest_of(client));
    } else if (is_wanted && !client->is_closed && !client->loss.code &&
               !ferry_subchannel_dial(&client->subchannel, client->dials_once)) {
        stop_dialing(client);
    }
    ferry_client_release(client);
}

void ferry_client_update(ferry_client *client) {
    ferry_lock_defer(&client->update_task);
}

void ferry_client_disconnect(ferry_client *client, const ferry_error *cause) {
    if (client->subchannel.connection) {
        ferry_subchannel_close(&client->subchannel, cause);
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
    ferry_subchannel_reset_in_child(&client->subchannel);
    fail_sent(client, cause, UINT64_MAX);
    ferry_backlog_fail_all(client, cause, true);
    ferry_subchannel_close(&client->subchannel, &cause);
    ferry_client_release(client);
}

// Ends all calls. Returns whether to wait for the server to hang up: calls that need no reply may
// still be on their way, and a socket that is closed first can lose them.
static bool begin_closing(ferry_client *client) {
    ferry_error cause;
    ferry_fail_client_closed(&cause);
    client->is_closed = true;
    ferry_backlog_fail_all(client, cause, false);
    fail_sent(client, cause, UINT64_MAX);
    ferry_condition_broadcast(&client->changed);
    if (!client->subchannel.connection || !client->subchannel.needs_linger) {
        return false;
    }
    ferry_connection_finish(client->subchannel.connection, cause.message, 0);
    return true;
}

static void finish_closing(ferry_client *client) {
    ferry_error cause;
    ferry_fail_client_closed(&cause);
    ferry_subchannel_close(&client->subchannel, &cause);
}

void ferry_client_close_and_wait(ferry_client *client, int64_t deadline_ns) {
    deadline_ns = FERRY_MAX(deadline_ns, ferry_deadline_after(FERRY_CLIENT_LINGER_NS));
    if (begin_closing(client)) {
        while (client->subchannel.connection &&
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

void ferry_client_release(ferry_client *client) {
    if (client->references > 1) {
        client->references--;
        return;
    }
    if (begin_closing(client)) {
        // The timer keeps the last reference.
        ferry_timer_start(&client->linger_timer, ferry_deadline_after(FERRY_CLIENT_LINGER_NS),
                          end_linger);
        return;
    }
    finish_closing(client);
    ferry_node_unlink(&client->update_task.node);
    ferry_node_unlink(&client->fork_hook.node);
    ferry_node_unlink(&client->in_process);
    ferry_table_clear(&client->subchannel.attempts_by_id);
    ferry_value_release(client->subchannel.idempotent);
    ferry_party_clear(&client->party);
    free(client);
}

static ferry_status configure(ferry_client *client, const char *address,
                              const ferry_client_options *options, ferry_error *error) {
    ferry_subchannel *subchannel = &client->subchannel;
    FERRY_TRY(ferry_address_parse(address, &subchannel->address, error));
    ferry_address_print(&subchannel->address, subchannel->address_text);
    if (subchannel->address.scheme == FERRY_SCHEME_TCP && subchannel->address.port == 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "cannot dial %s: a server has its real port only once it has started",
                          subchannel->address_text);
    }
    ferry_status status =
        ferry_party_init(&client->party, options->token, options->max_message_bytes,
                         options->peer_timeout_ns, error);
    if (status == FERRY_OK && options->tls) {
        status = ferry_tls_create(options->tls, false, &client->party.tls, error);
    }
    client->party.terms.offers_shared_memory = !options->no_shared_memory;
    return status;
}

ferry_status ferry_client_create(const char *address, const ferry_client_options *options,
                                 ferry_client **out_client, ferry_error *error) {
    options = options ? options : &(const ferry_client_options){0};
    ferry_client *client = malloc(sizeof *client);
    if (!client) {
        return ferry_fail_memory(error, "a client");
    }
    *client = (ferry_client){
        .references = 1,
        .address_text = client->subchannel.address_text,
        .connect_timeout_ns = options->connect_timeout_ns ?: FERRY_DEFAULT_CONNECT_TIMEOUT_NS,
        .no_reconnect = options->no_reconnect,
        .subchannel = {.client = client, .party = &client->party},
        .fork_hook.run = on_fork,
        .update_task.run = update,
    };
    ferry_status status = configure(client, address, options, error);
    if (status != FERRY_OK) {
        ferry_party_clear(&client->party);
        free(client);
        return status;
    }
    ferry_fork_add_hook(&client->fork_hook);
    ferry_client_watch_exit(client);
    *out_client = client;
    return FERRY_OK;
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
        return client->subchannel.connection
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
    bool is_connect_limited = !client->subchannel.connection && connect_deadline_ns < deadline_ns;
    size_t refusals_before = client->refusal_count;
    ferry_client_update(client);
    ferry_status status =
        ferry_subchannel_wait(&client->subchannel, &client->changed,
                              is_connect_limited ? connect_deadline_ns : deadline_ns);
    if (client->is_closed) {
        return ferry_fail_client_closed(error);
    }
    if (status == FERRY_OK && client->refusal_count != refusals_before &&
        !client->subchannel.connection) {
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
    while (status == FERRY_OK && !client->subchannel.connection) {
        status = ferry_client_wait(client, deadline_ns, connect_deadline_ns, error);
    }
    ferry_client_release(client);
    ferry_unlock();
    return status;
}
