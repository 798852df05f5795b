// The operations that both replay buffers have, and the parts of those that differ. The object of
// either begins with its `ferry_service`, and its `ferry_selector` comes next.
#ifndef FERRY_SERVICE_REPLAY_SAMPLING_H
#define FERRY_SERVICE_REPLAY_SAMPLING_H

#include "service/replay/selector.h"

// What a row costs beside its contents: a walk of the tree, and a pow().
#define FERRY_ROW_COST_BYTES ((size_t)256)

// The first operations of either table. Its own follow.
enum {
    FERRY_REPLAY_STATS,
    FERRY_REPLAY_SAMPLE,
    FERRY_REPLAY_SIZE,
    FERRY_REPLAY_UPDATE,
    FERRY_REPLAY_MASS,
    FERRY_REPLAY_SHARED_COUNT
};

// A shard is asked with a true third argument.
#define FERRY_SAMPLE_PARAMETERS FERRY_PARAMETERS("batch_size", "beta", "as_shard")

// The entries of a table that are the same in both.
#define FERRY_REPLAY_SHARED_OPERATIONS                                                             \
    [FERRY_REPLAY_SIZE] = {"size", "size() counts what can be drawn.",                             \
                           NULL,   0,                                                              \
                           NULL,   ferry_sampling_run_size},                                       \
    [FERRY_REPLAY_UPDATE] = {"update_priorities",                                                  \
                             "update_priorities(ids, priorities) counts the ids that it found.",   \
                             FERRY_PARAMETERS("ids", "priorities"),                                \
                             2,                                                                    \
                             ferry_sampling_plan_update,                                           \
                             ferry_sampling_run_update},                                           \
    [FERRY_REPLAY_MASS] = {"mass", "mass() tells a client of several shards how to draw.",         \
                           NULL,   0,                                                              \
                           NULL,   ferry_sampling_run_mass}

ferry_status ferry_sampling_run_size(ferry_service *service, ferry_service_job *job,
                                     ferry_error *error);
ferry_status ferry_sampling_plan_update(ferry_service *service, ferry_service_job *job,
                                        ferry_error *error);
ferry_status ferry_sampling_run_update(ferry_service *service, ferry_service_job *job,
                                       ferry_error *error);
ferry_status ferry_sampling_run_mass(ferry_service *service, ferry_service_job *job,
                                     ferry_error *error);

static inline ferry_selector *ferry_selector_of(ferry_service *service) {
    return (ferry_selector *)(service + 1);
}

// The result of "stats": the selector's entries, and then those of the map `own`, which it takes
// over. An entry of `own` replaces one with its key. NULL without memory.
ferry_value *ferry_sampling_create_stats(ferry_service *service, ferry_value *own);

// For the plan of an insert: makes it wait while the limiter says so.
void ferry_sampling_plan_insert(ferry_service *service, ferry_service_job *job);

// For the run of whatever adds or removes entries: wakes the side that may now go on.
void ferry_sampling_note_change(ferry_service *service, ferry_service_job *job);

// Refuses a sample of more than 0 rows that is over the limits.
ferry_status ferry_sampling_check_size(size_t rows, size_t row_bytes, ferry_error *error);

// The plan of "sample", for rows of `row_bytes`.
ferry_status ferry_sampling_plan(ferry_service *service, ferry_service_job *job, size_t row_bytes,
                                 ferry_error *error);

// For its run, which goes: `ferry_sampling_rows`, `ferry_sampling_draw`, `ferry_sampling_reply`.
static inline size_t ferry_sampling_rows(const ferry_service_job *job) {
    return (size_t)ferry_int_get(ferry_job_arg(job, 0));
}

// Fills `ids` and `weights`, which are int64 and float32 vectors of that many rows.
ferry_status ferry_sampling_draw(ferry_service *service, ferry_service_job *job,
                                 ferry_gather_fn gather, void *context, ferry_value *ids,
                                 ferry_value *weights, ferry_error *error);

// Makes `reply`, which it takes over, the job's result.
void ferry_sampling_reply(ferry_service *service, ferry_service_job *job, ferry_value *reply);

// Checks an argument that has to be an int above 0.
ferry_status ferry_read_count(const ferry_value *given, const char *name, size_t *out_count,
                              ferry_error *error);

// `*priorities` starts with room for one, and is replaced by a new array if there are more.
ferry_status ferry_read_priorities(const ferry_value *given, const char *name, size_t rows,
                                   double **priorities, ferry_error *error);

#endif
