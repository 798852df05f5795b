// Arithmetic on runs of elements, for reductions.
#ifndef FERRY_VALUE_ELEMENTS_H
#define FERRY_VALUE_ELEMENTS_H

#include "ferry/group.h"

// The dtype that reducing elements of `dtype` gives.
ferry_dtype ferry_reduced_dtype(ferry_dtype dtype, ferry_reduction op);

// Combines `length` elements of each of `count` inputs, from first to last, into elements of the
// reduced dtype. Floats of 16 bits are combined as float32, and rounded once.
void ferry_elements_reduce(const void *const *inputs, size_t count, ferry_dtype dtype,
                           size_t length, ferry_reduction op, void *out_elements);

// Copies elements to another dtype, and divides them by `divisor`, which is 1 for integers. A float
// never becomes an integer, and only a complex number is or becomes one. In place for one dtype.
void ferry_elements_convert(const void *elements, ferry_dtype dtype, size_t length, size_t divisor,
                            ferry_dtype out_dtype, void *out_elements);

#endif
