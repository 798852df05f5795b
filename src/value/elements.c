// Elements are loaded a chunk at a time into one of a few working types, so that there is one
// loop for each dtype and one for each op, instead of one for each pair.
#include "value/elements.h"

#include "base/common.h"
#include "value/halves.h"

#include <complex.h>
#include <math.h>

#define CHUNK_LENGTH 256

typedef union chunk {
    int64_t signeds[CHUNK_LENGTH];
    uint64_t unsigneds[CHUNK_LENGTH];
    float floats[2 * CHUNK_LENGTH];
    double doubles[2 * CHUNK_LENGTH];
    float complex float_pairs[CHUNK_LENGTH];
    double complex double_pairs[CHUNK_LENGTH];
} chunk;

#define INTEGER_DTYPES(X)                                                                          \
    X(INT8, int8_t)                                                                                \
    X(INT16, int16_t)                                                                              \
    X(INT32, int32_t)                                                                              \
    X(INT64, int64_t)                                                                              \
    X(UINT8, uint8_t)                                                                              \
    X(UINT16, uint16_t)                                                                            \
    X(UINT32, uint32_t)                                                                            \
    X(UINT64, uint64_t)

// Runs a statement for each `index` below `length`.
#define EACH(statement)                                                                            \
    for (size_t index = 0; index < length; index++) {                                              \
        statement;                                                                                 \
    }

ferry_dtype ferry_reduced_dtype(ferry_dtype dtype, ferry_reduction op) {
    if (op == FERRY_REDUCE_MEAN && dtype <= FERRY_DTYPE_UINT64) {
        return FERRY_DTYPE_FLOAT64;
    }
    return op == FERRY_REDUCE_SUM && dtype == FERRY_DTYPE_BOOL ? FERRY_DTYPE_INT64 : dtype;
}

static ferry_dtype working_dtype(ferry_dtype dtype) {
    if (dtype < FERRY_DTYPE_UINT64) {
        return FERRY_DTYPE_INT64;
    }
    return dtype == FERRY_DTYPE_FLOAT16 || dtype == FERRY_DTYPE_BFLOAT16 ? FERRY_DTYPE_FLOAT32
                                                                         : dtype;
}

// A borrowed tensor need not be aligned.
#define LOAD(type, target, convert)                                                                \
    EACH(type element; memcpy(&element, bytes + index * sizeof element, sizeof element);           \
         (target)[index] = convert(element))

static void load(const uint8_t *bytes, ferry_dtype dtype, size_t length, ferry_dtype working,
                 chunk *out) {
    if (dtype == working) {
        memcpy(out, bytes, length * ferry_dtype_size(dtype));
        return;
    }
    switch (dtype) {
#define LOAD_INTEGER(id, type)                                                                     \
    case FERRY_DTYPE_##id:                                                                         \
        LOAD(type, out->signeds, (int64_t))                                                        \
        break;
        INTEGER_DTYPES(LOAD_INTEGER) // NOLINT(bugprone-signed-char-misuse): these are numbers.
#undef LOAD_INTEGER
    case FERRY_DTYPE_FLOAT16:
        LOAD(uint16_t, out->floats, ferry_widen_float16)
        return;
    case FERRY_DTYPE_BFLOAT16:
        LOAD(uint16_t, out->floats, ferry_widen_bfloat16)
        return;
    default:
        EACH(out->signeds[index] = bytes[index] != 0)
    }
    if (working == FERRY_DTYPE_FLOAT64 && dtype == FERRY_DTYPE_UINT64) {
        EACH(out->doubles[index] = (double)out->unsigneds[index])
    } else if (working == FERRY_DTYPE_FLOAT64) {
        EACH(out->doubles[index] = (double)out->signeds[index])
    }
}

static void store(const chunk *from, size_t length, ferry_dtype dtype, void *out) {
    switch (dtype) {
#define STORE_INTEGER(id, type)                                                                    \
    case FERRY_DTYPE_##id:                                                                         \
        EACH(((type *)out)[index] = (type)from->unsigneds[index])                                  \
        break;
        INTEGER_DTYPES(STORE_INTEGER)
#undef STORE_INTEGER
    case FERRY_DTYPE_BOOL:
        EACH(((uint8_t *)out)[index] = from->unsigneds[index] != 0)
        break;
    case FERRY_DTYPE_FLOAT16:
        EACH(((uint16_t *)out)[index] = ferry_narrow_float16(from->floats[index]))
        break;
    case FERRY_DTYPE_BFLOAT16:
        EACH(((uint16_t *)out)[index] = ferry_narrow_bfloat16(from->floats[index]))
        break;
    default:
        memcpy(out, from, length * ferry_dtype_size(dtype));
    }
}

