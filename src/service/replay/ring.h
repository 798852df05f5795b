// The items of a buffer, with their ids and priorities. One thread at a time uses a ring, except
// for snapshots.
//
// Items are numbered by a serial as they come, and serial s lies in slot s % capacity. An id has
// that remainder too. Each process, and each load, takes its new ids from a random place among
// 2^62, so no id is given out twice.
#ifndef FERRY_SERVICE_REPLAY_RING_H
#define FERRY_SERVICE_REPLAY_RING_H

#include "base/fork.h"
#include "base/system.h"
#include "service/replay/layout.h"
#include "service/replay/sum_tree.h"

// As in a file.
typedef struct ferry_ring_entry {
    int64_t id;
    double priority;
} ferry_ring_entry;

// What a file keeps beside the items.
typedef struct ferry_ring_state {
    size_t capacity;
    size_t min_size;
    double alpha;
    double beta;
    double highest_priority; // 0 until one was higher.
    uint64_t random;
    int64_t added; // The next serial.
    size_t count;
} ferry_ring_state;

typedef struct ferry_ring {
    ferry_ring_state state;
    int64_t next_id; // 0 until it is chosen.
    bool is_seeded;  // Otherwise each forked child draws its own samples.
    uint64_t fork_count;
    ferry_ring_entry *entries;
    ferry_sum_tree tree;
    ferry_layout *layout; // With `records`, NULL until the first item.
    uint8_t *records;
    double last_priority; // With its mass, to spare most adds a pow().
    double last_mass;

    // Held while records, entries or snapshots change, so that a snapshot's reader and a forked
    // child never see half a change. Its holder must not take the library's lock.
    pthread_mutex_t mutex;
    ferry_list snapshots;
    ferry_fork_hook fork_hook;
} ferry_ring;

// Makes an empty ring, once `state` is checked. `ferry_ring_clear` follows, on failure too, and
// accepts a zeroed ring.
ferry_status ferry_ring_init(ferry_ring *ring, const ferry_ring_state *state, ferry_error *error);
void ferry_ring_clear(ferry_ring *ring);

ferry_status ferry_check_exponent(double exponent, const char *name, ferry_error *error);

// Takes over `layout`, on failure too.
ferry_status ferry_ring_set_layout(ferry_ring *ring, ferry_layout *layout, ferry_error *error);

// Makes sure that `ferry_ring_append` has ids to give.
ferry_status ferry_ring_choose_ids(ferry_ring *ring, ferry_error *error);

// Adds the `rows` that the layout has just matched. NULL `priorities` means the highest.
void ferry_ring_append(ferry_ring *ring, size_t rows, const double *priorities);

// Returns how many of the ids were there.
size_t ferry_ring_update(ferry_ring *ring, const int64_t *ids, const double *priorities,
                         size_t count);

// Both fill the stack that the layout has just made. The first needs a total mass above 0, and the
// second reads the oldest `rows` items.
void ferry_ring_sample(ferry_ring *ring, size_t rows, double beta, int64_t *out_ids,
                       float *out_weights, double *scratch);
void ferry_ring_read_oldest(ferry_ring *ring, size_t rows, int64_t *out_ids,
                            double *out_priorities);

void ferry_ring_remove_oldest(ferry_ring *ring, size_t rows);

// Makes the `rows` that the layout has just matched the oldest items, or the last of them that
// there is room for. They were removed from this ring, which has ids to give. One that gets another
// slot than it had gets a new id.
void ferry_ring_prepend(ferry_ring *ring, size_t rows, const int64_t *ids,
                        const double *priorities);

// Makes the tree and the layout agree with items that were loaded.
void ferry_ring_finish_loading(ferry_ring *ring);

// Slots in a row. Those of any run of serials are two spans, of which the second may be empty.
typedef struct ferry_slots {
    size_t first;
    size_t count;
} ferry_slots;

typedef struct ferry_slot_spans {
    ferry_slots at[2];
} ferry_slot_spans;

static inline ferry_slot_spans ferry_ring_spans(const ferry_ring *ring, int64_t serial,
                                                size_t count) {
    size_t first = (size_t)serial % ring->state.capacity;
    size_t before_end = FERRY_MIN(count, ring->state.capacity - first);
    return (ferry_slot_spans){{{first, before_end}, {0, count - before_end}}};
}

static inline int64_t ferry_ring_oldest(const ferry_ring_state *state) {
    return state->added - (int64_t)state->count;
}

#endif
