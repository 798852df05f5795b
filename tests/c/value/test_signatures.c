// Signatures and pausing, through the C API.
#include "rig.h"

static ferry_value *spec(ferry_dtype dtype, int64_t length) {
    return ferry_spec_create(dtype, length != 0, &length);
}

static ferry_value *floats(int64_t count) {
    return ferry_tensor_create(FERRY_DTYPE_FLOAT32, 1, &count, (float[]){1, 2, 3, 4});
}

// Takes over `signature` and `returns`.
static ferry_status bind_checked(ferry_value *signature, ferry_value *returns) {
    ferry_method_options options = {.signature = signature, .returns = returns};
    ferry_status status =
        ferry_server_bind(rig.server, "checked", echo_handler, NULL, &options, &last_error);
    ferry_value_release(signature);
    ferry_value_release(returns);
    return status;
}

static void test_spec_is_a_value(void **state) {
    ferry_value *any = spec(FERRY_DTYPE_UINT8, FERRY_ANY_LENGTH);
    ferry_value *three = spec(FERRY_DTYPE_UINT8, 3);
    assert_int_equal(ferry_value_kind(any), FERRY_KIND_SPEC);
    assert_int_equal(ferry_tensor_dtype(any), FERRY_DTYPE_UINT8);
    assert_int_equal(ferry_tensor_shape(any)[0], FERRY_ANY_LENGTH);
    assert_null(ferry_tensor_data(any));
    assert_false(ferry_value_equal(any, three));
    assert_null(spec(FERRY_DTYPE_UINT8, -2));
    assert_null(spec(FERRY_DTYPE_COUNT, 1));
    assert_ok(try_echo(rig.client, "echo", FERRY_TUPLE(any, three), &last_error));
}

static void test_malformed_signature_is_refused(void **state) {
    assert_status(bind_checked(spec(FERRY_DTYPE_BOOL, 0), NULL), FERRY_INVALID_ARGUMENT);
    assert_status(bind_checked(FERRY_TUPLE(FERRY_LIST(floats(2))), NULL), FERRY_INVALID_ARGUMENT);
    assert_string_equal(last_error.message, "signature[0][0] must be a spec, not float32[2]");
    assert_status(bind_checked(NULL, INT(1)), FERRY_INVALID_ARGUMENT);
    assert_string_equal(last_error.message, "returns must be a spec, not the int 1");
}

static void test_call_is_checked_and_its_numbers_converted(void **state) {
    assert_ok(bind_checked(
        FERRY_TUPLE(FERRY_LIST(spec(FERRY_DTYPE_INT16, 0)), spec(FERRY_DTYPE_FLOAT32, 3)), NULL));
    rig_start();
    ferry_value *scalar = ferry_tensor_create(FERRY_DTYPE_INT16, 0, NULL, &(int16_t){-7});
    assert_returns(submit("checked", FERRY_TUPLE(FERRY_LIST(INT(-7)), floats(3))),
                   FERRY_TUPLE(FERRY_LIST(scalar), floats(3)));
    assert_fails(submit("checked", FERRY_TUPLE(FERRY_LIST(INT(-7)), floats(4))),
                 FERRY_INVALID_ARGUMENT);
    assert_string_equal(last_error.message, "args[1] must be float32[3], not float32[4]");
    assert_int_equal(rig_stat("checked", "batches"), 1);
}

static void test_result_is_checked(void **state) {
    assert_ok(bind_checked(NULL, FERRY_TUPLE(spec(FERRY_DTYPE_FLOAT32, FERRY_ANY_LENGTH))));
    rig_start();
    assert_returns(submit("checked", FERRY_TUPLE(floats(2))), FERRY_TUPLE(floats(2)));
    assert_fails(submit("checked", FERRY_TUPLE(INT(1))), FERRY_INVALID_ARGUMENT);
    assert_string_equal(last_error.message, "result[0] must be float32[?], not the int 1");
}

static void test_pause_waits_for_running_batches_and_holds_new_ones(void **state) {
    ferry_future *running = submit("hold", FERRY_TUPLE(INT(1)));
    assert_true(counter_await(&rig.entered, 1));
    assert_status(ferry_server_pause(rig.server, "hold", ferry_now_ns(), &last_error),
                  FERRY_DEADLINE_EXCEEDED);
    counter_raise(&rig.gate);
    assert_ok(ferry_server_pause(rig.server, "hold", patiently(), &last_error));
    assert_returns(running, FERRY_TUPLE(INT(1)));
    ferry_future *held = submit("hold", FERRY_TUPLE(INT(2)));
    assert_next_call_works();
    assert_int_equal(rig_stat("hold", "pending"), 1);
    ferry_server_resume(rig.server, "hold");
    assert_returns(held, FERRY_TUPLE(INT(2)));
}

static void test_inline_method_cannot_pause(void **state) {
    assert_status(ferry_server_pause(rig.server, "ping", patiently(), &last_error),
                  FERRY_FAILED_PRECONDITION);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        started_test(test_spec_is_a_value),
        rig_test(test_malformed_signature_is_refused),
        rig_test(test_call_is_checked_and_its_numbers_converted),
        rig_test(test_result_is_checked),
        started_test(test_pause_waits_for_running_batches_and_holds_new_ones),
        started_test(test_inline_method_cannot_pause),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
