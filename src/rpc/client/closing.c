// What becomes of submitted calls when their client closes or the process exits. They get a grace,
// and the rest are logged. A blocking call gets none, since its thread is there to be told.
#include "rpc/client/replicas.h"

#define EXIT_GRACE_NS (5 * FERRY_SECOND)

static ferry_list clients; // Those that were destroyed too, until their calls end.

static ferry_future *first_with_grace(const ferry_client *client) {
    FERRY_CLIENT_EACH_CALL (future, client) {
        if (future->has_grace) {
            return future;
        }
    }
    return NULL;
}

// Gives the unfinished submitted calls the grace, and returns the first of them.
static ferry_future *begin_grace(const ferry_client *client) {
    FERRY_CLIENT_EACH_CALL (future, client) {
        future->has_grace = future->is_submitted;
    }
    return first_with_grace(client);
}

// Waits for the submitted calls that are unfinished by now. False after an interrupt.
FERRY_LETS_GO static bool await_submitted(ferry_client *client, int64_t deadline_ns) {
    ferry_status status = FERRY_OK;
    ferry_future *next = begin_grace(client);
    for (; next && status == FERRY_OK; next = first_with_grace(client)) {
        status = ferry_future_await(ferry_future_retain(next), deadline_ns, NULL);
        ferry_future_release(next);
    }
    return status != FERRY_CANCELLED;
}

// Logs the submitted calls that are unfinished, as ended by `cause`, once each. Returns their
// number.
static size_t report_unfinished(ferry_client *client, const char *cause) {
    if (!client->is_internal && ferry_client_next_call(client, NULL)) {
        ferry_client_poll(client);
    }
    size_t count = 0;
    size_t sent_count = 0;
    FERRY_CLIENT_EACH_CALL (future, client) {
        count += future->is_submitted;
        sent_count += future->is_submitted && !future->queued;
        future->is_submitted = false;
    }
    if (count > 0) {
        ferry_log(FERRY_LOG_WARNING,
                  "%s cancelled %zu submitted call%s to %s, of which %zu had been sent", cause,
                  count, count == 1 ? "" : "s", client->address_text, sent_count);
    }
    return count;
}

size_t ferry_client_stop(ferry_client *client, int64_t grace_ns) {
    int64_t deadline_ns = ferry_deadline_after(grace_ns);
    ferry_lock();
    bool goes_on = grace_ns > 0 && await_submitted(client, deadline_ns);
    size_t count = report_unfinished(client, "closing the client");
    ferry_client_close_and_wait(client, goes_on ? deadline_ns : 0);
    if (client->replicas) {
        count += ferry_replicas_stop_direct(client, goes_on ? deadline_ns : 0);
    }
    ferry_unlock();
    return count;
}

void ferry_client_close(ferry_client *client) {
    ferry_client_stop(client, 0);
}

// A server reads a client's calls in order, so any answer shows that it has the earlier ones.
static ferry_status await_receipt(ferry_client *client, int64_t deadline_ns, ferry_error *error) {
    ferry_request request = {.method = FERRY_METHOD_METHODS, .deadline_ns = deadline_ns};
    bool was_suspended = ferry_lock_suspend();
    ferry_status status = ferry_client_call(client, &request, NULL, NULL, error);
    ferry_lock_resume(was_suspended);
    return status;
}

static bool is_probed(const ferry_client *client) {
    FERRY_LIST_EACH (node, &client->subchannels) {
        if (ferry_subchannel_is_probed(ferry_subchannel_at(node))) {
            return true;
        }
    }
    return false;
}

// Likewise for each of the connections that were probed.
FERRY_LETS_GO static ferry_status await_probes(ferry_client *client, int64_t deadline_ns,
                                               ferry_error *error) {
    while (is_probed(client)) {
        ferry_client_update(client);
        ferry_status status = ferry_wait(&client->changed, NULL, deadline_ns);
        if (status != FERRY_OK) {
            return ferry_fail_wait(error, status, client->address_text);
        }
    }
    return FERRY_OK;
}

