// The inside of a trajectory replay, and what it and its writers say to each other.
#ifndef FERRY_SERVICE_TRAJECTORY_TRAJECTORY_H
#define FERRY_SERVICE_TRAJECTORY_TRAJECTORY_H

#include "service/replay/sampling.h"
#include "service/trajectory/store.h"

struct ferry_trajectory_replay {
    ferry_service service;
    ferry_store store; // Zeroed if the buffer is a remote one.
    int64_t turn_count;
    // Of the writers that were made from this handle, which one thread may be driving together:
    atomic_int_fast64_t writer_count; // Those that have opened the buffer, and are not closed.
    atomic_int_fast64_t window_count; // What they made whole while they might have to hurry.
};

_Static_assert(offsetof(ferry_trajectory_replay, store.selector) == sizeof(ferry_service),
               "see sampling.h");

enum {
    FERRY_TRAJECTORY_OPEN = FERRY_REPLAY_SHARED_COUNT,
    FERRY_TRAJECTORY_INSERT,
    FERRY_TRAJECTORY_TURN,
    FERRY_TRAJECTORY_OPERATION_COUNT
};

extern const ferry_service_operation ferry_trajectory_operations[FERRY_TRAJECTORY_OPERATION_COUNT];

// The places in the tuple that "open" returns.
enum {
    FERRY_OPENED_INCARNATION,
    FERRY_OPENED_FORM,
    FERRY_OPENED_TRAITS,
    FERRY_OPENED_RUN_STEPS,
    FERRY_OPENED_COMPRESSES,
    FERRY_OPENED_LACKING, // The windows that are missing to `min_size`.
    FERRY_OPENED_ALLOWANCE,
    FERRY_OPENED_LENGTH
};

// "insert" returns one of these if it took nothing. Otherwise it returns an allowance: how many
// whole windows a writer may hold back before the rate limiter could stop samples for want of them.
enum {
    FERRY_INSERT_NEEDS_TAILS = -1,
    FERRY_INSERT_RESTARTED = -2,
};

// The allowance without a limiter.
#define FERRY_ANY_ALLOWANCE INT64_MAX

static inline ferry_store *ferry_store_of(ferry_service *service) {
    return &((ferry_trajectory_replay *)service)->store;
}

// A local buffer whose selector has `state`, and has yet to get that state's windows.
ferry_status ferry_trajectory_replay_create_with(const ferry_selector_state *state, size_t length,
                                                 const ferry_trajectory_options *options,
                                                 ferry_trajectory_replay **out_replay,
                                                 ferry_error *error);

#endif
