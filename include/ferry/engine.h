// Engines, which compile and run pure ONNX graphs, and the models that they make.
#ifndef FERRY_ENGINE_H
#define FERRY_ENGINE_H

#include "ferry/value.h"

FERRY_BEGIN_DECLS

// What compiles and runs graphs: ONNX Runtime, or a `ferry_engine_ops` of the program's own. It is
// counted by reference, and executors may share one.
typedef struct ferry_engine ferry_engine;

// A compiled graph. It is counted by reference, and several threads may run it at once.
typedef struct ferry_model ferry_model;

// A cancel token asks one run at a time to stop. Its functions never wait for the run, may be
// called under the library's lock, and take NULL for a token that is never requested.
typedef struct ferry_cancel ferry_cancel;

// The caller owns the token, and destroys it once no run has it. NULL when memory runs out.
FERRY_API ferry_cancel *ferry_cancel_create(void);
FERRY_API void ferry_cancel_destroy(ferry_cancel *cancel);

// Runs the hook, if there is one, on the calling thread. May be repeated.
FERRY_API void ferry_cancel_request(ferry_cancel *cancel);
FERRY_API bool ferry_cancel_is_requested(const ferry_cancel *cancel);

// Takes a request back, so that the token can serve another run. Not during a run.
FERRY_API void ferry_cancel_reset(ferry_cancel *cancel);

// For engines. `hook` must not block or take a lock. Once this returns, the hook that it replaced
// is not running and never will; NULL sets none. Returns false, and sets none, after a request.
FERRY_API bool ferry_cancel_set_hook(ferry_cancel *cancel, void (*hook)(void *context),
                                     void *context);

// What an engine compiles. It lives until `compile` returns.
typedef struct ferry_model_source {
    const void *data; // An ONNX ModelProto.
    size_t size_bytes;
    // The file that it was read from, beside which its external data lies. NULL for a graph that
    // came as bytes, which names no files and may be a peer's.
    const char *path;
    const ferry_value *inputs; // As `ferry_model_inputs` and `ferry_model_outputs` give them.
    const ferry_value *outputs;
} ferry_model_source;

// None of these runs under the library's lock. All may block, and may run on several threads at
// once, for one program too. A forked child never runs, releases or closes what it inherited.
typedef struct ferry_engine_ops {
    // On FERRY_OK, `*out_program` is whatever `run` needs.
    ferry_status (*compile)(void *context, const ferry_model_source *source, void **out_program,
                            ferry_error *error);
    // `inputs` is a tuple of tensors that fit the source's, and must not be changed or kept. On
    // FERRY_OK the caller owns `*out_outputs`, a tuple of tensors. `cancel` may be NULL.
    ferry_status (*run)(void *context, void *program, const ferry_value *inputs,
                        ferry_cancel *cancel, ferry_value **out_outputs, ferry_error *error);
    void (*release)(void *context, void *program); // Once for each program. May be NULL.
    void (*close)(void *context);                  // Once, after the last release. May be NULL.
    // Whether `run` takes and gives all that `ferry_model_run` does. Otherwise a graph with a
    // sequence, a map or an optional is refused, and so is a run that replaces a default.
    bool takes_any_type;
    uint64_t reserved[7];
} ferry_engine_ops;

// Copies `ops`. On FERRY_OK the caller owns a reference to `*out_engine`. On failure `close` does
// not run.
FERRY_API ferry_status ferry_engine_create(const ferry_engine_ops *ops, void *context,
                                           ferry_engine **out_engine, ferry_error *error);

// Each model holds a reference to its engine, and the last release closes it. Under the library's
// lock that is left to the shared pool. Both accept NULL.
FERRY_API ferry_engine *ferry_engine_retain(ferry_engine *engine);
FERRY_API void ferry_engine_release(ferry_engine *engine);

// Which ONNX Runtime to load, where it computes, and what it may take.
typedef struct ferry_onnxruntime_options {
    // The shared library. A process uses the first one that loads. Default: $FERRY_ONNXRUNTIME, or
    // else the loader's libonnxruntime.so.1.
    const char *library_path;
    // "cpu", "cuda", or "cuda:1" for another device, in any letter case. Default: "cpu".
    const char *provider;
    // The threads that one op may use. The first engine to compile sets it for the process.
    // Default: one for each core.
    size_t num_threads;
    // The host memory that runs, and outputs that are still held, may take together. A run that
    // needs more is FERRY_RESOURCE_EXHAUSTED. Engines with equal limits share theirs. Default:
    // half of RAM.
    uint64_t max_bytes;
    // Whether those threads spin for a while after an op. That speeds up a model of many short ops,
    // and takes cores from other work. It is set as `num_threads` is.
    bool spins;
    uint64_t reserved[7];
} ferry_onnxruntime_options;

// The library is loaded by the first compile. Without it, with a release before 1.32, or without
// the provider, that is FERRY_FAILED_PRECONDITION and says what to install. An op or dtype that it
// lacks is FERRY_UNIMPLEMENTED, and an integer division by zero or one that overflows fails its run
// with FERRY_INVALID_ARGUMENT. ONNX Runtime does not survive a fork: once it is loaded, a child's
// compiles are FERRY_FAILED_PRECONDITION.
FERRY_API ferry_status ferry_onnxruntime_create(const ferry_onnxruntime_options *options,
                                                ferry_engine **out_engine, ferry_error *error);

// Both block, so not under the library's lock. On FERRY_OK the caller owns `*out_model`. A corrupt
// graph is FERRY_INVALID_ARGUMENT, and so is one given as bytes that names external files.
FERRY_API ferry_status ferry_model_compile(ferry_engine *engine, const void *data,
                                           size_t size_bytes, ferry_model **out_model,
                                           ferry_error *error);
FERRY_API ferry_status ferry_model_load(ferry_engine *engine, const char *path,
                                        ferry_model **out_model, ferry_error *error);

// Both accept NULL. Under the library's lock, the engine's part of the last release is left to the
// shared pool. In a forked child an inherited model is only forgotten.
FERRY_API ferry_model *ferry_model_retain(ferry_model *model);
FERRY_API void ferry_model_release(ferry_model *model);

// Maps from name to spec, in the graph's order, which live as long as the model. An item is None
// for anything but a tensor of known rank. Inputs that have a default, an initializer, are left
// out.
FERRY_API const ferry_value *ferry_model_inputs(const ferry_model *model);
FERRY_API const ferry_value *ferry_model_outputs(const ferry_model *model);

// The same two maps, which the caller owns, with no engine. It reads the file at `path`, or `data`
// if that is NULL. `out_has_external_data` may be NULL.
FERRY_API ferry_status ferry_model_describe(const char *path, const void *data, size_t size_bytes,
                                            ferry_value **out_inputs, ferry_value **out_outputs,
                                            bool *out_has_external_data, ferry_error *error);

// Runs on the calling thread, so not under the library's lock. `inputs` is a tuple with a value for
// each input: a tensor, or a number, a string or lists of them that fit its spec; a list for a
// sequence; a map for a map; and None for an optional that has no value. Anything else is
// FERRY_INVALID_ARGUMENT. The inputs that have a default may follow in the graph's order, where
// None keeps the default. On FERRY_OK the caller owns `*out_outputs`, a tuple of such values, which
// share no memory with the inputs and may outlive the model. After a request on `cancel`, which may
// be NULL, the run ends with FERRY_CANCELLED at its next op.
FERRY_API ferry_status ferry_model_run(ferry_model *model, const ferry_value *inputs,
                                       ferry_cancel *cancel, ferry_value **out_outputs,
                                       ferry_error *error);

FERRY_END_DECLS

#endif
