// What a client does before the lock is let go: it sends its backlog, dials, and says which input
// should wake the loop.
#include "rpc/client/replicas.h"

// A server that stops waits twice as long for its clients' answers.
#define TICK_NS (25 * FERRY_MILLISECOND)

static bool is_wanted(const ferry_client *client) {
    return client->backlog.first || client->changed.waiters.first;
}

// Which input should wake the loop while no caller reads the connection.
static ferry_interest interest_of(const ferry_client *client, const ferry_subchannel *subchannel) {
    bool has_sent = subchannel->attempts.first;
    if (client->backlog.first || client->eager_count > 0 || (client->is_abandoned && has_sent)) {
        return FERRY_INTEREST_ALL;
    }
    return has_sent ? FERRY_INTEREST_BULK : FERRY_INTEREST_NONE;
}

static void listen_to_all(ferry_subchannel *subchannel) {
    ferry_connection_set_interest(subchannel->connection, FERRY_INTEREST_ALL);
}

static void on_tick(ferry_timer *timer) {
    ferry_client *client = FERRY_OWNER(timer, ferry_client, tick_timer);
    ferry_replicas_tick(client, is_wanted(client));
    ferry_client_visit(client, listen_to_all);
}

// Whether a retired connection waits for nothing, not even for its server to stop.
static bool is_spent(const ferry_subchannel *subchannel) {
    return subchannel->is_retired && subchannel->health != FERRY_HEALTH_STOPPING &&
           !subchannel->attempts.first && !subchannel->sequences.first &&
           !subchannel->connection->is_finishing;
}

static void send_last_frames(ferry_subchannel *subchannel) {
    if (is_spent(subchannel)) {
        ferry_connection_finish(subchannel->connection, "the server is no longer advertised", 0);
    } else if (subchannel->wants_probe) {
        ferry_subchannel_probe(subchannel);
    }
}

// For a client with replicas, retired connections or threads that wait for a change.
__attribute__((noinline)) static void update_in_full(ferry_client *client) {
    bool has_frames = false;
    FERRY_LIST_EACH (node, &client->subchannels) {
        const ferry_subchannel *each = ferry_subchannel_at(node);
        if (each->connection) {
            bool awaits_news = each->health != FERRY_HEALTH_SERVING || each->is_retired ||
                               ferry_subchannel_is_probed(each) || client->changed.waiters.first;
            ferry_connection_set_interest(
                each->connection, awaits_news ? FERRY_INTEREST_ALL : interest_of(client, each));
            has_frames |= each->wants_probe || is_spent(each);
        }
    }
    if (has_frames) {
        ferry_client_visit(client, send_last_frames);
    }
    if (client->replicas && !ferry_timer_is_running(&client->tick_timer) && !client->is_closed) {
        ferry_timer_start(&client->tick_timer, ferry_deadline_after(TICK_NS), on_tick);
    }
    if (client->replicas) {
        ferry_replicas_tend(client, is_wanted(client));
    } else if (!client->subchannel.connection && is_wanted(client) && !client->is_closed &&
               !client->loss.code &&
               !ferry_subchannel_dial(&client->subchannel, client->dials_once)) {
        ferry_client_stop_dialing(client);
    }
}

FERRY_HOT void ferry_client_run_update(ferry_task *task) {
    ferry_client *client = FERRY_OWNER(task, ferry_client, update_task);
    client->references++;
    if (client->backlog.first) {
        ferry_backlog_send(client);
    }
    ferry_subchannel *own = &client->subchannel;
    if (own->connection && client->subchannels.count == 1 && !client->changed.waiters.first) {
        ferry_connection_set_interest(own->connection, interest_of(client, own));
    } else {
        update_in_full(client);
    }
    ferry_client_release(client);
}

void ferry_client_update(ferry_client *client) {
    ferry_lock_defer(&client->update_task);
}
