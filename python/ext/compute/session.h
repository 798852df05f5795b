// The library's session. `Session` adds the defaults and the cache of computations.
#ifndef SESSION_H
#define SESSION_H

#include "binding.h"

extern PyTypeObject session_type;

#endif
