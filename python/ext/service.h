// What the replay buffer and the model store share: each is local, or stands for a remote one.
#ifndef SERVICE_H
#define SERVICE_H

#include "encode.h"

extern PyTypeObject model_store_type;
extern PyTypeObject replay_type;

typedef struct service_object {
    PyObject_HEAD
    void *handle;      // The library's object. NULL until it is opened, and then never replaced.
    PyObject *channel; // Keeps a remote one's client alive. NULL for a local one.
} service_object;

// Raises if the object was opened already.
bool service_check_new(const service_object *self);

// Raises unless the object is open, and gives the deadline for `timeout`, which may be NULL.
bool service_begin(const service_object *self, PyObject *timeout, int64_t *out_deadline_ns);

// An encoder for a call's arguments.
encoder service_encoder(const service_object *self);

// Reads the arguments of `_connect`, and keeps the channel.
bool service_parse_connect(service_object *self, PyObject *args, ferry_client **out_client,
                           const char **out_name);

// Reads the arguments of `_mount`.
bool service_parse_mount(const service_object *self, PyObject *args, ferry_server **out_server,
                         const char **out_name);

// The Python form of a call's outcome. Releases `value`, which may be NULL.
PyObject *service_finish(ferry_status status, const ferry_error *error, ferry_value *value,
                         PyObject *converter);

// Up to here, a copy costs less than another thread's taking the GIL would.
#define MAX_BRIEF_BYTES 65536

// Sets `status` from `call`, an expression in which `until_ns` is the deadline. A brief operation
// on a local object keeps the GIL, unless it would have to wait for its turn.
#define RUN_SERVICE(self, is_brief, deadline_ns, status, call)                                     \
    do {                                                                                           \
        int64_t until_ns = 0;                                                                      \
        (status) = (is_brief) && !(self)->channel ? (call) : FERRY_DEADLINE_EXCEEDED;              \
        if ((status) == FERRY_DEADLINE_EXCEEDED) {                                                 \
            until_ns = (deadline_ns);                                                              \
            WITHOUT_GIL((status) = (call));                                                        \
        }                                                                                          \
    } while (0)

#endif
