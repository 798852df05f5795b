// Many values into one batch.
#include "value/assembly.h"
#include "value/collate/box.h"
#include "value/collate/collate.h"
#include "value/keys.h"
#include "value/spec.h"

// NOLINTBEGIN(clang-analyzer-core.*): it cannot tell that `transpose` fills every column.

// One join. Each function takes a column: what the `count` values have at one place.
typedef struct job {
    size_t count;
    ferry_collate collate;
    const ferry_joining *joining; // For arguments under a plan.
    bool was_rewritten;           // What has to be equal in all no longer is.
} job;

// Whole tensors of one row shape, on their first axis.
static ferry_value *join_tensors(const ferry_value *const *values, size_t count,
                                 ferry_collate collate) {
    const ferry_value *first = values[0];
    size_t rank = first->rank + (collate == FERRY_COLLATE_STACK);
    int64_t shape[FERRY_MAX_RANK + 1];
    memcpy(shape + rank - first->rank, first->shape, first->rank * sizeof *shape);
    shape[0] = 0;
    for (size_t index = 0; index < count; index++) {
        shape[0] += collate == FERRY_COLLATE_STACK ? 1 : values[index]->shape[0];
    }
    if (count == 1 && first->buffer) {
        return ferry_tensor_view(first->dtype, rank, shape, first->data, first->buffer);
    }
    ferry_value *joined = ferry_tensor_create(first->dtype, rank, shape, NULL);
    for (size_t index = 0, offset = 0; joined && index < count; index++) {
        memcpy(joined->data + offset, values[index]->data, values[index]->size);
        offset += values[index]->size;
    }
    return joined;
}

// A column of tensors on its way into a batch's tensor.
typedef struct layout {
    size_t rank;
    size_t axis; // The batch axis,
    bool is_new; // and whether the calls' tensors lack it.
    int64_t shape[FERRY_MAX_RANK];
    bool has_gaps;
} layout;

// A call's tensor has the batch's rank, once a new axis is put in.
static void shape_in_batch(const layout *self, const ferry_value *tensor, int64_t *out_shape) {
    for (size_t axis = 0, own = 0; axis < self->rank; axis++) {
        out_shape[axis] = self->is_new && axis == self->axis ? 1 : tensor->shape[own++];
    }
}

static ferry_row_range range_of(const job *self, const layout *target, const ferry_value *tensor,
                                size_t index) {
    return self->joining
               ? self->joining->ranges[index]
               : (ferry_row_range){0, target->is_new ? 1 : (size_t)tensor->shape[target->axis]};
}

static void lay_out(const job *self, const ferry_value *const *values, const ferry_rule *rule,
                    layout *out) {
    const ferry_joining *joining = self->joining;
    size_t own_rank = values[0]->rank;
    out->is_new = self->collate == FERRY_COLLATE_STACK || own_rank == 0;
    out->rank = own_rank + out->is_new;
    out->axis = ferry_rule_axis(rule, out->rank);
    out->has_gaps = false;
    size_t rows = 0;
    for (size_t index = 0; index < self->count; index++) {
        rows += range_of(self, out, values[index], index).count;
    }
    out->shape[out->axis] = (int64_t)FERRY_MAX(rows, joining && rows > 0 ? joining->rows : 0);
    uint32_t padded = joining ? ferry_rule_padded_axes(rule, own_rank, self->collate) : 0;
    for (size_t own = 0; own < own_rank; own++) {
        size_t axis = own + (out->is_new && own >= out->axis);
        if (axis == out->axis) {
            continue;
        }
        int64_t shortest = values[0]->shape[own];
        int64_t length = shortest;
        for (size_t index = 1; (padded >> own & 1) && index < self->count; index++) {
            shortest = FERRY_MIN(shortest, values[index]->shape[own]);
            length = FERRY_MAX(length, values[index]->shape[own]);
        }
        if ((padded >> own & 1) && !joining->skips_buckets) {
            length = ferry_plan_round_length(joining->plan,
                                             ferry_plan_name_of(joining->plan, rule, own), length);
        }
        out->shape[axis] = length;
        out->has_gaps |= shortest < length;
    }
}

// Puts `range` of a tensor at the batch's row `*row`, `times` over, and moves that on.
static void put_rows(const layout *target, const ferry_value *tensor, ferry_row_range range,
                     size_t times, size_t *row, ferry_value *joined) {
    int64_t own_shape[FERRY_MAX_RANK];
    int64_t shape[FERRY_MAX_RANK];
    shape_in_batch(target, tensor, own_shape);
    memcpy(shape, own_shape, target->rank * sizeof *shape);
    shape[target->axis] = (int64_t)range.count;
    ferry_box box = {
        target->rank, shape, target->axis, {own_shape, range.first}, {target->shape, 0}};
    for (; times > 0; times--, *row += range.count) {
        box.to.first = *row;
        ferry_box_put(&box, tensor, joined);
    }
}

