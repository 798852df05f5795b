// A fold is one job, whose steps are its clients' calls. So a client costs no cell and no message,
// and the thread that ends one client's call starts the next.
#include "executor/fold.h"

#include "executor/outbound.h"
#include "executor/plan.h"
#include "executor/session.h"
#include "ferry/federated.h"
#include "value/path.h"

typedef struct growing_list {
    size_t count;
    size_t capacity;
    ferry_value **items;
} growing_list;

typedef struct ferry_fold {
    ferry_value *operands; // The job's own, while it has those of a call.
    ferry_plan plan;
    size_t client;
    size_t end;
    ferry_registers registers;
    growing_list failures;
    size_t charged_bytes;
    // The state is one of these.
    ferry_accumulator *accumulator;
    growing_list collected;
    ferry_value *last;
    bool has_totals;
} ferry_fold;

// Takes over `item`, which may be NULL.
static bool append(growing_list *list, ferry_value *item) {
    if (item && list->count == list->capacity) {
        size_t capacity = FERRY_MAX(2 * list->capacity, 8);
        ferry_value **grown = realloc(list->items, capacity * sizeof(ferry_value *));
        list->items = grown ?: list->items;
        list->capacity = grown ? capacity : list->capacity;
    }
    if (!item || list->count == list->capacity) {
        ferry_value_release(item);
        return false;
    }
    list->items[list->count++] = item;
    return true;
}

static ferry_value *take_list(growing_list *list) {
    ferry_value *value = ferry_list_create(list->count, list->items);
    free(list->items);
    return value;
}

static void forget_client(ferry_fold *self) {
    while (self->registers.count > 0) {
        ferry_value_release(self->registers.values[--self->registers.count]);
    }
}

static void finish(ferry_job *job, bool has_stopped) {
    ferry_fold *self = job->fold;
    ferry_value *state = take_list(&self->collected);
    if (self->plan.reduction != FERRY_PLAN_COLLECT) {
        ferry_value_release(state);
        state = self->accumulator ? ferry_accumulator_take_state(self->accumulator)
                                  : self->last ?: ferry_none_create();
    }
    ferry_value *result =
        FERRY_TUPLE(state, take_list(&self->failures), ferry_bool_create(has_stopped));
    job->executor->used_bytes -= self->charged_bytes;
    ferry_registers_clear(&self->registers);
    ferry_accumulator_destroy(self->accumulator);
    ferry_plan_clear(&self->plan);
    ferry_value_release(self->operands);
    free(self);
    job->on_return = ferry_job_end;
    ferry_job_return(job, result);
}

static ferry_status charge(ferry_job *job, size_t size_bytes, ferry_error *error) {
    ferry_status status = ferry_executor_charge(job->executor, size_bytes, error);
    job->fold->charged_bytes += status == FERRY_OK ? size_bytes : 0;
    return status;
}

static void run_steps(ferry_job *job);

// By way of the ready list, so that a long run of clients needs no stack.
static void next_client(ferry_job *job) {
    forget_client(job->fold);
    job->fold->client++;
    job->next = run_steps;
    ferry_job_resume(job);
}

// Whether the job's failure is its own, and not that of a client's step.
static bool is_aborted(const ferry_job *job) {
    return job->is_published || !job->cell || job->workspace->end ||
           job->failure->error.code == FERRY_CANCELLED;
}

// So that a long run of failing clients lets go of the lock now and then, as other work does.
static ferry_status rest(ferry_job *job, ferry_error *error) {
    return FERRY_OK;
}

// Moves the job's failure into the list, and goes on if it may.
static void lose_client(ferry_job *job, bool may_go_on) {
    ferry_fold *self = job->fold;
    ferry_failure *failure = job->failure;
    if (is_aborted(job)) {
        finish(job, true);
        return;
    }
    const ferry_value *details = self->failures.count == 0 ? failure->details : NULL;
    ferry_value *entry =
        FERRY_TUPLE(ferry_int_create((int64_t)self->client), ferry_int_create(failure->error.code),
                    ferry_string_create(failure->error.message),
                    details ? ferry_value_retain(details) : ferry_none_create());
    size_t size_bytes = 0;
    if (!append(&self->failures, entry) ||
        ferry_value_weigh(entry, &size_bytes, NULL) != FERRY_OK ||
        charge(job, size_bytes, NULL) != FERRY_OK) {
        finish(job, true);
        return;
    }
    ferry_failure_release(failure);
    job->failure = NULL;
    if (may_go_on && self->plan.tolerates) {
        ferry_job_work(job, size_bytes, rest, next_client);
    } else {
        finish(job, true);
    }
}

static const ferry_value *input_at(const ferry_fold *self, size_t index) {
    const ferry_value *number = ferry_value_item(self->plan.inputs, index);
    return number ? self->registers.values[number->integer] : NULL;
}

static ferry_status collect(ferry_fold *self, const ferry_value *value, ferry_error *error) {
    if (self->plan.merges && value->kind != FERRY_KIND_LIST) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s is no list of collected values",
                          ferry_phrase_of(value).text);
    }
    bool has_room = self->plan.merges || append(&self->collected, ferry_value_retain(value));
    for (size_t index = 0; has_room && self->plan.merges && index < value->size; index++) {
        has_room = append(&self->collected, ferry_value_retain(value->items[index]));
    }
    return has_room ? FERRY_OK : ferry_fail_memory(error, "the clients' values");
}

static ferry_status reduce(ferry_job *job, ferry_error *error) {
    ferry_fold *self = job->fold;
    const ferry_value *value = input_at(self, 0);
    if (self->plan.reduction == FERRY_PLAN_COLLECT) {
        return collect(self, value, error);
    }
    if (self->plan.reduction == FERRY_PLAN_LAST) {
        ferry_value_release(self->last);
        self->last = ferry_value_retain(value);
        return FERRY_OK;
    }
    return self->plan.merges
               ? ferry_accumulator_merge(self->accumulator, value, error)
               : ferry_accumulator_add(self->accumulator, value, input_at(self, 1), error);
}

