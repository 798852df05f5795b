// Text: checking UTF-8, and the data of text tensors.
#ifndef FERRY_VALUE_TEXT_H
#define FERRY_VALUE_TEXT_H

#include "value/node.h"

// UTF-8, with surrogates allowed because a Python string may hold them.
bool ferry_is_text(const uint8_t *text, size_t size_bytes);

// Without them, as NumPy's arrays of strings need it.
bool ferry_is_strict_text(const uint8_t *text, size_t size_bytes);

// Whether data that came from outside is that of a text tensor of this dtype and shape, which
// `ferry_tensor_measure` has passed. Nobody else may be able to write it.
bool ferry_text_tensor_is_sound(const ferry_value *tensor);

// As `ferry_text_tensor_create`, for entries that are known to be valid.
ferry_value *ferry_text_tensor_pack(ferry_dtype dtype, size_t rank, const int64_t *shape,
                                    const ferry_text *entries);

// A text tensor of the entries of another from `first` on. NULL when memory runs out.
ferry_value *ferry_text_tensor_part(const ferry_value *tensor, size_t first, size_t rank,
                                    const int64_t *shape);

#endif
