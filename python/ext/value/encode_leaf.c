// Ints, strings, bytes, keys and specs as values.
#include "value/encode.h"
#include "value/refusal.h"

// Through int's own methods, which a subclass cannot have replaced.
static ferry_value *encode_wide_int(encoder *state, PyObject *object, bool is_negative) {
    ferry_wide_int number = {.is_negative = is_negative};
    PyObject *magnitude = PyLong_Type.tp_as_number->nb_absolute(object);
    PyObject *bytes = magnitude ? PyObject_CallMethod(magnitude, "to_bytes", "is",
                                                      (int)sizeof number.magnitude, "little")
                                : NULL;
    Py_XDECREF(magnitude);
    if (!bytes) {
        if (!PyErr_ExceptionMatches(PyExc_OverflowError)) {
            return NULL;
        }
        PyErr_Clear();
        return refuse_type(state, "cannot send an int that does not fit in 256 bits");
    }
    memcpy(number.magnitude, PyBytes_AS_STRING(bytes), sizeof number.magnitude);
    Py_DECREF(bytes);
    return check_created(ferry_wide_int_create(number));
}

HOT ferry_value *encode_int(encoder *state, PyObject *object) {
    int overflow = 0;
    long long number = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow) {
        return encode_wide_int(state, object, overflow < 0);
    }
    return check_created(ferry_int_create(number));
}

HOT ferry_value *encode_string(encoder *state, PyObject *object) {
    if (PyUnicode_IS_COMPACT_ASCII(object)) {
        size_t size_bytes = (size_t)PyUnicode_GET_LENGTH(object);
        state->size_bytes += size_bytes;
        return check_created(ferry_string_create_sized(PyUnicode_DATA(object), size_bytes));
    }
    PyObject *utf8 = PyUnicode_AsEncodedString(object, "utf-8", "surrogatepass");
    if (!utf8) {
        return NULL;
    }
    size_t size_bytes = (size_t)PyBytes_GET_SIZE(utf8);
    state->size_bytes += size_bytes;
    ferry_value *value = ferry_string_create_sized(PyBytes_AS_STRING(utf8), size_bytes);
    Py_DECREF(utf8);
    return check_created(value);
}

ferry_value *encode_bytes(encoder *state, PyObject *object) {
    size_t size_bytes = (size_t)PyBytes_GET_SIZE(object);
    state->size_bytes += size_bytes;
    return check_created(ferry_bytes_create(PyBytes_AS_STRING(object), size_bytes));
}

ferry_value *encode_plain_key(encoder *state, PyObject *key) {
    if (PyUnicode_Check(key)) {
        return encode_string(state, key);
    }
    int overflow = 0;
    long long number = PyLong_AsLongLongAndOverflow(key, &overflow);
    return overflow ? refuse_type(state, "a key that is an int must fit in 64 bits")
                    : check_created(ferry_int_create(number));
}

ferry_value *encode_spec(PyObject *form) {
    int64_t shape[FERRY_MAX_RANK] = {0};
    const char *names[FERRY_MAX_RANK] = {0};
    size_t rank = (size_t)Py_MIN(PyTuple_GET_SIZE(form) - 1, FERRY_MAX_RANK);
    for (size_t axis = 0; axis < rank; axis++) {
        PyObject *entry = PyTuple_GET_ITEM(form, axis + 1);
        if (!PyUnicode_Check(entry)) {
            shape[axis] = PyLong_AsLongLong(entry);
        } else if (!(names[axis] = PyUnicode_AsUTF8(entry))) {
            return NULL;
        }
    }
    ferry_dtype dtype = (ferry_dtype)PyLong_AsLong(PyTuple_GET_ITEM(form, 0));
    return check_created(ferry_spec_create_named(dtype, rank, shape, names));
}
