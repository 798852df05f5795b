// Graphs: ops with NumPy's names and semantics, checked and written out as ONNX models.
//
// An op takes tensors and attributes and gives one tensor. Dtypes are promoted and shapes broadcast
// as in NumPy 2, where a plain bool, int or float takes its dtype from the tensors beside it.
// Attributes are a map, or NULL for none, under NumPy's keywords: "axis", "keepdims", "shape", and
// "dtype" (a name). docs/ops.md lists the ops.
//
// Nothing here is trusted, and nothing blocks. An unknown op or attribute, or operands that do not
// fit, is FERRY_INVALID_ARGUMENT; a dtype that an op has no kernel for is FERRY_UNIMPLEMENTED.
#ifndef FERRY_GRAPH_H
#define FERRY_GRAPH_H

#include "ferry/value.h"

FERRY_BEGIN_DECLS

// The ops' names by index, and NULL past the last.
FERRY_API const char *ferry_op_name(size_t index);

// One op on values at hand.

// Checks `op` on `operands`, a list or tuple of tensors and numbers, without reading a tensor's
// elements. Cheap enough for every call. On FERRY_OK the caller owns two values:
//
// - `*out_inputs`, a tuple of tensors: the operands, with each number as a 0-d tensor;
// - `*out_key`, a few bytes that are equal for calls that one model serves. They depend on the op,
//   its attributes and the inputs' dtypes and ranks, but on no length or number.
FERRY_API ferry_status ferry_op_check(const char *op, const ferry_value *operands,
                                      const ferry_value *attributes, ferry_value **out_inputs,
                                      ferry_value **out_key, ferry_error *error);

// Writes the model for the `inputs` that `ferry_op_check` gave. It takes them in order and has one
// output. On FERRY_OK the caller owns `*out_model`, bytes.
FERRY_API ferry_status ferry_op_export(const char *op, const ferry_value *inputs,
                                       const ferry_value *attributes, ferry_value **out_model,
                                       ferry_error *error);

// Graphs of many ops. A graph is for one thread at a time, and a failed call leaves it as it was.

// Inputs, constants and ops, to which more can only be added. It has one owner.
typedef struct ferry_graph ferry_graph;

// Nodes count from 0, in the order in which they were added.
typedef uint32_t ferry_graph_node;

// An empty graph. On FERRY_OK the caller owns it.
FERRY_API ferry_status ferry_graph_create(ferry_graph **out_graph, ferry_error *error);
FERRY_API void ferry_graph_destroy(ferry_graph *graph); // Accepts NULL.

// Adds a tensor that is given when the model runs. `spec` may have lengths of FERRY_ANY_LENGTH.
FERRY_API ferry_status ferry_graph_input(ferry_graph *graph, const ferry_value *spec,
                                         ferry_graph_node *out_node, ferry_error *error);

// Adds a copy of a tensor, or a bool, int or float.
FERRY_API ferry_status ferry_graph_constant(ferry_graph *graph, const ferry_value *value,
                                            ferry_graph_node *out_node, ferry_error *error);

// Adds the result of `op`. What depends on a length that is not known yet is checked by the engine.
FERRY_API ferry_status ferry_graph_apply(ferry_graph *graph, const char *op, size_t operand_count,
                                         const ferry_graph_node *operands,
                                         const ferry_value *attributes, ferry_graph_node *out_node,
                                         ferry_error *error);

// A node's spec, which lives as long as the graph. NULL for a node that is not there.
FERRY_API const ferry_value *ferry_graph_spec(const ferry_graph *graph, ferry_graph_node node);

// Writes the model that computes `outputs` from `inputs`, with only the ops that this takes. Any
// node can be an input, so one graph can be cut into several models. On FERRY_OK the caller owns
// `*out_model`, bytes. Equal graphs give equal bytes.
FERRY_API ferry_status ferry_graph_export(const ferry_graph *graph, size_t input_count,
                                          const ferry_graph_node *inputs, size_t output_count,
                                          const ferry_graph_node *outputs, ferry_value **out_model,
                                          ferry_error *error);

FERRY_END_DECLS

#endif
