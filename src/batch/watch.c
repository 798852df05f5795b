// Noticing that no caller waits for a batch any more.
#include "base/fork.h"
#include "batch/entry.h"

// The batches that have a hook and may share calls with others. Those that are not collated can be
// as many as there are coroutines, so their entries point at them instead.
static ferry_list watched;

static bool has_callers(const ferry_batch *batch) {
    for (size_t index = 0; index < batch->part_count; index++) {
        if (!batch->parts[index].entry->call->is_complete) {
            return true;
        }
    }
    return false;
}

static void set_watched(ferry_batch *batch, bool is_watched) {
    ferry_node_unlink(&batch->in_watched);
    if (batch->collate == FERRY_COLLATE_NONE) {
        for (size_t index = 0; index < batch->part_count; index++) {
            batch->parts[index].entry->watcher = is_watched ? batch : NULL;
        }
    } else if (is_watched) {
        ferry_list_append(&watched, &batch->in_watched);
    }
}

bool ferry_batch_check_callers(ferry_batch *batch) {
    if (batch->generation != ferry_fork_generation() || has_callers(batch)) {
        return false;
    }
    set_watched(batch, false);
    batch->on_abandoned(batch->abandoned_context);
    return true;
}

void ferry_batch_on_abandoned(ferry_batch *batch, void (*hook)(void *context), void *context) {
    ferry_lock();
    batch->on_abandoned = hook;
    batch->abandoned_context = context;
    batch->generation = ferry_fork_generation();
    set_watched(batch, hook != NULL);
    if (hook) {
        ferry_batch_check_callers(batch);
    }
    ferry_unlock();
}

void ferry_batches_check_callers(void) {
    // A hook may cancel more calls, so the search starts over after each.
    for (ferry_node *node = watched.first; node;) {
        node = ferry_batch_check_callers(FERRY_OWNER(node, ferry_batch, in_watched)) ? watched.first
                                                                                     : node->next;
    }
}
