// The shards of a replay buffer that are there at one moment, and calls to them.
//
// A shard is away while its client has no connection, or its server is stopping. No call waits for
// such a shard: each use dials it again, and goes on with the others. Nothing here is remembered
// between uses but that the shards were found to fit together.
#ifndef FERRY_SERVICE_REPLAY_SHARD_SET_H
#define FERRY_SERVICE_REPLAY_SHARD_SET_H

#include "rpc/client/client.h"
#include "service/replay/shards.h"

typedef struct ferry_shard {
    ferry_client *client;
    bool is_there;
    ferry_value *args;  // For `ferry_shard_set_ask`, or NULL to leave the shard out.
    ferry_value *reply; // Its answer, or NULL.
    ferry_future *future;
    // From `ferry_shard_set_survey`:
    size_t size;
    double mass;
} ferry_shard;

typedef struct ferry_shard_set {
    ferry_service *service;
    int64_t deadline_ns;
    int64_t away_since_ns; // Since then no shard has answered. 0 if one has.
    int64_t pause_ns;
    ferry_error loss; // Of the latest shard to leave during a call.
    uint64_t mark;    // Differs once the connections do.
    size_t count;
    ferry_shard *shards;
    // From `ferry_shard_set_survey`:
    size_t min_size;
    double beta;
} ferry_shard_set;

static inline bool ferry_is_sharded(const ferry_service *service) {
    return service->client && service->client->replicas;
}

// With the lock.
static inline bool ferry_shard_is_there(const ferry_client *client) {
    return client->subchannel.connection && client->subchannel.health != FERRY_HEALTH_STOPPING;
}

// A set starts as this, and `ferry_shard_set_clear` ends it.
#define FERRY_SHARD_SET(of, until_ns)                                                              \
    ((ferry_shard_set){.service = (of), .deadline_ns = (until_ns)})
void ferry_shard_set_clear(ferry_shard_set *set);

#define FERRY_EACH_SHARD(shard, set)                                                               \
    for (ferry_shard * (shard) = (set)->shards; (shard) < (set)->shards + (set)->count; (shard)++)

static inline size_t ferry_shard_set_count_there(const ferry_shard_set *set) {
    size_t count = 0;
    FERRY_EACH_SHARD (shard, set) {
        count += shard->is_there;
    }
    return count;
}

// Finds who is there, and waits until one is, or the client's connect timeout. Each repeat first
// pauses, a little longer than the last. `awaited` is what the caller repeats it for, or NULL.
ferry_status ferry_shard_set_refresh(ferry_shard_set *set, const char *awaited, ferry_error *error);

// Calls `operation` side by side on the shards that are there and have `args`, which it uses up.
// One that cannot be reached is then not there, and has no `reply`.
ferry_status ferry_shard_set_ask(ferry_shard_set *set, size_t operation, ferry_error *error);

// The same with one tuple for all, which it takes over.
ferry_status ferry_shard_set_ask_all(ferry_shard_set *set, size_t operation, ferry_value *args,
                                     ferry_error *error);

// Asks for each shard's size and mass, and fails unless the shards can work as one buffer.
ferry_status ferry_shard_set_survey(ferry_shard_set *set, ferry_error *error);

// `ferry_shard_set_refresh` until a shard is there, with a survey if the connections are new.
ferry_status ferry_shard_set_open(ferry_shard_set *set, ferry_error *error);

// Of the shards that are there, the one that has `turn`, or NULL.
ferry_shard *ferry_shard_set_pick(ferry_shard_set *set, size_t turn);

// The same for this object's next turn.
ferry_shard *ferry_shard_set_next(ferry_shard_set *set);

// A stand-in for the buffer on that shard alone. On FERRY_OK the caller releases it.
ferry_status ferry_shard_connect(const ferry_shard_set *set, const ferry_shard *shard,
                                 ferry_service **out_service, ferry_error *error);

// shard_sample.c
ferry_status ferry_shard_set_sample(ferry_shard_set *set, size_t rows, const double *beta,
                                    ferry_open_sample_fn open, ferry_value **out_sample,
                                    ferry_error *error);

#endif
