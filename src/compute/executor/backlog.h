// Back-pressure for sessions.
//
// A session's backlog is the memory that its unfinished operations will free: their operands, and
// the values that only they still hold. A session that has used up its allowance asks for room, and
// the answer waits while the backlog is too large. Only the asking thread waits, so whatever the
// backlog depends on can still be sent: an item, a value from the client's process, a cancel.
// Holding back the connection's credit would stop those too, and a session in this process has
// none.
//
// The room is what lasting values leave of `max_bytes`, and at most the server's budget. As with
// credit, a session may hold half of what is free of that. All together may hold half of the room,
// since the work itself needs memory. A peer that never asks meets `max_bytes` instead.
#ifndef FERRY_COMPUTE_EXECUTOR_BACKLOG_H
#define FERRY_COMPUTE_EXECUTOR_BACKLOG_H

#include "compute/executor/job.h"

static inline void ferry_backlog_add(ferry_workspace *workspace, size_t size_bytes) {
    workspace->backlog_bytes += size_bytes;
    workspace->executor->backlog_bytes += size_bytes;
}

static inline void ferry_backlog_remove(ferry_workspace *workspace, size_t size_bytes) {
    workspace->backlog_bytes -= size_bytes;
    workspace->executor->backlog_bytes -= size_bytes;
}

// Ends up to so much of the reservation, for an operation that has arrived or never will.
void ferry_backlog_unreserve(ferry_workspace *workspace, uint64_t size_bytes);

// Counts an arriving job against the executor's limit and as backlog, until it is discharged, which
// may be repeated.
ferry_status ferry_job_charge(ferry_job *job, size_t size_bytes, ferry_error *error);
void ferry_job_discharge(ferry_job *job);

// Whether the session's backlog alone has half of what lasting values leave. Its sender would have
// waited before that, so it is the results of its operations.
bool ferry_backlog_crowds(const ferry_workspace *workspace);

// The question. Its operands are the bytes to reserve, whether they are for a `deliver`, and
// whether earlier reservations are void. The answer is how much more may be sent without asking.
void ferry_backlog_reserve(ferry_job *job);

#endif
