// A fold's plan that has been checked. federated.h has the format.
#ifndef FERRY_COMPUTE_EXECUTOR_FOLD_PLAN_H
#define FERRY_COMPUTE_EXECUTOR_FOLD_PLAN_H

#include "compute/executor/program/program.h"

typedef enum ferry_plan_kind {
    FERRY_PLAN_ALL,
    FERRY_PLAN_EACH,
    FERRY_PLAN_STATE,
    FERRY_PLAN_CALL,
    FERRY_PLAN_PACK,
    FERRY_PLAN_ITEM,
    FERRY_PLAN_FINITE,
} ferry_plan_kind;

typedef enum ferry_plan_reduction {
    FERRY_PLAN_SUM,
    FERRY_PLAN_MEAN,
    FERRY_PLAN_COLLECT,
    FERRY_PLAN_LAST,
} ferry_plan_reduction;

typedef struct ferry_plan_step {
    ferry_plan_kind kind;
    const ferry_value *operand;
    const ferry_value *inputs;
    ferry_program *program; // For a call of a computation.
} ferry_plan_step;

// It points into the value that it was read from. Zeroed memory can be cleared.
typedef struct ferry_plan {
    ferry_plan_reduction reduction;
    bool merges;
    bool tolerates;
    size_t thread_count; // 0 if it does not say.
    const ferry_value *inputs;
    const ferry_value *notes; // Or NULL.
    const ferry_value *zero;  // The operand of a "state" step, or NULL.
    size_t step_count;
    ferry_plan_step *steps;
} ferry_plan;

// Checks a plan for the clients from `first` to before `end`, and prepares its computations. So it
// is not for under the lock.
ferry_status ferry_plan_read(ferry_plan *plan, const ferry_value *value, size_t first, size_t end,
                             ferry_program_options options, ferry_error *error);
void ferry_plan_clear(ferry_plan *plan); // Under the lock.

// A client's register for any step but a call, where that is its arguments. The caller does
// the check of a "finite".
ferry_status ferry_plan_evaluate(const ferry_plan_step *step, size_t client,
                                 const ferry_registers *registers, const ferry_value *state,
                                 ferry_value **out_value, ferry_error *error);

#endif
