// Keeps a method whose calls have used up a connection's credit from holding up the others.
//
// A method that has little in flight, while others have much, may send on the reserve instead. The
// server grants nothing for that: a call's part of the reserve comes back when it ends. What each
// method has in flight is counted only once credit has run out. All of it is under the lock.
#ifndef FERRY_RPC_CLIENT_RESERVE_H
#define FERRY_RPC_CLIENT_RESERVE_H

#include "base/table.h"

struct ferry_attempt;
struct ferry_outgoing;
struct ferry_subchannel;

// What the calls that have one order key have in flight.
typedef struct ferry_method_tally ferry_method_tally;

// Zeroed memory is unused. One without attempts holds no memory.
typedef struct ferry_reserve {
    ferry_table tallies;
    size_t tallied_count;
    uint64_t tallied_bytes;
    size_t used_count;
    uint64_t used_large_bytes;
    uint64_t calls_sent;   // In all. The subchannel's `calls_sent` and `call_limit` include them.
    uint64_t no_reply_key; // Of the latest call that needs no reply, which leaves no attempt.
} ferry_reserve;

// Whether the call may be sent on the subchannel's reserve now.
bool ferry_reserve_admits(struct ferry_subchannel *subchannel,
                          const struct ferry_outgoing *outgoing);

// Books an attempt that is about to be sent on it.
void ferry_reserve_use(struct ferry_subchannel *subchannel, struct ferry_attempt *attempt);

// For an attempt that `is_counted`, as it is removed.
void ferry_reserve_forget(struct ferry_subchannel *subchannel, struct ferry_attempt *attempt);

#endif
