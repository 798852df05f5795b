// What a replay buffer does for its callers. Arguments may be a peer's, and so anything.
#include "service/replay/replay.h"

#include "service/replay/numbers.h"
#include "value/path.h"

// What a row costs beside its record: a walk of the tree, and a pow().
#define ROW_COST_BYTES ((size_t)256)

// Bounds the server's memory for one reply, whatever the client would accept.
#define MAX_REMOTE_TAKE_BYTES FERRY_GIB

// A record of this size is over every limit, and no product of it and a row count overflows.
#define MAX_COUNTED_RECORD_BYTES (FERRY_REPLAY_MAX_SAMPLE_BYTES + 1)

static size_t record_bytes_of(const ferry_ring *ring) {
    return ring->layout ? FERRY_MIN(ring->layout->record_bytes, MAX_COUNTED_RECORD_BYTES) : 0;
}

static size_t cost_of_rows(const ferry_ring *ring, size_t rows) {
    return FERRY_MIN(rows, FERRY_REPLAY_MAX_SAMPLE_ROWS) * (record_bytes_of(ring) + ROW_COST_BYTES);
}

// NULL if a sample can be drawn.
static const char *awaited_by_samples(const ferry_ring *ring) {
    return ring->state.count < ring->state.min_size ? "the replay buffer to hold min_size items"
           : ring->tree.total == 0                  ? "an item with a priority above 0"
                                                    : NULL;
}

static ferry_status read_count(const ferry_value *given, const char *name, size_t *out_count,
                               ferry_error *error) {
    *out_count = (size_t)ferry_int_get(given);
    return ferry_int_get(given) > 0
               ? FERRY_OK
               : ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s must be an int above 0, not %s",
                            name, ferry_phrase_of(given).text);
}

// Takes over `result`.
static ferry_value *with_marks(const ferry_ring *ring, const ferry_service_job *job,
                               ferry_value *result) {
    return job->is_remote ? FERRY_TUPLE(result, ferry_layout_create_marks(ring->layout)) : result;
}

static ferry_status run_stats(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    const ferry_ring *ring = ferry_ring_of(service);
    const ferry_ring_state *state = &ring->state;
    size_t item_bytes = ring->layout ? ring->layout->record_bytes : 0;
    job->result = FERRY_MAP(
        ferry_string_create("size"), ferry_int_create((int64_t)state->count),
        ferry_string_create("capacity"), ferry_int_create((int64_t)state->capacity),
        ferry_string_create("added"), ferry_int_create(state->added),
        ferry_string_create("item_bytes"), ferry_int_create((int64_t)item_bytes),
        ferry_string_create("highest_priority"), ferry_float_create(state->highest_priority),
        ferry_string_create("alpha"), ferry_float_create(state->alpha), ferry_string_create("beta"),
        ferry_float_create(state->beta), ferry_string_create("min_size"),
        ferry_int_create((int64_t)state->min_size));
    return FERRY_OK;
}

static ferry_status run_size(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    job->result = ferry_int_create((int64_t)ferry_ring_of(service)->state.count);
    return FERRY_OK;
}

static ferry_status plan_add(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    const ferry_ring *ring = ferry_ring_of(service);
    job->cost_bytes = ring->layout ? cost_of_rows(ring, 1) : SIZE_MAX;
    return FERRY_OK;
}

static ferry_status plan_add_batch(ferry_service *service, ferry_service_job *job,
                                   ferry_error *error) {
    const ferry_ring *ring = ferry_ring_of(service);
    job->cost_bytes =
        ring->layout
            ? cost_of_rows(ring, ferry_cost_of(ferry_job_arg(job, 0)) / record_bytes_of(ring) + 1)
            : SIZE_MAX;
    return FERRY_OK;
}

// `*priorities` starts with room for one, and is replaced by a new array if there are more.
static ferry_status read_priorities(const ferry_value *given, const char *name, size_t rows,
                                    double **priorities, ferry_error *error) {
    size_t count = ferry_numbers_count(given);
    if (count != rows) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s must be %zu number%s, one for each item, not %s", name, rows,
                          rows == 1 ? "" : "s", ferry_phrase_of(given).text);
    }
    if (count > 1 && !(*priorities = malloc(count * sizeof(double)))) {
        return ferry_fail_memory(error, "priorities");
    }
    return ferry_numbers_read_priorities(given, name, *priorities, error);
}

