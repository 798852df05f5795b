#include "batch/failure.h"
#include "value/encode.h"

static bool describe(failure *out, PyObject *error, bool is_passed_on) {
    PyObject *description = PyObject_CallFunctionObjArgs(hooks.describe_failure, error,
                                                         is_passed_on ? Py_True : Py_False, NULL);
    int code = 0;
    const char *message = NULL;
    PyObject *details = NULL;
    out->details = NULL;
    if (description && PyArg_ParseTuple(description, "isO", &code, &message, &details)) {
        ferry_fail(&out->cause, (ferry_status)code, "%s", message);
        out->cause.may_have_run = true;
        // They are only text, which borrows nothing from the encoder.
        encoder state = {0};
        out->details = encode_value(&state, details, "details");
        encoder_clear(&state);
    }
    Py_XDECREF(description);
    return out->details != NULL;
}

bool failure_parse(failure *out, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"error", NULL};
    PyObject *error = NULL;
    return PyArg_ParseTupleAndKeywords(args, kwargs, "O:fail", names, &error) &&
           describe(out, error, true);
}

static void describe_somehow(failure *out, PyObject *exception, bool is_passed_on) {
    if (!describe(out, exception, is_passed_on)) {
        PyErr_Clear();
        ferry_fail(&out->cause, FERRY_UNKNOWN, "the handler raised %s",
                   Py_TYPE(exception)->tp_name);
        out->cause.may_have_run = true;
    }
}

void failure_from_raised(failure *out, PyObject *exception) {
    describe_somehow(out, exception, false);
}

void failure_from_entry(failure *out, PyObject *exception) {
    describe_somehow(out, exception, true);
}

ferry_value *encode_failure(ferry_batch *batch, PyObject *exception) {
    failure entry;
    if (!describe(&entry, exception, true)) {
        return NULL;
    }
    ferry_value *leaf = ferry_batch_failure_create(batch, &entry.cause, entry.details);
    ferry_value_release(entry.details);
    return check_created(leaf);
}
