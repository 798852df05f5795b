// Ops with any operands and attributes, each by itself and as a node of one graph. What is accepted
// must export to a model that the engine's reader takes, with the outputs that were promised.
#include "fuzz.h"
#include "value/node.h"

enum {
    MAX_OPERANDS = 4,
    MAX_OPS = 8
};

static const char *const keywords[] = {"axis",  "axes",  "shape", "keepdims",
                                       "dtype", "start", "stop",  "step"};

static size_t count_ops(void) {
    size_t count = 0;
    while (ferry_op_name(count)) {
        count++;
    }
    return count;
}

// Mostly small.
static int64_t take_int(fuzz_input *input) {
    uint8_t byte = (uint8_t)take_number(input, 1);
    return byte < 128 ? byte % 5 : byte < 250 ? -(byte % 4) : (int64_t)take_number(input, 8);
}

static ferry_value *take_operand(fuzz_input *input) {
    uint64_t choice = take_number(input, 1) % (FERRY_DTYPE_COUNT + 3);
    if (choice >= FERRY_DTYPE_COUNT) {
        int64_t number = take_int(input);
        return choice == FERRY_DTYPE_COUNT       ? ferry_bool_create(number != 0)
               : choice == FERRY_DTYPE_COUNT + 1 ? ferry_float_create((double)number / 2)
                                                 : INT(number);
    }
    int64_t shape[FERRY_MAX_RANK];
    size_t rank = take_number(input, 1) % (FERRY_MAX_RANK + 1);
    for (size_t axis = 0; axis < rank; axis++) {
        shape[axis] = take_int(input);
    }
    return ferry_spec_create((ferry_dtype)choice, rank, shape) ?: ferry_none_create();
}

static ferry_value *take_attribute(fuzz_input *input) {
    ferry_value *items[FERRY_MAX_RANK + 1];
    size_t count = take_number(input, 1) % (LENGTH(items) + 4);
    switch (count) {
    case LENGTH(items) + 1:
        return INT(take_int(input));
    case LENGTH(items) + 2:
        return ferry_bool_create(take_int(input) != 0);
    case LENGTH(items) + 3:
        return TEXT(ferry_dtype_name((ferry_dtype)(take_number(input, 1) % 16)));
    default:
        for (size_t index = 0; index < count; index++) {
            items[index] = INT(take_int(input));
        }
        return ferry_tuple_create(count, items);
    }
}

static ferry_value *take_attributes(fuzz_input *input) {
    ferry_value *pairs[2 * LENGTH(keywords)];
    size_t count = 0;
    uint64_t mask = take_number(input, 1);
    for (size_t index = 0; index < LENGTH(keywords); index++) {
        if (mask >> index & 1) {
            pairs[count++] = TEXT(keywords[index]);
            pairs[count++] = take_attribute(input);
        }
    }
    return ferry_map_create(count / 2, pairs);
}

static void require_refusal(const ferry_error *error) {
    require(error->code == FERRY_INVALID_ARGUMENT || error->code == FERRY_UNIMPLEMENTED);
    require_plain_text(error->message);
}

// Takes over `model`, and returns a map whose only item is the spec of its output.
static ferry_value *describe(ferry_value *model) {
    size_t size_bytes = 0;
    const void *data = ferry_bytes_get(model, &size_bytes);
    ferry_value *inputs = NULL;
    ferry_value *outputs = NULL;
    require_ok(ferry_model_describe(NULL, data, size_bytes, &inputs, &outputs, NULL, NULL));
    require(ferry_value_count(outputs) == 1);
    ferry_value_release(inputs);
    ferry_value_release(model);
    return outputs;
}

// No op reads an element, so a tensor of any size can borrow one byte. NULL if there can be none.
static ferry_value *stand_in_for(const ferry_value *operand) {
    return ferry_value_kind(operand) != FERRY_KIND_SPEC
               ? ferry_value_retain(operand)
               : ferry_tensor_borrow(ferry_tensor_dtype(operand), ferry_tensor_rank(operand),
                                     ferry_tensor_shape(operand), "");
}

