// TLS 1.3 on OpenSSL: one side's certificates, and a link that encrypts another.
#ifndef FERRY_NET_LINK_TLS_H
#define FERRY_NET_LINK_TLS_H

#include "ferry/tls.h"
#include "net/link/link.h"

// The first byte that a TLS client sends.
#define FERRY_TLS_FIRST_BYTE 0x16

typedef struct ferry_tls {
    struct ssl_ctx_st *context;
    char *server_name; // A client's, or NULL.
} ferry_tls;

// Reads the files. Needs no lock.
ferry_status ferry_tls_create(const ferry_tls_options *options, bool is_server, ferry_tls **out_tls,
                              ferry_error *error);

// Has a server agree to `name`, a static string, with clients that ask for it by ALPN.
void ferry_tls_offer_protocol(ferry_tls *tls, const char *name);

// Its links may outlive it. Accepts NULL.
void ferry_tls_destroy(ferry_tls *tls);

// False once the process exits, since OpenSSL then frees itself under the threads that still run.
bool ferry_openssl_is_usable(void);

// The oldest cause in this thread's queue of OpenSSL's errors.
const char *ferry_tls_reason(void);

// Both replace `*link` with one that owns and encrypts it, and leave it alone on failure. A read
// that fails over certificates says FERRY_UNAUTHENTICATED.

// Reads carry the handshake on. `early` is what was read from the link before.
ferry_status ferry_tls_link_accept(const ferry_tls *tls, const void *early, size_t early_bytes,
                                   ferry_link **link, ferry_error *error);

// `host` is what was dialled. `ferry_tls_link_shake` comes before any read or write.
ferry_status ferry_tls_link_connect(const ferry_tls *tls, const char *host, ferry_link **link,
                                    ferry_error *error);

// Carries a client's handshake on as far as the input allows.
ferry_status ferry_tls_link_shake(ferry_link *link, bool *out_is_done, ferry_error *error);

#endif
