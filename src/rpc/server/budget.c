#include "rpc/server/budget.h"

// Equal to the default `max_pending`, so that fast senders wait before they would be refused.
#define BUDGET_CALLS 65536

// What one client may hold. The floor keeps a full server from stopping those who hold nothing.
static uint64_t share(uint64_t budget, uint64_t used, uint64_t floor) {
    uint64_t free_amount = budget - FERRY_MIN(used, budget);
    return FERRY_MAX(free_amount / 2, floor);
}

ferry_amount ferry_budget_share(const ferry_budget *budget) {
    return (ferry_amount){share(BUDGET_CALLS, budget->used.calls, FERRY_FIRST_CREDIT_CALLS),
                          share(budget->max_bytes, budget->used.bytes, FERRY_FIRST_CREDIT_BYTES)};
}

// It ends well below where it began, since each change moves all of the peer's waiting calls.
bool ferry_budget_is_congested(ferry_amount allowed, const ferry_peer *peer,
                               uint64_t unread_bytes) {
    return unread_bytes > (peer->is_congested ? allowed.bytes / 2 : allowed.bytes);
}

ferry_status ferry_budget_check_reply(const ferry_budget *budget, uint64_t unread_bytes,
                                      ferry_error *error) {
    if (unread_bytes > FERRY_MAX(budget->max_bytes, FERRY_FIRST_CREDIT_BYTES)) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "the reply was dropped: this client's unread replies fill the server's "
                          "budget of %" PRIu64 " bytes; raise max_buffered_bytes",
                          budget->max_bytes);
    }
    return FERRY_OK;
}
