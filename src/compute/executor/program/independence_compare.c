// Comparing a batch with its calls run alone.
//
// The callers of a batch that is compared get what they got alone, or run again, so a wrong
// judgement here gives none of them a wrong value. Agreement counts only if the batch could have
// shown a difference, and a difference only if the batch gives the same a second time.
#include "batch/queue.h"
#include "compute/executor/program/independence.h"
#include "value/collate/collate.h"
#include "value/halves.h"

enum {
    // How many batches are compared if the graph shows independent rows.
    CONFIRMING_BATCHES = 2,
    // If it does not, how many must agree, and how many may fail to repeat before that.
    PROVING_BATCHES = 8,
};

typedef struct trial {
    ferry_independence *rows;
    ferry_batch *batch;
    ferry_handler_fn run;
    void *context;
} trial;

// Comparing values.

typedef struct spread {
    double scale;      // The largest finite magnitude.
    double difference; // Infinite if a NaN or an infinity has no equal.
} spread;

static bool is_real(const ferry_value *tensor) {
    return tensor->dtype >= FERRY_DTYPE_FLOAT16;
}

static double real_at(const uint8_t *data, ferry_dtype dtype) {
    union {
        uint16_t half;
        float single;
        double real;
    } element = {0};
    memcpy(&element, data, ferry_dtype_size(dtype));
    switch (dtype) {
    case FERRY_DTYPE_FLOAT16:
        return ferry_widen_float16(element.half);
    case FERRY_DTYPE_BFLOAT16:
        return ferry_widen_bfloat16(element.half);
    default:
        return dtype == FERRY_DTYPE_FLOAT32 ? element.single : element.real;
    }
}

// Of two tensors of one form, with floats or complex numbers.
static spread measure(const ferry_value *left, const ferry_value *right) {
    ferry_dtype dtype = left->dtype == FERRY_DTYPE_COMPLEX64    ? FERRY_DTYPE_FLOAT32
                        : left->dtype == FERRY_DTYPE_COMPLEX128 ? FERRY_DTYPE_FLOAT64
                                                                : left->dtype;
    spread found = {0};
    for (size_t offset = 0; offset < left->size; offset += ferry_dtype_size(dtype)) {
        double one = real_at(left->data + offset, dtype);
        double other = real_at(right->data + offset, dtype);
        if (isfinite(one) && isfinite(other)) {
            found.scale = FERRY_MAX(found.scale, fabs(one));
            found.difference = FERRY_MAX(found.difference, fabs(one - other));
        } else if (one != other && !(isnan(one) && isnan(other))) {
            found.difference = INFINITY;
        }
    }
    return found;
}

// About half of the dtype's digits.
static double tolerance_of(ferry_dtype dtype) {
    if (dtype == FERRY_DTYPE_FLOAT64 || dtype == FERRY_DTYPE_COMPLEX128) {
        return 1e-8;
    }
    return dtype == FERRY_DTYPE_FLOAT16 ? 2e-2 : dtype == FERRY_DTYPE_BFLOAT16 ? 6e-2 : 2e-4;
}

// For two results of one program. Where the graph shows independent rows, rounding explains more:
// a step in less precision than the result's, or a tie that gives another index.
static bool are_close(const ferry_value *left, const ferry_value *right, bool is_lenient) {
    if (left->kind == FERRY_KIND_TENSOR) {
        if (ferry_values_agree(left, right, FERRY_COLLATE_STACK, "", NULL) != FERRY_OK) {
            return false;
        }
        if (!is_real(left)) {
            return is_lenient || ferry_value_equal(left, right);
        }
        spread found = measure(left, right);
        return found.difference <= found.scale * (is_lenient ? 0.1 : tolerance_of(left->dtype));
    }
    bool are = true;
    for (size_t index = 0; are && index < ferry_value_count(left); index++) {
        are = are_close(ferry_value_item(left, index), ferry_value_item(right, index), is_lenient);
    }
    return are;
}

// Whether it holds anything but zeros, NaNs and infinities.
static bool has_content(const ferry_value *value) {
    bool has = false;
    if (value->kind == FERRY_KIND_TENSOR && is_real(value)) {
        return measure(value, value).scale > 0;
    }
    for (size_t index = 0; !has && value->kind == FERRY_KIND_TENSOR && index < value->size;
         index++) {
        has = value->data[index] != 0;
    }
    for (size_t index = 0; !has && index < ferry_value_count(value); index++) {
        has = has_content(*ferry_item_place(value, index));
    }
    return has;
}

