// The server's side of handshakes: from accepted sockets to links of authenticated clients.
#ifndef FERRY_NET_HANDSHAKE_ACCEPTOR_H
#define FERRY_NET_HANDSHAKE_ACCEPTOR_H

#include "net/handshake/handshake.h"

typedef struct ferry_acceptor ferry_acceptor;

// Takes over `link`.
typedef void (*ferry_admitted_fn)(void *context, ferry_link *link, const ferry_terms *client);

// Another protocol on the same port. It gets the acceptor's context.
typedef struct ferry_other_protocol {
    // Whether a connection that begins with these bytes, of which there are some, may speak it.
    bool (*recognizes)(const uint8_t *bytes, size_t size_bytes);
    // Takes over `link`, from which `early` was read. TLS has let the client in, but no token.
    void (*open)(void *context, ferry_link *link, const uint8_t *early, size_t early_bytes);
} ferry_other_protocol;

// The loop must be running. `party` and `other`, which may be NULL, must outlive the acceptor.
ferry_status ferry_acceptor_create(const ferry_party *party, ferry_admitted_fn on_admitted,
                                   const ferry_other_protocol *other, void *context,
                                   ferry_acceptor **out_acceptor, ferry_error *error);

// Starts a handshake on `fd`, which it takes over.
void ferry_acceptor_add(ferry_acceptor *acceptor, int fd);

// Drops the handshakes that are under way. Accepts NULL.
void ferry_acceptor_destroy(ferry_acceptor *acceptor);

#endif
