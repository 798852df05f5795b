// Engines and compiled models as Python objects, and Python objects as engines.
#ifndef ENGINE_H
#define ENGINE_H

#include "binding.h"

typedef struct cancel_object {
    PyObject_HEAD
    ferry_cancel *cancel;
} cancel_object;

typedef struct engine_object {
    PyObject_HEAD
    ferry_engine *engine;
} engine_object;

extern PyTypeObject cancel_type;
extern PyTypeObject engine_type;
extern PyTypeObject model_type;

PyObject *load_model(PyObject *module, PyObject *args);

// python_engine.c

// `adapter` is an `Adapter` of `engines/_engine.py`.
bool python_engine_create(PyObject *adapter, ferry_engine **out_engine);

// Keeps the library's threads out of Python engines from now on, and returns how many are inside.
PyObject *python_engines_end(PyObject *module, PyObject *unused);

#endif
