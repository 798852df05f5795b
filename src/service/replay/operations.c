// What a replay buffer does for its callers. Arguments may be a peer's, and so anything.
#include "service/replay/replay.h"

#include "service/replay/numbers.h"
#include "value/path.h"

// Bounds the server's memory for one reply, whatever the client would accept.
#define MAX_REMOTE_TAKE_BYTES FERRY_GIB

// A record of this size is over every limit, and no product of it and a row count overflows.
#define MAX_COUNTED_RECORD_BYTES (FERRY_REPLAY_MAX_SAMPLE_BYTES + 1)

static size_t record_bytes_of(const ferry_ring *ring) {
    return ring->layout ? FERRY_MIN(ring->layout->record_bytes, MAX_COUNTED_RECORD_BYTES) : 0;
}

static size_t cost_of_rows(const ferry_ring *ring, size_t rows) {
    return FERRY_MIN(rows, FERRY_REPLAY_MAX_SAMPLE_ROWS) *
           (record_bytes_of(ring) + FERRY_ROW_COST_BYTES);
}

// Takes over `result`.
static ferry_value *with_marks(const ferry_ring *ring, const ferry_service_job *job,
                               ferry_value *result) {
    return job->is_remote ? FERRY_TUPLE(result, ferry_layout_create_marks(ring->layout)) : result;
}

static ferry_status run_stats(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    const ferry_ring *ring = ferry_ring_of(service);
    size_t item_bytes = ring->layout ? ring->layout->record_bytes : 0;
    job->result =
        ferry_sampling_create_stats(service, FERRY_MAP(ferry_string_create("item_bytes"),
                                                       ferry_int_create((int64_t)item_bytes)));
    return FERRY_OK;
}

static ferry_status plan_add(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    const ferry_ring *ring = ferry_ring_of(service);
    job->cost_bytes = ring->layout ? cost_of_rows(ring, 1) : SIZE_MAX;
    ferry_sampling_plan_insert(service, job);
    return FERRY_OK;
}

static ferry_status plan_add_batch(ferry_service *service, ferry_service_job *job,
                                   ferry_error *error) {
    const ferry_ring *ring = ferry_ring_of(service);
    job->cost_bytes =
        ring->layout
            ? cost_of_rows(ring, ferry_cost_of(ferry_job_arg(job, 0)) / record_bytes_of(ring) + 1)
            : SIZE_MAX;
    ferry_sampling_plan_insert(service, job);
    return FERRY_OK;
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
        status =
            ferry_read_priorities(ferry_job_arg(job, 1), is_stacked ? "priorities" : "priority",
                                  rows, &priorities, error);
    }
    status = status ?: ferry_selector_choose_ids(&ring->selector, error);
    if (!ring->layout && status == FERRY_OK && rows > 0) {
        status = ferry_ring_set_layout(ring, layout, error);
    } else if (!ring->layout) {
        ferry_layout_destroy(layout);
    }
    if (status == FERRY_OK && rows > 0) {
        ferry_ring_append(ring, rows, priorities);
        ferry_sampling_note_change(service, job);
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

static ferry_status plan_sample(ferry_service *service, ferry_service_job *job,
                                ferry_error *error) {
    return ferry_sampling_plan(service, job, record_bytes_of(ferry_ring_of(service)), error);
}

static ferry_status run_sample(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    ferry_ring *ring = ferry_ring_of(service);
    size_t rows = ferry_sampling_rows(job);
    ferry_value *ids = ferry_vector_create(FERRY_DTYPE_INT64, rows);
    ferry_value *weights = ferry_vector_create(FERRY_DTYPE_FLOAT32, rows);
    ferry_value *reply = with_marks(
        ring, job, FERRY_TUPLE(ferry_layout_create_stack(ring->layout, rows), ids, weights));
    ferry_status status =
        reply ? ferry_sampling_draw(service, job, ferry_ring_gather, ring, ids, weights, error)
              : ferry_fail_memory(error, "a sample");
    if (status == FERRY_OK) {
        ferry_sampling_reply(service, job, reply);
    } else {
        ferry_value_release(reply);
    }
    return status;
}

// The reply has to fit the caller's `max_bytes`.
static size_t rows_to_take(const ferry_ring *ring, const ferry_service_job *job) {
    if (ring->selector.state.count == 0) {
        return 0;
    }
    size_t rows = FERRY_MIN(ring->selector.state.count,
                            (size_t)ferry_int_get(ferry_job_arg(job, 0)) ?: SIZE_MAX);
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
    return given->kind == FERRY_KIND_NONE ? FERRY_OK : ferry_read_count(given, name, &limit, error);
}

static ferry_status plan_take(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    const ferry_ring *ring = ferry_ring_of(service);
    size_t rows = rows_to_take(ring, job);
    job->cost_bytes = cost_of_rows(ring, rows);
    ferry_status status = check_limit(ferry_job_arg(job, 0), "max_items", error)
                              ?: check_limit(ferry_job_arg(job, 1), "max_bytes", error);
    if (status == FERRY_OK && rows == 0 && ring->selector.state.count > 0) {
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
    // Inserts that waited for samples must not wait for those that now lack items.
    job->wakes_waiters = ring->selector.state.limiter.samples_per_insert > 0;
    return job->result && rows > 0
               ? ferry_replay_deliver(service, items, priorities, &job->delivery, error)
               : FERRY_OK;
}

const ferry_service_operation ferry_replay_operations[] = {
    [FERRY_REPLAY_STATS] = {"stats", "stats() describes the buffer.", NULL, 0, NULL, run_stats},
    FERRY_REPLAY_SHARED_OPERATIONS,
    [FERRY_REPLAY_ADD] = {"add", "add(item, priority=None) adds one item.",
                          FERRY_PARAMETERS("item", "priority"), 1, plan_add, run_add},
    [FERRY_REPLAY_ADD_BATCH] = {"add_batch",
                                "add_batch(items, priorities=None) adds stacked items.",
                                FERRY_PARAMETERS("items", "priorities"), 1, plan_add_batch,
                                run_add_batch},
    [FERRY_REPLAY_SAMPLE] = {"sample",
                             "sample(batch_size, beta=None) gives ((items, ids, weights), marks).",
                             FERRY_SAMPLE_PARAMETERS, 1, plan_sample, run_sample},
    [FERRY_REPLAY_TAKE] =
        {"take_new", "take_new(max_items=None, max_bytes=None) gives ((items, priorities), marks).",
         FERRY_PARAMETERS("max_items", "max_bytes"), 0, plan_take, run_take},
};
