// The native frontend: calls that arrive as frames of our own protocol.
#ifndef FERRY_FRONTEND_NATIVE_NATIVE_H
#define FERRY_FRONTEND_NATIVE_NATIVE_H

#include "rpc/server/server.h"

extern const ferry_frontend ferry_native_frontend;

#endif
