#include "value/totals.h"

#include "value/elements.h"

#include <math.h>

#define CHUNK_LENGTH 512

typedef union chunk {
    int64_t signeds[CHUNK_LENGTH];
    uint64_t unsigneds[CHUNK_LENGTH];
    float floats[CHUNK_LENGTH];
    double doubles[CHUNK_LENGTH];
} chunk;

// Runs a statement for each `index` below `length`.
#define EACH(statement)                                                                            \
    for (size_t index = 0; index < length; index++) {                                              \
        statement;                                                                                 \
    }

static bool is_integer(ferry_dtype dtype) {
    return dtype <= FERRY_DTYPE_UINT64;
}

// A complex number is added as two reals.
static ferry_dtype part_of(ferry_dtype dtype) {
    return dtype == FERRY_DTYPE_COMPLEX64    ? FERRY_DTYPE_FLOAT32
           : dtype == FERRY_DTYPE_COMPLEX128 ? FERRY_DTYPE_FLOAT64
                                             : dtype;
}

ferry_value *ferry_total_create(const ferry_value *model, bool is_mean) {
    ferry_dtype dtype =
        model->dtype >= FERRY_DTYPE_COMPLEX64 ? FERRY_DTYPE_COMPLEX128 : FERRY_DTYPE_FLOAT64;
    if (is_integer(model->dtype) && !is_mean) {
        dtype = model->dtype == FERRY_DTYPE_UINT64 ? FERRY_DTYPE_UINT64 : FERRY_DTYPE_INT64;
    }
    ferry_value *total = ferry_tensor_create(dtype, model->rank, model->shape, NULL);
    if (total && total->size > 0) {
        memset(total->data, 0, total->size);
    }
    return total;
}

static void add_reals(double *restrict total, const uint8_t *bytes, ferry_dtype dtype,
                      size_t length, double weight) {
    chunk next;
    bool is_narrow = !is_integer(dtype) && dtype != FERRY_DTYPE_FLOAT64;
    ferry_elements_convert(bytes, dtype, length, 1,
                           is_narrow ? FERRY_DTYPE_FLOAT32 : FERRY_DTYPE_FLOAT64, &next);
    if (is_narrow) {
        EACH(total[index] += weight * next.floats[index])
    } else {
        EACH(total[index] += weight * next.doubles[index])
    }
}

static bool add_integers(void *total, ferry_dtype wide, const uint8_t *bytes, ferry_dtype dtype,
                         size_t length) {
    chunk next;
    ferry_elements_convert(bytes, dtype, length, 1, wide, &next);
    bool overflows = false;
    if (wide == FERRY_DTYPE_UINT64) {
        uint64_t *sums = total;
        EACH(overflows |= __builtin_add_overflow(sums[index], next.unsigneds[index], &sums[index]))
    } else {
        int64_t *sums = total;
        EACH(overflows |= __builtin_add_overflow(sums[index], next.signeds[index], &sums[index]))
    }
    return !overflows;
}

bool ferry_total_add(ferry_value *total, const ferry_value *tensor, double weight) {
    ferry_dtype dtype = part_of(tensor->dtype);
    size_t count = total->size / sizeof(double);
    bool fits = true;
    for (size_t first = 0; fits && first < count; first += CHUNK_LENGTH) {
        size_t length = FERRY_MIN(count - first, CHUNK_LENGTH);
        const uint8_t *bytes = tensor->data + first * ferry_dtype_size(dtype);
        void *place = total->data + first * sizeof(double);
        if (is_integer(total->dtype)) {
            fits = add_integers(place, total->dtype, bytes, dtype, length);
        } else {
            add_reals(place, bytes, dtype, length, weight);
        }
    }
    return fits;
}

// A mean lies among its values, but as a double it may be rounded to just past the largest.
static int64_t round_signed(double real) {
    return real >= 0x1p63 ? INT64_MAX : real > -0x1p63 ? (int64_t)nearbyint(real) : INT64_MIN;
}

static uint64_t round_unsigned(double real) {
    return real >= 0x1p64 ? UINT64_MAX : real > 0 ? (uint64_t)nearbyint(real) : 0;
}