// `promised` is the spec that the graph gave the same op, or NULL if it refused it.
static void check_alone(const char *op, const ferry_value *operands, const ferry_value *attributes,
                        const ferry_value *promised) {
    ferry_value *inputs = NULL;
    ferry_value *key = NULL;
    ferry_value *model = NULL;
    ferry_error error;
    if (ferry_op_check(op, operands, attributes, &inputs, &key, &error) != FERRY_OK) {
        require(!promised);
        require_refusal(&error);
        return;
    }
    require_ok(ferry_op_export(op, inputs, attributes, &model, NULL));
    ferry_value *outputs = describe(model);
    const ferry_value *output = ferry_value_item(outputs, 0);
    require(ferry_tensor_dtype(output) == ferry_tensor_dtype(promised));
    require(ferry_tensor_rank(output) == ferry_tensor_rank(promised));
    ferry_value_release(outputs);
    ferry_value_release(inputs);
    ferry_value_release(key);
}

typedef struct draft {
    ferry_graph *graph;
    ferry_graph_node inputs[MAX_OPS * MAX_OPERANDS];
    size_t input_count;
    const ferry_value *latest_spec; // Of the latest op that was accepted.
    ferry_graph_node latest;
} draft;

// Returns the operand. A node that is not there stands for one that the graph refuses.
static ferry_value *take_node(draft *self, fuzz_input *input, ferry_graph_node *out_node) {
    if (self->latest_spec && take_number(input, 1) % 2) {
        *out_node = self->latest;
        return ferry_value_retain(self->latest_spec);
    }
    ferry_value *operand = take_operand(input);
    if (ferry_graph_input(self->graph, operand, out_node, NULL) == FERRY_OK) {
        // Ops refuse the other dtypes, and so would the export.
        if (ferry_has_arithmetic(ferry_tensor_dtype(operand))) {
            self->inputs[self->input_count++] = *out_node;
        }
    } else if (ferry_graph_constant(self->graph, operand, out_node, NULL) != FERRY_OK) {
        *out_node = UINT32_MAX;
    }
    return operand;
}

static void take_op(draft *self, fuzz_input *input) {
    const char *op = ferry_op_name(take_number(input, 1) % count_ops());
    size_t count = take_number(input, 1) % (MAX_OPERANDS + 1);
    ferry_graph_node nodes[MAX_OPERANDS];
    ferry_value *stand_ins[MAX_OPERANDS];
    for (size_t index = 0; index < count; index++) {
        ferry_value *operand = take_node(self, input, &nodes[index]);
        stand_ins[index] = stand_in_for(operand);
        ferry_value_release(operand);
    }
    ferry_value *attributes = take_attributes(input);
    const ferry_value *promised = NULL;
    ferry_error error;
    if (ferry_graph_apply(self->graph, op, count, nodes, attributes, &self->latest, &error) ==
        FERRY_OK) {
        promised = self->latest_spec = ferry_graph_spec(self->graph, self->latest);
    } else {
        require_refusal(&error);
    }
    ferry_value *operands = ferry_tuple_create(count, stand_ins);
    if (operands) {
        check_alone(op, operands, attributes, promised);
    }
    ferry_value_release(operands);
    ferry_value_release(attributes);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    fuzz_input input = {bytes, size_bytes};
    draft self = {0};
    require_ok(ferry_graph_create(&self.graph, NULL));
    for (size_t count = 0; count < MAX_OPS && input.size_bytes > 0; count++) {
        take_op(&self, &input);
    }
    if (self.latest_spec) {
        ferry_value *model = NULL;
        require_ok(ferry_graph_export(self.graph, self.input_count, self.inputs, 1, &self.latest,
                                      &model, NULL));
        ferry_value *outputs = describe(model);
        require(ferry_value_equal(ferry_value_item(outputs, 0), self.latest_spec));
        ferry_value_release(outputs);
    }
    ferry_graph_destroy(self.graph);
    return 0;
}

// Each op on up to three int32[2, 2], with no attribute, the axis 1, or the shape (2, 2).
void fuzz_make_seeds(void) {
    for (size_t number = 0; number < 12 * count_ops(); number++) {
        stream seed = {0};
        PUT(&seed, (uint8_t)(number / 12), number % 4);
        for (size_t index = 0; index < number % 4; index++) {
            PUT(&seed, FERRY_DTYPE_INT32, 2, 2, 2);
        }
        if (number % 3 == 1) {
            PUT(&seed, 1, 1, 1);
        } else if (number % 3 == 2) {
            PUT(&seed, 4, 2, 2, 2);
        }
        seed_save(&seed);
    }
}
