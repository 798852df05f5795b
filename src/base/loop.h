// Who runs the process's events.
//
// A thread that waits for calls leads the loop itself, so a call reaches its handler with no
// hand-over. When it leaves to run the handler it wakes nobody, because it is usually back within
// microseconds. A background thread ticks every millisecond while that goes on, and takes the loop
// when a tick passes with no visit. With no such threads, the background thread just keeps it.
#ifndef FERRY_BASE_LOOP_H
#define FERRY_BASE_LOOP_H

#include "base/events.h"
#include "base/wait.h"

// Starts the loop unless it runs. A forked child has to start it again.
ferry_status ferry_loop_start(ferry_error *error);
bool ferry_loop_is_running(void);

// Handles everything that has come, unless the lock is pinned.
void ferry_loop_catch_up(void);

// A thread that wants to wait on the running loop arrives, waits any number of times, and leaves.
// Arriving handles what has come meanwhile. Both return the time.
// A thread that `has_work` waiting for it skips the pollers that rest.
int64_t ferry_loop_arrive(bool has_work);
ferry_source *ferry_loop_source(void);
int64_t ferry_loop_leave(const ferry_condition *condition);

#endif
