// The module's functions on variables of several sessions.
#ifndef CLUSTER_H
#define CLUSTER_H

#include "binding.h"

PyObject *find_variable(PyObject *module, PyObject *args);
PyObject *fetch_all(PyObject *module, PyObject *args);
PyObject *apply_gradients(PyObject *module, PyObject *args);
PyObject *save_variables(PyObject *module, PyObject *args);
PyObject *restore_variables(PyObject *module, PyObject *args);
PyObject *load_checkpoint(PyObject *module, PyObject *args);

#endif
