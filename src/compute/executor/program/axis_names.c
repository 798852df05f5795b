#include "compute/executor/program/axis_names.h"

#include "value/number.h"
#include "value/spec.h"

#include <math.h>
#include <stdio.h>

// The axis of a batch's tensor for one of a call's.
static int batch_axis_of(const ferry_axis_names *self, size_t axis, int rows_axis) {
    bool is_stacked = self->binding->options.collate == FERRY_COLLATE_STACK && rows_axis >= 0;
    return (int)axis + (is_stacked && (int)axis >= rows_axis);
}

static ferry_open_axis *find_by_name(ferry_axis_names *self, const char *name) {
    for (size_t index = 0; name && index < self->count; index++) {
        if (self->axes[index].name && strcmp(self->axes[index].name, name) == 0) {
            return &self->axes[index];
        }
    }
    return NULL;
}

static ferry_flow_number fill_of(const ferry_rule *rule) {
    ferry_value *scalar = NULL;
    ferry_rule_fill(rule, rule->specs->dtype, &(ferry_path){.root = "args"}, &scalar, NULL);
    double value = scalar && !ferry_is_complex(scalar->dtype) && !ferry_is_text_dtype(scalar->dtype)
                       ? ferry_real_at(scalar, 0)
                       : NAN;
    ferry_value_release(scalar);
    return (ferry_flow_number){!isnan(value), value};
}

void ferry_axis_names_add(ferry_axis_names *names, const ferry_rule *rule, ferry_flow *flow) {
    size_t number = names->argument_count++;
    const ferry_value *spec = rule->specs;
    int rows_axis = ferry_rows_axis_of(rule, flow->rank);
    if (ferry_value_kind(spec) != FERRY_KIND_SPEC ||
        batch_axis_of(names, spec->rank, rows_axis) != flow->rank) {
        flow->padding.effect = rule->fill ? FERRY_PADDING_UNKNOWN : FERRY_PADDING_IGNORED;
        return;
    }
    uint32_t padded =
        rows_axis < 0 ? 0
                      : ferry_rule_padded_axes(rule, spec->rank, names->binding->options.collate);
    for (size_t axis = 0; axis < spec->rank; axis++) {
        int place = batch_axis_of(names, axis, rows_axis);
        const char *name = ferry_spec_axis_name(spec, axis);
        bool is_padded = (padded >> axis & 1) && spec->shape[axis] == FERRY_ANY_LENGTH;
        const ferry_open_axis *same = find_by_name(names, name);
        bool is_new = !same || !is_padded || !length_is_padded(same->length);
        if (is_padded) {
            flow->shape[place] = is_new ? length_padded((uint16_t)names->count) : same->length;
            flow->padding.tails[place] = fill_of(rule);
        }
        if (is_new && (is_padded || name) && place != rows_axis &&
            names->count < FERRY_MAX_OPEN_AXES) {
            names->axes[names->count++] = (ferry_open_axis){
                flow->shape[place], name, .argument_number = number, .axis = axis};
        }
    }
}

// The name of the argument's axis that has this length, or NULL.
static const char *name_of(ferry_axis_names *self, ferry_length length) {
    for (size_t index = 0; index < self->count; index++) {
        ferry_open_axis *open = &self->axes[index];
        if (!length_equal(open->length, length)) {
            continue;
        }
        for (unsigned attempt = 1; !open->name; attempt++) {
            snprintf(open->made_name, sizeof open->made_name, attempt > 1 ? "length_%u" : "length",
                     attempt);
            open->name = find_by_name(self, open->made_name) ? NULL : open->made_name;
        }
        return open->name;
    }
    return NULL;
}

