// The limits that control groups put on this process, as a container or a Slurm job does.
#ifndef FERRY_BASE_CGROUP_H
#define FERRY_BASE_CGROUP_H

#include "base/common.h"

// Each is UINT64_MAX where nothing limits it.
typedef struct ferry_cgroup_limits {
    uint64_t memory_bytes;
    uint64_t cores; // The quota of CPU time, rounded up.
} ferry_cgroup_limits;

// The lowest limits of a process's groups and their ancestors, in versions 1 and 2. `process` is
// its folder, such as "/proc/self". A file that is missing or malformed sets no limit.
ferry_cgroup_limits ferry_cgroup_read(const char *process);

#endif
