// The base of the classes in `tensorferry.meters`.
#ifndef METER_H
#define METER_H

#include "binding.h"

extern PyTypeObject meter_type;

#endif
