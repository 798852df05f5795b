#include "service/replay/numbers.h"

#include "value/halves.h"
#include "value/path.h"

#include <float.h>

static ferry_number of_integer(int64_t integer) {
    return (ferry_number){.integer = integer, .real = (double)integer};
}

static ferry_number of_real(double real) {
    return (ferry_number){.is_float = true, .real = real};
}

// A borrowed tensor need not be aligned.
#define ELEMENT(type, tensor, index)                                                               \
    (*(type *)memcpy(&(type){0}, (tensor)->data + (index) * sizeof(type), sizeof(type)))

ferry_number ferry_number_at(const ferry_value *value, size_t index) {
    if (value->kind != FERRY_KIND_TENSOR) {
        return value->kind == FERRY_KIND_FLOAT ? of_real(value->real) : of_integer(value->integer);
    }
    switch (value->dtype) {
    case FERRY_DTYPE_INT8:
        return of_integer(ELEMENT(int8_t, value, index));
    case FERRY_DTYPE_INT16:
        return of_integer(ELEMENT(int16_t, value, index));
    case FERRY_DTYPE_INT32:
        return of_integer(ELEMENT(int32_t, value, index));
    case FERRY_DTYPE_INT64:
        return of_integer(ELEMENT(int64_t, value, index));
    case FERRY_DTYPE_UINT16:
        return of_integer(ELEMENT(uint16_t, value, index));
    case FERRY_DTYPE_UINT32:
        return of_integer(ELEMENT(uint32_t, value, index));
    case FERRY_DTYPE_UINT64: {
        uint64_t integer = ELEMENT(uint64_t, value, index);
        return (ferry_number){.integer = (int64_t)integer, .real = (double)integer};
    }
    case FERRY_DTYPE_FLOAT16:
        return of_real(ferry_widen_float16(ELEMENT(uint16_t, value, index)));
    case FERRY_DTYPE_BFLOAT16:
        return of_real(ferry_widen_bfloat16(ELEMENT(uint16_t, value, index)));
    case FERRY_DTYPE_FLOAT32:
        return of_real(ELEMENT(float, value, index));
    case FERRY_DTYPE_FLOAT64:
        return of_real(ELEMENT(double, value, index));
    default:
        return of_integer(value->data[index]);
    }
}

static bool is_sequence(const ferry_value *value) {
    return value->kind == FERRY_KIND_LIST || value->kind == FERRY_KIND_TUPLE;
}

size_t ferry_numbers_count(const ferry_value *numbers) {
    if (numbers->kind == FERRY_KIND_TENSOR) {
        return numbers->size / ferry_dtype_size(numbers->dtype);
    }
    return is_sequence(numbers) ? numbers->size : 1;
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
    if (!is_sequence(numbers)) {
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
    return is_sequence(numbers) ? ferry_number_at(numbers->items[index], 0)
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
