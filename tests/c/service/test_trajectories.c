// Trajectory replay through its C API, and through messages that no writer would send.
#include "rig.h"

#include "service/trajectory/trajectory.h"

enum {
    FRAME_LENGTH = 512, // Of int32, so that even one is compressed.
    RUN_STEPS = 4
};

static ferry_trajectory_replay *local;
static ferry_trajectory_replay *remote;

static void serve(size_t capacity, size_t length, size_t stride) {
    assert_ok(ferry_trajectory_replay_create(
        capacity, length, &(ferry_trajectory_options){.stride = stride}, &local, &last_error));
    assert_ok(ferry_trajectory_replay_mount(local, rig.server, "replay", &last_error));
    rig_start();
    assert_ok(ferry_trajectory_replay_connect(rig.client, "replay", &remote, &last_error));
}

static int teardown(void **state) {
    ferry_trajectory_replay_destroy(remote);
    int outcome = rig_teardown(state);
    ferry_trajectory_replay_destroy(local);
    local = remote = NULL;
    return outcome;
}

#define replay_test(test) cmocka_unit_test_setup_teardown(test, rig_setup, teardown)

static ferry_value *frame_create(int32_t number) {
    int32_t frame[FRAME_LENGTH];
    for (size_t index = 0; index < FRAME_LENGTH; index++) {
        frame[index] = number;
    }
    return ferry_tensor_create(FERRY_DTYPE_INT32, SHAPE(FRAME_LENGTH), frame);
}

static int64_t stat_of(const char *name) {
    ferry_value *stats = NULL;
    assert_ok(ferry_trajectory_replay_stats(local, patiently(), &stats, &last_error));
    int64_t number = ferry_int_get(ferry_map_find(stats, name));
    ferry_value_release(stats);
    return number;
}

// Whether each window counts up by one as far as its mask goes, and is zeros after that.
static bool counts_up(const ferry_value *sample) {
    const int64_t *shape = ferry_tensor_shape(ferry_value_item(sample, 0));
    const int32_t *frames = ferry_tensor_data(ferry_value_item(sample, 0));
    const bool *mask = ferry_tensor_data(ferry_value_item(sample, 1));
    bool is_right = true;
    for (int64_t at = 0; at < shape[0] * shape[1]; at++) {
        int64_t step = at % shape[1];
        int64_t expected = mask[at] ? frames[(at - step) * FRAME_LENGTH] + step : 0;
        is_right &= frames[at * FRAME_LENGTH] == expected &&
                    frames[(at + 1) * FRAME_LENGTH - 1] == expected && (step > 0 || expected > 0);
    }
    return is_right;
}

// Even tasks write and odd ones sample, of which the first two do so here.
static ferry_status write_or_sample(task *self, ferry_error *error) {
    ferry_trajectory_replay *replay = self->number < 2 ? local : remote;
    ferry_trajectory_writer *writer = NULL;
    ferry_status status = ferry_trajectory_writer_create(replay, 0, &writer, error);
    for (int32_t round = 1; status == FERRY_OK && round <= 300; round++) {
        ferry_value *value = NULL;
        if (self->number % 2 == 0) {
            value = frame_create(1000 * self->number + round);
            ferry_value *last = ferry_bool_create(round % 50 == 0);
            status = ferry_trajectory_writer_append(writer, value, last, NULL, patiently(), error);
            ferry_value_release(last);
        } else if (round % 10 == 0) {
            status = ferry_trajectory_replay_sample(replay, round % 100 ? 8 : 200, NULL,
                                                    patiently(), &value, error);
            status = status ?: counts_up(value) ? FERRY_OK : FERRY_DATA_LOSS;
        }
        ferry_value_release(value);
    }
    status = status ?: ferry_trajectory_writer_close(writer, patiently(), error);
    ferry_trajectory_writer_destroy(writer);
    return status;
}

