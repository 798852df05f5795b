#include "value/number.h"

#include "value/halves.h"

#include <math.h>

ferry_value *ferry_wide_int_create(ferry_wide_int number) {
    const uint64_t *words = number.magnitude;
    if (!(words[1] | words[2] | words[3]) && words[0] <= (uint64_t)INT64_MAX + number.is_negative) {
        return ferry_int_create((int64_t)(number.is_negative ? -words[0] : words[0]));
    }
    uint8_t data[FERRY_WIDE_INT_BYTES];
    memcpy(data, words, sizeof number.magnitude);
    data[sizeof number.magnitude] = number.is_negative;
    ferry_value model = {.kind = FERRY_KIND_WIDE_INT, .size = sizeof data, .data = NULL};
    return ferry_leaf_create(model, NULL, data);
}

static ferry_wide_int wide_int_of(const uint8_t *data) {
    ferry_wide_int number;
    memcpy(number.magnitude, data, sizeof number.magnitude);
    number.is_negative = data[sizeof number.magnitude] != 0;
    return number;
}

ferry_value *ferry_wide_int_parse(const uint8_t *data) {
    return ferry_wide_int_create(wide_int_of(data));
}

ferry_wide_int ferry_wide_int_get(const ferry_value *value) {
    if (ferry_value_kind(value) == FERRY_KIND_WIDE_INT) {
        return wide_int_of(value->data);
    }
    int64_t integer = ferry_int_get(value);
    return (ferry_wide_int){{integer < 0 ? -(uint64_t)integer : (uint64_t)integer}, integer < 0};
}

// Rounded once: the highest two words that are in use, with the lowest bit set if any below is.
static double real_of_wide(const ferry_wide_int *number) {
    const uint64_t *words = number->magnitude;
    int low = words[3] ? 2 : words[2] != 0;
    bool has_more = (low > 0 && words[0]) || (low > 1 && words[1]);
    unsigned __int128 top = (unsigned __int128)words[low + 1] << 64 | words[low] | has_more;
    return ldexp(number->is_negative ? -(double)top : (double)top, 64 * low);
}

static bool store_wide_int(const ferry_value *number, ferry_dtype dtype, void *out_element) {
    ferry_wide_int wide = ferry_wide_int_get(number);
    if (dtype > FERRY_DTYPE_UINT64) {
        ferry_value real = {.kind = FERRY_KIND_FLOAT, .real = real_of_wide(&wide)};
        return ferry_number_store(&real, dtype, out_element);
    }
    const uint64_t *words = wide.magnitude;
    memcpy(out_element, words, ferry_dtype_size(dtype));
    return dtype == FERRY_DTYPE_UINT64 && !wide.is_negative && !(words[1] | words[2] | words[3]);
}

static bool store_integer(const ferry_value *number, size_t size_bytes, bool is_signed, void *out) {
    __int128 integer = number->integer;
    if (number->kind == FERRY_KIND_FLOAT) {
        if (!(number->real > -0x1p64 && number->real < 0x1p64)) {
            return false;
        }
        integer = (__int128)number->real;
        if ((double)integer != number->real) {
            return false;
        }
    }
    __int128 limit = (__int128)1 << (8 * size_bytes - is_signed);
    memcpy(out, &integer, size_bytes);
    return integer < limit && integer >= (is_signed ? -limit : 0);
}

