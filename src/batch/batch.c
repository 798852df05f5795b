// A batch from its start to its answer.
#include "base/fork.h"
#include "batch/entry.h"
#include "batch/trial.h"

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

// The batches that have a hook: those of handler threads, and remainders.
static ferry_list watched;

static bool has_callers(const ferry_batch *batch) {
    for (size_t index = 0; index < batch->part_count; index++) {
        if (!batch->parts[index].entry->call->is_complete) {
            return true;
        }
    }
    return false;
}

void ferry_batch_on_abandoned(ferry_batch *batch, void (*hook)(void *context), void *context) {
    ferry_lock();
    ferry_node_unlink(&batch->in_watched);
    batch->on_abandoned = hook;
    batch->abandoned_context = context;
    batch->generation = ferry_fork_generation();
    if (hook && has_callers(batch)) {
        ferry_list_append(&watched, &batch->in_watched);
    } else if (hook) {
        hook(context);
    }
    ferry_unlock();
}

void ferry_batches_check_callers(void) {
    // A hook may cancel more calls, so the search starts over after each.
    for (ferry_node *node = watched.first; node;) {
        ferry_batch *batch = FERRY_OWNER(node, ferry_batch, in_watched);
        node = node->next;
        if (batch->generation == ferry_fork_generation() && !has_callers(batch)) {
            ferry_node_unlink(&batch->in_watched);
            batch->on_abandoned(batch->abandoned_context);
            node = watched.first;
        }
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

// Joins the parts' positional or keyword arguments.
static ferry_value *join(const ferry_batch *batch,
                         const ferry_value *(*inputs_of)(const ferry_call *)) {
    ferry_value **inputs = malloc(batch->part_count * sizeof(ferry_value *));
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
    free(inputs);
    if (joined && batch->collate == FERRY_COLLATE_LIST && may_retry(batch)) {
        // Lists hold the calls' own tensors, which a handler may change before it fails.
        ferry_value *copy = ferry_value_copy(joined);
        ferry_value_release(joined);
        return copy;
    }
    return joined;
}

// Joins the parts' arguments as their plan says.
static ferry_status join_planned(ferry_batch *batch, ferry_error *error) {
    size_t count = batch->part_count;
    const ferry_value **inputs = malloc(count * (sizeof(ferry_value *) + sizeof(ferry_row_range)));
    if (!inputs) {
        return ferry_fail_memory(error, "joining a batch");
    }
    ferry_row_range *spans = (ferry_row_range *)(inputs + count);
    for (size_t index = 0; index < count; index++) {
        inputs[index] = batch->parts[index].entry->call->args;
        spans[index] = (ferry_row_range){batch->parts[index].first_row, batch->parts[index].rows};
    }
    const ferry_plan *plan = ferry_batch_plan(batch);
    ferry_joining joining = {plan, spans, ferry_batch_size(batch), batch->skips_buckets};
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

static ferry_status join_arguments(ferry_batch *batch, ferry_error *error) {
    if (ferry_batch_plan(batch)) {
        return join_planned(batch, error);
    }
    bool has_keywords = batch->parts[0].entry->call->kwargs != NULL;
    batch->args = join(batch, ferry_call_args);
    batch->kwargs = has_keywords ? join(batch, ferry_call_kwargs) : NULL;
    return batch->args && (batch->kwargs || !has_keywords)
               ? FERRY_OK
               : ferry_fail_memory(error, "joining a batch");
}

static void count_batch(ferry_batch *batch, int64_t now_ns) {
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
    batch->started_ns = now_ns;
    count_batch(batch, now_ns);
    if (batch->collate == FERRY_COLLATE_NONE) {
        return true;
    }
    const ferry_plan *plan = ferry_batch_plan(batch);
    if (plan && !batch->queue->runs_alone) {
        batch->repeated_rows = ferry_plan_round_rows(plan, batch->rows) - batch->rows;
    }
    ferry_error cause;
    bool was_suspended = ferry_lock_suspend();
    ferry_status status = join_arguments(batch, &cause);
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

// `rows` are the part's of the result, and may be NULL. With `longest` they are still padded.
static void reply_to_part(const ferry_part *part, const ferry_value *rows,
                          const ferry_lengths *longest) {
    ferry_entry *entry = part->entry;
    ferry_error cause;
    ferry_value *trimmed = NULL;
    ferry_status status = rows && longest ? ferry_result_trim(rows, entry->plan, entry->lengths,
                                                              longest, &trimmed, &cause)
                                          : FERRY_OK;
    if (status == FERRY_OK && ferry_part_is_whole(part)) {
        ferry_call_reply_locked(entry->call, trimmed ?: rows);
    } else if (status != FERRY_OK || answer_part(part, trimmed ?: rows, &cause) != FERRY_OK) {
        fail_entry(entry, &cause, NULL);
    }
    ferry_value_release(trimmed);
}

static void reply_by_call(const ferry_batch *batch, const ferry_value *results) {
    for (size_t index = 0; index < batch->part_count; index++) {
        if (!batch->parts[index].entry->call->is_complete) {
            reply_to_part(&batch->parts[index], ferry_value_item(results, index), NULL);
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
    for (size_t index = 0, row = 0; status == FERRY_OK && index < batch->part_count;
         row += batch->parts[index++].rows) {
        const ferry_part *part = &batch->parts[index];
        if (part->entry->call->is_complete) {
            continue;
        }
        ferry_value *rows = ferry_result_cut(result, &check, row, part->rows);
        if (!fails_alone(batch, part, rows)) {
            reply_to_part(part, rows, check.longest);
        }
        ferry_value_release(rows);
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

static void finish(ferry_batch *batch) {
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
    batch->queue->running_count--;
    ferry_queue_wake_pausers(batch->queue);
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
        ferry_error cause;
        ferry_fail(&cause, FERRY_CANCELLED, "the batch was dropped without an answer");
        fail_parts(batch, &cause, NULL, false);
        finish(batch);
    }
    release_parts(batch);
    ferry_unlock();
    free(batch);
}
