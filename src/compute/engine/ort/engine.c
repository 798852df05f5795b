// ONNX Runtime as an engine.
#include "compute/engine/engine.h"
#include "base/system.h"
#include "compute/engine/onnx/onnx.h"
#include "compute/engine/ort/runtime.h"
#include "value/node.h"

#include <ctype.h>
#include <libgen.h>
#include <stdio.h>
#include <strings.h>

#define MAX_THREADS 4096

// A larger output stays where ONNX Runtime wrote it.
#define MAX_COPIED_BYTES (4 * FERRY_KIB)

// A run with more inputs and outputs than this keeps its array of them on the heap.
#define STACK_VALUES 16

static const ferry_ort_api *const api = &ferry_ort.api;

typedef struct settings {
    char *library_path;
    int cuda_device; // -1 for the CPU.
    size_t num_threads;
    uint64_t max_bytes;
} settings;

typedef struct program {
    OrtSession *session;
    ferry_value *inputs; // The two maps hold the names.
    ferry_value *outputs;
    const char *names[]; // The inputs', and then the outputs'.
} program;

typedef struct output_buffer {
    ferry_buffer buffer;
    OrtValue *value;
} output_buffer;

// Drops the C++ paths and signatures that lead many messages, as in
// "Status Message: /src/a.h:47 ns::F(int) x == y was false. The reason."
static void drop_source_places(const char *message, char *text, size_t capacity) {
    const char *place = strstr(message, "/onnxruntime_src/");
    const char *reason = place ? strstr(place, " was false. ") : NULL;
    if (reason) {
        snprintf(text, capacity, "%.*s%s", (int)(place - message), message,
                 reason + strlen(" was false. "));
    } else {
        snprintf(text, capacity, "%s", message);
    }
    for (size_t size = strlen(text); size > 0 && isspace((unsigned char)text[size - 1]); size--) {
        text[size - 1] = 0;
    }
}

// Takes over `failure`, which may be NULL.
static ferry_status check(const settings *engine, OrtStatus *failure, ferry_error *error) {
    if (!failure) {
        return FERRY_OK;
    }
    const char *message = api->GetErrorMessage(failure);
    unsigned code = api->GetErrorCode(failure);
    ferry_status status = FERRY_INVALID_ARGUMENT;
    char text[2 * sizeof error->message];
    drop_source_places(message, text, sizeof text);
    if (strstr(message, FERRY_ONNX_GUARD_SHAPE) || strstr(message, "Integer division by zero") ||
        strstr(message, "Integer modulo by zero")) {
        ferry_fail(error, status, "integer division by zero, or of the lowest integer by -1");
    } else if (strstr(message, "BFCArena") || strstr(message, "bad_alloc")) {
        status = ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                            "the graph needs more memory than is free within %s (%" PRIu64 "): %s",
                            ferry_option("max_bytes"), engine->max_bytes, text);
    } else if (code == FERRY_ORT_NOT_IMPLEMENTED) {
        status = ferry_fail(error, FERRY_UNIMPLEMENTED,
                            "ONNX Runtime lacks this op for this dtype: %s", text);
    } else {
        status = code == FERRY_ORT_EP_FAIL ? FERRY_INTERNAL : status;
        ferry_fail(error, status, "ONNX Runtime: %s", text);
    }
    api->ReleaseStatus(failure);
    return status;
}

static ferry_status fail_exiting(ferry_error *error) {
    return ferry_fail(error, FERRY_UNAVAILABLE, "the process is exiting");
}

static ferry_status choose_cuda(const settings *engine, OrtSessionOptions *options,
                                ferry_error *error) {
    if (!ferry_ort.has_cuda) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "this build of ONNX Runtime has no CUDA provider: `pip install "
                          "onnxruntime-gpu` in place of onnxruntime");
    }
    char device[16];
    snprintf(device, sizeof device, "%d", engine->cuda_device);
    OrtCUDAProviderOptionsV2 *cuda = NULL;
    OrtStatus *failure = api->CreateCUDAProviderOptions(&cuda);
    if (!failure) {
        failure = api->UpdateCUDAProviderOptions(cuda, &(const char *){"device_id"},
                                                 &(const char *){device}, 1);
        failure =
            failure ? failure : api->SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda);
        api->ReleaseCUDAProviderOptions(cuda);
    }
    if (!failure) {
        return FERRY_OK;
    }
    ferry_fail(error, FERRY_FAILED_PRECONDITION,
               "ONNX Runtime cannot use CUDA device %s, for which it needs CUDA and cuDNN on the "
               "loader's path: %s",
               device, api->GetErrorMessage(failure));
    api->ReleaseStatus(failure);
    return FERRY_FAILED_PRECONDITION;
}

