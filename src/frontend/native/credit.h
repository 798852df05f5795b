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
    ferry_amount reserve;   // The held calls that came on the reserve, and the large ones' bytes.
    uint64_t reserve_calls; // In all. `received` and `limit` include them, credit frames do not.
} ferry_account;

void ferry_account_open(ferry_account *account, ferry_budget *budget, ferry_connection *connection,
                        ferry_peer *peer);
void ferry_account_close(ferry_account *account);

// Books a call of `size_bytes`. Returns false if the client had no credit for it.
bool ferry_account_charge(ferry_account *account, uint64_t size_bytes);
void ferry_account_refund(ferry_account *account, uint64_t size_bytes);

// The same for a call on the reserve. It returns false for a client that reads no replies.
bool ferry_account_charge_reserve(ferry_account *account, uint64_t size_bytes);
void ferry_account_refund_reserve(ferry_account *account, uint64_t size_bytes);

// Fails if the reserve had no room for the call that was just charged to it. A client that keeps to
// the limits can meet that too, since its cancels may arrive behind its next calls.
ferry_status ferry_account_check_reserve(const ferry_account *account, uint64_t size_bytes,
                                         ferry_error *error);

// Grants what credit is due, and marks the peer as congested or not. Call it after every change.
void ferry_account_review(ferry_account *account);

// `ferry_budget_check_reply` for this client.
ferry_status ferry_account_check_reply(const ferry_account *account, ferry_error *error);

#endif
