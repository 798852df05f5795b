// What a call carries there and back, on each link.
#include "rig.h"

static void assert_block_echoes(size_t size_bytes) {
    ferry_value *args = FERRY_TUPLE(random_block(size_bytes, size_bytes));
    if (try_echo(rig.client, "echo", args, &last_error) != FERRY_OK) {
        fail_msg("%zu bytes: %s", size_bytes, last_error.message);
    }
}

static void test_client_reports_its_link_once_connected(void **state) {
    assert_null(ferry_client_transport(rig.client));
    assert_ok(ferry_client_connect(rig.client, patiently(), &last_error));
    assert_string_equal(ferry_client_transport(rig.client), rig.transport);
    rig_await_connections(1);
}

static void test_no_arguments_arrive_as_an_empty_tuple(void **state) {
    assert_returns(submit("echo", NULL), ferry_tuple_create(0, NULL));
}

static void test_small_sizes_echo(void **state) {
    for (size_t size_bytes = 0; size_bytes < 300; size_bytes++) {
        assert_block_echoes(size_bytes);
    }
}

// Headers count towards the boundaries, so the sweep starts well below each.
static void test_sizes_around_each_boundary_echo(void **state) {
    const size_t boundaries[] = {16 * KIB, 64 * KIB, MIB};
    for (size_t i = 0; i < LENGTH(boundaries); i++) {
        for (size_t size = boundaries[i] - 200; size <= boundaries[i] + 16; size++) {
            assert_block_echoes(size);
        }
    }
}

static void test_tens_of_mebibytes_echo(void **state) {
    assert_block_echoes(48 * MIB + 1);
    assert_block_echoes(20 * MIB);
}

static void test_large_strings_and_bytes_echo(void **state) {
    char *text = malloc(3 * MIB);
    assert_non_null(text);
    memset(text, 'x', 3 * MIB);
    ferry_value *args =
        FERRY_TUPLE(ferry_string_create_sized(text, 3 * MIB), ferry_bytes_create(text, MIB + 1));
    free(text);
    assert_ok(try_echo(rig.client, "echo", args, &last_error));
}

// More than one `writev` can take.
static void test_thousands_of_tensors_echo(void **state) {
    ferry_value *items[3000];
    for (size_t i = 0; i < LENGTH(items); i++) {
        items[i] = random_block(i, i % 2 ? i % 50 : 5 * KIB + i);
    }
    assert_ok(try_echo(rig.client, "echo", ferry_tuple_create(LENGTH(items), items), &last_error));
}

static void test_any_value_survives_the_link(void **state) {
    for (uint64_t seed = 0; seed < 600; seed++) {
        ferry_value *args = FERRY_TUPLE(random_value(&(uint64_t){seed}, 4, seed % 10 ? 4 : 30));
        if (try_echo(rig.client, "echo", args, &last_error) != FERRY_OK) {
            fail_msg("seed %d: %s", (int)seed, last_error.message);
        }
    }
}

static void test_mixed_sizes_in_flight_do_not_mingle(void **state) {
    ferry_future *futures[300];
    size_t sizes[LENGTH(futures)];
    uint64_t seed = 1;
    for (size_t i = 0; i < LENGTH(futures); i++) {
        sizes[i] = random_below(&seed, (size_t)4 << random_below(&seed, 20));
        futures[i] = submit("echo", FERRY_TUPLE(random_block(i, sizes[i])));
    }
    for (size_t i = 0; i < LENGTH(futures); i++) {
        assert_returns(futures[i], FERRY_TUPLE(random_block(i, sizes[i])));
    }
}

static void test_arguments_may_change_once_submit_returns(void **state) {
    // The first is submitted before there is a connection.
    const size_t sizes[] = {MIB, 16, 20 * KIB, 24 * MIB};
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        ferry_value *block = random_block(i, sizes[i]);
        ferry_future *future = submit("echo", FERRY_TUPLE(ferry_value_retain(block)));
        memset(ferry_tensor_data(block), 0, sizes[i]);
        assert_returns(future, FERRY_TUPLE(random_block(i, sizes[i])));
        ferry_value_release(block);
    }
}

static void test_result_may_change_once_reply_returns(void **state) {
    ferry_future *future = submit("queued", NULL);
    ferry_batch *batch = rig_next_batch();
    ferry_value *block = random_block(1, 24 * MIB);
    assert_ok(ferry_batch_reply(batch, block, &last_error));
    memset(ferry_tensor_data(block), 0, 24 * MIB);
    assert_returns(future, random_block(1, 24 * MIB));
    ferry_value_release(block);
    ferry_batch_destroy(batch);
}

// There are more results than shared memory has blocks to lend.
static void test_results_stay_right_after_both_ends_close(void **state) {
    ferry_value *results[1300];
    for (size_t i = 0; i < LENGTH(results); i++) {
        assert_ok(finish(submit("echo", FERRY_TUPLE(random_block(i, 20 * KIB))), &results[i]));
    }
    ferry_client_close(rig.client);
    rig_await_connections(0);
    rig_create_server(NULL);
    for (size_t i = 0; i < LENGTH(results); i++) {
        assert_value(results[i], FERRY_TUPLE(random_block(i, 20 * KIB)));
        memset(ferry_tensor_data(ferry_value_item(results[i], 0)), 0, 20 * KIB);
        ferry_value_release(results[i]);
    }
}

