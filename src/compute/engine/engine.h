// The inside of an engine.
#ifndef FERRY_COMPUTE_ENGINE_ENGINE_H
#define FERRY_COMPUTE_ENGINE_ENGINE_H

#include "base/list.h"
#include "ferry/engine.h"
#include "proto/wire.h"

#include <stdatomic.h>

// The end of an engine or a model, which calls the engine and so cannot run under the lock.
typedef struct ferry_teardown {
    ferry_node node;
    void (*run)(struct ferry_teardown *teardown);
} ferry_teardown;

// Runs it now, or on the pool if the caller holds the lock.
void ferry_teardown_start(ferry_teardown *teardown);

// Reads a model's file whole. The caller frees the data of `*out_file`, on failure too.
ferry_status ferry_model_read(const char *path, ferry_proto_span *out_file, ferry_error *error);

struct ferry_engine {
    atomic_size_t references;
    ferry_engine_ops ops;
    void *context;
    unsigned generation; // Of forks.
    ferry_teardown teardown;
};

#endif
