// Back-pressure: how much each client may send, under one budget for the whole server.
//
// A client may hold up to half of what is free. So one alone gets a third of the budget, many share
// it, and there is always room for a newcomer.
#ifndef FERRY_RPC_SERVER_CREDIT_H
#define FERRY_RPC_SERVER_CREDIT_H

#include "call/peer.h"
#include "net/connection.h"

typedef struct ferry_amount {
    uint64_t calls;
    uint64_t bytes;
} ferry_amount;

// Zeroed memory is a new budget, once `max_bytes` is set.
typedef struct ferry_budget {
    uint64_t max_bytes;
    ferry_amount used;
    // Accounts that are short of credit or have unread replies. What frees them raises no event.
    ferry_list watched;
    ferry_timer review_timer;
} ferry_budget;

// What one client may hold just now.
ferry_amount ferry_budget_share(const ferry_budget *budget);

// Whether a client with that share, and so many bytes of replies to read, is congested.
bool ferry_budget_is_congested(ferry_amount allowed, const ferry_peer *peer, uint64_t unread_bytes);

// Fails if a reply would pile onto a whole budget's worth that its client has not read.
ferry_status ferry_budget_check_reply(const ferry_budget *budget, uint64_t unread_bytes,
                                      ferry_error *error);

typedef struct ferry_account {
    ferry_budget *budget;
    ferry_connection *connection; // NULL once closed.
    ferry_peer *peer;
    ferry_node in_watched;
    ferry_amount received; // In all.
    ferry_amount limit;    // On `received`, as the client was told.
    ferry_amount held;     // By calls that are neither complete nor parked.
    uint64_t unread_bytes;
} ferry_account;

void ferry_account_open(ferry_account *account, ferry_budget *budget, ferry_connection *connection,
                        ferry_peer *peer);
void ferry_account_close(ferry_account *account);

// Books a call of `size_bytes`. Returns false if the client had no credit for it.
bool ferry_account_charge(ferry_account *account, uint64_t size_bytes);
void ferry_account_refund(ferry_account *account, uint64_t size_bytes);

// Grants what credit is due, and marks the peer as congested or not. Call it after every change.
void ferry_account_review(ferry_account *account);

// `ferry_budget_check_reply` for this client.
ferry_status ferry_account_check_reply(const ferry_account *account, ferry_error *error);

#endif
