// What was taken from a service, and goes back unless the taker confirms it.
#ifndef FERRY_DELIVERY_H
#define FERRY_DELIVERY_H

#include "ferry/status.h"

FERRY_BEGIN_DECLS

// It has one owner, who ends it with one of the two functions here before the service is destroyed.
// One from a server also goes back when its connection ends, as when the taker dies.
typedef struct ferry_delivery ferry_delivery;

// Makes the take final, and frees `delivery`. Does not wait, and accepts NULL. FERRY_UNAVAILABLE if
// its connection has ended: it has then gone back, and what it brought must not be used.
FERRY_API ferry_status ferry_delivery_confirm(ferry_delivery *delivery, ferry_error *error);

// Undoes the take, and frees `delivery`. What it brought must be unchanged, and stay so. Does not
// wait, and accepts NULL.
FERRY_API void ferry_delivery_give_back(ferry_delivery *delivery);

FERRY_END_DECLS

#endif
