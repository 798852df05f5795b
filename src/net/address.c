#include "net/address.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <ifaddrs.h>
#include <linux/if.h>
#include <netdb.h>
#include <stdio.h>
#include <strings.h>

size_t ferry_trim(const char **text) {
    while (isspace((unsigned char)**text)) {
        (*text)++;
    }
    size_t size = strlen(*text);
    while (size > 0 && isspace((unsigned char)(*text)[size - 1])) {
        size--;
    }
    return size;
}

static bool skip_prefix(char **text, const char *prefix) {
    bool has_prefix = strncasecmp(*text, prefix, strlen(prefix)) == 0;
    *text += has_prefix ? strlen(prefix) : 0;
    return has_prefix;
}

// These return what is wrong, or NULL.

static const char *parse_path(char *path, ferry_address *address) {
    address->scheme = FERRY_SCHEME_UNIX;
    skip_prefix(&path, "//");
    if (*path == '\0') {
        return "has no path; write it as unix:/path";
    }
    if (strlen(path) >= sizeof(((struct sockaddr_un *)NULL)->sun_path)) {
        return "has a path longer than the 107 bytes that a Unix socket allows";
    }
    snprintf(address->name, sizeof address->name, "%s", path);
    return NULL;
}

// As in any URI, %20 is a space.
static const char *parse_file(char *path, ferry_address *address) {
    address->scheme = FERRY_SCHEME_FILE;
    if (skip_prefix(&path, "//") && skip_prefix(&path, "localhost/")) {
        path--;
    }
    size_t size = 0;
    for (; *path != '\0' && size < sizeof address->name - 1; size++) {
        bool is_escape =
            path[0] == '%' && isxdigit((unsigned char)path[1]) && isxdigit((unsigned char)path[2]);
        address->name[size] =
            is_escape ? (char)strtol((char[]){path[1], path[2], '\0'}, NULL, 16) : *path;
        path += is_escape ? 3 : 1;
    }
    if (*path != '\0') {
        return "has a path longer than 255 bytes";
    }
    return size == 0 || strlen(address->name) < size
               ? "has no usable path; write it as file:///path"
               : NULL;
}

static const char *parse_host_and_port(char *text, ferry_address *address) {
    if (strstr(text, "://")) {
        return "has an unknown scheme; write it as host:port, unix:/path or file:///path";
    }
    if (text[0] == '/') {
        return "is a bare path; write unix:/path for a socket, or file:///path for a file with an "
               "address in it";
    }
    if (text[0] != '\0' && text[strspn(text, "0123456789")] == '\0') {
        return "is a bare port; write it as host:port, where 127.0.0.1 is this machine";
    }
    char *colon = strrchr(text, ':');
    if (!colon || colon[1] == '\0' || strchr(colon, ']')) {
        return "has no port; write it as host:port, [::1]:port or unix:/path";
    }
    char *end;
    unsigned long port = strtoul(colon + 1, &end, 10);
    if (end == colon + 1 || end[*end == '/'] != '\0' || port > UINT16_MAX || strchr(colon, '-')) {
        return "has a port that is not a number from 0 to 65535";
    }
    address->port = (uint16_t)port;
    *colon = '\0';
    const char *host = text;
    size_t size = ferry_trim(&host);
    if (size >= 2 && host[0] == '[' && host[size - 1] == ']') {
        host++;
        size -= 2;
    } else if (strpbrk(host, ":[]")) {
        return "needs brackets around an IPv6 host, as in [::1]:port";
    }
    if (size == 0 || size >= sizeof address->name) {
        return "has no usable host; 127.0.0.1 is this machine, and 0.0.0.0 all its interfaces";
    }
    memcpy(address->name, host, size);
    return NULL;
}

ferry_status ferry_address_parse(const char *text, ferry_address *out_address, ferry_error *error) {
    text = text ? text : "";
    size_t size = ferry_trim(&text);
    // Each byte of a path may be an escape. So a text that is cut here is refused for its length.
    char copy[3 * FERRY_MAX_ADDRESS_BYTES];
    snprintf(copy, sizeof copy, "%.*s", (int)FERRY_MIN(size, sizeof copy - 1), text);
    char *rest = copy;
    *out_address = (ferry_address){0};
    bool is_tcp = skip_prefix(&rest, "tcp://") || skip_prefix(&rest, "grpc://");
    const char *problem = !is_tcp && skip_prefix(&rest, "unix:") ? parse_path(rest, out_address)
                          : !is_tcp && skip_prefix(&rest, "file:")
                              ? parse_file(rest, out_address)
                              : parse_host_and_port(rest, out_address);
    if (problem) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "the address \"%.*s\" %s",
                          (int)FERRY_MIN(size, 200), text, problem);
    }
    return FERRY_OK;
}

