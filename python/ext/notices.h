// How events under the library's lock reach Python without taking the GIL there.
//
// A notice queue is a list and an eventfd. Notices hold no Python object, only a ticket that
// the Python layer looks up, so any thread can free them.
#ifndef NOTICES_H
#define NOTICES_H

#include "binding.h"

extern PyTypeObject notice_queue_type;

typedef struct notice notice;

// Posts `ticket` to `queue` when `future` ends, or now if it has. `*last` starts as NULL, and is
// that future's latest notice. It needs no release, and is not read once the future has ended.
bool notice_queue_subscribe(PyObject *queue, long long ticket, ferry_future *future, notice **last);

// The same for when `stream` is ready. Cancel it before it is destroyed.
bool notice_queue_subscribe_stream(PyObject *queue, long long ticket, ferry_stream *stream,
                                   notice **last);

// A notice of `ticket` for `queue`. Under the library's lock, it is then posted or discarded.
notice *notice_create(PyObject *queue, long long ticket);
void notice_post(notice *entry);
void notice_discard(notice *entry);

// For `ferry_state_options.forget`. Posts the negative of `key` where the log goes.
void notice_forget_state(void *unused, int64_t key);

// Whether this process has a notice queue for the library's log.
extern bool has_log_queue;

// Makes sure that somebody reads the log, which a forked child has to arrange anew.
static inline bool ensure_callback_thread(void) {
    if (has_log_queue) {
        return true;
    }
    PyObject *result = PyObject_CallNoArgs(hooks.start_callback_thread);
    Py_XDECREF(result);
    return result != NULL;
}

#endif
