// Which calls wait, and which of them make the next batch.
#include "batch/queue.h"

#include "base/heap.h"
#include "base/loop.h"
#include "base/table.h"
#include "batch/entry.h"
#include "call/peer.h"

// Calls that agree, first in first out.
struct ferry_entry_group {
    ferry_node in_queue;
    ferry_heap_node by_age;
    ferry_heap_node by_age_if_full;
    ferry_slot slot;
    ferry_list entries;
    size_t rows; // That wait.
};

struct ferry_queue {
    size_t references;
    size_t batch_size;
    bool is_closed;
    int64_t entry_count; // So far.
    ferry_list groups;
    ferry_heap_node *oldest; // Groups, by the serials of their first calls.
    ferry_heap_node *oldest_full;
    ferry_table groups_by_hash;
    ferry_list held_back; // Entries of congested peers.
    ferry_entry_group *spare_group;
    int64_t hurried_until_ns;
    ferry_condition changed;
    size_t running_count; // Batches that were handed out and not answered. Each holds a reference.
    size_t pause_count;
    ferry_condition drained;
    // One getter can stand for all, unless they differ in how long they let a batch fill.
    size_t getter_count;
    int64_t last_max_wait_ns;
    bool has_mixed_getters;
};

static ferry_status check_batch_size(size_t batch_size, ferry_error *error) {
    if (batch_size == 0 || batch_size > INT32_MAX) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "batch_size must be from 1 to %d, not %zu",
                          INT32_MAX, batch_size);
    }
    return FERRY_OK;
}

static ferry_status fail_closed(ferry_error *error) {
    return ferry_fail(error, FERRY_OUT_OF_RANGE, "the queue is closed");
}

ferry_status ferry_queue_create(size_t batch_size, ferry_queue **out_queue, ferry_error *error) {
    ferry_status status = check_batch_size(batch_size, error);
    if (status != FERRY_OK) {
        return status;
    }
    *out_queue = malloc(sizeof **out_queue);
    if (!*out_queue) {
        return ferry_fail_memory(error, "a queue");
    }
    **out_queue = (ferry_queue){.references = 1, .batch_size = batch_size};
    return FERRY_OK;
}

ferry_queue *ferry_queue_retain(ferry_queue *queue) {
    ferry_lock();
    queue->references++;
    ferry_unlock();
    return queue;
}

void ferry_queue_release(ferry_queue *queue) {
    ferry_lock();
    if (queue && --queue->references == 0) {
        ferry_table_clear(&queue->groups_by_hash);
        free(queue->spare_group);
        free(queue);
    }
    ferry_unlock();
}

static ferry_entry *first_entry(const ferry_entry_group *group) {
    return FERRY_OWNER(group->entries.first, ferry_entry, in_group);
}

static ferry_entry_group *group_at(const ferry_node *node) {
    return FERRY_OWNER(node, ferry_entry_group, in_queue);
}

static size_t capacity_of(const ferry_queue *queue, const ferry_entry_group *group) {
    return first_entry(group)->collate == FERRY_COLLATE_NONE ? 1 : queue->batch_size;
}

static bool is_full(const ferry_queue *queue, const ferry_entry_group *group) {
    return group->rows >= capacity_of(queue, group);
}

static size_t waiting_rows(const ferry_entry *entry) {
    return entry->rows - entry->rows_handed_out;
}

static void wake_getters(ferry_queue *queue) {
    if (queue->has_mixed_getters) {
        ferry_condition_broadcast(&queue->changed);
    } else {
        ferry_condition_signal(&queue->changed);
    }
}

// Frees an empty group, and otherwise puts it where its size and its first call's age say.
static void settle_group(ferry_queue *queue, ferry_entry_group *group) {
    if (group->by_age.place) {
        ferry_heap_remove(&queue->oldest, &group->by_age);
    }
    if (group->by_age_if_full.place) {
        ferry_heap_remove(&queue->oldest_full, &group->by_age_if_full);
    }
    if (!group->entries.first) {
        ferry_node_unlink(&group->in_queue);
        ferry_table_remove(&queue->groups_by_hash, &group->slot);
        free(queue->spare_group);
        queue->spare_group = group;
        return;
    }
    ferry_heap_add(&queue->oldest, &group->by_age, first_entry(group)->serial);
    if (is_full(queue, group)) {
        ferry_heap_add(&queue->oldest_full, &group->by_age_if_full, group->by_age.key);
    }
}

