#include "service/replay/ring.h"

#include "base/table.h"
#include "ferry/replay.h"
#include "service/replay/pages.h"
#include "service/replay/snapshot.h"

#include <float.h>
#include <math.h>

// Rows are handled in groups whose cache misses overlap, and that then stay in the cache.
enum {
    GROUP_ROWS = 256,
    PREFETCHED_BYTES = 128, // Of a record. The processor finds the rest by itself.
};

static void on_fork(ferry_fork_hook *hook, ferry_fork_stage stage) {
    ferry_ring *ring = FERRY_OWNER(hook, ferry_ring, fork_hook);
    if (stage == FERRY_FORK_BEFORE) {
        pthread_mutex_lock(&ring->mutex);
        ring->fork_count++;
    } else if (stage == FERRY_FORK_PARENT) {
        pthread_mutex_unlock(&ring->mutex);
    } else if (stage == FERRY_FORK_CHILD) {
        pthread_mutex_unlock(&ring->mutex);
        ring->next_id = 0;
        if (!ring->is_seeded) {
            ring->state.random =
                ferry_hash_word(ferry_hash_word(0, ring->state.random), ring->fork_count);
        }
        while (ring->snapshots.first) {
            ferry_snapshot_destroy(FERRY_OWNER(ring->snapshots.first, ferry_snapshot, node));
        }
    }
}

ferry_status ferry_check_exponent(double exponent, const char *name, ferry_error *error) {
    return exponent >= 0 && exponent <= DBL_MAX
               ? FERRY_OK
               : ferry_fail(error, FERRY_INVALID_ARGUMENT,
                            "%s must be finite and not negative, not %g", name, exponent);
}

static ferry_status check_state(const ferry_ring_state *state, ferry_error *error) {
    if (state->capacity == 0 || state->capacity > FERRY_REPLAY_MAX_CAPACITY) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "capacity must be from 1 to 2^40, not %zu",
                          state->capacity);
    }
    if (state->min_size == 0 || state->min_size > state->capacity) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "min_size must be from 1 to the capacity of %zu, not %zu",
                          state->capacity, state->min_size);
    }
    return ferry_check_exponent(state->alpha, "alpha", error)
               ?: ferry_check_exponent(state->beta, "beta", error);
}

ferry_status ferry_ring_init(ferry_ring *ring, const ferry_ring_state *state, ferry_error *error) {
    FERRY_TRY(check_state(state, error));
    *ring =
        (ferry_ring){.state = *state, .mutex = PTHREAD_MUTEX_INITIALIZER, .fork_hook.run = on_fork};
    ring->entries = ferry_pages_create(state->capacity * sizeof *ring->entries);
    if (!ring->entries || !ferry_sum_tree_init(&ring->tree, state->capacity)) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "no memory for a capacity of %zu",
                          state->capacity);
    }
    ferry_fork_add_hook(&ring->fork_hook);
    return FERRY_OK;
}

void ferry_ring_clear(ferry_ring *ring) {
    ferry_lock();
    ferry_node_unlink(&ring->fork_hook.node);
    ferry_unlock();
    if (ring->layout) {
        ferry_pages_destroy(ring->records, ring->state.capacity * ring->layout->record_bytes);
    }
    ferry_layout_destroy(ring->layout);
    ferry_sum_tree_clear(&ring->tree);
    ferry_pages_destroy(ring->entries, ring->state.capacity * sizeof *ring->entries);
}

ferry_status ferry_ring_set_layout(ferry_ring *ring, ferry_layout *layout, ferry_error *error) {
    size_t record_bytes = layout->record_bytes;
    size_t size_bytes;
    uint8_t *records = __builtin_mul_overflow(ring->state.capacity, record_bytes, &size_bytes)
                           ? NULL
                           : ferry_pages_create(size_bytes);
    if (!records) {
        ferry_layout_destroy(layout);
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "no memory for %zu items of %zu bytes; lower the capacity",
                          ring->state.capacity, record_bytes);
    }
    pthread_mutex_lock(&ring->mutex);
    ring->layout = layout;
    ring->records = records;
    pthread_mutex_unlock(&ring->mutex);
    return FERRY_OK;
}

