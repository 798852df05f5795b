// Whether the reply to a batch has reached any of its callers.
#include "batch/entry.h"
#include "batch/queue.h"

typedef struct settlement settlement;

// One call's part in a settlement. A split call is in several, which form a chain.
typedef struct share {
    settlement *whole;
    struct share *earlier;
} share;

struct settlement {
    size_t open_count;
    bool is_confirmed;
    void (*hook)(void *context, bool is_confirmed) FERRY_PINNED;
    void *context;
    share shares[];
};

FERRY_PINNED static void count_down(settlement *self) {
    if (--self->open_count == 0) {
        self->hook(self->context, self->is_confirmed);
        free(self);
    }
}

FERRY_PINNED static void on_call_settled(void *context, bool is_confirmed) {
    for (const share *next = context; next;) {
        settlement *whole = next->whole;
        next = next->earlier;
        whole->is_confirmed |= is_confirmed;
        count_down(whole);
    }
}

ferry_status ferry_batch_on_settled(ferry_batch *batch,
                                    void (*hook)(void *context, bool is_confirmed), void *context,
                                    ferry_error *error) {
    settlement *self = malloc(sizeof *self + batch->part_count * sizeof(share));
    if (!self) {
        return ferry_fail_memory(error, "following a batch's replies");
    }
    *self = (settlement){.open_count = 1, .hook = hook, .context = context};
    ferry_lock_pin();
    for (size_t index = 0; index < batch->part_count; index++) {
        ferry_call *call = batch->parts[index].entry->call;
        self->shares[index] = (share){self, call->on_settled ? call->settled_context : NULL};
        self->open_count += ferry_call_on_settled(call, on_call_settled, &self->shares[index]);
    }
    count_down(self);
    ferry_lock_unpin();
    return FERRY_OK;
}
