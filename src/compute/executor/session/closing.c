// How a session ends: by a close, which waits, or after its last release, in the background.
#include "compute/executor/session/session.h"
#include "rpc/client/client.h"

// What a close gives the calls of methods that have yet to end.
#define GRACE_NS (5 * FERRY_SECOND)

static const char *place_of(const ferry_session *session) {
    return session->client ? session->client->address_text : "this process";
}

// Under the lock. A loss is worth an error only if updates may have gone with it.
static ferry_status judge_end(ferry_session *session, bool was_lost, ferry_error *cause) {
    if (cause->code == FERRY_OK ||
        !(was_lost || (session->client && cause->code == FERRY_UNAVAILABLE))) {
        return cause->code;
    }
    ferry_ledger_log_lost_calls(session);
    if (!ferry_ledger_owes_updates(session)) {
        return FERRY_OK;
    }
    ferry_error loss = *cause;
    if (session->client && session->client->loss.code) {
        return ferry_session_check_loss(session, cause); // It says as much.
    }
    return ferry_fail(cause, loss.code, "updates may not have been applied: %s", loss.message);
}

// It leaves a part of the time for the answer.
static int64_t choose_grace(int64_t deadline_ns) {
    int64_t left_ns = FERRY_MAX(deadline_ns ?: FERRY_FOREVER, 0) - ferry_now_ns();
    return FERRY_MIN(left_ns - left_ns / 5, GRACE_NS);
}

ferry_status ferry_session_close(ferry_session *session, int64_t deadline_ns, ferry_error *error) {
    ferry_lock();
    bool was_closed = session->is_closed;
    bool was_lost = ferry_session_check_loss(session, NULL) != FERRY_OK;
    session->is_closed = true;
    ferry_unlock();
    if (was_closed) {
        return FERRY_OK;
    }
    ferry_error cause;
    ferry_value *count = NULL;
    cause.code = ferry_session_ask(session, FERRY_OPERATION_CLOSE,
                                   FERRY_TUPLE(ferry_int_create(choose_grace(deadline_ns))),
                                   deadline_ns, &count, NULL, &cause);
    if (ferry_int_get(count) > 0) {
        ferry_log(FERRY_LOG_WARNING,
                  "closing a session with %s cancelled %" PRId64 " of its calls of methods",
                  place_of(session), ferry_int_get(count));
    }
    ferry_value_release(count);
    ferry_lock();
    ferry_status status = judge_end(session, was_lost, &cause);
    ferry_session_end_workspace(session);
    if (session->client) {
        ferry_client_close(session->client); // Under the lock it does not wait.
    }
    ferry_unlock();
    return status == FERRY_OK ? status : ferry_fail_with(error, &cause);
}

typedef struct departure {
    ferry_session *session;
    ferry_local_waiter waiter;
} departure;

// The departures that have yet to end. A forked child has none of its parent's.
static struct {
    unsigned generation;
    size_t count;
    ferry_condition has_none;
} departures;

static size_t *departure_count(void) {
    if (departures.generation != ferry_fork_generation()) {
        departures.generation = ferry_fork_generation();
        departures.count = 0;
        departures.has_none = (ferry_condition){0};
    }
    return &departures.count;
}

static void log_end(ferry_session *session, bool was_lost, ferry_error cause) {
    // The variables of an executor that this process has closed are of no use to anybody.
    bool is_moot = !session->client && session->executor->is_closed;
    if (!is_moot && judge_end(session, was_lost, &cause) != FERRY_OK) {
        ferry_log(FERRY_LOG_WARNING, "a dropped session with %s failed to update a variable: %s",
                  place_of(session), cause.message);
    }
}

static void end_departure(departure *self, ferry_error cause) {
    log_end(self->session, false, cause);
    ferry_session_release(self->session);
    free(self);
    if (--*departure_count() == 0) {
        ferry_condition_broadcast(&departures.has_none);
    }
}

static void on_left_here(ferry_local_waiter *waiter) {
    ferry_error cause = waiter->failure ? waiter->failure->error : (ferry_error){0};
    ferry_session_abandon(waiter, NULL);
    end_departure(FERRY_OWNER(waiter, departure, waiter), cause);
}

static void on_left(void *self, ferry_future *future) {
    ferry_error cause;
    cause.code = ferry_future_result(future, NULL, NULL, &cause);
    end_departure(self, cause);
}

bool ferry_session_leave(ferry_session *session) {
    if (session->is_closed || !atomic_load(&session->has_sent_effects)) {
        return false;
    }
    session->is_closed = true;
    ferry_error cause;
    cause.code = ferry_session_check_loss(session, &cause);
    departure *self = cause.code == FERRY_OK ? malloc(sizeof *self) : NULL;
    if (!self) {
        cause.code = cause.code ?: ferry_fail_memory(&cause, "finishing its work");
        log_end(session, true, cause);
        return false;
    }
    *self = (departure){.session = session, .waiter.on_answer = on_left_here};
    ++*departure_count();
    ferry_session_retain(session); // The answer may come at once.
    ferry_future *future = NULL;
    ferry_lock_pin(); // So that it does not wait.
    cause.code = ferry_session_submit(session, FERRY_OPERATION_LEAVE,
                                      FERRY_TUPLE(ferry_int_create(FERRY_FOREVER)), FERRY_FOREVER,
                                      NULL, &self->waiter, &future, &cause);
    if (cause.code != FERRY_OK) {
        end_departure(self, cause);
    } else if (future) {
        ferry_future_on_done(future, on_left, self, NULL);
        ferry_future_release(future);
    }
    ferry_lock_unpin();
    ferry_session_release(session);
    return true;
}

ferry_status ferry_sessions_await_released(int64_t deadline_ns, ferry_error *error) {
    ferry_status status = FERRY_OK;
    ferry_lock();
    while (*departure_count() > 0 && status == FERRY_OK) {
        status = ferry_wait(&departures.has_none, NULL, deadline_ns ?: FERRY_FOREVER);
    }
    ferry_unlock();
    return status == FERRY_OK
               ? status
               : ferry_fail_wait(error, status, "the updates and calls of dropped sessions");
}
