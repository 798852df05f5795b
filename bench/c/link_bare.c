// The peers in C: blocking sockets with no framing, and memcpy. All use warm buffers.
#include "link.h"

#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static int peer = -1;
static char *reply;
static char *halfway; // Stands for the server's memory under memcpy.

static int require(int result, const char *what) {
    if (result < 0) {
        err(EXIT_FAILURE, "%s", what);
    }
    return result;
}

// The bytes that a send or a receive moved.
static size_t moved(ssize_t result) {
    if (result == 0) {
        errx(EXIT_FAILURE, "the peer has gone");
    }
    if (result < 0 && errno != EINTR) {
        err(EXIT_FAILURE, "the socket failed");
    }
    return result < 0 ? 0 : (size_t)result;
}

static void send_all(const char *data, size_t size_bytes) {
    for (size_t done = 0; done < size_bytes;) {
        done += moved(send(peer, data + done, size_bytes - done, MSG_NOSIGNAL));
    }
}

static void receive_all(char *data, size_t size_bytes) {
    for (size_t done = 0; done < size_bytes;) {
        done += moved(recv(peer, data + done, size_bytes - done, MSG_WAITALL));
    }
}

static int open_socket(const struct sockaddr *address) {
    int descriptor = require(socket(address->sa_family, SOCK_STREAM, 0), "socket");
    if (address->sa_family == AF_INET) {
        // An accepted socket inherits this from its listener.
        int on = 1;
        require(setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "TCP_NODELAY");
    }
    return descriptor;
}

static int listen_at(const struct sockaddr *address, socklen_t length) {
    int listener = open_socket(address);
    require(bind(listener, address, length), "bind");
    require(listen(listener, 1), "listen");
    return listener;
}

static void serve_one_client(int listener, size_t size_bytes) {
    char *message = bench_warm_buffer(size_bytes);
    peer = require(accept(listener, NULL, NULL), "accept");
    for (;;) {
        receive_all(message, size_bytes);
        send_all(message, size_bytes);
    }
}

static void connect_to(const struct sockaddr *address, socklen_t length, size_t size_bytes) {
    reply = bench_warm_buffer(size_bytes);
    peer = open_socket(address);
    require(connect(peer, address, length), "connect");
}

static const void *socket_call(const void *request, size_t size_bytes) {
    send_all(request, size_bytes);
    receive_all(reply, size_bytes);
    return reply;
}

static struct sockaddr_un unix_address(const char *directory) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path, sizeof address.sun_path, "%s/echo", directory);
    if ((size_t)length >= sizeof address.sun_path) {
        errx(EXIT_FAILURE, "%s is too long a path for a Unix socket", directory);
    }
    return address;
}

static void unix_serve(const char *directory, size_t size_bytes) {
    struct sockaddr_un address = unix_address(directory);
    int listener = listen_at((struct sockaddr *)&address, sizeof address);
    bench_answer(directory);
    serve_one_client(listener, size_bytes);
}

static void unix_connect(const char *directory, size_t size_bytes) {
    struct sockaddr_un address = unix_address(directory);
    connect_to((struct sockaddr *)&address, sizeof address, size_bytes);
}

static struct sockaddr_in loopback_address(uint16_t port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static void tcp_serve(const char *directory, size_t size_bytes) {
    struct sockaddr_in address = loopback_address(0);
    socklen_t length = sizeof address;
    int listener = listen_at((struct sockaddr *)&address, length);
    require(getsockname(listener, (struct sockaddr *)&address, &length), "getsockname");
    char port[8];
    (void)snprintf(port, sizeof port, "%d", ntohs(address.sin_port));
    bench_answer(port);
    serve_one_client(listener, size_bytes);
}

static void tcp_connect(const char *port, size_t size_bytes) {
    struct sockaddr_in address = loopback_address((uint16_t)strtoul(port, NULL, 10));
    connect_to((struct sockaddr *)&address, sizeof address, size_bytes);
}

// The client makes both copies, so the server only sleeps.
static void memcpy_serve(const char *directory, size_t size_bytes) {
    bench_answer("nowhere");
    for (;;) {
        pause();
    }
}

static void memcpy_connect(const char *address, size_t size_bytes) {
    halfway = bench_warm_buffer(size_bytes);
    reply = bench_warm_buffer(size_bytes);
}

static const void *memcpy_call(const void *request, size_t size_bytes) {
    memcpy(halfway, request, size_bytes);
    return memcpy(reply, halfway, size_bytes);
}

const bench_link bench_link_unix = {"unix", unix_serve, unix_connect, socket_call};
const bench_link bench_link_tcp = {"tcp", tcp_serve, tcp_connect, socket_call};
const bench_link bench_link_memcpy = {"memcpy", memcpy_serve, memcpy_connect, memcpy_call};
