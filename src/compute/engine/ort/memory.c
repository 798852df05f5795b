// The allocator that ONNX Runtime's runs use.
//
// Its own arena counts each region that it has ever grown by against the limit, and cannot join
// two, so an earlier run could keep a larger one from ever fitting. Here only the bytes in use
// count, and blocks come from the library's pool, which gives idle memory back.
#include "base/buffer.h"
#include "base/lock.h"
#include "base/loop.h"
#include "compute/engine/ort/runtime.h"

#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

// Some kernels read a little past the end of a tensor.
#define PADDING_BYTES 64

// From here on malloc maps a block by itself, so that huge pages fill no gaps of the heap.
#define MIN_HUGE_BYTES (32 * FERRY_MIB)

#define TRIM_STEP_BYTES (8 * FERRY_MIB)

// One for each limit, which lives as long as the process, as sessions and outputs may.
typedef struct allocator {
    ferry_ort_allocator table;
    struct allocator *next;
    uint64_t max_bytes;
    _Atomic uint64_t used_bytes;
} allocator;

// It lies before the data of a block, and keeps that aligned.
typedef struct header {
    _Alignas(FERRY_BUFFER_ALIGNMENT) ferry_buffer *buffer; // NULL for what was reserved.
    size_t counted_bytes;
} header;

static struct {
    pthread_rwlock_t lock;
    allocator *all;
    allocator *registered;
} state = {.lock = PTHREAD_RWLOCK_INITIALIZER};

// Kernels do not look for NULL, since ONNX Runtime's own allocators throw.
static void *allocate(OrtAllocator *table, size_t size_bytes) {
    allocator *self = (allocator *)table;
    if (size_bytes == 0) {
        return NULL;
    }
    uint64_t used_bytes = atomic_load(&self->used_bytes);
    do {
        if (size_bytes > self->max_bytes - used_bytes || size_bytes > SIZE_MAX / 2) {
            ferry_ort.throw_bad_alloc();
        }
    } while (
        !atomic_compare_exchange_weak(&self->used_bytes, &used_bytes, used_bytes + size_bytes));
    ferry_buffer *buffer = ferry_buffer_create_within(sizeof(header) + size_bytes + PADDING_BYTES,
                                                      self->max_bytes - used_bytes - size_bytes);
    if (!buffer) {
        atomic_fetch_sub(&self->used_bytes, size_bytes);
        ferry_ort.throw_bad_alloc();
        return NULL;
    }
    header *block = (header *)buffer->data;
    *block = (header){buffer, size_bytes};
    return block + 1;
}

// ONNX Runtime frees each weight once it has packed it, and malloc would keep those gaps, which the
// next packed weight does not quite fit.
static void return_gaps(size_t size_bytes) {
    static atomic_size_t reserved_bytes;
    size_t before = atomic_fetch_add(&reserved_bytes, size_bytes);
    if (before / TRIM_STEP_BYTES != (before + size_bytes) / TRIM_STEP_BYTES) {
        malloc_trim(0);
    }
}

// For what a session keeps, such as weights. The limit is that of runs. These are not from the
// pool, which would round them up and keep the ones that are dropped once they have been packed.
static void *reserve(OrtAllocator *table, size_t size_bytes) {
    if (size_bytes == 0) {
        return NULL;
    }
    return_gaps(size_bytes);
    header *block = NULL;
    if (size_bytes > SIZE_MAX / 2 ||
        posix_memalign((void **)&block, _Alignof(header),
                       sizeof(header) + size_bytes + PADDING_BYTES) != 0) {
        ferry_ort.throw_bad_alloc();
        return NULL;
    }
    *block = (header){0};
    if (size_bytes >= MIN_HUGE_BYTES) {
        size_t page_bytes = (size_t)getpagesize();
        size_t skipped = -(uintptr_t)block & (page_bytes - 1);
        madvise((uint8_t *)block + skipped, (size_bytes - skipped) & ~(page_bytes - 1),
                MADV_HUGEPAGE);
    }
    return block + 1;
}

static void free_block(OrtAllocator *table, void *data) {
    header *block = data ? (header *)data - 1 : NULL;
    if (!block || !block->buffer) {
        free(block);
        return;
    }
    size_t counted_bytes = block->counted_bytes;
    ferry_buffer_release(block->buffer);
    atomic_fetch_sub(&((allocator *)table)->used_bytes, counted_bytes);
}

static const OrtMemoryInfo *describe(const OrtAllocator *table) {
    return ferry_ort.host_memory;
}

// NULL when memory runs out.
static allocator *find_allocator(uint64_t max_bytes) {
    for (allocator *each = state.all; each; each = each->next) {
        if (each->max_bytes == max_bytes) {
            return each;
        }
    }
    allocator *self = malloc(sizeof *self);
    if (!self) {
        return NULL;
    }
    *self = (allocator){.table = {FERRY_ORT_API_VERSION, allocate, free_block, describe, reserve},
                        .next = state.all,
                        .max_bytes = max_bytes};
    state.all = self;
    return self;
}

static bool is_registered(uint64_t max_bytes) {
    return state.registered && state.registered->max_bytes == max_bytes;
}

// Sessions keep the allocator that they were created with.
static ferry_status register_allocator(uint64_t max_bytes, ferry_error *error) {
    const ferry_ort_api *api = &ferry_ort.api;
    allocator *chosen = find_allocator(max_bytes);
    if (!chosen) {
        return ferry_fail_memory(error, "an allocator");
    }
    OrtStatus *failure =
        state.registered ? api->UnregisterAllocator(ferry_ort.env, ferry_ort.host_memory) : NULL;
    failure = failure ? failure : api->RegisterAllocator(ferry_ort.env, (OrtAllocator *)chosen);
    state.registered = failure ? NULL : chosen;
    if (!failure) {
        return FERRY_OK;
    }
    ferry_fail(error, FERRY_INTERNAL, "ONNX Runtime: %s", api->GetErrorMessage(failure));
    api->ReleaseStatus(failure);
    return FERRY_INTERNAL;
}

ferry_status ferry_ort_hold_allocator(uint64_t max_bytes, ferry_error *error) {
    // The pool keeps blocks warm only while the loop runs, whose timer frees them.
    ferry_lock();
    ferry_loop_start(NULL);
    ferry_unlock();
    pthread_rwlock_rdlock(&state.lock);
    while (!is_registered(max_bytes)) {
        pthread_rwlock_unlock(&state.lock);
        pthread_rwlock_wrlock(&state.lock);
        ferry_status status =
            is_registered(max_bytes) ? FERRY_OK : register_allocator(max_bytes, error);
        pthread_rwlock_unlock(&state.lock);
        if (status != FERRY_OK) {
            return status;
        }
        pthread_rwlock_rdlock(&state.lock);
    }
    return FERRY_OK;
}

void ferry_ort_release_allocator(void) {
    pthread_rwlock_unlock(&state.lock);
}
