// A fold's own job: it starts the lanes, stops them at the deadline, and joins their states.
#include "compute/executor/fold/fold.h"

#include "base/loop.h"
#include "compute/executor/fold/lane.h"
#include "compute/executor/session/session.h"
#include "ferry/federated.h"

// About what an entry in the list of failures weighs.
#define FAILURE_BYTES 512

static ferry_failure unfinished = {
    .references = 1,
    .error = {.code = FERRY_DEADLINE_EXCEEDED, .message = "it did not finish in time"},
};

static ferry_failure unstarted = {
    .references = 1,
    .error = {.code = FERRY_DEADLINE_EXCEEDED, .message = "the time ran out before its turn"},
};

static void release_all(ferry_value **values, size_t count) {
    for (size_t index = 0; values && index < count; index++) {
        ferry_value_release(values[index]);
    }
    free(values);
}

void ferry_fold_forget_notes(ferry_fold *fold) {
    release_all(fold->notes, fold->end - fold->first);
    fold->notes = NULL;
}

void ferry_fold_release(ferry_fold *fold) {
    if (--fold->references == 0) {
        ferry_plan_clear(&fold->plan);
        ferry_value_release(fold->operands);
        ferry_failure_release(fold->failure);
        free(fold->lanes);
        free(fold);
    }
}

ferry_status ferry_fold_charge(ferry_fold *fold, ferry_executor *executor, size_t size_bytes,
                               ferry_error *error) {
    ferry_status status = ferry_executor_charge(executor, size_bytes, error);
    fold->charged_bytes += status == FERRY_OK ? size_bytes : 0;
    return status;
}

static ferry_status charge_each(ferry_job *job, size_t count, size_t each_bytes,
                                ferry_error *error) {
    size_t size_bytes = 0;
    bool overflows = __builtin_mul_overflow(count, each_bytes, &size_bytes);
    return ferry_fold_charge(job->fold, job->executor, overflows ? SIZE_MAX : size_bytes, error);
}

static void end_early(ferry_fold *self) {
    self->is_over = true;
    ferry_jobs_resume(&self->parked);
}

void ferry_fold_fail(ferry_fold *fold, ferry_failure *failure) {
    fold->failure = fold->failure ?: ferry_failure_retain(failure);
    end_early(fold);
}

static ferry_status list_failure(ferry_fold *self, size_t client, const ferry_error *cause,
                                 const ferry_value *details, ferry_error *error) {
    if (self->failure_count == self->failure_capacity) {
        size_t capacity = FERRY_MAX(2 * self->failure_capacity, 8);
        ferry_value **grown = realloc(self->failures, capacity * sizeof(ferry_value *));
        self->failures = grown ?: self->failures;
        self->failure_capacity = grown ? capacity : self->failure_capacity;
    }
    bool has_details = details && self->failure_count == 0;
    ferry_value *entry =
        FERRY_TUPLE(ferry_int_create((int64_t)client), ferry_int_create(cause->code),
                    ferry_string_create(cause->message),
                    has_details ? ferry_value_retain(details) : ferry_none_create());
    if (!entry || self->failure_count == self->failure_capacity) {
        ferry_value_release(entry);
        return ferry_fail_memory(error, "the clients' failures");
    }
    self->failures[self->failure_count++] = entry;
    return FERRY_OK;
}

bool ferry_fold_blame(ferry_fold *fold, ferry_executor *executor, size_t client,
                      const ferry_failure *failure, bool is_tolerated) {
    if (fold->has_stopped) {
        return false;
    }
    ferry_error cause;
    if (list_failure(fold, client, &failure->error, failure->details, &cause) != FERRY_OK ||
        (is_tolerated && ferry_fold_charge(fold, executor, FAILURE_BYTES, &cause) != FERRY_OK)) {
        ferry_failure *own = ferry_failure_create(&cause, NULL);
        ferry_fold_fail(fold, own);
        ferry_failure_release(own);
        return false;
    }
    if (!is_tolerated) {
        fold->has_stopped = true;
        end_early(fold);
    }
    return is_tolerated;
}

// Joins the totals in the first lane's. Those that do not agree stop the fold, as in one lane.
static ferry_status merge_totals(ferry_fold *self, ferry_error *error) {
    for (size_t index = 1; !self->has_stopped && index < self->lane_count; index++) {
        ferry_lane *lane = &self->lanes[index];
        ferry_value *state = ferry_accumulator_take_state(lane->accumulator);
        ferry_error cause;
        ferry_status status = state
                                  ? ferry_accumulator_merge(self->lanes->accumulator, state, &cause)
                                  : ferry_fail_memory(&cause, "a running total");
        ferry_value_release(state);
        if (status != FERRY_OK) {
            self->has_stopped = true;
            return list_failure(self, lane->first_added, &cause, NULL, error);
        }
    }
    return FERRY_OK;
}

