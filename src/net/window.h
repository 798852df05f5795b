// A stream's window in our protocol. Both ends count the items that were sent and their cost, and
// the reader raises the limits on those totals as it takes items.
#ifndef FERRY_NET_WINDOW_H
#define FERRY_NET_WINDOW_H

#include "net/frame.h"

// What a stream may send before its first window frame.
#define FERRY_FIRST_WINDOW_ITEMS 16
#define FERRY_FIRST_WINDOW_BYTES (128 * FERRY_KIB)

// A window grows to at most so many times the first.
#define FERRY_MAX_WINDOW_SCALE 256

typedef struct ferry_window {
    uint64_t items;
    uint64_t bytes;
    uint64_t item_limit;
    uint64_t byte_limit;
} ferry_window;

#define FERRY_FIRST_WINDOW                                                                         \
    ((ferry_window){.item_limit = FERRY_FIRST_WINDOW_ITEMS, .byte_limit = FERRY_FIRST_WINDOW_BYTES})

// An item may start while both totals are below their limits, so one of any size gets through.
static inline size_t ferry_window_room(const ferry_window *window) {
    return window->bytes < window->byte_limit ? window->item_limit - window->items : 0;
}

// Counts the item of `frame`, for which there is room. Returns its cost.
static inline uint64_t ferry_window_charge(ferry_window *window, const ferry_frame *frame) {
    uint64_t cost_bytes = ferry_call_cost(frame->value_bytes, frame->node_bits);
    window->items++;
    window->bytes += cost_bytes;
    return cost_bytes;
}

// Follows a window frame. A limit never falls, and never opens more than the largest window.
static inline void ferry_window_widen(ferry_window *window, const ferry_frame *frame) {
    uint64_t max_items =
        window->items + (uint64_t)FERRY_FIRST_WINDOW_ITEMS * FERRY_MAX_WINDOW_SCALE;
    uint64_t max_bytes = window->bytes + FERRY_FIRST_WINDOW_BYTES * FERRY_MAX_WINDOW_SCALE;
    window->item_limit = FERRY_MAX(window->item_limit, FERRY_MIN(frame->item_limit, max_items));
    window->byte_limit = FERRY_MAX(window->byte_limit, FERRY_MIN(frame->byte_limit, max_bytes));
}

#endif
