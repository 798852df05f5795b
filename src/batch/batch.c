// A batch from its start to its answer.
#include "base/fork.h"
#include "batch/entry.h"
#include "batch/trial.h"
#include "value/codec.h"

// A part's result, kept until the others are there.
typedef struct part_result {
    ferry_node node;
    size_t first_row;
    ferry_value *result;
} part_result;

void ferry_entry_release(ferry_entry *entry) {
    if (--entry->references > 0) {
        return;
    }
    while (entry->answers.first) {
        part_result *answer = FERRY_OWNER(ferry_list_pop(&entry->answers), part_result, node);
        ferry_value_release(answer->result);
        free(answer);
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

static void release_parts(const ferry_batch *batch) {
    for (size_t index = 0; index < batch->part_count; index++) {
        ferry_entry_release(batch->parts[index].entry);
    }
}

void ferry_batch_discard(ferry_batch *batch) {
    release_parts(batch);
    ferry_queue_release(batch->queue);
    free(batch);
}

// The batches that have a hook and may share calls with others. Those that are not collated can be
// as many as there are coroutines, so their entries point at them instead.
static ferry_list watched;

static bool has_callers(const ferry_batch *batch) {
    for (size_t index = 0; index < batch->part_count; index++) {
        if (!batch->parts[index].entry->call->is_complete) {
            return true;
        }
    }
    return false;
}

static void set_watched(ferry_batch *batch, bool is_watched) {
    ferry_node_unlink(&batch->in_watched);
    if (batch->collate == FERRY_COLLATE_NONE) {
        for (size_t index = 0; index < batch->part_count; index++) {
            batch->parts[index].entry->watcher = is_watched ? batch : NULL;
        }
    } else if (is_watched) {
        ferry_list_append(&watched, &batch->in_watched);
    }
}

bool ferry_batch_check_callers(ferry_batch *batch) {
    if (batch->generation != ferry_fork_generation() || has_callers(batch)) {
        return false;
    }
    set_watched(batch, false);
    batch->on_abandoned(batch->abandoned_context);
    return true;
}

void ferry_batch_on_abandoned(ferry_batch *batch, void (*hook)(void *context), void *context) {
    ferry_lock();
    batch->on_abandoned = hook;
    batch->abandoned_context = context;
    batch->generation = ferry_fork_generation();
    set_watched(batch, hook != NULL);
    if (hook) {
        ferry_batch_check_callers(batch);
    }
    ferry_unlock();
}

void ferry_batches_check_callers(void) {
    // A hook may cancel more calls, so the search starts over after each.
    for (ferry_node *node = watched.first; node;) {
        node = ferry_batch_check_callers(FERRY_OWNER(node, ferry_batch, in_watched)) ? watched.first
                                                                                     : node->next;
    }
}

static bool may_retry(const ferry_batch *batch) {
    for (size_t index = 0; batch->part_count > 1 && index < batch->part_count; index++) {
        if (batch->parts[index].entry->retries_alone) {
            return true;
        }
    }
    return false;
}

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

bool ferry_batch_start(ferry_batch *batch, int64_t now_ns) {
    if (batch->kind != FERRY_BATCH_DROP) {
        ferry_batch_count(batch, now_ns);
    }
    if (batch->collate == FERRY_COLLATE_NONE) {
        return true;
    }
    const ferry_plan *plan = ferry_batch_plan(batch);
    if (plan && !batch->queue->runs_alone) {
        batch->repeated_rows = ferry_plan_round_rows(plan, batch->rows) - batch->rows;
    }
    ferry_error cause;
    // Lists hold the calls' own tensors, which a handler may change before it fails.
    bool copies = batch->collate == FERRY_COLLATE_LIST && may_retry(batch);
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

static void fail_entry(ferry_entry *entry, const ferry_error *cause, const ferry_value *details) {
    ferry_call_fail(entry->call, cause, details);
    ferry_entry_withdraw(entry);
}

// Joins a split call's answers. Needs no lock, since no other part is left to touch them.
static ferry_status join_answers(const ferry_entry *entry, ferry_value **out_result,
                                 ferry_error *error) {
    const ferry_value **results = malloc(entry->answers.count * sizeof(ferry_value *));
    if (!results) {
        return ferry_fail_memory(error, "joining a split call");
    }
    size_t count = 0;
    FERRY_LIST_EACH (node, &entry->answers) {
        results[count++] = FERRY_OWNER(node, part_result, node)->result;
    }
    ferry_error cause;
    ferry_status status = ferry_results_join(entry->plan, results, count, out_result, &cause);
    free(results);
    return status == FERRY_OK
               ? status
               : ferry_fail(error, status,
                            "the call was split, and its parts' results cannot be joined: %s",
                            cause.message);
}

// Keeps a copy of one part's result, and replies once the call has all of them.
static ferry_status answer_part(const ferry_part *part, const ferry_value *result,
                                ferry_error *error) {
    ferry_entry *entry = part->entry;
    bool was_suspended = ferry_lock_suspend();
    part_result *answer = malloc(sizeof *answer);
    ferry_value *copy = answer ? ferry_value_copy(result) : NULL;
    ferry_lock_resume(was_suspended);
    if (!copy) {
        free(answer);
        return ferry_fail_memory(error, "part of a result");
    }
    *answer = (part_result){.first_row = part->first_row, .result = copy};
    ferry_node *previous = entry->answers.last;
    while (previous && FERRY_OWNER(previous, part_result, node)->first_row > part->first_row) {
        previous = previous->previous;
    }
    ferry_list_insert(&entry->answers, previous, &answer->node);
    entry->rows_answered += part->rows;
    if (entry->rows_answered < entry->rows) {
        return FERRY_OK;
    }
    ferry_value *whole = NULL;
    was_suspended = ferry_lock_suspend();
    ferry_status status = join_answers(entry, &whole, error);
    ferry_lock_resume(was_suspended);
    if (status == FERRY_OK) {
        ferry_call_reply_locked(entry->call, whole);
        ferry_value_release(whole);
    }
    return status;
}

// The specs of each caller's result, if they all have the same.
static const ferry_value *common_returns(const ferry_batch *batch) {
    const ferry_value *returns = batch->parts[0].entry->call->returns;
    if (ferry_batch_plan(batch)) {
        return returns; // Plans that agree have equal specs.
    }
    for (size_t index = 1; returns && index < batch->part_count; index++) {
        returns = batch->parts[index].entry->call->returns == returns ? returns : NULL;
    }
    return returns;
}

// Fails the part's call instead of replying, if the handler put a failure in its `rows`.
static bool fails_alone(const ferry_batch *batch, const ferry_part *part, const ferry_value *rows) {
    return batch->failures && ferry_batch_failures_apply(batch->failures, part->entry, rows);
}

// `rows` are the part's of the result, and may be NULL.
static void reply_to_part(const ferry_part *part, const ferry_value *rows) {
    ferry_error cause;
    if (ferry_part_is_whole(part)) {
        ferry_call_reply_locked(part->entry->call, rows);
    } else if (answer_part(part, rows, &cause) != FERRY_OK) {
        fail_entry(part->entry, &cause, NULL);
    }
}

// Whether a part of the result is large, and cutting it out may copy it.
static bool may_copy_much(const ferry_batch *batch, const ferry_value *result,
                          const ferry_rows_check *check) {
    ferry_extent extent;
    return check->plan && (check->longest || check->plan->result.axes) &&
           ferry_value_measure(result, &extent, NULL) == FERRY_OK &&
           extent.size_bytes / batch->part_count >= FERRY_MIN_SPAN_BYTES;
}

// Answers the part that starts at the batch's `row`.
static void cut_and_reply(const ferry_batch *batch, const ferry_part *part, size_t row,
                          const ferry_value *result, const ferry_rows_check *check, bool lets_go) {
    ferry_entry *entry = part->entry;
    ferry_error cause;
    ferry_value *trimmed = NULL;
    bool was_suspended = lets_go && ferry_lock_suspend();
    ferry_value *rows = ferry_result_cut(result, check, row, part->rows);
    bool is_cut = !rows || !check->longest ||
                  ferry_result_trim(rows, entry->plan, entry->lengths, check->longest, &trimmed,
                                    &cause) == FERRY_OK;
    ferry_lock_resume(was_suspended);
    if (!fails_alone(batch, part, rows)) {
        if (is_cut) {
            reply_to_part(part, trimmed ?: rows);
        } else {
            fail_entry(entry, &cause, NULL);
        }
    }
    ferry_value_release(trimmed);
    ferry_value_release(rows);
}

static void reply_by_call(const ferry_batch *batch, const ferry_value *results) {
    for (size_t index = 0; index < batch->part_count; index++) {
        if (!batch->parts[index].entry->call->is_complete) {
            reply_to_part(&batch->parts[index], ferry_value_item(results, index));
        }
    }
}

// On failure nobody has been answered.
static ferry_status reply_to_parts(const ferry_batch *batch, const ferry_value *result,
                                   ferry_error *error) {
    if (!result) {
        return ferry_fail_memory(error, "a result");
    }
    if (batch->replies_by_call) {
        reply_by_call(batch, result);
        return FERRY_OK;
    }
    if (batch->collate == FERRY_COLLATE_NONE ||
        (batch->collate == FERRY_COLLATE_CONCAT && batch->queue->runs_alone)) {
        if (!fails_alone(batch, batch->parts, result)) {
            ferry_call_reply_locked(batch->parts[0].entry->call, result);
        }
        return FERRY_OK;
    }
    ferry_queue *queue = batch->queue;
    ferry_rows_check check = {.rows = ferry_batch_size(batch),
                              .collate = batch->collate,
                              .is_one_call = ferry_batch_is_alone(batch),
                              .specs = common_returns(batch),
                              .plan = ferry_batch_plan(batch),
                              .history = &queue->history};
    ferry_lengths longest;
    if (check.plan && check.plan->name_count > 0 && ferry_batch_longest(batch, &longest)) {
        check.longest = &longest;
    }
    ferry_status status = ferry_result_check(result, &check, error);
    queue->starts_alone = false;
    queue->ambiguous_rows = check.has_doubt ? batch->rows : 0;
    bool lets_go = may_copy_much(batch, result, &check);
    for (size_t index = 0, row = 0; status == FERRY_OK && index < batch->part_count;
         row += batch->parts[index++].rows) {
        if (!batch->parts[index].entry->call->is_complete) {
            cut_and_reply(batch, &batch->parts[index], row, result, &check, lets_go);
        }
    }
    ferry_rows_check_clear(&check);
    return status;
}

static bool must_run_again(const ferry_batch *batch) {
    const ferry_queue *queue = batch->queue;
    return queue->runs_alone ? !ferry_batch_is_alone(batch)
                             : queue->stops_padding && ferry_batch_has_padding(batch);
}

// Fails the calls that do not get another run.
static void fail_parts(const ferry_batch *batch, const ferry_error *cause,
                       const ferry_value *details, bool allows_retry) {
    bool is_retried = allows_retry && may_retry(batch) && ferry_remainder_add_retries(batch, false);
    for (size_t index = 0; index < batch->part_count; index++) {
        if (!is_retried || !batch->parts[index].entry->retries_alone) {
            fail_entry(batch->parts[index].entry, cause, details);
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

static void finish(const ferry_batch *batch) {
    ferry_batch_stop_running(batch);
    if (batch->kind == FERRY_BATCH_STEP) {
        ferry_streams_end_step(batch);
    } else if (batch->kind == FERRY_BATCH_DROP) {
        batch->parts[0].entry->stream = NULL;
    }
    ferry_queue_release(batch->queue);
}

// Replies with `result`, or fails with `cause` if there is one.
static ferry_status answer(ferry_batch *batch, const ferry_value *result, const ferry_error *cause,
                           const ferry_value *details, ferry_error *error) {
    ferry_lock();
    if (batch->is_answered) {
        ferry_unlock();
        return ferry_fail(error, FERRY_FAILED_PRECONDITION, "the batch was answered already");
    }
    batch->is_answered = true;
    if (batch->context) {
        ferry_batch_detach_context(batch);
    }
    ferry_error refusal;
    ferry_status status = FERRY_OK;
    if (must_run_again(batch)) {
        if (!ferry_remainder_add_retries(batch, true)) {
            ferry_fail(&refusal,
                       batch->queue->is_closed ? FERRY_UNAVAILABLE : FERRY_RESOURCE_EXHAUSTED,
                       "the call has to run again, and could not be queued");
            fail_parts(batch, &refusal, NULL, false);
        }
    } else if (cause) {
        fail_parts(batch, cause, details, true);
    } else if (reply_to_parts(batch, result, &refusal) != FERRY_OK) {
        fail_parts(batch, &refusal, NULL, true);
        status = ferry_fail_with(error, &refusal);
    }
    finish(batch);
    ferry_unlock();
    return status;
}

ferry_status ferry_batch_reply(ferry_batch *batch, const ferry_value *result, ferry_error *error) {
    if (batch->kind != FERRY_BATCH_CALLS) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "a step takes no reply; send an item on each of its calls");
    }
    return answer(batch, result, NULL, NULL, error);
}

ferry_status ferry_batch_fail(ferry_batch *batch, const ferry_error *cause,
                              const ferry_value *details, ferry_error *error) {
    return answer(batch, NULL, cause, details, error);
}

void ferry_batch_destroy(ferry_batch *batch) {
    if (!batch) {
        return;
    }
    ferry_value_release(batch->args);
    ferry_value_release(batch->kwargs);
    if (batch->failures) {
        ferry_batch_failures_destroy(batch->failures);
    }
    ferry_lock();
    if (batch->context) {
        ferry_batch_detach_context(batch);
    }
    if (!batch->is_answered) {
        if (batch->kind == FERRY_BATCH_CALLS) {
            ferry_error cause;
            ferry_fail(&cause, FERRY_CANCELLED, "the batch was dropped without an answer");
            fail_parts(batch, &cause, NULL, false);
        }
        finish(batch);
    }
    release_parts(batch);
    ferry_unlock();
    free(batch);
}
