// A compiled graph, and the checks around it that are the same for every engine.
#include "base/fork.h"
#include "base/lock.h"
#include "compute/engine/engine.h"
#include "compute/engine/onnx/onnx.h"
#include "value/path.h"
#include "value/spec.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

struct ferry_model {
    atomic_size_t references;
    ferry_engine *engine; // NULL until it is compiled.
    void *program;
    ferry_value *inputs;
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

// `path` may be NULL, and only names the model in messages.
static ferry_status inspect(const char *path, ferry_proto_span bytes, ferry_value **out_inputs,
                            ferry_value **out_outputs, bool *out_has_external_data,
                            ferry_error *error) {
    ferry_error cause;
    ferry_status status = ferry_onnx_check(bytes, out_has_external_data, &cause);
    if (status == FERRY_OK) {
        status = ferry_onnx_describe(bytes, out_inputs, out_outputs, &cause);
    }
    if (status == FERRY_OK) {
        return status;
    }
    return ferry_fail(error, status, "%s%s%s", path ? path : "", path ? ": " : "", cause.message);
}

ferry_status ferry_model_describe(const char *path, const void *data, size_t size_bytes,
                                  ferry_value **out_inputs, ferry_value **out_outputs,
                                  bool *out_has_external_data, ferry_error *error) {
    ferry_proto_span file = {0};
    bool has_external_data = false;
    ferry_status status = path ? ferry_model_read(path, &file, error) : FERRY_OK;
    if (status == FERRY_OK) {
        status = inspect(path, path ? file : (ferry_proto_span){data, size_bytes}, out_inputs,
                         out_outputs, &has_external_data, error);
    }
    if (status == FERRY_OK && out_has_external_data) {
        *out_has_external_data = has_external_data;
    }
    free((void *)file.data);
    return status;
}

static void destroy(ferry_teardown *teardown) {
    ferry_model *model = FERRY_OWNER(teardown, ferry_model, teardown);
    ferry_engine *engine = model->engine;
    if (engine && engine->ops.release && model->generation == ferry_fork_generation()) {
        engine->ops.release(engine->context, model->program);
    }
    ferry_engine_release(engine);
    ferry_value_release(model->inputs);
    ferry_value_release(model->outputs);
    free(model);
}

static ferry_status refuse_under_lock(ferry_error *error) {
    return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                      "a model cannot be compiled or run under the library's lock");
}

static ferry_status compile(ferry_engine *engine, const char *path, ferry_proto_span bytes,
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
    bool has_external_data = false;
    ferry_error cause = {.message = "the engine gave no reason"};
    ferry_status status =
        inspect(path, bytes, &model->inputs, &model->outputs, &has_external_data, &cause);
    if (status == FERRY_OK && has_external_data && !path) {
        status = ferry_fail(&cause, FERRY_INVALID_ARGUMENT,
                            "the graph names external files, which only a model that is loaded "
                            "from a path may do");
    }
    if (status == FERRY_OK) {
        ferry_model_source source = {bytes.data, bytes.size_bytes, path, model->inputs,
                                     model->outputs};
        status = engine->ops.compile(engine->context, &source, &model->program, &cause);
    }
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
    return compile(engine, NULL, (ferry_proto_span){data, size_bytes}, out_model, error);
}

