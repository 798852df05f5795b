// One attempt to reach a server: look up, connect, shake hands, and move to shared memory if it
// can.
#ifndef FERRY_NET_HANDSHAKE_DIALER_H
#define FERRY_NET_HANDSHAKE_DIALER_H

#include "net/handshake/handshake.h"

typedef struct ferry_dialer ferry_dialer;

// Gives the receiver `link`, or NULL and the cause. The dialer is gone by then. Only
// FERRY_UNAVAILABLE and FERRY_RESOURCE_EXHAUSTED are worth another attempt.
typedef void (*ferry_dialed_fn)(void *context, ferry_link *link, const ferry_terms *server,
                                const ferry_error *cause);

// It begins no sooner than `start_ns`, and `on_dialed` runs later, from the running loop. `party`
// must outlive the dialer. NULL when memory runs out.
ferry_dialer *ferry_dialer_start(const ferry_address *address, const ferry_party *party,
                                 int64_t start_ns, ferry_dialed_fn on_dialed, void *context);

// `on_dialed` will not run. Accepts NULL.
void ferry_dialer_cancel(ferry_dialer *dialer);

#endif
