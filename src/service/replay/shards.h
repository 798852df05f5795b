// The calls on a replay buffer of either kind, whether it is local, remote, or in shards behind a
// client of several addresses.
#ifndef FERRY_SERVICE_REPLAY_SHARDS_H
#define FERRY_SERVICE_REPLAY_SHARDS_H

#include "service/replay/sampling.h"

// Turns a server's reply to "sample", which it takes over, into the sample: a tuple of values that
// are stacked on axis 0, and that ends with the ids and the weights.
typedef ferry_status (*ferry_open_sample_fn)(ferry_service *service, ferry_value *reply,
                                             ferry_value **out_sample, ferry_error *error);

// These are as their namesakes in ferry/replay.h. A local buffer's result does not go to `open`.
ferry_status ferry_shards_sample(ferry_service *service, size_t batch_size, const double *beta,
                                 ferry_open_sample_fn open, int64_t deadline_ns,
                                 ferry_value **out_sample, ferry_error *error);
ferry_status ferry_shards_update(ferry_service *service, const ferry_value *ids,
                                 const ferry_value *priorities, int64_t deadline_ns,
                                 size_t *out_count, ferry_error *error);
ferry_status ferry_shards_size(ferry_service *service, int64_t deadline_ns, size_t *out_size,
                               ferry_error *error);
ferry_status ferry_shards_stats(ferry_service *service, int64_t deadline_ns,
                                ferry_value **out_stats, ferry_error *error);

// What a writer calls until its shard is gone: a stand-in for the next shard that is there, or
// `service` itself if that has no shards. `turn_operation` returns how often it was called before.
// On FERRY_OK the caller releases `*out_shard`.
ferry_status ferry_shards_choose(ferry_service *service, size_t turn_operation, int64_t deadline_ns,
                                 ferry_service **out_shard, ferry_error *error);

// The same for a shard that has items, if any has.
ferry_status ferry_shards_choose_filled(ferry_service *service, int64_t deadline_ns,
                                        ferry_service **out_shard, ferry_error *error);

// For such a stand-in.
bool ferry_shards_is_away(const ferry_service *shard);

// As `ferry_service_call` with no result. Shards take turns.
ferry_status ferry_shards_insert(ferry_service *service, size_t operation, ferry_service_args args,
                                 int64_t deadline_ns, ferry_error *error);

#endif
