// What `client.name.open()` gives: a method whose calls are the steps of one sequence.
#include "rpc/channel.h"

#include <structmember.h>

typedef struct sequence_object {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *channel;
    PyObject *name;
    const char *name_text; // Belongs to `name`.
    ferry_sequence *sequence;
    // Of the coroutines of `aio`, which the Python layer keeps in order with these.
    Py_ssize_t made_count;
    Py_ssize_t started_count;
    Py_ssize_t submitted_count;
} sequence_object;

// The coroutines that have yet to submit lose their turn.
static void drop_unsubmitted(sequence_object *self) {
    self->started_count = self->submitted_count = self->made_count;
}

static PyObject *invoke(sequence_object *self, PyObject *const *args, Py_ssize_t count,
                        PyObject *keywords, send_mode mode) {
    invocation call = parse_invocation(self->name_text, args, count, keywords);
    call.sequence = self->sequence;
    if (mode != SEND_SUBMIT_NO_WAIT) {
        drop_unsubmitted(self);
    }
    return channel_send(self->channel, &call, mode);
}

static PyObject *sequence_vectorcall(PyObject *self, PyObject *const *args, size_t flagged_count,
                                     PyObject *keywords) {
    return invoke((sequence_object *)self, args, PyVectorcall_NARGS(flagged_count), keywords,
                  SEND_CALL);
}

static PyObject *sequence_submit(sequence_object *self, PyObject *const *args, Py_ssize_t count,
                                 PyObject *keywords) {
    return invoke(self, args, count, keywords, SEND_SUBMIT);
}

static PyObject *sequence_submit_no_wait(sequence_object *self, PyObject *const *args,
                                         Py_ssize_t count, PyObject *keywords) {
    return invoke(self, args, count, keywords, SEND_SUBMIT_NO_WAIT);
}

static PyObject *sequence_aio(sequence_object *self, PyObject *args, PyObject *kwargs) {
    return PyObject_CallFunction(hooks.step_async, "OnON", self, self->made_count++, args,
                                 kwargs ? PyDict_Copy(kwargs) : PyDict_New());
}

static PyObject *sequence_reset(sequence_object *self, PyObject *const *args, Py_ssize_t count,
                                PyObject *keywords) {
    static const parameter_list parameters = {"reset", 1, {"rows"}};
    PyObject *given = Py_None;
    if (!parse_parameters(&parameters, args, count, keywords, &given)) {
        return NULL;
    }
    encoder state = {0};
    ferry_value *rows = given == Py_None ? NULL : encode_value(&state, given, "rows");
    ferry_error error;
    bool is_reset = (rows || given == Py_None) &&
                    check_status(ferry_sequence_reset(self->sequence, rows, &error), &error);
    ferry_value_release(rows);
    encoder_clear(&state);
    if (!is_reset) {
        return NULL;
    }
    drop_unsubmitted(self);
    Py_RETURN_NONE;
}

static PyObject *sequence_drop_unsubmitted(sequence_object *self, PyObject *unused) {
    drop_unsubmitted(self);
    Py_RETURN_NONE;
}

static PyObject *sequence_invalidate(sequence_object *self, PyObject *unused) {
    ferry_sequence_invalidate(self->sequence);
    Py_RETURN_NONE;
}

static PyObject *sequence_close(sequence_object *self, PyObject *unused) {
    ferry_sequence_close(self->sequence);
    Py_RETURN_NONE;
}

static PyObject *sequence_enter(PyObject *self, PyObject *unused) {
    return Py_NewRef(self);
}

PyObject *sequence_open(PyObject *channel, PyObject *name, const char *name_text) {
    sequence_object *self = (sequence_object *)sequence_type.tp_alloc(&sequence_type, 0);
    if (!self) {
        return NULL;
    }
    self->vectorcall = sequence_vectorcall;
    self->channel = Py_NewRef(channel);
    self->name = Py_NewRef(name);
    self->name_text = name_text;
    ferry_error error;
    ferry_client *client = ((channel_object *)channel)->client;
    if (!check_status(ferry_sequence_open(client, &self->sequence, &error), &error)) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void sequence_dealloc(PyObject *object) {
    sequence_object *self = (sequence_object *)object;
    ferry_sequence_destroy(self->sequence);
    Py_DECREF(self->channel);
    Py_DECREF(self->name);
    Py_TYPE(object)->tp_free(object);
}

static PyObject *sequence_repr(PyObject *self) {
    return PyUnicode_FromFormat("<tensorferry.Sequence of %R>", ((sequence_object *)self)->name);
}

static PyMethodDef sequence_methods[] = {
    {"submit", AS_METHOD(sequence_submit), METH_FASTCALL | METH_KEYWORDS,
     "submit($self, /, *args, timeout=None, **kwargs)\n--\n\n"
     "Starts the next step and returns its Future. A step that fails fails those behind it."},
    {"aio", AS_METHOD(sequence_aio), METH_VARARGS | METH_KEYWORDS,
     "aio($self, /, *args, timeout=None, **kwargs)\n--\n\n"
     "The step as a coroutine. Start it before the next call, submit or reset, and start several\n"
     "in the order of their `aio` calls, as in `asyncio.gather`."},
    {"reset", AS_METHOD(sequence_reset), METH_FASTCALL | METH_KEYWORDS,
     "reset($self, /, rows=None)\n--\n\n"
     "Makes the next step start from the initial state. It sends nothing itself.\n\n"
     "With `rows`, a bool for each row or some rows' indices, only those do. A reset stays\n"
     "pending until a step that carries it succeeds."},
    {"close", AS_METHOD(sequence_close), METH_NOARGS,
     "close($self, /)\n--\n\n"
     "Frees the state once the submitted steps have ended, without waiting for that."},
    {"_submit_no_wait", AS_METHOD(sequence_submit_no_wait), METH_FASTCALL | METH_KEYWORDS, NULL},
    {"_drop_unsubmitted", AS_METHOD(sequence_drop_unsubmitted), METH_NOARGS, NULL},
    {"_invalidate", AS_METHOD(sequence_invalidate), METH_NOARGS, NULL},
    {"__enter__", sequence_enter, METH_NOARGS, NULL},
    {"__exit__", AS_METHOD(sequence_close), METH_VARARGS, NULL},
    {0},
};

static PyMemberDef sequence_members[] = {
    {"_channel", T_OBJECT_EX, offsetof(sequence_object, channel), READONLY, NULL},
    {"_name", T_OBJECT_EX, offsetof(sequence_object, name), READONLY, NULL},
    {"_started_count", T_PYSSIZET, offsetof(sequence_object, started_count), 0, NULL},
    {"_submitted_count", T_PYSSIZET, offsetof(sequence_object, submitted_count), 0, NULL},
    {0},
};

PyTypeObject sequence_type = {
    TYPE_HEAD(sequence, "Sequence", Py_TPFLAGS_HAVE_VECTORCALL),
    .tp_doc = "Calls of one method that share a state on the server, from `client.name.open()`.\n\n"
              "Call it, `submit` it or await its `aio`. After a step that failed and may have\n"
              "run, a lost connection or a fork, steps are FailedPrecondition until `reset()`.\n"
              "Leaving `with`, or dropping it, closes it.",
    .tp_vectorcall_offset = offsetof(sequence_object, vectorcall),
    .tp_call = PyVectorcall_Call,
    .tp_repr = sequence_repr,
    .tp_methods = sequence_methods,
    .tp_members = sequence_members,
};
