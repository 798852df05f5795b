// Checking values against nests of specs. `root` names a value in messages.
#ifndef FERRY_VALUE_SPEC_H
#define FERRY_VALUE_SPEC_H

#include "value/node.h"

// Fails unless `specs` is within a value's limits, and each leaf can stand for something.
ferry_status ferry_specs_validate(const ferry_value *specs, const char *root, ferry_error *error);

// Fails unless `value` fits `specs`. If a number stands where a scalar is specified, the caller
// owns `*out_converted`, which has a tensor there. Otherwise that is NULL.
ferry_status ferry_value_conform(const ferry_value *value, const ferry_value *specs,
                                 const char *root, ferry_value **out_converted, ferry_error *error);

// The same, and it also makes tensors of lists and tuples of numbers.
ferry_status ferry_value_conform_lists(const ferry_value *value, const ferry_value *specs,
                                       const char *root, ferry_value **out_converted,
                                       ferry_error *error);

#endif
