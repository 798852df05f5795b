// HTTP/2's side of the driver. A connection is untrusted until its client shows the token, and has
// a deadline and a limit on input until then. It ends by lingering: once the session has sent its
// GOAWAY it is closed, and input is dropped until the client closes too, under the same two limits.
#include "frontend/grpc/http2/connection.h"

#include "frontend/grpc/http2/session.h"
#include "net/driver.h"

#define PREFACE "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

// What is read from a client before it shows the token, and again while it lingers. A
// first call may send 64 KiB of data behind its headers.
#define MAX_UNTRUSTED_BYTES (256 * FERRY_KIB)

// How long a client gets to read the GOAWAY and close. A socket that is closed first may be reset,
// and lose that frame.
#define LINGER_NS FERRY_SECOND

// A write costs more than a small call. So while a client has several calls under way, each
// write is followed by a pause in which replies gather: so long for each call, up to a limit.
// After a read only the calls that it brought count, so slow ones do not delay a lone call.
#define GATHER_NS_PER_CALL (20 * FERRY_MICROSECOND)
#define MAX_GATHER_NS (300 * FERRY_MICROSECOND)

enum {
    MIN_CALLS_TO_GATHER = 4,
    BEATS_BEFORE_PING = 2
};

typedef struct connection {
    ferry_server_connection base;
    ferry_driver driver;
    ferry_server *server;
    ferry_grpc_session *session; // NULL while it lingers, and once closed.
    ferry_timer gather_timer;
    ferry_timer timeout_timer; // Until the client is trusted, and while it lingers.
    int64_t gathers_until_ns;  // 0 when the next write should not wait.
    size_t earlier_calls;      // Under way before the input that the next write follows, or 0.
    size_t untrusted_bytes;
    ferry_outbox output;
} connection;

static const ferry_driver_ops driver_ops;

static connection *connection_of(ferry_driver *driver) {
    return FERRY_OWNER(driver, connection, driver);
}

static void destroy(ferry_driver *driver) {
    ferry_outbox_clear(&connection_of(driver)->output);
    free(connection_of(driver));
}

static void close_session(connection *self) {
    ferry_grpc_session *session = self->session;
    self->session = NULL;
    if (session) {
        ferry_grpc_session_close(session);
    }
}

static void close_connection(connection *self) {
    ferry_driver_close(&self->driver, NULL);
}

static void on_close(ferry_driver *driver, const ferry_error *cause) {
    connection *self = connection_of(driver);
    ferry_server_remove_connection(self->server, &self->base);
    ferry_timer_stop(&self->gather_timer);
    ferry_timer_stop(&self->timeout_timer);
    close_session(self);
    ferry_driver_release(&self->driver);
}

static void on_linger_over(ferry_timer *timer) {
    close_connection(FERRY_OWNER(timer, connection, timeout_timer));
}

// While the server stops, whose grace bounds this, the linger counts from when all has been sent.
static void await_close(ferry_timer *timer) {
    connection *self = FERRY_OWNER(timer, connection, timeout_timer);
    bool is_behind =
        self->server->state == FERRY_SERVER_STOPPING && ferry_link_has_unsent(self->driver.link);
    ferry_timer_start(timer, ferry_deadline_after(LINGER_NS),
                      is_behind ? await_close : on_linger_over);
}

static void linger(connection *self) {
    self->driver.link->ops->finish(self->driver.link);
    self->untrusted_bytes = 0;
    ferry_timer_stop(&self->driver.heartbeat);
    await_close(&self->timeout_timer);
    close_session(self);
}

// The token comes with a call, so this also ends an honest channel that has made none. One
// that watches the server's health stays, as untrusted as before.
static void on_trust_timeout(ferry_timer *timer) {
    connection *self = FERRY_OWNER(timer, connection, timeout_timer);
    if (self->session->lasting_count > 0) {
        ferry_timer_start(timer, ferry_deadline_after(self->server->trust_timeout_ns),
                          on_trust_timeout);
        return;
    }
    ferry_grpc_session_dismiss(self->session,
                               "the client did not show the token or its settings in time");
}

