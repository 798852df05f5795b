#ifndef STREAM_H
#define STREAM_H

#include "binding.h"

// The base of the Python layer's `Stream`.
extern PyTypeObject stream_type;

// Takes over `stream`, even on failure. `converter` is as for `decode_value`.
PyObject *stream_wrap(ferry_stream *stream, PyObject *converter);

#endif
