#define ARRAYS_DEFINE_API
#include "value/arrays.h"

static PyArray_Descr *descriptors[FERRY_DTYPE_COUNT];

// Takes over `name`, which is NULL after a failure.
static bool load_descriptor(ferry_dtype dtype, PyObject *name) {
    bool is_found = name && PyArray_DescrConverter(name, &descriptors[dtype]);
    Py_XDECREF(name);
    return is_found;
}

bool arrays_init(void) {
    if (PyArray_ImportNumPyAPI() < 0) {
        return false;
    }
    for (ferry_dtype dtype = 0; dtype < FERRY_DTYPE_COUNT; dtype++) {
        const char *name = dtype == FERRY_DTYPE_STRING  ? "T"
                           : dtype == FERRY_DTYPE_BYTES ? "O"
                                                        : ferry_dtype_name(dtype);
        if (!is_of_ml_dtypes(dtype) && !load_descriptor(dtype, PyUnicode_FromString(name))) {
            return false;
        }
    }
    return true;
}

// Not at import: ml_dtypes takes longer to load than NumPy, and most programs never need it.
static bool load_from_ml_dtypes(ferry_dtype dtype) {
    const char *name = ferry_dtype_name(dtype);
    PyObject *module = PyImport_ImportModule("ml_dtypes");
    bool is_there = module && PyObject_HasAttrString(module, name);
    if (module && !is_there) {
        PyErr_Format(PyExc_TypeError, "the dtype %s needs a newer ml_dtypes", name);
    }
    bool is_loaded = is_there && load_descriptor(dtype, PyObject_GetAttrString(module, name));
    Py_XDECREF(module);
    return is_loaded;
}

PyArray_Descr *dtype_to_numpy(ferry_dtype dtype) {
    return descriptors[dtype] || load_from_ml_dtypes(dtype)
               ? (PyArray_Descr *)Py_NewRef(descriptors[dtype])
               : NULL;
}

static ferry_dtype dtype_from_ml_dtypes(const PyArray_Descr *descriptor) {
    const char *name = descriptor->typeobj ? strrchr(descriptor->typeobj->tp_name, '.') : NULL;
    for (ferry_dtype dtype = 0; name && dtype < FERRY_DTYPE_COUNT; dtype++) {
        if (!is_of_ml_dtypes(dtype) || strcmp(name + 1, ferry_dtype_name(dtype)) != 0) {
            continue;
        }
        if (!descriptors[dtype] && !load_from_ml_dtypes(dtype)) {
            PyErr_Clear(); // Without ml_dtypes, this dtype is somebody else's.
        } else if (descriptor->typeobj == descriptors[dtype]->typeobj) {
            return dtype;
        }
    }
    return FERRY_DTYPE_COUNT;
}

ferry_dtype dtype_from_numpy(const PyArray_Descr *descriptor) {
    switch (descriptor->type_num) {
    case NPY_BOOL:
        return FERRY_DTYPE_BOOL;
    case NPY_INT8:
        return FERRY_DTYPE_INT8;
    case NPY_INT16:
        return FERRY_DTYPE_INT16;
    case NPY_INT32:
        return FERRY_DTYPE_INT32;
    case NPY_LONG:
    case NPY_LONGLONG:
        return FERRY_DTYPE_INT64;
    case NPY_UINT8:
        return FERRY_DTYPE_UINT8;
    case NPY_UINT16:
        return FERRY_DTYPE_UINT16;
    case NPY_UINT32:
        return FERRY_DTYPE_UINT32;
    case NPY_ULONG:
    case NPY_ULONGLONG:
        return FERRY_DTYPE_UINT64;
    case NPY_FLOAT16:
        return FERRY_DTYPE_FLOAT16;
    case NPY_FLOAT32:
        return FERRY_DTYPE_FLOAT32;
    case NPY_FLOAT64:
        return FERRY_DTYPE_FLOAT64;
    case NPY_COMPLEX64:
        return FERRY_DTYPE_COMPLEX64;
    case NPY_COMPLEX128:
        return FERRY_DTYPE_COMPLEX128;
    default:
        return dtype_from_ml_dtypes(descriptor);
    }
}
