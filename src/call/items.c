// The frontend keeps a stream's window, which only the call's own items narrow. So a method that
// saw room may let go of the lock to make its item, and can still send it. A client that does not
// read its connection takes the room of all its streams away too, but that only shows in
// `ferry_call_room`, and fails no send.
//
// Sending may let go of the lock, and the call may complete meanwhile. `ferry_items` lasts as long
// as the call's memory does.
#include "call/items.h"

#include "call/peer.h"
#include "value/codec.h"
#include "value/spec.h"

#include <assert.h>

// The room of a plain call. It never runs out, so this only says how many are worth making at once.
#define LIST_ROOM 1024

// More than a list within a value's limits has, keys included.
#define MAX_LIST_NODES (2 * (FERRY_MAX_LEAVES + FERRY_MAX_CONTAINERS))

struct ferry_items {
    ferry_call *call;
    const ferry_item_limits *limits;
    size_t count;
    uint64_t kept_bytes; // Its part of the method's.
    void (*on_room)(void *context, ferry_call *call) FERRY_PINNED;
    void *room_context;
    ferry_task announce_task;
    ferry_task held_back_task; // In the peer's list while that is congested.

    // For a plain call.
    ferry_value **list;
    size_t list_capacity;
    uint64_t list_bytes;
    size_t list_nodes;
};

FERRY_PINNED static void announce_room(ferry_task *task) {
    ferry_items *self = FERRY_OWNER(task, ferry_items, announce_task);
    ferry_call *call = ferry_call_retain(self->call);
    if (self->on_room && ferry_call_room(call) > 0) {
        self->on_room(self->room_context, call);
    }
    ferry_call_release(call);
}

void ferry_call_notify_room(ferry_call *call) {
    if (call->items && !call->is_complete) {
        ferry_lock_defer(&call->items->announce_task);
    }
}

static void end_holding_back(ferry_task *task) {
    ferry_call_notify_room(FERRY_OWNER(task, ferry_items, held_back_task)->call);
}

ferry_status ferry_items_open(ferry_call *call, const ferry_item_limits *limits,
                              ferry_error *error) {
    call->items = malloc(sizeof *call->items);
    if (!call->items) {
        return ferry_fail_memory(error, "a stream");
    }
    *call->items = (ferry_items){.call = call,
                                 .limits = limits,
                                 .announce_task.run = announce_room,
                                 .held_back_task.run = end_holding_back};
    call->stats->streams += limits != NULL;
    return FERRY_OK;
}

void ferry_items_close(ferry_items *self) {
    self->call->stats->streams -= self->limits != NULL;
    self->call->stats->kept_bytes -= self->kept_bytes;
    ferry_node_unlink(&self->announce_task.node);
    ferry_node_unlink(&self->held_back_task.node);
}

// The memory that a list takes, of which small items are mostly nodes.
static uint64_t list_cost(uint64_t size_bytes, size_t node_count) {
    return size_bytes + node_count * (sizeof(ferry_value) + sizeof(ferry_value *));
}

static void clear_list(ferry_items *self) {
    for (size_t index = 0; self->list && index < self->count; index++) {
        ferry_value_release(self->list[index]);
    }
    free(self->list);
    self->list = NULL;
    self->call->stats->listed_bytes -= list_cost(self->list_bytes, self->list_nodes);
    self->list_bytes = 0;
    self->list_nodes = 0;
}

void ferry_items_destroy(ferry_items *self) {
    clear_list(self);
    free(self);
}

bool ferry_items_are_declared(const ferry_call *call) {
    return call->items && call->items->limits;
}

ferry_status ferry_fail_undeclared_items(ferry_error *error) {
    return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                      "a method that answers with items has to be bound with the option `streams`");
}

static ferry_status check_list(const ferry_items *self, const ferry_extent *added,
                               ferry_error *error) {
    assert(self->limits); // A method that does not stream has items only for a reader.
    const ferry_call *call = self->call;
    uint64_t caller_bytes =
        call->frontend->max_reply_bytes ? call->frontend->max_reply_bytes(call) : UINT64_MAX;
    uint64_t limit_bytes = FERRY_MIN(caller_bytes, self->limits->max_list_bytes);
    if (self->list_bytes + added->size_bytes > limit_bytes) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "the list of a stream's first %zu items is over the %s's "
                          "max_message_bytes of %" PRIu64 "; read the call as a stream",
                          self->count + 1, limit_bytes == caller_bytes ? "client" : "server",
                          limit_bytes);
    }
    if (self->count == FERRY_MAX_LEAVES || self->list_nodes + added->node_count > MAX_LIST_NODES) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "the list of a stream's first %zu items has more parts than one value "
                          "may; read the call as a stream",
                          self->count + 1);
    }
    uint64_t own_bytes = list_cost(self->list_bytes, self->list_nodes);
    if (call->stats->listed_bytes - own_bytes > self->limits->budget_bytes) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED,
                          "the lists of other calls of this method fill the server's budget of "
                          "%" PRIu64 " bytes; read the call as a stream, or raise %s",
                          self->limits->budget_bytes, ferry_option("max_buffered_bytes"));
    }
    return FERRY_OK;
}

