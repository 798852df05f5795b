// One batch into its callers' rows.
#include "value/assembly.h"
#include "value/collate/collate.h"

typedef struct cut {
    size_t first;
    size_t count;
    bool keeps_axis;
} cut;

static ferry_value *slice_leaf(const ferry_value *leaf, const void *context) {
    const cut *rows = context;
    if (leaf->kind != FERRY_KIND_TENSOR) {
        return ferry_value_retain(leaf);
    }
    size_t first = ferry_element_count(leaf) / (size_t)FERRY_MAX(leaf->shape[0], 1) * rows->first;
    if (!rows->keeps_axis) {
        ferry_value *row = ferry_tensor_part(leaf, first, leaf->rank - 1U, leaf->shape + 1);
        if (row) {
            row->is_scalar = row->rank == 0;
        }
        return row;
    }
    int64_t shape[FERRY_MAX_RANK];
    memcpy(shape, leaf->shape, leaf->rank * sizeof *shape);
    shape[0] = (int64_t)rows->count;
    return ferry_tensor_part(leaf, first, leaf->rank, shape);
}

ferry_value *ferry_value_slice(const ferry_value *value, size_t first, size_t count,
                               ferry_collate collate) {
    if (collate == FERRY_COLLATE_LIST) {
        return ferry_value_retain(value->items[first]);
    }
    return ferry_value_map(value, slice_leaf,
                           &(cut){first, count, collate == FERRY_COLLATE_CONCAT});
}
