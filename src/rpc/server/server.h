// The inside of a server.
#ifndef FERRY_RPC_SERVER_SERVER_H
#define FERRY_RPC_SERVER_SERVER_H

#include "base/fork.h"
#include "base/wait.h"
#include "net/advertise.h"
#include "net/frame.h"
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
    struct ferry_forwarder *forwarder; // NULL unless it is a parent.
    ferry_task *hurry_task;            // A parent's, which passes `ferry_server_hurry` on.
    // A parent's statistics, with its workers'. It may let go of the lock.
    ferry_value *(*gather_stats)(struct ferry_forwarder *forwarder, bool with_buckets);
    size_t replaced_count; // Of methods that have yet to end. The retirer runs while there are any.
    pthread_t retirer;
    bool has_retirer; // To join.

    bool is_set_unready;       // By its owner, who then has a hold on `methods.readiness`.
    ferry_health announced;    // What its connections were last told.
    ferry_task announce_task;  // Tells them again.
    bool is_past_grace;        // A stop takes no more calls from anybody.
    size_t owed_answer_count;  // Connections that have yet to answer the notice of a stop.
    int64_t quiet_since_ns;    // In a stop: that notice, or when the last call ended.
    int64_t answer_timeout_ns; // In place of each frontend's, unless it is 0.
};

// `ferry_server_create`, given the frontend that takes the connections.
ferry_status ferry_server_create_with(const ferry_frontend *primary, const char *address,
                                      const ferry_server_options *options,
                                      ferry_server **out_server, ferry_error *error);

void ferry_server_release(ferry_server *server);

// health.c

void ferry_server_init_health(ferry_server *server);
ferry_health ferry_server_health(const ferry_server *server);

// Tells every connection the server's health, and which methods are idempotent. Once they know of
// a stop it does nothing.
void ferry_server_announce(ferry_server *server);

// drain.c, for a server that is stopping and has announced that.

// Releases the partial batches that there are now. A worker does that for its parent too.
void ferry_server_hurry(const ferry_server *server);

// Waits for what the clients have sent, fails the rest, and waits for them to hang up.
FERRY_LETS_GO void ferry_server_drain(ferry_server *server, int64_t deadline_ns);

// Ends the grace of another thread's drain at `deadline_ns`, if that has not ended by then.
FERRY_LETS_GO void ferry_server_cut_drain(ferry_server *server, int64_t deadline_ns);

FERRY_LETS_GO ferry_status ferry_server_await_stop(ferry_server *server, int64_t deadline_ns);

// report.c

// `ferry_server_stats` or `ferry_server_histograms`, without any workers.
ferry_value *ferry_server_own_stats(ferry_server *server, bool with_buckets);

// Adds the reserved methods, with which a server tells about itself.
ferry_status ferry_server_add_reports(ferry_server *server, ferry_error *error);

#endif
