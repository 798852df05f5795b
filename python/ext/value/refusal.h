// Why a value cannot be sent, and the path to it, which grows while the encoder unwinds.
#ifndef REFUSAL_H
#define REFUSAL_H

#include "value/encode.h"

// Both return NULL. The first becomes a TypeError, the second an InvalidArgument.
ferry_value *refuse_type(encoder *state, const char *format, ...);
ferry_value *refuse_limit(encoder *state, const char *format, ...);

// Calls a function of the Python layer, whose TypeError is a refusal.
PyObject *call_hook(encoder *state, PyObject *hook, PyObject *object);

// Puts `key`, or without one `index`, in front of a refusal's path.
void extend_path(encoder *state, PyObject *key, Py_ssize_t index);

// Raises the refusal, if there is one, with `root` in front of its path. Returns NULL.
ferry_value *raise_refusal(encoder *state, const char *root);

#endif
