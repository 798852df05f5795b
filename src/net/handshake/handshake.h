// The messages that open a connection, and the checks on them. docs/wire.md has the sequence.
#ifndef FERRY_NET_HANDSHAKE_HANDSHAKE_H
#define FERRY_NET_HANDSHAKE_HANDSHAKE_H

#include "net/address.h"
#include "net/link/shm_link.h"
#include "net/link/tls.h"

#define FERRY_WIRE_VERSION 2
#define FERRY_HANDSHAKE_TIMEOUT_NS (10 * FERRY_SECOND)
#define FERRY_PROOF_BYTES 32

// What one side tells the other of itself.
typedef struct ferry_terms {
    uint64_t max_message_bytes;
    int64_t peer_timeout_ns;
    uint64_t incarnation; // A server's: random, so that a client can tell a restart.
    bool offers_shared_memory;
    bool sees_local_peer; // It takes the other side to be on its host, and needs no pings.
} ferry_terms;

// One side of a handshake.
typedef struct ferry_party {
    ferry_terms terms;
    char *token;    // Or NULL.
    ferry_tls *tls; // Or NULL.
} ferry_party;

// Fills in the defaults that the public options name. Needs no lock.
ferry_status ferry_party_init(ferry_party *party, const char *token, uint64_t max_message_bytes,
                              int64_t peer_timeout_ns, ferry_error *error);
void ferry_party_clear(ferry_party *party);

enum {
    FERRY_FEATURE_TOKEN = 1 << 0,
    FERRY_FEATURE_SHARED_MEMORY = 1 << 1,
    FERRY_FEATURE_LOCAL_PEER = 1 << 2,
    FERRY_FEATURE_TLS = 1 << 3,
};

typedef struct ferry_hello {
    uint8_t magic[8];
    uint16_t min_version;
    uint16_t max_version;
    uint16_t layout_version;
    uint16_t features;
    uint64_t max_message_bytes;
    int64_t peer_timeout_ns;
    uint64_t incarnation;
    uint8_t nonce[24];
} ferry_hello;

// What the proofs sign.
typedef struct ferry_transcript {
    ferry_hello client;
    ferry_hello server;
} ferry_transcript;

typedef struct ferry_welcome {
    uint8_t is_accepted;
    uint8_t has_rendezvous;
    uint8_t reserved[6];
    uint8_t proof[FERRY_PROOF_BYTES];
    uint8_t rendezvous[FERRY_SECRET_BYTES]; // Names the abstract socket that hands out memory.
    uint8_t client_secret[FERRY_SECRET_BYTES];
    uint8_t server_secret[FERRY_SECRET_BYTES];
} ferry_welcome;

// The client's last message, one byte.
enum {
    FERRY_CHOICE_SOCKET,
    FERRY_CHOICE_SHARED_MEMORY
};

// The server's last message, one byte. Until it has said this it may drop the handshake, so the
// client sends no call before.
#define FERRY_READY 1

ferry_status ferry_hello_make(const ferry_party *party, bool sees_local_peer,
                              ferry_hello *out_hello, ferry_error *error);

// Whether the first `size_bytes` of a hello could be ours.
bool ferry_hello_may_follow(const ferry_hello *hello, size_t size_bytes);

// FERRY_FAILED_PRECONDITION if the two sides have no version in common.
ferry_status ferry_hello_read(const ferry_hello *hello, ferry_terms *out_terms, ferry_error *error);

// An HMAC of the role and the transcript, or zeros for a party without a token.
ferry_status ferry_proof_make(const ferry_party *party, bool is_server,
                              const ferry_transcript *transcript,
                              uint8_t out_proof[FERRY_PROOF_BYTES], ferry_error *error);
bool ferry_proof_is_right(const ferry_party *party, bool is_server,
                          const ferry_transcript *transcript, const uint8_t *proof);

ferry_endpoint ferry_rendezvous_endpoint(const uint8_t name[FERRY_SECRET_BYTES]);

// Writes a whole message. They are so small that a working link always takes them.
ferry_status ferry_handshake_send(ferry_link *link, const void *message, size_t size_bytes,
                                  ferry_error *error);

// Reads more of a message, and never past it. It is whole once `*received_bytes` is `size_bytes`.
ferry_status ferry_handshake_receive(ferry_link *link, void *message, size_t size_bytes,
                                     size_t *received_bytes, ferry_error *error);

#endif
