// Which values can share a batch.
#include "base/table.h"
#include "value/collate/collate.h"
#include "value/pairing.h"

// What an empty tensor may grow to when its empty axes are padded to a length of one.
#define MAX_IMPLIED_ELEMENTS (64 * FERRY_MAX_LEAVES)

// Under FERRY_COLLATE_LIST only the outermost container, the arguments, has to agree.
static bool is_opaque(ferry_collate collate, const ferry_path *path) {
    return collate == FERRY_COLLATE_LIST && path->parent;
}

// The axis of a call's tensor that has its rows, or SIZE_MAX.
static size_t row_axis_of(const ferry_value *tensor, ferry_collate collate,
                          const ferry_rule *rule) {
    return collate == FERRY_COLLATE_CONCAT && tensor->rank > 0 ? ferry_rule_axis(rule, tensor->rank)
                                                               : SIZE_MAX;
}

static uint32_t padded_axes_of(const ferry_value *tensor, ferry_collate collate,
                               const ferry_rule *rule) {
    return rule ? ferry_rule_padded_axes(rule, tensor->rank, collate) : 0;
}

uint64_t ferry_leaf_hash(const ferry_value *leaf) {
    return ferry_has_data(leaf) ? ferry_hash_bytes(leaf->kind, leaf->data, leaf->size)
                                : ferry_hash_word(leaf->kind, (uint64_t)leaf->integer);
}

// An empty tensor takes no bytes to claim any shape. More rows of it could overflow, and padding
// would make its claim real.
static bool fits_any_batch(const ferry_value *tensor, size_t row_axis, bool is_padded) {
    int64_t shape[FERRY_MAX_RANK + 1] = {INT32_MAX};
    size_t rank = 1;
    uint64_t implied = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        if (axis != row_axis) {
            shape[rank++] = tensor->shape[axis];
            implied *= (uint64_t)FERRY_MAX(tensor->shape[axis], 1);
        }
    }
    return ferry_tensor_measure(tensor->dtype, rank, shape, &(size_t){0}) &&
           (!is_padded || implied <= (uint64_t)MAX_IMPLIED_ELEMENTS);
}

static ferry_status add_rows(ferry_form *form, const ferry_value *tensor, size_t row_axis,
                             const ferry_path *path, ferry_error *error) {
    int64_t rows = tensor->shape[row_axis];
    if (tensor->size == 0 && rows > FERRY_MAX_LEAVES) {
        // A few bytes could otherwise ask for millions of batches.
        return ferry_fail_at(error, path,
                             "is empty, and has more than the limit of %d rows for that",
                             FERRY_MAX_LEAVES);
    }
    if (form->has_rows && form->rows != (size_t)rows) {
        return ferry_fail_at(error, path,
                             "has %" PRId64 " rows, but the call's first tensor has %zu", rows,
                             form->rows);
    }
    form->rows = (size_t)rows;
    form->has_rows = true;
    return FERRY_OK;
}

static ferry_status add_padding(ferry_form *form, const ferry_value *tensor, uint32_t axes,
                                const ferry_rule *rule, const ferry_path *path,
                                ferry_error *error) {
    if (!rule->specs) { // Otherwise binding has tried it.
        ferry_value *scalar = NULL;
        FERRY_TRY(ferry_rule_fill(rule, tensor->dtype, path, &scalar, error));
        ferry_value_release(scalar);
    }
    return ferry_lengths_add(form->lengths, form->plan, rule, tensor, axes, path, error);
}

static ferry_status add_tensor(ferry_form *form, const ferry_value *tensor, ferry_collate collate,
                               const ferry_rule *rule, const ferry_path *path, ferry_error *error) {
    bool is_stacked = collate == FERRY_COLLATE_STACK;
    if (is_stacked && tensor->rank == FERRY_MAX_RANK) {
        return ferry_fail_at(error, path, "has the limit of %d axes, and stacking adds one",
                             FERRY_MAX_RANK);
    }
    if (ferry_rule_has_axis(rule)) {
        FERRY_TRY(ferry_rule_check_axis(rule, tensor->rank + (is_stacked || tensor->rank == 0),
                                        path, error));
    } else if (!is_stacked && tensor->rank == 0) {
        return ferry_fail_at(error, path,
                             "has no first axis, but this method joins calls by their rows; a 0 "
                             "for it in %s repeats it for each",
                             ferry_option("in_axes"));
    }
    size_t row_axis = row_axis_of(tensor, collate, rule);
    if (row_axis != SIZE_MAX) {
        FERRY_TRY(add_rows(form, tensor, row_axis, path, error));
    }
    uint32_t padded = padded_axes_of(tensor, collate, rule);
    if (tensor->size == 0 && !fits_any_batch(tensor, row_axis, padded != 0)) {
        return ferry_fail_at(error, path, "is empty, but its other axes are too long for a batch");
    }
    form->hash = ferry_hash_word(form->hash, tensor->dtype + 256);
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        if (axis != row_axis && !(padded >> axis & 1)) {
            form->hash = ferry_hash_word(form->hash, (uint64_t)tensor->shape[axis]);
        }
    }
    return padded ? add_padding(form, tensor, padded, rule, path, error) : FERRY_OK;
}