static void test_kept_arguments_stay_right_after_the_client_goes(void **state) {
    ferry_future *future = submit("queued", FERRY_TUPLE(random_block(1, MIB)));
    ferry_batch *batch = rig_next_batch();
    ferry_value *kept = ferry_value_retain(ferry_value_item(ferry_batch_args(batch), 0));
    echo_batch(batch);
    assert_ok(finish(future, NULL));
    assert_block_echoes(MIB);
    ferry_client_close(rig.client);
    rig_await_connections(0);
    assert_value(kept, random_block(1, MIB));
    ferry_value_release(kept);
}

static void test_unknown_name_lists_near_names(void **state) {
    assert_fails(submit("ecko", NULL), FERRY_NOT_FOUND);
    assert_mentions("ecko");
    assert_mentions("echo");
    assert_false(last_error.may_have_run);
    assert_next_call_works();
}

static ferry_status refuse(void *context, const ferry_value *args, const ferry_value *kwargs,
                           ferry_value **out_result, ferry_error *error) {
    return ferry_fail(error, FERRY_PERMISSION_DENIED, "not today");
}

static ferry_status return_null(void *context, const ferry_value *args, const ferry_value *kwargs,
                                ferry_value **out_result, ferry_error *error) {
    *out_result = NULL;
    return FERRY_OK;
}

static void test_handler_failure_reaches_the_caller(void **state) {
    assert_ok(ferry_server_bind(rig.server, "refuse", refuse, NULL, NULL, &last_error));
    assert_ok(ferry_server_bind(rig.server, "null", return_null, NULL, NULL, &last_error));
    rig_start();
    assert_fails(submit("refuse", NULL), FERRY_PERMISSION_DENIED);
    assert_mentions("not today");
    assert_true(last_error.may_have_run);
    assert_fails(submit("null", NULL), FERRY_RESOURCE_EXHAUSTED);
    assert_next_call_works();
    assert_int_equal(rig_stat("refuse", "errors"), 1);
    assert_int_equal(rig_stat("echo", "errors"), 0);
}

static void test_malformed_request_is_refused_at_submit(void **state) {
    ferry_value *list = FERRY_LIST(INT(1));
    const ferry_request requests[] = {
        {.method = NULL}, {.method = "echo", .args = list}, {.method = "echo", .kwargs = list}};
    for (size_t i = 0; i < LENGTH(requests); i++) {
        ferry_future *future = NULL;
        assert_status(ferry_client_submit(rig.client, &requests[i], &future, &last_error),
                      FERRY_INVALID_ARGUMENT);
    }
    ferry_value_release(list);
    assert_next_call_works();
}

static ferry_future *submit_keywords(const char *method, ferry_value *args, ferry_value *kwargs) {
    return submit_request(rig.client,
                          (ferry_request){.method = method, .args = args, .kwargs = kwargs});
}

static void test_keywords_move_to_their_positions(void **state) {
    ferry_method_options options = {.parameters = (const char *[]){"a", "b", "c", NULL}};
    assert_ok(ferry_server_bind(rig.server, "abc", echo_handler, NULL, &options, &last_error));
    rig_start();
    assert_returns(submit_keywords("abc", FERRY_TUPLE(INT(1)),
                                   FERRY_MAP(TEXT("c"), INT(3), TEXT("b"), INT(2))),
                   FERRY_TUPLE(INT(1), INT(2), INT(3)));
    assert_fails(submit_keywords("abc", NULL, FERRY_MAP(TEXT("bogus"), INT(1))),
                 FERRY_INVALID_ARGUMENT);
    assert_mentions("bogus");
    assert_fails(submit_keywords("abc", FERRY_TUPLE(INT(1)), FERRY_MAP(TEXT("a"), INT(1))),
                 FERRY_INVALID_ARGUMENT);
}

static void test_kept_keywords_reach_the_method(void **state) {
    ferry_method_options options = {.collate = FERRY_COLLATE_NONE, .keeps_keywords = true};
    assert_ok(ferry_server_bind_queue(rig.server, "any", rig.queue, &options, &last_error));
    rig_start();
    ferry_future *future = submit_keywords("any", NULL, FERRY_MAP(TEXT("x"), VECTOR(1)));
    ferry_batch *batch = rig_next_batch();
    assert_value(ferry_batch_kwargs(batch), FERRY_MAP(TEXT("x"), VECTOR(1)));
    echo_batch(batch);
    assert_ok(finish(future, NULL));
}

static ferry_status echo_keywords(void *context, const ferry_value *args, const ferry_value *kwargs,
                                  ferry_value **out_result, ferry_error *error) {
    *out_result = ferry_value_retain(kwargs) ?: ferry_none_create();
    return FERRY_OK;
}

