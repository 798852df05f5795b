// A parent's workers, and a worker's leave to be forwarded to.
#ifndef FORWARDER_H
#define FORWARDER_H

#include "binding.h"

extern PyTypeObject forwarder_type;

PyObject *accept_forwarder(PyObject *module, PyObject *args);

#endif
