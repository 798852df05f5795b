// The items of a buffer, each in the slot that its selector gives it. One thread at a time uses a
// ring, except for snapshots.
#ifndef FERRY_SERVICE_REPLAY_RING_H
#define FERRY_SERVICE_REPLAY_RING_H

#include "service/replay/layout.h"
#include "service/replay/selector.h"

typedef struct ferry_ring {
    ferry_selector selector; // Its mutex is held while the rest changes.
    ferry_layout *layout;    // With `records`, NULL until the first item.
    uint8_t *records;
    ferry_list snapshots;
} ferry_ring;

// Makes a zeroed ring an empty one, once `state` is checked. `ferry_ring_clear` follows, on failure
// too, and needs no init.
ferry_status ferry_ring_init(ferry_ring *ring, const ferry_selector_state *state,
                             ferry_error *error);
void ferry_ring_clear(ferry_ring *ring);

// Takes over `layout`, on failure too.
ferry_status ferry_ring_set_layout(ferry_ring *ring, ferry_layout *layout, ferry_error *error);

// Adds the `rows` that the layout has just matched. NULL `priorities` means the highest.
void ferry_ring_append(ferry_ring *ring, size_t rows, const double *priorities);

// Both fill the stack that the layout has just made. The first is a `ferry_gather_fn` for a ring,
// and the second reads the oldest `rows` items.
void ferry_ring_gather(void *context, const size_t *slots, size_t count, size_t first_row);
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

#endif
