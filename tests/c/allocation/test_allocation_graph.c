// Every allocation fails once, in turn, while ops are checked and exported.
#include "sweep.h"

static ferry_value *operands;
static ferry_value *attributes;
static ferry_value *spec;

static void export_single_op(void) {
    ferry_value *inputs = NULL;
    ferry_value *key = NULL;
    ferry_value *model = NULL;
    if (went_well(ferry_op_check("take", operands, attributes, &inputs, &key, &last_error)) &&
        went_well(ferry_op_export("take", inputs, attributes, &model, &last_error))) {
        assert_int_equal(ferry_value_kind(model), FERRY_KIND_BYTES);
    }
    ferry_value_release(inputs);
    ferry_value_release(key);
    ferry_value_release(model);
}

static void export_graph(void) {
    ferry_graph *graph = NULL;
    ferry_graph_node nodes[3];
    ferry_value *model = NULL;
    const ferry_value *index = ferry_value_item(operands, 1);
    if (went_well(ferry_graph_create(&graph, &last_error)) &&
        went_well(ferry_graph_input(graph, spec, &nodes[0], &last_error)) &&
        went_well(ferry_graph_constant(graph, index, &nodes[1], &last_error)) &&
        went_well(ferry_graph_apply(graph, "take", 2, nodes, attributes, &nodes[2], &last_error)) &&
        went_well(ferry_graph_export(graph, 1, nodes, 3, nodes, &model, &last_error))) {
        assert_int_equal(ferry_value_kind(model), FERRY_KIND_BYTES);
    }
    ferry_value_release(model);
    ferry_graph_destroy(graph);
}

static void test_ops(void **state) {
    operands = FERRY_TUPLE(VECTOR(7, 8), INT(1));
    attributes = FERRY_MAP(TEXT("axis"), INT(0));
    spec = ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(FERRY_ANY_LENGTH));
    sweep((scenario){start_and_connect, export_single_op, NULL});
    sweep((scenario){start_and_connect, export_graph, NULL});
    ferry_value_release(operands);
    ferry_value_release(attributes);
    ferry_value_release(spec);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        sweep_test(test_ops),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
