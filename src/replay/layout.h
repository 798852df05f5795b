// How a buffer's items lie in records of one size, which its first item decides.
//
// Each tensor and each number is a field, packed in the order of the first item's leaves. A serial
// counts the items that came before.
#ifndef FERRY_REPLAY_LAYOUT_H
#define FERRY_REPLAY_LAYOUT_H

#include "value/number.h"

#define FERRY_NEVER INT64_MAX

typedef struct ferry_field {
    const ferry_value *model;
    size_t offset;
    size_t size_bytes;
    // A number is an int64 in records before this serial and a double from it on, so that the first
    // float after ints rewrites nothing.
    int64_t floats_from;
    // For the operation that is running:
    const ferry_value *given;
    uint8_t element[FERRY_MAX_ELEMENT_BYTES]; // A given number, in a tensor field's dtype.
    uint8_t *column;
} ferry_field;

typedef struct ferry_layout {
    // The first item, with each tensor replaced by a stack of 0 like it, and each number by 0.
    ferry_value *model;
    size_t record_bytes;
    size_t wrapping_bytes; // The most that a reply takes beside its rows.
    size_t field_count;
    ferry_field fields[];
} ferry_layout;

// The model of one item, or of items that are stacked. On FERRY_OK the caller owns it.
ferry_status ferry_item_model_create(const ferry_value *items, bool is_stacked,
                                     ferry_value **out_model, ferry_error *error);

// Retains `model`, which may be anything that a file held. Destroy accepts NULL.
ferry_status ferry_layout_create(const ferry_value *model, ferry_layout **out_layout,
                                 ferry_error *error);
void ferry_layout_destroy(ferry_layout *layout);

// Checks one item or a stack against the model, counts its rows, and notes each field's `given`.
ferry_status ferry_layout_match(ferry_layout *layout, const ferry_value *items, bool is_stacked,
                                size_t *out_rows, ferry_error *error);

// Copies `count` matched rows, from `first_row` on, into records in a row. `serial` is the first's.
void ferry_layout_write(ferry_layout *layout, size_t first_row, size_t count, int64_t serial,
                        uint8_t *records);

// Makes stacked items of `rows` rows, and notes each field's `column`. NULL without memory.
ferry_value *ferry_layout_create_stack(ferry_layout *layout, size_t rows);

// Copies records into that stack, from `first_row` on.
void ferry_layout_gather(const ferry_layout *layout, const uint8_t *const *records,
                         const int64_t *serials, size_t count, size_t first_row);

// The wire does not say which tensors were stacked from numbers, so marks go beside a stack: bytes,
// one for each field. The second function puts them back on a stack that was just received.
ferry_value *ferry_layout_create_marks(const ferry_layout *layout);
void ferry_stack_apply_marks(ferry_value *stack, const ferry_value *marks);

static inline bool ferry_is_field(const ferry_value *leaf) {
    return leaf->kind == FERRY_KIND_TENSOR || ferry_is_plain_number(leaf);
}

#endif
