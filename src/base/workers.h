// More of the shared pool than service.h shows.
#ifndef FERRY_BASE_WORKERS_H
#define FERRY_BASE_WORKERS_H

#include "ferry/service.h"

// Like `ferry_work_submit`, for work that may take any time. It does not count against the pool's
// threads, so it holds up no other work, and the caller bounds how much of it there is.
ferry_status ferry_work_submit_long(void (*work)(void *context), void *context, ferry_error *error);

#endif
