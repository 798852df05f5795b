// Plain numbers as elements of tensors.
#ifndef FERRY_VALUE_NUMBER_H
#define FERRY_VALUE_NUMBER_H

#include "value/node.h"

enum {
    FERRY_MAX_ELEMENT_BYTES = 16
};

// Writes a bool, an int or a float as one element of `dtype`, and returns whether it fits. A float
// dtype may round, but not overflow. Bools and other numbers do not convert to each other.
bool ferry_number_store(const ferry_value *number, ferry_dtype dtype, void *out_element);

// The elements of a tensor, or 1 for any other value.
static inline size_t ferry_element_count(const ferry_value *value) {
    return value->kind == FERRY_KIND_TENSOR ? value->size / ferry_dtype_size(value->dtype) : 1;
}

// Reads elements of a tensor of any real dtype as doubles.
void ferry_reals_read(const ferry_value *tensor, size_t first, size_t count, double *out_reals);

static inline double ferry_real_at(const ferry_value *tensor, size_t index) {
    double real = 0;
    ferry_reals_read(tensor, index, 1, &real);
    return real;
}

#endif