static bool entries_agree(const ferry_entry *first, const ferry_entry *second) {
    const ferry_call *left = first->call;
    const ferry_call *right = second->call;
    ferry_collate collate = first->collate;
    if (collate != second->collate || collate == FERRY_COLLATE_NONE) {
        return collate == second->collate;
    }
    if (left->kwargs && right->kwargs
            ? ferry_values_agree(left->kwargs, right->kwargs, collate, "", NULL) != FERRY_OK
            : left->kwargs != right->kwargs) {
        return false;
    }
    return ferry_values_agree(left->args, right->args, collate, "", NULL) == FERRY_OK;
}

// The group that `entry` agrees with, which may be new and empty. NULL when memory runs out.
static ferry_entry_group *find_group(ferry_queue *queue, const ferry_entry *entry) {
    for (ferry_slot *slot = ferry_table_find(&queue->groups_by_hash, entry->hash); slot;
         slot = ferry_table_find_next(slot)) {
        ferry_entry_group *group = FERRY_OWNER(slot, ferry_entry_group, slot);
        if (entries_agree(first_entry(group), entry)) {
            return group;
        }
    }
    ferry_entry_group *group = queue->spare_group ? queue->spare_group : malloc(sizeof *group);
    queue->spare_group = NULL;
    if (group) {
        *group = (ferry_entry_group){0};
        ferry_list_append(&queue->groups, &group->in_queue);
        ferry_table_insert(&queue->groups_by_hash, &group->slot, entry->hash);
    }
    return group;
}

static void enqueue(ferry_entry *entry, bool is_returning) {
    ferry_queue *queue = entry->queue;
    ferry_entry_group *group = queue->is_closed ? NULL : find_group(queue, entry);
    if (!group) {
        ferry_error cause;
        if (queue->is_closed) {
            fail_closed(&cause);
        } else {
            ferry_fail_memory(&cause, "a batch");
        }
        ferry_call_fail(entry->call, &cause, NULL);
        ferry_entry_withdraw(entry);
        return;
    }
    entry->group = group;
    ferry_list_insert(&group->entries, is_returning ? NULL : group->entries.last, &entry->in_group);
    group->rows += waiting_rows(entry);
    bool is_first = !entry->in_group.previous;
    if (is_first || (!group->by_age_if_full.place && is_full(queue, group))) {
        settle_group(queue, group);
    }
    if (is_first || group->rows >= queue->batch_size) {
        wake_getters(queue);
    }
}

// The caller settles the group.
static void leave_group(ferry_entry_group *group, ferry_entry *entry) {
    ferry_node_unlink(&entry->in_group);
    group->rows -= waiting_rows(entry);
    entry->group = NULL;
}

void ferry_entry_withdraw(ferry_entry *entry) {
    ferry_queue *queue = entry->queue;
    ferry_entry_group *group = entry->group;
    if (!queue) {
        return;
    }
    if (group) {
        leave_group(group, entry);
        settle_group(queue, group);
    }
    ferry_node_unlink(&entry->in_group);
    ferry_node_unlink(&entry->resume.node);
    entry->queue = NULL;
    ferry_entry_release(entry);
    ferry_queue_release(queue);
}

static void on_cancel(void *entry, ferry_call *call) {
    ferry_entry_withdraw(entry);
    ferry_batches_check_callers();
}

static void resume(ferry_task *task) {
    ferry_entry *entry = FERRY_OWNER(task, ferry_entry, resume);
    ferry_node_unlink(&entry->in_group);
    enqueue(entry, true);
}

static ferry_status describe(const ferry_call *call, ferry_collate collate, ferry_form *form,
                             ferry_error *error) {
    *form = (ferry_form){.hash = collate, .rows = collate != FERRY_COLLATE_CONCAT};
    if (collate == FERRY_COLLATE_NONE) {
        return FERRY_OK;
    }
    ferry_status status = ferry_form_add(form, call->args, collate, "args", error);
    if (status == FERRY_OK && call->kwargs) {
        status = ferry_form_add(form, call->kwargs, collate, "kwargs", error);
    }
    if (status == FERRY_OK && (form->rows == 0 || form->rows > INT32_MAX)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "this method joins calls by their rows, so a call needs a tensor with 1 "
                          "to %d rows",
                          INT32_MAX);
    }
    return status;
}

