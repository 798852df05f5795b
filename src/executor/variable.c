// Variables. A read shares the tensor, and an update writes in place only while nothing else does.
#include "executor/resource.h"
#include "value/collate.h"
#include "value/number.h"
#include "value/path.h"

#include <stdio.h>

typedef struct title {
    char text[96];
} title;

static title title_of(const ferry_resource *resource) {
    const char *name = ferry_string_get(resource->variable.name, NULL);
    title result = {"the variable"};
    if (name) {
        snprintf(result.text, sizeof result.text, "the variable \"%.64s\"", name);
    }
    return result;
}

static bool is_plain_number(const ferry_value *value) {
    return ferry_is_number(value) || value->kind == FERRY_KIND_BOOL;
}

// Turns a number in `job->input` into a scalar of `dtype`.
static ferry_status make_scalar(ferry_job *job, ferry_dtype dtype, ferry_error *error) {
    uint8_t element[FERRY_MAX_ELEMENT_BYTES];
    if (!ferry_number_store(job->input, dtype, element)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s holds %s, which %s does not fit",
                          title_of(job->resource).text, ferry_dtype_name(dtype),
                          ferry_phrase_of(job->input).text);
    }
    ferry_value_release(job->input);
    job->input = ferry_tensor_create(dtype, 0, NULL, element);
    return job->input ? FERRY_OK : ferry_fail_memory(error, "a scalar");
}

static ferry_status init(ferry_job *job, ferry_error *error) {
    ferry_variable *variable = &job->resource->variable;
    variable->name = ferry_value_retain(job->operand);
    ferry_kind kind = job->input->kind;
    ferry_status status = FERRY_OK;
    if (is_plain_number(job->input)) {
        status = make_scalar(job,
                             kind == FERRY_KIND_BOOL  ? FERRY_DTYPE_BOOL
                             : kind == FERRY_KIND_INT ? FERRY_DTYPE_INT64
                                                      : FERRY_DTYPE_FLOAT64,
                             error);
    } else if (kind != FERRY_KIND_TENSOR) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "%s must start as a tensor, not as %s",
                          title_of(job->resource).text, ferry_phrase_of(job->input).text);
    }
    if (status == FERRY_OK) {
        // The job's share of the budget was for this tensor.
        job->executor->used_bytes -= job->size_bytes;
        job->size_bytes = 0;
        status =
            ferry_resource_charge(job->resource, job->input->size + variable->name->size, error);
    }
    variable->tensor = status == FERRY_OK ? ferry_value_retain(job->input) : NULL;
    return status;
}

void ferry_variable_init(ferry_job *job) {
    ferry_error cause;
    if (init(job, &cause) != FERRY_OK) {
        ferry_job_fail(job, &cause);
    }
    ferry_job_return(job, ferry_none_create());
}

// Otherwise the step has ended, or goes on with `retry`.
static bool is_available(ferry_job *job, ferry_continuation *retry) {
    ferry_variable *variable = &job->resource->variable;
    if (ferry_resource_refuses(job)) {
        return false;
    }
    if (!variable->tensor) {
        ferry_error cause;
        ferry_fail(&cause, FERRY_FAILED_PRECONDITION, "the variable has no value yet");
        ferry_job_raise(job, &cause);
        return false;
    }
    if (variable->is_busy) {
        ferry_job_park(job, &variable->waiters, retry);
    }
    return !variable->is_busy;
}

static void report(ferry_job *job, ferry_variable *variable) {
    if (!job->failure && variable->update_failure && variable->update_serial < job->serial) {
        job->failure = variable->update_failure;
        variable->update_failure = NULL;
    }
}

void ferry_variable_read(ferry_job *job) {
    if (is_available(job, ferry_variable_read)) {
        report(job, &job->resource->variable);
        ferry_job_return(job, ferry_value_retain(job->resource->variable.tensor));
    }
}

static ferry_status check_input(ferry_job *job, ferry_error *error) {
    const ferry_value *tensor = job->resource->variable.tensor;
    const ferry_value *input = job->input;
    if (is_plain_number(input)) {
        return make_scalar(job, tensor->dtype, error);
    }
    if (input->kind != FERRY_KIND_TENSOR || input->dtype != tensor->dtype ||
        (input->rank > 0 &&
         (input->rank != tensor->rank ||
          memcmp(input->shape, tensor->shape, input->rank * sizeof(int64_t)) != 0))) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s is %s, so it cannot be updated with %s", title_of(job->resource).text,
                          ferry_phrase_of(tensor).text, ferry_phrase_of(input).text);
    }
    return FERRY_OK;
}

static bool is_sole_owner(const ferry_value *tensor) {
    return atomic_load(&tensor->references) == 1 &&
           (!tensor->buffer || atomic_load(&tensor->buffer->references) == 1) &&
           (uintptr_t)tensor->data % sizeof(double) == 0;
}

// Puts the tensor that an update writes into `job->output`. A busy variable gains no readers.
static ferry_status make_output(ferry_job *job, ferry_error *error) {
    ferry_value *tensor = job->resource->variable.tensor;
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
    ferry_variable *variable = &job->resource->variable;
    if (job->output) {
        replace(variable, job->output);
    }
    variable->is_busy = false;
    ferry_jobs_resume(&variable->waiters);
    ferry_job_return(job, ferry_none_create());
}

