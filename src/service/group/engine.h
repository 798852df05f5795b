// A group on another library's collectives.
#ifndef FERRY_SERVICE_GROUP_ENGINE_H
#define FERRY_SERVICE_GROUP_ENGINE_H

#include "service/group/group.h"

// One collective on an engine.
typedef struct ferry_exchange {
    const ferry_group_engine *engine;
    void *context;
    size_t world_size;
    int64_t deadline_ns;
    ferry_error *error;
} ferry_exchange;

// The engine's three functions, for vectors of any size.
ferry_status ferry_exchange_all_gather(const ferry_exchange *exchange, const ferry_value *input,
                                       ferry_value *output);
ferry_status ferry_exchange_broadcast(const ferry_exchange *exchange, ferry_value *buffer,
                                      size_t root);
ferry_status ferry_exchange_all_reduce(const ferry_exchange *exchange, const ferry_value *input,
                                       ferry_value *output, ferry_reduction op);

// Reduces the tensors of `value` with the engine's own all-reduce. `outline` is the result so far,
// with a spec for each of them and the keys in rank 0's order. The tensors are put in its place.
ferry_status ferry_exchange_reduce(const ferry_exchange *exchange, const ferry_value *value,
                                   ferry_reduction op, ferry_value **outline);

#endif
