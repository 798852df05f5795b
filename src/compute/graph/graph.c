// Graphs of many ops. Each op is checked when it is added, and lowered when a model needs it.
#include "ferry/graph.h"
#include "compute/graph/emit.h"

enum {
    MAX_NODES = 1 << 24
};

typedef struct entry {
    ferry_value *spec;
    ferry_value *constant; // NULL unless it is one.
    const ferry_op *op;    // NULL for an input or a constant.
    ferry_value *attributes;
    size_t operand_count;
    ferry_graph_node *operands;
} entry;

struct ferry_graph {
    entry *entries;
    size_t count;
    size_t capacity;
};

ferry_status ferry_graph_create(ferry_graph **out_graph, ferry_error *error) {
    *out_graph = calloc(1, sizeof **out_graph);
    return *out_graph ? FERRY_OK : ferry_fail_memory(error, "a graph");
}

static void entry_clear(entry *self) {
    ferry_value_release(self->spec);
    ferry_value_release(self->constant);
    ferry_value_release(self->attributes);
    free(self->operands);
}

void ferry_graph_destroy(ferry_graph *graph) {
    if (!graph) {
        return;
    }
    for (size_t index = 0; index < graph->count; index++) {
        entry_clear(&graph->entries[index]);
    }
    free(graph->entries);
    free(graph);
}

static bool make_room(ferry_graph *graph) {
    if (graph->count < graph->capacity) {
        return true;
    }
    size_t capacity = FERRY_MAX(2 * graph->capacity, 16);
    entry *entries = realloc(graph->entries, capacity * sizeof *entries);
    if (entries) {
        graph->entries = entries;
        graph->capacity = capacity;
    }
    return entries != NULL;
}

// Takes over what `added` holds. It `is_whole` unless memory ran out while it was made.
static ferry_status add(ferry_graph *graph, entry added, bool is_whole, ferry_graph_node *out_node,
                        ferry_error *error) {
    if (graph->count == MAX_NODES) {
        entry_clear(&added);
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "a graph has at most %d nodes",
                          MAX_NODES);
    }
    if (!is_whole || !added.spec || !make_room(graph)) {
        entry_clear(&added);
        return ferry_fail_memory(error, "a graph");
    }
    *out_node = (ferry_graph_node)graph->count;
    graph->entries[graph->count++] = added;
    return FERRY_OK;
}

ferry_status ferry_graph_input(ferry_graph *graph, const ferry_value *spec,
                               ferry_graph_node *out_node, ferry_error *error) {
    if (!spec || spec->kind != FERRY_KIND_SPEC) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a graph's input needs a spec");
    }
    return add(graph, (entry){.spec = ferry_value_retain(spec)}, true, out_node, error);
}

ferry_status ferry_graph_constant(ferry_graph *graph, const ferry_value *value,
                                  ferry_graph_node *out_node, ferry_error *error) {
    if (!value || (value->kind != FERRY_KIND_TENSOR && !ferry_is_plain_number(value))) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a graph's constant must be a tensor or a number, not %s",
                          value ? ferry_phrase_of(value).text : "NULL");
    }
    entry added = {
        .spec = ferry_spec_create(ferry_dtype_of(value), ferry_tensor_rank(value), value->shape),
        .constant = ferry_value_copy(value),
    };
    return add(graph, added, added.constant != NULL, out_node, error);
}

const ferry_value *ferry_graph_spec(const ferry_graph *graph, ferry_graph_node node) {
    return node < graph->count ? graph->entries[node].spec : NULL;
}

static ferry_status check_nodes(const ferry_graph *graph, size_t count,
                                const ferry_graph_node *nodes, ferry_error *error) {
    for (size_t index = 0; index < count; index++) {
        if (nodes[index] >= graph->count) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT, "the graph has no node %" PRIu32,
                              nodes[index]);
        }
    }
    return FERRY_OK;
}

// The caller frees the array. NULL if memory runs out.
static const ferry_value **operands_create(const ferry_graph *graph, size_t count,
                                           const ferry_graph_node *nodes) {
    const ferry_value **operands = calloc(count + 1, sizeof *operands);
    for (size_t index = 0; operands && index < count; index++) {
        const entry *operand = &graph->entries[nodes[index]];
        operands[index] = operand->constant ? operand->constant : operand->spec;
    }
    return operands;
}

ferry_status ferry_graph_apply(ferry_graph *graph, const char *op, size_t operand_count,
                               const ferry_graph_node *operands, const ferry_value *attributes,
                               ferry_graph_node *out_node, ferry_error *error) {
    FERRY_TRY(check_nodes(graph, operand_count, operands, error));
    const ferry_value **values = operands_create(graph, operand_count, operands);
    ferry_op_use use;
    ferry_status status = values
                              ? ferry_use_check(op, operand_count, values, attributes, &use, error)
                              : ferry_fail_memory(error, "a graph");
    free(values);
    if (status != FERRY_OK) {
        return status;
    }
    entry added = {
        .spec = ferry_spec_create(use.result_dtype, use.result_shape.count, use.result_shape.items),
        .op = use.op,
        .attributes = attributes ? ferry_value_own(attributes) : ferry_none_create(),
        .operand_count = operand_count,
        .operands = calloc(operand_count + 1, sizeof *operands),
    };
    for (size_t index = 0; added.operands && index < operand_count; index++) {
        added.operands[index] = operands[index];
    }
    return add(graph, added, added.attributes && added.operands, out_node, error);
}

// Exporting.

// What one model has made of a node.
typedef struct placement {
    ferry_wire wire; // Its id is 0 until the node is written.
    bool is_needed;
} placement;