static ferry_status add_leaf(ferry_form *form, const ferry_value *leaf, ferry_collate collate,
                             const ferry_rule *rule, const ferry_path *path, ferry_error *error) {
    ferry_role role = ferry_role_of(leaf, collate, rule);
    if (role == FERRY_ROLE_TENSOR) {
        return add_tensor(form, leaf, collate, rule, path, error);
    }
    if (role != FERRY_ROLE_SHARED && rule) {
        FERRY_TRY(ferry_rule_check_axis(rule, 1, path, error));
    }
    if (leaf->kind == FERRY_KIND_WIDE_INT && !ferry_rule_is_shared(rule) &&
        (collate == FERRY_COLLATE_STACK || ferry_rule_has_axis(rule))) {
        return ferry_fail_at(error, path,
                             "is an int of more than 64 bits, which cannot be stacked; None for it "
                             "in %s passes it as it is",
                             ferry_option("in_axes"));
    }
    form->hash = ferry_hash_word(form->hash, role == FERRY_ROLE_SHARED ? ferry_leaf_hash(leaf) : 1);
    // A spec gives ints and floats one dtype.
    if (role != FERRY_ROLE_NUMBER || !rule || !rule->specs) {
        form->variant = ferry_hash_word(form->variant, leaf->kind);
    }
    return FERRY_OK;
}

// Whether it could be a row of numbers that `pad` is meant for, as from a tokenizer. A handler
// would get it as structure, with the calls on its last axis.
static bool is_list_to_pad(const ferry_value *value, const ferry_rule *rule) {
    bool is = value->kind == FERRY_KIND_LIST && value->size > 0 && rule->fill &&
              rule->fill->kind != FERRY_KIND_NONE && !ferry_is_container(rule->fill) &&
              !rule->specs && !ferry_rule_is_shared(rule);
    for (size_t index = 0; is && index < value->size; index++) {
        is = ferry_is_plain_number(value->items[index]);
    }
    return is;
}

static ferry_status add(ferry_form *form, const ferry_value *value, ferry_collate collate,
                        const ferry_rule *rule, const ferry_path *path, ferry_error *error) {
    if (is_opaque(collate, path)) {
        return FERRY_OK;
    }
    if (rule) {
        FERRY_TRY(ferry_rule_check(rule, value, path, error));
    }
    if (!ferry_is_container(value)) {
        return add_leaf(form, value, collate, rule, path, error);
    }
    if (rule && is_list_to_pad(value, rule)) {
        return ferry_fail_at(error, path,
                             "is a list of numbers, which %s cannot fill; send it as an array, or "
                             "as a tuple if each number is an argument of its own",
                             ferry_option("pad"));
    }
    // A sum, so that a map's order does not count.
    uint64_t outer_hash = form->hash;
    uint64_t sum = value->kind;
    for (size_t index = 0; index < value->size; index++) {
        form->hash =
            value->kind == FERRY_KIND_MAP ? ferry_leaf_hash(value->items[2 * index]) : index;
        form->variant = ferry_hash_word(form->variant, form->hash);
        ferry_path step = {.parent = path, .container = value, .index = index};
        ferry_rule item;
        FERRY_TRY(add(form, *ferry_item_place(value, index), collate,
                      ferry_rule_enter(rule, value, index, &item), &step, error));
        sum += form->hash;
    }
    form->hash = ferry_hash_word(outer_hash, sum);
    return FERRY_OK;
}

ferry_status ferry_form_add(ferry_form *form, const ferry_value *value, ferry_collate collate,
                            const ferry_rule *rule, const char *root, ferry_error *error) {
    return add(form, value, collate, rule, &(ferry_path){.root = root}, error);
}

