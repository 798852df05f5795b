// A client's life, and its connection's.
#include "rpc/client/client.h"

#include "base/loop.h"

#define DEFAULT_CONNECT_TIMEOUT_NS (60 * FERRY_SECOND)
#define FIRST_REDIAL_DELAY_NS (2 * FERRY_MILLISECOND)
#define MAX_REDIAL_DELAY_NS (200 * FERRY_MILLISECOND)

static void fail_all(ferry_list *futures, ferry_error cause, bool may_have_run) {
    cause.may_have_run = may_have_run;
    // A callback may add calls, and those are not meant.
    for (size_t left = futures->count; left > 0 && futures->first; left--) {
        ferry_future_end(ferry_future_at(futures->first), &cause, NULL);
    }
}

// A call that was not written to its end never ran.
static void fail_sent(ferry_client *client, ferry_error cause, uint64_t written_bytes) {
    while (client->sent.first) {
        ferry_future *future = ferry_future_at(client->sent.first);
        cause.may_have_run = !client->has_goodbye_for_all && future->end_bytes <= written_bytes;
        ferry_future_end(future, &cause, NULL);
    }
}

static void on_close(void *context, const ferry_error *reason) {
    ferry_client *client = context;
    client->references++;
    uint64_t written_bytes = client->connection->outbox.written_bytes;
    if (client->no_reply_end_bytes > written_bytes && !client->is_internal) {
        ferry_log(FERRY_LOG_WARNING, "calls that need no reply never left for %s: %s",
                  client->address_text, reason->message);
    }
    client->no_reply_end_bytes = 0;
    ferry_connection_release(client->connection);
    client->connection = NULL;
    // The wait for a connection begins now.
    FERRY_LIST_EACH (node, &client->backlog) {
        ferry_future_start_timer(ferry_future_at(node));
    }
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "lost the connection to %s: %s", client->address_text,
               reason->message);
    if (client->no_reconnect) {
        client->loss = cause;
    }
    fail_sent(client, cause, written_bytes);
    if (client->no_reconnect) {
        fail_all(&client->backlog, cause, false);
    }
    ferry_condition_broadcast(&client->changed);
    ferry_client_tend(client);
    ferry_client_release(client);
}

FERRY_HOT static void on_message(void *context, const ferry_message *message) {
    ferry_client *client = context;
    const ferry_frame *frame = &message->frame;
    ferry_slot *slot =
        frame->type == FERRY_FRAME_REPLY ? ferry_table_find(&client->sent_by_id, frame->id) : NULL;
    if (slot) {
        ferry_future_receive(FERRY_OWNER(slot, ferry_future, slot), message);
        return;
    }
    ferry_error cause;
    if (frame->type == FERRY_FRAME_CREDIT) {
        client->call_limit = FERRY_MAX(client->call_limit, frame->call_limit);
        client->byte_limit = FERRY_MAX(client->byte_limit, frame->byte_limit);
        ferry_condition_broadcast(&client->changed);
        ferry_client_tend(client);
    } else if (frame->type == FERRY_FRAME_GOODBYE) {
        client->has_goodbye_for_all = frame->flags & FERRY_FLAG_ALL_ANSWERED;
        ferry_fail(&cause, FERRY_UNAVAILABLE, "%s", ferry_string_get(message->value, NULL) ?: "");
        ferry_connection_close(client->connection, &cause);
    } else if (frame->type != FERRY_FRAME_REPLY) {
        ferry_fail(&cause, FERRY_INVALID_ARGUMENT, "malformed frame: a client takes no type %u",
                   frame->type);
        ferry_connection_refuse(client->connection, &cause);
    }
    ferry_value_release(message->value);
}

// Fails whoever waits for a connection with `dial_error`, instead of trying again.
static void stop_dialing(ferry_client *client) {
    client->refusal_count++;
    ferry_error refusal;
    ferry_client_fail_unsent(client, client->dial_error.code, &refusal);
    fail_all(&client->backlog, refusal, false);
    ferry_condition_broadcast(&client->changed);
}

static void note_failed_dial(ferry_client *client, const ferry_error *cause) {
    bool is_first = client->redial_delay_ns == 0;
    client->redial_delay_ns = is_first
                                  ? FIRST_REDIAL_DELAY_NS
                                  : FERRY_MIN(2 * client->redial_delay_ns, MAX_REDIAL_DELAY_NS);
    client->next_dial_ns = ferry_deadline_after(client->redial_delay_ns);
    client->dial_error = *cause;
    if ((cause->code == FERRY_UNAVAILABLE && !client->dials_once) ||
        cause->code == FERRY_RESOURCE_EXHAUSTED) {
        if (is_first) {
            ferry_log(FERRY_LOG_WARNING, "waiting for a server at %s (%s)", client->address_text,
                      cause->message);
        }
        return;
    }
    stop_dialing(client);
}

