// The gRPC frontend, for clients that keep to the protocol.
#include "grpc_client.h"

#include "frontend/grpc/http2/message.h"

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define SERVING "\x08\x01"
#define NOT_SERVING "\x08\x02"

static grpc_client *client;

static void start(void) {
    rig_start_grpc();
    client = grpc_connect();
}

static int start_rig(void **state) {
    rig_setup(state);
    start();
    return 0;
}

static int end_rig(void **state) {
    if (client) {
        grpc_disconnect(client);
    }
    client = NULL;
    return rig_teardown(state);
}

#define own_test(test) cmocka_unit_test_setup_teardown(test, rig_setup, end_rig)
#define frontend_test(test) cmocka_unit_test_setup_teardown(test, start_rig, end_rig)

static grpc_call *unary(plain_request request) {
    return grpc_end(grpc_send(grpc_open(client, PLAIN_CALL), request));
}

static void check_echo(plain_request request) {
    grpc_call *call = unary(request);
    grpc_assert_echo(call, request);
    assert_ok(grpc_finish(call));
}

static void await_pending(const char *method, int64_t count) {
    grpc_await(client, rig_stat(method, "pending") == count);
}

static ferry_batch *next_batch(void) {
    ferry_batch *batch = NULL;
    grpc_await(client, ferry_queue_get(rig.queue, 0, 0, &batch, NULL) == FERRY_OK);
    return batch;
}

static void test_messages_of_any_size_come_back(void **state) {
    const size_t sizes[] = {0, 1, 2 * KIB, 16 * KIB, 65519, 64 * KIB, 300 * KIB, 3 * MIB + 1};
    for (size_t index = 0; index < LENGTH(sizes); index++) {
        check_echo((plain_request){.method = "echo", .size_bytes = sizes[index], .seed = index});
        check_echo((plain_request){.method = "ping", .size_bytes = sizes[index], .seed = index});
    }
    assert_int_equal(rig_stat("echo", "calls"), LENGTH(sizes));
    assert_int_equal(rig_stat(NULL, "connections"), 1);
    assert_next_call_works();
    assert_int_equal(rig_stat(NULL, "connections"), 2);
}

static void test_a_message_may_come_byte_by_byte(void **state) {
    plain_request request = {.method = "echo", .size_bytes = 3};
    stream whole = {0};
    stream_add_request(&whole, request);
    grpc_call *call = grpc_open(client, PLAIN_CALL);
    for (size_t index = 0; index < whole.size_bytes; index++) {
        grpc_send_bytes(call, whole.bytes + index, 1);
        grpc_settle(client);
    }
    stream_clear(&whole);
    grpc_assert_echo(call, request);
    assert_ok(grpc_finish(call));
}

static void test_grpc_and_native_calls_share_a_batch(void **state) {
    ferry_method_options options = {.batch_size = 4, .max_wait_ns = FERRY_FOREVER};
    assert_ok(ferry_server_bind(rig.server, "batched", echo_handler, NULL, &options, &last_error));
    start();
    ferry_future *native = submit("batched", FERRY_TUPLE(random_block(1, 8)));
    plain_request request = {.method = "batched", .size_bytes = 8, .seed = 2, .calls = 3};
    check_echo(request);
    assert_returns(native, FERRY_TUPLE(random_block(1, 8)));
    assert_int_equal(rig_stat("batched", "batches"), 1);
}

static void test_a_streams_replies_keep_the_order_of_its_requests(void **state) {
    grpc_call *call = grpc_open(client, PLAIN_STREAM);
    const plain_request requests[] = {{.method = "queued", .size_bytes = 5, .seed = 1},
                                      {.method = "ping", .size_bytes = 200 * KIB, .seed = 2},
                                      {.method = "echo", .zero_bytes = MIB},
                                      {.method = "ping", .size_bytes = 7, .seed = 3}};
    for (size_t index = 0; index < LENGTH(requests); index++) {
        grpc_send(call, requests[index]);
    }
    grpc_end(call);
    grpc_await(client, rig_stat("ping", "calls") == 2);
    grpc_settle(client);
    assert_int_equal(call->replies.size_bytes, 0);
    echo_batch(next_batch());
    for (size_t index = 0; index < LENGTH(requests); index++) {
        grpc_assert_echo(call, requests[index]);
    }
    assert_ok(grpc_finish(call));
}

