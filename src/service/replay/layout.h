// How a buffer's items lie in records of one size, which its first item decides.
//
// Each tensor and each number is a field, packed in the order of the first item's leaves. A serial
// counts the items that came before.
#ifndef FERRY_SERVICE_REPLAY_LAYOUT_H
#define FERRY_SERVICE_REPLAY_LAYOUT_H

#include "value/number.h"

#include <float.h>

#define FERRY_NEVER INT64_MAX

typedef struct ferry_field {
    const ferry_value *model;
    size_t offset;
    size_t size_bytes;
    // A number is an int64 in records before this serial and a double from it on, so that the first
    // float after ints rewrites nothing.
    int64_t floats_from;
    int64_t long_ints_until; // One past the last serial with an int that a double would round.
    bool needs_float64;      // It has had an int that a float32 would round.
    // For the operation that is running:
    const ferry_value *given;
    uint8_t element[FERRY_MAX_ELEMENT_BYTES]; // A given number, in a tensor field's dtype.
    uint8_t *column;
} ferry_field;

// What messages call the things that a layout describes.
typedef enum ferry_layout_use {
    FERRY_OF_ITEMS,
    FERRY_OF_STEPS
} ferry_layout_use;

typedef struct ferry_layout {
    ferry_layout_use use;
    // The first item, with each tensor replaced by a stack of 0 like it, and each number by 0.
    ferry_value *model;
    size_t record_bytes;
    size_t wrapping_bytes; // The most that a reply takes beside its rows.
    size_t field_count;
    ferry_field fields[];
} ferry_layout;

// The layout of one item, or of items that are stacked. On FERRY_OK the caller owns it.
ferry_status ferry_layout_create_for(const ferry_value *items, bool is_stacked,
                                     ferry_layout_use use, ferry_layout **out_layout,
                                     ferry_error *error);

// Retains `model`, which may be anything that a file held. Destroy accepts NULL.
ferry_status ferry_layout_create(const ferry_value *model, ferry_layout_use use,
                                 ferry_layout **out_layout, ferry_error *error);
void ferry_layout_destroy(ferry_layout *layout);

// Checks one item or a stack against the model, counts its rows, and notes each field's `given`.
// It refuses what would round an int: a given one, or one of an item from the serial `held_from`
// on.
ferry_status ferry_layout_match(ferry_layout *layout, const ferry_value *items, bool is_stacked,
                                int64_t held_from, size_t *out_rows, ferry_error *error);

// Copies `count` matched rows, from `first_row` on, into records in a row. `serial` is the first's.
void ferry_layout_write(ferry_layout *layout, size_t first_row, size_t count, int64_t serial,
                        uint8_t *records);

// Makes stacked items of `rows` rows, and notes each field's `column`. NULL without memory.
ferry_value *ferry_layout_create_stack(ferry_layout *layout, size_t rows);

// Copies records into that stack, from `first_row` on.
void ferry_layout_gather(const ferry_layout *layout, const uint8_t *const *records,
                         const int64_t *serials, size_t count, size_t first_row);

// The model as a file has it, where a number is 1 if its field `needs_float64`. NULL without
// memory.
ferry_value *ferry_layout_create_template(ferry_layout *layout);

// The wire does not say which tensors were stacked from numbers, so marks go beside a stack: bytes,
// one for each field. The second function puts them back on a stack that was just received.
ferry_value *ferry_layout_create_marks(const ferry_layout *layout);
void ferry_stack_apply_marks(ferry_value *stack, const ferry_value *marks);

// Whether a float with so many significant bits holds `integer` as it is.
static inline bool ferry_int_has_bits(int64_t integer, int bits) {
    uint64_t magnitude = integer < 0 ? -(uint64_t)integer : (uint64_t)integer;
    return magnitude >> bits == 0 || magnitude >> __builtin_ctzll(magnitude) >> bits == 0;
}

static inline void ferry_field_note_int(ferry_field *field, int64_t integer, int64_t serial) {
    field->needs_float64 |= !ferry_int_has_bits(integer, FLT_MANT_DIG);
    if (!ferry_int_has_bits(integer, DBL_MANT_DIG)) {
        field->long_ints_until = FERRY_MAX(field->long_ints_until, serial + 1);
    }
}

// Replaces an int64 with its double.
static inline void ferry_widen_int(uint8_t *number) {
    int64_t integer;
    memcpy(&integer, number, sizeof integer);
    memcpy(number, &(double){(double)integer}, sizeof(double));
}

static inline bool ferry_is_field(const ferry_value *leaf) {
    return leaf->kind == FERRY_KIND_TENSOR || ferry_is_plain_number(leaf);
}

#endif
