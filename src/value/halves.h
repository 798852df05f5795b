// Floats of 16 bits, to and from float32. Narrowing rounds to the nearest, ties to even.
#ifndef FERRY_VALUE_HALVES_H
#define FERRY_VALUE_HALVES_H

#include <math.h>
#include <stdint.h>

typedef union ferry_float_bits {
    float real;
    uint32_t bits;
} ferry_float_bits;

static inline float ferry_widen_bfloat16(uint16_t half) {
    return (ferry_float_bits){.bits = (uint32_t)half << 16}.real;
}

// It has no branch, and makes no subnormal float, which is slow and which a thread may have been
// set to take for zero. A subnormal half gets a leading one, which is then subtracted.
static inline float ferry_widen_float16(uint16_t half) {
    uint32_t exponent = half & 0x7c00U;
    uint32_t if_subnormal = -(uint32_t)(exponent == 0);
    uint32_t if_not_finite = -(uint32_t)(exponent == 0x7c00);
    uint32_t rebias = 112 + (if_subnormal & 1) + (if_not_finite & 112);
    ferry_float_bits wide = {.bits = ((half & 0x7fffU) << 13) + (rebias << 23)};
    wide.real -= (ferry_float_bits){.bits = if_subnormal & 113U << 23}.real;
    wide.bits |= (half & 0x8000U) << 16;
    return wide.real;
}

static inline uint16_t ferry_narrow_bfloat16(float real) {
    uint32_t bits = (ferry_float_bits){.real = real}.bits;
    return (uint16_t)(isnan(real) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline uint16_t ferry_narrow_float16(float real) {
    uint32_t sign = (ferry_float_bits){.real = real}.bits >> 16 & 0x8000;
    ferry_float_bits wide = {.real = fabsf(real)};
    if (!(wide.real < 0x1p16F)) {
        return (uint16_t)(sign | (isnan(real) ? 0x7e00 : 0x7c00));
    }
    if (wide.real < 0x1p-14F) {
        // Floats near 0.5 are as far apart as subnormal halves, so the sum does the rounding.
        wide.real += 0.5F;
        return (uint16_t)(sign | (wide.bits & 0x7ff));
    }
    return (uint16_t)(sign | (wide.bits - (112U << 23) + 0xfff + (wide.bits >> 13 & 1)) >> 13);
}

#endif
