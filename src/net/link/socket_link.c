// Links over TCP and Unix sockets.
#include "base/fork.h"
#include "net/address.h"
#include "net/link/link.h"

#include <errno.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>

typedef struct socket_link {
    ferry_link link;
    int fd;
    int interrupt_fd; // A client's only.
    ferry_watch watch;
    unsigned generation;
    bool is_asleep;
    bool is_interrupted;
} socket_link;

static socket_link *self_of(ferry_link *link) {
    return FERRY_OWNER(link, socket_link, link);
}

static ptrdiff_t settle(ssize_t moved, ferry_error *error) {
    if (moved >= 0 || errno == EAGAIN || errno == EINTR) {
        return FERRY_MAX(moved, 0);
    }
    ferry_fail_errno(error, "the connection broke");
    return -1;
}

static ptrdiff_t read_socket(ferry_link *link, void *bytes, size_t capacity, ferry_error *error) {
    ssize_t received = recv(self_of(link)->fd, bytes, capacity, 0);
    if (received == 0) {
        ferry_fail(error, FERRY_UNAVAILABLE, "the peer closed the connection");
        return -1;
    }
    return settle(received, error);
}

static ptrdiff_t write_socket(ferry_link *link, const struct iovec *parts, size_t count,
                              ferry_error *error) {
    int fd = self_of(link)->fd;
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = count};
    return settle(count == 1 ? send(fd, parts->iov_base, parts->iov_len, MSG_NOSIGNAL)
                             : sendmsg(fd, &message, MSG_NOSIGNAL),
                  error);
}

static bool watch_socket(ferry_link *link, ferry_interest interest, bool wants_room) {
    ferry_watch_change(&self_of(link)->watch, EPOLLRDHUP |
                                                  (interest == FERRY_INTEREST_NONE ? 0 : EPOLLIN) |
                                                  (wants_room ? EPOLLOUT : 0));
    return false;
}

FERRY_LETS_GO static void poll_unlocked(struct pollfd *fds, nfds_t count, int64_t deadline_ns) {
    ferry_unlock();
    int64_t left_ns = deadline_ns == FERRY_FOREVER ? 0 : deadline_ns - ferry_now_ns();
    struct timespec timeout = ferry_timespec(FERRY_MAX(left_ns, 0));
    ppoll(fds, count, deadline_ns == FERRY_FOREVER ? NULL : &timeout, NULL);
    ferry_lock();
}

FERRY_LETS_GO static void sleep_on_socket(ferry_link *link, int64_t deadline_ns) {
    socket_link *self = self_of(link);
    struct pollfd fds[] = {{.fd = self->fd, .events = POLLIN},
                           {.fd = self->interrupt_fd, .events = POLLIN}};
    self->is_asleep = true;
    poll_unlocked(fds, FERRY_LENGTH(fds), deadline_ns);
    self->is_asleep = false;
    if (self->is_interrupted) {
        eventfd_t count;
        eventfd_read(self->interrupt_fd, &count);
        self->is_interrupted = false;
    }
}

static void interrupt_sleep(ferry_link *link) {
    socket_link *self = self_of(link);
    if (self->is_asleep && !self->is_interrupted) {
        self->is_interrupted = true;
        eventfd_write(self->interrupt_fd, 1);
    }
}

FERRY_LETS_GO static void wait_for_room(ferry_link *link, int64_t deadline_ns) {
    poll_unlocked(&(struct pollfd){.fd = self_of(link)->fd, .events = POLLOUT}, 1, deadline_ns);
}

static void finish_socket(ferry_link *link) {
    shutdown(self_of(link)->fd, SHUT_WR);
}

static void close_fds(socket_link *self) {
    ferry_close(&self->fd);
    ferry_close(&self->interrupt_fd);
}

static void close_socket(ferry_link *link) {
    socket_link *self = self_of(link);
    ferry_watch_stop(&self->watch);
    if (self->generation == ferry_fork_generation()) {
        // The descriptor stays open for threads that poll it, and this wakes them.
        shutdown(self->fd, SHUT_RDWR);
    } else {
        close_fds(self);
    }
}

static void destroy_socket(ferry_link *link) {
    close_fds(self_of(link));
    free(self_of(link));
}

// A Unix socket fails this, and what it took is the peer's already.
static bool has_unsent(ferry_link *link) {
    int size_bytes = 0;
    return ioctl(self_of(link)->fd, SIOCOUTQNSD, &size_bytes) == 0 && size_bytes > 0;
}

static const ferry_link_ops ops = {read_socket,     write_socket,  watch_socket,  sleep_on_socket,
                                   interrupt_sleep, wait_for_room, finish_socket, close_socket,
                                   destroy_socket,  has_unsent};

static void on_event(ferry_watch *watch, uint32_t events) {
    ferry_link *link = &FERRY_OWNER(watch, socket_link, watch)->link;
    ferry_events_expect_sockets();
    link->on_ready(link->context);
}

ferry_status ferry_socket_link_create(int fd, bool is_client, ferry_link **out_link,
                                      ferry_error *error) {
    socket_link *self = malloc(sizeof *self);
    if (!self) {
        ferry_close(&fd);
        return ferry_fail_memory(error, "a link");
    }
    bool is_tcp = setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0;
    if (!is_tcp) {
        // The default would stop a large message every 200 KiB. The kernel caps this at wmem_max.
        setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){FERRY_MIB}, sizeof(int));
    }
    *self = (socket_link){
        .link = {.ops = &ops,
                 .transport = is_tcp ? "tcp" : "unix",
                 .is_local = ferry_socket_is_local(fd)},
        .fd = fd,
        .interrupt_fd = is_client ? eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1,
        .generation = ferry_fork_generation(),
    };
    ferry_status status =
        is_client && self->interrupt_fd < 0
            ? ferry_fail_errno(error, "cannot make an eventfd")
            : ferry_watch_start(&self->watch, fd, EPOLLIN | EPOLLRDHUP, on_event, error);
    if (status != FERRY_OK) {
        destroy_socket(&self->link);
        return status;
    }
    *out_link = &self->link;
    return FERRY_OK;
}
