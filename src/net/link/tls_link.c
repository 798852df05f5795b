// A link that encrypts another.
//
// OpenSSL works on two buffers instead of the socket. So one system call moves many records, and a
// write never has to be repeated with the same arguments.
#include "net/link/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

// What one write takes. Its records fit a buffer, and stay in the cache until they are sent.
#define MAX_WRITE_BYTES (256 * FERRY_KIB)
#define BUFFER_BYTES (MAX_WRITE_BYTES + 16 * FERRY_KIB)

// What is received beyond what a read wants. It bounds what a peer can make this side hold.
#define READ_AHEAD_BYTES (4 * FERRY_KIB)

// AES-GCM wears out after 2^24 records, and OpenSSL does not change keys by itself.
#define RECORDS_PER_KEY 16384

// Encrypted bytes. It has memory only while it holds any.
typedef struct backlog {
    uint8_t *data;
    size_t start;
    size_t end;
} backlog;

typedef struct tls_link {
    ferry_link link;
    ferry_link *inner;
    SSL *ssl;
    backlog input;
    backlog output;
    // A write whose records have not all left reports one byte too few, so that its caller waits
    // for room. The next write starts with that byte again.
    bool owes_byte;
    size_t receive_bytes; // What to ask the socket for. 0 once it has run dry during this read.
    size_t records_with_key;
    ferry_interest interest;
    ferry_error failure; // Ends the input, once its code is set.
} tls_link;

// Most backlogs empty at once, so these serve all links in turn.
static uint8_t *spares[2];

static tls_link *self_of(ferry_link *link) {
    return FERRY_OWNER(link, tls_link, link);
}

static bool reserve(backlog *bytes) {
    if (!bytes->data) {
        uint8_t **spare = &spares[spares[1] != NULL];
        bytes->data = *spare ? *spare : malloc(BUFFER_BYTES);
        *spare = NULL;
    }
    return bytes->data != NULL;
}

static void consume(backlog *bytes, size_t size_bytes) {
    bytes->start += size_bytes;
    if (bytes->data && bytes->start == bytes->end) {
        uint8_t **spare = &spares[spares[0] != NULL];
        free(*spare);
        *spare = bytes->data;
        *bytes = (backlog){0};
    }
}

static size_t size_of(const backlog *bytes) {
    return bytes->end - bytes->start;
}

static bool append(backlog *bytes, const void *data, size_t size_bytes) {
    if (size_bytes > BUFFER_BYTES - bytes->end || !reserve(bytes)) {
        return false;
    }
    memcpy(bytes->data + bytes->end, data, size_bytes);
    bytes->end += size_bytes;
    return true;
}

static void receive(tls_link *self) {
    if (!reserve(&self->input)) {
        ferry_fail_memory(&self->failure, "TLS input");
        return;
    }
    ptrdiff_t size =
        self->inner->ops->read(self->inner, self->input.data, self->receive_bytes, &self->failure);
    self->input.end = (size_t)FERRY_MAX(size, 0);
    if (self->input.end < self->receive_bytes) {
        self->receive_bytes = 0;
    }
}

static int give_input(BIO *bio, char *bytes, size_t capacity, size_t *out_size_bytes) {
    tls_link *self = BIO_get_data(bio);
    if (!self->input.data && self->receive_bytes > 0) {
        receive(self);
    }
    *out_size_bytes = self->input.data ? FERRY_MIN(capacity, size_of(&self->input)) : 0;
    BIO_clear_retry_flags(bio);
    if (*out_size_bytes > 0) {
        memcpy(bytes, self->input.data + self->input.start, *out_size_bytes);
    } else {
        BIO_set_retry_read(bio);
    }
    consume(&self->input, *out_size_bytes);
    return *out_size_bytes > 0;
}

