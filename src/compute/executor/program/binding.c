#include "compute/executor/program/binding.h"

#include "value/spec.h"

static bool is_batched(const ferry_method_options *options) {
    return options->batch_size > 0 && options->collate != FERRY_COLLATE_NONE;
}

// Fails unless the batch axes of `specs` take any number of rows, or just one.
static ferry_status check_batch_axes(ferry_binding *self, const ferry_value *specs,
                                     const ferry_rule *rule, const ferry_path *path,
                                     ferry_error *error) {
    if (specs->kind == FERRY_KIND_SPEC && !ferry_rule_is_shared(rule)) {
        if (ferry_rule_has_axis(rule)) {
            FERRY_TRY(ferry_rule_check_axis(rule, specs->rank, path, error));
        }
        int axis = ferry_rows_axis_of(rule, specs->rank);
        if (axis < 0 || (specs->shape[axis] != FERRY_ANY_LENGTH && specs->shape[axis] != 1)) {
            return ferry_fail_at(error, path,
                                 "is %s, but a computation that is served in batches needs %s of "
                                 "any length. %s can name another axis, or none",
                                 ferry_phrase_of(specs).text,
                                 axis > 0 ? "a batch axis" : "a first axis",
                                 ferry_option("in_axes"));
        }
        self->takes_one_row |= specs->shape[axis] == 1;
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < ferry_value_count(specs); index++) {
        ferry_path step = {.parent = path, .container = specs, .index = index};
        ferry_rule inner = ferry_rule_item(rule, specs, index);
        status = check_batch_axes(self, *ferry_item_place(specs, index), &inner, &step, error);
    }
    return status;
}

// One call's specs from a batch's. NULL when memory runs out.
static ferry_value *unbatch(const ferry_value *specs, const ferry_rule *rule,
                            const ferry_method_options *options) {
    if (ferry_is_container(specs)) {
        ferry_value *copy = ferry_container_create_like(specs);
        for (size_t index = 0; copy && index < specs->size; index++) {
            ferry_rule inner = ferry_rule_item(rule, specs, index);
            *ferry_item_place(copy, index) =
                unbatch(*ferry_item_place(specs, index), &inner, options);
        }
        return ferry_container_finish(copy);
    }
    bool has_rows = specs->kind == FERRY_KIND_SPEC && is_batched(options);
    int rows_axis = has_rows ? ferry_rows_axis_of(rule, specs->rank) : -1;
    if (rows_axis < 0) {
        return ferry_value_retain(specs);
    }
    int64_t shape[FERRY_MAX_RANK];
    const char *names[FERRY_MAX_RANK];
    size_t rank = 0;
    for (int axis = 0; axis < specs->rank; axis++) {
        if (axis != rows_axis || options->collate != FERRY_COLLATE_STACK) {
            shape[rank] = axis == rows_axis ? FERRY_ANY_LENGTH : specs->shape[axis];
            names[rank++] = ferry_spec_axis_name(specs, (size_t)axis);
        }
    }
    return ferry_spec_create_named(specs->dtype, rank, shape, names);
}

static bool has_full_signature(const ferry_program *program) {
    for (size_t index = 0; index < program->signature->size; index++) {
        if (program->signature->items[index]->kind == FERRY_KIND_BOOL) {
            return false;
        }
    }
    return true;
}

void ferry_binding_set_specs(ferry_binding *binding, ferry_value *signature, ferry_value *returns) {
    if (signature) {
        ferry_value_release(binding->signature);
        binding->options.signature = binding->signature = signature;
    }
    if (returns) {
        ferry_value_release(binding->returns);
        binding->options.returns = binding->returns = returns;
    }
}

static ferry_status derive_specs(ferry_binding *self, const ferry_program *program,
                                 ferry_error *error) {
    const ferry_method_options *options = &self->options;
    bool derives_signature = !options->signature && has_full_signature(program);
    self->derives_returns = !options->returns && program->returns->kind != FERRY_KIND_NONE;
    ferry_value *signature =
        derives_signature ? ferry_specs_loosen(unbatch(program->signature, &self->args, options))
                          : NULL;
    ferry_value *returns =
        self->derives_returns
            ? ferry_specs_loosen(unbatch(program->returns, &self->result, options))
            : NULL;
    ferry_binding_set_specs(self, signature, returns);
    // Unless the graph is read, only that check keeps a padded length from a caller.
    self->options.returns_are_hints |=
        self->derives_returns && !(self->collating.pad && options->check_rows == FERRY_TOGGLE_OFF);
    if (program->defaults) {
        const ferry_rule *rule = self->axes_plan ? &self->axes_plan->kwargs : NULL;
        self->options.keywords = self->keywords = unbatch(program->defaults, rule, options);
        if (!self->keywords) {
            return ferry_fail_memory(error, "a method");
        }
    }
    return derives_signature == !!signature && self->derives_returns == !!returns
               ? FERRY_OK
               : ferry_fail_memory(error, "a method");
}

// The specs depend on the axes, so those are read first and without them.
static ferry_status read_axes(ferry_binding *self, ferry_error *error) {
    ferry_method_options options = self->options;
    options.collating = &(ferry_collate_options){.in_axes = self->collating.in_axes,
                                                 .out_axes = self->collating.out_axes};
    options.signature = options.returns = NULL;
    FERRY_TRY(ferry_plan_create(&options, &self->axes_plan, error));
    if (self->axes_plan) {
        self->args = self->axes_plan->args;
        self->result = self->axes_plan->result;
    }
    return FERRY_OK;
}

