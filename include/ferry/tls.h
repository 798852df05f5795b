// TLS, for the options of a server or a client.
#ifndef FERRY_TLS_H
#define FERRY_TLS_H

#include "ferry/status.h"

FERRY_BEGIN_DECLS

// The files are PEM, and are read when the server or the client is created.
typedef struct ferry_tls_options {
    // This side's certificate, followed by its chain. A server needs one.
    const char *cert_file;
    const char *key_file; // Not encrypted. Default: in `cert_file`.
    // Whom the other side's certificate must come from. With it, a server demands one from each
    // client. Without it, a client trusts the system's store.
    const char *ca_file;
    // For a client, the name or IP address that the server's certificate must have. Default: the
    // host that is dialled, or "localhost" for a Unix socket.
    const char *server_name;
    uint64_t reserved[8];
} ferry_tls_options;

FERRY_END_DECLS

#endif
