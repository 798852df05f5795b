// Every allocation fails once, in turn, in a trajectory replay, its writers and its file.
#include "sweep.h"

#include <unistd.h>

enum {
    STEP_COUNT = 7
};

static ferry_trajectory_replay *mounted;
static char path[64];

static ferry_status create(ferry_trajectory_replay **out_replay) {
    ferry_value *stack = SPARED(FERRY_MAP(TEXT("x"), INT(2)));
    ferry_status status = ferry_trajectory_replay_create(
        40, 3, &(ferry_trajectory_options){.stride = 2, .frame_stack = stack}, out_replay,
        &last_error);
    ferry_value_release(stack);
    return status;
}

static void mount(void) {
    assert_ok(create(&mounted));
    assert_ok(ferry_trajectory_replay_mount(mounted, rig.server, "replay", &last_error));
    start_and_connect();
}

// It outlives its server, which a new one replaces.
static void destroy(void) {
    rig_create_server(NULL);
    rig_start();
    rig_replace_client((ferry_client_options){0});
    ferry_trajectory_replay_destroy(mounted);
}

static int64_t steps_of(ferry_trajectory_replay *replay) {
    ferry_value *stats = NULL;
    famine_spare();
    assert_ok(ferry_trajectory_replay_stats(replay, patiently(), &stats, &last_error));
    int64_t step_count = ferry_int_get(ferry_map_find(famine_unspare(stats), "steps"));
    ferry_value_release(stats);
    return step_count;
}

// The buffer ends up with just the steps whose appends went well. Returns whether it has any.
static bool write_to(ferry_trajectory_replay *replay, ferry_trajectory_replay *local) {
    static const int32_t frame[400];
    ferry_trajectory_writer *writer = NULL;
    if (!went_well(ferry_trajectory_writer_create(replay, 0, &writer, &last_error))) {
        return false;
    }
    ferry_value *step = SPARED(FERRY_MAP(
        TEXT("x"), ferry_tensor_create(FERRY_DTYPE_INT32, SHAPE(400), frame), TEXT("r"), INT(2)));
    int64_t step_count = 0;
    for (int number = 0; number < STEP_COUNT; number++) {
        step_count += went_well(ferry_trajectory_writer_append(
            writer, step, NULL, ferry_value_item(step, 1), patiently(), &last_error));
    }
    bool is_closed = went_well(ferry_trajectory_writer_close(writer, patiently(), &last_error)) ||
                     went_well(ferry_trajectory_writer_close(writer, patiently(), &last_error));
    assert_true(!is_closed || steps_of(local) == step_count);
    ferry_trajectory_writer_destroy(writer);
    ferry_value_release(step);
    return is_closed && step_count > 0;
}

static void sample_from(ferry_trajectory_replay *replay) {
    ferry_value *sample = NULL;
    went_well(ferry_trajectory_replay_sample(replay, 4, NULL, patiently(), &sample, &last_error));
    ferry_value_release(sample);
}

static void use_local(void) {
    ferry_trajectory_replay *replay = NULL;
    ferry_trajectory_replay *loaded = NULL;
    if (went_well(create(&replay)) && write_to(replay, replay) &&
        went_well(ferry_trajectory_replay_save(replay, path, patiently(), &last_error)) &&
        went_well(ferry_trajectory_replay_load(path, patiently(), &loaded, &last_error))) {
        assert_int_equal(steps_of(loaded), steps_of(replay));
        sample_from(loaded);
    }
    ferry_trajectory_replay_destroy(loaded);
    ferry_trajectory_replay_destroy(replay);
    unlink(path);
}

static void use_remote(void) {
    ferry_trajectory_replay *replay = NULL;
    if (went_well(ferry_trajectory_replay_connect(rig.client, "replay", &replay, &last_error)) &&
        write_to(replay, mounted)) {
        sample_from(replay);
    }
    ferry_trajectory_replay_destroy(replay);
}

static void test_local(void **state) {
    snprintf(path, sizeof path, "test_allocation.%d.ferry", getpid());
    sweep((scenario){start_and_connect, use_local, NULL});
}

static void test_remote(void **state) {
    sweep((scenario){mount, use_remote, destroy});
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        sweep_test(test_local),
        sweep_test(test_remote),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
