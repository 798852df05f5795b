// Values in files.
#ifndef FILES_H
#define FILES_H

#include "binding.h"

// The module's `save` and `load`.
PyObject *save_value(PyObject *module, PyObject *args);
PyObject *load_value(PyObject *module, PyObject *args);

#endif
