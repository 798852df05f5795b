// The gRPC frontend, for clients that send what they should not. Another client goes on meanwhile.
#include "grpc_client.h"

#include "frontend/grpc/http2/session.h"

#include <poll.h>

#define TOKEN "open sesame"

static grpc_client *client;
static grpc_client *bystander;

static void start(const ferry_server_options *options) {
    rig_create_server(options);
    rig_start_grpc();
    client = grpc_connect();
    bystander = options && options->token ? NULL : grpc_connect();
    if (bystander) {
        grpc_settle(bystander);
    }
}

static void reconnect(void) {
    grpc_disconnect(client);
    client = grpc_connect();
}

static int start_rig(void **state) {
    rig_setup(state);
    start(NULL);
    return 0;
}

static int end_rig(void **state) {
    if (bystander) {
        grpc_assert_call_works(bystander);
        grpc_disconnect(bystander);
    }
    grpc_disconnect(client);
    rig_await_connections(0);
    return rig_teardown(state);
}

#define own_test(test) cmocka_unit_test_setup_teardown(test, rig_setup, end_rig)
#define frontend_test(test) cmocka_unit_test_setup_teardown(test, start_rig, end_rig)

static ferry_status ping(grpc_call *call) {
    return grpc_finish(grpc_end(grpc_send(call, (plain_request){.method = "ping"})));
}

#define ping_with(...) ping(grpc_open(client, PLAIN_CALL, __VA_ARGS__))

static ferry_status send_bytes(const char *path, const char *bytes, size_t size_bytes) {
    return grpc_finish(grpc_end(grpc_send_bytes(grpc_open(client, path), bytes, size_bytes)));
}

static void test_what_is_not_grpc_gets_an_http_error(void **state) {
    const char *wrong[] = {"text/html", "application/grpc-web", "application/grpc+json", ""};
    for (size_t index = 0; index < LENGTH(wrong); index++) {
        assert_status(ping_with("content-type", wrong[index]), FERRY_INTERNAL);
        assert_int_equal(client->newest->http_status, 415);
    }
    assert_status(ping_with(":method", "PUT"), FERRY_INTERNAL);
    assert_int_equal(client->newest->http_status, 405);
    assert_ok(ping_with("content-type", "application/grpc+proto"));
    assert_ok(ping_with("content-type", "Application/GRPC; charset=utf-8"));
}

static void test_unknown_paths_and_compression_are_unimplemented(void **state) {
    assert_status(ping(grpc_open(client, "/test.Plain/%0A")), FERRY_UNIMPLEMENTED);
    assert_mentions("/test.Plain/%250A");
    assert_status(ping_with("grpc-encoding", "gzip"), FERRY_UNIMPLEMENTED);
    assert_mentions("gzip");
    assert_ok(ping_with("grpc-encoding", "identity"));
    assert_status(send_bytes(PLAIN_CALL, "\1\0\0\0\1x", 6), FERRY_INTERNAL);
    assert_mentions("compression flag");
}

static void test_a_malformed_timeout_is_refused(void **state) {
    const char *wrong[] = {"", "S", "5", "5s", "-5S", "1.5S", "123456789S", "5 S"};
    for (size_t index = 0; index < LENGTH(wrong); index++) {
        assert_status(ping_with("grpc-timeout", wrong[index]), FERRY_INTERNAL);
        assert_mentions("grpc-timeout");
    }
    assert_int_equal(rig_stat("ping", "calls"), 0);
}

static void test_a_unary_call_takes_exactly_one_whole_message(void **state) {
    assert_status(send_bytes(PLAIN_CALL, "", 0), FERRY_UNIMPLEMENTED);
    assert_status(send_bytes(PLAIN_CALL, "\0\0", 2), FERRY_INTERNAL);
    assert_status(send_bytes(PLAIN_STREAM, "\0\0\0\0\7abc", 8), FERRY_INTERNAL);
    assert_mentions("middle of a message");
    assert_status(send_bytes(HEALTH_CHECK, "\0\0\0\0\2\x0a\x7f", 7), FERRY_INVALID_ARGUMENT);
    assert_status(
        ping(grpc_send(grpc_open(client, PLAIN_CALL), (plain_request){.method = "queued"})),
        FERRY_UNIMPLEMENTED);
    assert_int_equal(rig_stat("queued", "pending"), 0);
}