void ferry_address_print(const ferry_address *address, char out_text[FERRY_MAX_ADDRESS_BYTES]) {
    if (address->scheme != FERRY_SCHEME_TCP) {
        snprintf(out_text, FERRY_MAX_ADDRESS_BYTES,
                 address->scheme == FERRY_SCHEME_UNIX ? "unix:%s" : "file://%s", address->name);
    } else {
        snprintf(out_text, FERRY_MAX_ADDRESS_BYTES,
                 strchr(address->name, ':') ? "[%s]:%u" : "%s:%u", address->name, address->port);
    }
}

bool ferry_address_equal(const ferry_address *left, const ferry_address *right) {
    int (*compare)(const char *, const char *) =
        left->scheme == FERRY_SCHEME_TCP ? strcasecmp : strcmp;
    return left->scheme == right->scheme && left->port == right->port &&
           compare(left->name, right->name) == 0;
}

static void add_endpoint(ferry_endpoints *endpoints, const struct addrinfo *found) {
    for (size_t index = 0; index < endpoints->count; index++) {
        if (memcmp(&endpoints->items[index].any, found->ai_addr, found->ai_addrlen) == 0) {
            return;
        }
    }
    ferry_endpoint *added = &endpoints->items[endpoints->count++];
    memcpy(&added->any, found->ai_addr, found->ai_addrlen);
    added->size_bytes = found->ai_addrlen;
}

ferry_status ferry_address_resolve(const ferry_address *address, bool may_block,
                                   ferry_endpoints *out_endpoints, ferry_error *error) {
    memset(out_endpoints, 0, sizeof *out_endpoints);
    if (address->scheme == FERRY_SCHEME_UNIX) {
        ferry_endpoint *endpoint = &out_endpoints->items[out_endpoints->count++];
        endpoint->local.sun_family = AF_UNIX;
        memcpy(endpoint->local.sun_path, address->name, strlen(address->name));
        endpoint->size_bytes = sizeof endpoint->local;
        return FERRY_OK;
    }
    char port[8];
    snprintf(port, sizeof port, "%u", address->port);
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM,
                             .ai_flags = AI_NUMERICSERV | (may_block ? 0 : AI_NUMERICHOST)};
    struct addrinfo *list;
    int failure = getaddrinfo(address->name, port, &hints, &list);
    if (failure) {
        return ferry_fail(error, FERRY_UNAVAILABLE, "cannot resolve the host \"%s\": %s",
                          address->name, gai_strerror(failure));
    }
    for (const struct addrinfo *found = list; found && out_endpoints->count < FERRY_MAX_ENDPOINTS;
         found = found->ai_next) {
        add_endpoint(out_endpoints, found);
    }
    freeaddrinfo(list);
    return FERRY_OK;
}

void ferry_address_make_dialable(ferry_address *address, int family) {
    // An IPv6 wildcard takes IPv4 clients too, and IPv4 addresses need no scope.
    snprintf(address->name, sizeof address->name, family == AF_INET6 ? "::1" : "127.0.0.1");
    struct ifaddrs *list;
    if (getifaddrs(&list) != 0) {
        return;
    }
    for (const struct ifaddrs *item = list; item; item = item->ifa_next) {
        if (item->ifa_addr && item->ifa_addr->sa_family == AF_INET &&
            (item->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING) {
            const struct sockaddr_in *found = (const struct sockaddr_in *)item->ifa_addr;
            inet_ntop(AF_INET, &found->sin_addr, address->name, sizeof address->name);
            break;
        }
    }
    freeifaddrs(list);
}

bool ferry_endpoint_is_loopback(const ferry_endpoint *endpoint) {
    if (endpoint->any.sa_family == AF_INET) {
        return ntohl(endpoint->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    }
    const struct in6_addr *host = &endpoint->v6.sin6_addr;
    return endpoint->any.sa_family == AF_UNIX || IN6_IS_ADDR_LOOPBACK(host) ||
           (IN6_IS_ADDR_V4MAPPED(host) && host->s6_addr[12] == IN_LOOPBACKNET);
}

bool ferry_endpoint_is_wildcard(const ferry_endpoint *endpoint) {
    return endpoint->any.sa_family == AF_INET
               ? endpoint->v4.sin_addr.s_addr == INADDR_ANY
               : endpoint->any.sa_family == AF_INET6 &&
                     IN6_IS_ADDR_UNSPECIFIED(&endpoint->v6.sin6_addr);
}

bool ferry_socket_is_local(int fd) {
    ferry_endpoint near = {.size_bytes = sizeof near.local};
    ferry_endpoint far = {.size_bytes = sizeof far.local};
    if (getsockname(fd, &near.any, &near.size_bytes) ||
        getpeername(fd, &far.any, &far.size_bytes)) {
        return false;
    }
    return ferry_endpoint_is_loopback(&far) ||
           (far.any.sa_family == AF_INET
                ? near.v4.sin_addr.s_addr == far.v4.sin_addr.s_addr
                : IN6_ARE_ADDR_EQUAL(&near.v6.sin6_addr, &far.v6.sin6_addr));
}
