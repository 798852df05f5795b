#include "net/handshake/acceptor.h"

#include "base/table.h"
#include "net/handshake/listener.h"

#include <openssl/crypto.h>

// A handshake is unproved until the client has shown the token. Past MAX_UNPROVED of those, the
// oldest is dropped if it has had ASSURED_NS, and otherwise the new one is. Dropped clients dial
// again, so if they could push out young handshakes, none of a large burst would ever finish.
enum {
    MAX_UNPROVED = 4096
};

#define ASSURED_NS (2 * FERRY_SECOND)

struct ferry_acceptor {
    const ferry_party *party;
    ferry_admitted_fn on_admitted;
    void *context;
    const ferry_other_protocol *other; // Or NULL.
    ferry_list unproved;               // Handshakes, oldest first.
    ferry_list proved;                 // These have no limit but time, as connections have none.
    ferry_table by_secret;
    ferry_hub *hub;
    ferry_listener *rendezvous; // NULL without shared memory.
    uint8_t rendezvous_name[FERRY_SECRET_BYTES];
};

// Also stands for a connection to the rendezvous that has yet to send the secret of a handshake.
typedef struct handshake {
    ferry_node node;
    ferry_acceptor *acceptor;
    ferry_timer timer;
    int64_t began_ns;

    ferry_link *link;
    bool is_encrypted;
    size_t received_bytes;
    ferry_transcript transcript;
    ferry_terms client;
    uint8_t proof[FERRY_PROOF_BYTES];
    ferry_welcome welcome; // Its secrets can be used while it has a rendezvous.
    ferry_slot slot;       // In `by_secret` while `welcome.has_rendezvous`.
    ferry_link *shared;

    int rendezvous_fd;
    ferry_watch rendezvous_watch;
} handshake;

// The table's key is the first half of a secret. The whole is then compared in constant time.
static uint64_t key_of(const uint8_t *secret) {
    uint64_t key;
    memcpy(&key, secret, sizeof key);
    return key;
}

static void retire_secret(handshake *self) {
    if (self->welcome.has_rendezvous) {
        self->welcome.has_rendezvous = false;
        ferry_table_remove(&self->acceptor->by_secret, &self->slot);
    }
}

static void end_handshake(handshake *self) {
    retire_secret(self);
    ferry_node_unlink(&self->node);
    ferry_timer_stop(&self->timer);
    ferry_watch_stop(&self->rendezvous_watch);
    ferry_close(&self->rendezvous_fd);
    ferry_link_discard(self->link);
    ferry_link_discard(self->shared);
    free(self);
}

static void on_timeout(ferry_timer *timer) {
    end_handshake(FERRY_OWNER(timer, handshake, timer));
}

static handshake *begin_handshake(ferry_acceptor *acceptor) {
    int64_t now_ns = ferry_now_ns();
    if (acceptor->unproved.count == MAX_UNPROVED) {
        handshake *oldest = FERRY_OWNER(acceptor->unproved.first, handshake, node);
        if (now_ns - oldest->began_ns < ASSURED_NS) {
            return NULL;
        }
        end_handshake(oldest);
    }
    handshake *self = malloc(sizeof *self);
    if (self) {
        *self = (handshake){.acceptor = acceptor, .began_ns = now_ns, .rendezvous_fd = -1};
        ferry_list_append(&acceptor->unproved, &self->node);
        ferry_timer_start(&self->timer, now_ns + FERRY_HANDSHAKE_TIMEOUT_NS, on_timeout);
    }
    return self;
}

// Reads more of a message. Returns false, and ends the handshake, if the client is gone.
static bool receive_part(handshake *self, void *message, size_t size_bytes) {
    ferry_error cause;
    ferry_status status =
        ferry_handshake_receive(self->link, message, size_bytes, &self->received_bytes, &cause);
    if (status == FERRY_UNAUTHENTICATED) {
        ferry_log(FERRY_LOG_INFO, "refused a client: %s", cause.message);
    }
    if (status != FERRY_OK) {
        end_handshake(self);
    }
    return status == FERRY_OK;
}

// Returns whether the message is whole, and then gets ready for the next.
static bool is_whole(handshake *self, size_t size_bytes) {
    bool has_all = self->received_bytes == size_bytes;
    self->received_bytes = has_all ? 0 : self->received_bytes;
    return has_all;
}

static bool receive(handshake *self, void *message, size_t size_bytes) {
    return receive_part(self, message, size_bytes) && is_whole(self, size_bytes);
}