static OrtStatus *configure(OrtSessionOptions *options, bool is_trusted) {
    const char *const entries[][2] = {
        {"session.use_env_allocators", "1"},
        // It would otherwise take bytes that look like its other format for that, unchecked.
        {"session.load_model_format", "ONNX"},
        // Constant folding ignores the allocator's limit. The fusion turns y * (1 / x) into y / x,
        // whose dividend no guard has seen. The elimination takes a float64 such as 1e-52 for zero.
        {"optimization.disable_specified_optimizers",
         is_trusted ? "DivMulFusion;NoopElimination"
                    : "DivMulFusion;NoopElimination;ConstantFolding"},
    };
    OrtStatus *failure = api->DisablePerSessionThreads(options);
    // A pattern is kept for each set of input shapes, without limit.
    failure = failure ? failure : api->DisableMemPattern(options);
    failure =
        failure ? failure : api->SetSessionLogSeverityLevel(options, FERRY_ORT_LOGGING_LEVEL_FATAL);
    for (size_t index = 0; !failure && index < FERRY_LENGTH(entries); index++) {
        failure = api->AddSessionConfigEntry(options, entries[index][0], entries[index][1]);
    }
    return failure;
}

// For bytes, ONNX Runtime follows no link out of the folder that it is told to find external data
// in. So such links are followed here, and the folder is then the root.
static ferry_status place_external_data(const settings *engine, const char *path,
                                        ferry_proto_writer *model, OrtSessionOptions *options,
                                        ferry_error *error) {
    ferry_proto_writer followed;
    FERRY_TRY(ferry_onnx_follow_links((ferry_proto_span){model->data, model->size_bytes}, path,
                                      &followed, error));
    const char *folder = dirname(strdupa(path));
    if (followed.size_bytes > 0) {
        free(model->data);
        *model = followed;
        folder = "/";
    }
    const char *key = "session.model_external_initializers_file_folder_path";
    return check(engine, api->AddSessionConfigEntry(options, key, folder), error);
}

static OrtStatus *open_session(const ferry_model_source *source, const ferry_proto_writer *guarded,
                               OrtSessionOptions *options, OrtSession **out_session) {
    if (guarded->size_bytes > 0) {
        return api->CreateSessionFromArray(ferry_ort.env, guarded->data, guarded->size_bytes,
                                           options, out_session);
    }
    return source->path ? api->CreateSession(ferry_ort.env, source->path, options, out_session)
                        : api->CreateSessionFromArray(ferry_ort.env, source->data,
                                                      source->size_bytes, options, out_session);
}

static ferry_status create_session(const settings *engine, const ferry_model_source *source,
                                   OrtSession **out_session, ferry_error *error) {
    OrtSessionOptions *options = NULL;
    ferry_proto_writer guarded = {0};
    OrtStatus *failure = api->CreateSessionOptions(&options);
    ferry_status status =
        check(engine, failure ? failure : configure(options, source->path), error);
    if (status == FERRY_OK && engine->cuda_device >= 0) {
        status = choose_cuda(engine, options, error);
    }
    ferry_proto_span model = {source->data, source->size_bytes};
    if (status == FERRY_OK && !source->path) {
        status = ferry_onnx_check_growth(model, engine->max_bytes, error);
    }
    if (status == FERRY_OK) {
        status = ferry_onnx_guard(model, &guarded, error);
    }
    if (status == FERRY_OK && source->path && guarded.size_bytes > 0) {
        status = place_external_data(engine, source->path, &guarded, options, error);
    }
    if (status == FERRY_OK) {
        status = ferry_ort_hold_allocator(engine->max_bytes, error);
    }
    if (status == FERRY_OK) {
        status = check(engine, open_session(source, &guarded, options, out_session), error);
        ferry_ort_release_allocator();
    }
    free(guarded.data);
    api->ReleaseSessionOptions(options);
    return status;
}

static void release(void *context, void *compiled) {
    program *self = compiled;
    if (self->session && ferry_ort_enter()) {
        api->ReleaseSession(self->session);
        ferry_ort_leave();
    }
    ferry_value_release(self->inputs);
    ferry_value_release(self->outputs);
    free(self);
}

