#include "compute/engine.h"
#include "value/decode.h"
#include "value/encode.h"

typedef struct model_object {
    PyObject_HEAD
    ferry_model *model;
} model_object;

PyObject *load_model(PyObject *module, PyObject *args) {
    const char *path = NULL;
    const char *data = NULL;
    Py_ssize_t size_bytes = 0;
    PyObject *outputs = NULL;
    if (!PyArg_ParseTuple(args, "yy#O", &path, &data, &size_bytes, &outputs)) {
        return NULL;
    }
    encoder state = {0};
    ferry_value *names = encode_value(&state, outputs, "outputs");
    PyObject *result = NULL;
    if (names) {
        ferry_load_options options = {names, data, .size_bytes = (size_t)size_bytes};
        ferry_value *computation = NULL;
        ferry_error error;
        ferry_status status = FERRY_OK;
        WITHOUT_GIL(status = ferry_computation_load_with(path, &options, &computation, &error));
        result = decode_outcome(status, &error, computation, Py_None);
        ferry_value_release(names);
    }
    encoder_clear(&state);
    return result;
}

static PyObject *cancel_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    cancel_object *self = (cancel_object *)type->tp_alloc(type, 0);
    if (!self) {
        return NULL;
    }
    self->cancel = ferry_cancel_create();
    if (!self->cancel) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static void cancel_dealloc(PyObject *self) {
    ferry_cancel_destroy(((cancel_object *)self)->cancel);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *cancel_request(cancel_object *self, PyObject *unused) {
    ferry_cancel_request(self->cancel);
    Py_RETURN_NONE;
}

static PyObject *cancel_get_requested(PyObject *self, void *unused) {
    return PyBool_FromLong(ferry_cancel_is_requested(((cancel_object *)self)->cancel));
}

static PyMethodDef cancel_methods[] = {
    {"request", AS_METHOD(cancel_request), METH_NOARGS,
     "request($self, /)\n--\n\nAsks the run to stop. Safe from any thread."},
    {0},
};

static PyGetSetDef cancel_properties[] = {
    {"requested", cancel_get_requested, NULL, "Whether the run was asked to stop.", NULL},
    {0},
};

PyTypeObject cancel_type = {
    TYPE_HEAD(cancel, "_native.Cancel", Py_TPFLAGS_BASETYPE),
    .tp_doc = "Owns one of the library's cancel tokens.",
    .tp_new = cancel_new,
    .tp_methods = cancel_methods,
    .tp_getset = cancel_properties,
};

// Takes over `engine`.
static PyObject *wrap_engine(ferry_engine *engine) {
    engine_object *self = (engine_object *)engine_type.tp_alloc(&engine_type, 0);
    if (!self) {
        ferry_engine_release(engine);
        return NULL;
    }
    self->engine = engine;
    return (PyObject *)self;
}

static PyObject *engine_onnxruntime(PyObject *unused, PyObject *args) {
    ferry_onnxruntime_options options = {0};
    Py_ssize_t num_threads = 0;
    Py_ssize_t max_bytes = 0;
    if (!PyArg_ParseTuple(args, "ysnn", &options.library_path, &options.provider, &num_threads,
                          &max_bytes)) {
        return NULL;
    }
    options.num_threads = (size_t)num_threads;
    options.max_bytes = (uint64_t)max_bytes;
    ferry_engine *engine = NULL;
    ferry_error error;
    ferry_status status = ferry_onnxruntime_create(&options, &engine, &error);
    return status == FERRY_OK ? wrap_engine(engine) : raise_error(&error, NULL);
}

static PyObject *engine_adapt(PyObject *unused, PyObject *adapter) {
    ferry_engine *engine = NULL;
    return python_engine_create(adapter, &engine) ? wrap_engine(engine) : NULL;
}

static PyObject *engine_compile(engine_object *self, PyObject *source) {
    PyObject *path = NULL;
    if (!PyBytes_Check(source) && !PyUnicode_FSConverter(source, (void *)&path)) {
        return NULL;
    }
    const char *bytes = PyBytes_AS_STRING(path ?: source);
    size_t size_bytes = (size_t)PyBytes_GET_SIZE(path ?: source);
    model_object *compiled = (model_object *)model_type.tp_alloc(&model_type, 0);
    if (compiled) {
        ferry_error error;
        ferry_status status = FERRY_OK;
        WITHOUT_GIL(status = path ? ferry_model_load(self->engine, bytes, &compiled->model, &error)
                                  : ferry_model_compile(self->engine, bytes, size_bytes,
                                                        &compiled->model, &error));
        if (!check_status(status, &error)) {
            Py_CLEAR(compiled);
        }
    }
    Py_XDECREF(path);
    return (PyObject *)compiled;
}

static void engine_dealloc(PyObject *self) {
    ferry_engine_release(((engine_object *)self)->engine);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef engine_methods[] = {
    {"onnxruntime", engine_onnxruntime, METH_VARARGS | METH_STATIC, "Makes the built-in engine."},
    {"adapt", engine_adapt, METH_O | METH_STATIC, "Makes an engine that calls Python."},
    {"compile", AS_METHOD(engine_compile), METH_O, "Compiles bytes, or the file at a path."},
    {0},
};

PyTypeObject engine_type = {
    TYPE_HEAD(engine, "_native.Engine", 0),
    .tp_doc = "Owns a reference to one of the library's engines.",
    .tp_methods = engine_methods,
};

static PyObject *model_run(model_object *self, PyObject *args) {
    PyObject *inputs = NULL;
    cancel_object *token = NULL;
    if (!PyArg_ParseTuple(args, "O!O!", &PyTuple_Type, &inputs, &cancel_type, &token)) {
        return NULL;
    }
    encoder state = {0};
    ferry_value *encoded = encode_value(&state, inputs, "inputs");
    PyObject *result = NULL;
    if (encoded) {
        ferry_value *outputs = NULL;
        ferry_error error;
        ferry_status status = FERRY_OK;
        WITHOUT_GIL(status =
                        ferry_model_run(self->model, encoded, token->cancel, &outputs, &error));
        result = decode_outcome(status, &error, outputs, Py_None);
        ferry_value_release(encoded);
    }
    encoder_clear(&state);
    return result;
}

static void model_dealloc(PyObject *self) {
    ferry_model_release(((model_object *)self)->model);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef model_methods[] = {
    {"run", AS_METHOD(model_run), METH_VARARGS, "Runs on a tuple of tensors, with a token."},
    {0},
};

PyTypeObject model_type = {
    TYPE_HEAD(model, "_native.Model", 0),
    .tp_doc = "Owns a reference to one of the library's compiled models.",
    .tp_methods = model_methods,
};
