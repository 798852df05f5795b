// The rollout queue through the C API, in this process and over a link.
#include "rig.h"

#include <stdatomic.h>
#include <unistd.h>

enum {
    LOCAL,
    REMOTE,
    PLACES
};

enum {
    CAPACITY = 8,
    MAX_BYTES = 2 << 20
};

static ferry_rollout_queue *queues[PLACES];
static char path[64];

static void mount_new_queue(void) {
    ferry_rollout_queue_options options = {.max_bytes = MAX_BYTES};
    assert_ok(ferry_rollout_queue_create(CAPACITY, &options, &queues[LOCAL], &last_error));
    assert_ok(ferry_rollout_queue_mount(queues[LOCAL], rig.server, "queue", &last_error));
    rig_start();
}

static int setup(void **state) {
    rig_setup(state);
    rig_create_server(NULL);
    mount_new_queue();
    assert_ok(ferry_rollout_queue_connect(rig.client, "queue", &queues[REMOTE], &last_error));
    snprintf(path, sizeof path, "test_rollouts.%d.ferry", getpid());
    return 0;
}

static int teardown(void **state) {
    rig_teardown(state);
    ferry_rollout_queue_destroy(queues[LOCAL]);
    ferry_rollout_queue_destroy(queues[REMOTE]);
    unlink(path);
    return 0;
}

// Takes over `rollout`.
static ferry_status put(ferry_rollout_queue *queue, ferry_value *rollout, int64_t version,
                        int64_t deadline_ns, ferry_error *error) {
    ferry_status status = ferry_rollout_queue_put(queue, rollout, &version, deadline_ns, error);
    ferry_value_release(rollout);
    return status;
}

// Each number is its own version.
static void put_numbers(ferry_rollout_queue *queue, int64_t first, int64_t end) {
    for (int64_t number = first; number < end; number++) {
        assert_ok(put(queue, INT(number), number, patiently(), &last_error));
    }
}

// Takes over the list of numbers that it expects.
static ferry_delivery *take(ferry_rollout_queue *queue, size_t count, int64_t min_version,
                            ferry_value *expected) {
    ferry_value *taken = NULL;
    ferry_delivery *delivery = NULL;
    ferry_rollout_get_options options = {.min_version = &min_version};
    assert_ok(ferry_rollout_queue_get(queue, count, &options, patiently(), &taken, &delivery,
                                      &last_error));
    assert_value(taken, FERRY_TUPLE(ferry_value_retain(expected), expected));
    ferry_value_release(taken);
    return delivery;
}

#define confirm(delivery) assert_ok(ferry_delivery_confirm(delivery, &last_error))

static ferry_status fail_to_get(ferry_rollout_queue *queue, size_t count, bool has_delivery,
                                int64_t deadline_ns) {
    return ferry_rollout_queue_get(
        queue, count, &(ferry_rollout_get_options){.has_delivery = has_delivery}, deadline_ns,
        &(ferry_value *){NULL}, &(ferry_delivery *){NULL}, &last_error);
}

static int64_t stat_of(ferry_rollout_queue *queue, const char *name) {
    ferry_value *stats = NULL;
    assert_ok(ferry_rollout_queue_stats(queue, patiently(), &stats, &last_error));
    int64_t number = ferry_int_get(ferry_map_find(stats, name));
    ferry_value_release(stats);
    return number;
}

static ferry_future *park(const char *method, ferry_value *args) {
    ferry_future *future = submit(method, args);
    await_arrival();
    assert_false(ferry_future_is_done(future));
    return future;
}

