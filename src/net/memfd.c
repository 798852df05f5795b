#include "net/memfd.h"

#include "base/system.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static void *map(int fd, size_t size_bytes, int protection) {
    void *memory = mmap(NULL, size_bytes, protection, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) {
        return NULL;
    }
    // A core dump would otherwise hold gigabytes of zeros.
    madvise(memory, size_bytes, MADV_DONTDUMP);
    return memory;
}

void *ferry_memfd_create(const char *name, size_t size_bytes, bool is_read_only, int *out_fd) {
    int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    void *memory = fd >= 0 && ftruncate(fd, (off_t)size_bytes) == 0
                       ? map(fd, size_bytes, PROT_READ | PROT_WRITE)
                       : NULL;
    int seals =
        F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL | (is_read_only ? F_SEAL_FUTURE_WRITE : 0);
    if (memory && fcntl(fd, F_ADD_SEALS, seals) != 0) {
        munmap(memory, size_bytes);
        memory = NULL;
    }
    if (!memory) {
        ferry_close(&fd);
    }
    *out_fd = fd;
    return memory;
}

void *ferry_memfd_map(int fd, size_t size_bytes, bool is_read_only) {
    int seals = fcntl(fd, F_GET_SEALS);
    struct stat status;
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &status) != 0 ||
        (size_t)status.st_size < size_bytes) {
        return NULL;
    }
    return map(fd, size_bytes, is_read_only ? PROT_READ : PROT_READ | PROT_WRITE);
}
