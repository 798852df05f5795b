// Arguments may be a peer's, and so anything.
#include "service/replay/sampling.h"

#include "service/replay/numbers.h"
#include "value/path.h"

ferry_status ferry_read_count(const ferry_value *given, const char *name, size_t *out_count,
                              ferry_error *error) {
    *out_count = (size_t)ferry_int_get(given);
    return ferry_int_get(given) > 0
               ? FERRY_OK
               : ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s must be an int above 0, not %s",
                            name, ferry_phrase_of(given).text);
}

ferry_status ferry_read_priorities(const ferry_value *given, const char *name, size_t rows,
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

// As `ferry_limiter_compare`.
static int compare_sides(const ferry_selector_state *state) {
    return ferry_limiter_compare(&state->limiter,
                                 FERRY_MAX(state->added - (int64_t)state->min_size, 0));
}

// NULL if a sample can be drawn.
static const char *awaited_by_samples(const ferry_selector *selector) {
    return selector->state.count < selector->state.min_size
               ? "the replay buffer to hold min_size items"
           : selector->tree.total == 0           ? "an item with a priority above 0"
           : compare_sides(&selector->state) < 0 ? "inserts to catch up with samples_per_insert"
                                                 : NULL;
}

// Inserts go on while samples wait for any reason, since it takes inserts to end that wait.
static bool inserts_wait(const ferry_selector *selector) {
    return compare_sides(&selector->state) > 0 && !awaited_by_samples(selector);
}

void ferry_sampling_plan_insert(ferry_service *service, ferry_service_job *job) {
    ferry_selector *selector = ferry_selector_of(service);
    if (inserts_wait(selector)) {
        job->awaited = "samples to catch up with samples_per_insert";
        job->side = FERRY_SIDE_INSERTS;
    }
}

void ferry_sampling_note_change(ferry_service *service, ferry_service_job *job) {
    const ferry_selector *selector = ferry_selector_of(service);
    job->wakes_waiters |=
        selector->state.limiter.samples_per_insert > 0 || !awaited_by_samples(selector);
}

static ferry_value *create_setting(const ferry_limiter *limiter, double setting) {
    return limiter->samples_per_insert > 0 ? ferry_float_create(setting) : ferry_none_create();
}

ferry_value *ferry_sampling_create_stats(ferry_service *service, ferry_value *own) {
    const ferry_selector *selector = ferry_selector_of(service);
    const ferry_selector_state *state = &selector->state;
    const ferry_limiter *limiter = &state->limiter;
    return ferry_stats_join(
        FERRY_MAP(
            ferry_string_create("size"), ferry_int_create((int64_t)state->count),
            ferry_string_create("capacity"), ferry_int_create((int64_t)state->capacity),
            ferry_string_create("added"), ferry_int_create(state->added),
            ferry_string_create("sampled"), ferry_int_create(limiter->sampled),
            ferry_string_create("highest_priority"), ferry_float_create(state->highest_priority),
            ferry_string_create("alpha"), ferry_float_create(state->alpha),
            ferry_string_create("beta"), ferry_float_create(state->beta),
            ferry_string_create("min_size"), ferry_int_create((int64_t)state->min_size),
            ferry_string_create("samples_per_insert"),
            create_setting(limiter, limiter->samples_per_insert), ferry_string_create("slack"),
            create_setting(limiter, ferry_limiter_slack(limiter))),
        ferry_stats_join(ferry_stats_of_waits(service), own));
}

ferry_status ferry_sampling_run_size(ferry_service *service, ferry_service_job *job,
                                     ferry_error *error) {
    job->result = ferry_int_create((int64_t)ferry_selector_of(service)->state.count);
    return FERRY_OK;
}

ferry_status ferry_sampling_run_mass(ferry_service *service, ferry_service_job *job,
                                     ferry_error *error) {
    const ferry_selector *selector = ferry_selector_of(service);
    const ferry_selector_state *state = &selector->state;
    job->result = FERRY_TUPLE(
        ferry_int_create((int64_t)state->count), ferry_int_create((int64_t)state->min_size),
        ferry_float_create(selector->tree.total), ferry_float_create(state->alpha),
        ferry_float_create(state->beta), ferry_float_create(state->limiter.samples_per_insert));
    return FERRY_OK;
}

static ferry_status read_beta(const ferry_selector *selector, const ferry_value *given,
                              double *out_beta, ferry_error *error) {
    if (given->kind != FERRY_KIND_NONE && !ferry_is_number(given)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "beta must be a number, not %s",
                          ferry_phrase_of(given).text);
    }
    *out_beta = ferry_is_number(given) ? ferry_number_at(given, 0).real : selector->state.beta;
    return ferry_check_exponent(*out_beta, "beta", error);
}

