// Following a batch's rows through an ONNX graph, to tell whether they stay apart.
#ifndef FERRY_COMPUTE_ENGINE_ONNX_ROWS_H
#define FERRY_COMPUTE_ENGINE_ONNX_ROWS_H

#include "compute/engine/onnx/length.h"
#include "compute/engine/onnx/onnx.h"

enum {
    FERRY_FLOW_MAX_RANK = 8,
    FERRY_FLOW_MAX_ELEMENTS = 2 * FERRY_FLOW_MAX_RANK
};

// What is computed from several tensors is of at least the latest of their kinds.
typedef enum ferry_flow_kind {
    FERRY_FLOW_SHARED,  // The same for every batch, as weights are.
    FERRY_FLOW_COUNTED, // Depends on the number of rows, and on nothing that they hold.
    FERRY_FLOW_ROWS,    // Just one axis has a length per row, and the rows are apart along it.
    FERRY_FLOW_UNKNOWN,
    FERRY_FLOW_MIXED, // Some element depends on more than one row.
} ferry_flow_kind;

// What can be told of a tensor without running anything.
typedef struct ferry_flow {
    ferry_flow_kind kind;
    int rank; // -1 if unknown.
    ferry_length shape[FERRY_FLOW_MAX_RANK];
    ferry_length run;  // How many neighbours on the rows' axis belong to one row.
    int element_count; // Of a short list of integers whose elements are known, or 0.
    ferry_length elements[FERRY_FLOW_MAX_ELEMENTS];
    bool holds_finds; // It comes from an op such as NonZero, which gives as many as it finds.
    char op[32];      // That mixed the rows,
    const char *how;  // and a static phrase for what it does.
} ferry_flow;

// A tensor that fits `spec`, which may be any value. With `is_batch` its first axis is the rows.
ferry_flow ferry_flow_of_spec(const ferry_value *spec, bool is_batch);

// Whether the first axis is the rows', with one entry for each or a number that only a run tells.
bool ferry_flow_leads_with_rows(const ferry_flow *flow);

// Tells of a model's outputs, given its inputs in the order of `ferry_model_inputs`. What
// it cannot read, also for lack of memory, is FERRY_FLOW_UNKNOWN.
void ferry_onnx_follow_rows(ferry_proto_span model, const ferry_flow *inputs, size_t input_count,
                            ferry_flow *out_outputs, size_t output_count);

#endif
