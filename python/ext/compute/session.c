#include "compute/session.h"
#include "compute/executor.h"
#include "compute/handle.h"
#include "notices.h"
#include "rpc/listener.h"
#include "rpc/method_options.h"
#include "value/decode.h"

static PyObject *session_wrap(ferry_session *session, size_t max_message_bytes, int64_t timeout_ns,
                              ferry_status status, const ferry_error *error) {
    session_object *self =
        check_status(status, error) ? PyObject_New(session_object, &session_type) : NULL;
    if (!self) {
        ferry_session_release(session);
        return NULL;
    }
    ferry_session_set_send_timeout(session, timeout_ns);
    self->session = session;
    self->max_message_bytes = max_message_bytes;
    self->timeout_ns = timeout_ns;
    self->is_local = strcmp(ferry_session_transport(session), "local") == 0;
    self->is_task = false;
    self->clear_count = 0;
    return (PyObject *)self;
}

static PyObject *session_open(PyObject *unused, PyObject *args) {
    executor_object *executor = NULL;
    PyObject *timeout = NULL;
    int64_t timeout_ns = 0;
    if (!PyArg_ParseTuple(args, "O!O", &executor_type, &executor, &timeout) ||
        !parse_timeout(timeout, &timeout_ns) || !ensure_callback_thread()) {
        return NULL;
    }
    ferry_session *session = NULL;
    ferry_error error;
    ferry_status status = ferry_session_open(executor->executor, &session, &error);
    return session_wrap(session, 0, timeout_ns, status, &error);
}

static PyObject *session_connect(PyObject *unused, PyObject *args) {
    PyObject *address = NULL;
    PyObject *dialing = NULL;
    PyObject *timeout = NULL;
    const char *address_text = NULL;
    const char *name = NULL;
    ferry_tls_options tls;
    ferry_client_options options;
    int64_t timeout_ns = 0;
    if (!PyArg_ParseTuple(args, "OO&OO", &address, to_name, &name, &dialing, &timeout) ||
        !parse_text(address, "address", &address_text) || !parse_dialing(dialing, &tls, &options) ||
        !parse_timeout(timeout, &timeout_ns) || !ensure_callback_thread()) {
        return NULL;
    }
    int64_t deadline_ns = ferry_deadline_after(timeout_ns);
    ferry_session *session = NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_session_connect(address_text, name, &options, deadline_ns, &session,
                                               &error));
    return session_wrap(session, options.max_message_bytes, timeout_ns, status, &error);
}

static void session_dealloc(PyObject *self) {
    PyObject *exception = take_exception(); // An engine in Python may be closed from here.
    WITHOUT_GIL(ferry_session_release(((session_object *)self)->session));
    restore_exception(exception);
    PyObject_Free(self);
}

// The methods that make a handle take its `facade` first.

static PyObject *session_put(session_object *self, PyObject *args) {
    PyObject *facade = NULL;
    PyObject *object = NULL;
    if (!PyArg_ParseTuple(args, "OO", &facade, &object)) {
        return NULL;
    }
    operation op;
    operation_begin(&op, self, facade);
    const ferry_value *value = operation_encode(&op, object, "value");
    OPERATION_SEND(&op, ferry_session_put(self->session, value, &op.made, &op.error));
    return operation_end_as_ref(&op);
}

static PyObject *session_call(session_object *self, PyObject *args) {
    PyObject *facade = NULL;
    PyObject *callee = NULL;
    PyObject *values = NULL;
    PyObject *keywords = NULL;
    PyObject *timeout = NULL;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "OOO!O!O", &facade, &callee, &PyTuple_Type, &values, &PyDict_Type,
                          &keywords, &timeout) ||
        !parse_deadline(timeout, FERRY_FOREVER, &deadline_ns)) {
        return NULL;
    }
    operation op;
    operation_begin(&op, self, facade);
    if (timeout != Py_None) {
        op.state.deadline_ns = deadline_ns;
    }
    const ferry_value *function = operation_encode(&op, callee, "function");
    op.state.has_tensor = false; // A computation's constants have no say in the result's library.
    op.state.library = LIBRARY_NUMPY;
    const ferry_value *positional = function ? operation_encode(&op, values, "args") : NULL;
    const ferry_value *named = positional && PyDict_GET_SIZE(keywords) > 0
                                   ? operation_encode(&op, keywords, "kwargs")
                                   : NULL;
    OPERATION_SEND(&op, ferry_session_call(self->session, function, positional, named, deadline_ns,
                                           &op.made, &op.error));
    return operation_end_as_ref(&op);
}

static PyObject *session_apply(session_object *self, PyObject *args) {
    PyObject *facade = NULL;
    const char *name = NULL;
    PyObject *operand_tuple = NULL;
    PyObject *attribute_dict = NULL;
    if (!PyArg_ParseTuple(args, "OsO!O!", &facade, &name, &PyTuple_Type, &operand_tuple,
                          &PyDict_Type, &attribute_dict)) {
        return NULL;
    }
    operation op;
    operation_begin(&op, self, facade);
    const ferry_value *operands = operation_encode(&op, operand_tuple, "operands");
    const ferry_value *attributes = operands && PyDict_GET_SIZE(attribute_dict) > 0
                                        ? operation_encode(&op, attribute_dict, "attributes")
                                        : NULL;
    OPERATION_SEND(
        &op, ferry_session_apply(self->session, name, operands, attributes, &op.made, &op.error));
    return operation_end_as_ref(&op);
}