static void test_rollouts_go_back_to_their_places_even_past_the_capacity(void **state) {
    for (int place = 0; place < PLACES; place++) {
        ferry_rollout_queue *queue = queues[place];
        put_numbers(queue, 0, 6);
        ferry_delivery *first = take(queue, 2, 0, FERRY_LIST(INT(0), INT(1)));
        ferry_delivery *second = take(queue, 2, 0, FERRY_LIST(INT(2), INT(3)));
        ferry_delivery_give_back(first);
        ferry_delivery *around = take(queue, 3, 0, FERRY_LIST(INT(0), INT(1), INT(4)));
        put_numbers(queue, 6, 13);
        assert_int_equal(stat_of(queue, "held"), 5);
        ferry_delivery_give_back(second);
        ferry_delivery_give_back(around);
        assert_int_equal(stat_of(queue, "size"), 13);
        for (int64_t number = 0; number < 13; number++) {
            confirm(take(queue, 1, 0, FERRY_LIST(INT(number))));
        }
        assert_int_equal(stat_of(queue, "held") + stat_of(queue, "bytes"), 0);
    }
}

static void test_far_more_than_the_capacity_can_be_held_and_come_back(void **state) {
    ferry_delivery *held[100];
    for (int64_t number = 0; number < 100; number++) {
        put_numbers(queues[LOCAL], number, number + 1);
        held[number] = take(queues[LOCAL], 1, 0, FERRY_LIST(INT(number)));
    }
    for (size_t index = 0; index < 100; index++) {
        ferry_delivery_give_back(held[index * 37 % 100]);
    }
    for (int64_t number = 0; number < 100; number++) {
        confirm(take(queues[LOCAL], 1, 0, FERRY_LIST(INT(number))));
    }
}

static void test_stale_rollouts_make_room_for_what_a_get_waits_for(void **state) {
    put_numbers(queues[LOCAL], 0, CAPACITY);
    ferry_future *waiting = park("queue.put", FERRY_TUPLE(INT(20), INT(20)));
    confirm(take(queues[REMOTE], 2, 7, FERRY_LIST(INT(7), INT(20))));
    assert_ok(finish(waiting, NULL));
    assert_int_equal(stat_of(queues[REMOTE], "stale"), 7);
    put_numbers(queues[LOCAL], 9, 11);
    put_numbers(queues[LOCAL], 3, 4);
    confirm(take(queues[LOCAL], 1, 7, FERRY_LIST(INT(9))));
    assert_int_equal(stat_of(queues[LOCAL], "stale"), 8);
    assert_int_equal(stat_of(queues[LOCAL], "size"), 1);
}

static void test_each_waiting_get_is_served_at_its_own_count_or_by_a_full_queue(void **state) {
    ferry_future *many = park("queue.get", FERRY_TUPLE(INT(100)));
    ferry_future *few = park("queue.get", FERRY_TUPLE(INT(2)));
    put_numbers(queues[LOCAL], 0, 2);
    assert_ok(finish(few, NULL));
    put_numbers(queues[LOCAL], 0, CAPACITY - 1);
    assert_status(fail_to_get(queues[LOCAL], CAPACITY, false, 0), FERRY_DEADLINE_EXCEEDED);
    assert_mentions("enough rollouts");
    put_numbers(queues[LOCAL], 0, 1);
    assert_ok(finish(many, NULL));
    assert_int_equal(stat_of(queues[REMOTE], "size"), 0);
}

static void test_bytes_fill_the_queue_too(void **state) {
    for (int place = 0; place < PLACES; place++) {
        ferry_rollout_queue *queue = queues[place];
        assert_status(put(queue, random_block(1, MAX_BYTES), 0, patiently(), &last_error),
                      FERRY_INVALID_ARGUMENT);
        assert_mentions("max_bytes");
        assert_ok(put(queue, random_block(1, MIB), 0, patiently(), &last_error));
        assert_ok(put(queue, random_block(2, MIB), 0, patiently(), &last_error));
        assert_status(put(queues[LOCAL], INT(0), 0, 0, &last_error), FERRY_DEADLINE_EXCEEDED);
        ferry_value *taken = NULL;
        ferry_delivery *delivery = NULL;
        assert_ok(
            ferry_rollout_queue_get(queue, 5, NULL, patiently(), &taken, &delivery, &last_error));
        assert_value(ferry_value_item(taken, 0),
                     FERRY_LIST(random_block(1, MIB), random_block(2, MIB)));
        confirm(delivery);
        ferry_value_release(taken);
    }
}