static int take_output(BIO *bio, const char *bytes, size_t size_bytes, size_t *out_size_bytes) {
    tls_link *self = BIO_get_data(bio);
    *out_size_bytes = size_bytes;
    if (!append(&self->output, bytes, size_bytes)) {
        ferry_fail_memory(&self->failure, "TLS output");
        return 0;
    }
    return 1;
}

static long control(BIO *bio, int command, long number, void *pointer) {
    return command == BIO_CTRL_FLUSH;
}

// Returns false if the link is broken.
static bool flush(tls_link *self, ferry_error *error) {
    backlog *output = &self->output;
    if (!output->data) {
        return true;
    }
    struct iovec part = {output->data + output->start, size_of(output)};
    ptrdiff_t written = self->inner->ops->write(self->inner, &part, 1, error);
    consume(output, written < 0 ? part.iov_len : (size_t)written);
    return written >= 0;
}

static bool has_input(const tls_link *self) {
    return self->failure.code || self->input.data ||
           (ferry_openssl_is_usable() && SSL_pending(self->ssl) > 0);
}

static bool watch_tls(ferry_link *link, ferry_interest interest, bool wants_room) {
    tls_link *self = self_of(link);
    self->interest = interest;
    return self->inner->ops->watch(self->inner, interest, wants_room) ||
           (interest != FERRY_INTEREST_NONE && has_input(self));
}

// OpenSSL reads this thread's queue of errors, which other libraries share.
static bool begin(tls_link *self) {
    if (!ferry_openssl_is_usable()) {
        ferry_fail(&self->failure, FERRY_UNAVAILABLE, "the process is exiting");
    } else if (ERR_peek_error()) {
        ERR_clear_error();
    }
    return self->failure.code == FERRY_OK;
}

// Notes why an operation of OpenSSL's stopped, unless it only waits for input.
static void explain_stop(tls_link *self, int result) {
    int kind = SSL_get_error(self->ssl, result);
    int reason = ERR_GET_REASON(ERR_peek_error());
    long verdict = SSL_get_verify_result(self->ssl);
    ferry_error *failure = &self->failure;
    if (kind == SSL_ERROR_WANT_READ || failure->code) {
        // Nothing is wrong, or the cause is known.
    } else if (kind == SSL_ERROR_ZERO_RETURN) {
        ferry_fail(failure, FERRY_UNAVAILABLE, "the peer closed the connection");
    } else if (verdict != X509_V_OK) {
        bool is_misnamed =
            verdict == X509_V_ERR_HOSTNAME_MISMATCH || verdict == X509_V_ERR_IP_ADDRESS_MISMATCH;
        ferry_fail(
            failure, FERRY_UNAUTHENTICATED, "the %s's TLS certificate is not trusted: %s%s%s",
            SSL_is_server(self->ssl) ? "client" : "server", X509_verify_cert_error_string(verdict),
            is_misnamed ? "; dial a name in its subjectAltName, or give one as " : "",
            is_misnamed ? ferry_option("server_name=") : "");
    } else if (reason == SSL_R_WRONG_VERSION_NUMBER && !SSL_is_init_finished(self->ssl)) {
        ferry_fail(failure, FERRY_UNAUTHENTICATED, "the peer does not speak TLS");
    } else if (reason == SSL_R_PEER_DID_NOT_RETURN_A_CERTIFICATE) {
        ferry_fail(failure, FERRY_UNAUTHENTICATED, "the client has no TLS certificate");
    } else if (reason > SSL_AD_REASON_OFFSET && reason != SSL_R_TLSV1_ALERT_INTERNAL_ERROR) {
        ferry_fail(failure, FERRY_UNAUTHENTICATED, "the peer refused this side's TLS: %s",
                   ferry_tls_reason());
    } else {
        ferry_fail(failure, FERRY_UNAVAILABLE, "TLS failed: %s", ferry_tls_reason());
    }
    ERR_clear_error();
}

// Sends what OpenSSL says by itself during a read: its handshake, or an alert.
static void send_handshake(tls_link *self) {
    if (self->output.data && !self->owes_byte) {
        flush(self, NULL);
        self->inner->ops->watch(self->inner, self->interest, self->output.data != NULL);
    }
}

