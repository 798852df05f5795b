// Ops that broadcast their operands and work element by element.
#include "compute/graph/emit.h"

static ferry_status check_broadcast(ferry_op_use *use) {
    for (size_t index = 0; index < use->count; index++) {
        ferry_ints shape = ferry_shape_of(use->operands[index]);
        if (ferry_shape_broadcast(&use->result_shape, &shape)) {
            continue;
        }
        return use->count == 2
                   ? ferry_use_fail(use, "cannot broadcast %s with %s", FERRY_OPERAND_TEXT(use, 0),
                                    FERRY_OPERAND_TEXT(use, 1))
                   : ferry_use_fail(use, "cannot broadcast %s, %s and %s with each other",
                                    FERRY_OPERAND_TEXT(use, 0), FERRY_OPERAND_TEXT(use, 1),
                                    FERRY_OPERAND_TEXT(use, 2));
    }
    return FERRY_OK;
}

static ferry_status check_test(ferry_op_use *use) {
    use->result_dtype = FERRY_DTYPE_BOOL;
    return check_broadcast(use);
}

static ferry_wire lower_same(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    return in[0];
}

static ferry_wire lower_direct(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    return emit_node(onnx, use->op->type, use->count, in);
}

static ferry_wire lower_wide(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire x = emit_widen(onnx, in[0]);
    return use->count == 1 ? NODE(use->op->type, x)
                           : NODE(use->op->type, x, emit_widen(onnx, in[1]));
}

// Arithmetic.

static ferry_wire lower_square(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire x = emit_widen(onnx, in[0]);
    return NODE("Mul", x, x);
}

static bool has_sign(ferry_dtype dtype) {
    return ferry_dtype_is_signed(dtype) || ferry_dtype_is_float(dtype);
}

static ferry_wire lower_abs(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire x = emit_widen(onnx, in[0]);
    if (ferry_dtype_is_signed(use->dtype)) { // Abs need not wrap at the lowest int.
        return NODE("Max", x, NODE("Sub", emit_scalar(onnx, x.dtype, 0), x));
    }
    return has_sign(use->dtype) ? NODE("Abs", x) : x;
}

static ferry_wire lower_sign(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    return has_sign(use->dtype) ? lower_wide(onnx, use, in)
                                : emit_cast(onnx, in[0], FERRY_DTYPE_BOOL);
}

static ferry_wire lower_round(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    return ferry_dtype_is_float(use->dtype) ? lower_wide(onnx, use, in) : in[0];
}

static ferry_wire lower_extreme(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire x = emit_widen_ordered(onnx, in[0]);
    ferry_wire y = emit_widen_ordered(onnx, in[1]);
    return emit_flip(onnx, NODE(use->op->type, x, y), use->dtype);
}

static ferry_wire lower_relu(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    if (!has_sign(use->dtype)) {
        return in[0];
    }
    ferry_wire x = emit_widen(onnx, in[0]);
    return ferry_dtype_is_float(x.dtype) ? NODE("Relu", x)
                                         : NODE("Max", x, emit_scalar(onnx, x.dtype, 0));
}

// ONNX Runtime's own Sigmoid is 0 from about -18 down, which would make its logarithm infinite.
static ferry_wire lower_sigmoid(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire x = emit_widen(onnx, in[0]);
    ferry_wire one = emit_scalar(onnx, x.dtype, 1);
    return NODE("Div", one, NODE("Add", one, NODE("Exp", NODE("Neg", x))));
}

// Division that rounds down. ONNX's rounds toward zero, which is one too high where the remainder
// has another sign than the divisor.

static ferry_wire is_rounded_up(ferry_onnx *onnx, ferry_wire remainder, ferry_wire divisor) {
    ferry_wire zero = emit_scalar(onnx, divisor.dtype, 0);
    ferry_wire signs_differ =
        NODE("Xor", TEST("Less", remainder, zero), TEST("Less", divisor, zero));
    return NODE("And", signs_differ, NODE("Not", TEST("Equal", remainder, zero)));
}

static ferry_wire truncated_remainder(ferry_onnx *onnx, ferry_wire x, ferry_wire y) {
    ferry_wire remainder = NODE("Mod", x, y);
    ferry_onnx_set(onnx, "fmod", 1);
    return remainder;
}

// A divisor of -1 becomes 1, since the lowest int over -1 would fail the run.
static ferry_wire harmless_divisor(ferry_onnx *onnx, ferry_wire y) {
    ferry_wire is_minus_one = TEST("Equal", y, emit_scalar(onnx, y.dtype, -1));
    return emit_where(onnx, is_minus_one, emit_scalar(onnx, y.dtype, 1), y);
}

static ferry_wire lower_remainder(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    if (use->dtype == FERRY_DTYPE_UINT64) {
        return NODE("Mod", in[0], in[1]);
    }
    ferry_wire x = emit_widen(onnx, in[0]);
    ferry_wire y = emit_widen(onnx, in[1]);
    if (!ferry_dtype_is_float(x.dtype)) {
        return NODE("Mod", x, harmless_divisor(onnx, y));
    }
    ferry_wire remainder = truncated_remainder(onnx, x, y);
    return emit_where(onnx, is_rounded_up(onnx, remainder, y), NODE("Add", remainder, y),
                      remainder);
}

