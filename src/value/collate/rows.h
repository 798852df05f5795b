// Whether a batch's result has a row for each of the batch's.
//
// A tensor's rows are on its first axis, and lists, tuples and maps are the structure around them.
// But a handler may mean a list or a tuple as rows, and when it is as long as the batch nothing in
// it says so: in a batch of two, `[h, c]` looks like `list(x)`. Taken for structure, such rows
// would reach the wrong callers. So it is refused unless the result's specs tell, or a result for a
// batch of another size did. A tuple of tensors is structure unless such a result said otherwise.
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
    ferry_result_history *history; // Which the check adds to.
    // Set by the check:
    bool has_doubt; // The result passed only because it all goes to one caller.
    bool
        has_entries; // The specs made rows of a list or a tuple, so cut it with `ferry_result_row`.
} ferry_rows_check;

ferry_status ferry_result_check(const ferry_value *result, ferry_rows_check *check,
                                ferry_error *error);

// As `ferry_value_slice` under FERRY_COLLATE_STACK, for a result that was checked with `specs`.
ferry_value *ferry_result_row(const ferry_value *result, const ferry_value *specs, size_t row);

#endif
