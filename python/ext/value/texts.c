#include "value/texts.h"
#include "value/refusal.h"

static ferry_dtype dtype_of_entry(PyObject *entry) {
    return entry && PyUnicode_Check(entry) ? FERRY_DTYPE_STRING
           : entry && PyBytes_Check(entry) ? FERRY_DTYPE_BYTES
                                           : FERRY_DTYPE_COUNT;
}

// What all objects from `first` on are, in the axes from `axis` on. There is at least one.
static ferry_dtype dtype_of_objects(PyArrayObject *array, const char *first, int axis) {
    if (axis == PyArray_NDIM(array)) {
        PyObject *entry = NULL;
        memcpy((void *)&entry, first, sizeof(PyObject *));
        return dtype_of_entry(entry);
    }
    npy_intp stride = PyArray_STRIDE(array, axis);
    ferry_dtype dtype = dtype_of_objects(array, first, axis + 1);
    for (npy_intp index = 1;
         stride != 0 && dtype != FERRY_DTYPE_COUNT && index < PyArray_DIM(array, axis); index++) {
        if (dtype_of_objects(array, first + index * stride, axis + 1) != dtype) {
            return FERRY_DTYPE_COUNT;
        }
    }
    return dtype;
}

ferry_dtype text_dtype_of(PyArrayObject *array) {
    switch (PyArray_TYPE(array)) {
    case NPY_UNICODE:
    case NPY_VSTRING:
        return FERRY_DTYPE_STRING;
    case NPY_STRING:
        return FERRY_DTYPE_BYTES;
    case NPY_OBJECT:
        return PyArray_SIZE(array) > 0 ? dtype_of_objects(array, PyArray_DATA(array), 0)
                                       : FERRY_DTYPE_COUNT;
    default:
        return FERRY_DTYPE_COUNT;
    }
}

// `*out_text` lives as long as `entry`.
static bool read_entry(encoder *state, PyObject *entry, ferry_dtype dtype, npy_intp index,
                       ferry_text *out_text) {
    if (dtype_of_entry(entry) != dtype) {
        refuse_type(state,
                    "cannot send an array of text whose entry %zd is missing (%R); fill it in",
                    index, entry);
        return false;
    }
    Py_ssize_t size_bytes = dtype == FERRY_DTYPE_BYTES ? PyBytes_GET_SIZE(entry) : 0;
    const char *data = dtype == FERRY_DTYPE_BYTES ? PyBytes_AS_STRING(entry)
                                                  : PyUnicode_AsUTF8AndSize(entry, &size_bytes);
    if (!data && PyErr_ExceptionMatches(PyExc_UnicodeEncodeError)) {
        PyErr_Clear();
        refuse_type(state,
                    "cannot send an array of strings whose entry %zd has a lone surrogate; send "
                    "bytes, or a list",
                    index);
    }
    *out_text = (ferry_text){data, (size_t)size_bytes};
    return data && encoder_reserve(state, (size_t)size_bytes);
}

// Fills `entries`, which point into the items of `owners`.
static bool read_entries(encoder *state, PyArrayObject *array, ferry_dtype dtype, PyObject *owners,
                         ferry_text *entries) {
    PyArrayIterObject *place = (PyArrayIterObject *)PyArray_IterNew((PyObject *)array);
    bool is_read = place != NULL;
    for (npy_intp index = 0; is_read && index < PyList_GET_SIZE(owners); index++) {
        PyObject *entry = PyArray_GETITEM(array, PyArray_ITER_DATA(place));
        PyList_SET_ITEM(owners, index, entry);
        is_read = entry && read_entry(state, entry, dtype, index, &entries[index]);
        PyArray_ITER_NEXT(place);
    }
    Py_XDECREF(place);
    return is_read;
}

ferry_value *encode_texts(encoder *state, PyArrayObject *array, ferry_dtype dtype) {
    size_t count = (size_t)PyArray_SIZE(array);
    if (!encoder_reserve(state, Py_MIN(count, SIZE_MAX / sizeof(ferry_text)) * sizeof(uint64_t))) {
        return NULL;
    }
    PyObject *owners = PyList_New((Py_ssize_t)count);
    if (!owners) {
        return NULL;
    }
    ferry_text *entries = PyMem_New(ferry_text, count);
    ferry_value *tensor = NULL;
    if (!entries) {
        PyErr_NoMemory();
    } else if (read_entries(state, array, dtype, owners, entries)) {
        tensor = check_created(ferry_text_tensor_create(
            dtype, (size_t)PyArray_NDIM(array), (const int64_t *)PyArray_DIMS(array), entries));
    }
    PyMem_Free(entries);
    Py_DECREF(owners);
    return tensor;
}

static PyObject *decode_entry(const ferry_value *tensor, size_t index) {
    ferry_text text = ferry_tensor_text(tensor, index);
    return ferry_tensor_dtype(tensor) == FERRY_DTYPE_BYTES
               ? PyBytes_FromStringAndSize(text.data, (Py_ssize_t)text.size_bytes)
               : PyUnicode_DecodeUTF8(text.data, (Py_ssize_t)text.size_bytes, NULL);
}

PyObject *decode_texts(const ferry_value *tensor) {
    if (ferry_tensor_is_scalar(tensor)) {
        return decode_entry(tensor, 0);
    }
    ferry_dtype dtype = ferry_tensor_dtype(tensor);
    int rank = (int)ferry_tensor_rank(tensor);
    const npy_intp *shape = (const npy_intp *)ferry_tensor_shape(tensor);
    // An array of no objects would not say that it is one of bytes, if it were sent on.
    if (dtype == FERRY_DTYPE_BYTES && !ferry_tensor_text(tensor, 0).data) {
        return PyArray_New(&PyArray_Type, rank, shape, NPY_STRING, NULL, NULL, 1, 0, NULL);
    }
    PyArrayObject *array = (PyArrayObject *)PyArray_NewFromDescr(
        &PyArray_Type, dtype_to_numpy(dtype), rank, shape, NULL, NULL, 0, NULL);
    size_t count = array ? (size_t)PyArray_SIZE(array) : 0;
    for (size_t index = 0; array && index < count; index++) {
        PyObject *entry = decode_entry(tensor, index);
        char *place = PyArray_BYTES(array) + index * (size_t)PyArray_ITEMSIZE(array);
        if (!entry || PyArray_Pack(PyArray_DESCR(array), place, entry) < 0) {
            Py_CLEAR(array);
        }
        Py_XDECREF(entry);
    }
    return (PyObject *)array;
}