// A list of the entries that are there, or with `joins` of their items.
static ferry_value *line_up(ferry_value *const *entries, size_t count, bool joins) {
    size_t length = 0;
    for (size_t index = 0; index < count; index++) {
        length += !entries[index] ? 0 : joins ? entries[index]->size : 1;
    }
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, length);
    for (size_t index = 0, filled = 0; list && filled < length; index++) {
        const ferry_value *entry = entries[index];
        for (size_t at = 0; entry && at < (joins ? entry->size : 1); at++) {
            list->items[filled++] = ferry_value_retain(joins ? entry->items[at] : entry);
        }
    }
    return list;
}

static ferry_value *last_of(const ferry_lane *lane) {
    return ferry_value_retain(lane->last) ?: ferry_none_create();
}

static ferry_value *state_create(const ferry_fold *self) {
    if (self->plan.reduction == FERRY_PLAN_COLLECT) {
        return line_up(self->collected, self->end - self->first, self->plan.merges);
    }
    if (self->plan.reduction != FERRY_PLAN_LAST) {
        return self->has_stopped ? ferry_none_create()
                                 : ferry_accumulator_take_state(self->lanes->accumulator);
    }
    if (self->plan.thread_count == 0) {
        return last_of(self->lanes);
    }
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, self->lane_count);
    for (size_t index = 0; list && index < self->lane_count; index++) {
        list->items[index] = last_of(&self->lanes[index]);
    }
    return list;
}

static ferry_status list_unstarted(ferry_fold *self, ferry_range range, ferry_error *error) {
    ferry_status status = FERRY_OK;
    for (; status == FERRY_OK && !self->has_stopped && range.next < range.end; range.next++) {
        status = list_failure(self, range.next, &unstarted.error, NULL, error);
        self->has_stopped = !self->plan.tolerates;
    }
    return status;
}

static ferry_status make_result(ferry_job *job, ferry_error *error) {
    ferry_fold *self = job->fold;
    ferry_status status = self->lanes->accumulator ? merge_totals(self, error) : FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < self->lane_count; index++) {
        status = list_unstarted(self, self->lanes[index].own, error);
    }
    if (status != FERRY_OK) {
        return status;
    }
    ferry_value *items[] = {state_create(self), line_up(self->failures, self->failure_count, false),
                            ferry_bool_create(self->has_stopped), NULL};
    if (self->plan.notes) {
        items[3] = self->notes ? line_up(self->notes, self->end - self->first, false)
                               : ferry_none_create();
    }
    job->output = ferry_tuple_create(self->plan.notes ? 4 : 3, items);
    size_t size_bytes = 0;
    if (job->output && self->notes &&
        ferry_value_weigh(job->output, &size_bytes, NULL) != FERRY_OK) {
        ferry_value_release(job->output->items[3]); // They may be what has too many leaves.
        job->output->items[3] = ferry_none_create();
    }
    return FERRY_OK;
}

static void finish(ferry_job *job) {
    ferry_fold *self = job->fold;
    job->executor->used_bytes -= self->charged_bytes;
    for (size_t index = 0; index < self->lane_count; index++) {
        ferry_accumulator_destroy(self->lanes[index].accumulator);
        ferry_value_release(self->lanes[index].last);
    }
    release_all(self->failures, self->failure_count);
    release_all(self->collected, self->end - self->first);
    ferry_fold_forget_notes(self);
    ferry_fold_release(self);
    job->on_return = ferry_job_end;
    ferry_job_return_output(job);
}

static void conclude(ferry_job *job) {
    ferry_fold *self = job->fold;
    ferry_timer_stop(&self->expiry);
    job->failure = job->failure ?: ferry_failure_retain(self->failure);
    size_t unstarted_count = 0;
    for (size_t index = 0; index < self->lane_count; index++) {
        unstarted_count += self->lanes[index].own.end - self->lanes[index].own.next;
    }
    ferry_error cause;
    if (self->plan.tolerates && !self->has_stopped &&
        charge_each(job, unstarted_count, FAILURE_BYTES, &cause) != FERRY_OK) {
        ferry_job_fail(job, &cause);
    }
    ferry_job_work(job, self->charged_bytes, make_result, finish);
}

// Runs when the last lane has ended, and whenever there is a reason not to wait for that.
static void review(ferry_job *job) {
    ferry_fold *self = job->fold;
    self->is_over |= job->failure != NULL;
    for (size_t index = 0; self->is_over && index < self->lane_count; index++) {
        ferry_lane *lane = &self->lanes[index];
        // A call with effects is cut short only by the deadline, as one outside a fold is.
        if (!lane->job || lane->is_reducing || (lane->job->has_effects && !self->is_late)) {
            continue;
        }
        if (lane->has_client && self->is_late) {
            ferry_fold_blame(self, job->executor, lane->client, &unfinished, self->plan.tolerates);
        }
        ferry_lane_drop(lane, &unfinished);
    }
    if (self->running_count > 0) {
        ferry_job_park(job, &self->parked, review);
    } else {
        conclude(job);
    }
}

