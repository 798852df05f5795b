// ONNX Runtime as an engine.
#include "base/system.h"
#include "compute/engine/ort/session.h"
#include "compute/engine/ort/values.h"

#include <ctype.h>
#include <strings.h>

#define MAX_THREADS 4096

// A run with more inputs and outputs than this keeps its arrays of them on the heap.
#define STACK_VALUES 16

static const ferry_ort_api *const api = &ferry_ort.api;

typedef struct program {
    OrtSession *session;
    const ferry_onnx_ports *ports; // Its model's.
    const char *output_names[];
} program;

// What one run hands over: the inputs that were given, and behind them room for the outputs.
typedef struct feed {
    size_t input_count;
    const char **names;
    OrtValue **values;
} feed;

static ferry_status fail_exiting(ferry_error *error) {
    return ferry_fail(error, FERRY_UNAVAILABLE, "the process is exiting");
}

static void release(void *context, void *compiled) {
    program *self = compiled;
    if (self->session && ferry_ort_enter()) {
        api->ReleaseSession(self->session);
        ferry_ort_leave();
    }
    free(self);
}

static ferry_status compile(void *context, const ferry_model_source *given, void **out_program,
                            ferry_error *error) {
    const ferry_ort_settings *engine = context;
    FERRY_TRY(ferry_ort_load(engine->library_path, engine->num_threads, engine->spins, error));
    ferry_compilation *source = ferry_compilation_of(given);
    const ferry_value *outputs = source->ports->outputs;
    program *self = calloc(1, sizeof *self + outputs->size * sizeof(char *));
    if (!self) {
        return ferry_fail_memory(error, "a compiled graph");
    }
    self->ports = source->ports;
    for (size_t index = 0; index < outputs->size; index++) {
        self->output_names[index] = ferry_string_get(ferry_map_key(outputs, index), NULL);
    }
    ferry_status status;
    if (ferry_ort_enter()) {
        status = ferry_ort_session_create(engine, source, &self->session, error);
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

static void terminate(void *run_options) {
    api->ReleaseStatus(api->RunOptionsSetTerminate(run_options));
}

// An input that is None is left out, and so has its default or no value.
static ferry_status add_inputs(const ferry_onnx_ports *ports, const ferry_value *inputs, feed *fed,
                               ferry_error *error) {
    size_t least = ports->inputs->size;
    for (size_t index = 0; index < inputs->size; index++) {
        if (inputs->items[index]->kind == FERRY_KIND_NONE) {
            continue;
        }
        ferry_value *const *port = index < least ? &ports->inputs->items[2 * index]
                                                 : &ports->defaults->items[2 * (index - least)];
        fed->names[fed->input_count] = ferry_string_get(port[0], NULL);
        FERRY_TRY(ferry_ort_value_create(inputs->items[index], port[1],
                                         &fed->values[fed->input_count++], error));
    }
    return FERRY_OK;
}

static OrtStatus *run_session(const program *self, const feed *fed, ferry_cancel *cancel) {
    OrtRunOptions *options = NULL;
    OrtStatus *failure = cancel ? api->CreateRunOptions(&options) : NULL;
    if (failure) {
        return failure;
    }
    if (!ferry_cancel_set_hook(cancel, terminate, options)) {
        terminate(options);
    }
    failure = api->Run(self->session, options, fed->names, (const OrtValue *const *)fed->values,
                       fed->input_count, self->output_names, self->ports->outputs->size,
                       fed->values + fed->input_count);
    ferry_cancel_set_hook(cancel, NULL, NULL);
    api->ReleaseRunOptions(options);
    return failure;
}

// Fills the tuple `outputs`. The values of `fed` are the caller's to release.
static ferry_status run_fed(const ferry_ort_settings *engine, const program *self,
                            const ferry_value *inputs, feed *fed, ferry_cancel *cancel,
                            ferry_value *outputs, ferry_error *error) {
    FERRY_TRY(add_inputs(self->ports, inputs, fed, error));
    FERRY_TRY(ferry_ort_check_within(engine->max_bytes, run_session(self, fed, cancel), error));
    for (size_t index = 0; index < outputs->size; index++) {
        FERRY_TRY(ferry_ort_value_take(&fed->values[fed->input_count + index],
                                       &outputs->items[index], error));
    }
    return FERRY_OK;
}

static ferry_status run(void *context, void *compiled, const ferry_value *inputs,
                        ferry_cancel *cancel, ferry_value **out_outputs, ferry_error *error) {
    const program *self = compiled;
    if (!ferry_ort_enter()) {
        return fail_exiting(error);
    }
    size_t output_count = self->ports->outputs->size;
    size_t count = inputs->size + output_count;
    const char *few_names[STACK_VALUES];
    OrtValue *few_values[STACK_VALUES] = {0};
    feed fed = {.names = few_names, .values = few_values};
    if (count > STACK_VALUES) {
        fed.names = calloc(count, sizeof(char *));
        fed.values = calloc(count, sizeof(OrtValue *));
    }
    ferry_value *outputs = ferry_container_create(FERRY_KIND_TUPLE, output_count);
    ferry_status status = fed.names && fed.values && outputs
                              ? run_fed(context, self, inputs, &fed, cancel, outputs, error)
                              : ferry_fail_memory(error, "a run");
    for (size_t index = 0; fed.values && index < fed.input_count + output_count; index++) {
        api->ReleaseValue(fed.values[index]);
    }
    ferry_ort_leave();
    if (count > STACK_VALUES) {
        free((void *)fed.names);
        free((void *)fed.values);
    }
    if (status != FERRY_OK) {
        ferry_value_release(outputs);
        return status;
    }
    *out_outputs = outputs;
    return FERRY_OK;
}

static void close_engine(void *context) {
    ferry_ort_settings *engine = context;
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
    static const ferry_engine_ops ops = {.compile = compile,
                                         .run = run,
                                         .release = release,
                                         .close = close_engine,
                                         .takes_any_type = true};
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
    ferry_ort_settings *engine = malloc(sizeof *engine);
    if (!engine) {
        return ferry_fail_memory(error, "an engine");
    }
    *engine = (ferry_ort_settings){.library_path = has_path ? strdup(path) : NULL,
                                   .cuda_device = cuda_device,
                                   .num_threads = given.num_threads,
                                   .spins = given.spins,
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
