#include "compute/federated.h"
#include "compute/handle.h"
#include "compute/session.h"
#include "value/decode.h"

// The Python layer uses each from one thread at a time.
typedef struct accumulator_object {
    PyObject_HEAD
    ferry_accumulator *accumulator;
    bool has_tensor;
    tensor_library library; // Of the first tensor that was added.
} accumulator_object;

static PyObject *accumulator_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    int is_mean = 0;
    if (!PyArg_ParseTuple(args, "p", &is_mean)) {
        return NULL;
    }
    accumulator_object *self = (accumulator_object *)type->tp_alloc(type, 0);
    if (self && !(self->accumulator = ferry_accumulator_create(is_mean))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static void accumulator_dealloc(PyObject *self) {
    ferry_accumulator_destroy(((accumulator_object *)self)->accumulator);
    Py_TYPE(self)->tp_free(self);
}

// With no accumulator it only checks that they are finite.
static ferry_status add_or_check(accumulator_object *self, const ferry_value *value,
                                 const ferry_value *weight, ferry_error *error) {
    return self ? ferry_accumulator_add(self->accumulator, value, weight, error)
                : ferry_accumulator_check_finite(value, weight, error);
}

// As a static method, which gets no `self`, it is `check_finite`.
static PyObject *accumulator_add(accumulator_object *self, PyObject *const *args,
                                 Py_ssize_t count) {
    if (count != 1 && count != 2) {
        return PyErr_Format(PyExc_TypeError, "expected a value, and perhaps its weight");
    }
    encoder state = {0};
    ferry_value *value = encode_value(&state, args[0], "value");
    if (self && !self->has_tensor) {
        self->has_tensor = state.has_tensor;
        self->library = state.library;
    }
    ferry_value *weight = value && count == 2 ? encode_value(&state, args[1], "weight") : NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    if (!PyErr_Occurred() && state.size_bytes <= MAX_BRIEF_BYTES) {
        status = add_or_check(self, value, weight, &error);
    } else if (!PyErr_Occurred()) {
        WITHOUT_GIL(status = add_or_check(self, value, weight, &error));
    }
    ferry_value_release(value);
    ferry_value_release(weight);
    encoder_clear(&state);
    return decode_outcome(status, &error, NULL, Py_None);
}

static PyObject *accumulator_merge(accumulator_object *self, PyObject *object) {
    encoder state = {0};
    ferry_value *value = encode_value(&state, object, "state");
    ferry_error error;
    ferry_status status = FERRY_OK;
    if (value) {
        WITHOUT_GIL(status = ferry_accumulator_merge(self->accumulator, value, &error));
    }
    ferry_value_release(value);
    encoder_clear(&state);
    return decode_outcome(status, &error, NULL, Py_None);
}

static PyObject *accumulator_take_state(accumulator_object *self, PyObject *unused) {
    return decode_and_release(ferry_accumulator_take_state(self->accumulator));
}

static PyObject *accumulator_result(accumulator_object *self, PyObject *converter) {
    ferry_value *result = NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_accumulator_result(self->accumulator, &result, &error));
    return decode_outcome(status, &error, result, converter);
}

static PyObject *accumulator_get_library(PyObject *self, void *unused) {
    return PyLong_FromLong(((accumulator_object *)self)->library);
}

static PyMethodDef accumulator_methods[] = {
    {"add", AS_METHOD(accumulator_add), METH_FASTCALL, "Adds a value, perhaps with a weight."},
    {"check_finite", AS_METHOD(accumulator_add), METH_FASTCALL | METH_STATIC,
     "Raises if adding a value, perhaps with a weight, would give NaN or an infinity."},
    {"merge", AS_METHOD(accumulator_merge), METH_O, "Adds another accumulator's state."},
    {"take_state", AS_METHOD(accumulator_take_state), METH_NOARGS, "Empties it into a value."},
    {"result", AS_METHOD(accumulator_result), METH_O, "The sum or mean, converted."},
    {0},
};

static PyGetSetDef accumulator_properties[] = {
    {"library", accumulator_get_library, NULL, "Where its first tensor came from.", NULL},
    {0},
};

PyTypeObject accumulator_type = {
    TYPE_HEAD(accumulator, "_native.Accumulator", 0),
    .tp_doc = "A running sum or weighted mean of nests.",
    .tp_new = accumulator_new,
    .tp_methods = accumulator_methods,
    .tp_getset = accumulator_properties,
};

PyObject *fold(PyObject *module, PyObject *args) {
    session_object *session = NULL;
    PyObject *facade = NULL;
    PyObject *object = NULL;
    Py_ssize_t count = 0;
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "O!OOnO&", &session_type, &session, &facade, &object, &count,
                          to_deadline, &deadline_ns)) {
        return NULL;
    }
    operation op;
    operation_begin(&op, session, facade);
    const ferry_value *plan = operation_encode(&op, object, "plan");
    OPERATION_SEND(&op, ferry_session_fold(session->session, plan, 0, (size_t)count, deadline_ns,
                                           &op.made, &op.error));
    return operation_end_as_ref(&op);
}

PyObject *snapshot(PyObject *module, PyObject *args) {
    PyObject *object = NULL;
    PyObject *converter = Py_None;
    if (!PyArg_ParseTuple(args, "O|O", &object, &converter)) {
        return NULL;
    }
    encoder state = {0};
    ferry_value *value = encode_value(&state, object, "value");
    ferry_value *copy = value ? check_created(ferry_value_copy(value)) : NULL;
    PyObject *result = copy ? decode_value(copy, converter) : NULL;
    if (result) {
        result = state.has_tensor ? Py_BuildValue("Ni", result, (int)state.library)
                                  : Py_BuildValue("NO", result, Py_None);
    }
    ferry_value_release(copy);
    ferry_value_release(value);
    encoder_clear(&state);
    return result;
}
