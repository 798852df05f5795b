// Reading and rewriting ONNX models. Field numbers are onnx.proto's.
#ifndef FERRY_COMPUTE_ENGINE_ONNX_ONNX_H
#define FERRY_COMPUTE_ENGINE_ONNX_ONNX_H

#include "ferry/value.h"
#include "proto/wire.h"

#include <stdio.h>

enum {
    ONNX_MODEL_IR_VERSION = 1,
    ONNX_MODEL_PRODUCER = 2,
    ONNX_MODEL_GRAPH = 7,
    ONNX_MODEL_OPSET = 8,
    ONNX_MODEL_TRAINING = 20,
    ONNX_MODEL_FUNCTION = 25,
    ONNX_OPSET_DOMAIN = 1,
    ONNX_OPSET_VERSION = 2,
    ONNX_TRAINING_INITIALIZATION = 1,
    ONNX_TRAINING_ALGORITHM = 2,
    ONNX_FUNCTION_NAME = 1,
    ONNX_FUNCTION_INPUT = 4,
    ONNX_FUNCTION_OUTPUT = 5,
    ONNX_FUNCTION_NODE = 7,
    ONNX_FUNCTION_OPSET = 9,
    ONNX_FUNCTION_DOMAIN = 10,
    ONNX_FUNCTION_ATTRIBUTE = 11,
    ONNX_FUNCTION_OVERLOAD = 13,
    ONNX_GRAPH_NODE = 1,
    ONNX_GRAPH_NAME = 2,
    ONNX_GRAPH_INITIALIZER = 5,
    ONNX_GRAPH_INPUT = 11,
    ONNX_GRAPH_OUTPUT = 12,
    ONNX_GRAPH_VALUE_INFO = 13,
    ONNX_GRAPH_SPARSE_INITIALIZER = 15,
    ONNX_NODE_INPUT = 1,
    ONNX_NODE_OUTPUT = 2,
    ONNX_NODE_NAME = 3,
    ONNX_NODE_OP = 4,
    ONNX_NODE_ATTRIBUTE = 5,
    ONNX_NODE_DOMAIN = 7,
    ONNX_NODE_OVERLOAD = 8,
    ONNX_ATTRIBUTE_NAME = 1,
    ONNX_ATTRIBUTE_INT = 3,
    ONNX_ATTRIBUTE_STRING = 4,
    ONNX_ATTRIBUTE_TENSOR = 5,
    ONNX_ATTRIBUTE_GRAPH = 6,
    ONNX_ATTRIBUTE_INTS = 8,
    ONNX_ATTRIBUTE_TENSORS = 10,
    ONNX_ATTRIBUTE_GRAPHS = 11,
    ONNX_ATTRIBUTE_TYPE = 20,
    ONNX_ATTRIBUTE_REFERENCE = 21,
    ONNX_ATTRIBUTE_SPARSE_TENSOR = 22,
    ONNX_ATTRIBUTE_SPARSE_TENSORS = 23,
    ONNX_TENSOR_DIMS = 1,
    ONNX_TENSOR_ELEMENT = 2,
    ONNX_TENSOR_INT32_DATA = 5,
    ONNX_TENSOR_INT64_DATA = 7,
    ONNX_TENSOR_NAME = 8,
    ONNX_TENSOR_RAW_DATA = 9,
    ONNX_TENSOR_EXTERNAL_DATA = 13,
    ONNX_TENSOR_LOCATION = 14,
    ONNX_ENTRY_KEY = 1,
    ONNX_ENTRY_VALUE = 2,
    ONNX_SPARSE_VALUES = 1,
    ONNX_SPARSE_INDICES = 2,
    ONNX_SPARSE_DIMS = 3,
    ONNX_VALUE_NAME = 1,
    ONNX_VALUE_TYPE = 2,
    ONNX_TYPE_TENSOR = 1,
    ONNX_TYPE_SEQUENCE = 4,
    ONNX_TYPE_MAP = 5,
    ONNX_TYPE_DENOTATION = 6,
    ONNX_TYPE_OPTIONAL = 9,
    ONNX_INNER_TYPE = 1, // Of a sequence or an optional.
    ONNX_MAP_TYPE_KEY = 1,
    ONNX_MAP_TYPE_VALUE = 2,
    ONNX_TENSOR_TYPE_ELEMENT = 1,
    ONNX_TENSOR_TYPE_SHAPE = 2,
    ONNX_SHAPE_DIM = 1,
    ONNX_DIM_VALUE = 1,
    ONNX_DIM_NAME = 2,
};

