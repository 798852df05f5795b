// A stream's items as frames, within the window that its reader opens.
#include "call/items.h"

#include "frontend/native/remote.h"

size_t ferry_remote_room(const ferry_call *call) {
    return ferry_window_room(FERRY_OWNER(call, ferry_remote_call, call)->window);
}

uint64_t ferry_remote_max_reply_bytes(const ferry_call *call) {
    const ferry_connection *connection =
        FERRY_OWNER(call, ferry_remote_call, call)->client->connection;
    return connection ? connection->peer.max_message_bytes : UINT64_MAX;
}

ferry_status ferry_remote_send_item(ferry_call *call, const ferry_value *item, ferry_error *error) {
    ferry_remote_call *self = ferry_remote_of(call);
    if (!self->is_awaited) {
        return FERRY_OK;
    }
    ferry_remote_client *client = self->client;
    ferry_connection *connection = client->connection;
    ferry_extent extent;
    FERRY_TRY(ferry_account_check_reply(&client->account, error));
    FERRY_TRY(ferry_value_measure(item, &extent, error));
    if (extent.size_bytes > connection->peer.max_message_bytes) {
        return ferry_fail_oversized(error, extent.size_bytes, connection->peer.max_message_bytes,
                                    "client");
    }
    ferry_frame frame = {.type = FERRY_FRAME_ITEM,
                         .node_bits = ferry_node_bits(extent.node_count),
                         .id = self->slot.key,
                         .value_bytes = extent.size_bytes};
    ferry_window_charge(self->window, &frame);
    frame.flags = ferry_window_room(self->window) == 0 ? FERRY_FLAG_FILLS_WINDOW : 0;
    FERRY_TRY(
        ferry_connection_send(connection, self->order_key, frame, NULL, item, &extent, error));
    if (client->connection && ferry_connection_unread_bytes(connection) > FERRY_RING_BYTES) {
        ferry_account_review(&client->account);
    }
    return FERRY_OK;
}

void ferry_remote_widen(ferry_remote_client *client, const ferry_frame *frame) {
    ferry_slot *slot = ferry_table_find(&client->calls_by_id, frame->id);
    ferry_remote_call *self = slot ? FERRY_OWNER(slot, ferry_remote_call, slot) : NULL;
    if (!self || !self->call.takes_items) {
        return;
    }
    bool was_full = ferry_window_room(self->window) == 0;
    ferry_window_widen(self->window, frame);
    if (was_full) {
        ferry_call_notify_room(&self->call);
    }
}
