// Variables. A read shares the tensor, and an update writes in place only while nothing else does.
#include "compute/executor/backlog.h"
#include "compute/executor/operations.h"
#include "compute/executor/variable/contents.h"
#include "compute/executor/variable/loan.h"
#include "value/number.h"
#include "value/path.h"

#include <stdio.h>

typedef struct title {
    char text[96];
} title;

static title title_of(const ferry_value *given) {
    const char *name = ferry_string_get(given, NULL);
    title result = {"the variable"};
    if (name) {
        snprintf(result.text, sizeof result.text, "the variable \"%.64s\"", name);
    }
    return result;
}

// Turns a number in `job->input` into a scalar of `dtype`.
static ferry_status make_scalar(ferry_job *job, const ferry_value *name, ferry_dtype dtype,
                                ferry_error *error) {
    uint8_t element[FERRY_MAX_ELEMENT_BYTES];
    if (!ferry_number_store(job->input, dtype, element)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s holds %s, which %s does not fit",
                          title_of(name).text, ferry_dtype_name(dtype),
                          ferry_phrase_of(job->input).text);
    }
    ferry_value_release(job->input);
    job->input = ferry_tensor_create(dtype, 0, NULL, element);
    return job->input ? FERRY_OK : ferry_fail_memory(error, "a scalar");
}

// A variable reads as an array, whether or not it was last given a scalar that stands for a number.
static ferry_status make_array(ferry_job *job, ferry_error *error) {
    ferry_value *scalar = job->input;
    if (!scalar->is_scalar || ferry_is_text_dtype(scalar->dtype)) {
        return FERRY_OK;
    }
    job->input = ferry_tensor_create(scalar->dtype, 0, NULL, scalar->data);
    ferry_value_release(scalar);
    return job->input ? FERRY_OK : ferry_fail_memory(error, "a scalar");
}

ferry_status ferry_variable_check_start(ferry_job *job, const ferry_value *name,
                                        const ferry_variable *variable, ferry_error *error) {
    FERRY_TRY(make_array(job, error));
    ferry_kind kind = job->input->kind;
    ferry_status status = FERRY_OK;
    if (ferry_is_plain_number(job->input)) {
        status = make_scalar(job, name,
                             kind == FERRY_KIND_BOOL  ? FERRY_DTYPE_BOOL
                             : kind == FERRY_KIND_INT ? FERRY_DTYPE_INT64
                                                      : FERRY_DTYPE_FLOAT64,
                             error);
    } else if (kind != FERRY_KIND_TENSOR && !ferry_map_find(job->input, "optimizer")) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s must start as a tensor, not as %s",
                          title_of(name).text, ferry_phrase_of(job->input).text);
    }
    ferry_contents start;
    if (status == FERRY_OK) {
        status = ferry_contents_parse(job->input, &start, error);
    }
    if (status == FERRY_OK && variable && !ferry_tensors_match(variable->tensor, start.tensor)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s exists as %s, so it cannot be %s",
                          title_of(name).text, ferry_phrase_of(variable->tensor).text,
                          ferry_phrase_of(start.tensor).text);
    }
    return status;
}

// Comes before each change, after which the reads have the old contents to themselves.
static ferry_status part_from_reads(ferry_variable *variable, ferry_error *error) {
    ferry_error cause;
    if (ferry_loan_end(&variable->loan, &cause) != FERRY_OK) {
        return ferry_fail(error, cause.code, "%s cannot change while a read of it is held: %s",
                          title_of(variable->name).text, cause.message);
    }
    return FERRY_OK;
}

static void clear_contents(ferry_variable *variable) {
    ferry_value_release(variable->tensor);
    ferry_value_release(variable->state.moments[0]);
    ferry_value_release(variable->state.moments[1]);
}

// Replaces the tensor and the optimizer's state with those of `job->input`, which was checked.
static ferry_status take_snapshot(ferry_job *job, ferry_variable *variable, ferry_error *error) {
    ferry_contents given;
    ferry_contents_parse(job->input, &given, NULL);
    size_t size_bytes = sizeof *variable + variable->name->size + given.tensor->size;
    for (size_t index = 0; index < FERRY_LENGTH(given.state.moments); index++) {
        size_bytes += ferry_tensor_size_bytes(given.state.moments[index]);
    }
    // The job's share of the budget was for these tensors.
    ferry_executor *executor = job->executor;
    ferry_job_discharge(job);
    executor->used_bytes -= variable->size_bytes;
    ferry_status status = ferry_executor_charge(executor, size_bytes, error);
    if (status == FERRY_OK && (status = part_from_reads(variable, error)) != FERRY_OK) {
        executor->used_bytes -= size_bytes;
    }
    if (status != FERRY_OK) {
        executor->used_bytes += variable->size_bytes;
        return status;
    }
    clear_contents(variable);
    variable->size_bytes = size_bytes;
    variable->tensor = ferry_value_retain(given.tensor);
    variable->state = given.state;
    ferry_value_retain(given.state.moments[0]);
    ferry_value_retain(given.state.moments[1]);
    return FERRY_OK;
}