ferry_status ferry_model_load(ferry_engine *engine, const char *path, ferry_model **out_model,
                              ferry_error *error) {
    ferry_proto_span file = {0};
    ferry_status status = ferry_model_read(path, &file, error);
    if (status == FERRY_OK) {
        status = compile(engine, path, file, out_model, error);
    }
    free((void *)file.data);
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

static const char *name_at(const ferry_value *map, size_t index) {
    return ferry_string_get(ferry_map_key(map, index), NULL);
}

// A peer could change an index or a divisor between an op's check and its use.
static bool must_be_owned(const ferry_value *tensor) {
    return tensor->buffer && tensor->buffer->is_shared && tensor->dtype < FERRY_DTYPE_FLOAT16;
}

// Leaves `*out_input` NULL if `given` will do as it is.
static ferry_status prepare_input(const ferry_model *model, size_t index, const ferry_value *given,
                                  ferry_value **out_input, ferry_error *error) {
    const ferry_value *spec = *ferry_item_place(model->inputs, index);
    ferry_error cause;
    ferry_status status = FERRY_OK;
    if (spec->kind == FERRY_KIND_SPEC) {
        status = ferry_value_conform(given, spec, "", out_input, &cause);
    } else if (given->kind != FERRY_KIND_TENSOR) {
        status = ferry_fail(&cause, FERRY_INVALID_ARGUMENT, " must be a tensor, not %s",
                            ferry_phrase_of(given).text);
    }
    if (status != FERRY_OK) {
        return ferry_fail(error, status, "the input \"%s\"%s", name_at(model->inputs, index),
                          cause.message);
    }
    if (given->kind == FERRY_KIND_TENSOR && must_be_owned(given)) {
        *out_input = ferry_value_own(given);
        return *out_input ? FERRY_OK : ferry_fail_memory(error, "an input");
    }
    return FERRY_OK;
}

// Takes over `item` and puts it in `*copy` of `tuple`, which it makes when first needed.
static ferry_status replace(const ferry_value *tuple, size_t index, ferry_value *item,
                            ferry_value **copy, ferry_error *error) {
    if (item && !*copy) {
        *copy = ferry_container_create(FERRY_KIND_TUPLE, tuple->size);
        for (size_t each = 0; *copy && each < tuple->size; each++) {
            (*copy)->items[each] = ferry_value_retain(tuple->items[each]);
        }
    }
    if (!item || !*copy) {
        ferry_value_release(item);
        return ferry_fail_memory(error, "a model's tensors");
    }
    ferry_value_release((*copy)->items[index]);
    (*copy)->items[index] = item;
    return FERRY_OK;
}

// `*out_changed` stays NULL if `inputs` will do as it is, and is the caller's on failure too.
static ferry_status prepare_inputs(const ferry_model *model, const ferry_value *inputs,
                                   ferry_value **out_changed, ferry_error *error) {
    if (ferry_value_kind(inputs) != FERRY_KIND_TUPLE || inputs->size != model->inputs->size) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "the model takes a tuple of %zu, not %s",
                          model->inputs->size,
                          ferry_phrase_of(inputs ? inputs : ferry_none_create()).text);
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < inputs->size; index++) {
        ferry_value *input = NULL;
        status = prepare_input(model, index, inputs->items[index], &input, error);
        if (input) {
            status = replace(inputs, index, input, out_changed, error);
        }
    }
    return status;
}

static bool overlaps_any(const ferry_value *tensor, const ferry_value *others) {
    for (size_t index = 0; index < others->size; index++) {
        const ferry_value *other = others->items[index];
        if ((uintptr_t)tensor->data - (uintptr_t)other->data < other->size) {
            return true;
        }
    }
    return false;
}

// `*out_changed` is as above. Declared shapes are too often wrong to hold outputs to them.
static ferry_status accept_outputs(const ferry_model *model, const ferry_value *inputs,
                                   const ferry_value *outputs, ferry_value **out_changed,
                                   ferry_error *error) {
    if (!outputs) {
        return ferry_fail_memory(error, "a model's outputs");
    }
    if (outputs->kind != FERRY_KIND_TUPLE || outputs->size != model->outputs->size) {
        return ferry_fail(error, FERRY_INTERNAL, "the engine must give a tuple of %zu, not %s",
                          model->outputs->size, ferry_phrase_of(outputs).text);
    }
    ferry_status status = FERRY_OK;
    for (size_t index = 0; status == FERRY_OK && index < outputs->size; index++) {
        const ferry_value *output = outputs->items[index];
        const ferry_value *spec = *ferry_item_place(model->outputs, index);
        bool has_spec = spec->kind == FERRY_KIND_SPEC;
        if (output->kind != FERRY_KIND_TENSOR || (has_spec && output->dtype != spec->dtype)) {
            status = ferry_fail(error, FERRY_INTERNAL, "the engine gave %s for \"%s\", not %s",
                                ferry_phrase_of(output).text, name_at(model->outputs, index),
                                has_spec ? ferry_phrase_of(spec).text : "a tensor");
        } else if (output->is_borrowed || overlaps_any(output, inputs)) {
            status = replace(outputs, index, ferry_value_copy(output), out_changed, error);
        }
    }
    return status;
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
    status = accept_outputs(model, inputs, outputs, &changed, error);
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
    ferry_status status = prepare_inputs(model, inputs, &changed, error);
    if (status == FERRY_OK) {
        status = run(model, changed ? changed : inputs, cancel, out_outputs, error);
    }
    ferry_value_release(changed);
    return status;
}
