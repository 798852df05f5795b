// Clients take turns in a queue. All of it is under the lock.
//
// Each client's waiting calls, of whichever groups, are a lane, and the lanes stand in a ring. One
// that is served goes to the end. A new lane goes ahead of those that the latest batch served, so
// a client that calls now and then waits for the running batch and for no further one of theirs.
//
// A call that waits alone has no lane, and with one lane the order is that of arrival.
#ifndef FERRY_BATCH_TURNS_H
#define FERRY_BATCH_TURNS_H

#include "base/list.h"
#include "call/peer.h"

struct ferry_entry;
struct ferry_entry_group;

// Lives while it has entries, which keep its peer alive.
typedef struct ferry_lane {
    ferry_node in_ring;
    ferry_node in_peer;
    ferry_list entries;
} ferry_lane;

// Zeroed memory is empty.
typedef struct ferry_turns {
    size_t entry_count;
    struct ferry_entry *lone; // The one that has no lane, or NULL.
    ferry_list ring;
    ferry_node *first_served; // In the ring, by the latest batch, or NULL.
    ferry_list spare_lanes;
} ferry_turns;

// Whether several clients wait.
static inline bool ferry_turns_are_contested(const ferry_turns *turns) {
    return turns->ring.count > 1;
}

// For an entry that joins others that wait. False when memory runs out.
bool ferry_turns_join(ferry_turns *turns, struct ferry_entry *entry, bool is_returning);

// For an entry that has a lane. The first says that rows of it go into a batch.
void ferry_turns_serve(ferry_turns *turns, const struct ferry_entry *entry, bool starts_batch);
void ferry_turns_leave(ferry_turns *turns, struct ferry_entry *entry);

// About how many waiting calls would have their turns before a further one of `peer`.
size_t ferry_turns_count_ahead(const ferry_turns *turns, const ferry_peer *peer);

// A walk through the ring. It passes over only so many lanes, so that a batch costs the same
// however many clients wait for other groups.
typedef struct ferry_turn_walk {
    const ferry_node *next;
    size_t passes_left;
} ferry_turn_walk;

static inline ferry_turn_walk ferry_turns_walk(const ferry_turns *turns, size_t batch_size) {
    return (ferry_turn_walk){turns->ring.first, 64 + 4 * batch_size};
}

// The first call of the next lane, if that is in `group` or that is NULL, and may run. NULL at the
// end. The caller may take the call away before it goes on.
struct ferry_entry *ferry_turns_next(ferry_turn_walk *walk, const struct ferry_entry_group *group);

void ferry_turns_clear(ferry_turns *turns);

#endif