ferry_status ferry_variable_create(ferry_job *job, const ferry_value *name, ferry_error *error) {
    FERRY_TRY(ferry_variable_check_start(job, name, NULL, error));
    ferry_variable *variable = malloc(sizeof *variable);
    if (!variable) {
        return ferry_fail_memory(error, "a variable");
    }
    *variable = (ferry_variable){
        .references = 1, .executor = job->executor, .name = ferry_value_retain(name)};
    ferry_status status = take_snapshot(job, variable, error);
    if (status != FERRY_OK) {
        ferry_variable_release(variable);
        return status;
    }
    job->resource->variable = variable;
    return FERRY_OK;
}

void ferry_variable_release(ferry_variable *variable) {
    if (variable && --variable->references == 0) {
        variable->executor->used_bytes -= variable->size_bytes;
        ferry_loan_abandon(variable->loan);
        clear_contents(variable);
        ferry_value_release(variable->name);
        free(variable);
    }
}

void ferry_variable_init(ferry_job *job) {
    ferry_error cause;
    ferry_job_return_status(job, ferry_variable_create(job, job->operand, &cause), &cause);
}

// Otherwise the step has ended, or goes on with `retry`.
static bool is_available(ferry_job *job, ferry_continuation *retry) {
    ferry_variable *variable = job->resource->variable;
    if (ferry_resource_refuses(job)) {
        return false;
    }
    if (!variable) {
        ferry_job_raise(job,
                        FERRY_CAUSE(FERRY_FAILED_PRECONDITION, "the variable has no value yet"));
        return false;
    }
    if (variable->is_deleted) {
        ferry_job_raise(
            job, FERRY_CAUSE(FERRY_NOT_FOUND, "%s was deleted", title_of(variable->name).text));
        return false;
    }
    if (variable->is_busy) {
        ferry_job_park(job, &variable->waiters, retry);
    }
    return !variable->is_busy;
}

// The cell of a computation that reads is for its result, and so borrows nothing.
static void lend(ferry_job *job, size_t size_bytes) {
    if (!job->failure && job->cell && job->operation->target == FERRY_RESOURCE_VARIABLE) {
        job->cell->loan =
            ferry_loan_take(&job->resource->variable->loan, job->executor, size_bytes);
    }
}

void ferry_variable_read(ferry_job *job) {
    if (is_available(job, ferry_variable_read)) {
        ferry_variable_report(job, job->resource);
        lend(job, job->resource->variable->tensor->size);
        ferry_job_return(job, ferry_value_retain(job->resource->variable->tensor));
    }
}

void ferry_variable_snapshot(ferry_job *job) {
    if (is_available(job, ferry_variable_snapshot)) {
        const ferry_variable *variable = job->resource->variable;
        ferry_variable_report(job, job->resource);
        lend(job, variable->size_bytes);
        ferry_job_return(job, ferry_contents_describe(variable->tensor, &variable->state));
    }
}

void ferry_variable_restore(ferry_job *job) {
    if (!is_available(job, ferry_variable_restore)) {
        return;
    }
    ferry_variable *variable = job->resource->variable;
    ferry_error cause;
    ferry_status status = ferry_variable_check_start(job, variable->name, variable, &cause);
    ferry_job_return_status(job, status ?: take_snapshot(job, variable, &cause), &cause);
}

static ferry_status check_input(ferry_job *job, ferry_error *error) {
    const ferry_value *tensor = job->resource->variable->tensor;
    const ferry_value *input = job->input;
    if (ferry_is_plain_number(input)) {
        return make_scalar(job, job->resource->variable->name, tensor->dtype, error);
    }
    if (input->kind != FERRY_KIND_TENSOR || input->dtype != tensor->dtype ||
        (input->rank > 0 && !ferry_tensors_match(input, tensor))) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s is %s, so it cannot be updated with %s",
                          title_of(job->resource->variable->name).text,
                          ferry_phrase_of(tensor).text, ferry_phrase_of(input).text);
    }
    return make_array(job, error);
}

static bool is_sole_owner(const ferry_value *tensor) {
    return atomic_load(&tensor->references) == 1 &&
           (!tensor->buffer || atomic_load(&tensor->buffer->references) == 1) &&
           (uintptr_t)tensor->data % sizeof(double) == 0;
}

// Puts the tensor that an update writes into `job->output`. A busy variable gains no readers.
static ferry_status make_output(ferry_job *job, ferry_error *error) {
    ferry_value *tensor = job->resource->variable->tensor;
    job->output = is_sole_owner(tensor)
                      ? ferry_value_retain(tensor)
                      : ferry_tensor_create(tensor->dtype, tensor->rank, tensor->shape, NULL);
    return job->output ? FERRY_OK : ferry_fail_memory(error, "a variable's new value");
}

static void replace(ferry_variable *variable, ferry_value *tensor) {
    ferry_value_release(variable->tensor);
    variable->tensor = tensor;
}

