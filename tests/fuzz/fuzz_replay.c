// The input is a run of calls to a replay buffer, each with two encoded values as its arguments.
// A call that is refused changes nothing, and whatever is drawn can be updated.
#include "fuzz.h"

#include "value/codec.h"

enum {
    ADD,
    ADD_BATCH,
    UPDATE,
    TAKE,
    CALLS
};

static ferry_value *take_value(fuzz_input *input) {
    stream blob = take_blob(input);
    ferry_value *value = NULL;
    ferry_value_decode(blob.bytes, blob.size_bytes, NULL, &value, NULL);
    stream_clear(&blob);
    return value ?: ferry_none_create();
}

static ferry_value *stats_of(ferry_replay *replay) {
    ferry_value *stats = NULL;
    require_ok(ferry_replay_stats(replay, 0, &stats, NULL));
    return stats;
}

static ferry_status call(ferry_replay *replay, uint64_t kind, const ferry_value *first,
                         const ferry_value *second, ferry_error *error) {
    ferry_value *taken = NULL;
    switch (kind) {
    case ADD:
        return ferry_replay_add(replay, first, second, 0, error);
    case ADD_BATCH:
        return ferry_replay_add_batch(replay, first, second, 0, error);
    case UPDATE:
        return ferry_replay_update_priorities(replay, first, second, 0, NULL, error);
    default:
        require_ok(ferry_replay_take_new(replay, 2, 0, &taken, NULL));
        require_ok(ferry_replay_add_batch(replay, ferry_value_item(taken, 0),
                                          ferry_value_item(taken, 1), 0, NULL));
        ferry_value_release(taken);
        return FERRY_OK;
    }
}

static void check_sample(ferry_replay *replay) {
    ferry_value *sample = NULL;
    if (ferry_replay_sample(replay, 3, NULL, 0, &sample, NULL) != FERRY_OK) {
        return;
    }
    const float *weights = ferry_tensor_data(ferry_value_item(sample, 2));
    for (size_t row = 0; row < 3; row++) {
        require(weights[row] >= 0 && weights[row] <= 1);
    }
    size_t count = 0;
    require_ok(ferry_replay_update_priorities(replay, ferry_value_item(sample, 1),
                                              ferry_value_item(sample, 2), 0, &count, NULL));
    require(count == 3);
    ferry_value_release(sample);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    fuzz_input input = {bytes, size_bytes};
    ferry_replay_options options = {.alpha = &(double){(double)take_number(&input, 1) / 64},
                                    .seed = &(uint64_t){0}};
    ferry_replay *replay = NULL;
    require_ok(ferry_replay_create(1 + take_number(&input, 1), &options, &replay, NULL));
    for (int round = 0; round < 16 && input.size_bytes > 0; round++) {
        uint64_t kind = take_number(&input, 1) % CALLS;
        ferry_value *first = take_value(&input);
        ferry_value *second = take_value(&input);
        ferry_value *before = stats_of(replay);
        ferry_error error;
        ferry_status status = call(replay, kind, first, second, &error);
        ferry_value *after = stats_of(replay);
        if (status != FERRY_OK) {
            require(status == FERRY_INVALID_ARGUMENT && ferry_value_equal(before, after));
            require_plain_text(error.message);
        }
        check_sample(replay);
        ferry_value_release(FERRY_TUPLE(first, second, before, after));
    }
    ferry_replay_destroy(replay);
    return 0;
}

static void put_call(stream *seed, int kind, ferry_value *first, ferry_value *second) {
    PUT(seed, (uint8_t)kind);
    put_value(seed, first);
    put_value(seed, second);
}

void fuzz_make_seeds(void) {
    for (uint64_t number = 1; number <= 12; number++) {
        stream seed = {0};
        PUT(&seed, 40, 2);
        for (int kind = 0; kind < CALLS; kind++) {
            uint64_t state = number;
            put_call(&seed, kind, random_value(&state, (int)(number % 3), 2), ferry_none_create());
        }
        seed_save(&seed);
    }
    stream seed = {0};
    PUT(&seed, 64, 9);
    put_call(&seed, ADD, FERRY_MAP(INT(0), VECTOR(1), TEXT("r"), INT(2)), ferry_float_create(3));
    put_call(&seed, ADD_BATCH,
             FERRY_MAP(TEXT("r"), VECTOR(1, 2), INT(0), TENSOR(SHAPE(2, 1), 3, 4)),
             FERRY_LIST(INT(0), VECTOR(5)));
    put_call(&seed, ADD, FERRY_MAP(INT(0), VECTOR(1), TEXT("r"), ferry_float_create(2)), VECTOR(3));
    put_call(&seed, UPDATE, VECTOR(1, 2), VECTOR(3, 4));
    put_call(&seed, TAKE, ferry_none_create(), ferry_none_create());
    seed_save(&seed);
}
