// A raw socket sends the rig's server what no client would, and the server goes on.
#include "net/handshake/handshake.h"
#include "random.h"
#include "rig.h"
#include "value/codec.h"
#include "wire.h"

#include <errno.h>
#include <sys/time.h>
#include <unistd.h>

#define MAX_MESSAGE_BYTES (64 * KIB)

static void start_server(const char *token) {
    rig_create_server(
        &(ferry_server_options){.token = token, .max_message_bytes = MAX_MESSAGE_BYTES});
    rig_start();
    rig_replace_client((ferry_client_options){.token = token});
    assert_next_call_works();
}

static int dial(void) {
    ferry_address address;
    ferry_endpoints endpoints;
    assert_ok(ferry_address_parse(rig.address, &address, &last_error));
    assert_ok(ferry_address_resolve(&address, false, &endpoints, &last_error));
    int fd = socket(endpoints.items[0].any.sa_family, SOCK_STREAM, 0);
    assert_true(fd >= 0);
    // Shorter than the handshake's own limit, which must not be what ends a connection here.
    struct timeval timeout = {.tv_sec = FERRY_HANDSHAKE_TIMEOUT_NS / FERRY_SECOND - 2};
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof timeout), 0);
    assert_int_equal(connect(fd, &endpoints.items[0].any, endpoints.items[0].size_bytes), 0);
    return fd;
}

static void put(int fd, const void *bytes, size_t size_bytes) {
    assert_int_equal(send(fd, bytes, size_bytes, MSG_NOSIGNAL), size_bytes);
}

static void put_stream(int fd, stream *output) {
    put(fd, output->bytes, output->size_bytes);
    stream_clear(output);
}

static void get(int fd, void *bytes, size_t size_bytes) {
    assert_true(recv(fd, bytes, size_bytes, MSG_WAITALL) == (ssize_t)size_bytes);
}

static void assert_hung_up(int fd) {
    char byte;
    ssize_t size = recv(fd, &byte, 1, 0);
    assert_true(size == 0 || (size < 0 && errno == ECONNRESET));
    close(fd);
    assert_next_call_works();
}

static ferry_hello hello_create(const ferry_party *party) {
    ferry_hello hello;
    assert_ok(ferry_hello_make(party, true, &hello, &last_error));
    return hello;
}

static int dial_and_say_hello(ferry_transcript *transcript) {
    int fd = dial();
    put(fd, &transcript->client, sizeof transcript->client);
    get(fd, &transcript->server, sizeof transcript->server);
    return fd;
}

static ferry_welcome prove(int fd, const uint8_t proof[FERRY_PROOF_BYTES]) {
    ferry_welcome welcome;
    put(fd, proof, FERRY_PROOF_BYTES);
    get(fd, &welcome, sizeof welcome);
    return welcome;
}

static const ferry_party tokenless = {
    .terms = {.max_message_bytes = MIB, .peer_timeout_ns = PATIENCE_NS}};

static int shake_hands(int fd) {
    assert_true(prove(fd, (uint8_t[FERRY_PROOF_BYTES]){0}).is_accepted);
    put(fd, &(uint8_t){FERRY_CHOICE_SOCKET}, 1);
    uint8_t answer = 0;
    get(fd, &answer, 1);
    assert_int_equal(answer, FERRY_READY);
    return fd;
}

static int dial_and_shake_hands(void) {
    return shake_hands(dial_and_say_hello(&(ferry_transcript){.client = hello_create(&tokenless)}));
}

// The value of the next frame that has one, which must be small.
static ferry_value *get_message(int fd, ferry_frame *out_frame) {
    do {
        get(fd, out_frame, sizeof *out_frame);
    } while (out_frame->type == FERRY_FRAME_CREDIT || out_frame->type == FERRY_FRAME_PING);
    uint8_t body[KIB];
    assert_true(out_frame->payload_bytes <= sizeof body);
    get(fd, body, out_frame->payload_bytes);
    ferry_value *value = NULL;
    assert_ok(ferry_value_decode(body, out_frame->payload_bytes, NULL, &value, &last_error));
    if (out_frame->type == FERRY_FRAME_STATE) {
        ferry_value_release(value);
        return get_message(fd, out_frame);
    }
    return value;
}

