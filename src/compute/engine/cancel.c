#include "base/system.h"
#include "ferry/engine.h"

#include <sched.h>

// `is_busy` guards the hook, and is held only while that is set or runs.
struct ferry_cancel {
    atomic_bool is_requested;
    atomic_bool is_busy;
    void (*hook)(void *context);
    void *context;
};

static void enter(ferry_cancel *cancel) {
    while (atomic_exchange_explicit(&cancel->is_busy, true, memory_order_acquire)) {
        sched_yield();
    }
}

static void leave(ferry_cancel *cancel) {
    atomic_store_explicit(&cancel->is_busy, false, memory_order_release);
}

ferry_cancel *ferry_cancel_create(void) {
    return calloc(1, sizeof(ferry_cancel));
}

void ferry_cancel_destroy(ferry_cancel *cancel) {
    free(cancel);
}

void ferry_cancel_request(ferry_cancel *cancel) {
    if (!cancel) {
        return;
    }
    enter(cancel);
    if (!atomic_exchange(&cancel->is_requested, true) && cancel->hook) {
        cancel->hook(cancel->context);
    }
    leave(cancel);
}

bool ferry_cancel_is_requested(const ferry_cancel *cancel) {
    return cancel && atomic_load_explicit(&cancel->is_requested, memory_order_acquire);
}

void ferry_cancel_reset(ferry_cancel *cancel) {
    if (cancel) {
        atomic_store_explicit(&cancel->is_requested, false, memory_order_release);
    }
}

bool ferry_cancel_set_hook(ferry_cancel *cancel, void (*hook)(void *context), void *context) {
    if (!cancel) {
        return true;
    }
    enter(cancel);
    bool is_set = !ferry_cancel_is_requested(cancel);
    cancel->hook = is_set ? hook : NULL;
    cancel->context = context;
    leave(cancel);
    return is_set;
}
