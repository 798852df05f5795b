// The inside of an engine.
#ifndef FERRY_COMPUTE_ENGINE_ENGINE_H
#define FERRY_COMPUTE_ENGINE_ENGINE_H

#include "base/list.h"
#include "compute/engine/onnx/describe.h"
#include "ferry/engine.h"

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

// What an engine's `compile` is given, with what only our own engine uses.
typedef struct ferry_compilation {
    ferry_model_source given;
    const ferry_onnx_ports *ports; // They live until the program has been released.
} ferry_compilation;

static inline ferry_compilation *ferry_compilation_of(const ferry_model_source *given) {
    return FERRY_OWNER(given, ferry_compilation, given);
}

// Frees the bytes now if they were read from a file, which an engine can read again.
void ferry_compilation_drop_file(ferry_compilation *source);

struct ferry_engine {
    atomic_size_t references;
    ferry_engine_ops ops;
    void *context;
    unsigned generation; // Of forks.
    ferry_teardown teardown;
};

#endif
