// The input is a peer's messages to a trajectory replay, or a server's reply to a sample. A message
// that is refused changes nothing, and whatever the buffer has taken can be sampled.
#include "fuzz.h"

#include "service/trajectory/trajectory.h"
#include "value/codec.h"

enum {
    MESSAGES,
    DRAW,
    MODES
};

enum {
    CAPACITY = 24,
    FRAME_LENGTH = 300
};

static ferry_value *take_value(fuzz_input *input) {
    stream blob = take_blob(input);
    ferry_value *value = NULL;
    ferry_value_decode(blob.bytes, blob.size_bytes, NULL, &value, NULL);
    stream_clear(&blob);
    return value ?: ferry_none_create();
}

// Runs an operation as for a peer. Takes over `args`.
static ferry_status serve(ferry_trajectory_replay *replay, size_t operation, ferry_value *args,
                          ferry_value **out_result) {
    ferry_service_job job = {.args = {args->size, args->items}, .is_remote = true};
    ferry_error error;
    ferry_status status = ferry_service_run(
        &replay->service, &ferry_trajectory_operations[operation], &job, 0, &error);
    if (status != FERRY_OK) {
        require_plain_text(error.message);
    }
    *out_result = job.result;
    ferry_value_release(args);
    return status;
}

static ferry_value *stats_of(ferry_trajectory_replay *replay) {
    ferry_value *stats = NULL;
    require_ok(ferry_trajectory_replay_stats(replay, 0, &stats, NULL));
    return stats;
}

static ferry_value *step_create(int32_t number) {
    int32_t frame[FRAME_LENGTH] = {number};
    return FERRY_TUPLE(ferry_tensor_create(FERRY_DTYPE_INT32, SHAPE(FRAME_LENGTH), frame),
                       number % 5 == 4 ? ferry_float_create(0.5) : INT(number),
                       ferry_bool_create(true));
}

// It has had `step_count` steps of a writer.
static ferry_trajectory_replay *replay_create(size_t stride, int32_t step_count) {
    ferry_value *stack = FERRY_MAP(INT(0), INT(2), INT(1), INT(3));
    ferry_trajectory_options options = {
        .replay.seed = &(uint64_t){0}, .stride = stride, .frame_stack = stack};
    ferry_trajectory_replay *replay = NULL;
    ferry_trajectory_writer *writer = NULL;
    require_ok(ferry_trajectory_replay_create(CAPACITY, 4, &options, &replay, NULL));
    require_ok(ferry_trajectory_writer_create(replay, 0, &writer, NULL));
    for (int32_t number = 0; number < step_count; number++) {
        ferry_value *step = step_create(number);
        ferry_value *last = ferry_bool_create(number == 6);
        require_ok(ferry_trajectory_writer_append(writer, step, last,
                                                  number % 3 ? NULL : step->items[1], 0, NULL));
        ferry_value_release(last);
        ferry_value_release(step);
    }
    require_ok(ferry_trajectory_writer_close(writer, 0, NULL));
    ferry_trajectory_writer_destroy(writer);
    ferry_value_release(stack);
    return replay;
}

static void take_messages(fuzz_input *input) {
    ferry_trajectory_replay *replay = replay_create(1 + take_number(input, 1) % 4, 1);
    for (int round = 0; round < 16 && input->size_bytes > 0; round++) {
        ferry_value *runs = take_value(input);
        ferry_value *tails = take_value(input);
        ferry_value *before = stats_of(replay);
        ferry_value *outcome = NULL;
        ferry_status status =
            serve(replay, FERRY_TRAJECTORY_INSERT,
                  FERRY_TUPLE(INT(replay->service.incarnation), runs, tails), &outcome);
        ferry_value *after = stats_of(replay);
        require(status == FERRY_OK || status == FERRY_INVALID_ARGUMENT);
        require((status == FERRY_OK && outcome->integer >= 0) || ferry_value_equal(before, after));
        require(replay->store.step_count <= CAPACITY);
        ferry_value *sample = NULL;
        status = ferry_trajectory_replay_sample(replay, CAPACITY, NULL, 0, &sample, NULL);
        require(status == FERRY_OK || replay->store.selector.tree.total == 0);
        ferry_value_release(FERRY_TUPLE(before, after));
        ferry_value_release(outcome);
        ferry_value_release(sample);
    }
    ferry_trajectory_replay_destroy(replay);
}

// A draw may rightly describe gigabytes of zeros, which would only slow the search.
static void take_draw(fuzz_input *input) {
    ferry_value *draw = take_value(input);
    const ferry_value *description = ferry_value_item(draw, FERRY_DRAW_FORM);
    ferry_form *form = NULL;
    ferry_value *sample = NULL;
    ferry_error error;
    if (description && ferry_form_parse(description, &form, NULL) == FERRY_OK &&
        form->sampled_step_bytes * form->windowing.length < MIB &&
        ferry_draw_unpack(draw, NULL, &sample, &error) != FERRY_OK) {
        require_plain_text(error.message);
    }
    ferry_form_destroy(form);
    ferry_value_release(sample);
    ferry_value_release(draw);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    fuzz_input input = {bytes, size_bytes};
    (take_number(&input, 1) % MODES == DRAW ? take_draw : take_messages)(&input);
    return 0;
}

// The stored runs come one at a time from the one at `first` on, with that before as a tail.
static void save_messages(const ferry_store *store, size_t first) {
    stream seed = {0};
    PUT(&seed, MESSAGES, (uint8_t)(store->windowing.stride - 1));
    const ferry_value *previous = NULL;
    size_t index = 0;
    FERRY_LIST_EACH (node, &store->runs) {
        const ferry_value *run = FERRY_OWNER(node, ferry_stored_run, node)->run;
        if (index++ >= first) {
            put_value(&seed, FERRY_LIST(ferry_value_retain(run)));
            put_value(&seed,
                      previous ? FERRY_LIST(ferry_value_retain(previous)) : ferry_none_create());
        }
        previous = run;
    }
    seed_save(&seed);
}

void fuzz_make_seeds(void) {
    for (size_t stride = 1; stride <= 4; stride++) {
        ferry_trajectory_replay *replay = replay_create(stride, 20);
        save_messages(&replay->store, 0);
        save_messages(&replay->store, stride);
        ferry_value *draw = NULL;
        require_ok(serve(replay, FERRY_REPLAY_SAMPLE, FERRY_TUPLE(INT(2)), &draw));
        stream seed = {0};
        PUT(&seed, DRAW);
        put_value(&seed, draw);
        seed_save(&seed);
        ferry_trajectory_replay_destroy(replay);
    }
}
