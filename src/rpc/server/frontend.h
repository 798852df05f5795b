// How calls come in. A server knows a frontend only by its table, and keeps track of what it has:
//
// - A peer is a client. It keeps the server alive, and each of its calls keeps it alive, so it may
//   outlive its connection. A local peer has no connection at all.
// - A call is in its peer's list from `ferry_server_open_call` to `ferry_server_end_call`. A stop
//   waits for these calls, and then cancels them.
// - A connection is in one of the server's two lists for as long as it is open.
//
// Everything here runs under the lock.
#ifndef FERRY_RPC_SERVER_FRONTEND_H
#define FERRY_RPC_SERVER_FRONTEND_H

#include "call/call.h"
#include "call/peer.h"
#include "ferry/server.h"
#include "net/handshake/acceptor.h"

typedef struct ferry_server_connection ferry_server_connection;

// A frontend without connections has only `calls`.
typedef struct ferry_frontend {
    ferry_call_ops calls;

    // How it gets its connections, with the server as the context. The primary frontend takes them
    // after the acceptor's handshake, and a secondary one by their first bytes.
    ferry_admitted_fn open;
    ferry_other_protocol protocol;

    // Tells the client `ferry_server_health`, which has changed. It may close this connection. For
    // a stop it also asks the client to send no more, and passes on the answer to that.
    void (*announce)(ferry_server_connection *connection) FERRY_PINNED;
    int64_t answer_timeout_ns; // How long a stop that has nothing else to do waits for that answer.

    // The further steps of a stop, in order. The first two leave the connection open.
    // Whether the client has begun to send calls that are not open yet.
    bool (*has_calls_on_way)(const ferry_server_connection *connection);
    // The grace is over. Returns whether the client has yet to be sent all its replies.
    bool (*say_goodbye)(ferry_server_connection *connection);
    // Removes the connection. May come at any time, and writes nothing, since this may be a forked
    // child.
    void (*close)(ferry_server_connection *connection, const ferry_error *cause);
} ferry_frontend;

// A frontend embeds this, and appends it to the server's `connections` or `untrusted`.
struct ferry_server_connection {
    ferry_node node;
    const ferry_frontend *frontend;
    bool owes_answer; // It was told of a stop, and its calls are taken until it answers.
};

static inline ferry_server_connection *ferry_server_connection_at(const ferry_node *node) {
    return FERRY_OWNER(node, ferry_server_connection, node);
}

void ferry_server_remove_connection(ferry_server *server, ferry_server_connection *connection);

// The client has heard of the stop. May be repeated, and may come unasked.
void ferry_server_take_answer(ferry_server *server, ferry_server_connection *connection);

// Removing the last peer may free the server.
void ferry_server_add_peer(ferry_server *server, ferry_peer *peer);
void ferry_server_remove_peer(ferry_server *server, ferry_peer *peer);

// `ferry_call_open` for a call of one of the server's peers. Its frontend ends it exactly once.
void ferry_server_open_call(ferry_server *server, ferry_call *call);
void ferry_server_end_call(ferry_server *server, ferry_call *call);

// Cancels every call that is not being answered this moment. `cause` may be NULL.
void ferry_server_cancel_calls(ferry_server *server, const ferry_error *cause);

#endif
