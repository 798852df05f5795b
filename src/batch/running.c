// The batches that run, and their statistics.
#include "batch/entry.h"
#include "batch/queue.h"

void ferry_batch_count(ferry_batch *batch, int64_t now_ns) {
    batch->started_ns = now_ns;
    for (size_t index = 0; index < batch->part_count; index++) {
        ferry_part *part = &batch->parts[index];
        ferry_call *call = part->entry->call;
        ferry_call_start(call, now_ns);
        // The count starts at one, since a part may have no rows.
        part->counts_for_method = call->stats->rows_in_forming_batch == 0;
        call->stats->rows_in_forming_batch += part->rows + part->counts_for_method;
    }
    for (size_t index = 0; index < batch->part_count; index++) {
        if (batch->parts[index].counts_for_method) {
            ferry_method_stats *stats = batch->parts[index].entry->call->stats;
            stats->batches++;
            stats->rows += stats->rows_in_forming_batch - 1;
            ferry_histogram_add(&stats->batch_size, stats->rows_in_forming_batch - 1);
            stats->rows_in_forming_batch = 0;
        }
    }
}

void ferry_batch_stop_running(const ferry_batch *batch) {
    // Write the replies first, so that they do not wait for the statistics.
    if (!ferry_lock_is_pinned()) {
        ferry_lock_run_deferred();
    }
    uint64_t elapsed_ns = (uint64_t)(ferry_now_ns() - batch->started_ns);
    for (size_t index = 0; index < batch->part_count; index++) {
        if (batch->parts[index].counts_for_method) {
            ferry_histogram_add(&batch->parts[index].entry->call->stats->handler_time_ns,
                                elapsed_ns);
        }
    }
    if (batch->queue->remainders.first) {
        ferry_batches_check_callers(); // One may hold only parts of calls that have just failed.
    }
    if (ferry_queue_is_busy(batch->queue)) {
        ferry_queue_wake_getters(batch->queue);
    }
    batch->queue->running_count--;
    ferry_queue_wake_pausers(batch->queue);
}
