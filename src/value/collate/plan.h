// A method's `ferry_collate_options`, checked. A plan never changes, so it needs no lock. A method
// with none of those options has a NULL plan, which the functions here accept unless they say not.
#ifndef FERRY_VALUE_COLLATE_PLAN_H
#define FERRY_VALUE_COLLATE_PLAN_H

#include "ferry/server.h"
#include "value/collate/rule.h"

enum {
    FERRY_MAX_PADDED_NAMES = 8
};

typedef struct ferry_plan {
    ferry_collate collate; // FERRY_COLLATE_STACK or FERRY_COLLATE_CONCAT.
    ferry_rule args;       // For a call's tuple,
    ferry_rule kwargs;     // its map,
    ferry_rule result;     // and a result.
    bool pads;
    // The names of the padded axes. If the signature has none, `returns` may give a name to all.
    const char *names[FERRY_MAX_PADDED_NAMES];
    size_t name_count;
    bool is_name_implied;
    // Rising tuples of ints, or NULL. The last of the buckets are for axes without a name.
    const ferry_value *buckets[FERRY_MAX_PADDED_NAMES + 1];
    const ferry_value *allowed_batch_sizes;
    uint64_t max_batch_elements; // 0 for no limit.
    ferry_value *source;         // Holds all that the members above point into.
} ferry_plan;

// Reads `collating`, `collate`, `batch_size`, `parameters`, `keywords`, `keeps_keywords`,
// `signature` and `returns`, of which the specs are valid. On FERRY_OK the caller owns `*out_plan`.
ferry_status ferry_plan_create(const ferry_method_options *options, ferry_plan **out_plan,
                               ferry_error *error);
void ferry_plan_destroy(ferry_plan *plan);

// A map of those that are set, as they were given. `options` may be NULL. NULL when memory runs
// out.
ferry_value *ferry_collate_options_describe(const ferry_collate_options *options);

// Whether calls of the two may share a batch.
static inline bool ferry_plans_agree(const ferry_plan *first, const ferry_plan *second) {
    return first == second || (first && second && ferry_value_equal(first->source, second->source));
}

// How many rows the handler gets for a batch that has `rows`.
size_t ferry_plan_round_rows(const ferry_plan *plan, size_t rows);

// The rest need a plan.

// The index of `name` in `names`. FERRY_MAX_PADDED_NAMES for NULL, or a name that is not there.
size_t ferry_plan_find_name(const ferry_plan *plan, const char *name);

// The same for an axis that is padded under `rule`.
size_t ferry_plan_name_of(const ferry_plan *plan, const ferry_rule *rule, size_t axis);

// `length` rounded up to a bucket, for an axis whose name has that index.
int64_t ferry_plan_round_length(const ferry_plan *plan, size_t name, int64_t length);

// Under "concat", whether each leaf of the signature and of `returns` has its rows first.
bool ferry_plan_has_rows_first(const ferry_plan *plan);

// For `ferry_plan_create`: checks the rules against the specs, and collects the padded axes' names.
ferry_status ferry_plan_read_specs(ferry_plan *plan, bool has_buckets, ferry_error *error);

#endif
