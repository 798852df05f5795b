#include "mailbox.h"

#include <sys/eventfd.h>
#include <unistd.h>

// Lines beyond this are dropped until the reader catches up.
#define MAX_WAITING_LINES 1024

// The library's lock guards this and the notices. Futures that have yet to end may keep it beyond
// its Python object.
typedef struct inbox {
    size_t references;
    int descriptor; // -1 once closed.
    notice *first;
    notice *last;
    size_t line_count;
} inbox;

struct notice {
    notice *next;
    inbox *destination; // A reference, until the notice is posted.
    long long ticket;   // Or a line's level.
    bool is_line;
    char line[];
};

typedef struct mailbox_object {
    PyObject_HEAD
    inbox *box;
} mailbox_object;

bool mailbox_has_log;
static inbox *log_inbox;

static notice *take_all(inbox *box) {
    notice *first = box->first;
    box->first = NULL;
    box->line_count = 0;
    return first;
}

static void free_notices(notice *entry) {
    while (entry) {
        notice *next = entry->next;
        free(entry);
        entry = next;
    }
}

static void inbox_release(inbox *box) {
    if (--box->references == 0) {
        free(box);
    }
}

static void post(inbox *box, notice *entry) {
    if (box->descriptor < 0) {
        free(entry);
        return;
    }
    if (!box->first) {
        eventfd_write(box->descriptor, 1);
    }
    entry->next = NULL;
    *(box->first ? &box->last->next : &box->first) = entry;
    box->last = entry;
}

static void on_log(void *context, ferry_log_level level, const char *line) {
    inbox *box = context;
    size_t size_bytes = strlen(line) + 1;
    notice *entry = box->line_count < MAX_WAITING_LINES ? malloc(sizeof *entry + size_bytes) : NULL;
    if (entry) {
        entry->ticket = level;
        entry->is_line = true;
        memcpy(entry->line, line, size_bytes);
        box->line_count++;
        post(box, entry);
    }
}

// `context` is the first of the notices that waited for `future`.
static void on_done(void *context, ferry_future *future) {
    for (notice *entry = context, *next = NULL; entry; entry = next) {
        next = entry->next;
        inbox *box = entry->destination;
        post(box, entry);
        inbox_release(box);
    }
}

bool mailbox_subscribe(PyObject *mailbox, long long ticket, ferry_future *future, notice **last) {
    notice *entry = calloc(1, sizeof *entry);
    if (!entry) {
        PyErr_NoMemory();
        return false;
    }
    entry->ticket = ticket;
    entry->destination = ((mailbox_object *)mailbox)->box;
    ferry_lock();
    entry->destination->references++;
    if (ferry_future_is_done(future)) {
        on_done(entry, future);
    } else if (*last) {
        (*last)->next = entry;
    } else {
        ferry_future_on_done(future, on_done, entry, NULL);
    }
    *last = entry;
    ferry_unlock();
    return true;
}

static PyObject *mailbox_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    mailbox_object *self = (mailbox_object *)type->tp_alloc(type, 0);
    if (!self) {
        return NULL;
    }
    self->box = calloc(1, sizeof *self->box);
    if (!self->box) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->box->references = 1;
    self->box->descriptor = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (self->box->descriptor < 0) {
        PyErr_SetFromErrno(PyExc_OSError);
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void inbox_close(inbox *box) {
    ferry_lock();
    if (box == log_inbox) {
        ferry_log_set_callback(NULL, NULL);
        log_inbox = NULL;
        mailbox_has_log = false;
    }
    if (box->descriptor >= 0) {
        close(box->descriptor);
        box->descriptor = -1;
    }
    free_notices(take_all(box));
    ferry_unlock();
}

static void mailbox_dealloc(PyObject *self) {
    inbox *box = ((mailbox_object *)self)->box;
    if (box) {
        ferry_lock();
        inbox_close(box);
        inbox_release(box);
        ferry_unlock();
    }
    Py_TYPE(self)->tp_free(self);
}

static PyObject *mailbox_close(mailbox_object *self, PyObject *unused) {
    inbox_close(self->box);
    Py_RETURN_NONE;
}

static PyObject *mailbox_fileno(mailbox_object *self, PyObject *unused) {
    return PyLong_FromLong(self->box->descriptor);
}

static PyObject *mailbox_receive_log(mailbox_object *self, PyObject *unused) {
    log_inbox = self->box;
    mailbox_has_log = true;
    ferry_log_set_callback(on_log, log_inbox);
    Py_RETURN_NONE;
}

static PyObject *decode_notice(const notice *entry) {
    if (!entry->is_line) {
        return PyLong_FromLongLong(entry->ticket);
    }
    PyObject *line = PyUnicode_DecodeUTF8(entry->line, (Py_ssize_t)strlen(entry->line), "replace");
    return Py_BuildValue("LN", entry->ticket, line);
}

static PyObject *mailbox_drain(mailbox_object *self, PyObject *unused) {
    // Read first, so that a notice posted after the list is taken leaves the eventfd ready.
    eventfd_t ignored = 0;
    eventfd_read(self->box->descriptor, &ignored);
    ferry_lock();
    notice *first = take_all(self->box);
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

static PyMethodDef mailbox_methods[] = {
    {"close", AS_METHOD(mailbox_close), METH_NOARGS, "Drops present and later notices."},
    {"drain", AS_METHOD(mailbox_drain), METH_NOARGS, "Takes the tickets and (level, line) pairs."},
    {"fileno", AS_METHOD(mailbox_fileno), METH_NOARGS, "Readable while there are notices."},
    {"receive_log", AS_METHOD(mailbox_receive_log), METH_NOARGS, "Sends the library's log here."},
    {0},
};

PyTypeObject mailbox_type = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "tensorferry._native.Mailbox",
    .tp_doc = "Collects the tickets of finished futures, and log lines.",
    .tp_basicsize = sizeof(mailbox_object),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = mailbox_new,
    .tp_dealloc = mailbox_dealloc,
    .tp_methods = mailbox_methods,
};
