// Small ONNX models, written field by field.
#ifndef FERRY_TESTS_MODELS_H
#define FERRY_TESTS_MODELS_H

#include "compute/engine/onnx/onnx.h"

enum {
    MODEL_IR_VERSION = 1,
    GRAPH_NAME = 2
};

// A vector of any length.
static inline void put_vector(ferry_proto_writer *out, uint32_t number, const char *name,
                              ferry_dtype dtype) {
    size_t value = ferry_proto_begin(out, number);
    ferry_proto_put_string(out, ONNX_VALUE_NAME, name);
    size_t type = ferry_proto_begin(out, ONNX_VALUE_TYPE);
    size_t tensor = ferry_proto_begin(out, ONNX_TYPE_TENSOR);
    ferry_proto_put_varint(out, ONNX_TENSOR_TYPE_ELEMENT, (uint64_t)ferry_onnx_element_of(dtype));
    size_t shape = ferry_proto_begin(out, ONNX_TENSOR_TYPE_SHAPE);
    ferry_proto_put_string(out, ONNX_SHAPE_DIM, "");
    ferry_proto_end(out, shape);
    ferry_proto_end(out, tensor);
    ferry_proto_end(out, type);
    ferry_proto_end(out, value);
}

// A tensor of any rank, inside the types whose fields `variants` lists, up to a zero. A map has
// ints for keys.
static inline void put_nested(ferry_proto_writer *out, uint32_t number, const char *name,
                              const uint32_t *variants, ferry_dtype dtype) {
    size_t marks[16];
    size_t depth = 0;
    marks[depth++] = ferry_proto_begin(out, number);
    ferry_proto_put_string(out, ONNX_VALUE_NAME, name);
    marks[depth++] = ferry_proto_begin(out, ONNX_VALUE_TYPE);
    for (; *variants; variants++) {
        bool is_map = *variants == ONNX_TYPE_MAP;
        marks[depth++] = ferry_proto_begin(out, *variants);
        if (is_map) {
            ferry_proto_put_varint(out, ONNX_MAP_TYPE_KEY,
                                   (uint64_t)ferry_onnx_element_of(FERRY_DTYPE_INT64));
        }
        marks[depth++] = ferry_proto_begin(out, is_map ? ONNX_MAP_TYPE_VALUE : ONNX_INNER_TYPE);
    }
    marks[depth++] = ferry_proto_begin(out, ONNX_TYPE_TENSOR);
    ferry_proto_put_varint(out, ONNX_TENSOR_TYPE_ELEMENT, (uint64_t)ferry_onnx_element_of(dtype));
    while (depth > 0) {
        ferry_proto_end(out, marks[--depth]);
    }
}

// The fields of the node z = op(x, y).
static inline void put_binary(ferry_proto_writer *out, const char *op) {
    ferry_proto_put_string(out, ONNX_NODE_OP, op);
    ferry_proto_put_string(out, ONNX_NODE_INPUT, "x");
    ferry_proto_put_string(out, ONNX_NODE_INPUT, "y");
    ferry_proto_put_string(out, ONNX_NODE_OUTPUT, "z");
}

// Starts a model of that one node, whose graph the caller ends with the mark that this returns.
static inline size_t begin_binary_model(ferry_proto_writer *out, const char *op,
                                        ferry_dtype dtype) {
    ferry_proto_put_varint(out, MODEL_IR_VERSION, 9);
    size_t opset = ferry_proto_begin(out, ONNX_MODEL_OPSET);
    ferry_proto_put_varint(out, ONNX_OPSET_VERSION, 18);
    ferry_proto_end(out, opset);
    size_t graph = ferry_proto_begin(out, ONNX_MODEL_GRAPH);
    ferry_proto_put_string(out, GRAPH_NAME, "g");
    put_vector(out, ONNX_GRAPH_INPUT, "x", dtype);
    put_vector(out, ONNX_GRAPH_INPUT, "y", dtype);
    put_vector(out, ONNX_GRAPH_OUTPUT, "z", dtype);
    size_t node = ferry_proto_begin(out, ONNX_GRAPH_NODE);
    put_binary(out, op);
    ferry_proto_end(out, node);
    return graph;
}

// A model of z = x + y, where y is [5] by default. Between x and y it takes a sequence of strings
// and a map to floats, which it gives back after z.
static inline void put_mixed_model(ferry_proto_writer *out) {
    size_t graph = begin_binary_model(out, "Add", FERRY_DTYPE_INT32);
    size_t tensor = ferry_proto_begin(out, ONNX_GRAPH_INITIALIZER);
    ferry_proto_put_string(out, ONNX_TENSOR_NAME, "y");
    ferry_proto_put_varint(out, ONNX_TENSOR_DIMS, 1);
    ferry_proto_put_varint(out, ONNX_TENSOR_ELEMENT,
                           (uint64_t)ferry_onnx_element_of(FERRY_DTYPE_INT32));
    ferry_proto_put_varint(out, ONNX_TENSOR_INT32_DATA, 5);
    ferry_proto_end(out, tensor);
    for (uint32_t number = ONNX_GRAPH_INPUT; number <= ONNX_GRAPH_OUTPUT; number++) {
        put_nested(out, number, "texts", (uint32_t[]){ONNX_TYPE_SEQUENCE, 0}, FERRY_DTYPE_STRING);
        put_nested(out, number, "scores", (uint32_t[]){ONNX_TYPE_MAP, 0}, FERRY_DTYPE_FLOAT32);
    }
    ferry_proto_end(out, graph);
}

// Adds a node with graphs nested `depth` deep, each of which divides.
static inline void put_nested_graphs(ferry_proto_writer *out, uint32_t number, int depth) {
    size_t node = ferry_proto_begin(out, number);
    put_binary(out, "Div");
    if (depth > 0) {
        size_t attribute = ferry_proto_begin(out, ONNX_NODE_ATTRIBUTE);
        size_t graph = ferry_proto_begin(out, ONNX_ATTRIBUTE_GRAPH);
        put_nested_graphs(out, ONNX_GRAPH_NODE, depth - 1);
        ferry_proto_end(out, graph);
        ferry_proto_end(out, attribute);
    }
    ferry_proto_end(out, node);
}

#endif
