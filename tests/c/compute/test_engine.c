// The engine table, the checks around it, and ONNX Runtime from C.
#include "models.h"
#include "support.h"

#include "base/lock.h"

// Gives its first input back.
typedef struct mirror {
    counter released;
    counter closed;
    atomic_bool was_locked;
} mirror;

static ferry_status mirror_compile(void *context, const ferry_model_source *source,
                                   void **out_program, ferry_error *error) {
    *out_program = NULL;
    return FERRY_OK;
}

static ferry_status mirror_run(void *context, void *program, const ferry_value *inputs,
                               ferry_cancel *cancel, ferry_value **out_outputs,
                               ferry_error *error) {
    *out_outputs = FERRY_TUPLE(ferry_value_retain(ferry_value_item(inputs, 0)));
    return FERRY_OK;
}

static void mirror_release(void *context, void *program) {
    mirror *self = context;
    self->was_locked = self->was_locked || ferry_lock_is_held();
    counter_raise(&self->released);
}

static void mirror_close(void *context) {
    mirror *self = context;
    self->was_locked = self->was_locked || ferry_lock_is_held();
    counter_raise(&self->closed);
}

// Takes over `engine`.
static ferry_model *compile_binary(ferry_engine *engine, const char *op) {
    ferry_proto_writer out = {0};
    ferry_proto_end(&out, begin_binary_model(&out, op, FERRY_DTYPE_INT32));
    ferry_model *model = NULL;
    assert_ok(ferry_model_compile(engine, out.data, out.size_bytes, &model, &last_error));
    ferry_engine_release(engine);
    free(out.data);
    return model;
}

static ferry_model *mirror_model(mirror *self) {
    *self = (mirror){.released = COUNTER_INIT, .closed = COUNTER_INIT};
    ferry_engine_ops ops = {.compile = mirror_compile,
                            .run = mirror_run,
                            .release = mirror_release,
                            .close = mirror_close};
    ferry_engine *engine = NULL;
    assert_ok(ferry_engine_create(&ops, self, &engine, &last_error));
    return compile_binary(engine, "Add");
}

static ferry_engine *onnxruntime_create(uint64_t max_bytes) {
    if (strlen(WHEEL_LIBRARY) == 0) {
        skip();
    }
    ferry_onnxruntime_options options = {
        .library_path = WHEEL_LIBRARY, .num_threads = 1, .max_bytes = max_bytes};
    ferry_engine *engine = NULL;
    assert_ok(ferry_onnxruntime_create(&options, &engine, &last_error));
    return engine;
}

static ferry_model *onnxruntime_model(const char *op, uint64_t max_bytes) {
    return compile_binary(onnxruntime_create(max_bytes), op);
}

// Takes over `x` and `y`.
static ferry_status run(ferry_model *model, ferry_value *x, ferry_value *y, ferry_cancel *cancel,
                        ferry_value **out_outputs) {
    ferry_value *inputs = FERRY_TUPLE(x, y);
    ferry_status status = ferry_model_run(model, inputs, cancel, out_outputs, &last_error);
    ferry_value_release(inputs);
    return status;
}

static void test_output_that_is_an_input_is_copied(void **state) {
    mirror engine;
    ferry_model *model = mirror_model(&engine);
    int32_t elements[] = {1, 2};
    ferry_value *outputs = NULL;
    assert_ok(run(model, ferry_tensor_borrow(FERRY_DTYPE_INT32, SHAPE(2), elements), VECTOR(0),
                  NULL, &outputs));
    elements[0] = 7;
    assert_value(outputs, FERRY_TUPLE(VECTOR(1, 2)));
    ferry_value_release(outputs);
    ferry_model_release(model);
}

static void test_engine_is_never_called_under_the_lock(void **state) {
    static mirror engine; // The pool's thread may still be leaving it when this ends.
    ferry_model *model = mirror_model(&engine);
    ferry_value *outputs = NULL;
    ferry_lock();
    ferry_status status = run(model, VECTOR(1), VECTOR(2), NULL, &outputs);
    ferry_model_release(model);
    ferry_unlock();
    assert_status(status, FERRY_FAILED_PRECONDITION);
    assert_true(counter_await(&engine.closed, 1));
    assert_int_equal(counter_get(&engine.released), 1);
    assert_false(engine.was_locked);
}

static void count_call(void *count) {
    ++*(int *)count;
}

