#include "call/call.h"

struct ferry_wait_list {
    ferry_list calls;
};

ferry_status ferry_wait_list_create(ferry_wait_list **out_list, ferry_error *error) {
    *out_list = calloc(1, sizeof **out_list);
    return *out_list ? FERRY_OK : ferry_fail_memory(error, "a wait list");
}

void ferry_wait_list_destroy(ferry_wait_list *list) {
    if (!list) {
        return;
    }
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "what the call waited for is gone");
    ferry_lock();
    while (list->calls.first) {
        ferry_call_cancel(FERRY_OWNER(list->calls.first, ferry_call, in_wait_list), &cause);
    }
    ferry_unlock();
    free(list);
}

static void park(ferry_wait_list *list, ferry_call *call, bool is_idle) {
    ferry_lock();
    if (!call->is_complete) {
        call->references += !call->in_wait_list.list;
        ferry_node_unlink(&call->in_wait_list);
        ferry_list_append(&list->calls, &call->in_wait_list);
        call->stats->pending += !call->is_pending;
        call->is_pending = true;
        ferry_call_set_idle(call, is_idle);
        call->frontend->release_credit(call);
    }
    ferry_unlock();
}

void ferry_wait_list_park(ferry_wait_list *list, ferry_call *call) {
    park(list, call, false);
}

void ferry_wait_list_park_idle(ferry_wait_list *list, ferry_call *call) {
    park(list, call, true);
}

void ferry_wait_list_visit(ferry_wait_list *list, bool (*visit)(void *context, ferry_call *call),
                           void *context) {
    // Calls that stay are set aside, so that any call may leave meanwhile.
    ferry_lock_pin();
    ferry_list visited = {0};
    bool goes_on = true;
    for (size_t left = list->calls.count; goes_on && left > 0 && list->calls.first; left--) {
        ferry_node *node = ferry_list_pop(&list->calls);
        ferry_list_append(&visited, node);
        ferry_call *call = ferry_call_retain(FERRY_OWNER(node, ferry_call, in_wait_list));
        goes_on = visit(context, call);
        ferry_call_release(call);
    }
    while (visited.last) {
        ferry_node *node = visited.last;
        ferry_node_unlink(node);
        ferry_list_prepend(&list->calls, node);
    }
    ferry_lock_unpin();
}

size_t ferry_wait_list_count(const ferry_wait_list *list) {
    ferry_lock();
    size_t count = list->calls.count;
    ferry_unlock();
    return count;
}
