// For a handler without effects that compares a batch with its calls run alone. The batch is
// stacked or joined, and not answered yet. `index` is that of a call in it. None needs the lock.
#ifndef FERRY_BATCH_TRIAL_H
#define FERRY_BATCH_TRIAL_H

#include "batch/queue.h"
#include "value/collate/collate.h"

// Whether it has rows of several calls, repeated ones, or only some of a call's.
bool ferry_batch_has_other_rows(const ferry_batch *batch);

// The lengths that its calls were padded to. False if its plan or its queue does not pad.
bool ferry_batch_longest(const ferry_batch *batch, ferry_lengths *out_longest);

// The largest share of a padded length that was filled in for the call, in thousandths and rounded
// up. `longest` is from the function above.
size_t ferry_batch_filled(const ferry_batch *batch, size_t index, const ferry_lengths *longest);

// The arguments of a batch that has just `rows` of the call, with no padding. On FERRY_OK the
// caller owns both, of which the keywords may be NULL.
ferry_status ferry_batch_join_alone(const ferry_batch *batch, size_t index, ferry_row_range rows,
                                    ferry_value **out_args, ferry_value **out_kwargs,
                                    ferry_error *error);

// A copy of what a caller with `rows` of `result` would get, which has `row_count`. With `longest`
// it is cut back from those lengths to the call's. On FERRY_OK the caller owns `*out_part`.
ferry_status ferry_batch_copy_part(const ferry_batch *batch, size_t index,
                                   const ferry_value *result, size_t row_count,
                                   ferry_row_range rows, const ferry_lengths *longest,
                                   ferry_value **out_part, ferry_error *error);

// Says that the batch's result will be a list of such parts, one for each call.
void ferry_batch_reply_by_call(ferry_batch *batch);

// For a batch in which nothing was filled in: its results' lengths pass, whatever they are named.
void ferry_batch_keep_lengths(ferry_batch *batch);

// From here on, the queue joins only calls of equal lengths, and rounds none up. The answer
// of a batch that was padded, as `batch` may be, is discarded, and its calls run again.
void ferry_queue_stop_padding(ferry_queue *queue);
void ferry_batch_stop_padding(ferry_batch *batch);

#endif