static void test_token_runs_its_hook_once_and_can_be_used_again(void **state) {
    ferry_cancel *cancel = ferry_cancel_create();
    int count = 0;
    assert_true(ferry_cancel_set_hook(cancel, count_call, &count));
    ferry_cancel_request(cancel);
    ferry_cancel_request(cancel);
    assert_true(ferry_cancel_is_requested(cancel));
    assert_false(ferry_cancel_set_hook(cancel, count_call, &count));
    ferry_cancel_reset(cancel);
    assert_false(ferry_cancel_is_requested(cancel));
    ferry_cancel_request(cancel);
    assert_int_equal(count, 1);
    ferry_cancel_destroy(cancel);
}

static void test_graphs_may_not_nest_without_limit(void **state) {
    ferry_proto_writer out = {0};
    size_t graph = begin_binary_model(&out, "Add", FERRY_DTYPE_INT32);
    put_nested_graphs(&out, ONNX_GRAPH_NODE, 1000);
    ferry_proto_end(&out, graph);
    ferry_value *specs[2];
    assert_status(ferry_model_describe(NULL, out.data, out.size_bytes, &specs[0], &specs[1], NULL,
                                       &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("nest too deeply");
    free(out.data);
}

// Guards around floats would keep ONNX Runtime from fusing ops.
static void test_only_integer_divisions_are_rewritten(void **state) {
    for (ferry_dtype dtype = FERRY_DTYPE_INT8; dtype <= FERRY_DTYPE_COMPLEX128; dtype++) {
        ferry_proto_writer out = {0};
        ferry_proto_writer guarded;
        ferry_proto_end(&out, begin_binary_model(&out, "Div", dtype));
        assert_ok(ferry_onnx_guard((ferry_proto_span){out.data, out.size_bytes}, true, &guarded,
                                   &last_error));
        assert_int_equal(guarded.size_bytes > 0, dtype < FERRY_DTYPE_FLOAT16);
        free(guarded.data);
        free(out.data);
    }
}

static void test_division_that_would_trap_fails_its_run_alone(void **state) {
    ferry_model *model = onnxruntime_model("Div", 0);
    ferry_cancel *cancel = ferry_cancel_create();
    ferry_value *outputs = NULL;
    assert_status(run(model, VECTOR(1), VECTOR(0), cancel, &outputs), FERRY_INVALID_ARGUMENT);
    assert_status(run(model, VECTOR(INT32_MIN), VECTOR(-1), NULL, &outputs),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("integer division");
    assert_ok(run(model, VECTOR(6, 9), VECTOR(3), cancel, &outputs));
    assert_value(outputs, FERRY_TUPLE(VECTOR(2, 3)));
    ferry_value_release(outputs);
    ferry_cancel_destroy(cancel);
    ferry_model_release(model);
}

static void test_model_lists_its_inputs_and_outputs_in_order(void **state) {
    static mirror engine;
    ferry_model *model = mirror_model(&engine);
    ferry_value *vector = ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(FERRY_ANY_LENGTH));
    ferry_value *inputs = FERRY_MAP(ferry_string_create("x"), ferry_value_retain(vector),
                                    ferry_string_create("y"), ferry_value_retain(vector));
    ferry_value *outputs = FERRY_MAP(ferry_string_create("z"), vector);
    assert_true(ferry_value_equal(ferry_model_inputs(model), inputs));
    assert_true(ferry_value_equal(ferry_model_outputs(model), outputs));
    ferry_value_release(inputs);
    ferry_value_release(outputs);
    ferry_model_release(model);
}

static void test_large_output_outlives_its_model(void **state) {
    static int32_t elements[100000] = {[99999] = 4};
    ferry_model *model = onnxruntime_model("Add", 0);
    ferry_value *outputs = NULL;
    assert_ok(run(model, ferry_tensor_borrow(FERRY_DTYPE_INT32, SHAPE(100000), elements), VECTOR(1),
                  NULL, &outputs));
    ferry_model_release(model);
    assert_int_equal(((int32_t *)ferry_tensor_data(ferry_value_item(outputs, 0)))[99999], 5);
    ferry_value_release(outputs);
}

static ferry_status add_to_zeros(ferry_model *model, int64_t count, ferry_value **out_outputs) {
    static int32_t zeros[250000];
    return run(model, ferry_tensor_borrow(FERRY_DTYPE_INT32, SHAPE(count), zeros), VECTOR(1), NULL,
               out_outputs);
}

static void test_only_memory_in_use_counts_against_max_bytes(void **state) {
    ferry_model *model = onnxruntime_model("Add", FERRY_MIB);
    ferry_value *outputs = NULL;
    ferry_value *larger = NULL;
    assert_ok(add_to_zeros(model, 100000, &outputs));
    assert_status(add_to_zeros(model, 250000, &larger), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("max_bytes");
    ferry_value_release(outputs);
    assert_ok(add_to_zeros(model, 250000, &larger));
    ferry_value_release(larger);
    ferry_model_release(model);
}

// Takes over both tuples.
static void assert_runs(ferry_model *model, ferry_value *inputs, ferry_value *expected) {
    ferry_value *outputs = NULL;
    assert_ok(ferry_model_run(model, inputs, NULL, &outputs, &last_error));
    ferry_value_release(inputs);
    assert_value(outputs, expected);
    ferry_value_release(outputs);
}

static ferry_value *empty_map(void) {
    return ferry_map_create(0, NULL);
}

static void test_defaults_sequences_strings_and_maps_pass_through_onnxruntime(void **state) {
    ferry_engine *engine = onnxruntime_create(0);
    ferry_proto_writer out = {0};
    put_mixed_model(&out);
    ferry_model *model = NULL;
    assert_ok(ferry_model_compile(engine, out.data, out.size_bytes, &model, &last_error));
    ferry_engine_release(engine);
    free(out.data);
    ferry_value *texts = ferry_text_tensor_create(FERRY_DTYPE_STRING, SHAPE(2),
                                                  (ferry_text[]){{"a\0b", 3}, {"", 0}});
    assert_runs(
        model,
        FERRY_TUPLE(VECTOR(1, 2),
                    FERRY_LIST(FERRY_LIST(ferry_string_create_sized("a\0b", 3), TEXT(""))),
                    FERRY_MAP(INT(7), INT(2))),
        FERRY_TUPLE(VECTOR(6, 7), FERRY_LIST(texts), FERRY_MAP(INT(7), ferry_float_create(2))));
    assert_runs(model,
                FERRY_TUPLE(VECTOR(1, 2), ferry_list_create(0, NULL), empty_map(), VECTOR(10)),
                FERRY_TUPLE(VECTOR(11, 12), ferry_list_create(0, NULL), empty_map()));
    assert_runs(
        model, FERRY_TUPLE(VECTOR(1), ferry_list_create(0, NULL), empty_map(), ferry_none_create()),
        FERRY_TUPLE(VECTOR(6), ferry_list_create(0, NULL), empty_map()));
    ferry_model_release(model);
}

static void test_computation_gives_the_outputs_that_were_picked(void **state) {
    ferry_proto_writer out = {0};
    put_mixed_model(&out);
    ferry_value *names = FERRY_LIST(TEXT("scores"), TEXT("z"));
    ferry_load_options options = {names, out.data, .size_bytes = out.size_bytes};
    ferry_value *computation = NULL;
    assert_ok(ferry_computation_load_with("/mixed.onnx", &options, &computation, &last_error));
    assert_value(ferry_map_find(computation, "parameters"),
                 FERRY_TUPLE(TEXT("x"), TEXT("texts"), TEXT("scores")));
    assert_non_null(ferry_map_find(ferry_map_find(computation, "defaults"), "y"));
    assert_value(ferry_map_find(computation, "result"),
                 FERRY_MAP(TEXT("scores"), INT(6), TEXT("z"), INT(4)));
    ferry_value_release(computation);
    ferry_value_release(names);
    options.outputs = names = TEXT("x");
    assert_status(ferry_computation_load_with("/mixed.onnx", &options, &computation, &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("no output \"x\"; it has \"z\", \"texts\", \"scores\"");
    ferry_value_release(names);
    free(out.data);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_output_that_is_an_input_is_copied),
        cmocka_unit_test(test_engine_is_never_called_under_the_lock),
        cmocka_unit_test(test_token_runs_its_hook_once_and_can_be_used_again),
        cmocka_unit_test(test_graphs_may_not_nest_without_limit),
        cmocka_unit_test(test_only_integer_divisions_are_rewritten),
        cmocka_unit_test(test_division_that_would_trap_fails_its_run_alone),
        cmocka_unit_test(test_model_lists_its_inputs_and_outputs_in_order),
        cmocka_unit_test(test_large_output_outlives_its_model),
        cmocka_unit_test(test_only_memory_in_use_counts_against_max_bytes),
        cmocka_unit_test(test_defaults_sequences_strings_and_maps_pass_through_onnxruntime),
        cmocka_unit_test(test_computation_gives_the_outputs_that_were_picked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
