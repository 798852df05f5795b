// Arithmetic on lengths that are known only at run time: those of axes, and the elements of shapes.
#ifndef FERRY_COMPUTE_ENGINE_ONNX_LENGTH_H
#define FERRY_COMPUTE_ENGINE_ONNX_LENGTH_H

#include "base/table.h"

#include <stdatomic.h>

// How a length depends on the number of rows in the batch. These add up in a product.
enum {
    FERRY_LENGTH_FREE,
    FERRY_LENGTH_PER_ROW, // In proportion.
    FERRY_LENGTH_OTHER,
};

// The product of `factor`, of unknown positive numbers, and perhaps of the number of rows. Each
// unknown is a random odd number and `symbol` is their product modulo 2^64, where they can be
// divided out again.
typedef struct ferry_length {
    int64_t factor;
    uint64_t symbol;
    int rows;
} ferry_length;

static inline ferry_length length_of(int64_t number) {
    return (ferry_length){number, 1, FERRY_LENGTH_FREE};
}

static inline ferry_length length_unknown(bool depends_on_rows) {
    static atomic_uint_fast64_t count;
    return (ferry_length){1, ferry_hash_word(ferry_hash_word(1, ++count), 1) | 1,
                          depends_on_rows ? FERRY_LENGTH_OTHER : FERRY_LENGTH_FREE};
}

// The unknowns that stand for padded lengths are numbered.
#define FERRY_LENGTH_FIRST_PADDED UINT64_C(0x9e3779b97f4a7c15)

static inline ferry_length length_padded(uint16_t number) {
    return (ferry_length){1, FERRY_LENGTH_FIRST_PADDED + 2 * (uint64_t)number, FERRY_LENGTH_FREE};
}

// -1 unless it is just one of those.
static inline int length_padded_number(ferry_length length) {
    uint64_t number = (length.symbol - FERRY_LENGTH_FIRST_PADDED) / 2;
    return length.factor == 1 && !length.rows && number <= UINT16_MAX ? (int)number : -1;
}

static inline bool length_is_padded(ferry_length length) {
    return length_padded_number(length) >= 0;
}

static inline bool length_is_fixed(ferry_length length) {
    return length.symbol == 1 && !length.rows;
}

static inline bool length_equal(ferry_length left, ferry_length right) {
    return left.factor == right.factor && left.symbol == right.symbol && left.rows == right.rows;
}

static inline bool length_is(ferry_length length, int64_t number) {
    return length_equal(length, length_of(number));
}

static inline ferry_length length_add(ferry_length left, ferry_length right) {
    bool is_known = left.symbol == right.symbol && left.rows == right.rows &&
                    !__builtin_add_overflow(left.factor, right.factor, &left.factor);
    return is_known ? left : length_unknown(left.rows || right.rows);
}

static inline ferry_length length_multiply(ferry_length left, ferry_length right) {
    ferry_length product = {.symbol = left.symbol * right.symbol, .rows = left.rows + right.rows};
    bool is_known = product.rows < FERRY_LENGTH_OTHER &&
                    !__builtin_mul_overflow(left.factor, right.factor, &product.factor);
    return is_known ? product : length_unknown(product.rows);
}

// For a division that leaves no remainder.
static inline ferry_length length_divide(ferry_length left, ferry_length right) {
    bool depends_on_rows = left.rows != right.rows || left.rows == FERRY_LENGTH_OTHER;
    if (right.factor <= 0 || left.factor % right.factor != 0 || right.rows > left.rows ||
        left.rows == FERRY_LENGTH_OTHER) {
        return length_unknown(depends_on_rows);
    }
    // Newton's method, which doubles the number of right bits from three.
    uint64_t inverse = right.symbol;
    for (int step = 0; step < 5; step++) {
        inverse *= 2 - right.symbol * inverse;
    }
    return (ferry_length){left.factor / right.factor, left.symbol * inverse,
                          left.rows - right.rows};
}

static inline ferry_length length_product(const ferry_length *lengths, int first, int end) {
    ferry_length product = length_of(1);
    for (int index = first; index < end; index++) {
        product = length_multiply(product, lengths[index]);
    }
    return product;
}

#endif
