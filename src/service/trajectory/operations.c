// What a trajectory replay does for its callers. Arguments may be a peer's, and so anything.
#include "service/trajectory/trajectory.h"

#include "service/trajectory/compression.h"
#include "value/path.h"

// From here on a step is taken for a frame, whose decompressing costs more than the rest.
#define LARGE_STEP_BYTES ((size_t)1024)

// What a run's place in a reply or in the store costs, beside its bytes.
#define RUN_COST_BYTES ((size_t)256)

// The arguments of "insert".
enum {
    INSERT_INCARNATION,
    INSERT_RUNS,
    INSERT_TAILS,
    INSERT_SKIPS_LIMITER
};

static bool compresses(const ferry_store *store) {
    return store->compresses && ferry_can_compress();
}

static ferry_status run_stats(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    const ferry_store *store = ferry_store_of(service);
    size_t step_bytes = store->form ? store->form->layout->record_bytes : 0;
    job->result = ferry_sampling_create_stats(
        service,
        FERRY_MAP(ferry_string_create("steps"), ferry_int_create((int64_t)store->step_count),
                  ferry_string_create("bytes"), ferry_int_create((int64_t)store->size_bytes),
                  ferry_string_create("step_bytes"), ferry_int_create((int64_t)step_bytes),
                  ferry_string_create("length"), ferry_int_create((int64_t)store->windowing.length),
                  ferry_string_create("stride"), ferry_int_create((int64_t)store->windowing.stride),
                  ferry_string_create("compress"), ferry_bool_create(compresses(store))));
    return FERRY_OK;
}

// Long runs compress better, but a sample unpacks the whole of each run that it touches. Nothing is
// unpacked in vain if windows begin and end where runs do.
static size_t choose_run_steps(const ferry_store *store) {
    const ferry_windowing *windowing = &store->windowing;
    const ferry_layout *layout = store->form->layout;
    size_t span = windowing->length + windowing->history;
    bool is_large = layout->record_bytes >= LARGE_STEP_BYTES;
    // Steps leave a run at a time, which must be a small part of the buffer.
    size_t limit = FERRY_MAX((store->selector.state.capacity - span) / 8, 1);
    limit = FERRY_MIN(limit, ferry_max_run_steps(layout));
    size_t usual = FERRY_MIN(FERRY_MAX(span, is_large ? 4U : 16U), is_large ? 20U : 32U);
    usual = FERRY_MIN(usual, limit);
    size_t most = is_large ? FERRY_MIN(FERRY_MAX(span / 2, usual), 2 * usual) : usual;
    for (size_t steps = FERRY_MIN(most, limit); steps >= usual - usual / 2; steps--) {
        if (windowing->stride % steps == 0) {
            return steps;
        }
    }
    return usual;
}

// Half the slack, since the samples may have used some. Before the first, its size is unknown.
static int64_t allowance_of(const ferry_store *store) {
    ferry_limiter limiter = store->selector.state.limiter;
    if (limiter.samples_per_insert == 0) {
        return FERRY_ANY_ALLOWANCE;
    }
    limiter.largest_batch = FERRY_MAX(limiter.largest_batch, 1);
    return (int64_t)FERRY_MIN(ferry_limiter_slack(&limiter) / limiter.samples_per_insert / 2,
                              0x1p60);
}

static ferry_status run_turn(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    job->result = ferry_int_create(((ferry_trajectory_replay *)service)->turn_count++);
    return FERRY_OK;
}

// Closing skips the limiter, so a writer that lasts one short episode waits only here.
static ferry_status plan_open(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    ferry_sampling_plan_insert(service, job);
    job->cost_bytes = ferry_store_of(service)->form ? 0 : ferry_cost_of(ferry_job_arg(job, 0));
    return FERRY_OK;
}

static ferry_status run_open(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    ferry_store *store = ferry_store_of(service);
    FERRY_TRY(ferry_service_choose_incarnation(service, error));
    FERRY_TRY(store->form ? FERRY_OK : ferry_store_set_model(store, ferry_job_arg(job, 0), error));
    const ferry_selector_state *state = &store->selector.state;
    job->result = FERRY_TUPLE(
        ferry_int_create(ferry_service_incarnation(service)),
        ferry_value_retain(store->description),
        ferry_bytes_create(store->traits, store->form->layout->field_count),
        ferry_int_create((int64_t)choose_run_steps(store)), ferry_bool_create(compresses(store)),
        ferry_int_create((int64_t)(state->min_size - FERRY_MIN(state->count, state->min_size))),
        ferry_int_create(allowance_of(store)));
    return FERRY_OK;
}

