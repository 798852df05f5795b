#include "frontend/grpc/http2/connection.h"

#include "frontend/grpc/http2/session.h"

#define PREFACE "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
#define SCRATCH_BYTES (64 * FERRY_KIB)

// A connection with more than this to read or to write lets the others have a turn.
#define TURN_BYTES FERRY_MIB

// What is read from a client before it shows the token, and again after the last word to it. A
// first call may send 64 KiB of data behind its headers.
#define MAX_UNTRUSTED_BYTES (256 * FERRY_KIB)

// How long a client gets to read the last word and close. A socket that is closed first may be
// reset, and lose that word.
#define LINGER_NS FERRY_SECOND

#define REVIEW_PERIOD_NS (5 * FERRY_MILLISECOND)

// A write costs more than a small call. So while a client has several calls under way, each
// write is followed by a pause in which replies gather: so long for each call, up to a limit.
// After a read only the calls that it brought count, so slow ones do not delay a lone call.
#define GATHER_NS_PER_CALL (20 * FERRY_MICROSECOND)
#define MAX_GATHER_NS (300 * FERRY_MICROSECOND)

enum {
    MIN_CALLS_TO_GATHER = 4,
    BEATS_PER_TIMEOUT = 6,
    BEATS_BEFORE_PING = 2
};

typedef struct connection {
    ferry_server_connection base;
    size_t references;
    ferry_server *server;
    ferry_link *link;            // NULL once closed.
    ferry_grpc_session *session; // NULL once it has had its last word.
    ferry_task service;
    ferry_timer service_timer;
    ferry_timer gather_timer;
    ferry_timer timeout_timer; // With a stranger, with a silent client, or after the last word.
    int64_t gathers_until_ns;  // 0 when the next write should not wait.
    size_t earlier_calls;      // Under way before the input that the next write follows, or 0.
    size_t untrusted_bytes;
    int silent_beats;
    ferry_grpc_output output;
} connection;

static void release(connection *self) {
    if (--self->references == 0) {
        ferry_grpc_output_consume(&self->output, SIZE_MAX);
        free(self);
    }
}

static void close_session(connection *self) {
    ferry_grpc_session *session = self->session;
    self->session = NULL;
    if (session) {
        ferry_lock();
        ferry_grpc_session_close(session);
        ferry_unlock();
    }
}

static void close_connection(connection *self) {
    if (!self->link) {
        return;
    }
    ferry_link_discard(self->link);
    self->link = NULL;
    ferry_server_remove_connection(self->server, &self->base);
    ferry_node_unlink(&self->service.node);
    ferry_timer_stop(&self->service_timer);
    ferry_timer_stop(&self->gather_timer);
    ferry_timer_stop(&self->timeout_timer);
    close_session(self);
    release(self);
}

static void on_linger_over(ferry_timer *timer) {
    close_connection(FERRY_OWNER(timer, connection, timeout_timer));
}

// While the server stops, whose grace bounds this, the linger counts from when all has been sent.
static void await_close(ferry_timer *timer) {
    connection *self = FERRY_OWNER(timer, connection, timeout_timer);
    bool is_behind =
        self->server->state == FERRY_SERVER_STOPPING && ferry_link_has_unsent(self->link);
    ferry_timer_start(timer, ferry_deadline_after(LINGER_NS),
                      is_behind ? await_close : on_linger_over);
}

static void linger(connection *self) {
    self->link->ops->finish(self->link);
    self->untrusted_bytes = 0;
    await_close(&self->timeout_timer);
    close_session(self);
}

// The token comes with a call, so this is also the fate of an honest channel that has made none.
static void on_stranger_timeout(ferry_timer *timer) {
    ferry_grpc_session_dismiss(FERRY_OWNER(timer, connection, timeout_timer)->session,
                               "the client did not show the token or its settings in time");
}

static void beat(ferry_timer *timer);

static void await_beat(connection *self) {
    int64_t beat_ns = self->server->party.terms.peer_timeout_ns / BEATS_PER_TIMEOUT;
    ferry_timer_start(&self->timeout_timer,
                      ferry_deadline_after(FERRY_MAX(beat_ns, 10 * FERRY_MILLISECOND)), beat);
}

