// NumPy's C API, and its dtypes as the library's.
#ifndef ARRAYS_H
#define ARRAYS_H

#include "binding.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL tensorferry_numpy_api
#ifndef ARRAYS_DEFINE_API
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

_Static_assert(sizeof(npy_intp) == sizeof(int64_t), "shapes pass between the two unconverted");

// Loads NumPy.
bool arrays_init(void);

// Whether NumPy has the dtype only through ml_dtypes: bfloat16 and the 8-bit floats.
static inline bool is_of_ml_dtypes(ferry_dtype dtype) {
    return dtype == FERRY_DTYPE_BFLOAT16 ||
           (dtype > FERRY_DTYPE_COMPLEX128 && dtype < FERRY_DTYPE_STRING);
}

// A new reference to the dtype in the machine's byte order. It can fail for those of ml_dtypes.
PyArray_Descr *dtype_to_numpy(ferry_dtype dtype);

// FERRY_DTYPE_COUNT, with no exception, for text and for a dtype that cannot be sent.
ferry_dtype dtype_from_numpy(const PyArray_Descr *descriptor);

#endif
