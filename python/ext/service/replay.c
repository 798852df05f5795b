// The bases of `tensorferry.Replay` and `tensorferry.TrajectoryReplay`.
#include "service/service.h"

static bool parse_real(PyObject *number, const char *name, double *out_real) {
    *out_real = PyFloat_AsDouble(number);
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyErr_Format(PyExc_TypeError, "%s must be a number, not %s", name,
                     Py_TYPE(number)->tp_name);
    }
    return !PyErr_Occurred();
}

// Leaves `*out_option` NULL for None.
static bool parse_optional(PyObject *given, const char *name, double *room,
                           const double **out_option) {
    *out_option = given == Py_None ? NULL : room;
    return given == Py_None || parse_real(given, name, room);
}

// The options point into the struct.
typedef struct replay_settings {
    size_t capacity;
    ferry_replay_options options;
    double alpha;
    double beta;
    double samples_per_insert;
    double slack;
    uint64_t seed;
} replay_settings;

// Reads the tuple (capacity, alpha, beta, min_size, seed, samples_per_insert, slack).
static bool parse_replay_settings(PyObject *args, replay_settings *out) {
    PyObject *given[7] = {NULL};
    *out = (replay_settings){.options = {.alpha = &out->alpha, .beta = &out->beta}};
    ferry_replay_options *options = &out->options;
    if (!PyArg_ParseTuple(args, "OOOOOOO", &given[0], &given[1], &given[2], &given[3], &given[4],
                          &given[5], &given[6]) ||
        !parse_count(given[0], "capacity", &out->capacity) ||
        !parse_real(given[1], "alpha", &out->alpha) || !parse_real(given[2], "beta", &out->beta) ||
        !parse_count(given[3], "min_size", &options->min_size) ||
        !parse_optional(given[5], "samples_per_insert", &out->samples_per_insert,
                        &options->samples_per_insert) ||
        !parse_optional(given[6], "slack", &out->slack, &options->slack)) {
        return false;
    }
    if (given[4] != Py_None) {
        if (!PyIndex_Check(given[4])) {
            PyErr_Format(PyExc_TypeError, "seed must be an int or None, not %s",
                         Py_TYPE(given[4])->tp_name);
            return false;
        }
        out->seed = PyLong_AsUnsignedLongLongMask(given[4]);
        options->seed = &out->seed;
    }
    return !PyErr_Occurred();
}

static PyObject *replay_create(service_object *self, PyObject *args) {
    replay_settings settings;
    if (!parse_replay_settings(args, &settings) || !service_check_new(self)) {
        return NULL;
    }
    ferry_replay *replay = NULL;
    ferry_error error;
    ferry_status status =
        ferry_replay_create(settings.capacity, &settings.options, &replay, &error);
    self->handle = replay;
    return decode_outcome(status, &error, NULL, Py_None);
}

static PyObject *trajectory_replay_create(service_object *self, PyObject *args) {
    PyObject *shared = NULL;
    PyObject *given_length = NULL;
    PyObject *stride = NULL;
    PyObject *frame_stack = NULL;
    int compresses = 0;
    replay_settings settings;
    size_t length = 0;
    ferry_trajectory_options options = {0};
    if (!PyArg_ParseTuple(args, "O!OOOp", &PyTuple_Type, &shared, &given_length, &stride,
                          &frame_stack, &compresses) ||
        !parse_replay_settings(shared, &settings) ||
        !parse_count(given_length, "length", &length) ||
        !parse_count(stride, "stride", &options.stride) || !service_check_new(self)) {
        return NULL;
    }
    encoder state = {0};
    ferry_value *stack = encode_value(&state, frame_stack, "frame_stack");
    options.replay = settings.options;
    options.frame_stack = stack;
    options.no_compression = !compresses;
    ferry_trajectory_replay *replay = NULL;
    ferry_error error;
    ferry_status status =
        stack ? ferry_trajectory_replay_create(settings.capacity, length, &options, &replay, &error)
              : FERRY_OK;
    self->handle = replay;
    ferry_value_release(stack);
    encoder_clear(&state);
    return check_status(status, &error) ? Py_NewRef(Py_None) : NULL;
}

