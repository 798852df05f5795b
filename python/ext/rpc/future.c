#include "rpc/future.h"
#include "notices.h"
#include "value/decode.h"

typedef struct future_object {
    PyObject_HEAD
    ferry_future *future;
    PyObject *converter;
    PyObject *result;    // Once it was asked for.
    PyObject *exception; // Likewise.
    notice *last_notice;
} future_object;

PyObject *future_wrap(ferry_future *future, PyObject *converter) {
    PyTypeObject *type = (PyTypeObject *)hooks.future_type;
    future_object *self = (future_object *)type->tp_alloc(type, 0);
    if (!self) {
        ferry_future_release(future);
        return NULL;
    }
    self->future = future;
    self->converter = Py_NewRef(converter);
    return (PyObject *)self;
}

static int future_traverse(PyObject *object, visitproc visit, void *arg) {
    future_object *self = (future_object *)object;
    Py_VISIT(self->converter);
    Py_VISIT(self->result);
    Py_VISIT(self->exception);
    return 0;
}

static int future_clear(PyObject *object) {
    future_object *self = (future_object *)object;
    Py_CLEAR(self->result);
    Py_CLEAR(self->exception);
    return 0;
}

static void future_dealloc(PyObject *object) {
    future_object *self = (future_object *)object;
    PyObject_GC_UnTrack(object);
    future_clear(object);
    Py_XDECREF(self->converter);
    ferry_future_release(self->future);
    Py_TYPE(object)->tp_free(object);
}

static bool wait_for_end(future_object *self, const char *function, PyObject *const *args,
                         Py_ssize_t count, PyObject *keywords) {
    parameter_list parameters = {function, 1, {"timeout"}};
    PyObject *timeout = NULL;
    int64_t deadline_ns = 0;
    if (!parse_parameters(&parameters, args, count, keywords, &timeout) ||
        !parse_deadline(timeout, FERRY_FOREVER, &deadline_ns)) {
        return false;
    }
    if (ferry_future_is_done(self->future)) {
        return true;
    }
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_future_wait(self->future, deadline_ns, &error));
    error.may_have_run = true; // Only the wait ended.
    return check_status(status, &error);
}

// Making `object` can let other threads run, and all of them must see the same one.
static PyObject *cache(PyObject **slot, PyObject *object) {
    if (!object) {
        return NULL;
    }
    if (*slot) {
        Py_DECREF(object);
    } else {
        *slot = object;
    }
    return Py_NewRef(*slot);
}

static PyObject *future_result(future_object *self, PyObject *const *args, Py_ssize_t count,
                               PyObject *keywords) {
    if (!wait_for_end(self, "result", args, count, keywords)) {
        return NULL;
    }
    if (self->result) {
        return Py_NewRef(self->result);
    }
    ferry_value *value = NULL;
    ferry_value *details = NULL;
    ferry_error error;
    if (ferry_future_result(self->future, &value, &details, &error) != FERRY_OK) {
        // Not the cached exception, whose traceback would tie this future into a cycle.
        raise_error(&error, details);
        ferry_value_release(details);
        return NULL;
    }
    PyObject *result = decode_value(value, self->converter);
    ferry_value_release(value);
    return cache(&self->result, result);
}

static PyObject *future_exception(future_object *self, PyObject *const *args, Py_ssize_t count,
                                  PyObject *keywords) {
    if (!wait_for_end(self, "exception", args, count, keywords)) {
        return NULL;
    }
    if (self->exception) {
        return Py_NewRef(self->exception);
    }
    ferry_value *details = NULL;
    ferry_error error;
    if (ferry_future_result(self->future, NULL, &details, &error) == FERRY_OK) {
        Py_RETURN_NONE;
    }
    PyObject *exception = error_to_exception(&error, details);
    ferry_value_release(details);
    return cache(&self->exception, exception);
}

static PyObject *future_done(future_object *self, PyObject *unused) {
    return PyBool_FromLong(ferry_future_is_done(self->future));
}

static PyObject *future_cancel(future_object *self, PyObject *unused) {
    return PyBool_FromLong(ferry_future_cancel(self->future));
}

static PyObject *future_subscribe(future_object *self, PyObject *args) {
    PyObject *queue = NULL;
    long long ticket = 0;
    if (!PyArg_ParseTuple(args, "O!L", &notice_queue_type, &queue, &ticket) ||
        !notice_queue_subscribe(queue, ticket, self->future, &self->last_notice)) {
        return NULL;
    }
    Py_RETURN_NONE;
}

static PyMethodDef future_methods[] = {
    {"result", AS_METHOD(future_result), METH_FASTCALL | METH_KEYWORDS,
     "result($self, /, timeout=None)\n--\n\n"
     "Waits for the call, and returns its result or raises its error.\n\n"
     "If `timeout` seconds pass first, raises DeadlineExceeded and leaves the call running."},
    {"exception", AS_METHOD(future_exception), METH_FASTCALL | METH_KEYWORDS,
     "exception($self, /, timeout=None)\n--\n\n"
     "Waits like `result`, and returns the call's error, or None if it succeeded."},
    {"done", AS_METHOD(future_done), METH_NOARGS,
     "done($self, /)\n--\n\n"
     "Whether the call has ended, however it ended."},
    {"cancel", AS_METHOD(future_cancel), METH_NOARGS,
     "cancel($self, /)\n--\n\n"
     "Ends the call with Cancelled, or returns False if it had ended.\n\n"
     "The server drops the call unless its handler already runs."},
    {"_subscribe", AS_METHOD(future_subscribe), METH_VARARGS,
     "Posts a ticket to a notice queue when the call ends."},
    {0},
};

PyTypeObject future_type = {
    TYPE_HEAD(future, "_native.Future", Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC),
    .tp_doc = "The part of a future that waits and holds the result.",
    .tp_traverse = future_traverse,
    .tp_clear = future_clear,
    .tp_methods = future_methods,
};
