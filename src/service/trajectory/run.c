#include "service/trajectory/run.h"

#include "base/table.h"
#include "service/trajectory/compression.h"

// A shorter column is not worth the fixed cost of decompressing it in every sample.
#define MIN_COMPRESSED_BYTES ((size_t)1024)

// Leaves room for counts to grow.
#define MAX_COUNT (INT64_C(1) << 62)

static uint32_t check_of(const uint8_t *data, size_t size_bytes) {
    return (uint32_t)ferry_hash_bytes(0, data, size_bytes);
}

size_t ferry_run_bound(const ferry_layout *layout, size_t step_count) {
    return ferry_run_table_end(layout) + step_count * (sizeof(double) + layout->record_bytes);
}

// Fills in all of the column but its offset. What does not lose a quarter stays as it is.
static ferry_column pack_column(const uint8_t *raw, size_t raw_bytes, bool compresses,
                                uint8_t *out) {
    size_t size_bytes = compresses && raw_bytes >= MIN_COMPRESSED_BYTES
                            ? ferry_compress(raw, raw_bytes, out, raw_bytes - raw_bytes / 4)
                            : 0;
    if (size_bytes > 0) {
        return (ferry_column){.size_bytes = (uint32_t)size_bytes,
                              .flags = FERRY_COLUMN_IS_COMPRESSED,
                              .check = check_of(out, size_bytes)};
    }
    memcpy(out, raw, raw_bytes);
    return (ferry_column){.size_bytes = (uint32_t)raw_bytes};
}

ferry_value *ferry_run_pack(const ferry_open_run *open, const ferry_layout *layout, bool compresses,
                            uint8_t *scratch) {
    size_t step_count = open->head.step_count;
    size_t offset = ferry_run_table_end(layout);
    memcpy(scratch, &open->head, sizeof open->head);
    if (open->head.flags & FERRY_RUN_HAS_PRIORITIES) {
        memcpy(scratch + offset, open->priorities, step_count * sizeof(double));
        offset += step_count * sizeof(double);
    }
    for (size_t index = 0; index < layout->field_count; index++) {
        const ferry_field *field = &layout->fields[index];
        ferry_column column = pack_column(
            open->columns + field->offset * open->capacity, step_count * field->size_bytes,
            compresses && field->model->kind == FERRY_KIND_TENSOR, scratch + offset);
        column.offset = (uint32_t)offset;
        if (open->has_floats[index]) {
            column.flags |=
                FERRY_COLUMN_HAS_FLOATS | (field->needs_float64 ? FERRY_COLUMN_NEEDS_FLOAT64 : 0);
        }
        memcpy(scratch + sizeof open->head + index * sizeof column, &column, sizeof column);
        offset += column.size_bytes;
    }
    return ferry_bytes_create(scratch, offset);
}

static ferry_status fail_damaged(ferry_error *error, const char *problem) {
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a run of steps is damaged: %s", problem);
}

static ferry_status check_head(const ferry_value *run, const ferry_layout *layout,
                               ferry_error *error) {
    if (run->kind != FERRY_KIND_BYTES || run->size < ferry_run_table_end(layout)) {
        return fail_damaged(error, "it is not bytes with a column for each field");
    }
    ferry_run_head head = ferry_run_head_of(run);
    if (head.step_count > ferry_max_run_steps(layout)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a run of %" PRIu32 " steps is too large: the limit for these is %zu",
                          head.step_count, ferry_max_run_steps(layout));
    }
    bool is_possible = head.number >= 0 && head.number < MAX_COUNT && head.first_step >= 0 &&
                       head.first_step < MAX_COUNT &&
                       !(head.flags & ~(FERRY_RUN_ENDS_EPISODE | FERRY_RUN_HAS_PRIORITIES)) &&
                       (head.step_count > 0 || head.flags & FERRY_RUN_ENDS_EPISODE);
    return is_possible ? FERRY_OK : fail_damaged(error, "its head is impossible");
}

