// A running sum or weighted mean of nests, in memory that does not depend on their number.
//
// The nests must agree in structure (the order of keys aside), dtypes and shapes. Their leaves are
// tensors, numbers or None. Totals are float64, except that a sum of integers is exact. A result
// has the dtypes that came in: a mean of integers is rounded to the nearest, and a sum that does
// not fit, of floats too, is an error. Only a sum of bools becomes int64, and a mean of plain
// numbers a float.
//
// One thread uses an accumulator at a time. After a failure it can only be destroyed.
#ifndef FERRY_ACCUMULATOR_H
#define FERRY_ACCUMULATOR_H

#include "ferry/value.h"

FERRY_BEGIN_DECLS

// Has one owner. It takes the form of the first nest that it is given.
typedef struct ferry_accumulator ferry_accumulator;

// An empty sum or mean, which the caller owns. NULL when memory runs out.
FERRY_API ferry_accumulator *ferry_accumulator_create(bool is_mean);
FERRY_API void ferry_accumulator_destroy(ferry_accumulator *accumulator); // Accepts NULL.

// `weight` is NULL for 1. A mean also takes a number, or a real tensor of one element, that is
// finite and not negative. A value of weight 0 adds nothing, even if it holds NaN.
FERRY_API ferry_status ferry_accumulator_add(ferry_accumulator *accumulator,
                                             const ferry_value *value, const ferry_value *weight,
                                             ferry_error *error);

// Fails with FERRY_INVALID_ARGUMENT, and says where, if adding this would make a total NaN or
// infinite: the weight is, or a number in the value is and the weight is not 0. It looks at nothing
// else, and takes any nest.
FERRY_API ferry_status ferry_accumulator_check_finite(const ferry_value *value,
                                                      const ferry_value *weight,
                                                      ferry_error *error);

// Empties the accumulator into a value that can be sent: None if nothing was added, and otherwise
// (the nest with specs for its tensors, the nest of totals, the total weight). NULL when memory
// runs out.
FERRY_API ferry_value *ferry_accumulator_take_state(ferry_accumulator *accumulator);

// Adds the state of another accumulator of the same kind.
FERRY_API ferry_status ferry_accumulator_merge(ferry_accumulator *accumulator,
                                               const ferry_value *state, ferry_error *error);

// On FERRY_OK the caller owns `*out_result`. Fails if nothing was added, or a mean's weights add up
// to 0.
FERRY_API ferry_status ferry_accumulator_result(const ferry_accumulator *accumulator,
                                                ferry_value **out_result, ferry_error *error);

FERRY_END_DECLS

#endif
