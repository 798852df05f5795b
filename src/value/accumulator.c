#include "ferry/accumulator.h"

#include "value/pairing.h"
#include "value/path.h"
#include "value/reduce.h"
#include "value/totals.h"

#include <math.h>

struct ferry_accumulator {
    bool is_mean;
    ferry_value *form;   // The first value with specs for its tensors, or NULL.
    ferry_value *totals; // The same nest, which nobody else holds.
    double weight;
};

// One pass over a value, beside a model that it must agree with.
typedef struct walk {
    double weight;
    bool takes_specs;
    ferry_error *error;
} walk;

ferry_accumulator *ferry_accumulator_create(bool is_mean) {
    ferry_accumulator *accumulator = calloc(1, sizeof *accumulator);
    if (accumulator) {
        accumulator->is_mean = is_mean;
    }
    return accumulator;
}

void ferry_accumulator_destroy(ferry_accumulator *accumulator) {
    if (accumulator) {
        ferry_value_release(accumulator->form);
        ferry_value_release(accumulator->totals);
        free(accumulator);
    }
}

static ferry_value *form_of(const ferry_value *leaf, const void *context) {
    return ferry_has_shape(leaf) ? ferry_spec_create(leaf->dtype, leaf->rank, leaf->shape)
                                 : ferry_value_own(leaf);
}

static ferry_value *zero_of(const ferry_value *leaf, const void *accumulator) {
    bool is_mean = ((const ferry_accumulator *)accumulator)->is_mean;
    return ferry_has_shape(leaf)          ? ferry_total_create(leaf, is_mean)
           : !ferry_is_plain_number(leaf) ? ferry_none_create()
           : is_mean                      ? ferry_float_create(0)
                                          : ferry_int_create(0);
}

static ferry_status fail_to_add(ferry_error *error, const ferry_path *path,
                                const ferry_value *leaf) {
    return ferry_fail_at(error, path, "is %s, which cannot be added up%s",
                         ferry_phrase_of(leaf).text, ferry_reduction_advice(leaf));
}

// Later values agree with the first, so only its dtypes need a look.
static ferry_status check_dtypes(const ferry_value *model, const ferry_path *path,
                                 ferry_error *error) {
    if (ferry_has_shape(model) && !ferry_has_arithmetic(model->dtype)) {
        return fail_to_add(error, path, model);
    }
    for (size_t index = 0; index < ferry_value_count(model); index++) {
        ferry_path step = {.parent = path, .container = model, .index = index};
        FERRY_TRY(check_dtypes(*ferry_item_place(model, index), &step, error));
    }
    return FERRY_OK;
}

static ferry_status start(ferry_accumulator *self, const ferry_value *model, ferry_error *error) {
    if (!self->form) {
        FERRY_TRY(check_dtypes(model, &(ferry_path){.root = "value"}, error));
        self->form = ferry_value_map(model, form_of, NULL);
        self->totals = ferry_value_map(self->form, zero_of, self);
    }
    return self->totals ? FERRY_OK : ferry_fail_memory(error, "a running total");
}

static ferry_status fail_to_fit(ferry_error *error, const ferry_path *path, ferry_dtype dtype) {
    return ferry_fail_at(error, path, "has a sum that does not fit in %s", ferry_dtype_name(dtype));
}

static ferry_status add_scalar(const walk *state, ferry_value **total, const ferry_value *scalar,
                               const ferry_path *path) {
    ferry_value *sum;
    int64_t integer;
    if ((*total)->kind == FERRY_KIND_FLOAT || scalar->kind == FERRY_KIND_FLOAT) {
        sum = ferry_float_create(ferry_real_of(*total) + state->weight * ferry_real_of(scalar));
    } else if (__builtin_add_overflow((*total)->integer, scalar->integer, &integer)) {
        return fail_to_fit(state->error, path, FERRY_DTYPE_INT64);
    } else {
        sum = ferry_int_create(integer);
    }
    if (!sum) {
        return ferry_fail_memory(state->error, "a running total");
    }
    ferry_value_release(*total);
    *total = sum;
    return FERRY_OK;
}

