// The inside of an executor, and of its side of a session. All of it is under the library's lock.
#ifndef FERRY_COMPUTE_EXECUTOR_STATE_H
#define FERRY_COMPUTE_EXECUTOR_STATE_H

#include "base/events.h"
#include "base/fork.h"
#include "base/wait.h"
#include "compute/executor/cache.h"
#include "ferry/executor.h"
#include "value/node.h"

typedef struct ferry_job ferry_job;
typedef struct ferry_loan ferry_loan;
typedef struct ferry_program ferry_program;
typedef struct ferry_resource ferry_resource;

// A pointer to a new error, for an argument. It takes `ferry_fail`'s code and format.
#define FERRY_CAUSE(...)                                                                           \
    (ferry_error[]) {                                                                              \
        __extension__({                                                                            \
            ferry_error cause_;                                                                    \
            ferry_fail(&cause_, __VA_ARGS__);                                                      \
            cause_;                                                                                \
        })                                                                                         \
    }

// One cause, shared by everything that depends on what failed.
typedef struct ferry_failure {
    size_t references;
    ferry_error error;
    ferry_value *details;     // May be NULL.
    ferry_node in_unreported; // Of a workspace, with a reference, while nobody has been told.
    bool is_logged_if_unread; // It failed a call of a method, and no answer has carried it.
} ferry_failure;

// Never NULL: without memory, a failure that says so.
ferry_failure *ferry_failure_create(const ferry_error *error, const ferry_value *details);
ferry_failure *ferry_failure_retain(ferry_failure *failure);
void ferry_failure_release(ferry_failure *failure); // Both accept NULL.

struct ferry_executor {
    size_t references;
    size_t holds; // On the memory alone: one for all references, and each workspace and worker.
    unsigned generation;
    bool is_closed;
    ferry_engine *engine; // NULL once closed and without workers.
    ferry_trace_fn trace;
    void *trace_context;
    uint64_t max_bytes;
    uint64_t used_bytes;
    uint64_t backlog_bytes; // The sums of its workspaces'.
    uint64_t reserved_bytes;
    ferry_list workspaces;
    ferry_list mounts;
    ferry_list variables; // Those with names.
    ferry_table variables_by_name;
    ferry_list seekers; // Jobs that wait for a name.
    ferry_cache graphs;
    ferry_cache results;
    struct ferry_outbound *outbound;

    ferry_list ready;    // Jobs that can go on under the lock.
    ferry_list watchers; // Jobs that wait for a state of the others, and look after each drain.
    ferry_task drain_task;
    bool is_draining;
    size_t drained_bytes; // What this drain's work has touched.
    ferry_list runnable;  // Jobs that need a worker.
    bool has_deferred;    // A workspace may have deferred jobs.
    size_t worker_count;
    size_t seeking_count; // Workers that are about to look at `runnable`.
    atomic_bool has_news; // For a worker that spins without the lock.
    ferry_spinner spinner;
    ferry_timer stall_timer;
    bool has_progressed; // A worker took a job since that timer started.
    ferry_condition has_no_workers;

    uint64_t last_serial;
    uint64_t compile_count;
    uint64_t run_count;
    uint64_t cache_hit_count;
};

// Nothing of an inherited executor is run or freed, since the parent's threads were inside it.
static inline bool ferry_executor_is_inherited(const ferry_executor *executor) {
    return executor->generation != ferry_fork_generation();
}

void ferry_executor_drop_hold(ferry_executor *executor);

// Releases the engine of a closed executor that no job uses any more. May let go of the lock.
void ferry_executor_retire(ferry_executor *executor);

// Adds to `used_bytes`, unless that would pass the limit.
ferry_status ferry_executor_charge(ferry_executor *executor, size_t size_bytes, ferry_error *error);

// What keeping `value` costs. Fails if it is over a value's limits, which also bounds the walk.
// Needs no lock.
ferry_status ferry_value_weigh(const ferry_value *value, size_t *out_bytes, ferry_error *error);

// The same for a value that is within those limits. 0 for NULL.
static inline size_t ferry_value_weight(const ferry_value *value) {
    size_t size_bytes = 0;
    if (value) {
        ferry_value_weigh(value, &size_bytes, NULL);
    }
    return size_bytes;
}

// A server that an executor is mounted on. It lives as long as that server's methods.
typedef struct ferry_mount {
    ferry_node node;
    ferry_executor *executor;
    ferry_server *server;
} ferry_mount;

