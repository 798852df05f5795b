#include "rpc/client/sequence.h"

#include <stdio.h>

ferry_future *ferry_future_create(ferry_client *client, int64_t deadline_ns) {
    ferry_future *future = malloc(sizeof *future);
    if (future) {
        *future = (ferry_future){.references = 2, .client = client, .deadline_ns = deadline_ns};
        client->references++;
    }
    return future;
}

ferry_future *ferry_future_retain(ferry_future *future) {
    ferry_lock();
    future->references++;
    ferry_unlock();
    return future;
}

ferry_status ferry_future_confirm(ferry_future *future, ferry_error *error) {
    ferry_lock();
    ferry_connection *connection = future->attempt.delivered_on;
    bool is_lost = connection && (connection->driver.is_closed || connection->is_finishing);
    if (connection && !is_lost) {
        ferry_attempt_settle(&future->attempt, FERRY_FRAME_CONFIRM);
    }
    ferry_unlock();
    return is_lost ? ferry_fail(error, FERRY_UNAVAILABLE,
                                "the connection closed before the reply was confirmed, so the "
                                "server keeps what was in it")
                   : FERRY_OK;
}

static ferry_list failed; // Futures that are still held.

static void log_if_unread(ferry_future *future) {
    ferry_node_unlink(&future->in_failed);
    if (future->is_submitted && !future->is_reported &&
        future->generation == ferry_fork_generation()) {
        future->is_reported = true;
        ferry_warn_unless_repeated("a submitted call failed, and nobody read its future",
                                   future->message ?: ferry_status_name(future->status));
    }
}

void ferry_futures_log_unread(void) {
    ferry_lock();
    while (failed.first) {
        log_if_unread(FERRY_OWNER(failed.first, ferry_future, in_failed));
    }
    ferry_unlock();
}

// For a future that goes with a delivery or a failure in it.
__attribute__((cold, noinline)) static void abandon(ferry_future *future) {
    if (future->attempt.delivered_on) {
        ferry_attempt_settle(&future->attempt, FERRY_FRAME_CANCEL);
    }
    if (future->step) {
        // The failure of a call that was not submitted went straight to its caller.
        ferry_step_forget(future, !future->is_submitted);
    }
    if (future->resend_on) {
        ferry_client_release(future->resend_on);
    }
    if (future->status != FERRY_OK) {
        log_if_unread(future);
    }
}

FERRY_HOT void ferry_future_release(ferry_future *future) {
    if (!future) {
        return;
    }
    ferry_lock();
    bool is_last = --future->references == 0;
    if (is_last && (future->attempt.delivered_on || future->status != FERRY_OK)) {
        abandon(future);
    }
    ferry_unlock();
    if (is_last) {
        ferry_value_release(future->result);
        free(future->message);
        free(future);
    }
}

// Where the call is in flight, or NULL. A callback can see one whose connection has just closed.
static ferry_subchannel *sent_on(const ferry_future *future) {
    return ferry_attempt_subchannel(&future->attempt);
}

FERRY_HOT void ferry_future_note_sent(ferry_future *future, uint8_t flags) {
    if (flags & FERRY_FLAG_NO_REPLY) {
        ferry_future_end(future, NULL, ferry_none_create());
    } else if (future->queued || future->deadline_ns != FERRY_FOREVER) {
        ferry_future_start_timer(future);
    } else {
        ferry_timer_stop(&future->timer);
    }
}

FERRY_HOT ferry_status ferry_future_send(ferry_future *future, const ferry_outgoing *outgoing,
                                         ferry_error *error) {
    ferry_subchannel *subchannel = &future->client->subchannel;
    FERRY_TRY(
        ferry_subchannel_send(subchannel, &future->attempt, outgoing, future->deadline_ns, error));
    if (future->client) {
        ferry_future_note_sent(future, outgoing->frame.flags);
    }
    return FERRY_OK;
}

FERRY_HOT void ferry_future_end(ferry_future *future, const ferry_error *cause,
                                ferry_value *result) {
    ferry_client *client = future->client;
    if (sent_on(future)) {
        ferry_attempt_remove(&future->attempt);
    } else if (future->queued) {
        ferry_backlog_remove(future);
    }
    if (future->kept) {
        ferry_outgoing_destroy(future->kept);
        future->kept = NULL;
    }
    ferry_timer_stop(&future->timer);
    client->eager_count -= future->is_eager;
    future->client = NULL;
    future->result = result;
    if (cause) {
        future->status = cause->code;
        future->generation = ferry_fork_generation();
        future->may_have_run |= cause->may_have_run;
        free(future->message);
        future->message = strdup(cause->message);
        ferry_list_append(&failed, &future->in_failed);
    }
    if (future->step) {
        ferry_step_end(future);
    }
    ferry_condition_broadcast(&future->ended);
    if (future->on_done) {
        ferry_lock_pin();
        future->on_done(future->context, future);
        ferry_lock_unpin();
    }
    ferry_future_release(future);
    ferry_client_update(client);
    ferry_client_release(client);
}

