// From certificate files to OpenSSL's context.
#include "net/link/tls.h"

#include "net/address.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

// AES-128 comes first because it is the fastest where the processor has AES.
#define CIPHERS "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256"

// Bounds what an untrusted peer can make this side hold.
#define MAX_CHAIN_BYTES (32 * FERRY_KIB)

static bool is_exiting;

static void note_exit(void) {
    ferry_lock();
    is_exiting = true;
    ferry_unlock();
}

// After OpenSSL's own handler is installed, so as to run before it.
static void watch_for_exit(void) {
    OPENSSL_init_ssl(OPENSSL_INIT_LOAD_SSL_STRINGS, NULL);
    atexit(note_exit);
}

bool ferry_openssl_is_usable(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_exit);
    ferry_lock();
    bool is_usable = !is_exiting;
    ferry_unlock();
    return is_usable;
}

const char *ferry_tls_reason(void) {
    unsigned long code = ERR_peek_error();
    const char *reason =
        ERR_SYSTEM_ERROR(code) ? strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
    return reason ? reason : "no reason was given";
}

// OpenSSL would ask at the terminal.
static int refuse_password(char *password, int capacity, int is_writing, void *was_asked) {
    *(bool *)was_asked = true;
    return -1;
}

static ferry_status fail_on_file(ferry_error *error, const char *what, const char *path) {
    unsigned long code = ERR_peek_error();
    bool is_explained = ERR_SYSTEM_ERROR(code) || ERR_GET_LIB(code) == ERR_LIB_SSL;
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, "cannot load the TLS %s from %s: %s", what,
                      path, is_explained ? ferry_tls_reason() : "the file has none in PEM form");
}

static ferry_status load_identity(SSL_CTX *context, const char *cert_file, const char *key_file,
                                  ferry_error *error) {
    bool was_asked = false;
    SSL_CTX_set_default_passwd_cb(context, refuse_password);
    SSL_CTX_set_default_passwd_cb_userdata(context, &was_asked);
    ferry_status status = FERRY_OK;
    // In this order a key that does not match is dropped, and the last check finds that.
    if (!SSL_CTX_use_PrivateKey_file(context, key_file, SSL_FILETYPE_PEM)) {
        status = was_asked ? ferry_fail(error, FERRY_INVALID_ARGUMENT,
                                        "the TLS key in %s has a password; remove it with "
                                        "`openssl pkey`",
                                        key_file)
                           : fail_on_file(error, "key", key_file);
    } else if (!SSL_CTX_use_certificate_chain_file(context, cert_file)) {
        status = fail_on_file(error, "certificate", cert_file);
    } else if (!SSL_CTX_check_private_key(context)) {
        status = ferry_fail(error, FERRY_INVALID_ARGUMENT,
                            "the TLS key in %s does not belong to the certificate in %s", key_file,
                            cert_file);
    }
    SSL_CTX_set_default_passwd_cb_userdata(context, NULL);
    return status;
}

static ferry_status load_trust(SSL_CTX *context, const char *ca_file, bool is_server,
                               ferry_error *error) {
    if (!ca_file && is_server) {
        return FERRY_OK;
    }
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, NULL);
    // So that an intermediate or a peer's own certificate can be what is trusted.
    X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context), X509_V_FLAG_PARTIAL_CHAIN);
    // As RFC 9525 asks: a name counts only in subjectAltName, and a wildcard is a whole label.
    X509_VERIFY_PARAM_set_hostflags(SSL_CTX_get0_param(context),
                                    X509_CHECK_FLAG_NEVER_CHECK_SUBJECT |
                                        X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    bool is_loaded = ca_file ? SSL_CTX_load_verify_file(context, ca_file)
                             : SSL_CTX_set_default_verify_paths(context);
    return is_loaded ? FERRY_OK : fail_on_file(error, "CA", ca_file ? ca_file : "the system");
}

static ferry_status init(ferry_tls *tls, const ferry_tls_options *options, bool is_server,
                         ferry_error *error) {
    if (!options->cert_file && (is_server || options->key_file)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "TLS needs cert= %s",
                          is_server ? "on a server" : "to go with its key=");
    }
    // An empty name would turn the check off.
    const char *name = options->server_name;
    size_t name_bytes = name ? ferry_trim(&name) : 0;
    if (name_bytes > TLSEXT_MAXLEN_host_name) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s is longer than %d bytes",
                          ferry_option("server_name"), TLSEXT_MAXLEN_host_name);
    }
    // OpenSSL would take it for any name below that domain.
    if (name_bytes > 0 && name[0] == '.') {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s must not begin with a dot",
                          ferry_option("server_name"));
    }
    tls->server_name = name_bytes > 0 ? strndup(name, name_bytes) : NULL;
    if (name_bytes > 0 && !tls->server_name) {
        return ferry_fail_memory(error, "a server's name");
    }
    tls->context = SSL_CTX_new(is_server ? TLS_server_method() : TLS_client_method());
    if (!tls->context || !SSL_CTX_set_min_proto_version(tls->context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(tls->context, CIPHERS) ||
        !SSL_CTX_set_num_tickets(tls->context, 0)) {
        return ferry_fail(error, FERRY_INTERNAL, "cannot set up TLS: %s", ferry_tls_reason());
    }
    SSL_CTX_set_max_cert_list(tls->context, MAX_CHAIN_BYTES);
    SSL_CTX_set_mode(tls->context, SSL_MODE_RELEASE_BUFFERS);
    ferry_status status = load_trust(tls->context, options->ca_file, is_server, error);
    if (status != FERRY_OK || !options->cert_file) {
        return status;
    }
    return load_identity(tls->context, options->cert_file, options->key_file ?: options->cert_file,
                         error);
}

ferry_status ferry_tls_create(const ferry_tls_options *options, bool is_server, ferry_tls **out_tls,
                              ferry_error *error) {
    if (!ferry_openssl_is_usable()) {
        return ferry_fail(error, FERRY_UNAVAILABLE, "the process is exiting");
    }
    ferry_tls *tls = calloc(1, sizeof *tls);
    if (!tls) {
        return ferry_fail_memory(error, "TLS");
    }
    ERR_clear_error();
    ferry_status status = init(tls, options, is_server, error);
    ERR_clear_error();
    if (status != FERRY_OK) {
        ferry_tls_destroy(tls);
        return status;
    }
    *out_tls = tls;
    return FERRY_OK;
}

// The client's list has a byte of length before each name, and OpenSSL has checked that.
static int choose_protocol(SSL *ssl, const uint8_t **out_name, uint8_t *out_name_bytes,
                           const uint8_t *list, unsigned list_bytes, void *name) {
    for (unsigned at = 0; at < list_bytes; at += 1U + list[at]) {
        if (list[at] == strlen(name) && memcmp(list + at + 1, name, list[at]) == 0) {
            *out_name = list + at + 1;
            *out_name_bytes = list[at];
            return SSL_TLSEXT_ERR_OK;
        }
    }
    return SSL_TLSEXT_ERR_ALERT_FATAL;
}

void ferry_tls_offer_protocol(ferry_tls *tls, const char *name) {
    if (!is_exiting) {
        SSL_CTX_set_alpn_select_cb(tls->context, choose_protocol, (void *)name);
    }
}

void ferry_tls_destroy(ferry_tls *tls) {
    if (tls) {
        ferry_lock();
        if (!is_exiting) {
            SSL_CTX_free(tls->context);
        }
        ferry_unlock();
        free(tls->server_name);
        free(tls);
    }
}
