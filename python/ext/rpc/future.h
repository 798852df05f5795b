// The part of `Future` that waits and holds the result.
#ifndef FUTURE_H
#define FUTURE_H

#include "binding.h"

extern PyTypeObject future_type;

// Takes over `future`, on failure too. `converter` is as for `decode_value`.
PyObject *future_wrap(ferry_future *future, PyObject *converter);

#endif
