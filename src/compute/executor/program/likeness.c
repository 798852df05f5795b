#include "compute/executor/program/likeness.h"

#include "value/number.h"

#include <math.h>

// Comparing.

typedef struct spread {
    double scale;      // The largest finite magnitude.
    double difference; // Infinite if a NaN or an infinity has no equal.
} spread;

static void widen(spread *found, double one, double other) {
    if (isfinite(one) && isfinite(other)) {
        found->scale = FERRY_MAX(found->scale, fabs(one));
        found->difference = FERRY_MAX(found->difference, fabs(one - other));
    } else if (one != other && !(isnan(one) && isnan(other))) {
        found->difference = INFINITY;
    }
}

// Counts the two parts of a complex number as two elements.
static double part_at(const ferry_value *tensor, size_t index) {
    float single = 0;
    double real = 0;
    if (tensor->dtype == FERRY_DTYPE_COMPLEX64) {
        memcpy(&single, tensor->data + index * sizeof single, sizeof single);
        return single;
    }
    if (tensor->dtype == FERRY_DTYPE_COMPLEX128) {
        memcpy(&real, tensor->data + index * sizeof real, sizeof real);
        return real;
    }
    return ferry_real_at(tensor, index);
}

// Of two tensors of one form, with floats or complex numbers.
static spread measure(const ferry_value *left, const ferry_value *right) {
    size_t count = ferry_element_count(left) * (ferry_is_complex(left->dtype) ? 2 : 1);
    spread found = {0};
    for (size_t index = 0; index < count; index++) {
        widen(&found, part_at(left, index), part_at(right, index));
    }
    return found;
}

// About half of the dtype's digits.
static double tolerance_of(ferry_dtype dtype) {
    if (dtype == FERRY_DTYPE_FLOAT64 || dtype == FERRY_DTYPE_COMPLEX128) {
        return 1e-8;
    }
    if (dtype == FERRY_DTYPE_BFLOAT16 || ferry_is_float8(dtype)) {
        return 6e-2;
    }
    return dtype == FERRY_DTYPE_FLOAT16 ? 2e-2 : 2e-4;
}

static bool is_close(spread found, ferry_dtype dtype, double slack) {
    return found.difference <= found.scale * FERRY_MAX(slack, tolerance_of(dtype));
}

static bool tensors_are_close(const ferry_value *left, const ferry_value *right, double slack) {
    if (left->dtype != right->dtype || left->rank != right->rank ||
        memcmp(left->shape, right->shape, left->rank * sizeof *left->shape) != 0) {
        return false;
    }
    return ferry_is_inexact_dtype(left->dtype) ? is_close(measure(left, right), left->dtype, slack)
                                               : slack > 0 || ferry_value_equal(left, right);
}

bool ferry_results_are_close(const ferry_value *left, const ferry_value *right, double slack) {
    if (left->kind != right->kind || ferry_value_count(left) != ferry_value_count(right)) {
        return false;
    }
    if (left->kind == FERRY_KIND_TENSOR) {
        return tensors_are_close(left, right, slack);
    }
    if (left->kind == FERRY_KIND_FLOAT) {
        // A model's floats, as in a map of probabilities, were float32.
        spread found = {.scale = 1};
        widen(&found, left->real, right->real);
        return is_close(found, FERRY_DTYPE_FLOAT32, slack);
    }
    bool are = ferry_is_container(left) || slack > 0 || ferry_value_equal(left, right);
    for (size_t index = 0; are && index < ferry_value_count(left); index++) {
        are = ferry_results_are_close(*ferry_item_place(left, index),
                                      *ferry_item_place(right, index), slack);
    }
    return are;
}

bool ferry_value_has_content(const ferry_value *value) {
    if (value->kind == FERRY_KIND_TENSOR && ferry_is_inexact_dtype(value->dtype)) {
        return measure(value, value).scale > 0;
    }
    bool has = ferry_is_plain_number(value) && ferry_real_of(value) != 0;
    for (size_t index = 0; !has && value->kind == FERRY_KIND_TENSOR && index < value->size;
         index++) {
        has = value->data[index] != 0;
    }
    for (size_t index = 0; !has && index < ferry_value_count(value); index++) {
        has = ferry_value_has_content(*ferry_item_place(value, index));
    }
    return has;
}

// Odd calls.

static bool has_blank_row(const ferry_value *tensor, const ferry_rule *rule,
                          ferry_collate collate) {
    ferry_value *fill = NULL;
    if (ferry_is_text_dtype(tensor->dtype) ||
        ferry_rule_fill(rule, tensor->dtype, &(ferry_path){.root = "args"}, &fill, NULL) !=
            FERRY_OK) {
        return false;
    }
    size_t rows = 1;
    size_t run_bytes = tensor->size;
    if (collate == FERRY_COLLATE_CONCAT) {
        size_t rows_axis = ferry_rule_axis(rule, tensor->rank);
        rows = (size_t)tensor->shape[rows_axis];
        for (size_t axis = 0; axis <= rows_axis && run_bytes > 0; axis++) {
            run_bytes /= (size_t)tensor->shape[axis];
        }
    }
    bool is_blank = false;
    for (size_t row = 0; !is_blank && row < rows && run_bytes > 0; row++) {
        is_blank = true;
        // A run is all fill if it starts with that, and equals itself one element on.
        for (size_t offset = row * run_bytes; is_blank && offset < tensor->size;
             offset += rows * run_bytes) {
            const uint8_t *run = tensor->data + offset;
            is_blank = memcmp(run, fill->data, fill->size) == 0 &&
                       memcmp(run, run + fill->size, run_bytes - fill->size) == 0;
        }
    }
    ferry_value_release(fill);
    return is_blank;
}

enum {
    ODD_ROW = 1,
    ODD_SHORT = 2,
    ODD_UNEQUAL = 4,
    ODD_BITS = 3,
};

typedef struct search {
    ferry_collate collate;
    unsigned tensor_count;
    int64_t last_length;
} search;

static uint64_t find_oddities(search *self, const ferry_value *value, const ferry_rule *rule) {
    uint64_t found = 0;
    for (size_t index = 0; index < ferry_value_count(value); index++) {
        ferry_rule inner = ferry_rule_item(rule, value, index);
        found |= find_oddities(self, *ferry_item_place(value, index), &inner);
    }
    uint32_t axes = value->kind == FERRY_KIND_TENSOR && !ferry_rule_is_shared(rule)
                        ? ferry_rule_padded_axes(rule, value->rank, self->collate)
                        : 0;
    if (axes == 0) {
        return found;
    }
    found = has_blank_row(value, rule, self->collate) ? ODD_ROW : 0;
    for (size_t axis = 0; axis < value->rank; axis++) {
        if (axes >> axis & 1) {
            int64_t length = value->shape[axis];
            found |= length <= 1 ? ODD_SHORT : 0;
            found |= self->tensor_count > 0 && length != self->last_length ? ODD_UNEQUAL : 0;
            self->last_length = length;
        }
    }
    return found << ODD_BITS * (self->tensor_count++ % (64 / ODD_BITS));
}

uint64_t ferry_call_oddities(const ferry_plan *plan, const ferry_value *args) {
    return find_oddities(&(search){.collate = plan->collate}, args, &plan->args);
}
