// Errors of the library as Python exceptions.
#include "binding.h"
#include "value/decode.h"

PyObject *error_to_exception(const ferry_error *error, const ferry_value *details) {
    PyObject *decoded = details ? decode_value(details, Py_None) : Py_NewRef(Py_None);
    if (!decoded) {
        // A peer's unreadable details must not hide its error.
        PyErr_Clear();
        decoded = Py_NewRef(Py_None);
    }
    PyObject *message =
        PyUnicode_DecodeUTF8(error->message, (Py_ssize_t)strlen(error->message), "replace");
    return PyObject_CallFunction(hooks.make_error, "iNON", (int)error->code, message,
                                 error->may_have_run ? Py_True : Py_False, decoded);
}

static PyObject *raise_exception(PyObject *exception) {
    if (exception) {
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
        Py_DECREF(exception);
    }
    return NULL;
}

PyObject *raise_error(const ferry_error *error, const ferry_value *details) {
    return raise_exception(error_to_exception(error, details));
}

PyObject *raise_status(ferry_status code, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    PyObject *message = PyUnicode_FromFormatV(format, arguments);
    va_end(arguments);
    return raise_exception(
        PyObject_CallFunction(hooks.make_error, "iNOO", (int)code, message, Py_False, Py_None));
}

PyObject *take_exception(void) {
    PyObject *type = NULL;
    PyObject *exception = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    if (traceback) {
        PyException_SetTraceback(exception, traceback);
    }
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return exception;
}

void restore_exception(PyObject *exception) {
    if (exception) {
        PyErr_Restore(Py_NewRef(Py_TYPE(exception)), exception,
                      PyException_GetTraceback(exception));
    }
}
