// The inside of a fold, which fold.c begins and ends and whose clients lane.c runs.
//
// The fold's own job only waits. Each lane is a job too, and runs one client at a time into a state
// of its own. So the fold can give its result while a lane is stuck in a call: it drops that lane
// and takes the lane's state. A dropped lane touches only its registers and the plan, which is why
// the fold's memory lasts until the last lane has ended. A lane that is adding a client to its
// state is never dropped.
#ifndef FERRY_COMPUTE_EXECUTOR_FOLD_LANE_H
#define FERRY_COMPUTE_EXECUTOR_FOLD_LANE_H

#include "compute/executor/fold/plan.h"
#include "ferry/accumulator.h"

// Clients that have not started.
typedef struct ferry_range {
    size_t next;
    size_t end;
} ferry_range;

typedef struct ferry_lane {
    struct ferry_fold *fold;
    ferry_job *job;     // NULL once the fold does not wait for it.
    ferry_range *range; // `own`, or the first lane's where they share one.
    ferry_range own;
    size_t client;
    bool has_client;
    bool is_reducing;
    ferry_registers registers;
    // The state of a sum or mean, or that of a "last".
    ferry_accumulator *accumulator;
    ferry_value *last;
    bool has_totals;
    size_t first_added; // The client that gave the totals their form.
} ferry_lane;

typedef struct ferry_fold {
    size_t references; // Its job's, and one for each lane's.
    ferry_value *operands;
    ferry_plan plan;
    size_t first;
    size_t end;
    ferry_timer expiry;
    ferry_list parked; // Its job, while that waits for the lanes.
    size_t lane_count;
    size_t running_count;
    ferry_lane *lanes;
    bool is_over; // No further client starts.
    bool is_late;
    bool has_stopped;
    ferry_failure *failure; // What a lane could not go on after, and no client is to blame for.
    size_t charged_bytes;
    size_t failure_count;
    size_t failure_capacity;
    ferry_value **failures;
    // For each client from `first`, or NULL. An entry is NULL until the client has reported.
    ferry_value **collected;
    ferry_value **notes;
} ferry_fold;

// Gives the lane a job like the fold's own, which starts at the next drain. False without memory.
bool ferry_lane_start(ferry_lane *lane, const ferry_job *owner);

// Stops the lane's call, and does not wait for it.
void ferry_lane_drop(ferry_lane *lane, ferry_failure *cause);

// Counts bytes against the executor's limit until the fold has its result.
ferry_status ferry_fold_charge(ferry_fold *fold, ferry_executor *executor, size_t size_bytes,
                               ferry_error *error);

// Lists a client's failure, unless the fold has stopped. Returns whether the fold goes on.
bool ferry_fold_blame(ferry_fold *fold, ferry_executor *executor, size_t client,
                      const ferry_failure *failure, bool is_tolerated);

// Has the fold's job end the fold with a failure of its own.
void ferry_fold_fail(ferry_fold *fold, ferry_failure *failure);

void ferry_fold_forget_notes(ferry_fold *fold);
void ferry_fold_release(ferry_fold *fold);

#endif
