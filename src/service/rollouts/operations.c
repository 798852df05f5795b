// What a rollout queue does where it lives.
#include "service/rollouts/queue.h"

#include "value/path.h"

enum {
    PUT_ROLLOUT,
    PUT_VERSION,
    PUT_INCARNATION
};

enum {
    GET_COUNT,
    GET_MIN_VERSION,
    GET_HAS_DELIVERY,
    GET_INCARNATION
};

enum {
    CLOSE_INCARNATION
};

// What handling one rollout costs, besides its bytes.
#define ROLLOUT_COST_BYTES ((size_t)256)

static ferry_rollout_queue *queue_of(ferry_service *service) {
    return (ferry_rollout_queue *)service;
}

static bool is_full(const ferry_rollout_queue *queue) {
    return queue->line.count >= queue->capacity || queue->line.size_bytes >= queue->max_bytes;
}

static size_t count_held(ferry_service *service) {
    size_t count = 0;
    ferry_lock();
    FERRY_LIST_EACH (node, &service->deliveries) {
        count += ferry_parcel_encodings(FERRY_OWNER(node, ferry_delivery, node)->contents)->size;
    }
    ferry_unlock();
    return count;
}

static bool knows_another(const ferry_service *service, const ferry_service_job *job,
                          size_t index) {
    int64_t known = ferry_int_get(ferry_job_arg(job, index));
    return known != 0 && known != ferry_service_incarnation(service);
}

// Takes over `result`.
static ferry_status answer(ferry_service *service, ferry_service_job *job, ferry_value *result,
                           ferry_error *error) {
    ferry_status status = ferry_service_choose_incarnation(service, error);
    if (status != FERRY_OK) {
        ferry_value_release(result);
        return status;
    }
    job->result = FERRY_TUPLE(ferry_int_create(service->incarnation), result);
    return job->result ? FERRY_OK : ferry_fail_memory(error, "a result");
}

static ferry_status check_version(const ferry_value *version, const char *name,
                                  ferry_error *error) {
    if (version->kind == FERRY_KIND_NONE ||
        (version->kind == FERRY_KIND_INT && version->integer != FERRY_NO_VERSION)) {
        return FERRY_OK;
    }
    return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                      "%s must be None or an int below 2**63 - 1, not %s", name,
                      ferry_phrase_of(version).text);
}

static int64_t version_or(const ferry_value *version, int64_t otherwise) {
    return version->kind == FERRY_KIND_INT ? version->integer : otherwise;
}

static ferry_status run_stats(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    const ferry_rollout_queue *queue = queue_of(service);
    int64_t held = (int64_t)count_held(service);
    int64_t confirmed = queue->added - queue->stale - (int64_t)queue->line.count - held;
    ferry_value *own = FERRY_MAP(
        ferry_string_create("size"), ferry_int_create((int64_t)queue->line.count),
        ferry_string_create("capacity"), ferry_int_create((int64_t)queue->capacity),
        ferry_string_create("bytes"), ferry_int_create((int64_t)queue->line.size_bytes),
        ferry_string_create("max_bytes"), ferry_int_create((int64_t)queue->max_bytes),
        ferry_string_create("added"), ferry_int_create(queue->added),
        ferry_string_create("sampled"), ferry_int_create(confirmed), ferry_string_create("held"),
        ferry_int_create(held), ferry_string_create("stale"), ferry_int_create(queue->stale),
        ferry_string_create("closed"), ferry_bool_create(queue->is_closed));
    job->result = ferry_stats_join(own, ferry_stats_of_waits(service));
    return FERRY_OK;
}

static ferry_status plan_put(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    const ferry_rollout_queue *queue = queue_of(service);
    FERRY_TRY(check_version(ferry_job_arg(job, PUT_VERSION), "version", error));
    if (knows_another(service, job, PUT_INCARNATION)) {
        return FERRY_OK;
    }
    if (queue->is_closed) {
        return ferry_fail(error, FERRY_OUT_OF_RANGE, "the rollout queue is closed");
    }
    if (is_full(queue)) {
        job->awaited = "room in the rollout queue";
        job->side = FERRY_SIDE_INSERTS;
    } else {
        job->cost_bytes = ferry_cost_of(ferry_job_arg(job, PUT_ROLLOUT));
    }
    return FERRY_OK;
}