static ferry_value *name_result(ferry_axis_names *self, const ferry_value *spec,
                                const ferry_flow *flow, const ferry_rule *rule) {
    bool is_stacked = self->binding->options.collate == FERRY_COLLATE_STACK;
    int rank = spec->rank + (is_stacked && !ferry_rule_is_shared(rule));
    int rows_axis = ferry_rows_axis_of(rule, rank);
    int64_t shape[FERRY_MAX_RANK];
    const char *names[FERRY_MAX_RANK];
    for (size_t axis = 0; axis < spec->rank; axis++) {
        int place = batch_axis_of(self, axis, rows_axis);
        ferry_length length =
            flow && flow->rank == rank ? flow->shape[place] : length_unknown(false);
        const char *known = name_of(self, length);
        bool is_fixed = length_is_fixed(length) && length.factor >= 0;
        shape[axis] = is_fixed ? length.factor : known ? FERRY_ANY_LENGTH : spec->shape[axis];
        names[axis] = is_fixed ? NULL : known ?: ferry_spec_axis_name(spec, axis);
        self->has_stray_length |= shape[axis] == FERRY_ANY_LENGTH && place != rows_axis &&
                                  !find_by_name(self, names[axis]);
    }
    return ferry_spec_create_named(spec->dtype, spec->rank, shape, names);
}

static ferry_value *name_results(ferry_axis_names *self, const ferry_value *specs,
                                 const ferry_value *registers, const ferry_flow *flows,
                                 const ferry_rule *rule) {
    if (specs->kind == FERRY_KIND_SPEC) {
        bool is_register = ferry_value_kind(registers) == FERRY_KIND_INT;
        return name_result(self, specs, is_register ? &flows[registers->integer] : NULL, rule);
    }
    if (!ferry_is_container(specs)) {
        return ferry_value_retain(specs);
    }
    ferry_value *copy = ferry_container_create_like(specs);
    for (size_t index = 0; copy && index < specs->size; index++) {
        ferry_rule inner = ferry_rule_item(rule, specs, index);
        *ferry_item_place(copy, index) =
            name_results(self, *ferry_item_place(specs, index), ferry_value_item(registers, index),
                         flows, &inner);
    }
    return ferry_container_finish(copy);
}

// Counts `*number` up by the leaves, as `ferry_axis_names_add` was called for them.
static ferry_value *name_arguments(const ferry_axis_names *self, const ferry_value *specs,
                                   size_t *number) {
    if (ferry_is_container(specs)) {
        ferry_value *copy = ferry_container_create_like(specs);
        for (size_t index = 0; copy && index < specs->size; index++) {
            *ferry_item_place(copy, index) =
                name_arguments(self, *ferry_item_place(specs, index), number);
        }
        return ferry_container_finish(copy);
    }
    size_t own = *number;
    *number += specs->kind != FERRY_KIND_NONE;
    for (size_t index = 0; specs->kind == FERRY_KIND_SPEC && index < self->count; index++) {
        const ferry_open_axis *open = &self->axes[index];
        if (open->argument_number == own && open->name == open->made_name &&
            open->axis < specs->rank) {
            // An axis without a name is padded only in a tensor that has no names.
            const char *names[FERRY_MAX_RANK] = {0};
            names[open->axis] = open->name;
            return ferry_spec_create_named(specs->dtype, specs->rank, specs->shape, names);
        }
    }
    return ferry_value_retain(specs);
}

ferry_status ferry_axis_names_apply(ferry_axis_names *names, const ferry_value *registers,
                                    const ferry_flow *flows, ferry_error *error) {
    ferry_binding *binding = names->binding;
    const ferry_method_options *options = &binding->options;
    if (!binding->derives_returns) {
        names->has_stray_length = !options->returns;
        return FERRY_OK;
    }
    ferry_value *returns = ferry_specs_loosen(
        name_results(names, options->returns, registers, flows, &binding->result));
    bool has_made_name = false;
    for (size_t index = 0; index < names->count; index++) {
        has_made_name |= names->axes[index].name == names->axes[index].made_name;
    }
    ferry_value *signature =
        has_made_name ? ferry_specs_loosen(name_arguments(names, options->signature, &(size_t){0}))
                      : NULL;
    ferry_binding_set_specs(binding, signature, returns);
    return returns && (signature || !has_made_name) ? FERRY_OK
                                                    : ferry_fail_memory(error, "a method");
}
