// Copying a box of elements between tensors of different shapes, for any dtype.
#ifndef FERRY_VALUE_COLLATE_BOX_H
#define FERRY_VALUE_COLLATE_BOX_H

#include "value/node.h"

// A corner of a tensor, which is seen with `shape`: at `first` on one axis, and at 0 on the others.
typedef struct ferry_corner {
    const int64_t *shape;
    size_t first;
} ferry_corner;

typedef struct ferry_box {
    size_t rank;
    const int64_t *shape;
    size_t axis; // That the corners' `first` is on.
    ferry_corner from;
    ferry_corner to;
} ferry_box;

// Copies the box from `source` to `target`, which `ferry_tensor_begin` made.
void ferry_box_put(const ferry_box *box, const ferry_value *source, ferry_value *target);

// The box as a tensor, without its axis if `drops_axis`. Its `to` is not read. The result may
// borrow from `source`. NULL when memory runs out.
ferry_value *ferry_box_take(const ferry_box *box, const ferry_value *source, bool drops_axis);

#endif
