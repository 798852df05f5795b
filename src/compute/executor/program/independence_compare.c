// Comparing a batch with its calls run alone.
//
// The callers of a batch that is compared get what they got alone, or run again, so a wrong
// judgement here gives none of them a wrong value. Agreement counts only if the batch could have
// shown a difference, and a difference only if the batch gives the same a second time. A difference
// in a padded batch is laid to the padding, and the rows are then judged anew without it.
#include "batch/trial.h"
#include "compute/executor/program/independence.h"
#include "compute/executor/program/likeness.h"

enum {
    // How many batches are compared if the graph shows that they agree.
    CONFIRMING_BATCHES = 2,
    // If it does not, how many must agree, and how many may fail to repeat before that.
    PROVING_BATCHES = 8,
};

// What rounding may explain where the graph shows agreement, and where an odd call may break that.
#define SLACK 0.1
#define ODD_SLACK 0.01

typedef struct trial {
    ferry_independence *rows;
    ferry_batch *batch;
    ferry_handler_fn run;
    void *context;
    const ferry_lengths *longest; // NULL unless it pads.
    size_t filled;                // The most thousandths of a padded length that any call lacks.
    bool is_unread;    // It replaces a default on which the reading of the graph may rest.
    uint64_t oddities; // Of its padded calls.
} trial;

// Running.

// A failure that says nothing about the rows.
static bool is_incidental(ferry_status status) {
    return status == FERRY_CANCELLED || status == FERRY_RESOURCE_EXHAUSTED ||
           status == FERRY_UNAVAILABLE;
}

static bool has_rows(const ferry_value *result, const ferry_rule *rule, size_t count) {
    bool has = true;
    if (result->kind == FERRY_KIND_TENSOR && !ferry_rule_is_shared(rule)) {
        int axis = ferry_rows_axis_of(rule, result->rank);
        has = axis >= 0 && (size_t)result->shape[axis] == count;
    }
    for (size_t index = 0; has && index < ferry_value_count(result); index++) {
        ferry_rule inner = ferry_rule_item(rule, result, index);
        has = has_rows(*ferry_item_place(result, index), &inner, count);
    }
    return has;
}

static ferry_status run_batch(const trial *self, ferry_value **out_result, ferry_error *error) {
    ferry_status status = self->run(self->context, ferry_batch_args(self->batch),
                                    ferry_batch_kwargs(self->batch), out_result, error);
    return status != FERRY_OK || *out_result ? status : ferry_fail_memory(error, "a result");
}

// Runs some rows of the call at `index` as a batch of their own.
static ferry_status run_rows(const trial *self, size_t index, ferry_row_range rows,
                             ferry_value **out_result, ferry_error *error) {
    ferry_value *args = NULL;
    ferry_value *kwargs = NULL;
    FERRY_TRY(ferry_batch_join_alone(self->batch, index, rows, &args, &kwargs, error));
    ferry_status status = self->run(self->context, args, kwargs, out_result, error);
    ferry_value_release(args);
    ferry_value_release(kwargs);
    return status != FERRY_OK || *out_result ? status
                                             : ferry_fail_memory(error, "running a call alone");
}

static void keep_split(ferry_independence *rows, const ferry_value *args,
                       const ferry_value *result) {
    ferry_lock();
    ferry_value_release(rows->split_args);
    ferry_value_release(rows->split_result);
    rows->split_args = ferry_value_retain(args);
    rows->split_result = ferry_value_retain(result);
    ferry_unlock();
}