static ferry_status agree(const ferry_value *first, const ferry_value *second,
                          ferry_collate collate, const ferry_rule *rule, const ferry_path *path,
                          ferry_error *error);

static ferry_status items_agree(const ferry_value *first, const ferry_value *second,
                                ferry_collate collate, const ferry_rule *rule,
                                const ferry_path *path, ferry_error *error) {
    if (first->size != second->size) {
        return ferry_fail_at(error, path, "has %zu items in one and %zu in another", first->size,
                             second->size);
    }
    if (first->kind == FERRY_KIND_MAP && ferry_rule_is_shared(rule) &&
        !ferry_value_equal(first->metadata, second->metadata)) {
        return ferry_fail_at(error, path, "is not batched, and differs in its metadata");
    }
    ferry_pairing paired;
    ferry_status status = ferry_pairing_init(&paired, first, second, error);
    if (status == FERRY_NOT_FOUND) {
        return ferry_fail_at(error, path, "differs in its keys");
    }
    for (size_t index = 0; status == FERRY_OK && index < first->size; index++) {
        ferry_path step = {.parent = path, .container = first, .index = index};
        ferry_rule item;
        status = agree(*ferry_item_place(first, index), ferry_pairing_item(&paired, index), collate,
                       ferry_rule_enter(rule, first, index, &item), &step, error);
    }
    ferry_pairing_clear(&paired);
    return status;
}

static bool tensors_agree(const ferry_value *first, const ferry_value *second,
                          ferry_collate collate, const ferry_rule *rule) {
    size_t row_axis = row_axis_of(first, collate, rule);
    uint32_t padded = padded_axes_of(first, collate, rule);
    bool is_same = first->dtype == second->dtype && first->rank == second->rank;
    for (size_t axis = 0; is_same && axis < first->rank; axis++) {
        is_same =
            first->shape[axis] == second->shape[axis] || axis == row_axis || (padded >> axis & 1);
    }
    return is_same;
}

// Its phrases stay out of the frames of the walk, and cost a batch queue's comparisons nothing.
__attribute__((noinline)) static ferry_status fail_tensors(const ferry_value *first,
                                                           const ferry_value *second,
                                                           const ferry_path *path,
                                                           ferry_error *error) {
    return error ? ferry_fail_at(error, path,
                                 "differs in dtype or row shape: it is %s in one and %s in another",
                                 ferry_phrase_of(first).text, ferry_phrase_of(second).text)
                 : FERRY_INVALID_ARGUMENT;
}

static ferry_status agree(const ferry_value *first, const ferry_value *second,
                          ferry_collate collate, const ferry_rule *rule, const ferry_path *path,
                          ferry_error *error) {
    if (is_opaque(collate, path)) {
        return FERRY_OK;
    }
    ferry_role role = ferry_role_of(first, collate, rule);
    if (first->kind != second->kind &&
        !(role == FERRY_ROLE_NUMBER && ferry_is_number(first) && ferry_is_number(second))) {
        return ferry_fail_at(error, path, "is %s in one and %s in another",
                             ferry_kind_phrase(first->kind), ferry_kind_phrase(second->kind));
    }
    switch (role) {
    case FERRY_ROLE_CONTAINER:
        return items_agree(first, second, collate, rule, path, error);
    case FERRY_ROLE_TENSOR:
        return tensors_agree(first, second, collate, rule)
                   ? FERRY_OK
                   : fail_tensors(first, second, path, error);
    case FERRY_ROLE_ENTRIES:
        return ferry_is_list_of_rows(second)
                   ? FERRY_OK
                   : ferry_fail_at(error, path, "holds tensors in one and none in another");
    case FERRY_ROLE_SHARED:
        return ferry_value_equal(first, second) &&
                       ferry_tensor_is_scalar(first) == ferry_tensor_is_scalar(second)
                   ? FERRY_OK
                   : ferry_fail_at(error, path, "is %s, and differs in value",
                                   ferry_rule_is_shared(rule) ? "not batched" : "no tensor");
    default:
        return FERRY_OK;
    }
}

ferry_status ferry_values_agree_under(const ferry_value *first, const ferry_value *second,
                                      ferry_collate collate, const ferry_rule *rule,
                                      const char *root, ferry_error *error) {
    return agree(first, second, collate, rule, &(ferry_path){.root = root}, error);
}