static ferry_status add_leaf(const walk *state, ferry_value **total, const ferry_value *leaf,
                             const ferry_path *path) {
    if (ferry_is_plain_number(leaf)) {
        return total ? add_scalar(state, total, leaf, path) : FERRY_OK;
    }
    if (leaf->kind == FERRY_KIND_TENSOR) {
        return !total || ferry_total_add(*total, leaf, state->weight)
                   ? FERRY_OK
                   : fail_to_fit(state->error, path, (*total)->dtype);
    }
    return leaf->kind == FERRY_KIND_NONE || (leaf->kind == FERRY_KIND_SPEC && state->takes_specs)
               ? FERRY_OK
               : fail_to_add(state->error, path, leaf);
}

static ferry_status fail_to_agree(const walk *state, const ferry_value *model,
                                  const ferry_value *value, const ferry_path *path) {
    return ferry_fail_at(state->error, path, "is %s, but an earlier one was %s",
                         ferry_phrase_of(value).text, ferry_phrase_of(model).text);
}

// With no `total` it only checks.
static ferry_status add(const walk *state, const ferry_value *model, ferry_value **total,
                        const ferry_value *value, const ferry_path *path) {
    if (!ferry_nodes_agree(model, value)) {
        return fail_to_agree(state, model, value, path);
    }
    if (!ferry_is_container(model)) {
        return add_leaf(state, total, value, path);
    }
    ferry_pairing paired;
    ferry_status status = ferry_pairing_init(&paired, model, value, state->error);
    if (status == FERRY_NOT_FOUND) {
        return fail_to_agree(state, model, value, path);
    }
    for (size_t index = 0; status == FERRY_OK && index < model->size; index++) {
        ferry_path step = {.parent = path, .container = model, .index = index};
        status = add(state, *ferry_item_place(model, index),
                     total ? ferry_item_place(*total, index) : NULL,
                     ferry_pairing_item(&paired, index), &step);
    }
    ferry_pairing_clear(&paired);
    return status;
}

// False if it is not one real number.
static bool read_real(const ferry_value *value, double *out_real) {
    bool is_single = value->kind == FERRY_KIND_TENSOR && value->dtype < FERRY_DTYPE_COMPLEX64 &&
                     value->size == ferry_dtype_size(value->dtype);
    if (!is_single && !ferry_is_plain_number(value)) {
        return false;
    }
    *out_real = is_single ? ferry_tensor_first_real(value) : ferry_real_of(value);
    return true;
}

static ferry_status check_finite(const ferry_value *value, const ferry_path *path,
                                 ferry_error *error) {
    double real = value->kind == FERRY_KIND_FLOAT ? value->real
                  : value->kind == FERRY_KIND_TENSOR && ferry_has_arithmetic(value->dtype)
                      ? ferry_tensor_find_non_finite(value)
                      : 0;
    if (!isfinite(real)) {
        return ferry_fail_at(error, path, "holds %s", isnan(real) ? "NaN" : "an infinity");
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < ferry_value_count(value); index++) {
        ferry_path step = {.parent = path, .container = value, .index = index};
        status = check_finite(*ferry_item_place(value, index), &step, error);
    }
    return status;
}

ferry_status ferry_accumulator_check_finite(const ferry_value *value, const ferry_value *weight,
                                            ferry_error *error) {
    double real = 1;
    if (weight && read_real(weight, &real) && !isfinite(real)) {
        return check_finite(weight, &(ferry_path){.root = "weight"}, error);
    }
    return real == 0 ? FERRY_OK : check_finite(value, &(ferry_path){.root = "value"}, error);
}

static ferry_status read_weight(const ferry_value *weight, double *out_weight, ferry_error *error) {
    if (!read_real(weight, out_weight)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a weight must be one number, not %s",
                          ferry_phrase_of(weight).text);
    }
    return isfinite(*out_weight) && *out_weight >= 0
               ? FERRY_OK
               : ferry_fail(error, FERRY_INVALID_ARGUMENT,
                            "a weight must be finite and not negative, but is %g", *out_weight);
}

ferry_status ferry_accumulator_add(ferry_accumulator *accumulator, const ferry_value *value,
                                   const ferry_value *weight, ferry_error *error) {
    if (weight && !accumulator->is_mean) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a sum takes no weight");
    }
    walk state = {.weight = 1, .error = error};
    ferry_status status = weight ? read_weight(weight, &state.weight, error) : FERRY_OK;
    if (status == FERRY_OK) {
        status = start(accumulator, value, error);
    }
    if (status != FERRY_OK) {
        return status;
    }
    accumulator->weight += state.weight;
    return add(&state, accumulator->form, state.weight > 0 ? &accumulator->totals : NULL, value,
               &(ferry_path){.root = "value"});
}

