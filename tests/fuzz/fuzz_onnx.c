// The input is an ONNX model. Its fields must survive being written again, and once it is guarded
// it must be as sound as before and look the same from outside. Following rows through it
// must end, whatever it holds.
#include "compute/engine/onnx/rows.h"
#include "fuzz.h"
#include "models.h"

static void write_again(ferry_proto_writer *out, const ferry_proto_field *field) {
    if (field->type == FERRY_PROTO_VARINT) {
        ferry_proto_put_varint(out, field->number, field->integer);
    } else if (field->type != FERRY_PROTO_BYTES) {
        ferry_proto_append_varint(out, (uint64_t)field->number << 3 | field->type);
        ferry_proto_append(out, &field->integer, field->type == FERRY_PROTO_FIXED32 ? 4 : 8);
    } else {
        size_t mark = ferry_proto_begin(out, field->number);
        ferry_proto_append(out, field->bytes.data, field->bytes.size_bytes);
        ferry_proto_end(out, mark);
    }
}

static void check_fields(ferry_proto_span message) {
    ferry_proto_reader reader = {.rest = message};
    ferry_proto_writer out = {0};
    ferry_proto_field field;
    size_t size_bytes = 0;
    while (ferry_proto_next(&reader, &field)) {
        require(field.whole.data == message.data + size_bytes);
        size_bytes += field.whole.size_bytes;
        out.size_bytes = 0;
        write_again(&out, &field);
        ferry_proto_reader again = {.rest = {out.data, out.size_bytes}};
        ferry_proto_field copy;
        require(ferry_proto_next(&again, &copy) && again.rest.size_bytes == 0);
        require(copy.number == field.number && copy.type == field.type);
        require(copy.integer == field.integer && ferry_proto_span_equal(copy.bytes, field.bytes));
    }
    require((size_bytes == message.size_bytes) == !reader.damage);
    free(out.data);
}

// NULL if it is refused.
static ferry_value *describe(const uint8_t *bytes, size_t size_bytes, ferry_error *error) {
    ferry_value *inputs = NULL;
    ferry_value *outputs = NULL;
    bool is_external = false;
    if (ferry_model_describe(NULL, bytes, size_bytes, &inputs, &outputs, &is_external, error) !=
        FERRY_OK) {
        require(error->code == FERRY_INVALID_ARGUMENT && !inputs && !outputs);
        require_plain_text(error->message);
        return NULL;
    }
    return FERRY_TUPLE(inputs, outputs, ferry_bool_create(is_external));
}

static void follow_rows(ferry_proto_span model) {
    ferry_value *spec = ferry_spec_create(FERRY_DTYPE_FLOAT32, 2, (int64_t[]){FERRY_ANY_LENGTH, 4});
    ferry_flow inputs[] = {ferry_flow_of_spec(spec, 0), ferry_flow_of_spec(spec, 0)};
    inputs[1].shape[1] = length_padded(0);
    inputs[1].padding.tails[1].is_known = true;
    ferry_flow output;
    ferry_onnx_follow_rows(model, inputs, LENGTH(inputs), &output, 1);
    require(output.kind != FERRY_FLOW_MIXED || output.how);
    require(output.kind != FERRY_FLOW_ROWS || output.rank > 0);
    ferry_value_release(spec);
}