static ferry_wire floor_divide_ints(ferry_onnx *onnx, ferry_wire x, ferry_wire y) {
    ferry_wire divisor = harmless_divisor(onnx, y);
    ferry_wire quotient = NODE("Div", x, divisor);
    ferry_wire remainder = NODE("Sub", x, NODE("Mul", quotient, divisor));
    ferry_wire excess = emit_cast(onnx, is_rounded_up(onnx, remainder, y), x.dtype);
    return emit_where(onnx, TEST("Equal", divisor, y), NODE("Sub", quotient, excess),
                      NODE("Mul", x, y));
}

// By way of the exact remainder: 1 / 0.1 rounds to 10, yet 0.1 goes into 1 only nine times.
static ferry_wire floor_divide_floats(ferry_onnx *onnx, ferry_wire x, ferry_wire y) {
    ferry_wire remainder = truncated_remainder(onnx, x, y);
    ferry_wire excess = emit_cast(onnx, is_rounded_up(onnx, remainder, y), x.dtype);
    ferry_wire nearly = NODE("Sub", NODE("Div", NODE("Sub", x, remainder), y), excess);
    ferry_wire below = NODE("Floor", nearly);
    ferry_wire is_above =
        TEST("Greater", NODE("Sub", nearly, below), emit_scalar(onnx, x.dtype, .5));
    ferry_wire quotient = NODE("Add", below, emit_cast(onnx, is_above, x.dtype));
    return emit_where(onnx, TEST("Equal", y, emit_scalar(onnx, y.dtype, 0)), NODE("Div", x, y),
                      quotient);
}

static ferry_wire lower_floor_divide(ferry_onnx *onnx, const ferry_op_use *use,
                                     const ferry_wire *in) {
    if (use->dtype == FERRY_DTYPE_UINT64) {
        return NODE("Div", in[0], in[1]);
    }
    ferry_wire x = emit_widen(onnx, in[0]);
    ferry_wire y = emit_widen(onnx, in[1]);
    return ferry_dtype_is_float(x.dtype) ? floor_divide_floats(onnx, x, y)
                                         : floor_divide_ints(onnx, x, y);
}

// Powers.

static ferry_status check_power(ferry_op_use *use) {
    if (!ferry_dtype_is_float(use->dtype) && ferry_int_get(use->operands[1]) < 0) {
        return ferry_use_fail(use, "an int cannot be raised to a negative power");
    }
    return check_broadcast(use);
}

static ferry_wire refuse_negative(ferry_onnx *onnx, ferry_wire x, ferry_wire exponent) {
    ferry_wire is_negative = TEST("Less", exponent, emit_scalar(onnx, exponent.dtype, 0));
    ferry_wire count = NODE("ReduceSum", emit_cast(onnx, is_negative, FERRY_DTYPE_FLOAT32));
    ferry_onnx_set(onnx, "keepdims", 0);
    return emit_unless(onnx, x, emit_cast(onnx, count, FERRY_DTYPE_BOOL),
                       "power: an int cannot be raised to a negative power");
}

// Ints are squared once for each bit of the exponent, since Pow would round them to 53 bits.
static ferry_wire lower_power(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    if (ferry_dtype_is_float(use->dtype)) {
        return lower_wide(onnx, use, in);
    }
    ferry_wire square = emit_widen(onnx, in[0]);
    ferry_wire exponent = emit_widen(onnx, in[1]);
    ferry_wire one = emit_scalar(onnx, square.dtype, 1);
    ferry_wire product = one;
    bool is_signed = ferry_dtype_is_signed(use->dtype);
    for (size_t bit = 0; bit < 8 * ferry_dtype_size(use->dtype) - is_signed; bit++) {
        ferry_wire mask = emit_scalar(onnx, one.dtype, (double)(int64_t)(UINT64_C(1) << bit));
        ferry_wire is_set = emit_cast(onnx, NODE("BitwiseAnd", exponent, mask), FERRY_DTYPE_BOOL);
        square = bit == 0 ? square : NODE("Mul", square, square);
        product = NODE("Mul", product, emit_where(onnx, is_set, square, one));
    }
    return is_signed ? refuse_negative(onnx, product, exponent) : product;
}

// Comparisons and logic.

static ferry_wire lower_compare(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    if (!use->has_mixed_signs) {
        ferry_wire x = emit_widen_ordered(onnx, in[0]);
        return TEST(use->op->type, x, emit_widen_ordered(onnx, in[1]));
    }
    // A uint64 with its top bit set is above every int64. Any other is an int64 already.
    size_t large = in[1].dtype == FERRY_DTYPE_UINT64;
    ferry_wire sides[2] = {emit_widen(onnx, in[0]), emit_widen(onnx, in[1])};
    ferry_wire zero = emit_scalar(onnx, FERRY_DTYPE_INT64, 0);
    ferry_wire is_above = TEST("Less", sides[large], zero);
    sides[large] = emit_where(onnx, is_above, emit_scalar(onnx, zero.dtype, 1), sides[large]);
    sides[!large] = emit_where(onnx, is_above, zero, sides[!large]);
    return TEST(use->op->type, sides[0], sides[1]);
}

