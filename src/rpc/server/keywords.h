// A method's `keywords`: the parameters that a call may leave out.
#ifndef FERRY_RPC_SERVER_KEYWORDS_H
#define FERRY_RPC_SERVER_KEYWORDS_H

#include "rpc/server/method.h"

ferry_status ferry_keywords_validate(const ferry_value *keywords, ferry_error *error);

// Checks those that `call` gives, by position or by name, and makes them its `kwargs`, in the
// method's order. So calls that mean the same can share a batch.
ferry_status ferry_keywords_bind(const ferry_method *method, ferry_call *call, ferry_error *error);

#endif
