// ONNX Runtime parses a model into a copy of its own. So that loading takes no more memory than
// that, it reads a file's model from a file, once our bytes of it are freed: from the model's own,
// or from a nameless one if a large model needs guards.
#include "compute/engine/ort/session.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <unistd.h>

// A smaller model with guards is handed over in memory.
#define MIN_SPILLED_BYTES (16 * FERRY_MIB)

static const ferry_ort_api *const api = &ferry_ort.api;

// What ONNX Runtime reads: `bytes` unless those are empty, else `file` unless that is NULL, else
// the source as it is.
typedef struct guarded_model {
    ferry_proto_writer bytes;
    FILE *file;
    char file_path[32];
} guarded_model;

static ferry_status choose_cuda(const ferry_ort_settings *engine, OrtSessionOptions *options,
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
static ferry_status place_external_data(const char *path, ferry_proto_writer *model,
                                        OrtSessionOptions *options, ferry_error *error) {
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
    return ferry_ort_check(api->AddSessionConfigEntry(options, key, folder), error);
}

// Writes `guarded->bytes`, which lack the weights, and then those to `guarded->file`. That stays
// NULL where there is no room or no right to write. /tmp is often memory, and /var/tmp is not.
static void spill(ferry_proto_span model, guarded_model *guarded) {
    int fd = open(getenv("TMPDIR") ?: "/var/tmp", O_TMPFILE | O_WRONLY | O_CLOEXEC, 0600);
    if (fd < 0) {
        return;
    }
    snprintf(guarded->file_path, sizeof guarded->file_path, "/proc/self/fd/%d", fd);
    FILE *file = access(guarded->file_path, R_OK) == 0 ? fdopen(fd, "w") : NULL;
    if (!file) {
        close(fd);
    } else if (fwrite(guarded->bytes.data, guarded->bytes.size_bytes, 1, file) == 1 &&
               ferry_onnx_write_weights(model, file) && fflush(file) == 0) {
        guarded->file = file;
    } else {
        fclose(file);
    }
}

static ferry_status guard(const ferry_compilation *source, OrtSessionOptions *options,
                          guarded_model *guarded, ferry_error *error) {
    const char *path = source->given.path;
    ferry_proto_span model = {source->given.data, source->given.size_bytes};
    if (path && !source->ports->has_external_data && model.size_bytes >= MIN_SPILLED_BYTES) {
        FERRY_TRY(ferry_onnx_guard(model, false, &guarded->bytes, error));
        if (guarded->bytes.size_bytes == 0) {
            return FERRY_OK;
        }
        spill(model, guarded);
        free(guarded->bytes.data);
        guarded->bytes = (ferry_proto_writer){0};
        if (guarded->file) {
            return FERRY_OK;
        }
    }
    FERRY_TRY(ferry_onnx_guard(model, true, &guarded->bytes, error));
    return source->ports->has_external_data && guarded->bytes.size_bytes > 0
               ? place_external_data(path, &guarded->bytes, options, error)
               : FERRY_OK;
}

static OrtStatus *open_session(const ferry_model_source *source, const guarded_model *guarded,
                               OrtSessionOptions *options, OrtSession **out_session) {
    if (guarded->bytes.size_bytes > 0) {
        return api->CreateSessionFromArray(ferry_ort.env, guarded->bytes.data,
                                           guarded->bytes.size_bytes, options, out_session);
    }
    const char *path = guarded->file ? guarded->file_path : source->path;
    return path ? api->CreateSession(ferry_ort.env, path, options, out_session)
                : api->CreateSessionFromArray(ferry_ort.env, source->data, source->size_bytes,
                                              options, out_session);
}

static ferry_status create(const ferry_ort_settings *engine, ferry_compilation *source,
                           OrtSessionOptions *options, guarded_model *guarded,
                           OrtSession **out_session, ferry_error *error) {
    const ferry_model_source *given = &source->given;
    FERRY_TRY(ferry_ort_check(configure(options, given->path), error));
    if (engine->cuda_device >= 0) {
        FERRY_TRY(choose_cuda(engine, options, error));
    }
    if (!given->path) {
        FERRY_TRY(ferry_onnx_check_growth((ferry_proto_span){given->data, given->size_bytes},
                                          engine->max_bytes, error));
    }
    FERRY_TRY(guard(source, options, guarded, error));
    ferry_compilation_drop_file(source);
    FERRY_TRY(ferry_ort_hold_allocator(engine->max_bytes, error));
    OrtStatus *failure = open_session(given, guarded, options, out_session);
    ferry_ort_release_allocator();
    return ferry_ort_check_within(engine->max_bytes, failure, error);
}

ferry_status ferry_ort_session_create(const ferry_ort_settings *engine, ferry_compilation *source,
                                      OrtSession **out_session, ferry_error *error) {
    OrtSessionOptions *options = NULL;
    FERRY_TRY(ferry_ort_check(api->CreateSessionOptions(&options), error));
    guarded_model guarded = {0};
    ferry_status status = create(engine, source, options, &guarded, out_session, error);
    free(guarded.bytes.data);
    if (guarded.file) {
        fclose(guarded.file);
    }
    api->ReleaseSessionOptions(options);
    return status;
}
