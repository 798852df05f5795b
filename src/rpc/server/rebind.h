// Replacing a method of a server that runs. All of it is under the lock, unless it says otherwise.
#ifndef FERRY_RPC_SERVER_REBIND_H
#define FERRY_RPC_SERVER_REBIND_H

#include "rpc/server/server.h"

// Puts `method`, which is complete but in no table, in the place of the one of its name. On failure
// it destroys `method`, without its `release`, and may let go of the lock.
ferry_status ferry_server_replace_method(ferry_server *server, ferry_method *method,
                                         ferry_error *error);

// The method that `method` has replaced, if that is still there.
static inline ferry_method *ferry_method_predecessor(const ferry_method *method) {
    ferry_node *node = method->node.previous;
    return node && ferry_method_at(node)->is_replaced ? ferry_method_at(node) : NULL;
}

// Adds the statistics of its predecessors to `total`, and returns their open sequences.
size_t ferry_method_add_predecessors(const ferry_method *method, ferry_method_stats *total);

// Without the lock, for a server that has stopped.
void ferry_server_join_retirer(ferry_server *server);

#endif
