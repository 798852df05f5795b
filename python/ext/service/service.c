#include "service/service.h"
#include "notices.h"
#include "rpc/channel.h"
#include "rpc/listener.h"

bool service_check_new(const service_object *self) {
    if (self->handle) {
        raise_status(FERRY_FAILED_PRECONDITION, "this %s is initialized already",
                     Py_TYPE(self)->tp_name);
    }
    return !self->handle;
}

bool service_check_open(const service_object *self) {
    if (!self->handle) {
        raise_status(FERRY_FAILED_PRECONDITION, "this %s was not initialized",
                     Py_TYPE(self)->tp_name);
    }
    return self->handle;
}

bool service_begin(const service_object *self, PyObject *timeout, int64_t *out_deadline_ns) {
    if (!service_check_open(self)) {
        return false;
    }
    if (!self->channel) {
        return parse_deadline(timeout, FERRY_FOREVER, out_deadline_ns);
    }
    return ensure_callback_thread() &&
           parse_deadline(timeout, ((channel_object *)self->channel)->timeout_ns, out_deadline_ns);
}

encoder service_encoder(const service_object *self) {
    const channel_object *channel = (channel_object *)self->channel;
    return (encoder){.max_bytes = channel ? channel->max_message_bytes : 0};
}

bool service_parse_connect(service_object *self, PyObject *args, ferry_client **out_client,
                           const char **out_name) {
    PyObject *channel = NULL;
    PyObject *name = NULL;
    if (!PyArg_ParseTuple(args, "O!O", &channel_type, &channel, &name) ||
        !parse_text(name, "name", out_name) || !service_check_new(self)) {
        return false;
    }
    Py_XSETREF(self->channel, Py_NewRef(channel));
    *out_client = ((channel_object *)channel)->client;
    return true;
}

bool service_parse_mount(const service_object *self, PyObject *args, ferry_server **out_server,
                         const char **out_name) {
    listener_object *listener = NULL;
    PyObject *name = NULL;
    if (!PyArg_ParseTuple(args, "O!O", &listener_type, &listener, &name) ||
        !parse_text(name, "name", out_name) || !service_check_open(self)) {
        return false;
    }
    *out_server = listener->server;
    return true;
}
