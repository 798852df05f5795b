// A native client's credit: the part of its share of the budget that it has been told it may send.
#ifndef FERRY_FRONTEND_NATIVE_CREDIT_H
#define FERRY_FRONTEND_NATIVE_CREDIT_H

#include "net/connection.h"
#include "rpc/server/budget.h"

typedef struct ferry_account {
    ferry_budget *budget;
    ferry_connection *connection; // NULL once closed.
    ferry_peer *peer;
    // Runs while it is short of credit or has unread replies: what frees those raises no event.
    ferry_timer review_timer;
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
