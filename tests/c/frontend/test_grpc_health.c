// What gRPC clients are told of a server: its health, and that it stops.
#include "grpc_client.h"

#include "rpc/server/server.h"

#define SERVING "\x08\x01"
#define NOT_SERVING "\x08\x02"
#define TOKEN "secret"

static grpc_client *client;

// A stop waits for the client's answer however long this machine stalls.
static void start(const char *token) {
    rig_create_server(&(ferry_server_options){.token = token});
    rig.server->answer_timeout_ns = PATIENCE_NS;
    rig_start_grpc();
    client = grpc_connect();
}

static void disconnect(void) {
    if (client) {
        grpc_disconnect(client);
    }
    client = NULL;
}

static int end_rig(void **state) {
    disconnect();
    return rig_teardown(state);
}

#define health_test(test) cmocka_unit_test_setup_teardown(test, rig_setup, end_rig)

static grpc_call *ask(const char *path, const char *service) {
    uint8_t size = (uint8_t)strlen(service);
    grpc_call *call = grpc_open(client, path);
    grpc_send_bytes(call, (uint8_t[]){0, 0, 0, 0, size + 2, '\n', size}, 7);
    return grpc_end(grpc_send_bytes(call, service, size));
}

static void change(const char *name, void (*hold_or_release)(ferry_readiness *)) {
    ferry_method *method = NULL;
    ferry_lock();
    ferry_methods_find(&rig.server->methods, name, strlen(name), &method, NULL);
    hold_or_release(&method->stats.readiness);
    ferry_unlock();
}

static void test_each_method_has_its_own_health_and_the_server_the_worst(void **state) {
    start(NULL);
    grpc_call *whole = ask(HEALTH_WATCH, "");
    grpc_call *echo = ask(HEALTH_WATCH, "echo");
    grpc_call *hold = ask(HEALTH_WATCH, "hold");
    grpc_assert_reply(whole, SERVING);
    grpc_assert_reply(echo, SERVING);
    grpc_assert_reply(hold, SERVING);

    change("hold", ferry_readiness_hold);
    grpc_assert_reply(whole, NOT_SERVING);
    grpc_assert_reply(hold, NOT_SERVING);
    grpc_assert_reply(ask(HEALTH_CHECK, "echo"), SERVING);

    // A watch hears only of changes.
    ferry_server_set_ready(rig.server, false);
    grpc_assert_reply(echo, NOT_SERVING);
    change("hold", ferry_readiness_release);
    grpc_assert_reply(ask(HEALTH_CHECK, "hold"), NOT_SERVING);
    grpc_assert_call_works(client);
    ferry_server_set_ready(rig.server, true);
    grpc_assert_reply(whole, SERVING);
    grpc_assert_reply(echo, SERVING);
    grpc_assert_reply(hold, SERVING);
}

static void test_a_watcher_that_does_not_read_is_ended(void **state) {
    start(NULL);
    nghttp2_settings_entry shut = {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, 0};
    nghttp2_submit_settings(client->http2, NGHTTP2_FLAG_NONE, &shut, 1);
    grpc_call *watch = ask(HEALTH_WATCH, "");
    grpc_settle(client);
    for (int turn = 0; turn < 100; turn++) {
        ferry_server_set_ready(rig.server, turn % 2);
    }
    nghttp2_submit_window_update(client->http2, NGHTTP2_FLAG_NONE, watch->id, KIB);
    assert_status(grpc_finish(watch), FERRY_UNAVAILABLE);
    assert_mentions("does not read");
}

static void test_only_the_whole_servers_health_needs_no_token(void **state) {
    start(TOKEN);
    grpc_assert_reply(ask(HEALTH_CHECK, ""), SERVING);
    char long_name[100] = "";
    memset(long_name, 'a', sizeof long_name - 1);
    const char *const names[] = {"echo", "missing", long_name};
    for (size_t index = 0; index < FERRY_LENGTH(names); index++) {
        assert_status(grpc_finish(ask(HEALTH_CHECK, names[index])), FERRY_UNAUTHENTICATED);
        assert_status(grpc_finish(ask(HEALTH_WATCH, names[index])), FERRY_UNAUTHENTICATED);
    }
    assert_status(grpc_finish(grpc_unary(client, .method = "echo")), FERRY_UNAUTHENTICATED);
    grpc_call *wrong = grpc_open(client, HEALTH_CHECK, "authorization", "Bearer wrong");
    assert_status(grpc_finish(wrong), FERRY_UNAUTHENTICATED);

    for (int count = 0; count < 16; count++) {
        grpc_assert_reply(ask(HEALTH_WATCH, ""), SERVING);
    }
    assert_status(grpc_finish(ask(HEALTH_WATCH, "")), FERRY_RESOURCE_EXHAUSTED);
    assert_int_equal(rig_stat(NULL, "connections"), 0);
}

