// A real server, and a client that sends any frames in any pieces and reads when it likes.
#include "mock.h"
#include "producer.h"
#include "service.h"

enum {
    PEER,
    SERVICE,
    CLOCK,
    RECONNECT,
    ACTOR_COUNT
};

static void connect_mock(fuzz_input *input) {
    ferry_terms client;
    ferry_link *link = mock_open(input, &client);
    service_accept(link, &client);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    fuzz_input input = {bytes, size_bytes};
    world_begin();
    service_open();
    connect_mock(&input);
    for (int steps = 0; steps < MAX_STEPS && input.size_bytes > 0; steps++) {
        uint64_t actor = take_number(&input, 1) % ACTOR_COUNT;
        if (actor == PEER) {
            mock_act(&input);
        } else if (actor == SERVICE) {
            service_act(&input);
        } else if (actor == CLOCK) {
            world_pass(take_duration_ns(&input));
        } else if (mock_is_gone()) {
            connect_mock(&input);
        }
    }
    service_close();
    require(mock_is_gone());
    world_end();
    return 0;
}

static void put_call(stream *seed, uint64_t id, service_method method, uint8_t flags,
                     ferry_value *value) {
    PUT(seed, PEER, MOCK_SEND);
    ferry_frame frame = {.type = FERRY_FRAME_CALL, .flags = flags, .id = id};
    frame.timeout_ns = id == 2 ? FERRY_SECOND : FERRY_FOREVER;
    put_message(seed, frame, method_names[method], value);
}

static void save_small_calls(service_method method, service_action action) {
    stream seed = {0};
    PUT(&seed, 0, 255, PEER, MOCK_SET_PIECE, 10 * method, 0);
    put_call(&seed, 1, method, 0, FERRY_TUPLE(VECTOR(1, 2, 3, 4), INT(5)));
    put_call(&seed, 2, method, FERRY_FLAG_KEYWORDS,
             FERRY_TUPLE(FERRY_TUPLE(VECTOR(6, 7, 8, 9)), FERRY_MAP(TEXT("y"), INT(5))));
    put_call(&seed, 3, method, FERRY_FLAG_KEYWORDS | FERRY_FLAG_NO_REPLY,
             FERRY_TUPLE(FERRY_TUPLE(VECTOR(1)), FERRY_MAP(TEXT("z"), TEXT("text"))));
    PUT(&seed, SERVICE, action, PEER, MOCK_SEND);
    put_bare_frame(&seed, (ferry_frame){.type = FERRY_FRAME_CANCEL, .id = 1});
    PUT(&seed, PEER, MOCK_SEND);
    put_message(&seed, (ferry_frame){.type = FERRY_FRAME_STATE, .calls_sent = 4}, "", INT(0));
    put_call(&seed, 4, method, FERRY_FLAG_ALONE, FERRY_TUPLE(VECTOR(1, 2, 3, 4), INT(5)));
    PUT(&seed, CLOCK, 40, SERVICE, SERVICE_ANSWER_PARKED, PEER, MOCK_HANG_UP, RECONNECT);
    seed_save(&seed);
}

static void save_unread_replies(void) {
    stream seed = {0};
    PUT(&seed, 0, 255, PEER, MOCK_SET_ROOM, 100, 0, 0);
    for (uint64_t id = 1; id <= 3; id++) {
        put_call(&seed, id, id == 3 ? METHOD_STACK : METHOD_ECHO, 0,
                 FERRY_TUPLE(zeros_create(2, 50 * KIB)));
    }
    PUT(&seed, SERVICE, SERVICE_ANSWER_BATCHES, PEER, MOCK_SET_ROOM, 0, 0, 255, CLOCK, 10);
    PUT(&seed, SERVICE, SERVICE_ANSWER_BATCHES);
    seed_save(&seed);
}

// More than `max_pending` allows, and then more than the credit does.
static void save_flood(void) {
    ferry_frame frame = {.type = FERRY_FRAME_CALL};
    stream seed = {0};
    PUT(&seed, 0, 255, PEER, MOCK_SET_ROOM, 0, 0, 0, PEER, MOCK_SEND_OFTEN, 10);
    put_message(&seed, frame, method_names[METHOD_NONE], FERRY_TUPLE(INT(1)));
    PUT(&seed, PEER, MOCK_SEND_OFTEN, 6);
    put_message(&seed, frame, method_names[METHOD_ECHO], FERRY_TUPLE(zeros_create(1, 150 * KIB)));
    seed_save(&seed);
}

