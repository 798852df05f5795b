// The rate limiter of a local replay buffer. A deadline of 0 tells whether a side would wait.
#include "support.h"

#include <math.h>
#include <unistd.h>

enum {
    MIN_SIZE = 5,
    MAX_LUMP = 40
};

static ferry_replay *create(double ratio, const double *slack) {
    ferry_replay *replay = NULL;
    ferry_replay_options options = {
        .min_size = MIN_SIZE, .samples_per_insert = &ratio, .slack = slack};
    assert_ok(ferry_replay_create(64, &options, &replay, &last_error));
    return replay;
}

static bool went_on(ferry_status status) {
    assert_true(status == FERRY_OK || status == FERRY_DEADLINE_EXCEEDED);
    return status == FERRY_OK;
}

static bool try_insert(ferry_replay *replay, int64_t rows, double priority) {
    static const int64_t zeros[MAX_LUMP];
    double numbers[MAX_LUMP];
    for (int64_t row = 0; row < rows; row++) {
        numbers[row] = priority;
    }
    ferry_value *items = ferry_tensor_borrow(FERRY_DTYPE_INT64, 1, &rows, zeros);
    ferry_value *priorities = ferry_tensor_borrow(FERRY_DTYPE_FLOAT64, 1, &rows, numbers);
    ferry_status status = ferry_replay_add_batch(replay, items, priorities, 0, &last_error);
    ferry_value_release(items);
    ferry_value_release(priorities);
    return went_on(status);
}

static bool try_sample(ferry_replay *replay, int64_t rows) {
    ferry_value *sample = NULL;
    ferry_status status = ferry_replay_sample(replay, (size_t)rows, NULL, 0, &sample, &last_error);
    ferry_value_release(sample);
    return went_on(status);
}

// Each side in turn goes on until it has to wait, and then the other must be free.
static void race(double ratio, const double *slack, int64_t batch, int64_t lump) {
    ferry_replay *replay = create(ratio, slack);
    int64_t inserted = -MIN_SIZE;
    int64_t sampled = 0;
    for (int round = 0; round < 4; round++) {
        double allowed = slack ? *slack : 4 * fmax(round == 0 ? 32 : (double)batch, ratio);
        assert_true(try_insert(replay, lump, 1));
        for (inserted += lump; try_insert(replay, lump, 1); inserted += lump) {
            assert_true((double)inserted * ratio - (double)sampled <= allowed);
        }
        assert_true((double)inserted * ratio - (double)sampled > allowed);
        allowed = slack ? *slack : 4 * fmax((double)batch, ratio);
        assert_true(try_sample(replay, batch));
        for (sampled += batch; try_sample(replay, batch); sampled += batch) {
            assert_true((double)sampled - (double)inserted * ratio <= allowed);
        }
        assert_true((double)sampled - (double)inserted * ratio > allowed);
    }
    ferry_replay_destroy(replay);
}

static void test_a_side_waits_exactly_while_it_is_more_than_the_slack_ahead(void **state) {
    const double ratios[] = {0.25, 1, 3.5, 50};
    const double *const slacks[] = {NULL, &(double){0}, &(double){0.5}, &(double){100}};
    const int64_t sizes[] = {1, 7, MAX_LUMP};
    for (size_t ratio = 0; ratio < LENGTH(ratios); ratio++) {
        for (size_t slack = 0; slack < LENGTH(slacks); slack++) {
            for (size_t pair = 0; pair < LENGTH(sizes) * LENGTH(sizes); pair++) {
                race(ratios[ratio], slacks[slack], sizes[pair / LENGTH(sizes)],
                     sizes[pair % LENGTH(sizes)]);
            }
        }
    }
}

static void test_inserts_go_on_while_nothing_can_be_drawn(void **state) {
    ferry_replay *replay = create(1, &(double){0});
    assert_true(try_insert(replay, 20, 0) && !try_sample(replay, 1));
    assert_true(try_insert(replay, 1, 1) && !try_insert(replay, 1, 1));
    ferry_value *taken = NULL;
    assert_ok(ferry_replay_take_new(replay, 20, 0, &taken, &last_error));
    ferry_value_release(taken);
    assert_true(!try_sample(replay, 1) && try_insert(replay, MIN_SIZE - 1, 1));
    assert_true(!try_insert(replay, 1, 1) && try_sample(replay, 1));
    ferry_replay_destroy(replay);
}

static void test_loaded_buffer_owes_what_the_saved_one_did(void **state) {
    char path[64];
    snprintf(path, sizeof path, "test_limiter.%d.ferry", getpid());
    ferry_replay *replay = create(2, &(double){1});
    assert_true(try_insert(replay, MIN_SIZE + 10, 1) && try_sample(replay, 18));
    assert_ok(ferry_replay_save(replay, path, FERRY_FOREVER, &last_error));
    ferry_replay_destroy(replay);
    assert_ok(ferry_replay_load(path, FERRY_FOREVER, &replay, &last_error));
    unlink(path);
    assert_true(!try_insert(replay, 1, 1) && try_sample(replay, 1) && try_insert(replay, 1, 1));
    ferry_replay_destroy(replay);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_side_waits_exactly_while_it_is_more_than_the_slack_ahead),
        cmocka_unit_test(test_inserts_go_on_while_nothing_can_be_drawn),
        cmocka_unit_test(test_loaded_buffer_owes_what_the_saved_one_did),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
