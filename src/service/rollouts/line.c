#include "service/rollouts/line.h"

#include "value/codec.h"

enum {
    FIRST_SLOT_COUNT = 16
};

ferry_value *ferry_version_create(int64_t version) {
    return version == FERRY_NO_VERSION ? ferry_none_create() : ferry_int_create(version);
}

ferry_status ferry_rollout_encode(const ferry_value *rollout, size_t max_bytes,
                                  ferry_value **out_encoding, ferry_error *error) {
    ferry_extent extent;
    FERRY_TRY(ferry_value_measure(rollout, &extent, error));
    if (extent.size_bytes > max_bytes) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a rollout of %zu bytes is over the queue's max_bytes of %zu",
                          extent.size_bytes, max_bytes);
    }
    *out_encoding = ferry_bytes_create(NULL, extent.size_bytes);
    if (!*out_encoding) {
        return ferry_fail_memory(error, "a rollout");
    }
    ferry_value_encode(rollout, (*out_encoding)->data, NULL);
    return FERRY_OK;
}

void ferry_line_clear(ferry_line *line) {
    ferry_line_remove_first(line, line->count);
    free(line->slots);
}

ferry_status ferry_line_reserve(ferry_line *line, size_t count, ferry_error *error) {
    if (count <= line->slot_count) {
        return FERRY_OK;
    }
    size_t slot_count = FIRST_SLOT_COUNT;
    while (slot_count < count) {
        slot_count *= 2;
    }
    ferry_rollout *slots = malloc(slot_count * sizeof *slots);
    if (!slots) {
        return ferry_fail_memory(error, "a longer queue of rollouts");
    }
    for (size_t index = 0; index < line->count; index++) {
        slots[index] = *ferry_line_at(line, index);
    }
    free(line->slots);
    line->slots = slots;
    line->slot_count = slot_count;
    line->first = 0;
    return FERRY_OK;
}

static void place(ferry_line *line, size_t index, ferry_rollout rollout) {
    *ferry_line_at(line, index) = rollout;
    line->size_bytes += rollout.encoding->size;
    if (line->count++ == 0 || rollout.label.version < line->lowest_version) {
        line->lowest_version = rollout.label.version;
    }
}

void ferry_line_append(ferry_line *line, ferry_rollout rollout) {
    place(line, line->count, rollout);
}

// The line grows at its front. Only rollouts that are older than one of the parcel's move.
void ferry_line_merge(ferry_line *line, const ferry_value *parcel) {
    const ferry_value *encodings = ferry_parcel_encodings(parcel);
    const ferry_rollout_label *labels = ferry_parcel_labels(parcel);
    size_t total = line->count + encodings->size;
    line->first -= encodings->size;
    for (size_t index = 0, from = encodings->size, to = 0; index < encodings->size; index++) {
        while (from < total && ferry_line_at(line, from)->label.serial < labels[index].serial) {
            *ferry_line_at(line, to++) = *ferry_line_at(line, from++);
        }
        place(line, to++,
              (ferry_rollout){labels[index], ferry_value_retain(encodings->items[index])});
    }
}

ferry_value *ferry_line_peek(const ferry_line *line, size_t count) {
    ferry_value *encodings = ferry_container_create(FERRY_KIND_LIST, count);
    ferry_value *labels =
        ferry_tensor_create(FERRY_DTYPE_INT64, 2, (int64_t[]){(int64_t)count, 2}, NULL);
    ferry_value *parcel = FERRY_TUPLE(encodings, labels);
    for (size_t index = 0; parcel && index < count; index++) {
        const ferry_rollout *rollout = ferry_line_at(line, index);
        ferry_parcel_encodings(parcel)->items[index] = ferry_value_retain(rollout->encoding);
        ferry_parcel_labels(parcel)[index] = rollout->label;
    }
    return parcel;
}

static void drop(ferry_line *line, const ferry_rollout *rollout) {
    line->size_bytes -= rollout->encoding->size;
    ferry_value_release(rollout->encoding);
}

void ferry_line_remove_first(ferry_line *line, size_t count) {
    for (size_t index = 0; index < count; index++) {
        drop(line, ferry_line_at(line, index));
    }
    line->first += count;
    line->count -= count;
}

size_t ferry_line_remove_stale(ferry_line *line, int64_t min_version) {
    if (!ferry_line_may_have_stale(line, min_version)) {
        return 0;
    }
    size_t count = line->count;
    line->count = 0;
    line->lowest_version = FERRY_NO_VERSION;
    for (size_t index = 0; index < count; index++) {
        ferry_rollout rollout = *ferry_line_at(line, index);
        if (rollout.label.version < min_version) {
            drop(line, &rollout);
        } else {
            *ferry_line_at(line, line->count++) = rollout;
            line->lowest_version = FERRY_MIN(line->lowest_version, rollout.label.version);
        }
    }
    return count - line->count;
}