static bool check_kind(PyTypeObject *type) {
    if (!PyType_IsSubtype(type, &handle_type)) {
        PyErr_Format(PyExc_TypeError, "%s is not a kind of Handle", type->tp_name);
    }
    return !PyErr_Occurred();
}

static PyObject *session_variable(session_object *self, PyObject *args) {
    PyObject *facade = NULL;
    PyTypeObject *type = NULL;
    PyObject *object = NULL;
    if (!PyArg_ParseTuple(args, "OO!O", &facade, &PyType_Type, &type, &object) ||
        !check_kind(type)) {
        return NULL;
    }
    operation op;
    operation_begin(&op, self, facade);
    const ferry_value *initial = operation_encode(&op, object, "initial");
    OPERATION_SEND(&op, ferry_session_variable(self->session, initial, NULL, &op.made, &op.error));
    return operation_end_as(&op, type);
}

// Makes the variable's values come in the library of `like`, which is not sent and may be NULL.
static bool take_library(operation *op, PyObject *like) {
    if (like && PyObject_TypeCheck(like, &handle_type)) {
        op->state.has_tensor = ((handle_object *)like)->has_tensor;
        op->state.library = ((handle_object *)like)->library;
        return true;
    }
    return !like || operation_encode(op, like, "initial");
}

static PyObject *session_declare(session_object *self, PyObject *args) {
    PyObject *facade = NULL;
    PyTypeObject *type = NULL;
    PyObject *object = NULL;
    int if_exists = 0;
    PyObject *like = NULL;
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "OO!O&Oi|O", &facade, &PyType_Type, &type, to_name, &name, &object,
                          &if_exists, &like) ||
        !check_kind(type)) {
        return NULL;
    }
    operation op;
    operation_begin(&op, self, facade);
    const ferry_value *initial =
        take_library(&op, like) ? operation_encode(&op, object, "initial") : NULL;
    OPERATION_SEND(&op, ferry_session_declare(self->session, name, initial,
                                              (ferry_if_exists)if_exists, &op.made, &op.error));
    return operation_end_as(&op, type);
}

static PyObject *session_attach(session_object *self, PyObject *args) {
    PyObject *facade = NULL;
    PyTypeObject *type = NULL;
    PyObject *like = NULL;
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "OO!O&|O", &facade, &PyType_Type, &type, to_name, &name, &like) ||
        !check_kind(type)) {
        return NULL;
    }
    operation op;
    operation_begin(&op, self, facade);
    take_library(&op, like);
    OPERATION_SEND(&op, ferry_session_attach(self->session, name, &op.made, &op.error));
    return operation_end_as(&op, type);
}

static PyObject *session_delete_variable(session_object *self, PyObject *args) {
    const char *name = NULL;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "O&O&", to_name, &name, to_deadline, &deadline_ns)) {
        return NULL;
    }
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_session_delete_variable(self->session, name, deadline_ns, &error));
    return check_status(status, &error) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *session_fifo(session_object *self, PyObject *args) {
    PyObject *facade = NULL;
    PyObject *number = NULL;
    size_t capacity = 0;
    if (!PyArg_ParseTuple(args, "OO", &facade, &number) ||
        !parse_count(number, "capacity", &capacity)) {
        return NULL;
    }
    operation op;
    operation_begin(&op, self, facade);
    OPERATION_SEND(&op, ferry_session_fifo(self->session, capacity, &op.made, &op.error));
    return operation_end_as(&op, &handle_type);
}

static PyObject *session_bind(session_object *self, PyObject *args, PyObject *kwargs) {
    listener_object *listener = NULL;
    PyObject *name = NULL;
    PyObject *computation = NULL;
    const char *name_text = NULL;
    if (!PyArg_ParseTuple(args, "O!OO", &listener_type, &listener, &name, &computation) ||
        !parse_text(name, "a method's name", &name_text)) {
        return NULL;
    }
    method_options parsed;
    PyObject *result = NULL;
    if (method_options_parse(&parsed, kwargs)) {
        operation op;
        operation_begin(&op, self, Py_None);
        const ferry_value *value = operation_encode(&op, computation, "computation");
        OPERATION_SEND(&op,
                       ferry_server_bind_computation(listener->server, name_text, self->session,
                                                     value, &parsed.options, &op.error));
        result = operation_end(&op);
    }
    method_options_clear(&parsed);
    return result;
}

