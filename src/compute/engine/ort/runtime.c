#include "compute/engine/ort/runtime.h"

#include "base/fork.h"
#include "base/system.h"

#include <dlfcn.h>
#include <unistd.h>

#define EXIT_WAIT_NS (2 * FERRY_SECOND)

#define HOW_TO_INSTALL                                                                             \
    "`pip install onnxruntime` (tensorferry's \"onnx\" extra), or set FERRY_ONNXRUNTIME to the "   \
    "path of libonnxruntime.so"

ferry_ort_runtime ferry_ort;

static struct {
    pthread_mutex_t mutex; // Guards loading.
    bool is_loaded;
    atomic_uint owner; // One more than the fork generation that opened the library, or zero.
    atomic_size_t users;
    atomic_bool is_exiting;
} state = {.mutex = PTHREAD_MUTEX_INITIALIZER};

static bool is_inherited(void) {
    unsigned owner = atomic_load_explicit(&state.owner, memory_order_relaxed);
    return owner != 0 && owner != ferry_fork_generation() + 1;
}

bool ferry_ort_enter(void) {
    if (is_inherited()) {
        return false;
    }
    atomic_fetch_add(&state.users, 1);
    if (atomic_load(&state.is_exiting)) {
        ferry_ort_leave();
        return false;
    }
    return true;
}

void ferry_ort_leave(void) {
    atomic_fetch_sub_explicit(&state.users, 1, memory_order_release);
}

static void wait_for_users(void) {
    atomic_store(&state.is_exiting, true);
    int64_t deadline_ns = ferry_deadline_after(EXIT_WAIT_NS);
    while (!is_inherited() && atomic_load(&state.users) > 0 && ferry_now_ns() < deadline_ns) {
        usleep(1000);
    }
}

static bool is_too_old(const char *version) {
    char *rest = NULL;
    long major = strtol(version, &rest, 10);
    return major < 1 ||
           (major == 1 && strtol(rest + (*rest == '.'), NULL, 10) < FERRY_ORT_OLDEST_MINOR);
}

static ferry_status read_api(void *library, const char *path, ferry_error *error) {
    const ferry_ort_api_base *(*get_base)(void) = dlsym(library, "OrtGetApiBase");
    if (!get_base) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "%s is not ONNX Runtime: " HOW_TO_INSTALL, path);
    }
    const char *version = get_base()->GetVersionString();
    void *const *slots =
        is_too_old(version) ? NULL : (void *const *)get_base()->GetApi(FERRY_ORT_API_VERSION);
    if (!slots) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "ONNX Runtime %s is too old, and gives wrong results for some ops: "
                          "`pip install 'onnxruntime>=1.%d'` (found at %s)",
                          version, FERRY_ORT_OLDEST_MINOR, path);
    }
    ferry_ort.throw_bad_alloc = dlsym(library, "_ZSt17__throw_bad_allocv");
    if (!ferry_ort.throw_bad_alloc) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "%s must be linked to a shared C++ library: " HOW_TO_INSTALL, path);
    }
#define READ_SLOT(slot, result, name, ...) ferry_ort.api.name = slots[slot];
    FERRY_ORT_FUNCTIONS(READ_SLOT)
#undef READ_SLOT
    return FERRY_OK;
}

// Errors reach their callers, so nothing is logged, least of all a peer's text.
static OrtStatus *create_env(size_t num_threads, bool spins) {
    const ferry_ort_api *api = &ferry_ort.api;
    OrtThreadingOptions *threads = NULL;
    // ONNX Runtime's own default counts the machine's cores, and pins its threads to them.
    int count = (int)(num_threads ?: ferry_core_count());
    OrtStatus *failure = api->CreateThreadingOptions(&threads);
    failure = failure ? failure : api->SetGlobalIntraOpNumThreads(threads, count);
    failure = failure ? failure : api->SetGlobalInterOpNumThreads(threads, 1);
    failure = failure ? failure : api->SetGlobalSpinControl(threads, spins);
    failure = failure ? failure
                      : api->CreateEnvWithGlobalThreadPools(FERRY_ORT_LOGGING_LEVEL_FATAL, "ferry",
                                                            threads, &ferry_ort.env);
    api->ReleaseThreadingOptions(threads);
    failure = failure ? failure : api->DisableTelemetryEvents(ferry_ort.env);
    failure = failure ? failure : api->GetAllocatorWithDefaultOptions(&ferry_ort.heap);
    return failure ? failure
                   : api->CreateCpuMemoryInfo(FERRY_OrtDeviceAllocator, FERRY_OrtMemTypeDefault,
                                              &ferry_ort.host_memory);
}

static OrtStatus *find_providers(void) {
    char **names = NULL;
    int count = 0;
    OrtStatus *failure = ferry_ort.api.GetAvailableProviders(&names, &count);
    if (failure) {
        return failure;
    }
    for (int index = 0; index < count; index++) {
        ferry_ort.has_cuda |= strcmp(names[index], "CUDAExecutionProvider") == 0;
    }
    return ferry_ort.api.ReleaseAvailableProviders(names, count);
}

static ferry_status load(const char *path, size_t num_threads, bool spins, ferry_error *error) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "computations need ONNX Runtime: " HOW_TO_INSTALL " (%s)", dlerror());
    }
    ferry_status status = read_api(library, path, error);
    if (status != FERRY_OK) {
        dlclose(library);
        return status;
    }
    OrtStatus *failure = create_env(num_threads, spins);
    failure = failure ? failure : find_providers();
    if (failure) {
        status = ferry_fail(error, FERRY_FAILED_PRECONDITION, "cannot start ONNX Runtime: %s",
                            ferry_ort.api.GetErrorMessage(failure));
        ferry_ort.api.ReleaseStatus(failure);
        return status;
    }
    // Registered after the library's destructors, so that it runs before them.
    atexit(wait_for_users);
    return FERRY_OK;
}

ferry_status ferry_ort_load(const char *library_path, size_t num_threads, bool spins,
                            ferry_error *error) {
    if (is_inherited()) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "ONNX Runtime was loaded before this process was forked, and does not "
                          "survive that: fork before the first computation, or spawn the process");
    }
    ferry_status status = FERRY_OK;
    // Claimed before the mutex is taken, so that a child never waits for one that it inherited.
    atomic_store(&state.owner, ferry_fork_generation() + 1);
    pthread_mutex_lock(&state.mutex);
    if (!state.is_loaded) {
        status =
            load(library_path ? library_path : "libonnxruntime.so.1", num_threads, spins, error);
        state.is_loaded = status == FERRY_OK;
    }
    atomic_store(&state.owner, state.is_loaded ? ferry_fork_generation() + 1 : 0);
    pthread_mutex_unlock(&state.mutex);
    return status;
}
