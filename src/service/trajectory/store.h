// The runs, windows and streams of a buffer. An operation that has the turn uses it.
//
// An episode's runs form a chain, in which each holds the next. A window holds its first run, and a
// stream the first that its unfinished windows need. So a chain is freed from its front.
//
// To make room, whatever is oldest leaves: a window, or a stream that has had no run since the
// oldest window was made. None of that stream's steps is in a window by then, so its writer can
// send them again without their being stored twice, and a writer that has died leaves nothing.
//
// Changes are made under the library's lock, so that a forked child never sees half of one.
#ifndef FERRY_SERVICE_TRAJECTORY_STORE_H
#define FERRY_SERVICE_TRAJECTORY_STORE_H

#include "base/table.h"
#include "service/replay/selector.h"
#include "service/trajectory/draw.h"

typedef struct ferry_stored_run {
    ferry_value *run;
    struct ferry_stored_run *next;
    size_t references;
    int64_t first_step;
    int64_t end_step;
    double highest_priority; // Of its steps, or FERRY_NO_PRIORITY.
    size_t place;            // In a snapshot, while that is made.
    ferry_node node;
} ferry_stored_run;

typedef struct ferry_window {
    ferry_stored_run *first;
    ferry_draw_row row;
} ferry_window;

typedef struct ferry_store {
    ferry_selector selector; // Of the windows. It has a slot for each step of the capacity.
    ferry_window *windows;   // A slot each.
    ferry_windowing windowing;
    bool compresses;

    // NULL until a writer has opened the buffer, and then never replaced.
    ferry_form *form;
    ferry_value *description;
    uint8_t *traits;

    ferry_list runs; // Oldest first.
    size_t step_count;
    size_t size_bytes; // Of the runs.
    ferry_table streams;
    ferry_list streams_by_age;
    uint64_t message_count;
    bool was_crowded; // It has been full with fewer than `min_size` windows.
} ferry_store;

// Makes an empty store, once its `windowing` is set. `ferry_store_clear` follows,
// on failure too, and accepts a zeroed store.
ferry_status ferry_store_init(ferry_store *store, const ferry_selector_state *state,
                              ferry_error *error);
void ferry_store_clear(ferry_store *store);

// Gives a store that has no form that of `model`, which may be anything.
ferry_status ferry_store_set_model(ferry_store *store, const ferry_value *model,
                                   ferry_error *error);

// Takes over a run that was checked. The result has one reference, and is in no chain yet. NULL
// without memory.
ferry_stored_run *ferry_store_keep(ferry_store *store, ferry_value *run);

// Accepts NULL.
void ferry_store_release(ferry_store *store, ferry_stored_run *stored);

// The window that has `step_count` steps from `start` on, in the chain from `first` on, which holds
// all that it needs. It retains its first run, and gives the highest priority of its steps.
ferry_window ferry_store_cut(const ferry_store *store, ferry_stored_run *first, int64_t start,
                             size_t step_count, double *out_priority);

// Takes over `window`. A `priority` of FERRY_NO_PRIORITY means the highest so far.
void ferry_store_add_window(ferry_store *store, ferry_window window, double priority);
void ferry_store_remove_oldest_window(ferry_store *store);

// Makes a draw of the windows in `slots`. Retains `ids` and `weights`. NULL without memory.
ferry_value *ferry_store_draw(const ferry_store *store, const size_t *slots, size_t rows,
                              ferry_value *ids, ferry_value *weights);

// streams.c

// Takes all of the runs in the list `runs`, which were checked, or none. The first `tail_count` of
// them were here before, and make no windows. `traits` become the store's. FERRY_NOT_FOUND if a
// stream's tail is missing.
ferry_status ferry_store_insert(ferry_store *store, const ferry_value *runs, size_t tail_count,
                                const uint8_t *traits, ferry_error *error);
void ferry_store_clear_streams(ferry_store *store);

#endif