static void test_parameters_that_may_be_left_out_arrive_as_keywords(void **state) {
    ferry_value *spec = ferry_spec_create(FERRY_DTYPE_INT32, SHAPE(1));
    ferry_value *keywords = FERRY_MAP(TEXT("gain"), spec, TEXT("any"), ferry_bool_create(true));
    ferry_method_options options = {.parameters = (const char *[]){"x", NULL},
                                    .keywords = keywords,
                                    .returns = spec,
                                    .returns_are_hints = true};
    assert_ok(ferry_server_bind(rig.server, "f", echo_keywords, NULL, &options, &last_error));
    options.keywords = spec;
    assert_status(ferry_server_bind(rig.server, "g", echo_keywords, NULL, &options, &last_error),
                  FERRY_INVALID_ARGUMENT);
    ferry_value_release(keywords);
    rig_start();
    assert_returns(submit("f", FERRY_TUPLE(INT(1), ferry_none_create())), ferry_none_create());
    assert_returns(submit_keywords("f", FERRY_TUPLE(INT(1), FERRY_LIST(INT(10))),
                                   FERRY_MAP(TEXT("any"), TEXT("word"))),
                   FERRY_MAP(TEXT("gain"), VECTOR(10), TEXT("any"), TEXT("word")));
    assert_fails(submit_keywords("f", FERRY_TUPLE(INT(1)), FERRY_MAP(TEXT("gian"), INT(1))),
                 FERRY_INVALID_ARGUMENT);
    assert_mentions("\"x\" and optionally \"gain\", \"any\"");
}

static void test_slow_method_delays_no_other(void **state) {
    ferry_future *slow = submit("hold", FERRY_TUPLE(INT(1)));
    assert_true(counter_await(&rig.entered, 1));
    assert_next_call_works();
    rig_replace_client((ferry_client_options){0});
    assert_next_call_works();
    assert_false(ferry_future_is_done(slow));
    counter_raise(&rig.gate);
    assert_returns(slow, FERRY_TUPLE(INT(1)));
}

static ferry_status echo_tagged(task *self, ferry_error *error) {
    ferry_status status = FERRY_OK;
    for (int i = 0; i < 300 && status == FERRY_OK; i++) {
        uint64_t tag = (uint64_t)self->number * 1000 + i;
        ferry_value *args = FERRY_TUPLE(random_block(tag, i % 30 ? 64 : 300 * KIB));
        status = try_echo(rig.client, i % 3 ? "echo" : "ping", args, error);
    }
    return status;
}

static void test_threads_share_one_client_and_get_their_own_results(void **state) {
    run_tasks(12, echo_tagged, NULL);
    assert_int_equal(rig_stat("echo", "calls"), 12 * 200);
    rig_await_connections(1);
}

static void test_client_can_fetch_methods_and_statistics(void **state) {
    ferry_method_options options = {.batch_size = 8, .doc = "Echoes rows."};
    assert_ok(ferry_server_bind(rig.server, "rows", echo_handler, NULL, &options, &last_error));
    rig_start();
    assert_next_call_works();

    ferry_value *methods = NULL;
    assert_ok(finish(submit(FERRY_METHOD_METHODS, NULL), &methods));
    const ferry_value *rows = ferry_map_find(methods, "rows");
    assert_value(ferry_map_find(rows, "batch_size"), INT(8));
    assert_value(ferry_map_find(rows, "collate"), TEXT("stack"));
    assert_value(ferry_map_find(rows, "doc"), TEXT("Echoes rows."));
    assert_null(ferry_map_find(methods, FERRY_METHOD_STATS));
    ferry_value_release(methods);

    ferry_value *stats = NULL;
    assert_ok(finish(submit(FERRY_METHOD_STATS, NULL), &stats));
    assert_value(ferry_map_find(stats, "connections"), INT(1));
    const ferry_value *echo = ferry_map_find(ferry_map_find(stats, "methods"), "echo");
    assert_value(ferry_map_find(echo, "calls"), INT(1));
    ferry_value_release(stats);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        started_test(test_client_reports_its_link_once_connected),
        started_test(test_no_arguments_arrive_as_an_empty_tuple),
        started_test(test_small_sizes_echo),
        started_test(test_sizes_around_each_boundary_echo),
        started_test(test_tens_of_mebibytes_echo),
        started_test(test_large_strings_and_bytes_echo),
        started_test(test_thousands_of_tensors_echo),
        started_test(test_any_value_survives_the_link),
        started_test(test_mixed_sizes_in_flight_do_not_mingle),
        started_test(test_arguments_may_change_once_submit_returns),
        started_test(test_result_may_change_once_reply_returns),
        started_test(test_results_stay_right_after_both_ends_close),
        started_test(test_kept_arguments_stay_right_after_the_client_goes),
        started_test(test_unknown_name_lists_near_names),
        rig_test(test_handler_failure_reaches_the_caller),
        started_test(test_malformed_request_is_refused_at_submit),
        rig_test(test_keywords_move_to_their_positions),
        rig_test(test_kept_keywords_reach_the_method),
        rig_test(test_parameters_that_may_be_left_out_arrive_as_keywords),
        started_test(test_slow_method_delays_no_other),
        started_test(test_threads_share_one_client_and_get_their_own_results),
        rig_test(test_client_can_fetch_methods_and_statistics),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
