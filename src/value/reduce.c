#include "value/reduce.h"

#include "value/keys.h"
#include "value/path.h"

typedef struct reducer {
    size_t count;
    ferry_reduction op;
    const void **elements; // Room for each rank's.
    ferry_error *error;
} reducer;

const char *ferry_reduction_name(ferry_reduction op) {
#define REDUCTION_NAME(id, name) name,
    static const char *const names[] = {FERRY_REDUCTIONS(REDUCTION_NAME)};
#undef REDUCTION_NAME
    return names[op];
}

const char *ferry_reduction_advice(const ferry_value *leaf) {
    return ferry_is_float8(ferry_tensor_dtype(leaf)) ? "; convert it to a wider float first" : "";
}

static ferry_status check_leaf(const ferry_value *value, ferry_reduction op, const ferry_path *path,
                               ferry_error *error) {
    bool needs_order = op == FERRY_REDUCE_MIN || op == FERRY_REDUCE_MAX;
    bool applies =
        ferry_has_shape(value)
            ? ferry_has_arithmetic(value->dtype) && !(needs_order && ferry_is_complex(value->dtype))
            : ferry_is_plain_number(value) || value->kind == FERRY_KIND_NONE;
    return applies
               ? FERRY_OK
               : ferry_fail_at(error, path, "is %s, which has no %s%s", ferry_phrase_of(value).text,
                               ferry_reduction_name(op), ferry_reduction_advice(value));
}

static ferry_status check(const ferry_value *value, ferry_reduction op, const ferry_path *path,
                          ferry_error *error) {
    if (!ferry_is_container(value)) {
        return check_leaf(value, op, path, error);
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < value->size; index++) {
        ferry_path step = {.parent = path, .container = value, .index = index};
        status = check(*ferry_item_place(value, index), op, &step, error);
    }
    return status;
}

ferry_status ferry_value_check_reducible(const ferry_value *value, ferry_reduction op,
                                         ferry_error *error) {
    return check(value, op, &(ferry_path){.root = "value"}, error);
}

bool ferry_nodes_agree(const ferry_value *first, const ferry_value *second) {
    if (ferry_has_shape(first) && ferry_has_shape(second)) {
        return first->dtype == second->dtype && first->rank == second->rank &&
               memcmp(first->shape, second->shape, first->rank * sizeof(int64_t)) == 0;
    }
    return (ferry_is_plain_number(first) && ferry_is_plain_number(second)) ||
           (first->kind == second->kind && ferry_value_count(first) == ferry_value_count(second));
}

static ferry_status fail_to_agree(const reducer *state, const ferry_value *const *values,
                                  size_t rank, const ferry_path *path) {
    return ferry_fail_at(state->error, path, "is %s on rank 0, but %s on rank %zu",
                         ferry_phrase_of(values[0]).text, ferry_phrase_of(values[rank]).text, rank);
}

static ferry_value *reduce_as_floats(const reducer *state, const ferry_value *const *values) {
    double total = 0;
    for (size_t rank = 0; rank < state->count; rank++) {
        const ferry_value *value = values[rank];
        double next = ferry_real_of(value);
        ferry_elements_reduce(
            (const void *[]){&next, &total}, rank == 0 ? 1 : 2, FERRY_DTYPE_FLOAT64, 1,
            state->op == FERRY_REDUCE_MEAN ? FERRY_REDUCE_SUM : state->op, &total);
    }
    return ferry_float_create(state->op == FERRY_REDUCE_MEAN ? total / (double)state->count
                                                             : total);
}

static ferry_status reduce_scalars(const reducer *state, const ferry_value *const *values,
                                   const ferry_path *path, ferry_value **out) {
    ferry_kind widest = state->op == FERRY_REDUCE_MEAN  ? FERRY_KIND_FLOAT
                        : state->op == FERRY_REDUCE_SUM ? FERRY_KIND_INT
                                                        : FERRY_KIND_BOOL;
    for (size_t rank = 0; rank < state->count; rank++) {
        widest = FERRY_MAX(widest, values[rank]->kind);
    }
    if (widest == FERRY_KIND_FLOAT) {
        *out = reduce_as_floats(state, values);
        return FERRY_OK;
    }
    int64_t total = values[0]->integer;
    for (size_t rank = 1; rank < state->count; rank++) {
        int64_t next = values[rank]->integer;
        if (state->op == FERRY_REDUCE_MIN || state->op == FERRY_REDUCE_MAX) {
            total = (next < total) == (state->op == FERRY_REDUCE_MIN) ? next : total;
        } else if (state->op == FERRY_REDUCE_SUM ? __builtin_add_overflow(total, next, &total)
                                                 : __builtin_mul_overflow(total, next, &total)) {
            return ferry_fail_at(state->error, path, "has a %s that does not fit in 64 bits",
                                 ferry_reduction_name(state->op));
        }
    }
    *out = widest == FERRY_KIND_BOOL ? ferry_bool_create(total != 0) : ferry_int_create(total);
    return FERRY_OK;
}