ferry_value *ferry_accumulator_take_state(ferry_accumulator *accumulator) {
    ferry_accumulator taken = *accumulator;
    *accumulator = (ferry_accumulator){.is_mean = taken.is_mean};
    return taken.form ? FERRY_TUPLE(taken.form, taken.totals, ferry_float_create(taken.weight))
                      : ferry_none_create();
}

// Whether `totals` holds as many elements as `form` asks for, before any memory is taken for them.
static bool is_backed(const ferry_value *form, const ferry_value *totals) {
    if (ferry_has_shape(form)) {
        return totals->kind == FERRY_KIND_TENSOR && form->rank == totals->rank &&
               memcmp(form->shape, totals->shape, form->rank * sizeof(int64_t)) == 0;
    }
    bool is_sound = ferry_nodes_agree(form, totals);
    for (size_t index = 0; is_sound && index < ferry_value_count(form); index++) {
        is_sound = is_backed(*ferry_item_place(form, index), *ferry_item_place(totals, index));
    }
    return is_sound;
}

ferry_status ferry_accumulator_merge(ferry_accumulator *accumulator, const ferry_value *state,
                                     ferry_error *error) {
    if (state->kind == FERRY_KIND_NONE) {
        return FERRY_OK;
    }
    if (state->kind != FERRY_KIND_TUPLE || state->size != 3 ||
        !is_backed(state->items[0], state->items[1])) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s is no accumulator's state",
                          ferry_phrase_of(state).text);
    }
    double weight = 0;
    ferry_path root = {.root = "value"};
    ferry_status status = read_weight(state->items[2], &weight, error);
    if (status == FERRY_OK) {
        status = start(accumulator, state->items[0], error);
    }
    if (status == FERRY_OK) {
        status = add(&(walk){.takes_specs = true, .error = error}, accumulator->form, NULL,
                     state->items[0], &root);
    }
    if (status == FERRY_OK) {
        accumulator->weight += weight;
        status = add(&(walk){.weight = 1, .error = error}, accumulator->totals,
                     &accumulator->totals, state->items[1], &root);
    }
    return status;
}

// Leaves in `*out` what it has made, after a failure too.
static ferry_status finish(const ferry_accumulator *self, const ferry_value *form,
                           const ferry_value *total, const ferry_path *path, ferry_value **out,
                           ferry_error *error) {
    double divisor = self->is_mean ? self->weight : 1;
    if (ferry_has_shape(form)) {
        bool counts = form->dtype == FERRY_DTYPE_BOOL && !self->is_mean;
        ferry_dtype dtype = counts ? FERRY_DTYPE_INT64 : form->dtype;
        *out = ferry_tensor_create(dtype, form->rank, form->shape, NULL);
        if (*out && !ferry_total_store(total, divisor, *out)) {
            return fail_to_fit(error, path, dtype);
        }
    } else if (ferry_is_container(form)) {
        *out = ferry_container_create_like(form);
        ferry_container_inherit(*out, form);
    } else {
        *out = total->kind == FERRY_KIND_FLOAT ? ferry_float_create(total->real / divisor)
                                               : ferry_value_retain(total);
    }
    ferry_status status = *out ? FERRY_OK : ferry_fail_memory(error, "a reduction's result");
    for (size_t index = 0; status == FERRY_OK && index < ferry_value_count(form); index++) {
        ferry_path step = {.parent = path, .container = form, .index = index};
        status = finish(self, *ferry_item_place(form, index), *ferry_item_place(total, index),
                        &step, ferry_item_place(*out, index), error);
    }
    return status;
}

ferry_status ferry_accumulator_result(const ferry_accumulator *accumulator,
                                      ferry_value **out_result, ferry_error *error) {
    if (!accumulator->totals) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION, "no value has been added");
    }
    if (accumulator->is_mean && !(accumulator->weight > 0 && isfinite(accumulator->weight))) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "there is no mean, since the weights add up to %g", accumulator->weight);
    }
    ferry_value *result = NULL;
    ferry_status status = finish(accumulator, accumulator->form, accumulator->totals,
                                 &(ferry_path){.root = "value"}, &result, error);
    if (status != FERRY_OK) {
        ferry_value_release(result);
        return status;
    }
    *out_result = result;
    return FERRY_OK;
}