// What the executor keeps for one session.
typedef struct ferry_workspace {
    ferry_node node;
    size_t references; // The session's, and one for each job and resource.
    ferry_executor *executor;
    ferry_server *server; // NULL for a session in this process.
    uint64_t scope;
    ferry_list cells;
    ferry_list pinned_cells;
    ferry_table cells_by_id;
    ferry_list resources; // Those that were disposed of too, while something uses them.
    ferry_table resources_by_id;
    ferry_list active_variables; // All that a flush has to look at, and some that have gone idle.
    ferry_table elders;          // The first resource for each variable's name, by its hash.
    ferry_list jobs;
    ferry_list deferred;           // Runnable jobs whose results have no room yet.
    size_t working_count;          // Jobs that workers run.
    ferry_table expectations;      // Jobs that wait for the client to deliver a value, by id.
    ferry_wait_list *claims;       // Of its exports. Both are NULL until the first claim.
    ferry_wait_list *early_claims; // Those that overtook their export.
    uint64_t received_count;
    size_t refusals_in_a_row;
    uint64_t backlog_bytes;  // The part of `used_bytes` that its jobs will free. See backlog.h.
    uint64_t reserved_bytes; // For operations that were granted room and have yet to arrive.
    bool is_closing;
    bool has_lost_updates; // It ended with updates unfinished, or with a failure of one unreported.
    ferry_list unreported; // Failures of updates that a ref holds, whose get would report them.
    ferry_failure *update_failure; // The first that no variable is left to report.
    ferry_failure *end;            // Why it takes no more operations, or NULL.
} ferry_workspace;

ferry_status ferry_workspace_create(ferry_executor *executor, ferry_server *server, uint64_t scope,
                                    ferry_workspace **out_workspace, ferry_error *error);
void ferry_workspace_release(ferry_workspace *workspace);

// Stops every job and frees every value. The first cause stays.
void ferry_workspace_end(ferry_workspace *workspace, const ferry_error *cause);

// Counts the unfinished calls that may call a method, up to `max_count`.
size_t ferry_workspace_count_calls(const ferry_workspace *workspace, size_t max_count);

// An update's failure that has gone into a ref is the next flush's too, until an answer carries it.
void ferry_failure_set_unreported(ferry_failure *failure, ferry_workspace *workspace);
void ferry_failure_set_reported(ferry_failure *failure); // Accepts NULL.
void ferry_failures_set_reported(ferry_workspace *workspace);

// These two ignore an id that is not there.
void ferry_workspace_dispose(ferry_workspace *workspace, uint64_t id);
void ferry_workspace_cancel(ferry_workspace *workspace, uint64_t id);
void ferry_workspace_clear(ferry_workspace *workspace);

// Notes that a get of `id` ended without the value. `was_sent` if that get has arrived here.
void ferry_workspace_give_up(ferry_workspace *workspace, uint64_t id, bool was_sent);

// Disposes of all refs but the pinned ones.
void ferry_workspace_dispose_all(ferry_workspace *workspace);

void ferry_workspace_trace(const ferry_workspace *workspace, const char *operation,
                           const char *detail, uint64_t id, ferry_status status, int64_t since_ns);

// What a computation is of one that was cut over several tasks and updates a variable.
typedef enum ferry_part_role {
    FERRY_NO_PART,
    FERRY_EARLIER_PART,
    FERRY_LAST_PART,
} ferry_part_role;

// A reference to a variable or queue, held by a job or by a value with a computation in it.
typedef struct ferry_use {
    ferry_node in_line; // While `job` waits for its turn or has it.
    ferry_job *job;
    ferry_resource *resource;
    bool dequeues; // Then it takes no turn, or it would hold up the enqueue that it waits for.
    bool updates;  // The variable.
} ferry_use;

// What a ref names: a value, the promise of one, a failure, or a resource.
typedef struct ferry_cell {
    ferry_node node; // In its workspace, until it is disposed of.
    ferry_slot slot;
    size_t references; // The workspace's, and one for each job that has yet to take its value.
    ferry_executor *executor;
    ferry_job *job;        // While it is a promise.
    ferry_list dependents; // Of those jobs' inputs.
    ferry_value *value;
    size_t size_bytes;
    ferry_loan *loan; // If the value is a read of a variable. It is then not in `size_bytes`.
    struct ferry_key_index *keys; // If the value is a large map that was selected from.
    ferry_program *program;       // If the value is a computation.
    ferry_failure *failure;
    ferry_resource *resource;
    ferry_list taken; // The dequeued items behind the value, until an operation uses it.
    size_t get_count; // Without those that were given up. At 0 the items go back in the end.
    bool is_item;     // The result of a plain dequeue, which a cancel undoes after a get too.
    ferry_workspace *backlog_of; // Once it is disposed of, and only jobs hold it.
    ferry_part_role part_role;
    size_t use_count;
    ferry_use *uses;
} ferry_cell;

// A cell with one reference: the workspace's, or the caller's if `id` is 0. NULL without memory.
ferry_cell *ferry_cell_create(ferry_workspace *workspace, uint64_t id);
ferry_status ferry_cell_find(ferry_workspace *workspace, ferry_handle handle, ferry_cell **out_cell,
                             ferry_error *error);

// Counts a get that has arrived, for which the cell's job is not deferred.
void ferry_cell_note_get(ferry_cell *cell);

// The last release stops the cell's job unless that has effects.
void ferry_cell_release(ferry_cell *cell);

#endif