static void put_column(const job *self, const layout *target, const ferry_value *const *values,
                       ferry_value *joined) {
    size_t row = 0;
    const ferry_value *last = NULL;
    ferry_row_range last_row = {0, 1};
    for (size_t index = 0; index < self->count; index++) {
        ferry_row_range range = range_of(self, target, values[index], index);
        if (range.count == 0) {
            continue;
        }
        last = values[index];
        if (target->is_new) {
            put_rows(target, last, last_row, range.count, &row, joined);
        } else {
            put_rows(target, last, range, 1, &row, joined);
            last_row.first = range.first + range.count - 1;
        }
    }
    if (last) {
        put_rows(target, last, last_row, (size_t)target->shape[target->axis] - row, &row, joined);
    }
}

// Tensors of any dtype, on any axis, with padding and repeated rows.
static ferry_value *assemble(const job *self, const ferry_value *const *values,
                             const ferry_rule *rule) {
    const ferry_value *first = values[0];
    layout target;
    lay_out(self, values, rule, &target);
    if (self->count == 1 && first->buffer && !ferry_is_text_dtype(first->dtype) &&
        !target.has_gaps &&
        target.shape[target.axis] == (target.is_new ? 1 : first->shape[target.axis]) &&
        range_of(self, &target, first, 0).count == (size_t)target.shape[target.axis]) {
        return ferry_tensor_view(first->dtype, target.rank, target.shape, first->data,
                                 first->buffer);
    }
    ferry_value *fill = NULL;
    if (target.has_gaps &&
        ferry_rule_fill(rule, first->dtype, &(ferry_path){.root = ""}, &fill, NULL) != FERRY_OK) {
        return NULL;
    }
    ferry_value *joined = ferry_tensor_begin(first->dtype, target.rank, target.shape);
    if (joined && fill) {
        ferry_tensor_fill(joined, 0, fill, ferry_element_count(joined));
    }
    if (joined) {
        put_column(self, &target, values, joined);
    }
    joined = ferry_tensor_finish(joined);
    ferry_value_release(fill);
    return joined;
}

// `values` has a first entry even if `count` is 0.
static ferry_value *stack_numbers(const ferry_value *const *values, size_t count) {
    ferry_dtype dtype = values[0]->kind == FERRY_KIND_BOOL ? FERRY_DTYPE_BOOL : FERRY_DTYPE_INT64;
    for (size_t index = 0; index < FERRY_MAX(count, 1); index++) {
        if (values[index]->kind == FERRY_KIND_FLOAT) {
            dtype = FERRY_DTYPE_FLOAT64;
        }
    }
    ferry_value *stacked = ferry_tensor_create(dtype, 1, &(int64_t){(int64_t)count}, NULL);
    if (!stacked) {
        return NULL;
    }
    stacked->is_from_numbers = true;
    for (size_t index = 0; index < count; index++) {
        const ferry_value *number = values[index];
        if (dtype == FERRY_DTYPE_BOOL) {
            stacked->data[index] = (uint8_t)number->integer;
        } else if (dtype == FERRY_DTYPE_INT64) {
            ((int64_t *)stacked->data)[index] = number->integer;
        } else {
            ((double *)stacked->data)[index] = ferry_real_of(number);
        }
    }
    return stacked;
}

static ferry_value *list_of(const ferry_value *const *values, size_t count) {
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, count);
    for (size_t index = 0; list && index < count; index++) {
        list->items[index] = ferry_value_retain(values[index]);
    }
    return list;
}

// Numbers or text that a scalar's spec has passed, as a tensor of its dtype.
static ferry_value *assemble_scalars(const job *self, const ferry_value *const *values,
                                     const ferry_rule *rule) {
    ferry_value *scalars = ferry_container_create(FERRY_KIND_LIST, self->count);
    for (size_t index = 0; scalars && index < self->count; index++) {
        ferry_value_conform(values[index], rule->specs, "", &scalars->items[index], NULL);
    }
    scalars = ferry_container_finish(scalars);
    ferry_value *joined =
        scalars ? assemble(self, (const ferry_value *const *)scalars->items, rule) : NULL;
    ferry_value_release(scalars);
    return joined;
}

// Numbers or text, each once for each row of its call.
static ferry_value *repeat_leaves(const job *self, const ferry_value *const *values,
                                  const ferry_rule *rule) {
    if (ferry_value_kind(rule->specs) == FERRY_KIND_SPEC && rule->specs->rank == 0) {
        return assemble_scalars(self, values, rule);
    }
    const ferry_joining *joining = self->joining;
    size_t rows = 0;
    for (size_t index = 0; index < self->count; index++) {
        rows += joining->ranges[index].count;
    }
    size_t total = rows > 0 ? FERRY_MAX(rows, joining->rows) : 0;
    const ferry_value **by_row = malloc((total + 1) * sizeof(ferry_value *));
    if (!by_row) {
        return NULL;
    }
    by_row[0] = values[0];
    for (size_t index = 0, row = 0; index < self->count; index++) {
        for (size_t left = joining->ranges[index].count; left > 0; left--) {
            by_row[row++] = values[index];
        }
    }
    for (size_t row = rows; row < total; row++) {
        by_row[row] = by_row[rows - 1];
    }
    ferry_value *joined =
        ferry_is_plain_number(values[0]) ? stack_numbers(by_row, total) : list_of(by_row, total);
    free(by_row);
    return joined;
}