// Twice the need, so that the deliveries are seldom counted.
static ferry_status reserve_slot(ferry_rollout_queue *queue, ferry_error *error) {
    if (queue->line.count + queue->most_held < queue->line.slot_count) {
        return FERRY_OK;
    }
    queue->most_held = count_held(&queue->service);
    return ferry_line_reserve(&queue->line, 2 * (queue->line.count + queue->most_held + 1), error);
}

static ferry_status run_put(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    ferry_rollout_queue *queue = queue_of(service);
    if (knows_another(service, job, PUT_INCARNATION)) {
        return answer(service, job, ferry_none_create(), error);
    }
    ferry_rollout rollout = {
        .label = {queue->added, version_or(ferry_job_arg(job, PUT_VERSION), FERRY_NO_VERSION)}};
    FERRY_TRY(ferry_rollout_encode(ferry_job_arg(job, PUT_ROLLOUT), queue->max_bytes,
                                   &rollout.encoding, error));
    ferry_lock();
    ferry_status status =
        reserve_slot(queue, error) ?: answer(service, job, ferry_bool_create(true), error);
    if (status == FERRY_OK) {
        ferry_line_append(&queue->line, rollout);
        queue->added++;
        if (queue->fewest_wanted > 0 &&
            (queue->line.count >= queue->fewest_wanted || is_full(queue))) {
            queue->fewest_wanted = 0;
            job->wakes_waiters = true;
        }
    } else {
        ferry_value_release(rollout.encoding);
    }
    ferry_unlock();
    return status;
}

static bool can_give(const ferry_rollout_queue *queue, size_t count) {
    return queue->line.count >= count || is_full(queue) ||
           (queue->is_closed && queue->line.count > 0);
}

static size_t cost_of_first(const ferry_line *line, size_t count) {
    size_t cost_bytes = 0;
    for (size_t index = 0;
         index < FERRY_MIN(count, line->count) && cost_bytes <= FERRY_MAX_SMALL_COST_BYTES;
         index++) {
        cost_bytes += ROLLOUT_COST_BYTES + ferry_line_at(line, index)->encoding->size;
    }
    return cost_bytes;
}

static ferry_status plan_get(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    ferry_rollout_queue *queue = queue_of(service);
    const ferry_value *given = ferry_job_arg(job, GET_COUNT);
    const ferry_value *min_version = ferry_job_arg(job, GET_MIN_VERSION);
    if (given->kind != FERRY_KIND_INT || given->integer < 1 ||
        given->integer > FERRY_ROLLOUTS_MAX_GET) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "count must be from 1 to %d, not %s",
                          FERRY_ROLLOUTS_MAX_GET, ferry_phrase_of(given).text);
    }
    FERRY_TRY(check_version(min_version, "min_version", error));
    size_t count = (size_t)given->integer;
    if (knows_another(service, job, GET_INCARNATION)) {
        return FERRY_OK;
    }
    if (can_give(queue, count) ||
        ferry_line_may_have_stale(&queue->line, version_or(min_version, INT64_MIN))) {
        // Only a reply copies them here.
        job->cost_bytes = job->is_remote ? cost_of_first(&queue->line, count) : 0;
    } else if (!queue->is_closed) {
        queue->fewest_wanted = FERRY_MIN(queue->fewest_wanted ?: count, count);
        job->awaited = "enough rollouts";
        job->side = FERRY_SIDE_SAMPLES;
    } else if (service->deliveries.first && !ferry_bool_get(ferry_job_arg(job, GET_HAS_DELIVERY))) {
        job->awaited = "other consumers to finish with the last rollouts";
    } else {
        return ferry_fail(error, FERRY_OUT_OF_RANGE, "the rollout queue is closed and drained");
    }
    return FERRY_OK;
}

