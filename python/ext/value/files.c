#include "value/files.h"
#include "value/decode.h"
#include "value/encode.h"

PyObject *save_value(PyObject *module, PyObject *args) {
    const char *path = NULL;
    PyObject *object = NULL;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "yOO&", &path, &object, to_deadline, &deadline_ns)) {
        return NULL;
    }
    encoder state = {0};
    ferry_value *value = encode_value(&state, object, "value");
    ferry_error error;
    ferry_status status = FERRY_OK;
    if (value) {
        WITHOUT_GIL(status = ferry_value_save(value, path, deadline_ns, &error));
    }
    ferry_value_release(value);
    encoder_clear(&state);
    return decode_outcome(status, &error, NULL, Py_None);
}

PyObject *load_value(PyObject *module, PyObject *args) {
    const char *path = NULL;
    PyObject *converter = NULL;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "yOO&", &path, &converter, to_deadline, &deadline_ns)) {
        return NULL;
    }
    ferry_value *value = NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_value_load(path, deadline_ns, &value, &error));
    return decode_outcome(status, &error, value, converter);
}
