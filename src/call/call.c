// A call completes exactly once. Whoever would complete it must `claim` it first, and only the
// first claim succeeds. A reply may let go of the lock, so a call can be complete while its answer
// is still being sent. The claimer's reference keeps it alive until then.
#include "call/call.h"

#include <stdio.h>

#include "call/items.h"
#include "value/spec.h"

#define WAITED_APART "it waited for a full batch, and "

static void on_expiry(ferry_timer *timer) {
    ferry_call *call = FERRY_OWNER(timer, ferry_call, expiry);
    bool is_apart = call->waits_apart && !call->has_started;
    ferry_error cause;
    ferry_fail(&cause, FERRY_DEADLINE_EXCEEDED, "the call's deadline passed on the server%s%s",
               is_apart ? "; " WAITED_APART : "", is_apart ? call->stats->split.reason : "");
    ferry_call_cancel(call, &cause);
}

// A remote caller gives up a moment before the server does, so it has to hear the reason earlier.
// Most calls have run by half time, and cost no message.
FERRY_PINNED static void on_half_time(ferry_timer *timer) {
    ferry_call *call = FERRY_OWNER(timer, ferry_call, expiry);
    ferry_timer_start(timer, call->deadline_ns, on_expiry);
    if (!call->has_started) {
        char text[sizeof WAITED_APART + sizeof call->stats->split.reason];
        snprintf(text, sizeof text, WAITED_APART "%s", call->stats->split.reason);
        call->frontend->note(call, text);
    }
}

void ferry_call_wait_apart(ferry_call *call) {
    if (!call->waits_apart && call->frontend->note && ferry_timer_is_running(&call->expiry)) {
        int64_t now_ns = ferry_now_ns();
        ferry_timer_start(&call->expiry, now_ns + (call->deadline_ns - now_ns) / 2, on_half_time);
    }
    call->waits_apart = true;
}

void ferry_call_open(ferry_call *call) {
    call->references = 1;
    call->is_pending = true;
    call->stats->calls++;
    call->stats->holders++;
    call->stats->pending++;
    if (call->deadline_ns != FERRY_FOREVER) {
        ferry_timer_start(&call->expiry, call->deadline_ns, on_expiry);
    }
}

static void end_pending(ferry_call *call) {
    call->stats->pending -= call->is_pending;
    call->is_pending = false;
}

void ferry_call_start(ferry_call *call, int64_t now_ns) {
    if (!call->has_started) {
        call->has_started = true;
        end_pending(call);
        ferry_histogram_add(&call->stats->queue_time_ns,
                            (uint64_t)FERRY_MAX(now_ns - call->arrived_ns, 0));
    }
}

// Claims the one completion, and holds a reference for the claimer to release.
static bool claim(ferry_call *call) {
    if (call->is_complete) {
        return false;
    }
    call->is_complete = true;
    end_pending(call);
    ferry_timer_stop(&call->expiry);
    if (call->items) {
        ferry_items_close(call->items);
    }
    if (call->in_wait_list.list) {
        ferry_node_unlink(&call->in_wait_list); // Its reference passes to the claimer.
        ferry_call_set_idle(call, false);
    } else {
        call->references++;
    }
    return true;
}

void ferry_call_settle(ferry_call *call, bool is_confirmed) {
    void (*hook)(void *context, bool is_confirmed) FERRY_PINNED = call->on_settled;
    if (hook) {
        call->on_settled = NULL;
        ferry_lock_pin();
        hook(call->settled_context, is_confirmed);
        ferry_lock_unpin();
    }
}

static void send_failure(ferry_call *call, const ferry_error *cause, const ferry_value *details) {
    call->stats->errors++;
    ferry_lock_pin();
    call->frontend->fail(call, cause, details);
    ferry_call_settle(call, false);
    ferry_lock_unpin();
}

static ferry_status send_result(ferry_call *call, const ferry_value *result, ferry_error *error) {
    if (call->items) {
        return ferry_items_finish(call->items, result, error);
    }
    if (!call->returns || call->returns_are_hints) {
        return call->frontend->reply(call, result, error);
    }
    ferry_value *converted;
    ferry_status status = ferry_value_conform(result, call->returns, "result", &converted, error);
    if (status == FERRY_OK) {
        status = call->frontend->reply(call, converted ? converted : result, error);
    }
    ferry_value_release(converted);
    return status;
}