static ferry_wire lower_not_equal(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    return NODE("Not", lower_compare(onnx, use, in));
}

static ferry_wire lower_isnan(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire x = emit_widen(onnx, in[0]);
    return NODE("Not", TEST("Equal", x, x));
}

static ferry_wire lower_isfinite(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire x = emit_widen(onnx, in[0]);
    return TEST("Equal", NODE("Sub", x, x), emit_scalar(onnx, x.dtype, 0));
}

static ferry_wire lower_invert(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    return use->dtype == FERRY_DTYPE_BOOL ? NODE("Not", in[0]) : lower_wide(onnx, use, in);
}

static ferry_wire lower_where(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in) {
    ferry_wire x = emit_widen(onnx, in[1]);
    return emit_where(onnx, in[0], x, emit_widen(onnx, in[2]));
}

#define OP(name, roles, typing, lower, type)                                                       \
    {name, roles, FERRY_TYPING_##typing, check_broadcast, lower, type, 0, 0}
#define PREDICATE(name, roles, typing, lower, type)                                                \
    {name, roles, FERRY_TYPING_##typing, check_test, lower, type, 0, 0}

const ferry_op ferry_elementwise_ops[] = {
    OP("add", "VV", SAME, lower_wide, "Add"),
    OP("subtract", "VV", NO_BOOL, lower_wide, "Sub"),
    OP("multiply", "VV", SAME, lower_wide, "Mul"),
    OP("divide", "VV", QUOTIENT, lower_wide, "Div"),
    OP("floor_divide", "VV", NUMBER, lower_floor_divide, NULL),
    OP("remainder", "VV", NUMBER, lower_remainder, NULL),
    {"power", "VV", FERRY_TYPING_NUMBER, check_power, lower_power, "Pow", 0, 0},
    OP("maximum", "VV", SAME, lower_extreme, "Max"),
    OP("minimum", "VV", SAME, lower_extreme, "Min"),
    OP("negative", "V", NO_BOOL, lower_wide, "Neg"),
    OP("positive", "V", NO_BOOL, lower_same, NULL),
    OP("abs", "V", SAME, lower_abs, NULL),
    OP("sign", "V", NO_BOOL, lower_sign, "Sign"),
    OP("square", "V", NUMBER, lower_square, NULL),
    OP("floor", "V", SAME, lower_round, "Floor"),
    OP("ceil", "V", SAME, lower_round, "Ceil"),
    OP("exp", "V", FLOAT, lower_wide, "Exp"),
    OP("log", "V", FLOAT, lower_wide, "Log"),
    OP("sqrt", "V", FLOAT, lower_wide, "Sqrt"),
    OP("sin", "V", FLOAT, lower_wide, "Sin"),
    OP("cos", "V", FLOAT, lower_wide, "Cos"),
    OP("tanh", "V", FLOAT, lower_wide, "Tanh"),
    OP("sigmoid", "V", FLOAT, lower_sigmoid, NULL),
    OP("relu", "V", SAME, lower_relu, NULL),
    PREDICATE("equal", "VV", COMPARE, lower_compare, "Equal"),
    PREDICATE("not_equal", "VV", COMPARE, lower_not_equal, "Equal"),
    PREDICATE("less", "VV", COMPARE, lower_compare, "Less"),
    PREDICATE("less_equal", "VV", COMPARE, lower_compare, "LessOrEqual"),
    PREDICATE("greater", "VV", COMPARE, lower_compare, "Greater"),
    PREDICATE("greater_equal", "VV", COMPARE, lower_compare, "GreaterOrEqual"),
    PREDICATE("isnan", "V", SAME, lower_isnan, NULL),
    PREDICATE("isfinite", "V", SAME, lower_isfinite, NULL),
    OP("logical_and", "VV", TRUTH, lower_direct, "And"),
    OP("logical_or", "VV", TRUTH, lower_direct, "Or"),
    OP("logical_xor", "VV", TRUTH, lower_direct, "Xor"),
    OP("logical_not", "V", TRUTH, lower_direct, "Not"),
    OP("bitwise_and", "VV", NO_FLOAT, lower_wide, "BitwiseAnd"),
    OP("bitwise_or", "VV", NO_FLOAT, lower_wide, "BitwiseOr"),
    OP("bitwise_xor", "VV", NO_FLOAT, lower_wide, "BitwiseXor"),
    OP("invert", "V", NO_FLOAT, lower_invert, "BitwiseNot"),
    OP("where", "CVV", SAME, lower_where, NULL),
    {"astype", "V", FERRY_TYPING_SAME, check_broadcast, lower_same, NULL, FERRY_KEYWORD_DTYPE, 0},
    {0},
};
