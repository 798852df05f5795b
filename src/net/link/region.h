// A connection's shared memory, and the blocks in it. A sender copies a large message into a block
// of its arena and lends that; the receiver's tensors are views of it, and the last one returns it.
#ifndef FERRY_NET_LINK_REGION_H
#define FERRY_NET_LINK_REGION_H

#include "base/buffer.h"
#include "base/events.h"
#include "base/fork.h"
#include "net/link/layout.h"

// A block as a frame names it.
typedef struct ferry_block {
    uint64_t offset;
    uint64_t slot;
} ferry_block;

typedef struct ferry_lent_block {
    ferry_block block;
    size_t end;
} ferry_lent_block;

// One side's pointers into one direction.
typedef struct ferry_direction {
    ferry_ring_header *header;
    uint8_t *ring;
    uint8_t *arena;
    uint64_t slots_in_use[FERRY_MAX_BLOCKS / 64];
    uint64_t block_bytes; // Of all the messages that went this way in blocks.
} ferry_direction;

// It outlives its connection for as long as there are views.
typedef struct ferry_region {
    uint8_t *base;
    ferry_direction in;
    ferry_direction out;
    unsigned generation;
    bool is_closed;

    ferry_lent_block *loans; // By offset.
    size_t loan_count;
    size_t warm_end;   // Beyond this the arena has no pages.
    size_t recent_end; // How far loans have reached since the last trim.
    bool has_warm_gaps;
    ferry_timer trim_timer;
    int64_t lent_ns;       // When the latest block was lent.
    int64_t trim_delay_ns; // What is added to the period of trims.
    bool was_trimmed;      // Since then.

    ferry_list views; // By offset.
    ferry_fork_hook fork_hook;
} ferry_region;

// The server makes a region, and passes `*out_fd` to the client, which maps it. NULL on failure.
ferry_region *ferry_region_create(int *out_fd);
ferry_region *ferry_region_map(int fd);

// Gives up the region, and every page that no view needs. Accepts NULL.
void ferry_region_close(ferry_region *region);

// Memory for a message, or NULL if the arena is full. It never waits.
uint8_t *ferry_region_lend(ferry_region *region, size_t size_bytes, ferry_block *out_block);

// Takes back a block that was never sent.
void ferry_region_revoke(ferry_region *region, ferry_block block, size_t size_bytes);

// The bytes lent in messages that the peer has yet to read.
size_t ferry_region_unread_bytes(const ferry_region *region);

// Checks a block that the peer named, and makes the buffer whose release returns it.
// FERRY_INVALID_ARGUMENT if the peer broke the protocol.
ferry_status ferry_region_view(ferry_region *region, ferry_block block, size_t size_bytes,
                               ferry_buffer **out_buffer, ferry_error *error);

// For the files that implement this.

void ferry_region_close_loans(ferry_region *region);

// Frees the pages from `start` to `end` of an arena.
void ferry_direction_free_pages(const ferry_direction *direction, size_t start, size_t end);

static inline uint64_t ferry_slot_bit(uint64_t slot) {
    return UINT64_C(1) << slot % 64;
}

#endif
