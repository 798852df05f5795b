// A real client, and a server that sends any frames in any pieces and reads when it likes.
#include "caller.h"
#include "mock.h"

enum {
    PEER,
    CALLER,
    CLOCK,
    CONNECT,
    REFUSE,
    ACTOR_COUNT
};

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    fuzz_input input = {bytes, size_bytes};
    world_begin();
    caller_open();
    caller_expect_lies();
    for (int steps = 0; steps < MAX_STEPS && input.size_bytes > 0; steps++) {
        uint64_t actor = take_number(&input, 1) % ACTOR_COUNT;
        if (actor == PEER) {
            mock_act(&input);
        } else if (actor == CALLER) {
            caller_act(&input);
        } else if (actor == CLOCK) {
            world_pass(take_duration_ns(&input));
        } else if (caller_is_dialing()) {
            ferry_terms server;
            // A client dials anew while a stopping server answers, and there is only one mock.
            bool connects = actor == CONNECT && mock_is_gone();
            caller_connect(connects ? mock_open(&input, &server) : NULL, &server);
        }
    }
    caller_close();
    require(mock_is_gone());
    world_end();
    return 0;
}

// Three calls, of which the first gets `reply`, which this takes over.
static void save_reply(uint8_t flags, ferry_value *reply) {
    stream seed = {0};
    PUT(&seed, CALLER);
    put_submit(&seed, METHOD_ECHO, 0, 1, 0);
    PUT(&seed, CONNECT, 0, 255, CALLER);
    put_submit(&seed, METHOD_ECHO, SUBMIT_DEADLINE | SUBMIT_KEYWORDS, 4, 20);
    PUT(&seed, CALLER);
    put_submit(&seed, METHOD_ECHO, 0, 1, 0);
    PUT(&seed, PEER, MOCK_SET_PIECE, 20, 0, PEER, MOCK_SEND);
    put_message(&seed, (ferry_frame){.type = FERRY_FRAME_REPLY, .flags = flags, .id = 1}, "",
                reply);
    PUT(&seed, CLOCK, 40, CALLER, CALLER_CANCEL, 2, PEER, MOCK_SEND);
    put_message(&seed, (ferry_frame){.type = FERRY_FRAME_STATE, .state = FERRY_HEALTH_STOPPING}, "",
                FERRY_TUPLE(TEXT("echo")));
    PUT(&seed, PEER, MOCK_SEND);
    put_message(&seed, (ferry_frame){.type = FERRY_FRAME_GOODBYE}, "", TEXT("bye"));
    seed_save(&seed);
}

// A stream of `count` items, which are sent whether they have room or not.
static void save_stream(uint8_t count, size_t size_bytes) {
    stream seed = {0};
    PUT(&seed, CALLER, CALLER_STREAM, count, 0, SUBMIT_DEADLINE, CONNECT, 0, 255);
    for (uint8_t index = 0; index < count; index++) {
        PUT(&seed, PEER, MOCK_SEND);
        ferry_frame frame = {.type = FERRY_FRAME_ITEM, .flags = FERRY_FLAG_FILLS_WINDOW, .id = 1};
        put_message(&seed, frame, "", zeros_create(1, size_bytes));
        PUT(&seed, CALLER, CALLER_READ, index == 2 ? 9 : 0);
    }
    PUT(&seed, PEER, MOCK_SEND);
    put_message(&seed, (ferry_frame){.type = FERRY_FRAME_REPLY, .id = 1}, "", INT(count));
    PUT(&seed, CALLER, CALLER_READ, 255);
    seed_save(&seed);
}

// The first of three steps gets `answer`, and then the sequence goes on.
static void save_steps(uint8_t flags, ferry_value *answer) {
    stream seed = {0};
    PUT(&seed, CALLER, CALLER_STEP, 0, 2, CONNECT, 0, 255, CALLER, CALLER_STEP, STEP_RESET_ROW, 2,
        CALLER, CALLER_STEP, STEP_RESET | SUBMIT_DEADLINE, 2, PEER, MOCK_SEND);
    put_message(&seed, (ferry_frame){.type = FERRY_FRAME_REPLY, .flags = flags, .id = 1}, "",
                answer);
    PUT(&seed, CALLER, CALLER_STEP, 0, 2, CALLER, CALLER_CANCEL, 1, CALLER, CALLER_STEP,
        STEP_REOPEN, 2);
    seed_save(&seed);
}

void fuzz_make_seeds(void) {
    save_steps(0, zeros_create(2, 1));
    save_steps(FERRY_FLAG_ERROR, FERRY_TUPLE(INT(FERRY_ABORTED), ferry_bool_create(false),
                                             ferry_bytes_create("shed", 4), ferry_none_create()));
    save_stream(4, 8);
    save_stream(24, 8);
    save_stream(8, 100 * KIB);
    save_reply(0, FERRY_TUPLE(VECTOR(1, 2), TEXT("three")));
    save_reply(FERRY_FLAG_NOTE, ferry_bytes_create("a\nreason", 8));
    save_reply(0, zeros_create(2, 40 * KIB));
    save_reply(FERRY_FLAG_ERROR, FERRY_TUPLE(INT(FERRY_ABORTED), ferry_bool_create(true),
                                             ferry_bytes_create("a\ncause", 7), VECTOR(1)));
    stream seed = {0};
    PUT(&seed, CALLER, CALLER_FLOOD, CONNECT, 0, 255, PEER, MOCK_SEND);
    put_bare_frame(&seed,
                   (ferry_frame){.type = FERRY_FRAME_CREDIT, .call_limit = 200, .byte_limit = MIB});
    PUT(&seed, CALLER);
    put_submit(&seed, METHOD_ECHO, SUBMIT_NO_REPLY, 1, 0);
    seed_save(&seed);
}
