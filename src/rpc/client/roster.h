// The statistics of several servers as those of one: a parent's workers, or a client's replicas.
//
// The totals never fall. A server that does not answer, has restarted or has gone stays in them
// with the counts that it last gave. All of it is under the lock.
#ifndef FERRY_RPC_CLIENT_ROSTER_H
#define FERRY_RPC_CLIENT_ROSTER_H

#include "rpc/client/subchannel.h"

// Its owner sets `key`, and zeroes the rest.
typedef struct ferry_roster {
    const char *key; // Under which the result has each server's own.
    ferry_list parts;
    ferry_value *retired; // The sum of those that have gone, or NULL.
} ferry_roster;

typedef struct ferry_roster_source {
    const char *name;
    ferry_subchannel *subchannel; // NULL for a server that is not to be asked.
} ferry_roster_source;

// Takes over `stats`, which is NULL when memory runs out. `answer_count` servers are in it.
typedef void ferry_roster_done_fn(void *context, ferry_value *stats, size_t answer_count);

// Asks each source, and runs `on_done` under a pin once all have answered or had their time, which
// ends well before `deadline_ns`. That may be before this returns, and is never in a forked child.
// The roster must last until then. Servers that are no longer among the sources have gone.
FERRY_PINNED void ferry_roster_gather(ferry_roster *roster, const ferry_roster_source *sources,
                                      size_t count, int64_t deadline_ns,
                                      ferry_roster_done_fn *on_done, void *context);

// Takes the outcome of a call of FERRY_METHOD_HISTOGRAMS to that incarnation of a server.
void ferry_roster_note(ferry_roster *roster, const char *name, uint64_t incarnation,
                       ferry_future *future);

// The statistics by the latest answers, of which it adds the number to `*answer_count`. NULL when
// memory runs out.
ferry_value *ferry_roster_report(const ferry_roster *roster, size_t *answer_count);

// Says that a server has gone.
void ferry_roster_retire(ferry_roster *roster, const char *name);

void ferry_roster_clear(ferry_roster *roster);

#endif
