// Copying items into records, and records into stacks.
#include "service/replay/layout.h"

#include "service/replay/numbers.h"

// Stacked rows are written a field at a time, in runs that stay in the cache between fields.
#define RUN_BYTES (16 * FERRY_KIB)

// For scalars and short vectors, a move or two instead of a call.
static inline void copy_field(uint8_t *target, const uint8_t *source, size_t size_bytes) {
    if (size_bytes == 8) {
        memcpy(target, source, 8);
    } else if (size_bytes == 4) {
        memcpy(target, source, 4);
    } else if (size_bytes == 1) {
        *target = *source;
    } else if (size_bytes >= 16 && size_bytes <= 32) {
        memcpy(target, source, 16);
        memcpy(target + size_bytes - 16, source + size_bytes - 16, 16);
    } else {
        memcpy(target, source, size_bytes);
    }
}

static void write_number(ferry_field *field, size_t row, int64_t serial, uint8_t *target) {
    ferry_number number = ferry_number_at(field->given, row);
    if (number.is_float) {
        field->floats_from = FERRY_MIN(field->floats_from, serial);
    } else {
        ferry_field_note_int(field, number.integer, serial);
    }
    if (field->floats_from == FERRY_NEVER) {
        memcpy(target, &number.integer, 8);
    } else {
        memcpy(target, &number.real, 8);
    }
}

static void write_field(ferry_field *field, size_t first_row, size_t count, int64_t serial,
                        uint8_t *target, size_t record_bytes) {
    const ferry_value *given = field->given;
    size_t size_bytes = field->size_bytes;
    if (ferry_is_number(field->model)) {
        for (size_t index = 0; index < count; index++) {
            write_number(field, first_row + index, serial + (int64_t)index,
                         target + index * record_bytes);
        }
    } else if (given->kind == FERRY_KIND_TENSOR) {
        const uint8_t *source = given->data + first_row * size_bytes;
        for (size_t index = 0; index < count; index++) {
            copy_field(target + index * record_bytes, source + index * size_bytes, size_bytes);
        }
    } else if (field->model->kind == FERRY_KIND_BOOL) {
        *target = (uint8_t)given->integer;
    } else {
        copy_field(target, field->element, size_bytes);
    }
}

void ferry_layout_write(ferry_layout *layout, size_t first_row, size_t count, int64_t serial,
                        uint8_t *records) {
    size_t record_bytes = layout->record_bytes;
    size_t run_rows = count == 1 ? 1 : RUN_BYTES / record_bytes + 1;
    for (size_t done = 0; done < count; done += run_rows) {
        for (size_t index = 0; index < layout->field_count; index++) {
            ferry_field *field = &layout->fields[index];
            write_field(field, first_row + done, FERRY_MIN(run_rows, count - done),
                        serial + (int64_t)done, records + done * record_bytes + field->offset,
                        record_bytes);
        }
    }
}

// Whether a column may take a library's default dtype, which for floats has 32 bits.
static bool is_from_numbers(const ferry_field *field) {
    return field->model->kind != FERRY_KIND_TENSOR &&
           !(field->needs_float64 && field->floats_from != FERRY_NEVER);
}

typedef struct stacker {
    ferry_field **next_field;
    int64_t rows;
} stacker;

static ferry_value *create_column(const ferry_value *model, const void *context) {
    if (!ferry_is_field(model)) {
        return ferry_value_retain(model);
    }
    const stacker *self = context;
    ferry_field *field = (*self->next_field)++;
    ferry_value *column;
    if (model->kind == FERRY_KIND_TENSOR) {
        int64_t shape[FERRY_MAX_RANK];
        memcpy(shape, model->shape, model->rank * sizeof *shape);
        shape[0] = self->rows;
        column = ferry_tensor_create(model->dtype, model->rank, shape, NULL);
    } else {
        ferry_dtype dtype = model->kind == FERRY_KIND_BOOL      ? FERRY_DTYPE_BOOL
                            : field->floats_from == FERRY_NEVER ? FERRY_DTYPE_INT64
                                                                : FERRY_DTYPE_FLOAT64;
        column = ferry_tensor_create(dtype, 1, &self->rows, NULL);
    }
    if (column) {
        column->is_from_numbers = is_from_numbers(field);
        field->column = column->data;
    }
    return column;
}

ferry_value *ferry_layout_create_stack(ferry_layout *layout, size_t rows) {
    ferry_field *next_field = layout->fields;
    return ferry_value_map(layout->model, create_column, &(stacker){&next_field, (int64_t)rows});
}

static ferry_value *create_template_leaf(const ferry_value *model, const void *context) {
    const ferry_field *field =
        ferry_is_field(model) ? (*((const stacker *)context)->next_field)++ : NULL;
    return field && field->needs_float64 ? ferry_int_create(1) : ferry_value_retain(model);
}

ferry_value *ferry_layout_create_template(ferry_layout *layout) {
    ferry_field *next_field = layout->fields;
    return ferry_value_map(layout->model, create_template_leaf, &(stacker){&next_field, 0});
}

static void widen_ints(const ferry_field *field, const int64_t *serials, size_t count,
                       uint8_t *column) {
    for (size_t index = 0; index < count; index++) {
        if (serials[index] < field->floats_from) {
            ferry_widen_int(column + 8 * index);
        }
    }
}

void ferry_layout_gather(const ferry_layout *layout, const uint8_t *const *records,
                         const int64_t *serials, size_t count, size_t first_row) {
    for (size_t number = 0; number < layout->field_count; number++) {
        const ferry_field *field = &layout->fields[number];
        size_t offset = field->offset;
        size_t size_bytes = field->size_bytes;
        uint8_t *column = field->column + first_row * size_bytes;
        for (size_t index = 0; index < count; index++) {
            copy_field(column + index * size_bytes, records[index] + offset, size_bytes);
        }
        if (field->floats_from != FERRY_NEVER && field->floats_from > 0) {
            widen_ints(field, serials, count, column);
        }
    }
}

ferry_value *ferry_layout_create_marks(const ferry_layout *layout) {
    ferry_value *marks = ferry_bytes_create(NULL, layout ? layout->field_count : 0);
    for (size_t index = 0; layout && marks && index < layout->field_count; index++) {
        marks->data[index] = is_from_numbers(&layout->fields[index]);
    }
    return marks;
}

// Returns how many tensors have been seen.
static size_t apply_marks(ferry_value *stack, const ferry_value *marks, size_t seen) {
    for (size_t index = 0; index < ferry_value_count(stack); index++) {
        seen = apply_marks(*ferry_item_place(stack, index), marks, seen);
    }
    if (stack->kind != FERRY_KIND_TENSOR) {
        return seen;
    }
    stack->is_from_numbers =
        seen < marks->size && marks->data[seen] &&
        (stack->dtype == FERRY_DTYPE_BOOL || stack->dtype == FERRY_DTYPE_INT64 ||
         stack->dtype == FERRY_DTYPE_FLOAT64);
    return seen + 1;
}

void ferry_stack_apply_marks(ferry_value *stack, const ferry_value *marks) {
    apply_marks(stack, marks, 0);
}
