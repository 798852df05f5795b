// Rollouts as one batch, joined as calls are.
#include "ferry/rollouts.h"

#include "value/collate/collate.h"

static ferry_status check_rollouts(const ferry_value *rollouts, const ferry_plan *plan,
                                   ferry_error *error) {
    for (size_t index = 0; index < rollouts->size; index++) {
        const ferry_value *rollout = rollouts->items[index];
        ferry_form form = {.plan = plan, .lengths = &(ferry_lengths){0}};
        // The walks take their root for a call's arguments, whose names binding has checked.
        FERRY_TRY(ferry_rule_check(&(ferry_rule){.fill = plan->args.fill, .is_result = true},
                                   rollout, &(ferry_path){.root = "rollout"}, error));
        FERRY_TRY(ferry_form_add(&form, rollout, plan->collate, &plan->args, "rollout", error));
        FERRY_TRY(ferry_values_agree_under(rollouts->items[0], rollout, plan->collate, &plan->args,
                                           "rollout", error));
    }
    return FERRY_OK;
}

static ferry_status join_rollouts(const ferry_value *rollouts, const ferry_plan *plan,
                                  ferry_value **out_stacked, ferry_error *error) {
    ferry_row_range *ranges = malloc(rollouts->size * sizeof *ranges);
    if (!ranges) {
        return ferry_fail_memory(error, "stacking rollouts");
    }
    for (size_t index = 0; index < rollouts->size; index++) {
        ranges[index] = (ferry_row_range){.count = 1};
    }
    ferry_joining joining = {.plan = plan, .ranges = ranges, .rows = rollouts->size};
    ferry_status status =
        ferry_values_join_under((const ferry_value *const *)rollouts->items, rollouts->size,
                                &joining, &plan->args, out_stacked, error);
    free(ranges);
    return status;
}

ferry_status ferry_rollouts_stack(const ferry_value *rollouts, const ferry_value *pad,
                                  ferry_value **out_stacked, ferry_error *error) {
    if (!ferry_is_sequence(rollouts) || rollouts->size == 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "stacking takes a list of one or more rollouts, not %s",
                          ferry_phrase_of(rollouts ?: ferry_none_create()).text);
    }
    // With an axis given, strings may differ.
    ferry_value *axis = ferry_int_create(0);
    if (!axis) {
        return ferry_fail_memory(error, "stacking rollouts");
    }
    bool pads = ferry_value_kind(pad) != FERRY_KIND_NONE;
    ferry_plan plan = {.collate = FERRY_COLLATE_STACK,
                       .args = {.axes = axis, .fill = pads ? pad : NULL},
                       .pads = pads};
    ferry_status status = check_rollouts(rollouts, &plan, error)
                              ?: join_rollouts(rollouts, &plan, out_stacked, error);
    ferry_value_release(axis);
    return status;
}
