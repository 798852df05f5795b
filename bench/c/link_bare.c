// The peers in C: blocking sockets with no framing, TLS on them, and memcpy. All use warm buffers.
#include "link.h"

#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

// Without buffers, OpenSSL makes a system call or two for each 16 KiB record.
#define TLS_BUFFER_BYTES 262144

static int peer = -1;
static SSL *tls;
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

// Answers the parent with the port.
static int listen_on_loopback(void) {
    struct sockaddr_in address = loopback_address(0);
    socklen_t length = sizeof address;
    int listener = listen_at((struct sockaddr *)&address, length);
    require(getsockname(listener, (struct sockaddr *)&address, &length), "getsockname");
    char port[8];
    (void)snprintf(port, sizeof port, "%d", ntohs(address.sin_port));
    bench_answer(port);
    return listener;
}

static void tcp_serve(const char *directory, size_t size_bytes) {
    serve_one_client(listen_on_loopback(), size_bytes);
}

static void tcp_connect(const char *port, size_t size_bytes) {
    struct sockaddr_in address = loopback_address((uint16_t)strtoul(port, NULL, 10));
    connect_to((struct sockaddr *)&address, sizeof address, size_bytes);
}

static void require_tls(bool is_done, const char *what) {
    if (!is_done) {
        ERR_print_errors_fp(stderr);
        errx(EXIT_FAILURE, "OpenSSL failed to %s", what);
    }
}

// Puts TLS on `peer`. The client checks no certificate, which would cost only the handshake.
static void tls_open(void) {
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    require_tls(context && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
                    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256"),
                "choose the cipher");
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, TLS_BUFFER_BYTES);
    tls = SSL_new(context);
    BIO *input = BIO_new_socket(peer, BIO_NOCLOSE);
    BIO *output = BIO_new_socket(peer, BIO_NOCLOSE);
    BIO *buffer = BIO_new(BIO_f_buffer());
    require_tls(tls && input && output && buffer &&
                    BIO_set_write_buffer_size(buffer, TLS_BUFFER_BYTES) == 1,
                "allocate");
    SSL_set_bio(tls, input, BIO_push(buffer, output));
}

static void tls_send_all(const char *data, size_t size_bytes) {
    size_t sent = 0;
    require_tls(SSL_write_ex(tls, data, size_bytes, &sent) && BIO_flush(SSL_get_wbio(tls)) == 1,
                "send");
}

static void tls_receive_all(char *data, size_t size_bytes) {
    for (size_t done = 0, received = 0; done < size_bytes; done += received) {
        require_tls(SSL_read_ex(tls, data + done, size_bytes - done, &received), "receive");
    }
}

// `directory` has the files that ../certificate.py makes.
static void tls_serve(const char *directory, size_t size_bytes) {
    char *message = bench_warm_buffer(size_bytes);
    require(chdir(directory), directory);
    peer = require(accept(listen_on_loopback(), NULL, NULL), "accept");
    tls_open();
    require_tls(SSL_use_certificate_file(tls, "cert.pem", SSL_FILETYPE_PEM) == 1 &&
                    SSL_use_PrivateKey_file(tls, "key.pem", SSL_FILETYPE_PEM) == 1,
                "load the certificate");
    require_tls(SSL_accept(tls) == 1, "accept");
    for (;;) {
        tls_receive_all(message, size_bytes);
        tls_send_all(message, size_bytes);
    }
}

static void tls_connect(const char *port, size_t size_bytes) {
    tcp_connect(port, size_bytes);
    tls_open();
    require_tls(SSL_connect(tls) == 1, "connect");
}

static const void *tls_call(const void *request, size_t size_bytes) {
    tls_send_all(request, size_bytes);
    tls_receive_all(reply, size_bytes);
    return reply;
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
const bench_link bench_link_tls = {"tls", tls_serve, tls_connect, tls_call};
const bench_link bench_link_memcpy = {"memcpy", memcpy_serve, memcpy_connect, memcpy_call};
