#include "net/handshake/dialer.h"

#include "base/table.h"
#include "net/resolver.h"

#include <errno.h>

// Handshakes that run side by side end together, and thousands with TLS would all run out of time.
// So a process has only MAX_HANDSHAKES with one server at once.
enum {
    MAX_HANDSHAKES = 128
};

typedef struct destination {
    ferry_slot slot;   // Its key is a hash of the address.
    ferry_list active; // Dialers.
    ferry_list waiting;
} destination;

static ferry_table destinations;

struct ferry_dialer {
    ferry_address address;
    const ferry_party *party;
    ferry_dialed_fn on_dialed;
    void *context;
    ferry_resolution resolution;
    destination *destination; // Once the address is resolved.
    ferry_node in_destination;
    ferry_timer timer;
    ferry_error cause;

    ferry_endpoints endpoints;
    size_t next_endpoint;
    int fd; // While it connects, and later the rendezvous socket.
    ferry_watch watch;
    ferry_link *link;
    ferry_link *shared; // From the choice of shared memory to the server's last message.

    size_t received_bytes;
    ferry_transcript transcript;
    ferry_terms server;
    ferry_welcome welcome;
};

static void try_next_endpoint(ferry_dialer *dialer);

static void on_turn(ferry_timer *timer) {
    try_next_endpoint(FERRY_OWNER(timer, ferry_dialer, timer));
}

// The next starts from a timer, since dials that fail at once would otherwise nest without bound.
static void end_turn(ferry_dialer *dialer) {
    destination *to = dialer->destination;
    ferry_node_unlink(&dialer->in_destination);
    if (to && to->waiting.first && to->active.count < MAX_HANDSHAKES) {
        ferry_node *next = ferry_list_pop(&to->waiting);
        ferry_list_append(&to->active, next);
        ferry_timer_start(&FERRY_OWNER(next, ferry_dialer, in_destination)->timer, 0, on_turn);
    } else if (to && !to->active.first) {
        ferry_table_remove(&destinations, &to->slot);
        free(to);
    }
    if (destinations.count == 0) {
        ferry_table_clear(&destinations);
    }
}

static void hang_up(ferry_dialer *dialer) {
    ferry_timer_stop(&dialer->timer);
    ferry_watch_stop(&dialer->watch);
    ferry_close(&dialer->fd);
    ferry_link_discard(dialer->link);
    dialer->link = NULL;
    ferry_link_discard(dialer->shared);
    dialer->shared = NULL;
    dialer->received_bytes = 0;
}

void ferry_dialer_cancel(ferry_dialer *dialer) {
    if (dialer) {
        hang_up(dialer);
        ferry_resolution_cancel(&dialer->resolution);
        end_turn(dialer);
        free(dialer);
    }
}

static void finish(ferry_dialer *dialer, ferry_link *link) {
    hang_up(dialer);
    end_turn(dialer);
    ferry_dialer done = *dialer;
    free(dialer);
    done.on_dialed(done.context, link, &done.server, &done.cause);
}

// Goes on after a step, whose failure is in `cause`.
static void check(ferry_dialer *dialer, ferry_status status) {
    if (status == FERRY_UNAVAILABLE) {
        try_next_endpoint(dialer);
    } else if (status != FERRY_OK) {
        finish(dialer, NULL);
    }
}

static void on_stray_input(void *context) {
    ferry_dialer *dialer = context;
    check(dialer,
          ferry_fail(&dialer->cause, FERRY_UNAVAILABLE, "the server broke off the handshake"));
}

static void on_last_message(void *context) {
    ferry_dialer *dialer = context;
    uint8_t answer;
    ferry_status status =
        ferry_handshake_receive(dialer->link, &answer, 1, &dialer->received_bytes, &dialer->cause);
    if (status != FERRY_OK || dialer->received_bytes == 0) {
        check(dialer, status);
    } else if (answer != FERRY_READY) {
        on_stray_input(dialer);
    } else {
        ferry_link **chosen = dialer->shared ? &dialer->shared : &dialer->link;
        ferry_link *link = *chosen;
        *chosen = NULL;
        finish(dialer, link);
    }
}

static void choose(ferry_dialer *dialer, ferry_link *shared) {
    uint8_t choice = shared ? FERRY_CHOICE_SHARED_MEMORY : FERRY_CHOICE_SOCKET;
    dialer->shared = shared;
    dialer->received_bytes = 0;
    dialer->link->on_ready = on_last_message;
    check(dialer, ferry_handshake_send(dialer->link, &choice, 1, &dialer->cause));
}

static void on_offer(ferry_watch *watch, uint32_t events) {
    ferry_dialer *dialer = FERRY_OWNER(watch, ferry_dialer, watch);
    ferry_watch_stop(watch);
    int fd = dialer->fd;
    dialer->fd = -1;
    choose(dialer, ferry_shm_link_accept(fd, dialer->welcome.server_secret));
}

