#include "rpc/listener.h"
#include "batch/queue.h"
#include "notices.h"
#include "rpc/method_options.h"
#include "value/decode.h"

#include <errno.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

// None asks for it where the build has it.
static bool install_grpc(ferry_server *server, PyObject *choice) {
    if (choice != Py_None && !PyBool_Check(choice)) {
        PyErr_Format(PyExc_TypeError, "grpc must be True, False or None, not %s",
                     Py_TYPE(choice)->tp_name);
        return false;
    }
    ferry_error error;
    ferry_status status = Py_IsFalse(choice) ? FERRY_OK : ferry_grpc_install(server, &error);
    return (status == FERRY_UNIMPLEMENTED && choice == Py_None) || check_status(status, &error);
}

static bool listener_open(listener_object *self, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"address",
                            "token",
                            "insecure",
                            "max_message_bytes",
                            "max_buffered_bytes",
                            "peer_timeout",
                            "advertise",
                            "tls",
                            "grpc",
                            NULL};
    PyObject *address = NULL;
    PyObject *token = NULL;
    int insecure = 0;
    PyObject *max_message_bytes = NULL;
    PyObject *max_buffered_bytes = NULL;
    PyObject *peer_timeout = NULL;
    PyObject *advertise = NULL;
    PyObject *tls = NULL;
    PyObject *grpc = NULL;
    ferry_tls_options tls_options;
    const char *address_text = NULL;
    size_t message_bytes = 0;
    size_t buffered_bytes = 0;
    ferry_server_options options = {0};
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "OOpOOOOOO", names, &address, &token, &insecure,
                                     &max_message_bytes, &max_buffered_bytes, &peer_timeout,
                                     &advertise, &tls, &grpc) ||
        !parse_tls(tls, &tls_options, &options.tls) ||
        !parse_optional_text(advertise, "advertise", &options.advertise) ||
        !parse_text(address, "address", &address_text) ||
        !parse_optional_text(token, "token", &options.token) ||
        !parse_count(max_message_bytes, "max_message_bytes", &message_bytes) ||
        !parse_count(max_buffered_bytes, "max_buffered_bytes", &buffered_bytes) ||
        !parse_peer_timeout(peer_timeout, &options.peer_timeout_ns)) {
        return false;
    }
    options.insecure = insecure;
    options.max_message_bytes = message_bytes;
    options.max_buffered_bytes = buffered_bytes;
    ferry_error error;
    return check_status(ferry_server_create(address_text, &options, &self->server, &error),
                        &error) &&
           install_grpc(self->server, grpc);
}

static PyObject *listener_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    PyObject *self = type->tp_alloc(type, 0);
    if (self && !listener_open((listener_object *)self, args, kwargs)) {
        Py_CLEAR(self);
    }
    return self;
}

static void listener_dealloc(PyObject *self) {
    PyObject *exception = take_exception();
    WITHOUT_GIL(ferry_server_destroy(((listener_object *)self)->server));
    if (PyErr_Occurred()) {
        PyErr_WriteUnraisable(NULL);
    }
    restore_exception(exception);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *listener_bind_queue(listener_object *self, PyObject *args, PyObject *kwargs) {
    PyObject *name = NULL;
    queue_object *queue = NULL;
    const char *name_text = NULL;
    if (!PyArg_ParseTuple(args, "OO!", &name, &queue_type, &queue) ||
        !parse_text(name, "a method's name", &name_text)) {
        return NULL;
    }
    method_options parsed;
    ferry_error error;
    bool is_bound = method_options_parse(&parsed, kwargs) &&
                    check_status(ferry_server_bind_queue(self->server, name_text, queue->queue,
                                                         &parsed.options, &error),
                                 &error);
    method_options_clear(&parsed);
    return is_bound ? Py_NewRef(Py_None) : NULL;
}

static PyObject *listener_start(listener_object *self, PyObject *unused) {
    if (!ensure_callback_thread()) {
        return NULL;
    }
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_server_start(self->server, &error));
    return check_status(status, &error) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *listener_stop(listener_object *self, PyObject *grace) {
    int64_t grace_ns = 0;
    if (!parse_duration(grace, "grace", &grace_ns)) {
        return NULL;
    }
    WITHOUT_GIL(ferry_server_stop(self->server, grace_ns));
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static void stop_on_sigterm(ferry_server *server, int fd, int64_t grace_ns) {
    // The byte says that this thread has let go of the GIL.
    if (send(fd, "", 1, MSG_NOSIGNAL) < 0) {
        return;
    }
    for (unsigned char number = 0; number != SIGTERM;) {
        ssize_t size = read(fd, &number, 1);
        if (size == 0 || (size < 0 && errno != EINTR)) {
            return;
        }
    }
    ferry_server_stop(server, grace_ns);
}

// It needs the GIL neither to notice the signal nor to stop.
static PyObject *listener_stop_on_sigterm(listener_object *self, PyObject *args) {
    int fd = 0;
    PyObject *grace = NULL;
    int64_t grace_ns = 0;
    if (!PyArg_ParseTuple(args, "iO", &fd, &grace) || !parse_duration(grace, "grace", &grace_ns)) {
        return NULL;
    }
    WITHOUT_GIL(stop_on_sigterm(self->server, fd, grace_ns));
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *listener_set_ready(listener_object *self, PyObject *is_ready) {
    ferry_server_set_ready(self->server, Py_IsTrue(is_ready));
    Py_RETURN_NONE;
}

static PyObject *listener_is_ready(listener_object *self, PyObject *unused) {
    return PyBool_FromLong(ferry_server_is_ready(self->server));
}

static PyObject *listener_wait(listener_object *self, PyObject *timeout) {
    int64_t deadline_ns = 0;
    if (!parse_deadline(timeout, FERRY_FOREVER, &deadline_ns)) {
        return NULL;
    }
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_server_wait(self->server, deadline_ns, &error));
    return check_status(status, &error) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *listener_wait_replaced(listener_object *self, PyObject *name) {
    const char *text = NULL;
    if (!parse_text(name, "a method's name", &text)) {
        return NULL;
    }
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_server_wait_replaced(self->server, text, FERRY_FOREVER, &error));
    return check_status(status, &error) ? Py_NewRef(Py_None) : NULL;
}

// Success sets the first item of a list, since Ctrl-C can come between this and its result's use.
static PyObject *listener_pause(listener_object *self, PyObject *args) {
    PyObject *has_paused = NULL;
    const char *name = NULL;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "sO&O!:paused", &name, to_deadline, &deadline_ns, &PyList_Type,
                          &has_paused)) {
        return NULL;
    }
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_server_pause(self->server, name, deadline_ns, &error));
    if (status == FERRY_OK) {
        PyList_SetItem(has_paused, 0, Py_NewRef(Py_True));
    }
    return check_status(status, &error) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *listener_resume(listener_object *self, PyObject *name) {
    const char *text = NULL;
    if (!parse_text(name, "a method's name", &text)) {
        return NULL;
    }
    ferry_server_resume(self->server, text);
    Py_RETURN_NONE;
}

