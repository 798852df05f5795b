// Following a batch's rows through the steps of a program.
#include "compute/engine/engine.h"
#include "compute/engine/onnx/rows.h"
#include "compute/executor/program/independence.h"
#include "value/collate/collate.h"

#include <stdio.h>

typedef struct reading {
    ferry_independence *rows;
    ferry_flow *flows; // One for each register.
    size_t count;
    bool has_fixed_rows;
    char reason[160];
} reading;

static void add_specs(reading *self, const ferry_value *specs, bool is_batch) {
    if (!ferry_is_container(specs) && specs->kind != FERRY_KIND_NONE) {
        self->flows[self->count++] = ferry_flow_of_spec(specs, is_batch ? 0 : -1);
        self->has_fixed_rows |= is_batch && specs->kind == FERRY_KIND_SPEC && specs->rank > 0 &&
                                specs->shape[0] != FERRY_ANY_LENGTH;
    }
    for (size_t index = 0; index < ferry_value_count(specs); index++) {
        add_specs(self, *ferry_item_place(specs, index), is_batch);
    }
}

static ferry_status add_graph(reading *self, const ferry_step *step, ferry_error *error) {
    size_t input_count = step->inputs->size;
    ferry_flow *inputs = calloc(input_count + 1, sizeof *inputs);
    if (!inputs) {
        return ferry_fail_memory(error, "reading a graph");
    }
    for (size_t index = 0; index < input_count; index++) {
        const ferry_value *input = step->inputs->items[index];
        inputs[index] = input->kind == FERRY_KIND_INT ? self->flows[input->integer]
                                                      : ferry_flow_of_spec(input, 0);
    }
    const char *path = ferry_string_get(step->operand, NULL);
    ferry_proto_span file = {0};
    ferry_status status = path ? ferry_model_read(path, &file, error) : FERRY_OK;
    if (status == FERRY_OK) {
        ferry_proto_span model =
            path ? file : (ferry_proto_span){step->operand->data, step->operand->size};
        ferry_onnx_follow_rows(model, inputs, input_count, self->flows + self->count,
                               step->outputs->size);
        self->count += step->outputs->size;
    }
    free((void *)file.data);
    free(inputs);
    return status;
}

// Whether a tensor's first axis is known to be neither the batch's nor what is left of that.
static bool lacks_axis(const ferry_flow *flow, const ferry_value *spec) {
    if (ferry_flow_has_rows_on(flow, 0) || flow->kind == FERRY_FLOW_UNKNOWN) {
        return false;
    }
    ferry_flow known = flow->rank < 0 && spec ? ferry_flow_of_spec(spec, -1) : *flow;
    if (flow->holds_finds || known.rank <= 0) {
        return flow->holds_finds || known.rank == 0;
    }
    return !length_is(known.shape[0], 1) &&
           (flow->kind != FERRY_FLOW_MIXED || length_is_fixed(known.shape[0]));
}

static void judge(reading *self, const ferry_value *registers, const ferry_value *specs) {
    for (size_t index = 0; index < ferry_value_count(registers); index++) {
        judge(self, *ferry_item_place(registers, index), ferry_value_item(specs, index));
    }
    if (registers->kind != FERRY_KIND_INT) {
        return;
    }
    const ferry_flow *flow = &self->flows[registers->integer];
    ferry_rows_verdict verdict = FERRY_ROWS_MIXED;
    if (flow->kind == FERRY_FLOW_MIXED) {
        snprintf(self->reason, sizeof self->reason, "its %s %s", flow->op, flow->how);
    } else if (flow->kind == FERRY_FLOW_UNKNOWN || flow->rank < 0) {
        verdict = FERRY_ROWS_UNKNOWN;
    } else if (ferry_flow_has_rows_on(flow, 0)) {
        verdict = FERRY_ROWS_INDEPENDENT;
    } else if (!self->reason[0]) {
        snprintf(self->reason, sizeof self->reason, FERRY_ROWS_OTHER_AXIS);
    }
    if (verdict > self->rows->verdict) {
        self->rows->verdict = verdict;
    }
    self->rows->lacks_axis[registers->integer] = lacks_axis(flow, specs);
}

ferry_status ferry_independence_read(ferry_independence *rows, const char *name,
                                     const ferry_program *program,
                                     const ferry_method_options *options, ferry_error *error) {
    reading self = {rows, .flows = calloc(program->register_count + 1, sizeof(ferry_flow))};
    rows->name = strdup(name ?: "");
    rows->collate = options->collate;
    rows->lacks_axis = calloc(program->register_count + 1, sizeof(bool));
    if (!self.flows || !rows->name || !rows->lacks_axis) {
        free(self.flows);
        return ferry_fail_memory(error, "reading a computation");
    }
    add_specs(&self, program->signature, true);
    // A graph that takes just one row gives a longer call no meaning but row by row.
    bool is_checked = !self.has_fixed_rows;
    ferry_status status = FERRY_OK;
    for (size_t index = 0; is_checked && status == FERRY_OK && index < program->step_count;
         index++) {
        const ferry_step *step = &program->steps[index];
        if (step->kind->is_graph) {
            status = add_graph(&self, step, error);
        } else {
            add_specs(&self, step->outputs, false);
        }
    }
    if (is_checked && status == FERRY_OK) {
        rows->verdict = FERRY_ROWS_INDEPENDENT;
        judge(&self, program->result, program->returns);
    }
    if (rows->verdict == FERRY_ROWS_MIXED) {
        ferry_independence_give_up(rows, self.reason);
    } else if (rows->verdict == FERRY_ROWS_UNKNOWN) {
        ferry_log(FERRY_LOG_INFO,
                  "the graph of \"%s\" does not show whether its rows are independent, so its "
                  "early batches will tell",
                  rows->name);
    }
    free(self.flows);
    return status;
}

void ferry_independence_clear(ferry_independence *rows) {
    free(rows->name);
    free(rows->lacks_axis);
    ferry_value_release(rows->split_args);
    ferry_value_release(rows->split_result);
}

void ferry_independence_give_up(ferry_independence *rows, const char *reason) {
    if (!atomic_exchange(&rows->runs_alone, true)) {
        ferry_log(FERRY_LOG_WARNING,
                  "\"%s\" runs one call at a time, so that no result depends on another call: %s",
                  rows->name, reason);
    }
}

ferry_value *ferry_independence_add_axes(const ferry_independence *rows,
                                         const ferry_value *registers, const ferry_value *nest) {
    if (ferry_is_container(nest) && ferry_value_count(registers) == nest->size) {
        ferry_value *copy = ferry_container_create_like(nest);
        for (size_t index = 0; copy && index < nest->size; index++) {
            *ferry_item_place(copy, index) = ferry_independence_add_axes(
                rows, *ferry_item_place(registers, index), *ferry_item_place(nest, index));
        }
        return ferry_container_finish(copy);
    }
    if (registers->kind != FERRY_KIND_INT || !rows->lacks_axis[registers->integer] ||
        !ferry_has_shape(nest) || nest->rank == FERRY_MAX_RANK) {
        return ferry_value_retain(nest);
    }
    if (nest->kind == FERRY_KIND_TENSOR) {
        return ferry_values_join(&nest, 1, FERRY_COLLATE_STACK);
    }
    int64_t shape[FERRY_MAX_RANK] = {1};
    memcpy(shape + 1, nest->shape, nest->rank * sizeof *shape);
    return ferry_spec_create(nest->dtype, nest->rank + 1U, shape);
}
