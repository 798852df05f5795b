// The loop of a handler's thread.
#include "batch/batch.h"
#include "batch/context.h"
#include "batch/queue.h"
#include "value/decode.h"

#include <pthread.h>

// A thread that waits for the GIL wakes every 5 ms. So that a stop is not quadratic in its threads,
// they come back for it one at a time.
static pthread_mutex_t ending = PTHREAD_MUTEX_INITIALIZER;

// What the handler on this thread runs for, and its Context once that was asked for.
typedef struct running_handler {
    ferry_batch *batch;
    PyObject *context;
} running_handler;

static _Thread_local running_handler running;

static void reset_in_child(void) {
    ending = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

// Without the GIL. After FERRY_OUT_OF_RANGE the caller holds `ending`.
static ferry_status next_batch(ferry_queue *queue, int64_t max_wait_ns, ferry_batch **out_batch,
                               ferry_error *error) {
    ferry_status status = ferry_queue_get(queue, max_wait_ns, FERRY_FOREVER, out_batch, error);
    if (status == FERRY_OUT_OF_RANGE) {
        pthread_mutex_lock(&ending);
    }
    return status;
}

static PyObject *call_handler(PyObject *handler, const ferry_batch *batch, PyObject *converter) {
    PyObject *args = decode_value(ferry_batch_args(batch), converter);
    if (!args) {
        return NULL;
    }
    const ferry_value *keywords = ferry_batch_kwargs(batch);
    PyObject *kwargs = keywords ? decode_value(keywords, converter) : NULL;
    PyObject *result = kwargs || !keywords ? PyObject_Call(handler, args, kwargs) : NULL;
    Py_DECREF(args);
    Py_XDECREF(kwargs);
    return result;
}

// Whatever goes wrong is the callers' to know, and ends with this batch.
static void answer(PyObject *handler, ferry_batch *batch, PyObject *converter) {
    running.batch = batch;
    PyObject *result = call_handler(handler, batch, converter);
    running.batch = NULL;
    Py_CLEAR(running.context);
    if (!result) {
        batch_send_exception(batch);
    }
    if (!result || !batch_send_result(batch, result)) {
        PyErr_Clear();
    }
    Py_XDECREF(result);
    ferry_batch_destroy(batch);
}

PyObject *current_context(PyObject *module, PyObject *unused) {
    if (!running.batch) {
        return raise_status(FERRY_FAILED_PRECONDITION,
                            "context() works only in a handler, on its own thread; hand its result "
                            "to other threads, and use batch.context with a BatchQueue");
    }
    return context_get(running.batch, &running.context);
}

PyObject *serve(PyObject *module, PyObject *args) {
    queue_object *source = NULL;
    PyObject *handler = NULL;
    PyObject *max_wait = NULL;
    int64_t max_wait_ns = 0;
    if (!PyArg_ParseTuple(args, "O!OO", &queue_type, &source, &handler, &max_wait) ||
        !parse_duration(max_wait, "max_wait", &max_wait_ns)) {
        return NULL;
    }
    static bool has_fork_handler;
    if (!has_fork_handler) {
        has_fork_handler = pthread_atfork(NULL, NULL, reset_in_child) == 0;
    }
    ferry_queue_start_alone(source->queue);
    for (;;) {
        ferry_batch *batch = NULL;
        ferry_error error;
        ferry_status status = FERRY_OK;
        WITHOUT_GIL(status = next_batch(source->queue, max_wait_ns, &batch, &error));
        if (status == FERRY_OUT_OF_RANGE) {
            pthread_mutex_unlock(&ending);
            Py_RETURN_NONE;
        }
        if (!check_status(status, &error)) {
            ferry_batch_destroy(batch);
            return NULL;
        }
        answer(handler, batch, source->converter);
    }
}
