// A group's engine that is written in Python. The library calls it without the GIL.
#include "service/service.h"
#include "value/arrays.h"

static void release_tensor(PyObject *capsule) {
    ferry_value_release(PyCapsule_GetPointer(capsule, NULL));
}

// An array over the tensor's own elements, which it keeps alive.
static PyObject *view(const ferry_value *tensor) {
    PyArray_Descr *descriptor = dtype_to_numpy(ferry_tensor_dtype(tensor));
    PyObject *array = descriptor
                          ? PyArray_NewFromDescr(&PyArray_Type, descriptor, 1,
                                                 (const npy_intp *)ferry_tensor_shape(tensor), NULL,
                                                 ferry_tensor_data(tensor), NPY_ARRAY_CARRAY, NULL)
                          : NULL;
    PyObject *owner = array ? PyCapsule_New((void *)tensor, NULL, release_tensor) : NULL;
    if (owner) {
        ferry_value_retain(tensor);
    }
    if (!owner || PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) {
        Py_CLEAR(array);
    }
    return array;
}

static ferry_status describe_exception(ferry_error *error) {
    PyObject *exception = take_exception();
    PyObject *text = PyObject_Repr(exception);
    const char *line = text ? PyUnicode_AsUTF8(text) : NULL;
    ferry_fail(error, FERRY_UNAVAILABLE, "%s", line ? line : Py_TYPE(exception)->tp_name);
    Py_XDECREF(text);
    PyErr_Clear();
    restore_exception(exception);
    return FERRY_UNAVAILABLE;
}

// Calls `engine.method(input, output, detail, deadline)`. The clock is that of `time.monotonic`.
static ferry_status call(PyObject *engine, const char *method, const ferry_value *input,
                         const ferry_value *output, size_t detail, int64_t deadline_ns,
                         ferry_error *error) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *source = view(input);
    PyObject *target = !source ? NULL : input == output ? Py_NewRef(source) : view(output);
    PyObject *result =
        target ? PyObject_CallMethod(engine, method, "OOnd", source, target, (Py_ssize_t)detail,
                                     (double)deadline_ns / (double)FERRY_SECOND)
               : NULL;
    ferry_status status = result ? FERRY_OK : describe_exception(error);
    Py_XDECREF(result);
    Py_XDECREF(target);
    Py_XDECREF(source);
    PyGILState_Release(gil);
    return status;
}

static ferry_status all_gather(void *engine, const ferry_value *input, ferry_value *output,
                               int64_t deadline_ns, ferry_error *error) {
    return call(engine, "all_gather", input, output, 0, deadline_ns, error);
}

static ferry_status broadcast(void *engine, ferry_value *buffer, size_t root, int64_t deadline_ns,
                              ferry_error *error) {
    return call(engine, "broadcast", buffer, buffer, root, deadline_ns, error);
}

static ferry_status all_reduce(void *engine, const ferry_value *input, ferry_value *output,
                               ferry_reduction op, int64_t deadline_ns, ferry_error *error) {
    return call(engine, "all_reduce", input, output, op, deadline_ns, error);
}

static void destroy(void *engine) {
    PyGILState_STATE gil = PyGILState_Ensure();
    Py_DECREF(engine);
    PyGILState_Release(gil);
}

ferry_group_engine group_engine_table(uint32_t dtypes) {
    return (ferry_group_engine){.all_gather = all_gather,
                                .broadcast = broadcast,
                                .all_reduce = all_reduce,
                                .destroy = destroy,
                                .dtypes = dtypes};
}
