#include "rpc/server/server.h"

void ferry_server_take_answer(ferry_server *server, ferry_server_connection *connection) {
    if (connection->owes_answer) {
        connection->owes_answer = false;
        if (--server->owed_answer_count == 0) {
            ferry_condition_broadcast(&server->changed);
        }
    }
}

void ferry_server_remove_connection(ferry_server *server, ferry_server_connection *connection) {
    ferry_server_take_answer(server, connection);
    ferry_node_unlink(&connection->node);
    if (server->state == FERRY_SERVER_STOPPING && !server->connections.first) {
        ferry_condition_broadcast(&server->changed);
    }
}

void ferry_server_add_peer(ferry_server *server, ferry_peer *peer) {
    server->references++;
    ferry_list_append(&server->peers, &peer->in_server);
}

void ferry_server_remove_peer(ferry_server *server, ferry_peer *peer) {
    ferry_node_unlink(&peer->in_server);
    ferry_server_release(server);
}

void ferry_server_open_call(ferry_server *server, ferry_call *call) {
    server->call_count++;
    ferry_list_append(&call->peer->calls, &call->in_peer);
    ferry_call_open(call);
}

void ferry_server_end_call(ferry_server *server, ferry_call *call) {
    ferry_node_unlink(&call->in_peer);
    if (--server->call_count == 0 && server->state == FERRY_SERVER_STOPPING) {
        server->quiet_since_ns = ferry_now_ns();
        ferry_condition_broadcast(&server->changed);
    }
}

// A cancel hook may end any other call, and any peer.
void ferry_server_cancel_calls(ferry_server *server, const ferry_error *cause) {
    for (size_t peers = server->peers.count; peers > 0 && server->peers.first; peers--) {
        ferry_peer *peer = FERRY_OWNER(ferry_list_rotate(&server->peers), ferry_peer, in_server);
        if (!peer->calls.first) {
            continue;
        }
        // It keeps the peer alive.
        ferry_call *held = ferry_call_retain(FERRY_OWNER(peer->calls.first, ferry_call, in_peer));
        for (size_t calls = peer->calls.count; calls > 0 && peer->calls.first; calls--) {
            ferry_node *node = ferry_list_rotate(&peer->calls);
            ferry_call_cancel(FERRY_OWNER(node, ferry_call, in_peer), cause);
        }
        ferry_call_release(held);
    }
}