// The handler gets a copy: it may change it, and a sender on this host may change the original.
static ferry_value *share(job *self, const ferry_value *const *values) {
    ferry_value *copy = ferry_value_copy(values[0]);
    bool may_differ =
        ferry_has_data(values[0]) && values[0]->buffer && values[0]->buffer->is_shared;
    for (size_t index = 1; copy && may_differ && index < self->count; index++) {
        if (!ferry_value_equal(copy, values[index])) {
            self->was_rewritten = true;
            ferry_value_release(copy);
            return NULL;
        }
    }
    return copy;
}

static ferry_value *chain_lists(const ferry_value *const *values, size_t count) {
    size_t total = 0;
    for (size_t index = 0; index < count; index++) {
        total += values[index]->size;
    }
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, total);
    for (size_t index = 0, place = 0; list && index < count; index++) {
        for (size_t entry = 0; entry < values[index]->size; entry++) {
            list->items[place++] = ferry_value_retain(values[index]->items[entry]);
        }
    }
    return list;
}

// Fills `columns` with a run of `count` values for each item of the first container.
static bool transpose(const ferry_value *const *values, size_t count, const ferry_value **columns) {
    for (size_t index = 0; index < count; index++) {
        const ferry_value *value = values[index];
        if (value->kind != FERRY_KIND_MAP) {
            for (size_t item = 0; item < value->size; item++) {
                columns[item * count + index] = value->items[item];
            }
        } else if (ferry_map_align(values[0], value, columns + index, count) != FERRY_OK) {
            return false;
        }
    }
    return true;
}

static ferry_value *join(job *self, const ferry_value *const *values, const ferry_rule *rule);

static ferry_value *join_containers(job *self, const ferry_value *const *values,
                                    const ferry_rule *rule) {
    size_t count = self->count;
    size_t width = values[0]->size;
    const ferry_value *few[16];
    const ferry_value **columns =
        width * count <= FERRY_LENGTH(few) ? few : malloc(width * count * sizeof(ferry_value *));
    ferry_value *joined = columns && transpose(values, count, columns)
                              ? ferry_container_create_like(values[0])
                              : NULL;
    if (values[0]->kind == FERRY_KIND_MAP && ferry_rule_is_shared(rule)) {
        ferry_container_inherit(joined, values[0]);
    }
    for (size_t item = 0; joined && item < width; item++) {
        const ferry_value **column = columns + item * count;
        ferry_value **place = ferry_item_place(joined, item);
        ferry_rule below;
        *place = self->collate == FERRY_COLLATE_LIST
                     ? list_of(column, count)
                     : join(self, column, ferry_rule_enter(rule, values[0], item, &below));
        if (!*place) {
            ferry_value_release(joined);
            joined = NULL;
        }
    }
    if (columns != few) {
        free(columns);
    }
    return joined;
}

static ferry_value *join(job *self, const ferry_value *const *values, const ferry_rule *rule) {
    switch (ferry_role_of(values[0], self->collate, rule)) {
    case FERRY_ROLE_CONTAINER:
        return join_containers(self, values, rule);
    case FERRY_ROLE_TENSOR:
        return rule || ferry_is_text_dtype(values[0]->dtype)
                   ? assemble(self, values, rule)
                   : join_tensors(values, self->count, self->collate);
    case FERRY_ROLE_NUMBER:
    case FERRY_ROLE_TEXT:
        return self->joining ? repeat_leaves(self, values, rule)
                             : stack_numbers(values, self->count);
    case FERRY_ROLE_ENTRIES:
        return chain_lists(values, self->count);
    default:
        return self->joining ? share(self, values) : ferry_value_retain(values[0]);
    }
}

ferry_value *ferry_values_join(const ferry_value *const *values, size_t count,
                               ferry_collate collate) {
    return join(&(job){.count = count, .collate = collate}, values, NULL);
}

ferry_status ferry_values_join_under(const ferry_value *const *values, size_t count,
                                     const ferry_joining *joining, const ferry_rule *rule,
                                     ferry_value **out_joined, ferry_error *error) {
    job self = {.count = count, .collate = joining->plan->collate, .joining = joining};
    *out_joined = join(&self, values, rule);
    if (self.was_rewritten) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "an argument that is not batched changed after it was sent");
    }
    return *out_joined ? FERRY_OK : ferry_fail_memory(error, "joining a batch");
}

ferry_status ferry_results_join(const ferry_plan *plan, const ferry_value *const *results,
                                size_t count, ferry_value **out_joined, ferry_error *error) {
    ferry_rule rule = plan ? plan->result : (ferry_rule){.is_result = true};
    for (size_t index = 1; index < count; index++) {
        FERRY_TRY(ferry_values_agree_under(results[0], results[index], FERRY_COLLATE_CONCAT, &rule,
                                           "result", error));
    }
    *out_joined = join(&(job){.count = count, .collate = FERRY_COLLATE_CONCAT}, results, &rule);
    return *out_joined ? FERRY_OK : ferry_fail_memory(error, "joining results");
}

// NOLINTEND(clang-analyzer-core.*)
