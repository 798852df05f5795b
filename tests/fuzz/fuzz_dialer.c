// The client's side of the handshake. It ends exactly once and in time, takes no server that has
// not proved itself, and maps no memory that the server could take away.
#include "opening.h"

#include "net/handshake/dialer.h"
#include "net/link/memfd.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    HANGS_UP = OPENING_OWN,
    ECHOES = OPENING_OWN << 1, // As a socket does that is connected to itself.
    TALKS_EARLY = OPENING_OWN << 2,
};

// What can be wrong with an offer of memory, beside its bytes.
enum {
    IS_SMALL = 1 << 0,
    IS_UNSEALED = 1 << 1,
    IS_SHORT = 1 << 2,
    HAS_NO_FDS = 1 << 3,
};

static char folder[] = "/tmp/ferry-fuzz-XXXXXX";
static ferry_address address = {.scheme = FERRY_SCHEME_UNIX};
static uint8_t rendezvous[FERRY_SECRET_BYTES];
static int listener_fd = -1;
static int rendezvous_fd;

static int listen_on(const ferry_endpoint *endpoint) {
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    require(fd >= 0 && bind(fd, &endpoint->any, endpoint->size_bytes) == 0 && listen(fd, 4) == 0);
    return fd;
}

static void remove_socket(void) {
    unlink(address.name);
    rmdir(folder);
}

static void listen_once(void) {
    if (listener_fd >= 0) {
        return;
    }
    require(mkdtemp(folder) && atexit(remove_socket) == 0);
    snprintf(address.name, sizeof address.name, "%s/socket", folder);
    ferry_endpoints endpoints;
    require_ok(ferry_address_resolve(&address, false, &endpoints, NULL));
    listener_fd = listen_on(&endpoints.items[0]);
    require_ok(ferry_random_fill(rendezvous, sizeof rendezvous, NULL));
    ferry_endpoint endpoint = ferry_rendezvous_endpoint(rendezvous);
    rendezvous_fd = listen_on(&endpoint);
}

static void on_dialed(void *context, ferry_link *link, const ferry_terms *server,
                      const ferry_error *cause) {
    const char **transport = context;
    require(!*transport);
    *transport = link ? link->transport : "";
    if (!link) {
        require(cause->code != FERRY_OK && cause->message[0]);
        require_plain_text(cause->message);
    }
    ferry_link_discard(link);
}

// Returns whether the offer was sound.
static bool take_offer(fuzz_input *input, int fd, const ferry_welcome *welcome) {
    struct {
        uint8_t secret[FERRY_SECRET_BYTES];
        uint32_t wake_bit;
    } offer;
    take_bytes(input, &offer, sizeof offer);
    uint64_t faults = take_number(input, 1) % (2 * HAS_NO_FDS);
    int memory_fd = memfd_create("offer", MFD_ALLOW_SEALING);
    require(ftruncate(memory_fd, (off_t)FERRY_REGION_BYTES - (faults & IS_SMALL ? 1 : 0)) == 0);
    require(faults & IS_UNSEALED || fcntl(memory_fd, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    size_t size_bytes = sizeof offer - (faults & IS_SHORT ? 1 : 0);
    if (faults & HAS_NO_FDS) {
        send(fd, &offer, size_bytes, MSG_NOSIGNAL);
    } else {
        ferry_fds_send(fd, &offer, size_bytes, (int[]){memory_fd, memory_fd, memory_fd});
    }
    close(memory_fd);
    world_settle();
    return !faults && offer.wake_bit < FERRY_WAKE_BITS &&
           memcmp(offer.secret, welcome->server_secret, sizeof offer.secret) == 0;
}

// Plays the server up to its last word. Returns the best transport that it has earned, or "".
static const char *play(opening *self, fuzz_input *input, uint8_t flags) {
    ferry_transcript *transcript = &self->transcript;
    ferry_welcome welcome;
    require(opening_receive(self, &transcript->client, sizeof transcript->client));
    take_bytes(input, &transcript->server, sizeof transcript->server);
    take_bytes(input, &welcome, sizeof welcome);
    // The input must not send the client to a socket that is not ours.
    memcpy(welcome.rendezvous, rendezvous, sizeof rendezvous);
    if (flags & ECHOES) {
        transcript->server = transcript->client;
    }
    uint8_t proof[FERRY_PROOF_BYTES];
    if (!opening_send(self, &transcript->server, sizeof transcript->server) ||
        !opening_receive(self, proof, sizeof proof)) {
        return "";
    }
    require(opening_prove(self, flags & OPENING_TOKEN, false, proof));
    bool is_right = opening_prove(self, flags, true, welcome.proof) && welcome.is_accepted;
    if (!opening_send(self, &welcome, sizeof welcome)) {
        return "";
    }
    int visitor_fd = accept(rendezvous_fd, NULL, NULL);
    if (visitor_fd < 0) {
        return is_right ? "unix" : "";
    }
    require(is_right && welcome.has_rendezvous && !(flags & OPENING_NO_MEMORY));
    bool has_talked = flags & TALKS_EARLY && opening_send(self, "?", 1);
    bool is_sound = take_offer(input, visitor_fd, &welcome);
    close(visitor_fd);
    return has_talked ? "" : is_sound ? "shm" : "unix";
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size_bytes) {
    fuzz_input input = {bytes, size_bytes};
    listen_once();
    world_begin();
    opening self;
    uint8_t flags = opening_begin(&self, &input);
    const char *transport = NULL;
    ferry_lock();
    require(ferry_dialer_start(&address, &self.party, 0, on_dialed, &transport));
    ferry_unlock();
    world_settle();
    self.fd = accept(listener_fd, NULL, NULL);
    require(self.fd >= 0);

    const char *earned = play(&self, &input, flags);
    if (earned[0]) {
        require(!transport);
        uint8_t last_word = (uint8_t)take_number(&input, 1);
        earned = opening_send(&self, &last_word, 1) && last_word == FERRY_READY ? earned : "";
    }
    if (flags & HANGS_UP) {
        shutdown(self.fd, SHUT_WR);
    }
    world_pass(flags & HANGS_UP ? 0 : FERRY_HANDSHAKE_TIMEOUT_NS);
    require(transport && strcmp(transport, earned) == 0);

    close(self.fd);
    ferry_party_clear(&self.party);
    world_end();
    return 0;
}

static void save(uint8_t flags, uint8_t faults) {
    static const uint8_t offer[FERRY_SECRET_BYTES + sizeof(uint32_t)];
    ferry_welcome welcome = {.is_accepted = true, .has_rendezvous = true};
    stream seed = {0};
    put_opening(&seed, flags);
    put_hello(&seed, flags);
    stream_add(&seed, &welcome, sizeof welcome);
    if (!(flags & OPENING_NO_MEMORY)) {
        stream_add(&seed, offer, sizeof offer);
        PUT(&seed, faults);
    }
    PUT(&seed, FERRY_READY);
    seed_save(&seed);
}

void fuzz_make_seeds(void) {
    for (unsigned flags = 0; flags < OPENING_OWN; flags++) {
        save(flags, 0);
    }
    for (unsigned fault = IS_SMALL; fault <= HAS_NO_FDS; fault <<= 1) {
        save(0, fault);
    }
}
