// Zeroed memory that is committed as it is written, and is read all over.
#ifndef FERRY_SERVICE_REPLAY_PAGES_H
#define FERRY_SERVICE_REPLAY_PAGES_H

#include "base/common.h"

#include <sys/mman.h>

// NULL if there is not even the address space.
static inline void *ferry_pages_create(size_t size_bytes) {
    void *pages = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) {
        return NULL;
    }
    // With small pages, nearly every read of a sample would miss the TLB as well as the cache.
    madvise(pages, size_bytes, MADV_HUGEPAGE);
    return pages;
}

// Accepts NULL.
static inline void ferry_pages_destroy(void *pages, size_t size_bytes) {
    if (pages) {
        munmap(pages, size_bytes);
    }
}

#endif
