// Every allocation fails once, in turn, behind the gRPC frontend. nghttp2's count too.
#include "grpc_client.h"
#include "producer.h"
#include "sweep.h"

#include "proto/wire.h"

static grpc_client *client;
static plain_request request;

// On a stream, a failure may be a reply.
static void expect_echo(grpc_call *call) {
    size_t size_bytes;
    size_t read_bytes = call->read_bytes;
    const uint8_t *reply = grpc_next_reply(call, &size_bytes);
    if (reply && reply[0] >> 3 == PLAIN_FAILURE) {
        went_well(ferry_fail(&last_error, reply[1], "in a reply"));
    } else if (reply) {
        call->read_bytes = read_bytes;
        grpc_assert_echo(call, request);
    } else {
        assert_false(went_well(grpc_finish(call)));
    }
}

// The client is on the main thread, which is spared.
static void converse(void (*steps)(void)) {
    famine_spare();
    client = grpc_connect();
    steps();
    grpc_disconnect(client);
    rig_await_connections(0);
    ferry_value_release(famine_unspare(ferry_none_create()));
}

static void call_once(void) {
    grpc_call *call = grpc_end(grpc_send(grpc_open(client, PLAIN_CALL), request));
    expect_echo(call);
    went_well(grpc_finish(call));
}

static void call_on_stream(void) {
    grpc_call *call = grpc_open(client, PLAIN_STREAM, "grpc-timeout", "1H");
    grpc_end(grpc_send(grpc_send(call, request), request));
    expect_echo(call);
    expect_echo(call);
    went_well(grpc_finish(call));
}

static void watch_and_fail(void) {
    grpc_call *watch = grpc_send_bytes(grpc_open(client, HEALTH_WATCH), "\0\0\0\0", 5);
    size_t size_bytes;
    if (!grpc_next_reply(watch, &size_bytes)) {
        assert_false(went_well(grpc_finish(watch)));
    } else {
        went_as(grpc_finish(grpc_unary(client, .method = "nothing")), FERRY_NOT_FOUND);
    }
}

// Every reply until the end, which follows `count` of them if nothing fails.
static void read_replies(grpc_call *call, size_t count) {
    size_t size_bytes;
    bool has_failed = false;
    for (const uint8_t *reply; (reply = grpc_next_reply(call, &size_bytes)); count--) {
        if (reply[0] >> 3 == PLAIN_FAILURE && !has_failed) {
            has_failed = !went_well(ferry_fail(&last_error, reply[1], "in a reply"));
        }
    }
    assert_true(!went_well(grpc_finish(call)) || has_failed || count == 0);
}

static void read_items(void) {
    read_replies(grpc_end(grpc_send(grpc_open(client, PLAIN_STREAM), request)), 3);
}

static void take_steps(void) {
    plain_request next = request;
    next.flags = 0;
    grpc_call *call = grpc_send(grpc_open(client, PLAIN_STREAM), request);
    read_replies(grpc_end(grpc_send(call, next)), 2);
}

// The echo of (x, state) gives x as the result, and keeps the state.
static void start_server(void) {
    static producer_counts counts;
    ferry_value *initial = VECTOR(0);
    ferry_method_options options = {.parameters = (const char *[]){"x", "state", NULL},
                                    .state = &(ferry_state_options){.initial = initial}};
    assert_ok(ferry_server_bind(rig.server, "step", echo_handler, NULL, &options, &last_error));
    assert_ok(producer_bind(rig.server, "count", &counts, NULL, &last_error));
    ferry_value_release(initial);
    rig_start_grpc();
}

static void (*conversation)(void);

static void run(void) {
    converse(conversation);
}

static void sweep_with(void (*steps)(void), plain_request given) {
    conversation = steps;
    request = given;
    sweep((scenario){start_server, run, NULL});
}

static void test_several_calls_in_one_request(void **state) {
    sweep_with(call_once, (plain_request){.method = "echo", .size_bytes = 5 * KIB, .calls = 2});
}

static void test_large_messages_on_a_stream(void **state) {
    sweep_with(call_on_stream, (plain_request){.method = "echo", .size_bytes = 70 * KIB});
}

static void test_messages_that_expand(void **state) {
    sweep_with(call_on_stream, (plain_request){.method = "ping", .zero_bytes = 260 * KIB});
}

static void test_a_watch_and_a_failure(void **state) {
    sweep_with(watch_and_fail, (plain_request){0});
}

static void test_items_and_their_end(void **state) {
    sweep_with(
        read_items,
        (plain_request){.method = "count", .size_bytes = 1, .items = 2, .flags = PLAIN_ENDS});
}

static void test_steps_of_several_rows(void **state) {
    sweep_with(
        take_steps,
        (plain_request){
            .method = "step", .size_bytes = 1, .calls = 2, .sequence = 1, .flags = PLAIN_STARTS});
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        sweep_test(test_several_calls_in_one_request), sweep_test(test_large_messages_on_a_stream),
        sweep_test(test_messages_that_expand),         sweep_test(test_a_watch_and_a_failure),
        sweep_test(test_items_and_their_end),          sweep_test(test_steps_of_several_rows),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
