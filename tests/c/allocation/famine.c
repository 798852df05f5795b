#include "famine.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>

static atomic_llong countdown; // At 0 or below, nothing fails.
static atomic_llong blocks;
static atomic_llong mappings;
static _Atomic(char *) last_site;
static _Thread_local bool is_spared;

// Only the main thread uses these.
static char *sites[256];
static size_t site_count;

void famine_begin(int64_t nth) {
    last_site = NULL;
    countdown = nth;
}

bool famine_has_struck(void) {
    return countdown <= 0;
}

bool famine_end(void) {
    if (atomic_exchange(&countdown, 0) > 0) {
        return false;
    }
    while (!last_site) {
        sched_yield(); // Another thread has counted, and is about to say where.
    }
    size_t index = 0;
    while (index < site_count && sites[index] != last_site) {
        index++;
    }
    if (index == site_count && site_count < LENGTH(sites)) {
        sites[site_count++] = last_site;
        if (getenv("FERRY_PRINT_SITES")) {
            famine_print_site();
        }
    }
    return true;
}

void famine_spare(void) {
    is_spared = true;
}

ferry_value *famine_unspare(ferry_value *value) {
    is_spared = false;
    assert_non_null(value);
    return value;
}

holdings famine_holdings(void) {
    holdings now = {.blocks = blocks, .mappings = mappings};
    for (int fd = 0; fd < 64; fd++) {
        now.descriptors += fcntl(fd, F_GETFD) >= 0;
    }
    return now;
}

size_t famine_site_count(void) {
    return site_count;
}

void famine_print_site(void) {
    Dl_info info;
    if (last_site && dladdr(last_site, &info)) {
        printf("refused at: addr2line -ipfe %s %#tx\n", info.dli_fname,
               last_site - 1 - (char *)info.dli_fbase);
    }
}

static bool refuses(void *site, int reason) {
    if (is_spared || atomic_fetch_sub(&countdown, 1) != 1) {
        return false;
    }
    last_site = site;
    errno = reason;
    return true;
}

static void *counted(void *block) {
    blocks += block != NULL;
    return block;
}

#define REFUSES(reason) refuses(__builtin_return_address(0), reason)

// NOLINTBEGIN(bugprone-reserved-identifier): the linker gives these names.

#define WRAP(name) __typeof__(name) __real_##name, __wrap_##name

WRAP(malloc);
void *__wrap_malloc(size_t size_bytes) {
    return REFUSES(ENOMEM) ? NULL : counted(__real_malloc(size_bytes));
}

WRAP(calloc);
void *__wrap_calloc(size_t count, size_t size_bytes) {
    return REFUSES(ENOMEM) ? NULL : counted(__real_calloc(count, size_bytes));
}

WRAP(realloc);
void *__wrap_realloc(void *block, size_t size_bytes) {
    if (REFUSES(ENOMEM)) {
        return NULL;
    }
    return block ? __real_realloc(block, size_bytes) : counted(__real_realloc(NULL, size_bytes));
}

WRAP(strdup);
char *__wrap_strdup(const char *text) {
    return REFUSES(ENOMEM) ? NULL : counted(__real_strdup(text));
}

WRAP(strndup);
char *__wrap_strndup(const char *text, size_t size_bytes) {
    return REFUSES(ENOMEM) ? NULL : counted(__real_strndup(text, size_bytes));
}

WRAP(free);
void __wrap_free(void *block) {
    blocks -= block != NULL;
    __real_free(block);
}

WRAP(mmap);
void *__wrap_mmap(void *place, size_t size_bytes, int protection, int flags, int fd, off_t offset) {
    if (REFUSES(ENOMEM)) {
        return MAP_FAILED;
    }
    void *memory = __real_mmap(place, size_bytes, protection, flags, fd, offset);
    mappings += memory != MAP_FAILED;
    return memory;
}

WRAP(munmap);
int __wrap_munmap(void *memory, size_t size_bytes) {
    mappings--;
    return __real_munmap(memory, size_bytes);
}

WRAP(pthread_create);
int __wrap_pthread_create(pthread_t *out_thread, const pthread_attr_t *attributes,
                          void *(*run)(void *), void *context) {
    return REFUSES(EAGAIN) ? EAGAIN : __real_pthread_create(out_thread, attributes, run, context);
}

WRAP(socket);
int __wrap_socket(int family, int type, int protocol) {
    return REFUSES(ENOMEM) ? -1 : __real_socket(family, type, protocol);
}

WRAP(eventfd);
int __wrap_eventfd(unsigned count, int flags) {
    return REFUSES(ENOMEM) ? -1 : __real_eventfd(count, flags);
}

WRAP(memfd_create);
int __wrap_memfd_create(const char *name, unsigned flags) {
    return REFUSES(ENOMEM) ? -1 : __real_memfd_create(name, flags);
}

// Only the pool of large buffers asks. Told this, it keeps none, so each is a new allocation and
// one that stays is a leak.
bool __wrap_ferry_loop_is_running(void) {
    return false;
}

// NOLINTEND(bugprone-reserved-identifier)
