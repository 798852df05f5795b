// The module's functions on variables of several sessions.
#ifndef CLUSTER_H
#define CLUSTER_H

#include "binding.h"

// Whether the first argument is a plain list or tuple with only items of one class, or with none
// whose type is in a tuple. In Python such checks are a tenth of a trainer's push and pull.
PyObject *is_list_of(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *is_list_without(PyObject *module, PyObject *const *args, Py_ssize_t count);

PyObject *find_variable(PyObject *module, PyObject *args);
PyObject *fetch_all(PyObject *module, PyObject *args);
PyObject *apply_gradients(PyObject *module, PyObject *args);
PyObject *save_variables(PyObject *module, PyObject *args);
PyObject *restore_variables(PyObject *module, PyObject *args);
PyObject *load_checkpoint(PyObject *module, PyObject *args);

#endif
