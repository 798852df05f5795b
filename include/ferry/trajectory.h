// Prioritized replay of windows: runs of consecutive steps of one episode. docs/trajectories.md has
// the rules.
//
// Deadlines, failures, priorities and ids are as in replay.h, with windows in place of items.
#ifndef FERRY_TRAJECTORY_H
#define FERRY_TRAJECTORY_H

#include "ferry/replay.h"

FERRY_BEGIN_DECLS

// The limits on a window's steps, on the frames of a stack, on a writer's environments, and on the
// bytes of one step.
#define FERRY_TRAJECTORY_MAX_LENGTH (1 << 24)
#define FERRY_TRAJECTORY_MAX_FRAMES 1024
#define FERRY_TRAJECTORY_MAX_ENVS (1 << 20)
#define FERRY_TRAJECTORY_MAX_STEP_BYTES (UINT64_C(1) << 28)

// A buffer in this process, or a stand-in for one that a server has mounted. It has one owner, and
// the same functions serve both.
typedef struct ferry_trajectory_replay ferry_trajectory_replay;

// Appends steps to a buffer. It has one owner, and one thread at a time uses it.
typedef struct ferry_trajectory_writer ferry_trajectory_writer;

// A zero field means its default.
typedef struct ferry_trajectory_options {
    ferry_replay_options replay; // Its `min_size` counts windows.
    size_t stride;               // The steps from one window's start to the next. Default: 1.
    // How many frames a sample stacks: an int for every leaf, or a map from some of a step's keys
    // or indices to the same again. Default: none.
    const ferry_value *frame_stack;
    bool no_compression;
    uint64_t reserved[8];
} ferry_trajectory_options;

// A local buffer for `capacity` steps, and windows of `length`. On FERRY_OK the caller owns it.
FERRY_API ferry_status ferry_trajectory_replay_create(size_t capacity, size_t length,
                                                      const ferry_trajectory_options *options,
                                                      ferry_trajectory_replay **out_replay,
                                                      ferry_error *error);

// Stands for the buffer that is mounted as `name`. Sends nothing yet. `client` must outlive it.
FERRY_API ferry_status ferry_trajectory_replay_connect(ferry_client *client, const char *name,
                                                       ferry_trajectory_replay **out_replay,
                                                       ferry_error *error);

// After its writers, and not while another thread uses it or a server that has mounted it runs.
// Accepts NULL.
FERRY_API void ferry_trajectory_replay_destroy(ferry_trajectory_replay *replay);

// Serves a local buffer as the methods "<name>.sample" and so on. Fails as `ferry_server_bind`
// does.
FERRY_API ferry_status ferry_trajectory_replay_mount(ferry_trajectory_replay *replay,
                                                     ferry_server *server, const char *name,
                                                     ferry_error *error);

// Waits for `min_size` windows and a priority above 0. On FERRY_OK the caller owns `*out_sample`, a
// tuple of the steps, whose leaves are (batch_size, length, ...), a bool mask of (batch_size,
// length), int64 ids and float32 weights. The calling thread decompresses. `beta` may be NULL.
FERRY_API ferry_status ferry_trajectory_replay_sample(ferry_trajectory_replay *replay,
                                                      size_t batch_size, const double *beta,
                                                      int64_t deadline_ns, ferry_value **out_sample,
                                                      ferry_error *error);

// As `ferry_replay_update_priorities`.
FERRY_API ferry_status ferry_trajectory_replay_update_priorities(
    ferry_trajectory_replay *replay, const ferry_value *ids, const ferry_value *priorities,
    int64_t deadline_ns, size_t *out_count, ferry_error *error);

// How many windows the buffer holds.
FERRY_API ferry_status ferry_trajectory_replay_size(ferry_trajectory_replay *replay,
                                                    int64_t deadline_ns, size_t *out_size,
                                                    ferry_error *error);

// On FERRY_OK the caller owns `*out_stats`, a map that docs/trajectories.md lists.
FERRY_API ferry_status ferry_trajectory_replay_stats(ferry_trajectory_replay *replay,
                                                     int64_t deadline_ns, ferry_value **out_stats,
                                                     ferry_error *error);

// Saves a local buffer's windows as they are now, while writers and samples go on. Fails as file.h
// says.
FERRY_API ferry_status ferry_trajectory_replay_save(ferry_trajectory_replay *replay,
                                                    const char *path, int64_t deadline_ns,
                                                    ferry_error *error);

// On FERRY_OK the caller owns `*out_replay`, a local buffer. Fails as file.h says.
FERRY_API ferry_status ferry_trajectory_replay_load(const char *path, int64_t deadline_ns,
                                                    ferry_trajectory_replay **out_replay,
                                                    ferry_error *error);

// A writer for one environment, or with `env_count` above 0 for that many, whose steps come stacked
// on axis 0. Sends nothing yet. On FERRY_OK the caller owns it. A forked child can only destroy it.
FERRY_API ferry_status ferry_trajectory_writer_create(ferry_trajectory_replay *replay,
                                                      size_t env_count,
                                                      ferry_trajectory_writer **out_writer,
                                                      ferry_error *error);

// Copies `step` in. `last` is true if it ends its episode, and NULL means false. A `priority` of
// NULL or None gives none. Each of the two is one number, or has one for each environment.
//
// Steps are sent a few at a time, and an append waits only until those before have arrived. On
// failure the step was not taken, and earlier ones are kept for the next try. But FERRY_DATA_LOSS
// says that they are gone, as after a restart of the server, and the next step begins new episodes.
// With a `deadline_ns` of 0 it does nothing that could wait.
FERRY_API ferry_status ferry_trajectory_writer_append(ferry_trajectory_writer *writer,
                                                      const ferry_value *step,
                                                      const ferry_value *last,
                                                      const ferry_value *priority,
                                                      int64_t deadline_ns, ferry_error *error);

// Returns once the buffer has every step. Fails as an append does.
FERRY_API ferry_status ferry_trajectory_writer_flush(ferry_trajectory_writer *writer,
                                                     int64_t deadline_ns, ferry_error *error);

// Ends the open episodes and flushes, without waiting for the rate limiter. Later appends are
// FERRY_FAILED_PRECONDITION. May be repeated, which after a failure tries again.
FERRY_API ferry_status ferry_trajectory_writer_close(ferry_trajectory_writer *writer,
                                                     int64_t deadline_ns, ferry_error *error);

// Does not wait, and logs how many steps may not have arrived. Accepts NULL.
FERRY_API void ferry_trajectory_writer_destroy(ferry_trajectory_writer *writer);

FERRY_END_DECLS

#endif
