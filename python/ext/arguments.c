// Checks of the arguments that users give: times, counts and names.
#include "binding.h"

#include <math.h>

// About 127 years. Anything longer means for ever, and anything shorter can be added to the clock.
#define MAX_SECONDS 4e9

bool parse_duration(PyObject *seconds, const char *name, int64_t *out_ns) {
    double number = PyFloat_AsDouble(seconds);
    if (number == -1.0 && PyErr_Occurred()) {
        if (PyErr_ExceptionMatches(PyExc_TypeError)) {
            PyErr_Format(PyExc_TypeError, "%s must be a number of seconds, not %s", name,
                         Py_TYPE(seconds)->tp_name);
        }
        return false;
    }
    if (isnan(number) || number < 0) {
        raise_status(FERRY_INVALID_ARGUMENT, "%s must be 0 or more seconds, not %R", name, seconds);
        return false;
    }
    *out_ns = number > MAX_SECONDS ? FERRY_FOREVER : (int64_t)(number * (double)FERRY_SECOND);
    return true;
}

bool parse_peer_timeout(PyObject *seconds, int64_t *out_ns) {
    if (!parse_duration(seconds, "peer_timeout", out_ns)) {
        return false;
    }
    if (*out_ns == 0) {
        raise_status(FERRY_INVALID_ARGUMENT, "peer_timeout must be above 0; math.inf turns it off");
    }
    return *out_ns > 0;
}

bool parse_timeout(PyObject *timeout, int64_t *out_ns) {
    *out_ns = FERRY_FOREVER;
    return timeout == Py_None || parse_duration(timeout, "timeout", out_ns);
}

bool parse_deadline(PyObject *timeout, int64_t default_ns, int64_t *out_deadline_ns) {
    int64_t timeout_ns = default_ns;
    if (timeout && timeout != Py_None && !parse_duration(timeout, "timeout", &timeout_ns)) {
        return false;
    }
    *out_deadline_ns = ferry_deadline_after(timeout_ns);
    return true;
}

// A new reference to an int, for one or for a float without a fraction.
static PyObject *as_whole_number(PyObject *number, const char *name) {
    if (PyFloat_Check(number)) {
        double real = PyFloat_AS_DOUBLE(number);
        return isfinite(real) && real == floor(real)
                   ? PyLong_FromDouble(real)
                   : PyErr_Format(PyExc_TypeError, "%s must be an int, not %R", name, number);
    }
    if (PyBool_Check(number) || !PyIndex_Check(number)) {
        return PyErr_Format(PyExc_TypeError, "%s must be an int, not %s", name,
                            Py_TYPE(number)->tp_name);
    }
    return PyNumber_Index(number);
}

bool parse_count(PyObject *number, const char *name, size_t *out_count) {
    PyObject *whole = as_whole_number(number, name);
    Py_ssize_t count = whole ? PyNumber_AsSsize_t(whole, NULL) : -1;
    Py_XDECREF(whole);
    if (count == -1 && PyErr_Occurred()) {
        return false;
    }
    if (count < 1) {
        raise_status(FERRY_INVALID_ARGUMENT, "%s must be at least 1, not %R", name, number);
        return false;
    }
    *out_count = (size_t)count;
    return true;
}

bool parse_text(PyObject *text, const char *name, const char **out_text) {
    if (!PyUnicode_Check(text)) {
        PyErr_Format(PyExc_TypeError, "%s must be a str, not %s", name, Py_TYPE(text)->tp_name);
        return false;
    }
    Py_ssize_t size_bytes = 0;
    *out_text = PyUnicode_AsUTF8AndSize(text, &size_bytes);
    if (!*out_text) {
        return false;
    }
    if (strlen(*out_text) != (size_t)size_bytes) {
        raise_status(FERRY_INVALID_ARGUMENT, "%s must not contain a zero byte", name);
        return false;
    }
    return true;
}

bool parse_optional_text(PyObject *text, const char *name, const char **out_text) {
    *out_text = NULL;
    return text == Py_None || parse_text(text, name, out_text);
}

int to_deadline(PyObject *timeout, void *out_deadline_ns) {
    return parse_deadline(timeout, FERRY_FOREVER, out_deadline_ns);
}

int to_name(PyObject *name, void *out_text) {
    return parse_text(name, "name", (const char **)out_text);
}

bool parse_tls(PyObject *tls, ferry_tls_options *storage, const ferry_tls_options **out_tls) {
    *storage = (ferry_tls_options){0};
    *out_tls = tls == Py_None ? NULL : storage;
    Py_ssize_t size = 0;
    return tls == Py_None || PyArg_ParseTuple(tls, "z#z#z#z;server_name must be a str",
                                              &storage->cert_file, &size, &storage->key_file, &size,
                                              &storage->ca_file, &size, &storage->server_name);
}

bool parse_dialing(PyObject *dialing, ferry_tls_options *tls_storage,
                   ferry_client_options *out_options) {
    PyObject *connect_timeout = NULL;
    PyObject *token = NULL;
    int shared_memory = 0;
    PyObject *max_message_bytes = NULL;
    PyObject *peer_timeout = NULL;
    PyObject *tls = NULL;
    size_t max_bytes = 0;
    *out_options = (ferry_client_options){0};
    if (!PyArg_ParseTuple(dialing, "OOpOOO", &connect_timeout, &token, &shared_memory,
                          &max_message_bytes, &peer_timeout, &tls) ||
        !parse_tls(tls, tls_storage, &out_options->tls) ||
        !parse_duration(connect_timeout, "connect_timeout", &out_options->connect_timeout_ns) ||
        !parse_optional_text(token, "token", &out_options->token) ||
        !parse_count(max_message_bytes, "max_message_bytes", &max_bytes) ||
        !parse_peer_timeout(peer_timeout, &out_options->peer_timeout_ns)) {
        return false;
    }
    if (out_options->connect_timeout_ns == 0) {
        raise_status(FERRY_INVALID_ARGUMENT,
                     "connect_timeout must be above 0: connecting takes time");
        return false;
    }
    out_options->no_shared_memory = !shared_memory;
    out_options->max_message_bytes = max_bytes;
    return true;
}

// -1 if there is none of that name.
static Py_ssize_t find_parameter(const parameter_list *parameters, PyObject *keyword) {
    for (size_t slot = 0; slot < Py_ARRAY_LENGTH(parameters->names); slot++) {
        const char *name = parameters->names[slot];
        if (name && PyUnicode_CompareWithASCIIString(keyword, name) == 0) {
            return (Py_ssize_t)slot;
        }
    }
    return -1;
}

bool parse_parameters(const parameter_list *parameters, PyObject *const *args, Py_ssize_t count,
                      PyObject *keywords, PyObject **out_values) {
    if (count > parameters->positional_count) {
        PyErr_Format(PyExc_TypeError, "%s() takes at most %zd positional arguments (%zd given)",
                     parameters->function, parameters->positional_count, count);
        return false;
    }
    for (Py_ssize_t index = 0; index < count; index++) {
        out_values[index] = args[index];
    }
    for (Py_ssize_t index = 0; keywords && index < PyTuple_GET_SIZE(keywords); index++) {
        PyObject *keyword = PyTuple_GET_ITEM(keywords, index);
        Py_ssize_t slot = find_parameter(parameters, keyword);
        if (slot < count) {
            PyErr_Format(PyExc_TypeError, "%s() got an unexpected or repeated argument %R",
                         parameters->function, keyword);
            return false;
        }
        out_values[slot] = args[count + index];
    }
    return true;
}