static void test_a_watch_without_the_token_hears_of_a_stop(void **state) {
    start(TOKEN);
    grpc_call *watch = ask(HEALTH_WATCH, "");
    grpc_assert_reply(watch, SERVING);
    assert_int_equal(client->goaways, 0);
    task stopper = {.run = rig_stop};
    task_start(&stopper);
    grpc_assert_reply(watch, NOT_SERVING);
    assert_status(grpc_finish(watch), FERRY_UNAVAILABLE);
    disconnect();
    assert_ok(task_join(&stopper));
}

static void test_a_watch_without_the_token_outlasts_the_time_to_show_it(void **state) {
    start(TOKEN);
    ferry_lock();
    rig.server->trust_timeout_ns = 100 * FERRY_MILLISECOND;
    ferry_unlock();
    grpc_call *watch;
    size_t size_bytes;
    do { // The time may be over before a stalled client has asked.
        disconnect();
        client = grpc_connect();
        watch = ask(HEALTH_WATCH, "");
    } while (!grpc_next_reply(watch, &size_bytes));
    grpc_client *later = grpc_connect();
    grpc_await(later, later->is_closed);
    grpc_disconnect(later);
    ferry_server_set_ready(rig.server, false);
    grpc_assert_reply(watch, NOT_SERVING);
    assert_int_equal(client->goaways, 0);
}

// The client reads nothing until the test lets it, so its calls cross the notice.
static void test_calls_that_cross_the_notice_of_a_stop_are_served(void **state) {
    start(NULL);
    grpc_assert_call_works(client);
    grpc_settle(client);
    task stopper = {.run = rig_stop};
    task_start(&stopper);
    while (ferry_server_is_ready(rig.server)) {
        ferry_server_wait(rig.server, ferry_deadline_after(FERRY_MILLISECOND), NULL);
    }
    plain_request large = {.method = "echo", .size_bytes = MIB};
    grpc_call *crossing = grpc_end(grpc_send(grpc_open(client, PLAIN_CALL), large));
    grpc_call *slow = grpc_open(client, PLAIN_CALL);
    grpc_call *two_way = grpc_open(client, PLAIN_STREAM);
    grpc_await(client, client->goaways == 2);
    assert_int_equal(client->goaway_last_id, two_way->id);
    grpc_assert_echo(crossing, large);

    plain_request small = {.method = "echo"};
    grpc_assert_reply(grpc_end(grpc_send(two_way, small)),
                      (char[]){PLAIN_FAILURE << 3, FERRY_UNAVAILABLE, 0});
    grpc_assert_echo(grpc_end(grpc_send(slow, small)), small);
    assert_ok(grpc_finish(slow));
    grpc_await(client, client->is_closed);
    assert_int_equal(client->goaways, 2);
    assert_int_equal(client->goaway_code, NGHTTP2_NO_ERROR);
    disconnect();
    assert_ok(task_join(&stopper));
}

static void test_a_client_that_never_answers_is_told_its_last_stream(void **state) {
    start(NULL);
    // With no stream open, nghttp2 would read nothing after the first GOAWAY.
    grpc_call *call = grpc_open(client, PLAIN_STREAM);
    grpc_settle(client);
    rig.server->answer_timeout_ns = FERRY_MILLISECOND;
    ferry_server_stop(rig.server, FERRY_FOREVER);
    grpc_await(client, client->goaways == 2);
    assert_int_equal(client->goaway_last_id, call->id);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        health_test(test_each_method_has_its_own_health_and_the_server_the_worst),
        health_test(test_a_watcher_that_does_not_read_is_ended),
        health_test(test_only_the_whole_servers_health_needs_no_token),
        health_test(test_a_watch_without_the_token_hears_of_a_stop),
        health_test(test_a_watch_without_the_token_outlasts_the_time_to_show_it),
        health_test(test_calls_that_cross_the_notice_of_a_stop_are_served),
        health_test(test_a_client_that_never_answers_is_told_its_last_stream),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