static ferry_status deliver(ferry_rollout_queue *queue, size_t count, ferry_service_job *job,
                            ferry_error *error) {
    ferry_value *parcel = ferry_line_peek(&queue->line, count);
    if (count == 0) {
        return answer(&queue->service, job, parcel, error);
    }
    ferry_delivery *delivery = ferry_delivery_create(&queue->service);
    ferry_status status = delivery ? answer(&queue->service, job, ferry_value_retain(parcel), error)
                                   : ferry_fail_memory(error, "a delivery");
    if (status != FERRY_OK) {
        ferry_delivery_destroy(delivery);
        ferry_value_release(parcel);
        return status;
    }
    delivery->contents = parcel;
    job->delivery = delivery;
    ferry_line_remove_first(&queue->line, count);
    queue->most_held += count;
    return FERRY_OK;
}

static ferry_status run_get(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    ferry_rollout_queue *queue = queue_of(service);
    if (knows_another(service, job, GET_INCARNATION)) {
        return answer(service, job, ferry_none_create(), error);
    }
    size_t count = (size_t)ferry_job_arg(job, GET_COUNT)->integer;
    int64_t min_version = version_or(ferry_job_arg(job, GET_MIN_VERSION), INT64_MIN);
    ferry_lock();
    job->wakes_waiters = is_full(queue);
    queue->stale += (int64_t)ferry_line_remove_stale(&queue->line, min_version);
    count = can_give(queue, count) ? FERRY_MIN(count, queue->line.count) : 0;
    ferry_status status = deliver(queue, count, job, error);
    ferry_unlock();
    return status;
}

void ferry_rollout_queue_mark_closed(ferry_rollout_queue *queue) {
    ferry_lock();
    queue->is_closed = true;
    queue->service.confirming_wakes = true;
    ferry_unlock();
}

static ferry_status run_close(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    if (knows_another(service, job, CLOSE_INCARNATION)) {
        return answer(service, job, ferry_none_create(), error);
    }
    FERRY_TRY(answer(service, job, ferry_bool_create(true), error));
    ferry_rollout_queue_mark_closed(queue_of(service));
    job->wakes_waiters = true;
    return FERRY_OK;
}

static void put_back(ferry_service *service, const ferry_value *contents) {
    ferry_lock();
    ferry_line_merge(&queue_of(service)->line, contents);
    queue_of(service)->most_held -= ferry_parcel_encodings(contents)->size;
    ferry_unlock();
}

static void clear(ferry_service *service) {
    ferry_line_clear(&queue_of(service)->line);
}

static const ferry_service_operation operations[] = {
    [FERRY_ROLLOUTS_STATS] = {"stats", "stats() describes the queue.", NULL, 0, NULL, run_stats},
    [FERRY_ROLLOUTS_PUT] = {"put", "put(rollout, version=None) waits for room, and adds a rollout.",
                            FERRY_PARAMETERS("rollout", "version", "incarnation"), 1, plan_put,
                            run_put},
    [FERRY_ROLLOUTS_GET] = {"get",
                            "get(count, min_version=None) takes encoded rollouts, for a connected "
                            "RolloutQueue.",
                            FERRY_PARAMETERS("count", "min_version", "has_delivery", "incarnation"),
                            1, plan_get, run_get},
    [FERRY_ROLLOUTS_CLOSE] = {"close", "close() refuses further rollouts.",
                              FERRY_PARAMETERS("incarnation"), 0, NULL, run_close},
};

const ferry_service_type ferry_rollout_queue_type = {.noun = "rollout queue",
                                                     .size_bytes = sizeof(ferry_rollout_queue),
                                                     .operations = operations,
                                                     .operation_count =
                                                         FERRY_ROLLOUTS_OPERATION_COUNT,
                                                     .put_back = put_back,
                                                     .clear = clear,
                                                     .is_buffer = true};
