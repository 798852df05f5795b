// What tracing needs: the graph builder, and a way to catch a client's calls.
#ifndef GRAPH_H
#define GRAPH_H

#include "binding.h"

extern PyTypeObject graph_type;

// How many threads are tracing. While it is 0, a call need not ask whether its own thread is.
extern int open_trace_count;

PyObject *count_trace(PyObject *module, PyObject *change);
PyObject *list_ops(PyObject *module, PyObject *unused);

#endif
