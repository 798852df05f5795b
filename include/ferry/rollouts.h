// A bounded queue of rollouts, which are any values, between producers and consumers.
//
// Functions run one at a time on a queue, so each may wait for its turn until `deadline_ns`; a
// local queue that is free serves a call whose deadline has passed. Arguments may be changed once a
// function returns.
//
// The first put, get or close of a connected queue after its server has restarted is
// FERRY_UNAVAILABLE and does nothing, since what came and went after the last save is forgotten.
#ifndef FERRY_ROLLOUTS_H
#define FERRY_ROLLOUTS_H

#include "ferry/client.h"
#include "ferry/delivery.h"
#include "ferry/server.h"

FERRY_BEGIN_DECLS

// The limit on the rollouts of one get.
#define FERRY_ROLLOUTS_MAX_GET 1000000

// A queue in this process, or a stand-in for one that a server has mounted. It has one owner, and
// the same functions serve both.
typedef struct ferry_rollout_queue ferry_rollout_queue;

// Zero gives each its default.
typedef struct ferry_rollout_queue_options {
    // The queue is also full once its rollouts' encodings reach this size, and a single larger one
    // is refused. Default: 1 GiB.
    size_t max_bytes;
    uint64_t reserved[7];
} ferry_rollout_queue_options;

// A local queue that is full at `capacity` rollouts. Those that consumers hold do not count. On
// FERRY_OK the caller owns it.
FERRY_API ferry_status ferry_rollout_queue_create(size_t capacity,
                                                  const ferry_rollout_queue_options *options,
                                                  ferry_rollout_queue **out_queue,
                                                  ferry_error *error);

// Stands for the queue that is mounted as `name`. Sends nothing yet. `client` must outlive it.
FERRY_API ferry_status ferry_rollout_queue_connect(ferry_client *client, const char *name,
                                                   ferry_rollout_queue **out_queue,
                                                   ferry_error *error);

// Not while another thread uses it, or a server that has mounted it runs. Accepts NULL.
FERRY_API void ferry_rollout_queue_destroy(ferry_rollout_queue *queue);

// Serves a local queue as the methods "<name>.put" and so on. Fails as `ferry_server_bind` does.
FERRY_API ferry_status ferry_rollout_queue_mount(ferry_rollout_queue *queue, ferry_server *server,
                                                 const char *name, ferry_error *error);

// Waits until the queue is not full, and copies `rollout` in. With a `version` of NULL it is never
// stale. FERRY_OUT_OF_RANGE once the queue is closed.
FERRY_API ferry_status ferry_rollout_queue_put(ferry_rollout_queue *queue,
                                               const ferry_value *rollout, const int64_t *version,
                                               int64_t deadline_ns, ferry_error *error);

// Of one get. Zero gives each its default.
typedef struct ferry_rollout_get_options {
    const int64_t *min_version; // Rollouts of lower versions are dropped. Default: none are.
    // A queue that is closed and empty waits for its deliveries, since they may come back. A caller
    // that has one itself sets this, so that it does not wait for itself.
    bool has_delivery;
    uint64_t reserved[6];
} ferry_rollout_get_options;

// Waits for `count` rollouts and takes the oldest, or fewer if the queue is full or closed. On
// FERRY_OK the caller owns `*out_taken`, a tuple of a list of them and a list of their versions
// (ints or None), and `*out_delivery`. They go back to their places unless that is confirmed, and
// the caller may change its copies meanwhile. FERRY_OUT_OF_RANGE once a closed queue is drained.
FERRY_API ferry_status ferry_rollout_queue_get(ferry_rollout_queue *queue, size_t count,
                                               const ferry_rollout_get_options *options,
                                               int64_t deadline_ns, ferry_value **out_taken,
                                               ferry_delivery **out_delivery, ferry_error *error);

// Stacks a list of one or more rollouts on a new first axis, where numbers become tensors and
// strings lists. `pad` is NULL, a fill value, or a nest of them shaped like a rollout. Tensors that
// have one may differ in their first axis. On FERRY_OK the caller owns `*out_stacked`.
FERRY_API ferry_status ferry_rollouts_stack(const ferry_value *rollouts, const ferry_value *pad,
                                            ferry_value **out_stacked, ferry_error *error);

// Fails waiting and later puts, and lets gets drain the queue. May be repeated.
FERRY_API ferry_status ferry_rollout_queue_close(ferry_rollout_queue *queue, int64_t deadline_ns,
                                                 ferry_error *error);

// On FERRY_OK the caller owns `*out_stats`, a map that docs/rollouts.md lists.
FERRY_API ferry_status ferry_rollout_queue_stats(ferry_rollout_queue *queue, int64_t deadline_ns,
                                                 ferry_value **out_stats, ferry_error *error);

// Saves a local queue as it is now, with the rollouts that consumers hold, while puts and gets go
// on. Fails as file.h says.
FERRY_API ferry_status ferry_rollout_queue_save(ferry_rollout_queue *queue, const char *path,
                                                int64_t deadline_ns, ferry_error *error);

// On FERRY_OK the caller owns `*out_queue`, a local queue. Fails as file.h says.
FERRY_API ferry_status ferry_rollout_queue_load(const char *path, int64_t deadline_ns,
                                                ferry_rollout_queue **out_queue,
                                                ferry_error *error);

FERRY_END_DECLS

#endif
