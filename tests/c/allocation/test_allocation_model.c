// Every allocation fails once, in turn, while a model is loaded and its inputs are prepared,
// and while a method with defaults is bound and called.
#include "models.h"
#include "sweep.h"

static ferry_proto_writer file;
static ferry_value *names;
static ferry_value *inputs;
static ferry_value *expected;
static ferry_value *keywords;

static ferry_status compile(void *context, const ferry_model_source *source, void **out_program,
                            ferry_error *error) {
    *out_program = NULL;
    return FERRY_OK;
}

// Gives back the input that has a default, the sequence and the map.
static ferry_status run(void *context, void *program, const ferry_value *given,
                        ferry_cancel *cancel, ferry_value **out_outputs, ferry_error *error) {
    *out_outputs = FERRY_TUPLE(ferry_value_retain(ferry_value_item(given, 3)),
                               ferry_value_retain(ferry_value_item(given, 1)),
                               ferry_value_retain(ferry_value_item(given, 2)));
    return FERRY_OK;
}

static void load(void) {
    ferry_load_options options = {names, file.data, .size_bytes = file.size_bytes};
    ferry_value *computation = NULL;
    if (went_well(
            ferry_computation_load_with("/mixed.onnx", &options, &computation, &last_error))) {
        assert_int_equal(ferry_value_count(ferry_map_find(computation, "result")), 2);
    }
    ferry_value_release(computation);
}

static void compile_and_run(void) {
    ferry_engine_ops ops = {.compile = compile, .run = run, .takes_any_type = true};
    ferry_engine *engine = NULL;
    ferry_model *model = NULL;
    ferry_value *outputs = NULL;
    if (went_well(ferry_engine_create(&ops, NULL, &engine, &last_error)) &&
        went_well(ferry_model_compile(engine, file.data, file.size_bytes, &model, &last_error)) &&
        went_well(ferry_model_run(model, inputs, NULL, &outputs, &last_error))) {
        assert_true(ferry_value_equal(outputs, expected));
    }
    ferry_value_release(outputs);
    ferry_model_release(model);
    ferry_engine_release(engine);
}

static void test_model(void **state) {
    sweep((scenario){start_and_connect, load, NULL});
    sweep((scenario){start_and_connect, compile_and_run, NULL});
}

static ferry_status give_gain(void *context, const ferry_value *args, const ferry_value *kwargs,
                              ferry_value **out_result, ferry_error *error) {
    *out_result = ferry_value_retain(ferry_map_find(kwargs, "gain"));
    return FERRY_OK;
}

static ferry_status bind_gain(void) {
    ferry_method_options options = {
        .batch_size = 4, .parameters = (const char *[]){"x", NULL}, .keywords = keywords};
    return ferry_server_bind(rig.server, "gain", give_gain, NULL, &options, &last_error);
}

static void do_nothing(void) {
}

static void try_binding(void) {
    went_well(bind_gain());
}

static void bind_and_connect(void) {
    assert_ok(bind_gain());
    start_and_connect();
}

static void call_with_gain(void) {
    ferry_request request = {
        .method = "gain", .args = SPARED(FERRY_TUPLE(VECTOR(1), FERRY_LIST(FERRY_LIST(INT(10)))))};
    expect_result(try_submit(request), SPARED(VECTOR(10)));
}

static void test_keywords(void **state) {
    sweep((scenario){do_nothing, try_binding, start_and_connect});
    sweep((scenario){bind_and_connect, call_with_gain, NULL});
}

// Once for all, since every sweep must leave what the first one found.
static int create_values(void **state) {
    put_mixed_model(&file);
    names = FERRY_LIST(TEXT("scores"), TEXT("z"));
    inputs = FERRY_TUPLE(VECTOR(1), FERRY_LIST(FERRY_LIST(TEXT("a"))), FERRY_MAP(INT(7), INT(2)),
                         FERRY_LIST(INT(10)));
    expected = FERRY_TUPLE(
        VECTOR(10),
        FERRY_LIST(ferry_text_tensor_create(FERRY_DTYPE_STRING, SHAPE(1), &(ferry_text){"a", 1})),
        FERRY_MAP(INT(7), ferry_tensor_create(FERRY_DTYPE_FLOAT32, 0, NULL, &(float){2})));
    keywords = FERRY_MAP(TEXT("gain"), ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(1, 1)));
    return 0;
}

static int release_values(void **state) {
    ferry_value_release(keywords);
    ferry_value_release(names);
    ferry_value_release(inputs);
    ferry_value_release(expected);
    free(file.data);
    return 0;
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        sweep_test(test_model),
        sweep_test(test_keywords),
    };
    return cmocka_run_group_tests(tests, create_values, release_values);
}