// Operands come before their users, so one pass from the end finds all that the outputs need.
static void mark_needed(const ferry_graph *graph, placement *places) {
    for (size_t node = graph->count; node-- > 0;) {
        const entry *self = &graph->entries[node];
        if (!places[node].is_needed || places[node].wire.id != 0) {
            continue;
        }
        for (size_t index = 0; index < self->operand_count; index++) {
            // An op writes a number itself, in the dtype that it needs.
            const ferry_value *constant = graph->entries[self->operands[index]].constant;
            places[self->operands[index]].is_needed |=
                !constant || !ferry_is_plain_number(constant);
        }
    }
}

static ferry_status write_op(const ferry_graph *graph, ferry_graph_node node, placement *places,
                             ferry_onnx *onnx, ferry_error *error) {
    const entry *self = &graph->entries[node];
    const ferry_value **operands = operands_create(graph, self->operand_count, self->operands);
    ferry_wire *wires = calloc(self->operand_count + 1, sizeof *wires);
    ferry_op_use use;
    ferry_status status = operands && wires
                              ? ferry_use_check(self->op->name, self->operand_count, operands,
                                                self->attributes, &use, error)
                              : ferry_fail_memory(error, "a graph");
    if (status == FERRY_OK) {
        for (size_t index = 0; index < self->operand_count; index++) {
            wires[index] = places[self->operands[index]].wire;
        }
        places[node].wire = ferry_use_lower(&use, onnx, wires);
    }
    free(operands);
    free(wires);
    return status;
}

// Ops check their own operands, but an input or a constant may be an output as it is.
static ferry_status check_dtype(const ferry_value *spec, ferry_error *error) {
    return ferry_has_arithmetic(spec->dtype)
               ? FERRY_OK
               : ferry_fail(error, FERRY_UNIMPLEMENTED, "a graph of ops cannot hold %s",
                            ferry_phrase_of(spec).text);
}

static ferry_status write_node(const ferry_graph *graph, ferry_graph_node node, placement *places,
                               ferry_onnx *onnx, ferry_error *error) {
    const entry *self = &graph->entries[node];
    if (self->op) {
        return write_op(graph, node, places, onnx, error);
    }
    if (!self->constant) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the outputs need node %" PRIu32 ", which is not among the inputs", node);
    }
    FERRY_TRY(check_dtype(self->spec, error));
    const ferry_value *value = self->constant;
    places[node].wire = ferry_onnx_constant(
        onnx, self->spec->dtype, self->spec->rank, self->spec->shape,
        ferry_is_plain_number(value) ? (const void *)&value->integer : value->data);
    return FERRY_OK;
}

static ferry_status write_inputs(const ferry_graph *graph, size_t count,
                                 const ferry_graph_node *inputs, placement *places,
                                 ferry_onnx *onnx, ferry_error *error) {
    for (size_t index = 0; index < count; index++) {
        const ferry_value *spec = graph->entries[inputs[index]].spec;
        if (places[inputs[index]].wire.id != 0) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "node %" PRIu32 " is among the inputs twice", inputs[index]);
        }
        FERRY_TRY(check_dtype(spec, error));
        places[inputs[index]].wire = ferry_onnx_input(onnx, spec->dtype, spec->rank, spec->shape);
    }
    return FERRY_OK;
}

// Each output needs a node of its own, and ops that change nothing share their operand's.
static ferry_status write_outputs(const ferry_graph *graph, size_t count,
                                  const ferry_graph_node *outputs, const placement *places,
                                  ferry_onnx *onnx, ferry_error *error) {
    bool *is_taken = calloc((size_t)onnx->wire_count + 1, sizeof *is_taken);
    if (!is_taken) {
        return ferry_fail_memory(error, "a graph");
    }
    onnx->label = "result";
    for (size_t index = 0; index < count; index++) {
        const ferry_value *spec = graph->entries[outputs[index]].spec;
        ferry_wire wire = places[outputs[index]].wire;
        bool is_free = wire.is_computed && !is_taken[wire.id];
        is_taken[wire.id] = true;
        ferry_onnx_output(onnx, is_free ? wire : NODE("Identity", wire), spec->rank, spec->shape);
    }
    free(is_taken);
    return FERRY_OK;
}

ferry_status ferry_graph_export(const ferry_graph *graph, size_t input_count,
                                const ferry_graph_node *inputs, size_t output_count,
                                const ferry_graph_node *outputs, ferry_value **out_model,
                                ferry_error *error) {
    if (output_count == 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "a model needs an output");
    }
    FERRY_TRY(check_nodes(graph, input_count, inputs, error));
    FERRY_TRY(check_nodes(graph, output_count, outputs, error));
    placement *places = calloc(graph->count, sizeof *places);
    if (!places) {
        return ferry_fail_memory(error, "a graph");
    }
    ferry_onnx onnx = {0};
    ferry_status status = write_inputs(graph, input_count, inputs, places, &onnx, error);
    for (size_t index = 0; index < output_count; index++) {
        places[outputs[index]].is_needed = true;
    }
    mark_needed(graph, places);
    for (ferry_graph_node node = 0; status == FERRY_OK && node < graph->count; node++) {
        if (places[node].is_needed && places[node].wire.id == 0) {
            status = write_node(graph, node, places, &onnx, error);
        }
    }
    if (status == FERRY_OK) {
        status = write_outputs(graph, output_count, outputs, places, &onnx, error);
    }
    free(places);
    if (status != FERRY_OK) {
        ferry_onnx_discard(&onnx);
        return status;
    }
    return ferry_onnx_finish(&onnx, out_model, error);
}
