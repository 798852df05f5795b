// Groups whose ranks are threads: the embedded one, and one on an engine that stands on it.
#include "group_suite.h"

#include <stdatomic.h>
#include <unistd.h>

#define WORLD_SIZE 3

static char address[64];
static ferry_group_options options;
static ferry_group *groups[WORLD_SIZE];

static int create_groups(void **state) {
    for (size_t rank = 0; rank < WORLD_SIZE; rank++) {
        assert_ok(
            ferry_group_create(address, rank, WORLD_SIZE, &options, &groups[rank], &last_error));
    }
    return 0;
}

static int destroy_groups(void **state) {
    for (size_t rank = 0; rank < WORLD_SIZE; rank++) {
        ferry_group_destroy(groups[rank]);
    }
    return 0;
}

static ferry_status run_suite_and_close(task *self, ferry_error *error) {
    ferry_status status = group_suite_run(groups[self->number], error);
    ferry_group_close(groups[self->number]);
    return status;
}

static void test_embedded_group_passes_the_suite(void **state) {
    run_tasks(WORLD_SIZE, run_suite_and_close, NULL);
}

#define MAX_CALL_BYTES (64 * KIB + 3) // No multiple of an element's size.

static atomic_size_t largest_call_bytes;

// Copies a tensor, or a list of them one after the other, and releases it.
static ferry_status deliver(ferry_status status, ferry_value *result, ferry_value *output) {
    size_t largest = largest_call_bytes;
    while (largest < ferry_tensor_size_bytes(output) &&
           !atomic_compare_exchange_weak(&largest_call_bytes, &largest,
                                         ferry_tensor_size_bytes(output))) {
    }
    char *cursor = ferry_tensor_data(output);
    for (size_t index = 0; result && index < (ferry_value_count(result) ?: 1); index++) {
        const ferry_value *part = ferry_value_item(result, index) ?: result;
        cursor = mempcpy(cursor, ferry_tensor_data(part), ferry_tensor_size_bytes(part));
    }
    ferry_value_release(result);
    return status;
}

static ferry_status gather_through(void *group, const ferry_value *input, ferry_value *output,
                                   int64_t deadline_ns, ferry_error *error) {
    ferry_value *result = NULL;
    ferry_status status = ferry_group_all_gather(group, input, deadline_ns, &result, error);
    return deliver(status, result, output);
}

static ferry_status broadcast_through(void *group, ferry_value *buffer, size_t root,
                                      int64_t deadline_ns, ferry_error *error) {
    ferry_value *result = NULL;
    ferry_status status = ferry_group_broadcast(group, buffer, root, deadline_ns, &result, error);
    return deliver(status, result, buffer);
}

static ferry_status reduce_through(void *group, const ferry_value *input, ferry_value *output,
                                   ferry_reduction op, int64_t deadline_ns, ferry_error *error) {
    ferry_value *result = NULL;
    ferry_status status = ferry_group_all_reduce(group, input, op, deadline_ns, &result, error);
    return deliver(status, result, output);
}

static const ferry_group_engine engine = {
    .all_gather = gather_through, .broadcast = broadcast_through, .all_reduce = reduce_through};

static ferry_status run_suite_on_engine(task *self, ferry_error *error) {
    ferry_group *group = NULL;
    ferry_status status = ferry_group_create_on(&engine, groups[self->number], (size_t)self->number,
                                                WORLD_SIZE, &group, error);
    status = status == FERRY_OK ? group_suite_run(group, error) : status;
    ferry_group_destroy(group);
    return status;
}

static void test_group_on_an_engine_passes_the_suite(void **state) {
    run_tasks(WORLD_SIZE, run_suite_on_engine, NULL);
}

#define LONG_LENGTH 150001

// Element `index` is `index * factor + offset`.
static ferry_value *ramp_create(ferry_dtype dtype, int64_t factor, int64_t offset) {
    ferry_value *ramp = ferry_tensor_create(dtype, SHAPE(LONG_LENGTH), NULL);
    for (int64_t index = 0; index < LONG_LENGTH; index++) {
        ((int64_t *)ferry_tensor_data(ramp))[index] = index * factor + offset;
    }
    return ramp;
}

// Reduced where it lies, in a pack of one dtype, and by gathering.
static ferry_value *ramps_create(int64_t factor, int64_t offset) {
    ferry_value *ramp = ramp_create(FERRY_DTYPE_INT64, factor, offset);
    ferry_value *half =
        ferry_tensor_create(FERRY_DTYPE_INT64, SHAPE(LONG_LENGTH / 2), ferry_tensor_data(ramp));
    return FERRY_LIST(ramp, half, ramp_create(FERRY_DTYPE_UINT64, factor, offset));
}

