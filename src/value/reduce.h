// Combining the nests of a group's ranks.
#ifndef FERRY_VALUE_REDUCE_H
#define FERRY_VALUE_REDUCE_H

#include "value/elements.h"
#include "value/node.h"

// "sum" and so on, for an `op` below FERRY_REDUCTION_COUNT.
const char *ferry_reduction_name(ferry_reduction op);

// Whether `op` applies to every leaf of `value`.
ferry_status ferry_value_check_reducible(const ferry_value *value, ferry_reduction op,
                                         ferry_error *error);

// What to add to a message that `leaf` cannot be reduced, or "".
const char *ferry_reduction_advice(const ferry_value *leaf);

// Whether two nodes can be combined. It looks no deeper than a container's count.
bool ferry_nodes_agree(const ferry_value *first, const ferry_value *second);

// Reduces one value of each rank as `ferry_group_all_reduce` describes, or says where they differ.
// A spec stands for a tensor of its form, and the result has the spec there.
ferry_status ferry_values_reduce(const ferry_value *const *values, size_t count, ferry_reduction op,
                                 ferry_value **out_result, ferry_error *error);

#endif