static bool is_for_this_buffer(const ferry_service *service, const ferry_service_job *job) {
    int64_t incarnation = ferry_service_incarnation(service);
    return incarnation != 0 && incarnation == ferry_int_get(ferry_job_arg(job, INSERT_INCARNATION));
}

// A peer's run is copied, and decompressed to be checked.
static size_t cost_of_runs(const ferry_store *store, const ferry_value *runs, bool is_remote) {
    size_t cost_bytes = 0;
    for (size_t index = 0;
         index < ferry_value_count(runs) && cost_bytes <= FERRY_MAX_SMALL_COST_BYTES; index++) {
        const ferry_value *run = ferry_value_item(runs, index);
        cost_bytes += RUN_COST_BYTES;
        if (is_remote && run->kind == FERRY_KIND_BYTES && run->size >= sizeof(ferry_run_head)) {
            cost_bytes +=
                run->size + ferry_run_head_of(run).step_count * store->form->layout->record_bytes;
        }
    }
    return cost_bytes;
}

static ferry_status plan_insert(ferry_service *service, ferry_service_job *job,
                                ferry_error *error) {
    const ferry_store *store = ferry_store_of(service);
    for (size_t place = INSERT_RUNS; place <= INSERT_TAILS; place++) {
        const ferry_value *runs = ferry_job_arg(job, place);
        if (runs->kind != FERRY_KIND_LIST && runs->kind != FERRY_KIND_NONE) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT, "runs must be a list, not %s",
                              ferry_phrase_of(runs).text);
        }
    }
    if (!is_for_this_buffer(service, job) || !store->form) {
        return FERRY_OK;
    }
    job->cost_bytes = cost_of_runs(store, ferry_job_arg(job, INSERT_RUNS), job->is_remote) +
                      cost_of_runs(store, ferry_job_arg(job, INSERT_TAILS), job->is_remote);
    if (!ferry_bool_get(ferry_job_arg(job, INSERT_SKIPS_LIMITER))) {
        ferry_sampling_plan_insert(service, job);
    }
    return FERRY_OK;
}

// The tails and then the runs. A peer's are copied, since they may be views of its message.
static ferry_value *collect_runs(const ferry_service_job *job) {
    const ferry_value *tails = ferry_job_arg(job, INSERT_TAILS);
    const ferry_value *runs = ferry_job_arg(job, INSERT_RUNS);
    size_t tail_count = ferry_value_count(tails);
    ferry_value *all =
        ferry_container_create(FERRY_KIND_LIST, tail_count + ferry_value_count(runs));
    for (size_t index = 0; all && index < all->size; index++) {
        const ferry_value *run =
            index < tail_count ? tails->items[index] : runs->items[index - tail_count];
        all->items[index] = job->is_remote && run->kind == FERRY_KIND_BYTES && run->buffer
                                ? ferry_bytes_create(run->data, run->size)
                                : ferry_value_retain(run);
    }
    return ferry_container_finish(all);
}

// `traits` start as the store's.
static ferry_status check_runs(const ferry_store *store, const ferry_value *runs, bool is_remote,
                               uint8_t *traits, ferry_error *error) {
    const ferry_layout *layout = store->form->layout;
    for (size_t index = 0; index < runs->size; index++) {
        FERRY_TRY(ferry_run_check(runs->items[index], layout,
                                  is_remote ? FERRY_RUN_OF_A_PEER : FERRY_RUN_OF_THIS_PROCESS,
                                  traits, error));
    }
    for (size_t index = 0; index < layout->field_count; index++) {
        if (traits[index] & FERRY_HAS_FLOATS && traits[index] & FERRY_HAS_INTS_BEYOND_FLOAT64) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "a field would hold both floats and an int that a float64 would "
                              "round; give it only ints, or only floats");
        }
    }
    return FERRY_OK;
}

