// The inside of a server, and its guests: the native door.
#ifndef FERRY_RPC_SERVER_H
#define FERRY_RPC_SERVER_H

#include "base/fork.h"
#include "net/advertise.h"
#include "net/greeter.h"
#include "net/listener.h"
#include "rpc/credit.h"
#include "rpc/method.h"

typedef enum ferry_server_state {
    FERRY_SERVER_NEW,
    FERRY_SERVER_RUNNING,
    FERRY_SERVER_STOPPING,
    FERRY_SERVER_STOPPED,
} ferry_server_state;

struct ferry_server {
    size_t references; // The owner's, and one for each guest.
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
    ferry_greeter *greeter;
    ferry_fork_hook fork_hook;
    bool is_inherited;

    ferry_list guests;
    ferry_list calls; // Until their answers are sent.
    ferry_list local_calls;
    ferry_budget budget;
    ferry_methods methods;
};

void ferry_server_release(ferry_server *server);

// A guest is one client's connection. It lives until that has closed and its calls are gone.
typedef struct ferry_guest {
    ferry_node node;
    size_t references;
    ferry_server *server;
    ferry_connection *connection; // NULL once closed.
    ferry_peer peer;
    ferry_account account;
    ferry_list calls; // That the client waits for.
    ferry_table calls_by_id;
} ferry_guest;

// A `ferry_greeted_fn`, with the server as its context.
void ferry_guest_open(void *context, ferry_link *link, const ferry_terms *client);

// Cancels every call of the server that is not being answered this moment.
void ferry_guests_cancel_calls(ferry_server *server, const ferry_error *cause);

#endif