static void save_misplaced_keywords(void) {
    stream seed = {0};
    PUT(&seed, 0, 255);
    put_call(&seed, 1, METHOD_TYPED, FERRY_FLAG_KEYWORDS,
             FERRY_TUPLE(FERRY_TUPLE(INT(1)), FERRY_MAP(TEXT("x"), INT(2))));
    put_call(&seed, 2, METHOD_TYPED, FERRY_FLAG_KEYWORDS,
             FERRY_TUPLE(ferry_tuple_create(0, NULL), FERRY_MAP(TEXT("y"), INT(2))));
    put_call(&seed, 3, METHOD_TYPED, 0, FERRY_TUPLE(INT(1)));
    seed_save(&seed);
}

// Windows that open a little and then without end, for a client that reads or does not.
static void save_streams(size_t size_bytes, uint8_t room) {
    stream seed = {0};
    PUT(&seed, 0, 255, PEER, MOCK_SET_ROOM, 0, 0, room);
    put_call(&seed, 1, METHOD_STREAM, FERRY_FLAG_STREAM, producer_args(60, size_bytes, false));
    put_call(&seed, 2, METHOD_STREAM, FERRY_FLAG_STREAM, producer_args(-1, size_bytes, false));
    put_call(&seed, 3, METHOD_STREAM, 0, producer_args(5, size_bytes, true));
    put_call(&seed, 4, METHOD_STACK, FERRY_FLAG_STREAM, FERRY_TUPLE(VECTOR(1, 2)));
    for (uint64_t limit = 20; limit <= 80; limit *= 4) {
        PUT(&seed, PEER, MOCK_SEND);
        put_bare_frame(&seed, (ferry_frame){.type = FERRY_FRAME_WINDOW,
                                            .id = 1,
                                            .byte_limit = UINT64_MAX,
                                            .item_limit = limit});
    }
    PUT(&seed, SERVICE, SERVICE_ANSWER_BATCHES, PEER, MOCK_SET_ROOM, 0, 0, 255, CLOCK, 40);
    seed_save(&seed);
}

static void put_step(stream *seed, uint8_t id, int64_t sequence, int64_t previous,
                     ferry_value *resets) {
    put_call(seed, id, METHOD_STEP, FERRY_FLAG_STEP,
             FERRY_TUPLE(FERRY_TUPLE(VECTOR(1, 2)), INT(sequence), INT(id), INT(previous),
                         ferry_bool_create(previous == 0), resets));
}

// Steps in and out of turn, more sequences than the method allows, and an end among the steps.
static void save_sequences(service_action action) {
    stream seed = {0};
    PUT(&seed, 0, 255);
    ferry_value *none = ferry_none_create();
    put_step(&seed, 1, 1, 0, none);
    put_step(&seed, 2, 1, 1,
             FERRY_TUPLE(ferry_tensor_create(FERRY_DTYPE_BOOL, SHAPE(2), (bool[]){true, false}),
                         ferry_tensor_create(FERRY_DTYPE_INT64, SHAPE(1), (int64_t[]){0})));
    put_step(&seed, 3, 1, 1, none);
    put_step(&seed, 4, 2, 0, none);
    put_step(&seed, 5, 2, 4, none);
    put_step(&seed, 6, 3, 0, none);
    PUT(&seed, SERVICE, action, PEER, MOCK_SEND);
    put_bare_frame(&seed, (ferry_frame){.type = FERRY_FRAME_END_SEQUENCE, .id = 2});
    PUT(&seed, SERVICE, SERVICE_ANSWER_BATCHES, CLOCK, 40, PEER, MOCK_HANG_UP);
    seed_save(&seed);
}

void fuzz_make_seeds(void) {
    save_sequences(SERVICE_ANSWER_BATCHES);
    save_sequences(SERVICE_HOLD_BATCH);
    save_sequences(SERVICE_FAIL_BATCH);
    save_streams(0, 255);
    save_streams(20 * KIB, 0);
    for (service_method method = 0; method < METHOD_COUNT; method++) {
        save_small_calls(method, SERVICE_ANSWER_BATCHES);
    }
    save_small_calls(METHOD_CONCAT, SERVICE_HOLD_BATCH);
    save_unread_replies();
    save_flood();
    save_misplaced_keywords();
}
