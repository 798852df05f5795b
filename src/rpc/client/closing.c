// What becomes of submitted calls when their client closes or the process exits. They get a grace,
// and the rest are logged. A blocking call gets none, since its thread is there to be told.
#include "rpc/client/client.h"

#define EXIT_GRACE_NS (5 * FERRY_SECOND)

static ferry_list clients; // Those that were destroyed too, until their calls end.

static void give_grace(const ferry_list *futures) {
    FERRY_LIST_EACH (node, futures) {
        ferry_future_at(node)->has_grace = ferry_future_at(node)->is_submitted;
    }
}

static ferry_future *first_with_grace(const ferry_list *futures) {
    FERRY_LIST_EACH (node, futures) {
        if (ferry_future_at(node)->has_grace) {
            return ferry_future_at(node);
        }
    }
    return NULL;
}

// Gives the unfinished submitted calls the grace, and returns whether there are any.
static bool begin_grace(const ferry_client *client) {
    give_grace(&client->sent);
    give_grace(&client->backlog);
    return first_with_grace(&client->sent) || first_with_grace(&client->backlog);
}

bool ferry_client_await_submitted(ferry_client *client, int64_t deadline_ns) {
    begin_grace(client);
    ferry_status status = FERRY_OK;
    while (status == FERRY_OK) {
        ferry_future *next = first_with_grace(&client->sent) ?: first_with_grace(&client->backlog);
        if (!next) {
            break;
        }
        status = ferry_future_await(ferry_future_retain(next), deadline_ns, NULL);
        ferry_future_release(next);
    }
    return status != FERRY_CANCELLED;
}

static size_t take_submitted(const ferry_list *futures) {
    size_t count = 0;
    FERRY_LIST_EACH (node, futures) {
        count += ferry_future_at(node)->is_submitted;
        ferry_future_at(node)->is_submitted = false;
    }
    return count;
}

size_t ferry_client_report_unfinished(ferry_client *client, const char *cause) {
    // Replies that nobody waits for are read lazily.
    if (!client->is_internal && client->connection && client->sent.first) {
        ferry_connection_poll(client->connection);
    }
    size_t sent_count = take_submitted(&client->sent);
    size_t count = sent_count + take_submitted(&client->backlog);
    if (count > 0) {
        ferry_log(FERRY_LOG_WARNING,
                  "%s cancelled %zu submitted call%s to %s, of which %zu had been sent", cause,
                  count, count == 1 ? "" : "s", client->address_text, sent_count);
    }
    return count;
}

// A server reads a client's calls in order, so any answer shows that it has the earlier ones.
static ferry_status await_receipt(ferry_client *client, int64_t deadline_ns, ferry_error *error) {
    ferry_request request = {.method = FERRY_METHOD_METHODS, .deadline_ns = deadline_ns};
    bool was_suspended = ferry_lock_suspend();
    ferry_status status = ferry_client_call(client, &request, NULL, NULL, error);
    ferry_lock_resume(was_suspended);
    return status;
}

static bool flush(ferry_client *client, int64_t deadline_ns) {
    return !begin_grace(client) || await_receipt(client, deadline_ns, NULL) != FERRY_CANCELLED;
}

static bool await_no_reply_calls(ferry_client *client, int64_t deadline_ns) {
    ferry_error cause;
    ferry_status status = FERRY_OK;
    while (client->is_closed && client->connection && status == FERRY_OK) {
        status = ferry_wait(&client->changed, NULL, deadline_ns);
    }
    if (!client->is_closed && client->connection && client->has_sent_no_reply) {
        client->has_sent_no_reply = false;
        status = await_receipt(client, deadline_ns, &cause);
        if (status != FERRY_OK) {
            ferry_log(FERRY_LOG_WARNING, "at exit, calls that need no reply may be lost: %s",
                      cause.message);
        }
    }
    return status != FERRY_CANCELLED;
}

// The calls are left to end with the process, so that no thread wakes up to an error meanwhile.
static bool finish(ferry_client *client, int64_t deadline_ns) {
    bool goes_on = ferry_client_await_submitted(client, deadline_ns);
    ferry_client_report_unfinished(client, "the exit");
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
}

// What a callback's context pointed at may have gone with `main`.
static bool forget_callbacks(ferry_client *client, int64_t deadline_ns) {
    FERRY_LIST_EACH (node, &client->sent) {
        ferry_future_at(node)->on_done = NULL;
    }
    FERRY_LIST_EACH (node, &client->backlog) {
        ferry_future_at(node)->on_done = NULL;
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

void ferry_client_watch_exit(ferry_client *client) {
    static pthread_once_t plain_once = PTHREAD_ONCE_INIT;
    static pthread_once_t openssl_once = PTHREAD_ONCE_INIT;
    if (client->party.token || client->party.tls) {
        pthread_once(&openssl_once, watch_exit_before_openssl);
    } else {
        pthread_once(&plain_once, watch_exit);
    }
    ferry_lock();
    ferry_list_append(&clients, &client->in_process);
    ferry_unlock();
}