// What ONNX_ATTRIBUTE_TYPE holds.
enum {
    ONNX_HOLDS_FLOAT = 1,
    ONNX_HOLDS_INT = 2,
    ONNX_HOLDS_STRING = 3,
    ONNX_HOLDS_TENSOR = 4,
    ONNX_HOLDS_FLOATS = 6,
    ONNX_HOLDS_INTS = 7,
};

// Between dtypes and ONNX's element types. 0 and FERRY_DTYPE_COUNT where there is none.
int ferry_onnx_element_of(ferry_dtype dtype);
ferry_dtype ferry_onnx_dtype_of(uint64_t element);

// The field that counts, or an empty span or zero.
static inline ferry_proto_span ferry_onnx_bytes(ferry_proto_span message, uint32_t number) {
    ferry_proto_field field;
    ferry_proto_find(message, number, FERRY_PROTO_BYTES, &field);
    return field.bytes;
}

static inline uint64_t ferry_onnx_integer(ferry_proto_span message, uint32_t number) {
    ferry_proto_field field;
    ferry_proto_find(message, number, FERRY_PROTO_VARINT, &field);
    return field.integer;
}

// Takes the next of a repeated string or message from the start of `*rest`.
bool ferry_onnx_next(ferry_proto_span *rest, uint32_t number, ferry_proto_span *out_bytes);

// A loop over such a field, which declares `item`.
// NOLINTBEGIN(bugprone-macro-parentheses): a declarator.
#define FERRY_ONNX_EACH(item, message, number)                                                     \
    for (ferry_proto_span item, after_##item = (message);                                          \
         ferry_onnx_next(&after_##item, number, &item);)
// NOLINTEND(bugprone-macro-parentheses)

size_t ferry_onnx_count(ferry_proto_span message, uint32_t number);

// The version of the standard ops among the opsets in field `number`, or 0.
uint64_t ferry_onnx_standard_opset(ferry_proto_span message, uint32_t number);

// Whether `op` is one of `ops`, which has a space before and after each.
bool ferry_onnx_is_among(ferry_proto_span op, const char *ops);

// Starts an attribute of a node. `ferry_proto_end` ends it, with the mark that this returns.
size_t ferry_onnx_begin_attribute(ferry_proto_writer *node, const char *name, uint64_t type);

static inline bool ferry_onnx_is(ferry_proto_span name, const char *text) {
    return ferry_proto_span_equal(name, ferry_proto_span_of(text));
}

static inline bool ferry_onnx_is_standard(ferry_proto_span domain) {
    return domain.size_bytes == 0 || ferry_onnx_is(domain, "ai.onnx");
}

// Checks every message that the functions below read, so that they see what an engine will see.
ferry_status ferry_onnx_check(ferry_proto_span model, bool *out_has_external_data,
                              ferry_error *error);

// Writes a checked model again, with what `write` makes of each entry, a key and a value, that
// describes a tensor's external data.
typedef void ferry_onnx_entry_writer(void *context, ferry_proto_span entry,
                                     ferry_proto_writer *out);
void ferry_onnx_rewrite_external_data(ferry_proto_span model, ferry_onnx_entry_writer *write,
                                      void *context, ferry_proto_writer *out_model);

// Writes a checked model that was read from `path` again, with the real path of each external file,
// relative to the root. Leaves `*out_model` empty if all are in the model's folder, and fails if
// one is where a model may not read. The caller frees its data.
ferry_status ferry_onnx_follow_links(ferry_proto_span model, const char *path,
                                     ferry_proto_writer *out_model, ferry_error *error);

// Fails if a checked model would grow by more than about `max_bytes` as it is loaded, which no
// allocator bounds and no cancel stops.
ferry_status ferry_onnx_check_growth(ferry_proto_span model, uint64_t max_bytes,
                                     ferry_error *error);

// What fails in place of a division is the reshaping of a tensor of this shape, which ONNX Runtime
// quotes. A node's name would not do, since its optimizers rename nodes.
#define FERRY_ONNX_GUARD_RANK 11
#define FERRY_ONNX_GUARD_SHAPE "{1,1,1,1,1,1,1,1,1,1,1}"

// Writes a checked model again, so that an integer Div or Mod that would trap fails its run
// instead. Leaves `*out_model` empty if no node needs that. The caller frees its data.
ferry_status ferry_onnx_guard(ferry_proto_span model, bool keeps_weights,
                              ferry_proto_writer *out_model, ferry_error *error);

// Appends to such a model the initializers that it lacks without `keeps_weights`. Only an engine
// can read the whole, which `ferry_onnx_check` would refuse. Returns whether all was written.
bool ferry_onnx_write_weights(ferry_proto_span model, FILE *file);

#endif
