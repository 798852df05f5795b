// Running totals of tensors, in a dtype that is wide enough for many of them.
#ifndef FERRY_VALUE_TOTALS_H
#define FERRY_VALUE_TOTALS_H

#include "value/node.h"

// Zeros to which tensors like `model`, a tensor or a spec, can be added. NULL without memory.
ferry_value *ferry_total_create(const ferry_value *model, bool is_mean);

// Adds `weight` times a tensor like the model, or another such total. Totals of integers take no
// weight. False if one overflows.
bool ferry_total_add(ferry_value *total, const ferry_value *tensor, double weight);

// Writes `total` over `divisor` into a tensor of the same shape. False if a sum does not fit.
bool ferry_total_store(const ferry_value *total, double divisor, ferry_value *tensor);

// The first element, or part of a complex one, that is NaN or infinite. 0 if there is none.
double ferry_tensor_find_non_finite(const ferry_value *tensor);

// The first element of a tensor that is not complex.
double ferry_tensor_first_real(const ferry_value *tensor);

#endif
