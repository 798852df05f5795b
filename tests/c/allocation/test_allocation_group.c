// Every allocation fails once, in turn, in the two ranks of an embedded group.
#include "sweep.h"

#include <stdatomic.h>
#include <unistd.h>

static char address[64];
static ferry_group *groups[2];
static ferry_value *given;
static ferry_value *results[2];
static atomic_bool has_failed;

// A rank that fails leaves, and so does the other, which may still wait for it to join.
static ferry_status take_part(task *self, ferry_error *error) {
    ferry_group *group = groups[self->number];
    ferry_value *gathered = NULL;
    ferry_status status = ferry_group_all_gather(group, given, patiently(), &gathered, error);
    if (status == FERRY_OK) {
        status = ferry_group_all_reduce(group, gathered, FERRY_REDUCE_SUM, patiently(),
                                        &results[self->number], error);
    }
    if (status != FERRY_OK && atomic_exchange(&has_failed, true)) {
        status = FERRY_OK;
    } else if (status != FERRY_OK) {
        ferry_group_close(groups[0]);
        ferry_group_close(groups[1]);
    }
    ferry_value_release(gathered);
    return status;
}

// To rank 0, a connection that was dropped for lack of memory is a rank that has left.
static void check(ferry_status status) {
    if (status != FERRY_UNAVAILABLE || !strstr(last_error.message, "rank 1 has left")) {
        went_well(status);
    }
    assert_true(status == FERRY_OK || famine_has_struck());
}

static void meet(void) {
    has_failed = false;
    task other = {.run = take_part, .number = 1};
    famine_spare();
    task_start(&other);
    famine_unspare(ferry_none_create());
    ferry_error error;
    ferry_status status = take_part(&(task){0}, &error);
    check(task_join(&other));
    last_error = error;
    check(status);
    for (size_t rank = 0; rank < LENGTH(groups); rank++) {
        if (results[rank]) {
            assert_value(ferry_value_item(results[rank], 1),
                         SPARED(FERRY_MAP(TEXT("x"), VECTOR(2, 4))));
        }
        ferry_value_release(results[rank]);
        results[rank] = NULL;
    }
}

static void use_group(void) {
    given = SPARED(FERRY_MAP(TEXT("x"), VECTOR(1, 2)));
    if (went_well(ferry_group_create(address, 0, 2, NULL, &groups[0], &last_error)) &&
        went_well(ferry_group_create(address, 1, 2, NULL, &groups[1], &last_error))) {
        meet();
    }
    for (size_t rank = 0; rank < LENGTH(groups); rank++) {
        ferry_group_destroy(groups[rank]);
        groups[rank] = NULL;
    }
    ferry_value_release(given);
}

static void test_embedded_group(void **state) {
    sweep((scenario){start_and_connect, use_group, NULL});
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    snprintf(address, sizeof address, "file://test-allocation-group-%d", getpid());
    const struct CMUnitTest tests[] = {
        sweep_test(test_embedded_group),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
