#include "value/refusal.h"

#define MAX_PATH_SHOWN 60

ferry_value *refuse_type(encoder *state, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    state->refusal = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    return NULL;
}

ferry_value *refuse_limit(encoder *state, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    state->refusal = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    state->is_over_limit = true;
    return NULL;
}

void extend_path(encoder *state, PyObject *key, Py_ssize_t index) {
    if (!state->refusal) {
        return;
    }
    PyObject *path = NULL;
    if (!key) {
        path = PyUnicode_FromFormat("[%zd]%V", index, state->path, "");
    } else if (PyUnicode_Check(key)) {
        path = PyUnicode_FromFormat("[\"%U\"]%V", key, state->path, "");
    } else {
        path = PyUnicode_FromFormat("[%lld]%V", PyLong_AsLongLong(key), state->path, "");
    }
    Py_XSETREF(state->path, path);
    if (!path) {
        Py_CLEAR(state->refusal);
    }
}

ferry_value *raise_refusal(encoder *state, const char *root) {
    if (state->refusal && state->is_over_limit) {
        bool is_cut = state->path && PyUnicode_GET_LENGTH(state->path) > MAX_PATH_SHOWN;
        raise_status(FERRY_INVALID_ARGUMENT, "%s%.60V%s: %U", root, state->path, "",
                     is_cut ? "..." : "", state->refusal);
    } else if (state->refusal) {
        PyErr_Format(PyExc_TypeError, "%s%V: %U", root, state->path, "", state->refusal);
    }
    Py_CLEAR(state->refusal);
    Py_CLEAR(state->path);
    return NULL;
}

PyObject *call_hook(encoder *state, PyObject *hook, PyObject *object) {
    PyObject *result = PyObject_CallOneArg(hook, object);
    if (!result && PyErr_ExceptionMatches(PyExc_TypeError)) {
        PyObject *exception = take_exception();
        refuse_type(state, "%S", exception);
        Py_DECREF(exception);
    }
    return result;
}
