#include "compute/executor/fold/plan.h"

#include "compute/executor/operations.h"
#include "value/path.h"

enum {
    MAX_THREADS = 65536
};

// In the order of their enums.
static const char *const kinds[] = {"all", "each", "state", "call", "pack", "item", "finite"};
static const char *const reductions[] = {"sum", "mean", "collect", "last"};

// `count` if it is not there.
static size_t find_name(const ferry_value *name, const char *const *names, size_t count) {
    const char *text = ferry_string_get(name, NULL) ?: "";
    size_t index = 0;
    while (index < count && strcmp(text, names[index]) != 0) {
        index++;
    }
    return index;
}

static bool is_below(const ferry_value *number, size_t limit) {
    return number->kind == FERRY_KIND_INT && (uint64_t)number->integer < limit;
}

static bool are_registers(const ferry_value *nest, size_t count) {
    bool are_valid =
        ferry_is_container(nest) || nest->kind == FERRY_KIND_NONE || is_below(nest, count);
    for (size_t index = 0; are_valid && index < ferry_value_count(nest); index++) {
        are_valid = are_registers(*ferry_item_place(nest, index), count);
    }
    return are_valid;
}

// Whether it is a list or tuple of from one to `max_length` registers.
static bool lists_registers(const ferry_value *numbers, size_t max_length, size_t count) {
    size_t length = ferry_value_count(numbers);
    bool are_valid = length > 0 && length <= max_length;
    for (size_t index = 0; are_valid && index < length; index++) {
        are_valid = is_below(ferry_value_item(numbers, index), count);
    }
    return are_valid;
}

static bool has_rows(const ferry_plan_step *step, size_t first, size_t end) {
    const ferry_value *rows = step->inputs;
    if (step->operand->kind != FERRY_KIND_LIST || rows->kind == FERRY_KIND_NONE) {
        return step->operand->kind == FERRY_KIND_LIST && end <= step->operand->size;
    }
    bool are_valid = rows->kind == FERRY_KIND_LIST && end <= rows->size;
    for (size_t client = first; are_valid && client < end; client++) {
        are_valid = is_below(rows->items[client], step->operand->size);
    }
    return are_valid;
}

static bool is_sound(const ferry_plan *plan, size_t index, size_t first, size_t end) {
    const ferry_plan_step *step = &plan->steps[index];
    switch (step->kind) {
    case FERRY_PLAN_EACH:
        return has_rows(step, first, end);
    case FERRY_PLAN_STATE:
        return plan->reduction == FERRY_PLAN_LAST;
    case FERRY_PLAN_CALL:
        return step->inputs->kind == FERRY_KIND_TUPLE && are_registers(step->inputs, index);
    case FERRY_PLAN_PACK:
        return are_registers(step->inputs, index);
    case FERRY_PLAN_ITEM:
        return is_below(step->inputs, index) &&
               (step->operand->kind == FERRY_KIND_INT || step->operand->kind == FERRY_KIND_STRING);
    case FERRY_PLAN_FINITE:
        return lists_registers(step->inputs, 2, index);
    default:
        return true;
    }
}

static ferry_status read_step(ferry_plan *plan, size_t index, const ferry_value *value,
                              size_t first, size_t end, ferry_error *error) {
    size_t kind = find_name(ferry_value_item(value, 0), kinds, FERRY_LENGTH(kinds));
    if (value->kind != FERRY_KIND_TUPLE || value->size != 3 || kind == FERRY_LENGTH(kinds)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "step %zu of a plan is not (a known kind, operand, inputs)", index);
    }
    plan->steps[index] = (ferry_plan_step){
        .kind = (ferry_plan_kind)kind, .operand = value->items[1], .inputs = value->items[2]};
    if (kind == FERRY_PLAN_STATE) {
        plan->zero = value->items[1];
    }
    return is_sound(plan, index, first, end)
               ? FERRY_OK
               : ferry_fail(error, FERRY_INVALID_ARGUMENT,
                            "the \"%s\" in step %zu of a plan refers to what is not there",
                            kinds[kind], index);
}

