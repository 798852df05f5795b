// Whether a server should be sent calls, and telling its clients when that changes.
#include "rpc/server/server.h"

ferry_health ferry_server_health(const ferry_server *server) {
    if (server->state > FERRY_SERVER_RUNNING) {
        return FERRY_HEALTH_STOPPING;
    }
    return server->state == FERRY_SERVER_NEW || ferry_readiness_is_held(&server->methods.overall)
               ? FERRY_HEALTH_NOT_READY
               : FERRY_HEALTH_SERVING;
}

// Telling one may close it, and what that cancels may close any other.
FERRY_PINNED static void announce_to(ferry_server *server, ferry_list *connections) {
    for (size_t left = connections->count; left > 0 && connections->first; left--) {
        ferry_server_connection *connection =
            ferry_server_connection_at(ferry_list_rotate(connections));
        if (server->announced == FERRY_HEALTH_STOPPING) {
            server->owed_answer_count += !connection->owes_answer;
            connection->owes_answer = true;
        }
        connection->frontend->announce(connection);
    }
}

void ferry_server_announce(ferry_server *server) {
    if (server->announced == FERRY_HEALTH_STOPPING) {
        return;
    }
    server->announced = ferry_server_health(server);
    ferry_lock_pin();
    announce_to(server, &server->connections);
    announce_to(server, &server->untrusted);
    ferry_lock_unpin();
}

static void on_changed(ferry_task *task) {
    ferry_server_announce(FERRY_OWNER(task, ferry_server, announce_task));
}

void ferry_server_init_health(ferry_server *server) {
    server->announce_task.run = on_changed;
    server->methods.overall.changed = &server->announce_task;
    server->methods.readiness =
        (ferry_readiness){.whole = &server->methods.overall, .changed = &server->announce_task};
}

void ferry_server_set_ready(ferry_server *server, bool is_ready) {
    ferry_lock();
    if (server->is_set_unready == is_ready) {
        server->is_set_unready = !is_ready;
        (is_ready ? ferry_readiness_release : ferry_readiness_hold)(&server->methods.readiness);
    }
    ferry_unlock();
}

bool ferry_server_is_ready(ferry_server *server) {
    ferry_lock();
    bool is_ready = ferry_server_health(server) == FERRY_HEALTH_SERVING;
    ferry_unlock();
    return is_ready;
}
