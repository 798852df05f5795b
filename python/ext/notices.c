#include "notices.h"

#include <sys/eventfd.h>
#include <unistd.h>

// Lines beyond this are dropped until the reader catches up.
#define MAX_WAITING_LINES 1024

// The library's lock guards this and the notices. Futures that have yet to end may keep it beyond
// its Python object.
typedef struct queue_state {
    size_t references;
    int descriptor; // -1 once closed.
    notice *first;
    notice *last;
    size_t line_count;
} queue_state;

struct notice {
    notice *next;
    queue_state *destination; // A reference, until the notice is posted.
    long long ticket;         // Or a line's level.
    bool is_line;
    char line[];
};

typedef struct notice_queue_object {
    PyObject_HEAD
    queue_state *state;
} notice_queue_object;

bool has_log_queue;
static queue_state *log_queue;

static notice *take_all(queue_state *state) {
    notice *first = state->first;
    state->first = NULL;
    state->line_count = 0;
    return first;
}

static void free_notices(notice *entry) {
    while (entry) {
        notice *next = entry->next;
        free(entry);
        entry = next;
    }
}

static void state_release(queue_state *state) {
    if (--state->references == 0) {
        free(state);
    }
}

static void post(queue_state *state, notice *entry) {
    if (state->descriptor < 0) {
        free(entry);
        return;
    }
    if (!state->first) {
        eventfd_write(state->descriptor, 1);
    }
    entry->next = NULL;
    *(state->first ? &state->last->next : &state->first) = entry;
    state->last = entry;
}

static void on_log(void *context, ferry_log_level level, const char *line) {
    queue_state *state = context;
    size_t size_bytes = strlen(line) + 1;
    notice *entry =
        state->line_count < MAX_WAITING_LINES ? malloc(sizeof *entry + size_bytes) : NULL;
    if (entry) {
        entry->ticket = level;
        entry->is_line = true;
        memcpy(entry->line, line, size_bytes);
        state->line_count++;
        post(state, entry);
    }
}

void notice_forget_state(void *unused, int64_t key) {
    notice *entry = log_queue ? calloc(1, sizeof *entry) : NULL;
    if (entry) {
        entry->ticket = -key;
        post(log_queue, entry);
    }
}

notice *notice_create(PyObject *queue, long long ticket) {
    notice *entry = calloc(1, sizeof *entry);
    if (!entry) {
        PyErr_NoMemory();
        return NULL;
    }
    entry->ticket = ticket;
    entry->destination = ((notice_queue_object *)queue)->state;
    ferry_lock();
    entry->destination->references++;
    ferry_unlock();
    return entry;
}

void notice_post(notice *entry) {
    queue_state *state = entry->destination;
    post(state, entry);
    state_release(state);
}

void notice_discard(notice *entry) {
    state_release(entry->destination);
    free(entry);
}

static void post_chain(notice *first) {
    for (notice *entry = first, *next = NULL; entry; entry = next) {
        next = entry->next;
        notice_post(entry);
    }
}

static void on_done(void *first_notice, ferry_future *future) {
    post_chain(first_notice);
}

static void on_ready(void *first_notice, ferry_stream *stream) {
    post_chain(first_notice);
}

// For either a future or a stream.
static bool subscribe(PyObject *queue, long long ticket, ferry_future *future, ferry_stream *stream,
                      notice **last) {
    notice *entry = notice_create(queue, ticket);
    if (!entry) {
        return false;
    }
    notice *previous = *last;
    *last = entry;
    ferry_lock();
    if (future && ferry_future_is_done(future)) {
        post_chain(entry);
    } else if ((future ? ferry_future_on_done(future, on_done, entry, NULL)
                       : ferry_stream_on_ready(stream, on_ready, entry, NULL)) != FERRY_OK) {
        previous->next = entry; // An earlier notice has the callback, which has yet to run.
    }
    ferry_unlock();
    return true;
}

bool notice_queue_subscribe(PyObject *queue, long long ticket, ferry_future *future,
                            notice **last) {
    return subscribe(queue, ticket, future, NULL, last);
}

bool notice_queue_subscribe_stream(PyObject *queue, long long ticket, ferry_stream *stream,
                                   notice **last) {
    return subscribe(queue, ticket, NULL, stream, last);
}

static PyObject *notice_queue_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    notice_queue_object *self = (notice_queue_object *)type->tp_alloc(type, 0);
    if (!self) {
        return NULL;
    }
    self->state = calloc(1, sizeof *self->state);
    if (!self->state) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->state->references = 1;
    self->state->descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (self->state->descriptor < 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void state_close(queue_state *state) {
    ferry_lock();
    if (state == log_queue) {
        ferry_log_set_callback(NULL, NULL);
        log_queue = NULL;
        has_log_queue = false;
    }
    if (state->descriptor >= 0) {
        close(state->descriptor);
        state->descriptor = -1;
    }
    free_notices(take_all(state));
    ferry_unlock();
}

static void notice_queue_dealloc(PyObject *self) {
    queue_state *state = ((notice_queue_object *)self)->state;
    if (state) {
        ferry_lock();
        state_close(state);
        state_release(state);
        ferry_unlock();
    }
    Py_TYPE(self)->tp_free(self);
}

static PyObject *notice_queue_close(notice_queue_object *self, PyObject *unused) {
    state_close(self->state);
    Py_RETURN_NONE;
}

static PyObject *notice_queue_fileno(notice_queue_object *self, PyObject *unused) {
    return PyLong_FromLong(self->state->descriptor);
}

static PyObject *notice_queue_receive_log(notice_queue_object *self, PyObject *unused) {
    log_queue = self->state;
    has_log_queue = true;
    ferry_log_set_callback(on_log, log_queue);
    Py_RETURN_NONE;
}

static PyObject *decode_notice(const notice *entry) {
    if (!entry->is_line) {
        return PyLong_FromLongLong(entry->ticket);
    }
    PyObject *line = PyUnicode_DecodeUTF8(entry->line, (Py_ssize_t)strlen(entry->line), "replace");
    return Py_BuildValue("LN", entry->ticket, line);
}

static PyObject *notice_queue_drain(notice_queue_object *self, PyObject *unused) {
    // Read first, so that a notice posted after the list is taken leaves the eventfd ready.
    eventfd_t ignored = 0;
    eventfd_read(self->state->descriptor, &ignored);
    ferry_lock();
    notice *first = take_all(self->state);
    ferry_unlock();
    PyObject *list = PyList_New(0);
    for (const notice *entry = first; list && entry; entry = entry->next) {
        PyObject *item = decode_notice(entry);
        if (!item || PyList_Append(list, item) < 0) {
            Py_CLEAR(list);
        }
        Py_XDECREF(item);
    }
    free_notices(first);
    return list;
}

static PyMethodDef notice_queue_methods[] = {
    {"close", AS_METHOD(notice_queue_close), METH_NOARGS, "Drops present and later notices."},
    {"drain", AS_METHOD(notice_queue_drain), METH_NOARGS,
     "Takes the tickets and (level, line) pairs."},
    {"fileno", AS_METHOD(notice_queue_fileno), METH_NOARGS, "Readable while there are notices."},
    {"receive_log", AS_METHOD(notice_queue_receive_log), METH_NOARGS,
     "Sends the library's log here."},
    {0},
};

PyTypeObject notice_queue_type = {
    TYPE_HEAD(notice_queue, "_native.NoticeQueue", 0),
    .tp_doc = "Collects the tickets of finished futures, and log lines.",
    .tp_new = notice_queue_new,
    .tp_methods = notice_queue_methods,
};
