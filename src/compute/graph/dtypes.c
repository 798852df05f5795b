// NumPy 2's promotion of dtypes, in which plain numbers are weak.
#include "compute/graph/op.h"
#include "value/number.h"

#include <math.h>

ferry_dtype ferry_dtype_of(const ferry_value *value) {
    switch (value->kind) {
    case FERRY_KIND_BOOL:
        return FERRY_DTYPE_BOOL;
    case FERRY_KIND_INT:
        return FERRY_DTYPE_INT64;
    case FERRY_KIND_FLOAT:
        return FERRY_DTYPE_FLOAT64;
    default:
        return ferry_tensor_dtype(value);
    }
}

// 0 for bool, 1 for ints and 2 for floats.
static int category_of(ferry_dtype dtype) {
    return (dtype != FERRY_DTYPE_BOOL) + ferry_dtype_is_float(dtype);
}

// The narrowest of float16, float32 and float64 with at least `size_bytes`, or else the last.
static ferry_dtype float_of_size(size_t size_bytes) {
    return size_bytes <= 2   ? FERRY_DTYPE_FLOAT16
           : size_bytes <= 4 ? FERRY_DTYPE_FLOAT32
                             : FERRY_DTYPE_FLOAT64;
}

// A set of dtypes, by what it takes to hold them all. Promoting them pair by pair would depend on
// their order: int8 and uint8 fit in float16, but the int16 that holds both does not.
typedef struct needs {
    unsigned dtypes; // A bit for each.
    size_t signed_bytes;
    size_t unsigned_bytes;
    size_t float_bytes;
} needs;

static void needs_add(needs *self, ferry_dtype dtype) {
    self->dtypes |= 1U << dtype;
    if (dtype != FERRY_DTYPE_BOOL) {
        size_t *widest = ferry_dtype_is_float(dtype)    ? &self->float_bytes
                         : ferry_dtype_is_signed(dtype) ? &self->signed_bytes
                                                        : &self->unsigned_bytes;
        *widest = FERRY_MAX(*widest, ferry_dtype_size(dtype));
    }
}

static ferry_dtype promote(const needs *self) {
    size_t int_bytes = FERRY_MAX(self->signed_bytes, self->unsigned_bytes);
    if (self->float_bytes > 0) {
        ferry_dtype dtype = float_of_size(FERRY_MAX(self->float_bytes, 2 * int_bytes));
        if (dtype != FERRY_DTYPE_FLOAT16 || !(self->dtypes >> FERRY_DTYPE_BFLOAT16 & 1)) {
            return dtype;
        }
        return self->dtypes >> FERRY_DTYPE_FLOAT16 & 1 ? FERRY_DTYPE_FLOAT32 : FERRY_DTYPE_BFLOAT16;
    }
    if (int_bytes == 0) {
        return FERRY_DTYPE_BOOL;
    }
    if (self->signed_bytes == 0) {
        return (ferry_dtype)(FERRY_DTYPE_UINT8 + __builtin_ctzl(int_bytes));
    }
    int_bytes = FERRY_MAX(self->signed_bytes, 2 * self->unsigned_bytes);
    return int_bytes > 8 ? FERRY_DTYPE_FLOAT64
                         : (ferry_dtype)(FERRY_DTYPE_INT8 + __builtin_ctzl(int_bytes));
}

static char role_of(const ferry_op_use *use, size_t index) {
    const char *roles = use->op->roles;
    return roles[roles[1] == '+' ? 0 : index];
}

// Returns whether the number fits. A float dtype overflows to infinity, so all do.
static bool store(const ferry_value *number, ferry_dtype dtype, void *out_element) {
    ferry_value plain = {.kind = number->kind, .integer = number->integer};
    if (dtype == FERRY_DTYPE_BOOL) {
        plain.integer = plain.kind == FERRY_KIND_FLOAT ? plain.real != 0 : plain.integer != 0;
        plain.kind = FERRY_KIND_BOOL;
    } else if (plain.kind == FERRY_KIND_BOOL) {
        plain.kind = FERRY_KIND_INT;
    }
    bool does_fit = ferry_number_store(&plain, dtype, out_element);
    if (does_fit || !ferry_dtype_is_float(dtype)) {
        return does_fit;
    }
    bool is_negative = plain.kind == FERRY_KIND_FLOAT ? plain.real < 0 : plain.integer < 0;
    plain.kind = FERRY_KIND_FLOAT;
    plain.real = is_negative ? -INFINITY : INFINITY;
    return ferry_number_store(&plain, dtype, out_element);
}

// The first operand that is an int which its dtype cannot hold, or NULL.
static const ferry_value *find_misfit(const ferry_op_use *use) {
    uint8_t element[FERRY_MAX_ELEMENT_BYTES];
    for (size_t index = 0; index < use->count; index++) {
        const ferry_value *operand = use->operands[index];
        if (operand->kind == FERRY_KIND_INT &&
            !store(operand, ferry_use_dtype(use, index), element)) {
            return operand;
        }
    }
    return NULL;
}