static void feed(connection *self, const uint8_t *bytes, size_t size_bytes) {
    bool is_stranger = self->base.node.list == &self->server->strangers;
    self->silent_beats = 0;
    self->untrusted_bytes += is_stranger || !self->session ? size_bytes : 0;
    if (self->session) {
        ferry_grpc_session_feed(self->session, bytes, size_bytes);
    } else if (self->untrusted_bytes > MAX_UNTRUSTED_BYTES) {
        close_connection(self);
    }
    if (!is_stranger || !self->session) {
        return;
    }
    if (ferry_grpc_session_is_trusted(self->session)) {
        ferry_node_unlink(&self->base.node);
        ferry_list_append(&self->server->connections, &self->base.node);
        ferry_timer_stop(&self->timeout_timer);
        if (!self->link->is_local) {
            await_beat(self);
        }
    } else if (self->untrusted_bytes > MAX_UNTRUSTED_BYTES) {
        ferry_grpc_session_refuse(self->session, "the client sent too much without the token");
    }
}

// Returns the bytes read. `*out_is_dry` says that the link had no more.
static size_t read_once(connection *self, bool *out_is_dry) {
    static uint8_t scratch[SCRATCH_BYTES];
    size_t capacity = 0;
    uint8_t *target = self->session ? ferry_grpc_session_target(self->session, &capacity) : NULL;
    if (capacity < sizeof scratch) {
        target = scratch;
        capacity = sizeof scratch;
    }
    ferry_error error;
    ptrdiff_t size = self->link->ops->read(self->link, target, capacity, &error);
    *out_is_dry = size < (ptrdiff_t)capacity;
    if (size < 0) {
        close_connection(self);
    } else if (size > 0) {
        feed(self, target, (size_t)size);
    }
    return (size_t)FERRY_MAX(size, 0);
}

static void read_some(connection *self) {
    size_t total_bytes = 0;
    for (bool is_dry = false; !is_dry && self->link && total_bytes < TURN_BYTES;) {
        total_bytes += read_once(self, &is_dry);
        is_dry |= self->session && ferry_grpc_session_is_refused(self->session);
    }
}

// Silence is counted in beats, so time in which this process did not run is not held against the
// client.
static void beat(ferry_timer *timer) {
    connection *self = FERRY_OWNER(timer, connection, timeout_timer);
    self->references++;
    self->silent_beats++;
    await_beat(self);
    ferry_lock_defer(&self->service);
    read_some(self);
    if (self->silent_beats >= BEATS_PER_TIMEOUT) {
        close_connection(self);
    } else if (self->silent_beats == BEATS_BEFORE_PING && self->session) {
        ferry_grpc_session_ping(self->session);
    }
    release(self);
}

// Writes until the session has no more, the link no room, or the turn is over. In the last two
// cases the output is left with something. Returns whether the session is short of budget.
static bool write_some(connection *self) {
    ferry_grpc_output *output = &self->output;
    for (size_t total_bytes = 0;;) {
        bool is_short = self->session && ferry_grpc_session_review(self->session);
        if (self->session && output->count == 0) {
            ferry_grpc_session_produce(self->session, output);
        }
        if (!self->session || output->count == 0 || total_bytes >= TURN_BYTES) {
            return is_short;
        }
        ferry_error error;
        ptrdiff_t size = self->link->ops->write(self->link, output->parts + output->first,
                                                output->count - output->first, &error);
        if (size < 0) {
            close_connection(self);
            return false;
        }
        ferry_grpc_output_consume(output, (size_t)size);
        total_bytes = output->count > 0 ? TURN_BYTES : total_bytes + (size_t)size;
    }
}

static size_t count_calls(const connection *self) {
    return self->session ? ferry_grpc_session_call_count(self->session) : 0;
}

static void on_ready(void *context) {
    connection *self = context;
    self->references++;
    self->gathers_until_ns = 0;
    self->earlier_calls = count_calls(self);
    ferry_lock_defer(&self->service);
    read_some(self);
    release(self);
}

static void on_service_due(ferry_timer *timer) {
    on_ready(FERRY_OWNER(timer, connection, service_timer));
}

