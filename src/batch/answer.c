// Answering a batch: each call gets its rows, an error, or another run.
#include "batch/entry.h"
#include "batch/trial.h"
#include "value/codec.h"

// A part's result, kept until the others are there.
typedef struct part_result {
    ferry_node node;
    size_t first_row;
    ferry_value *result;
} part_result;

void ferry_entry_clear_answers(ferry_entry *entry) {
    while (entry->answers.first) {
        part_result *answer = FERRY_OWNER(ferry_list_pop(&entry->answers), part_result, node);
        ferry_value_release(answer->result);
        free(answer);
    }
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
    bool is_retried =
        allows_retry && ferry_batch_may_retry(batch) && ferry_remainder_add_retries(batch, false);
    for (size_t index = 0; index < batch->part_count; index++) {
        if (!is_retried || !batch->parts[index].entry->retries_alone) {
            fail_entry(batch->parts[index].entry, cause, details);
        }
    }
}

static void finish(ferry_batch *batch) {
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
    ferry_batch_release_parts(batch);
    ferry_unlock();
    free(batch);
}
