#include "batch/run.h"
#include "batch/batch.h"
#include "batch/context.h"
#include "batch/steps.h"
#include "notices.h"

// One thread at a time uses it.
typedef struct run_object {
    PyObject_HEAD
    ferry_batch *batch;  // NULL once it is closed, or has opened a stream.
    notice *abandonment; // While it is watched and has callers. Under the library's lock.
} run_object;

PyObject *run_wrap(ferry_batch *batch) {
    run_object *self = (run_object *)run_type.tp_alloc(&run_type, 0);
    if (!self) {
        ferry_batch_destroy(batch);
        return NULL;
    }
    self->batch = batch;
    return (PyObject *)self;
}

static bool check_open(const run_object *self) {
    return self->batch || raise_status(FERRY_FAILED_PRECONDITION, "this run is closed");
}

static void on_abandoned(void *context) {
    run_object *self = context;
    notice_post(self->abandonment);
    self->abandonment = NULL;
}

static void stop_watching(run_object *self) {
    ferry_lock();
    if (self->abandonment) {
        ferry_batch_on_abandoned(self->batch, NULL, NULL);
        notice_discard(self->abandonment);
        self->abandonment = NULL;
    }
    ferry_unlock();
}

static ferry_batch *take_batch(run_object *self) {
    stop_watching(self);
    ferry_batch *batch = self->batch;
    self->batch = NULL;
    return batch;
}

void run_abort(PyObject *run) {
    ferry_batch *batch = take_batch((run_object *)run);
    if (batch) {
        batch_send_exception(batch);
        ferry_batch_destroy(batch);
    }
}

static PyObject *run_watch(run_object *self, PyObject *args) {
    PyObject *notices = NULL;
    long long ticket = 0;
    if (!PyArg_ParseTuple(args, "O!L", &notice_queue_type, &notices, &ticket) ||
        !check_open(self)) {
        return NULL;
    }
    stop_watching(self);
    self->abandonment = notice_create(notices, ticket);
    if (!self->abandonment) {
        return NULL;
    }
    ferry_batch_on_abandoned(self->batch, on_abandoned, self);
    Py_RETURN_NONE;
}

static PyObject *run_reply(run_object *self, PyObject *result) {
    if (!check_open(self)) {
        return NULL;
    }
    stop_watching(self);
    if (ferry_batch_kind_of(self->batch) == FERRY_BATCH_STEP) {
        steps_send(self->batch, &result);
    } else if (!batch_send_result(self->batch, result)) {
        PyErr_Clear();
    }
    Py_RETURN_NONE;
}

static PyObject *run_fail(run_object *self, PyObject *exception) {
    if (!check_open(self)) {
        return NULL;
    }
    stop_watching(self);
    batch_send_failure(self->batch, exception);
    Py_RETURN_NONE;
}

static PyObject *run_open_stream(run_object *self, PyObject *state) {
    if (!check_open(self)) {
        return NULL;
    }
    steps_open(take_batch(self), state);
    Py_RETURN_NONE;
}

static PyObject *run_repeat(run_object *self, PyObject *unused) {
    return PyBool_FromLong(self->batch && ferry_step_repeat(self->batch));
}

static PyObject *run_context(run_object *self, PyObject *unused) {
    PyObject *cache = NULL;
    PyObject *context = check_open(self) ? context_get(self->batch, &cache) : NULL;
    Py_XDECREF(cache);
    return context;
}

static PyObject *run_close(run_object *self, PyObject *unused) {
    ferry_batch_destroy(take_batch(self));
    Py_RETURN_NONE;
}

static void run_dealloc(PyObject *self) {
    ferry_batch_destroy(take_batch((run_object *)self));
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef run_methods[] = {
    {"close", AS_METHOD(run_close), METH_NOARGS, "Lets go of the batch."},
    {"context", AS_METHOD(run_context), METH_NOARGS, "The Context of its calls."},
    {"fail", AS_METHOD(run_fail), METH_O, "Fails its calls with what the handler raised."},
    {"open_stream", AS_METHOD(run_open_stream), METH_O, "Answers with a stream of this state."},
    {"repeat", AS_METHOD(run_repeat), METH_NOARGS, "Whether a step may go on as the next one."},
    {"reply", AS_METHOD(run_reply), METH_O, "Sends the calls' result, or a step's one entry."},
    {"watch", AS_METHOD(run_watch), METH_VARARGS,
     "Posts a ticket if every caller goes before the next answer."},
    {0},
};

PyTypeObject run_type = {
    TYPE_HEAD(run, "_native.Run", Py_TPFLAGS_DISALLOW_INSTANTIATION),
    .tp_doc = "Owns a batch of a handler that does not answer at once.",
    .tp_methods = run_methods,
};