// Whether a batch could have shown a difference: two of its rows hold something, and give different
// results. Many ways to mix rows leave equal ones, or one among zeros, as they are.
static bool is_telling(const ferry_batch *batch, const ferry_value *result) {
    ferry_value *first = NULL;
    bool is = false;
    for (size_t row = 0; !is && row < ferry_batch_size(batch); row++) {
        ferry_value *args = ferry_value_slice(ferry_batch_args(batch), row, 1, FERRY_COLLATE_STACK);
        ferry_value *own = ferry_value_slice(result, row, 1, FERRY_COLLATE_STACK);
        if (args && own && has_content(args) && has_content(own)) {
            is = first && !are_close(first, own, false);
            first = first ?: ferry_value_retain(own);
        }
        ferry_value_release(args);
        ferry_value_release(own);
    }
    ferry_value_release(first);
    return is;
}

// Running.

// A failure that says nothing about the rows.
static bool is_incidental(ferry_status status) {
    return status == FERRY_CANCELLED || status == FERRY_RESOURCE_EXHAUSTED ||
           status == FERRY_UNAVAILABLE;
}

static bool has_rows(const ferry_value *result, size_t count) {
    bool has = result->kind != FERRY_KIND_TENSOR ||
               (result->rank > 0 && (size_t)result->shape[0] == count);
    for (size_t index = 0; has && index < ferry_value_count(result); index++) {
        has = has_rows(*ferry_item_place(result, index), count);
    }
    return has;
}

static ferry_status run_batch(const trial *self, ferry_value **out_result, ferry_error *error) {
    ferry_status status = self->run(self->context, ferry_batch_args(self->batch),
                                    ferry_batch_kwargs(self->batch), out_result, error);
    return status != FERRY_OK || *out_result ? status : ferry_fail_memory(error, "a result");
}

