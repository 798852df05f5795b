// The inside of the native frontend: its clients and their calls.
#ifndef FERRY_FRONTEND_NATIVE_REMOTE_H
#define FERRY_FRONTEND_NATIVE_REMOTE_H

#include "frontend/native/credit.h"
#include "net/window.h"
#include "rpc/server/server.h"

// Lives until its connection has closed and its calls are gone.
typedef struct ferry_remote_client {
    ferry_server_connection base;
    size_t references;
    ferry_server *server;
    ferry_connection *connection; // NULL once closed.
    ferry_peer peer;
    ferry_account account;
    ferry_table calls_by_id;
    uint64_t unconfirmed_bytes;
    uint64_t last_call_count; // All that it sends, by its answer to a stop.
} ferry_remote_client;

typedef struct ferry_remote_call {
    ferry_call call;
    ferry_remote_client *client;
    ferry_slot slot;    // Its key is the call's id.
    uint64_t order_key; // A stream's is its own. Other replies keep the order of their method or
                        // service.
    uint64_t size_bytes;
    uint64_t unconfirmed_bytes; // The memory that it holds until its reply is confirmed.
    bool is_awaited;
    bool holds_credit;
    bool is_on_reserve;
    bool needs_no_reply;
    ferry_window window[]; // One, if the call `takes_items`.
} ferry_remote_call;

static inline ferry_remote_call *ferry_remote_of(ferry_call *call) {
    return FERRY_OWNER(call, ferry_remote_call, call);
}

// The slots of `ferry_call_ops` for streams.
size_t ferry_remote_room(const ferry_call *call);
ferry_status ferry_remote_send_item(ferry_call *call, const ferry_value *item, ferry_error *error);
uint64_t ferry_remote_max_reply_bytes(const ferry_call *call);

// Follows a window frame.
void ferry_remote_widen(ferry_remote_client *client, const ferry_frame *frame);

// state.c

// The slots of `ferry_frontend`.
FERRY_PINNED void ferry_remote_announce(ferry_server_connection *base);
bool ferry_remote_has_calls_on_way(const ferry_server_connection *base);

// Follows a state frame.
void ferry_remote_take_answer(ferry_remote_client *client, const ferry_frame *frame);

// Whether the latest call was sent before the client knew that the server stops.
bool ferry_remote_may_call(const ferry_remote_client *client);

#endif
