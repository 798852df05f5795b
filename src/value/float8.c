// Floats of 8 bits. They are only carried, so speed does not count here.
#include "value/number.h"

#include <math.h>

// What the codes that are no finite number are.
typedef enum specials {
    TOP_EXPONENT,  // As in IEEE 754: infinity, and NaN above it.
    TOP_CODE,      // NaN, with either sign.
    NEGATIVE_ZERO, // NaN.
    UNSIGNED,      // The top code is NaN, and there is no sign.
} specials;

static const struct format {
    int fraction_bits;
    int bias;
    specials specials;
} formats[FERRY_DTYPE_COUNT] = {
    [FERRY_DTYPE_FLOAT8_E4M3FN] = {3, 7, TOP_CODE},
    [FERRY_DTYPE_FLOAT8_E4M3FNUZ] = {3, 8, NEGATIVE_ZERO},
    [FERRY_DTYPE_FLOAT8_E5M2] = {2, 15, TOP_EXPONENT},
    [FERRY_DTYPE_FLOAT8_E5M2FNUZ] = {2, 16, NEGATIVE_ZERO},
    [FERRY_DTYPE_FLOAT8_E8M0FNU] = {0, 127, UNSIGNED},
    [FERRY_DTYPE_FLOAT8_E3M4] = {4, 3, TOP_EXPONENT},
    [FERRY_DTYPE_FLOAT8_E4M3] = {3, 7, TOP_EXPONENT},
    [FERRY_DTYPE_FLOAT8_E4M3B11FNUZ] = {3, 11, NEGATIVE_ZERO},
    [FERRY_DTYPE_FLOAT8_E5M3FNU] = {3, 15, UNSIGNED},
};

// The first code after those of the finite numbers that are not negative.
static int end_of(const struct format *format) {
    static const int ends[] = {[TOP_CODE] = 0x7f, [NEGATIVE_ZERO] = 0x80, [UNSIGNED] = 0xff};
    return format->specials == TOP_EXPONENT ? 0x80 - (1 << format->fraction_bits)
                                            : ends[format->specials];
}

// What `code` would be if the finite numbers went on. Without a fraction there are no subnormals.
static double magnitude_of(const struct format *format, int code) {
    int bits = format->fraction_bits;
    int exponent = code >> bits;
    bool is_subnormal = exponent == 0 && bits > 0;
    int fraction = code - (exponent << bits) + (is_subnormal ? 0 : 1 << bits);
    return ldexp(fraction, exponent + is_subnormal - format->bias - bits);
}

double ferry_float8_widen(ferry_dtype dtype, uint8_t element) {
    const struct format *format = &formats[dtype];
    int end = end_of(format);
    int code = format->specials == UNSIGNED || element == end ? element : element & 0x7f;
    double special = format->specials == TOP_EXPONENT && code == end ? INFINITY : NAN;
    double magnitude = code < end ? magnitude_of(format, code) : special;
    return code == element ? magnitude : -magnitude;
}

bool ferry_float8_narrow(ferry_dtype dtype, double real, uint8_t *out_element) {
    const struct format *format = &formats[dtype];
    int end = end_of(format);
    bool has_infinity = format->specials == TOP_EXPONENT;
    if (isnan(real)) {
        *out_element = (uint8_t)(has_infinity ? 0x7f : end);
        return true;
    }
    int code = 0;
    for (; code < end; code++) {
        double middle = (magnitude_of(format, code) + magnitude_of(format, code + 1)) / 2;
        if (fabs(real) < middle || (fabs(real) == middle && code % 2 == 0)) {
            break;
        }
    }
    bool has_sign = format->specials != UNSIGNED && (format->specials != NEGATIVE_ZERO || code > 0);
    *out_element = (uint8_t)(code | (has_sign && signbit(real) ? 0x80 : 0));
    if (format->specials == UNSIGNED && (real < 0 || (real == 0 && format->fraction_bits == 0))) {
        return false;
    }
    return code < end || (has_infinity && isinf(real));
}