ferry_status ferry_ring_choose_ids(ferry_ring *ring, ferry_error *error) {
    uint64_t place = 0;
    ferry_status status = FERRY_OK;
    if (ring->next_id == 0 && (status = ferry_random_fill(&place, 8, error)) == FERRY_OK) {
        size_t capacity = ring->state.capacity;
        ring->next_id = (int64_t)(((place >> 2) / capacity + 1) * capacity +
                                  (size_t)ring->state.added % capacity);
    }
    return status;
}

// Above 0 exactly when the priority is.
static double mass_of(ferry_ring *ring, double priority) {
    if (priority != ring->last_priority) {
        double alpha = ring->state.alpha;
        double mass = alpha == 1 ? priority : pow(priority, alpha);
        ring->last_priority = priority;
        ring->last_mass = priority > 0 ? FERRY_MIN(FERRY_MAX(mass, DBL_MIN), FERRY_MAX_MASS) : 0;
    }
    return ring->last_mass;
}

static void set_priority(ferry_ring *ring, size_t slot, double priority) {
    ring->entries[slot].priority = priority;
    ring->tree.masses[slot] = mass_of(ring, priority);
    ring->state.highest_priority = FERRY_MAX(ring->state.highest_priority, priority);
}

void ferry_ring_append(ferry_ring *ring, size_t rows, const double *priorities) {
    ferry_ring_state *state = &ring->state;
    double highest = state->highest_priority > 0 ? state->highest_priority : 1;
    pthread_mutex_lock(&ring->mutex);
    if (ring->snapshots.first) {
        ferry_snapshots_set_aside(ring, state->added + (int64_t)rows - (int64_t)state->capacity);
    }
    // Rows that the batch itself would evict leave only their priorities' mark.
    size_t row = rows - FERRY_MIN(rows, state->capacity);
    for (size_t index = 0; priorities && index < row; index++) {
        state->highest_priority = FERRY_MAX(state->highest_priority, priorities[index]);
    }
    ferry_slot_spans spans = ferry_ring_spans(ring, state->added + (int64_t)row, rows - row);
    for (const ferry_slots *span = spans.at; span < spans.at + 2 && span->count > 0; span++) {
        ferry_layout_write(ring->layout, row, span->count, state->added + (int64_t)row,
                           ring->records + span->first * ring->layout->record_bytes);
        for (size_t slot = span->first; slot < span->first + span->count; slot++, row++) {
            ring->entries[slot].id = ring->next_id + (int64_t)row;
            set_priority(ring, slot, priorities ? priorities[row] : highest);
        }
        ferry_sum_tree_refresh_range(&ring->tree, span->first, span->count);
    }
    ring->next_id += (int64_t)rows;
    state->added += (int64_t)rows;
    state->count = FERRY_MIN(state->count + rows, state->capacity);
    pthread_mutex_unlock(&ring->mutex);
}

static size_t update_group(ferry_ring *ring, const int64_t *ids, const double *priorities,
                           size_t count) {
    size_t slots[GROUP_ROWS];
    for (size_t index = 0; index < count; index++) {
        slots[index] = (size_t)ids[index] % ring->state.capacity;
        __builtin_prefetch(&ring->entries[slots[index]], 1);
        __builtin_prefetch(&ring->tree.masses[slots[index]], 1);
    }
    size_t found = 0;
    for (size_t index = 0; index < count; index++) {
        // An empty slot has the id 0.
        if (ring->entries[slots[index]].id == ids[index] && ids[index] != 0) {
            set_priority(ring, slots[index], priorities[index]);
            slots[found++] = slots[index];
        }
    }
    ferry_sum_tree_refresh(&ring->tree, slots, found);
    return found;
}

