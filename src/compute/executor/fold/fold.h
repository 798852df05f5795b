// The operation that runs a plan for a range of clients, and reduces their results.
#ifndef FERRY_COMPUTE_EXECUTOR_FOLD_FOLD_H
#define FERRY_COMPUTE_EXECUTOR_FOLD_FOLD_H

#include "compute/executor/job.h"

// Its operands are the plan, the first client, the end, and the nanoseconds that it may take.
void ferry_fold_start(ferry_job *job);

#endif
