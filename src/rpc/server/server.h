// The inside of a server.
#ifndef FERRY_RPC_SERVER_SERVER_H
#define FERRY_RPC_SERVER_SERVER_H

#include "base/fork.h"
#include "base/wait.h"
#include "net/advertise.h"
#include "net/handshake/listener.h"
#include "rpc/server/budget.h"
#include "rpc/server/frontend.h"
#include "rpc/server/method.h"

typedef enum ferry_server_state {
    FERRY_SERVER_NEW,
    FERRY_SERVER_RUNNING,
    FERRY_SERVER_STOPPING,
    FERRY_SERVER_STOPPED,
} ferry_server_state;

struct ferry_server {
    size_t references; // The owner's, and one for each peer and each thread that waits.
    ferry_server_state state;
    ferry_condition changed; // For the state, and in a stop for the last call or connection.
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

    const ferry_frontend *primary;
    const ferry_frontend *secondary; // On the same port, or NULL.
    ferry_list connections;
    ferry_list untrusted; // The secondary protocol's connections that are not authenticated yet.
    size_t max_untrusted; // Past this, the oldest makes room.
    int64_t trust_timeout_ns;
    ferry_list peers;
    size_t call_count; // Of all peers.
    ferry_budget budget;
    ferry_methods methods;
};

// `ferry_server_create`, given the frontend that takes the connections.
ferry_status ferry_server_create_with(const ferry_frontend *primary, const char *address,
                                      const ferry_server_options *options,
                                      ferry_server **out_server, ferry_error *error);

void ferry_server_release(ferry_server *server);

// Adds the reserved methods, with which a server tells about itself.
ferry_status ferry_server_add_reports(ferry_server *server, ferry_error *error);

#endif