static void test_windows_are_whole_among_writers_and_samplers(void **state) {
    serve(200, 6, 2);
    run_tasks(5, write_or_sample, NULL);
    assert_int_equal(stat_of("added"), 3 * 300 / 2);
    assert_in_range(stat_of("steps"), 150, 200);
}

// Opens the buffer for frames, and returns its incarnation.
static int64_t open_for_frames(void) {
    ferry_value *model = ferry_tensor_create(FERRY_DTYPE_INT32, SHAPE(0, FRAME_LENGTH), NULL);
    ferry_value *opened = NULL;
    assert_ok(finish(submit("replay.open", FERRY_TUPLE(model)), &opened));
    int64_t incarnation = ferry_int_get(ferry_value_item(opened, FERRY_OPENED_INCARNATION));
    ferry_value_release(opened);
    return incarnation;
}

// Run `number` of one long episode, whose steps count from 1 and have `priority`.
static ferry_value *run_create(int64_t number, double priority) {
    static int32_t frames[RUN_STEPS * FRAME_LENGTH];
    static uint8_t scratch[2 * sizeof frames];
    for (size_t index = 0; index < LENGTH(frames); index++) {
        frames[index] = (int32_t)(number * RUN_STEPS + (int64_t)(index / FRAME_LENGTH) + 1);
    }
    ferry_open_run open = {
        .head = {7, number, number * RUN_STEPS, RUN_STEPS, FERRY_RUN_HAS_PRIORITIES},
        .capacity = RUN_STEPS,
        .columns = (uint8_t *)frames,
        .priorities = (double[RUN_STEPS]){1, priority},
        .has_floats = &(bool){false}};
    return ferry_run_pack(&open, local->store.form->layout, true, scratch);
}

static ferry_future *insert(int64_t incarnation, ferry_value *runs, ferry_value *tails) {
    return submit("replay.insert",
                  FERRY_TUPLE(INT(incarnation), runs, tails ?: ferry_none_create()));
}

static void assert_holds(int64_t window_count, int64_t step_count) {
    assert_int_equal(stat_of("size"), window_count);
    assert_int_equal(stat_of("steps"), step_count);
    ferry_value *sample = NULL;
    if (window_count > 0) {
        assert_ok(
            ferry_trajectory_replay_sample(remote, 8, NULL, patiently(), &sample, &last_error));
        assert_true(counts_up(sample));
    }
    ferry_value_release(sample);
}

static void test_run_that_comes_again_is_stored_once(void **state) {
    serve(100, 6, 2);
    int64_t incarnation = open_for_frames();
    assert_ok(
        finish(insert(incarnation, FERRY_LIST(run_create(0, 1), run_create(1, 1)), NULL), NULL));
    assert_ok(
        finish(insert(incarnation, FERRY_LIST(run_create(1, 1), run_create(2, 1)), NULL), NULL));
    assert_holds(4, 12);
    assert_fails(insert(incarnation, FERRY_LIST(run_create(3, 1), run_create(5, 1)), NULL),
                 FERRY_INVALID_ARGUMENT);
    assert_mentions("run 5 from step 20 does not continue its stream, which is at run 4");
    assert_returns(insert(incarnation + 1, FERRY_LIST(run_create(3, 1)), NULL),
                   INT(FERRY_INSERT_RESTARTED));
    assert_holds(4, 12);
}

static void test_unknown_stream_is_asked_for_its_tail(void **state) {
    serve(100, 6, 2);
    int64_t incarnation = open_for_frames();
    assert_returns(insert(incarnation, FERRY_LIST(run_create(3, 1)), NULL),
                   INT(FERRY_INSERT_NEEDS_TAILS));
    assert_holds(0, 0);
    assert_ok(finish(
        insert(incarnation, FERRY_LIST(run_create(3, 1)), FERRY_LIST(run_create(2, 1))), NULL));
    assert_holds(2, 8);
}

