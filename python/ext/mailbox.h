// How news from under the library's lock reaches Python without taking the GIL there.
//
// A mailbox is a list of notices and an eventfd. Notices hold no Python object, only a ticket that
// the Python layer looks up, so any thread can free them.
#ifndef MAILBOX_H
#define MAILBOX_H

#include "binding.h"

extern PyTypeObject mailbox_type;

typedef struct notice notice;

// Posts `ticket` to `mailbox` when `future` ends, or now if it has. `*last` starts as NULL, and is
// that future's latest notice. It needs no release, and is not read once the future has ended.
bool mailbox_subscribe(PyObject *mailbox, long long ticket, ferry_future *future, notice **last);

// Whether this process has a mailbox for the library's log.
extern bool mailbox_has_log;

// Makes sure that somebody reads the log, which a forked child has to arrange anew.
static inline bool ensure_callback_thread(void) {
    if (mailbox_has_log) {
        return true;
    }
    PyObject *result = PyObject_CallNoArgs(hooks.start_callback_thread);
    Py_XDECREF(result);
    return result != NULL;
}

#endif
