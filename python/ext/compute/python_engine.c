// An engine that calls Python. The library never calls an engine under its lock, so these may take
// the GIL, on whichever thread they run.
#include "compute/engine.h"
#include "value/decode.h"
#include "value/encode.h"

#include <pthread.h>
#include <stdatomic.h>

// CPython ends a thread that takes the GIL during finalization, so none may enter by then.
static atomic_bool has_ended;
static atomic_long holder_count;

typedef struct gil_hold {
    PyGILState_STATE gil;
    PyObject *pending; // An exception that the thread was already passing on.
} gil_hold;

static bool take_gil(gil_hold *out_hold) {
    atomic_fetch_add(&holder_count, 1);
    if (atomic_load(&has_ended)) {
        atomic_fetch_sub(&holder_count, 1);
        return false;
    }
    out_hold->gil = PyGILState_Ensure();
    out_hold->pending = take_exception();
    return true;
}

static void release_gil(gil_hold *hold) {
    restore_exception(hold->pending);
    PyGILState_Release(hold->gil);
    atomic_fetch_sub(&holder_count, 1);
}

PyObject *python_engines_end(PyObject *module, PyObject *unused) {
    atomic_store(&has_ended, true);
    return PyLong_FromLong(atomic_load(&holder_count));
}

static ferry_status fail_exiting(ferry_error *error) {
    return ferry_fail(error, FERRY_UNAVAILABLE, "the interpreter is exiting");
}

// Clears the current exception. One of our own classes keeps its code.
static ferry_status fail_with_exception(ferry_error *error) {
    PyObject *exception = take_exception();
    PyObject *description =
        PyObject_CallFunctionObjArgs(hooks.describe_failure, exception, Py_True, NULL);
    int code = FERRY_UNKNOWN;
    const char *message = Py_TYPE(exception)->tp_name;
    PyObject *details = NULL;
    if (!description || !PyArg_ParseTuple(description, "isO", &code, &message, &details)) {
        PyErr_Clear();
    }
    ferry_status status = ferry_fail(error, (ferry_status)code, "%s", message);
    Py_XDECREF(description);
    Py_DECREF(exception);
    return status;
}

static PyObject *call_compile(PyObject *adapter, const ferry_model_source *source) {
    PyObject *specs = decode_and_release(
        FERRY_TUPLE(ferry_value_retain(source->inputs), ferry_value_retain(source->outputs)));
    if (!specs) {
        return NULL;
    }
    return PyObject_CallMethod(adapter, "compile", "y#yN", source->data,
                               (Py_ssize_t)source->size_bytes, source->path, specs);
}

static ferry_status compile(void *adapter, const ferry_model_source *source, void **out_program,
                            ferry_error *error) {
    gil_hold hold;
    if (!take_gil(&hold)) {
        return fail_exiting(error);
    }
    *out_program = call_compile(adapter, source);
    ferry_status status = *out_program ? FERRY_OK : fail_with_exception(error);
    release_gil(&hold);
    return status;
}

static void forward_cancel(void *cancel) {
    ferry_cancel_request(cancel);
}

// Python gets a token of its own, since it may keep that after the run.
static PyObject *call_run(PyObject *adapter, PyObject *program, PyObject *inputs,
                          ferry_cancel *cancel) {
    PyObject *token = PyObject_CallMethod(adapter, "make_token", NULL);
    if (!token) {
        return NULL;
    }
    ferry_cancel *inner = ((cancel_object *)token)->cancel;
    if (!ferry_cancel_set_hook(cancel, forward_cancel, inner)) {
        ferry_cancel_request(inner);
    }
    PyObject *outputs = PyObject_CallMethod(adapter, "run", "OOO", program, inputs, token);
    ferry_cancel_set_hook(cancel, NULL, NULL);
    Py_DECREF(token);
    return outputs;
}

static ferry_value *copy_outputs(PyObject *outputs) {
    encoder state = {0};
    ferry_value *borrowing = encode_value(&state, outputs, "outputs");
    ferry_value *owned = borrowing ? check_created(ferry_value_own(borrowing)) : NULL;
    ferry_value_release(borrowing);
    encoder_clear(&state);
    return owned;
}

static ferry_status run(void *adapter, void *program, const ferry_value *inputs,
                        ferry_cancel *cancel, ferry_value **out_outputs, ferry_error *error) {
    gil_hold hold;
    if (!take_gil(&hold)) {
        return fail_exiting(error);
    }
    PyObject *arrays = decode_and_release(ferry_value_own(inputs));
    PyObject *outputs = arrays ? call_run(adapter, program, arrays, cancel) : NULL;
    *out_outputs = outputs ? copy_outputs(outputs) : NULL;
    ferry_status status = *out_outputs ? FERRY_OK : fail_with_exception(error);
    Py_XDECREF(outputs);
    Py_XDECREF(arrays);
    release_gil(&hold);
    return status;
}

// Calls a method whose failure nobody waits for, and then drops `finished`.
static void finish(PyObject *adapter, const char *method, PyObject *finished) {
    gil_hold hold;
    if (!take_gil(&hold)) {
        return;
    }
    PyObject *result = finished == adapter ? PyObject_CallMethod(adapter, method, NULL)
                                           : PyObject_CallMethod(adapter, method, "(O)", finished);
    if (!result) {
        PyErr_WriteUnraisable(adapter);
    }
    Py_XDECREF(result);
    Py_DECREF(finished);
    release_gil(&hold);
}

static void release(void *adapter, void *program) {
    finish(adapter, "release", program);
}

static void close_engine(void *adapter) {
    finish(adapter, "close", adapter);
}

static void reset_after_fork(void) {
    atomic_store(&holder_count, 0);
}

bool python_engine_create(PyObject *adapter, ferry_engine **out_engine) {
    static const ferry_engine_ops ops = {
        .compile = compile, .run = run, .release = release, .close = close_engine};
    static bool has_fork_handler;
    if (!has_fork_handler) {
        has_fork_handler = pthread_atfork(NULL, NULL, reset_after_fork) == 0;
    }
    ferry_error error;
    if (ferry_engine_create(&ops, adapter, out_engine, &error) != FERRY_OK) {
        raise_error(&error, NULL);
        return false;
    }
    Py_INCREF(adapter);
    return true;
}