// A model's step takes each of its arguments.
static void load(ferry_proto_span model) {
    ferry_load_options options = {.data = model.data ?: (const void *)"",
                                  .size_bytes = model.size_bytes};
    ferry_value *computation = NULL;
    ferry_error error;
    if (ferry_computation_load_with("/model", &options, &computation, &error) != FERRY_OK) {
        require(error.code == FERRY_INVALID_ARGUMENT);
        return;
    }
    const ferry_value *step = ferry_value_item(ferry_map_find(computation, "steps"), 0);
    require(ferry_value_count(ferry_value_item(step, 2)) ==
            ferry_value_count(ferry_map_find(computation, "signature")) +
                ferry_value_count(ferry_map_find(computation, "defaults")));
    ferry_value_release(computation);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    ferry_proto_span model = {bytes, size_bytes};
    check_fields(model);
    follow_rows(model);
    load(model);
    ferry_error error;
    ferry_value *before = describe(bytes, size_bytes, &error);
    ferry_proto_writer guarded = {0};
    if (before) {
        require_ok(ferry_onnx_guard(model, true, &guarded, NULL));
    }
    if (guarded.size_bytes > 0) {
        // A guard's constants lie two messages below its node.
        ferry_value *after = describe(guarded.data, guarded.size_bytes, &error);
        require(after ? ferry_value_equal(before, after) : strstr(error.message, "deeply") != NULL);
        ferry_value_release(after);
    }
    free(guarded.data);
    ferry_value_release(before);
    return 0;
}

static void put_tensor(ferry_proto_writer *out, uint32_t number, uint32_t data_number) {
    size_t tensor = ferry_proto_begin(out, number);
    ferry_proto_put_string(out, ONNX_TENSOR_NAME, "y");
    ferry_proto_put_varint(out, ONNX_TENSOR_ELEMENT,
                           (uint64_t)ferry_onnx_element_of(FERRY_DTYPE_INT32));
    ferry_proto_put_string(out, data_number, "abcdefgh");
    ferry_proto_end(out, tensor);
}

static void put_node_with(ferry_proto_writer *out, const char *op, uint32_t data_number) {
    size_t node = ferry_proto_begin(out, ONNX_GRAPH_NODE);
    put_binary(out, op);
    size_t attribute = ferry_proto_begin(out, ONNX_NODE_ATTRIBUTE);
    ferry_proto_put_string(out, ONNX_ATTRIBUTE_NAME, "to");
    ferry_proto_put_varint(out, ONNX_ATTRIBUTE_TYPE, ONNX_HOLDS_TENSOR);
    put_tensor(out, ONNX_ATTRIBUTE_TENSOR, data_number);
    ferry_proto_end(out, attribute);
    ferry_proto_end(out, node);
}

void fuzz_make_seeds(void) {
    static const char *const ops[] = {"Cast", "Constant", "Where", "Split", "Sqrt", "Mod"};
    static const uint32_t data_numbers[] = {ONNX_TENSOR_RAW_DATA, ONNX_TENSOR_INT32_DATA,
                                            ONNX_TENSOR_EXTERNAL_DATA};
    static const uint32_t variants[] = {ONNX_TYPE_OPTIONAL, ONNX_TYPE_SEQUENCE, ONNX_TYPE_MAP, 0};
    for (size_t index = 0; index < 12; index++) {
        ferry_proto_writer out = {0};
        size_t graph = begin_binary_model(&out, "Div", (ferry_dtype)index);
        put_node_with(&out, ops[index % LENGTH(ops)], data_numbers[index % 3]);
        put_vector(&out, ONNX_GRAPH_VALUE_INFO, "z", FERRY_DTYPE_INT32);
        put_nested_graphs(&out, ONNX_GRAPH_NODE, (int)index % 3);
        put_nested(&out, ONNX_GRAPH_INPUT, "nested", variants + index % LENGTH(variants),
                   FERRY_DTYPE_STRING);
        if (index % 2 == 1) {
            put_tensor(&out, ONNX_GRAPH_INITIALIZER, data_numbers[index % 3]);
        }
        ferry_proto_end(&out, graph);
        size_t function = ferry_proto_begin(&out, ONNX_MODEL_FUNCTION);
        ferry_proto_put_string(&out, ONNX_FUNCTION_DOMAIN, "local");
        ferry_proto_put_string(&out, ONNX_FUNCTION_INPUT, "y");
        put_nested_graphs(&out, ONNX_FUNCTION_NODE, 1);
        ferry_proto_end(&out, function);
        stream seed = {out.data, out.size_bytes};
        seed_save(&seed);
    }
}