static bool has_inputs(const ferry_plan *plan, size_t step_count) {
    bool may_weigh = plan->reduction == FERRY_PLAN_MEAN && !plan->merges;
    return lists_registers(plan->inputs, may_weigh ? 2 : 1, step_count) &&
           (!plan->notes || lists_registers(plan->notes, step_count, step_count));
}

ferry_status ferry_plan_read(ferry_plan *plan, const ferry_value *value, size_t first, size_t end,
                             ferry_program_options options, ferry_error *error) {
    const ferry_value *steps = ferry_map_find(value, "steps");
    size_t reduction =
        find_name(ferry_map_find(value, "reduction"), reductions, FERRY_LENGTH(reductions));
    *plan = (ferry_plan){.reduction = (ferry_plan_reduction)reduction,
                         .merges = ferry_bool_get(ferry_map_find(value, "merges")),
                         .tolerates = ferry_bool_get(ferry_map_find(value, "tolerates")),
                         .inputs = ferry_map_find(value, "inputs"),
                         .notes = ferry_map_find(value, "notes")};
    if (!steps || steps->kind != FERRY_KIND_LIST || reduction == FERRY_LENGTH(reductions) ||
        !has_inputs(plan, steps->size)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a plan must be a map with a list of \"steps\", a known \"reduction\" "
                          "and the registers that are its \"inputs\" and any \"notes\"");
    }
    const ferry_value *threads = ferry_map_find(value, "threads");
    if (threads && ferry_int_get(threads) < 1) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a plan's \"threads\" must be a positive int, not %s",
                          ferry_phrase_of(threads).text);
    }
    plan->thread_count = (size_t)FERRY_MIN(ferry_int_get(threads), MAX_THREADS);
    plan->steps = calloc(steps->size, sizeof *plan->steps);
    if (!plan->steps) {
        return ferry_fail_memory(error, "a plan");
    }
    plan->step_count = steps->size;
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < steps->size; index++) {
        ferry_plan_step *step = &plan->steps[index];
        status = read_step(plan, index, steps->items[index], first, end, error);
        if (status == FERRY_OK && step->kind == FERRY_PLAN_CALL &&
            step->operand->kind != FERRY_KIND_STRING) {
            status = ferry_program_create(step->operand, options, &step->program, error);
        }
    }
    return status;
}

void ferry_plan_clear(ferry_plan *plan) {
    for (size_t index = 0; index < plan->step_count; index++) {
        ferry_program_release(plan->steps[index].program);
    }
    free(plan->steps);
}

ferry_status ferry_plan_evaluate(const ferry_plan_step *step, size_t client,
                                 const ferry_registers *registers, const ferry_value *state,
                                 ferry_value **out_value, ferry_error *error) {
    const ferry_value *found = step->kind == FERRY_PLAN_STATE ? state : step->operand;
    if (step->kind == FERRY_PLAN_CALL || step->kind == FERRY_PLAN_PACK) {
        *out_value = ferry_registers_gather(registers, step->inputs);
        // Registers share their values, so a few steps can stand for a nest too large to walk.
        size_t size_bytes;
        return *out_value ? ferry_value_weigh(*out_value, &size_bytes, error)
                          : ferry_fail_memory(error, "a client's values");
    }
    if (step->kind == FERRY_PLAN_EACH) {
        const ferry_value *row = ferry_value_item(step->inputs, client);
        found = step->operand->items[row ? (size_t)row->integer : client];
    } else if (step->kind == FERRY_PLAN_FINITE) {
        found = registers->values[ferry_value_item(step->inputs, 0)->integer];
    } else if (step->kind == FERRY_PLAN_ITEM) {
        const ferry_value *container = registers->values[step->inputs->integer];
        // Unlike a select, and like Python, it takes no position in a map.
        found = container->kind == FERRY_KIND_MAP
                    ? ferry_map_look_up(container, step->operand, NULL)
                    : ferry_select_item(container, step->operand, NULL);
        if (!found) {
            return ferry_fail_select(error, container, step->operand);
        }
    }
    *out_value = ferry_value_retain(found);
    return FERRY_OK;
}