// Leaves the results of three collectives in its rank's row of the context.
static ferry_status run_large_collectives(task *self, ferry_error *error) {
    ferry_value **results = ((ferry_value * (*)[3]) self->context)[self->number];
    ferry_group_engine limited = engine;
    limited.max_call_bytes = MAX_CALL_BYTES;
    ferry_group *group = NULL;
    ferry_value *mine = ramps_create(1, self->number);
    ferry_status status = ferry_group_create_on(&limited, groups[self->number],
                                                (size_t)self->number, WORLD_SIZE, &group, error);
    status = status ?: ferry_group_broadcast(group, mine, 1, patiently(), &results[0], error);
    status = status ?: ferry_group_all_gather(group, mine, patiently(), &results[1], error);
    status = status
                 ?: ferry_group_all_reduce(group, mine, FERRY_REDUCE_SUM, patiently(), &results[2],
                                           error);
    ferry_value_release(mine);
    ferry_group_destroy(group);
    return status;
}

static void test_large_collectives_reach_an_engine_in_pieces(void **state) {
    ferry_value *results[WORLD_SIZE][3] = {0};
    largest_call_bytes = 0;
    run_tasks(WORLD_SIZE, run_large_collectives, results);
    assert_int_equal(largest_call_bytes, MAX_CALL_BYTES);
    for (size_t rank = 0; rank < WORLD_SIZE; rank++) {
        assert_value(results[rank][0], ramps_create(1, 1));
        assert_value(results[rank][1],
                     FERRY_LIST(ramps_create(1, 0), ramps_create(1, 1), ramps_create(1, 2)));
        assert_value(results[rank][2], ramps_create(3, 3));
        for (size_t index = 0; index < LENGTH(results[rank]); index++) {
            ferry_value_release(results[rank][index]);
        }
    }
}

static void test_group_on_an_engine_stays_failed(void **state) {
    ferry_group *group = NULL;
    assert_ok(ferry_group_create_on(&engine, groups[0], 0, WORLD_SIZE, &group, &last_error));
    assert_status(ferry_group_barrier(group, in_a_moment(), &last_error), FERRY_DEADLINE_EXCEEDED);
    assert_true(last_error.may_have_run);
    assert_status(ferry_group_barrier(group, patiently(), &last_error), FERRY_UNAVAILABLE);
    ferry_group_destroy(group);
}

static ferry_status meet(task *self, ferry_error *error) {
    return ferry_group_barrier(groups[self->number], patiently(), error);
}

static void test_timeout_fails_one_collective_for_all(void **state) {
    run_tasks(WORLD_SIZE, meet, NULL);
    assert_status(ferry_group_barrier(groups[1], in_a_moment(), &last_error),
                  FERRY_DEADLINE_EXCEEDED);
    for (size_t rank = 0; rank < WORLD_SIZE; rank += 2) {
        assert_status(ferry_group_barrier(groups[rank], patiently(), &last_error),
                      FERRY_DEADLINE_EXCEEDED);
        assert_mentions("ranks 0, 2 did not come");
    }
    run_tasks(WORLD_SIZE, meet, NULL);
}

static void test_rank_that_leaves_ends_the_others_waits(void **state) {
    run_tasks(WORLD_SIZE, meet, NULL);
    task waiting[] = {{.run = meet, .number = 0}, {.run = meet, .number = 1}};
    task_start(&waiting[0]);
    task_start(&waiting[1]);
    ferry_group_close(groups[2]);
    for (size_t index = 0; index < LENGTH(waiting); index++) {
        assert_status(task_join(&waiting[index]), FERRY_UNAVAILABLE);
        assert_mentions("rank 2 has left");
    }
}

#define group_test(test) cmocka_unit_test_setup_teardown(test, create_groups, destroy_groups)

int main(int argc, char **argv) {
    snprintf(address, sizeof address, "file://test-group-%d", getpid());
    options.no_shared_memory = argc > 1 && strcmp(argv[1], "shm") != 0;
    const struct CMUnitTest tests[] = {
        group_test(test_embedded_group_passes_the_suite),
        group_test(test_group_on_an_engine_passes_the_suite),
        group_test(test_large_collectives_reach_an_engine_in_pieces),
        group_test(test_group_on_an_engine_stays_failed),
        group_test(test_timeout_fails_one_collective_for_all),
        group_test(test_rank_that_leaves_ends_the_others_waits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
