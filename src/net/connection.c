// A connection's life, and its input.
#include "net/connection.h"

#define SCRATCH_BYTES (64 * FERRY_KIB)

// A connection with more than this to read lets the others have a turn.
#define TURN_BYTES FERRY_MAX_CHUNK_BYTES

enum {
    BEATS_PER_TIMEOUT = 6,
    MAX_SERVICE_ROUNDS = 4
};

void ferry_connection_release(ferry_connection *connection) {
    if (--connection->references == 0) {
        ferry_reader_clear(&connection->reader);
        connection->link->ops->destroy(connection->link);
        free(connection);
    }
}

void ferry_connection_close(ferry_connection *connection, const ferry_error *cause) {
    if (connection->is_closed) {
        return;
    }
    connection->is_closed = true;
    ferry_node_unlink(&connection->service_task.node);
    ferry_timer_stop(&connection->service_timer);
    ferry_timer_stop(&connection->heartbeat);
    ferry_outbox_clear(&connection->outbox);
    connection->link->ops->close(connection->link);
    ferry_lock();
    connection->handlers->on_close(connection->context, cause);
    ferry_unlock();
}

void ferry_connection_refuse(ferry_connection *connection, const ferry_error *cause) {
    ferry_log(FERRY_LOG_WARNING, "closing a connection: %s", cause->message);
    ferry_connection_retain(connection);
    ferry_connection_finish(connection, cause->message, 0);
    ferry_connection_flush(connection);
    ferry_connection_close(connection, cause);
    ferry_connection_release(connection);
}

FERRY_HOT static bool on_message(void *context, const ferry_message *message) {
    ferry_connection *connection = context;
    if (message->frame.type != FERRY_FRAME_PING) {
        connection->handlers->on_message(connection->context, message);
    }
    return !connection->is_closed;
}

// Returns the bytes read. `*out_is_dry` says that the link had no more.
FERRY_HOT static size_t read_once(ferry_connection *connection, bool *out_is_dry) {
    static uint8_t scratch[SCRATCH_BYTES];
    size_t capacity;
    uint8_t *target = ferry_reader_target(&connection->reader, &capacity);
    if (!target || capacity < sizeof scratch) {
        target = scratch;
        // Between chunks, little enough that most of the next one can go straight to its place.
        capacity = connection->reader.body ? capacity + 4 * FERRY_KIB : sizeof scratch;
        capacity = FERRY_MIN(capacity, sizeof scratch);
    }
    ferry_error error;
    ptrdiff_t size = connection->link->ops->read(connection->link, target, capacity, &error);
    *out_is_dry = size < (ptrdiff_t)capacity;
    if (size < 0) {
        ferry_connection_close(connection, &error);
        return 1;
    }
    if (size > 0) {
        connection->silence_ns = 0;
        if (ferry_reader_feed(&connection->reader, target, (size_t)size, &error) != FERRY_OK &&
            !connection->is_closed) {
            ferry_connection_refuse(connection, &error);
        }
    }
    return (size_t)size;
}

static bool read_some(ferry_connection *connection) {
    // Every connection reads into the same memory, so a handler's own polling does nothing.
    static bool is_reading;
    if (is_reading) {
        return false;
    }
    is_reading = true;
    size_t total_bytes = 0;
    for (bool is_dry = false; !is_dry && !connection->is_closed && total_bytes < TURN_BYTES;) {
        total_bytes += read_once(connection, &is_dry);
    }
    is_reading = false;
    return total_bytes > 0;
}

FERRY_HOT bool ferry_connection_flush(ferry_connection *connection) {
    if (connection->outbox.size_bytes == 0) {
        return false;
    }
    ferry_error error;
    ptrdiff_t written = ferry_outbox_flush(&connection->outbox, connection->link, &error);
    if (written < 0) {
        // What the peer sent before it went still counts, so the end of its input closes this.
        ferry_outbox_clear(&connection->outbox);
        if (connection->link->region) {
            ferry_connection_close(connection, &error);
        }
    } else if (connection->is_finishing && connection->outbox.size_bytes == 0) {
        connection->link->ops->finish(connection->link);
    }
    return written != 0;
}

FERRY_HOT bool ferry_connection_poll(ferry_connection *connection) {
    ferry_connection_retain(connection);
    ferry_lock();
    bool had_traffic = ferry_connection_flush(connection);
    had_traffic |= read_some(connection);
    ferry_unlock();
    ferry_connection_release(connection);
    return had_traffic;
}

// Returns whether there is work that no event will announce.
static bool update_watch(ferry_connection *connection) {
    ferry_interest interest =
        connection->source.leader ? FERRY_INTEREST_NONE : connection->interest;
    bool wants_room = connection->outbox.size_bytes > 0 && connection->direct_senders == 0;
    return !connection->is_closed &&
           connection->link->ops->watch(connection->link, interest, wants_room);
}

