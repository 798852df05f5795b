// The library's server. `Server` adds the handlers' threads.
#ifndef LISTENER_H
#define LISTENER_H

#include "binding.h"

extern PyTypeObject listener_type;

#endif
