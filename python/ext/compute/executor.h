// The library's executor, and the trace events that wait for Python to take them.
#ifndef EXECUTOR_H
#define EXECUTOR_H

#include "binding.h"

typedef struct executor_object {
    PyObject_HEAD
    ferry_executor *executor;
    int wake_fd; // An eventfd of the Python layer's, written for the first waiting event.
    // The library's lock guards the rest.
    struct waiting_event *first;
    struct waiting_event *last;
    size_t event_count;
    size_t dropped_count;
} executor_object;

extern PyTypeObject executor_type;

#endif
