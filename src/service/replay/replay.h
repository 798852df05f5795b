// The inside of a replay buffer.
#ifndef FERRY_SERVICE_REPLAY_REPLAY_H
#define FERRY_SERVICE_REPLAY_REPLAY_H

#include "ferry/replay.h"
#include "service/replay/ring.h"
#include "service/replay/sampling.h"

struct ferry_replay {
    ferry_service service;
    ferry_ring ring; // Zeroed if the buffer is a remote one.
};

_Static_assert(offsetof(ferry_replay, ring.selector) == sizeof(ferry_service), "see sampling.h");

enum {
    FERRY_REPLAY_ADD = FERRY_REPLAY_SHARED_COUNT,
    FERRY_REPLAY_ADD_BATCH,
    FERRY_REPLAY_TAKE,
    FERRY_REPLAY_OPERATION_COUNT
};

extern const ferry_service_operation ferry_replay_operations[FERRY_REPLAY_OPERATION_COUNT];

static inline ferry_ring *ferry_ring_of(ferry_service *service) {
    return &((ferry_replay *)service)->ring;
}

// taken.c. These are for an operation, which has the turn.

// Moves the oldest items into `priorities` and the stack `items`, which the layout has just made.
ferry_status ferry_replay_deliver(ferry_service *service, const ferry_value *items,
                                  const ferry_value *priorities, ferry_delivery **out_delivery,
                                  ferry_error *error);
void ferry_replay_put_back(ferry_service *service, const ferry_value *contents);

// The lowest serial of an item that is in the buffer, or may come back.
int64_t ferry_replay_held_from(ferry_service *service);

// A local buffer whose ring has `state`, and has yet to get that state's items.
ferry_status ferry_replay_create_with(const ferry_selector_state *state, ferry_replay **out_replay,
                                      ferry_error *error);

#endif
