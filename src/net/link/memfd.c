#include "net/link/memfd.h"

#include "base/system.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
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

#define FDS_BYTES (FERRY_PASSED_FDS * sizeof(int))

typedef union fd_carrier {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(FDS_BYTES)];
} fd_carrier;

bool ferry_fds_send(int socket_fd, const void *message, size_t size_bytes,
                    const int fds[FERRY_PASSED_FDS]) {
    fd_carrier carrier = {.bytes = {0}};
    carrier.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(FDS_BYTES), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(&carrier.header), fds, FDS_BYTES);
    struct msghdr parts = {.msg_iov = &(struct iovec){(void *)message, size_bytes},
                           .msg_iovlen = 1,
                           .msg_control = &carrier,
                           .msg_controllen = sizeof carrier};
    return sendmsg(socket_fd, &parts, MSG_NOSIGNAL) == (ssize_t)size_bytes;
}

bool ferry_fds_receive(int socket_fd, void *message, size_t size_bytes,
                       int out_fds[FERRY_PASSED_FDS]) {
    fd_carrier carrier;
    // Without the padding, in which the kernel would fit one more descriptor.
    struct msghdr parts = {.msg_iov = &(struct iovec){message, size_bytes},
                           .msg_iovlen = 1,
                           .msg_control = &carrier,
                           .msg_controllen = CMSG_LEN(FDS_BYTES)};
    ssize_t received = recvmsg(socket_fd, &parts, MSG_CMSG_CLOEXEC);
    // A process that is out of descriptors gets fewer than were sent.
    memset(out_fds, -1, FDS_BYTES);
    const struct cmsghdr *header = received > 0 ? CMSG_FIRSTHDR(&parts) : NULL;
    if (header && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
        memcpy(out_fds, CMSG_DATA(header), header->cmsg_len - CMSG_LEN(0));
    }
    return received == (ssize_t)size_bytes && out_fds[FERRY_PASSED_FDS - 1] >= 0;
}
