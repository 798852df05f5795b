// Addresses, from text to socket addresses. Nothing here needs the lock.
#ifndef FERRY_NET_ADDRESS_H
#define FERRY_NET_ADDRESS_H

#include "base/common.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

enum {
    FERRY_MAX_HOST_BYTES = 256,
    FERRY_MAX_ADDRESS_BYTES = FERRY_MAX_HOST_BYTES + 16,
    FERRY_MAX_ENDPOINTS = 8
};

typedef enum ferry_scheme {
    FERRY_SCHEME_TCP,
    FERRY_SCHEME_UNIX,
    FERRY_SCHEME_FILE, // A file that holds an address; see advertise.h.
} ferry_scheme;

typedef struct ferry_address {
    ferry_scheme scheme;
    uint16_t port;
    char name[FERRY_MAX_HOST_BYTES]; // The host, or the path.
} ferry_address;

typedef struct ferry_endpoint {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
    };
    socklen_t size_bytes;
} ferry_endpoint;

typedef struct ferry_endpoints {
    size_t count;
    ferry_endpoint items[FERRY_MAX_ENDPOINTS];
} ferry_endpoints;

ferry_status ferry_address_parse(const char *text, ferry_address *out_address, ferry_error *error);
void ferry_address_print(const ferry_address *address, char out_text[FERRY_MAX_ADDRESS_BYTES]);
bool ferry_address_equal(const ferry_address *left, const ferry_address *right);

// Not for a file. With `may_block` false it fails for a host name, which takes a look-up.
ferry_status ferry_address_resolve(const ferry_address *address, bool may_block,
                                   ferry_endpoints *out_endpoints, ferry_error *error);

// Replaces the host of a server that listens on all interfaces of `family` with one of them.
void ferry_address_make_dialable(ferry_address *address, int family);

bool ferry_endpoint_is_loopback(const ferry_endpoint *endpoint);
bool ferry_endpoint_is_wildcard(const ferry_endpoint *endpoint);

// Whether a connected socket's other end is on this host.
bool ferry_socket_is_local(int fd);

// Narrows `*text` to what is not white space around it, and returns the size of that.
size_t ferry_trim(const char **text);

#endif
