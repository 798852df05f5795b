// A compiled graph.
#include "base/fork.h"
#include "base/lock.h"
#include "compute/engine/engine.h"
#include "compute/engine/ports.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

struct ferry_model {
    atomic_size_t references;
    ferry_engine *engine; // NULL until it is compiled.
    void *program;
    ferry_onnx_ports ports;
    ferry_value *inputs; // As specs.
    ferry_value *outputs;
    unsigned generation; // Of forks.
    ferry_teardown teardown;
};

#define CANNOT_READ "cannot read the model %s: %s"

static ferry_status fail_reading(const char *path, const char *reason, ferry_error *error) {
    return ferry_fail(error, FERRY_INVALID_ARGUMENT, CANNOT_READ, path, reason);
}

static ferry_status read_whole(int fd, const char *path, ferry_proto_span *out_file,
                               ferry_error *error) {
    struct stat info;
    if (fstat(fd, &info) != 0 || !S_ISREG(info.st_mode)) {
        return fail_reading(path, "it is not a file", error);
    }
    if (info.st_size > INT32_MAX) {
        return fail_reading(path, "it is over 2 GiB; save its weights as external data", error);
    }
    size_t size_bytes = (size_t)info.st_size;
    uint8_t *data = malloc(size_bytes + 1);
    if (!data) {
        return ferry_fail_memory(error, "a model's file");
    }
    *out_file = (ferry_proto_span){data, 0};
    while (out_file->size_bytes < size_bytes) {
        ssize_t count = read(fd, data + out_file->size_bytes, size_bytes - out_file->size_bytes);
        if (count > 0) {
            out_file->size_bytes += (size_t)count;
        } else if (count == 0 || errno != EINTR) {
            return fail_reading(path, count == 0 ? "it is being changed" : strerror(errno), error);
        }
    }
    return FERRY_OK;
}

ferry_status ferry_model_read(const char *path, ferry_proto_span *out_file, ferry_error *error) {
    // Opening a pipe would otherwise wait for its writer.
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) {
        return ferry_fail(error, errno == ENOENT ? FERRY_NOT_FOUND : FERRY_INVALID_ARGUMENT,
                          CANNOT_READ, path, strerror(errno));
    }
    ferry_status status = read_whole(fd, path, out_file, error);
    close(fd);
    return status;
}

// On FERRY_OK the caller owns both maps.
static ferry_status list_specs(const ferry_onnx_ports *ports, ferry_value **out_inputs,
                               ferry_value **out_outputs, ferry_error *error) {
    ferry_value *inputs = ferry_onnx_specs_of(ports->inputs);
    ferry_value *outputs = inputs ? ferry_onnx_specs_of(ports->outputs) : NULL;
    if (!outputs) {
        ferry_value_release(inputs);
        return ferry_fail_memory(error, "a graph's specs");
    }
    *out_inputs = inputs;
    *out_outputs = outputs;
    return FERRY_OK;
}

ferry_status ferry_model_describe(const char *path, const void *data, size_t size_bytes,
                                  ferry_value **out_inputs, ferry_value **out_outputs,
                                  bool *out_has_external_data, ferry_error *error) {
    ferry_proto_span file = {0};
    ferry_onnx_ports ports = {0};
    ferry_status status = path ? ferry_model_read(path, &file, error) : FERRY_OK;
    if (status == FERRY_OK) {
        status = ferry_onnx_describe(path, path ? file : (ferry_proto_span){data, size_bytes},
                                     &ports, error);
    }
    if (status == FERRY_OK) {
        status = list_specs(&ports, out_inputs, out_outputs, error);
    }
    if (status == FERRY_OK && out_has_external_data) {
        *out_has_external_data = ports.has_external_data;
    }
    ferry_onnx_ports_clear(&ports);
    free((void *)file.data);
    return status;
}

void ferry_compilation_drop_file(ferry_compilation *source) {
    if (source->given.path) {
        free((void *)source->given.data);
        source->given.data = NULL;
        source->given.size_bytes = 0;
    }
}

static void destroy(ferry_teardown *teardown) {
    ferry_model *model = FERRY_OWNER(teardown, ferry_model, teardown);
    ferry_engine *engine = model->engine;
    if (engine && engine->ops.release && model->generation == ferry_fork_generation()) {
        engine->ops.release(engine->context, model->program);
    }
    ferry_engine_release(engine);
    ferry_onnx_ports_clear(&model->ports);
    ferry_value_release(model->inputs);
    ferry_value_release(model->outputs);
    free(model);
}

static ferry_status refuse_under_lock(ferry_error *error) {
    return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                      "a model cannot be compiled or run under the library's lock");
}

static ferry_status check_only_tensors(const ferry_value *types, ferry_error *error) {
    for (size_t index = 0; index < types->size; index++) {
        if (ferry_onnx_type_dtype(*ferry_item_place(types, index)) == FERRY_DTYPE_COUNT) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "the graph's \"%.200s\" is not declared as a tensor, and this engine "
                              "runs nothing else",
                              ferry_string_get(ferry_map_key(types, index), NULL));
        }
    }
    return FERRY_OK;
}

static ferry_status fill(ferry_model *model, const ferry_engine *engine, ferry_compilation *source,
                         ferry_error *error) {
    ferry_model_source *given = &source->given;
    FERRY_TRY(ferry_onnx_describe(given->path, (ferry_proto_span){given->data, given->size_bytes},
                                  &model->ports, error));
    if (model->ports.has_external_data && !given->path) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "the graph names external files, which only a model that is loaded "
                          "from a path may do");
    }
    if (!engine->ops.takes_any_type) {
        FERRY_TRY(check_only_tensors(model->ports.inputs, error));
        FERRY_TRY(check_only_tensors(model->ports.outputs, error));
    }
    FERRY_TRY(list_specs(&model->ports, &model->inputs, &model->outputs, error));
    source->ports = &model->ports;
    given->inputs = model->inputs;
    given->outputs = model->outputs;
    return engine->ops.compile(engine->context, given, &model->program, error);
}

