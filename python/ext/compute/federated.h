// What federated rounds need of the library: accumulators, and folds on a session.
#ifndef FEDERATED_H
#define FEDERATED_H

#include "binding.h"

extern PyTypeObject accumulator_type;

// fold(session, facade, plan, client_count, timeout)
PyObject *fold(PyObject *module, PyObject *args);

// snapshot(value, converter=None) gives a copy, and the library of its first tensor or None.
PyObject *snapshot(PyObject *module, PyObject *args);

#endif
