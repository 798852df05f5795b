// The inside of a session: how an order gets to the executor, in this process or another.
#ifndef FERRY_EXECUTOR_SESSION_H
#define FERRY_EXECUTOR_SESSION_H

#include "executor/operations.h"
#include "ferry/session.h"

struct ferry_session {
    size_t references;
    uint64_t scope;
    atomic_uint_fast64_t last_id;
    bool is_closed;

    // Either an executor in this process,
    ferry_executor *executor;
    ferry_workspace *workspace;
    // or a client.
    ferry_client *client;
    char *methods[FERRY_OPERATION_COUNT];
    atomic_uint_fast64_t sent_count; // Of jobs that get no answer.
    // Disposed ids ride on the next request, or on one of their own when the timer is due.
    uint64_t *disposed;
    size_t disposed_count;
    size_t disposed_capacity;
    ferry_timer dispose_timer;
};

// Sends an operation that gets no answer. Takes over `operands`, a tuple, where NULL means that
// memory ran out. `out_ref` is for an operation that makes a ref.
ferry_status ferry_session_send(ferry_session *session, ferry_operation_kind kind,
                                ferry_value *operands, int64_t deadline_ns, ferry_handle *out_ref,
                                ferry_error *error);

// The same for one that is answered, with results as for `ferry_client_call`.
ferry_status ferry_session_ask(ferry_session *session, ferry_operation_kind kind,
                               ferry_value *operands, int64_t deadline_ns, ferry_value **out_value,
                               ferry_value **out_details, ferry_error *error);

#endif