static ferry_status compile(void *context, const ferry_model_source *source, void **out_program,
                            ferry_error *error) {
    const settings *engine = context;
    ferry_status status = ferry_ort_load(engine->library_path, engine->num_threads, error);
    if (status != FERRY_OK) {
        return status;
    }
    size_t input_count = source->inputs->size;
    size_t count = input_count + source->outputs->size;
    program *self = calloc(1, sizeof *self + count * sizeof(char *));
    if (!self) {
        return ferry_fail_memory(error, "a compiled graph");
    }
    self->inputs = ferry_value_retain(source->inputs);
    self->outputs = ferry_value_retain(source->outputs);
    for (size_t index = 0; index < count; index++) {
        const ferry_value *key = index < input_count
                                     ? ferry_map_key(self->inputs, index)
                                     : ferry_map_key(self->outputs, index - input_count);
        self->names[index] = ferry_string_get(key, NULL);
    }
    if (ferry_ort_enter()) {
        status = create_session(engine, source, &self->session, error);
        ferry_ort_leave();
    } else {
        status = fail_exiting(error);
    }
    if (status != FERRY_OK) {
        release(context, self);
        return status;
    }
    *out_program = self;
    return FERRY_OK;
}

static void destroy_output(ferry_buffer *buffer) {
    output_buffer *output = FERRY_OWNER(buffer, output_buffer, buffer);
    if (ferry_ort_enter()) {
        api->ReleaseValue(output->value);
        ferry_ort_leave();
    }
    free(output);
}

// Takes `*value` over, and sets it to NULL, unless it copies. NULL when memory runs out.
static ferry_value *wrap(OrtValue **value, ferry_dtype dtype, size_t rank, const int64_t *shape,
                         void *data) {
    size_t size_bytes = 0;
    if (!ferry_tensor_measure(dtype, rank, shape, &size_bytes) || size_bytes <= MAX_COPIED_BYTES) {
        return ferry_tensor_create(dtype, rank, shape, data);
    }
    output_buffer *output = malloc(sizeof *output);
    if (!output) {
        return NULL;
    }
    *output = (output_buffer){.buffer = {.data = data, .destroy = destroy_output}, .value = *value};
    atomic_init(&output->buffer.references, 1);
    *value = NULL;
    ferry_value *tensor = ferry_tensor_view(dtype, rank, shape, data, &output->buffer);
    ferry_buffer_release(&output->buffer);
    return tensor;
}

static ferry_status take_output(const settings *engine, OrtValue **value, ferry_value **out_tensor,
                                ferry_error *error) {
    OrtTensorTypeAndShapeInfo *info = NULL;
    unsigned element = 0;
    size_t rank = 0;
    int64_t shape[FERRY_MAX_RANK];
    void *data = NULL;
    OrtStatus *failure = api->GetTensorTypeAndShape(*value, &info);
    failure = failure ? failure : api->GetTensorElementType(info, &element);
    failure = failure ? failure : api->GetDimensionsCount(info, &rank);
    failure = failure ? failure : api->GetDimensions(info, shape, FERRY_MIN(rank, FERRY_MAX_RANK));
    failure = failure ? failure : api->GetTensorMutableData(*value, &data);
    api->ReleaseTensorTypeAndShapeInfo(info);
    if (failure) {
        return check(engine, failure, error);
    }
    if (rank > FERRY_MAX_RANK) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "an output has %zu axes; the limit is %d",
                          rank, FERRY_MAX_RANK);
    }
    *out_tensor = wrap(value, ferry_onnx_dtype_of(element), rank, shape, data);
    return *out_tensor ? FERRY_OK : ferry_fail_memory(error, "an output");
}

static void terminate(void *run_options) {
    api->ReleaseStatus(api->RunOptionsSetTerminate(run_options));
}

// Fills `values` with the inputs and then the outputs.
static OrtStatus *run_session(const program *self, const ferry_value *inputs, ferry_cancel *cancel,
                              OrtValue **values) {
    OrtStatus *failure = NULL;
    size_t count = inputs->size;
    for (size_t index = 0; !failure && index < count; index++) {
        const ferry_value *input = inputs->items[index];
        failure = api->CreateTensorWithDataAsOrtValue(
            ferry_ort.host_memory, input->data, input->size, input->shape, input->rank,
            (unsigned)ferry_onnx_element_of(input->dtype), &values[index]);
    }
    OrtRunOptions *options = NULL;
    failure = failure || !cancel ? failure : api->CreateRunOptions(&options);
    if (failure) {
        return failure;
    }
    if (!ferry_cancel_set_hook(cancel, terminate, options)) {
        terminate(options);
    }
    failure = api->Run(self->session, options, self->names, (const OrtValue *const *)values, count,
                       self->names + count, self->outputs->size, values + count);
    ferry_cancel_set_hook(cancel, NULL, NULL);
    api->ReleaseRunOptions(options);
    return failure;
}

