#include "compute/executor/backlog.h"

#include "base/loop.h"
#include "compute/executor/operations.h"
#include "rpc/server/server.h"

// A backlog below this never waits, and so much may always be sent without asking.
#define MIN_ALLOWANCE_BYTES (64 * FERRY_KIB)
#define MAX_ALLOWANCE_BYTES (16 * FERRY_MIB)

// Allowances are not counted, so each is this small a part of the room.
#define ALLOWANCES_IN_ROOM 64

// How long a sender waits for another thread to release a backlog that cannot move by itself.
#define STALL_NS (5 * FERRY_SECOND)

void ferry_backlog_unreserve(ferry_workspace *workspace, uint64_t size_bytes) {
    size_bytes = FERRY_MIN(size_bytes, workspace->reserved_bytes);
    workspace->reserved_bytes -= size_bytes;
    workspace->executor->reserved_bytes -= size_bytes;
}

ferry_status ferry_job_charge(ferry_job *job, size_t size_bytes, ferry_error *error) {
    ferry_backlog_unreserve(job->workspace, size_bytes);
    FERRY_TRY(ferry_executor_charge(job->executor, size_bytes, error));
    job->size_bytes = size_bytes;
    ferry_backlog_add(job->workspace, size_bytes);
    return FERRY_OK;
}

void ferry_job_discharge(ferry_job *job) {
    job->executor->used_bytes -= job->size_bytes;
    ferry_backlog_remove(job->workspace, job->size_bytes);
    job->size_bytes = 0;
}

static uint64_t minus(uint64_t amount, uint64_t part) {
    return amount - FERRY_MIN(part, amount);
}

// Whether one of its operations goes on without anything more from its session. A value that it
// expects comes by itself, except for the delivery worker that would have to bring it.
static bool can_move(const ferry_workspace *workspace, bool is_for_delivery) {
    FERRY_LIST_EACH (node, &workspace->jobs) {
        const ferry_job *job = FERRY_OWNER(node, ferry_job, in_workspace);
        bool awaits_delivery =
            is_for_delivery && job->operation == &ferry_operations[FERRY_OPERATION_EXPECT];
        if (job->size_bytes > 0 && job->blocker_count == 0 && !awaits_delivery &&
            !ferry_fifo_holds(job)) {
            return true;
        }
    }
    return false;
}

static bool can_any_move(const ferry_job *job, bool is_delivery) {
    FERRY_LIST_EACH (node, &job->executor->workspaces) {
        const ferry_workspace *each = FERRY_OWNER(node, ferry_workspace, node);
        if (each->backlog_bytes > MIN_ALLOWANCE_BYTES &&
            can_move(each, is_delivery && each == job->workspace)) {
            return true;
        }
    }
    return false;
}

typedef enum verdict {
    GRANT,
    WAIT,
    STALL, // There is no room, and none comes unless a session sends something.
} verdict;

static uint64_t wanted_bytes(const ferry_job *job) {
    return (uint64_t)FERRY_MAX(ferry_int_get(job->operands->items[0]), 0);
}

// What lasting values leave.
static uint64_t free_bytes_of(const ferry_executor *executor) {
    return minus(executor->max_bytes, minus(executor->used_bytes, executor->backlog_bytes));
}

bool ferry_backlog_crowds(const ferry_workspace *workspace) {
    return workspace->backlog_bytes > free_bytes_of(workspace->executor) / 2;
}

static uint64_t room_bytes_of(const ferry_workspace *workspace) {
    uint64_t free_bytes = free_bytes_of(workspace->executor);
    return workspace->server ? FERRY_MIN(free_bytes, workspace->server->budget.max_bytes)
                             : free_bytes;
}

static verdict judge(const ferry_job *job) {
    const ferry_workspace *workspace = job->workspace;
    uint64_t size_bytes = wanted_bytes(job);
    uint64_t own_bytes = workspace->backlog_bytes + workspace->reserved_bytes;
    uint64_t all_bytes = job->executor->backlog_bytes + job->executor->reserved_bytes;
    uint64_t free_bytes = free_bytes_of(job->executor);
    uint64_t room_bytes = room_bytes_of(workspace);
    // What can never fit is sent at once, and refused.
    if (size_bytes > free_bytes || own_bytes + size_bytes <= MIN_ALLOWANCE_BYTES ||
        all_bytes <= MIN_ALLOWANCE_BYTES) {
        return GRANT;
    }
    bool is_over_share =
        own_bytes > FERRY_MAX(minus(room_bytes, all_bytes) / 2, MIN_ALLOWANCE_BYTES);
    bool is_full = all_bytes > room_bytes / 2 || size_bytes > minus(free_bytes, all_bytes);
    if (!is_over_share && !is_full) {
        return GRANT;
    }
    bool is_delivery = ferry_bool_get(job->operands->items[1]);
    if (is_full ? can_any_move(job, is_delivery) : can_move(workspace, is_delivery)) {
        return WAIT;
    }
    // The sender may be the one to release the backlog later, so it gets as much as can be spared.
    // The delivery worker must get through to the value that is awaited, and the sender waits in
    // its place.
    return is_delivery || size_bytes <= minus(free_bytes - free_bytes / 4, all_bytes) ? GRANT
                                                                                      : STALL;
}

static void grant(ferry_job *job) {
    uint64_t size_bytes = FERRY_MIN(wanted_bytes(job), free_bytes_of(job->executor));
    job->workspace->reserved_bytes += size_bytes;
    job->executor->reserved_bytes += size_bytes;
    uint64_t share_bytes = room_bytes_of(job->workspace) / ALLOWANCES_IN_ROOM;
    share_bytes = FERRY_MIN(share_bytes, MAX_ALLOWANCE_BYTES);
    ferry_job_return(job, ferry_int_create((int64_t)FERRY_MAX(share_bytes, MIN_ALLOWANCE_BYTES)));
}

static void on_stall_over(ferry_timer *timer) {
    ferry_job *job = FERRY_OWNER(timer, ferry_job, expiry);
    if (judge(job) != STALL) {
        ferry_job_resume(job);
        return;
    }
    ferry_error cause;
    ferry_fail(&cause, FERRY_RESOURCE_EXHAUSTED,
               "the operation was not sent: %" PRIu64 " of the executor's %" PRIu64
               " bytes are held by operations that wait on a queue or for a value that has yet to "
               "be sent; release those first, or raise %s",
               job->executor->backlog_bytes, job->executor->max_bytes, ferry_option("max_bytes"));
    ferry_job_abort(job, &cause);
}

static void await_room(ferry_job *job) {
    if (job->failure) {
        ferry_job_return(job, NULL);
        return;
    }
    verdict next = judge(job);
    if (next == GRANT) {
        grant(job);
        return;
    }
    ferry_error cause;
    if (next == WAIT) {
        ferry_timer_stop(&job->expiry);
    } else if (ferry_loop_start(&cause) != FERRY_OK) {
        ferry_job_raise(job, &cause);
        return;
    } else if (!ferry_timer_is_running(&job->expiry)) {
        ferry_timer_start(&job->expiry, ferry_deadline_after(STALL_NS), on_stall_over);
    }
    ferry_job_park(job, &job->executor->watchers, await_room);
}

void ferry_backlog_reserve(ferry_job *job) {
    if (ferry_bool_get(job->operands->items[2])) {
        ferry_backlog_unreserve(job->workspace, job->workspace->reserved_bytes);
    }
    await_room(job);
}