// What both kinds have, but for `update_priorities`.
#define DEFINE_REPLAY(kind)                                                                        \
    DEFINE_MOUNTABLE(kind)                                                                         \
    DEFINE_SAVED(kind)                                                                             \
    static PyObject *kind##_sample(service_object *self, PyObject *args) {                         \
        PyObject *batch_size = NULL;                                                               \
        PyObject *given_beta = NULL;                                                               \
        PyObject *converter = NULL;                                                                \
        PyObject *timeout = NULL;                                                                  \
        size_t rows = 0;                                                                           \
        double beta = 0;                                                                           \
        int64_t deadline_ns = 0;                                                                   \
        if (!PyArg_ParseTuple(args, "OOOO", &batch_size, &given_beta, &converter, &timeout) ||     \
            !parse_count(batch_size, "batch_size", &rows) ||                                       \
            (given_beta != Py_None && !parse_real(given_beta, "beta", &beta)) ||                   \
            !service_begin(self, timeout, &deadline_ns)) {                                         \
            return NULL;                                                                           \
        }                                                                                          \
        ferry_value *sample = NULL;                                                                \
        ferry_error error;                                                                         \
        ferry_status status = FERRY_OK;                                                            \
        WITHOUT_GIL(status = ferry_##kind##_sample(self->handle, rows,                             \
                                                   given_beta == Py_None ? NULL : &beta,           \
                                                   deadline_ns, &sample, &error));                 \
        return decode_outcome(status, &error, sample, converter);                                  \
    }                                                                                              \
    static Py_ssize_t kind##_length(PyObject *object) {                                            \
        service_object *self = (service_object *)object;                                           \
        int64_t deadline_ns = 0;                                                                   \
        if (!service_begin(self, NULL, &deadline_ns)) {                                            \
            return -1;                                                                             \
        }                                                                                          \
        size_t size = 0;                                                                           \
        ferry_error error;                                                                         \
        ferry_status status = FERRY_OK;                                                            \
        RUN_SERVICE(self, true, deadline_ns, status,                                               \
                    ferry_##kind##_size(self->handle, until_ns, &size, &error));                   \
        return check_status(status, &error) ? (Py_ssize_t)size : -1;                               \
    }

DEFINE_REPLAY(replay)
DEFINE_REPLAY(trajectory_replay)

// The methods that take two values and a timeout.
typedef enum change_kind {
    ADD,
    ADD_BATCH,
    UPDATE_PRIORITIES,
    UPDATE_WINDOWS
} change_kind;

static const parameter_list change_parameters[] = {
    [ADD] = {"add", 2, {"item", "priority", "timeout"}},
    [ADD_BATCH] = {"add_batch", 2, {"items", "priorities", "timeout"}},
    [UPDATE_PRIORITIES] = {"update_priorities", 2, {"ids", "priorities", "timeout"}},
    [UPDATE_WINDOWS] = {"update_priorities", 2, {"ids", "priorities", "timeout"}},
};

static ferry_status apply(change_kind kind, void *replay, ferry_value *const *values,
                          int64_t deadline_ns, size_t *out_count, ferry_error *error) {
    switch (kind) {
    case ADD:
        return ferry_replay_add(replay, values[0], values[1], deadline_ns, error);
    case ADD_BATCH:
        return ferry_replay_add_batch(replay, values[0], values[1], deadline_ns, error);
    case UPDATE_WINDOWS:
        return ferry_trajectory_replay_update_priorities(replay, values[0], values[1], deadline_ns,
                                                         out_count, error);
    default:
        return ferry_replay_update_priorities(replay, values[0], values[1], deadline_ns, out_count,
                                              error);
    }
}

static PyObject *change(change_kind kind, service_object *self, PyObject *const *args,
                        Py_ssize_t count, PyObject *keywords) {
    const parameter_list *parameters = &change_parameters[kind];
    PyObject *given[3] = {NULL, kind >= UPDATE_PRIORITIES ? NULL : Py_None, NULL};
    int64_t deadline_ns = 0;
    if (!parse_parameters(parameters, args, count, keywords, given) ||
        !service_begin(self, given[2], &deadline_ns)) {
        return NULL;
    }
    if (!given[0] || !given[1]) {
        return PyErr_Format(PyExc_TypeError, "%s() is missing its argument '%s'",
                            parameters->function, parameters->names[given[0] != NULL]);
    }
    encoder state = service_encoder(self);
    ferry_value *values[2] = {encode_value(&state, given[0], parameters->names[0]), NULL};
    values[1] = values[0] ? encode_value(&state, given[1], parameters->names[1]) : NULL;
    size_t found = 0;
    ferry_error error;
    ferry_status status = FERRY_OK;
    if (values[1]) {
        RUN_SERVICE(self, state.size_bytes <= MAX_BRIEF_BYTES, deadline_ns, status,
                    apply(kind, self->handle, values, until_ns, &found, &error));
    }
    ferry_value_release(values[0]);
    ferry_value_release(values[1]);
    encoder_clear(&state);
    if (!check_status(status, &error)) {
        return NULL;
    }
    return kind >= UPDATE_PRIORITIES ? PyLong_FromSize_t(found) : Py_NewRef(Py_None);
}

