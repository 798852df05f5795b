// The graph builder and single ops. Python's tests compare each op's numbers with NumPy's.
#include "support.h"

#include <math.h>

#define SPEC(dtype, ...) ferry_spec_create(FERRY_DTYPE_##dtype, SHAPE(__VA_ARGS__))
#define ANY FERRY_ANY_LENGTH

static ferry_engine *engine;
static ferry_graph *graph;

static int set_up(void **state) {
    ferry_onnxruntime_options options = {.library_path = WHEEL_LIBRARY, .num_threads = 1};
    assert_ok(ferry_onnxruntime_create(&options, &engine, &last_error));
    assert_ok(ferry_graph_create(&graph, &last_error));
    return 0;
}

static int tear_down(void **state) {
    ferry_graph_destroy(graph);
    ferry_engine_release(engine);
    return 0;
}

// Skips a test that runs a model, unless the build found ONNX Runtime.
static void need_engine(void) {
    if (strlen(WHEEL_LIBRARY) == 0) {
        skip();
    }
}

// These take over the values that they are given.

static ferry_graph_node leaf(ferry_value *value) {
    ferry_graph_node node = 0;
    assert_ok(ferry_value_kind(value) == FERRY_KIND_SPEC
                  ? ferry_graph_input(graph, value, &node, &last_error)
                  : ferry_graph_constant(graph, value, &node, &last_error));
    ferry_value_release(value);
    return node;
}

#define NODES(...) LENGTH(((ferry_graph_node[]){__VA_ARGS__})), ((ferry_graph_node[]){__VA_ARGS__})

static ferry_graph_node apply(const char *op, size_t count, const ferry_graph_node *operands,
                              ferry_value *attributes) {
    ferry_graph_node node = 0;
    assert_ok(ferry_graph_apply(graph, op, count, operands, attributes, &node, &last_error));
    ferry_value_release(attributes);
    return node;
}

static ferry_value *key_of(const char *op, ferry_value *operands, ferry_value *attributes) {
    ferry_value *inputs = NULL;
    ferry_value *key = NULL;
    ferry_op_check(op, operands, attributes, &inputs, &key, &last_error);
    ferry_value_release(inputs);
    ferry_value_release(operands);
    ferry_value_release(attributes);
    return key;
}

static void assert_refused(const char *op, ferry_value *operands, ferry_value *attributes,
                           const char *message) {
    assert_null(key_of(op, operands, attributes));
    assert_int_equal(last_error.code, FERRY_INVALID_ARGUMENT);
    assert_mentions(message);
}

static void assert_computes(const ferry_value *bytes, ferry_value *inputs, ferry_value *expected) {
    size_t size_bytes = 0;
    const void *data = ferry_bytes_get(bytes, &size_bytes);
    ferry_model *model = NULL;
    ferry_value *outputs = NULL;
    assert_ok(ferry_model_compile(engine, data, size_bytes, &model, &last_error));
    assert_ok(ferry_model_run(model, inputs, NULL, &outputs, &last_error));
    assert_value(outputs, expected);
    ferry_value_release(outputs);
    ferry_value_release(inputs);
    ferry_model_release(model);
}

static ferry_value *scalar(int32_t number) {
    return ferry_tensor_create(FERRY_DTYPE_INT32, 0, NULL, &number);
}

static void test_specs_follow_from_known_and_unknown_lengths(void **state) {
    ferry_graph_node x = leaf(SPEC(INT16, ANY, 1, ANY));
    ferry_graph_node y = leaf(SPEC(UINT16, 5, 3));
    ferry_graph_node sum = apply("add", NODES(x, y), NULL);
    assert_value(ferry_graph_spec(graph, sum), SPEC(INT32, ANY, 5, 3));
    ferry_graph_node mean = apply("mean", NODES(sum), FERRY_MAP(TEXT("axis"), INT(0)));
    assert_value(ferry_graph_spec(graph, mean), SPEC(FLOAT64, 5, 3));
    ferry_graph_node weak = apply("multiply", NODES(y, leaf(INT(2))), NULL);
    assert_value(ferry_graph_spec(graph, weak), SPEC(UINT16, 5, 3));
    assert_null(ferry_graph_spec(graph, weak + 1));
}

