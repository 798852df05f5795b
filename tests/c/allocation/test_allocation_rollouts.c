// Every allocation fails once, in turn, in a rollout queue and its file.
#include "sweep.h"

#include <unistd.h>

static ferry_rollout_queue *mounted;
static char path[64];

static int64_t size_of(ferry_rollout_queue *queue) {
    ferry_value *stats = NULL;
    famine_spare();
    assert_ok(ferry_rollout_queue_stats(queue, patiently(), &stats, &last_error));
    famine_unspare(ferry_none_create());
    int64_t size = ferry_int_get(ferry_map_find(stats, "size"));
    ferry_value_release(stats);
    return size;
}

// Returns how many rollouts it has left in the queue, if that is local.
static int64_t use(ferry_rollout_queue *queue) {
    ferry_value *rollout = SPARED(FERRY_MAP(TEXT("x"), VECTOR(1, 2), TEXT("prompt"), TEXT("a")));
    ferry_value *pad = SPARED(INT(0));
    int64_t size = 0;
    for (int64_t version = 0; version < 3; version++) {
        size +=
            went_well(ferry_rollout_queue_put(queue, rollout, &version, patiently(), &last_error));
    }
    ferry_value *taken = NULL;
    ferry_value *stacked = NULL;
    ferry_delivery *delivery = NULL;
    if (went_well(
            ferry_rollout_queue_get(queue, 2, NULL, patiently(), &taken, &delivery, &last_error))) {
        went_well(ferry_rollouts_stack(ferry_value_item(taken, 0), pad, &stacked, &last_error));
        ferry_delivery_give_back(delivery);
    }
    went_well(ferry_rollout_queue_close(queue, patiently(), &last_error));
    ferry_value_release(stacked);
    ferry_value_release(taken);
    ferry_value_release(pad);
    ferry_value_release(rollout);
    return size;
}

static void use_local(void) {
    ferry_rollout_queue *queue = NULL;
    ferry_rollout_queue *loaded = NULL;
    if (went_well(ferry_rollout_queue_create(4, NULL, &queue, &last_error))) {
        int64_t size = use(queue);
        assert_int_equal(size_of(queue), size);
        if (went_well(ferry_rollout_queue_save(queue, path, patiently(), &last_error)) &&
            went_well(ferry_rollout_queue_load(path, patiently(), &loaded, &last_error))) {
            assert_int_equal(size_of(loaded), size);
        }
    }
    ferry_rollout_queue_destroy(queue);
    ferry_rollout_queue_destroy(loaded);
    unlink(path);
}

static void test_local(void **state) {
    snprintf(path, sizeof path, "test_allocation_rollouts.%d.ferry", getpid());
    sweep((scenario){start_and_connect, use_local, NULL});
}

// It starts with two rollouts, so that the get waits for no put that failed.
static void mount(void) {
    assert_ok(ferry_rollout_queue_create(8, NULL, &mounted, &last_error));
    for (int count = 0; count < 2; count++) {
        assert_ok(ferry_rollout_queue_put(mounted, ferry_none_create(), NULL, 0, &last_error));
    }
    assert_ok(ferry_rollout_queue_mount(mounted, rig.server, "queue", &last_error));
    start_and_connect();
}

static void use_remote(void) {
    ferry_rollout_queue *queue = NULL;
    if (went_well(ferry_rollout_queue_connect(rig.client, "queue", &queue, &last_error))) {
        use(queue);
    }
    ferry_rollout_queue_destroy(queue);
}

// It outlives its server, which a new one replaces.
static void destroy(void) {
    rig_create_server(NULL);
    rig_start();
    rig_replace_client((ferry_client_options){0});
    assert_true(size_of(mounted) >= 2);
    ferry_rollout_queue_destroy(mounted);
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
