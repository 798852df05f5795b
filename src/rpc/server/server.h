// The inside of a server, and its guests: the native frontend.
#ifndef FERRY_RPC_SERVER_SERVER_H
#define FERRY_RPC_SERVER_SERVER_H

#include "base/fork.h"
#include "net/advertise.h"
#include "net/handshake/acceptor.h"
#include "net/handshake/listener.h"
#include "rpc/server/credit.h"
#include "rpc/server/method.h"

typedef enum ferry_server_state {
    FERRY_SERVER_NEW,
    FERRY_SERVER_RUNNING,
    FERRY_SERVER_STOPPING,
    FERRY_SERVER_STOPPED,
} ferry_server_state;

// A second frontend on the server's port, which is installed from outside. The slots are in the
// order of a stop, and the last may come at any time. Its context is the server.
typedef struct ferry_annex_ops {
    ferry_other_protocol protocol;
    // The server has begun to stop, and refuses new calls.
    void (*announce_stop)(ferry_server *server);
    // Cancels each of its calls that is not being answered this moment. `cause` may be NULL.
    void (*cancel_calls)(ferry_server *server, const ferry_error *cause);
    // Returns whether any client has yet to be sent all its replies.
    bool (*say_goodbye)(ferry_server *server);
    // Closes its connections, and writes nothing to them, since this may be a forked child.
    void (*close)(ferry_server *server);

    size_t max_strangers; // Past this, the oldest makes room.
    int64_t stranger_timeout_ns;
} ferry_annex_ops;

// While the server stops, the annex signals `changed` when its last call or guest goes.
typedef struct ferry_annex {
    const ferry_annex_ops *ops; // NULL without one.
    ferry_list strangers;       // Connections that are not authenticated yet.
    ferry_list guests;
    ferry_list calls; // Until they are answered.
} ferry_annex;

struct ferry_server {
    size_t references; // The owner's, and one for each guest, local call and thread that waits.
    ferry_server_state state;
    ferry_condition changed; // The state, or while stopping the last call or guest going.
    ferry_party party;
    bool is_insecure;
    bool needs_certificates;
    bool is_exposed;
    ferry_address address;
    char given_address[FERRY_MAX_ADDRESS_BYTES];
    char dialable_address[FERRY_MAX_ADDRESS_BYTES];
    ferry_advertisement advertisement;
    ferry_listener *listener;
    ferry_acceptor *acceptor;
    ferry_fork_hook fork_hook;
    bool is_inherited;

    ferry_list guests;
    ferry_list calls; // Until their answers are sent.
    ferry_list local_calls;
    ferry_annex annex;
    ferry_budget budget;
    ferry_methods methods;
};

void ferry_server_release(ferry_server *server);

// Adds the reserved methods, with which a server tells about itself.
ferry_status ferry_server_add_reports(ferry_server *server, ferry_error *error);

// A guest is one client's connection. It lives until that has closed and its calls are gone.
typedef struct ferry_guest {
    ferry_node node;
    size_t references;
    ferry_server *server;
    ferry_connection *connection; // NULL once closed.
    ferry_peer peer;
    ferry_account account;
    ferry_list calls; // That the client waits for, or has yet to confirm.
    ferry_table calls_by_id;
    uint64_t unconfirmed_bytes;
} ferry_guest;

// A `ferry_greeted_fn`, with the server as its context.
void ferry_guest_open(void *context, ferry_link *link, const ferry_terms *client);

// Cancels every call of the server that is not being answered this moment.
void ferry_guests_cancel_calls(ferry_server *server, const ferry_error *cause);

#endif