static void test_closed_queue_drains_and_waits_for_what_may_come_back(void **state) {
    put_numbers(queues[LOCAL], 0, CAPACITY);
    ferry_future *waiting = park("queue.put", FERRY_TUPLE(INT(0)));
    assert_ok(ferry_rollout_queue_close(queues[REMOTE], patiently(), &last_error));
    assert_fails(waiting, FERRY_OUT_OF_RANGE);
    ferry_delivery *first = take(queues[REMOTE], 1, 5, FERRY_LIST(INT(5)));
    ferry_delivery *rest = take(queues[LOCAL], 5, 0, FERRY_LIST(INT(6), INT(7)));
    assert_status(fail_to_get(queues[LOCAL], 1, true, patiently()), FERRY_OUT_OF_RANGE);
    waiting = park("queue.get", FERRY_TUPLE(INT(5)));
    ferry_delivery_give_back(rest);
    assert_ok(finish(waiting, NULL));
    waiting = park("queue.get", FERRY_TUPLE(INT(5)));
    confirm(first);
    assert_fails(waiting, FERRY_OUT_OF_RANGE);
}

static void test_saved_queue_has_what_consumers_hold_in_its_order(void **state) {
    put_numbers(queues[LOCAL], 0, 6);
    ferry_delivery *first = take(queues[LOCAL], 1, 1, FERRY_LIST(INT(1)));
    ferry_delivery *second = take(queues[REMOTE], 2, 0, FERRY_LIST(INT(2), INT(3)));
    confirm(take(queues[LOCAL], 1, 0, FERRY_LIST(INT(4))));
    ferry_delivery_give_back(first);
    assert_ok(ferry_rollout_queue_save(queues[LOCAL], path, patiently(), &last_error));
    assert_int_equal(stat_of(queues[LOCAL], "size"), 2);
    confirm(second);
    assert_status(ferry_rollout_queue_save(queues[REMOTE], path, patiently(), NULL),
                  FERRY_FAILED_PRECONDITION);
    ferry_rollout_queue *loaded = NULL;
    assert_ok(ferry_rollout_queue_load(path, patiently(), &loaded, &last_error));
    put_numbers(loaded, 6, 7);
    confirm(take(loaded, 5, 0, FERRY_LIST(INT(1), INT(2), INT(3), INT(5), INT(6))));
    assert_int_equal(stat_of(loaded, "added"), 7);
    assert_int_equal(stat_of(loaded, "stale"), 1);
    assert_int_equal(stat_of(loaded, "max_bytes"), MAX_BYTES);
    ferry_rollout_queue_destroy(loaded);
}

enum {
    PRODUCERS = 2,
    CONSUMERS = 4,
    EACH = 150
};

static atomic_int confirmed[PRODUCERS * EACH];
static atomic_int finished_count;

static ferry_status produce(task *self, ferry_error *error) {
    ferry_rollout_queue *queue = queues[self->number % PLACES];
    ferry_status status = FERRY_OK;
    for (int index = 0; status == FERRY_OK && index < EACH; index++) {
        int number = self->number * EACH + index;
        status =
            put(queue, random_block(1, index % 25 ? 8 : 300 * KIB), number, patiently(), error);
    }
    if (atomic_fetch_add(&finished_count, 1) == PRODUCERS - 1) {
        status = status ?: ferry_rollout_queue_close(queue, patiently(), error);
    }
    return status;
}

static ferry_status consume(task *self, ferry_error *error) {
    ferry_status status = FERRY_OK;
    for (size_t round = 0; status == FERRY_OK; round++) {
        ferry_value *taken = NULL;
        ferry_delivery *delivery = NULL;
        status = ferry_rollout_queue_get(queues[self->number % PLACES], 1 + round % 11, NULL,
                                         patiently(), &taken, &delivery, error);
        const ferry_value *versions = ferry_value_item(taken, 1);
        if (round % 3 == 0) {
            ferry_delivery_give_back(delivery);
        } else {
            for (size_t index = 0; index < ferry_value_count(versions); index++) {
                confirmed[ferry_int_get(ferry_value_item(versions, index))]++;
            }
            status = status ?: ferry_delivery_confirm(delivery, error);
        }
        ferry_value_release(taken);
    }
    return status == FERRY_OUT_OF_RANGE ? FERRY_OK : status;
}

