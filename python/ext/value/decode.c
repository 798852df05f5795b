#include "value/decode.h"
#include "value/arrays.h"

// A view pins the whole message that its tensor came in, which small tensors are not worth.
#define MAX_COPIED_BYTES 1024

// The fields of a `Converter`.
enum {
    CONVERT_TENSOR,
    CONVERT_BFLOAT16,
    CONVERT_NUMBERS
};

typedef struct memory_object {
    PyObject_HEAD
    ferry_value *tensor;
} memory_object;

static void memory_dealloc(PyObject *self) {
    ferry_value_release(((memory_object *)self)->tensor);
    PyObject_Free(self);
}

// NumPy asks the base for a writable buffer before it lets an array become writable again.
static int memory_get_buffer(PyObject *self, Py_buffer *view, int flags) {
    const ferry_value *tensor = ((memory_object *)self)->tensor;
    return PyBuffer_FillInfo(view, self, ferry_tensor_data(tensor),
                             (Py_ssize_t)ferry_tensor_size_bytes(tensor), 0, flags);
}

static PyBufferProcs memory_buffer = {.bf_getbuffer = memory_get_buffer};

PyTypeObject memory_type = {
    TYPE_HEAD(memory, "_native.Memory", 0),
    .tp_doc = "Keeps the elements of a received tensor alive.",
    .tp_as_buffer = &memory_buffer,
};

static bool attach_memory(PyObject *array, const ferry_value *tensor) {
    memory_object *memory = PyObject_New(memory_object, &memory_type);
    if (!memory) {
        return false;
    }
    memory->tensor = ferry_value_retain(tensor);
    return PyArray_SetBaseObject((PyArrayObject *)array, (PyObject *)memory) == 0;
}

static PyObject *decode_array(const ferry_value *tensor, ferry_dtype dtype) {
    size_t size_bytes = ferry_tensor_size_bytes(tensor);
    bool is_view = size_bytes > MAX_COPIED_BYTES;
    void *data = ferry_tensor_data(tensor);
    PyArray_Descr *descriptor = dtype_to_numpy(dtype);
    if (!descriptor) {
        return NULL;
    }
    PyObject *array =
        PyArray_NewFromDescr(&PyArray_Type, descriptor, (int)ferry_tensor_rank(tensor),
                             (const npy_intp *)ferry_tensor_shape(tensor), NULL,
                             is_view ? data : NULL, is_view ? NPY_ARRAY_CARRAY : 0, NULL);
    if (!array) {
        return NULL;
    }
    if (is_view && !attach_memory(array, tensor)) {
        Py_CLEAR(array);
    } else if (!is_view && size_bytes > 0) {
        memcpy(PyArray_DATA((PyArrayObject *)array), data, size_bytes);
    }
    return array;
}

static PyObject *decode_tensor(const ferry_value *tensor, PyObject *converter) {
    ferry_dtype dtype = ferry_tensor_dtype(tensor);
    PyObject *array = decode_array(tensor, dtype);
    if (!array || converter == Py_None) {
        return array;
    }
    int field = ferry_tensor_is_from_numbers(tensor) ? CONVERT_NUMBERS
                : dtype == FERRY_DTYPE_BFLOAT16      ? CONVERT_BFLOAT16
                                                     : CONVERT_TENSOR;
    PyObject *converted = PyObject_CallOneArg(PyTuple_GET_ITEM(converter, field), array);
    Py_DECREF(array);
    return converted;
}

static PyObject *decode_sequence(const ferry_value *value, bool is_list, PyObject *converter) {
    size_t count = ferry_value_count(value);
    PyObject *sequence = is_list ? PyList_New((Py_ssize_t)count) : PyTuple_New((Py_ssize_t)count);
    for (size_t index = 0; sequence && index < count; index++) {
        PyObject *item = decode_value(ferry_value_item(value, index), converter);
        if (item) {
            PySequence_Fast_ITEMS(sequence)[index] = item;
        } else {
            Py_CLEAR(sequence);
        }
    }
    return sequence;
}

static PyObject *decode_map(const ferry_value *map, PyObject *converter) {
    size_t count = ferry_value_count(map);
    PyObject *dict = PyDict_New();
    for (size_t index = 0; dict && index < count; index++) {
        PyObject *key = decode_value(ferry_map_key(map, index), converter);
        PyObject *item = key ? decode_value(ferry_value_item(map, index), converter) : NULL;
        if (!item || PyDict_SetItem(dict, key, item) < 0) {
            Py_CLEAR(dict);
        }
        Py_XDECREF(key);
        Py_XDECREF(item);
    }
    return dict;
}

static PyObject *decode_spec(const ferry_value *spec) {
    const npy_intp *shape = (const npy_intp *)ferry_tensor_shape(spec);
    return PyObject_CallFunction(hooks.make_spec, "Ns",
                                 PyArray_IntTupleFromIntp((int)ferry_tensor_rank(spec), shape),
                                 ferry_dtype_name(ferry_tensor_dtype(spec)));
}

HOT PyObject *decode_value(const ferry_value *value, PyObject *converter) {
    size_t size_bytes = 0;
    switch (ferry_value_kind(value)) {
    case FERRY_KIND_NONE:
        Py_RETURN_NONE;
    case FERRY_KIND_BOOL:
        return PyBool_FromLong(ferry_bool_get(value));
    case FERRY_KIND_INT:
        return PyLong_FromLongLong(ferry_int_get(value));
    case FERRY_KIND_FLOAT:
        return PyFloat_FromDouble(ferry_float_get(value));
    case FERRY_KIND_STRING: {
        const char *text = ferry_string_get(value, &size_bytes);
        return PyUnicode_DecodeUTF8(text, (Py_ssize_t)size_bytes, "surrogatepass");
    }
    case FERRY_KIND_BYTES: {
        const char *data = ferry_bytes_get(value, &size_bytes);
        return PyBytes_FromStringAndSize(data, (Py_ssize_t)size_bytes);
    }
    case FERRY_KIND_TENSOR:
        return decode_tensor(value, converter);
    case FERRY_KIND_LIST:
        return decode_sequence(value, true, converter);
    case FERRY_KIND_TUPLE:
        return decode_sequence(value, false, converter);
    case FERRY_KIND_MAP:
        return decode_map(value, converter);
    case FERRY_KIND_SPEC:
        return decode_spec(value);
    case FERRY_KIND_HANDLE:
        break;
    }
    return PyErr_Format(PyExc_TypeError, "received a service's handle, which Python cannot use");
}

PyObject *decode_and_release(ferry_value *value) {
    PyObject *result = value ? decode_value(value, Py_None) : PyErr_NoMemory();
    ferry_value_release(value);
    return result;
}

PyObject *decode_outcome(ferry_status status, const ferry_error *error, ferry_value *value,
                         PyObject *converter) {
    PyObject *result = check_status(status, error) ? decode_value(value, converter) : NULL;
    ferry_value_release(value);
    return result;
}