static void on_dialed(void *context, ferry_link *link, const ferry_terms *server,
                      const ferry_error *cause) {
    static const ferry_connection_handlers handlers = {on_message, on_close};
    ferry_client *client = context;
    client->references++;
    client->dialer = NULL;
    if (link) {
        client->transport = link->transport;
        client->connection =
            ferry_connection_create(link, &client->party.terms, server, &handlers, client);
        client->calls_sent = 0;
        client->bytes_sent = 0;
        client->call_limit = FERRY_FIRST_CREDIT_CALLS;
        client->byte_limit = FERRY_FIRST_CREDIT_BYTES;
        client->has_goodbye_for_all = false;
        client->has_sent_no_reply = false;
        client->redial_delay_ns = 0;
        client->dial_error.code = FERRY_OK;
    } else {
        note_failed_dial(client, cause);
    }
    ferry_condition_broadcast(&client->changed);
    ferry_client_tend(client);
    ferry_client_release(client);
}

FERRY_HOT static void tend(ferry_task *task) {
    ferry_client *client = FERRY_OWNER(task, ferry_client, tend_task);
    client->references++;
    ferry_client_send_backlog(client);
    bool is_wanted = client->backlog.first || client->changed.waiters.first;
    if (client->connection) {
        bool is_eager = client->backlog.first || client->eager_count > 0 ||
                        (client->is_abandoned && client->sent.first);
        ferry_connection_set_interest(client->connection, is_eager ? FERRY_INTEREST_ALL
                                                          : client->sent.first
                                                              ? FERRY_INTEREST_BULK
                                                              : FERRY_INTEREST_NONE);
    } else if (is_wanted && !client->dialer && !client->is_closed && !client->loss.code) {
        client->dialer = ferry_dialer_start(&client->address, &client->party, client->next_dial_ns,
                                            on_dialed, client);
        if (!client->dialer) {
            ferry_fail_memory(&client->dial_error, "a connection");
            stop_dialing(client);
        }
    }
    ferry_client_release(client);
}

void ferry_client_tend(ferry_client *client) {
    ferry_lock_defer(&client->tend_task);
}

static void hang_up(ferry_client *client, const ferry_error *cause) {
    ferry_dialer_cancel(client->dialer);
    client->dialer = NULL;
    fail_all(&client->backlog, *cause, false);
    ferry_client_disconnect(client, cause);
}

void ferry_client_disconnect(ferry_client *client, const ferry_error *cause) {
    if (client->connection) {
        ferry_connection_close(client->connection, cause);
    }
}

static void disown(const ferry_list *futures) {
    FERRY_LIST_EACH (node, futures) {
        ferry_future_at(node)->on_done = NULL;
        ferry_future_at(node)->is_reported = true;
    }
}

// The parent's calls stay the parent's, which may yet run those that it has not sent. The child
// connects anew when it makes its own.
static void on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    if (stage != FERRY_FORK_CHILD) {
        return;
    }
    ferry_client *client = FERRY_OWNER(hook, ferry_client, fork_hook);
    disown(&client->sent);
    disown(&client->backlog);
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "the call belongs to the process that forked this one");
    client->references += !client->has_sender; // Or else the sender's, which the child lacks.
    client->has_sender = false;
    client->redial_delay_ns = 0;
    client->no_reply_end_bytes = 0;
    fail_all(&client->sent, cause, true);
    fail_all(&client->backlog, cause, true);
    hang_up(client, &cause);
    ferry_client_release(client);
}

// Ends all calls. Returns whether to wait for the server to hang up: calls that need no reply may
// still be on their way, and a socket that is closed first can lose them.
static bool begin_closing(ferry_client *client) {
    ferry_error cause;
    ferry_fail_client_closed(&cause);
    client->is_closed = true;
    fail_all(&client->backlog, cause, false);
    fail_all(&client->sent, cause, true);
    ferry_condition_broadcast(&client->changed);
    if (!client->connection || !client->has_sent_no_reply) {
        return false;
    }
    ferry_connection_finish(client->connection, cause.message, 0);
    return true;
}

static void finish_closing(ferry_client *client) {
    ferry_error cause;
    ferry_fail_client_closed(&cause);
    hang_up(client, &cause);
}