static void check_trust(connection *self) {
    if (self->session->is_trusted) {
        ferry_node_unlink(&self->base.node);
        ferry_list_append(&self->server->connections, &self->base.node);
        ferry_timer_stop(&self->timeout_timer);
        if (!self->driver.link->is_local) {
            ferry_driver_start_heartbeat(&self->driver, self->server->party.terms.peer_timeout_ns);
        }
    } else if (self->untrusted_bytes > MAX_UNTRUSTED_BYTES) {
        ferry_grpc_session_refuse(self->session, "the client sent too much without the token");
    }
}

static bool feed(ferry_driver *driver, const uint8_t *bytes, size_t size_bytes) {
    connection *self = connection_of(driver);
    bool is_untrusted = self->base.node.list == &self->server->untrusted;
    self->untrusted_bytes += is_untrusted || !self->session ? size_bytes : 0;
    if (self->session) {
        ferry_grpc_session_feed(self->session, bytes, size_bytes);
    } else if (self->untrusted_bytes > MAX_UNTRUSTED_BYTES) {
        close_connection(self);
    }
    if (is_untrusted && self->session) {
        check_trust(self);
    }
    if (self->base.owes_answer && (!self->session || self->session->has_last_stream)) {
        ferry_server_take_answer(self->server, &self->base);
    }
    return !self->session || !self->session->is_refused;
}

static uint8_t *find_target(ferry_driver *driver, size_t *capacity) {
    ferry_grpc_session *session = connection_of(driver)->session;
    return session ? ferry_grpc_session_target(session, capacity) : NULL;
}

static void on_beat(ferry_driver *driver) {
    ferry_grpc_session *session = connection_of(driver)->session;
    if (session && driver->silence_ns == BEATS_BEFORE_PING * driver->beat_ns) {
        ferry_grpc_session_ping(session);
    }
}

// Writes until the session has no more, the link no room, or the turn is over. In the last two
// cases the output is left with something. Returns whether the session is short of budget.
static bool write_some(connection *self) {
    ferry_outbox *output = &self->output;
    for (size_t total_bytes = 0;;) {
        bool is_short = self->session && ferry_grpc_session_review(self->session);
        if (self->session && output->size_bytes == 0) {
            ferry_grpc_session_produce(self->session, output);
        }
        if (!self->session || output->size_bytes == 0 || total_bytes >= FERRY_TURN_BYTES) {
            return is_short;
        }
        ferry_error error;
        ptrdiff_t size = ferry_outbox_flush(output, self->driver.link, &error);
        if (size < 0) {
            close_connection(self);
            return false;
        }
        total_bytes = output->size_bytes > 0 ? FERRY_TURN_BYTES : total_bytes + (size_t)size;
    }
}

static size_t count_calls(const connection *self) {
    return self->session ? self->session->held_calls : 0;
}

FERRY_PINNED static void on_ready(void *driver) {
    connection *self = connection_of(driver);
    self->driver.references++;
    self->gathers_until_ns = 0;
    self->earlier_calls = count_calls(self);
    ferry_lock_defer(&self->driver.service);
    ferry_driver_read(&self->driver, &driver_ops);
    ferry_driver_release(&self->driver);
}

static int64_t gather_ns(const connection *self) {
    int64_t count = (int64_t)count_calls(self) - (int64_t)self->earlier_calls;
    return count < MIN_CALLS_TO_GATHER ? 0 : FERRY_MIN(count * GATHER_NS_PER_CALL, MAX_GATHER_NS);
}

static void on_gathered(ferry_timer *timer) {
    connection *self = FERRY_OWNER(timer, connection, gather_timer);
    self->gathers_until_ns = 0;
    ferry_lock_defer(&self->driver.service);
}