static void end_reduce(ferry_job *job) {
    if (job->failure) {
        lose_client(job, false);
    } else {
        next_client(job);
    }
}

static void start_reduce(ferry_job *job) {
    ferry_fold *self = job->fold;
    size_t size_bytes = 0;
    ferry_error cause;
    ferry_status status = ferry_value_weigh(input_at(self, 0), &size_bytes, &cause);
    // Totals count as twice a client's value, which is exact for float32.
    size_t kept_bytes = self->plan.reduction == FERRY_PLAN_COLLECT ? size_bytes
                        : self->has_totals                         ? 0
                                                                   : 2 * size_bytes;
    self->has_totals = true;
    if (status != FERRY_OK || charge(job, kept_bytes, &cause) != FERRY_OK) {
        ferry_job_fail(job, &cause);
    }
    ferry_job_work(job, self->accumulator ? size_bytes : 0, reduce, end_reduce);
}

static void end_call(ferry_job *job) {
    ferry_registers *registers = &job->fold->registers;
    if (job->output) {
        registers->values[registers->count++] = job->output;
    }
    ferry_program_release(job->program);
    ferry_value_release(job->operands);
    ferry_value_release(job->input);
    job->program = NULL;
    job->operands = NULL;
    job->input = NULL;
    job->output = NULL;
    job->has_effects = false;
    run_steps(job);
}

static void start_call(ferry_job *job, const ferry_plan_step *step, ferry_value *args) {
    job->operands = FERRY_TUPLE(ferry_value_retain(step->operand), args, ferry_none_create());
    job->on_return = end_call;
    if (!job->operands) {
        ferry_job_return(job, NULL);
    } else if (step->program) {
        job->program = ferry_program_retain(step->program);
        ferry_interpret(job);
    } else {
        ferry_outbound_call_local(job);
    }
}

static ferry_status check_wanted(const ferry_job *job, ferry_error *error) {
    if (!job->cell) {
        return ferry_fail(error, FERRY_CANCELLED, "nobody can use the result any more");
    }
    bool is_late = job->deadline_ns != FERRY_FOREVER && job->fold->registers.count == 0 &&
                   ferry_now_ns() >= job->deadline_ns;
    return is_late ? ferry_fail(error, FERRY_DEADLINE_EXCEEDED, "the time ran out before its turn")
                   : FERRY_OK;
}

static void run_steps(ferry_job *job) {
    ferry_fold *self = job->fold;
    ferry_registers *registers = &self->registers;
    if (self->client == self->end) {
        finish(job, false);
        return;
    }
    ferry_error cause;
    ferry_status status = check_wanted(job, &cause);
    while (status == FERRY_OK && !job->failure && registers->count < self->plan.step_count) {
        const ferry_plan_step *step = &self->plan.steps[registers->count];
        ferry_value *value = NULL;
        status = ferry_plan_evaluate(step, self->client, registers, self->last, &value, &cause);
        if (status == FERRY_OK && step->kind == FERRY_PLAN_CALL) {
            start_call(job, step, value);
            return;
        }
        registers->values[registers->count++] = value;
    }
    if (status != FERRY_OK) {
        ferry_job_fail(job, &cause);
    }
    if (job->failure) {
        lose_client(job, true);
    } else {
        start_reduce(job);
    }
}

static ferry_status prepare(ferry_job *job, ferry_error *error) {
    ferry_fold *self = job->fold;
    ferry_program_options options = {.may_read_files = !job->workspace->server,
                                     .needs_digest = job->executor->results.max_bytes > 0};
    ferry_status status = ferry_plan_read(&self->plan, self->operands->items[0], self->client,
                                          self->end, options, error);
    if (status != FERRY_OK) {
        return status;
    }
    bool adds = self->plan.reduction <= FERRY_PLAN_MEAN;
    self->accumulator =
        adds ? ferry_accumulator_create(self->plan.reduction == FERRY_PLAN_MEAN) : NULL;
    self->last = ferry_value_retain(self->plan.zero);
    self->registers.values = calloc(self->plan.step_count, sizeof(ferry_value *));
    return self->registers.values && (self->accumulator || !adds)
               ? FERRY_OK
               : ferry_fail_memory(error, "a fold");
}

static void begin(ferry_job *job) {
    if (job->failure) {
        finish(job, true);
    } else {
        run_steps(job);
    }
}

void ferry_fold_start(ferry_job *job) {
    ferry_value *const *operands = job->operands->items;
    int64_t first = ferry_int_get(operands[1]);
    int64_t end = ferry_int_get(operands[2]);
    int64_t timeout_ns = FERRY_MAX(ferry_int_get(operands[3]), 0);
    if (first < 0 || end < first) {
        ferry_error cause;
        ferry_fail(&cause, FERRY_INVALID_ARGUMENT,
                   "there are no clients from %" PRId64 " to %" PRId64, first, end);
        ferry_job_raise(job, &cause);
        return;
    }
    job->fold = calloc(1, sizeof *job->fold);
    if (!job->fold) {
        ferry_job_return(job, NULL);
        return;
    }
    *job->fold =
        (ferry_fold){.operands = job->operands, .client = (size_t)first, .end = (size_t)end};
    job->operands = NULL;
    // No timer goes with this deadline, so the job outlives it and can say how far it came.
    job->deadline_ns = timeout_ns == FERRY_FOREVER ? timeout_ns : ferry_deadline_after(timeout_ns);
    ferry_job_work(job, FERRY_COST_UNKNOWN, prepare, begin);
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