void ferry_queue_put(ferry_queue *queue, ferry_call *call, ferry_collate collate) {
    ferry_form form;
    ferry_error cause;
    if (describe(call, collate, &form, &cause) != FERRY_OK) {
        ferry_call_fail(call, &cause, NULL);
        return;
    }
    ferry_entry *entry = malloc(sizeof *entry);
    if (!entry) {
        ferry_fail_memory(&cause, "a queued call");
        ferry_call_fail(call, &cause, NULL);
        return;
    }
    *entry = (ferry_entry){.resume.run = resume,
                           .queue = queue,
                           .call = call,
                           .collate = collate,
                           .hash = form.hash,
                           .serial = queue->entry_count++,
                           .references = 1,
                           .rows = form.rows};
    queue->references++;
    call->references++;
    call->on_cancel = on_cancel;
    call->cancel_context = entry;
    enqueue(entry, false);
}

// The oldest group that is full or has waited enough. Otherwise NULL, and when to look again.
static ferry_entry_group *find_ready(const ferry_queue *queue, int64_t max_wait_ns, int64_t now_ns,
                                     int64_t *out_retry_ns) {
    *out_retry_ns = FERRY_FOREVER;
    if (!queue->groups.first || queue->pause_count > 0) {
        return NULL;
    }
    ferry_entry_group *oldest = FERRY_OWNER(queue->oldest, ferry_entry_group, by_age);
    int64_t oldest_ns = first_entry(oldest)->call->arrived_ns;
    *out_retry_ns = ferry_time_add(oldest_ns, max_wait_ns);
    if (max_wait_ns == 0 || *out_retry_ns <= now_ns || oldest_ns <= queue->hurried_until_ns) {
        return oldest;
    }
    return queue->oldest_full ? FERRY_OWNER(queue->oldest_full, ferry_entry_group, by_age_if_full)
                              : NULL;
}

// Moves the calls of congested peers out of the next batch's way. Returns whether there were any.
static bool hold_back_congested(ferry_queue *queue, ferry_entry_group *group) {
    size_t capacity = capacity_of(queue, group);
    size_t count_before = group->entries.count;
    size_t rows = 0;
    for (ferry_node *next = group->entries.first; next && rows < capacity;) {
        ferry_entry *entry = FERRY_OWNER(next, ferry_entry, in_group);
        next = next->next;
        if (entry->call->peer->is_congested) {
            leave_group(group, entry);
            ferry_list_append(&queue->held_back, &entry->in_group);
            ferry_list_append(&entry->call->peer->held_back, &entry->resume.node);
        } else {
            rows += waiting_rows(entry);
        }
    }
    bool has_changed = group->entries.count != count_before;
    if (has_changed) {
        settle_group(queue, group);
    }
    return has_changed;
}

// A call that would fit a batch of its own is split only for a getter that wants full batches.
static ferry_batch *take_batch(ferry_queue *queue, ferry_entry_group *group, bool wants_full) {
    size_t capacity = capacity_of(queue, group);
    size_t max_parts = FERRY_MIN(capacity, group->entries.count);
    ferry_batch *batch = malloc(sizeof *batch + max_parts * sizeof(ferry_part));
    if (!batch) {
        return NULL;
    }
    *batch = (ferry_batch){.queue = queue, .collate = first_entry(group)->collate};
    queue->references++;
    queue->running_count++;
    while (group->entries.first && batch->rows < capacity) {
        ferry_entry *entry = first_entry(group);
        size_t rows = FERRY_MIN(waiting_rows(entry), capacity - batch->rows);
        if (rows < waiting_rows(entry) && entry->rows <= capacity && !wants_full) {
            break;
        }
        batch->parts[batch->part_count++] =
            (ferry_part){entry, entry->rows_handed_out, rows, false};
        batch->rows += rows;
        entry->references++;
        entry->rows_handed_out += rows;
        group->rows -= rows;
        if (waiting_rows(entry) == 0) {
            leave_group(group, entry);
            ferry_entry_withdraw(entry);
        }
    }
    settle_group(queue, group);
    return batch;
}

void ferry_queue_end_batch(ferry_queue *queue) {
    if (--queue->running_count == 0 && queue->pause_count > 0) {
        ferry_condition_broadcast(&queue->drained);
    }
    ferry_queue_release(queue);
}