// Returns false if that closed the connection, and so ended the future.
static bool receive_delivery(ferry_future *future, const ferry_message *reply) {
    ferry_future_retain(future);
    future->attempt.delivered_on = ferry_connection_retain(sent_on(future)->connection);
    if (reply->error || !future->attempt.confirms_later) {
        ferry_attempt_settle(&future->attempt,
                             reply->error ? FERRY_FRAME_CANCEL : FERRY_FRAME_CONFIRM);
    }
    bool is_running = future->client;
    ferry_future_release(future);
    return is_running;
}

__attribute__((cold, noinline)) static void keep_note(ferry_future *future, ferry_value *note) {
    size_t size_bytes;
    const char *text = ferry_bytes_get(note, &size_bytes);
    free(future->message);
    future->message = text ? strndup(text, FERRY_MIN(size_bytes, sizeof(ferry_error))) : NULL;
    ferry_value_release(note);
}

void ferry_client_on_reply(ferry_attempt *attempt, const ferry_message *reply) {
    ferry_future *future = FERRY_OWNER(attempt, ferry_future, attempt);
    if (reply->frame.flags & FERRY_FLAG_NOTE) {
        keep_note(future, reply->value);
        return;
    }
    if (reply->frame.flags & FERRY_FLAG_DELIVERY && !receive_delivery(future, reply)) {
        ferry_value_release(reply->value);
        return;
    }
    if (!reply->error && !(reply->frame.flags & FERRY_FLAG_ERROR)) {
        ferry_future_end(future, NULL, reply->value);
        return;
    }
    ferry_error cause;
    const ferry_value *details = NULL;
    if (reply->error) {
        cause = *reply->error;
        cause.may_have_run = true;
    } else {
        int64_t code = ferry_int_get(ferry_value_item(reply->value, 0));
        size_t size_bytes;
        const char *text = ferry_bytes_get(ferry_value_item(reply->value, 2), &size_bytes);
        ferry_fail(&cause, code > 0 && code <= FERRY_UNAUTHENTICATED ? code : FERRY_UNKNOWN, "%.*s",
                   (int)FERRY_MIN(size_bytes, sizeof cause.message), text ? text : "");
        cause.may_have_run = ferry_bool_get(ferry_value_item(reply->value, 1));
        details = ferry_value_item(reply->value, 3);
        if (future->step) {
            ferry_step_note_failure(future->step);
        }
    }
    bool has_details = ferry_value_kind(details) != FERRY_KIND_NONE;
    bool is_from_stop = cause.code == FERRY_UNAVAILABLE && !has_details &&
                        sent_on(future)->health == FERRY_HEALTH_STOPPING;
    // A stream that has begun says that it may have run.
    if (is_from_stop && ferry_route_take_back(future, &cause, false)) {
        ferry_value_release(reply->value);
        return;
    }
    // The server's timer can beat ours, whose error would have named it.
    if (cause.code == FERRY_DEADLINE_EXCEEDED && !has_details &&
        ferry_now_ns() >= future->deadline_ns) {
        size_t size_bytes = strlen(cause.message);
        snprintf(cause.message + size_bytes, sizeof cause.message - size_bytes, " (%.200s)",
                 sent_on(future)->address_text);
    }
    ferry_future_end(future, &cause, has_details ? ferry_value_retain(details) : NULL);
    ferry_value_release(reply->value);
}

// Replies that nobody waits for are read lazily, so look before saying that there is none.
static bool has_ended(ferry_future *future) {
    if (sent_on(future)) {
        ferry_subchannel_poll(sent_on(future));
    }
    return !future->client;
}

void ferry_future_give_up(ferry_future *future, ferry_error *cause) {
    cause->may_have_run = sent_on(future) != NULL;
    if (sent_on(future)) {
        ferry_subchannel_cancel(sent_on(future), &future->attempt);
    }
    if (future->client) {
        ferry_future_end(future, cause, NULL);
    }
}

