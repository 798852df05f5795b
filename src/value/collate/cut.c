// One caller's part of a batch's result: its rows, and then its own lengths.
#include "value/collate/box.h"
#include "value/collate/rows.h"
#include "value/spec.h"

typedef struct cutting {
    const ferry_rows_check *check;
    ferry_row_range rows;
    size_t sequence_count;
    size_t row_list_count; // That the walk has passed.
} cutting;

static ferry_value *cut_tensor(const cutting *self, const ferry_value *tensor,
                               const ferry_rule *rule) {
    size_t axis = ferry_rule_axis(rule, tensor->rank);
    int64_t shape[FERRY_MAX_RANK];
    memcpy(shape, tensor->shape, tensor->rank * sizeof *shape);
    shape[axis] = (int64_t)self->rows.count;
    ferry_box box = {.rank = tensor->rank,
                     .shape = shape,
                     .axis = axis,
                     .from = {tensor->shape, self->rows.first}};
    return ferry_box_take(&box, tensor, self->check->collate == FERRY_COLLATE_STACK);
}

static ferry_value *cut_entries(const cutting *self, const ferry_value *sequence) {
    ferry_value *const *entries = sequence->items + self->rows.first;
    if (self->check->collate == FERRY_COLLATE_STACK) {
        return ferry_value_retain(entries[0]);
    }
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, self->rows.count);
    for (size_t index = 0; list && index < self->rows.count; index++) {
        list->items[index] = ferry_value_retain(entries[index]);
    }
    return list;
}

static ferry_value *cut(cutting *self, const ferry_value *value, const ferry_rule *rule) {
    if (value->kind == FERRY_KIND_TENSOR && !ferry_rule_is_shared(rule)) {
        return cut_tensor(self, value, rule);
    }
    if (!ferry_is_container(value) || ferry_rule_is_shared(rule)) {
        return ferry_value_retain(value);
    }
    const ferry_rows_check *check = self->check;
    if (ferry_is_sequence(value)) {
        self->sequence_count++;
        if (self->row_list_count < check->row_list_count &&
            check->row_lists[self->row_list_count] == self->sequence_count) {
            self->row_list_count++;
            return cut_entries(self, value);
        }
    }
    ferry_value *part = ferry_container_create_like(value);
    for (size_t index = 0; part && index < value->size; index++) {
        ferry_rule item = ferry_rule_item(rule, value, index);
        *ferry_item_place(part, index) = cut(self, *ferry_item_place(value, index), &item);
    }
    return ferry_container_finish(part);
}

ferry_value *ferry_result_cut(const ferry_value *result, const ferry_rows_check *check,
                              size_t first, size_t count) {
    ferry_rule rule = {.axes = check->plan ? check->plan->result.axes : NULL};
    if (!rule.axes && check->row_list_count == 0) {
        return ferry_value_slice(result, first, count, check->collate);
    }
    return cut(&(cutting){.check = check, .rows = {first, count}}, result, &rule);
}

typedef struct trimming {
    const ferry_plan *plan;
    const ferry_lengths *own;
    const ferry_lengths *longest;
    ferry_error *error;
} trimming;

static ferry_status trim_tensor(const trimming *self, const ferry_value *tensor,
                                const ferry_value *spec, const ferry_path *path,
                                ferry_value **out_trimmed) {
    int64_t shape[FERRY_MAX_RANK];
    bool is_longer = false;
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        shape[axis] = tensor->shape[axis];
        size_t name = ferry_plan_find_name(self->plan, ferry_spec_axis_name(spec, axis));
        if (name == FERRY_MAX_PADDED_NAMES || !(self->own->present >> name & 1) ||
            shape[axis] == self->own->own[name]) {
            continue;
        }
        FERRY_TRY(
            ferry_lengths_check(self->longest, self->plan, name, shape[axis], path, self->error));
        shape[axis] = self->own->own[name];
        is_longer = true;
    }
    ferry_box box = {.rank = tensor->rank, .shape = shape, .from = {tensor->shape, 0}};
    *out_trimmed = is_longer ? ferry_box_take(&box, tensor, false) : ferry_value_retain(tensor);
    return FERRY_OK;
}

// What does not fit its specs passes, for the reply to refuse. `*out_trimmed` is the caller's on
// failure too, and NULL when memory runs out.
static ferry_status trim(const trimming *self, const ferry_value *value, const ferry_rule *rule,
                         const ferry_path *path, ferry_value **out_trimmed) {
    const ferry_value *specs = rule->specs;
    if (value->kind == FERRY_KIND_TENSOR && ferry_value_kind(specs) == FERRY_KIND_SPEC &&
        specs->rank == value->rank) {
        return trim_tensor(self, value, specs, path, out_trimmed);
    }
    if (!ferry_is_container(value) || ferry_value_kind(specs) != value->kind) {
        *out_trimmed = ferry_value_retain(value);
        return FERRY_OK;
    }
    *out_trimmed = ferry_container_create_like(value);
    for (size_t index = 0; *out_trimmed && index < value->size; index++) {
        ferry_path step = {.parent = path, .container = value, .index = index};
        ferry_rule item = ferry_rule_item(rule, value, index);
        FERRY_TRY(trim(self, *ferry_item_place(value, index), &item, &step,
                       ferry_item_place(*out_trimmed, index)));
    }
    *out_trimmed = ferry_container_finish(*out_trimmed);
    return FERRY_OK;
}

ferry_status ferry_result_trim(const ferry_value *result, const ferry_plan *plan,
                               const ferry_lengths *own, const ferry_lengths *longest,
                               ferry_value **out_trimmed, ferry_error *error) {
    // Lists of text fit a spec too, and have to be a tensor to lose their padding.
    ferry_value *converted = NULL;
    if (ferry_value_conform(result, plan->result.specs, "result", &converted, error) ==
        FERRY_RESOURCE_EXHAUSTED) {
        return FERRY_RESOURCE_EXHAUSTED;
    }
    ferry_value *trimmed = NULL;
    ferry_status status =
        trim(&(trimming){plan, own, longest, error}, converted ?: result,
             &(ferry_rule){.specs = plan->result.specs}, &(ferry_path){.root = "result"}, &trimmed);
    *out_trimmed = status != FERRY_OK ? NULL
                   : converted        ? ferry_value_own(trimmed)
                                      : ferry_value_retain(trimmed);
    ferry_value_release(trimmed);
    ferry_value_release(converted);
    return status != FERRY_OK || *out_trimmed ? status : ferry_fail_memory(error, "a result");
}
