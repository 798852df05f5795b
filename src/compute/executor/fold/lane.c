// A lane's steps are its clients' calls. So a client costs no cell and no message, and the thread
// that ends one client's call starts the next.
#include "compute/executor/fold/lane.h"

#include "compute/executor/program/outbound.h"
#include "value/path.h"

// What a client's notes may weigh, and all of a fold's together.
#define MAX_NOTE_BYTES (4 * FERRY_KIB)
#define MAX_NOTES_BYTES (64 * FERRY_MIB)

static void forget_client(ferry_lane *self) {
    while (self->registers.count > 0) {
        ferry_value_release(self->registers.values[--self->registers.count]);
    }
    self->has_client = false;
    self->is_reducing = false;
}

static void leave(ferry_lane *self) {
    if (self->job && --self->fold->running_count == 0) {
        ferry_jobs_resume(&self->fold->parked);
    }
    self->job = NULL;
}

void ferry_lane_drop(ferry_lane *lane, ferry_failure *cause) {
    ferry_job *job = lane->job;
    leave(lane);
    ferry_job_abort_with(job, cause);
}

static void end_lane(ferry_job *job) {
    ferry_lane *self = job->lane;
    leave(self);
    ferry_registers_clear(&self->registers);
    ferry_fold_release(self->fold);
    ferry_job_end(job);
}

static void run_steps(ferry_job *job);

static void start_client(ferry_job *job) {
    ferry_lane *self = job->lane;
    if (job->deadline_ns != FERRY_FOREVER && ferry_now_ns() >= job->deadline_ns) {
        self->fold->is_late = true;
        self->fold->is_over = true;
    }
    if (job->failure && self->job) {
        ferry_fold_fail(self->fold, job->failure);
    }
    if (self->fold->is_over || self->range->next == self->range->end) {
        end_lane(job);
        return;
    }
    self->client = self->range->next++;
    self->has_client = true;
    run_steps(job);
}

// By way of the ready list, so that a long run of clients needs no stack.
static void next_client(ferry_job *job) {
    forget_client(job->lane);
    job->next = start_client;
    ferry_job_resume(job);
}

// So that a long run of failing clients lets go of the lock now and then, as other work does.
static ferry_status rest(ferry_job *job, ferry_error *error) {
    return FERRY_OK;
}

// Moves the job's failure into the fold's list, and goes on if it may.
static void lose_client(ferry_job *job, bool is_tolerated) {
    ferry_lane *self = job->lane;
    ferry_failure *failure = job->failure;
    // With details it is the error of the client's handler, whatever the code.
    bool is_cancelled = failure->error.code == FERRY_CANCELLED && !failure->details;
    bool is_aborted = job->is_published || job->workspace->end || is_cancelled;
    if (self->job && is_aborted) {
        ferry_fold_fail(self->fold, failure);
    } else if (self->job &&
               ferry_fold_blame(self->fold, job->executor, self->client, failure, is_tolerated)) {
        ferry_failure_release(failure);
        job->failure = NULL;
        forget_client(self);
        ferry_job_work(job, sizeof *failure, rest, next_client);
        return;
    }
    end_lane(job);
}

static const ferry_value *register_at(const ferry_lane *self, const ferry_value *numbers,
                                      size_t index) {
    const ferry_value *number = ferry_value_item(numbers, index);
    return number ? self->registers.values[number->integer] : NULL;
}

static bool fits(const ferry_value *value, size_t max_bytes) {
    size_t size_bytes = 0;
    return ferry_value_weigh(value, &size_bytes, NULL) == FERRY_OK && size_bytes <= max_bytes;
}

// Copies, because a small tensor can be a view of a large buffer.
static ferry_value *note_create(const ferry_value *value, size_t max_bytes) {
    if (fits(value, max_bytes)) {
        return ferry_value_copy(value);
    }
    size_t count = ferry_value_count(value);
    size_t kept_count = 0;
    for (size_t index = 0; index < count; index++) {
        kept_count += fits(*ferry_item_place(value, index), max_bytes / count);
    }
    ferry_value *pairs = ferry_container_create(FERRY_KIND_LIST, kept_count);
    for (size_t index = 0, kept = 0; pairs && kept < kept_count; index++) {
        const ferry_value *item = *ferry_item_place(value, index);
        if (!fits(item, max_bytes / count)) {
            continue;
        }
        ferry_value *key = value->kind == FERRY_KIND_MAP ? ferry_value_copy(value->items[2 * index])
                                                         : ferry_int_create((int64_t)index);
        pairs->items[kept++] = FERRY_TUPLE(key, ferry_value_copy(item));
    }
    return ferry_container_finish(pairs);
}

// Notes are a convenience, so a fold with no room for them goes on without any.
static void take_notes(ferry_job *job) {
    ferry_lane *self = job->lane;
    ferry_fold *fold = self->fold;
    size_t count = ferry_value_count(fold->plan.notes);
    size_t max_bytes = FERRY_MIN(MAX_NOTES_BYTES / (fold->end - fold->first), MAX_NOTE_BYTES);
    ferry_value *notes = ferry_container_create(FERRY_KIND_TUPLE, count);
    fold->notes[self->client - fold->first] = notes;
    bool has_room = notes;
    for (size_t index = 0; has_room && index < count; index++) {
        const ferry_value *value = register_at(self, fold->plan.notes, index);
        bool is_whole = fits(value, max_bytes / count);
        int64_t length = value->kind == FERRY_KIND_MAP ? 0 : (int64_t)ferry_value_count(value);
        notes->items[index] = FERRY_TUPLE(is_whole ? ferry_none_create() : ferry_int_create(length),
                                          note_create(value, max_bytes / count));
        has_room = notes->items[index];
    }
    size_t size_bytes = 0;
    if (!has_room || ferry_value_weigh(notes, &size_bytes, NULL) != FERRY_OK ||
        ferry_fold_charge(fold, job->executor, size_bytes, NULL) != FERRY_OK) {
        ferry_fold_forget_notes(fold);
    }
}

