#include "rpc/forwarder.h"
#include "rpc/listener.h"
#include "value/decode.h"

typedef struct forwarder_object {
    PyObject_HEAD
    PyObject *listener; // Its server owns the forwarder.
    ferry_forwarder *forwarder;
} forwarder_object;

PyObject *accept_forwarder(PyObject *module, PyObject *args) {
    listener_object *listener = NULL;
    ferry_error error;
    return PyArg_ParseTuple(args, "O!", &listener_type, &listener) &&
                   check_status(ferry_server_accept_forwarder(listener->server, &error), &error)
               ? Py_NewRef(Py_None)
               : NULL;
}

static PyObject *forwarder_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    listener_object *listener = NULL;
    ferry_forwarder_options options = {0};
    if (!PyArg_ParseTuple(args, "O!z", &listener_type, &listener, &options.token)) {
        return NULL;
    }
    forwarder_object *self = (forwarder_object *)type->tp_alloc(type, 0);
    if (!self) {
        return NULL;
    }
    self->listener = Py_NewRef(listener);
    ferry_error error;
    if (!check_status(ferry_server_forward(listener->server, &options, &self->forwarder, &error),
                      &error)) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void forwarder_dealloc(PyObject *self) {
    Py_XDECREF(((forwarder_object *)self)->listener);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *forwarder_add(forwarder_object *self, PyObject *args) {
    const char *name = NULL;
    const char *address = NULL;
    ferry_error error;
    return PyArg_ParseTuple(args, "ss", &name, &address) &&
                   check_status(ferry_forwarder_add(self->forwarder, name, address, &error), &error)
               ? Py_NewRef(Py_None)
               : NULL;
}

static PyObject *change(forwarder_object *self, PyObject *name,
                        ferry_status (*run)(ferry_forwarder *, const char *, ferry_error *)) {
    const char *text = NULL;
    ferry_error error;
    return parse_text(name, "a worker's name", &text) &&
                   check_status(run(self->forwarder, text, &error), &error)
               ? Py_NewRef(Py_None)
               : NULL;
}

static PyObject *forwarder_drain(forwarder_object *self, PyObject *name) {
    return change(self, name, ferry_forwarder_drain);
}

static PyObject *forwarder_remove(forwarder_object *self, PyObject *name) {
    return change(self, name, ferry_forwarder_remove);
}

static PyObject *forwarder_workers(forwarder_object *self, PyObject *unused) {
    return decode_and_release(ferry_forwarder_workers(self->forwarder));
}

static PyMethodDef forwarder_methods[] = {
    {"add", AS_METHOD(forwarder_add), METH_VARARGS, "Connects to a worker, without waiting."},
    {"drain", AS_METHOD(forwarder_drain), METH_O, "Gives a worker no more calls."},
    {"remove", AS_METHOD(forwarder_remove), METH_O, "Hangs up and forgets a worker."},
    {"workers", AS_METHOD(forwarder_workers), METH_NOARGS, "Each one's state and counts."},
    {0},
};

PyTypeObject forwarder_type = {
    TYPE_HEAD(forwarder, "_native.Forwarder", 0),
    .tp_doc = "Makes a listener pass its calls on to workers.",
    .tp_new = forwarder_new,
    .tp_methods = forwarder_methods,
};
