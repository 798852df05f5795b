#include "service/replay/numbers.h"

#include "value/path.h"

#include <float.h>

ferry_number ferry_number_at(const ferry_value *value, size_t index) {
    if (value->kind != FERRY_KIND_TENSOR) {
        return (ferry_number){value->kind == FERRY_KIND_FLOAT, value->integer,
                              ferry_real_of(value)};
    }
    if (value->dtype == FERRY_DTYPE_INT64 || value->dtype == FERRY_DTYPE_UINT64) {
        int64_t integer; // A double would round it.
        memcpy(&integer, value->data + index * sizeof integer, sizeof integer);
        bool is_signed = value->dtype == FERRY_DTYPE_INT64;
        return (ferry_number){false, integer,
                              is_signed ? (double)integer : (double)(uint64_t)integer};
    }
    bool is_float = value->dtype >= FERRY_DTYPE_FLOAT16;
    double real = ferry_real_at(value, index);
    return (ferry_number){is_float, is_float ? 0 : (int64_t)real, real};
}

size_t ferry_numbers_count(const ferry_value *numbers) {
    return ferry_is_sequence(numbers) ? numbers->size : ferry_element_count(numbers);
}

// A number, or a tensor that is one column. An empty tensor may be of any dtype.
static bool is_column(const ferry_value *value, bool is_integral) {
    if (value->kind != FERRY_KIND_TENSOR) {
        return is_integral ? value->kind == FERRY_KIND_INT : ferry_is_number(value);
    }
    // Narrower ids have been cut, and would all be skipped without a word.
    bool has_dtype = is_integral
                         ? value->dtype == FERRY_DTYPE_INT64 || value->dtype == FERRY_DTYPE_UINT64
                         : value->dtype >= FERRY_DTYPE_INT8 && value->dtype <= FERRY_DTYPE_FLOAT64;
    return (value->size == 0 || has_dtype) &&
           (value->rank < 2 || (value->rank == 2 && value->shape[1] == 1));
}

static ferry_status check(const ferry_value *numbers, const char *name, bool is_integral,
                          ferry_error *error) {
    ferry_path root = {.root = name};
    if (!ferry_is_sequence(numbers)) {
        return is_column(numbers, is_integral)
                   ? FERRY_OK
                   : ferry_fail_at(error, &root, "must be %s, one for each item, not %s",
                                   is_integral ? "integers of 64 bits" : "real numbers",
                                   ferry_phrase_of(numbers).text);
    }
    for (size_t index = 0; index < numbers->size; index++) {
        const ferry_value *item = numbers->items[index];
        if (!is_column(item, is_integral) || ferry_numbers_count(item) != 1) {
            return ferry_fail_at(
                error, &(ferry_path){.parent = &root, .container = numbers, .index = index},
                "must be %s, not %s", is_integral ? "an integer of 64 bits" : "a real number",
                ferry_phrase_of(item).text);
        }
    }
    return FERRY_OK;
}

static inline ferry_number number_in(const ferry_value *numbers, size_t index) {
    return ferry_is_sequence(numbers) ? ferry_number_at(numbers->items[index], 0)
                                      : ferry_number_at(numbers, index);
}

ferry_status ferry_numbers_read_priorities(const ferry_value *numbers, const char *name,
                                           double *out_priorities, ferry_error *error) {
    ferry_status status = check(numbers, name, false, error);
    size_t count = status == FERRY_OK ? ferry_numbers_count(numbers) : 0;
    for (size_t index = 0; index < count; index++) {
        out_priorities[index] = number_in(numbers, index).real;
    }
    __asm__ volatile("" : : "r"(out_priorities) : "memory"); // No second read of the tensor.
    for (size_t index = 0; index < count; index++) {
        double priority = out_priorities[index];
        if (!(priority >= 0 && priority <= DBL_MAX)) {
            ferry_path root = {.root = name};
            ferry_path step = {.parent = &root, .container = numbers, .index = index};
            return ferry_fail_at(error, count > 1 ? &step : &root,
                                 "must be finite and not negative, not %g", priority);
        }
    }
    return status;
}

ferry_status ferry_numbers_read_ids(const ferry_value *numbers, int64_t *out_ids,
                                    ferry_error *error) {
    ferry_status status = check(numbers, "ids", true, error);
    size_t count = status == FERRY_OK ? ferry_numbers_count(numbers) : 0;
    for (size_t index = 0; index < count; index++) {
        out_ids[index] = number_in(numbers, index).integer;
    }
    return status;
}
