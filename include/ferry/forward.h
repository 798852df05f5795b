// A server that passes its calls on to workers, which are servers in other processes of its host.
//
// The parent keeps the public address, the token, TLS and gRPC, and binds no method. It serves the
// methods of its newest worker, and is ready while any worker is. Starting the workers' processes,
// and replacing those that die, is left to the program. Its statistics add up the workers', for
// which `ferry_server_stats` waits up to 2 s.
#ifndef FERRY_FORWARD_H
#define FERRY_FORWARD_H

#include "ferry/server.h"

FERRY_BEGIN_DECLS

// The worker's side, before start. Any client may then speak for other callers, and is held to no
// budget, so give the worker an address and a token that only its parent knows.
FERRY_API ferry_status ferry_server_accept_forwarder(ferry_server *server, ferry_error *error);

// A parent's workers. It belongs to the parent, and lives as long as that.
//
// A call goes to the ready worker that has the fewest. If that dies, a call that may have run is
// FERRY_UNAVAILABLE, unless its method is idempotent. Then it runs once more, alone, and waits
// until another worker is there to go on serving, in case the call was the cause. Sequences and
// streams stay with their worker.
typedef struct ferry_forwarder ferry_forwarder;

// How a parent reaches its workers, and waits for them.
typedef struct ferry_forwarder_options {
    const char *token;       // The workers'. Default: $FERRY_TOKEN. "" is none.
    int64_t wait_timeout_ns; // How long a call waits for a worker. Default: 60 s.
    uint64_t reserved[6];
} ferry_forwarder_options;

// Makes a parent of a server that has no methods. It knows none until its first worker is past
// "connecting", so start it after that.
FERRY_API ferry_status ferry_server_forward(ferry_server *server,
                                            const ferry_forwarder_options *options,
                                            ferry_forwarder **out_forwarder, ferry_error *error);

// Connects to a worker that listens at `address`, and does not wait. `name` is for statistics and
// messages, and FERRY_ALREADY_EXISTS if it is taken. A worker is never dialled a second time.
FERRY_API ferry_status ferry_forwarder_add(ferry_forwarder *forwarder, const char *name,
                                           const char *address, ferry_error *error);

// Gives the worker no more calls, but for the steps of its sequences. Those that it has not started
// go to the others. May be repeated. This and the next are FERRY_NOT_FOUND for an unknown name.
FERRY_API ferry_status ferry_forwarder_drain(ferry_forwarder *forwarder, const char *name,
                                             ferry_error *error);

// Hangs up and forgets the worker. What it still had ends as if it had died.
FERRY_API ferry_status ferry_forwarder_remove(ferry_forwarder *forwarder, const char *name,
                                              ferry_error *error);

// A new map from each name to its "state", and the counts of its "calls" and "sequences". The state
// is "connecting", "serving", "not_ready", "draining", "drained" or "lost". NULL when memory runs
// out.
FERRY_API ferry_value *ferry_forwarder_workers(ferry_forwarder *forwarder);

FERRY_END_DECLS

#endif