ferry_status ferry_sampling_check_size(size_t rows, size_t row_bytes, ferry_error *error) {
    if (rows > FERRY_REPLAY_MAX_SAMPLE_ROWS || row_bytes > FERRY_REPLAY_MAX_SAMPLE_BYTES / rows) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "a sample of %zu items is over the limit of 2^24 items or 4 GiB; draw "
                          "several smaller ones",
                          rows);
    }
    return FERRY_OK;
}

static bool is_for_shards(const ferry_service_job *job) {
    return ferry_bool_get(ferry_job_arg(job, 2));
}

ferry_status ferry_sampling_plan(ferry_service *service, ferry_service_job *job, size_t row_bytes,
                                 ferry_error *error) {
    ferry_selector *selector = ferry_selector_of(service);
    size_t rows;
    double beta;
    FERRY_TRY(ferry_read_count(ferry_job_arg(job, 0), "batch_size", &rows, error)
                  ?: read_beta(selector, ferry_job_arg(job, 1), &beta, error));
    FERRY_TRY(ferry_sampling_check_size(rows, row_bytes, error));
    job->cost_bytes = rows * (row_bytes + FERRY_ROW_COST_BYTES);
    if (!is_for_shards(job)) {
        job->awaited = awaited_by_samples(selector);
        job->side = FERRY_SIDE_SAMPLES;
    } else if (selector->tree.total == 0) {
        // It had mass when the client asked. The client asks again, since others may have some.
        return ferry_fail(error, FERRY_UNAVAILABLE, "the shard has nothing to draw");
    }
    return FERRY_OK;
}

ferry_status ferry_sampling_draw(ferry_service *service, ferry_service_job *job,
                                 ferry_gather_fn gather, void *context, ferry_value *ids,
                                 ferry_value *weights, ferry_error *error) {
    ferry_selector *selector = ferry_selector_of(service);
    size_t rows = ferry_sampling_rows(job);
    double beta = 0;
    read_beta(selector, ferry_job_arg(job, 1), &beta, NULL);
    double *scratch = malloc(rows * sizeof *scratch);
    if (!scratch) {
        return ferry_fail_memory(error, "a sample");
    }
    bool were_waiting = inserts_wait(selector);
    ferry_selector_sample(selector, rows, beta, gather, context, (int64_t *)ids->data,
                          (float *)weights->data, scratch);
    job->wakes_waiters |= were_waiting && !inserts_wait(selector);
    free(scratch);
    return FERRY_OK;
}

void ferry_sampling_reply(ferry_service *service, ferry_service_job *job, ferry_value *reply) {
    job->result =
        is_for_shards(job)
            ? FERRY_TUPLE(reply, ferry_float_create(ferry_selector_of(service)->least_mass))
            : reply;
}

ferry_status ferry_sampling_plan_update(ferry_service *service, ferry_service_job *job,
                                        ferry_error *error) {
    size_t count = ferry_numbers_count(ferry_job_arg(job, 0));
    job->cost_bytes = FERRY_MIN(count, FERRY_MAX_SMALL_COST_BYTES) * FERRY_ROW_COST_BYTES;
    return FERRY_OK;
}

ferry_status ferry_sampling_run_update(ferry_service *service, ferry_service_job *job,
                                       ferry_error *error) {
    ferry_selector *selector = ferry_selector_of(service);
    size_t count = ferry_numbers_count(ferry_job_arg(job, 0));
    double only_priority;
    double *priorities = &only_priority;
    int64_t *ids = malloc((count + 1) * sizeof *ids);
    job->result = ids ? ferry_int_create(0) : NULL;
    ferry_status status = job->result ? FERRY_OK : ferry_fail_memory(error, "ids");
    status = status ?: ferry_numbers_read_ids(ferry_job_arg(job, 0), ids, error);
    status = status
                 ?: ferry_read_priorities(ferry_job_arg(job, 1), "priorities", count, &priorities,
                                          error);
    if (status == FERRY_OK) {
        job->result->integer = (int64_t)ferry_selector_update(selector, ids, priorities, count);
        ferry_sampling_note_change(service, job);
    }
    if (priorities != &only_priority) {
        free(priorities);
    }
    free(ids);
    return status;
}