#define ACCUMULATE(field)                                                                          \
    if (op == FERRY_REDUCE_PROD) {                                                                 \
        EACH(total->field[index] *= next->field[index])                                            \
    } else {                                                                                       \
        EACH(total->field[index] += next->field[index])                                            \
    }

// A NaN replaces the result, and then stays, since every comparison with it is false.
#define KEEP_IF(field, beyond, is_nan)                                                             \
    EACH(total->field[index] =                                                                     \
             next->field[index] beyond total->field[index] || is_nan(next->field[index])           \
                 ? next->field[index]                                                              \
                 : total->field[index])

#define SELECT(field, is_nan)                                                                      \
    if (op == FERRY_REDUCE_MIN) {                                                                  \
        KEEP_IF(field, <, is_nan)                                                                  \
    } else {                                                                                       \
        KEEP_IF(field, >, is_nan)                                                                  \
    }

#define NEVER(number) false

static void select_from(chunk *restrict total, const chunk *restrict next, size_t length,
                        ferry_dtype working, ferry_reduction op) {
    if (working == FERRY_DTYPE_INT64) {
        SELECT(signeds, NEVER)
    } else if (working == FERRY_DTYPE_UINT64) {
        SELECT(unsigneds, NEVER)
    } else if (working == FERRY_DTYPE_FLOAT32) {
        SELECT(floats, isnan)
    } else {
        SELECT(doubles, isnan)
    }
}

static void accumulate(chunk *restrict total, const chunk *restrict next, size_t length,
                       ferry_dtype working, ferry_reduction op) {
    if (working <= FERRY_DTYPE_UINT64) {
        ACCUMULATE(unsigneds) // They wrap, and give the same bits as signed ones.
    } else if (working == FERRY_DTYPE_FLOAT32) {
        ACCUMULATE(floats)
    } else if (working == FERRY_DTYPE_FLOAT64) {
        ACCUMULATE(doubles)
    } else if (working == FERRY_DTYPE_COMPLEX64) {
        ACCUMULATE(float_pairs)
    } else {
        ACCUMULATE(double_pairs)
    }
}

static void divide(chunk *total, size_t length, ferry_dtype working, size_t divisor) {
    length *= working >= FERRY_DTYPE_COMPLEX64 ? 2 : 1;
    if (working == FERRY_DTYPE_FLOAT32 || working == FERRY_DTYPE_COMPLEX64) {
        EACH(total->floats[index] /= (float)divisor)
    } else {
        EACH(total->doubles[index] /= (double)divisor)
    }
}

static void combine(const void *const *inputs, size_t count, ferry_dtype dtype, size_t length,
                    ferry_reduction op, size_t divisor, ferry_dtype out_dtype, uint8_t *out) {
    ferry_dtype working = working_dtype(out_dtype);
    chunk total;
    chunk next;
    for (size_t first = 0; first < length; first += CHUNK_LENGTH) {
        size_t taken = FERRY_MIN(length - first, CHUNK_LENGTH);
        size_t offset = first * ferry_dtype_size(dtype);
        load((const uint8_t *)inputs[0] + offset, dtype, taken, working, &total);
        for (size_t input = 1; input < count; input++) {
            load((const uint8_t *)inputs[input] + offset, dtype, taken, working, &next);
            bool selects = op == FERRY_REDUCE_MIN || op == FERRY_REDUCE_MAX;
            (selects ? select_from : accumulate)(&total, &next, taken, working, op);
        }
        if (divisor != 1) {
            divide(&total, taken, working, divisor);
        }
        store(&total, taken, out_dtype, out + first * ferry_dtype_size(out_dtype));
    }
}

void ferry_elements_reduce(const void *const *inputs, size_t count, ferry_dtype dtype,
                           size_t length, ferry_reduction op, void *out_elements) {
    combine(inputs, count, dtype, length, op, op == FERRY_REDUCE_MEAN ? count : 1,
            ferry_reduced_dtype(dtype, op), out_elements);
}

void ferry_elements_convert(const void *elements, ferry_dtype dtype, size_t length, size_t divisor,
                            ferry_dtype out_dtype, void *out_elements) {
    if (dtype != out_dtype || divisor != 1) {
        combine(&elements, 1, dtype, length, FERRY_REDUCE_SUM, divisor, out_dtype, out_elements);
    } else if (elements != out_elements && length > 0) {
        memcpy(out_elements, elements, length * ferry_dtype_size(dtype));
    }
}
