#include "rpc/method_options.h"
#include "notices.h"
#include "value/encode.h"

// In these, an option that is missing or None keeps its default.

static bool parse_optional_count(PyObject *number, const char *name, size_t *out_count) {
    return !number || number == Py_None || parse_count(number, name, out_count);
}

static bool parse_toggle(PyObject *flag, ferry_toggle *out_toggle) {
    int is_on = flag && flag != Py_None ? PyObject_IsTrue(flag) : 0;
    if (flag && flag != Py_None) {
        *out_toggle = is_on ? FERRY_TOGGLE_ON : FERRY_TOGGLE_OFF;
    }
    return is_on >= 0;
}

static bool parse_handler_timeout(PyObject *seconds, int64_t *out_ns) {
    if (!seconds || seconds == Py_None) {
        return true;
    }
    if (!parse_duration(seconds, "handler_timeout", out_ns)) {
        return false;
    }
    if (*out_ns == 0) {
        raise_status(FERRY_INVALID_ARGUMENT, "handler_timeout must be above 0; None turns it off");
    }
    return *out_ns > 0;
}

static bool parse_nest(PyObject *nest, const char *name, const ferry_value **out_value) {
    if (!nest || nest == Py_None) {
        return true;
    }
    encoder state = {0};
    ferry_value *encoded = encode_value(&state, nest, name);
    *out_value = encoded ? check_created(ferry_value_own(encoded)) : NULL;
    ferry_value_release(encoded);
    encoder_clear(&state);
    return *out_value != NULL;
}

// The strings belong to the tuple `names`.
static bool parse_parameter_names(PyObject *names, const char *const **out_texts) {
    if (!names) {
        return true;
    }
    Py_ssize_t count = PyTuple_GET_SIZE(names);
    const char **texts = (const char **)PyMem_Calloc((size_t)count + 1, sizeof *texts);
    *out_texts = texts;
    if (!texts) {
        PyErr_NoMemory();
        return false;
    }
    for (Py_ssize_t index = 0; index < count; index++) {
        if (!parse_text(PyTuple_GET_ITEM(names, index), "a parameter's name", &texts[index])) {
            return false;
        }
    }
    return true;
}

// The keywords as they were given, or NULL.
typedef struct keywords {
    PyObject *batch_size, *max_wait, *num_threads, *max_pending, *parameters, *signature, *returns,
        *retry_alone, *check_rows, *warm_up, *pad, *in_axes, *out_axes, *buckets,
        *allowed_batch_sizes, *max_batch_elements, *state, *handler_timeout;
    int collate;
    int keeps_keywords;
    int streams;
    int idempotent;
    int replaces;
    const char *doc;
} keywords;

static bool unpack(PyObject *kwargs, keywords *out) {
    // clang-format off
    static char *names[] = {
        "replaces", "warm_up",
        "batch_size", "collate", "max_wait", "num_threads", "max_pending", "parameters",
        "keeps_keywords", "doc", "signature", "returns", "retry_alone", "check_rows", "pad",
        "in_axes", "out_axes", "buckets", "allowed_batch_sizes", "max_batch_elements", "state", "streams",
        "handler_timeout", "idempotent", NULL};
    // clang-format on
    PyObject *no_args = PyTuple_New(0);
    bool is_parsed =
        no_args &&
        PyArg_ParseTupleAndKeywords(
            no_args, kwargs, "|$pOOiOOOO!psOOOOOOOOOOOpOp:bind", names, &out->replaces,
            &out->warm_up, &out->batch_size, &out->collate, &out->max_wait, &out->num_threads,
            &out->max_pending, &PyTuple_Type, &out->parameters, &out->keeps_keywords, &out->doc,
            &out->signature, &out->returns, &out->retry_alone, &out->check_rows, &out->pad,
            &out->in_axes, &out->out_axes, &out->buckets, &out->allowed_batch_sizes,
            &out->max_batch_elements, &out->state, &out->streams, &out->handler_timeout,
            &out->idempotent);
    Py_XDECREF(no_args);
    return is_parsed;
}

static bool parse_collating(const keywords *given, ferry_collate_options *out) {
    size_t max_elements = 0;
    bool is_parsed =
        parse_nest(given->pad, "pad", &out->pad) &&
        parse_nest(given->in_axes, "in_axes", &out->in_axes) &&
        parse_nest(given->out_axes, "out_axes", &out->out_axes) &&
        parse_nest(given->buckets, "buckets", &out->buckets) &&
        parse_nest(given->allowed_batch_sizes, "allowed_batch_sizes", &out->allowed_batch_sizes) &&
        parse_optional_count(given->max_batch_elements, "max_batch_elements", &max_elements);
    out->max_batch_elements = max_elements;
    return is_parsed;
}

// `given` is a `State`.
static bool parse_state(PyObject *given, method_options *self) {
    if (!given || given == Py_None) {
        return true;
    }
    ferry_state_options *state = &self->state;
    PyObject *max_sequences = NULL;
    PyObject *initial = NULL;
    PyObject *feedback = NULL;
    self->options.state = state;
    if (!PyArg_ParseTuple(given, "OsOO", &max_sequences, &state->parameter, &initial, &feedback)) {
        return false;
    }
    state->forget = initial == Py_None && feedback == Py_None ? notice_forget_state : NULL;
    return parse_count(max_sequences, "max_sequences", &state->max_sequences) &&
           parse_nest(initial, "state", &state->initial) &&
           parse_nest(feedback, "state", &state->feedback);
}

bool method_options_parse(method_options *self, PyObject *kwargs) {
    *self = (method_options){.options.collating = &self->collating};
    keywords given = {0};
    if (!unpack(kwargs, &given)) {
        return false;
    }
    ferry_method_options *options = &self->options;
    options->collate = (ferry_collate)given.collate;
    options->keeps_keywords = given.keeps_keywords;
    options->streams = given.streams;
    options->replaces = given.replaces;
    options->idempotent = given.idempotent;
    options->doc = given.doc;
    return parse_optional_count(given.batch_size, "batch_size", &options->batch_size) &&
           (!given.max_wait || parse_duration(given.max_wait, "max_wait", &options->max_wait_ns)) &&
           (!given.num_threads ||
            parse_count(given.num_threads, "num_threads", &options->num_threads)) &&
           (!given.max_pending ||
            parse_count(given.max_pending, "max_pending", &options->max_pending)) &&
           parse_handler_timeout(given.handler_timeout, &options->handler_timeout_ns) &&
           parse_parameter_names(given.parameters, &options->parameters) &&
           parse_nest(given.signature, "signature", &options->signature) &&
           parse_nest(given.returns, "returns", &options->returns) &&
           parse_toggle(given.retry_alone, &options->retry_alone) &&
           parse_toggle(given.warm_up, &options->warm_up) &&
           parse_toggle(given.check_rows, &options->check_rows) &&
           parse_collating(&given, &self->collating) && parse_state(given.state, self);
}

void method_options_clear(method_options *self) {
    const ferry_value *const values[] = {self->options.signature,
                                         self->options.returns,
                                         self->collating.pad,
                                         self->collating.in_axes,
                                         self->collating.out_axes,
                                         self->collating.buckets,
                                         self->collating.allowed_batch_sizes,
                                         self->state.initial,
                                         self->state.feedback};
    for (size_t index = 0; index < sizeof values / sizeof(ferry_value *); index++) {
        ferry_value_release((ferry_value *)values[index]);
    }
    PyMem_Free((void *)self->options.parameters);
}
