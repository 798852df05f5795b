// The inside of a writer.
#ifndef FERRY_SERVICE_TRAJECTORY_WRITER_H
#define FERRY_SERVICE_TRAJECTORY_WRITER_H

#include "service/trajectory/sender.h"
#include "service/trajectory/trajectory.h"

// What a writer learns from its buffer at the first step, and drops when that is another one.
typedef struct ferry_opening {
    ferry_form *form; // NULL until then.
    int64_t away_ns;  // How long calls have waited in vain for an absent shard.
    // The handle's `window_count` at which the buffer has `min_size`, or 0 once that was seen.
    int64_t ready_count;
    bool compresses;
    ferry_open_run *runs; // One for each environment. The first owns the memory of all.
    uint8_t *scratch;
    bool has_due_runs; // That are not with the sender yet.
    ferry_sender sender;
} ferry_opening;

// What comes with one environment's step.
typedef struct ferry_remark {
    bool is_last;
    double priority;
    bool is_due;      // Its run, with this step.
    bool has_windows; // That run makes some whole.
} ferry_remark;

struct ferry_trajectory_writer {
    ferry_trajectory_replay *replay;
    size_t env_count;
    bool is_stacked;
    bool is_closed;
    unsigned fork_generation;
    ferry_service *shard; // NULL until the first step. It outlasts the shard's restarts.
    ferry_opening open;
    double *priorities; // Behind `remarks`.
    ferry_remark remarks[];
};

// opening.c

// Gives the writer its `open`. The buffer takes the layout of `step`, unless it has one.
ferry_status ferry_writer_open(ferry_trajectory_writer *writer, const ferry_value *step,
                               int64_t deadline_ns, ferry_error *error);

// Drops that, with the steps in it. Accepts a writer that has none.
void ferry_writer_forget_opening(ferry_trajectory_writer *writer);

// The same, and its next step chooses a shard.
void ferry_writer_leave_shard(ferry_trajectory_writer *writer);

// As `ferry_layout_match`, for a step with a row for each of the writer's environments.
ferry_status ferry_writer_match(const ferry_trajectory_writer *writer, ferry_layout *layout,
                                const ferry_value *step, ferry_error *error);

#endif
