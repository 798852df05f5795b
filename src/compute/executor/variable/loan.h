// The memory that reads share with their variable. It counts against the executor's limit once: as
// the variable's until that changes or goes, and then as the loan's until the last read goes.
#ifndef FERRY_COMPUTE_EXECUTOR_VARIABLE_LOAN_H
#define FERRY_COMPUTE_EXECUTOR_VARIABLE_LOAN_H

#include "compute/executor/state.h"

// A reference to the variable's loan, which is made if `*loan` is NULL. NULL without memory.
ferry_loan *ferry_loan_take(ferry_loan **loan, ferry_executor *executor, size_t size_bytes);
void ferry_loan_release(ferry_loan *loan); // Accepts NULL.

// For a variable that is about to change. Fails if there is no room for what its reads hold.
ferry_status ferry_loan_end(ferry_loan **loan, ferry_error *error);

// For a variable that has gone, whose room its reads take over. Accepts NULL.
void ferry_loan_abandon(ferry_loan *loan);

#endif
