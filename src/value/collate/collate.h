// Joining values into a batch, and cutting a batch into rows. `root` names the value in messages.
// The functions that end in "_under" take the rule of a plan for the value, or NULL.
#ifndef FERRY_VALUE_COLLATE_COLLATE_H
#define FERRY_VALUE_COLLATE_COLLATE_H

#include "value/collate/lengths.h"

// What a value brings to a batch.
typedef struct ferry_form {
    uint64_t hash; // The same for values that agree.
    // A hash of what a handler would see differ among values that agree: which numbers are ints and
    // which floats, and the order of maps' keys.
    uint64_t variant;
    size_t rows; // Under FERRY_COLLATE_CONCAT, once a tensor was seen.
    bool has_rows;
    const ferry_plan *plan; // That the rules are of.
    ferry_lengths *lengths; // To add to, if the plan pads.
} ferry_form;

// A hash of a leaf. Equal leaves have equal hashes.
uint64_t ferry_leaf_hash(const ferry_value *leaf);

// Adds `value` to `*form`. Fails if it cannot be part of any such batch.
ferry_status ferry_form_add(ferry_form *form, const ferry_value *value, ferry_collate collate,
                            const ferry_rule *rule, const char *root, ferry_error *error);

// Whether two values can be joined. They may be of different variants.
ferry_status ferry_values_agree_under(const ferry_value *first, const ferry_value *second,
                                      ferry_collate collate, const ferry_rule *rule,
                                      const char *root, ferry_error *error);

static inline ferry_status ferry_values_agree(const ferry_value *first, const ferry_value *second,
                                              ferry_collate collate, const char *root,
                                              ferry_error *error) {
    return ferry_values_agree_under(first, second, collate, NULL, root, error);
}

// Joins one or more values that agree, with maps in the order of the first. The result may share
// memory with them. NULL when memory runs out.
ferry_value *ferry_values_join(const ferry_value *const *values, size_t count,
                               ferry_collate collate);

// Some rows of a call. Under FERRY_COLLATE_STACK it has one.
typedef struct ferry_row_range {
    size_t first;
    size_t count;
} ferry_row_range;

typedef struct ferry_joining {
    const ferry_plan *plan;
    const ferry_row_range *ranges; // One for each value.
    size_t rows;                   // The last row is repeated until there are this many.
    bool skips_buckets;
} ferry_joining;

// Joins the arguments of calls that have forms and agree. On FERRY_OK the caller owns
// `*out_joined`.
ferry_status ferry_values_join_under(const ferry_value *const *values, size_t count,
                                     const ferry_joining *joining, const ferry_rule *rule,
                                     ferry_value **out_joined, ferry_error *error);

// Joins the results that were cut for the parts of a call under FERRY_COLLATE_CONCAT, or fails with
// FERRY_INVALID_ARGUMENT if they do not agree. `plan` may be NULL.
ferry_status ferry_results_join(const ferry_plan *plan, const ferry_value *const *results,
                                size_t count, ferry_value **out_joined, ferry_error *error);

// The part of a checked value that starts at row `first`: `count` rows under FERRY_COLLATE_CONCAT,
// otherwise one row without its axis. It borrows from `value`. NULL when memory runs out.
ferry_value *ferry_value_slice(const ferry_value *value, size_t first, size_t count,
                               ferry_collate collate);

#endif
