// The inside of a session: how an order gets to the executor, in this process or another.
#ifndef FERRY_EXECUTOR_SESSION_H
#define FERRY_EXECUTOR_SESSION_H

#include "executor/operations.h"
#include "ferry/session.h"

struct ferry_session {
    size_t references;
    uint64_t scope;
    atomic_uint_fast64_t last_id;
    unsigned generation;
    bool is_closed;
    ferry_list imports;    // That have yet to end.
    ferry_list deliveries; // Values of this process that wait for the courier.
    bool has_courier;

    // Either an executor in this process,
    ferry_executor *executor;
    ferry_workspace *workspace;
    // or a client.
    ferry_client *client;
    ferry_value *source; // The map with which another executor claims its exports.
    char *methods[FERRY_OPERATION_COUNT];
    atomic_uint_fast64_t sent_count; // Of jobs that get no answer.
    // Disposed ids ride on the next request, or on one of their own when the timer is due.
    uint64_t *disposed;
    size_t disposed_count;
    size_t disposed_capacity;
    ferry_timer dispose_timer;
};

// The error of a session that was closed.
ferry_status ferry_session_fail_closed(ferry_error *error);

// Under the lock. FERRY_OK unless the session is lost.
ferry_status ferry_session_check_loss(const ferry_session *session, ferry_error *error);

// Whether its executor is in this process, and was not inherited through a fork.
bool ferry_session_has_workspace(const ferry_session *session);

// Sends an operation that gets no answer. Takes over `operands`, a tuple, where NULL means that
// memory ran out. `out_ref` is for an operation that makes a ref.
ferry_status ferry_session_send(ferry_session *session, ferry_operation_kind kind,
                                ferry_value *operands, int64_t deadline_ns, ferry_handle *out_ref,
                                ferry_error *error);

// Sends an operation that is answered or acknowledged, and waits only for send credit. On FERRY_OK
// the answer comes to `waiter` if the session is in this process, and else to `*out_future`.
ferry_status ferry_session_submit(ferry_session *session, ferry_operation_kind kind,
                                  ferry_value *operands, int64_t deadline_ns, ferry_handle *out_ref,
                                  ferry_local_waiter *waiter, ferry_future **out_future,
                                  ferry_error *error);

// Waits for such an answer, with results as for `ferry_client_call`. Takes over `future`.
ferry_status ferry_session_await(ferry_session *session, ferry_local_waiter *waiter,
                                 ferry_future *future, int64_t deadline_ns, ferry_value **out_value,
                                 ferry_value **out_details, ferry_error *error);

// Gives up such an answer instead.
void ferry_session_abandon(ferry_local_waiter *waiter, ferry_future *future);

// Submits a question and awaits its answer.
ferry_status ferry_session_ask(ferry_session *session, ferry_operation_kind kind,
                               ferry_value *operands, int64_t deadline_ns, ferry_value **out_value,
                               ferry_value **out_details, ferry_error *error);

// Ends the imports of a session that is being freed.
void ferry_session_cancel_imports(ferry_session *session);

#endif
