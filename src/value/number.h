// Plain numbers as elements of tensors.
#ifndef FERRY_VALUE_NUMBER_H
#define FERRY_VALUE_NUMBER_H

#include "value/node.h"

enum {
    FERRY_MAX_ELEMENT_BYTES = 16
};

// Writes a bool, an int of any width or a float as one element of `dtype`, and returns whether it
// fits. A float dtype may round, but not overflow. Bools and other numbers do not convert to each
// other.
bool ferry_number_store(const ferry_value *number, ferry_dtype dtype, void *out_element);

// An element of an 8-bit float dtype. Narrowing rounds to the nearest, ties to even, and says
// whether `real` is within the dtype's range.
double ferry_float8_widen(ferry_dtype dtype, uint8_t element);
bool ferry_float8_narrow(ferry_dtype dtype, double real, uint8_t *out_element);

// Reads elements of a tensor of any real dtype as doubles.
void ferry_reals_read(const ferry_value *tensor, size_t first, size_t count, double *out_reals);

static inline double ferry_real_at(const ferry_value *tensor, size_t index) {
    double real = 0;
    ferry_reals_read(tensor, index, 1, &real);
    return real;
}

#endif