static ferry_status play_part(task *self, ferry_error *error) {
    return self->number < PRODUCERS ? produce(self, error) : consume(self, error);
}

static void test_consumers_that_often_fail_confirm_each_rollout_once(void **state) {
    run_tasks(PRODUCERS + CONSUMERS, play_part, NULL);
    for (size_t number = 0; number < LENGTH(confirmed); number++) {
        assert_int_equal(confirmed[number], 1);
    }
}

static ferry_value *episode(ferry_value *tokens, const char *prompt) {
    return FERRY_MAP(TEXT("tokens"), tokens, TEXT("prompt"), TEXT(prompt));
}

static void test_stacking_pads_and_names_what_differs(void **state) {
    ferry_value *rollouts = FERRY_LIST(episode(VECTOR(1), "a"), episode(VECTOR(2, 3), "b"));
    ferry_value *pads = FERRY_LIST(INT(-1), FERRY_MAP(TEXT("token"), INT(0)));
    ferry_value *stacked = NULL;
    assert_status(ferry_rollouts_stack(rollouts, NULL, &stacked, &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("rollout[\"tokens\"] differs");
    assert_status(ferry_rollouts_stack(rollouts, ferry_value_item(pads, 1), &stacked, &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("pad names its item \"token\"");
    assert_status(ferry_rollouts_stack(NULL, NULL, &stacked, NULL), FERRY_INVALID_ARGUMENT);
    assert_ok(ferry_rollouts_stack(rollouts, ferry_value_item(pads, 0), &stacked, &last_error));
    assert_value(stacked, FERRY_MAP(TEXT("tokens"), TENSOR(SHAPE(2, 2), 1, -1, 2, 3),
                                    TEXT("prompt"), FERRY_LIST(TEXT("a"), TEXT("b"))));
    ferry_value_release(FERRY_TUPLE(rollouts, pads, stacked));
}

static void test_bad_arguments_are_refused(void **state) {
    assert_status(ferry_rollout_queue_create(0, NULL, &(ferry_rollout_queue *){NULL}, NULL),
                  FERRY_INVALID_ARGUMENT);
    assert_status(fail_to_get(queues[LOCAL], 0, false, 0), FERRY_INVALID_ARGUMENT);
    assert_status(fail_to_get(queues[LOCAL], SIZE_MAX, false, 0), FERRY_INVALID_ARGUMENT);
    assert_fails(submit("queue.put", FERRY_TUPLE(INT(0), TEXT("new"))), FERRY_INVALID_ARGUMENT);
    assert_fails(submit("queue.get", FERRY_TUPLE(INT(1), TEXT("new"))), FERRY_INVALID_ARGUMENT);
    assert_mentions("min_version must be");
    assert_int_equal(stat_of(queues[LOCAL], "added"), 0);
}

#define mounted_test(test) cmocka_unit_test_setup_teardown(test, setup, teardown)

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        mounted_test(test_rollouts_go_back_to_their_places_even_past_the_capacity),
        mounted_test(test_far_more_than_the_capacity_can_be_held_and_come_back),
        mounted_test(test_stale_rollouts_make_room_for_what_a_get_waits_for),
        mounted_test(test_each_waiting_get_is_served_at_its_own_count_or_by_a_full_queue),
        mounted_test(test_bytes_fill_the_queue_too),
        mounted_test(test_closed_queue_drains_and_waits_for_what_may_come_back),
        mounted_test(test_saved_queue_has_what_consumers_hold_in_its_order),
        mounted_test(test_consumers_that_often_fail_confirm_each_rollout_once),
        mounted_test(test_bad_arguments_are_refused),
        cmocka_unit_test(test_stacking_pads_and_names_what_differs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
