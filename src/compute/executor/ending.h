// The executor's side of a session's end.
#ifndef FERRY_COMPUTE_EXECUTOR_ENDING_H
#define FERRY_COMPUTE_EXECUTOR_ENDING_H

#include "compute/executor/job.h"

// From here on, what would wait on one of the session's queues fails instead.
void ferry_end_waits(ferry_workspace *workspace, const ferry_value *operands);

// A close, or the leave of a session that was dropped. Both start once they have their turns on the
// variables, and give calls of methods the nanoseconds of their operand. Then they end the
// workspace, and answer with the number of such calls that this has cancelled.
void ferry_close_arrive(ferry_job *job);
void ferry_leave_arrive(ferry_job *job);
void ferry_close_start(ferry_job *job);

#endif
