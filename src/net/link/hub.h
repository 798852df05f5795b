// What a server's shared-memory links have in common: the doorbell that wakes its clients, the
// eventfd that wakes the server, and the list of links that are busy enough to be polled.
#ifndef FERRY_NET_LINK_HUB_H
#define FERRY_NET_LINK_HUB_H

#include "base/events.h"
#include "net/link/layout.h"

typedef struct ferry_hub ferry_hub;

typedef struct ferry_hub_member {
    ferry_node node; // Linked while the member is polled.
    // Handles what has come, and returns whether anything had.
    bool (*poll)(struct ferry_hub_member *member);
    // Called now and then, so that a member that has gone quiet can leave.
    void (*sweep)(struct ferry_hub_member *member);
} ferry_hub_member;

// NULL where the kernel refuses something that shared memory needs.
ferry_hub *ferry_hub_create(void);

// The hub goes once it is closed and every wake bit is free. Accepts NULL.
void ferry_hub_close(ferry_hub *hub);

// What clients are given, until the hub is closed.
int ferry_hub_doorbell_fd(const ferry_hub *hub);
int ferry_hub_event_fd(const ferry_hub *hub);

// False when all are taken.
bool ferry_hub_take_wake_bit(ferry_hub *hub, uint32_t *out_wake_bit);
void ferry_hub_free_wake_bit(ferry_hub *hub, uint32_t wake_bit);

// Wakes a client when the lock is let go, together with all others that are due by then.
void ferry_hub_wake(ferry_hub *hub, uint32_t wake_bit);

// Both may be repeated, and called from a member's callbacks.
void ferry_hub_join(ferry_hub *hub, ferry_hub_member *member);
void ferry_hub_leave(ferry_hub *hub, ferry_hub_member *member);

#endif