size_t ferry_ring_update(ferry_ring *ring, const int64_t *ids, const double *priorities,
                         size_t count) {
    size_t found = 0;
    pthread_mutex_lock(&ring->mutex);
    for (size_t done = 0; done < count; done += GROUP_ROWS) {
        found +=
            update_group(ring, ids + done, priorities + done, FERRY_MIN(count - done, GROUP_ROWS));
    }
    pthread_mutex_unlock(&ring->mutex);
    return found;
}

// SplitMix64, as a number from 0 up to 1.
static double draw_uniform(uint64_t *random) {
    uint64_t bits = *random += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return (double)(int64_t)((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

static void gather(const ferry_ring *ring, const size_t *slots, size_t count, size_t first_row) {
    const uint8_t *records[GROUP_ROWS];
    int64_t serials[GROUP_ROWS];
    size_t capacity = ring->state.capacity;
    size_t record_bytes = ring->layout->record_bytes;
    size_t last_byte = FERRY_MIN(record_bytes, PREFETCHED_BYTES) - 1;
    int64_t oldest = ferry_ring_oldest(&ring->state);
    size_t oldest_slot = (size_t)oldest % capacity;
    for (size_t index = 0; index < count; index++) {
        size_t slot = slots[index];
        records[index] = ring->records + slot * record_bytes;
        serials[index] =
            oldest + (int64_t)(slot - oldest_slot + (slot < oldest_slot ? capacity : 0));
        __builtin_prefetch(records[index]);
        __builtin_prefetch(records[index] + last_byte / 2);
        __builtin_prefetch(records[index] + last_byte);
    }
    ferry_layout_gather(ring->layout, records, serials, count, first_row);
}

// (n * P)^-beta over the largest of them, which is that of the least mass.
static void weigh(const double *masses, size_t rows, double beta, float *out_weights) {
    double least = DBL_MAX;
    for (size_t row = 0; row < rows; row++) {
        least = FERRY_MIN(least, masses[row]);
    }
    for (size_t row = 0; row < rows; row++) {
        double ratio = least / masses[row];
        out_weights[row] = ratio >= FLT_MIN ? powf((float)ratio, (float)beta)
                                            : (float)exp(beta * (log(least) - log(masses[row])));
    }
}

void ferry_ring_sample(ferry_ring *ring, size_t rows, double beta, int64_t *out_ids,
                       float *out_weights, double *scratch) {
    double stratum = ring->tree.total / (double)rows;
    for (size_t done = 0; done < rows; done += GROUP_ROWS) {
        size_t count = FERRY_MIN(rows - done, GROUP_ROWS);
        size_t slots[GROUP_ROWS];
        double *numbers = scratch + done; // First the targets, then the masses.
        for (size_t index = 0; index < count; index++) {
            numbers[index] = ((double)(done + index) + draw_uniform(&ring->state.random)) * stratum;
        }
        ferry_sum_tree_find(&ring->tree, numbers, slots, count);
        for (size_t index = 0; index < count; index++) {
            numbers[index] = ring->tree.masses[slots[index]];
            __builtin_prefetch(&ring->entries[slots[index]]);
        }
        gather(ring, slots, count, done);
        for (size_t index = 0; index < count; index++) {
            out_ids[done + index] = ring->entries[slots[index]].id;
        }
    }
    weigh(scratch, rows, beta, out_weights);
}

static size_t slot_of(const ferry_ring *ring, int64_t serial) {
    return (size_t)serial % ring->state.capacity;
}

static uint8_t *record_of(const ferry_ring *ring, int64_t serial) {
    return ring->records + slot_of(ring, serial) * ring->layout->record_bytes;
}

void ferry_ring_read_oldest(ferry_ring *ring, size_t rows, int64_t *out_ids,
                            double *out_priorities) {
    for (size_t done = 0; done < rows; done += GROUP_ROWS) {
        size_t count = FERRY_MIN(rows - done, GROUP_ROWS);
        size_t slots[GROUP_ROWS];
        for (size_t index = 0; index < count; index++) {
            slots[index] = slot_of(ring, ferry_ring_oldest(&ring->state) + (int64_t)(done + index));
            out_ids[done + index] = ring->entries[slots[index]].id;
            out_priorities[done + index] = ring->entries[slots[index]].priority;
        }
        gather(ring, slots, count, done);
    }
}

void ferry_ring_remove_oldest(ferry_ring *ring, size_t rows) {
    pthread_mutex_lock(&ring->mutex);
    ferry_slot_spans spans = ferry_ring_spans(ring, ferry_ring_oldest(&ring->state), rows);
    for (const ferry_slots *span = spans.at; span < spans.at + 2 && span->count > 0; span++) {
        memset(ring->entries + span->first, 0, span->count * sizeof *ring->entries);
        memset(ring->tree.masses + span->first, 0, span->count * sizeof *ring->tree.masses);
        ferry_sum_tree_refresh_range(&ring->tree, span->first, span->count);
    }
    ring->state.count -= rows;
    pthread_mutex_unlock(&ring->mutex);
}

// Turns the ints that precede a field's floats into floats, so that a float can go before them.
static void widen_ints(ferry_ring *ring) {
    for (size_t index = 0; index < ring->layout->field_count; index++) {
        ferry_field *field = &ring->layout->fields[index];
        if (field->floats_from == FERRY_NEVER) {
            continue;
        }
        ferry_snapshots_set_aside(ring, field->floats_from);
        for (int64_t serial = ferry_ring_oldest(&ring->state); serial < field->floats_from;
             serial++) {
            ferry_widen_int(record_of(ring, serial) + field->offset);
        }
        field->floats_from = 0;
    }
}

void ferry_ring_prepend(ferry_ring *ring, size_t rows, const int64_t *ids,
                        const double *priorities) {
    ferry_ring_state *state = &ring->state;
    size_t count = FERRY_MIN(rows, state->capacity - state->count);
    size_t row = rows - count;
    int64_t serial = ferry_ring_oldest(state) - (int64_t)count;
    pthread_mutex_lock(&ring->mutex);
    ferry_snapshots_set_aside(ring, ferry_ring_oldest(state));
    widen_ints(ring);
    // The ids that this skips have a remainder for each slot.
    ring->next_id += (int64_t)state->capacity;
    ferry_slot_spans spans = ferry_ring_spans(ring, serial, count);
    for (const ferry_slots *span = spans.at; span < spans.at + 2 && span->count > 0; span++) {
        ferry_layout_write(ring->layout, row, span->count, serial, record_of(ring, serial));
        for (size_t slot = span->first; slot < span->first + span->count; slot++, row++, serial++) {
            ring->entries[slot].id =
                slot_of(ring, ids[row]) == slot ? ids[row] : ring->next_id - state->added + serial;
            set_priority(ring, slot, priorities[row]);
        }
        ferry_sum_tree_refresh_range(&ring->tree, span->first, span->count);
    }
    state->count += count;
    pthread_mutex_unlock(&ring->mutex);
}

void ferry_ring_finish_loading(ferry_ring *ring) {
    int64_t oldest = ferry_ring_oldest(&ring->state);
    ferry_slot_spans spans = ferry_ring_spans(ring, oldest, ring->state.count);
    for (const ferry_slots *span = spans.at; span < spans.at + 2 && span->count > 0; span++) {
        for (size_t slot = span->first; slot < span->first + span->count; slot++) {
            ring->tree.masses[slot] = mass_of(ring, ring->entries[slot].priority);
        }
        ferry_sum_tree_refresh_range(&ring->tree, span->first, span->count);
    }
    for (size_t index = 0; ring->layout && index < ring->layout->field_count; index++) {
        ferry_field *field = &ring->layout->fields[index];
        int64_t end = FERRY_MIN(field->floats_from, ring->state.added);
        for (int64_t serial = oldest; ferry_is_number(field->model) && serial < end; serial++) {
            int64_t integer;
            memcpy(&integer, record_of(ring, serial) + field->offset, sizeof integer);
            ferry_field_note_int(field, integer, serial);
        }
    }
}
