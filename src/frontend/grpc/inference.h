// The Open Inference Protocol, which Triton's and KServe's clients speak. A method with a signature
// is a model, and the leaves of its arguments and of its result are named tensors: its ports.
#ifndef FERRY_FRONTEND_GRPC_INFERENCE_H
#define FERRY_FRONTEND_GRPC_INFERENCE_H

#include "frontend/grpc/tensors.h"

// Every model has this one.
#define FERRY_INFERENCE_VERSION "1"

// The fields that begin every message about a model, and every message about a tensor.
// clang-format off
enum { INFERENCE_MODEL_NAME = 1, INFERENCE_MODEL_VERSION = 2 };
enum { INFERENCE_TENSOR_NAME = 1, INFERENCE_TENSOR_TYPE = 2, INFERENCE_TENSOR_SHAPE = 3 };
// clang-format on

typedef struct ferry_inference_type {
    const char *name;       // NULL for a dtype that the protocol lacks.
    uint8_t contents_field; // 0 if its elements can only be raw.
    uint8_t config_code;
} ferry_inference_type;

extern const ferry_inference_type ferry_inference_types[FERRY_DTYPE_COUNT];

typedef struct ferry_port {
    const ferry_value *leaf; // Specs, or a part of a result.
    size_t name_offset;
    size_t name_bytes;
} ferry_port;

// Starts as `{0}`, and is cleared after a failure too. It lives no longer than its nest.
typedef struct ferry_ports {
    ferry_port *list; // Depth first, with maps in their own order.
    size_t count;
    ferry_proto_writer names;
} ferry_ports;

// An input has the name of its parameter, or INPUT0 and so on, and then ".key" or ".index" for each
// level of a nest. The keys of a map that is the only argument stand alone. Two ports of one name
// are FERRY_INVALID_ARGUMENT.
ferry_status ferry_ports_of_inputs(ferry_ports *ports, const ferry_method *method,
                                   ferry_error *error);

// The same for `method`'s returns, or for one of its results, with OUTPUT0 and so on.
ferry_status ferry_ports_of_outputs(ferry_ports *ports, const ferry_method *method,
                                    const ferry_value *result, ferry_error *error);

void ferry_ports_clear(ferry_ports *ports);

ferry_proto_span ferry_ports_name(const ferry_ports *ports, size_t index);
ferry_grpc_layout ferry_ports_layout(const ferry_ports *ports, size_t index);

// Looks at the port `*index` first, and leaves the answer there. `role` is "input" or "output".
ferry_status ferry_ports_find(const ferry_ports *ports, ferry_proto_span name, const char *role,
                              size_t *index, ferry_error *error);

// Whether each row of a request is a call of its own, so that its ports have one more axis.
static inline bool ferry_inference_adds_axis(const ferry_method *method) {
    return method->queue &&
           (method->collate == FERRY_COLLATE_STACK || method->collate == FERRY_COLLATE_LIST);
}

static inline void ferry_inference_add_axis(ferry_grpc_layout *layout, int64_t length) {
    memmove(layout->shape + 1, layout->shape, layout->rank++ * sizeof length);
    layout->shape[0] = length;
}

// A method as a model. Starts as `{0}`, and is cleared after a failure too.
typedef struct ferry_inference_model {
    const ferry_method *method;
    ferry_ports inputs;
    ferry_ports outputs; // None for a method without `returns`.
} ferry_inference_model;

// FERRY_FAILED_PRECONDITION says why `method` is no model.
ferry_status ferry_inference_model_open(ferry_inference_model *model, const ferry_method *method,
                                        ferry_error *error);

// Opens the model that the fields of a request name.
bool ferry_inference_model_find(ferry_inference_model *model, ferry_grpc_decoder *decoder,
                                const ferry_grpc_field *request);
void ferry_inference_model_clear(ferry_inference_model *model);

// Writes a tensor's name, datatype and shape as the field `number`.
void ferry_inference_put_tensor(ferry_proto_writer *out, uint32_t number, ferry_proto_span name,
                                const ferry_grpc_layout *layout);

// The items of an inference's memo, which is a tuple. The last two are NULL if decoding failed.
enum {
    INFERENCE_MEMO_ID,     // Bytes.
    INFERENCE_MEMO_WANTED, // A list of bytes: the names of outputs, or none for all.
    INFERENCE_MEMO_ROWS,   // An int: the rows that became calls, or 0 if it had no such axis.
    INFERENCE_MEMO_ITEMS,
};

// Reads what a request says of sequences and streams, if the exchange's method has either. The
// exchange has its memo, and may lose it in a failure.
bool ferry_inference_read_parameters(ferry_grpc_decoder *decoder);

// The two halves of ModelInfer, as a route has them.
ferry_status ferry_inference_decode(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                                    ferry_error *error);
ferry_status ferry_inference_encode(const ferry_grpc_exchange *exchange, const ferry_value *result,
                                    ferry_grpc_reply *reply, ferry_error *error);

// The same for ModelStreamInfer, where a failure is a reply.
ferry_status ferry_inference_decode_streamed(ferry_grpc_exchange *exchange, ferry_grpc_reply *reply,
                                             ferry_error *error);
ferry_status ferry_inference_encode_streamed(const ferry_grpc_exchange *exchange,
                                             const ferry_value *result, ferry_grpc_reply *reply,
                                             ferry_error *error);
bool ferry_inference_encode_failure(const ferry_grpc_exchange *exchange, ferry_error *cause,
                                    const ferry_value *details, ferry_grpc_reply *reply);
void ferry_inference_encode_end(const ferry_grpc_exchange *exchange, ferry_grpc_reply *reply);

#endif