static void service(ferry_task *task) {
    connection *self = FERRY_OWNER(task, connection, driver.service);
    if (gather_ns(self) > 0 && ferry_now_ns() < self->gathers_until_ns) {
        if (!ferry_timer_is_running(&self->gather_timer)) {
            ferry_timer_start(&self->gather_timer, self->gathers_until_ns, on_gathered);
        }
        return;
    }
    self->driver.references++;
    ferry_timer_stop(&self->gather_timer);
    bool is_short = write_some(self);
    int64_t pause_ns = gather_ns(self);
    self->gathers_until_ns = pause_ns > 0 ? ferry_deadline_after(pause_ns) : 0;
    self->earlier_calls = 0;
    // Whatever asked for this task meanwhile has been served.
    ferry_node_unlink(&task->node);
    bool has_output = self->output.size_bytes > 0;
    bool is_refused = self->session && self->session->is_refused;
    if (is_refused && has_output) {
        close_connection(self);
    } else if (is_refused ||
               (self->session && !has_output && ferry_grpc_session_is_over(self->session))) {
        linger(self);
    }
    ferry_driver *driver = &self->driver;
    if (!driver->is_closed &&
        driver->link->ops->watch(driver->link, FERRY_INTEREST_ALL, has_output)) {
        ferry_driver_retry_at(driver, ferry_now_ns());
    } else if (!driver->is_closed && is_short && !ferry_timer_is_running(&driver->retry_timer)) {
        ferry_driver_retry_at(driver, ferry_deadline_after(FERRY_REVIEW_PERIOD_NS));
    }
    ferry_driver_release(&self->driver);
}

static const ferry_driver_ops driver_ops = {find_target, feed,     on_ready, service,
                                            on_beat,     on_close, destroy};

bool ferry_grpc_recognizes(const uint8_t *bytes, size_t size_bytes) {
    return memcmp(bytes, PREFACE, FERRY_MIN(size_bytes, strlen(PREFACE))) == 0;
}

FERRY_PINNED void ferry_grpc_open(void *context, ferry_link *link, const uint8_t *early,
                                  size_t early_bytes) {
    ferry_server *server = context;
    if (server->untrusted.count == server->max_untrusted) {
        close_connection(FERRY_OWNER(server->untrusted.first, connection, base.node));
    }
    connection *self = calloc(1, sizeof *self);
    ferry_grpc_session *session =
        self ? ferry_grpc_session_create(server, &self->driver.service) : NULL;
    if (!session) {
        ferry_log(FERRY_LOG_WARNING, "closing a gRPC connection: no memory for it");
        ferry_link_discard(link);
        free(self);
        return;
    }
    self->base.frontend = &ferry_grpc_frontend;
    ferry_driver_init(&self->driver, &driver_ops, link);
    self->driver.references++;
    self->server = server;
    self->session = session;
    ferry_list_append(&server->untrusted, &self->base.node);
    ferry_timer_start(&self->timeout_timer, ferry_deadline_after(server->trust_timeout_ns),
                      on_trust_timeout);
    feed(&self->driver, early, early_bytes);
    ferry_driver_read(&self->driver, &driver_ops);
    ferry_driver_release(&self->driver);
}

bool ferry_grpc_has_calls_on_way(const ferry_server_connection *base) {
    const connection *self = FERRY_OWNER(base, connection, base);
    return self->session && ferry_grpc_session_has_calls_on_way(self->session);
}

void ferry_grpc_announce(ferry_server_connection *base) {
    const connection *self = FERRY_OWNER(base, connection, base);
    if (self->session) {
        ferry_grpc_session_announce(self->session);
    }
}

bool ferry_grpc_say_goodbye(ferry_server_connection *base) {
    const connection *self = FERRY_OWNER(base, connection, base);
    bool has_backlog = ferry_link_has_unsent(self->driver.link);
    if (self->session) {
        has_backlog |= self->output.size_bytes > 0 || self->session->unread_bytes > 0;
        ferry_grpc_session_say_goodbye(self->session);
    }
    return has_backlog;
}

void ferry_grpc_close(ferry_server_connection *base, const ferry_error *cause) {
    close_connection(FERRY_OWNER(base, connection, base));
}
