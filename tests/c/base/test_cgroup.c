// Reading cgroup limits, from a mock of the kernel's files in the current folder.
#include "base/cgroup.h"
#include "support.h"

#include <ftw.h>
#include <sys/stat.h>
#include <unistd.h>

#define NONE UINT64_MAX
#define V1_UNLIMITED "9223372036854771712\n"
#define ROOT_MOUNT "27 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
#define V2_MOUNT "30 27 0:26 / v2 rw shared:4 master:1 - cgroup2 cgroup2 rw,nsdelegate\n"

static char folder[32];

static int enter_folder(void **state) {
    strcpy(folder, "/tmp/ferry-cgroup-XXXXXX");
    return mkdtemp(folder) ? chdir(folder) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    return remove(path);
}

static int remove_folder(void **state) {
    return chdir("/") || nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *path, const char *text) {
    for (const char *slash = strchr(path, '/'); slash; slash = strchr(slash + 1, '/')) {
        char parent[128];
        snprintf(parent, sizeof parent, "%.*s", (int)(slash - path), path);
        mkdir(parent, 0700);
    }
    FILE *file = fopen(path, "w");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

#define assert_limits(expected_bytes, expected_cores)                                              \
    do {                                                                                           \
        ferry_cgroup_limits limits = ferry_cgroup_read("proc");                                    \
        assert_int_equal(limits.memory_bytes, expected_bytes);                                     \
        assert_int_equal(limits.cores, expected_cores);                                            \
    } while (0)

static void test_the_lowest_limit_of_a_group_and_its_ancestors_holds(void **state) {
    put("proc/cgroup", "0::/pod/app\n");
    put("proc/mountinfo", ROOT_MOUNT V2_MOUNT);
    put("v2/pod/app/memory.max", "max\n");
    put("v2/pod/app/cpu.max", "max 100000\n");
    put("v2/pod/other/memory.max", "1000\n");
    assert_limits(NONE, NONE);
    put("v2/pod/app/memory.max", "8000\n");
    put("v2/pod/app/cpu.max", "400000 100000\n");
    assert_limits(8000, 4);
    put("v2/pod/memory.max", "6000\n");
    put("v2/pod/cpu.max", "125000 50000\n");
    assert_limits(6000, 3);
    put("v2/memory.high", "5000\n");
    put("v2/cpu.max", "1000 100000\n");
    assert_limits(5000, 1);
}

static void test_a_cgroup_namespace_has_its_limits_at_the_mount(void **state) {
    put("proc/cgroup", "0::/\n");
    put("proc/mountinfo", "30 27 0:26 / a\\040b ro - cgroup2 cgroup rw\n");
    put("a b/memory.max", "68719476736\n");
    put("a b/cpu.max", "200000 100000\n");
    assert_limits(UINT64_C(64) << 30, 2);
}

static void test_version_1_has_a_hierarchy_for_each_controller(void **state) {
    put("proc/cgroup", "5:cpuset:/x\n4:memory:/job:1/step\n2:cpu,cpuacct:/job\n0::/\n");
    put("proc/mountinfo", V2_MOUNT "31 27 0:27 / set rw - cgroup cgroup rw,cpuset\n"
                                   "32 27 0:28 / cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
                                   "33 27 0:29 / memory rw - cgroup cgroup rw,memory\n");
    put("memory/job:1/step/memory.limit_in_bytes", V1_UNLIMITED);
    put("memory/job:1/memory.limit_in_bytes", "7000\n");
    put("cpu/job/cpu.cfs_quota_us", "-1\n");
    put("cpu/job/cpu.cfs_period_us", "100000\n");
    assert_limits(7000, NONE);
    put("cpu/job/cpu.cfs_quota_us", "150000\n");
    assert_limits(7000, 2);
}

static void test_a_container_may_mount_only_its_own_group(void **state) {
    put("proc/cgroup", "4:memory:/docker/abc/inner\n");
    put("proc/mountinfo", "33 27 0:29 /docker/abc memory ro - cgroup cgroup rw,memory\n"
                          "34 27 0:29 /docker/ab other ro - cgroup cgroup rw,memory\n");
    put("other/memory.limit_in_bytes", "1000\n");
    put("otherc/inner/memory.limit_in_bytes", "1000\n");
    put("memory/inner/memory.limit_in_bytes", "7000\n");
    assert_limits(7000, NONE);
    put("memory/memory.stat", "cache 0\nhierarchical_memory_limit 3000\ntotal_rss 12\n");
    assert_limits(3000, NONE);
}

static void test_missing_and_malformed_files_set_no_limit(void **state) {
    assert_limits(NONE, NONE);
    put("proc/cgroup", "junk\n\n0:\n0::/\n");
    assert_limits(NONE, NONE);
    put("proc/mountinfo", "\n - cgroup2\n1 - cgroup\n" V2_MOUNT);
    put("v2/memory.max", "");
    put("v2/memory.high", "lots\n");
    put("v2/cpu.max", "100000 0\n");
    assert_limits(NONE, NONE);
    put("v2/memory.max", "4096");
    assert_limits(4096, NONE);
}

#define IN_FOLDER(test) cmocka_unit_test_setup_teardown(test, enter_folder, remove_folder)

int main(void) {
    const struct CMUnitTest tests[] = {
        IN_FOLDER(test_the_lowest_limit_of_a_group_and_its_ancestors_holds),
        IN_FOLDER(test_a_cgroup_namespace_has_its_limits_at_the_mount),
        IN_FOLDER(test_version_1_has_a_hierarchy_for_each_controller),
        IN_FOLDER(test_a_container_may_mount_only_its_own_group),
        IN_FOLDER(test_missing_and_malformed_files_set_no_limit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
