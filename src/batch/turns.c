#include "batch/turns.h"

#include "batch/entry.h"

// Further lanes are taken to be like these, so that a count costs the same however many wait.
#define SAMPLED_LANES 32

static ferry_lane *lane_of(const ferry_entry *entry) {
    return FERRY_OWNER(entry->in_lane.list, ferry_lane, entries);
}

// A peer has a lane in each queue in which it waits, and those are few.
static ferry_lane *find_lane(const ferry_turns *turns, const ferry_peer *peer) {
    FERRY_LIST_EACH (node, &peer->lanes) {
        ferry_lane *lane = FERRY_OWNER(node, ferry_lane, in_peer);
        if (lane->in_ring.list == &turns->ring) {
            return lane;
        }
    }
    return NULL;
}

static ferry_lane *open_lane(ferry_turns *turns, ferry_peer *peer) {
    ferry_node *spare = ferry_list_pop(&turns->spare_lanes);
    ferry_lane *lane = spare ? FERRY_OWNER(spare, ferry_lane, in_ring) : calloc(1, sizeof *lane);
    if (lane) {
        ferry_node *previous =
            turns->first_served ? turns->first_served->previous : turns->ring.last;
        ferry_list_insert(&turns->ring, previous, &lane->in_ring);
        ferry_list_append(&peer->lanes, &lane->in_peer);
    }
    return lane;
}

static bool add(ferry_turns *turns, ferry_entry *entry, bool is_returning) {
    ferry_peer *peer = entry->call->peer;
    ferry_lane *lane = find_lane(turns, peer) ?: open_lane(turns, peer);
    if (lane) {
        ferry_list_insert(&lane->entries, is_returning ? NULL : lane->entries.last,
                          &entry->in_lane);
    }
    return lane != NULL;
}

bool ferry_turns_join(ferry_turns *turns, ferry_entry *entry, bool is_returning) {
    if (turns->lone && !add(turns, turns->lone, false)) {
        return false;
    }
    turns->lone = NULL;
    return add(turns, entry, is_returning);
}

static void leave_ring(ferry_turns *turns, ferry_lane *lane) {
    if (turns->first_served == &lane->in_ring) {
        turns->first_served = lane->in_ring.next;
    }
    ferry_node_unlink(&lane->in_ring);
}

void ferry_turns_serve(ferry_turns *turns, const ferry_entry *entry, bool starts_batch) {
    // A padded batch may take a later call for its length. That is no turn, or else the lane's
    // first call might never have one.
    if (starts_batch || !entry->in_lane.previous) {
        ferry_lane *lane = lane_of(entry);
        if (lane->in_ring.next) {
            leave_ring(turns, lane);
            ferry_list_append(&turns->ring, &lane->in_ring);
        }
        if (starts_batch || !turns->first_served) {
            turns->first_served = &lane->in_ring;
        }
    }
}

void ferry_turns_leave(ferry_turns *turns, ferry_entry *entry) {
    ferry_lane *lane = lane_of(entry);
    ferry_node_unlink(&entry->in_lane);
    if (!lane->entries.first) {
        leave_ring(turns, lane);
        ferry_node_unlink(&lane->in_peer);
        ferry_list_prepend(&turns->spare_lanes, &lane->in_ring);
    }
}

size_t ferry_turns_count_ahead(const ferry_turns *turns, const ferry_peer *peer) {
    const ferry_lane *lane = find_lane(turns, peer);
    size_t rounds = lane ? lane->entries.count + 1 : 1;
    size_t count = 0;
    size_t lane_count = 0;
    for (const ferry_node *node = turns->ring.first; node && lane_count < SAMPLED_LANES;
         node = node->next, lane_count++) {
        count += FERRY_MIN(FERRY_OWNER(node, ferry_lane, in_ring)->entries.count, rounds);
    }
    return FERRY_MIN(turns->entry_count, count * turns->ring.count / FERRY_MAX(lane_count, 1));
}

ferry_entry *ferry_turns_next(ferry_turn_walk *walk, const ferry_entry_group *group) {
    for (; walk->next && walk->passes_left > 0; walk->passes_left--) {
        const ferry_lane *lane = FERRY_OWNER(walk->next, ferry_lane, in_ring);
        ferry_entry *entry = FERRY_OWNER(lane->entries.first, ferry_entry, in_lane);
        walk->next = walk->next->next;
        if ((!group || entry->group == group) && !ferry_entry_is_congested(entry)) {
            return entry;
        }
    }
    return NULL;
}

void ferry_turns_clear(ferry_turns *turns) {
    while (turns->spare_lanes.first) {
        free(FERRY_OWNER(ferry_list_pop(&turns->spare_lanes), ferry_lane, in_ring));
    }
}