// An update that ran counts even if its job failed meanwhile, as it may have been in place.
static void end_update(ferry_job *job) {
    ferry_variable *variable = job->resource->variable;
    if (job->output) {
        replace(variable, job->output);
    }
    variable->is_busy = false;
    ferry_jobs_resume(&variable->waiters);
    ferry_job_return(job, ferry_none_create());
}

static void update(ferry_job *job, ferry_work *work) {
    ferry_variable *variable = job->resource->variable;
    ferry_error cause;
    if (part_from_reads(variable, &cause) != FERRY_OK) {
        ferry_job_raise(job, &cause);
        return;
    }
    variable->is_busy = true;
    ferry_job_work(job, variable->tensor->size, work, end_update);
}

static ferry_status fill(ferry_job *job, ferry_error *error) {
    FERRY_TRY(make_output(job, error));
    ferry_tensor_set_all(job->output, job->input);
    return FERRY_OK;
}

void ferry_variable_assign(ferry_job *job) {
    if (!is_available(job, ferry_variable_assign)) {
        return;
    }
    ferry_variable *variable = job->resource->variable;
    ferry_error cause;
    if (check_input(job, &cause) != FERRY_OK || part_from_reads(variable, &cause) != FERRY_OK) {
        ferry_job_raise(job, &cause);
    } else if (job->input->rank == variable->tensor->rank) {
        replace(variable, ferry_value_retain(job->input));
        ferry_job_return(job, ferry_none_create());
    } else {
        update(job, fill);
    }
}

static ferry_status add(ferry_job *job, ferry_error *error) {
    FERRY_TRY(make_output(job, error));
    ferry_tensor_add(job->output, job->resource->variable->tensor, job->input);
    return FERRY_OK;
}

void ferry_variable_assign_add(ferry_job *job) {
    if (!is_available(job, ferry_variable_assign_add)) {
        return;
    }
    ferry_error cause;
    ferry_dtype dtype = job->resource->variable->tensor->dtype;
    ferry_status status =
        dtype == FERRY_DTYPE_BOOL || !ferry_has_arithmetic(dtype)
            ? ferry_fail(&cause, FERRY_INVALID_ARGUMENT, "%s holds %s, which cannot be added to",
                         title_of(job->resource->variable->name).text,
                         dtype == FERRY_DTYPE_BOOL ? "bools" : ferry_dtype_name(dtype))
            : check_input(job, &cause);
    if (status == FERRY_OK) {
        update(job, add);
    } else {
        ferry_job_raise(job, &cause);
    }
}

static ferry_status add_moments(ferry_variable *variable, size_t count, ferry_error *error) {
    const ferry_value *tensor = variable->tensor;
    ferry_dtype dtype = ferry_moment_dtype(tensor->dtype);
    if (dtype == FERRY_DTYPE_COUNT) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s holds %s, and only floats of 16 bits or more take gradients",
                          title_of(variable->name).text, ferry_dtype_name(tensor->dtype));
    }
    ferry_value **moments = variable->state.moments;
    for (size_t index = 0; index < count; index++) {
        if (moments[index]) {
            continue;
        }
        ferry_value *moment = ferry_tensor_create(dtype, tensor->rank, tensor->shape, NULL);
        ferry_status status = moment
                                  ? ferry_executor_charge(variable->executor, moment->size, error)
                                  : ferry_fail_memory(error, "an optimizer's state");
        if (status != FERRY_OK) {
            ferry_value_release(moment);
            return status;
        }
        moments[index] = moment;
        variable->size_bytes += moment->size;
    }
    return FERRY_OK;
}

static ferry_status descend(ferry_job *job, ferry_error *error) {
    ferry_variable *variable = job->resource->variable;
    // A step writes the moments in place, and a snapshot may share them.
    for (size_t index = 0; index < ferry_optimizer_moment_count(&job->optimizer); index++) {
        ferry_value **moment = &variable->state.moments[index];
        if (!is_sole_owner(*moment)) {
            ferry_value *copy = ferry_value_copy(*moment);
            if (!copy) {
                return ferry_fail_memory(error, "an optimizer's state");
            }
            ferry_value_release(*moment);
            *moment = copy;
        }
    }
    FERRY_TRY(make_output(job, error));
    ferry_optimizer_step(&job->optimizer, &variable->state, job->output, variable->tensor,
                         job->input);
    return FERRY_OK;
}

void ferry_variable_apply_gradient(ferry_job *job) {
    if (!is_available(job, ferry_variable_apply_gradient)) {
        return;
    }
    ferry_error cause;
    if (ferry_optimizer_parse(job->operand, &job->optimizer, &cause) == FERRY_OK &&
        check_input(job, &cause) == FERRY_OK &&
        add_moments(job->resource->variable, ferry_optimizer_moment_count(&job->optimizer),
                    &cause) == FERRY_OK) {
        update(job, descend);
    } else {
        ferry_job_raise(job, &cause);
    }
}