static void test_refused_op_leaves_the_graph_as_it_was(void **state) {
    ferry_graph_node x = leaf(SPEC(FLOAT32, 2, 3));
    ferry_graph_node node = 0;
    assert_status(ferry_graph_apply(graph, "matmul", NODES(x, x), NULL, &node, &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("matmul: cannot multiply float32[2, 3] by float32[2, 3]");
    assert_status(ferry_graph_apply(graph, "exp", NODES(7), NULL, &node, &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("no node 7");
    assert_int_equal(apply("exp", NODES(x), NULL), x + 1);
}

static void test_graph_is_cut_at_any_node(void **state) {
    need_engine();
    ferry_graph_node x = leaf(SPEC(INT32, ANY));
    ferry_graph_node doubled = apply("add", NODES(x, x), NULL);
    apply("floor_divide", NODES(x, leaf(INT(0))), NULL); // Would fail the run, were it kept.
    ferry_graph_node shifted = apply("subtract", NODES(doubled, leaf(VECTOR(1))), NULL);
    ferry_value *whole = NULL;
    ferry_value *tail = NULL;
    assert_ok(ferry_graph_export(graph, NODES(x), NODES(shifted, x, shifted), &whole, &last_error));
    assert_ok(ferry_graph_export(graph, NODES(doubled), NODES(shifted), &tail, &last_error));
    assert_computes(whole, FERRY_TUPLE(VECTOR(3, 4)),
                    FERRY_TUPLE(VECTOR(5, 7), VECTOR(3, 4), VECTOR(5, 7)));
    assert_computes(tail, FERRY_TUPLE(VECTOR(3, 4)), FERRY_TUPLE(VECTOR(2, 3)));
    ferry_value_release(whole);
    ferry_value_release(tail);
}

static void test_export_needs_each_input_once(void **state) {
    ferry_graph_node x = leaf(SPEC(INT32, 1));
    ferry_graph_node y = apply("negative", NODES(x), NULL);
    ferry_value *model = NULL;
    assert_status(ferry_graph_export(graph, 0, NULL, NODES(y), &model, &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("not among the inputs");
    assert_status(ferry_graph_export(graph, NODES(x, x), NODES(y), &model, &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("twice");
}

static void test_one_model_serves_every_length_and_number(void **state) {
    need_engine();
    ferry_value *operands = FERRY_TUPLE(VECTOR(1, 2), INT(10));
    ferry_value *inputs = NULL;
    ferry_value *key = NULL;
    ferry_value *model = NULL;
    assert_ok(ferry_op_check("add", operands, NULL, &inputs, &key, &last_error));
    assert_value(inputs, FERRY_TUPLE(VECTOR(1, 2), scalar(10)));
    assert_value(key, key_of("add", FERRY_TUPLE(VECTOR(1, 2, 3), INT(-4)), NULL));
    assert_ok(ferry_op_export("add", inputs, NULL, &model, &last_error));
    assert_computes(model, inputs, FERRY_TUPLE(VECTOR(11, 12)));
    assert_computes(model, FERRY_TUPLE(VECTOR(1, 2, 3), scalar(-4)),
                    FERRY_TUPLE(VECTOR(-3, -2, -1)));
    ferry_value_release(operands);
    ferry_value_release(key);
    ferry_value_release(model);
}

static void test_keys_differ_where_models_do(void **state) {
    ferry_value *keys[] = {
        key_of("add", FERRY_TUPLE(VECTOR(1), INT(1)), NULL),
        key_of("add", FERRY_TUPLE(VECTOR(1), ferry_float_create(NAN)), NULL),
        key_of("add", FERRY_TUPLE(VECTOR(1), VECTOR(1)), NULL),
        key_of("subtract", FERRY_TUPLE(VECTOR(1), INT(1)), NULL),
        key_of("sum", FERRY_TUPLE(VECTOR(1)), NULL),
        key_of("sum", FERRY_TUPLE(VECTOR(1)), FERRY_MAP(TEXT("keepdims"), ferry_bool_create(true))),
        key_of("squeeze", FERRY_TUPLE(TENSOR(SHAPE(1, 2), 7, 8)), NULL),
        key_of("squeeze", FERRY_TUPLE(TENSOR(SHAPE(2, 1), 7, 8)), NULL),
    };
    for (size_t index = 0; index < LENGTH(keys); index++) {
        assert_non_null(keys[index]);
        for (size_t later = index + 1; later < LENGTH(keys); later++) {
            assert_false(ferry_value_equal(keys[index], keys[later]));
        }
        ferry_value_release(keys[index]);
    }
}

static void test_malformed_op_is_refused(void **state) {
    assert_refused("ad\x1b", FERRY_TUPLE(INT(1)), NULL, "there is no op named \"ad\\x1b\"");
    assert_refused("add", INT(1), NULL, "operands must be a tuple");
    assert_refused("add", FERRY_TUPLE(INT(1)), NULL, "add: expected 2 operands, got 1");
    assert_refused("exp", FERRY_TUPLE(TEXT("one")), NULL, "must be a tensor or a number");
    assert_refused("exp", FERRY_TUPLE(SPEC(FLOAT32, 1)), NULL, "not a spec");
    assert_refused("exp", FERRY_TUPLE(INT(1)), INT(1), "attributes must be a map");
    assert_refused("exp", FERRY_TUPLE(INT(1)), FERRY_MAP(TEXT("axis"), INT(0)), "\"axis\"");
    assert_refused("sum", FERRY_TUPLE(VECTOR(1)), FERRY_MAP(TEXT("axis"), INT(INT64_MIN)),
                   "out of bounds for rank 1");
    assert_refused("reshape", FERRY_TUPLE(VECTOR(1)), NULL, "reshape: shape must be given");
    assert_refused("reshape", FERRY_TUPLE(VECTOR(1)),
                   FERRY_MAP(TEXT("shape"), FERRY_TUPLE(INT(INT64_MAX), INT(INT64_MAX))),
                   "cannot give int32[1] the shape");
    assert_refused("astype", FERRY_TUPLE(INT(1)), FERRY_MAP(TEXT("dtype"), TEXT("int")),
                   "dtype must be a name");
    assert_refused("arange", ferry_tuple_create(0, NULL),
                   FERRY_MAP(TEXT("start"), INT(INT64_MIN), TEXT("stop"), INT(INT64_MAX)),
                   "too large");
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(test_specs_follow_from_known_and_unknown_lengths),
        TEST(test_refused_op_leaves_the_graph_as_it_was),
        TEST(test_graph_is_cut_at_any_node),
        TEST(test_export_needs_each_input_once),
        TEST(test_one_model_serves_every_length_and_number),
        TEST(test_keys_differ_where_models_do),
        TEST(test_malformed_op_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
