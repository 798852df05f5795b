#include "rpc/client/reserve.h"

#include "rpc/client/client.h"

// From so much in flight on, a method has had its share. Others have much with half of the least
// credit that a client gets.
#define SHARE_CALLS (FERRY_FIRST_CREDIT_CALLS / 2)
#define SHARE_BYTES FERRY_FIRST_CREDIT_BYTES

// It lives while it counts any call.
struct ferry_method_tally {
    ferry_slot slot;
    size_t call_count;
    uint64_t cost_bytes;
};

static ferry_method_tally *find(ferry_reserve *self, uint64_t key) {
    ferry_slot *slot = ferry_table_find(&self->tallies, key);
    return slot ? FERRY_OWNER(slot, ferry_method_tally, slot) : NULL;
}

// Counts the attempts since the last time. False when memory runs out.
static bool catch_up(ferry_reserve *self, const ferry_list *attempts) {
    for (const ferry_node *node = attempts->last; node; node = node->previous) {
        ferry_attempt *attempt = FERRY_OWNER(node, ferry_attempt, node);
        if (attempt->tally) {
            break;
        }
        ferry_method_tally *tally = find(self, attempt->method_key);
        if (!tally) {
            tally = calloc(1, sizeof *tally);
            if (!tally) {
                return false;
            }
            ferry_table_insert(&self->tallies, &tally->slot, attempt->method_key);
        }
        attempt->tally = tally;
        attempt->is_counted = true;
        tally->call_count++;
        tally->cost_bytes += attempt->cost_bytes;
        self->tallied_count++;
        self->tallied_bytes += attempt->cost_bytes;
    }
    return true;
}

static bool has_room(const ferry_method_tally *tally) {
    return tally->call_count < SHARE_CALLS && tally->cost_bytes < SHARE_BYTES;
}

bool ferry_reserve_admits(ferry_subchannel *subchannel, const ferry_outgoing *outgoing) {
    ferry_reserve *self = &subchannel->reserve;
    uint64_t key = ferry_outgoing_order_key(outgoing);
    uint64_t cost_bytes = ferry_call_cost(outgoing->extent.size_bytes, outgoing->frame.node_bits);
    if (!subchannel->connection || outgoing->frame.flags & FERRY_FLAG_NO_REPLY ||
        key == self->no_reply_key || self->used_count >= FERRY_RESERVE_CALLS ||
        !ferry_reserve_has_bytes(self->used_large_bytes, cost_bytes) ||
        !catch_up(self, &subchannel->attempts)) {
        return false;
    }
    const ferry_method_tally *own = find(self, key) ?: &(ferry_method_tally){0};
    bool others_have_much = self->no_reply_key != 0 ||
                            self->tallied_count - own->call_count >= SHARE_CALLS ||
                            self->tallied_bytes - own->cost_bytes >= SHARE_BYTES / 2;
    return others_have_much && has_room(own);
}

__attribute__((noinline)) void ferry_reserve_use(ferry_subchannel *subchannel,
                                                 ferry_attempt *attempt) {
    ferry_reserve *self = &subchannel->reserve;
    attempt->uses_reserve = true;
    attempt->is_counted = true;
    self->used_count++;
    self->used_large_bytes += ferry_reserve_large_bytes(attempt->cost_bytes);
    self->calls_sent++;
    subchannel->call_limit++;
}

// Returns whether that gives the attempt's method room again.
static bool untally(ferry_reserve *self, ferry_attempt *attempt) {
    ferry_method_tally *tally = attempt->tally;
    bool had_room = has_room(tally);
    attempt->tally = NULL;
    tally->call_count--;
    tally->cost_bytes -= attempt->cost_bytes;
    self->tallied_count--;
    self->tallied_bytes -= attempt->cost_bytes;
    bool gains_room = !had_room && has_room(tally);
    if (tally->call_count == 0) {
        ferry_table_remove(&self->tallies, &tally->slot);
        free(tally);
    }
    if (self->tallies.count == 0) {
        ferry_table_clear(&self->tallies);
    }
    return gains_room;
}

__attribute__((noinline)) void ferry_reserve_forget(ferry_subchannel *subchannel,
                                                    ferry_attempt *attempt) {
    ferry_reserve *self = &subchannel->reserve;
    if ((attempt->tally && untally(self, attempt)) || attempt->uses_reserve) {
        ferry_condition_broadcast(&subchannel->client->changed);
    }
    if (attempt->uses_reserve) {
        self->used_count--;
        self->used_large_bytes -= ferry_reserve_large_bytes(attempt->cost_bytes);
    }
    attempt->uses_reserve = false;
    attempt->is_counted = false;
}