static void test_a_stream_outlives_a_failure_that_its_dialect_carries(void **state) {
    grpc_call *call =
        grpc_send(grpc_open(client, PLAIN_STREAM), (plain_request){.method = "queued"});
    ferry_batch_destroy(next_batch());
    grpc_assert_reply(call, "\x10\x01");
    grpc_assert_echo(grpc_send(call, (plain_request){.method = "echo"}), (plain_request){0});
    assert_ok(grpc_finish(grpc_end(call)));
}

static void test_a_streams_failure_follows_the_replies_before_it(void **state) {
    grpc_call *call =
        grpc_send(grpc_open(client, PLAIN_STREAM), (plain_request){.method = "queued"});
    grpc_send(grpc_send(call, (plain_request){.method = "nothing"}),
              (plain_request){.method = "ping"});
    grpc_settle(client);
    echo_batch(next_batch());
    grpc_assert_echo(call, (plain_request){0});
    assert_status(grpc_finish(call), FERRY_NOT_FOUND);
    assert_int_equal(rig_stat("ping", "calls"), 0);
}

static void test_the_first_failure_of_several_calls_cancels_the_rest(void **state) {
    grpc_call *call = unary((plain_request){.method = "queued", .calls = 3});
    echo_batch(next_batch());
    ferry_batch_destroy(next_batch());
    assert_status(grpc_finish(call), FERRY_CANCELLED);
    assert_int_equal(rig_stat("queued", "pending"), 0);
    assert_status(grpc_finish(unary((plain_request){.method = "queued", .calls = 70000})),
                  FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("max_pending");
}

static void test_an_errors_text_stays_text_in_the_trailers(void **state) {
    grpc_call *call = unary((plain_request){.method = "queued"});
    ferry_error cause = {FERRY_DATA_LOSS, .message = " 5%\r\nx-forged: \xc3\xa9\xff "};
    ferry_batch *batch = next_batch();
    assert_ok(ferry_batch_fail(batch, &cause, NULL, &last_error));
    ferry_batch_destroy(batch);
    assert_status(grpc_finish(call), FERRY_DATA_LOSS);
    assert_string_equal(call->message, "%205%25%0D%0Ax-forged: %C3%A9%FF%20");

    call = unary((plain_request){.method = "queued"});
    memset(cause.message, '\n', sizeof cause.message);
    batch = next_batch();
    assert_ok(ferry_batch_fail(batch, &cause, NULL, &last_error));
    ferry_batch_destroy(batch);
    assert_status(grpc_finish(call), FERRY_DATA_LOSS);
    assert_int_equal(strlen(call->message), 3 * sizeof cause.message);
}

static void test_a_result_that_the_dialect_cannot_carry_is_an_error(void **state) {
    assert_status(grpc_finish(unary((plain_request){.method = FERRY_METHOD_STATS})),
                  FERRY_UNIMPLEMENTED);
    assert_mentions("cannot carry");
}

static void test_a_deadline_ends_a_call_wherever_it_is(void **state) {
    const char *paths[] = {PLAIN_CALL, PLAIN_STREAM};
    for (size_t index = 0; index < LENGTH(paths); index++) {
        grpc_call *call = grpc_open(client, paths[index], "grpc-timeout", "30m");
        assert_status(grpc_finish(grpc_send(call, (plain_request){.method = "queued"})),
                      FERRY_DEADLINE_EXCEEDED);
        assert_int_equal(call->replies.size_bytes, 0);
        assert_int_equal(rig_stat("queued", "pending"), 0);
        call = grpc_open(client, paths[index], "grpc-timeout", "1u");
        assert_status(grpc_finish(grpc_send_bytes(call, "\0\0", 2)), FERRY_DEADLINE_EXCEEDED);
    }
}

static void keep_deadline(void *deadline_ns, ferry_call *call) {
    *(int64_t *)deadline_ns = ferry_call_deadline_ns(call);
    ferry_call_reply(call, ferry_call_args(call));
}

static void test_timeouts_have_units_and_saturate(void **state) {
    int64_t deadline_ns = 0;
    assert_ok(ferry_server_bind_inline(rig.server, "when", keep_deadline, &deadline_ns, NULL,
                                       &last_error));
    start();
    const char *hours[] = {"1H", "60M", "3600S", "03600000m", "99999999H"};
    for (size_t index = 0; index < LENGTH(hours); index++) {
        int64_t timeout_ns = index < 4 ? 3600 * FERRY_SECOND : FERRY_FOREVER;
        int64_t earliest_ns = ferry_deadline_after(timeout_ns);
        grpc_call *call = grpc_open(client, PLAIN_CALL, "grpc-timeout", hours[index]);
        assert_ok(grpc_finish(grpc_end(grpc_send(call, (plain_request){.method = "when"}))));
        ferry_lock();
        int64_t seen_ns = deadline_ns;
        ferry_unlock();
        assert_in_range(seen_ns, earliest_ns, ferry_deadline_after(timeout_ns));
    }
}

static void test_a_reset_or_a_disconnect_cancels_waiting_calls(void **state) {
    grpc_call *call = unary((plain_request){.method = "queued", .calls = 2});
    grpc_send(grpc_open(client, PLAIN_STREAM), (plain_request){.method = "queued"});
    await_pending("queued", 3);
    ferry_batch *running = rig_next_batch();
    grpc_cancel(call);
    grpc_settle(client);
    assert_int_equal(rig_stat("queued", "pending"), 1);
    grpc_disconnect(client);
    client = NULL;
    rig_await_pending("queued", 0);
    rig_await_connections(0);
    echo_batch(running);
}

static void test_a_fast_sender_waits_for_the_budget(void **state) {
    enum {
        CALLS = 12
    };
    rig_create_server(&(ferry_server_options){.max_buffered_bytes = 3 * MIB});
    start();
    grpc_call *calls[CALLS];
    for (size_t index = 0; index < CALLS; index++) {
        calls[index] =
            unary((plain_request){.method = "queued", .size_bytes = 400 * KIB, .seed = index});
    }
    grpc_await(client, rig_stat("queued", "pending") > 0);
    grpc_settle(client);
    assert_in_range(rig_stat("queued", "pending"), 1, 4);
    assert_int_equal(calls[CALLS - 1]->sent_bytes, NGHTTP2_INITIAL_WINDOW_SIZE);
    assert_next_call_works();
    for (size_t index = 0; index < CALLS; index++) {
        echo_batch(next_batch());
    }
    for (size_t index = 0; index < CALLS; index++) {
        grpc_assert_echo(calls[index], (plain_request){.size_bytes = 400 * KIB, .seed = index});
    }
}

static void test_tiny_messages_that_expand_wait_for_the_budget(void **state) {
    enum {
        CALLS = 4
    };
    rig_create_server(&(ferry_server_options){.max_buffered_bytes = MIB});
    start();
    plain_request request = {.method = "queued", .zero_bytes = MIB};
    grpc_call *calls[CALLS];
    for (size_t index = 0; index < CALLS; index++) {
        calls[index] = unary(request);
    }
    for (size_t index = 0; index < CALLS; index++) {
        grpc_await(client, rig_stat("queued", "pending") > 0);
        grpc_settle(client);
        assert_int_equal(rig_stat("queued", "pending"), 1);
        echo_batch(next_batch());
        grpc_assert_echo(calls[index], request);
    }
}

static void test_a_client_that_does_not_read_has_its_calls_held_back(void **state) {
    enum {
        CALLS = 50
    };
    rig_create_server(&(ferry_server_options){.max_buffered_bytes = 2 * MIB});
    start();
    client->withholds_window = true;
    plain_request request = {.method = "echo", .zero_bytes = 100 * KIB};
    grpc_call *call = grpc_open(client, PLAIN_STREAM);
    for (size_t index = 0; index < CALLS; index++) {
        grpc_send(call, request);
    }
    grpc_await(client, client->withheld_bytes == NGHTTP2_INITIAL_WINDOW_SIZE);
    grpc_settle(client);
    assert_in_range(rig_stat("echo", "calls"), 1, 20);
    assert_next_call_works();
    grpc_open_window(client);
    for (size_t index = 0; index < CALLS; index++) {
        grpc_assert_echo(call, request);
    }
}

static void test_a_deadline_frees_a_reply_that_is_not_read(void **state) {
    client->withholds_window = true;
    grpc_call *call = grpc_open(client, PLAIN_CALL, "grpc-timeout", "200m");
    grpc_end(grpc_send(call, (plain_request){.method = "ping", .zero_bytes = 100 * KIB}));
    assert_status(grpc_finish(call), FERRY_ABORTED);
    assert_int_equal(call->reset_code, NGHTTP2_CANCEL);
}

static void test_stop_drains_accepted_calls_and_ends_streams(void **state) {
    plain_request request = {.method = "queued", .size_bytes = 2 * MIB};
    grpc_call *accepted = unary(request);
    grpc_call *idle = grpc_open(client, PLAIN_STREAM);
    grpc_call *late = grpc_open(client, PLAIN_CALL);
    grpc_call *watch = grpc_end(grpc_send_bytes(grpc_open(client, HEALTH_WATCH), "\0\0\0\0", 5));
    grpc_assert_reply(watch, SERVING);
    await_pending("queued", 1);
    task stopper = {.run = rig_stop};
    task_start(&stopper);
    grpc_assert_reply(watch, NOT_SERVING);
    assert_status(grpc_finish(watch), FERRY_UNAVAILABLE);
    grpc_await(client, client->goaways == 2);
    assert_ok(grpc_finish(grpc_send(late, (plain_request){.method = "ping"})));

    echo_batch(rig_next_batch());
    grpc_assert_echo(accepted, request);
    assert_ok(grpc_finish(accepted));
    assert_status(grpc_finish(idle), FERRY_UNAVAILABLE);
    grpc_await(client, client->is_closed);
    assert_int_equal(client->goaway_code, NGHTTP2_NO_ERROR);
    assert_int_equal(client->goaway_last_id, watch->id);
    grpc_disconnect(client);
    client = NULL;
    assert_ok(task_join(&stopper));
}

// The whole reply fits the server's socket. Closing that would answer the client's next frame with
// a reset, and drop what is left.
static void test_stop_waits_for_a_reply_that_a_slow_link_has_yet_to_carry(void **state) {
    if (strcmp(rig.transport, "unix") == 0) {
        skip();
    }
    setsockopt(client->fd, SOL_SOCKET, SO_RCVBUF, &(int){64 * KIB}, sizeof(int));
    nghttp2_settings_entry wide = {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, MIB};
    nghttp2_submit_settings(client->http2, NGHTTP2_FLAG_NONE, &wide, 1);
    nghttp2_submit_window_update(client->http2, NGHTTP2_FLAG_NONE, 0, MIB);
    plain_request request = {.method = "queued", .size_bytes = 400 * KIB};
    grpc_call *call = unary(request);
    echo_batch(next_batch());
    task stopper = {.run = rig_stop};
    task_start(&stopper);
    // Longer than a connection lingers after its last word.
    ferry_server_wait(rig.server, ferry_deadline_after(1200 * FERRY_MILLISECOND), NULL);
    nghttp2_submit_ping(client->http2, NGHTTP2_FLAG_NONE, NULL);
    assert_ok(grpc_finish(call));
    grpc_assert_echo(call, request);
    grpc_disconnect(client);
    client = NULL;
    assert_ok(task_join(&stopper));
}

static void test_calls_that_outlast_the_grace_are_unavailable(void **state) {
    grpc_call *call = unary((plain_request){.method = "queued"});
    ferry_batch *running = next_batch();
    ferry_server_stop(rig.server, 0);
    assert_status(grpc_finish(call), FERRY_UNAVAILABLE);
    assert_mentions("stopped before the call finished");
    echo_batch(running);
}

static void stop_now(void *context, ferry_call *call) {
    ferry_server_stop(rig.server, 0);
    ferry_call_reply(call, ferry_call_args(call));
}

static void test_an_inline_method_may_stop_the_server(void **state) {
    assert_ok(ferry_server_bind_inline(rig.server, "stop", stop_now, NULL, NULL, &last_error));
    start();
    grpc_call *call = grpc_open(client, PLAIN_STREAM);
    grpc_send(grpc_send(call, (plain_request){.method = "stop"}),
              (plain_request){.method = "ping"});
    assert_status(grpc_finish(call), FERRY_UNAVAILABLE);
    assert_int_equal(rig_stat("ping", "calls"), 0);
}

static void test_a_forked_child_leaves_the_connection_alone(void **state) {
    // The sanitizers' own locks do not survive a fork, so let every thread finish starting.
    counter_raise(&rig.gate);
    check_echo((plain_request){.method = "hold"});
    grpc_assert_call_works(client);
    grpc_call *call = unary((plain_request){.method = "queued"});
    await_pending("queued", 1);
    pid_t child = fork_at_rest();
    if (child == 0) {
        _exit(rig_stat(NULL, "connections") != 0 || rig_stat("queued", "pending") != 0);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    echo_batch(rig_next_batch());
    assert_ok(grpc_finish(call));
    assert_int_equal(client->goaways, 0);
}

static void test_the_frontend_is_installed_before_the_start_or_not_at_all(void **state) {
    rig_start();
    assert_status(ferry_grpc_install(rig.server, &last_error), FERRY_FAILED_PRECONDITION);
    if (strcmp(rig.transport, "tls") != 0) {
        client = grpc_connect();
        assert_status(grpc_finish(unary((plain_request){.method = "echo"})), FERRY_UNAVAILABLE);
    }
    assert_next_call_works();
}

static void test_lent_data_is_gathered_into_nested_fields(void **state) {
    ferry_value *block = random_block(1, 20 * KIB);
    ferry_grpc_reply reply = {0};
    ferry_proto_writer expected = {0};
    for (size_t size_bytes = 1; size_bytes <= 20 * KIB; size_bytes *= 5) {
        size_t outer = ferry_grpc_begin(&reply, 1);
        size_t inner = ferry_grpc_begin(&reply, 200);
        ferry_grpc_put_data(&reply, 3, ferry_tensor_data(block), size_bytes);
        ferry_grpc_end(&reply, inner);
        ferry_grpc_put_data(&reply, 4, ferry_tensor_data(block), 20 * KIB - size_bytes);
        ferry_grpc_end(&reply, ferry_grpc_begin(&reply, 5));
        ferry_grpc_end(&reply, outer);

        outer = ferry_proto_begin(&expected, 1);
        inner = ferry_proto_begin(&expected, 200);
        ferry_proto_put_bytes(&expected, 3, ferry_tensor_data(block), size_bytes);
        ferry_proto_end(&expected, inner);
        ferry_proto_put_bytes(&expected, 4, ferry_tensor_data(block), 20 * KIB - size_bytes);
        ferry_proto_put_bytes(&expected, 5, NULL, 0);
        ferry_proto_end(&expected, outer);
    }
    assert_int_equal(ferry_grpc_reply_size(&reply), expected.size_bytes);
    uint8_t *gathered = malloc(expected.size_bytes);
    ferry_grpc_reply_gather(&reply, gathered);
    assert_memory_equal(gathered, expected.data, expected.size_bytes);
    free(gathered);
    free(expected.data);
    ferry_grpc_reply_clear(&reply);
    ferry_value_release(block);
}

static void test_a_reply_that_its_prefix_cannot_measure_is_refused(void **state) {
    ferry_value *block = random_block(1, MIB);
    ferry_grpc_reply reply = {0};
    while (ferry_grpc_reply_size(&reply) <= UINT32_MAX) {
        ferry_grpc_put_data(&reply, 1, ferry_tensor_data(block), MIB);
    }
    ferry_grpc_message *message = NULL;
    assert_status(ferry_grpc_reply_pack(&reply, &message, &last_error), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("limit of 4 GiB");
    assert_null(message);
    ferry_value_release(block);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        frontend_test(test_messages_of_any_size_come_back),
        frontend_test(test_a_message_may_come_byte_by_byte),
        own_test(test_grpc_and_native_calls_share_a_batch),
        frontend_test(test_a_streams_replies_keep_the_order_of_its_requests),
        frontend_test(test_a_stream_outlives_a_failure_that_its_dialect_carries),
        frontend_test(test_a_streams_failure_follows_the_replies_before_it),
        frontend_test(test_the_first_failure_of_several_calls_cancels_the_rest),
        frontend_test(test_an_errors_text_stays_text_in_the_trailers),
        frontend_test(test_a_result_that_the_dialect_cannot_carry_is_an_error),
        frontend_test(test_a_deadline_ends_a_call_wherever_it_is),
        own_test(test_timeouts_have_units_and_saturate),
        frontend_test(test_a_reset_or_a_disconnect_cancels_waiting_calls),
        own_test(test_a_fast_sender_waits_for_the_budget),
        own_test(test_tiny_messages_that_expand_wait_for_the_budget),
        own_test(test_a_client_that_does_not_read_has_its_calls_held_back),
        frontend_test(test_a_deadline_frees_a_reply_that_is_not_read),
        frontend_test(test_stop_drains_accepted_calls_and_ends_streams),
        frontend_test(test_stop_waits_for_a_reply_that_a_slow_link_has_yet_to_carry),
        frontend_test(test_calls_that_outlast_the_grace_are_unavailable),
        own_test(test_an_inline_method_may_stop_the_server),
        frontend_test(test_a_forked_child_leaves_the_connection_alone),
        own_test(test_the_frontend_is_installed_before_the_start_or_not_at_all),
        cmocka_unit_test(test_lent_data_is_gathered_into_nested_fields),
        cmocka_unit_test(test_a_reply_that_its_prefix_cannot_measure_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