// The first of a chunk's floats that is NaN or infinite, or 0.
static double find_non_finite(const uint8_t *bytes, ferry_dtype dtype, size_t length) {
    chunk next;
    if (dtype == FERRY_DTYPE_FLOAT64) {
        memcpy(&next, bytes, length * sizeof(double));
        EACH(if (!isfinite(next.doubles[index])) return next.doubles[index])
        return 0;
    }
    ferry_elements_convert(bytes, dtype, length, 1, FERRY_DTYPE_FLOAT32, &next);
    int is_found = 0; // A loop with no early exit is vectorized.
    EACH(is_found |= !isfinite(next.floats[index]))
    length = is_found ? length : 0;
    EACH(if (!isfinite(next.floats[index])) return next.floats[index])
    return 0;
}

double ferry_tensor_find_non_finite(const ferry_value *tensor) {
    ferry_dtype dtype = part_of(tensor->dtype);
    size_t count = is_integer(dtype) ? 0 : tensor->size / ferry_dtype_size(dtype);
    double found = 0;
    for (size_t first = 0; isfinite(found) && first < count; first += CHUNK_LENGTH) {
        found = find_non_finite(tensor->data + first * ferry_dtype_size(dtype), dtype,
                                FERRY_MIN(count - first, CHUNK_LENGTH));
    }
    return found;
}

// Whether a finite total has become infinite in a narrow float.
static bool has_overflowed(const double *total, const uint8_t *stored, ferry_dtype dtype,
                           size_t length) {
    if (is_integer(dtype) || isfinite(find_non_finite(stored, dtype, length))) {
        return false;
    }
    size_t size_bytes = ferry_dtype_size(dtype);
    bool overflows = false;
    EACH(overflows |= isfinite(total[index]) &&
                      !isfinite(find_non_finite(stored + index * size_bytes, dtype, 1)))
    return overflows;
}

static void store_reals(const double *total, double divisor, size_t length, ferry_dtype dtype,
                        uint8_t *out) {
    chunk next;
    ferry_dtype working = dtype;
    if (dtype == FERRY_DTYPE_FLOAT64) {
        EACH(next.doubles[index] = total[index] / divisor)
    } else if (dtype == FERRY_DTYPE_UINT64) {
        EACH(next.unsigneds[index] = round_unsigned(total[index] / divisor))
    } else if (is_integer(dtype)) {
        working = FERRY_DTYPE_INT64;
        EACH(next.signeds[index] = round_signed(total[index] / divisor))
    } else {
        working = FERRY_DTYPE_FLOAT32;
        EACH(next.floats[index] = (float)(total[index] / divisor))
    }
    ferry_elements_convert(&next, working, length, 1, dtype, out);
}

// A sum fits if converting it back gives the same number.
static bool store_integers(const void *total, ferry_dtype wide, size_t length, ferry_dtype dtype,
                           uint8_t *out) {
    chunk back;
    ferry_elements_convert(total, wide, length, 1, dtype, out);
    ferry_elements_convert(out, dtype, length, 1, wide, &back);
    return memcmp(&back, total, length * sizeof(int64_t)) == 0;
}

bool ferry_total_store(const ferry_value *total, double divisor, ferry_value *tensor) {
    ferry_dtype dtype = part_of(tensor->dtype);
    size_t count = total->size / sizeof(double);
    bool fits = true;
    for (size_t first = 0; fits && first < count; first += CHUNK_LENGTH) {
        size_t length = FERRY_MIN(count - first, CHUNK_LENGTH);
        const void *place = total->data + first * sizeof(double);
        uint8_t *out = tensor->data + first * ferry_dtype_size(dtype);
        if (is_integer(total->dtype)) {
            fits = store_integers(place, total->dtype, length, dtype, out);
        } else {
            store_reals(place, divisor, length, dtype, out);
            fits = !has_overflowed(place, out, dtype, length);
        }
    }
    return fits;
}

double ferry_tensor_first_real(const ferry_value *tensor) {
    double real = 0;
    add_reals(&real, tensor->data, tensor->dtype, 1, 1);
    return real;
}