static PyObject *session_clear(session_object *self, PyObject *unused) {
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_session_clear(self->session, &error));
    self->clear_count++;
    return check_status(status, &error) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *wait_for(session_object *self, PyObject *timeout,
                          ferry_status (*wait)(ferry_session *, int64_t, ferry_error *)) {
    int64_t deadline_ns = 0;
    if (!parse_deadline(timeout, FERRY_FOREVER, &deadline_ns)) {
        return NULL;
    }
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = wait(self->session, deadline_ns, &error));
    return check_status(status, &error) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *session_end_waits(session_object *self, PyObject *timeout) {
    return wait_for(self, timeout, ferry_session_end_waits);
}

static PyObject *session_flush(session_object *self, PyObject *timeout) {
    return wait_for(self, timeout, ferry_session_flush);
}

static PyObject *session_close(session_object *self, PyObject *timeout) {
    return wait_for(self, timeout, ferry_session_close);
}

static PyObject *query(session_object *self, PyObject *timeout,
                       ferry_status (*request)(ferry_session *, int64_t, ferry_value **,
                                               ferry_error *)) {
    int64_t deadline_ns = 0;
    if (!parse_deadline(timeout, FERRY_FOREVER, &deadline_ns)) {
        return NULL;
    }
    ferry_value *answer = NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = request(self->session, deadline_ns, &answer, &error));
    return decode_outcome(status, &error, answer, Py_None);
}

static PyObject *session_stats(session_object *self, PyObject *timeout) {
    return query(self, timeout, ferry_session_stats);
}

static PyObject *session_list_variables(session_object *self, PyObject *timeout) {
    return query(self, timeout, ferry_session_list_variables);
}

static PyObject *session_transport(session_object *self, PyObject *unused) {
    return Py_BuildValue("z", ferry_session_transport(self->session));
}

static PyObject *session_enable_transfers(session_object *self, PyObject *unused) {
    self->is_task = true;
    Py_RETURN_NONE;
}

static PyObject *session_is_lost(session_object *self, PyObject *unused) {
    return PyBool_FromLong(ferry_session_is_lost(self->session));
}

static PyObject *session_has_unconfirmed_updates(session_object *self, PyObject *unused) {
    return PyBool_FromLong(ferry_session_has_unconfirmed_updates(self->session));
}

static PyObject *session_await_dropped(PyObject *unused, PyObject *timeout) {
    int64_t deadline_ns = 0;
    if (!parse_deadline(timeout, FERRY_FOREVER, &deadline_ns)) {
        return NULL;
    }
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_sessions_await_released(deadline_ns, &error));
    return check_status(status, &error) ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef session_methods[] = {
    {"open", session_open, METH_VARARGS | METH_STATIC, "A session in the executor's process."},
    {"connect", session_connect, METH_VARARGS | METH_STATIC, "A session with a server's executor."},
    {"put", AS_METHOD(session_put), METH_VARARGS, "A Ref to a copy of a value."},
    {"call", AS_METHOD(session_call), METH_VARARGS, "A Ref to a call's result."},
    {"apply", AS_METHOD(session_apply), METH_VARARGS, "A Ref to an op's result."},
    {"variable", AS_METHOD(session_variable), METH_VARARGS, "A variable, of the given class."},
    {"declare", AS_METHOD(session_declare), METH_VARARGS, "A named variable, made if need be."},
    {"attach", AS_METHOD(session_attach), METH_VARARGS, "A named variable that exists."},
    {"list_variables", AS_METHOD(session_list_variables), METH_O, "Each name's Spec."},
    {"delete_variable", AS_METHOD(session_delete_variable), METH_VARARGS, "Frees a name."},
    {"fifo", AS_METHOD(session_fifo), METH_VARARGS, "A queue's handle."},
    {"bind", AS_METHOD(session_bind), METH_VARARGS | METH_KEYWORDS, "Serves a computation."},
    {"clear", AS_METHOD(session_clear), METH_NOARGS, "Frees all that the session holds."},
    {"end_waits", AS_METHOD(session_end_waits), METH_O, "Ends waits on its queues."},
    {"flush", AS_METHOD(session_flush), METH_O, "Waits for the updates of variables."},
    {"close", AS_METHOD(session_close), METH_O, "Flushes, and ends the session."},
    {"stats", AS_METHOD(session_stats), METH_O, "The session's counts and the executor's."},
    {"transport", AS_METHOD(session_transport), METH_NOARGS, "The connection's kind."},
    {"enable_transfers", AS_METHOD(session_enable_transfers), METH_NOARGS,
     "Makes Refs of other tasks' sessions go directly between executors."},
    {"has_unconfirmed_updates", AS_METHOD(session_has_unconfirmed_updates), METH_NOARGS,
     "Whether a loss would be an error of its close."},
    {"await_dropped", session_await_dropped, METH_O | METH_STATIC,
     "Waits for the sessions that finish their work in the background."},
    {"is_lost", AS_METHOD(session_is_lost), METH_NOARGS, "Whether it ended without a close."},
    {0},
};

PyTypeObject session_type = {
    TYPE_HEAD(session, "_native.Session", 0),
    .tp_doc = "Owns the library's session.",
    .tp_methods = session_methods,
};
