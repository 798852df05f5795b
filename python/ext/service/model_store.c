// The base of `tensorferry.ModelStore`.
#include "service/service.h"

DEFINE_MOUNTABLE(model_store)

static PyObject *model_store_create(service_object *self, PyObject *unused) {
    if (!service_check_new(self)) {
        return NULL;
    }
    ferry_model_store *store = NULL;
    ferry_error error;
    ferry_status status = ferry_model_store_create(&store, &error);
    self->handle = store;
    return decode_outcome(status, &error, NULL, Py_None);
}

static PyObject *model_store_publish(service_object *self, PyObject *args) {
    PyObject *object = NULL;
    PyObject *timeout = NULL;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "OO", &object, &timeout) ||
        !service_begin(self, timeout, &deadline_ns)) {
        return NULL;
    }
    encoder state = service_encoder(self);
    ferry_value *weights = encode_value(&state, object, "weights");
    int64_t version = 0;
    ferry_error error;
    ferry_status status = FERRY_OK;
    if (weights) {
        RUN_SERVICE(self, state.size_bytes <= MAX_BRIEF_BYTES, deadline_ns, status,
                    ferry_model_store_publish(self->handle, weights, until_ns, &version, &error));
    }
    ferry_value_release(weights);
    encoder_clear(&state);
    return check_status(status, &error) ? PyLong_FromLongLong(version) : NULL;
}

static PyObject *model_store_fetch(service_object *self, PyObject *args) {
    int may_wait = 0;
    PyObject *newer_than = NULL;
    long long held = 0;
    PyObject *converter = NULL;
    PyObject *timeout = NULL;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "pOLOO", &may_wait, &newer_than, &held, &converter, &timeout)) {
        return NULL;
    }
    if (!PyIndex_Check(newer_than)) {
        return PyErr_Format(PyExc_TypeError, "newer_than must be an int, not %s",
                            Py_TYPE(newer_than)->tp_name);
    }
    int64_t seen = PyNumber_AsSsize_t(newer_than, NULL);
    if (PyErr_Occurred() || !service_begin(self, timeout, &deadline_ns)) {
        return NULL;
    }
    ferry_value *latest = NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    int64_t incarnation = held;
    WITHOUT_GIL(status = ferry_model_store_fetch(self->handle, seen, may_wait, &incarnation,
                                                 deadline_ns, &latest, &error));
    PyObject *result = decode_outcome(status, &error, latest, converter);
    return result ? Py_BuildValue("NL", result, (long long)incarnation) : NULL;
}

static PyObject *model_store_stats(service_object *self, PyObject *timeout) {
    int64_t deadline_ns = 0;
    if (!service_begin(self, timeout, &deadline_ns)) {
        return NULL;
    }
    ferry_value *stats = NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    RUN_SERVICE(self, true, deadline_ns, status,
                ferry_model_store_stats(self->handle, until_ns, &stats, &error));
    return decode_outcome(status, &error, stats, Py_None);
}

static PyMethodDef model_store_methods[] = {
    {"_connect", AS_METHOD(model_store_connect), METH_VARARGS, "Opens it as a remote store."},
    {"_create", AS_METHOD(model_store_create), METH_NOARGS, "Opens it as an empty store."},
    {"_fetch", AS_METHOD(model_store_fetch), METH_VARARGS, "Waits or polls for a newer version."},
    {"_mount", AS_METHOD(model_store_mount), METH_VARARGS, "Binds its methods on a listener."},
    {"_publish", AS_METHOD(model_store_publish), METH_VARARGS, "Adds a version."},
    {"_stats", AS_METHOD(model_store_stats), METH_O, "Describes it."},
    {0},
};

PyTypeObject model_store_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "tensorferry._native.ModelStore",
    .tp_doc = "Owns one of the library's model stores.",
    .tp_basicsize = sizeof(service_object),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = model_store_dealloc,
    .tp_methods = model_store_methods,
};
