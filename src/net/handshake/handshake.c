#include "net/handshake/handshake.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <stdio.h>

// No text protocol starts like this, so other protocols can share the port.
static const uint8_t magic[8] = {0x89, 'F', 'E', 'R', 'R', 'Y', '\r', '\n'};

_Static_assert(sizeof(ferry_hello) == 64 && sizeof(ferry_welcome) == 88, "the wire format");

ferry_status ferry_party_init(ferry_party *party, const char *token, uint64_t max_message_bytes,
                              int64_t peer_timeout_ns, ferry_error *error) {
    if (peer_timeout_ns < 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "peer_timeout must not be negative");
    }
    *party =
        (ferry_party){.terms = {
                          .max_message_bytes = max_message_bytes ?: FERRY_DEFAULT_MAX_MESSAGE_BYTES,
                          .peer_timeout_ns = peer_timeout_ns ?: FERRY_DEFAULT_PEER_TIMEOUT_NS,
                          .offers_shared_memory = true,
                      }};
    token = token ? token : getenv("FERRY_TOKEN");
    size_t size = token ? ferry_trim(&token) : 0;
    if (size > 0) {
        party->token = strndup(token, size);
        if (!party->token) {
            return ferry_fail_memory(error, "a token");
        }
    }
    return FERRY_OK;
}

void ferry_party_clear(ferry_party *party) {
    ferry_tls_destroy(party->tls);
    party->tls = NULL;
    if (party->token) {
        OPENSSL_cleanse(party->token, strlen(party->token));
        free(party->token);
        party->token = NULL;
    }
}

ferry_status ferry_hello_make(const ferry_party *party, bool sees_local_peer,
                              ferry_hello *out_hello, ferry_error *error) {
    *out_hello = (ferry_hello){
        .min_version = FERRY_WIRE_VERSION,
        .max_version = FERRY_WIRE_VERSION,
        .layout_version = FERRY_LAYOUT_VERSION,
        .features = (party->token ? FERRY_FEATURE_TOKEN : 0) |
                    (party->tls ? FERRY_FEATURE_TLS : 0) |
                    (party->terms.offers_shared_memory ? FERRY_FEATURE_SHARED_MEMORY : 0) |
                    (sees_local_peer ? FERRY_FEATURE_LOCAL_PEER : 0),
        .max_message_bytes = party->terms.max_message_bytes,
        .peer_timeout_ns = party->terms.peer_timeout_ns,
        .incarnation = party->terms.incarnation,
    };
    memcpy(out_hello->magic, magic, sizeof magic);
    return ferry_random_fill(out_hello->nonce, sizeof out_hello->nonce, error);
}

bool ferry_hello_may_follow(const ferry_hello *hello, size_t size_bytes) {
    return memcmp(hello->magic, magic, FERRY_MIN(size_bytes, sizeof magic)) == 0;
}

ferry_status ferry_hello_read(const ferry_hello *hello, ferry_terms *out_terms,
                              ferry_error *error) {
    if (hello->min_version > FERRY_WIRE_VERSION || hello->max_version < FERRY_WIRE_VERSION) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "the peer speaks wire versions %u to %u, and this side %d; upgrade the "
                          "older one",
                          hello->min_version, hello->max_version, FERRY_WIRE_VERSION);
    }
    *out_terms = (ferry_terms){
        .max_message_bytes = hello->max_message_bytes,
        .peer_timeout_ns = FERRY_MAX(hello->peer_timeout_ns, 0),
        .incarnation = hello->incarnation,
        .offers_shared_memory = hello->features & FERRY_FEATURE_SHARED_MEMORY &&
                                hello->layout_version == FERRY_LAYOUT_VERSION,
        .sees_local_peer = hello->features & FERRY_FEATURE_LOCAL_PEER,
    };
    return FERRY_OK;
}

ferry_status ferry_proof_make(const ferry_party *party, bool is_server,
                              const ferry_transcript *transcript,
                              uint8_t out_proof[FERRY_PROOF_BYTES], ferry_error *error) {
    uint8_t signed_bytes[1 + sizeof *transcript] = {is_server ? 'S' : 'C'};
    memcpy(signed_bytes + 1, transcript, sizeof *transcript);
    memset(out_proof, 0, FERRY_PROOF_BYTES);
    if (party->token && !ferry_openssl_is_usable()) {
        return ferry_fail(error, FERRY_UNAVAILABLE, "the process is exiting");
    }
    if (party->token && !HMAC(EVP_sha256(), party->token, (int)strlen(party->token), signed_bytes,
                              sizeof signed_bytes, out_proof, NULL)) {
        return ferry_fail(error, FERRY_INTERNAL, "OpenSSL could not compute an HMAC-SHA256");
    }
    return FERRY_OK;
}

bool ferry_proof_is_right(const ferry_party *party, bool is_server,
                          const ferry_transcript *transcript, const uint8_t *proof) {
    uint8_t expected[FERRY_PROOF_BYTES];
    return ferry_proof_make(party, is_server, transcript, expected, NULL) == FERRY_OK &&
           CRYPTO_memcmp(expected, proof, sizeof expected) == 0;
}

ferry_endpoint ferry_rendezvous_endpoint(const uint8_t name[FERRY_SECRET_BYTES]) {
    ferry_endpoint endpoint = {.local.sun_family = AF_UNIX};
    // A leading zero byte makes the name abstract: no file, and gone with the process.
    char *end = stpcpy(endpoint.local.sun_path + 1, "ferry-");
    for (size_t index = 0; index < FERRY_SECRET_BYTES; index++) {
        end += snprintf(end, 3, "%02x", name[index]);
    }
    endpoint.size_bytes = (socklen_t)(end - (char *)&endpoint.local);
    return endpoint;
}

ferry_status ferry_handshake_send(ferry_link *link, const void *message, size_t size_bytes,
                                  ferry_error *error) {
    ptrdiff_t written =
        link->ops->write(link, &(struct iovec){(void *)message, size_bytes}, 1, error);
    if (written < 0) {
        return FERRY_UNAVAILABLE;
    }
    return (size_t)written == size_bytes
               ? FERRY_OK
               : ferry_fail(error, FERRY_UNAVAILABLE, "the peer does not read the handshake");
}

ferry_status ferry_handshake_receive(ferry_link *link, void *message, size_t size_bytes,
                                     size_t *received_bytes, ferry_error *error) {
    ferry_error cause;
    ptrdiff_t size = link->ops->read(link, (uint8_t *)message + *received_bytes,
                                     size_bytes - *received_bytes, &cause);
    if (size < 0) {
        return ferry_fail_with(error, &cause);
    }
    *received_bytes += (size_t)size;
    return FERRY_OK;
}
