// The base of `tensorferry.Replay`.
#include "service/service.h"

DEFINE_MOUNTABLE(replay)

bool parse_real(PyObject *number, const char *name, double *out_real) {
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

bool parse_replay_settings(PyObject *args, replay_settings *out) {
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

static PyObject *replay_load(service_object *self, PyObject *args) {
    const char *path = NULL;
    PyObject *timeout = NULL;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "yO", &path, &timeout) ||
        !parse_deadline(timeout, FERRY_FOREVER, &deadline_ns) || !service_check_new(self)) {
        return NULL;
    }
    ferry_replay *replay = NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_replay_load(path, deadline_ns, &replay, &error));
    self->handle = replay;
    return decode_outcome(status, &error, NULL, Py_None);
}

static PyObject *replay_save(service_object *self, PyObject *args) {
    const char *path = NULL;
    PyObject *timeout = NULL;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "yO", &path, &timeout) ||
        !service_begin(self, timeout, &deadline_ns)) {
        return NULL;
    }
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_replay_save(self->handle, path, deadline_ns, &error));
    return decode_outcome(status, &error, NULL, Py_None);
}

// The methods that take two values and a timeout.
typedef enum change_kind {
    ADD,
    ADD_BATCH,
    UPDATE_PRIORITIES
} change_kind;

static const parameter_list change_parameters[] = {
    [ADD] = {"add", 2, {"item", "priority", "timeout"}},
    [ADD_BATCH] = {"add_batch", 2, {"items", "priorities", "timeout"}},
    [UPDATE_PRIORITIES] = {"update_priorities", 2, {"ids", "priorities", "timeout"}},
};

static ferry_status apply(change_kind kind, ferry_replay *replay, ferry_value *const *values,
                          int64_t deadline_ns, size_t *out_count, ferry_error *error) {
    switch (kind) {
    case ADD:
        return ferry_replay_add(replay, values[0], values[1], deadline_ns, error);
    case ADD_BATCH:
        return ferry_replay_add_batch(replay, values[0], values[1], deadline_ns, error);
    default:
        return ferry_replay_update_priorities(replay, values[0], values[1], deadline_ns, out_count,
                                              error);
    }
}

static PyObject *change(change_kind kind, service_object *self, PyObject *const *args,
                        Py_ssize_t count, PyObject *keywords) {
    const parameter_list *parameters = &change_parameters[kind];
    PyObject *given[3] = {NULL, kind == UPDATE_PRIORITIES ? NULL : Py_None, NULL};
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
    return kind == UPDATE_PRIORITIES ? PyLong_FromSize_t(found) : Py_NewRef(Py_None);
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

static PyObject *replay_sample(service_object *self, PyObject *args) {
    PyObject *batch_size = NULL;
    PyObject *given_beta = NULL;
    PyObject *converter = NULL;
    PyObject *timeout = NULL;
    size_t rows = 0;
    double beta = 0;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "OOOO", &batch_size, &given_beta, &converter, &timeout) ||
        !parse_count(batch_size, "batch_size", &rows) ||
        (given_beta != Py_None && !parse_real(given_beta, "beta", &beta)) ||
        !service_begin(self, timeout, &deadline_ns)) {
        return NULL;
    }
    ferry_value *sample = NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status =
                    ferry_replay_sample(self->handle, rows, given_beta == Py_None ? NULL : &beta,
                                        deadline_ns, &sample, &error));
    return decode_outcome(status, &error, sample, converter);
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

static Py_ssize_t replay_length(PyObject *object) {
    service_object *self = (service_object *)object;
    int64_t deadline_ns = 0;
    if (!service_begin(self, NULL, &deadline_ns)) {
        return -1;
    }
    size_t size = 0;
    ferry_error error;
    ferry_status status = FERRY_OK;
    RUN_SERVICE(self, true, deadline_ns, status,
                ferry_replay_size(self->handle, until_ns, &size, &error));
    return check_status(status, &error) ? (Py_ssize_t)size : -1;
}

static PyMethodDef replay_methods[] = {
    {"add", AS_METHOD(replay_add), METH_FASTCALL | METH_KEYWORDS,
     "add($self, /, item, priority=None, *, timeout=None)\n--\n\n"
     "Copies one item in. The oldest leaves if the buffer is full.\n\n"
     "A `priority` of None is the highest so far. A negative, NaN or infinite one, or an item\n"
     "unlike the first, is InvalidArgument and changes nothing."},
    {"add_batch", AS_METHOD(replay_add_batch), METH_FASTCALL | METH_KEYWORDS,
     "add_batch($self, /, items, priorities=None, *, timeout=None)\n--\n\n"
     "Adds items that are stacked on axis 0, all of them or none."},
    {"update_priorities", AS_METHOD(replay_update_priorities), METH_FASTCALL | METH_KEYWORDS,
     "update_priorities($self, /, ids, priorities, *, timeout=None)\n--\n\n"
     "Gives sampled items new priorities, and returns how many were still in the buffer.\n\n"
     "Of a repeated id the last priority counts. One bad priority refuses them all."},
    MOUNTABLE_METHODS(replay),
    {"_create", AS_METHOD(replay_create), METH_VARARGS, "Opens it as an empty buffer."},
    {"_load", AS_METHOD(replay_load), METH_VARARGS, "Opens it as a saved buffer."},
    {"_sample", AS_METHOD(replay_sample), METH_VARARGS, "Draws a batch."},
    {"_save", AS_METHOD(replay_save), METH_VARARGS, "Writes it to a file."},
    {"_take_new", AS_METHOD(replay_take_new), METH_VARARGS, "Removes the oldest items."},
    {0},
};

static PySequenceMethods replay_sequence = {.sq_length = replay_length};

DEFINE_SERVICE_TYPE(replay, "Replay", .tp_as_sequence = &replay_sequence);
