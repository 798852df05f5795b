#define ARRAYS_DEFINE_API
#include "arrays.h"

static PyArray_Descr *descriptors[FERRY_DTYPE_COUNT];

bool arrays_init(void) {
    if (PyArray_ImportNumPyAPI() < 0) {
        return false;
    }
    for (int dtype = 0; dtype < FERRY_DTYPE_COUNT; dtype++) {
        PyObject *name = dtype == FERRY_DTYPE_BFLOAT16
                             ? Py_NewRef(hooks.bfloat16)
                             : PyUnicode_FromString(ferry_dtype_name((ferry_dtype)dtype));
        bool is_found = name && PyArray_DescrConverter(name, &descriptors[dtype]);
        Py_XDECREF(name);
        if (!is_found) {
            return false;
        }
    }
    return true;
}

PyArray_Descr *dtype_to_numpy(ferry_dtype dtype) {
    return (PyArray_Descr *)Py_NewRef(descriptors[dtype]);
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
        return descriptor->type_num == descriptors[FERRY_DTYPE_BFLOAT16]->type_num
                   ? FERRY_DTYPE_BFLOAT16
                   : FERRY_DTYPE_COUNT;
    }
}