static void test_oversized_messages_are_refused_at_their_prefix(void **state) {
    start(&(ferry_server_options){.max_message_bytes = MIB});
    grpc_call *call = grpc_unary(client, .method = "ping", .size_bytes = 2 * MIB);
    assert_status(grpc_finish(call), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("max_message_bytes");
    assert_true(call->sent_bytes <= NGHTTP2_INITIAL_WINDOW_SIZE);
    assert_status(grpc_finish(grpc_unary(client, .method = "ping", .zero_bytes = (size_t)1 << 40)),
                  FERRY_RESOURCE_EXHAUSTED);
    assert_int_equal(rig_stat("ping", "errors"), 1);
    assert_status(send_bytes(HEALTH_WATCH, "\0\0\1\0\0", 5), FERRY_RESOURCE_EXHAUSTED);
    grpc_assert_call_works(client);
}

static void test_a_claimed_length_takes_nothing_from_other_clients(void **state) {
    grpc_send_bytes(grpc_open(client, PLAIN_CALL), "\0\1\0\0\0", 5);
    grpc_settle(client);
    ferry_lock();
    uint64_t used_bytes = rig.server->budget.used.bytes;
    ferry_unlock();
    assert_int_equal(used_bytes, 0);
}

static void test_oversized_headers_fail_the_call_and_huge_ones_the_connection(void **state) {
    static char value[30 * KIB];
    memset(value, 'x', sizeof value - 1);
    assert_ok(ping_with("a", value + 20 * KIB));
    assert_status(ping_with("a", value), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("headers");
    grpc_assert_call_works(client);
    // Each repeat of a header that fits HPACK's table takes one byte.
    const char *headers[2 * 100 + 1] = {0};
    for (size_t index = 0; index < 100; index++) {
        headers[2 * index] = "a";
        headers[2 * index + 1] = value + sizeof value - 2900;
    }
    assert_status(ping(grpc_open_with(client, PLAIN_CALL, headers)), FERRY_ABORTED);
    grpc_await(client, client->is_closed);
    assert_int_equal(client->goaway_code, NGHTTP2_ENHANCE_YOUR_CALM);
}

static void add_headers(stream *frames, int32_t id, uint8_t flags) {
    static const char block[] = "\x83\x86\x01\x01x\x04\x12" PLAIN_STREAM "\x0f\x10\x10"
                                "application/grpc";
    stream_add_http2(frames, NGHTTP2_HEADERS, flags, id, block, sizeof block - 1);
}

static void add_call(stream *frames, int32_t id, plain_request request) {
    stream message = {0};
    stream_add_request(&message, request);
    add_headers(frames, id, NGHTTP2_FLAG_END_HEADERS);
    stream_add_http2(frames, NGHTTP2_DATA, 0, id, message.bytes, message.size_bytes);
    stream_clear(&message);
}

static void add_reset(stream *frames, int32_t id) {
    add_call(frames, id, (plain_request){.method = "queued"});
    stream_add_http2(frames, NGHTTP2_RST_STREAM, 0, id, "\0\0\0\x08", 4);
}

// The server has to reset a stream whose window overflows.
static void add_provoked_reset(stream *frames, int32_t id) {
    add_call(frames, id, (plain_request){.method = "queued"});
    stream_add_http2(frames, NGHTTP2_WINDOW_UPDATE, 0, id, "\x7f\xff\xff\xff", 4);
}

static void add_ping(stream *frames, int32_t id) {
    stream_add_http2(frames, NGHTTP2_PING, 0, 0, "12345678", 8);
}

static void add_settings(stream *frames, int32_t id) {
    stream_add_http2(frames, NGHTTP2_SETTINGS, 0, 0, "", 0);
}

static void add_empty_data(stream *frames, int32_t id) {
    if (id == 1) {
        add_headers(frames, 1, NGHTTP2_FLAG_END_HEADERS);
    }
    stream_add_http2(frames, NGHTTP2_DATA, 0, 1, "", 0);
}

static void add_empty_continuation(stream *frames, int32_t id) {
    if (id == 1) {
        add_headers(frames, 1, 0);
    }
    stream_add_http2(frames, NGHTTP2_CONTINUATION, 0, 1, "", 0);
}

static void add_priority(stream *frames, int32_t id) {
    stream_add_http2(frames, NGHTTP2_PRIORITY, 0, id, "\0\0\0\0\1", 5);
}

static void add_unknown(stream *frames, int32_t id) {
    stream_add_http2(frames, 0x77, 0, 0, "", 0);
}

static void add_empty_data_after_reset(stream *frames, int32_t id) {
    if (id == 1) {
        add_reset(frames, 1);
    }
    stream_add_http2(frames, NGHTTP2_DATA, 0, 1, "", 0);
}

static void add_open_stream(stream *frames, int32_t id) {
    add_call(frames, id, (plain_request){.method = "queued"});
}

// Asking for statistics has the server read what has come.
static bool has_hung_up(void) {
    rig_stat(NULL, "connections");
    return poll(&(struct pollfd){.fd = client->fd, .events = POLLRDHUP}, 1, 0) == 1;
}

// The client reads nothing meanwhile, and goes on until the server has dropped it.
static void test_floods_close_the_connection(void **state) {
    void (*const floods[])(stream *, int32_t) = {add_reset,
                                                 add_provoked_reset,
                                                 add_ping,
                                                 add_settings,
                                                 add_empty_data,
                                                 add_priority,
                                                 add_unknown,
                                                 add_open_stream,
                                                 add_empty_continuation,
                                                 add_empty_data_after_reset};
    for (size_t index = 0; index < LENGTH(floods); index++) {
        reconnect();
        grpc_settle(client);
        bool is_open = true;
        for (int32_t id = 1; is_open;) {
            assert_true(id < 4000000);
            stream frames = {0};
            for (int count = 0; count < 100; count++, id += 2) {
                floods[index](&frames, id);
            }
            is_open = grpc_write_raw(client, frames.bytes, frames.size_bytes) && !has_hung_up();
            stream_clear(&frames);
        }
        rig_await_pending("queued", 0);
        grpc_assert_call_works(bystander);
    }
}

static void test_a_client_may_cancel_all_its_streams_again_and_again(void **state) {
    enum {
        STREAMS = 1024
    };
    for (int round = 0; round < 3; round++) {
        grpc_call *calls[STREAMS];
        for (size_t index = 0; index < STREAMS; index++) {
            calls[index] = grpc_unary(client, .method = "queued");
        }
        grpc_await(client, rig_stat("queued", "pending") == STREAMS);
        for (size_t index = 0; index < STREAMS; index++) {
            grpc_cancel(calls[index]);
        }
        grpc_await(client, rig_stat("queued", "pending") == 0);
    }
    grpc_assert_call_works(client);
}

static void test_streams_that_stay_open_get_an_error_before_they_fill_the_limit(void **state) {
    grpc_settle(client);
    grpc_call *first = grpc_open(client, PLAIN_STREAM);
    for (size_t count = 2; count < FERRY_GRPC_MAX_LASTING_STREAMS; count++) {
        grpc_open(client, PLAIN_STREAM);
    }
    plain_request request = {.method = "ping", .size_bytes = 100 * KIB};
    grpc_assert_echo(grpc_send(grpc_open(client, PLAIN_STREAM), request), request);
    assert_status(ping(grpc_open(client, PLAIN_STREAM)), FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("open streams");
    grpc_assert_call_works(client);
    grpc_assert_echo(grpc_send(first, request), request);
    assert_ok(grpc_finish(grpc_end(first)));
    assert_ok(ping(grpc_open(client, PLAIN_STREAM)));
}

static void test_streams_past_the_first_limit_may_send_little_unasked(void **state) {
    enum {
        STREAMS = 2 * FERRY_GRPC_FIRST_STREAMS
    };
    start(&(ferry_server_options){.max_buffered_bytes = MIB});
    grpc_settle(client);
    for (size_t count = 0; count < STREAMS; count++) {
        grpc_unary(client, .method = "queued", .size_bytes = 8 * KIB);
    }
    grpc_await(client, client->newest->sent_bytes > 0);
    grpc_settle(client);
    assert_int_equal(client->newest->sent_bytes, FERRY_GRPC_CROWDED_WINDOW_BYTES);
}

static void test_a_breach_of_http2_gets_a_goaway(void **state) {
    grpc_settle(client);
    stream frames = {0};
    stream_add_http2(&frames, NGHTTP2_DATA, 0, 0, "x", 1);
    assert_true(grpc_write_raw(client, frames.bytes, frames.size_bytes));
    stream_clear(&frames);
    grpc_await(client, client->is_closed);
    assert_int_equal(client->goaway_code, NGHTTP2_PROTOCOL_ERROR);

    const char *texts[] = {"POST / HTTP/1.1\r\n\r\n",
                           "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\nnot a frame"};
    for (size_t index = 0; index < LENGTH(texts); index++) {
        reconnect();
        assert_true(grpc_write_raw(client, texts[index], strlen(texts[index])));
        grpc_await(client, client->is_closed);
    }
}

// It opens its windows wide, so the replies fill its socket and then the server's share for it.
static void test_a_client_that_never_reads_holds_a_bounded_amount(void **state) {
    start(&(ferry_server_options){.max_buffered_bytes = 3 * MIB});
    grpc_settle(client);
    stream frames = {0};
    stream_add_http2(&frames, NGHTTP2_SETTINGS, 0, 0, "\0\4\x7f\0\0\0", 6);
    stream_add_http2(&frames, NGHTTP2_WINDOW_UPDATE, 0, 0, "\x7f\0\0\0", 4);
    for (int32_t id = 1; id < 2000; id += 2) {
        add_call(&frames, id, (plain_request){.method = "ping", .zero_bytes = 200 * KIB});
    }
    assert_true(grpc_write_raw(client, frames.bytes, frames.size_bytes));
    stream_clear(&frames);
    grpc_await(bystander, rig_stat("ping", "calls") > 0);
    grpc_assert_call_works(bystander);
    ferry_lock();
    uint64_t used_bytes = rig.server->budget.used.bytes;
    ferry_unlock();
    assert_true(used_bytes < 2 * MIB);
    assert_true(rig_stat("ping", "calls") < 200);
}

static void test_each_call_needs_the_token(void **state) {
    start(&(ferry_server_options){.token = TOKEN});
    const char *wrong[] = {"",    "Bearer",       "Bearer ",           "Bearer open sesam",
                           TOKEN, "Basic " TOKEN, "Bearer " TOKEN "e", "Bearer OPEN SESAME"};
    for (size_t index = 0; index < LENGTH(wrong); index++) {
        assert_status(ping_with("authorization", wrong[index]), FERRY_UNAUTHENTICATED);
    }
    const char *right = "Bearer " TOKEN;
    assert_status(ping_with("authorization", "Bearer guess", "authorization", right),
                  FERRY_UNAUTHENTICATED);
    assert_status(ping(grpc_open(client, "/no/such")), FERRY_UNAUTHENTICATED);
    assert_ok(send_bytes(HEALTH_CHECK, "\0\0\0\0", 5));
    assert_int_equal(rig_stat(NULL, "connections"), 0);
    assert_ok(ping_with("authorization", right));
    assert_ok(ping_with("authorization", "bearer   " TOKEN " "));
    assert_int_equal(rig_stat(NULL, "connections"), 1);
    assert_status(ping(grpc_open(client, PLAIN_CALL)), FERRY_UNAUTHENTICATED);
    assert_mentions("authorization: Bearer");
    assert_int_equal(rig_stat("ping", "calls"), 2);

    reconnect();
    grpc_call *call = grpc_open(client, PLAIN_CALL, "authorization", right);
    plain_request request = {.method = "ping", .size_bytes = MIB};
    grpc_assert_echo(grpc_end(grpc_send(call, request)), request);
}

static void test_a_stranger_may_send_only_so_much(void **state) {
    start(&(ferry_server_options){.token = TOKEN});
    grpc_settle(client);
    static const uint8_t junk[10 * KIB];
    stream frames = {0};
    for (int count = 0; count < 30; count++) {
        stream_add_http2(&frames, 0x77, 0, 0, junk, sizeof junk);
    }
    assert_true(grpc_write_raw(client, frames.bytes, frames.size_bytes));
    stream_clear(&frames);
    grpc_await(client, client->is_closed);
    assert_int_equal(client->goaway_code, NGHTTP2_ENHANCE_YOUR_CALM);
}

static void limit_strangers(size_t count, int64_t timeout_ns) {
    ferry_lock();
    rig.server->max_untrusted = count;
    rig.server->trust_timeout_ns = timeout_ns;
    ferry_unlock();
}

static void test_a_channel_that_makes_no_call_is_let_go_without_an_error(void **state) {
    start(&(ferry_server_options){.token = TOKEN});
    assert_ok(ping_with("authorization", "Bearer " TOKEN));
    limit_strangers(2, 50 * FERRY_MILLISECOND);
    grpc_client *idle = grpc_connect();
    grpc_await(idle, idle->is_closed);
    assert_int_equal(idle->goaways, 1);
    assert_int_equal(idle->goaway_code, NGHTTP2_NO_ERROR);
    assert_int_equal(idle->goaway_last_id, 0);
    grpc_disconnect(idle);
    assert_ok(ping_with("authorization", "Bearer " TOKEN));
}

static void test_the_oldest_stranger_makes_room_for_a_new_one(void **state) {
    start(&(ferry_server_options){.token = TOKEN});
    assert_ok(ping_with("authorization", "Bearer " TOKEN));
    limit_strangers(2, FERRY_FOREVER);
    grpc_client *strangers[3];
    for (size_t index = 0; index < LENGTH(strangers); index++) {
        strangers[index] = grpc_connect();
        grpc_settle(strangers[index]);
    }
    grpc_await(strangers[0], strangers[0]->is_closed);
    grpc_disconnect(strangers[0]);
    for (size_t index = 1; index < LENGTH(strangers); index++) {
        assert_ok(ping(grpc_open(strangers[index], PLAIN_CALL, "authorization", "Bearer " TOKEN)));
        grpc_disconnect(strangers[index]);
    }
    assert_ok(ping_with("authorization", "Bearer " TOKEN));
}

// A pair of sockets whose server end is taken to lead to another host.
static grpc_client *connect_from_afar(void) {
    int fds[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    ferry_link *link = NULL;
    ferry_lock_pin();
    if (ferry_socket_link_create(fds[0], false, &link, NULL) == FERRY_OK) {
        link->is_local = false;
        rig.server->secondary->protocol.open(rig.server, link, (const uint8_t *)"", 0);
    }
    ferry_lock_unpin();
    return grpc_adopt(fds[1]);
}

static void test_a_client_on_another_host_has_to_answer_pings(void **state) {
    start(&(ferry_server_options){.peer_timeout_ns = 1200 * FERRY_MILLISECOND});
    grpc_disconnect(client);
    client = connect_from_afar();
    grpc_unary(client, .method = "queued");
    grpc_await(client, client->pings == 4);
    assert_int_equal(rig_stat("queued", "pending"), 1);
    rig_await_pending("queued", 0);
    assert_int_equal(rig_stat(NULL, "connections"), 1);
    assert_int_equal(bystander->pings, 0);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        frontend_test(test_what_is_not_grpc_gets_an_http_error),
        frontend_test(test_unknown_paths_and_compression_are_unimplemented),
        frontend_test(test_a_malformed_timeout_is_refused),
        frontend_test(test_a_unary_call_takes_exactly_one_whole_message),
        own_test(test_oversized_messages_are_refused_at_their_prefix),
        frontend_test(test_a_claimed_length_takes_nothing_from_other_clients),
        frontend_test(test_oversized_headers_fail_the_call_and_huge_ones_the_connection),
        frontend_test(test_floods_close_the_connection),
        frontend_test(test_a_client_may_cancel_all_its_streams_again_and_again),
        frontend_test(test_streams_that_stay_open_get_an_error_before_they_fill_the_limit),
        own_test(test_streams_past_the_first_limit_may_send_little_unasked),
        frontend_test(test_a_breach_of_http2_gets_a_goaway),
        own_test(test_a_client_that_never_reads_holds_a_bounded_amount),
        own_test(test_each_call_needs_the_token),
        own_test(test_a_stranger_may_send_only_so_much),
        own_test(test_a_channel_that_makes_no_call_is_let_go_without_an_error),
        own_test(test_the_oldest_stranger_makes_room_for_a_new_one),
        own_test(test_a_client_on_another_host_has_to_answer_pings),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