// What the call at `index` gets alone, for its rows in the batch. If rows may mix, that is a share
// of what the whole call gives, which is kept so that the call runs once for all its parts.
static ferry_status run_call(const trial *self, size_t index, ferry_value **out_result,
                             ferry_error *error) {
    ferry_independence *rows = self->rows;
    ferry_batch_call call = ferry_batch_call_at(self->batch, index);
    bool is_share =
        call.rows < call.total_rows && (rows->verdict == FERRY_ROWS_UNKNOWN || self->is_unread);
    ferry_row_range span = is_share ? (ferry_row_range){0, call.total_rows}
                                    : (ferry_row_range){call.first_row, call.rows};
    ferry_lock();
    ferry_value *whole =
        is_share && rows->split_args == call.args ? ferry_value_retain(rows->split_result) : NULL;
    ferry_unlock();
    ferry_status status = whole ? FERRY_OK : run_rows(self, index, span, &whole, error);
    if (status == FERRY_OK) {
        status = ferry_batch_copy_part(self->batch, index, whole, span.count,
                                       (ferry_row_range){call.first_row - span.first, call.rows},
                                       NULL, out_result, error);
    }
    if (is_share) {
        bool keeps = status == FERRY_OK && call.first_row + call.rows < call.total_rows;
        keep_split(rows, keeps ? call.args : NULL, keeps ? whole : NULL);
    }
    ferry_value_release(whole);
    return status;
}

// A list of the results of the batch's calls run alone.
static ferry_status run_calls(const trial *self, ferry_value **out_results, ferry_error *error) {
    ferry_value *results =
        ferry_container_create(FERRY_KIND_LIST, ferry_batch_call_count(self->batch));
    ferry_status status = results ? FERRY_OK : ferry_fail_memory(error, "running calls alone");
    for (size_t index = 0; status == FERRY_OK && index < results->size; index++) {
        status = run_call(self, index, &results->items[index], error);
    }
    *out_results = ferry_container_finish(results);
    return status;
}

// Judging.

static bool is_padded(const trial *self) {
    return self->filled > 0;
}

static bool doubts_padding(const trial *self) {
    return is_padded(self) && self->rows->padding == FERRY_PADDING_UNKNOWN;
}

static void give_up(const trial *self, const char *reason) {
    ferry_batch_run_alone(self->batch);
    ferry_independence_give_up(self->rows, reason);
    keep_split(self->rows, NULL, NULL);
}

static void stop_padding(const trial *self, const char *reason) {
    ferry_batch_stop_padding(self->batch);
    ferry_independence_stop_padding(self->rows, reason);
    self->rows->of_rows.batch_count = 0;
}

// Whether too many batches have failed to repeat before enough have agreed.
static bool is_unsteady(ferry_evidence *evidence) {
    return evidence->agreed_count < PROVING_BATCHES &&
           ++evidence->unsteady_count >= PROVING_BATCHES;
}

// Whether the batch has a kind of odd call that has not agreed yet, of a model that is known to
// ignore padding otherwise. Such batches are always compared, so they need not end the padding.
static bool is_exception(const trial *self) {
    const ferry_independence *rows = self->rows;
    return (self->oddities & ~rows->agreed_oddities) &&
           (!doubts_padding(self) || rows->of_padding.agreed_count >= PROVING_BATCHES);
}

// `together` is the batch's result, or NULL if it failed. Random ops, or a variable that changed
// meanwhile, make a difference too.
static void judge_difference(const trial *self, const ferry_value *together) {
    ferry_value *again = NULL;
    ferry_error cause;
    if (is_incidental(run_batch(self, &again, &cause))) {
        return;
    }
    ferry_independence *rows = self->rows;
    const char *unsteady = "its results change from run to run, so that batches cannot be checked";
    bool repeats = together && again ? ferry_value_equal(together, again) : together == again;
    ferry_value_release(again);
    if (repeats && !is_padded(self)) {
        give_up(self, together ? "a batch gave other results than its calls did alone"
                               : "a batch failed whose calls succeed alone");
    } else if (repeats && !(together && is_exception(self))) {
        stop_padding(self, together ? "a padded batch gave other results than its calls did alone"
                                    : "a padded batch failed whose calls succeed alone");
    } else if (repeats) {
        return;
    } else if (rows->verdict == FERRY_ROWS_UNKNOWN && is_unsteady(&rows->of_rows)) {
        give_up(self, unsteady);
    } else if (doubts_padding(self) && is_unsteady(&rows->of_padding)) {
        stop_padding(self, unsteady);
    } else if (!doubts_padding(self)) {
        rows->agreed_oddities |= self->oddities; // No comparison will ever tell.
    }
}

