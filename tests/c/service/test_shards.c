// A replay buffer in shards, used by several threads while one shard comes and goes.
#include "support.h"

#include <math.h>
#include <stdatomic.h>
#include <unistd.h>

enum {
    SHARDS = 3
};

static ferry_replay *replays[SHARDS];
static ferry_server *servers[SHARDS];
static char addresses[SHARDS][64];
static ferry_client *client;
static ferry_replay *sharded;
static atomic_bool is_over;

static void serve(int index) {
    assert_ok(ferry_server_create(addresses[index], NULL, &servers[index], &last_error));
    assert_ok(ferry_replay_mount(replays[index], servers[index], "replay", &last_error));
    assert_ok(ferry_server_start(servers[index], &last_error));
}

static void await_size(size_t expected) {
    int64_t deadline_ns = patiently();
    for (size_t size = 0; size != expected;) {
        assert_ok(ferry_replay_size(sharded, deadline_ns, &size, &last_error));
    }
}

// Shard i holds the item i, with a priority of 2^i.
static int setup(void **state) {
    char list[sizeof addresses] = "";
    for (int index = 0; index < SHARDS; index++) {
        ferry_replay_options options = {.alpha = &(double){1}, .beta = &(double){1}};
        ferry_value *pair = FERRY_TUPLE(INT(index), INT(1 << index));
        assert_ok(ferry_replay_create(8, &options, &replays[index], &last_error));
        assert_ok(ferry_replay_add(replays[index], ferry_value_item(pair, 0),
                                   ferry_value_item(pair, 1), 0, &last_error));
        ferry_value_release(pair);
        snprintf(addresses[index], sizeof addresses[index], "unix:test_shards.%d.%d", getpid(),
                 index);
        serve(index);
        snprintf(list + strlen(list), sizeof list - strlen(list), "%s%s", index ? "," : "",
                 addresses[index]);
    }
    assert_ok(ferry_client_create(list, NULL, &client, &last_error));
    assert_ok(ferry_replay_connect(client, "replay", &sharded, &last_error));
    await_size(SHARDS);
    return 0;
}

static int teardown(void **state) {
    ferry_replay_destroy(sharded);
    ferry_client_destroy(client);
    for (int index = 0; index < SHARDS; index++) {
        ferry_server_destroy(servers[index]);
        ferry_replay_destroy(replays[index]);
    }
    return 0;
}

// Of 42 rows, the first shard has 6 if it is there.
static ferry_status draw(bool *out_has_first, ferry_error *error) {
    ferry_value *sample = NULL;
    ferry_status status = ferry_replay_sample(sharded, 42, NULL, patiently(), &sample, error);
    if (status != FERRY_OK) {
        return status;
    }
    const int64_t *items = ferry_tensor_data(ferry_value_item(sample, 0));
    const float *weights = ferry_tensor_data(ferry_value_item(sample, 2));
    int counts[SHARDS] = {0};
    bool is_right = true;
    for (size_t row = 0; row < 42; row++) {
        counts[items[row]]++;
        is_right &= fabsf(weights[row] * (float)(1 << (items[row] - items[0])) - 1) < 1e-6F;
    }
    ferry_value_release(sample);
    *out_has_first = counts[0] > 0;
    is_right &= counts[1] == (*out_has_first ? 12 : 14) && counts[2] == 2 * counts[1];
    return is_right ? FERRY_OK
                    : ferry_fail(error, FERRY_INTERNAL, "drew %d, %d and %d rows", counts[0],
                                 counts[1], counts[2]);
}

static void test_rows_and_weights_follow_the_masses(void **state) {
    bool has_first = false;
    assert_ok(draw(&has_first, &last_error));
    assert_true(has_first);
}

static ferry_status keep_drawing(task *self, ferry_error *error) {
    ferry_status status = FERRY_OK;
    for (bool has_first; status == FERRY_OK && !is_over;) {
        status = draw(&has_first, error);
    }
    return status;
}

static void test_threads_draw_in_proportion_while_a_shard_comes_and_goes(void **state) {
    task tasks[2];
    for (size_t index = 0; index < LENGTH(tasks); index++) {
        tasks[index] = (task){.run = keep_drawing};
        task_start(&tasks[index]);
    }
    for (int round = 0; round < 10; round++) {
        ferry_server_destroy(servers[0]);
        await_size(SHARDS - 1);
        serve(0);
        await_size(SHARDS);
    }
    is_over = true;
    for (size_t index = 0; index < LENGTH(tasks); index++) {
        assert_ok(task_join(&tasks[index]));
    }
}

static ferry_status sample_for_ever(task *self, ferry_error *error) {
    ferry_value *sample = NULL;
    return ferry_replay_sample(sharded, 1, NULL, FERRY_FOREVER, &sample, error);
}

static void test_closing_the_client_ends_a_sample_that_waits(void **state) {
    for (int index = 0; index < SHARDS; index++) {
        ferry_value *taken = NULL;
        assert_ok(ferry_replay_take_new(sharded, 9, patiently(), &taken, &last_error));
        assert_int_equal(ferry_tensor_shape(ferry_value_item(taken, 0))[0], 1);
        ferry_value_release(taken);
    }
    task sampler = {.run = sample_for_ever};
    task_start(&sampler);
    ferry_client_close(client);
    ferry_status status = task_join(&sampler);
    assert_true(status == FERRY_CANCELLED || status == FERRY_FAILED_PRECONDITION);
}

#define sharded_test(test) cmocka_unit_test_setup_teardown(test, setup, teardown)

int main(void) {
    const struct CMUnitTest tests[] = {
        sharded_test(test_rows_and_weights_follow_the_masses),
        sharded_test(test_threads_draw_in_proportion_while_a_shard_comes_and_goes),
        sharded_test(test_closing_the_client_ends_a_sample_that_waits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