static PyObject *listener_address(listener_object *self, PyObject *unused) {
    return PyUnicode_FromString(ferry_server_address(self->server));
}

static PyObject *listener_port(listener_object *self, PyObject *unused) {
    return PyLong_FromLong(ferry_server_port(self->server));
}

static PyObject *listener_is_exposed(listener_object *self, PyObject *unused) {
    return PyBool_FromLong(ferry_server_is_exposed(self->server));
}

static PyObject *listener_stats(listener_object *self, PyObject *with_buckets) {
    ferry_value *(*report)(ferry_server *) =
        Py_IsTrue(with_buckets) ? ferry_server_histograms : ferry_server_stats;
    ferry_value *stats = NULL;
    WITHOUT_GIL(stats = report(self->server)); // A parent waits for its workers.
    if (PyErr_Occurred()) {
        ferry_value_release(stats);
        return NULL;
    }
    return decode_and_release(stats);
}

static PyMethodDef listener_methods[] = {
    {"bind_queue", AS_METHOD(listener_bind_queue), METH_VARARGS | METH_KEYWORDS,
     "Sends a name's calls to a queue."},
    {"start", AS_METHOD(listener_start), METH_NOARGS, "Starts to listen."},
    {"stop", AS_METHOD(listener_stop), METH_O, "Stops, giving accepted calls some seconds."},
    {"stop_on_sigterm", AS_METHOD(listener_stop_on_sigterm), METH_VARARGS,
     "Reads signals' numbers from a socket until it ends, and stops at SIGTERM."},
    {"set_ready", AS_METHOD(listener_set_ready), METH_O, "Says whether calls should come."},
    {"is_ready", AS_METHOD(listener_is_ready), METH_NOARGS, "What probes are told."},
    {"wait", AS_METHOD(listener_wait), METH_O, "Waits until the server has stopped."},
    {"wait_replaced", AS_METHOD(listener_wait_replaced), METH_O,
     "Waits until a name's earlier methods have ended."},
    {"pause", AS_METHOD(listener_pause), METH_VARARGS,
     "Holds a name's batches, and waits for those that run."},
    {"resume", AS_METHOD(listener_resume), METH_O, "Ends a pause."},
    {"address", AS_METHOD(listener_address), METH_NOARGS, "What clients dial."},
    {"port", AS_METHOD(listener_port), METH_NOARGS, "The port in use."},
    {"is_exposed", AS_METHOD(listener_is_exposed), METH_NOARGS, "Whether anybody may call."},
    {"stats", AS_METHOD(listener_stats), METH_O, "The statistics, with or without buckets."},
    {0},
};

PyTypeObject listener_type = {
    TYPE_HEAD(listener, "_native.Listener", 0),
    .tp_doc = "Owns the library's server.",
    .tp_new = listener_new,
    .tp_methods = listener_methods,
};
