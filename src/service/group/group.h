// What the kinds of group share.
#ifndef FERRY_SERVICE_GROUP_GROUP_H
#define FERRY_SERVICE_GROUP_GROUP_H

#include "value/reduce.h"

// The order is the wire format's.
typedef enum ferry_collective_kind {
    FERRY_BARRIER,
    FERRY_ALL_REDUCE,
    FERRY_BROADCAST,
    FERRY_ALL_GATHER,
} ferry_collective_kind;

// One rank's part in a collective.
typedef struct ferry_collective {
    uint32_t kind;
    uint32_t detail;          // The op or the root, and otherwise 0.
    const ferry_value *value; // None where the rank has nothing to give.
} ferry_collective;

typedef struct ferry_group_ops {
    // Runs a checked collective, on one thread at a time and without the lock.
    ferry_status (*run)(ferry_group *group, const ferry_collective *collective, int64_t deadline_ns,
                        ferry_value **out_result, ferry_error *error);
    void (*close)(ferry_group *group);   // Once, perhaps during `run`. May be NULL.
    void (*destroy)(ferry_group *group); // Only after close.
} ferry_group_ops;

// The start of each kind's own struct.
struct ferry_group {
    const ferry_group_ops *ops;
    size_t rank;
    size_t world_size;
    uint64_t number; // Of the running collective, from 1.
    unsigned generation;
    atomic_bool is_busy;
    atomic_bool is_closed;
    ferry_error failure; // `run` sets it when no collective can follow.
};

ferry_status ferry_group_init(ferry_group *group, const ferry_group_ops *ops, size_t rank,
                              size_t world_size, ferry_error *error);

ferry_status ferry_fail_group_closed(ferry_error *error);

// Such as "all_reduce". The kind may be a peer's.
const char *ferry_collective_name(const ferry_collective *collective);

// Whether `rank` makes the same collective as rank 0, which makes `first`.
ferry_status ferry_collectives_agree(const ferry_collective *first, const ferry_collective *other,
                                     size_t rank, ferry_error *error);

// The result of `collective` from the values of all ranks. It may share memory with them.
ferry_status ferry_collective_combine(const ferry_collective *collective,
                                      const ferry_value *const *values, size_t count,
                                      ferry_value **out_result, ferry_error *error);

#endif
