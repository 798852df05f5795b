#include "opening.h"

#include <openssl/evp.h>
#include <openssl/hmac.h>

static const char token[] = "a token";

static void init_party(ferry_party *party, uint8_t flags) {
    require_ok(ferry_party_init(party, flags & OPENING_TOKEN ? token : "", 0, 0, NULL));
}

uint8_t opening_begin(opening *self, fuzz_input *input) {
    uint8_t flags = (uint8_t)take_number(input, 1);
    *self = (opening){.fd = -1, .piece_bytes = take_number(input, 1) + 4};
    self->left_bytes = take_number(input, 1);
    init_party(&self->party, flags);
    self->party.terms.offers_shared_memory = !(flags & OPENING_NO_MEMORY);
    return flags;
}

void put_opening(stream *seed, uint8_t flags) {
    PUT(seed, flags, 40, UINT8_MAX);
}

bool opening_send(opening *self, const void *bytes, size_t size_bytes) {
    size_t allowed_bytes = FERRY_MIN(size_bytes, self->left_bytes);
    self->left_bytes -= allowed_bytes;
    for (size_t offset = 0; offset < allowed_bytes; offset += self->piece_bytes) {
        send(self->fd, (const uint8_t *)bytes + offset,
             FERRY_MIN(self->piece_bytes, allowed_bytes - offset), MSG_NOSIGNAL);
        world_settle();
    }
    return allowed_bytes == size_bytes;
}

bool opening_receive(opening *self, void *bytes, size_t size_bytes) {
    return recv(self->fd, bytes, size_bytes, MSG_DONTWAIT) == (ssize_t)size_bytes;
}

// From docs/wire.md, so that a fault in the library's own proofs cannot hide itself.
bool opening_prove(opening *self, uint8_t flags, bool is_server, uint8_t *proof) {
    uint8_t right[FERRY_PROOF_BYTES] = {0};
    uint8_t signed_bytes[1 + sizeof self->transcript] = {is_server ? 'S' : 'C'};
    memcpy(signed_bytes + 1, &self->transcript, sizeof self->transcript);
    if (flags & OPENING_TOKEN) {
        require(HMAC(EVP_sha256(), token, (int)strlen(token), signed_bytes, sizeof signed_bytes,
                     right, NULL));
    }
    for (size_t index = 0; flags & OPENING_RIGHT_PROOF && index < sizeof right; index++) {
        proof[index] ^= right[index];
    }
    return memcmp(proof, right, sizeof right) == 0;
}

void put_hello(stream *seed, uint8_t flags) {
    ferry_party party;
    ferry_hello hello;
    init_party(&party, flags);
    require_ok(ferry_hello_make(&party, true, &hello, NULL));
    memset(hello.nonce, 1, sizeof hello.nonce);
    stream_add(seed, &hello, sizeof hello);
    ferry_party_clear(&party);
}