// Leaves the reply's message in `last_error`.
static void assert_error_reply(int fd, uint64_t id, ferry_status code) {
    ferry_frame frame;
    ferry_value *value = get_message(fd, &frame);
    assert_int_equal(frame.type, FERRY_FRAME_REPLY);
    assert_int_equal(frame.flags, FERRY_FLAG_ERROR);
    assert_int_equal(frame.id, id);
    assert_value(ferry_value_item(value, 0), INT(code));
    size_t size_bytes = 0;
    const char *text = ferry_bytes_get(ferry_value_item(value, 2), &size_bytes);
    ferry_fail(&last_error, code, "%.*s", (int)size_bytes, text);
    ferry_value_release(value);
}

static void assert_goodbye(int fd, const char *reason) {
    ferry_frame frame;
    ferry_value *value = get_message(fd, &frame);
    assert_int_equal(frame.type, FERRY_FRAME_GOODBYE);
    ferry_fail(&last_error, FERRY_UNAVAILABLE, "%s", ferry_string_get(value, NULL));
    ferry_value_release(value);
    assert_mentions(reason);
    assert_hung_up(fd);
}

static void assert_raw_call_works_and_close(int fd) {
    stream output = {0};
    stream_add_call(&output, 99, "echo", FERRY_TUPLE(INT(7)), 0);
    put_stream(fd, &output);
    ferry_frame frame;
    ferry_value *value = get_message(fd, &frame);
    assert_int_equal(frame.id, 99);
    assert_value(value, FERRY_TUPLE(INT(7)));
    ferry_value_release(value);
    close(fd);
}

static void test_another_protocol_is_hung_up_on_at_once(void **state) {
    start_server(NULL);
    int fd = dial();
    put(fd, "GET /\r\n", 7);
    assert_hung_up(fd);
}

static void test_another_version_is_told_ours_and_hung_up_on(void **state) {
    start_server(NULL);
    ferry_transcript transcript = {.client = hello_create(&tokenless)};
    transcript.client.min_version = transcript.client.max_version = FERRY_WIRE_VERSION + 1;
    int fd = dial_and_say_hello(&transcript);
    assert_int_equal(transcript.server.max_version, FERRY_WIRE_VERSION);
    assert_hung_up(fd);
}

static void test_unfinished_handshakes_hold_up_nobody(void **state) {
    start_server(NULL);
    ferry_hello hello = hello_create(&tokenless);
    int stalled[sizeof hello];
    for (size_t i = 0; i < LENGTH(stalled); i++) {
        stalled[i] = dial();
        put(stalled[i], &hello, i);
    }
    assert_raw_call_works_and_close(dial_and_shake_hands());
    rig_await_connections(1);
    for (size_t i = 0; i < LENGTH(stalled); i++) {
        close(stalled[i]);
    }
    assert_next_call_works();
}

static void test_proof_is_good_for_one_handshake_only(void **state) {
    start_server("secret");
    ferry_party party = {.terms = tokenless.terms, .token = "secret"};
    ferry_transcript transcript = {.client = hello_create(&party)};
    uint8_t proof[FERRY_PROOF_BYTES];
    int fd = dial_and_say_hello(&transcript);
    assert_ok(ferry_proof_make(&party, false, &transcript, proof, &last_error));
    assert_true(prove(fd, proof).is_accepted);
    close(fd);

    fd = dial_and_say_hello(&transcript);
    ferry_welcome refusal = prove(fd, proof);
    assert_memory_equal(&refusal, &(ferry_welcome){0}, sizeof refusal);
    assert_hung_up(fd);
}