// Only a client in the server's network namespace can reach the rendezvous.
static bool ask_for_memory(ferry_dialer *dialer) {
    ferry_endpoint endpoint = ferry_rendezvous_endpoint(dialer->welcome.rendezvous);
    dialer->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    return dialer->fd >= 0 && connect(dialer->fd, &endpoint.any, endpoint.size_bytes) == 0 &&
           send(dialer->fd, dialer->welcome.client_secret, FERRY_SECRET_BYTES, MSG_NOSIGNAL) ==
               FERRY_SECRET_BYTES &&
           ferry_watch_start(&dialer->watch, dialer->fd, EPOLLIN, on_offer, NULL) == FERRY_OK;
}

static void on_welcome(void *context) {
    ferry_dialer *dialer = context;
    ferry_welcome *welcome = &dialer->welcome;
    ferry_status status = ferry_handshake_receive(dialer->link, welcome, sizeof *welcome,
                                                  &dialer->received_bytes, &dialer->cause);
    if (status != FERRY_OK || dialer->received_bytes < sizeof *welcome) {
        check(dialer, status);
    } else if (!welcome->is_accepted) {
        check(dialer, ferry_fail(&dialer->cause, FERRY_UNAUTHENTICATED,
                                 "the server refused this client's token"));
    } else if (!ferry_proof_is_right(dialer->party, true, &dialer->transcript, welcome->proof)) {
        check(dialer, ferry_fail(&dialer->cause, FERRY_UNAUTHENTICATED,
                                 "the server could not prove that it has the token"));
    } else if (welcome->has_rendezvous && dialer->party->terms.offers_shared_memory &&
               ask_for_memory(dialer)) {
        dialer->link->on_ready = on_stray_input;
    } else {
        choose(dialer, NULL);
    }
}

static ferry_status answer_hello(ferry_dialer *dialer, ferry_error *error) {
    const ferry_hello *hello = &dialer->transcript.server;
    if (memcmp(hello, &dialer->transcript.client, sizeof *hello) == 0) {
        // TCP connects a socket to itself when it is dealt the very port that it dials.
        return ferry_fail(error, FERRY_UNAVAILABLE, "nothing listens there");
    }
    FERRY_TRY(ferry_hello_read(hello, &dialer->server, error));
    if (hello->features & FERRY_FEATURE_TLS && !dialer->party->tls) {
        return ferry_fail(error, FERRY_UNAUTHENTICATED, "the server needs TLS; pass %s",
                          ferry_option("tls="));
    }
    if (!(hello->features & FERRY_FEATURE_TOKEN) != !dialer->party->token) {
        return ferry_fail(error, FERRY_UNAUTHENTICATED,
                          dialer->party->token
                              ? "this client has a token (from %s or FERRY_TOKEN), but the "
                                "server has none to prove itself with"
                              : "the server needs a token; pass %s or set FERRY_TOKEN",
                          ferry_option("token="));
    }
    uint8_t proof[FERRY_PROOF_BYTES];
    ferry_status status = ferry_proof_make(dialer->party, false, &dialer->transcript, proof, error);
    dialer->received_bytes = 0;
    dialer->link->on_ready = on_welcome;
    return status == FERRY_OK ? ferry_handshake_send(dialer->link, proof, sizeof proof, error)
                              : status;
}

static void on_hello(void *context) {
    ferry_dialer *dialer = context;
    ferry_hello *hello = &dialer->transcript.server;
    ferry_status status = ferry_handshake_receive(dialer->link, hello, sizeof *hello,
                                                  &dialer->received_bytes, &dialer->cause);
    if (!ferry_hello_may_follow(hello, dialer->received_bytes)) {
        status = ferry_fail(&dialer->cause, FERRY_FAILED_PRECONDITION,
                            "what listens there is not a tensorferry server");
    } else if (status == FERRY_OK && dialer->received_bytes == sizeof *hello) {
        status = answer_hello(dialer, &dialer->cause);
    }
    check(dialer, status);
}

static ferry_status say_hello(ferry_dialer *dialer, ferry_error *error) {
    ferry_hello *hello = &dialer->transcript.client;
    dialer->link->on_ready = on_hello;
    ferry_status status = ferry_hello_make(dialer->party, dialer->link->is_local, hello, error);
    return status == FERRY_OK ? ferry_handshake_send(dialer->link, hello, sizeof *hello, error)
                              : status;
}

static ferry_status continue_tls(ferry_dialer *dialer, ferry_error *error) {
    bool is_done;
    ferry_status status = ferry_tls_link_shake(dialer->link, &is_done, error);
    return status == FERRY_OK && is_done ? say_hello(dialer, error) : status;
}

static void on_tls(void *context) {
    ferry_dialer *dialer = context;
    check(dialer, continue_tls(dialer, &dialer->cause));
}

