// Tensors of any dtype from the elements of others. Places and counts are in elements, in row-major
// order, and the caller keeps them in range.
#ifndef FERRY_VALUE_ASSEMBLY_H
#define FERRY_VALUE_ASSEMBLY_H

#include "value/text.h"

// A tensor for the two functions below to fill, and for nothing else but `ferry_tensor_finish` or a
// release. NULL when memory runs out.
ferry_value *ferry_tensor_begin(ferry_dtype dtype, size_t rank, const int64_t *shape);

// `source` has the same dtype, and lives until the tensor is finished.
void ferry_tensor_put(ferry_value *unfinished, size_t to, const ferry_value *source, size_t from,
                      size_t count);

// The same with `count` times the first element of `source`.
void ferry_tensor_fill(ferry_value *unfinished, size_t to, const ferry_value *source, size_t count);

// Takes over `unfinished`, which may be NULL, once all of it is filled. NULL when memory runs out.
ferry_value *ferry_tensor_finish(ferry_value *unfinished);

// The elements from `first` on, in another shape. It may borrow them. NULL when memory runs out.
ferry_value *ferry_tensor_part(const ferry_value *tensor, size_t first, size_t rank,
                               const int64_t *shape);

#endif