static void test_malformed_frame_ends_only_its_connection(void **state) {
    start_server(NULL);
    const ferry_frame frames[] = {
        {.type = 200},
        {.type = FERRY_FRAME_CALL, .payload_bytes = UINT32_MAX},
        {.type = FERRY_FRAME_CHUNK, .payload_bytes = 1},
        {.type = FERRY_FRAME_CREDIT},
    };
    for (size_t i = 0; i < LENGTH(frames); i++) {
        int fd = dial_and_shake_hands();
        put(fd, &frames[i], sizeof frames[i]);
        assert_goodbye(fd, "malformed frame");
    }
}

static void test_malformed_body_fails_only_its_call(void **state) {
    start_server(NULL);
    int fd = dial_and_shake_hands();
    stream output = {0};
    stream_add_raw_call(&output, 1, "echo", "\xff", 1);
    stream_add_raw_call(&output, 2, "echo", "", 0);
    stream_add_call(&output, 3, "echo", INT(1), 0);
    size_t flags_at = output.size_bytes + offsetof(ferry_frame, flags);
    stream_add_call(&output, 4, "echo", FERRY_TUPLE(INT(1)), 0);
    output.bytes[flags_at] |= FERRY_FLAG_KEYWORDS;
    stream_add_call(&output, 5, "\xff\n", FERRY_TUPLE(INT(1)), 0);
    stream_add_frame(&output, (ferry_frame){.type = FERRY_FRAME_CANCEL, .id = 12345});
    put_stream(fd, &output);
    for (uint64_t id = 1; id <= 4; id++) {
        assert_error_reply(fd, id, FERRY_INVALID_ARGUMENT);
    }
    assert_error_reply(fd, 5, FERRY_NOT_FOUND);
    assert_raw_call_works_and_close(fd);
}

