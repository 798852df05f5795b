// The base of `tensorferry.Group`.
#ifndef GROUP_H
#define GROUP_H

#include "binding.h"

extern PyTypeObject group_type;

// group_engine.c. A table whose context is an engine of `_group/engines.py`, and a reference that
// it gives up in the end. What the engine raises stays set for `check_status`.
ferry_group_engine group_engine_table(uint32_t dtypes);

#endif
