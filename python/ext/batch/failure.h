// Exceptions on their way from a handler to its callers.
#ifndef FAILURE_H
#define FAILURE_H

#include "binding.h"

// Whoever has one filled in releases `details`, which may be NULL.
typedef struct failure {
    ferry_error cause;
    ferry_value *details;
} failure;

// From the arguments of a `fail(error)`.
bool failure_parse(failure *out, PyObject *args, PyObject *kwargs);

// From what a handler raised. At worst it has only the name of the class.
void failure_from_raised(failure *out, PyObject *exception);

// The same for an exception that it gave in place of an item.
void failure_from_entry(failure *out, PyObject *exception);

// What stands for `exception` in the result of `batch`.
ferry_value *encode_failure(ferry_batch *batch, PyObject *exception);

#endif