static ptrdiff_t read_tls(ferry_link *link, void *bytes, size_t capacity, ferry_error *error) {
    tls_link *self = self_of(link);
    size_t total_bytes = 0;
    self->receive_bytes = FERRY_MIN(capacity + READ_AHEAD_BYTES, BUFFER_BYTES);
    for (bool goes_on = begin(self); goes_on;) {
        size_t size_bytes = 0;
        if (!SSL_read_ex(self->ssl, (uint8_t *)bytes + total_bytes, capacity - total_bytes,
                         &size_bytes)) {
            explain_stop(self, 0);
            break;
        }
        total_bytes += size_bytes;
        goes_on = total_bytes < capacity && (self->input.data || self->receive_bytes > 0);
    }
    send_handshake(self);
    // Another thread may sleep on the socket, which no longer shows this input.
    if (has_input(self)) {
        self->inner->ops->interrupt(self->inner);
    }
    if (total_bytes == 0 && self->failure.code) {
        ferry_fail_with(error, &self->failure);
        return -1;
    }
    return (ptrdiff_t)total_bytes;
}

static bool encrypt(tls_link *self, const uint8_t *bytes, size_t size_bytes) {
    self->records_with_key += 1 + size_bytes / SSL3_RT_MAX_PLAIN_LENGTH;
    if (self->records_with_key > RECORDS_PER_KEY) {
        self->records_with_key = 0;
        SSL_key_update(self->ssl, SSL_KEY_UPDATE_NOT_REQUESTED);
    }
    if (!SSL_write_ex(self->ssl, bytes, size_bytes, &size_bytes)) {
        explain_stop(self, 0);
        return false;
    }
    return true;
}

static ptrdiff_t write_tls(ferry_link *link, const struct iovec *parts, size_t count,
                           ferry_error *error) {
    tls_link *self = self_of(link);
    bool is_whole = flush(self, error);
    if (!is_whole || self->output.data) {
        return is_whole ? 0 : -1;
    }
    size_t taken_bytes = self->owes_byte;
    is_whole = begin(self);
    for (size_t index = 0; is_whole && index < count && taken_bytes < MAX_WRITE_BYTES; index++) {
        size_t skipped = index == 0 && self->owes_byte;
        size_t size = FERRY_MIN(parts[index].iov_len - skipped, MAX_WRITE_BYTES - taken_bytes);
        is_whole = size == 0 || encrypt(self, (uint8_t *)parts[index].iov_base + skipped, size);
        taken_bytes += size;
    }
    if (!is_whole) {
        ferry_fail_with(error, &self->failure);
        // The peer hangs up in answer, which wakes whoever sleeps on this link.
        self->inner->ops->finish(self->inner);
    }
    if (!is_whole || !flush(self, error)) {
        return -1;
    }
    self->owes_byte = self->output.data != NULL;
    return (ptrdiff_t)(taken_bytes - self->owes_byte);
}

static void sleep_on_tls(ferry_link *link, int64_t deadline_ns) {
    tls_link *self = self_of(link);
    if (!has_input(self)) {
        self->inner->ops->sleep(self->inner, deadline_ns);
    }
}

static void interrupt_sleep(ferry_link *link) {
    self_of(link)->inner->ops->interrupt(self_of(link)->inner);
}

static void wait_for_room(ferry_link *link, int64_t deadline_ns) {
    self_of(link)->inner->ops->wait_for_room(self_of(link)->inner, deadline_ns);
}

// Frames have their lengths, so a cut stream shows without TLS's own notice of its end.
static void finish_tls(ferry_link *link) {
    self_of(link)->inner->ops->finish(self_of(link)->inner);
}

static void close_tls(ferry_link *link) {
    self_of(link)->inner->ops->close(self_of(link)->inner);
}

