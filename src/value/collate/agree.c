// Which values can share a batch.
#include "base/table.h"
#include "value/collate/collate.h"
#include "value/pairing.h"
#include "value/path.h"

// Under FERRY_COLLATE_LIST only the outermost container, the arguments, has to agree.
static bool is_opaque(ferry_collate collate, const ferry_path *path) {
    return collate == FERRY_COLLATE_LIST && path->parent;
}

// The first axis on which tensors have to agree.
static size_t first_row_axis(ferry_collate collate) {
    return collate == FERRY_COLLATE_CONCAT ? 1 : 0;
}

uint64_t ferry_leaf_hash(const ferry_value *leaf) {
    return ferry_has_data(leaf) ? ferry_hash_bytes(leaf->kind, leaf->data, leaf->size)
                                : ferry_hash_word(leaf->kind, (uint64_t)leaf->integer);
}

// An empty tensor takes no bytes to claim any shape, and more rows of it could overflow.
static bool fits_any_batch(const ferry_value *tensor, ferry_collate collate) {
    int64_t shape[FERRY_MAX_RANK] = {INT32_MAX};
    size_t row_rank = tensor->rank - first_row_axis(collate);
    memcpy(shape + 1, tensor->shape + first_row_axis(collate), row_rank * sizeof *shape);
    return ferry_tensor_measure(tensor->dtype, row_rank + 1, shape, &(size_t){0});
}

static ferry_status add_tensor(ferry_form *form, const ferry_value *tensor, ferry_collate collate,
                               const ferry_path *path, ferry_error *error) {
    if (collate == FERRY_COLLATE_STACK && tensor->rank == FERRY_MAX_RANK) {
        return ferry_fail_at(error, path, "has the limit of %d axes, and stacking adds one",
                             FERRY_MAX_RANK);
    }
    if (collate == FERRY_COLLATE_CONCAT) {
        if (tensor->rank == 0 || tensor->shape[0] == 0) {
            return ferry_fail_at(error, path, "has %s, but this method joins calls by their rows",
                                 tensor->rank == 0 ? "no first axis" : "0 rows");
        }
        if (tensor->size == 0 && tensor->shape[0] > FERRY_MAX_LEAVES) {
            // A few bytes could otherwise ask for millions of batches.
            return ferry_fail_at(error, path,
                                 "is empty, and has more than the limit of %d rows for that",
                                 FERRY_MAX_LEAVES);
        }
        if (form->rows != 0 && form->rows != (size_t)tensor->shape[0]) {
            return ferry_fail_at(error, path,
                                 "has %" PRId64 " rows, but the call's first tensor has %zu",
                                 tensor->shape[0], form->rows);
        }
        form->rows = (size_t)tensor->shape[0];
    }
    if (tensor->size == 0 && !fits_any_batch(tensor, collate)) {
        return ferry_fail_at(error, path, "is empty, but its other axes are too long for a batch");
    }
    form->hash = ferry_hash_word(form->hash, tensor->dtype + 256);
    for (size_t axis = first_row_axis(collate); axis < tensor->rank; axis++) {
        form->hash = ferry_hash_word(form->hash, (uint64_t)tensor->shape[axis]);
    }
    return FERRY_OK;
}

static ferry_status add(ferry_form *form, const ferry_value *value, ferry_collate collate,
                        const ferry_path *path, ferry_error *error) {
    if (is_opaque(collate, path)) {
        return FERRY_OK;
    }
    if (value->kind == FERRY_KIND_TENSOR) {
        return add_tensor(form, value, collate, path, error);
    }
    if (!ferry_is_container(value)) {
        bool is_stacked = collate == FERRY_COLLATE_STACK && ferry_is_plain_number(value);
        form->hash = ferry_hash_word(form->hash, is_stacked ? 1 : ferry_leaf_hash(value));
        form->variant = ferry_hash_word(form->variant, value->kind);
        return FERRY_OK;
    }
    // A sum, so that a map's order does not count.
    uint64_t outer_hash = form->hash;
    uint64_t sum = value->kind;
    for (size_t index = 0; index < value->size; index++) {
        form->hash =
            value->kind == FERRY_KIND_MAP ? ferry_leaf_hash(value->items[2 * index]) : index;
        form->variant = ferry_hash_word(form->variant, form->hash);
        ferry_path step = {.parent = path, .container = value, .index = index};
        FERRY_TRY(add(form, *ferry_item_place(value, index), collate, &step, error));
        sum += form->hash;
    }
    form->hash = ferry_hash_word(outer_hash, sum);
    return FERRY_OK;
}

ferry_status ferry_form_add(ferry_form *form, const ferry_value *value, ferry_collate collate,
                            const char *root, ferry_error *error) {
    return add(form, value, collate, &(ferry_path){.root = root}, error);
}

static ferry_status agree(const ferry_value *first, const ferry_value *second,
                          ferry_collate collate, const ferry_path *path, ferry_error *error);

static ferry_status items_agree(const ferry_value *first, const ferry_value *second,
                                ferry_collate collate, const ferry_path *path, ferry_error *error) {
    ferry_pairing paired;
    ferry_status status = ferry_pairing_init(&paired, first, second, error);
    if (status == FERRY_NOT_FOUND) {
        return ferry_fail_at(error, path, "differs in its keys");
    }
    for (size_t index = 0; status == FERRY_OK && index < first->size; index++) {
        ferry_path step = {.parent = path, .container = first, .index = index};
        status = agree(*ferry_item_place(first, index), ferry_pairing_item(&paired, index), collate,
                       &step, error);
    }
    ferry_pairing_clear(&paired);
    return status;
}

static bool tensors_agree(const ferry_value *first, const ferry_value *second,
                          ferry_collate collate) {
    bool is_same = first->dtype == second->dtype && first->rank == second->rank;
    for (size_t axis = first_row_axis(collate); is_same && axis < first->rank; axis++) {
        is_same = first->shape[axis] == second->shape[axis];
    }
    return is_same;
}

static ferry_status agree(const ferry_value *first, const ferry_value *second,
                          ferry_collate collate, const ferry_path *path, ferry_error *error) {
    bool is_stack = collate == FERRY_COLLATE_STACK;
    if (is_opaque(collate, path) ||
        (is_stack && ferry_is_number(first) && ferry_is_number(second))) {
        return FERRY_OK;
    }
    if (first->kind != second->kind) {
        return ferry_fail_at(error, path, "is %s in one and %s in another",
                             ferry_kind_phrase(first->kind), ferry_kind_phrase(second->kind));
    }
    if (ferry_is_container(first)) {
        return first->size == second->size
                   ? items_agree(first, second, collate, path, error)
                   : ferry_fail_at(error, path, "has %zu items in one and %zu in another",
                                   first->size, second->size);
    }
    if (first->kind == FERRY_KIND_TENSOR) {
        return tensors_agree(first, second, collate)
                   ? FERRY_OK
                   : ferry_fail_at(error, path, "differs in dtype or row shape");
    }
    return (is_stack && first->kind == FERRY_KIND_BOOL) || ferry_value_equal(first, second)
               ? FERRY_OK
               : ferry_fail_at(error, path, "is no tensor, and differs in value");
}

ferry_status ferry_values_agree(const ferry_value *first, const ferry_value *second,
                                ferry_collate collate, const char *root, ferry_error *error) {
    return agree(first, second, collate, &(ferry_path){.root = root}, error);
}
