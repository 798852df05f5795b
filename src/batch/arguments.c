// The arguments of a batch, from those of its calls.
#include "batch/entry.h"
#include "batch/queue.h"

// Joins the parts' positional or keyword arguments.
static ferry_value *join(const ferry_batch *batch, bool copies,
                         const ferry_value *(*inputs_of)(const ferry_call *)) {
    ferry_value *few[16] = {0};
    ferry_value **inputs = batch->part_count <= FERRY_LENGTH(few)
                               ? few
                               : malloc(batch->part_count * sizeof(ferry_value *));
    if (!inputs) {
        return NULL;
    }
    bool has_all = true;
    for (size_t index = 0; index < batch->part_count; index++) {
        const ferry_part *part = &batch->parts[index];
        inputs[index] = (ferry_value *)inputs_of(part->entry->call);
        if (!ferry_part_is_whole(part)) {
            inputs[index] =
                ferry_value_slice(inputs[index], part->first_row, part->rows, batch->collate);
            has_all &= inputs[index] != NULL;
        }
    }
    ferry_value *joined = has_all ? ferry_values_join((const ferry_value *const *)inputs,
                                                      batch->part_count, batch->collate)
                                  : NULL;
    for (size_t index = 0; index < batch->part_count; index++) {
        if (!ferry_part_is_whole(&batch->parts[index])) {
            ferry_value_release(inputs[index]);
        }
    }
    if (inputs != few) {
        free(inputs);
    }
    if (joined && copies) {
        ferry_value *copy = ferry_value_copy(joined);
        ferry_value_release(joined);
        return copy;
    }
    return joined;
}

// Joins the parts' arguments as their plan says.
__attribute__((noinline)) static ferry_status join_planned(ferry_batch *batch, ferry_error *error) {
    size_t count = batch->part_count;
    const ferry_value **inputs = malloc(count * (sizeof(ferry_value *) + sizeof(ferry_row_range)));
    if (!inputs) {
        return ferry_fail_memory(error, "joining a batch");
    }
    ferry_row_range *ranges = (ferry_row_range *)(inputs + count);
    for (size_t index = 0; index < count; index++) {
        inputs[index] = batch->parts[index].entry->call->args;
        ranges[index] = (ferry_row_range){batch->parts[index].first_row, batch->parts[index].rows};
    }
    const ferry_plan *plan = ferry_batch_plan(batch);
    ferry_joining joining = {plan, ranges, ferry_batch_size(batch), batch->skips_buckets};
    ferry_status status =
        ferry_values_join_under(inputs, count, &joining, &plan->args, &batch->args, error);
    if (status == FERRY_OK && batch->parts[0].entry->call->kwargs) {
        for (size_t index = 0; index < count; index++) {
            inputs[index] = batch->parts[index].entry->call->kwargs;
        }
        status =
            ferry_values_join_under(inputs, count, &joining, &plan->kwargs, &batch->kwargs, error);
    }
    free(inputs);
    return status;
}

ferry_status ferry_batch_join_arguments(ferry_batch *batch, bool copies, ferry_error *error) {
    if (ferry_batch_plan(batch)) {
        return join_planned(batch, error);
    }
    bool has_keywords = batch->parts[0].entry->call->kwargs != NULL;
    batch->args = join(batch, copies, ferry_call_args);
    batch->kwargs = has_keywords ? join(batch, copies, ferry_call_kwargs) : NULL;
    return batch->args && (batch->kwargs || !has_keywords)
               ? FERRY_OK
               : ferry_fail_memory(error, "joining a batch");
}
