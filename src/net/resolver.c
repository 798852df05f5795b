#include "net/resolver.h"

#include "base/lock.h"
#include "base/workers.h"
#include "net/advertise.h"

typedef struct lookup {
    ferry_node node;
    ferry_address address;
    ferry_list resolutions;
} lookup;

// Its threads only wait, so there may be many.
static ferry_pool pool = {.thread_name = "ferry-resolver", .max_threads = 64};
static ferry_list lookups; // Those that wait for a thread, or run.

static lookup *lookup_at(const ferry_node *node) {
    return FERRY_OWNER(node, lookup, node);
}

static void look_up(void *context) {
    lookup *self = context;
    ferry_address address = self->address;
    ferry_endpoints endpoints = {0};
    ferry_error cause = {0};
    ferry_lock();
    if (self->resolutions.first) {
        ferry_unlock();
        if (address.scheme != FERRY_SCHEME_FILE ||
            ferry_address_follow(&address, &cause) == FERRY_OK) {
            ferry_address_resolve(&address, true, &endpoints, &cause);
        }
        ferry_lock();
    }
    ferry_node_unlink(&self->node);
    while (self->resolutions.first) {
        ferry_resolution *next =
            FERRY_OWNER(ferry_list_pop(&self->resolutions), ferry_resolution, node);
        ferry_lock_pin();
        next->on_resolved(next, &address, &endpoints, &cause);
        ferry_lock_unpin();
    }
    free(self);
    ferry_unlock();
}

static void on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    while (stage == FERRY_FORK_CHILD && lookups.first) {
        lookup *inherited = lookup_at(ferry_list_pop(&lookups));
        while (ferry_list_pop(&inherited->resolutions)) {
        }
        free(inherited);
    }
}

static lookup *find(const ferry_address *address) {
    FERRY_LIST_EACH (node, &lookups) {
        const ferry_address *other = &lookup_at(node)->address;
        if (other->port == address->port && other->scheme == address->scheme &&
            strcmp(other->name, address->name) == 0) {
            return lookup_at(node);
        }
    }
    return NULL;
}

ferry_status ferry_resolution_start(ferry_resolution *resolution, const ferry_address *address,
                                    ferry_resolved_fn on_resolved, ferry_error *error) {
    static ferry_fork_hook fork_hook = {.run = on_fork};
    ferry_fork_add_hook(&fork_hook);
    lookup *shared = find(address);
    if (!shared) {
        shared = malloc(sizeof *shared);
        if (!shared) {
            return ferry_fail_memory(error, "looking up an address");
        }
        *shared = (lookup){.address = *address};
        ferry_status status = ferry_pool_submit(&pool, look_up, shared, error);
        if (status != FERRY_OK) {
            free(shared);
            return status;
        }
        ferry_list_append(&lookups, &shared->node);
    }
    resolution->on_resolved = on_resolved;
    ferry_list_append(&shared->resolutions, &resolution->node);
    return FERRY_OK;
}