static ferry_status reduce(ferry_job *job, ferry_error *error) {
    ferry_lane *self = job->lane;
    const ferry_plan *plan = &self->fold->plan;
    const ferry_value *value = register_at(self, plan->inputs, 0);
    if (plan->reduction == FERRY_PLAN_COLLECT) {
        if (plan->merges && value->kind != FERRY_KIND_LIST) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s is no list of collected values",
                              ferry_phrase_of(value).text);
        }
        self->fold->collected[self->client - self->fold->first] = ferry_value_retain(value);
        return FERRY_OK;
    }
    if (plan->reduction == FERRY_PLAN_LAST) {
        ferry_value_release(self->last);
        self->last = ferry_value_retain(value);
        return FERRY_OK;
    }
    return plan->merges ? ferry_accumulator_merge(self->accumulator, value, error)
                        : ferry_accumulator_add(self->accumulator, value,
                                                register_at(self, plan->inputs, 1), error);
}

static void end_reduce(ferry_job *job) {
    if (job->failure) {
        lose_client(job, false);
        return;
    }
    if (job->lane->fold->notes) {
        take_notes(job);
    }
    next_client(job);
}

static void start_reduce(ferry_job *job) {
    ferry_lane *self = job->lane;
    ferry_fold *fold = self->fold;
    size_t size_bytes = 0;
    ferry_error cause;
    ferry_status status =
        ferry_value_weigh(register_at(self, fold->plan.inputs, 0), &size_bytes, &cause);
    // Totals count as twice a client's value, which is exact for float32.
    size_t kept_bytes = fold->collected ? size_bytes : self->has_totals ? 0 : 2 * size_bytes;
    self->first_added = self->has_totals ? self->first_added : self->client;
    self->has_totals = true;
    self->is_reducing = true;
    if (status != FERRY_OK ||
        ferry_fold_charge(fold, job->executor, kept_bytes, &cause) != FERRY_OK) {
        ferry_job_fail(job, &cause);
    }
    ferry_job_work(job, self->accumulator ? size_bytes : 0, reduce, end_reduce);
}

static void end_call(ferry_job *job) {
    ferry_registers *registers = &job->lane->registers;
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

// For the step that has just written its register.
static ferry_status check_finite(ferry_job *job, ferry_error *error) {
    const ferry_lane *self = job->lane;
    const ferry_value *inputs = self->fold->plan.steps[self->registers.count - 1].inputs;
    return ferry_accumulator_check_finite(register_at(self, inputs, 0),
                                          register_at(self, inputs, 1), error);
}

static void run_steps_later(ferry_job *job) {
    job->next = run_steps;
    ferry_job_resume(job);
}

static void run_steps(ferry_job *job) {
    ferry_lane *self = job->lane;
    const ferry_plan *plan = &self->fold->plan;
    ferry_registers *registers = &self->registers;
    while (!job->failure && registers->count < plan->step_count) {
        const ferry_plan_step *step = &plan->steps[registers->count];
        ferry_value *value = NULL;
        ferry_error cause;
        ferry_status status =
            ferry_plan_evaluate(step, self->client, registers, self->last, &value, &cause);
        if (status == FERRY_OK && step->kind == FERRY_PLAN_CALL) {
            start_call(job, step, value);
            return;
        }
        registers->values[registers->count++] = value;
        if (status != FERRY_OK) {
            ferry_job_fail(job, &cause);
        } else if (step->kind == FERRY_PLAN_FINITE) {
            ferry_job_work(job, ferry_value_weight(value), check_finite, run_steps_later);
            return;
        }
    }
    if (job->failure) {
        lose_client(job, plan->tolerates);
    } else {
        start_reduce(job);
    }
}

bool ferry_lane_start(ferry_lane *lane, const ferry_job *owner) {
    ferry_fold *fold = lane->fold;
    bool adds = fold->plan.reduction <= FERRY_PLAN_MEAN;
    lane->accumulator =
        adds ? ferry_accumulator_create(fold->plan.reduction == FERRY_PLAN_MEAN) : NULL;
    lane->last = ferry_value_retain(fold->plan.zero);
    ferry_value **registers = calloc(fold->plan.step_count, sizeof(ferry_value *));
    ferry_job *job = malloc(sizeof *job);
    if (!registers || !job || (adds && !lane->accumulator)) {
        free(registers);
        free(job);
        return false;
    }
    *job = (ferry_job){.workspace = owner->workspace,
                       .executor = owner->executor,
                       .operation = owner->operation,
                       .id = owner->id,
                       .serial = owner->serial,
                       .arrived_ns = owner->arrived_ns,
                       .deadline_ns = owner->deadline_ns,
                       .lane = lane,
                       .next = start_client};
    job->workspace->references++;
    ferry_list_append(&job->workspace->jobs, &job->in_workspace);
    lane->registers.values = registers;
    lane->job = job;
    fold->references++;
    fold->running_count++;
    ferry_job_resume(job);
    return true;
}
