// Methods whose streams are made in steps.
#include "batch/steps.h"
#include "rpc/server/method.h"

ferry_status ferry_method_check_open_streams(const ferry_method *method, ferry_error *error) {
    if (method->stats.streams >= method->max_pending) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "\"%s\" has its limit of %zu open streams; raise %s", method->name,
                          method->max_pending, ferry_option("max_pending"));
    }
    if (method->stats.kept_bytes > method->item_limits.budget_bytes) {
        return ferry_fail(
            error, FERRY_RESOURCE_EXHAUSTED,
            "the arguments of the %zu open streams of \"%s\" fill the server's budget "
            "of %" PRIu64 " bytes; close some, or raise %s",
            method->stats.streams, method->name, method->item_limits.budget_bytes,
            ferry_option("max_buffered_bytes"));
    }
    return FERRY_OK;
}

// A method may find out only from a call's result that it streams.
static ferry_status declare_items(ferry_call *call, ferry_error *error) {
    const ferry_method *method = FERRY_OWNER(call->stats, ferry_method, stats);
    if (call->is_complete || ferry_items_are_declared(call)) {
        return FERRY_OK;
    }
    if (method->sequences.plan) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "\"%s\" keeps a state for each sequence, so it cannot stream",
                          method->name);
    }
    FERRY_TRY(ferry_method_check_open_streams(method, error));
    if (call->items) {
        ferry_items_close(call->items);
        ferry_items_destroy(call->items);
    }
    return ferry_items_open(call, &method->item_limits, error);
}

ferry_status ferry_batch_open_stream(ferry_batch *batch, void *state, ferry_error *error) {
    ferry_lock();
    ferry_call *call = NULL;
    ferry_error cause;
    ferry_status status = ferry_streams_find_opener(batch, &call, &cause);
    if (status == FERRY_OK) {
        status = declare_items(call, &cause);
    }
    if (status == FERRY_OK) {
        ferry_streams_open(batch, state);
    } else {
        if (ferry_batch_kind_of(batch) == FERRY_BATCH_CALLS) {
            ferry_batch_fail(batch, &cause, NULL, NULL);
        }
        ferry_fail_with(error, &cause);
    }
    ferry_unlock();
    return status;
}

static void drop(const ferry_method *method, void *state) {
    if (method->stream_handler.drop) {
        method->stream_handler.drop(method->context, state);
    }
}

bool ferry_method_run_stream_handler(const ferry_method *method, ferry_batch *batch) {
    const ferry_stream_handler *handler = &method->stream_handler;
    ferry_batch_kind kind = ferry_batch_kind_of(batch);
    if (kind == FERRY_BATCH_DROP) {
        drop(method, ferry_step_state(batch, 0));
        return false;
    }
    void *state = NULL;
    ferry_error cause;
    cause.message[0] = '\0';
    cause.code = kind == FERRY_BATCH_STEP
                     ? handler->step(method->context, batch, &cause)
                     : handler->start(method->context, ferry_batch_args(batch),
                                      ferry_batch_kwargs(batch), &state, &cause);
    if (cause.code != FERRY_OK) {
        ferry_method_fail_batch(method, batch, &cause);
    } else if (kind == FERRY_BATCH_CALLS) {
        if (ferry_batch_open_stream(batch, state, NULL) == FERRY_OK) {
            return true;
        }
        drop(method, state);
    }
    return false;
}
