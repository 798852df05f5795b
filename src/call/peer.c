#include "call/peer.h"

typedef struct slot {
    ferry_node node;
    const void *service;
    void *state;
    void (*on_gone)(void *state) FERRY_PINNED;
} slot;

static const slot *find_slot(const ferry_peer *peer, const void *service) {
    FERRY_LIST_EACH (node, &peer->slots) {
        const slot *found = FERRY_OWNER(node, slot, node);
        if (found->service == service) {
            return found;
        }
    }
    return NULL;
}

void *ferry_peer_state(const ferry_peer *peer, const void *service) {
    ferry_lock();
    const slot *found = find_slot(peer, service);
    void *state = found ? found->state : NULL;
    ferry_unlock();
    return state;
}

static ferry_status add_slot(ferry_peer *peer, slot model, ferry_error *error) {
    if (peer->is_gone) {
        return ferry_fail(error, FERRY_UNAVAILABLE, "the client has gone");
    }
    if (find_slot(peer, model.service)) {
        return ferry_fail(error, FERRY_ALREADY_EXISTS, "the service has state for this client");
    }
    slot *added = malloc(sizeof *added);
    if (!added) {
        return ferry_fail_memory(error, "a client's state");
    }
    *added = model;
    ferry_list_append(&peer->slots, &added->node);
    return FERRY_OK;
}

ferry_status ferry_peer_set_state(ferry_peer *peer, const void *service, void *state,
                                  void (*on_gone)(void *state), ferry_error *error) {
    ferry_lock();
    ferry_status status =
        add_slot(peer, (slot){.service = service, .state = state, .on_gone = on_gone}, error);
    ferry_unlock();
    return status;
}

uint64_t ferry_peer_serial(ferry_peer *peer) {
    static uint64_t serial_count;
    if (peer->serial == 0) {
        peer->serial = ++serial_count;
    }
    return peer->serial;
}

void ferry_peer_set_congested(ferry_peer *peer, bool is_congested) {
    if (peer->is_congested == is_congested) {
        return;
    }
    peer->is_congested = is_congested;
    // Newest first, since each task puts its call at the front of its queue.
    while (!peer->is_congested && peer->held_back.last) {
        ferry_task *task = FERRY_OWNER(peer->held_back.last, ferry_task, node);
        ferry_node_unlink(&task->node);
        task->run(task);
    }
}

void ferry_peer_leave(ferry_peer *peer, bool is_inherited) {
    peer->is_gone = true;
    ferry_peer_set_congested(peer, false);
    ferry_lock_pin();
    while (peer->slots.first) {
        slot *left = FERRY_OWNER(ferry_list_pop(&peer->slots), slot, node);
        if (left->on_gone && !is_inherited) {
            left->on_gone(left->state);
        }
        free(left);
    }
    ferry_lock_unpin();
}