static ferry_status run_insert(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    ferry_store *store = ferry_store_of(service);
    if (!is_for_this_buffer(service, job) || !store->form) {
        job->result = ferry_int_create(FERRY_INSERT_RESTARTED);
        return FERRY_OK;
    }
    size_t field_count = store->form->layout->field_count;
    ferry_value *traits = ferry_bytes_create(store->traits, field_count);
    ferry_value *runs = collect_runs(job);
    job->result = ferry_int_create(allowance_of(store));
    ferry_status status = traits && runs && job->result
                              ? check_runs(store, runs, job->is_remote, traits->data, error)
                              : ferry_fail_memory(error, "a message of steps");
    status = status ?: ferry_selector_choose_ids(&store->selector, error);
    status =
        status
            ?: ferry_store_insert(store, runs, ferry_value_count(ferry_job_arg(job, INSERT_TAILS)),
                                  traits->data, error);
    if (status == FERRY_OK) {
        ferry_sampling_note_change(service, job);
    } else if (status == FERRY_NOT_FOUND) {
        job->result->integer = FERRY_INSERT_NEEDS_TAILS;
        status = FERRY_OK;
    }
    ferry_value_release(runs);
    ferry_value_release(traits);
    return status;
}

// A draw only lists runs. Its cost is in the reply that copies them, if it has one.
static ferry_status plan_sample(ferry_service *service, ferry_service_job *job,
                                ferry_error *error) {
    const ferry_store *store = ferry_store_of(service);
    FERRY_TRY(ferry_sampling_plan(service, job, 0, error));
    if (!store->form) {
        return FERRY_OK;
    }
    size_t rows = ferry_sampling_rows(job);
    FERRY_TRY(ferry_form_check_sample(store->form, rows, error));
    size_t span = store->windowing.length + store->windowing.history;
    size_t run_count = span * store->runs.count / (store->step_count ?: 1) + 1;
    if (job->is_remote && rows * run_count > FERRY_MAX_LEAVES) {
        return ferry_fail(
            error, FERRY_RESOURCE_EXHAUSTED,
            "a sample of %zu windows has more runs of steps than the 2^20 that a reply "
            "can hold; draw several smaller ones",
            rows);
    }
    size_t run_bytes = job->is_remote ? store->size_bytes / (store->runs.count ?: 1) : 0;
    job->cost_bytes += rows * run_count * (RUN_COST_BYTES + run_bytes);
    return FERRY_OK;
}

static void note_slots(void *context, const size_t *slots, size_t count, size_t first_row) {
    memcpy((size_t *)context + first_row, slots, count * sizeof *slots);
}

static ferry_status run_sample(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    size_t rows = ferry_sampling_rows(job);
    size_t *slots = malloc(rows * sizeof *slots);
    ferry_value *ids = ferry_vector_create(FERRY_DTYPE_INT64, rows);
    ferry_value *weights = ferry_vector_create(FERRY_DTYPE_FLOAT32, rows);
    ferry_status status = slots && ids && weights ? ferry_sampling_draw(service, job, note_slots,
                                                                        slots, ids, weights, error)
                                                  : ferry_fail_memory(error, "a sample");
    if (status == FERRY_OK) {
        ferry_sampling_reply(service, job,
                             ferry_store_draw(ferry_store_of(service), slots, rows, ids, weights));
    }
    ferry_value_release(ids);
    ferry_value_release(weights);
    free(slots);
    return status;
}

const ferry_service_operation ferry_trajectory_operations[] = {
    [FERRY_REPLAY_STATS] = {"stats", "stats() describes the buffer.", NULL, 0, NULL, run_stats},
    FERRY_REPLAY_SHARED_OPERATIONS,
    [FERRY_REPLAY_SAMPLE] = {"sample", "sample(batch_size, beta=None) gives packed windows.",
                             FERRY_SAMPLE_PARAMETERS, 1, plan_sample, run_sample},
    [FERRY_TRAJECTORY_OPEN] = {"open", "open(template) tells a writer how to pack its steps.",
                               FERRY_PARAMETERS("template"), 1, plan_open, run_open},
    [FERRY_TRAJECTORY_INSERT] = {"insert",
                                 "insert(incarnation, runs, tails=None, skips_limiter=False) takes "
                                 "a writer's packed steps.",
                                 FERRY_PARAMETERS("incarnation", "runs", "tails", "skips_limiter"),
                                 2, plan_insert, run_insert},
    [FERRY_TRAJECTORY_TURN] = {"turn", "turn() tells a new writer which shard to take.", NULL, 0,
                               NULL, run_turn},
};
