// The inside of a client and of its futures.
#ifndef FERRY_RPC_CLIENT_CLIENT_H
#define FERRY_RPC_CLIENT_CLIENT_H

#include "base/fork.h"
#include "base/table.h"
#include "ferry/client.h"
#include "net/connection.h"
#include "net/handshake/dialer.h"

// How long closing waits at least for calls that need no reply to arrive.
#define FERRY_CLIENT_LINGER_NS FERRY_SECOND

struct ferry_client {
    size_t references; // The owner's, and one for each unfinished call or thread that waits here.
    ferry_address address;
    char address_text[FERRY_MAX_ADDRESS_BYTES];
    ferry_party party;
    int64_t connect_timeout_ns;
    ferry_fork_hook fork_hook;
    ferry_node in_process;
    bool is_closed;
    bool no_reconnect;
    bool dials_once;   // A call fails with the first attempt that does, instead of waiting.
    bool is_internal;  // The library's own. Its owner ends and reports its calls.
    ferry_error loss;  // With `no_reconnect`, why the connection ended. FERRY_OK until then.
    bool is_abandoned; // The owner has gone.

    ferry_dialer *dialer;
    int64_t redial_delay_ns; // 0 unless the latest attempt failed.
    int64_t next_dial_ns;
    ferry_error dial_error; // Of the latest attempt. Its code is FERRY_OK before there is one.
    size_t refusal_count;   // Attempts that failed for good.
    const char *transport;

    ferry_connection *connection;
    uint64_t last_id;
    uint64_t calls_sent;
    uint64_t bytes_sent;
    uint64_t call_limit;
    uint64_t byte_limit;
    bool has_sent_no_reply;
    uint64_t no_reply_end_bytes; // The `end_bytes` of the latest call that needs no reply.
    bool has_goodbye_for_all;    // The server said that what it has not answered never ran.

    ferry_list sent; // Futures.
    ferry_table sent_by_id;
    ferry_list backlog; // Futures that wait for a connection or for credit, with their inputs.
    size_t backlog_bytes;
    bool has_sender;    // A thread of a pool sends the backlog, and no other call may pass it.
    size_t eager_count; // Futures whose ending somebody wants to hear of without leading the link.

    ferry_condition changed; // The connection, the credit, the backlog, or closing.
    ferry_task tend_task;
    ferry_timer linger_timer;
};

// A call as it goes on the wire.
typedef struct ferry_outgoing {
    ferry_frame frame;
    const char *method;
    const ferry_value *value;
    ferry_extent extent;
} ferry_outgoing;

struct ferry_future {
    size_t references;
    ferry_client *client;   // NULL once the call has ended.
    ferry_node node;        // In the client's `sent` or `backlog`.
    ferry_slot slot;        // Its key is the call's id.
    ferry_outgoing *queued; // In the backlog. It owns its method and value.
    int64_t deadline_ns;
    ferry_timer timer;
    uint64_t end_bytes; // Once sent: see `ferry_connection_earliest_end`.
    bool is_eager;
    bool is_submitted; // By a program, so no thread need be waiting for it.
    bool is_reported;  // Somebody knows that it failed, or will be told.
    bool has_grace;    // A stop or the exit waits for it.
    bool confirms_later;
    ferry_connection *delivered_on; // While its reply is a delivery that is not settled.
    ferry_condition ended;
    void (*on_done)(void *context, ferry_future *future);
    void *context;

    ferry_status status;
    unsigned generation; // Of the process in which it failed.
    bool may_have_run;
    ferry_value *result; // Or the error's details.
    char *message;
};

static inline ferry_future *ferry_future_at(const ferry_node *node) {
    return FERRY_OWNER(node, ferry_future, node);
}

// A copy with its TLS options and all their strings in one block, which the caller frees. NULL when
// memory runs out.
ferry_client_options *ferry_client_options_copy(const ferry_client_options *options);

// As `ferry_client_create`, for a client that `is_internal`.
ferry_status ferry_client_create_internal(const char *address, const ferry_client_options *options,
                                          ferry_client **out_client, ferry_error *error);

// Closes the connection, if there is one. A later call dials again.
void ferry_client_disconnect(ferry_client *client, const ferry_error *cause);

// Arranges, before the lock is let go, for whatever the client's state now asks for: dialling,
// sending the backlog, listening for replies, or closing.
void ferry_client_tend(ferry_client *client);
void ferry_client_release(ferry_client *client);

static inline bool ferry_client_has_credit(const ferry_client *client) {
    return client->connection && client->calls_sent < client->call_limit &&
           client->bytes_sent < client->byte_limit;
}

static inline ferry_status ferry_fail_client_closed(ferry_error *error) {
    return ferry_fail(error, FERRY_CANCELLED, "the client was closed");
}

// Fills `error` for a wait for the server that ended with `status`, and returns that.
ferry_status ferry_client_fail_unsent(const ferry_client *client, ferry_status status,
                                      ferry_error *error);

// Waits until the client has changed, and keeps it dialling. `connect_deadline_ns` applies while it
// has no connection. Any failure is in `error`.
ferry_status ferry_client_wait(ferry_client *client, int64_t deadline_ns,
                               int64_t connect_deadline_ns, ferry_error *error);

// Sends the backlog for as long as there is credit. Large calls are left to a thread that can copy
// them without the lock.
void ferry_client_send_backlog(ferry_client *client);

// Waits for the submitted calls that are unfinished by now. False after an interrupt.
bool ferry_client_await_submitted(ferry_client *client, int64_t deadline_ns);

// Logs the submitted calls that are unfinished, as ended by `cause`, once each. Returns their
// number.
size_t ferry_client_report_unfinished(ferry_client *client, const char *cause);

// Has the exit give `client`'s calls their grace, until `in_process` is unlinked. Without the lock.
void ferry_client_watch_exit(ferry_client *client);

// A future with two references: the caller's, and one that lasts until it ends.
ferry_future *ferry_future_create(ferry_client *client, int64_t deadline_ns);

// Starts the timer of a future that is sent or in the backlog.
void ferry_future_start_timer(ferry_future *future);

// Takes a future out of the backlog. The caller frees what this returns.
ferry_outgoing *ferry_future_dequeue(ferry_future *future);
void ferry_outgoing_free(ferry_outgoing *outgoing);

// Ends a future that has not ended. It takes over `result`, which with a `cause` is its details.
void ferry_future_end(ferry_future *future, const ferry_error *cause, ferry_value *result);

// Ends a future with what a reply says. Takes over the message's value.
void ferry_future_receive(ferry_future *future, const ferry_message *reply);

// `ferry_future_wait`, for a caller that holds the lock once.
ferry_status ferry_future_await(ferry_future *future, int64_t deadline_ns, ferry_error *error);

#endif
