// Failures as leaves of a batch's result.
//
// Each stands in the result as a handle, and is looked for only in what the cutting gives a call.
// So whatever decides which rows are whose also decides whose failure it is. The handles' scope is
// random, so that one which a caller sent, and the handler returned, is not taken for a failure.
#include "base/system.h"
#include "batch/entry.h"
#include "ferry/context.h"
#include "value/node.h"

typedef struct failure {
    ferry_error cause;
    ferry_value *details;
} failure;

struct ferry_batch_failures {
    uint64_t scope;
    size_t count;
    size_t capacity;
    failure items[];
};

static bool make_room(ferry_batch *batch) {
    ferry_batch_failures *old = batch->failures;
    if (old && old->count < old->capacity) {
        return true;
    }
    ferry_batch_failures head = old ? *old : (ferry_batch_failures){0};
    if (!old && ferry_random_fill(&head.scope, sizeof head.scope, NULL) != FERRY_OK) {
        return false;
    }
    head.capacity = 2 * head.capacity + 1;
    ferry_batch_failures *grown = realloc(old, sizeof head + head.capacity * sizeof(failure));
    if (grown) {
        *grown = head;
        batch->failures = grown;
    }
    return grown != NULL;
}

ferry_value *ferry_batch_failure_create(ferry_batch *batch, const ferry_error *cause,
                                        const ferry_value *details) {
    if (!make_room(batch)) {
        return NULL;
    }
    ferry_value *copy = details ? ferry_value_copy(details) : NULL;
    if (details && !copy) {
        return NULL;
    }
    ferry_batch_failures *failures = batch->failures;
    failures->items[failures->count] = (failure){*cause, copy};
    return ferry_handle_create((ferry_handle){failures->scope, failures->count++});
}

static const failure *find(const ferry_batch_failures *failures, const ferry_value *value) {
    if (value->kind == FERRY_KIND_HANDLE) {
        ferry_handle handle = ferry_handle_get(value);
        bool is_failure = handle.scope == failures->scope && handle.id < failures->count;
        return is_failure ? &failures->items[handle.id] : NULL;
    }
    const failure *found = NULL;
    for (size_t index = 0; !found && ferry_is_container(value) && index < value->size; index++) {
        found = find(failures, *ferry_item_place(value, index));
    }
    return found;
}

bool ferry_batch_failures_apply(const ferry_batch_failures *failures, ferry_entry *entry,
                                const ferry_value *result) {
    const failure *found = result ? find(failures, result) : NULL;
    if (found) {
        ferry_call_fail(entry->call, &found->cause, found->details);
        ferry_entry_withdraw(entry);
    }
    return found != NULL;
}

void ferry_batch_failures_destroy(ferry_batch_failures *failures) {
    for (size_t index = 0; index < failures->count; index++) {
        ferry_value_release(failures->items[index].details);
    }
    free(failures);
}