static ferry_status open_link(ferry_dialer *dialer, ferry_error *error) {
    int failure = 0;
    getsockopt(dialer->fd, SOL_SOCKET, SO_ERROR, &failure, &(socklen_t){sizeof failure});
    if (failure) {
        errno = failure;
        return ferry_fail_errno(error, "cannot connect");
    }
    int fd = dialer->fd;
    dialer->fd = -1;
    FERRY_TRY(ferry_socket_link_create(fd, true, &dialer->link, error));
    dialer->link->context = dialer;
    if (!dialer->party->tls) {
        return say_hello(dialer, error);
    }
    const char *host =
        dialer->address.scheme == FERRY_SCHEME_TCP ? dialer->address.name : "localhost";
    dialer->link->on_ready = on_tls;
    ferry_status status = ferry_tls_link_connect(dialer->party->tls, host, &dialer->link, error);
    return status == FERRY_OK ? continue_tls(dialer, error) : status;
}

static void on_connected(ferry_watch *watch, uint32_t events) {
    ferry_dialer *dialer = FERRY_OWNER(watch, ferry_dialer, watch);
    ferry_watch_stop(watch);
    check(dialer, open_link(dialer, &dialer->cause));
}

static void on_timeout(ferry_timer *timer) {
    ferry_dialer *dialer = FERRY_OWNER(timer, ferry_dialer, timer);
    check(dialer, ferry_fail(&dialer->cause, FERRY_UNAVAILABLE, "no answer within %d s",
                             (int)(FERRY_HANDSHAKE_TIMEOUT_NS / FERRY_SECOND)));
}

static void try_next_endpoint(ferry_dialer *dialer) {
    hang_up(dialer);
    if (dialer->next_endpoint == dialer->endpoints.count) {
        finish(dialer, NULL);
        return;
    }
    const ferry_endpoint *endpoint = &dialer->endpoints.items[dialer->next_endpoint++];
    dialer->fd = socket(endpoint->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    // With SO_REUSEADDR, the port that this socket is dealt stays free for a server to listen on.
    if (dialer->fd < 0 ||
        setsockopt(dialer->fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) ||
        (connect(dialer->fd, &endpoint->any, endpoint->size_bytes) && errno != EINPROGRESS)) {
        check(dialer, ferry_fail_errno(&dialer->cause, "cannot connect"));
        return;
    }
    ferry_timer_start(&dialer->timer, ferry_deadline_after(FERRY_HANDSHAKE_TIMEOUT_NS), on_timeout);
    check(dialer,
          ferry_watch_start(&dialer->watch, dialer->fd, EPOLLOUT, on_connected, &dialer->cause));
}

// NULL when memory runs out.
static destination *destination_of(const ferry_address *address) {
    uint64_t hash = ferry_hash_bytes(address->port, address->name, strlen(address->name));
    ferry_slot *slot = ferry_table_find(&destinations, hash);
    if (slot) {
        return FERRY_OWNER(slot, destination, slot);
    }
    destination *made = calloc(1, sizeof *made);
    if (made) {
        ferry_table_insert(&destinations, &made->slot, hash);
    }
    return made;
}

static void take_turn(ferry_dialer *dialer) {
    destination *to = dialer->destination = destination_of(&dialer->address);
    if (!to) {
        check(dialer, ferry_fail_memory(&dialer->cause, "a connection"));
    } else if (to->active.count == MAX_HANDSHAKES) {
        ferry_list_append(&to->waiting, &dialer->in_destination);
    } else {
        ferry_list_append(&to->active, &dialer->in_destination);
        try_next_endpoint(dialer);
    }
}

static void on_resolved(ferry_resolution *resolution, const ferry_address *address,
                        const ferry_endpoints *endpoints, const ferry_error *cause) {
    ferry_dialer *dialer = FERRY_OWNER(resolution, ferry_dialer, resolution);
    dialer->address = *address;
    dialer->endpoints = *endpoints;
    dialer->cause = *cause;
    take_turn(dialer);
}

static void on_start(ferry_timer *timer) {
    ferry_dialer *dialer = FERRY_OWNER(timer, ferry_dialer, timer);
    bool is_resolved =
        dialer->address.scheme != FERRY_SCHEME_FILE &&
        ferry_address_resolve(&dialer->address, false, &dialer->endpoints, NULL) == FERRY_OK;
    if (is_resolved || ferry_resolution_start(&dialer->resolution, &dialer->address, on_resolved,
                                              &dialer->cause) != FERRY_OK) {
        take_turn(dialer);
    }
}

ferry_dialer *ferry_dialer_start(const ferry_address *address, const ferry_party *party,
                                 int64_t start_ns, ferry_dialed_fn on_dialed, void *context) {
    ferry_dialer *dialer = malloc(sizeof *dialer);
    if (dialer) {
        *dialer = (ferry_dialer){.address = *address,
                                 .party = party,
                                 .on_dialed = on_dialed,
                                 .context = context,
                                 .fd = -1};
        ferry_timer_start(&dialer->timer, start_ns, on_start);
    }
    return dialer;
}