static bool make_place_in_list(ferry_items *self) {
    if (self->count < self->list_capacity) {
        return true;
    }
    size_t capacity = FERRY_MAX(2 * self->list_capacity, 16);
    ferry_value **list = realloc(self->list, capacity * sizeof(ferry_value *));
    if (list) {
        self->list = list;
        self->list_capacity = capacity;
    }
    return list != NULL;
}

static ferry_status add_to_list(ferry_items *self, const ferry_value *item, ferry_error *error) {
    ferry_extent extent;
    FERRY_TRY(ferry_value_measure(item, &extent, error));
    FERRY_TRY(check_list(self, &extent, error));
    bool was_suspended = extent.size_bytes >= FERRY_MIN_SPAN_BYTES && ferry_lock_suspend();
    ferry_value *copy = ferry_value_copy(item);
    ferry_lock_resume(was_suspended);
    if (!copy || !make_place_in_list(self)) {
        ferry_value_release(copy);
        return ferry_fail_memory(error, "the list of a stream's items");
    }
    self->list[self->count++] = copy;
    self->list_bytes += extent.size_bytes;
    self->list_nodes += extent.node_count;
    self->call->stats->listed_bytes += list_cost(extent.size_bytes, extent.node_count);
    return FERRY_OK;
}

static uint64_t cost_of(const ferry_value *value) {
    ferry_extent extent;
    return value && ferry_value_measure(value, &extent, NULL) == FERRY_OK
               ? list_cost(extent.size_bytes, extent.node_count)
               : 0;
}

// From its first item on, its reader sets a stream's pace, which must not hold up that client's
// other calls. So its arguments count against its method instead of its client's credit.
static void keep_arguments(ferry_items *self) {
    ferry_call *call = self->call;
    if (!call->is_complete) {
        self->kept_bytes = cost_of(call->args) + cost_of(call->kwargs);
        call->stats->kept_bytes += self->kept_bytes;
    }
    call->frontend->release_credit(call);
}

static ferry_status send_to_reader(ferry_items *self, const ferry_value *item, ferry_error *error) {
    ferry_call *call = self->call;
    if (call->frontend->room(call) == 0) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "the method sent item %zu of its stream without room for it",
                          self->count + 1);
    }
    FERRY_TRY(call->frontend->send_item(call, item, error));
    if (self->count++ == 0) {
        keep_arguments(self);
    }
    return FERRY_OK;
}

static ferry_status add_item(ferry_items *self, const ferry_value *item, ferry_error *error) {
    ferry_call *call = self->call;
    call->has_started = true;
    ferry_value *converted = NULL;
    if (call->returns) {
        const char *root = self->limits ? "item" : "result";
        FERRY_TRY(ferry_value_conform(item, call->returns, root, &converted, error));
    }
    ferry_status status = call->takes_items ? send_to_reader(self, converted ?: item, error)
                                            : add_to_list(self, converted ?: item, error);
    ferry_value_release(converted);
    return status;
}

static ferry_value *take_list(ferry_items *self) {
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, self->count);
    for (size_t index = 0; list && index < self->count; index++) {
        list->items[index] = ferry_value_retain(self->list[index]);
    }
    clear_list(self);
    return list;
}

ferry_status ferry_items_finish(ferry_items *self, const ferry_value *last, ferry_error *error) {
    if (last) {
        FERRY_TRY(add_item(self, last, error));
    }
    ferry_call *call = self->call;
    ferry_value *answer =
        call->takes_items ? ferry_int_create((int64_t)self->count) : take_list(self);
    ferry_status status = answer ? call->frontend->reply(call, answer, error)
                                 : ferry_fail_memory(error, "the end of a stream");
    ferry_value_release(answer);
    return status;
}

size_t ferry_call_room(ferry_call *call) {
    ferry_lock();
    size_t room = 0;
    if (!call->is_complete && ferry_items_are_declared(call)) {
        room = call->takes_items ? call->frontend->room(call) : LIST_ROOM;
    }
    if (room > 0 && call->takes_items && call->peer->is_congested) {
        room = 0;
        ferry_node *node = &call->items->held_back_task.node;
        if (!node->list) {
            ferry_list_append(&call->peer->held_back, node);
        }
    }
    ferry_unlock();
    return room;
}

bool ferry_call_on_room(ferry_call *call, void (*hook)(void *context, ferry_call *call),
                        void *context) {
    ferry_lock();
    bool is_open = !call->is_complete && ferry_items_are_declared(call);
    if (is_open) {
        call->items->on_room = hook;
        call->items->room_context = context;
    }
    ferry_unlock();
    return is_open;
}

ferry_status ferry_call_send(ferry_call *call, const ferry_value *item, ferry_error *error) {
    ferry_lock();
    call->references++;
    ferry_error cause;
    ferry_status status = FERRY_OK;
    if (!call->is_complete) {
        status = !ferry_items_are_declared(call) ? ferry_fail_undeclared_items(&cause)
                 : item                          ? add_item(call->items, item, &cause)
                                                 : ferry_fail_memory(&cause, "an item");
    }
    if (status != FERRY_OK && ferry_call_fail(call, &cause, NULL)) {
        ferry_fail_with(error, &cause);
    } else if (call->is_complete) {
        status = ferry_fail(error, FERRY_CANCELLED, "the stream has ended");
    }
    ferry_call_release(call);
    ferry_unlock();
    return status;
}