static void test_oversized_message_fails_only_its_call(void **state) {
    start_server(NULL);
    int fd = dial_and_shake_hands();
    stream output = {0};
    stream_add_call(&output, 1, "echo", FERRY_TUPLE(random_block(1, 2 * MAX_MESSAGE_BYTES)), 9000);
    put_stream(fd, &output);
    assert_error_reply(fd, 1, FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("max_message_bytes");
    assert_raw_call_works_and_close(fd);
}

static void test_oversized_message_is_refused_on_its_header(void **state) {
    start_server(NULL);
    int fd = dial_and_shake_hands();
    stream output = {0};
    stream_add_chunked_head(&output, 1, "echo", UINT64_MAX);
    put_stream(fd, &output);
    assert_error_reply(fd, 1, FERRY_RESOURCE_EXHAUSTED);
    close(fd);
    assert_next_call_works();
}

static void test_call_cut_off_anywhere_never_runs(void **state) {
    start_server(NULL);
    stream output = {0};
    stream_add_call(&output, 1, "queued", FERRY_TUPLE(VECTOR(1, 2, 3)), 16);
    for (size_t size_bytes = 0; size_bytes < output.size_bytes; size_bytes++) {
        int fd = dial_and_shake_hands();
        put(fd, output.bytes, size_bytes);
        close(fd);
    }
    stream_clear(&output);
    assert_next_call_works();
    rig_await_connections(1);
    assert_int_equal(rig_stat("queued", "calls"), 0);
}

// A peer behind a tunnel looks local to the server, but itself needs signs of life.
static void test_silent_peer_on_this_host_is_pinged_on_request_and_never_dropped(void **state) {
    rig_create_server(&(ferry_server_options){.peer_timeout_ns = MOMENT_NS});
    rig_start();
    ferry_transcript transcript = {0};
    assert_ok(ferry_hello_make(&tokenless, false, &transcript.client, &last_error));
    int fd = shake_hands(dial_and_say_hello(&transcript));
    for (int pings = 0; pings < 20;) {
        ferry_frame frame;
        get(fd, &frame, sizeof frame);
        uint8_t body[KIB];
        if (frame.type == FERRY_FRAME_STATE) {
            assert_true(frame.payload_bytes <= sizeof body);
            get(fd, body, frame.payload_bytes);
        }
        pings += frame.type == FERRY_FRAME_PING;
    }
    assert_raw_call_works_and_close(fd);
}

static void test_peer_that_ignores_credit_is_sent_away(void **state) {
    start_server(NULL);
    int fd = dial_and_shake_hands();
    stream output = {0};
    for (uint64_t id = 0; id < 1000; id++) {
        stream_add_call(&output, id, "queued", ferry_tuple_create(0, NULL), 0);
    }
    // The server's whole budget is 65,536 calls.
    for (int round = 0; round < 70; round++) {
        if (send(fd, output.bytes, output.size_bytes, MSG_NOSIGNAL) < 0) {
            break;
        }
    }
    stream_clear(&output);
    assert_goodbye(fd, "credit");
    rig_await_pending("queued", 0);
}

static void test_peer_that_overdraws_its_reserve_has_those_calls_refused(void **state) {
    start_server(NULL);
    int fd = dial_and_shake_hands();
    const uint64_t most = (uint64_t)2 * FERRY_RESERVE_CALLS;
    stream output = {0};
    for (uint64_t id = 1; id <= most + 1; id++) {
        size_t start = output.size_bytes;
        stream_add_call(&output, id, "queued", ferry_tuple_create(0, NULL), 0);
        output.bytes[start + offsetof(ferry_frame, flags)] |= FERRY_FLAG_ON_RESERVE;
    }
    put_stream(fd, &output);
    assert_error_reply(fd, most + 1, FERRY_RESOURCE_EXHAUSTED);
    assert_mentions("reserve");
    assert_int_equal(rig_stat("queued", "pending"), most);
    close(fd);
    rig_await_pending("queued", 0);
}

// The replies fit the server's socket. Closing that would answer the ping with a reset.
static void test_stop_waits_for_replies_that_a_slow_link_has_yet_to_carry(void **state) {
    if (strcmp(rig.transport, "unix") == 0) {
        skip();
    }
    start_server(NULL);
    int fd = dial_and_shake_hands();
    setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){32 * KIB}, sizeof(int));
    const int call_count = 16; // Within the first credit.
    stream output = {0};
    for (int id = 1; id <= call_count; id++) {
        stream_add_call(&output, (uint64_t)id, "queued", FERRY_TUPLE(random_block(1, 15 * KIB)), 0);
        put_stream(fd, &output);
        echo_batch(rig_next_batch());
    }
    task stopper = {.run = rig_stop};
    task_start(&stopper);
    ferry_server_wait(rig.server, ferry_deadline_after(400 * FERRY_MILLISECOND), NULL);
    stream_add_frame(&output, (ferry_frame){.type = FERRY_FRAME_PING});
    put_stream(fd, &output);
    int reply_count = 0;
    for (ferry_frame frame = {0}; frame.type != FERRY_FRAME_GOODBYE;) {
        uint8_t payload[FERRY_MAX_INLINE_BYTES];
        get(fd, &frame, sizeof frame);
        assert_true(frame.payload_bytes <= sizeof payload);
        if (frame.payload_bytes > 0) {
            get(fd, payload, frame.payload_bytes);
        }
        reply_count += frame.type == FERRY_FRAME_REPLY;
    }
    assert_int_equal(reply_count, call_count);
    close(fd);
    assert_ok(task_join(&stopper));
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        rig_test(test_another_protocol_is_hung_up_on_at_once),
        rig_test(test_another_version_is_told_ours_and_hung_up_on),
        rig_test(test_unfinished_handshakes_hold_up_nobody),
        rig_test(test_proof_is_good_for_one_handshake_only),
        rig_test(test_malformed_frame_ends_only_its_connection),
        rig_test(test_malformed_body_fails_only_its_call),
        rig_test(test_oversized_message_fails_only_its_call),
        rig_test(test_oversized_message_is_refused_on_its_header),
        rig_test(test_call_cut_off_anywhere_never_runs),
        rig_test(test_silent_peer_on_this_host_is_pinged_on_request_and_never_dropped),
        rig_test(test_peer_that_ignores_credit_is_sent_away),
        rig_test(test_peer_that_overdraws_its_reserve_has_those_calls_refused),
        rig_test(test_stop_waits_for_replies_that_a_slow_link_has_yet_to_carry),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