static void on_service_due(ferry_timer *timer) {
    ferry_lock_defer(&FERRY_OWNER(timer, ferry_connection, service_timer)->service_task);
}

// Runs before the lock is let go, whenever there is new output or a new interest.
FERRY_HOT static void service(ferry_task *task) {
    ferry_connection *connection =
        ferry_connection_retain(FERRY_OWNER(task, ferry_connection, service_task));
    // A ring reports room only after a write that did not fit, so keep on until there is one.
    while (ferry_connection_flush(connection) && connection->link->region) {
    }
    for (int round = 0; update_watch(connection); round++) {
        if (round == MAX_SERVICE_ROUNDS) {
            ferry_node_unlink(&task->node);
            ferry_timer_start(&connection->service_timer, ferry_now_ns(), on_service_due);
            break;
        }
        ferry_connection_poll(connection);
    }
    ferry_connection_release(connection);
}

static void on_ready(void *context) {
    ferry_connection *connection = context;
    ferry_lock_defer(&connection->service_task);
    ferry_connection_poll(connection);
}

void ferry_connection_set_interest(ferry_connection *connection, ferry_interest interest) {
    if (connection->interest != interest && !connection->is_closed) {
        connection->interest = interest;
        if (!connection->source.leader) {
            ferry_lock_defer(&connection->service_task);
        }
    }
}

static ferry_connection *connection_of(ferry_source *source) {
    return FERRY_OWNER(source, ferry_connection, source);
}

FERRY_HOT static void set_led(ferry_source *source, bool is_led) {
    if (!connection_of(source)->is_closed) {
        ferry_lock_defer(&connection_of(source)->service_task);
    }
    if (!is_led) {
        ferry_source_promote(source);
    }
}

FERRY_HOT static bool poll_source(ferry_source *source, int64_t now_ns) {
    return ferry_connection_poll(connection_of(source));
}

FERRY_HOT static void sleep_on_link(ferry_source *source, int64_t deadline_ns) {
    ferry_link *link = connection_of(source)->link;
    link->ops->sleep(link, deadline_ns);
}

FERRY_HOT static void interrupt_link(ferry_source *source) {
    ferry_link *link = connection_of(source)->link;
    link->ops->interrupt(link);
}

static const ferry_source_ops source_ops = {set_led, poll_source, sleep_on_link, interrupt_link,
                                            NULL};

// Silence is counted in beats, so time in which this process did not run is not held against the
// peer. Any byte counts as life.
static void beat(ferry_timer *timer) {
    ferry_connection *connection =
        ferry_connection_retain(FERRY_OWNER(timer, ferry_connection, heartbeat));
    ferry_timer_start(timer, ferry_deadline_after(connection->beat_ns), beat);
    connection->silence_ns += connection->beat_ns;
    ferry_connection_poll(connection);
    if (connection->silence_ns >= connection->peer_timeout_ns) {
        ferry_error cause;
        ferry_fail(&cause, FERRY_UNAVAILABLE, "the peer was silent for peer_timeout (%g s)",
                   (double)connection->peer_timeout_ns / FERRY_SECOND);
        ferry_connection_close(connection, &cause);
    } else if (connection->outbox.size_bytes == 0) {
        ferry_connection_send_frame(connection, (ferry_frame){.type = FERRY_FRAME_PING});
    }
    ferry_connection_release(connection);
}

ferry_connection *ferry_connection_create(ferry_link *link, const ferry_terms *own,
                                          const ferry_terms *peer,
                                          const ferry_connection_handlers *handlers,
                                          void *context) {
    ferry_connection *connection = malloc(sizeof *connection);
    if (!connection) {
        ferry_link_discard(link);
        return NULL;
    }
    int64_t beat_ns = FERRY_MIN(own->peer_timeout_ns, peer->peer_timeout_ns) / BEATS_PER_TIMEOUT;
    *connection = (ferry_connection){
        .references = 1,
        .link = link,
        .handlers = handlers,
        .context = context,
        .peer = *peer,
        .source.ops = &source_ops,
        .interest = FERRY_INTEREST_ALL,
        .reader = {.on_message = on_message,
                   .context = connection,
                   .max_message_bytes = own->max_message_bytes,
                   .region = link->region},
        .service_task.run = service,
        .beat_ns = FERRY_MAX(beat_ns, 10 * FERRY_MILLISECOND),
        .peer_timeout_ns = link->is_local ? FERRY_FOREVER : own->peer_timeout_ns,
    };
    link->on_ready = on_ready;
    link->context = connection;
    ferry_lock_defer(&connection->service_task);
    if (!link->is_local || !peer->sees_local_peer) {
        ferry_timer_start(&connection->heartbeat, ferry_deadline_after(connection->beat_ns), beat);
    }
    return connection;
}