// The first item's layout becomes the ring's only once nothing can fail.
static ferry_status add(ferry_service *service, ferry_service_job *job, bool is_stacked,
                        ferry_error *error) {
    ferry_ring *ring = ferry_ring_of(service);
    const ferry_value *items = ferry_job_arg(job, 0);
    double only_priority;
    double *priorities = ferry_job_arg(job, 1)->kind == FERRY_KIND_NONE ? NULL : &only_priority;
    ferry_layout *layout = ring->layout;
    size_t rows = 0;
    ferry_status status =
        layout ? FERRY_OK
               : ferry_layout_create_for(items, is_stacked, FERRY_OF_ITEMS, &layout, error);
    status = status
                 ?: ferry_layout_match(layout, items, is_stacked, ferry_replay_held_from(service),
                                       &rows, error);
    if (status == FERRY_OK && priorities) {
        status = read_priorities(ferry_job_arg(job, 1), is_stacked ? "priorities" : "priority",
                                 rows, &priorities, error);
    }
    status = status ?: ferry_ring_choose_ids(ring, error);
    if (!ring->layout && status == FERRY_OK && rows > 0) {
        status = ferry_ring_set_layout(ring, layout, error);
    } else if (!ring->layout) {
        ferry_layout_destroy(layout);
    }
    if (status == FERRY_OK && rows > 0) {
        ferry_ring_append(ring, rows, priorities);
        job->wakes_waiters = !awaited_by_samples(ring);
    }
    if (priorities != &only_priority) {
        free(priorities);
    }
    job->result = ferry_none_create();
    return status;
}

static ferry_status run_add(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    return add(service, job, false, error);
}

static ferry_status run_add_batch(ferry_service *service, ferry_service_job *job,
                                  ferry_error *error) {
    // A batch of no rows from `take_new`, before its buffer had an item.
    if (ferry_job_arg(job, 0)->kind == FERRY_KIND_NONE &&
        ferry_job_arg(job, 1)->kind == FERRY_KIND_TENSOR && ferry_job_arg(job, 1)->size == 0) {
        job->result = ferry_none_create();
        return FERRY_OK;
    }
    return add(service, job, true, error);
}

static ferry_status read_beta(const ferry_ring *ring, const ferry_value *given, double *out_beta,
                              ferry_error *error) {
    if (given->kind != FERRY_KIND_NONE && !ferry_is_number(given)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "beta must be a number, not %s",
                          ferry_phrase_of(given).text);
    }
    *out_beta = ferry_is_number(given) ? ferry_number_at(given, 0).real : ring->state.beta;
    return ferry_check_exponent(*out_beta, "beta", error);
}

static ferry_status plan_sample(ferry_service *service, ferry_service_job *job,
                                ferry_error *error) {
    const ferry_ring *ring = ferry_ring_of(service);
    size_t rows;
    double beta;
    ferry_status status = read_count(ferry_job_arg(job, 0), "batch_size", &rows, error)
                              ?: read_beta(ring, ferry_job_arg(job, 1), &beta, error);
    if (status == FERRY_OK && (rows > FERRY_REPLAY_MAX_SAMPLE_ROWS ||
                               rows * record_bytes_of(ring) > FERRY_REPLAY_MAX_SAMPLE_BYTES)) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "a sample of %zu items is over the limit of 2^24 items or 4 GiB; draw "
                          "several smaller ones",
                          rows);
    }
    job->cost_bytes = cost_of_rows(ring, rows);
    job->awaited = awaited_by_samples(ring);
    return status;
}

static ferry_status run_sample(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    ferry_ring *ring = ferry_ring_of(service);
    size_t rows = (size_t)ferry_int_get(ferry_job_arg(job, 0));
    double beta = 0;
    read_beta(ring, ferry_job_arg(job, 1), &beta, NULL);
    double *scratch = malloc(rows * sizeof *scratch);
    if (!scratch) {
        return ferry_fail_memory(error, "a sample");
    }
    ferry_value *ids = ferry_vector_create(FERRY_DTYPE_INT64, rows);
    ferry_value *weights = ferry_vector_create(FERRY_DTYPE_FLOAT32, rows);
    job->result = with_marks(
        ring, job, FERRY_TUPLE(ferry_layout_create_stack(ring->layout, rows), ids, weights));
    if (job->result) {
        ferry_ring_sample(ring, rows, beta, (int64_t *)ids->data, (float *)weights->data, scratch);
    }
    free(scratch);
    return FERRY_OK;
}

static ferry_status plan_update(ferry_service *service, ferry_service_job *job,
                                ferry_error *error) {
    size_t count = ferry_numbers_count(ferry_job_arg(job, 0));
    job->cost_bytes = FERRY_MIN(count, FERRY_MAX_SMALL_COST_BYTES) * ROW_COST_BYTES;
    return FERRY_OK;
}