static ferry_status refuse_dtype(const ferry_op_use *use, ferry_dtype dtype) {
    return ferry_fail(use->error, FERRY_UNIMPLEMENTED, "%s: the engine has no kernel for %s",
                      use->op->name, ferry_dtype_name(dtype));
}

static ferry_status apply_typing(ferry_op_use *use, needs *values) {
    ferry_dtype dtype = use->dtype;
    bool is_bool = dtype == FERRY_DTYPE_BOOL;
    bool is_float = ferry_dtype_is_float(dtype);
    switch (use->op->typing) {
    case FERRY_TYPING_SAME:
        break;
    case FERRY_TYPING_NO_BOOL:
        return is_bool ? ferry_use_fail(use, "not defined for bool; use a logical op, or astype")
                       : FERRY_OK;
    case FERRY_TYPING_NO_FLOAT:
        return is_float ? ferry_use_fail(use, "not defined for %s", ferry_dtype_name(dtype))
                        : FERRY_OK;
    case FERRY_TYPING_COMPARE:
        if (find_misfit(use)) {
            needs_add(values, FERRY_DTYPE_INT64);
            use->dtype = promote(values);
        }
        use->has_mixed_signs = values->float_bytes == 0 && use->dtype == FERRY_DTYPE_FLOAT64;
        break;
    case FERRY_TYPING_NUMBER:
        use->dtype = is_bool ? FERRY_DTYPE_INT8 : dtype;
        break;
    case FERRY_TYPING_FLOAT:
        use->dtype = is_float ? dtype : float_of_size(2 * ferry_dtype_size(dtype));
        break;
    case FERRY_TYPING_QUOTIENT:
        use->dtype = is_float ? dtype : FERRY_DTYPE_FLOAT64;
        break;
    case FERRY_TYPING_SUM:
        use->dtype = is_float                         ? dtype
                     : ferry_dtype_is_unsigned(dtype) ? FERRY_DTYPE_UINT64
                                                      : FERRY_DTYPE_INT64;
        break;
    case FERRY_TYPING_FIRST:
        use->dtype =
            ferry_use_has(use, FERRY_KEYWORD_DTYPE) ? dtype : ferry_dtype_of(use->operands[0]);
        break;
    case FERRY_TYPING_TRUTH:
        use->dtype = FERRY_DTYPE_BOOL;
        break;
    }
    return FERRY_OK;
}

// A number counts only if it is of a higher category than every tensor.
static needs gather_values(const ferry_op_use *use) {
    needs values = {0};
    ferry_dtype weak = FERRY_DTYPE_BOOL;
    int category = 0;
    for (size_t index = 0; index < use->count; index++) {
        ferry_dtype dtype = ferry_dtype_of(use->operands[index]);
        if (role_of(use, index) != 'V') {
            continue;
        }
        if (ferry_is_plain_number(use->operands[index])) {
            weak = FERRY_MAX(weak, dtype);
        } else {
            needs_add(&values, dtype);
            category = FERRY_MAX(category, category_of(dtype));
        }
    }
    if (category_of(weak) > category) {
        needs_add(&values, weak);
    }
    return values;
}

ferry_status ferry_use_check_dtypes(ferry_op_use *use) {
    for (size_t index = 0; index < use->count; index++) {
        ferry_dtype dtype = ferry_dtype_of(use->operands[index]);
        if (dtype >= FERRY_DTYPE_COMPLEX64) {
            return refuse_dtype(use, dtype);
        }
        if (role_of(use, index) == 'I' && category_of(dtype) != 1) {
            return ferry_use_fail(use, "indices must be ints, not %s", ferry_dtype_name(dtype));
        }
    }
    needs values = gather_values(use);
    use->dtype = ferry_use_has(use, FERRY_KEYWORD_DTYPE) ? use->attributes.dtype : promote(&values);
    if (use->dtype >= FERRY_DTYPE_COMPLEX64) {
        return refuse_dtype(use, use->dtype);
    }
    ferry_status status = apply_typing(use, &values);
    use->result_dtype = use->dtype;
    const ferry_value *misfit = status == FERRY_OK ? find_misfit(use) : NULL;
    return misfit ? ferry_use_fail(use, "the int %" PRId64 " is out of bounds for %s",
                                   misfit->integer, ferry_dtype_name(use->dtype))
                  : status;
}

ferry_dtype ferry_use_dtype(const ferry_op_use *use, size_t index) {
    ferry_dtype own = ferry_dtype_of(use->operands[index]);
    switch (role_of(use, index)) {
    case 'C':
        return FERRY_DTYPE_BOOL;
    case 'I':
        return FERRY_DTYPE_INT64;
    case 'S':
        return own;
    default:
        return !use->has_mixed_signs       ? use->dtype
               : own == FERRY_DTYPE_UINT64 ? own
                                           : FERRY_DTYPE_INT64;
    }
}

ferry_dtype ferry_use_store_number(const ferry_op_use *use, size_t index, void *out_element) {
    const ferry_value *number = use->operands[index];
    ferry_dtype dtype = ferry_use_dtype(use, index);
    if (!store(number, dtype, out_element)) { // A float for an int dtype, left to a cast.
        dtype = FERRY_DTYPE_FLOAT64;
        store(number, dtype, out_element);
    }
    return dtype;
}
