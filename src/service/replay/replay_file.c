// Replay buffers in files. docs/files.md has the format.
#include "service/replay/replay.h"

#include "service/replay/selector_file.h"
#include "service/replay/snapshot.h"

enum {
    HEAD_FLOATS_FROM = FERRY_HEAD_FIRST_OWN,
    HEAD_MODEL = FERRY_HEAD_SECOND_OWN
};

static ferry_status plan_snapshot(ferry_service *service, ferry_service_job *job,
                                  ferry_error *error) {
    job->cost_bytes = service->deliveries.first
                          ? SIZE_MAX
                          : ferry_selector_of(service)->state.count * sizeof(ferry_selector_entry);
    return FERRY_OK;
}

// Items that were taken and not confirmed are put back for as long as this takes.
static ferry_status run_snapshot(ferry_service *service, ferry_service_job *job,
                                 ferry_error *error) {
    ferry_ring *ring = ferry_ring_of(service);
    size_t count = ring->selector.state.count;
    ferry_value *delivered = ferry_service_list_delivered(service);
    for (size_t left = ferry_value_count(delivered); left > 0; left--) {
        ferry_replay_put_back(service, delivered->items[left - 1]);
    }
    job->context = delivered ? ferry_snapshot_create(ring) : NULL;
    ferry_ring_remove_oldest(ring, ring->selector.state.count - count);
    ferry_value_release(delivered);
    job->result = ferry_none_create();
    return job->context ? FERRY_OK : ferry_fail_memory(error, "a snapshot");
}

static void write_snapshot(ferry_file_writer *writer, ferry_snapshot *snapshot) {
    const ferry_selector_state *state = &snapshot->state;
    ferry_value *head = ferry_selector_create_head(state, ferry_value_retain(snapshot->floats_from),
                                                   ferry_value_retain(snapshot->model));
    ferry_file_write_value(writer, head, "the buffer");
    ferry_value_release(head);
    ferry_file_write(writer, snapshot->entries->data, state->count * sizeof(ferry_selector_entry));
    ferry_stream *stream = &writer->stream;
    while (stream->status == FERRY_OK) {
        ferry_piece *piece;
        stream->status = ferry_snapshot_read(snapshot, &piece, stream->error);
        if (!piece) {
            break;
        }
        ferry_file_write(writer, piece->records, piece->size_bytes);
        free(piece);
    }
}

ferry_status ferry_replay_save(ferry_replay *replay, const char *path, int64_t deadline_ns,
                               ferry_error *error) {
    static const ferry_service_operation take_snapshot = {.plan = plan_snapshot,
                                                          .run = run_snapshot};
    ferry_service_catch_up(&replay->service);
    ferry_service_job job = {0};
    FERRY_TRY(ferry_service_check_local(&replay->service, "save", error)
                  ?: ferry_service_run(&replay->service, &take_snapshot, &job, deadline_ns, error));
    ferry_file_writer writer;
    ferry_file_begin_writing(&writer, path, FERRY_FILE_REPLAY, deadline_ns, error);
    write_snapshot(&writer, job.context);
    ferry_snapshot_destroy(job.context);
    return ferry_file_end_writing(&writer);
}

static bool restore_floats_from(ferry_layout *layout, const ferry_value *serials, int64_t added) {
    if (ferry_tensor_dtype(serials) != FERRY_DTYPE_INT64 || serials->rank != 1 ||
        (size_t)serials->shape[0] != layout->field_count) {
        return false;
    }
    for (size_t index = 0; index < layout->field_count; index++) {
        ferry_field *field = &layout->fields[index];
        int64_t serial = ((const int64_t *)serials->data)[index];
        field->floats_from = serial;
        if (serial != FERRY_NEVER &&
            (!ferry_is_number(field->model) || serial < 0 || serial >= added)) {
            return false;
        }
    }
    return true;
}

// What follows the head has `left_bytes`. FERRY_INVALID_ARGUMENT means a damaged file.
static ferry_status restore_layout(ferry_ring *ring, const ferry_value *head, uint64_t left_bytes,
                                   ferry_error *error) {
    ferry_layout *layout;
    ferry_status status =
        ferry_layout_create(head->items[HEAD_MODEL], FERRY_OF_ITEMS, &layout, error);
    if (status != FERRY_OK) {
        return status;
    }
    unsigned __int128 item_bytes =
        (unsigned __int128)layout->record_bytes + sizeof *ring->selector.entries;
    if (item_bytes * ring->selector.state.count != left_bytes) {
        status =
            ferry_fail(error, FERRY_INVALID_ARGUMENT,
                       "it is cut short or too long for its %zu items", ring->selector.state.count);
    } else if (!restore_floats_from(layout, head->items[HEAD_FLOATS_FROM],
                                    ring->selector.state.added)) {
        status = ferry_fail(error, FERRY_INVALID_ARGUMENT, "its numbers' types are impossible");
    }
    if (status != FERRY_OK) {
        ferry_layout_destroy(layout);
        return status;
    }
    return ferry_ring_set_layout(ring, layout, error);
}

static ferry_replay *restore_empty(ferry_file_reader *reader, const ferry_value *head) {
    ferry_selector_state state;
    if (!ferry_selector_parse_head(head, &state) ||
        (state.added == 0) != (head->items[HEAD_MODEL]->kind == FERRY_KIND_NONE)) {
        ferry_file_refuse(reader, "it does not describe a possible replay buffer");
        return NULL;
    }
    ferry_replay *replay = NULL;
    ferry_error cause;
    ferry_status status = ferry_replay_create_with(&state, &replay, &cause);
    if (status == FERRY_OK && state.added > 0) {
        status = restore_layout(&replay->ring, head, reader->left_bytes, &cause);
    }
    if (status == FERRY_INVALID_ARGUMENT) {
        ferry_file_refuse(reader, cause.message);
    } else if (status != FERRY_OK) {
        reader->stream.status = ferry_fail_with(reader->stream.error, &cause);
    }
    return replay;
}

static void read_items(ferry_file_reader *reader, ferry_ring *ring) {
    ferry_slot_spans spans = ferry_selector_spans(
        &ring->selector, ferry_selector_oldest(&ring->selector), ring->selector.state.count);
    ferry_selector_read_entries(reader, &ring->selector);
    size_t record_bytes = ring->layout->record_bytes;
    for (const ferry_slots *span = spans.at; span < spans.at + 2; span++) {
        ferry_file_read(reader, ring->records + span->first * record_bytes,
                        span->count * record_bytes);
    }
}

ferry_status ferry_replay_load(const char *path, int64_t deadline_ns, ferry_replay **out_replay,
                               ferry_error *error) {
    ferry_file_reader reader;
    ferry_file_begin_reading(&reader, path, FERRY_FILE_REPLAY, deadline_ns, error);
    ferry_value *head = ferry_file_read_value(&reader);
    ferry_replay *replay = head ? restore_empty(&reader, head) : NULL;
    ferry_value_release(head);
    if (replay && replay->ring.layout) {
        read_items(&reader, &replay->ring);
    }
    ferry_status status = ferry_file_end_reading(&reader);
    if (status != FERRY_OK || !replay) {
        ferry_replay_destroy(replay);
        return status;
    }
    ferry_ring_finish_loading(&replay->ring);
    *out_replay = replay;
    return FERRY_OK;
}