static ferry_status run(void *context, void *compiled, const ferry_value *inputs,
                        ferry_cancel *cancel, ferry_value **out_outputs, ferry_error *error) {
    const program *self = compiled;
    if (!ferry_ort_enter()) {
        return fail_exiting(error);
    }
    size_t count = inputs->size + self->outputs->size;
    OrtValue *few[STACK_VALUES] = {0};
    OrtValue **values = count <= STACK_VALUES ? few : calloc(count, sizeof(OrtValue *));
    ferry_value *outputs = ferry_container_create(FERRY_KIND_TUPLE, self->outputs->size);
    ferry_status status = values && outputs
                              ? check(context, run_session(self, inputs, cancel, values), error)
                              : ferry_fail_memory(error, "a run");
    for (size_t index = 0; values && index < count; index++) {
        if (status == FERRY_OK && index >= inputs->size) {
            status =
                take_output(context, &values[index], &outputs->items[index - inputs->size], error);
        }
        api->ReleaseValue(values[index]);
    }
    ferry_ort_leave();
    if (values != few) {
        free((void *)values);
    }
    if (status != FERRY_OK) {
        ferry_value_release(outputs);
        return status;
    }
    *out_outputs = outputs;
    return FERRY_OK;
}

static void close_engine(void *context) {
    settings *engine = context;
    free(engine->library_path);
    free(engine);
}

// ONNX Runtime's own names for the two work too.
static bool parse_provider(const char *provider, int *out_cuda_device) {
    static const char blanks[] = " \t\r\n";
    const char *rest = provider + strspn(provider, blanks);
    bool is_cuda = strncasecmp(rest, "cuda", 4) == 0;
    if (!is_cuda && strncasecmp(rest, "cpu", 3) != 0) {
        return false;
    }
    rest += is_cuda ? 4 : 3;
    if (strncasecmp(rest, "ExecutionProvider", strlen("ExecutionProvider")) == 0) {
        rest += strlen("ExecutionProvider");
    }
    long device = 0;
    if (is_cuda && rest[0] == ':' && isdigit((unsigned char)rest[1])) {
        char *end = NULL;
        device = strtol(rest + 1, &end, 10);
        rest = end;
    }
    *out_cuda_device = is_cuda ? (int)device : -1;
    return device <= INT16_MAX && rest[strspn(rest, blanks)] == 0;
}

ferry_status ferry_onnxruntime_create(const ferry_onnxruntime_options *options,
                                      ferry_engine **out_engine, ferry_error *error) {
    static const ferry_engine_ops ops = {
        .compile = compile, .run = run, .release = release, .close = close_engine};
    ferry_onnxruntime_options given = options ? *options : (ferry_onnxruntime_options){0};
    int cuda_device = -1;
    if (given.provider && !parse_provider(given.provider, &cuda_device)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the provider must be \"cpu\", \"cuda\" or \"cuda:N\", not \"%s\"",
                          given.provider);
    }
    if (given.num_threads > MAX_THREADS) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "an op may use %d threads, not %zu",
                          MAX_THREADS, given.num_threads);
    }
    const char *path = given.library_path ? given.library_path : getenv("FERRY_ONNXRUNTIME");
    bool has_path = path && *path;
    settings *engine = malloc(sizeof *engine);
    if (!engine) {
        return ferry_fail_memory(error, "an engine");
    }
    *engine = (settings){.library_path = has_path ? strdup(path) : NULL,
                         .cuda_device = cuda_device,
                         .num_threads = given.num_threads,
                         .max_bytes = given.max_bytes ?: ferry_half_of_ram()};
    // Here, because the compile that loads the library may be on any thread.
    setenv("ORT_DISABLE_TELEMETRY", "1", 0);
    ferry_status status = has_path && !engine->library_path
                              ? ferry_fail_memory(error, "an engine")
                              : ferry_engine_create(&ops, engine, out_engine, error);
    if (status != FERRY_OK) {
        close_engine(engine);
    }
    return status;
}
