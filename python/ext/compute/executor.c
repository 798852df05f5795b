#include "compute/executor.h"
#include "compute/engine.h"
#include "notices.h"
#include "rpc/listener.h"
#include "value/decode.h"

#include <sys/eventfd.h>

// Events beyond this are counted and dropped until the reader catches up.
#define MAX_WAITING_EVENTS 262144

typedef struct waiting_event {
    struct waiting_event *next;
    ferry_trace_event event; // Its strings are in `text`.
    char text[];
} waiting_event;

static void on_trace(void *context, const ferry_trace_event *event) {
    executor_object *self = context;
    size_t operation_bytes = strlen(event->operation) + 1;
    size_t detail_bytes = strlen(event->detail) + 1;
    waiting_event *entry = self->event_count < MAX_WAITING_EVENTS
                               ? malloc(sizeof *entry + operation_bytes + detail_bytes)
                               : NULL;
    if (!entry) {
        self->dropped_count++;
        return;
    }
    entry->next = NULL;
    entry->event = *event;
    entry->event.operation = memcpy(entry->text, event->operation, operation_bytes);
    entry->event.detail = memcpy(entry->text + operation_bytes, event->detail, detail_bytes);
    *(self->last ? &self->last->next : &self->first) = entry;
    self->last = entry;
    if (self->event_count++ == 0) {
        eventfd_write(self->wake_fd, 1);
    }
}

static void free_events(waiting_event *entry) {
    while (entry) {
        waiting_event *next = entry->next;
        free(entry);
        entry = next;
    }
}

static PyObject *decode_event(const ferry_trace_event *event) {
    PyObject *detail =
        PyUnicode_DecodeUTF8(event->detail, (Py_ssize_t)strlen(event->detail), "replace");
    return Py_BuildValue("sNKid", event->operation, detail, (unsigned long long)event->ref.id,
                         (int)event->status, (double)event->duration_ns / (double)FERRY_SECOND);
}

static PyObject *executor_drain(executor_object *self, PyObject *unused) {
    ferry_lock();
    waiting_event *first = self->first;
    size_t dropped_count = self->dropped_count;
    self->first = NULL;
    self->last = NULL;
    self->event_count = 0;
    self->dropped_count = 0;
    ferry_unlock();
    PyObject *list = PyList_New(0);
    for (const waiting_event *entry = first; list && entry; entry = entry->next) {
        PyObject *item = decode_event(&entry->event);
        if (!item || PyList_Append(list, item) < 0) {
            Py_CLEAR(list);
        }
        Py_XDECREF(item);
    }
    free_events(first);
    return Py_BuildValue("Nn", list, (Py_ssize_t)dropped_count);
}

static bool executor_open(executor_object *self, PyObject *args) {
    engine_object *engine = NULL;
    unsigned long long max_bytes = 0;
    unsigned long long cache_bytes = 0;
    PyObject *dialing = NULL;
    ferry_tls_options tls;
    ferry_client_options client_options;
    ferry_executor_options options = {.client_options = &client_options, .trace_context = self};
    if (!PyArg_ParseTuple(args, "O!KKiO", &engine_type, &engine, &max_bytes, &cache_bytes,
                          &self->wake_fd, &dialing) ||
        !parse_dialing(dialing, &tls, &client_options) || !ensure_callback_thread()) {
        return false;
    }
    options.engine = engine->engine;
    options.max_bytes = max_bytes;
    options.cache_bytes = cache_bytes;
    options.trace = self->wake_fd < 0 ? NULL : on_trace;
    ferry_error error;
    return check_status(ferry_executor_create(&options, &self->executor, &error), &error);
}

static PyObject *executor_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *self = type->tp_alloc(type, 0);
    if (self && !executor_open((executor_object *)self, args)) {
        Py_CLEAR(self);
    }
    return self;
}

// Others may still hold the executor, and only closing it ends the calls of `on_trace`.
static void executor_dealloc(PyObject *object) {
    executor_object *self = (executor_object *)object;
    if (self->executor) {
        PyObject *exception = take_exception();
        ferry_error ignored;
        WITHOUT_GIL(ferry_executor_close(self->executor, ferry_now_ns(), &ignored);
                    ferry_executor_release(self->executor));
        restore_exception(exception);
    }
    free_events(self->first);
    Py_TYPE(object)->tp_free(object);
}

static PyObject *executor_close(executor_object *self, PyObject *timeout) {
    int64_t deadline_ns = 0;
    if (!parse_deadline(timeout, FERRY_FOREVER, &deadline_ns)) {
        return NULL;
    }
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_executor_close(self->executor, deadline_ns, &error));
    return PyErr_Occurred() ? NULL : PyBool_FromLong(status == FERRY_OK);
}

static PyObject *executor_mount(executor_object *self, PyObject *args) {
    listener_object *listener = NULL;
    PyObject *name = NULL;
    const char *name_text = NULL;
    if (!PyArg_ParseTuple(args, "O!O", &listener_type, &listener, &name) ||
        !parse_text(name, "a service's name", &name_text)) {
        return NULL;
    }
    ferry_error error;
    ferry_status status = ferry_executor_mount(self->executor, listener->server, name_text, &error);
    return check_status(status, &error) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *executor_set_dialing(executor_object *self, PyObject *args) {
    const char *address = NULL;
    PyObject *dialing = NULL;
    ferry_tls_options tls;
    ferry_client_options options;
    if (!PyArg_ParseTuple(args, "sO", &address, &dialing) ||
        !parse_dialing(dialing, &tls, &options)) {
        return NULL;
    }
    ferry_error error;
    ferry_status status =
        ferry_executor_set_client_options(self->executor, address, &options, &error);
    return check_status(status, &error) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *executor_hang_up(executor_object *self, PyObject *address) {
    const char *text = NULL;
    if (!parse_text(address, "address", &text)) {
        return NULL;
    }
    ferry_executor_hang_up(self->executor, text);
    Py_RETURN_NONE;
}

static PyObject *executor_stats(executor_object *self, PyObject *unused) {
    return decode_and_release(ferry_executor_stats(self->executor));
}

static PyMethodDef executor_methods[] = {
    {"close", AS_METHOD(executor_close), METH_O, "Closes, and says whether all graphs stopped."},
    {"drain", AS_METHOD(executor_drain), METH_NOARGS, "Takes the events, and counts lost ones."},
    {"hang_up", AS_METHOD(executor_hang_up), METH_O, "Ends its connection to an address."},
    {"mount", AS_METHOD(executor_mount), METH_VARARGS, "Binds its methods on a server."},
    {"set_dialing", AS_METHOD(executor_set_dialing), METH_VARARGS, "How to dial one address."},
    {"stats", AS_METHOD(executor_stats), METH_NOARGS, "The executor's counts."},
    {0},
};

PyTypeObject executor_type = {
    TYPE_HEAD(executor, "_native.Executor", 0),
    .tp_doc = "Owns the library's executor.",
    .tp_new = executor_new,
    .tp_methods = executor_methods,
};