// For the claimer of a call that was to succeed, once it has tried to say so.
static inline void conclude(ferry_call *call, ferry_status status, const ferry_error *error) {
    if (status != FERRY_OK) {
        send_failure(call, error, NULL);
    } else if (call->on_settled && !call->awaits_confirmation) {
        ferry_call_settle(call, true);
    }
    ferry_call_release(call);
}

bool ferry_call_reply_locked(ferry_call *call, const ferry_value *result) {
    if (!claim(call)) {
        return false;
    }
    call->has_started = true;
    ferry_error error;
    ferry_status status =
        result ? send_result(call, result, &error) : ferry_fail_memory(&error, "a result");
    conclude(call, status, &error);
    return true;
}

bool ferry_call_reply(ferry_call *call, const ferry_value *result) {
    ferry_lock();
    bool did_complete = ferry_call_reply_locked(call, result);
    ferry_unlock();
    return did_complete;
}

bool ferry_call_end(ferry_call *call) {
    ferry_lock();
    bool did_complete = claim(call);
    if (did_complete) {
        call->has_started = true;
        ferry_error error;
        ferry_status status = ferry_items_are_declared(call)
                                  ? ferry_items_finish(call->items, NULL, &error)
                                  : ferry_fail_undeclared_items(&error);
        conclude(call, status, &error);
    }
    ferry_unlock();
    return did_complete;
}

bool ferry_call_fail(ferry_call *call, const ferry_error *cause, const ferry_value *details) {
    ferry_lock();
    bool did_complete = claim(call);
    if (did_complete) {
        send_failure(call, cause, details);
        ferry_call_release(call);
    }
    ferry_unlock();
    return did_complete;
}

void ferry_call_cancel(ferry_call *call, const ferry_error *cause) {
    if (claim(call)) {
        ferry_lock_pin();
        send_failure(call, cause, NULL);
        if (call->on_cancel) {
            call->on_cancel(call->cancel_context, call);
        }
        ferry_call_release(call);
        ferry_lock_unpin();
    }
}

ferry_call *ferry_call_retain(ferry_call *call) {
    ferry_lock();
    call->references++;
    ferry_unlock();
    return call;
}

__attribute__((cold, noinline)) static void fail_dropped(ferry_call *call) {
    ferry_error cause;
    ferry_fail(&cause, FERRY_CANCELLED, "the method dropped the call without an answer");
    ferry_call_fail(call, &cause, NULL);
}

__attribute__((noinline)) static void destroy(ferry_call *call) {
    ferry_value_release(call->args);
    ferry_value_release(call->kwargs);
    if (call->items) {
        ferry_items_destroy(call->items);
    }
    call->stats->holders--;
    call->frontend->destroy(call);
}

void ferry_call_release(ferry_call *call) {
    if (!call) {
        return;
    }
    ferry_lock();
    if (call->references == 1 && !call->is_complete) {
        fail_dropped(call);
    }
    if (--call->references == 0) {
        destroy(call);
    }
    ferry_unlock();
}

bool ferry_call_on_cancel(ferry_call *call, void (*hook)(void *context, ferry_call *call),
                          void *context) {
    ferry_lock();
    bool is_open = !call->is_complete;
    call->on_cancel = is_open ? hook : NULL;
    call->cancel_context = context;
    ferry_unlock();
    return is_open;
}

bool ferry_call_on_settled(ferry_call *call, void (*hook)(void *context, bool is_confirmed),
                           void *context) {
    ferry_lock();
    bool is_open = !call->is_complete;
    if (is_open) {
        call->on_settled = hook;
        call->settled_context = context;
    }
    ferry_unlock();
    return is_open;
}

bool ferry_call_is_complete(const ferry_call *call) {
    ferry_lock();
    bool is_complete = call->is_complete;
    ferry_unlock();
    return is_complete;
}

const ferry_value *ferry_call_args(const ferry_call *call) {
    return call->args;
}

const ferry_value *ferry_call_kwargs(const ferry_call *call) {
    return call->kwargs;
}

ferry_peer *ferry_call_peer(const ferry_call *call) {
    return call->peer;
}

int64_t ferry_call_deadline_ns(const ferry_call *call) {
    return call->deadline_ns;
}
