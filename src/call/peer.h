// A client, as the server, services and queues see it.
#ifndef FERRY_CALL_PEER_H
#define FERRY_CALL_PEER_H

#include "base/lock.h"

// A frontend embeds this. Zeroed memory is a new peer.
struct ferry_peer {
    ferry_node in_server;
    ferry_list calls; // Oldest first, until each is answered and, if it has to be, confirmed.
    ferry_list slots; // The state that each service keeps for it.
    uint64_t serial;  // What handlers know it by. 0 until one asks.
    bool is_gone;
    // It does not read its replies fast enough, so its calls should not start and add to them.
    bool is_congested;
    // A service relies on all its calls, so one that cannot be decoded ends the connection.
    bool needs_every_call;
    ferry_list lanes;     // Its waiting calls in each queue. Peers take turns there.
    ferry_list held_back; // Tasks, oldest first, that each put a waiting call back in its queue.
};

uint64_t ferry_peer_serial(ferry_peer *peer);

void ferry_peer_set_congested(ferry_peer *peer, bool is_congested);

// Empties the slots, and tells their services unless this is a forked child.
void ferry_peer_leave(ferry_peer *peer, bool is_inherited);

#endif