static void on_timer(ferry_timer *timer) {
    ferry_future *future = ferry_future_retain(FERRY_OWNER(timer, ferry_future, timer));
    ferry_client *client = future->client;
    ferry_error cause;
    if (has_ended(future)) {
        // Just in time.
    } else if (sent_on(future)) {
        ferry_fail(&cause, FERRY_DEADLINE_EXCEEDED, "the deadline passed before %s answered%s%s",
                   sent_on(future)->address_text, future->message ? "; " : "",
                   future->message ?: "");
        // A frozen replica has nothing outstanding once its calls are given up.
        sent_on(future)->wants_probe |= client->replicas && sent_on(future)->probe_id == 0;
        ferry_future_give_up(future, &cause);
    } else if (ferry_now_ns() >= future->deadline_ns) {
        ferry_client_fail_unsent(client, FERRY_DEADLINE_EXCEEDED, &cause);
        ferry_future_give_up(future, &cause);
    } else if (future->queued && !ferry_client_is_connected(client)) {
        ferry_client_fail_unsent(client, FERRY_UNAVAILABLE, &cause);
        ferry_future_give_up(future, &cause);
    } else {
        ferry_future_start_timer(future);
    }
    ferry_future_release(future);
}

FERRY_HOT void ferry_future_start_timer(ferry_future *future) {
    int64_t due_ns = future->deadline_ns;
    if (future->queued) {
        due_ns = FERRY_MIN(due_ns, ferry_deadline_after(future->client->connect_timeout_ns));
    }
    ferry_timer_start(&future->timer, due_ns, on_timer);
}

bool ferry_future_cancel(ferry_future *future) {
    ferry_lock();
    ferry_future_retain(future); // Its callback may drop the last reference.
    future->is_reported = true;
    bool is_running = !has_ended(future);
    if (is_running) {
        ferry_error cause;
        ferry_fail(&cause, FERRY_CANCELLED, "the call was cancelled");
        ferry_future_give_up(future, &cause);
    }
    if (future->step) {
        ferry_step_forget(future, true);
    }
    ferry_future_release(future);
    ferry_unlock();
    return is_running;
}

void ferry_future_set_eager(ferry_future *future, bool is_eager) {
    future->client->eager_count += (size_t)is_eager - future->is_eager;
    future->is_eager = is_eager;
    ferry_client_update(future->client);
}

FERRY_HOT ferry_status ferry_future_wait_once(ferry_future *future, int64_t deadline_ns) {
    if (sent_on(future)) {
        return ferry_subchannel_wait(sent_on(future), &future->ended, deadline_ns);
    }
    ferry_future_set_eager(future, true);
    return ferry_wait(&future->ended, NULL, deadline_ns);
}

FERRY_HOT ferry_status ferry_future_await(ferry_future *future, int64_t deadline_ns,
                                          ferry_error *error) {
    ferry_status status = FERRY_OK;
    while (future->client && status == FERRY_OK) {
        status = ferry_future_wait_once(future, deadline_ns);
    }
    if (status == FERRY_OK || (status != FERRY_CANCELLED && has_ended(future))) {
        return FERRY_OK;
    }
    ferry_fail_wait(error, status, "a call that goes on");
    if (error) {
        error->may_have_run = true;
    }
    return status;
}

ferry_status ferry_future_wait(ferry_future *future, int64_t deadline_ns, ferry_error *error) {
    ferry_lock();
    ferry_status status = ferry_future_await(future, deadline_ns, error);
    ferry_unlock();
    return status;
}

bool ferry_future_is_done(ferry_future *future) {
    ferry_lock();
    bool is_done = has_ended(future);
    ferry_unlock();
    return is_done;
}

__attribute__((cold, noinline)) static void report_failure(ferry_future *future,
                                                           ferry_error *error) {
    ferry_lock();
    future->is_reported = true;
    if (future->step) {
        ferry_step_forget(future, true);
    }
    ferry_unlock();
    if (error) {
        ferry_fail(error, future->status, "%s",
                   future->message ?: ferry_status_name(future->status));
        error->may_have_run = future->may_have_run;
    }
}

FERRY_HOT ferry_status ferry_future_result(ferry_future *future, ferry_value **out_result,
                                           ferry_value **out_details, ferry_error *error) {
    if (out_details) {
        *out_details = NULL;
    }
    if (!ferry_future_is_done(future)) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION, "the call has not ended");
    }
    ferry_value **out = future->status == FERRY_OK ? out_result : out_details;
    if (out) {
        *out = ferry_value_retain(future->result);
    }
    if (future->status != FERRY_OK) {
        report_failure(future, error);
    }
    return future->status;
}

ferry_status ferry_future_on_done(ferry_future *future,
                                  void (*callback)(void *context, ferry_future *future),
                                  void *context, ferry_error *error) {
    ferry_lock();
    bool is_taken = future->on_done != NULL;
    if (!is_taken) {
        future->on_done = callback;
        future->context = context;
        if (future->client) {
            ferry_future_set_eager(future, true);
        } else {
            ferry_lock_pin();
            callback(context, future);
            ferry_lock_unpin();
        }
    }
    ferry_unlock();
    return is_taken ? ferry_fail(error, FERRY_ALREADY_EXISTS, "the future has a callback already")
                    : FERRY_OK;
}