static ferry_status compile(ferry_engine *engine, ferry_compilation *source,
                            ferry_model **out_model, ferry_error *error) {
    if (ferry_lock_is_held()) {
        return refuse_under_lock(error);
    }
    ferry_model *model = malloc(sizeof *model);
    if (!model) {
        return ferry_fail_memory(error, "a model");
    }
    *model = (ferry_model){.generation = ferry_fork_generation(), .teardown.run = destroy};
    atomic_init(&model->references, 1);
    ferry_error cause = {.message = "the engine gave no reason"};
    ferry_status status = fill(model, engine, source, &cause);
    if (status != FERRY_OK) {
        destroy(&model->teardown);
        cause.code = status;
        ferry_fail_with(error, &cause);
        return status;
    }
    model->engine = ferry_engine_retain(engine);
    *out_model = model;
    return FERRY_OK;
}

ferry_status ferry_model_compile(ferry_engine *engine, const void *data, size_t size_bytes,
                                 ferry_model **out_model, ferry_error *error) {
    ferry_compilation source = {.given = {.data = data, .size_bytes = size_bytes}};
    return compile(engine, &source, out_model, error);
}

ferry_status ferry_model_load(ferry_engine *engine, const char *path, ferry_model **out_model,
                              ferry_error *error) {
    ferry_proto_span file = {0};
    ferry_status status = ferry_model_read(path, &file, error);
    ferry_compilation source = {
        .given = {.data = file.data, .size_bytes = file.size_bytes, .path = path}};
    if (status == FERRY_OK) {
        status = compile(engine, &source, out_model, error);
    }
    ferry_compilation_drop_file(&source);
    return status;
}

ferry_model *ferry_model_retain(ferry_model *model) {
    if (model) {
        atomic_fetch_add_explicit(&model->references, 1, memory_order_relaxed);
    }
    return model;
}

void ferry_model_release(ferry_model *model) {
    if (model && atomic_fetch_sub_explicit(&model->references, 1, memory_order_acq_rel) == 1) {
        ferry_teardown_start(&model->teardown);
    }
}

const ferry_value *ferry_model_inputs(const ferry_model *model) {
    return model->inputs;
}

const ferry_value *ferry_model_outputs(const ferry_model *model) {
    return model->outputs;
}

static ferry_status fail_cancelled(ferry_error *error) {
    return ferry_fail(error, FERRY_CANCELLED, "the graph's run was cancelled");
}

static ferry_status run(ferry_model *model, const ferry_value *inputs, ferry_cancel *cancel,
                        ferry_value **out_outputs, ferry_error *error) {
    const ferry_engine *engine = model->engine;
    ferry_value *outputs = NULL;
    ferry_error cause;
    cause.message[0] = 0;
    ferry_status status =
        engine->ops.run(engine->context, model->program, inputs, cancel, &outputs, &cause);
    if (status != FERRY_OK) {
        return ferry_cancel_is_requested(cancel) ? fail_cancelled(error)
                                                 : ferry_fail(error, status, "%s", cause.message);
    }
    ferry_value *changed = NULL;
    status = ferry_model_accept_outputs(&model->ports, inputs, outputs, &changed, error);
    if (changed) {
        ferry_value_release(outputs);
        outputs = changed;
    }
    if (status != FERRY_OK) {
        ferry_value_release(outputs);
        return status;
    }
    *out_outputs = outputs;
    return FERRY_OK;
}

// For an engine that knows of no defaults, and must not ignore one in silence.
static ferry_status run_without_defaults(ferry_model *model, const ferry_value *inputs,
                                         ferry_cancel *cancel, ferry_value **out_outputs,
                                         ferry_error *error) {
    size_t count = model->inputs->size;
    for (size_t index = count; index < inputs->size; index++) {
        if (inputs->items[index]->kind != FERRY_KIND_NONE) {
            const ferry_value *name = ferry_map_key(model->ports.defaults, index - count);
            return ferry_fail(error, FERRY_UNIMPLEMENTED,
                              "this engine cannot replace the default of the input \"%s\"",
                              ferry_string_get(name, NULL));
        }
    }
    ferry_value *fewer = ferry_container_create(FERRY_KIND_TUPLE, count);
    if (!fewer) {
        return ferry_fail_memory(error, "a model's tensors");
    }
    for (size_t index = 0; index < count; index++) {
        fewer->items[index] = ferry_value_retain(inputs->items[index]);
    }
    ferry_status status = run(model, fewer, cancel, out_outputs, error);
    ferry_value_release(fewer);
    return status;
}

ferry_status ferry_model_run(ferry_model *model, const ferry_value *inputs, ferry_cancel *cancel,
                             ferry_value **out_outputs, ferry_error *error) {
    if (ferry_lock_is_held()) {
        return refuse_under_lock(error);
    }
    if (model->generation != ferry_fork_generation()) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "this model was compiled before the fork");
    }
    if (ferry_cancel_is_requested(cancel)) {
        return fail_cancelled(error);
    }
    ferry_value *changed = NULL;
    ferry_status status = ferry_model_prepare_inputs(&model->ports, inputs, &changed, error);
    if (status == FERRY_OK) {
        status = inputs->size == model->inputs->size || model->engine->ops.takes_any_type
                     ? run(model, changed ?: inputs, cancel, out_outputs, error)
                     : run_without_defaults(model, changed ?: inputs, cancel, out_outputs, error);
    }
    ferry_value_release(changed);
    return status;
}
