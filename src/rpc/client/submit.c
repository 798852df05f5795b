// From a request to the wire, straight or by way of the backlog.
#include "base/loop.h"
#include "base/workers.h"
#include "rpc/client/client.h"

#define MAX_BACKLOG_CALLS 65536
#define MAX_BACKLOG_BYTES (256 * FERRY_MIB)

// After this much of one backlog, a thread of the senders' pool turns to other clients.
#define SENDER_TURN_BYTES (16 * FERRY_MIB)

// Checks and measures a request. `*out_owned` is a value that it had to make, or NULL.
static ferry_status prepare(const ferry_client *client, const ferry_request *request,
                            ferry_outgoing *out, ferry_value **out_owned, ferry_error *error) {
    size_t name_bytes;
    if (ferry_check_name(request->method, &name_bytes, error) != FERRY_OK) {
        return FERRY_INVALID_ARGUMENT;
    }
    if ((request->args && ferry_value_kind(request->args) != FERRY_KIND_TUPLE) ||
        (request->kwargs && ferry_value_kind(request->kwargs) != FERRY_KIND_MAP)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a call's arguments must be a tuple, and its keywords a map");
    }
    *out = (ferry_outgoing){.frame = {.type = FERRY_FRAME_CALL,
                                      .flags = request->no_reply ? FERRY_FLAG_NO_REPLY : 0,
                                      .name_bytes = (uint8_t)name_bytes},
                            .method = request->method,
                            .value = request->args};
    bool has_keywords = ferry_value_count(request->kwargs) > 0;
    if (has_keywords || !request->args) {
        ferry_value *args = ferry_value_retain(request->args) ?: ferry_tuple_create(0, NULL);
        *out_owned = has_keywords ? FERRY_TUPLE(args, ferry_value_retain(request->kwargs)) : args;
        out->value = *out_owned;
        out->frame.flags |= has_keywords ? FERRY_FLAG_KEYWORDS : 0;
    }
    ferry_status status = out->value ? ferry_value_measure(out->value, &out->extent, error)
                                     : ferry_fail_memory(error, "a call's arguments");
    uint64_t limit_bytes = client->party.terms.max_message_bytes;
    if (status == FERRY_OK && out->extent.size_bytes > limit_bytes) {
        return ferry_fail_oversized(error, out->extent.size_bytes, limit_bytes, "client");
    }
    out->frame.node_bits = (uint8_t)(64 - __builtin_clzll(out->extent.node_count | 1));
    return status;
}

// Sends a call on a connection that has credit. On failure the future has not ended, unless the
// connection closed meanwhile.
FERRY_HOT static ferry_status send_now(ferry_future *future, const ferry_outgoing *outgoing,
                                       ferry_error *error) {
    ferry_client *client = future->client;
    ferry_connection *connection = client->connection;
    size_t size_bytes = outgoing->extent.size_bytes;
    if (size_bytes > connection->peer.max_message_bytes) {
        return ferry_fail_oversized(error, size_bytes, connection->peer.max_message_bytes,
                                    "server");
    }
    ferry_frame frame = outgoing->frame;
    frame.id = ++client->last_id;
    frame.timeout_ns = FERRY_FOREVER;
    if (future->deadline_ns != FERRY_FOREVER) {
        frame.timeout_ns = future->deadline_ns - ferry_now_ns();
    }
    if (frame.timeout_ns <= 0) {
        return ferry_fail(error, FERRY_DEADLINE_EXCEEDED,
                          "the deadline passed before the call was sent");
    }
    uint64_t cost_bytes = ferry_call_cost(size_bytes, frame.node_bits);
    client->calls_sent++;
    client->bytes_sent += cost_bytes;
    future->end_bytes = ferry_connection_earliest_end(connection, size_bytes);
    ferry_list_append(&client->sent, &future->node);
    ferry_table_insert(&client->sent_by_id, &future->slot, frame.id);
    ferry_status status = ferry_connection_send(connection, frame, outgoing->method,
                                                outgoing->value, &outgoing->extent, error);
    if (!future->client) {
        // If it was given up during its copy, the first cancel came before the call.
        if (future->status != FERRY_OK && client->connection) {
            ferry_frame cancel = {.type = FERRY_FRAME_CANCEL, .id = frame.id};
            ferry_connection_send_frame(client->connection, cancel);
        }
        return FERRY_OK;
    }
    if (status != FERRY_OK) {
        client->calls_sent--;
        client->bytes_sent -= cost_bytes;
    } else if (frame.flags & FERRY_FLAG_NO_REPLY) {
        client->has_sent_no_reply = true;
        client->no_reply_end_bytes = FERRY_MAX(client->no_reply_end_bytes, future->end_bytes);
        ferry_future_end(future, NULL, ferry_none_create());
    } else {
        ferry_future_start_timer(future);
    }
    return status;
}

