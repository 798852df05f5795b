// The base of `tensorferry.Group`.
#include "notices.h"
#include "service/service.h"

static PyObject *group_create(service_object *self, PyObject *args) {
    PyObject *texts[3] = {0};
    PyObject *tls = NULL;
    Py_ssize_t rank = 0;
    Py_ssize_t world_size = 0;
    int is_insecure = 0;
    int has_shared_memory = 0;
    const char *address = NULL;
    ferry_tls_options tls_storage;
    ferry_group_options options = {0};
    if (!PyArg_ParseTuple(args, "OnnOOpOp", &texts[0], &rank, &world_size, &texts[1], &tls,
                          &is_insecure, &texts[2], &has_shared_memory) ||
        !parse_text(texts[0], "address", &address) ||
        !parse_optional_text(texts[1], "token", &options.token) ||
        !parse_optional_text(texts[2], "listen", &options.listen) ||
        !parse_tls(tls, &tls_storage, &options.tls) || !service_check_new(self) ||
        (world_size > 1 && !ensure_callback_thread())) {
        return NULL;
    }
    options.insecure = is_insecure;
    options.no_shared_memory = !has_shared_memory;
    ferry_group *group = NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_group_create(address, (size_t)rank, (size_t)world_size, &options,
                                            &group, &error));
    self->handle = group;
    return decode_outcome(status, &error, NULL, Py_None);
}

static PyObject *group_create_on(service_object *self, PyObject *args) {
    PyObject *engine = NULL;
    Py_ssize_t rank = 0;
    Py_ssize_t world_size = 0;
    unsigned dtypes = 0;
    if (!PyArg_ParseTuple(args, "OnnI", &engine, &rank, &world_size, &dtypes) ||
        !service_check_new(self)) {
        return NULL;
    }
    ferry_group_engine table = group_engine_table(dtypes);
    ferry_group *group = NULL;
    ferry_error error;
    ferry_status status =
        ferry_group_create_on(&table, engine, (size_t)rank, (size_t)world_size, &group, &error);
    if (status == FERRY_OK) {
        Py_INCREF(engine);
        self->handle = group;
    }
    return decode_outcome(status, &error, NULL, Py_None);
}

static void group_dealloc(PyObject *object) {
    ferry_group *group = ((service_object *)object)->handle;
    PyObject *pending = PyErr_Occurred() ? take_exception() : NULL;
    if (group) {
        WITHOUT_GIL(ferry_group_close(group));
    }
    ferry_group_destroy(group);
    if (PyErr_Occurred()) {
        PyErr_WriteUnraisable(NULL);
    }
    if (pending) {
        restore_exception(pending);
    }
    Py_TYPE(object)->tp_free(object);
}

static PyObject *group_close(service_object *self, PyObject *unused) {
    if (self->handle) {
        WITHOUT_GIL(ferry_group_close(self->handle));
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

typedef ferry_status (*collective_fn)(ferry_group *group, const ferry_value *value, size_t detail,
                                      int64_t deadline_ns, ferry_value **out_result,
                                      ferry_error *error);

// The arguments are the value, the op or root, and the timeout.
static PyObject *collect(service_object *self, PyObject *args, collective_fn collective) {
    PyObject *object = NULL;
    Py_ssize_t detail = 0;
    PyObject *timeout = NULL;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "OnO", &object, &detail, &timeout) ||
        !service_begin(self, timeout, &deadline_ns)) {
        return NULL;
    }
    encoder state = {0};
    ferry_value *value = encode_value(&state, object, "value");
    ferry_value *result = NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    if (value) {
        WITHOUT_GIL(
            status = collective(self->handle, value, (size_t)detail, deadline_ns, &result, &error));
    }
    ferry_value_release(value);
    encoder_clear(&state);
    return decode_outcome(status, &error, result, Py_None);
}

static ferry_status all_reduce(ferry_group *group, const ferry_value *value, size_t op,
                               int64_t deadline_ns, ferry_value **out_result, ferry_error *error) {
    return ferry_group_all_reduce(group, value, (ferry_reduction)op, deadline_ns, out_result,
                                  error);
}

static ferry_status all_gather(ferry_group *group, const ferry_value *value, size_t unused,
                               int64_t deadline_ns, ferry_value **out_result, ferry_error *error) {
    return ferry_group_all_gather(group, value, deadline_ns, out_result, error);
}

static ferry_status barrier(ferry_group *group, const ferry_value *value, size_t unused,
                            int64_t deadline_ns, ferry_value **out_result, ferry_error *error) {
    return ferry_group_barrier(group, deadline_ns, error);
}

static PyObject *group_all_reduce(service_object *self, PyObject *args) {
    return collect(self, args, all_reduce);
}

static PyObject *group_broadcast(service_object *self, PyObject *args) {
    return collect(self, args, ferry_group_broadcast);
}

static PyObject *group_all_gather(service_object *self, PyObject *args) {
    return collect(self, args, all_gather);
}

static PyObject *group_barrier(service_object *self, PyObject *args) {
    return collect(self, args, barrier);
}

static PyMethodDef group_methods[] = {
    {"_all_gather", AS_METHOD(group_all_gather), METH_VARARGS, "Lists the ranks' values."},
    {"_all_reduce", AS_METHOD(group_all_reduce), METH_VARARGS, "Combines the ranks' values."},
    {"_barrier", AS_METHOD(group_barrier), METH_VARARGS, "Waits for every rank."},
    {"_broadcast", AS_METHOD(group_broadcast), METH_VARARGS, "Copies one rank's value."},
    {"_close", AS_METHOD(group_close), METH_NOARGS, "Leaves the group."},
    {"_create", AS_METHOD(group_create), METH_VARARGS, "Opens it as an embedded group."},
    {"_create_on", AS_METHOD(group_create_on), METH_VARARGS, "Opens it on an engine."},
    {0},
};

DEFINE_SERVICE_TYPE(group, "Group");
