// The library's server. `Server` adds the handlers' threads.
#ifndef LISTENER_H
#define LISTENER_H

#include "binding.h"

typedef struct listener_object {
    PyObject_HEAD
    ferry_server *server;
} listener_object;

extern PyTypeObject listener_type;

#endif