// Checks all that concerns the arguments, so that a mistake is refused even if the option turns out
// to go unused. What the results need is known only once the graph has been read.
static ferry_status read_padding(ferry_binding *self, ferry_error *error) {
    ferry_method_options options = self->options;
    ferry_collate_options collating = self->collating;
    collating.out_axes = NULL;
    options.collating = &collating;
    options.returns = ferry_none_create(); // Which fits any padding.
    ferry_status status = ferry_plan_create(&options, &self->pad_plan, error);
    if (self->pad_plan) {
        self->args = self->pad_plan->args;
    }
    if (!self->pad_plan || !self->pad_plan->pads) {
        ferry_binding_stop_padding(self);
    }
    return status;
}

void ferry_binding_stop_padding(ferry_binding *binding) {
    binding->collating.pad = NULL;
    binding->collating.buckets = NULL;
    binding->collating.max_batch_elements = 0;
}

static void keep_only_axes(ferry_binding *self) {
    self->collating = (ferry_collate_options){.in_axes = self->collating.in_axes,
                                              .out_axes = self->collating.out_axes};
    self->options.batch_size = 1;
    self->options.max_wait_ns = 0;
}

void ferry_binding_run_alone(ferry_binding *binding) {
    keep_only_axes(binding);
    // A state keeps its rows only if calls are still joined.
    if (binding->options.collate != FERRY_COLLATE_STACK && !binding->options.state) {
        binding->options.batch_size = 0;
        binding->options.collating = NULL;
    }
}

bool ferry_binding_changes_calls(const ferry_binding *binding) {
    const ferry_method_options *options = &binding->options;
    return is_batched(options) && !binding->takes_one_row &&
           (options->collate == FERRY_COLLATE_CONCAT || options->batch_size > 1 ||
            binding->collating.pad || binding->collating.allowed_batch_sizes);
}

// From here on the state is an argument and a result like the others.
static ferry_status read_state(ferry_binding *self, const ferry_program *program,
                               ferry_error *error) {
    ferry_method_options *options = &self->options;
    if (options->signature && ferry_value_count(options->signature) != program->signature->size) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the signature of a computation has an entry for its state too");
    }
    if (options->state->initial && options->returns) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a computation with an initial state describes its own result, so it "
                          "takes no %s",
                          ferry_option("returns="));
    }
    FERRY_TRY(
        ferry_state_collating_init(&self->state_collating, options, program->signature, error));
    self->collating = self->state_collating.options;
    options->collating = &self->collating;
    bool is_pair = program->result->kind == FERRY_KIND_TUPLE && program->result->size == 2;
    if (options->state->feedback ? program->result->kind != FERRY_KIND_MAP : !is_pair) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a computation with a state returns (result, new_state), or has named "
                          "outputs that %s maps its inputs to, and one more for callers",
                          ferry_option("state"));
    }
    return FERRY_OK;
}

void ferry_binding_finish(ferry_binding *binding) {
    ferry_method_options *options = &binding->options;
    if (options->state && options->state->initial) {
        options->returns = ferry_value_item(options->returns, 0);
    }
}

ferry_status ferry_binding_init(ferry_binding *binding, const char *name,
                                const ferry_program *program, const ferry_method_options *options,
                                ferry_error *error) {
    *binding = (ferry_binding){
        .options = options ? *options : (ferry_method_options){0},
        .parameters = calloc(program->parameters->size + 1, sizeof(char *)),
    };
    if (!binding->parameters) {
        return ferry_fail_memory(error, "a method");
    }
    for (size_t index = 0; index < program->parameters->size; index++) {
        binding->parameters[index] = ferry_string_get(program->parameters->items[index], NULL);
    }
    ferry_method_options *own = &binding->options;
    own->parameters = own->parameters ?: binding->parameters;
    own->keywords = program->defaults;
    own->result_name =
        own->result_name ?: ferry_string_get(ferry_map_find(program->value, "result_name"), NULL);
    if (own->collating) {
        binding->collating = *own->collating;
        own->collating = &binding->collating;
    }
    // A model's only output is the whole result, but still has its name.
    const ferry_value *out_axes = binding->collating.out_axes;
    if (own->result_name && !ferry_is_container(program->result) &&
        ferry_value_count(out_axes) == 1) {
        binding->collating.out_axes = ferry_map_find(out_axes, own->result_name) ?: out_axes;
    }
    if (own->state) {
        FERRY_TRY(read_state(binding, program, error));
    }
    if (!is_batched(own)) {
        return derive_specs(binding, program, error);
    }
    if (own->collate == FERRY_COLLATE_LIST) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a computation takes tensors, so its calls are stacked or joined, not "
                          "collated as lists");
    }
    FERRY_TRY(read_axes(binding, error));
    FERRY_TRY(check_batch_axes(binding, program->signature, &binding->args,
                               &(ferry_path){.root = "args"}, error));
    FERRY_TRY(derive_specs(binding, program, error));
    FERRY_TRY(read_padding(binding, error));
    if (binding->takes_one_row && own->batch_size > 1) {
        ferry_log(FERRY_LOG_WARNING,
                  "\"%s\" runs unbatched, since its batch axis has a fixed length of 1",
                  name ?: "");
    }
    if (binding->takes_one_row) {
        keep_only_axes(binding);
    }
    return FERRY_OK;
}

void ferry_binding_clear(ferry_binding *binding) {
    ferry_plan_destroy(binding->axes_plan);
    ferry_plan_destroy(binding->pad_plan);
    ferry_state_collating_clear(&binding->state_collating);
    free(binding->parameters);
    ferry_value_release(binding->signature);
    ferry_value_release(binding->returns);
    ferry_value_release(binding->keywords);
}
