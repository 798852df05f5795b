// A link is a stream of bytes to one peer: a Unix socket, a TCP socket, TLS or shared memory.
#ifndef FERRY_NET_LINK_LINK_H
#define FERRY_NET_LINK_LINK_H

#include "base/events.h"
#include "base/lock.h"

#include <sys/uio.h>

typedef struct ferry_link ferry_link;
typedef struct ferry_region ferry_region;

// When input should wake the loop. The peer's leaving always does.
typedef enum ferry_interest {
    FERRY_INTEREST_NONE, // A thread reads the link itself, or nothing is expected.
    FERRY_INTEREST_BULK, // Nobody waits for input, but it must not pile up.
    FERRY_INTEREST_ALL,
} ferry_interest;

// Each slot is called with the lock held, and none blocks unless it says so.
typedef struct ferry_link_ops {
    // Return the bytes moved, which may be 0, or -1 once the link is broken. A write starts with
    // the first byte that the one before did not move.
    ptrdiff_t (*read)(ferry_link *link, void *bytes, size_t capacity, ferry_error *error);
    ptrdiff_t (*write)(ferry_link *link, const struct iovec *parts, size_t count,
                       ferry_error *error);
    // Says when to call `on_ready`: for input, and for room if `wants_room`. Returns true if there
    // is such work already and no call will come for it. Call it again after each `on_ready`.
    bool (*watch)(ferry_link *link, ferry_interest interest, bool wants_room);
    // On a client's link: lets go of the lock until input may have come. One thread at a time.
    void (*sleep)(ferry_link *link, int64_t deadline_ns);
    void (*interrupt)(ferry_link *link); // Ends a `sleep` that has begun.
    // Lets go of the lock until `write` may take more. NULL if only a read by the peer makes room.
    void (*wait_for_room)(ferry_link *link, int64_t deadline_ns);
    // The peer reads the end of the stream after what was written.
    void (*finish)(ferry_link *link);
    void (*close)(ferry_link *link);      // Ends calls of `on_ready`. Once.
    void (*destroy)(ferry_link *link);    // After close, and after every sleeper has returned.
    bool (*has_unsent)(ferry_link *link); // See `ferry_link_has_unsent`. May be NULL.
} ferry_link_ops;

struct ferry_link {
    const ferry_link_ops *ops;
    const char *transport;
    bool is_local;        // The peer is on this host, so its socket shows whether it lives.
    ferry_region *region; // Where large messages can be lent instead of streamed, or NULL.
    void (*on_ready)(void *context);
    void *context;
};

// Takes over `fd`, a connected non-blocking socket, on failure too. It starts with
// FERRY_INTEREST_ALL; set `on_ready` before the lock is let go.
ferry_status ferry_socket_link_create(int fd, bool is_client, ferry_link **out_link,
                                      ferry_error *error);

// Whether some of what was written still waits for the network. A close may lose that: the kernel
// answers the peer's next bytes with a reset, and drops the rest.
static inline bool ferry_link_has_unsent(ferry_link *link) {
    return link->ops->has_unsent && link->ops->has_unsent(link);
}

// Closes and destroys a link that no thread sleeps on. Accepts NULL.
static inline void ferry_link_discard(ferry_link *link) {
    if (link) {
        link->ops->close(link);
        link->ops->destroy(link);
    }
}

#endif
