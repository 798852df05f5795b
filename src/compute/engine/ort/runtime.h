// The process's one ONNX Runtime: its library, environment and memory. None of this needs the lock.
#ifndef FERRY_COMPUTE_ENGINE_ORT_RUNTIME_H
#define FERRY_COMPUTE_ENGINE_ORT_RUNTIME_H

#include "base/common.h"
#include "compute/engine/ort/api.h"

// Filled by the first `ferry_ort_load` that succeeds, and never changed or released.
typedef struct ferry_ort_runtime {
    ferry_ort_api api;
    OrtEnv *env;
    OrtMemoryInfo *host_memory;
    OrtAllocator *heap;            // Its own, for what is copied into or out of a run.
    void (*throw_bad_alloc)(void); // From its C++ library.
    bool has_cuda;
} ferry_ort_runtime;

extern ferry_ort_runtime ferry_ort;

// `library_path` may be NULL, and `num_threads` zero, for their defaults.
ferry_status ferry_ort_load(const char *library_path, size_t num_threads, bool spins,
                            ferry_error *error);

// Brackets each use of a loaded runtime. False, with no leave to follow, in a forked child and once
// the process exits, which waits a moment for those inside before it destroys the library's state.
bool ferry_ort_enter(void);
void ferry_ort_leave(void);

// Takes over `failure`, which may be NULL, and says it in our words. The second is for a compile or
// a run, whose memory has a limit.
ferry_status ferry_ort_check(OrtStatus *failure, ferry_error *error);
ferry_status ferry_ort_check_within(uint64_t max_bytes, OrtStatus *failure, ferry_error *error);

// Sessions that are created between the two share `max_bytes` for their runs with all others of
// that limit. The second follows only a first that returned FERRY_OK.
ferry_status ferry_ort_hold_allocator(uint64_t max_bytes, ferry_error *error);
void ferry_ort_release_allocator(void);

#endif
