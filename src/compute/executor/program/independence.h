// Whether a served computation without effects keeps the rows of a batch apart. Its graphs are read
// when it is bound, and its early batches are compared with their calls run alone.
#ifndef FERRY_COMPUTE_EXECUTOR_PROGRAM_INDEPENDENCE_H
#define FERRY_COMPUTE_EXECUTOR_PROGRAM_INDEPENDENCE_H

#include "compute/executor/program/program.h"
#include "ferry/server.h"

#include <stdatomic.h>

#define FERRY_ROWS_OTHER_AXIS "the first axis of a result is not that of the arguments"

typedef enum ferry_rows_verdict {
    FERRY_ROWS_UNCHECKED,
    FERRY_ROWS_INDEPENDENT,
    FERRY_ROWS_UNKNOWN,
    FERRY_ROWS_MIXED,
} ferry_rows_verdict;

// Zeroed memory checks nothing, and can be cleared.
typedef struct ferry_independence {
    ferry_rows_verdict verdict; // Of reading the graphs.
    char *name;                 // The method's.
    ferry_collate collate;
    bool *lacks_axis; // For each register, whether its first axis, if any, is not the batch's.

    atomic_bool runs_alone;
    atomic_size_t batch_count; // That had more than one call, or a part of one.
    atomic_size_t agreed_count;
    atomic_size_t most_agreed_rows;
    atomic_size_t unsteady_count;
    // Under the lock: the arguments of a split call, and its result alone, until its last part.
    ferry_value *split_args;
    ferry_value *split_result;
} ferry_independence;

// Gives the verdict for a method that batches as `options` say. It reads model files, so it is not
// for under the lock.
ferry_status ferry_independence_read(ferry_independence *rows, const char *name,
                                     const ferry_program *program,
                                     const ferry_method_options *options, ferry_error *error);
void ferry_independence_clear(ferry_independence *rows);

// Logs that the method runs one call at a time, unless that was said before.
void ferry_independence_give_up(ferry_independence *rows, const char *reason);

// `nest`, a result or its specs, with a first axis of one row before each leaf that lacks the
// batch's. `registers` is the program's result. NULL when memory runs out.
ferry_value *ferry_independence_add_axes(const ferry_independence *rows,
                                         const ferry_value *registers, const ferry_value *nest);

// Runs `batch` with `run`, as a handler does. While it is in doubt it also runs each call alone and
// answers with those results, and makes the method run calls alone if they differ from the batch's.
ferry_status ferry_independence_run(ferry_independence *rows, ferry_batch *batch,
                                    ferry_handler_fn run, void *context, ferry_value **out_result,
                                    ferry_error *error);

#endif
