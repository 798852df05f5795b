// A process's "cgroup" file names its group in each hierarchy, and "mountinfo" says where, and from
// which group down, each hierarchy is mounted. See cgroups(7) and proc_pid_mountinfo(5).
#include "base/cgroup.h"

#include <limits.h>
#include <stdio.h>

// Version 2 has one hierarchy for all controllers, and lists none.
#define UNIFIED ""

typedef void read_limits_fn(const char *folder, ferry_cgroup_limits *limits);

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    int length = snprintf(path, sizeof path, "%s/%s", folder, name);
    return (size_t)length < sizeof path ? fopen(path, "re") : NULL;
}

// The number that is a file's word at `index`, from 0. UINT64_MAX for "max", "-1" or none.
static uint64_t read_number(const char *folder, const char *name, size_t index) {
    FILE *file = open_in(folder, name);
    char word[32] = "";
    bool is_found = file != NULL;
    for (size_t count = 0; is_found && count <= index; count++) {
        is_found = fscanf(file, "%31s", word) == 1;
    }
    if (file) {
        fclose(file);
    }
    uint64_t number = is_found && word[0] != '-' ? strtoull(word, NULL, 10) : 0;
    return number > 0 ? number : UINT64_MAX;
}

static void limit_memory(ferry_cgroup_limits *limits, uint64_t size_bytes) {
    limits->memory_bytes = FERRY_MIN(limits->memory_bytes, size_bytes);
}

static void limit_cores(ferry_cgroup_limits *limits, uint64_t quota_us, uint64_t period_us) {
    if (quota_us != UINT64_MAX && period_us != UINT64_MAX) {
        limits->cores = FERRY_MIN(limits->cores, (quota_us - 1) / period_us + 1);
    }
}

static void read_unified(const char *folder, ferry_cgroup_limits *limits) {
    limit_memory(limits, read_number(folder, "memory.max", 0));
    limit_memory(limits, read_number(folder, "memory.high", 0)); // Above it, the kernel throttles.
    limit_cores(limits, read_number(folder, "cpu.max", 0), read_number(folder, "cpu.max", 1));
}

static void read_v1_cpu(const char *folder, ferry_cgroup_limits *limits) {
    limit_cores(limits, read_number(folder, "cpu.cfs_quota_us", 0),
                read_number(folder, "cpu.cfs_period_us", 0));
}

static void read_v1_memory(const char *folder, ferry_cgroup_limits *limits) {
    limit_memory(limits, read_number(folder, "memory.limit_in_bytes", 0));
    // This covers the ancestors that a container's mount hides.
    FILE *file = open_in(folder, "memory.stat");
    char key[64];
    char number[32];
    while (file && fscanf(file, "%63s %31s", key, number) == 2) {
        if (strcmp(key, "hierarchical_memory_limit") == 0) {
            limit_memory(limits, strtoull(number, NULL, 10) ?: UINT64_MAX);
        }
    }
    if (file) {
        fclose(file);
    }
}

// Whether a list with commas has `item`. Cuts the list up.
static bool has_item(char *list, const char *item) {
    while (list) {
        if (strcmp(strsep(&list, ","), item) == 0) {
            return true;
        }
    }
    return false;
}

// Lines are like "4:cpu,cpuacct:/the/group". `out_group` has room for PATH_MAX bytes.
static bool find_group(const char *process, const char *controller, char *out_group) {
    FILE *file = open_in(process, "cgroup");
    char *line = NULL;
    size_t capacity = 0;
    bool is_found = false;
    while (file && !is_found && getline(&line, &capacity, file) > 0) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        is_found = rest && has_item(controllers, controller) &&
                   snprintf(out_group, PATH_MAX, "%s", strsep(&rest, "\n")) < PATH_MAX;
    }
    free(line);
    if (file) {
        fclose(file);
    }
    return is_found;
}

// The next field of a mount's line, or "". The kernel writes a space in a field as \040.
static char *next_field(char **rest) {
    char *field = strsep(rest, " \n");
    if (!field) {
        return "";
    }
    char *to = field;
    for (const char *from = field; *from; from++) {
        if (*from == '\\' && strspn(from + 1, "01234567") >= 3) {
            *to++ = (char)((from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0'));
            from += 3;
        } else {
            *to++ = *from;
        }
    }
    *to = '\0';
    return field;
}

// Reads `group` and its ancestors, up to the group `root` that is mounted at `mount_point`.
static void read_upwards(const char *group, const char *root, const char *mount_point,
                         read_limits_fn *read_limits, ferry_cgroup_limits *limits) {
    size_t skipped = strcmp(root, "/") == 0 ? 0 : strlen(root);
    if (strncmp(group, root, skipped) != 0 || (group[skipped] != '/' && group[skipped] != '\0')) {
        return;
    }
    char folder[PATH_MAX];
    if (snprintf(folder, sizeof folder, "%s%s", mount_point, group + skipped) >= PATH_MAX) {
        return;
    }
    read_limits(folder, limits);
    for (char *slash = NULL; (slash = strrchr(folder + strlen(mount_point), '/'));) {
        *slash = '\0';
        read_limits(folder, limits);
    }
}

// Lines are like "40 36 0:36 /root /mount/point rw shared:9 - cgroup source rw,memory".
static void read_hierarchy(const char *process, const char *controller, read_limits_fn *read_limits,
                           ferry_cgroup_limits *limits) {
    char group[PATH_MAX];
    FILE *file = find_group(process, controller, group) ? open_in(process, "mountinfo") : NULL;
    char *line = NULL;
    size_t capacity = 0;
    while (file && getline(&line, &capacity, file) > 0) {
        char *rest = strstr(line, " - cgroup");
        if (!rest) {
            continue;
        }
        rest += strlen(" - ");
        bool is_unified = strcmp(next_field(&rest), "cgroup2") == 0;
        next_field(&rest);
        char *options = strsep(&rest, "\n");
        if (is_unified ? strcmp(controller, UNIFIED) != 0 : !has_item(options, controller)) {
            continue;
        }
        rest = line;
        for (int skipped = 0; skipped < 3; skipped++) {
            next_field(&rest);
        }
        const char *root = next_field(&rest);
        read_upwards(group, root, next_field(&rest), read_limits, limits);
    }
    free(line);
    if (file) {
        fclose(file);
    }
}

ferry_cgroup_limits ferry_cgroup_read(const char *process) {
    ferry_cgroup_limits limits = {UINT64_MAX, UINT64_MAX};
    read_hierarchy(process, UNIFIED, read_unified, &limits);
    read_hierarchy(process, "cpu", read_v1_cpu, &limits);
    read_hierarchy(process, "memory", read_v1_memory, &limits);
    return limits;
}
