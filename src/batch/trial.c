#include "batch/trial.h"

#include "batch/entry.h"

bool ferry_batch_has_other_rows(const ferry_batch *batch) {
    return batch->part_count > 1 || !ferry_part_is_whole(batch->parts) || batch->repeated_rows > 0;
}

bool ferry_batch_longest(const ferry_batch *batch, ferry_lengths *out_longest) {
    // A batch that skips the buckets has calls of equal lengths.
    if (!ferry_entry_is_padded(batch->parts[0].entry) || batch->skips_buckets) {
        return false;
    }
    *out_longest = *batch->parts[0].entry->lengths;
    for (size_t index = 1; index < batch->part_count; index++) {
        ferry_lengths_widen(out_longest, batch->parts[index].entry->lengths);
    }
    return true;
}

size_t ferry_batch_filled(const ferry_batch *batch, size_t index, const ferry_lengths *longest) {
    const ferry_lengths *lengths = batch->parts[index].entry->lengths;
    size_t most = 0;
    for (size_t axis = 0; axis < lengths->count; axis++) {
        int64_t filled = longest->padded[axis] - lengths->own[axis];
        if (filled > 0) {
            most =
                FERRY_MAX(most, 1 + (size_t)(999 * (double)filled / (double)longest->padded[axis]));
        }
    }
    return most;
}

bool ferry_batch_has_padding(const ferry_batch *batch) {
    ferry_lengths longest;
    bool pads = ferry_batch_longest(batch, &longest);
    for (size_t index = 0; pads && index < batch->part_count; index++) {
        if (ferry_batch_filled(batch, index, &longest) > 0) {
            return true;
        }
    }
    return false;
}

ferry_status ferry_batch_join_alone(const ferry_batch *batch, size_t index, ferry_row_range rows,
                                    ferry_value **out_args, ferry_value **out_kwargs,
                                    ferry_error *error) {
    const ferry_call *call = batch->parts[index].entry->call;
    const ferry_plan *plan = ferry_batch_plan(batch) ?: &(ferry_plan){.collate = batch->collate};
    ferry_joining joining = {plan, &rows, rows.count, .skips_buckets = true};
    const ferry_value *args = call->args;
    const ferry_value *kwargs = call->kwargs;
    *out_kwargs = NULL;
    FERRY_TRY(ferry_values_join_under(&args, 1, &joining, &plan->args, out_args, error));
    ferry_status status =
        kwargs ? ferry_values_join_under(&kwargs, 1, &joining, &plan->kwargs, out_kwargs, error)
               : FERRY_OK;
    if (status != FERRY_OK) {
        ferry_value_release(*out_args);
        *out_args = NULL;
    }
    return status;
}

ferry_status ferry_batch_copy_part(const ferry_batch *batch, size_t index,
                                   const ferry_value *result, size_t row_count,
                                   ferry_row_range rows, const ferry_lengths *longest,
                                   ferry_value **out_part, ferry_error *error) {
    const ferry_entry *entry = batch->parts[index].entry;
    ferry_rows_check check = {.rows = row_count,
                              .collate = batch->collate,
                              .is_one_call = rows.count == row_count,
                              .specs = entry->call->returns,
                              .plan = entry->plan,
                              .history = &batch->queue->history};
    // So the calls that run alone show which lists have a length of their own.
    ferry_lock();
    ferry_status status = ferry_result_check(result, &check, error);
    ferry_unlock();
    ferry_value *cut =
        status == FERRY_OK ? ferry_result_cut(result, &check, rows.first, rows.count) : NULL;
    ferry_value *trimmed = NULL;
    if (cut && longest) {
        status = ferry_result_trim(cut, entry->plan, entry->lengths, longest, &trimmed, error);
    }
    *out_part = cut && status == FERRY_OK ? ferry_value_copy(trimmed ?: cut) : NULL;
    ferry_value_release(trimmed);
    ferry_value_release(cut);
    ferry_rows_check_clear(&check);
    return status != FERRY_OK || *out_part ? status : ferry_fail_memory(error, "a result");
}

void ferry_batch_reply_by_call(ferry_batch *batch) {
    batch->replies_by_call = true;
}

void ferry_batch_keep_lengths(ferry_batch *batch) {
    batch->skips_buckets = true;
}

void ferry_queue_stop_padding(ferry_queue *queue) {
    ferry_lock();
    queue->stops_padding = true;
    ferry_unlock();
}

void ferry_batch_stop_padding(ferry_batch *batch) {
    ferry_queue_stop_padding(batch->queue);
}