// Takes over `run`, and sends it behind a sound one.
static void assert_refused(int64_t incarnation, ferry_value *run, const char *cause) {
    assert_fails(insert(incarnation, FERRY_LIST(run_create(0, 1), run), NULL),
                 FERRY_INVALID_ARGUMENT);
    assert_mentions(cause);
    assert_holds(0, 0);
}

// Says that it has `step_count` steps. The table and the priorities stay as they are.
static ferry_value *miscounted_run_create(uint32_t step_count) {
    ferry_value *sound = run_create(1, 1);
    ferry_column column = ferry_run_column(sound, 0);
    const uint8_t *data = sound->data + column.offset;
    ferry_run_head head = {7, 1, RUN_STEPS, step_count, 0};
    column.offset = sizeof head + sizeof column;
    ferry_value *run = ferry_bytes_create(NULL, column.offset + column.size_bytes);
    memcpy(run->data, &head, sizeof head);
    memcpy(run->data + sizeof head, &column, sizeof column);
    memcpy(run->data + column.offset, data, column.size_bytes);
    ferry_value_release(sound);
    return run;
}

static void test_bad_run_is_refused_with_its_cause_and_changes_nothing(void **state) {
    serve(100, 6, 2);
    int64_t incarnation = open_for_frames();
    assert_refused(incarnation, INT(3), "it is not bytes");
    assert_refused(incarnation, run_create(1, -2), "must be finite and not negative, not -2");
    assert_refused(incarnation, miscounted_run_create(1), "expands to more than the 2048 bytes");
    assert_refused(incarnation, miscounted_run_create(9), "expands to less than");
    assert_refused(incarnation, miscounted_run_create(1 << 30), "1073741824 steps is too large");
    ferry_value *sound = run_create(1, 1);
    assert_refused(incarnation, ferry_bytes_create(sound->data, sound->size - 1), "does not fit");
    for (size_t offset = ferry_run_column(sound, 0).offset; offset < sound->size; offset++) {
        ferry_value *run = ferry_bytes_create(sound->data, sound->size);
        run->data[offset] ^= 4;
        assert_refused(incarnation, run, "a compressed run");
    }
    assert_ok(finish(insert(incarnation, FERRY_LIST(run_create(0, 1), sound), NULL), NULL));
    assert_holds(2, 8);
}

// The windows fill half of the slots, and go once round them.
static void test_pages_that_are_given_back_held_no_window(void **state) {
    enum {
        CAPACITY = 5 << 17,
        STRIDE = 2
    };
    serve(CAPACITY, STRIDE, STRIDE);
    ferry_trajectory_writer *writer = NULL;
    assert_ok(ferry_trajectory_writer_create(local, 0, &writer, &last_error));
    ferry_value *step = INT(0);
    for (; step->integer < 2 * CAPACITY + 1000; step->integer++) {
        assert_ok(
            ferry_trajectory_writer_append(writer, step, NULL, NULL, FERRY_FOREVER, &last_error));
    }
    assert_ok(ferry_trajectory_writer_close(writer, patiently(), &last_error));
    ferry_trajectory_writer_destroy(writer);
    assert_int_equal(local->store.selector.tree.total, stat_of("size"));
    assert_null(local->store.windows[1000].first);
    ferry_value *sample = NULL;
    assert_ok(ferry_trajectory_replay_sample(local, 999, NULL, patiently(), &sample, &last_error));
    const int64_t *steps = ferry_tensor_data(ferry_value_item(sample, 0));
    for (size_t row = 0; row < 999; row++) {
        assert_in_range(steps[2 * row], step->integer - CAPACITY, step->integer);
        assert_int_equal(steps[2 * row + 1], steps[2 * row] + 1);
    }
    ferry_value_release(FERRY_TUPLE(sample, step));
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        replay_test(test_windows_are_whole_among_writers_and_samplers),
        replay_test(test_run_that_comes_again_is_stored_once),
        replay_test(test_unknown_stream_is_asked_for_its_tail),
        replay_test(test_bad_run_is_refused_with_its_cause_and_changes_nothing),
        replay_test(test_pages_that_are_given_back_held_no_window),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
