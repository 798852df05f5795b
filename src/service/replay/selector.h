// The ids and priorities of a buffer's items or windows, and the draw among them. One thread at a
// time uses a selector.
//
// Items are numbered by a serial as they come, and serial s lies in slot s % capacity. An id has
// that remainder too. Each process, and each load, takes its new ids from a random place among
// 2^62, so no id is given out twice, even among shards.
#ifndef FERRY_SERVICE_REPLAY_SELECTOR_H
#define FERRY_SERVICE_REPLAY_SELECTOR_H

#include "ferry/replay.h"
#include "service/replay/limiter.h"
#include "service/replay/sum_tree.h"
#include "service/service.h"

// Rows are handled in groups whose cache misses overlap, and that then stay in the cache.
enum {
    FERRY_GROUP_ROWS = 256
};

// As in a file.
typedef struct ferry_selector_entry {
    int64_t id;
    double priority;
} ferry_selector_entry;

// What a file keeps beside the items.
typedef struct ferry_selector_state {
    size_t capacity;
    size_t min_size;
    double alpha;
    double beta;
    double highest_priority; // 0 until one was higher.
    uint64_t random;
    int64_t added; // The next serial.
    size_t count;
    ferry_limiter limiter;
    bool is_seeded; // Otherwise each forked child draws its own samples. Not in a file.
} ferry_selector_state;

typedef struct ferry_selector {
    ferry_selector_state state;
    int64_t next_id; // 0 until it is chosen.
    uint64_t fork_count;
    ferry_selector_entry *entries;
    ferry_sum_tree tree;
    double last_priority; // With its mass, to spare most adds a pow().
    double last_mass;
    double least_mass; // Of the last sample.

    // All that a remote buffer uses of its selector; see shard_set.h.
    atomic_size_t next_shard;
    _Atomic uint64_t surveyed_mark;

    // Held while entries or the owner's items change, so that a snapshot's reader and a forked
    // child never see half a change. Its holder must not take the library's lock.
    pthread_mutex_t mutex;
    ferry_fork_hook fork_hook;
    void (*in_child)(struct ferry_selector *selector); // After a fork, with the mutex free.
} ferry_selector;

// The state of a new buffer. `options` may be NULL.
ferry_status ferry_selector_state_for(size_t capacity, const ferry_replay_options *options,
                                      ferry_selector_state *out_state, ferry_error *error);

// Makes a selector that has yet to get the entries of `state`, once that is checked. `in_child` may
// be NULL. `ferry_selector_clear` follows, on failure too, and accepts a zeroed selector.
ferry_status ferry_selector_init(ferry_selector *selector, const ferry_selector_state *state,
                                 void (*in_child)(ferry_selector *selector), ferry_error *error);
void ferry_selector_clear(ferry_selector *selector);

ferry_status ferry_check_exponent(double exponent, const char *name, ferry_error *error);

// Makes sure that there are ids to give.
ferry_status ferry_selector_choose_ids(ferry_selector *selector, ferry_error *error);

// The next three need the mutex.

// Gives the next `rows` serials ids and priorities, and overwrites the oldest if it is full. NULL
// `priorities` means the highest.
void ferry_selector_append(ferry_selector *selector, size_t rows, const double *priorities);

void ferry_selector_remove_oldest(ferry_selector *selector, size_t rows);

// Makes `rows` entries that were removed the oldest again. There is room for them. One that gets
// another slot than it had gets a new id.
void ferry_selector_prepend(ferry_selector *selector, size_t rows, const int64_t *ids,
                            const double *priorities);

// Takes the mutex. Returns how many of the ids were there.
size_t ferry_selector_update(ferry_selector *selector, const int64_t *ids, const double *priorities,
                             size_t count);

// Gets up to FERRY_GROUP_ROWS slots, which are a sample's rows from `first_row` on.
typedef void (*ferry_gather_fn)(void *context, const size_t *slots, size_t count, size_t first_row);

// Draws `rows` slots, and counts them for the limiter. It needs a total mass above 0, and `scratch`
// with room for `rows`.
void ferry_selector_sample(ferry_selector *selector, size_t rows, double beta,
                           ferry_gather_fn gather, void *context, int64_t *out_ids,
                           float *out_weights, double *scratch);

// (n * P)^-beta over the largest of them, which is that of the `least` mass.
float ferry_weight_of(double mass, double least, double beta);

// Makes the tree agree with entries that were loaded.
void ferry_selector_finish_loading(ferry_selector *selector);

// Slots in a row. Those of any run of serials are two spans, of which the second may be empty.
typedef struct ferry_slots {
    size_t first;
    size_t count;
} ferry_slots;

typedef struct ferry_slot_spans {
    ferry_slots at[2];
} ferry_slot_spans;

static inline size_t ferry_selector_slot(const ferry_selector *selector, int64_t serial) {
    return (size_t)serial % selector->state.capacity;
}

static inline ferry_slot_spans ferry_selector_spans(const ferry_selector *selector, int64_t serial,
                                                    size_t count) {
    size_t first = ferry_selector_slot(selector, serial);
    size_t before_end = FERRY_MIN(count, selector->state.capacity - first);
    return (ferry_slot_spans){{{first, before_end}, {0, count - before_end}}};
}

static inline int64_t ferry_selector_oldest(const ferry_selector *selector) {
    return selector->state.added - (int64_t)selector->state.count;
}

// Copies what the array `slots` holds for `count` serials.
void ferry_selector_copy_out(const ferry_selector *selector, const void *slots, size_t slot_bytes,
                             int64_t serial, size_t count, void *out);

#endif