static int64_t gather_ns(const connection *self) {
    int64_t count = (int64_t)count_calls(self) - (int64_t)self->earlier_calls;
    return count < MIN_CALLS_TO_GATHER ? 0 : FERRY_MIN(count * GATHER_NS_PER_CALL, MAX_GATHER_NS);
}

static void on_gathered(ferry_timer *timer) {
    connection *self = FERRY_OWNER(timer, connection, gather_timer);
    self->gathers_until_ns = 0;
    ferry_lock_defer(&self->service);
}

// Runs before the lock is let go, so that a batch's replies leave in one write.
static void service(ferry_task *task) {
    connection *self = FERRY_OWNER(task, connection, service);
    if (gather_ns(self) > 0 && ferry_now_ns() < self->gathers_until_ns) {
        if (!ferry_timer_is_running(&self->gather_timer)) {
            ferry_timer_start(&self->gather_timer, self->gathers_until_ns, on_gathered);
        }
        return;
    }
    self->references++;
    ferry_timer_stop(&self->gather_timer);
    bool is_short = write_some(self);
    int64_t pause_ns = gather_ns(self);
    self->gathers_until_ns = pause_ns > 0 ? ferry_deadline_after(pause_ns) : 0;
    self->earlier_calls = 0;
    // Whatever asked for this task meanwhile has been seen to.
    ferry_node_unlink(&task->node);
    bool has_output = self->output.count > 0;
    bool is_refused = self->session && ferry_grpc_session_is_refused(self->session);
    if (is_refused && has_output) {
        close_connection(self);
    } else if (is_refused ||
               (self->session && !has_output && ferry_grpc_session_is_over(self->session))) {
        linger(self);
    }
    if (self->link && self->link->ops->watch(self->link, FERRY_INTEREST_ALL, has_output)) {
        ferry_timer_start(&self->service_timer, ferry_now_ns(), on_service_due);
    } else if (self->link && is_short && !ferry_timer_is_running(&self->service_timer)) {
        ferry_timer_start(&self->service_timer, ferry_deadline_after(REVIEW_PERIOD_NS),
                          on_service_due);
    }
    release(self);
}

bool ferry_grpc_recognizes(const uint8_t *bytes, size_t size_bytes) {
    return memcmp(bytes, PREFACE, FERRY_MIN(size_bytes, strlen(PREFACE))) == 0;
}

void ferry_grpc_open(void *context, ferry_link *link, const uint8_t *early, size_t early_bytes) {
    ferry_server *server = context;
    if (server->strangers.count == server->max_strangers) {
        close_connection(FERRY_OWNER(server->strangers.first, connection, base.node));
    }
    connection *self = malloc(sizeof *self);
    ferry_grpc_session *session = self ? ferry_grpc_session_create(server, &self->service) : NULL;
    if (!session) {
        ferry_log(FERRY_LOG_WARNING, "closing a gRPC connection: no memory for it");
        ferry_link_discard(link);
        free(self);
        return;
    }
    memset(self, 0, offsetof(connection, output.parts));
    self->base.frontend = &ferry_grpc_frontend;
    self->references = 2;
    self->server = server;
    self->link = link;
    self->session = session;
    self->service.run = service;
    link->on_ready = on_ready;
    link->context = self;
    ferry_list_append(&server->strangers, &self->base.node);
    ferry_timer_start(&self->timeout_timer, ferry_deadline_after(server->stranger_timeout_ns),
                      on_stranger_timeout);
    ferry_lock_defer(&self->service);
    feed(self, early, early_bytes);
    read_some(self);
    release(self);
}

void ferry_grpc_announce_stop(ferry_server_connection *base) {
    const connection *self = FERRY_OWNER(base, connection, base);
    if (self->session) {
        ferry_grpc_session_announce_stop(self->session);
    }
}

bool ferry_grpc_say_goodbye(ferry_server_connection *base) {
    const connection *self = FERRY_OWNER(base, connection, base);
    bool has_backlog = ferry_link_has_unsent(self->link);
    if (self->session) {
        has_backlog |=
            self->output.count > 0 || ferry_grpc_session_has_unread_replies(self->session);
        ferry_grpc_session_say_goodbye(self->session);
    }
    return has_backlog;
}

void ferry_grpc_close(ferry_server_connection *base, const ferry_error *cause) {
    close_connection(FERRY_OWNER(base, connection, base));
}