// Whether each call's part of `together` is close to what it got alone.
static bool agrees(const trial *self, const ferry_value *together, const ferry_value *alone,
                   double slack) {
    bool does = true;
    ferry_row_range span = {0};
    for (size_t index = 0; does && index < alone->size; index++) {
        span = (ferry_row_range){span.first + span.count,
                                 ferry_batch_call_at(self->batch, index).rows};
        ferry_value *own = NULL;
        does = ferry_batch_copy_part(self->batch, index, together, ferry_batch_size(self->batch),
                                     span, self->longest, &own, NULL) == FERRY_OK &&
               ferry_results_are_close(alone->items[index], own, slack);
        ferry_value_release(own);
    }
    return does;
}

static bool row_has_content(const trial *self, size_t index, size_t row) {
    ferry_value *args = NULL;
    ferry_value *kwargs = NULL;
    bool has = ferry_batch_join_alone(self->batch, index, (ferry_row_range){row, 1}, &args, &kwargs,
                                      NULL) == FERRY_OK &&
               ferry_value_has_content(args);
    ferry_value_release(args);
    ferry_value_release(kwargs);
    return has;
}

// Whether a batch could have shown that rows mix: two of them hold something, and give different
// results. Many ways to mix rows leave equal ones, or one among zeros, as they are.
static bool tells_of_rows(const trial *self, const ferry_value *together) {
    ferry_value *first = NULL;
    bool does = false;
    for (size_t index = 0, place = 0; !does && index < ferry_batch_call_count(self->batch);
         index++) {
        ferry_batch_call call = ferry_batch_call_at(self->batch, index);
        for (size_t row = 0; !does && row < call.rows; row++, place++) {
            ferry_value *own = NULL;
            if (row_has_content(self, index, call.first_row + row) &&
                ferry_batch_copy_part(self->batch, index, together, ferry_batch_size(self->batch),
                                      (ferry_row_range){place, 1}, NULL, &own, NULL) == FERRY_OK &&
                ferry_value_has_content(own)) {
                does = first && !ferry_results_are_close(first, own, 0);
                first = first ?: ferry_value_retain(own);
            }
            ferry_value_release(own);
        }
    }
    ferry_value_release(first);
    return does;
}

static void count_agreement(ferry_evidence *evidence, size_t extent) {
    evidence->agreed_count++;
    evidence->most_agreed = FERRY_MAX(evidence->most_agreed, extent);
}

static void learn(const trial *self, const ferry_value *together, const ferry_value *alone) {
    ferry_independence *rows = self->rows;
    if (rows->verdict == FERRY_ROWS_UNKNOWN && tells_of_rows(self, together)) {
        count_agreement(&rows->of_rows, ferry_batch_size(self->batch));
    }
    // Padding could have shown only in a call that had some, and whose result holds something.
    size_t filled = 0;
    for (size_t index = 0; is_padded(self) && index < alone->size; index++) {
        if (ferry_value_has_content(alone->items[index])) {
            filled = FERRY_MAX(filled, ferry_batch_filled(self->batch, index, self->longest));
        }
    }
    if (filled > 0) {
        count_agreement(&rows->of_padding, filled);
    }
    rows->agreed_oddities |= self->oddities;
}

// Takes the outcome of the batch, and gives that for its callers.
static ferry_status compare(const trial *self, ferry_status status, ferry_value **result,
                            ferry_error *error) {
    ferry_value *alone = NULL;
    ferry_error cause;
    ferry_status alone_status = run_calls(self, &alone, &cause);
    if (!alone && (!*result || is_incidental(alone_status))) {
        // A result that is in doubt goes to nobody unchecked.
        bool had_result = *result != NULL;
        ferry_value_release(*result);
        *result = NULL;
        return had_result ? ferry_fail_with(error, &cause) : status;
    }
    bool is_lenient = self->rows->verdict != FERRY_ROWS_UNKNOWN && !doubts_padding(self);
    if (alone && *result && agrees(self, *result, alone, 0)) {
        learn(self, *result, alone);
    } else if (alone && *result && is_lenient &&
               agrees(self, *result, alone, is_exception(self) ? ODD_SLACK : SLACK)) {
        self->rows->agreed_oddities |= self->oddities;
    } else {
        judge_difference(self, *result);
    }
    ferry_value_release(*result);
    *result = alone;
    if (!alone) {
        return ferry_fail_with(error, &cause);
    }
    ferry_batch_reply_by_call(self->batch);
    return FERRY_OK;
}