static PyObject *replay_add(service_object *self, PyObject *const *args, Py_ssize_t count,
                            PyObject *keywords) {
    return change(ADD, self, args, count, keywords);
}

static PyObject *replay_add_batch(service_object *self, PyObject *const *args, Py_ssize_t count,
                                  PyObject *keywords) {
    return change(ADD_BATCH, self, args, count, keywords);
}

static PyObject *replay_update_priorities(service_object *self, PyObject *const *args,
                                          Py_ssize_t count, PyObject *keywords) {
    return change(UPDATE_PRIORITIES, self, args, count, keywords);
}

static PyObject *trajectory_replay_update_priorities(service_object *self, PyObject *const *args,
                                                     Py_ssize_t count, PyObject *keywords) {
    return change(UPDATE_WINDOWS, self, args, count, keywords);
}

static PyObject *replay_take_new(service_object *self, PyObject *args) {
    PyObject *max_items = NULL;
    PyObject *converter = NULL;
    PyObject *timeout = NULL;
    size_t rows = SIZE_MAX;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "OOO", &max_items, &converter, &timeout) ||
        (max_items != Py_None && !parse_count(max_items, "max_items", &rows)) ||
        !service_begin(self, timeout, &deadline_ns)) {
        return NULL;
    }
    ferry_value *taken = NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    ferry_delivery *delivery = NULL;
    WITHOUT_GIL(status = ferry_replay_begin_take(self->handle, rows, deadline_ns, &taken, &delivery,
                                                 &error));
    // The items stay in the buffer if they cannot be converted, or if Ctrl-C came meanwhile.
    PyObject *result = decode_outcome(status, &error, taken, converter);
    if (!result || PyErr_CheckSignals() < 0) {
        ferry_delivery_give_back(delivery);
        Py_CLEAR(result);
    } else if (!check_status(ferry_delivery_confirm(delivery, &error), &error)) {
        Py_CLEAR(result);
    }
    return result;
}

#define REPLAY_METHODS(kind)                                                                       \
    MOUNTABLE_METHODS(kind), SAVED_METHODS(kind),                                                  \
        {"update_priorities", AS_METHOD(kind##_update_priorities), METH_FASTCALL | METH_KEYWORDS,  \
         "update_priorities($self, /, ids, priorities, *, timeout=None)\n--\n\n"                   \
         "Gives what was sampled new priorities, and returns how many ids were still there.\n\n"   \
         "Of a repeated id the last priority counts. One bad priority refuses them all."},         \
        {"_create", AS_METHOD(kind##_create), METH_VARARGS, "Opens it as an empty buffer."},       \
        {"_sample", AS_METHOD(kind##_sample), METH_VARARGS, "Draws a batch."}

static PyMethodDef replay_methods[] = {
    {"add", AS_METHOD(replay_add), METH_FASTCALL | METH_KEYWORDS,
     "add($self, /, item, priority=None, *, timeout=None)\n--\n\n"
     "Copies one item in. The oldest leaves if the buffer is full.\n\n"
     "A `priority` of None is the highest so far. A negative, NaN or infinite one, or an item\n"
     "unlike the first, is InvalidArgument and changes nothing."},
    {"add_batch", AS_METHOD(replay_add_batch), METH_FASTCALL | METH_KEYWORDS,
     "add_batch($self, /, items, priorities=None, *, timeout=None)\n--\n\n"
     "Adds items that are stacked on axis 0, all of them or none."},
    REPLAY_METHODS(replay),
    {"_take_new", AS_METHOD(replay_take_new), METH_VARARGS, "Removes the oldest items."},
    {0},
};

static PySequenceMethods replay_sequence = {.sq_length = replay_length};

DEFINE_SERVICE_TYPE(replay, "Replay", .tp_as_sequence = &replay_sequence);

static PyMethodDef trajectory_replay_methods[] = {REPLAY_METHODS(trajectory_replay), {0}};

static PySequenceMethods trajectory_replay_sequence = {.sq_length = trajectory_replay_length};

DEFINE_SERVICE_TYPE(trajectory_replay, "TrajectoryReplay",
                    .tp_as_sequence = &trajectory_replay_sequence);