static ferry_status wait_for_batch(ferry_queue *queue, int64_t max_wait_ns, int64_t deadline_ns,
                                   int64_t now_ns, ferry_batch **out_batch, ferry_error *error) {
    ferry_status waited = FERRY_OK;
    while (!queue->is_closed) {
        int64_t retry_ns;
        ferry_entry_group *group = find_ready(queue, max_wait_ns, now_ns, &retry_ns);
        if (group && hold_back_congested(queue, group)) {
            continue;
        }
        if (group) {
            *out_batch = take_batch(queue, group, max_wait_ns == FERRY_FOREVER);
            return *out_batch ? FERRY_OK : ferry_fail_memory(error, "a batch");
        }
        if (now_ns >= deadline_ns) {
            return ferry_fail_wait(error, FERRY_DEADLINE_EXCEEDED, "a batch");
        }
        waited = ferry_wait(&queue->changed, ferry_loop_source(), FERRY_MIN(deadline_ns, retry_ns));
        if (waited != FERRY_OK && waited != FERRY_DEADLINE_EXCEEDED) {
            return ferry_fail_wait(error, waited, "a batch");
        }
        now_ns = ferry_recent_ns();
    }
    return fail_closed(error);
}

ferry_status ferry_queue_get(ferry_queue *queue, int64_t max_wait_ns, int64_t deadline_ns,
                             ferry_batch **out_batch, ferry_error *error) {
    max_wait_ns = FERRY_MAX(max_wait_ns, 0);
    ferry_lock();
    queue->has_mixed_getters = queue->getter_count++ > 0 &&
                               (queue->has_mixed_getters || queue->last_max_wait_ns != max_wait_ns);
    queue->last_max_wait_ns = max_wait_ns;
    ferry_status status = ferry_loop_start(error);
    while (status == FERRY_OK) {
        int64_t now_ns = ferry_loop_arrive(queue->oldest_full != NULL);
        status = wait_for_batch(queue, max_wait_ns, deadline_ns, now_ns, out_batch, error);
        if (queue->groups.first) {
            wake_getters(queue);
        }
        now_ns = ferry_loop_leave(&queue->changed);
        if (status == FERRY_OK && ferry_batch_start(*out_batch, now_ns)) {
            break;
        }
    }
    queue->getter_count--;
    ferry_unlock();
    return status;
}

ferry_status ferry_queue_set_batch_size(ferry_queue *queue, size_t batch_size, ferry_error *error) {
    ferry_status status = check_batch_size(batch_size, error);
    if (status == FERRY_OK) {
        ferry_lock();
        queue->batch_size = batch_size;
        FERRY_LIST_EACH (node, &queue->groups) {
            settle_group(queue, group_at(node));
        }
        wake_getters(queue);
        ferry_unlock();
    }
    return status;
}

size_t ferry_queue_batch_size(ferry_queue *queue) {
    ferry_lock();
    size_t batch_size = queue->batch_size;
    ferry_unlock();
    return batch_size;
}

ferry_status ferry_queue_pause(ferry_queue *queue, int64_t deadline_ns, ferry_error *error) {
    ferry_lock();
    queue->pause_count++;
    ferry_status status = FERRY_OK;
    while (queue->running_count > 0 && status == FERRY_OK) {
        status = ferry_wait(&queue->drained, NULL, deadline_ns);
    }
    if (status != FERRY_OK) {
        ferry_queue_resume(queue);
    }
    ferry_unlock();
    return status == FERRY_OK ? status : ferry_fail_wait(error, status, "running batches to end");
}

void ferry_queue_resume(ferry_queue *queue) {
    ferry_lock();
    queue->pause_count -= queue->pause_count > 0;
    if (queue->pause_count == 0) {
        wake_getters(queue);
    }
    ferry_unlock();
}

void ferry_queue_hurry(ferry_queue *queue) {
    queue->hurried_until_ns = ferry_now_ns();
    wake_getters(queue);
}

void ferry_queue_close(ferry_queue *queue) {
    ferry_error cause;
    fail_closed(&cause);
    ferry_lock();
    queue->is_closed = true;
    while (queue->held_back.first) {
        ferry_call_cancel(FERRY_OWNER(queue->held_back.first, ferry_entry, in_group)->call, &cause);
    }
    while (queue->groups.first) {
        ferry_node *last = group_at(queue->groups.first)->entries.last;
        ferry_call_cancel(FERRY_OWNER(last, ferry_entry, in_group)->call, &cause);
    }
    ferry_condition_broadcast(&queue->changed);
    ferry_unlock();
}
