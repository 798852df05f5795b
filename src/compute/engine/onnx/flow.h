// What the walk over a graph shares with the rules of its ops.
//
// A rule gives the shape of a node's output, and says which axes of its operands it works along.
// The rows' axis is whichever has a length per row, so a rule that moves lengths moves it too.
#ifndef FERRY_COMPUTE_ENGINE_ONNX_FLOW_H
#define FERRY_COMPUTE_ENGINE_ONNX_FLOW_H

#include "compute/engine/onnx/rows.h"

enum {
    FERRY_FLOW_NOTED_INPUTS = 8
};

typedef struct ferry_flow_node ferry_flow_node;

typedef struct ferry_flow_rule {
    const char *ops; // With a space before and after each.
    void (*apply)(ferry_flow_node *node);
    // Masks of operands. Data has a known rank when the rule is applied. Any other operand must be
    // the same for every batch, except that a shape may hold the number of rows.
    uint32_t data;
    uint32_t shapes;
    int detail;          // The rule's own, such as a default axis.
    size_t more_outputs; // How many after the first it holds for.
} ferry_flow_rule;

struct ferry_flow_node {
    ferry_proto_span bytes;
    const ferry_flow_node *caller; // Of the function that it is in.
    uint64_t opset;
    bool is_in_loop; // Whose tensors may be parts of one row.
    const ferry_flow_rule *rule;
    size_t input_count;
    ferry_flow *inputs; // One that is left out has the rank FERRY_FLOW_ABSENT.
    size_t output_index;
    ferry_flow output;                       // Starts with the shape of the first input.
    bool is_unknown;                         // The rule could not tell.
    const char *how;                         // NULL unless the rule found that it mixes rows.
    uint32_t along[FERRY_FLOW_NOTED_INPUTS]; // The axes of each input that it works along.
};

#define FERRY_FLOW_ABSENT (-2)

static inline const ferry_flow *ferry_flow_input(const ferry_flow_node *node, size_t index) {
    bool is_given = index < node->input_count && node->inputs[index].rank != FERRY_FLOW_ABSENT;
    return is_given ? &node->inputs[index] : NULL;
}

// The last bit of a mask stands for all later operands too.
static inline bool ferry_flow_is_in(uint32_t mask, size_t index) {
    return mask >> FERRY_MIN(index, 31) & 1;
}

// How much of the rows' axis each row has.
ferry_length ferry_flow_per_row(const ferry_flow *flow);

// Empty if the node has none of that name.
ferry_proto_span ferry_flow_attribute(ferry_flow_node *node, const char *name);

// Of a TensorProto, and of an attribute that holds a tensor or numbers.
ferry_flow ferry_flow_of_tensor(ferry_proto_span tensor);
ferry_flow ferry_flow_of_attribute(ferry_proto_span attribute);

// Sets the output of a node that has neither a subgraph nor a function, from its inputs.
void ferry_flow_apply(ferry_flow_node *node);

// Raises `flow` to the kind of `source`, as if an op without a rule computed it from that.
void ferry_flow_blur(ferry_flow *flow, const ferry_flow *source);

// flow_padding.c

// The element of a TensorProto that has just one, and that of an attribute that holds a float.
ferry_flow_number ferry_flow_read_number(ferry_proto_span tensor);
ferry_flow_number ferry_flow_read_float(ferry_proto_span attribute);

// Sets what padding does to the output, whose shape a rule gave if `has_rule`.
void ferry_flow_follow_padding(ferry_flow_node *node, bool has_rule);

// Raises `padding` as if an op without a rule computed its tensor from `source`.
void ferry_flow_blur_padding(ferry_flow_padding *padding, const ferry_flow *source);

// The rules, which end with an empty one.
extern const ferry_flow_rule ferry_flow_math_rules[];
extern const ferry_flow_rule ferry_flow_layout_rules[];

// For the rules. Each sets `is_unknown` where it needs a number that is not fixed.

bool ferry_flow_is_op(const ferry_flow_node *node, const char *op);
int64_t ferry_flow_fixed(ferry_flow_node *node, ferry_length length);
int64_t ferry_flow_integer(ferry_flow_node *node, const char *name, int64_t fallback);

// The attribute `name`, or else the input at `index`, as a list. It is empty without either.
ferry_flow ferry_flow_list(ferry_flow_node *node, const char *name, size_t index);

// An axis that may count from the end, and the mask of a list of them.
int ferry_flow_axis(ferry_flow_node *node, int64_t axis, int rank);
uint32_t ferry_flow_axes(ferry_flow_node *node, const ferry_flow *list, int rank);

// Notes that the node combines or picks elements of `operand` along the axes in `mask`.
void ferry_flow_work_along(ferry_flow_node *node, const ferry_flow *operand, uint32_t mask);

// The same, for a rule whose output's shape shows what that does to the rows.
void ferry_flow_note_along(ferry_flow_node *node, const ferry_flow *operand, uint32_t mask);

// Broadcasts the output with the first `rank` of `shape`.
void ferry_flow_broadcast(ferry_flow_node *node, const ferry_length *shape, int rank);

// Adds an axis at the output's end.
void ferry_flow_append(ferry_flow_node *node, ferry_length length);

#endif
