// What `in_axes` or `out_axes`, `pad` and the specs say about one place in a nest. A walk over a
// value takes a rule along. A NULL rule says nothing, anywhere.
#ifndef FERRY_VALUE_COLLATE_RULE_H
#define FERRY_VALUE_COLLATE_RULE_H

#include "ferry/batch.h"
#include "value/path.h"

// Each member is NULL where nothing is said. A leaf of `axes` or `fill` covers all that is below.
typedef struct ferry_rule {
    const ferry_value *axes;
    const ferry_value *fill;
    const ferry_value *specs; // Of one call.
    bool is_result;
} ferry_rule;

// The rule for item `index` of `container`.
ferry_rule ferry_rule_item(const ferry_rule *rule, const ferry_value *container, size_t index);

// The same for a walk that may have no rule: `storage` with the item's rule in it, or NULL.
static inline const ferry_rule *ferry_rule_enter(const ferry_rule *rule,
                                                 const ferry_value *container, size_t index,
                                                 ferry_rule *storage) {
    if (rule) {
        *storage = ferry_rule_item(rule, container, index);
    }
    return rule ? storage : NULL;
}

// Fails if the rule is nested and `value`, which may be specs, lacks a place that it names.
ferry_status ferry_rule_check(const ferry_rule *rule, const ferry_value *value,
                              const ferry_path *path, ferry_error *error);

// Whether it is not batched.
static inline bool ferry_rule_is_shared(const ferry_rule *rule) {
    return rule && rule->axes && rule->axes->kind == FERRY_KIND_NONE;
}

// Whether its items' axes are given one by one.
static inline bool ferry_rule_is_nested(const ferry_rule *rule) {
    return rule && rule->axes && ferry_is_container(rule->axes);
}

// Whether an axis was given for it.
static inline bool ferry_rule_has_axis(const ferry_rule *rule) {
    return rule && rule->axes && rule->axes->kind == FERRY_KIND_INT;
}

// The batch axis of a batch's tensor of that rank. At least `rank` if it is out of range.
static inline size_t ferry_rule_axis(const ferry_rule *rule, size_t rank) {
    int64_t axis = rule ? ferry_int_get(rule->axes) : 0;
    return (size_t)(axis < 0 ? axis + (int64_t)rank : axis);
}

// Fails unless a batch's tensor of that rank has the batch axis.
ferry_status ferry_rule_check_axis(const ferry_rule *rule, size_t rank, const ferry_path *path,
                                   ferry_error *error);

// A bit for each padded axis of one call's batched tensor or spec, whose batch axis is in range.
uint32_t ferry_rule_padded_axes(const ferry_rule *rule, size_t rank, ferry_collate collate);

// The fill value as a tensor without axes, which the caller owns on FERRY_OK.
ferry_status ferry_rule_fill(const ferry_rule *rule, ferry_dtype dtype, const ferry_path *path,
                             ferry_value **out_scalar, ferry_error *error);

// Whether a key of an option's map is an int or a string of digits, and its number.
bool ferry_key_to_index(const ferry_value *key, int64_t *out_index);

// What joining does with a value.
typedef enum ferry_role {
    FERRY_ROLE_CONTAINER, // Its items are joined.
    FERRY_ROLE_SHARED,    // It is equal in all, and passes once.
    FERRY_ROLE_TENSOR,    // Stacked or joined on its batch axis.
    FERRY_ROLE_NUMBER,    // An element for each row, of a new tensor.
    FERRY_ROLE_TEXT,      // An entry for each row, of a new list.
    FERRY_ROLE_ENTRIES,   // A result's list of rows.
} ferry_role;

// Whether it is a list that holds no tensor with an axis, which in a result has an entry a row.
bool ferry_is_list_of_rows(const ferry_value *value);

static inline ferry_role ferry_role_of(const ferry_value *value, ferry_collate collate,
                                       const ferry_rule *rule) {
    bool is_shared = ferry_rule_is_shared(rule);
    if (ferry_is_container(value)) {
        bool may_be_rows = rule && rule->is_result && !is_shared && !ferry_rule_is_nested(rule);
        return may_be_rows && ferry_is_list_of_rows(value) ? FERRY_ROLE_ENTRIES
                                                           : FERRY_ROLE_CONTAINER;
    }
    if (is_shared) {
        return FERRY_ROLE_SHARED;
    }
    if (value->kind == FERRY_KIND_TENSOR) {
        return FERRY_ROLE_TENSOR;
    }
    bool is_asked_for = ferry_rule_has_axis(rule) && !rule->is_result;
    if (ferry_is_plain_number(value) && (is_asked_for || collate == FERRY_COLLATE_STACK)) {
        return FERRY_ROLE_NUMBER;
    }
    bool is_text = value->kind == FERRY_KIND_STRING || value->kind == FERRY_KIND_BYTES;
    return is_text && is_asked_for ? FERRY_ROLE_TEXT : FERRY_ROLE_SHARED;
}

#endif
