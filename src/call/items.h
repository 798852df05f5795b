// The answer of a call that comes in items: a stream, or the list that a plain call gets.
#ifndef FERRY_CALL_ITEMS_H
#define FERRY_CALL_ITEMS_H

#include "call/call.h"
#include "ferry/stream.h"

// What a server allows the calls of a method that streams.
typedef struct ferry_item_limits {
    uint64_t max_list_bytes; // For one plain call's list.
    uint64_t budget_bytes;   // For the lists of the method's other calls, and for its `kept_bytes`.
} ferry_item_limits;

// Makes an open call answer in items. `limits` outlives it, and is NULL for a method that does not
// stream, whose reply is then the only item.
ferry_status ferry_items_open(ferry_call *call, const ferry_item_limits *limits,
                              ferry_error *error);

// For a frontend whose `room` was 0 and is no longer. The method's hook runs once the lock is let
// go, so many of these become one.
void ferry_call_notify_room(ferry_call *call);

// For call.c, in this order: the call was claimed, it succeeds, and its last reference goes.
// `ferry_items_finish` may let go of the lock, and `last` may be NULL.
void ferry_items_close(ferry_items *self);
ferry_status ferry_items_finish(ferry_items *self, const ferry_value *last, ferry_error *error);
void ferry_items_destroy(ferry_items *self);

// Whether the call's method streams.
bool ferry_items_are_declared(const ferry_call *call);

// Fails with the message for a method that sends items without the option.
ferry_status ferry_fail_undeclared_items(ferry_error *error);

#endif