static void on_choice(void *context) {
    handshake *self = context;
    uint8_t choice;
    if (!receive(self, &choice, 1)) {
        return;
    }
    ferry_link **chosen = choice == FERRY_CHOICE_SHARED_MEMORY ? &self->shared : &self->link;
    if (*chosen && ferry_handshake_send(self->link, &(uint8_t){FERRY_READY}, 1, NULL) == FERRY_OK) {
        self->acceptor->on_admitted(self->acceptor->context, *chosen, &self->client);
        *chosen = NULL;
    }
    end_handshake(self);
}

static ferry_status prepare_welcome(handshake *self) {
    ferry_acceptor *acceptor = self->acceptor;
    ferry_welcome *welcome = &self->welcome;
    ferry_node_unlink(&self->node);
    ferry_list_append(&acceptor->proved, &self->node);
    welcome->is_accepted = true;
    if (acceptor->rendezvous && self->client.offers_shared_memory &&
        ferry_random_fill(welcome->client_secret, FERRY_SECRET_BYTES, NULL) == FERRY_OK &&
        ferry_random_fill(welcome->server_secret, FERRY_SECRET_BYTES, NULL) == FERRY_OK) {
        welcome->has_rendezvous = true;
        ferry_table_insert(&acceptor->by_secret, &self->slot, key_of(welcome->client_secret));
        memcpy(welcome->rendezvous, acceptor->rendezvous_name, FERRY_SECRET_BYTES);
    }
    return ferry_proof_make(acceptor->party, true, &self->transcript, welcome->proof, NULL);
}

static void on_proof(void *context) {
    handshake *self = context;
    if (!receive(self, self->proof, sizeof self->proof)) {
        return;
    }
    self->link->on_ready = on_choice;
    bool is_right =
        ferry_proof_is_right(self->acceptor->party, false, &self->transcript, self->proof);
    if (!is_right) {
        ferry_log(FERRY_LOG_INFO, "refused a client with a wrong token");
    }
    if ((is_right && prepare_welcome(self) != FERRY_OK) ||
        ferry_handshake_send(self->link, &self->welcome, sizeof self->welcome, NULL) != FERRY_OK ||
        !is_right) {
        end_handshake(self);
    }
}

// Goes out before any refusal, so that the client can say what is wrong.
static bool send_hello(handshake *self) {
    ferry_hello *hello = &self->transcript.server;
    return ferry_hello_make(self->acceptor->party, self->link->is_local, hello, NULL) == FERRY_OK &&
           ferry_handshake_send(self->link, hello, sizeof *hello, NULL) == FERRY_OK;
}

static void on_hello(void *context);

// What came as the start of a hello begins a TLS handshake.
static void start_tls(handshake *self) {
    const ferry_tls *tls = self->acceptor->party->tls;
    if (!tls) {
        ferry_log(FERRY_LOG_INFO, "refused a client with TLS, which this server has not");
        send_hello(self);
    }
    if (!tls || ferry_tls_link_accept(tls, &self->transcript.client, self->received_bytes,
                                      &self->link, NULL) != FERRY_OK) {
        end_handshake(self);
        return;
    }
    self->is_encrypted = true;
    self->received_bytes = 0;
    on_hello(self);
}

// What came is no hello, so it goes to the other protocol if that recognizes it.
static void pass_on(handshake *self) {
    const ferry_acceptor *acceptor = self->acceptor;
    const ferry_other_protocol *other = acceptor->other;
    ferry_hello early = self->transcript.client;
    size_t early_bytes = self->received_bytes;
    ferry_link *link = NULL;
    if (other && other->recognizes((const uint8_t *)&early, early_bytes)) {
        if (acceptor->party->tls && !self->is_encrypted) {
            ferry_log(FERRY_LOG_INFO, "refused a client without TLS");
        } else {
            link = self->link;
            self->link = NULL;
        }
    }
    // First, since a method that the other protocol runs may stop the server.
    end_handshake(self);
    if (link) {
        other->open(acceptor->context, link, (const uint8_t *)&early, early_bytes);
    }
}

static void on_hello(void *context) {
    handshake *self = context;
    ferry_hello *hello = &self->transcript.client;
    if (!receive_part(self, hello, sizeof *hello)) {
        return;
    }
    if (!self->is_encrypted && hello->magic[0] == FERRY_TLS_FIRST_BYTE) {
        start_tls(self);
    } else if (!ferry_hello_may_follow(hello, self->received_bytes)) {
        pass_on(self);
    } else if (is_whole(self, sizeof *hello)) {
        self->link->on_ready = on_proof;
        bool lacks_tls = self->acceptor->party->tls && !self->is_encrypted;
        if (lacks_tls) {
            ferry_log(FERRY_LOG_INFO, "refused a client without TLS");
        }
        if (!send_hello(self) || lacks_tls ||
            ferry_hello_read(hello, &self->client, NULL) != FERRY_OK) {
            end_handshake(self);
        }
    }
}

