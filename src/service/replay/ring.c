#include "service/replay/ring.h"

#include "service/replay/pages.h"
#include "service/replay/snapshot.h"

enum {
    PREFETCHED_BYTES = 128 // Of a record. The processor finds the rest by itself.
};

static void drop_snapshots(ferry_selector *selector) {
    ferry_ring *ring = FERRY_OWNER(selector, ferry_ring, selector);
    while (ring->snapshots.first) {
        ferry_snapshot_destroy(FERRY_OWNER(ring->snapshots.first, ferry_snapshot, node));
    }
}

ferry_status ferry_ring_init(ferry_ring *ring, const ferry_selector_state *state,
                             ferry_error *error) {
    return ferry_selector_init(&ring->selector, state, drop_snapshots, error);
}

void ferry_ring_clear(ferry_ring *ring) {
    ferry_selector_clear(&ring->selector);
    if (ring->layout) {
        ferry_pages_destroy(ring->records,
                            ring->selector.state.capacity * ring->layout->record_bytes);
    }
    ferry_layout_destroy(ring->layout);
}

ferry_status ferry_ring_set_layout(ferry_ring *ring, ferry_layout *layout, ferry_error *error) {
    size_t record_bytes = layout->record_bytes;
    size_t size_bytes;
    uint8_t *records =
        __builtin_mul_overflow(ring->selector.state.capacity, record_bytes, &size_bytes)
            ? NULL
            : ferry_pages_create(size_bytes);
    if (!records) {
        ferry_layout_destroy(layout);
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "no memory for %zu items of %zu bytes; lower the capacity",
                          ring->selector.state.capacity, record_bytes);
    }
    pthread_mutex_lock(&ring->selector.mutex);
    ring->layout = layout;
    ring->records = records;
    pthread_mutex_unlock(&ring->selector.mutex);
    return FERRY_OK;
}

static uint8_t *record_of(const ferry_ring *ring, int64_t serial) {
    return ring->records +
           ferry_selector_slot(&ring->selector, serial) * ring->layout->record_bytes;
}

// Writes `count` of the rows that the layout has just matched, from `row` on.
static void write_records(ferry_ring *ring, size_t row, size_t count, int64_t serial) {
    ferry_slot_spans spans = ferry_selector_spans(&ring->selector, serial, count);
    for (const ferry_slots *span = spans.at; span < spans.at + 2 && span->count > 0; span++) {
        ferry_layout_write(ring->layout, row, span->count, serial,
                           ring->records + span->first * ring->layout->record_bytes);
        row += span->count;
        serial += (int64_t)span->count;
    }
}

void ferry_ring_append(ferry_ring *ring, size_t rows, const double *priorities) {
    const ferry_selector_state *state = &ring->selector.state;
    pthread_mutex_lock(&ring->selector.mutex);
    if (ring->snapshots.first) {
        ferry_snapshots_set_aside(ring, state->added + (int64_t)rows - (int64_t)state->capacity);
    }
    size_t evicted = rows - FERRY_MIN(rows, state->capacity); // By the batch itself.
    write_records(ring, evicted, rows - evicted, state->added + (int64_t)evicted);
    ferry_selector_append(&ring->selector, rows, priorities);
    pthread_mutex_unlock(&ring->selector.mutex);
}

void ferry_ring_gather(void *context, const size_t *slots, size_t count, size_t first_row) {
    const ferry_ring *ring = context;
    const uint8_t *records[FERRY_GROUP_ROWS];
    int64_t serials[FERRY_GROUP_ROWS];
    size_t capacity = ring->selector.state.capacity;
    size_t record_bytes = ring->layout->record_bytes;
    size_t last_byte = FERRY_MIN(record_bytes, PREFETCHED_BYTES) - 1;
    int64_t oldest = ferry_selector_oldest(&ring->selector);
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

void ferry_ring_read_oldest(ferry_ring *ring, size_t rows, int64_t *out_ids,
                            double *out_priorities) {
    for (size_t done = 0; done < rows; done += FERRY_GROUP_ROWS) {
        size_t count = FERRY_MIN(rows - done, FERRY_GROUP_ROWS);
        size_t slots[FERRY_GROUP_ROWS];
        for (size_t index = 0; index < count; index++) {
            slots[index] = ferry_selector_slot(
                &ring->selector, ferry_selector_oldest(&ring->selector) + (int64_t)(done + index));
            out_ids[done + index] = ring->selector.entries[slots[index]].id;
            out_priorities[done + index] = ring->selector.entries[slots[index]].priority;
        }
        ferry_ring_gather(ring, slots, count, done);
    }
}

void ferry_ring_remove_oldest(ferry_ring *ring, size_t rows) {
    pthread_mutex_lock(&ring->selector.mutex);
    ferry_selector_remove_oldest(&ring->selector, rows);
    pthread_mutex_unlock(&ring->selector.mutex);
}

// Turns the ints that precede a field's floats into floats, so that a float can go before them.
static void widen_ints(ferry_ring *ring) {
    for (size_t index = 0; index < ring->layout->field_count; index++) {
        ferry_field *field = &ring->layout->fields[index];
        if (field->floats_from == FERRY_NEVER) {
            continue;
        }
        ferry_snapshots_set_aside(ring, field->floats_from);
        for (int64_t serial = ferry_selector_oldest(&ring->selector); serial < field->floats_from;
             serial++) {
            ferry_widen_int(record_of(ring, serial) + field->offset);
        }
        field->floats_from = 0;
    }
}

void ferry_ring_prepend(ferry_ring *ring, size_t rows, const int64_t *ids,
                        const double *priorities) {
    ferry_selector_state *state = &ring->selector.state;
    size_t count = FERRY_MIN(rows, state->capacity - state->count);
    size_t row = rows - count;
    int64_t serial = ferry_selector_oldest(&ring->selector) - (int64_t)count;
    pthread_mutex_lock(&ring->selector.mutex);
    ferry_snapshots_set_aside(ring, ferry_selector_oldest(&ring->selector));
    widen_ints(ring);
    write_records(ring, row, count, serial);
    ferry_selector_prepend(&ring->selector, count, ids + row, priorities + row);
    pthread_mutex_unlock(&ring->selector.mutex);
}

void ferry_ring_finish_loading(ferry_ring *ring) {
    ferry_selector_finish_loading(&ring->selector);
    int64_t oldest = ferry_selector_oldest(&ring->selector);
    for (size_t index = 0; ring->layout && index < ring->layout->field_count; index++) {
        ferry_field *field = &ring->layout->fields[index];
        int64_t end = FERRY_MIN(field->floats_from, ring->selector.state.added);
        for (int64_t serial = oldest; ferry_is_number(field->model) && serial < end; serial++) {
            int64_t integer;
            memcpy(&integer, record_of(ring, serial) + field->offset, sizeof integer);
            ferry_field_note_int(field, integer, serial);
        }
    }
}
