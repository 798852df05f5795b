// From a model's source to a session of ONNX Runtime.
#ifndef FERRY_COMPUTE_ENGINE_ORT_SESSION_H
#define FERRY_COMPUTE_ENGINE_ORT_SESSION_H

#include "compute/engine/engine.h"
#include "compute/engine/ort/runtime.h"

typedef struct ferry_ort_settings {
    char *library_path;
    int cuda_device; // -1 for the CPU.
    size_t num_threads;
    bool spins;
    uint64_t max_bytes;
} ferry_ort_settings;

// For inside `ferry_ort_enter`. It may drop the source's bytes.
ferry_status ferry_ort_session_create(const ferry_ort_settings *engine, ferry_compilation *source,
                                      OrtSession **out_session, ferry_error *error);

#endif
