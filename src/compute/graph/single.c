// One op on values at hand, as a model that serves every length and number.
#include "compute/graph/emit.h"
#include "ferry/graph.h"

static ferry_status check(const char *op, const ferry_value *operands,
                          const ferry_value *attributes, ferry_op_use *out_use,
                          ferry_error *error) {
    if (!operands || (operands->kind != FERRY_KIND_LIST && operands->kind != FERRY_KIND_TUPLE)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "an op's operands must be a tuple");
    }
    for (size_t index = 0; index < operands->size; index++) {
        if (operands->items[index]->kind == FERRY_KIND_SPEC) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "operand %zu must be a tensor or a number, not a spec", index);
        }
    }
    return ferry_use_check(op, operands->size, (const ferry_value *const *)operands->items,
                           attributes, out_use, error);
}

static ferry_value *inputs_create(const ferry_op_use *use) {
    ferry_value *inputs = ferry_container_create(FERRY_KIND_TUPLE, use->count);
    for (size_t index = 0; inputs && index < use->count; index++) {
        if (ferry_is_plain_number(use->operands[index])) {
            uint8_t element[FERRY_MAX_ELEMENT_BYTES];
            ferry_dtype dtype = ferry_use_store_number(use, index, element);
            inputs->items[index] = ferry_tensor_create(dtype, 0, NULL, element);
        } else {
            inputs->items[index] = ferry_value_retain(use->operands[index]);
        }
    }
    return ferry_container_finish(inputs);
}

// All that `lower` may look at.
static ferry_value *key_create(const ferry_op_use *use, const ferry_value *inputs) {
    const ferry_attributes *attributes = &use->attributes;
    const int64_t numbers[] = {use->is_long_sum,     attributes->given,
                               attributes->keepdims, attributes->dtype,
                               attributes->start,    attributes->stop,
                               attributes->step,     (int64_t)attributes->ints.count};
    ferry_proto_writer writer = {0};
    ferry_proto_append(&writer, use->op->name, strlen(use->op->name) + 1);
    for (size_t index = 0; index < FERRY_LENGTH(numbers); index++) {
        ferry_proto_append_varint(&writer, (uint64_t)numbers[index]);
    }
    for (size_t index = 0; index < attributes->ints.count; index++) {
        ferry_proto_append_varint(&writer, (uint64_t)attributes->ints.items[index]);
    }
    for (size_t index = 0; index < inputs->size; index++) {
        const ferry_value *input = inputs->items[index];
        ferry_proto_append(&writer, (uint8_t[]){input->dtype, input->rank}, 2);
    }
    ferry_value *key =
        writer.has_failed ? NULL : ferry_bytes_create(writer.data, writer.size_bytes);
    free(writer.data);
    return key;
}

ferry_status ferry_op_check(const char *op, const ferry_value *operands,
                            const ferry_value *attributes, ferry_value **out_inputs,
                            ferry_value **out_key, ferry_error *error) {
    ferry_op_use use;
    FERRY_TRY(check(op, operands, attributes, &use, error));
    ferry_value *inputs = inputs_create(&use);
    ferry_value *key = inputs ? key_create(&use, inputs) : NULL;
    if (!key) {
        ferry_value_release(inputs);
        return ferry_fail_memory(error, "an op's inputs");
    }
    *out_inputs = inputs;
    *out_key = key;
    return FERRY_OK;
}

ferry_status ferry_op_export(const char *op, const ferry_value *inputs,
                             const ferry_value *attributes, ferry_value **out_model,
                             ferry_error *error) {
    ferry_op_use use;
    FERRY_TRY(check(op, inputs, attributes, &use, error));
    ferry_wire *wires = calloc(use.count + 1, sizeof *wires);
    if (!wires) {
        return ferry_fail_memory(error, "a graph");
    }
    ferry_onnx model = {0};
    ferry_onnx *onnx = &model;
    for (size_t index = 0; index < use.count; index++) {
        wires[index] = ferry_onnx_input(onnx, ferry_dtype_of(use.operands[index]),
                                        ferry_use_rank(&use, index), NULL);
    }
    ferry_wire result = ferry_use_lower(&use, onnx, wires);
    free(wires);
    ferry_onnx_output(onnx, result.is_computed ? result : NODE("Identity", result),
                      use.result_shape.count, NULL);
    return ferry_onnx_finish(onnx, out_model, error);
}
