#include "compute/graph/onnx.h"

#include <stdio.h>

enum {
    IR_VERSION = 9,
    OPSET_VERSION = 18
};

static void put_name(ferry_proto_writer *writer, uint32_t number, ferry_wire wire) {
    char name[16];
    snprintf(name, sizeof name, "t%" PRIu32, wire.id);
    ferry_proto_put_string(writer, number, name);
}

static void put_info(ferry_proto_writer *writer, uint32_t number, ferry_wire wire, size_t rank,
                     const int64_t *shape) {
    size_t info = ferry_proto_begin(writer, number);
    put_name(writer, ONNX_VALUE_NAME, wire);
    size_t type = ferry_proto_begin(writer, ONNX_VALUE_TYPE);
    size_t tensor = ferry_proto_begin(writer, ONNX_TYPE_TENSOR);
    ferry_proto_put_varint(writer, ONNX_TENSOR_TYPE_ELEMENT,
                           (uint64_t)ferry_onnx_element_of(wire.dtype));
    size_t axes = ferry_proto_begin(writer, ONNX_TENSOR_TYPE_SHAPE);
    for (size_t index = 0; index < rank; index++) {
        size_t axis = ferry_proto_begin(writer, ONNX_SHAPE_DIM);
        if (shape && shape[index] != FERRY_ANY_LENGTH) {
            ferry_proto_put_varint(writer, ONNX_DIM_VALUE, (uint64_t)shape[index]);
        }
        ferry_proto_end(writer, axis);
    }
    ferry_proto_end(writer, axes);
    ferry_proto_end(writer, tensor);
    ferry_proto_end(writer, type);
    ferry_proto_end(writer, info);
}

ferry_wire ferry_onnx_input(ferry_onnx *onnx, ferry_dtype dtype, size_t rank,
                            const int64_t *shape) {
    ferry_wire wire = {++onnx->wire_count, dtype, false};
    put_info(&onnx->graph, ONNX_GRAPH_INPUT, wire, rank, shape);
    return wire;
}

void ferry_onnx_output(ferry_onnx *onnx, ferry_wire wire, size_t rank, const int64_t *shape) {
    put_info(&onnx->graph, ONNX_GRAPH_OUTPUT, wire, rank, shape);
}

ferry_wire ferry_onnx_constant(ferry_onnx *onnx, ferry_dtype dtype, size_t rank,
                               const int64_t *shape, const void *data) {
    ferry_wire wire = {++onnx->wire_count, dtype, false};
    ferry_proto_writer *writer = &onnx->graph;
    size_t size_bytes = ferry_dtype_size(dtype);
    size_t tensor = ferry_proto_begin(writer, ONNX_GRAPH_INITIALIZER);
    for (size_t axis = 0; axis < rank; axis++) {
        ferry_proto_put_varint(writer, ONNX_TENSOR_DIMS, (uint64_t)shape[axis]);
        size_bytes *= (size_t)shape[axis];
    }
    ferry_proto_put_varint(writer, ONNX_TENSOR_ELEMENT, (uint64_t)ferry_onnx_element_of(dtype));
    put_name(writer, ONNX_TENSOR_NAME, wire);
    ferry_proto_put_bytes(writer, ONNX_TENSOR_RAW_DATA, data, size_bytes);
    ferry_proto_end(writer, tensor);
    return wire;
}

static void close_node(ferry_onnx *onnx) {
    if (onnx->node.size_bytes > 0) {
        ferry_proto_put_bytes(&onnx->graph, ONNX_GRAPH_NODE, onnx->node.data,
                              onnx->node.size_bytes);
        onnx->node.size_bytes = 0;
    }
}

ferry_wire ferry_onnx_node(ferry_onnx *onnx, const char *type, ferry_dtype dtype, size_t count,
                           const ferry_wire *inputs) {
    close_node(onnx);
    ferry_wire wire = {++onnx->wire_count, dtype, true};
    for (size_t index = 0; index < count; index++) {
        put_name(&onnx->node, ONNX_NODE_INPUT, inputs[index]);
    }
    put_name(&onnx->node, ONNX_NODE_OUTPUT, wire);
    char name[96];
    snprintf(name, sizeof name, "%s #%" PRIu32, onnx->label ? onnx->label : type, wire.id);
    ferry_proto_put_string(&onnx->node, ONNX_NODE_NAME, name);
    ferry_proto_put_string(&onnx->node, ONNX_NODE_OP, type);
    return wire;
}

void ferry_onnx_set(ferry_onnx *onnx, const char *name, int64_t integer) {
    size_t attribute = ferry_onnx_begin_attribute(&onnx->node, name, ONNX_HOLDS_INT);
    ferry_proto_put_varint(&onnx->node, ONNX_ATTRIBUTE_INT, (uint64_t)integer);
    ferry_proto_end(&onnx->node, attribute);
}

void ferry_onnx_set_text(ferry_onnx *onnx, const char *name, const char *text) {
    size_t attribute = ferry_onnx_begin_attribute(&onnx->node, name, ONNX_HOLDS_STRING);
    ferry_proto_put_string(&onnx->node, ONNX_ATTRIBUTE_STRING, text);
    ferry_proto_end(&onnx->node, attribute);
}

void ferry_onnx_set_list(ferry_onnx *onnx, const char *name, size_t count,
                         const int64_t *integers) {
    size_t attribute = ferry_onnx_begin_attribute(&onnx->node, name, ONNX_HOLDS_INTS);
    for (size_t index = 0; index < count; index++) {
        ferry_proto_put_varint(&onnx->node, ONNX_ATTRIBUTE_INTS, (uint64_t)integers[index]);
    }
    ferry_proto_end(&onnx->node, attribute);
}

ferry_status ferry_onnx_finish(ferry_onnx *onnx, ferry_value **out_model, ferry_error *error) {
    close_node(onnx);
    ferry_proto_put_string(&onnx->graph, ONNX_GRAPH_NAME, "computation");
    ferry_proto_writer model = {.has_failed = onnx->node.has_failed || onnx->graph.has_failed};
    ferry_proto_put_varint(&model, ONNX_MODEL_IR_VERSION, IR_VERSION);
    ferry_proto_put_string(&model, ONNX_MODEL_PRODUCER, "tensorferry");
    size_t opset = ferry_proto_begin(&model, ONNX_MODEL_OPSET);
    ferry_proto_put_varint(&model, ONNX_OPSET_VERSION, OPSET_VERSION);
    ferry_proto_end(&model, opset);
    ferry_proto_put_bytes(&model, ONNX_MODEL_GRAPH, onnx->graph.data, onnx->graph.size_bytes);
    ferry_onnx_discard(onnx);
    *out_model = model.has_failed ? NULL : ferry_bytes_create(model.data, model.size_bytes);
    free(model.data);
    return *out_model ? FERRY_OK : ferry_fail_memory(error, "a graph");
}

void ferry_onnx_discard(ferry_onnx *onnx) {
    free(onnx->node.data);
    free(onnx->graph.data);
}