// Rounds to a 16-bit float with `fraction_bits`, ties to even.
static bool store_half(double real, int fraction_bits, void *out) {
    uint64_t bits;
    memcpy(&bits, &real, sizeof bits);
    uint64_t infinity = 0x7fffU >> fraction_bits << fraction_bits;
    uint64_t magnitude = infinity | (isnan(real) ? 1U << (fraction_bits - 1) : 0);
    if (isfinite(real)) {
        int exponent = (int)(bits >> 52 & 0x7ff) - 1023 + (0x3fff >> fraction_bits);
        int shift = FERRY_MIN(52 - fraction_bits + FERRY_MAX(1 - exponent, 0), 63);
        uint64_t fraction = (bits & ((UINT64_C(1) << 52) - 1)) | UINT64_C(1) << 52;
        fraction += (UINT64_C(1) << (shift - 1)) - 1 + (fraction >> shift & 1);
        // The fraction's leading one, and a carry from rounding, add to the exponent.
        magnitude = ((uint64_t)FERRY_MAX(exponent - 1, 0) << fraction_bits) + (fraction >> shift);
    }
    memcpy(out, &(uint16_t){(uint16_t)(bits >> 63 << 15 | magnitude)}, sizeof(uint16_t));
    return magnitude < infinity || !isfinite(real);
}

bool ferry_number_store(const ferry_value *number, ferry_dtype dtype, void *out_element) {
    if ((number->kind == FERRY_KIND_BOOL) != (dtype == FERRY_DTYPE_BOOL) ||
        ferry_is_text_dtype(dtype)) {
        return false;
    }
    if (number->kind == FERRY_KIND_WIDE_INT) {
        return store_wide_int(number, dtype, out_element);
    }
    if (ferry_is_float8(dtype)) {
        return ferry_float8_narrow(dtype, ferry_real_of(number), out_element);
    }
    size_t size_bytes = ferry_dtype_size(dtype);
    double real = ferry_real_of(number);
    switch (dtype) {
    case FERRY_DTYPE_FLOAT16:
        return store_half(real, 10, out_element);
    case FERRY_DTYPE_BFLOAT16:
        return store_half(real, 7, out_element);
    case FERRY_DTYPE_FLOAT32:
    case FERRY_DTYPE_COMPLEX64:
        memcpy(out_element, (float[2]){(float)real}, size_bytes);
        return isfinite((float)real) || !isfinite(real);
    case FERRY_DTYPE_FLOAT64:
    case FERRY_DTYPE_COMPLEX128:
        memcpy(out_element, (double[2]){real}, size_bytes);
        return true;
    default:
        return store_integer(number, size_bytes,
                             dtype >= FERRY_DTYPE_INT8 && dtype <= FERRY_DTYPE_INT64, out_element);
    }
}

// A borrowed tensor need not be aligned.
#define READ(type, expression)                                                                     \
    for (size_t index = 0; index < count; index++) {                                               \
        type element;                                                                              \
        memcpy(&element, data + (first + index) * sizeof element, sizeof element);                 \
        out_reals[index] = (double)(expression);                                                   \
    }                                                                                              \
    break

void ferry_reals_read(const ferry_value *tensor, size_t first, size_t count, double *out_reals) {
    const unsigned char *data = tensor->data;
    switch (tensor->dtype) {
    case FERRY_DTYPE_BOOL:
        READ(uint8_t, element != 0);
    case FERRY_DTYPE_INT8:
        READ(int8_t, element);
    case FERRY_DTYPE_INT16:
        READ(int16_t, element);
    case FERRY_DTYPE_INT32:
        READ(int32_t, element);
    case FERRY_DTYPE_INT64:
        READ(int64_t, element);
    case FERRY_DTYPE_UINT8:
        READ(uint8_t, element);
    case FERRY_DTYPE_UINT16:
        READ(uint16_t, element);
    case FERRY_DTYPE_UINT32:
        READ(uint32_t, element);
    case FERRY_DTYPE_UINT64:
        READ(uint64_t, element);
    case FERRY_DTYPE_FLOAT16:
        READ(uint16_t, ferry_widen_float16(element));
    case FERRY_DTYPE_BFLOAT16:
        READ(uint16_t, ferry_widen_bfloat16(element));
    case FERRY_DTYPE_FLOAT32:
        READ(float, element);
    case FERRY_DTYPE_FLOAT64:
        READ(double, element);
    default:
        READ(uint8_t,
             ferry_is_float8(tensor->dtype) ? ferry_float8_widen(tensor->dtype, element) : NAN);
    }
}