void ferry_outgoing_free(ferry_outgoing *outgoing) {
    if (outgoing) {
        ferry_value_release((ferry_value *)outgoing->value);
        free(outgoing);
    }
}

// The size of the backlog's first call, or 0 if none can be sent.
static size_t next_bytes(const ferry_client *client) {
    return client->backlog.first && ferry_client_has_credit(client)
               ? ferry_future_at(client->backlog.first)->queued->extent.size_bytes
               : 0;
}

static void send_next(ferry_client *client) {
    ferry_future *future = ferry_future_retain(ferry_future_at(client->backlog.first));
    ferry_outgoing *outgoing = ferry_future_dequeue(future);
    ferry_future_start_timer(future); // The connect timeout must not end it during its copy.
    ferry_error cause;
    if (send_now(future, outgoing, &cause) != FERRY_OK) {
        ferry_future_end(future, &cause, NULL);
    }
    ferry_outgoing_free(outgoing);
    ferry_future_release(future);
}

// It holds the lock once, so `ferry_connection_send` lets go of that to copy.
static void run_sender(void *context) {
    ferry_client *client = context;
    ferry_lock();
    for (size_t turn_bytes = 0; turn_bytes < SENDER_TURN_BYTES && next_bytes(client) > 0;) {
        turn_bytes += next_bytes(client);
        send_next(client);
    }
    client->has_sender = false;
    ferry_condition_broadcast(&client->changed);
    ferry_client_tend(client);
    ferry_client_release(client);
    ferry_unlock();
}

// Not on the shared pool, whose work may itself be waiting for a call.
static bool start_sender(ferry_client *client) {
    static ferry_pool senders = {.thread_name = "ferry-sender"};
    client->has_sender = ferry_pool_submit(&senders, run_sender, client, NULL) == FERRY_OK;
    client->references += client->has_sender;
    return client->has_sender;
}

FERRY_HOT void ferry_client_send_backlog(ferry_client *client) {
    while (next_bytes(client) > 0 && !client->has_sender) {
        if (next_bytes(client) <= FERRY_MAX_INLINE_BYTES || !start_sender(client)) {
            send_next(client);
        }
    }
}

static ferry_status enqueue(ferry_future *future, const ferry_outgoing *outgoing,
                            ferry_error *error) {
    bool was_suspended = ferry_lock_suspend();
    ferry_outgoing *copy = malloc(sizeof *copy + outgoing->frame.name_bytes);
    if (copy) {
        *copy = *outgoing;
        copy->method = memcpy(copy + 1, outgoing->method, outgoing->frame.name_bytes);
        copy->value = ferry_value_copy(outgoing->value);
    }
    ferry_lock_resume(was_suspended);
    ferry_client *client = future->client;
    if (client->loss.code) {
        ferry_outgoing_free(copy);
        return ferry_fail_with(error, &client->loss);
    }
    if (!copy || !copy->value || client->is_closed) {
        ferry_outgoing_free(copy);
        return client->is_closed ? ferry_fail_client_closed(error)
                                 : ferry_fail_memory(error, "a queued call");
    }
    future->queued = copy;
    ferry_list_append(&client->backlog, &future->node);
    client->backlog_bytes += copy->extent.size_bytes;
    ferry_future_start_timer(future);
    return FERRY_OK;
}

typedef enum patience {
    WAIT_FOR_ALL,    // A blocking call, which has no need of a copy.
    WAIT_FOR_CREDIT, // But not for a connection.
    WAIT_FOR_NOTHING,
} patience;

