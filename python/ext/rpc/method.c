// What `client.name` is: a callable that reaches the library without running any Python.
#include "rpc/channel.h"

typedef struct method_object {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *channel;
    PyObject *name;
    const char *name_text; // Belongs to `name`.
} method_object;

static PyObject *invoke(method_object *self, PyObject *const *args, Py_ssize_t count,
                        PyObject *keywords, send_mode mode) {
    invocation call = parse_invocation(self->name_text, args, count, keywords);
    return channel_send(self->channel, &call, mode);
}

HOT static PyObject *method_vectorcall(PyObject *self, PyObject *const *args, size_t flagged_count,
                                       PyObject *keywords) {
    return invoke((method_object *)self, args, PyVectorcall_NARGS(flagged_count), keywords,
                  SEND_CALL);
}

static PyObject *method_submit(method_object *self, PyObject *const *args, Py_ssize_t count,
                               PyObject *keywords) {
    return invoke(self, args, count, keywords, SEND_SUBMIT);
}

static PyObject *method_stream(method_object *self, PyObject *const *args, Py_ssize_t count,
                               PyObject *keywords) {
    return invoke(self, args, count, keywords, SEND_STREAM);
}

static PyObject *method_aio(method_object *self, PyObject *args, PyObject *kwargs) {
    return PyObject_CallFunction(hooks.call_async, "OOON", self->channel, self->name, args,
                                 kwargs ? PyDict_Copy(kwargs) : PyDict_New());
}

static PyObject *method_open(method_object *self, PyObject *unused) {
    return sequence_open(self->channel, self->name, self->name_text);
}

static PyObject *method_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *channel = NULL;
    PyObject *name = NULL;
    const char *name_text = NULL;
    if (!PyArg_ParseTuple(args, "O!O", &channel_type, &channel, &name) ||
        !parse_text(name, "a method's name", &name_text)) {
        return NULL;
    }
    method_object *self = (method_object *)type->tp_alloc(type, 0);
    if (self) {
        self->vectorcall = method_vectorcall;
        self->channel = Py_NewRef(channel);
        self->name = Py_NewRef(name);
        self->name_text = name_text;
    }
    return (PyObject *)self;
}

static void method_dealloc(PyObject *object) {
    method_object *self = (method_object *)object;
    Py_DECREF(self->channel);
    Py_DECREF(self->name);
    Py_TYPE(object)->tp_free(object);
}

static PyObject *method_repr(PyObject *self) {
    return PyUnicode_FromFormat("<tensorferry method %R>", ((method_object *)self)->name);
}

static PyObject *method_get_name(PyObject *self, void *unused) {
    return Py_NewRef(((method_object *)self)->name);
}

static PyObject *method_get_doc(PyObject *object, void *unused) {
    method_object *self = (method_object *)object;
    return PyObject_CallFunctionObjArgs(hooks.describe_method, self->channel, self->name, NULL);
}

static PyMethodDef method_methods[] = {
    {"submit", AS_METHOD(method_submit), METH_FASTCALL | METH_KEYWORDS,
     "submit($self, /, *args, timeout=None, **kwargs)\n--\n\n"
     "Starts the call and returns its Future.\n\n"
     "Waits only if the server is behind. The arguments may be changed once this returns."},
    {"stream", AS_METHOD(method_stream), METH_FASTCALL | METH_KEYWORDS,
     "stream($self, /, *args, timeout=None, **kwargs)\n--\n\n"
     "Starts the call and returns the Stream of its items. `timeout` is for all of them.\n\n"
     "A method that does not stream gives its result as the only item."},
    {"aio", AS_METHOD(method_aio), METH_VARARGS | METH_KEYWORDS,
     "aio($self, /, *args, timeout=None, **kwargs)\n--\n\n"
     "The call as a coroutine, which never blocks the event loop.\n\n"
     "It reads the arguments when it runs. Cancelling its task cancels the call."},
    {"open", AS_METHOD(method_open), METH_NOARGS,
     "open($self, /)\n--\n\n"
     "A new Sequence of a method that has a state. It sends nothing until its first call."},
    {0},
};

static PyGetSetDef method_properties[] = {
    {"__name__", method_get_name, NULL, "The name on the server.", NULL},
    {"__doc__", method_get_doc, NULL, "What the server says about the method.", NULL},
    {0},
};

PyTypeObject method_type = {
    TYPE_HEAD(method, "_native.Method", Py_TPFLAGS_HAVE_VECTORCALL),
    .tp_doc =
        "A server's method. Call it, or its `submit`, `stream` or `aio`; each takes `timeout=`.",
    .tp_new = method_new,
    .tp_vectorcall_offset = offsetof(method_object, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_repr = method_repr,
    .tp_methods = method_methods,
    .tp_getset = method_properties,
};