FERRY_LETS_GO static bool flush(ferry_client *client, int64_t deadline_ns) {
    if (!begin_grace(client)) {
        return true;
    }
    bool has_unsent = client->backlog.first || client->has_sender;
    if (has_unsent && await_receipt(client, deadline_ns, NULL) == FERRY_CANCELLED) {
        return false;
    }
    FERRY_LIST_EACH (node, &client->subchannels) {
        ferry_subchannel *subchannel = ferry_subchannel_at(node);
        subchannel->wants_probe |= subchannel->connection && subchannel->attempts.first;
    }
    return await_probes(client, deadline_ns, NULL) != FERRY_CANCELLED;
}

FERRY_LETS_GO static bool await_no_reply_calls(ferry_client *client, int64_t deadline_ns) {
    ferry_status status = FERRY_OK;
    while (client->is_closed && ferry_client_has_connection(client) && status == FERRY_OK) {
        status = ferry_wait(&client->changed, NULL, deadline_ns);
    }
    bool has_asked = false;
    FERRY_LIST_EACH (node, &client->subchannels) {
        ferry_subchannel *subchannel = ferry_subchannel_at(node);
        if (!client->is_closed && subchannel->connection && subchannel->needs_linger) {
            subchannel->needs_linger = false;
            subchannel->wants_probe = has_asked = true;
        }
    }
    ferry_error cause;
    if (has_asked && (status = await_probes(client, deadline_ns, &cause)) != FERRY_OK) {
        ferry_log(FERRY_LOG_WARNING, "at exit, calls that need no reply may be lost: %s",
                  cause.message);
    }
    return status != FERRY_CANCELLED;
}

// The calls are left to end with the process, so that no thread wakes up to an error meanwhile.
FERRY_LETS_GO static bool finish(ferry_client *client, int64_t deadline_ns) {
    bool goes_on = await_submitted(client, deadline_ns);
    report_unfinished(client, "the exit");
    int64_t linger_end_ns = FERRY_MAX(deadline_ns, ferry_deadline_after(FERRY_CLIENT_LINGER_NS));
    return goes_on && await_no_reply_calls(client, linger_end_ns);
}

static ferry_client *retain_client_at(const ferry_node *node) {
    ferry_client *client = node ? FERRY_OWNER(node, ferry_client, in_process) : NULL;
    if (client) {
        client->references++;
    }
    return client;
}

// `step` may let go of the lock, and returns false after an interrupt, which ends the waiting.
static void visit_clients(bool (*step)(ferry_client *, int64_t), int64_t deadline_ns) {
    ferry_lock();
    for (ferry_client *client = retain_client_at(clients.first); client;) {
        if (!client->is_internal && !step(client, deadline_ns)) {
            deadline_ns = 1;
        }
        ferry_client *next = retain_client_at(client->in_process.next);
        ferry_client_release(client);
        client = next;
    }
    ferry_unlock();
}

void ferry_clients_flush(int64_t deadline_ns) {
    visit_clients(flush, deadline_ns);
}

void ferry_clients_finish(int64_t deadline_ns) {
    visit_clients(finish, deadline_ns);
    ferry_futures_log_unread();
}

// What a callback's context pointed at may have gone with `main`.
static bool forget_callbacks(ferry_client *client, int64_t deadline_ns) {
    FERRY_CLIENT_EACH_CALL (future, client) {
        future->on_done = NULL;
    }
    return true;
}

static void on_exit_of_process(void) {
    visit_clients(forget_callbacks, 0);
    ferry_clients_finish(ferry_deadline_after(EXIT_GRACE_NS));
}

static void watch_exit(void) {
    atexit(on_exit_of_process);
}

// Handlers run newest first, and a handshake that the grace waits for may need OpenSSL.
static void watch_exit_before_openssl(void) {
    ferry_openssl_is_usable();
    watch_exit();
}

void ferry_clients_prepare_exit(const ferry_party *party) {
    static pthread_once_t plain_once = PTHREAD_ONCE_INIT;
    static pthread_once_t openssl_once = PTHREAD_ONCE_INIT;
    if (party->token || party->tls) {
        pthread_once(&openssl_once, watch_exit_before_openssl);
    } else {
        pthread_once(&plain_once, watch_exit);
    }
}

void ferry_client_watch_exit(ferry_client *client) {
    ferry_list_append(&clients, &client->in_process);
}
