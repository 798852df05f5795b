// What a session keeps on its executor: the part of Ref, Variable and FifoQueue that is in C.
#ifndef HANDLE_H
#define HANDLE_H

#include "value/encode.h"

typedef struct session_object {
    PyObject_HEAD
    ferry_session *session;
    size_t max_message_bytes; // 0 in the executor's process.
    int64_t timeout_ns;       // For the waits that encoding a handle brings.
    bool is_local;
    bool is_task; // Of a cluster, whose executors can reach each other.
    uint64_t clear_count;
} session_object;

// A subclass's instance stands for a value, which is fetched when it is sent out of its session. An
// instance of this type itself names a variable or a queue, and means nothing anywhere else.
typedef struct handle_object {
    PyObject_HEAD
    session_object *session;
    PyObject *facade; // The Python layer's `Session`, or None.
    ferry_handle handle;
    bool is_owner;        // Whether it has yet to dispose of `handle`.
    PyObject *copies;     // A dict of the plain handles that a Ref has in other sessions, or NULL.
    uint64_t clear_count; // Its session's, when it was made.
    // Of the first tensor that went into the operation that made it.
    bool has_tensor;
    tensor_library library;
} handle_object;

extern PyTypeObject handle_type;

// An operation on its way to an executor. Every `operation_begin` needs one of the two ends.
typedef struct operation {
    session_object *session;
    PyObject *facade;
    encoder state;
    ferry_value *values[3];
    size_t value_count;
    ferry_handle made;
    ferry_status status;
    ferry_error error;
} operation;

void operation_begin(operation *op, session_object *session, PyObject *facade);

// Takes over an encoder's result, which may be NULL, and returns it.
const ferry_value *operation_hold(operation *op, ferry_value *value);

static inline const ferry_value *operation_encode(operation *op, PyObject *object,
                                                  const char *root) {
    return operation_hold(op, encode_value(&op->state, object, root));
}

// Evaluates a call of the library, unless an argument has raised.
#define OPERATION_SEND(op, call)                                                                   \
    do {                                                                                           \
        if (!PyErr_Occurred()) {                                                                   \
            WITHOUT_GIL((op)->status = (call));                                                    \
        }                                                                                          \
    } while (0)

// The first returns None. The second returns an instance of `type` that owns `op->made`.
PyObject *operation_end(operation *op);
PyObject *operation_end_as(operation *op, PyTypeObject *type);

// A Ref, or a plain handle if there is no facade.
PyObject *operation_end_as_ref(operation *op);

ferry_value *encode_handle(encoder *state, handle_object *self);

#endif
