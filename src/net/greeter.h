// The server's side of handshakes: from accepted sockets to links of authenticated clients.
#ifndef FERRY_NET_GREETER_H
#define FERRY_NET_GREETER_H

#include "net/handshake.h"

typedef struct ferry_greeter ferry_greeter;

// Takes over `link`.
typedef void (*ferry_greeted_fn)(void *context, ferry_link *link, const ferry_terms *client);

// The loop must be running, and `party` must outlive the greeter.
ferry_status ferry_greeter_create(const ferry_party *party, ferry_greeted_fn on_greeted,
                                  void *context, ferry_greeter **out_greeter, ferry_error *error);

// Starts a handshake on `fd`, which it takes over.
void ferry_greeter_greet(ferry_greeter *greeter, int fd);

// Drops the handshakes that are under way. Accepts NULL.
void ferry_greeter_destroy(ferry_greeter *greeter);

#endif
