#include "computations.h"

ferry_status mock_add(const ferry_value *inputs, ferry_value **out_outputs, ferry_error *error) {
    const ferry_value *left = ferry_value_item(inputs, 0);
    const ferry_value *right = ferry_value_item(inputs, 1);
    if (ferry_tensor_dtype(left) != FERRY_DTYPE_INT32 ||
        (right &&
         (ferry_tensor_dtype(right) != FERRY_DTYPE_INT32 || ferry_tensor_rank(right) > 0))) {
        return ferry_fail(error, FERRY_UNIMPLEMENTED, "the mock engine adds a scalar to int32");
    }
    ferry_value *sum = ferry_value_copy(left);
    uint32_t *elements = ferry_tensor_data(sum);
    for (size_t index = 0; index < ferry_tensor_size_bytes(sum) / sizeof *elements; index++) {
        elements[index] += right ? *(const uint32_t *)ferry_tensor_data(right) : 1;
    }
    *out_outputs = FERRY_TUPLE(sum);
    return *out_outputs ? FERRY_OK : ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "no memory");
}

static ferry_status compile(void *context, const ferry_model_source *source, void **out_program,
                            ferry_error *error) {
    static char program;
    *out_program = &program;
    return FERRY_OK;
}

static ferry_status run(void *context, void *program, const ferry_value *inputs,
                        ferry_cancel *cancel, ferry_value **out_outputs, ferry_error *error) {
    return mock_add(inputs, out_outputs, error);
}

const ferry_engine_ops mock_engine = {.compile = compile, .run = run};

ferry_value *scalar_create(int32_t number) {
    return ferry_tensor_create(FERRY_DTYPE_INT32, 0, NULL, &number);
}

ferry_value *scalar_spec_create(void) {
    return ferry_spec_create(FERRY_DTYPE_INT32, 0, NULL);
}

ferry_value *graph_create(ferry_value *spec, int variant) {
    ferry_value *constant = ferry_int_create(variant + 1);
    ferry_value *model = NULL;
    ferry_graph *graph = NULL;
    ferry_graph_node nodes[3];
    if (spec && constant && ferry_graph_create(&graph, NULL) == FERRY_OK &&
        ferry_graph_input(graph, spec, &nodes[0], NULL) == FERRY_OK &&
        ferry_graph_constant(graph, constant, &nodes[1], NULL) == FERRY_OK &&
        ferry_graph_apply(graph, "add", 2, nodes, NULL, &nodes[2], NULL) == FERRY_OK) {
        ferry_graph_export(graph, 1, &nodes[0], 1, &nodes[2], &model, NULL);
    }
    ferry_graph_destroy(graph);
    ferry_value_release(constant);
    ferry_value_release(spec);
    return model;
}

ferry_value *step_create(const char *kind, ferry_value *operand, ferry_value *inputs,
                         ferry_value *outputs) {
    return FERRY_TUPLE(ferry_string_create(kind), operand, inputs ?: ferry_none_create(),
                       outputs ?: ferry_none_create());
}

ferry_value *computation_create(ferry_value *signature, ferry_value *steps, ferry_value *result) {
    ferry_value *parameters = ferry_value_count(signature) == 1
                                  ? FERRY_TUPLE(ferry_string_create("x"))
                                  : ferry_tuple_create(0, NULL);
    return FERRY_MAP(ferry_string_create("ferry.computation"), ferry_int_create(1),
                     ferry_string_create("parameters"), parameters,
                     ferry_string_create("signature"), signature, ferry_string_create("steps"),
                     steps, ferry_string_create("result"), result ?: ferry_none_create());
}

ferry_value *increment_create(ferry_value *spec, int variant) {
    ferry_value *step =
        step_create("graph", graph_create(ferry_value_retain(spec), variant),
                    FERRY_TUPLE(ferry_int_create(0)), FERRY_TUPLE(ferry_value_retain(spec)));
    return computation_create(FERRY_TUPLE(spec), FERRY_LIST(step), ferry_int_create(1));
}