static ferry_status start(ferry_future *future, const ferry_outgoing *outgoing, patience will,
                          ferry_error *error) {
    ferry_client *client = future->client;
    int64_t connect_deadline_ns = 0;
    while (client->backlog.first || client->has_sender || !ferry_client_has_credit(client)) {
        bool has_room =
            client->backlog.count < MAX_BACKLOG_CALLS && client->backlog_bytes < MAX_BACKLOG_BYTES;
        if (has_room &&
            (will == WAIT_FOR_NOTHING || (will == WAIT_FOR_CREDIT && !client->connection))) {
            return enqueue(future, outgoing, error);
        }
        if (will == WAIT_FOR_NOTHING) {
            return ferry_fail(error, FERRY_ABORTED,
                              "%zu calls of %zu bytes wait to be sent to %s, which is the limit; "
                              "let some finish first",
                              client->backlog.count, client->backlog_bytes, client->address_text);
        }
        if (client->connection || connect_deadline_ns == 0) {
            connect_deadline_ns =
                client->connection ? 0 : ferry_deadline_after(client->connect_timeout_ns);
        }
        ferry_status status =
            ferry_client_wait(client, future->deadline_ns, connect_deadline_ns, error);
        if (status != FERRY_OK) {
            return status;
        }
    }
    return send_now(future, outgoing, error);
}

// Whether a failure to send is how the call ended, rather than a fault of the request.
static bool is_outcome(ferry_status status) {
    return status == FERRY_DEADLINE_EXCEEDED || status == FERRY_UNAVAILABLE ||
           status == FERRY_UNAUTHENTICATED;
}

// Holds the lock from here on if it returns FERRY_OK.
FERRY_HOT static ferry_status submit_and_lock(ferry_client *client, const ferry_request *request,
                                              patience will, ferry_future **out_future,
                                              ferry_error *error) {
    ferry_outgoing outgoing;
    ferry_value *owned = NULL;
    ferry_status status = prepare(client, request, &outgoing, &owned, error);
    if (status != FERRY_OK) {
        ferry_value_release(owned);
        return status;
    }
    ferry_lock();
    ferry_error cause;
    ferry_future *future = NULL;
    status = client->is_closed
                 ? ferry_fail(&cause, FERRY_FAILED_PRECONDITION, "the client is closed")
                 : ferry_loop_start(&cause);
    if (status == FERRY_OK) {
        future = ferry_future_create(client, request->deadline_ns ?: FERRY_FOREVER);
        status = future ? FERRY_OK : ferry_fail_memory(&cause, "a future");
    }
    if (status == FERRY_OK) {
        future->confirms_later = request->confirms_later;
        // The future may end, and let go of the client, while the lock is let go.
        client->references++;
        status = start(future, &outgoing, ferry_lock_is_nested() ? WAIT_FOR_NOTHING : will, &cause);
        if (status != FERRY_OK) {
            ferry_future_end(future, &cause, NULL);
        }
        ferry_client_tend(client);
        ferry_client_release(client);
    }
    ferry_value_release(owned);
    if (status != FERRY_OK && !(future && is_outcome(status))) {
        ferry_future_release(future);
        ferry_unlock();
        ferry_fail_with(error, &cause);
        return status;
    }
    *out_future = future;
    return FERRY_OK;
}

ferry_status ferry_client_submit(ferry_client *client, const ferry_request *request,
                                 ferry_future **out_future, ferry_error *error) {
    ferry_status status = submit_and_lock(
        client, request, request->no_wait ? WAIT_FOR_NOTHING : WAIT_FOR_CREDIT, out_future, error);
    if (status == FERRY_OK) {
        (*out_future)->is_submitted = !client->is_internal;
        ferry_unlock();
    }
    return status;
}

FERRY_HOT ferry_status ferry_client_call(ferry_client *client, const ferry_request *request,
                                         ferry_value **out_result, ferry_value **out_details,
                                         ferry_error *error) {
    if (out_details) {
        *out_details = NULL;
    }
    if (ferry_lock_is_held() && !request->no_reply) {
        return ferry_fail_wait(error, FERRY_FAILED_PRECONDITION, "a reply");
    }
    ferry_future *future;
    ferry_status status = submit_and_lock(client, request, WAIT_FOR_ALL, &future, error);
    if (status != FERRY_OK) {
        return status;
    }
    status = ferry_future_await(future, FERRY_FOREVER, error);
    if (status == FERRY_OK) {
        status = ferry_future_result(future, out_result, out_details, error);
    } else if (ferry_future_cancel(future) && error) {
        error->may_have_run = true;
    }
    ferry_future_release(future);
    ferry_unlock();
    return status;
}