static void update(ferry_job *job, ferry_work *work) {
    ferry_variable *variable = &job->resource->variable;
    variable->is_busy = true;
    ferry_job_work(job, variable->tensor->size, work, end_update);
}

static ferry_status fill(ferry_job *job, ferry_error *error) {
    ferry_status status = make_output(job, error);
    if (status == FERRY_OK) {
        ferry_tensor_fill(job->output, job->input);
    }
    return status;
}

void ferry_variable_assign(ferry_job *job) {
    if (!is_available(job, ferry_variable_assign)) {
        return;
    }
    ferry_variable *variable = &job->resource->variable;
    ferry_error cause;
    if (check_input(job, &cause) != FERRY_OK) {
        ferry_job_raise(job, &cause);
    } else if (job->input->rank == variable->tensor->rank) {
        replace(variable, ferry_value_retain(job->input));
        ferry_job_return(job, ferry_none_create());
    } else {
        update(job, fill);
    }
}

static ferry_status add(ferry_job *job, ferry_error *error) {
    ferry_status status = make_output(job, error);
    if (status == FERRY_OK) {
        ferry_tensor_add(job->output, job->resource->variable.tensor, job->input);
    }
    return status;
}

void ferry_variable_assign_add(ferry_job *job) {
    if (!is_available(job, ferry_variable_assign_add)) {
        return;
    }
    ferry_error cause;
    ferry_status status =
        job->resource->variable.tensor->dtype == FERRY_DTYPE_BOOL
            ? ferry_fail(&cause, FERRY_INVALID_ARGUMENT, "%s holds bools, which cannot be added to",
                         title_of(job->resource).text)
            : check_input(job, &cause);
    if (status == FERRY_OK) {
        update(job, add);
    } else {
        ferry_job_raise(job, &cause);
    }
}

static ferry_status add_moments(ferry_resource *resource, size_t count, ferry_error *error) {
    const ferry_value *tensor = resource->variable.tensor;
    ferry_dtype dtype = ferry_moment_dtype(tensor->dtype);
    if (dtype == FERRY_DTYPE_COUNT) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "%s holds %s, and only floats take gradients", title_of(resource).text,
                          ferry_dtype_name(tensor->dtype));
    }
    ferry_value **moments = resource->variable.state.moments;
    for (size_t index = 0; index < count; index++) {
        if (moments[index]) {
            continue;
        }
        ferry_value *moment = ferry_tensor_create(dtype, tensor->rank, tensor->shape, NULL);
        ferry_status status = moment ? ferry_resource_charge(resource, moment->size, error)
                                     : ferry_fail_memory(error, "an optimizer's state");
        if (status != FERRY_OK) {
            ferry_value_release(moment);
            return status;
        }
        moments[index] = moment;
    }
    return FERRY_OK;
}

static ferry_status descend(ferry_job *job, ferry_error *error) {
    ferry_variable *variable = &job->resource->variable;
    ferry_status status = make_output(job, error);
    if (status == FERRY_OK) {
        ferry_optimizer_step(&job->optimizer, &variable->state, job->output, variable->tensor,
                             job->input);
    }
    return status;
}

void ferry_variable_apply_gradient(ferry_job *job) {
    if (!is_available(job, ferry_variable_apply_gradient)) {
        return;
    }
    ferry_error cause;
    if (ferry_optimizer_parse(job->operand, &job->optimizer, &cause) == FERRY_OK &&
        check_input(job, &cause) == FERRY_OK &&
        add_moments(job->resource, ferry_optimizer_moment_count(&job->optimizer), &cause) ==
            FERRY_OK) {
        update(job, descend);
    } else {
        ferry_job_raise(job, &cause);
    }
}

void ferry_variable_note_failure(ferry_job *job) {
    ferry_variable *variable = job->resource ? &job->resource->variable : NULL;
    if (!variable && !job->workspace->update_failure) {
        job->workspace->update_failure = ferry_failure_retain(job->failure);
    } else if (variable && (!variable->update_failure || job->serial < variable->update_serial)) {
        ferry_failure_release(variable->update_failure);
        variable->update_failure = ferry_failure_retain(job->failure);
        variable->update_serial = job->serial;
    }
}

void ferry_variables_report(ferry_job *job) {
    job->failure = job->workspace->update_failure;
    job->workspace->update_failure = NULL;
    FERRY_LIST_EACH (node, &job->workspace->resources) {
        ferry_resource *resource = FERRY_OWNER(node, ferry_resource, node);
        if (resource->kind == FERRY_RESOURCE_VARIABLE) {
            report(job, &resource->variable);
        }
    }
}

void ferry_variable_clear(ferry_resource *resource) {
    ferry_variable *variable = &resource->variable;
    // A variable that could not be made has reported that at each use.
    if (resource->workspace->update_failure || resource->failure) {
        ferry_failure_release(variable->update_failure);
    } else {
        resource->workspace->update_failure = variable->update_failure;
    }
    ferry_value_release(variable->tensor);
    ferry_value_release(variable->name);
    ferry_value_release(variable->state.moments[0]);
    ferry_value_release(variable->state.moments[1]);
}
