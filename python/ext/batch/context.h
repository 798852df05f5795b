// The context of a batch, and its calls.
#ifndef CONTEXT_H
#define CONTEXT_H

#include "binding.h"

extern PyTypeObject context_type;
extern PyTypeObject call_type;

// A new reference to the Context of the unanswered `batch`, which `*cache` keeps from the first
// time on. Clear that before the answer, which then has nothing to copy unless the user holds on.
PyObject *context_get(ferry_batch *batch, PyObject **cache);

#endif
