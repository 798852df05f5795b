// Rollouts in the order of their serials, which count the puts.
//
// A rollout is kept as the bytes of its encoding. Those never change, so a delivery, a reply and a
// save share them, and each consumer decodes a copy of its own. What is taken out is a "parcel": a
// tuple of a list of encodings, and an int64 tensor with a row of a serial and a version for each.
#ifndef FERRY_SERVICE_ROLLOUTS_LINE_H
#define FERRY_SERVICE_ROLLOUTS_LINE_H

#include "value/node.h"

// The version of a rollout that has none, which no minimum is above.
#define FERRY_NO_VERSION INT64_MAX

typedef struct ferry_rollout_label {
    int64_t serial;
    int64_t version;
} ferry_rollout_label;

typedef struct ferry_rollout {
    ferry_rollout_label label;
    ferry_value *encoding;
} ferry_rollout;

// Zeroed memory is an empty line.
typedef struct ferry_line {
    ferry_rollout *slots; // A ring, whose length is a power of two.
    size_t slot_count;
    size_t first;
    size_t count;
    size_t size_bytes;
    int64_t lowest_version; // None is lower, but its rollout may have left.
} ferry_line;

static inline ferry_rollout *ferry_line_at(const ferry_line *line, size_t index) {
    return &line->slots[(line->first + index) & (line->slot_count - 1)];
}

static inline ferry_value *ferry_parcel_encodings(const ferry_value *parcel) {
    return parcel->items[0];
}

static inline ferry_rollout_label *ferry_parcel_labels(const ferry_value *parcel) {
    return (ferry_rollout_label *)parcel->items[1]->data;
}

// An int, or None. NULL when memory runs out.
ferry_value *ferry_version_create(int64_t version);

// On FERRY_OK the caller owns `*out_encoding`. A value of more than `max_bytes` is refused.
ferry_status ferry_rollout_encode(const ferry_value *rollout, size_t max_bytes,
                                  ferry_value **out_encoding, ferry_error *error);

void ferry_line_clear(ferry_line *line);

// Makes room for `count` in all. The two functions that add need it, and then cannot fail.
ferry_status ferry_line_reserve(ferry_line *line, size_t count, ferry_error *error);

// Takes over the encoding.
void ferry_line_append(ferry_line *line, ferry_rollout rollout);

// Puts each of a parcel's rollouts at the place of its serial.
void ferry_line_merge(ferry_line *line, const ferry_value *parcel);

// A parcel of the first `count`, which stay. NULL when memory runs out.
ferry_value *ferry_line_peek(const ferry_line *line, size_t count);

void ferry_line_remove_first(ferry_line *line, size_t count);

static inline bool ferry_line_may_have_stale(const ferry_line *line, int64_t min_version) {
    return line->count > 0 && line->lowest_version < min_version;
}

// Returns how many there were.
size_t ferry_line_remove_stale(ferry_line *line, int64_t min_version);

#endif
