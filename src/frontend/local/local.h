// The in-process frontend: a call that reaches a server's dispatch with no connection and no codec.
#ifndef FERRY_FRONTEND_LOCAL_LOCAL_H
#define FERRY_FRONTEND_LOCAL_LOCAL_H

#include "ferry/server.h"

// Runs under a pin, and takes over `result`, which shares no tensor with the method. With
// a `cause` there is no result, and there may be `details`.
typedef void ferry_local_done_fn(void *context, ferry_value *result, const ferry_error *cause,
                                 const ferry_value *details);

typedef struct ferry_local_request {
    const char *method;
    const ferry_value *args;   // A tuple, which the method may keep and change.
    const ferry_value *kwargs; // The same for a map with string keys, or NULL.
    int64_t deadline_ns;
    ferry_local_done_fn *on_done; // Runs once, perhaps before the call has been returned.
    void *context;
} ferry_local_request;

// Under a pin. On FERRY_OK the caller has to end `*out_call`, after `on_done` too.
ferry_status ferry_local_call_start(ferry_server *server, const ferry_local_request *request,
                                    ferry_call **out_call, ferry_error *error);

// Cancels the call unless it is complete, and gives it up. `on_done` no longer runs.
void ferry_local_call_end(ferry_call *call);

#endif
