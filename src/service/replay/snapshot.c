#include "service/replay/snapshot.h"

#include "service/replay/selector_file.h"

// Small, because adds wait while one is copied.
#define PIECE_BYTES (64 * FERRY_KIB)

ferry_snapshot *ferry_snapshot_create(ferry_ring *ring) {
    ferry_snapshot *snapshot = malloc(sizeof *snapshot);
    if (!snapshot) {
        return NULL;
    }
    ferry_layout *layout = ring->layout;
    size_t field_count = layout ? layout->field_count : 0;
    *snapshot = (ferry_snapshot){
        .ring = ring,
        .state = ring->selector.state,
        .model = layout ? ferry_layout_create_template(layout) : ferry_none_create(),
        .floats_from = ferry_vector_create(FERRY_DTYPE_INT64, field_count),
        .entries = ferry_selector_copy_entries(&ring->selector),
        .next_serial = ferry_selector_oldest(&ring->selector),
    };
    if (!snapshot->model || !snapshot->floats_from || !snapshot->entries) {
        ferry_snapshot_destroy(snapshot);
        return NULL;
    }
    for (size_t index = 0; index < field_count; index++) {
        ((int64_t *)snapshot->floats_from->data)[index] = layout->fields[index].floats_from;
    }
    pthread_mutex_lock(&ring->selector.mutex);
    ferry_list_append(&ring->snapshots, &snapshot->node);
    pthread_mutex_unlock(&ring->selector.mutex);
    return snapshot;
}

void ferry_snapshot_destroy(ferry_snapshot *snapshot) {
    if (!snapshot) {
        return;
    }
    pthread_mutex_lock(&snapshot->ring->selector.mutex);
    ferry_node_unlink(&snapshot->node);
    pthread_mutex_unlock(&snapshot->ring->selector.mutex);
    while (snapshot->pieces.first) {
        free(FERRY_OWNER(ferry_list_pop(&snapshot->pieces), ferry_piece, node));
    }
    ferry_value_release(snapshot->model);
    ferry_value_release(snapshot->floats_from);
    ferry_buffer_release(snapshot->entries);
    free(snapshot);
}

// Without memory the snapshot fails, and the add that needed it goes on.
static void set_aside(ferry_snapshot *snapshot, int64_t end_serial) {
    const ferry_ring *ring = snapshot->ring;
    int64_t added = snapshot->state.added;
    while (!snapshot->lacks_memory && snapshot->next_serial < FERRY_MIN(end_serial, added)) {
        size_t record_bytes = ring->layout->record_bytes;
        size_t count = FERRY_MIN(FERRY_MAX(PIECE_BYTES / record_bytes, 1),
                                 (size_t)(added - snapshot->next_serial));
        ferry_piece *piece = malloc(sizeof *piece + count * record_bytes);
        snapshot->lacks_memory = !piece;
        if (piece) {
            piece->size_bytes = count * record_bytes;
            ferry_selector_copy_out(&ring->selector, ring->records, record_bytes,
                                    snapshot->next_serial, count, piece->records);
            snapshot->next_serial += (int64_t)count;
            ferry_list_append(&snapshot->pieces, &piece->node);
        }
    }
}

void ferry_snapshots_set_aside(ferry_ring *ring, int64_t end_serial) {
    FERRY_LIST_EACH (node, &ring->snapshots) {
        set_aside(FERRY_OWNER(node, ferry_snapshot, node), end_serial);
    }
}

ferry_status ferry_snapshot_read(ferry_snapshot *snapshot, ferry_piece **out_piece,
                                 ferry_error *error) {
    pthread_mutex_lock(&snapshot->ring->selector.mutex);
    if (!snapshot->pieces.first) {
        set_aside(snapshot, snapshot->next_serial + 1);
    }
    bool lacks_memory = snapshot->lacks_memory;
    ferry_node *first = lacks_memory ? NULL : ferry_list_pop(&snapshot->pieces);
    pthread_mutex_unlock(&snapshot->ring->selector.mutex);
    *out_piece = first ? FERRY_OWNER(first, ferry_piece, node) : NULL;
    return lacks_memory ? ferry_fail_memory(error, "the items that a save has yet to write")
                        : FERRY_OK;
}
