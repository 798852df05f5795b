#include "value/collate/rows.h"

#include "value/pairing.h"
#include "value/path.h"

#define MAX_LENGTHS 4096

// The length that a list or a tuple once had at some place in a result.
typedef struct seen_length {
    ferry_node node;
    ferry_slot slot;
    size_t length;
} seen_length;

void ferry_result_history_clear(ferry_result_history *history) {
    while (history->lengths.first) {
        free(FERRY_OWNER(ferry_list_pop(&history->lengths), seen_length, node));
    }
    ferry_table_clear(&history->by_place);
}

static uint64_t hash_path(const ferry_path *path) {
    if (!path->parent) {
        return 0;
    }
    const ferry_value *key = ferry_map_key(path->container, path->index);
    return ferry_hash_word(hash_path(path->parent), key ? ferry_leaf_hash(key) : path->index + 1);
}

// The key of "it was not as long as its batch". A tuple without tensors passes at any other length,
// even if it is rows with one missing, so that vouches only for the length that it had.
static uint64_t fixed_key(const ferry_value *sequence, const ferry_path *path) {
    return ferry_hash_word(hash_path(path),
                           sequence->kind == FERRY_KIND_TUPLE ? sequence->size : 0);
}

// The key of "it was as long as its batch, and its entries did not have the batch's rows".
static uint64_t per_row_key(const ferry_path *path) {
    return ferry_hash_word(hash_path(path), UINT64_MAX);
}

static const seen_length *recall(ferry_result_history *history, uint64_t key) {
    ferry_slot *slot = ferry_table_find(&history->by_place, key);
    return slot ? FERRY_OWNER(slot, seen_length, slot) : NULL;
}

static void remember(ferry_result_history *history, uint64_t key, size_t length) {
    bool is_wanted = history->lengths.count < MAX_LENGTHS && !recall(history, key);
    seen_length *seen = is_wanted ? malloc(sizeof *seen) : NULL;
    if (seen) {
        seen->length = length;
        ferry_list_append(&history->lengths, &seen->node);
        ferry_table_insert(&history->by_place, &seen->slot, key);
    }
}

static bool is_declared(const ferry_value *container, const ferry_value *specs) {
    return specs && specs->kind == container->kind && specs->size == container->size;
}

// Whether a leaf was declared where the result has a list or a tuple.
static bool is_declared_as_rows(const ferry_value *value, const ferry_value *specs) {
    return specs && !ferry_is_container(specs) && ferry_is_sequence(value);
}

typedef struct walk {
    ferry_rows_check *check;
    size_t tensor_count;
    ferry_error *error;
} walk;

static ferry_status check_tensor(walk *self, const ferry_value *tensor, const ferry_path *path) {
    self->tensor_count++;
    size_t rows = self->check->rows;
    if (tensor->rank > 0 && (size_t)tensor->shape[0] == rows) {
        return FERRY_OK;
    }
    const char *advice = "";
    const char *option = "";
    for (const ferry_path *step = path; step->parent; step = step->parent) {
        if (ferry_is_sequence(step->container) && step->container->size == rows) {
            remember(self->check->history, per_row_key(step->parent), rows);
            advice = "; a list or a tuple is not cut into rows, so return rows stacked in one "
                     "tensor, or bind with ";
            option = ferry_option("collate=\"list\"");
        }
    }
    if (tensor->rank == 0) {
        return ferry_fail_at(self->error, path, "has no first axis, but the batch has %zu rows%s%s",
                             rows, advice, option);
    }
    return ferry_fail_at(self->error, path, "has %" PRId64 " rows, but the batch has %zu%s%s",
                         tensor->shape[0], rows, advice, option);
}