static ferry_status check_priorities(const ferry_value *run, const ferry_layout *layout,
                                     size_t count, ferry_error *error) {
    if (run->size - ferry_run_table_end(layout) < count * sizeof(double)) {
        return fail_damaged(error, "it is cut short");
    }
    for (size_t index = 0; index < count; index++) {
        double priority = ferry_run_priority(run, layout, index);
        if (priority != FERRY_NO_PRIORITY && !(priority >= 0 && priority <= DBL_MAX)) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "a step's priority must be finite and not negative, not %g",
                              priority);
        }
    }
    return FERRY_OK;
}

static ferry_status check_compressed(const uint8_t *data, ferry_column column, size_t raw_bytes,
                                     ferry_run_source source, ferry_error *error) {
    ferry_buffer *raw = ferry_buffer_create(raw_bytes);
    ferry_status status =
        raw ? ferry_decompress(data, column.size_bytes, raw->data, raw_bytes, error)
            : ferry_fail_memory(error, "checking a run of steps");
    ferry_buffer_release(raw);
    if (status == FERRY_OK && source == FERRY_RUN_OF_A_PEER &&
        column.check != check_of(data, column.size_bytes)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a compressed run is damaged: its checksum is wrong");
    }
    return status;
}

static uint8_t traits_of(const uint8_t *numbers, ferry_column column) {
    if (column.flags & FERRY_COLUMN_HAS_FLOATS) {
        return FERRY_HAS_FLOATS |
               (column.flags & FERRY_COLUMN_NEEDS_FLOAT64 ? FERRY_HAS_INTS_BEYOND_FLOAT32 : 0);
    }
    uint8_t traits = 0;
    for (size_t offset = 0; offset < column.size_bytes; offset += sizeof(int64_t)) {
        int64_t integer;
        memcpy(&integer, numbers + offset, sizeof integer);
        traits |= ferry_int_has_bits(integer, FLT_MANT_DIG) ? 0 : FERRY_HAS_INTS_BEYOND_FLOAT32;
        traits |= ferry_int_has_bits(integer, DBL_MANT_DIG) ? 0 : FERRY_HAS_INTS_BEYOND_FLOAT64;
    }
    return traits;
}

static uint32_t possible_flags(const ferry_field *field) {
    return ferry_is_number(field->model) ? FERRY_COLUMN_HAS_FLOATS | FERRY_COLUMN_NEEDS_FLOAT64
           : field->model->kind == FERRY_KIND_TENSOR ? FERRY_COLUMN_IS_COMPRESSED
                                                     : 0;
}

ferry_status ferry_run_check(const ferry_value *run, const ferry_layout *layout,
                             ferry_run_source source, uint8_t *traits, ferry_error *error) {
    FERRY_TRY(check_head(run, layout, error));
    ferry_run_head head = ferry_run_head_of(run);
    size_t priority_count = head.flags & FERRY_RUN_HAS_PRIORITIES ? head.step_count : 0;
    FERRY_TRY(check_priorities(run, layout, priority_count, error));
    size_t offset = ferry_run_table_end(layout) + priority_count * sizeof(double);
    for (size_t index = 0; index < layout->field_count; index++) {
        const ferry_field *field = &layout->fields[index];
        ferry_column column = ferry_run_column(run, index);
        size_t raw_bytes = head.step_count * field->size_bytes;
        if (column.offset != offset || column.flags & ~possible_flags(field) ||
            !ferry_column_fits(column, run, raw_bytes)) {
            return fail_damaged(error, "a column does not fit its steps");
        }
        if (column.flags & FERRY_COLUMN_IS_COMPRESSED && source != FERRY_RUN_OF_THIS_PROCESS) {
            FERRY_TRY(check_compressed(run->data + offset, column, raw_bytes, source, error));
        } else if (ferry_is_number(field->model)) {
            traits[index] |= traits_of(run->data + offset, column);
        }
        offset += column.size_bytes;
    }
    return offset == run->size ? FERRY_OK : fail_damaged(error, "it is too long");
}