// Runs `count` rows of a call from `first` on, as a batch of their own.
static ferry_status run_rows(const trial *self, const ferry_batch_call *call, size_t first,
                             size_t count, ferry_value **out_result, ferry_error *error) {
    ferry_collate collate = self->rows->collate;
    ferry_value *given = FERRY_TUPLE(ferry_value_retain(call->args),
                                     ferry_value_retain(call->kwargs) ?: ferry_none_create());
    ferry_value *part = given && count < call->total_rows
                            ? ferry_value_slice(given, first, count, collate)
                            : ferry_value_retain(given);
    ferry_value *joined = part ? ferry_values_join((const ferry_value **)&part, 1, collate) : NULL;
    ferry_status status = joined
                              ? self->run(self->context, joined->items[0],
                                          call->kwargs ? joined->items[1] : NULL, out_result, error)
                              : FERRY_OK;
    ferry_value_release(joined);
    ferry_value_release(part);
    ferry_value_release(given);
    if (status == FERRY_OK && !*out_result) {
        return ferry_fail_memory(error, "running a call alone");
    }
    return status != FERRY_OK || has_rows(*out_result, count)
               ? status
               : ferry_fail(error, FERRY_INVALID_ARGUMENT, "a result lacks the call's rows");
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

// A part's share of what its whole call gives. That is kept, so that the call runs once for all its
// parts.
static ferry_status run_whole(const trial *self, const ferry_batch_call *call,
                              ferry_value **out_result, ferry_error *error) {
    ferry_independence *rows = self->rows;
    ferry_lock();
    ferry_value *whole =
        rows->split_args == call->args ? ferry_value_retain(rows->split_result) : NULL;
    ferry_unlock();
    ferry_status status =
        whole ? FERRY_OK : run_rows(self, call, 0, call->total_rows, &whole, error);
    if (status == FERRY_OK) {
        ferry_value *share =
            ferry_value_slice(whole, call->first_row, call->rows, FERRY_COLLATE_CONCAT);
        *out_result = share ? ferry_value_copy(share) : NULL;
        ferry_value_release(share);
        status = *out_result ? FERRY_OK : ferry_fail_memory(error, "running a call alone");
    }
    bool keeps = status == FERRY_OK && call->first_row + call->rows < call->total_rows;
    keep_split(rows, keeps ? call->args : NULL, keeps ? whole : NULL);
    ferry_value_release(whole);
    return status;
}

// The results of the batch's calls run alone, joined.
static ferry_status run_calls(const trial *self, ferry_value **out_result, ferry_error *error) {
    size_t count = ferry_batch_call_count(self->batch);
    ferry_value **results = calloc(count, sizeof(ferry_value *));
    ferry_status status = results ? FERRY_OK : ferry_fail_memory(error, "running calls alone");
    for (size_t index = 0; status == FERRY_OK && index < count; index++) {
        ferry_batch_call call = ferry_batch_call_at(self->batch, index);
        status = call.rows < call.total_rows && self->rows->verdict == FERRY_ROWS_UNKNOWN
                     ? run_whole(self, &call, &results[index], error)
                     : run_rows(self, &call, call.first_row, call.rows, &results[index], error);
        if (status == FERRY_OK) {
            status = ferry_values_agree(results[0], results[index], FERRY_COLLATE_CONCAT, "result",
                                        error);
        }
    }
    if (status == FERRY_OK) {
        *out_result = ferry_values_join((const ferry_value **)results, count, FERRY_COLLATE_CONCAT);
        status = *out_result ? FERRY_OK : ferry_fail_memory(error, "joining results");
    }
    for (size_t index = 0; results && index < count; index++) {
        ferry_value_release(results[index]);
    }
    free(results);
    return status;
}

// Judging.

static void give_up(const trial *self, const char *reason) {
    ferry_batch_run_alone(self->batch);
    ferry_independence_give_up(self->rows, reason);
    keep_split(self->rows, NULL, NULL);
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
    if (together && again ? ferry_value_equal(together, again) : together == again) {
        give_up(self, together ? "a batch gave other results than its calls did alone"
                               : "a batch failed whose calls succeed alone");
    } else if (rows->verdict == FERRY_ROWS_UNKNOWN && rows->agreed_count < PROVING_BATCHES &&
               ++rows->unsteady_count >= PROVING_BATCHES) {
        give_up(self, "its results change from run to run, so that batches cannot be checked");
    }
    ferry_value_release(again);
}

// Takes the outcome of the batch, and gives that for its callers.
static ferry_status compare(const trial *self, ferry_status status, ferry_value **result,
                            ferry_error *error) {
    ferry_independence *rows = self->rows;
    ferry_value *alone = NULL;
    ferry_error cause;
    ferry_status alone_status = run_calls(self, &alone, &cause);
    if (!alone && (!*result || is_incidental(alone_status))) {
        return status;
    }
    if (!alone || !*result || !are_close(alone, *result, rows->verdict != FERRY_ROWS_UNKNOWN)) {
        judge_difference(self, *result);
    } else if (is_telling(self->batch, alone)) {
        rows->agreed_count++;
        rows->most_agreed_rows = FERRY_MAX(rows->most_agreed_rows, ferry_batch_size(self->batch));
    }
    ferry_value_release(*result);
    *result = alone;
    return alone ? FERRY_OK : ferry_fail_with(error, &cause);
}

// Beyond the early batches, the largest so far and ever fewer others.
static bool is_in_doubt(ferry_independence *rows, const ferry_batch *batch) {
    size_t number = ++rows->batch_count;
    if (rows->verdict == FERRY_ROWS_INDEPENDENT) {
        return number <= CONFIRMING_BATCHES;
    }
    return rows->agreed_count < PROVING_BATCHES ||
           ferry_batch_size(batch) > rows->most_agreed_rows || (number & (number - 1)) == 0;
}

ferry_status ferry_independence_run(ferry_independence *rows, ferry_batch *batch,
                                    ferry_handler_fn run, void *context, ferry_value **out_result,
                                    ferry_error *error) {
    trial self = {rows, batch, run, context};
    ferry_status status = run_batch(&self, out_result, error);
    if (rows->runs_alone || is_incidental(status) ||
        (status != FERRY_OK && rows->verdict == FERRY_ROWS_INDEPENDENT)) {
        return status;
    }
    if (status == FERRY_OK && !has_rows(*out_result, ferry_batch_size(batch))) {
        give_up(&self, FERRY_ROWS_OTHER_AXIS);
    } else if (!ferry_batch_is_alone(batch) && is_in_doubt(rows, batch)) {
        status = compare(&self, status, out_result, error);
    } else if (rows->verdict == FERRY_ROWS_UNKNOWN) {
        keep_split(rows, NULL, NULL); // The doubt may have ended before the call's last part.
    }
    return status;
}
