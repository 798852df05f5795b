// Joining values into a batch, and cutting a batch into rows. `root` names the value in messages.
#ifndef FERRY_VALUE_COLLATE_COLLATE_H
#define FERRY_VALUE_COLLATE_COLLATE_H

#include "ferry/batch.h"
#include "value/node.h"

// What a value brings to a batch.
typedef struct ferry_form {
    uint64_t hash; // The same for values that agree.
    // A hash of what a handler would see differ among values that agree: which numbers are ints and
    // which floats, and the order of maps' keys.
    uint64_t variant;
    size_t rows; // Under FERRY_COLLATE_CONCAT; 0 until a tensor was seen.
} ferry_form;

// A hash of a leaf that is no tensor. Equal leaves have equal hashes.
uint64_t ferry_leaf_hash(const ferry_value *leaf);

// Adds `value` to `*form`. Fails if it cannot be part of any such batch.
ferry_status ferry_form_add(ferry_form *form, const ferry_value *value, ferry_collate collate,
                            const char *root, ferry_error *error);

// Whether two values can be joined. They may be of different variants.
ferry_status ferry_values_agree(const ferry_value *first, const ferry_value *second,
                                ferry_collate collate, const char *root, ferry_error *error);

// Joins one or more values that agree, with maps in the order of the first. The result may share
// memory with them. NULL when memory runs out.
ferry_value *ferry_values_join(const ferry_value *const *values, size_t count,
                               ferry_collate collate);

// The part of a checked value that starts at row `first`: `count` rows under FERRY_COLLATE_CONCAT,
// otherwise one row without its axis. It borrows from `value`. NULL when memory runs out.
ferry_value *ferry_value_slice(const ferry_value *value, size_t first, size_t count,
                               ferry_collate collate);

#endif