void ferry_acceptor_add(ferry_acceptor *acceptor, int fd) {
    handshake *self = begin_handshake(acceptor);
    if (!self) {
        ferry_close(&fd);
    } else if (ferry_socket_link_create(fd, false, &self->link, NULL) != FERRY_OK) {
        end_handshake(self);
    } else {
        self->link->on_ready = on_hello;
        self->link->context = self;
    }
}

static handshake *find_by_secret(ferry_acceptor *acceptor, const uint8_t *secret) {
    for (ferry_slot *slot = ferry_table_find(&acceptor->by_secret, key_of(secret)); slot;
         slot = ferry_table_find_next(slot)) {
        handshake *found = FERRY_OWNER(slot, handshake, slot);
        if (CRYPTO_memcmp(found->welcome.client_secret, secret, FERRY_SECRET_BYTES) == 0) {
            return found;
        }
    }
    return NULL;
}

// Takes over `fd`, and hands out memory on it if it has a right secret to read.
static void offer_memory(ferry_acceptor *acceptor, int fd) {
    uint8_t secret[FERRY_SECRET_BYTES];
    handshake *owner = recv(fd, secret, sizeof secret, 0) == sizeof secret
                           ? find_by_secret(acceptor, secret)
                           : NULL;
    if (owner) {
        retire_secret(owner);
        owner->shared = ferry_shm_link_offer(fd, acceptor->hub, owner->welcome.server_secret);
    } else {
        ferry_close(&fd);
    }
}

static void on_secret(ferry_watch *watch, uint32_t events) {
    handshake *self = FERRY_OWNER(watch, handshake, rendezvous_watch);
    ferry_watch_stop(watch);
    offer_memory(self->acceptor, self->rendezvous_fd);
    self->rendezvous_fd = -1;
    end_handshake(self);
}

static void on_rendezvous(void *context, int fd) {
    // The secret is usually there already, and then the connection needs no place among the
    // unproved.
    if (recv(fd, &(uint8_t){0}, 1, MSG_PEEK) == 1) {
        offer_memory(context, fd);
        return;
    }
    handshake *self = begin_handshake(context);
    if (!self) {
        ferry_close(&fd);
        return;
    }
    self->rendezvous_fd = fd;
    if (ferry_watch_start(&self->rendezvous_watch, fd, EPOLLIN, on_secret, NULL) != FERRY_OK) {
        end_handshake(self);
    }
}

static bool open_rendezvous(ferry_acceptor *acceptor) {
    acceptor->hub = ferry_hub_create();
    if (!acceptor->hub ||
        ferry_random_fill(acceptor->rendezvous_name, FERRY_SECRET_BYTES, NULL) != FERRY_OK) {
        return false;
    }
    ferry_endpoints endpoints = {1, {ferry_rendezvous_endpoint(acceptor->rendezvous_name)}};
    return ferry_listener_create(&endpoints, "the rendezvous", on_rendezvous, acceptor,
                                 &acceptor->rendezvous, NULL) == FERRY_OK;
}

ferry_status ferry_acceptor_create(const ferry_party *party, ferry_admitted_fn on_admitted,
                                   const ferry_other_protocol *other, void *context,
                                   ferry_acceptor **out_acceptor, ferry_error *error) {
    ferry_acceptor *acceptor = malloc(sizeof *acceptor);
    if (!acceptor) {
        return ferry_fail_memory(error, "a server's handshakes");
    }
    *acceptor = (ferry_acceptor){
        .party = party, .on_admitted = on_admitted, .other = other, .context = context};
    if (!open_rendezvous(acceptor)) {
        ferry_log(FERRY_LOG_WARNING,
                  "shared memory is unavailable, so all clients will use sockets");
    }
    *out_acceptor = acceptor;
    return FERRY_OK;
}

void ferry_acceptor_destroy(ferry_acceptor *acceptor) {
    if (!acceptor) {
        return;
    }
    while (acceptor->unproved.first || acceptor->proved.first) {
        ferry_node *next = ferry_list_pop(&acceptor->unproved) ?: ferry_list_pop(&acceptor->proved);
        end_handshake(FERRY_OWNER(next, handshake, node));
    }
    ferry_table_clear(&acceptor->by_secret);
    ferry_listener_destroy(acceptor->rendezvous);
    ferry_hub_close(acceptor->hub);
    free(acceptor);
}
