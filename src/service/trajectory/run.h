// A run: a few consecutive steps of one episode, with a column for each field.
//
// A writer packs a run into bytes, and it stays so on the wire, in the buffer and in a file, until
// a sample unpacks it. It is a head, a table of columns, priorities if it has any, and the columns'
// data. docs/files.md has the format, which therefore only grows.
#ifndef FERRY_SERVICE_TRAJECTORY_RUN_H
#define FERRY_SERVICE_TRAJECTORY_RUN_H

#include "service/trajectory/form.h"

// A run has at most so many steps, and is one step or at most so many bytes before compression.
#define FERRY_MAX_RUN_STEPS ((size_t)256)
#define FERRY_MAX_RUN_BYTES (4 * FERRY_MIB)

// Stands for a step that was given no priority.
#define FERRY_NO_PRIORITY (-1.0)

enum {
    FERRY_RUN_ENDS_EPISODE = 1,
    FERRY_RUN_HAS_PRIORITIES = 2,
};

typedef struct ferry_run_head {
    uint64_t stream;     // Names one environment of one writer.
    int64_t number;      // Counts the stream's runs before it.
    int64_t first_step;  // Counts the episode's steps before it.
    uint32_t step_count; // 0 if it only ends an episode.
    uint32_t flags;
} ferry_run_head;

enum {
    FERRY_COLUMN_IS_COMPRESSED = 1,
    FERRY_COLUMN_HAS_FLOATS = 2,    // Of plain numbers, which are otherwise int64.
    FERRY_COLUMN_NEEDS_FLOAT64 = 4, // Its floats may stand for ints that a float32 would round.
};

typedef struct ferry_column {
    uint32_t offset; // In the run.
    uint32_t size_bytes;
    uint32_t flags;
    uint32_t check; // A hash of compressed data, for its first way to the buffer.
} ferry_column;

static inline size_t ferry_max_run_steps(const ferry_layout *layout) {
    return FERRY_MIN(FERRY_MAX(FERRY_MAX_RUN_BYTES / layout->record_bytes, 1), FERRY_MAX_RUN_STEPS);
}

// Steps that have yet to be packed. Each field's column lies at `capacity` times its offset.
typedef struct ferry_open_run {
    ferry_run_head head;
    size_t capacity;
    uint8_t *columns;
    double *priorities;
    bool *has_floats; // For each field.
    bool is_due;      // It takes no more steps.
} ferry_open_run;

// The `scratch` that packing a run of `step_count` needs.
size_t ferry_run_bound(const ferry_layout *layout, size_t step_count);

// NULL without memory.
ferry_value *ferry_run_pack(const ferry_open_run *open, const ferry_layout *layout, bool compresses,
                            uint8_t *scratch);

// Who made a run decides how much of it is checked.
typedef enum ferry_run_source {
    FERRY_RUN_OF_THIS_PROCESS,
    FERRY_RUN_OF_A_PEER,
    FERRY_RUN_OF_A_FILE,
} ferry_run_source;

// Checks a value that nobody can change, and adds its numbers to `traits`, a byte for each field.
ferry_status ferry_run_check(const ferry_value *run, const ferry_layout *layout,
                             ferry_run_source source, uint8_t *traits, ferry_error *error);

// For bytes that are long enough.
static inline ferry_run_head ferry_run_head_of(const ferry_value *run) {
    ferry_run_head head;
    memcpy(&head, run->data, sizeof head);
    return head;
}

static inline size_t ferry_run_table_end(const ferry_layout *layout) {
    return sizeof(ferry_run_head) + layout->field_count * sizeof(ferry_column);
}

static inline ferry_column ferry_run_column(const ferry_value *run, size_t field) {
    ferry_column column;
    memcpy(&column, run->data + sizeof(ferry_run_head) + field * sizeof column, sizeof column);
    return column;
}

// Whether `column` lies in `run`, and can hold `raw_bytes`.
static inline bool ferry_column_fits(ferry_column column, const ferry_value *run,
                                     size_t raw_bytes) {
    return (size_t)column.offset + column.size_bytes <= run->size &&
           (column.flags & FERRY_COLUMN_IS_COMPRESSED ? column.size_bytes < raw_bytes
                                                      : column.size_bytes == raw_bytes);
}

// For a run that was checked, and has priorities.
static inline double ferry_run_priority(const ferry_value *run, const ferry_layout *layout,
                                        size_t index) {
    double priority;
    memcpy(&priority, run->data + ferry_run_table_end(layout) + index * sizeof priority,
           sizeof priority);
    return priority;
}

#endif
