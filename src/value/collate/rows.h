// Whether a batch's result has a row for each of the batch's.
//
// A tensor's rows are on its batch axis, and a list that holds no tensor has an entry for each row.
// Other lists, and tuples and maps, are the structure around those.
// But a handler may mean such a list or a tuple as rows, and when it is as long as the batch
// nothing in it says so: in a batch of two, `[h, c]` looks like `list(x)`. Taken for structure,
// such rows would reach the wrong callers. So it is refused unless the result's specs or axes tell,
// or a result for a batch of another size did. A tuple of tensors is structure unless such a result
// said otherwise.
#ifndef FERRY_VALUE_COLLATE_ROWS_H
#define FERRY_VALUE_COLLATE_ROWS_H

#include "base/list.h"
#include "base/table.h"
#include "value/collate/collate.h"

// What one handler's results have shown of their lists and tuples. It is bounded, and starts
// zeroed.
typedef struct ferry_result_history {
    ferry_table by_place;
    ferry_list lengths;
} ferry_result_history;

void ferry_result_history_clear(ferry_result_history *history);

// One check of a result.
typedef struct ferry_rows_check {
    size_t rows;
    ferry_collate collate;
    bool is_one_call;              // The batch is one whole call.
    const ferry_value *specs;      // Of one call's result, or NULL.
    const ferry_plan *plan;        // Or NULL.
    const ferry_lengths *longest;  // Of a padded batch, or NULL.
    ferry_result_history *history; // Which the check adds to.
    // Set by the check:
    bool has_doubt; // The result passed only because it all goes to one caller.
    // Which lists and tuples are rows, by their numbers in the order of a walk that enters no
    // rows, and nothing that is not batched.
    size_t *row_lists;
    size_t row_list_count;
} ferry_rows_check;

// `ferry_rows_check_clear` follows, after a failure too.
ferry_status ferry_result_check(const ferry_value *result, ferry_rows_check *check,
                                ferry_error *error);

static inline void ferry_rows_check_clear(ferry_rows_check *check) {
    if (check->row_lists) {
        free(check->row_lists);
    }
}

// cut.c

// As `ferry_value_slice`, for a result that has passed `check`.
ferry_value *ferry_result_cut(const ferry_value *result, const ferry_rows_check *check,
                              size_t first, size_t count);

// Cuts the axes of one call's result that are named like padded ones from the batch's lengths, the
// `padded` of `longest`, back to the call's `own`. Fails if one has neither length. On FERRY_OK the
// caller owns `*out_trimmed`, which may borrow from `result`.
ferry_status ferry_result_trim(const ferry_value *result, const ferry_plan *plan,
                               const ferry_lengths *own, const ferry_lengths *longest,
                               ferry_value **out_trimmed, ferry_error *error);

#endif
