#include "frontend/native/credit.h"

// Credit that is granted and unused is not counted, so only this much is granted ahead.
#define CALLS_AHEAD 1024
#define BYTES_AHEAD (16 * FERRY_MIB)

static uint64_t room(uint64_t allowed, uint64_t held, uint64_t ahead) {
    return FERRY_MIN(allowed - FERRY_MIN(held, allowed), ahead);
}

// A credit frame is worth sending once it would double what the client has left.
static bool is_worth_granting(uint64_t received, uint64_t limit, uint64_t offer) {
    return offer > 2 * (limit - FERRY_MIN(received, limit));
}

static void on_review_due(ferry_timer *timer) {
    ferry_account_review(FERRY_OWNER(timer, ferry_account, review_timer));
}

static void set_unread(ferry_account *account, uint64_t unread_bytes) {
    account->budget->used.bytes += unread_bytes - account->unread_bytes;
    account->unread_bytes = unread_bytes;
}

__attribute__((noinline)) static void review(ferry_account *account, uint64_t unread_bytes) {
    set_unread(account, unread_bytes);
    ferry_amount allowed = ferry_budget_share(account->budget);
    bool is_congested = ferry_budget_is_congested(allowed, account->peer, account->unread_bytes);
    ferry_amount offer = {
        is_congested ? 0 : room(allowed.calls, account->held.calls, CALLS_AHEAD),
        room(allowed.bytes, account->held.bytes + account->unread_bytes, BYTES_AHEAD)};
    ferry_amount *received = &account->received;
    ferry_amount *limit = &account->limit;
    bool is_granting = is_worth_granting(received->calls, limit->calls, offer.calls) ||
                       is_worth_granting(received->bytes, limit->bytes, offer.bytes);
    if (is_granting) {
        limit->calls = FERRY_MAX(limit->calls, received->calls + offer.calls);
        limit->bytes = FERRY_MAX(limit->bytes, offer.bytes > 0 ? received->bytes + offer.bytes : 0);
    }
    if (account->unread_bytes == 0 && received->calls < limit->calls &&
        received->bytes < limit->bytes) {
        ferry_timer_stop(&account->review_timer);
    } else if (!ferry_timer_is_running(&account->review_timer)) {
        // At a multiple of the period, so that one wake-up serves all accounts.
        int64_t due_ns = (ferry_now_ns() / FERRY_REVIEW_PERIOD_NS + 1) * FERRY_REVIEW_PERIOD_NS;
        ferry_timer_start(&account->review_timer, due_ns, on_review_due);
    }
    ferry_peer_set_congested(account->peer, is_congested);
    // Last, because a send that fails closes the account.
    if (is_granting && account->connection) {
        ferry_connection_send_frame(
            account->connection, FERRY_UNORDERED,
            (ferry_frame){.type = FERRY_FRAME_CREDIT,
                          .call_limit = limit->calls - account->reserve_calls,
                          .byte_limit = limit->bytes});
    }
}

// Whether the client has so much credit left that no offer would be worth granting.
static bool has_plenty(const ferry_account *account) {
    return !is_worth_granting(account->received.calls, account->limit.calls, CALLS_AHEAD) &&
           !is_worth_granting(account->received.bytes, account->limit.bytes, BYTES_AHEAD);
}

void ferry_account_review(ferry_account *account) {
    if (!account->connection) {
        return;
    }
    // A few small replies are about to be written, and not worth a timer.
    size_t unread_bytes = ferry_connection_unread_bytes(account->connection);
    if (unread_bytes > FERRY_RING_BYTES) {
        review(account, unread_bytes);
    } else if (account->unread_bytes > 0 || ferry_timer_is_running(&account->review_timer) ||
               account->peer->is_congested || !has_plenty(account)) {
        review(account, 0);
    }
}

void ferry_account_open(ferry_account *account, ferry_budget *budget, ferry_connection *connection,
                        ferry_peer *peer) {
    *account = (ferry_account){.budget = budget,
                               .connection = connection,
                               .peer = peer,
                               .limit = {FERRY_FIRST_CREDIT_CALLS, FERRY_FIRST_CREDIT_BYTES}};
    ferry_account_review(account);
}

void ferry_account_close(ferry_account *account) {
    account->connection = NULL;
    set_unread(account, 0);
    ferry_timer_stop(&account->review_timer);
}

static void hold(ferry_account *account, uint64_t size_bytes) {
    account->received.calls++;
    account->held.calls++;
    account->held.bytes += size_bytes;
    account->budget->used.calls++;
    account->budget->used.bytes += size_bytes;
}

bool ferry_account_charge(ferry_account *account, uint64_t size_bytes) {
    // A client's threads may send in another order than they took credit in, so the one call that
    // is allowed to overshoot need not come last. Small calls also use the credit of large ones
    // that they pass, which was granted ahead.
    uint64_t overshoot =
        account->received.bytes - FERRY_MIN(account->received.bytes, account->limit.bytes);
    uint64_t max_cost_bytes =
        ferry_call_cost(account->connection->reader.max_message_bytes, FERRY_MAX_NODE_BITS);
    if (account->received.calls >= account->limit.calls ||
        overshoot > max_cost_bytes + BYTES_AHEAD + FERRY_MAX_PASSING_BYTES) {
        return false;
    }
    account->received.bytes += size_bytes;
    hold(account, size_bytes);
    return true;
}

void ferry_account_refund(ferry_account *account, uint64_t size_bytes) {
    account->held.calls--;
    account->held.bytes -= size_bytes;
    account->budget->used.calls--;
    account->budget->used.bytes -= size_bytes;
}

bool ferry_account_charge_reserve(ferry_account *account, uint64_t size_bytes) {
    // Past the budget and one more reply only errors are added, and a client that keeps to the
    // limits has few of those unread.
    uint64_t unread_bytes = account->unread_bytes;
    unread_bytes -= FERRY_MIN(unread_bytes, account->budget->max_bytes);
    unread_bytes -= FERRY_MIN(unread_bytes, account->connection->reader.max_message_bytes);
    if (unread_bytes > BYTES_AHEAD) {
        return false;
    }
    account->reserve.calls++;
    account->reserve.bytes += ferry_reserve_large_bytes(size_bytes);
    account->reserve_calls++;
    account->limit.calls++;
    hold(account, size_bytes);
    return true;
}

void ferry_account_refund_reserve(ferry_account *account, uint64_t size_bytes) {
    account->reserve.calls--;
    account->reserve.bytes -= ferry_reserve_large_bytes(size_bytes);
    ferry_account_refund(account, size_bytes);
}

ferry_status ferry_account_check_reserve(const ferry_account *account, uint64_t size_bytes,
                                         ferry_error *error) {
    uint64_t before_bytes = account->reserve.bytes - ferry_reserve_large_bytes(size_bytes);
    if (account->reserve.calls > (uint64_t)2 * FERRY_RESERVE_CALLS ||
        !ferry_reserve_has_bytes(before_bytes, size_bytes)) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "this client's waiting calls have used up its credit and its reserve");
    }
    return FERRY_OK;
}

ferry_status ferry_account_check_reply(const ferry_account *account, ferry_error *error) {
    // The count from the last review is cheap, and may be too high.
    if (account->unread_bytes <= account->budget->max_bytes) {
        return FERRY_OK;
    }
    return ferry_budget_check_reply(account->budget,
                                    ferry_connection_unread_bytes(account->connection), error);
}
