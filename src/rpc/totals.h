// Arithmetic on servers' statistics, as FERRY_METHOD_HISTOGRAMS gives them. They may come from a
// peer, so nothing here relies on their form. Each returns a new value, or NULL when memory runs
// out.
#ifndef FERRY_RPC_TOTALS_H
#define FERRY_RPC_TOTALS_H

#include "value/node.h"

// The statistics of a server that had done the work of both. Either may be NULL. It has none of
// their parts, such as "workers".
ferry_value *ferry_stats_add(const ferry_value *first, const ferry_value *second);

// Those of the same server once it has gone: its counts stay, and nothing is under way.
ferry_value *ferry_stats_at_rest(const ferry_value *stats);

// As FERRY_METHOD_STATS gives them.
ferry_value *ferry_stats_without_buckets(const ferry_value *stats);

// `map` with the items of `changes` in place of its own, or after them. Takes over `changes`.
ferry_value *ferry_stats_change(const ferry_value *map, ferry_value *changes);

#endif
