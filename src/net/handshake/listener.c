#include "net/handshake/listener.h"

#include "base/fork.h"
#include "base/system.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAUSE_NS (100 * FERRY_MILLISECOND)

enum {
    ACCEPTS_A_TURN = 64
};

typedef struct listening_socket {
    ferry_watch watch;
    ferry_listener *listener;
    int fd;
} listening_socket;

struct ferry_listener {
    ferry_accepted_fn on_accepted;
    void *context;
    unsigned generation;
    uint16_t port;
    int spare_fd;
    ferry_timer pause_timer;
    bool has_warned;
    struct sockaddr_un file; // The socket file that this listener made, if its path is set.
    struct stat file_status;
    size_t count;
    listening_socket sockets[FERRY_MAX_ENDPOINTS];
};

static void watch_all(ferry_listener *listener, uint32_t events) {
    for (size_t index = 0; index < listener->count; index++) {
        ferry_watch_change(&listener->sockets[index].watch, events);
    }
}

static void end_pause(ferry_timer *timer) {
    watch_all(FERRY_OWNER(timer, ferry_listener, pause_timer), EPOLLIN);
}

static int open_spare(void) {
    return open("/", O_PATH | O_CLOEXEC);
}

// Out of descriptors, a listener stays ready and would spin the loop. A spare one lets it hang up
// on the client, which then tries again or does without. If that fails too, it pauses.
static void reject_client(ferry_listener *listener, int listening_fd, const ferry_error *cause) {
    if (!listener->has_warned) {
        ferry_log(FERRY_LOG_WARNING, "%s", cause->message);
        listener->has_warned = true;
    }
    ferry_close(&listener->spare_fd);
    int fd = accept4(listening_fd, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0 && errno != EAGAIN) {
        watch_all(listener, 0);
        ferry_timer_start(&listener->pause_timer, ferry_deadline_after(PAUSE_NS), end_pause);
    }
    ferry_close(&fd);
    listener->spare_fd = open_spare();
}

static void on_connection(ferry_watch *watch, uint32_t events) {
    ferry_listener *listener = FERRY_OWNER(watch, listening_socket, watch)->listener;
    for (int turn = 0; turn < ACCEPTS_A_TURN; turn++) {
        int fd = accept4(watch->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0) {
            ferry_error cause;
            if (errno != EAGAIN &&
                ferry_fail_errno(&cause, "cannot accept clients") == FERRY_RESOURCE_EXHAUSTED) {
                reject_client(listener, watch->fd, &cause);
            }
            return;
        }
        listener->on_accepted(listener->context, fd);
    }
}

// A socket file that refuses connections was left by a process that died.
static void remove_if_stale(const ferry_endpoint *endpoint) {
    struct stat status;
    if (lstat(endpoint->local.sun_path, &status) != 0 || !S_ISSOCK(status.st_mode)) {
        return;
    }
    int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (probe >= 0 && connect(probe, &endpoint->any, endpoint->size_bytes) != 0 &&
        errno == ECONNREFUSED) {
        unlink(endpoint->local.sun_path);
    }
    ferry_close(&probe);
}

static bool bind_local(ferry_listener *listener, int fd, const ferry_endpoint *endpoint) {
    bool has_file = endpoint->local.sun_path[0] != '\0';
    if (has_file) {
        remove_if_stale(endpoint);
    }
    // The file takes the socket's mode, so it is never open to others.
    if (fchmod(fd, S_IRUSR | S_IWUSR) != 0 || bind(fd, &endpoint->any, endpoint->size_bytes) != 0) {
        return false;
    }
    if (has_file && lstat(endpoint->local.sun_path, &listener->file_status) == 0) {
        listener->file = endpoint->local;
    }
    return true;
}