static void on_expiry(ferry_timer *timer) {
    ferry_fold *self = FERRY_OWNER(timer, ferry_fold, expiry);
    self->is_late = true;
    end_early(self);
}

static ferry_status make_entries(ferry_job *job, ferry_value ***out_entries, ferry_error *error) {
    size_t count = job->fold->end - job->fold->first;
    ferry_status status = charge_each(job, count, sizeof(ferry_value *), error);
    if (status == FERRY_OK && !(*out_entries = calloc(count + 1, sizeof(ferry_value *)))) {
        return ferry_fail_memory(error, "the clients' values");
    }
    return status;
}

static ferry_status start_lanes(ferry_job *job, ferry_error *error) {
    ferry_fold *self = job->fold;
    size_t client_count = self->end - self->first;
    size_t count = FERRY_MAX(FERRY_MIN(self->plan.thread_count, client_count), 1);
    size_t lane_bytes = sizeof(ferry_lane) + sizeof *job + self->plan.step_count * sizeof(void *);
    FERRY_TRY(charge_each(job, count, lane_bytes, error));
    self->lanes = calloc(count, sizeof *self->lanes);
    // Fixed shares add up in the same order every time, but a late client holds up its whole share.
    bool shares_range = self->plan.tolerates && job->deadline_ns != FERRY_FOREVER;
    bool has_room = self->lanes;
    for (size_t next = self->first; has_room && self->lane_count < count; self->lane_count++) {
        ferry_lane *lane = &self->lanes[self->lane_count];
        size_t length = (self->end - next) / (shares_range ? 1 : count - self->lane_count);
        *lane = (ferry_lane){.fold = self,
                             .range = shares_range ? &self->lanes->own : &lane->own,
                             .own = {.next = next, .end = next + length}};
        next += length;
        has_room = ferry_lane_start(lane, job);
    }
    return has_room ? FERRY_OK : ferry_fail_memory(error, "a fold");
}

static ferry_status set_up(ferry_job *job, ferry_error *error) {
    ferry_fold *self = job->fold;
    ferry_status status = self->plan.reduction == FERRY_PLAN_COLLECT
                              ? make_entries(job, &self->collected, error)
                              : FERRY_OK;
    if (status == FERRY_OK && self->plan.notes) {
        make_entries(job, &self->notes, NULL);
    }
    if (status == FERRY_OK && job->deadline_ns != FERRY_FOREVER) {
        status = ferry_loop_start(error);
        ferry_timer_start(&self->expiry, job->deadline_ns, on_expiry);
    }
    return status == FERRY_OK ? start_lanes(job, error) : status;
}

static void begin(ferry_job *job) {
    ferry_error cause;
    if (!job->failure && set_up(job, &cause) != FERRY_OK) {
        ferry_job_fail(job, &cause);
    }
    review(job);
}

static ferry_status read_plan(ferry_job *job, ferry_error *error) {
    ferry_fold *self = job->fold;
    return ferry_plan_read(&self->plan, self->operands->items[0], self->first, self->end,
                           ferry_program_options_of(job), error);
}

void ferry_fold_start(ferry_job *job) {
    ferry_value *const *operands = job->operands->items;
    int64_t first = ferry_int_get(operands[1]);
    int64_t end = ferry_int_get(operands[2]);
    int64_t timeout_ns = FERRY_MAX(ferry_int_get(operands[3]), 0);
    if (first < 0 || end < first) {
        ferry_job_raise(job, FERRY_CAUSE(FERRY_INVALID_ARGUMENT,
                                         "there are no clients from %" PRId64 " to %" PRId64, first,
                                         end));
        return;
    }
    job->fold = calloc(1, sizeof *job->fold);
    if (!job->fold) {
        ferry_job_return(job, NULL);
        return;
    }
    *job->fold = (ferry_fold){
        .references = 1, .operands = job->operands, .first = (size_t)first, .end = (size_t)end};
    job->operands = NULL;
    // The job's own timer would fail it, and it has to say how far it came.
    job->deadline_ns = timeout_ns == FERRY_FOREVER ? timeout_ns : ferry_deadline_after(timeout_ns);
    ferry_job_work(job, FERRY_COST_UNKNOWN, read_plan, begin);
}

ferry_status ferry_session_fold(ferry_session *session, const ferry_value *plan, size_t first,
                                size_t end, int64_t deadline_ns, ferry_handle *out_ref,
                                ferry_error *error) {
    bool has_deadline = deadline_ns != 0 && deadline_ns != FERRY_FOREVER;
    ferry_value *operands = FERRY_TUPLE(
        ferry_value_retain(plan), ferry_int_create((int64_t)first), ferry_int_create((int64_t)end),
        ferry_int_create(has_deadline ? FERRY_MAX(deadline_ns, 0) - ferry_now_ns()
                                      : FERRY_FOREVER));
    return ferry_session_send(session, FERRY_OPERATION_FOLD, operands, FERRY_FOREVER, out_ref,
                              error);
}