static ferry_value *reduce_tensors(const reducer *state, const ferry_value *const *values) {
    for (size_t rank = 0; rank < state->count; rank++) {
        if (values[rank]->kind == FERRY_KIND_SPEC) {
            return ferry_value_retain(values[rank]);
        }
        state->elements[rank] = values[rank]->data;
    }
    const ferry_value *first = values[0];
    ferry_value *result = ferry_tensor_create(ferry_reduced_dtype(first->dtype, state->op),
                                              first->rank, first->shape, NULL);
    if (result) {
        ferry_elements_reduce(state->elements, state->count, first->dtype,
                              first->size / ferry_dtype_size(first->dtype), state->op,
                              result->data);
    }
    return result;
}

static ferry_status reduce(const reducer *state, const ferry_value *const *values,
                           const ferry_path *path, ferry_value **out);

// Fills `out_items` with each rank's first item, then each rank's second, and so on.
static ferry_status line_up(const reducer *state, const ferry_value *const *values,
                            const ferry_path *path, const ferry_value **out_items) {
    for (size_t rank = 0; rank < state->count; rank++) {
        if (values[0]->kind != FERRY_KIND_MAP) {
            for (size_t index = 0; index < values[0]->size; index++) {
                out_items[index * state->count + rank] = values[rank]->items[index];
            }
            continue;
        }
        ferry_status status =
            ferry_map_align(values[0], values[rank], out_items + rank, state->count);
        if (status != FERRY_OK) {
            return status == FERRY_NOT_FOUND ? fail_to_agree(state, values, rank, path)
                                             : ferry_fail_memory(state->error, "comparing maps");
        }
    }
    return FERRY_OK;
}

static ferry_status reduce_items(const reducer *state, const ferry_value *const *values,
                                 const ferry_path *path, ferry_value **out) {
    const ferry_value *first = values[0];
    const ferry_value **items = calloc(first->size * state->count + 1, sizeof(ferry_value *));
    ferry_value *result = items ? ferry_container_create_like(first) : NULL;
    ferry_container_inherit(result, first);
    ferry_status status = result ? line_up(state, values, path, items)
                                 : ferry_fail_memory(state->error, "a reduction");
    for (size_t index = 0; status == FERRY_OK && index < first->size; index++) {
        ferry_path step = {.parent = path, .container = first, .index = index};
        status =
            reduce(state, items + index * state->count, &step, ferry_item_place(result, index));
    }
    free(items);
    if (status != FERRY_OK) {
        ferry_value_release(result);
        return status;
    }
    *out = result;
    return FERRY_OK;
}

static ferry_status reduce(const reducer *state, const ferry_value *const *values,
                           const ferry_path *path, ferry_value **out) {
    const ferry_value *first = values[0];
    for (size_t rank = 1; rank < state->count; rank++) {
        if (!ferry_nodes_agree(first, values[rank])) {
            return fail_to_agree(state, values, rank, path);
        }
    }
    if (ferry_is_container(first)) {
        return reduce_items(state, values, path, out);
    }
    ferry_status status = check_leaf(first, state->op, path, state->error);
    if (status == FERRY_OK && ferry_is_plain_number(first)) {
        status = reduce_scalars(state, values, path, out);
    } else if (status == FERRY_OK) {
        *out = ferry_has_shape(first) ? reduce_tensors(state, values) : ferry_none_create();
    }
    return status == FERRY_OK && !*out ? ferry_fail_memory(state->error, "a reduction") : status;
}

ferry_status ferry_values_reduce(const ferry_value *const *values, size_t count, ferry_reduction op,
                                 ferry_value **out_result, ferry_error *error) {
    reducer state = {count, op, calloc(count, sizeof(void *)), error};
    ferry_status status = state.elements
                              ? reduce(&state, values, &(ferry_path){.root = "value"}, out_result)
                              : ferry_fail_memory(error, "a reduction");
    free(state.elements);
    return status;
}
