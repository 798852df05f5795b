// Drives one link for a protocol, ours or HTTP/2: it reads in turns, watches for silence, and
// closes. The protocol embeds the driver, parses the input, and writes from an outbox.
//
// Any callback may close the connection, so whoever goes on after one holds a reference. The link
// stays valid until the last reference goes, but its `on_ready` and the timers end with the close.
//
// Reading never pauses, since that would hold back pings and cancels too. A protocol slows its peer
// with credit or windows.
#ifndef FERRY_NET_DRIVER_H
#define FERRY_NET_DRIVER_H

#include "net/link/link.h"

// A connection with more than this to read or to write lets the others have a turn.
#define FERRY_TURN_BYTES FERRY_MIB
#define FERRY_SCRATCH_BYTES (64 * FERRY_KIB)

typedef struct ferry_driver ferry_driver;

// Each slot but `destroy` runs with the lock pinned.
typedef struct ferry_driver_ops {
    // Where the next `*capacity` bytes of input belong, so that they need no copy. For NULL they go
    // to scratch memory, and `*capacity`, which starts at its size, must not have grown.
    uint8_t *(*target)(ferry_driver *driver, size_t *capacity);
    // Takes input, which is not valid afterwards. Returns whether to read more in this turn.
    bool (*feed)(ferry_driver *driver, const uint8_t *bytes, size_t size_bytes) FERRY_PINNED;
    // Reads, and defers `service`. It is the link's callback, and its argument is the driver.
    void (*on_ready)(void *driver) FERRY_PINNED;
    // Writes, and sets the link's watch. It is deferred, so that many replies leave in one write.
    void (*service)(ferry_task *task);
    void (*on_beat)(ferry_driver *driver); // The time to send a ping, if one is due.
    void (*on_close)(ferry_driver *driver, const ferry_error *cause) FERRY_PINNED; // Once.
    void (*destroy)(ferry_driver *driver);
} ferry_driver_ops;

struct ferry_driver {
    const ferry_driver_ops *ops;
    size_t references;
    ferry_link *link;
    bool is_closed;
    ferry_task service;
    ferry_timer retry_timer;
    ferry_timer heartbeat;
    int64_t beat_ns;
    int64_t silence_ns;
    int64_t max_silence_ns;
};

// Takes over `link`, and defers the first `service`. The caller has the one reference.
void ferry_driver_init(ferry_driver *driver, const ferry_driver_ops *ops, ferry_link *link);
void ferry_driver_release(ferry_driver *driver);

// May be repeated. `cause` is for `on_close` alone.
void ferry_driver_close(ferry_driver *driver, const ferry_error *cause);

// Calls `on_ready` at `time_ns`, for work that no event will announce.
void ferry_driver_retry_at(ferry_driver *driver, int64_t time_ns);

// Beats several times in `timeout_ns`, and closes the connection once no byte has come for that
// long. Set `max_silence_ns` afterwards for another limit.
void ferry_driver_start_heartbeat(ferry_driver *driver, int64_t timeout_ns);

// What every connection reads into, for `ferry_driver_read` alone.
extern uint8_t ferry_scratch[FERRY_SCRATCH_BYTES];
extern bool ferry_scratch_is_in_use;

// Reads for one turn. Returns whether input or the end of the stream came.
// It does nothing inside any connection's `feed`, which still uses the scratch memory.
// `ops` is the driver's own table. Passing the constant lets the compiler call its slots directly.
FERRY_PINNED __attribute__((always_inline)) static inline bool
ferry_driver_read(ferry_driver *driver, const ferry_driver_ops *ops) {
    if (ferry_scratch_is_in_use) {
        return false;
    }
    ferry_scratch_is_in_use = true;
    bool had_input = false;
    for (size_t total_bytes = 0; !driver->is_closed && total_bytes < FERRY_TURN_BYTES;) {
        size_t capacity = FERRY_SCRATCH_BYTES;
        uint8_t *target = ops->target(driver, &capacity) ?: ferry_scratch;
        ferry_error error;
        ptrdiff_t size = driver->link->ops->read(driver->link, target, capacity, &error);
        if (size == 0) {
            break;
        }
        had_input = true;
        if (size < 0) {
            ferry_driver_close(driver, &error);
            break;
        }
        driver->silence_ns = 0;
        if (!ops->feed(driver, target, (size_t)size) || (size_t)size < capacity) {
            break;
        }
        total_bytes += (size_t)size;
    }
    ferry_scratch_is_in_use = false;
    return had_input;
}

#endif
