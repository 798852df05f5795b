// Answering batches, for handlers and for the users of a queue.
#ifndef BATCH_H
#define BATCH_H

#include "binding.h"

extern PyTypeObject batch_type;

// Takes over `batch`, on failure too. `converter` is as for `decode_value`.
PyObject *batch_wrap(ferry_batch *batch, PyObject *converter);

// Gives `result` to the callers. If that raises, they have been failed.
bool batch_send_result(ferry_batch *batch, PyObject *result);

// Fails the callers with the current exception as their RemoteError, and leaves it set.
void batch_send_exception(ferry_batch *batch);

#endif
