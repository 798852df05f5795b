#include "value/collate/rows.h"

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
    size_t batched_count; // Tensors, and lists of rows.
    size_t sequence_count;
    ferry_error *error;
} walk;

// For what has the wrong rows: notes each list or tuple around it that could be the rows instead,
// and returns whether there is one.
static bool suspect_sequences(walk *self, const ferry_path *path) {
    bool has_any = false;
    for (const ferry_path *step = path; step->parent; step = step->parent) {
        if (ferry_is_sequence(step->container) && step->container->size == self->check->rows) {
            remember(self->check->history, per_row_key(step->parent), self->check->rows);
            has_any = true;
        }
    }
    return has_any;
}

// An axis that does not follow the padding could happen to be as long as one of the calls.
static ferry_status check_named_axes(const walk *self, const ferry_value *tensor, size_t batch_axis,
                                     const ferry_value *spec, const ferry_path *path) {
    const ferry_rows_check *check = self->check;
    bool is_stacked = check->collate == FERRY_COLLATE_STACK;
    bool has_spec =
        spec && spec->kind == FERRY_KIND_SPEC && spec->rank + is_stacked == tensor->rank;
    for (size_t axis = 0; has_spec && axis < spec->rank; axis++) {
        size_t name = ferry_plan_find_name(check->plan, ferry_spec_axis_name(spec, axis));
        FERRY_TRY(ferry_lengths_check(check->longest, check->plan, name,
                                      tensor->shape[axis + (is_stacked && axis >= batch_axis)],
                                      path, self->error));
    }
    return FERRY_OK;
}

static ferry_status check_tensor(walk *self, const ferry_value *tensor, const ferry_rule *rule,
                                 const ferry_path *path) {
    self->batched_count++;
    size_t rows = self->check->rows;
    size_t axis = ferry_rule_axis(rule, tensor->rank);
    if (axis < tensor->rank && (size_t)tensor->shape[axis] == rows) {
        return self->check->longest ? check_named_axes(self, tensor, axis, rule->specs, path)
                                    : FERRY_OK;
    }
    FERRY_TRY(ferry_rule_check_axis(rule, tensor->rank, path, self->error));
    if (axis > 0) {
        return ferry_fail_at(self->error, path,
                             "has %" PRId64 " rows on axis %zu, but the batch has %zu",
                             tensor->shape[axis], axis, rows);
    }
    bool may_be_row = suspect_sequences(self, path);
    const char *advice = may_be_row ? "; a list or a tuple of tensors is not cut into rows, so "
                                      "return rows stacked in one tensor, or bind with "
                                    : "";
    const char *option = may_be_row ? ferry_option("collate=\"list\"") : "";
    if (tensor->rank == 0) {
        return ferry_fail_at(self->error, path, "has no first axis, but the batch has %zu rows%s%s",
                             rows, advice, option);
    }
    return ferry_fail_at(self->error, path, "has %" PRId64 " rows, but the batch has %zu%s%s",
                         tensor->shape[0], rows, advice, option);
}

// For the list or the tuple that the walk has counted last.
static ferry_status check_entries(walk *self, const ferry_value *sequence, const ferry_rule *rule,
                                  const ferry_path *path) {
    ferry_rows_check *check = self->check;
    FERRY_TRY(ferry_rule_check_axis(rule, 1, path, self->error));
    if (sequence->size != check->rows) {
        suspect_sequences(self, path);
        return ferry_fail_at(self->error, path,
                             "has %zu entries, but the batch has %zu rows; a list that holds no "
                             "tensor is rows, and one for every caller needs None in %s",
                             sequence->size, check->rows, ferry_option("out_axes"));
    }
    size_t count = check->row_list_count;
    if ((count & (count - 1)) == 0) {
        size_t *grown = realloc(check->row_lists, FERRY_MAX(2 * count, 1) * sizeof *grown);
        if (!grown) {
            return ferry_fail_memory(self->error, "cutting a result");
        }
        check->row_lists = grown;
    }
    check->row_lists[check->row_list_count++] = self->sequence_count;
    self->batched_count++;
    return FERRY_OK;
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
static ferry_status check_value(walk *self, const ferry_value *value, ferry_rule rule,
                                bool may_be_rows, const ferry_path *path) {
    if (ferry_rule_is_shared(&rule)) {
        return FERRY_OK;
    }
    bool is_nested = ferry_rule_is_nested(&rule);
    if (is_nested) {
        FERRY_TRY(ferry_rule_check(&rule, value, path, self->error));
    }
    if (value->kind == FERRY_KIND_TENSOR) {
        return check_tensor(self, value, &rule, path);
    }
    if (!ferry_is_container(value)) {
        return FERRY_OK;
    }
    self->sequence_count += ferry_is_sequence(value);
    if (!is_nested &&
        ((may_be_rows && is_declared_as_rows(value, rule.specs)) || ferry_is_list_of_rows(value))) {
        return check_entries(self, value, &rule, path);
    }
    rule.specs = is_declared(value, rule.specs) ? rule.specs : NULL;
    size_t batched_before = self->batched_count;
    for (size_t index = 0; index < value->size; index++) {
        ferry_path step = {.parent = path, .container = value, .index = index};
        FERRY_TRY(check_value(self, *ferry_item_place(value, index),
                              ferry_rule_item(&rule, value, index),
                              may_be_rows && value->kind != FERRY_KIND_LIST, &step));
    }
    return !ferry_is_sequence(value) || value->size == 0 || rule.specs || is_nested
               ? FERRY_OK
               : check_length(self, value, self->batched_count > batched_before, path);
}

ferry_status ferry_result_check(const ferry_value *result, ferry_rows_check *check,
                                ferry_error *error) {
    ferry_path root = {.root = "result"};
    if (check->collate != FERRY_COLLATE_LIST) {
        ferry_rule rule = {.axes = check->plan ? check->plan->result.axes : NULL,
                           .specs = check->specs,
                           .is_result = true};
        return check_value(&(walk){.check = check, .error = error}, result, rule,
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
