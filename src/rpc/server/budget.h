// Back-pressure: how much each client may send, under one budget for the whole server.
//
// A client may hold up to half of what is free. So one alone gets a third of the budget, many share
// it, and there is always room for a newcomer.
#ifndef FERRY_RPC_SERVER_BUDGET_H
#define FERRY_RPC_SERVER_BUDGET_H

#include "call/peer.h"
#include "net/frame.h"

// Room that other clients free brings no event, so a client that is short of it looks this often.
#define FERRY_REVIEW_PERIOD_NS (5 * FERRY_MILLISECOND)

typedef struct ferry_amount {
    uint64_t calls;
    uint64_t bytes;
} ferry_amount;

// Zeroed memory is a new budget, once `max_bytes` is set.
typedef struct ferry_budget {
    uint64_t max_bytes;
    ferry_amount used;
} ferry_budget;

// What one client may hold just now.
ferry_amount ferry_budget_share(const ferry_budget *budget);

// Whether a client with that share, and so many bytes of replies to read, is congested.
bool ferry_budget_is_congested(ferry_amount allowed, const ferry_peer *peer, uint64_t unread_bytes);

// Fails if a reply would pile onto a whole budget's worth that its client has not read.
ferry_status ferry_budget_check_reply(const ferry_budget *budget, uint64_t unread_bytes,
                                      ferry_error *error);

#endif