static bool bind_tcp(ferry_listener *listener, int fd, ferry_endpoint endpoint) {
    bool is_v6 = endpoint.any.sa_family == AF_INET6;
    in_port_t *port = is_v6 ? &endpoint.v6.sin6_port : &endpoint.v4.sin_port;
    if (listener->port != 0) {
        *port = htons(listener->port);
    }
    if (setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) != 0 ||
        (is_v6 && setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int)) != 0) ||
        bind(fd, &endpoint.any, endpoint.size_bytes) != 0 ||
        getsockname(fd, &endpoint.any, &endpoint.size_bytes) != 0) {
        return false;
    }
    listener->port = ntohs(*port);
    return true;
}

// FERRY_NOT_FOUND if this host has no such address.
static ferry_status add_socket(ferry_listener *listener, const ferry_endpoint *endpoint,
                               const char *name, ferry_error *error) {
    int fd = socket(endpoint->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd >= 0 &&
        (endpoint->any.sa_family == AF_UNIX ? bind_local(listener, fd, endpoint)
                                            : bind_tcp(listener, fd, *endpoint)) &&
        listen(fd, SOMAXCONN) == 0) {
        listening_socket *added = &listener->sockets[listener->count++];
        *added = (listening_socket){.listener = listener, .fd = fd};
        return ferry_watch_start(&added->watch, fd, EPOLLIN, on_connection, error);
    }
    int failure = errno;
    ferry_close(&fd);
    char action[FERRY_MAX_ADDRESS_BYTES + 32];
    snprintf(action, sizeof action, "cannot listen on %s", name);
    errno = failure;
    ferry_status status = ferry_fail_errno(error, action);
    if (failure == EADDRINUSE || failure == EADDRNOTAVAIL || failure == EAFNOSUPPORT) {
        status = failure == EADDRINUSE ? FERRY_ALREADY_EXISTS : FERRY_NOT_FOUND;
    }
    if (error) {
        error->code = status;
    }
    return status;
}

ferry_status ferry_listener_create(const ferry_endpoints *endpoints, const char *name,
                                   ferry_accepted_fn on_accepted, void *context,
                                   ferry_listener **out_listener, ferry_error *error) {
    ferry_listener *listener = malloc(sizeof *listener);
    if (!listener) {
        return ferry_fail_memory(error, "a listener");
    }
    *listener = (ferry_listener){.on_accepted = on_accepted,
                                 .context = context,
                                 .generation = ferry_fork_generation(),
                                 .spare_fd = open_spare()};
    ferry_status status = FERRY_NOT_FOUND;
    for (size_t index = 0; index < endpoints->count; index++) {
        status = add_socket(listener, &endpoints->items[index], name, error);
        if (status != FERRY_OK && status != FERRY_NOT_FOUND) {
            break;
        }
    }
    if (status != FERRY_OK && (status != FERRY_NOT_FOUND || listener->count == 0)) {
        ferry_listener_destroy(listener);
        return status;
    }
    *out_listener = listener;
    return FERRY_OK;
}

uint16_t ferry_listener_port(const ferry_listener *listener) {
    return listener->port;
}

void ferry_listener_destroy(ferry_listener *listener) {
    if (!listener) {
        return;
    }
    bool is_own = listener->generation == ferry_fork_generation();
    struct stat status;
    if (is_own && listener->file.sun_path[0] && lstat(listener->file.sun_path, &status) == 0 &&
        status.st_dev == listener->file_status.st_dev &&
        status.st_ino == listener->file_status.st_ino) {
        unlink(listener->file.sun_path);
    }
    ferry_timer_stop(&listener->pause_timer);
    ferry_close(&listener->spare_fd);
    for (size_t index = 0; index < listener->count; index++) {
        ferry_watch_stop(&listener->sockets[index].watch);
        if (is_own) {
            // Frees the port even while a child that is being forked still has the descriptor.
            shutdown(listener->sockets[index].fd, SHUT_RDWR);
        }
        ferry_close(&listener->sockets[index].fd);
    }
    free(listener);
}
