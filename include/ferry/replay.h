// Prioritized replay: a ring of like items, drawn with probability proportional to priority^alpha.
//
// Functions run one at a time on a buffer, so each may wait for its turn until `deadline_ns`; a
// local buffer that is free serves a call whose deadline has passed. A failure leaves the buffer as
// it was, and arguments may be changed once a function returns.
//
// Priorities and ids are a number, a list of numbers, or a tensor of any real dtype with the shape
// (n) or (n, 1). docs/replay.md says what an item may be.
#ifndef FERRY_REPLAY_H
#define FERRY_REPLAY_H

#include "ferry/client.h"
#include "ferry/delivery.h"
#include "ferry/server.h"

FERRY_BEGIN_DECLS

// The limits on a buffer's items, and on one sample.
#define FERRY_REPLAY_MAX_CAPACITY (UINT64_C(1) << 40)
#define FERRY_REPLAY_MAX_SAMPLE_ROWS (UINT64_C(1) << 24)
#define FERRY_REPLAY_MAX_SAMPLE_BYTES (UINT64_C(1) << 32)

// A buffer in this process, or a stand-in for one that a server has mounted. It has one owner, and
// the same functions serve both.
typedef struct ferry_replay ferry_replay;

// Pointers, where zero is a choice too: `.alpha = &(double){0}`.
typedef struct ferry_replay_options {
    const double *alpha;  // How much priorities count; 0 is uniform. Default: 0.6.
    const double *beta;   // How much the weights correct for that; 1 is fully. Default: 0.4.
    size_t min_size;      // The items that a sample waits for. Default: 1.
    const uint64_t *seed; // Default: a random one, and another in each forked child.
    // Sampled rows for each insert after the first `min_size`. The side that is more than `slack`
    // rows ahead waits. Default: no limit, and a slack of four times the largest sample.
    const double *samples_per_insert;
    const double *slack;
    uint64_t reserved[10];
} ferry_replay_options;

// A local buffer for `capacity` items. On FERRY_OK the caller owns it. Memory is committed as items
// come.
FERRY_API ferry_status ferry_replay_create(size_t capacity, const ferry_replay_options *options,
                                           ferry_replay **out_replay, ferry_error *error);

// Stands for the buffer that is mounted as `name`, which with a client of several addresses has a
// shard at each. Sends nothing yet. `client` must outlive it.
FERRY_API ferry_status ferry_replay_connect(ferry_client *client, const char *name,
                                            ferry_replay **out_replay, ferry_error *error);

// Not while another thread uses it, or a server that has mounted it runs. Accepts NULL.
FERRY_API void ferry_replay_destroy(ferry_replay *replay);

// Serves a local buffer as the methods "<name>.add" and so on. Fails as `ferry_server_bind` does.
FERRY_API ferry_status ferry_replay_mount(ferry_replay *replay, ferry_server *server,
                                          const char *name, ferry_error *error);

// Copies `item` in. A `priority` of NULL or None is the highest so far, or 1 before there is one.
FERRY_API ferry_status ferry_replay_add(ferry_replay *replay, const ferry_value *item,
                                        const ferry_value *priority, int64_t deadline_ns,
                                        ferry_error *error);

// The same for items that are stacked on axis 0.
FERRY_API ferry_status ferry_replay_add_batch(ferry_replay *replay, const ferry_value *items,
                                              const ferry_value *priorities, int64_t deadline_ns,
                                              ferry_error *error);

// Waits for `min_size` items and a priority above 0. On FERRY_OK the caller owns `*out_sample`, a
// tuple of the stacked items, their int64 ids and their float32 weights. `beta` may be NULL.
FERRY_API ferry_status ferry_replay_sample(ferry_replay *replay, size_t batch_size,
                                           const double *beta, int64_t deadline_ns,
                                           ferry_value **out_sample, ferry_error *error);

// Skips ids that are not in the buffer. Of a repeated id the last priority counts. `out_count`, for
// how many were not skipped, may be NULL.
FERRY_API ferry_status ferry_replay_update_priorities(ferry_replay *replay, const ferry_value *ids,
                                                      const ferry_value *priorities,
                                                      int64_t deadline_ns, size_t *out_count,
                                                      ferry_error *error);

// Removes up to `max_items` of what came since the last take, oldest first, and from a remote
// buffer up to 1 GiB or the client's `max_message_bytes`. On FERRY_OK the caller owns `*out_taken`,
// a tuple of the stacked items (None if there never was one) and their float64 priorities. On
// failure the items stay, even if a server had sent them.
FERRY_API ferry_status ferry_replay_take_new(ferry_replay *replay, size_t max_items,
                                             int64_t deadline_ns, ferry_value **out_taken,
                                             ferry_error *error);

// The same, for a caller that can still fail before the items are safe. On FERRY_OK it also owns
// `*out_delivery`, which may be NULL. Until that is confirmed, a save includes the items. Items
// that go back are the oldest again, so those for which there is no room leave.
FERRY_API ferry_status ferry_replay_begin_take(ferry_replay *replay, size_t max_items,
                                               int64_t deadline_ns, ferry_value **out_taken,
                                               ferry_delivery **out_delivery, ferry_error *error);

// How many items the buffer holds.
FERRY_API ferry_status ferry_replay_size(ferry_replay *replay, int64_t deadline_ns,
                                         size_t *out_size, ferry_error *error);

// On FERRY_OK the caller owns `*out_stats`, a map that docs/replay.md lists.
FERRY_API ferry_status ferry_replay_stats(ferry_replay *replay, int64_t deadline_ns,
                                          ferry_value **out_stats, ferry_error *error);

// Saves a local buffer as it is now, while adds and samples go on. Fails as file.h says.
FERRY_API ferry_status ferry_replay_save(ferry_replay *replay, const char *path,
                                         int64_t deadline_ns, ferry_error *error);

// On FERRY_OK the caller owns `*out_replay`, a local buffer. Fails as file.h says.
FERRY_API ferry_status ferry_replay_load(const char *path, int64_t deadline_ns,
                                         ferry_replay **out_replay, ferry_error *error);

FERRY_END_DECLS

#endif
