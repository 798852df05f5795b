// The base of `tensorferry.RolloutQueue`, and the deliveries that it makes.
#include "service/service.h"

typedef struct delivery_object {
    PyObject_HEAD
    ferry_delivery *delivery; // NULL once it is settled.
    PyObject *service;        // Has to outlive that.
} delivery_object;

static PyObject *delivery_confirm(delivery_object *self, PyObject *unused) {
    ferry_delivery *delivery = self->delivery;
    self->delivery = NULL;
    ferry_error error;
    return decode_outcome(ferry_delivery_confirm(delivery, &error), &error, NULL, Py_None);
}

static PyObject *delivery_give_back(delivery_object *self, PyObject *unused) {
    ferry_delivery *delivery = self->delivery;
    self->delivery = NULL;
    ferry_delivery_give_back(delivery);
    Py_RETURN_NONE;
}

static void delivery_dealloc(PyObject *object) {
    delivery_object *self = (delivery_object *)object;
    ferry_delivery_give_back(self->delivery);
    Py_DECREF(self->service);
    Py_TYPE(object)->tp_free(object);
}

static PyMethodDef delivery_methods[] = {
    {"confirm", AS_METHOD(delivery_confirm), METH_NOARGS, "Makes the take final."},
    {"give_back", AS_METHOD(delivery_give_back), METH_NOARGS, "Undoes the take."},
    {0},
};

PyTypeObject delivery_type = {
    TYPE_HEAD(delivery, "_native.Delivery", Py_TPFLAGS_DISALLOW_INSTANTIATION),
    .tp_doc = "What was taken from a service. It goes back if this is dropped.",
    .tp_methods = delivery_methods};

// Takes over `delivery`.
static PyObject *wrap_delivery(service_object *service, ferry_delivery *delivery) {
    delivery_object *self = PyObject_New(delivery_object, &delivery_type);
    if (!self) {
        ferry_delivery_give_back(delivery);
        return NULL;
    }
    self->delivery = delivery;
    self->service = Py_NewRef(service);
    return (PyObject *)self;
}

DEFINE_MOUNTABLE(rollout_queue)
DEFINE_SAVED(rollout_queue)

// Points `*out_version` at `storage`, unless the version is None.
static bool parse_version(PyObject *given, const char *name, int64_t *storage,
                          const int64_t **out_version) {
    if (given == Py_None) {
        return true;
    }
    if (!PyIndex_Check(given)) {
        PyErr_Format(PyExc_TypeError, "%s must be an int or None, not %s", name,
                     Py_TYPE(given)->tp_name);
        return false;
    }
    *storage = PyNumber_AsSsize_t(given, PyExc_OverflowError);
    *out_version = storage;
    return !PyErr_Occurred();
}

static PyObject *rollout_queue_create(service_object *self, PyObject *args) {
    PyObject *given[2] = {NULL};
    size_t capacity = 0;
    ferry_rollout_queue_options options = {0};
    if (!PyArg_ParseTuple(args, "OO", &given[0], &given[1]) ||
        !parse_count(given[0], "capacity", &capacity) ||
        !parse_count(given[1], "max_bytes", &options.max_bytes) || !service_check_new(self)) {
        return NULL;
    }
    ferry_rollout_queue *queue = NULL;
    ferry_error error;
    ferry_status status = ferry_rollout_queue_create(capacity, &options, &queue, &error);
    self->handle = queue;
    return decode_outcome(status, &error, NULL, Py_None);
}

static PyObject *rollout_queue_put(service_object *self, PyObject *const *args, Py_ssize_t count,
                                   PyObject *keywords) {
    static const parameter_list parameters = {"put", 2, {"rollout", "version", "timeout"}};
    PyObject *given[3] = {NULL, Py_None, NULL};
    int64_t storage = 0;
    const int64_t *version = NULL;
    int64_t deadline_ns = 0;
    if (!parse_parameters(&parameters, args, count, keywords, given) ||
        !parse_version(given[1], "version", &storage, &version) ||
        !service_begin(self, given[2], &deadline_ns)) {
        return NULL;
    }
    if (!given[0]) {
        return PyErr_Format(PyExc_TypeError, "put() is missing its argument 'rollout'");
    }
    encoder state = service_encoder(self);
    ferry_value *rollout = encode_value(&state, given[0], "rollout");
    ferry_error error;
    ferry_status status = FERRY_OK;
    if (rollout) {
        RUN_SERVICE(self, state.size_bytes <= MAX_BRIEF_BYTES, deadline_ns, status,
                    ferry_rollout_queue_put(self->handle, rollout, version, until_ns, &error));
    }
    ferry_value_release(rollout);
    encoder_clear(&state);
    return decode_outcome(status, &error, NULL, Py_None);
}