static ferry_status run_update(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    ferry_ring *ring = ferry_ring_of(service);
    size_t count = ferry_numbers_count(ferry_job_arg(job, 0));
    double only_priority;
    double *priorities = &only_priority;
    int64_t *ids = malloc((count + 1) * sizeof *ids);
    job->result = ids ? ferry_int_create(0) : NULL;
    ferry_status status = job->result ? FERRY_OK : ferry_fail_memory(error, "ids");
    status = status ?: ferry_numbers_read_ids(ferry_job_arg(job, 0), ids, error);
    status =
        status ?: read_priorities(ferry_job_arg(job, 1), "priorities", count, &priorities, error);
    if (status == FERRY_OK) {
        job->result->integer = (int64_t)ferry_ring_update(ring, ids, priorities, count);
        job->wakes_waiters = !awaited_by_samples(ring);
    }
    if (priorities != &only_priority) {
        free(priorities);
    }
    free(ids);
    return status;
}

// The reply has to fit the caller's `max_bytes`.
static size_t rows_to_take(const ferry_ring *ring, const ferry_service_job *job) {
    if (ring->state.count == 0) {
        return 0;
    }
    size_t rows =
        FERRY_MIN(ring->state.count, (size_t)ferry_int_get(ferry_job_arg(job, 0)) ?: SIZE_MAX);
    size_t row_bytes = ring->layout->record_bytes + sizeof(double);
    if (job->is_remote) {
        rows = FERRY_MIN(rows, FERRY_MAX(MAX_REMOTE_TAKE_BYTES / row_bytes, 1));
    }
    size_t max_bytes = (size_t)ferry_int_get(ferry_job_arg(job, 1)) ?: SIZE_MAX;
    return FERRY_MIN(rows,
                     (max_bytes - FERRY_MIN(max_bytes, ring->layout->wrapping_bytes)) / row_bytes);
}

static ferry_status check_limit(const ferry_value *given, const char *name, ferry_error *error) {
    size_t limit;
    return given->kind == FERRY_KIND_NONE ? FERRY_OK : read_count(given, name, &limit, error);
}

static ferry_status plan_take(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    const ferry_ring *ring = ferry_ring_of(service);
    size_t rows = rows_to_take(ring, job);
    job->cost_bytes = cost_of_rows(ring, rows);
    ferry_status status = check_limit(ferry_job_arg(job, 0), "max_items", error)
                              ?: check_limit(ferry_job_arg(job, 1), "max_bytes", error);
    if (status == FERRY_OK && rows == 0 && ring->state.count > 0) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "an item of %zu bytes does not fit a reply of %" PRId64
                          "; raise the client's max_message_bytes",
                          ring->layout->record_bytes, ferry_int_get(ferry_job_arg(job, 1)));
    }
    return status;
}

static ferry_status run_take(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    ferry_ring *ring = ferry_ring_of(service);
    size_t rows = rows_to_take(ring, job);
    ferry_value *items =
        ring->layout ? ferry_layout_create_stack(ring->layout, rows) : ferry_none_create();
    ferry_value *priorities = ferry_vector_create(FERRY_DTYPE_FLOAT64, rows);
    job->result = with_marks(ring, job, FERRY_TUPLE(items, priorities));
    return job->result && rows > 0
               ? ferry_replay_deliver(service, items, priorities, &job->delivery, error)
               : FERRY_OK;
}

const ferry_service_operation ferry_replay_operations[] = {
    [FERRY_REPLAY_STATS] = {"stats", "stats() describes the buffer.", NULL, 0, NULL, run_stats},
    [FERRY_REPLAY_SIZE] = {"size", "size() counts the items.", NULL, 0, NULL, run_size},
    [FERRY_REPLAY_ADD] = {"add", "add(item, priority=None) adds one item.",
                          FERRY_PARAMETERS("item", "priority"), 1, plan_add, run_add},
    [FERRY_REPLAY_ADD_BATCH] = {"add_batch",
                                "add_batch(items, priorities=None) adds stacked items.",
                                FERRY_PARAMETERS("items", "priorities"), 1, plan_add_batch,
                                run_add_batch},
    [FERRY_REPLAY_SAMPLE] = {"sample",
                             "sample(batch_size, beta=None) gives ((items, ids, weights), marks).",
                             FERRY_PARAMETERS("batch_size", "beta"), 1, plan_sample, run_sample},
    [FERRY_REPLAY_UPDATE] = {"update_priorities",
                             "update_priorities(ids, priorities) counts the ids that it found.",
                             FERRY_PARAMETERS("ids", "priorities"), 2, plan_update, run_update},
    [FERRY_REPLAY_TAKE] =
        {"take_new", "take_new(max_items=None, max_bytes=None) gives ((items, priorities), marks).",
         FERRY_PARAMETERS("max_items", "max_bytes"), 0, plan_take, run_take},
};
