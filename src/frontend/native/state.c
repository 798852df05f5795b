// What a server tells its clients of itself, and their answer to a stop.
#include "frontend/native/remote.h"
#include "value/codec.h"

// State frames keep their order. No method or stream has this key.
#define STATE_ORDER_KEY 2

static bool is_idempotent(const ferry_method *method) {
    return method->is_idempotent && !method->is_replaced;
}

static ferry_value *list_idempotent(const ferry_methods *methods) {
    size_t count = 0;
    FERRY_LIST_EACH (node, &methods->list) {
        count += is_idempotent(ferry_method_at(node));
    }
    ferry_value *names = ferry_container_create(FERRY_KIND_TUPLE, count);
    size_t index = 0;
    for (const ferry_node *node = methods->list.first; names && node; node = node->next) {
        const ferry_method *method = ferry_method_at(node);
        if (is_idempotent(method) && !(names->items[index++] = ferry_string_create(method->name))) {
            ferry_value_release(names);
            return NULL;
        }
    }
    return names;
}

void ferry_remote_announce(ferry_server_connection *base) {
    const ferry_remote_client *client = FERRY_OWNER(base, ferry_remote_client, base);
    ferry_connection *connection = client->connection;
    ferry_frame frame = {.type = FERRY_FRAME_STATE, .state = ferry_server_health(client->server)};
    ferry_value *names = list_idempotent(&client->server->methods);
    ferry_extent extent;
    ferry_error cause;
    ferry_status status = names ? ferry_value_measure(names, &extent, &cause)
                                : ferry_fail_memory(&cause, "the server's state");
    if (status == FERRY_OK) {
        status =
            ferry_connection_send(connection, STATE_ORDER_KEY, frame, NULL, names, &extent, &cause);
    }
    ferry_value_release(names);
    // A client that cannot be told would go by the old state for ever.
    if (status != FERRY_OK) {
        ferry_connection_close(connection, &cause);
    }
}

void ferry_remote_take_answer(ferry_remote_client *client, const ferry_frame *frame) {
    client->last_call_count = frame->calls_sent;
    ferry_server_take_answer(client->server, &client->base);
}

bool ferry_remote_may_call(const ferry_remote_client *client) {
    return client->base.owes_answer || client->account.received.calls <= client->last_call_count;
}

bool ferry_remote_has_calls_on_way(const ferry_server_connection *base) {
    const ferry_remote_client *client = FERRY_OWNER(base, ferry_remote_client, base);
    return client->connection->reader.open.first ||
           client->account.received.calls < client->last_call_count;
}