static void close_and_wait(ferry_client *client, int64_t deadline_ns) {
    deadline_ns = FERRY_MAX(deadline_ns, ferry_deadline_after(FERRY_CLIENT_LINGER_NS));
    if (begin_closing(client)) {
        while (client->connection && ferry_wait(&client->changed, NULL, deadline_ns) == FERRY_OK) {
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
    ferry_node_unlink(&client->tend_task.node);
    ferry_node_unlink(&client->fork_hook.node);
    ferry_node_unlink(&client->in_process);
    ferry_table_clear(&client->sent_by_id);
    ferry_party_clear(&client->party);
    free(client);
}

ferry_status ferry_client_create(const char *address, const ferry_client_options *options,
                                 ferry_client **out_client, ferry_error *error) {
    options = options ? options : &(const ferry_client_options){0};
    ferry_client model = {
        .references = 1,
        .connect_timeout_ns = options->connect_timeout_ns ?: DEFAULT_CONNECT_TIMEOUT_NS,
        .no_reconnect = options->no_reconnect,
        .fork_hook.run = on_fork,
        .tend_task.run = tend,
    };
    ferry_status status = ferry_address_parse(address, &model.address, error);
    if (status != FERRY_OK) {
        return status;
    }
    ferry_address_print(&model.address, model.address_text);
    if (model.address.scheme == FERRY_SCHEME_TCP && model.address.port == 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "cannot dial %s: a server has its real port only once it has started",
                          model.address_text);
    }
    status = ferry_party_init(&model.party, options->token, options->max_message_bytes,
                              options->peer_timeout_ns, error);
    if (status == FERRY_OK && options->tls) {
        status = ferry_tls_create(options->tls, false, &model.party.tls, error);
    }
    if (status != FERRY_OK) {
        ferry_party_clear(&model.party);
        return status;
    }
    model.party.terms.offers_shared_memory = !options->no_shared_memory;
    *out_client = malloc(sizeof model);
    if (!*out_client) {
        ferry_party_clear(&model.party);
        return ferry_fail_memory(error, "a client");
    }
    **out_client = model;
    ferry_lock();
    ferry_fork_add_hook(&(*out_client)->fork_hook);
    ferry_unlock();
    ferry_client_watch_exit(*out_client);
    return FERRY_OK;
}

void ferry_client_destroy(ferry_client *client) {
    if (client) {
        ferry_lock();
        if (client->references == 1 && !ferry_lock_is_nested()) {
            close_and_wait(client, 0);
        }
        client->is_abandoned = true;
        ferry_client_tend(client);
        ferry_client_release(client);
        ferry_unlock();
    }
}

size_t ferry_client_stop(ferry_client *client, int64_t grace_ns) {
    int64_t deadline_ns = ferry_deadline_after(grace_ns);
    ferry_lock();
    bool goes_on = grace_ns > 0 && ferry_client_await_submitted(client, deadline_ns);
    size_t count = ferry_client_report_unfinished(client, "closing the client");
    close_and_wait(client, goes_on ? deadline_ns : 0);
    ferry_unlock();
    return count;
}

void ferry_client_close(ferry_client *client) {
    ferry_client_stop(client, 0);
}

const char *ferry_client_transport(ferry_client *client) {
    ferry_lock();
    const char *transport = client->transport;
    ferry_unlock();
    return transport;
}

ferry_status ferry_client_fail_unsent(const ferry_client *client, ferry_status status,
                                      ferry_error *error) {
    const char *address = client->address_text;
    const char *why = client->dial_error.code ? client->dial_error.message : "still connecting";
    switch (status) {
    case FERRY_DEADLINE_EXCEEDED:
        return client->connection
                   ? ferry_fail(error, status,
                                "the deadline passed before %s had room for the call", address)
                   : ferry_fail(error, status, "the deadline passed before %s was reached (%s)",
                                address, why);
    case FERRY_UNAVAILABLE:
        if (client->dials_once) {
            return ferry_fail(error, status, "could not reach %s (%s)", address, why);
        }
        return ferry_fail(error, status, "could not reach %s within connect_timeout of %g s (%s)",
                          address, (double)client->connect_timeout_ns / FERRY_SECOND, why);
    default:
        return ferry_fail(error, status, "cannot use %s: %s", address, why);
    }
}

ferry_status ferry_client_wait(ferry_client *client, int64_t deadline_ns,
                               int64_t connect_deadline_ns, ferry_error *error) {
    if (client->loss.code) {
        return ferry_fail_with(error, &client->loss);
    }
    ferry_connection *connection = client->connection;
    bool is_connect_limited = !connection && connect_deadline_ns < deadline_ns;
    size_t refusals_before = client->refusal_count;
    ferry_client_tend(client);
    if (connection) {
        ferry_connection_retain(connection);
    }
    ferry_status status = ferry_wait(&client->changed, connection ? &connection->source : NULL,
                                     is_connect_limited ? connect_deadline_ns : deadline_ns);
    if (connection) {
        ferry_connection_release(connection);
    }
    if (client->is_closed) {
        return ferry_fail_client_closed(error);
    }
    if (status == FERRY_OK && client->refusal_count != refusals_before && !client->connection) {
        return ferry_client_fail_unsent(client, client->dial_error.code, error);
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
    while (status == FERRY_OK && !client->connection) {
        status = ferry_client_wait(client, deadline_ns, connect_deadline_ns, error);
    }
    ferry_client_release(client);
    ferry_unlock();
    return status;
}
