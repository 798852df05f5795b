// Looks up what may block: a host's name, or the address in a file. It has threads of its own, so a
// slow name server or disk holds up no other work, and all who ask for one address share a lookup.
#ifndef FERRY_NET_RESOLVER_H
#define FERRY_NET_RESOLVER_H

#include "base/lock.h"
#include "net/address.h"

typedef struct ferry_resolution ferry_resolution;

// `address` is the one asked for, or the one in its file. Without endpoints, `cause` says why.
typedef void (*ferry_resolved_fn)(ferry_resolution *resolution, const ferry_address *address,
                                  const ferry_endpoints *endpoints, const ferry_error *cause);

// One wait for a lookup. Zeroed memory is one that has not started.
struct ferry_resolution {
    ferry_node node;
    ferry_resolved_fn on_resolved FERRY_PINNED;
};

// On FERRY_OK `on_resolved` runs later, with the lock pinned, but never in a forked child.
ferry_status ferry_resolution_start(ferry_resolution *resolution, const ferry_address *address,
                                    ferry_resolved_fn on_resolved, ferry_error *error);

// `on_resolved` will not run. Accepts one that has ended or never started.
static inline void ferry_resolution_cancel(ferry_resolution *resolution) {
    ferry_node_unlink(&resolution->node);
}

#endif
