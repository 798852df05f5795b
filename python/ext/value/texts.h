// NumPy's arrays of strings and of bytes as text tensors, and back.
#ifndef TEXTS_H
#define TEXTS_H

#include "value/arrays.h"
#include "value/encode.h"

// The dtype of the text tensor that `array` is sent as, or FERRY_DTYPE_COUNT. An array of objects
// is one if it has entries, and all are str or all are bytes.
ferry_dtype text_dtype_of(PyArrayObject *array);

ferry_value *encode_texts(encoder *state, PyArrayObject *array, ferry_dtype dtype);

// An array of StringDType, or of objects that are bytes, since no other dtype keeps their last zero
// bytes. A scalar is a str or bytes.
PyObject *decode_texts(const ferry_value *tensor);

#endif