static void free_own(tls_link *self) {
    if (ferry_openssl_is_usable()) {
        SSL_free(self->ssl);
    }
    free(self->input.data);
    free(self->output.data);
    free(self);
}

static void destroy_tls(ferry_link *link) {
    self_of(link)->inner->ops->destroy(self_of(link)->inner);
    free_own(self_of(link));
}

static bool has_unsent(ferry_link *link) {
    return ferry_link_has_unsent(self_of(link)->inner);
}

static const ferry_link_ops ops = {read_tls,        write_tls,     watch_tls,  sleep_on_tls,
                                   interrupt_sleep, wait_for_room, finish_tls, close_tls,
                                   destroy_tls,     has_unsent};

static void on_inner_ready(void *context) {
    ferry_link *link = context;
    link->on_ready(link->context);
}

static BIO *create_bio(void) {
    static BIO_METHOD *method;
    if (!method && (method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "ferry"))) {
        BIO_meth_set_read_ex(method, give_input);
        BIO_meth_set_write_ex(method, take_output);
        BIO_meth_set_ctrl(method, control);
    }
    return method ? BIO_new(method) : NULL;
}

// NULL when memory runs out.
static tls_link *create(const ferry_tls *tls, ferry_link *inner) {
    tls_link *self = ferry_openssl_is_usable() ? malloc(sizeof *self) : NULL;
    if (!self) {
        return NULL;
    }
    *self = (tls_link){.link = *inner,
                       .inner = inner,
                       .ssl = SSL_new(tls->context),
                       .interest = FERRY_INTEREST_ALL};
    self->link.ops = &ops;
    self->link.transport = "tls";
    BIO *bio = self->ssl ? create_bio() : NULL;
    if (!bio) {
        free_own(self);
        return NULL;
    }
    BIO_set_data(bio, self);
    SSL_set_bio(self->ssl, bio, bio);
    return self;
}

static ferry_status install(tls_link *self, bool is_ready, ferry_link **link, ferry_error *error) {
    if (!is_ready) {
        if (self) {
            free_own(self);
        }
        return ferry_fail_memory(error, "a TLS connection");
    }
    (SSL_is_server(self->ssl) ? SSL_set_accept_state : SSL_set_connect_state)(self->ssl);
    self->inner->on_ready = on_inner_ready;
    self->inner->context = &self->link;
    *link = &self->link;
    return FERRY_OK;
}

ferry_status ferry_tls_link_accept(const ferry_tls *tls, const void *early, size_t early_bytes,
                                   ferry_link **link, ferry_error *error) {
    tls_link *self = create(tls, *link);
    return install(self, self && append(&self->input, early, early_bytes), link, error);
}

static bool expect_name(SSL *ssl, const char *name) {
    // Certificates leave out the dot that may end a full name.
    size_t length = strlen(name);
    char *bare = strndup(name, length - (length > 1 && name[length - 1] == '.'));
    // A name is also sent, for a server that has several. An IP address must not be.
    bool is_set = bare && (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl), bare) ||
                           (SSL_set1_host(ssl, bare) && SSL_set_tlsext_host_name(ssl, bare)));
    free(bare);
    return is_set;
}

ferry_status ferry_tls_link_connect(const ferry_tls *tls, const char *host, ferry_link **link,
                                    ferry_error *error) {
    tls_link *self = create(tls, *link);
    return install(self, self && expect_name(self->ssl, tls->server_name ?: host), link, error);
}

ferry_status ferry_tls_link_shake(ferry_link *link, bool *out_is_done, ferry_error *error) {
    tls_link *self = self_of(link);
    self->receive_bytes = READ_AHEAD_BYTES;
    int result = begin(self) ? SSL_do_handshake(self->ssl) : 1;
    if (result != 1) {
        explain_stop(self, result);
    }
    send_handshake(self);
    *out_is_done = result == 1 && !self->output.data && !self->failure.code;
    return self->failure.code ? ferry_fail_with(error, &self->failure) : FERRY_OK;
}
