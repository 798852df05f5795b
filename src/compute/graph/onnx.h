// Writes an ONNX model, node by node. Once memory has run out, calls do nothing until the last one
// reports it.
#ifndef FERRY_COMPUTE_GRAPH_ONNX_H
#define FERRY_COMPUTE_GRAPH_ONNX_H

#include "compute/engine/onnx/onnx.h"

// A tensor in the model.
typedef struct ferry_wire {
    uint32_t id; // From 1.
    ferry_dtype dtype;
    bool is_computed; // By a node, unlike an input or a constant.
} ferry_wire;

// Starts as `{0}`, and ends with `ferry_onnx_finish` or `ferry_onnx_discard`.
typedef struct ferry_onnx {
    const char *label;        // Names the nodes, which the engine's errors quote.
    ferry_proto_writer node;  // The latest, which may still get attributes.
    ferry_proto_writer graph; // All else.
    uint32_t wire_count;
} ferry_onnx;

// A NULL `shape` leaves every length open.
ferry_wire ferry_onnx_input(ferry_onnx *onnx, ferry_dtype dtype, size_t rank, const int64_t *shape);

// `wire` is computed, and not yet an output.
void ferry_onnx_output(ferry_onnx *onnx, ferry_wire wire, size_t rank, const int64_t *shape);

ferry_wire ferry_onnx_constant(ferry_onnx *onnx, ferry_dtype dtype, size_t rank,
                               const int64_t *shape, const void *data);

ferry_wire ferry_onnx_node(ferry_onnx *onnx, const char *type, ferry_dtype dtype, size_t count,
                           const ferry_wire *inputs);

// These give the latest node an attribute.
void ferry_onnx_set(ferry_onnx *onnx, const char *name, int64_t integer);
void ferry_onnx_set_text(ferry_onnx *onnx, const char *name, const char *text);
void ferry_onnx_set_list(ferry_onnx *onnx, const char *name, size_t count, const int64_t *integers);

// On FERRY_OK the caller owns `*out_model`, bytes.
ferry_status ferry_onnx_finish(ferry_onnx *onnx, ferry_value **out_model, ferry_error *error);
void ferry_onnx_discard(ferry_onnx *onnx);

#endif
