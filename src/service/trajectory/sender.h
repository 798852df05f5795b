// Gets a writer's runs to its buffer, in order and once each.
//
// One message is under way at a time, and its runs are kept until the buffer has answered. The
// buffer skips a run that it has, so a message can always be sent again. The runs that unfinished
// windows need are kept longer: the buffer forgets a stream that has been idle while all else was
// replaced, and then asks for them.
#ifndef FERRY_SERVICE_TRAJECTORY_SENDER_H
#define FERRY_SERVICE_TRAJECTORY_SENDER_H

#include "service/service.h"
#include "service/trajectory/run.h"

typedef struct ferry_tail {
    ferry_list runs;
    bool is_listed; // While a message is made.
} ferry_tail;

// Its owner sets the first six fields, and zeroes the rest.
typedef struct ferry_sender {
    ferry_service *service;
    const ferry_windowing *windowing;
    int64_t incarnation; // The buffer's.
    int64_t allowance;   // The latest that the buffer gave.
    size_t env_count;
    ferry_tail *tails; // One for each environment. `ferry_sender_clear` frees them.

    ferry_list waiting;   // Runs that the buffer has not confirmed, oldest first.
    size_t sent_count;    // Those of them that are in the message under way.
    ferry_future *future; // That message's.
    bool sends_tails;
    bool is_closing;
} ferry_sender;

// Takes over `run`, in which NULL means that memory ran out. Returns false without memory.
bool ferry_sender_add(ferry_sender *sender, size_t env, ferry_value *run);

// A local buffer has no place for a message to wait in, so its writer waits for the rate limiter
// here, before it makes one.
ferry_status ferry_sender_await_room(ferry_sender *sender, int64_t deadline_ns, ferry_error *error);

// Sends what it can, and waits only for a local buffer's turn. What goes wrong comes up again in
// `ferry_sender_drain`.
void ferry_sender_start(ferry_sender *sender, int64_t deadline_ns);

// Waits until the buffer has every run. After FERRY_DATA_LOSS the sender is only good to clear.
ferry_status ferry_sender_drain(ferry_sender *sender, int64_t deadline_ns, ferry_error *error);

// Fails with FERRY_DATA_LOSS, and says what follows from `cause`.
ferry_status ferry_fail_steps_lost(const char *cause, ferry_error *error);

// From here on the rate limiter holds no message up.
void ferry_sender_close(ferry_sender *sender);

// The steps that the buffer has not confirmed.
size_t ferry_sender_count_steps(const ferry_sender *sender);

// Leaves it zeroed. A message that is under way goes on.
void ferry_sender_clear(ferry_sender *sender);

#endif