// Replaces the list of rollouts in `*taken` with their stack.
static ferry_status stack_taken(ferry_value **taken, const ferry_value *pad, ferry_error *error) {
    ferry_value *stacked = NULL;
    ferry_status status = ferry_rollouts_stack(ferry_value_item(*taken, 0), pad, &stacked, error);
    if (status != FERRY_OK) {
        return status;
    }
    ferry_value *both = FERRY_TUPLE(stacked, ferry_value_retain(ferry_value_item(*taken, 1)));
    ferry_value_release(*taken);
    *taken = both;
    return both ? FERRY_OK : ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "no memory for rollouts");
}

static PyObject *rollout_queue_get(service_object *self, PyObject *args) {
    PyObject *given_count = NULL;
    PyObject *min_version = NULL;
    int has_delivery = 0;
    int stacks = 0;
    PyObject *given_pad = NULL;
    PyObject *converter = NULL;
    PyObject *timeout = NULL;
    size_t count = 0;
    int64_t storage = 0;
    ferry_rollout_get_options options = {0};
    int64_t deadline_ns = 0;
    if (!PyArg_ParseTuple(args, "OOppOOO", &given_count, &min_version, &has_delivery, &stacks,
                          &given_pad, &converter, &timeout) ||
        !parse_count(given_count, "count", &count) ||
        !parse_version(min_version, "min_version", &storage, &options.min_version) ||
        !service_begin(self, timeout, &deadline_ns)) {
        return NULL;
    }
    options.has_delivery = has_delivery;
    encoder state = {0};
    ferry_value *pad = encode_value(&state, given_pad, "pad");
    ferry_value *taken = NULL;
    ferry_delivery *delivery = NULL;
    ferry_error error;
    ferry_status status = FERRY_OK;
    if (pad) {
        WITHOUT_GIL(status = ferry_rollout_queue_get(self->handle, count, &options, deadline_ns,
                                                     &taken, &delivery, &error)
                                 ?: (stacks ? stack_taken(&taken, pad, &error) : FERRY_OK));
    }
    ferry_value_release(pad);
    encoder_clear(&state);
    PyObject *result = decode_outcome(status, &error, taken, converter);
    if (!result) {
        ferry_delivery_give_back(delivery);
        return NULL;
    }
    return Py_BuildValue("NN", result, wrap_delivery(self, delivery));
}

static PyObject *rollout_queue_close(service_object *self, PyObject *timeout) {
    int64_t deadline_ns = 0;
    if (!service_begin(self, timeout, &deadline_ns)) {
        return NULL;
    }
    ferry_error error;
    ferry_status status = FERRY_OK;
    WITHOUT_GIL(status = ferry_rollout_queue_close(self->handle, deadline_ns, &error));
    return decode_outcome(status, &error, NULL, Py_None);
}

static PyMethodDef rollout_queue_methods[] = {
    {"put", AS_METHOD(rollout_queue_put), METH_FASTCALL | METH_KEYWORDS,
     "put($self, /, rollout, version=None, *, timeout=None)\n--\n\n"
     "Waits until the queue is not full, and copies a rollout in.\n\n"
     "`version` is that of the weights that made it. Without one it is never stale. Raises\n"
     "QueueClosed once the queue is closed."},
    MOUNTABLE_METHODS(rollout_queue),
    SAVED_METHODS(rollout_queue),
    {"_close", AS_METHOD(rollout_queue_close), METH_O, "Refuses further rollouts."},
    {"_create", AS_METHOD(rollout_queue_create), METH_VARARGS, "Opens it as an empty queue."},
    {"_get", AS_METHOD(rollout_queue_get), METH_VARARGS, "Takes the oldest rollouts."},
    {0},
};

DEFINE_SERVICE_TYPE(rollout_queue, "RolloutQueue");
