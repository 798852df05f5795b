// A parent's methods, which are images of its newest worker's. They have all that frontends and
// lists of methods look at, and no handler. One that a later worker lacks or has changed is
// withdrawn. It stays until the server goes, since a gRPC request may be reading it.
#ifndef FERRY_RPC_FORWARD_MIRROR_H
#define FERRY_RPC_FORWARD_MIRROR_H

#include "ferry/forward.h"
#include "rpc/server/server.h"

// A mirrored method's `context`.
typedef struct ferry_mirror {
    ferry_forwarder *forwarder;
    ferry_value *entry;   // Of the map that it was made from.
    size_t waiting_count; // Its calls that no worker has.
} ferry_mirror;

// The worker's side: a map with all that the parent needs. NULL when memory runs out.
ferry_value *ferry_mirror_describe(const ferry_methods *methods);

// Makes the server's methods those of such a map. Their calls go to `relay`.
ferry_status ferry_mirror_apply(ferry_server *server, const ferry_value *described,
                                ferry_forwarder *forwarder, ferry_relay_fn relay,
                                ferry_error *error);

#endif