// Beyond the early batches, that of the largest `extent` so far and ever fewer others.
static bool is_in_doubt(ferry_evidence *evidence, bool is_shown, size_t extent) {
    size_t number = ++evidence->batch_count;
    if (is_shown) {
        return number <= CONFIRMING_BATCHES;
    }
    return evidence->agreed_count < PROVING_BATCHES || extent > evidence->most_agreed ||
           (number & (number - 1)) == 0;
}

// Each kind of doubt counts the batch, so neither is skipped.
static bool must_compare(const trial *self, bool has_failed) {
    ferry_independence *rows = self->rows;
    bool is_shown = rows->verdict == FERRY_ROWS_INDEPENDENT;
    bool must = ferry_batch_has_other_rows(self->batch) && !(has_failed && is_shown) &&
                is_in_doubt(&rows->of_rows, is_shown, ferry_batch_size(self->batch));
    return must |
           (is_padded(self) &&
            (has_failed || is_in_doubt(&rows->of_padding, !doubts_padding(self), self->filled) ||
             (self->oddities & ~rows->agreed_oddities)));
}

// The graph was read with its defaults. Of those with floats, the rows rest only on the shape.
static bool replaces_what_was_read(const trial *self) {
    const ferry_value *kwargs = self->rows->defaults ? ferry_batch_kwargs(self->batch) : NULL;
    bool does = false;
    for (size_t index = 0; !does && index < ferry_value_count(kwargs); index++) {
        const ferry_value *spec = ferry_map_find(
            self->rows->defaults, ferry_string_get(ferry_map_key(kwargs, index), NULL));
        does = is_padded(self) || ferry_value_kind(spec) != FERRY_KIND_SPEC ||
               !ferry_is_inexact_dtype(spec->dtype);
        for (size_t axis = 0; !does && axis < spec->rank; axis++) {
            does = spec->shape[axis] == FERRY_ANY_LENGTH;
        }
    }
    return does;
}

ferry_status ferry_independence_run(ferry_independence *rows, ferry_batch *batch,
                                    ferry_handler_fn run, void *context, ferry_value **out_result,
                                    ferry_error *error) {
    const ferry_plan *plan = ferry_batch_plan(batch);
    ferry_lengths longest;
    trial self = {rows, batch, run, context,
                  .longest = ferry_batch_longest(batch, &longest) ? &longest : NULL};
    for (size_t index = 0; self.longest && index < ferry_batch_call_count(batch); index++) {
        size_t filled = ferry_batch_filled(batch, index, &longest);
        self.filled = FERRY_MAX(self.filled, filled);
        self.oddities |=
            filled > 0 ? ferry_call_oddities(plan, ferry_batch_call_at(batch, index).args) : 0;
    }
    if (self.longest && !is_padded(&self)) {
        ferry_batch_keep_lengths(batch); // The names of a model's axes are only hints.
        self.longest = NULL;
    }
    self.is_unread = replaces_what_was_read(&self);
    if (self.is_unread && !ferry_batch_is_alone(batch)) {
        FERRY_TRY(run_calls(&self, out_result, error));
        ferry_batch_reply_by_call(batch);
        return FERRY_OK;
    }
    ferry_status status = run_batch(&self, out_result, error);
    if (rows->of_rows.has_ended || (is_padded(&self) && rows->of_padding.has_ended) ||
        is_incidental(status)) {
        return status;
    }
    const ferry_rule *rule = plan ? &plan->result : NULL;
    if (status == FERRY_OK && !has_rows(*out_result, rule, ferry_batch_size(batch))) {
        give_up(&self, rule && rule->axes ? FERRY_ROWS_OTHER_OUT_AXIS : FERRY_ROWS_OTHER_AXIS);
    } else if (must_compare(&self, status != FERRY_OK)) {
        status = compare(&self, status, out_result, error);
    } else if (rows->verdict == FERRY_ROWS_UNKNOWN) {
        keep_split(rows, NULL, NULL); // The doubt may have ended before the call's last part.
    }
    return status;
}
