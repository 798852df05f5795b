// What all ops have in common: finding one, and the first and last steps of checking and lowering.
#include "compute/graph/emit.h"
#include "ferry/graph.h"

static const ferry_op *const families[] = {ferry_elementwise_ops, ferry_reduction_ops,
                                           ferry_layout_ops,      ferry_indexing_ops,
                                           ferry_creation_ops,    ferry_gradient_ops};

const char *ferry_op_name(size_t index) {
    for (size_t family = 0; family < FERRY_LENGTH(families); family++) {
        for (const ferry_op *op = families[family]; op->name; op++) {
            if (index-- == 0) {
                return op->name;
            }
        }
    }
    return NULL;
}

static const ferry_op *find_op(const char *name) {
    for (size_t family = 0; family < FERRY_LENGTH(families); family++) {
        for (const ferry_op *op = families[family]; op->name; op++) {
            if (op->name[0] == name[0] && strcmp(op->name, name) == 0) {
                return op;
            }
        }
    }
    return NULL;
}

static ferry_status check_operands(const ferry_op_use *use) {
    size_t expected = strcspn(use->op->roles, "+");
    bool takes_more = use->op->roles[expected] == '+';
    if (use->count < expected || (use->count > expected && !takes_more)) {
        return ferry_use_fail(use, "expected %zu operand%s%s, got %zu", expected,
                              expected == 1 ? "" : "s", takes_more ? " or more" : "", use->count);
    }
    for (size_t index = 0; index < use->count; index++) {
        const ferry_value *operand = use->operands[index];
        if (!ferry_is_plain_number(operand) && operand->kind != FERRY_KIND_TENSOR &&
            operand->kind != FERRY_KIND_SPEC) {
            return ferry_use_fail(use, "operand %zu must be a tensor or a number, not %s", index,
                                  FERRY_OPERAND_TEXT(use, index));
        }
    }
    return FERRY_OK;
}

// An engine multiplies the lengths in any order, so a 0 among them excuses no overflow.
static ferry_status check_result_size(const ferry_op_use *use) {
    int64_t size_bytes = sizeof(int64_t);
    for (size_t axis = 0; axis < use->result_shape.count; axis++) {
        int64_t length = FERRY_MAX(use->result_shape.items[axis], 1);
        if (__builtin_mul_overflow(size_bytes, length, &size_bytes)) {
            return ferry_use_fail(use, "the shape %s is too large",
                                  ferry_ints_phrase(&use->result_shape).text);
        }
    }
    return FERRY_OK;
}

ferry_status ferry_use_check(const char *name, size_t count, const ferry_value *const *operands,
                             const ferry_value *attributes, ferry_op_use *out_use,
                             ferry_error *error) {
    const ferry_op *op = name ? find_op(name) : NULL;
    if (!op) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "there is no op named \"%.64s\"",
                          name ? name : "");
    }
    *out_use = (ferry_op_use){.op = op, .count = count, .operands = operands, .error = error};
    ferry_status status = check_operands(out_use);
    if (status == FERRY_OK) {
        status = ferry_attributes_parse(out_use, attributes);
    }
    if (status == FERRY_OK) {
        status = ferry_use_check_dtypes(out_use);
    }
    if (status == FERRY_OK) {
        status = op->check(out_use);
    }
    return status == FERRY_OK ? check_result_size(out_use) : status;
}

ferry_wire ferry_use_lower(const ferry_op_use *use, ferry_onnx *onnx, ferry_wire *wires) {
    onnx->label = use->op->name;
    for (size_t index = 0; index < use->count; index++) {
        if (wires[index].id == 0) {
            uint8_t element[FERRY_MAX_ELEMENT_BYTES];
            ferry_dtype dtype = ferry_use_store_number(use, index, element);
            wires[index] = ferry_onnx_constant(onnx, dtype, 0, NULL, element);
        }
        wires[index] = emit_cast(onnx, wires[index], ferry_use_dtype(use, index));
    }
    return emit_cast(onnx, use->op->lower(onnx, use, wires), use->result_dtype);
}
