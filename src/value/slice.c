// One batch into its callers' rows.
#include "value/collate.h"
#include "value/path.h"

typedef struct checker {
    size_t rows;
    size_t tensor_count;
    ferry_error *error;
} checker;

static ferry_status check(checker *self, const ferry_value *value, const ferry_path *path) {
    if (value->kind == FERRY_KIND_TENSOR) {
        self->tensor_count++;
        if (value->rank == 0) {
            return ferry_fail_at(self->error, path, "has no first axis, but the batch has %zu rows",
                                 self->rows);
        }
        if ((size_t)value->shape[0] != self->rows) {
            return ferry_fail_at(self->error, path, "has %" PRId64 " rows, but the batch has %zu",
                                 value->shape[0], self->rows);
        }
    }
    size_t tensors_before = self->tensor_count;
    for (size_t index = 0; index < ferry_value_count(value); index++) {
        ferry_path step = {.parent = path, .container = value, .index = index};
        ferry_status status = check(self, *ferry_item_place(value, index), &step);
        if (status != FERRY_OK) {
            return status;
        }
    }
    if (value->kind == FERRY_KIND_LIST && value->size > 0 && self->tensor_count == tensors_before) {
        return ferry_fail_at(
            self->error, path,
            "is a list that holds no tensor, so it cannot be cut into rows; return "
            "a tensor, or bind with collate=\"list\"");
    }
    return FERRY_OK;
}

ferry_status ferry_value_check_rows(const ferry_value *result, size_t rows, ferry_collate collate,
                                    ferry_error *error) {
    ferry_path root = {.root = "result"};
    if (collate != FERRY_COLLATE_LIST) {
        return check(&(checker){.rows = rows, .error = error}, result, &root);
    }
    if (result->kind != FERRY_KIND_LIST && result->kind != FERRY_KIND_TUPLE) {
        return ferry_fail_at(error, &root,
                             "is %s, but collate=\"list\" needs a list of %zu entries",
                             ferry_kind_phrase(result->kind), rows);
    }
    if (result->size != rows) {
        return ferry_fail_at(error, &root, "is a list of %zu entries, but the batch has %zu rows",
                             result->size, rows);
    }
    return FERRY_OK;
}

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
    const uint8_t *data = leaf->data + leaf->size / (size_t)leaf->shape[0] * rows->first;
    if (!rows->keeps_axis) {
        return ferry_tensor_borrow(leaf->dtype, leaf->rank - 1U, leaf->shape + 1, data);
    }
    int64_t shape[FERRY_MAX_RANK];
    memcpy(shape, leaf->shape, leaf->rank * sizeof *shape);
    shape[0] = (int64_t)rows->count;
    return ferry_tensor_borrow(leaf->dtype, leaf->rank, shape, data);
}

ferry_value *ferry_value_slice(const ferry_value *value, size_t first, size_t count,
                               ferry_collate collate) {
    if (collate == FERRY_COLLATE_LIST) {
        return ferry_value_retain(value->items[first]);
    }
    return ferry_value_map(value, slice_leaf,
                           &(cut){first, count, collate == FERRY_COLLATE_CONCAT});
}