// For a list or a tuple that has no specs, and whose entries have passed.
static ferry_status check_length(walk *self, const ferry_value *sequence, bool has_tensors,
                                 const ferry_path *path) {
    ferry_rows_check *check = self->check;
    bool is_list = sequence->kind == FERRY_KIND_LIST;
    bool is_trusted = has_tensors && !is_list;
    if (sequence->size != check->rows) {
        if (!is_trusted) {
            remember(check->history, fixed_key(sequence, path), sequence->size);
        }
        return FERRY_OK;
    }
    // As structure or as a row, one tensor of one row gives its caller the same numbers.
    if (has_tensors && check->rows == 1) {
        return FERRY_OK;
    }
    const seen_length *seen =
        recall(check->history, is_trusted ? per_row_key(path) : fixed_key(sequence, path));
    if (is_trusted ? !seen || seen->length == sequence->size : seen != NULL) {
        return FERRY_OK;
    }
    if (check->is_one_call && check->collate == FERRY_COLLATE_CONCAT) {
        check->has_doubt = true;
        return FERRY_OK;
    }
    return ferry_fail_at(self->error, path,
                         "is %s as long as the batch (%zu), so it may be meant as rows; return "
                         "rows as one tensor, and %s, or bind with %s or %s",
                         ferry_kind_phrase(sequence->kind), check->rows,
                         has_tensors ? "several tensors as a tuple"
                                     : "what every caller gets as a dict",
                         ferry_option("returns="), ferry_option("collate=\"list\""));
}

// `may_be_rows` is false inside a list, which could itself be what holds the rows.
static ferry_status check_value(walk *self, const ferry_value *value, const ferry_value *specs,
                                bool may_be_rows, const ferry_path *path) {
    if (value->kind == FERRY_KIND_TENSOR) {
        return check_tensor(self, value, path);
    }
    if (!ferry_is_container(value)) {
        return FERRY_OK;
    }
    if (may_be_rows && is_declared_as_rows(value, specs)) {
        self->check->has_entries = true;
        return value->size == self->check->rows
                   ? FERRY_OK
                   : ferry_fail_at(self->error, path, "has %zu entries, but the batch has %zu rows",
                                   value->size, self->check->rows);
    }
    ferry_pairing paired = {0};
    bool has_specs =
        is_declared(value, specs) && ferry_pairing_init(&paired, value, specs, NULL) == FERRY_OK;
    size_t tensors_before = self->tensor_count;
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < value->size; index++) {
        ferry_path step = {.parent = path, .container = value, .index = index};
        status = check_value(self, *ferry_item_place(value, index),
                             has_specs ? ferry_pairing_item(&paired, index) : NULL,
                             may_be_rows && value->kind != FERRY_KIND_LIST, &step);
    }
    ferry_pairing_clear(&paired);
    if (status != FERRY_OK || !ferry_is_sequence(value) || value->size == 0) {
        return status;
    }
    bool has_tensors = self->tensor_count > tensors_before;
    if (value->kind == FERRY_KIND_LIST && !has_tensors) {
        return ferry_fail_at(self->error, path,
                             "is a list that holds no tensor, so it cannot be cut into rows; "
                             "return a tensor, or bind with %s",
                             ferry_option("collate=\"list\""));
    }
    return has_specs ? FERRY_OK : check_length(self, value, has_tensors, path);
}

ferry_status ferry_result_check(const ferry_value *result, ferry_rows_check *check,
                                ferry_error *error) {
    ferry_path root = {.root = "result"};
    if (check->collate != FERRY_COLLATE_LIST) {
        return check_value(&(walk){.check = check, .error = error}, result, check->specs,
                           check->collate == FERRY_COLLATE_STACK, &root);
    }
    if (!ferry_is_sequence(result)) {
        return ferry_fail_at(error, &root, "is %s, but %s needs a list of %zu entries",
                             ferry_kind_phrase(result->kind), ferry_option("collate=\"list\""),
                             check->rows);
    }
    if (result->size != check->rows) {
        return ferry_fail_at(error, &root, "is a list of %zu entries, but the batch has %zu rows",
                             result->size, check->rows);
    }
    return FERRY_OK;
}

ferry_value *ferry_result_row(const ferry_value *result, const ferry_value *specs, size_t row) {
    if (is_declared_as_rows(result, specs)) {
        return ferry_value_retain(result->items[row]);
    }
    ferry_pairing paired;
    if (!ferry_is_container(result) || result->kind == FERRY_KIND_LIST ||
        !is_declared(result, specs) ||
        ferry_pairing_init(&paired, result, specs, NULL) != FERRY_OK) {
        return ferry_value_slice(result, row, 1, FERRY_COLLATE_STACK);
    }
    ferry_value *cut = ferry_container_create_like(result);
    for (size_t index = 0; cut && index < result->size; index++) {
        ferry_value **place = ferry_item_place(cut, index);
        *place = ferry_result_row(*ferry_item_place(result, index),
                                  ferry_pairing_item(&paired, index), row);
        if (!*place) {
            ferry_value_release(cut);
            cut = NULL;
        }
    }
    ferry_pairing_clear(&paired);
    return cut;
}
