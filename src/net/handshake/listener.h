// Listening sockets, and the accepting of connections on them.
#ifndef FERRY_NET_HANDSHAKE_LISTENER_H
#define FERRY_NET_HANDSHAKE_LISTENER_H

#include "base/events.h"
#include "net/address.h"

typedef struct ferry_listener ferry_listener;

// Takes over `fd`, a non-blocking socket.
typedef void (*ferry_accepted_fn)(void *context, int fd);

// Listens on every one of `endpoints` that this host has, all on one port. The loop must be
// running. `name` is for messages.
ferry_status ferry_listener_create(const ferry_endpoints *endpoints, const char *name,
                                   ferry_accepted_fn on_accepted, void *context,
                                   ferry_listener **out_listener, ferry_error *error);

// 0 for a Unix socket.
uint16_t ferry_listener_port(const ferry_listener *listener);

// Frees the address, unless this is a forked child. Accepts NULL.
void ferry_listener_destroy(ferry_listener *listener);

#endif
