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

#endif
