// Each rank that mpirun starts runs these.
#include "group_suite.h"

#include <ferry/group_mpi.h>

static void test_group_on_mpi_passes_the_suite(void **state) {
    ferry_group *group = NULL;
    assert_ok(ferry_group_create_mpi(MPI_COMM_WORLD, &group, &last_error));
    assert_int_equal(ferry_group_world_size(group), 3);
    assert_ok(group_suite_run(group, &last_error));
    ferry_group_destroy(group);
}

static void test_wait_for_a_missing_rank_ends_at_the_deadline(void **state) {
    MPI_Comm comm = MPI_COMM_NULL;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    ferry_group *group = NULL;
    assert_ok(ferry_group_create_mpi(comm, &group, &last_error));
    if (ferry_group_rank(group) > 0) {
        assert_status(ferry_group_barrier(group, in_a_moment(), &last_error),
                      FERRY_DEADLINE_EXCEEDED);
    }
    ferry_group_destroy(group);
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_group_on_mpi_passes_the_suite),
        cmocka_unit_test(test_wait_for_a_missing_rank_ends_at_the_deadline),
    };
    MPI_Init(&argc, &argv);
    int failures = cmocka_run_group_tests(tests, NULL, NULL);
    MPI_Finalize();
    return failures;
}
