// Batches that Python answers later: those of generators and coroutines.
#ifndef RUN_H
#define RUN_H

#include "binding.h"

extern PyTypeObject run_type;

// Takes over `batch`, on failure too.
PyObject *run_wrap(ferry_batch *batch);

// Fails and closes a run that is still open with the current exception, which it leaves set.
void run_abort(PyObject *run);

#endif
