#include "rpc/stream.h"
#include "notices.h"
#include "value/decode.h"

typedef struct stream_object {
    PyObject_HEAD
    ferry_stream *stream;
    PyObject *converter;
    notice *last_notice;
} stream_object;

PyObject *stream_wrap(ferry_stream *stream, PyObject *converter) {
    PyTypeObject *type = (PyTypeObject *)hooks.stream_type;
    stream_object *self = (stream_object *)type->tp_alloc(type, 0);
    if (!self) {
        ferry_stream_destroy(stream);
        return NULL;
    }
    self->stream = stream;
    self->converter = Py_NewRef(converter);
    return (PyObject *)self;
}

static void stream_dealloc(PyObject *object) {
    stream_object *self = (stream_object *)object;
    ferry_stream_cancel(self->stream); // Posts the notices that wait, which frees them.
    ferry_stream_destroy(self->stream);
    Py_XDECREF(self->converter);
    Py_TYPE(object)->tp_free(object);
}

// Returns false if it would have to wait. Otherwise `*out_item` is the next item, or NULL at the
// end and with an exception.
static bool try_next(stream_object *self, PyObject **out_item) {
    ferry_value *value = NULL;
    ferry_value *details = NULL;
    ferry_error error;
    ferry_lock();
    bool is_ready = ferry_stream_is_ready(self->stream);
    ferry_status status =
        is_ready ? ferry_stream_next(self->stream, &value, &details, &error) : FERRY_OK;
    ferry_unlock();
    *out_item = status != FERRY_OK ? raise_error(&error, details)
                : value            ? decode_value(value, self->converter)
                                   : NULL;
    if (value && !*out_item) {
        ferry_stream_cancel(self->stream); // Going on would skip this item unseen.
    }
    ferry_value_release(value);
    ferry_value_release(details);
    return is_ready;
}

// NULL without an exception at the end. A signal's handler runs only while no item is taken.
static PyObject *wait_for_next(stream_object *self, int64_t deadline_ns) {
    PyObject *item = NULL;
    while (PyErr_CheckSignals() == 0 && !try_next(self, &item)) {
        ferry_error error;
        ferry_status status = FERRY_OK;
        WITHOUT_GIL(status = ferry_stream_wait(self->stream, deadline_ns, &error));
        if (!check_status(status, &error)) {
            break;
        }
    }
    return item;
}

static PyObject *stream_iternext(PyObject *self) {
    return wait_for_next((stream_object *)self, FERRY_FOREVER);
}

static PyObject *raise_at_end(PyObject *item, PyObject *exception) {
    if (!item && !PyErr_Occurred()) {
        PyErr_SetNone(exception);
    }
    return item;
}

static PyObject *stream_next(stream_object *self, PyObject *const *args, Py_ssize_t count,
                             PyObject *keywords) {
    parameter_list parameters = {"next", 1, {"timeout"}};
    PyObject *timeout = NULL;
    int64_t deadline_ns = 0;
    if (!parse_parameters(&parameters, args, count, keywords, &timeout) ||
        !parse_deadline(timeout, FERRY_FOREVER, &deadline_ns)) {
        return NULL;
    }
    return raise_at_end(wait_for_next(self, deadline_ns), PyExc_StopIteration);
}

static PyObject *stream_poll(stream_object *self, PyObject *otherwise) {
    PyObject *item = NULL;
    return try_next(self, &item) ? raise_at_end(item, PyExc_StopAsyncIteration)
                                 : Py_NewRef(otherwise);
}

static PyObject *stream_close(stream_object *self, PyObject *unused) {
    ferry_stream_cancel(self->stream);
    Py_RETURN_NONE;
}

static PyObject *stream_subscribe(stream_object *self, PyObject *args) {
    PyObject *queue = NULL;
    long long ticket = 0;
    if (!PyArg_ParseTuple(args, "O!L", &notice_queue_type, &queue, &ticket) ||
        !notice_queue_subscribe_stream(queue, ticket, self->stream, &self->last_notice)) {
        return NULL;
    }
    Py_RETURN_NONE;
}

static PyMethodDef stream_methods[] = {
    {"next", AS_METHOD(stream_next), METH_FASTCALL | METH_KEYWORDS,
     "next($self, /, timeout=None)\n--\n\n"
     "Waits for the next item, as `next(stream)` does.\n\n"
     "If `timeout` seconds pass first, raises DeadlineExceeded and leaves the stream running."},
    {"close", AS_METHOD(stream_close), METH_NOARGS,
     "close($self, /)\n--\n\n"
     "Drops the unread items, and has the server stop making more.\n\n"
     "Reading raises Cancelled from then on, unless it had reached the end."},
    {"_poll", AS_METHOD(stream_poll), METH_O,
     "The next item, or the argument if none has come. StopAsyncIteration at the end."},
    {"_subscribe", AS_METHOD(stream_subscribe), METH_VARARGS,
     "Posts a ticket to a notice queue when reading would not wait."},
    {0},
};

PyTypeObject stream_type = {
    TYPE_HEAD(stream, "_native.Stream", Py_TPFLAGS_BASETYPE),
    .tp_doc = "The part of a stream that waits for items and converts them.",
    .tp_iter = PyObject_SelfIter,
    .tp_iternext = stream_iternext,
    .tp_methods = stream_methods,
};
