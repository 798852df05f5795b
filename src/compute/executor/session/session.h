// The inside of a session: how an order gets to the executor, in this process or another.
#ifndef FERRY_COMPUTE_EXECUTOR_SESSION_SESSION_H
#define FERRY_COMPUTE_EXECUTOR_SESSION_SESSION_H

#include "compute/executor/operations.h"
#include "ferry/session.h"

// An operation whose deadline has passed still gets its one try, so it needs time to be sent.
#define FERRY_MIN_SEND_NS (100 * FERRY_MILLISECOND)

struct ferry_session {
    size_t references;
    size_t export_count; // The references that are held for other sessions' imports.
    uint64_t scope;
    atomic_uint_fast64_t last_id;
    unsigned generation;
    bool is_closed;
    bool has_ended_waits;
    ferry_list imports;    // That have yet to end.
    ferry_list deliveries; // Values of this process that wait for the delivery worker.
    size_t delivery_bytes;
    ferry_condition has_delivered;
    bool has_delivery_worker;

    int64_t send_timeout_ns;
    atomic_int_fast64_t allowance_bytes; // What may be sent without asking for room.
    atomic_bool has_void_reservation;    // A send failed after it had asked.

    atomic_bool has_variables;
    atomic_bool has_sent_effects;
    atomic_uint_fast64_t update_count;    // Sent. Any call counts once there are variables.
    atomic_uint_fast64_t confirmed_count; // Those of them that an answer has shown to be settled.
    atomic_bool has_sent_method;          // In a value, which any call of a ref may then run.
    atomic_uint_fast64_t call_count;      // Sent, that may call a method.
    atomic_uint_fast64_t ended_call_count;
    bool has_reported_loss;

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

// For a get of `ref` that has failed, so that the executor does not count on its answer.
void ferry_session_give_up(ferry_session *session, ferry_handle ref, bool was_sent);

// Ends the imports of a session that is being freed.
void ferry_session_cancel_imports(ferry_session *session);

// Under the lock. Frees everything that a session of this process has on its executor.
void ferry_session_end_workspace(ferry_session *session);

// Under the lock, for the last reference. Returns true if it has taken that over, to release it
// once the session's work is done.
bool ferry_session_leave(ferry_session *session);

// The ledger: what a session has sent, and how much of that its executor has taken and confirmed.

// Waits until the executor has room for `order`, whose operands weigh `size_bytes`. Under the lock
// it only counts. Sets `*out_has_asked`, which is for `ferry_ledger_note_sent`.
ferry_status ferry_ledger_await_room(ferry_session *session, const ferry_order *order,
                                     size_t size_bytes, bool *out_has_asked, ferry_error *error);
void ferry_ledger_note_sent(ferry_session *session, const ferry_order *order, bool has_asked,
                            ferry_status status);

// Notes a question in `waiter`. Takes over `operands`, and returns those to send.
ferry_value *ferry_ledger_note_question(ferry_session *session, const ferry_operation *operation,
                                        ferry_value *operands, ferry_local_waiter *waiter);

// Notes how that question ended, and leaves in `*value` what the asker wants. `value` may be NULL.
ferry_status ferry_ledger_note_answer(ferry_session *session, const ferry_local_waiter *waiter,
                                      ferry_status status, ferry_value **value, ferry_error *error);

// Under the lock. Whether updates are unfinished or unconfirmed, and nobody was told of a loss.
bool ferry_ledger_owes_updates(const ferry_session *session);

// For a session that is lost. Logs the calls of methods that no answer has shown to have ended.
void ferry_ledger_log_lost_calls(const ferry_session *session);

#endif
