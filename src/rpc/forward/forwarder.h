// The inside of a parent. All of it runs under a pin.
//
// A relay is one call on its way through. It is in exactly one list: the forwarder's `waiting` or
// `suspects` until it has a worker, then that worker's `unsent` until there is credit, and then its
// `sent`. The call keeps its arguments and its client's credit throughout, so nothing is copied to
// wait or to be sent again, and the server's budget bounds every list.
//
// Completing a call, and any send, may close a connection and so end any other relay. Whatever is
// used after one of those is held by a reference.
#ifndef FERRY_RPC_FORWARD_FORWARDER_H
#define FERRY_RPC_FORWARD_FORWARDER_H

#include "rpc/client/client.h"
#include "rpc/client/roster.h"
#include "rpc/forward/mirror.h"
#include "rpc/forward/protocol.h"

// The two that take new calls come first, and the better one before the other.
typedef enum ferry_worker_state {
    FERRY_WORKER_SERVING,
    FERRY_WORKER_NOT_READY,
    FERRY_WORKER_CONNECTING,
    FERRY_WORKER_DRAINING,
    FERRY_WORKER_DRAINED,
    FERRY_WORKER_LOST,
} ferry_worker_state;

typedef struct ferry_worker {
    size_t references; // One until it is removed, and one for each of its relays and sequences.
    ferry_forwarder *forwarder;
    ferry_node node;
    uint64_t chosen_at;     // The forwarder's `choice_count` then, so that equals take turns.
    ferry_client *client;   // NULL once it is lost.
    ferry_future *question; // For its methods, or once it drains for its last statistics.
    ferry_value *methods;   // As it described them. NULL until then.
    ferry_value *announced; // Of the state frame that came before that. Only its address matters.
    int64_t hurried_ns;
    ferry_list unsent;
    ferry_list sent;
    ferry_list sequences;
    size_t suspect_count;
    bool is_draining;
    bool is_drained;
    char name[];
} ferry_worker;

struct ferry_forwarder {
    ferry_server *server;
    char *token;
    int64_t wait_timeout_ns;
    ferry_list workers; // Oldest first. Only the program adds and removes them.
    uint64_t choice_count;
    ferry_value *methods; // What the server mirrors. A worker that has the same shares it.
    ferry_list waiting;
    ferry_list suspects; // Calls that may have killed a worker.
    bool holds_readiness;
    ferry_task review_task;
    ferry_timer review_timer;
    ferry_roster roster;
    size_t own_question_count; // For statistics, by threads of this process.
    ferry_condition answered;
};

typedef struct ferry_relayed_sequence ferry_relayed_sequence;

typedef struct ferry_relay {
    size_t references; // One until it ends.
    ferry_call *call;
    ferry_method *method;
    ferry_node node;
    ferry_worker *worker;
    int64_t waiting_since_ns;
    ferry_future *future; // While it is sent, it has one of these two.
    ferry_stream *stream;
    bool is_sent;
    bool is_reading; // Its stream's callback is set, or its items are being passed on.
    bool has_ended;
    bool may_have_run;  // In a worker that it had before.
    bool may_take_last; // A suspect need not leave another worker serving.

    ferry_relayed_sequence *sequence; // NULL unless it is a step.
    ferry_node in_sequence;
    ferry_step_name step; // It owns the values.
} ferry_relay;

static inline ferry_mirror *ferry_mirror_of(const ferry_method *method) {
    return method->context;
}

static inline ferry_worker *ferry_worker_at(const ferry_node *node) {
    return FERRY_OWNER(node, ferry_worker, node);
}

static inline ferry_relay *ferry_relay_at(const ferry_node *node) {
    return FERRY_OWNER(node, ferry_relay, node);
}

// forwarder.c

ferry_worker_state ferry_worker_state_of(const ferry_worker *worker);
ferry_worker *ferry_worker_retain(ferry_worker *worker);
void ferry_worker_release(ferry_worker *worker); // Accepts NULL.

// Makes a call of a reserved method, and ignores its reply. Takes over `args`, and gives the worker
// up if that is NULL or cannot be sent.
FERRY_PINNED void ferry_worker_tell(ferry_worker *worker, const char *method, ferry_value *args);

// Arranges for whatever the workers' states and the waiting calls now ask for.
void ferry_forwarder_review(ferry_forwarder *self);

// placement.c

// Gives a relay that is in no list to a worker, or has it wait for one.
FERRY_PINNED void ferry_relay_place(ferry_relay *relay);

// The same for all that wait. Returns when it has to look again, if nothing changes before.
FERRY_PINNED int64_t ferry_forwarder_place_all(ferry_forwarder *self);

// How many workers take new calls.
size_t ferry_forwarder_count_open(const ferry_forwarder *self);

// relay.c

// A mirrored method's `relay`.
void ferry_relay_start(ferry_method *method, ferry_call *call, const ferry_step_name *step);

// For the first of its worker's `unsent`.
FERRY_PINNED void ferry_relay_send(ferry_relay *relay);

// Takes it from its list and its worker.
FERRY_PINNED void ferry_relay_detach(ferry_relay *relay);

// For one that no worker has.
FERRY_PINNED void ferry_relay_fail(ferry_relay *relay, ferry_error *cause);

// callers.c

// Makes a new relay a step of its sequence, which the first step opens.
FERRY_PINNED ferry_status ferry_relay_join_sequence(ferry_relay *relay, const ferry_step_name *step,
                                                    ferry_error *error);

// For a step that ends. `has_succeeded` and its call's `has_started` say what became of the state.
FERRY_PINNED void ferry_relay_leave_sequence(ferry_relay *relay, bool has_succeeded);

// Where a sequence's steps go. NULL until the first has been given a worker.
ferry_worker *ferry_relayed_sequence_worker(const ferry_relayed_sequence *sequence);
void ferry_relayed_sequence_settle(ferry_relayed_sequence *sequence, ferry_worker *worker);

// For a worker that is lost.
FERRY_PINNED void ferry_worker_close_sequences(ferry_worker *worker);

// Has the worker start no more calls of a congested peer, until that reads again.
FERRY_PINNED void ferry_worker_hold_back(ferry_worker *worker, ferry_peer *peer);

// report.c

// Has the server's reserved methods answer with the statistics of all workers. One of them owns the
// forwarder from then on, and ends it with `destroy`.
void ferry_forwarder_serve_reports(ferry_forwarder *self, void (*destroy)(void *context));

#endif
