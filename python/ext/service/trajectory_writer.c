// The base of `tensorferry.TrajectoryWriter`.
#include "service/service.h"

typedef struct trajectory_writer_object {
    PyObject_HEAD
    ferry_trajectory_writer *writer; // NULL until it is opened.
    service_object *replay;
    bool is_in_use; // By a thread that has let go of the GIL, or that a signal handler interrupts.
} trajectory_writer_object;

static PyObject *writer_open(trajectory_writer_object *self, PyObject *args) {
    service_object *replay = NULL;
    PyObject *num_envs = NULL;
    size_t env_count = 0;
    if (!PyArg_ParseTuple(args, "O!O", &trajectory_replay_type, &replay, &num_envs) ||
        (num_envs != Py_None && !parse_count(num_envs, "num_envs", &env_count)) ||
        !service_check_open(replay)) {
        return NULL;
    }
    if (self->writer) {
        return raise_status(FERRY_FAILED_PRECONDITION, "this writer is initialized already");
    }
    Py_XSETREF(self->replay, (service_object *)Py_NewRef(replay));
    ferry_error error;
    ferry_status status =
        ferry_trajectory_writer_create(replay->handle, env_count, &self->writer, &error);
    return decode_outcome(status, &error, NULL, Py_None);
}

// On success the caller clears `is_in_use` in the end.
static bool begin(trajectory_writer_object *self, PyObject *timeout, int64_t *out_deadline_ns) {
    if (!self->writer) {
        raise_status(FERRY_FAILED_PRECONDITION, "this writer was not initialized");
        return false;
    }
    if (!service_begin(self->replay, timeout, out_deadline_ns)) {
        return false;
    }
    if (self->is_in_use) {
        raise_status(FERRY_FAILED_PRECONDITION,
                     "this writer is in use; give each thread and process one of its own");
        return false;
    }
    self->is_in_use = true;
    return true;
}

static PyObject *writer_append(trajectory_writer_object *self, PyObject *const *args,
                               Py_ssize_t count, PyObject *keywords) {
    static const parameter_list parameters = {"append", 3, {"step", "last", "priority", "timeout"}};
    PyObject *given[4] = {NULL, Py_False, Py_None, NULL};
    int64_t deadline_ns = 0;
    if (!parse_parameters(&parameters, args, count, keywords, given)) {
        return NULL;
    }
    if (!given[0]) {
        return PyErr_Format(PyExc_TypeError, "append() is missing its argument 'step'");
    }
    if (!begin(self, given[3], &deadline_ns)) {
        return NULL;
    }
    encoder state = service_encoder(self->replay);
    ferry_value *values[3] = {NULL};
    for (size_t index = 0; index < 3 && (index == 0 || values[index - 1]); index++) {
        values[index] = encode_value(&state, given[index], parameters.names[index]);
    }
    ferry_error error;
    ferry_status status = values[2] ? FERRY_DEADLINE_EXCEEDED : FERRY_OK;
    // Most appends only copy, and keep the GIL.
    if (values[2] && state.size_bytes <= MAX_BRIEF_BYTES) {
        status = ferry_trajectory_writer_append(self->writer, values[0], values[1], values[2], 0,
                                                &error);
    }
    if (status == FERRY_DEADLINE_EXCEEDED) {
        WITHOUT_GIL(status = ferry_trajectory_writer_append(self->writer, values[0], values[1],
                                                            values[2], deadline_ns, &error));
    }
    self->is_in_use = false;
    for (size_t index = 0; index < 3; index++) {
        ferry_value_release(values[index]);
    }
    encoder_clear(&state);
    return check_status(status, &error) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *finish(trajectory_writer_object *self, PyObject *timeout,
                        __typeof__(ferry_trajectory_writer_flush) *function) {
    int64_t deadline_ns = 0;
    if (!begin(self, timeout, &deadline_ns)) {
        return NULL;
    }
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = function(self->writer, deadline_ns, &error));
    self->is_in_use = false;
    return decode_outcome(status, &error, NULL, Py_None);
}

static PyObject *writer_flush(trajectory_writer_object *self, PyObject *timeout) {
    return finish(self, timeout, ferry_trajectory_writer_flush);
}

static PyObject *writer_close(trajectory_writer_object *self, PyObject *timeout) {
    return finish(self, timeout, ferry_trajectory_writer_close);
}

static void trajectory_writer_dealloc(PyObject *object) {
    trajectory_writer_object *self = (trajectory_writer_object *)object;
    ferry_trajectory_writer_destroy(self->writer);
    Py_XDECREF(self->replay);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef writer_methods[] = {
    {"append", AS_METHOD(writer_append), METH_FASTCALL | METH_KEYWORDS,
     "append($self, /, step, last=False, priority=None, *, timeout=None)\n--\n\n"
     "Copies one step in, or one for each environment. `last` says that it ends its episode.\n\n"
     "A window's priority is the highest given for its steps, or else the highest so far. If this\n"
     "raises, the step was not taken. After DataLoss the next step begins a new episode."},
    {"_close", AS_METHOD(writer_close), METH_O, "Ends the episodes and flushes."},
    {"_flush", AS_METHOD(writer_flush), METH_O, "Waits until the buffer has every step."},
    {"_open", AS_METHOD(writer_open), METH_VARARGS, "Opens it on a buffer."},
    {0},
};

PyTypeObject trajectory_writer_type = {
    TYPE_HEAD(trajectory_writer, "_native.TrajectoryWriter", Py_TPFLAGS_BASETYPE),
    .tp_doc = "Owns the library's object for a TrajectoryWriter.", .tp_new = PyType_GenericNew,
    .tp_methods = writer_methods};
