// The server's side of the handshake. Nobody gets in without the right proof, and nobody gets
// memory without the right secret, or twice.
#include "opening.h"
#include "rig.h"

#include "net/handshake/acceptor.h"
#include "net/link/memfd.h"

#include <unistd.h>

enum {
    VISITS = OPENING_OWN,
    VISITS_TWICE = OPENING_OWN << 1,
    HANGS_UP = OPENING_OWN << 2,
    TIMES_OUT = OPENING_OWN << 3,
    NEEDS_TLS = OPENING_OWN << 4, // Which no input can speak.
};

static void on_admitted(void *context, ferry_link *link, const ferry_terms *client) {
    const char **transport = context;
    require(!*transport && client->peer_timeout_ns >= 0);
    *transport = link->transport;
    ferry_link_discard(link);
}

// Shows the rendezvous a secret. Returns whether it handed out memory.
static bool visit(const ferry_welcome *welcome, const uint8_t *secret, size_t size_bytes) {
    ferry_endpoint endpoint = ferry_rendezvous_endpoint(welcome->rendezvous);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    require(fd >= 0 && connect(fd, &endpoint.any, endpoint.size_bytes) == 0);
    require(send(fd, secret, size_bytes, MSG_NOSIGNAL) == (ssize_t)size_bytes);
    world_settle();
    uint8_t offer[FERRY_SECRET_BYTES + 4];
    int fds[FERRY_PASSED_FDS];
    bool has_memory = ferry_fds_receive(fd, offer, sizeof offer, fds);
    require(!has_memory || memcmp(offer, welcome->server_secret, FERRY_SECRET_BYTES) == 0);
    for (size_t index = 0; index < LENGTH(fds); index++) {
        ferry_close(&fds[index]);
    }
    close(fd);
    return has_memory;
}

static bool take_visits(fuzz_input *input, uint8_t flags, const ferry_welcome *welcome) {
    uint8_t secret[FERRY_SECRET_BYTES];
    take_bytes(input, secret, sizeof secret);
    size_t size_bytes = sizeof secret - take_number(input, 1) % sizeof secret;
    if (!(flags & VISITS) || !welcome->has_rendezvous) {
        return false;
    }
    for (size_t index = 0; index < sizeof secret; index++) {
        secret[index] ^= welcome->client_secret[index];
    }
    bool is_right =
        size_bytes == sizeof secret && memcmp(secret, welcome->client_secret, sizeof secret) == 0;
    require(visit(welcome, secret, size_bytes) == is_right);
    require(!(flags & VISITS_TWICE) || !visit(welcome, secret, size_bytes));
    return is_right;
}

// Plays the client. Returns the transport that it has earned, or NULL.
static const char *play(opening *self, fuzz_input *input, uint8_t flags) {
    ferry_transcript *transcript = &self->transcript;
    uint8_t proof[FERRY_PROOF_BYTES];
    take_bytes(input, &transcript->client, sizeof transcript->client);
    take_bytes(input, proof, sizeof proof);
    if (!opening_send(self, &transcript->client, sizeof transcript->client) ||
        !opening_receive(self, &transcript->server, sizeof transcript->server)) {
        return NULL;
    }
    bool is_right = opening_prove(self, flags, false, proof);
    ferry_welcome welcome;
    if (!opening_send(self, proof, sizeof proof) ||
        !opening_receive(self, &welcome, sizeof welcome)) {
        return NULL;
    }
    require(is_right ? welcome.is_accepted &&
                           opening_prove(self, flags & OPENING_TOKEN, true, welcome.proof)
                     : memcmp(&welcome, &(ferry_welcome){0}, sizeof welcome) == 0);
    bool has_memory = take_visits(input, flags, &welcome);
    uint8_t choice = (uint8_t)take_number(input, 1);
    if (!opening_send(self, &choice, 1) || !is_right) {
        return NULL;
    }
    const char *earned = choice != FERRY_CHOICE_SHARED_MEMORY ? "unix" : has_memory ? "shm" : NULL;
    uint8_t last_word = 0;
    opening_receive(self, &last_word, 1);
    require(last_word == (earned ? FERRY_READY : 0));
    return earned;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    fuzz_input input = {bytes, size_bytes};
    world_begin();
    opening self;
    uint8_t flags = opening_begin(&self, &input);
    int fds[2];
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
    self.fd = fds[0];
    static ferry_tls *tls;
    require(tls || ferry_tls_create(&rig_server_tls, true, &tls, NULL) == FERRY_OK);
    self.party.tls = flags & NEEDS_TLS ? tls : NULL;
    const char *transport = NULL;
    ferry_acceptor *acceptor;
    ferry_lock();
    require_ok(ferry_acceptor_create(&self.party, on_admitted, NULL, &transport, &acceptor, NULL));
    ferry_acceptor_add(acceptor, fds[1]);
    ferry_unlock();

    const char *earned = play(&self, &input, flags);
    if (flags & HANGS_UP) {
        shutdown(self.fd, SHUT_WR);
    }
    world_pass(flags & TIMES_OUT ? FERRY_HANDSHAKE_TIMEOUT_NS : 0);
    require(strcmp(transport ?: "", earned ?: "") == 0 && !(transport && flags & NEEDS_TLS));
    require(!(flags & (HANGS_UP | TIMES_OUT)) || send(self.fd, "", 0, MSG_NOSIGNAL) < 0);

    ferry_lock();
    ferry_acceptor_destroy(acceptor);
    ferry_unlock();
    close(self.fd);
    self.party.tls = NULL;
    ferry_party_clear(&self.party);
    world_end();
    return 0;
}

void fuzz_make_seeds(void) {
    static const uint8_t zeros[FERRY_PROOF_BYTES + FERRY_SECRET_BYTES + 1];
    for (unsigned flags = 0; flags < 2 * VISITS; flags++) {
        stream seed = {0};
        put_opening(&seed, flags);
        put_hello(&seed, flags);
        stream_add(&seed, zeros, sizeof zeros);
        PUT(&seed, flags & VISITS ? FERRY_CHOICE_SHARED_MEMORY : FERRY_CHOICE_SOCKET);
        seed_save(&seed);
    }
}
