// The grace of a stop. Clients have been told, and each one's calls are taken until it answers that
// it sends no more. The grace ends once all have answered, or have been quiet for a while, and
// nothing that they sent is left.
#include "base/loop.h"
#include "batch/queue.h"
#include "rpc/server/server.h"

// How long clients get to read the goodbye and close. A socket that is closed first may be reset,
// and lose the replies that it still holds.
#define LINGER_NS (200 * FERRY_MILLISECOND)

// Only the last call's end and the last answer are signalled, so a stop looks this often.
#define CHECK_NS (10 * FERRY_MILLISECOND)

static bool has_work(const ferry_server *server) {
    size_t count = server->call_count;
    FERRY_LIST_EACH (node, &server->methods.list) {
        const ferry_method *method = ferry_method_at(node);
        count += method->sequences.open_count - method->stats.idle;
    }
    return count > 0;
}

static bool expects_calls(const ferry_server *server, const ferry_list *connections) {
    int64_t quiet_ns = ferry_now_ns() - server->quiet_since_ns;
    FERRY_LIST_EACH (node, connections) {
        const ferry_server_connection *connection = ferry_server_connection_at(node);
        const ferry_frontend *frontend = connection->frontend;
        int64_t timeout_ns = server->answer_timeout_ns ?: frontend->answer_timeout_ns;
        if ((connection->owes_answer && quiet_ns < timeout_ns) ||
            (connections != &server->untrusted && frontend->has_calls_on_way(connection))) {
            return true;
        }
    }
    return false;
}

void ferry_server_hurry(const ferry_server *server) {
    if (server->hurry_task) {
        ferry_lock_defer(server->hurry_task);
    }
    FERRY_LIST_EACH (node, &server->methods.list) {
        if (ferry_method_at(node)->queue) {
            ferry_queue_hurry(ferry_method_at(node)->queue);
        }
    }
}

// Returns false after an interrupt.
FERRY_LETS_GO static bool wait_for_calls(ferry_server *server, int64_t deadline_ns) {
    server->quiet_since_ns = ferry_now_ns();
    while (!server->is_past_grace && ferry_now_ns() < deadline_ns) {
        // If this process has stalled, its clients only seem quiet.
        ferry_loop_catch_up();
        if (has_work(server)) {
            server->quiet_since_ns = ferry_now_ns();
        } else if (!expects_calls(server, &server->connections) &&
                   !expects_calls(server, &server->untrusted)) {
            break;
        }
        ferry_server_hurry(server);
        int64_t check_ns = FERRY_MIN(deadline_ns, ferry_deadline_after(CHECK_NS));
        if (ferry_wait(&server->changed, NULL, check_ns) == FERRY_CANCELLED) {
            return false;
        }
    }
    return true;
}

// Returns whether any client has yet to be sent all its replies.
static bool say_goodbye(const ferry_list *connections) {
    bool has_backlog = false;
    FERRY_LIST_EACH (node, connections) {
        ferry_server_connection *connection = ferry_server_connection_at(node);
        has_backlog |= connection->frontend->say_goodbye(connection);
    }
    return has_backlog;
}

static void end_grace(ferry_server *server) {
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "the server stopped before the call finished");
    server->is_past_grace = true;
    ferry_server_cancel_calls(server, &cause);
}

void ferry_server_drain(ferry_server *server, int64_t deadline_ns) {
    bool goes_on = wait_for_calls(server, deadline_ns);
    end_grace(server);
    ferry_lock_run_deferred();
    bool has_backlog = say_goodbye(&server->connections);
    say_goodbye(&server->untrusted);
    ferry_lock_run_deferred();
    int64_t linger_end_ns = ferry_deadline_after(LINGER_NS);
    int64_t end_ns = has_backlog && goes_on ? FERRY_MAX(deadline_ns, linger_end_ns) : linger_end_ns;
    for (ferry_status status = FERRY_OK; server->connections.first && status == FERRY_OK;) {
        status = ferry_wait(&server->changed, NULL, end_ns);
    }
}

ferry_status ferry_server_await_stop(ferry_server *server, int64_t deadline_ns) {
    ferry_status status = FERRY_OK;
    while (server->state != FERRY_SERVER_STOPPED && status == FERRY_OK) {
        status = ferry_wait(&server->changed, NULL, deadline_ns);
    }
    return status;
}

void ferry_server_cut_drain(ferry_server *server, int64_t deadline_ns) {
    ferry_server_await_stop(server, deadline_ns);
    end_grace(server);
    ferry_server_await_stop(server, ferry_deadline_after(LINGER_NS));
}
