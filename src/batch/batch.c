// What a batch is made of, and its start.
#include "batch/entry.h"
#include "batch/trial.h"

void ferry_entry_release(ferry_entry *entry) {
    if (--entry->references > 0) {
        return;
    }
    if (entry->answers.first) {
        ferry_entry_clear_answers(entry);
    }
    entry->call->on_cancel = NULL;
    ferry_call_release(entry->call);
    free(entry);
}

ferry_batch *ferry_batch_create(ferry_queue *queue, ferry_collate collate, size_t part_count) {
    ferry_batch *batch = malloc(sizeof *batch + part_count * sizeof(ferry_part));
    if (batch) {
        *batch = (ferry_batch){.queue = queue,
                               .collate = collate,
                               .skips_buckets = queue->runs_alone || queue->stops_padding};
        queue->references++;
    }
    return batch;
}

void ferry_batch_add_part(ferry_batch *batch, ferry_entry *entry, size_t first_row, size_t rows) {
    batch->parts[batch->part_count++] = (ferry_part){entry, first_row, rows, false};
    batch->rows += rows;
    entry->references++;
}

void ferry_batch_release_parts(const ferry_batch *batch) {
    for (size_t index = 0; index < batch->part_count; index++) {
        ferry_entry_release(batch->parts[index].entry);
    }
}

void ferry_batch_discard(ferry_batch *batch) {
    ferry_batch_release_parts(batch);
    ferry_queue_release(batch->queue);
    free(batch);
}

bool ferry_batch_may_retry(const ferry_batch *batch) {
    for (size_t index = 0; batch->part_count > 1 && index < batch->part_count; index++) {
        if (batch->parts[index].entry->retries_alone) {
            return true;
        }
    }
    return false;
}

bool ferry_batch_start(ferry_batch *batch, int64_t now_ns) {
    if (batch->kind != FERRY_BATCH_DROP) {
        ferry_batch_count(batch, now_ns);
    }
    batch->started_ns = now_ns;
    if (batch->collate == FERRY_COLLATE_NONE) {
        return true;
    }
    const ferry_plan *plan = ferry_batch_plan(batch);
    if (plan && !batch->queue->runs_alone) {
        batch->repeated_rows = ferry_plan_round_rows(plan, batch->rows) - batch->rows;
    }
    ferry_error cause;
    // Lists hold the calls' own tensors, which a handler may change before it fails.
    bool copies = batch->collate == FERRY_COLLATE_LIST && ferry_batch_may_retry(batch);
    bool was_suspended = ferry_lock_suspend();
    ferry_status status = ferry_batch_join_arguments(batch, copies, &cause);
    ferry_lock_resume(was_suspended);
    if (status != FERRY_OK) {
        ferry_batch_fail(batch, &cause, NULL, NULL);
        ferry_batch_destroy(batch);
    }
    return status == FERRY_OK;
}

const ferry_value *ferry_batch_args(const ferry_batch *batch) {
    return batch->args ? batch->args : batch->parts[0].entry->call->args;
}

const ferry_value *ferry_batch_kwargs(const ferry_batch *batch) {
    return batch->args ? batch->kwargs : batch->parts[0].entry->call->kwargs;
}

size_t ferry_batch_size(const ferry_batch *batch) {
    return batch->rows + batch->repeated_rows;
}

const ferry_plan *ferry_batch_plan(const ferry_batch *batch) {
    return batch->parts[0].entry->plan;
}

size_t ferry_batch_call_count(const ferry_batch *batch) {
    return batch->part_count;
}

ferry_batch_call ferry_batch_call_at(const ferry_batch *batch, size_t index) {
    const ferry_part *part = &batch->parts[index];
    const ferry_entry *entry = part->entry;
    return (ferry_batch_call){
        entry->call->args, entry->call->kwargs,
        entry->rows,       part->first_row,
        part->rows,        ferry_entry_is_padded(entry) ? entry->lengths : NULL};
}

bool ferry_batch_is_alone(const ferry_batch *batch) {
    return batch->part_count == 1 && !ferry_batch_has_other_rows(batch) &&
           !(ferry_entry_is_padded(batch->parts[0].entry) && ferry_batch_has_padding(batch));
}

void ferry_batch_run_alone(ferry_batch *batch) {
    ferry_lock();
    batch->queue->runs_alone = true;
    ferry_queue_wake_getters(batch->queue);
    ferry_unlock();
}
