// A connection's output. A value travels in its frame, in a block of shared memory, or in chunks.
#include "net/connection.h"

// A warm copy moves about this many bytes a nanosecond.
#define COPY_BYTES_PER_NS 2

// Queues `frame` and its name, and returns where `extra_bytes` more of its payload go.
FERRY_HOT static uint8_t *append_frame(ferry_outbox *outbox, ferry_frame *frame, const char *name,
                                       size_t extra_bytes) {
    frame->payload_bytes = (uint32_t)(frame->name_bytes + extra_bytes);
    bool is_urgent = frame->type == FERRY_FRAME_PING || frame->type == FERRY_FRAME_CREDIT ||
                     frame->type == FERRY_FRAME_WINDOW;
    uint8_t *bytes = ferry_outbox_append(outbox, sizeof *frame + frame->payload_bytes, is_urgent);
    if (!bytes) {
        return NULL;
    }
    memcpy(bytes, frame, sizeof *frame);
    if (name) {
        memcpy(bytes + sizeof *frame, name, frame->name_bytes);
    }
    return bytes + sizeof *frame + frame->name_bytes;
}

static bool can_send(const ferry_connection *connection) {
    return !connection->driver.is_closed && !connection->is_finishing;
}

static void close_for_memory(ferry_connection *connection) {
    ferry_error cause;
    ferry_fail_memory(&cause, "sending");
    ferry_connection_close(connection, &cause);
}

void ferry_connection_send_frame(ferry_connection *connection, ferry_frame frame) {
    if (!can_send(connection)) {
        return;
    }
    ferry_lock_defer(&connection->driver.service);
    if (!append_frame(&connection->outbox, &frame, NULL, 0)) {
        close_for_memory(connection);
    }
}

static bool send_in_frame(ferry_connection *connection, ferry_frame *frame, const char *name,
                          const ferry_value *value) {
    uint8_t *payload = append_frame(&connection->outbox, frame, name, frame->value_bytes);
    if (payload) {
        ferry_value_encode(value, payload, NULL);
    }
    return payload != NULL;
}

static bool send_in_block(ferry_connection *connection, ferry_frame *frame, const char *name,
                          const ferry_value *value, ferry_block block, uint8_t *memory) {
    bool was_suspended = ferry_lock_suspend();
    ferry_value_encode(value, memory, NULL);
    ferry_lock_resume(was_suspended);
    frame->flags |= FERRY_FLAG_IN_BLOCK;
    uint8_t *payload =
        can_send(connection) ? append_frame(&connection->outbox, frame, name, sizeof block) : NULL;
    if (!payload) {
        ferry_region_revoke(connection->driver.link->region, block, frame->value_bytes);
        return !can_send(connection);
    }
    memcpy(payload, &block, sizeof block);
    return true;
}

// Gets the sender's memory out of the outbox. It is written from where it lies for as long as the
// peer keeps up. Once waiting has cost what a copy would, the rest is copied.
static void return_to_lender(ferry_connection *connection, ferry_lender *lender) {
    ferry_link *link = connection->driver.link;
    bool may_wait = link->ops->wait_for_room && !ferry_lock_is_pinned();
    int64_t wait_left_ns = may_wait ? (int64_t)lender->size_bytes / COPY_BYTES_PER_NS : 0;
    connection->direct_senders++;
    while (lender->size_bytes > 0) {
        bool has_written = ferry_connection_flush(connection);
        if (!has_written && wait_left_ns > 0) {
            int64_t start_ns = ferry_now_ns();
            link->ops->wait_for_room(link, start_ns + wait_left_ns);
            wait_left_ns -= ferry_now_ns() - start_ns;
        } else if (has_written || ferry_lender_copy_last_chunk(lender)) {
            ferry_lock_yield();
        } else {
            close_for_memory(connection);
        }
    }
    connection->direct_senders--;
}

static bool send_in_chunks(ferry_connection *connection, ferry_frame *frame, const char *name,
                           const ferry_value *value, const ferry_extent *extent) {
    bool was_suspended = ferry_lock_suspend();
    ferry_buffer *encoded = ferry_buffer_create(extent->size_bytes - extent->span_bytes);
    ferry_span *spans = malloc((extent->span_count + 1) * sizeof *spans);
    bool is_ready = encoded && spans;
    if (is_ready) {
        ferry_value_encode(value, encoded->data, spans);
    }
    ferry_lock_resume(was_suspended);
    frame->flags |= FERRY_FLAG_IN_CHUNKS;
    ferry_outbox frames = {0};
    ferry_lender lender = {0};
    is_ready = is_ready && append_frame(&frames, frame, name, 0) &&
               ferry_outbox_add_chunks(&frames, encoded, extent, spans, &lender);
    ferry_buffer_release(encoded);
    free(spans);
    if (is_ready && can_send(connection)) {
        ferry_outbox_take(&connection->outbox, &frames);
        return_to_lender(connection, &lender);
    }
    ferry_outbox_clear(&frames);
    return is_ready;
}

static bool send_large(ferry_connection *connection, ferry_frame *frame, const char *name,
                       const ferry_value *value, const ferry_extent *extent) {
    ferry_region *region = connection->driver.link->region;
    ferry_block block;
    uint8_t *memory = region ? ferry_region_lend(region, extent->size_bytes, &block) : NULL;
    return memory ? send_in_block(connection, frame, name, value, block, memory)
                  : send_in_chunks(connection, frame, name, value, extent);
}

FERRY_HOT ferry_status ferry_connection_send(ferry_connection *connection, ferry_frame frame,
                                             const char *name, const ferry_value *value,
                                             const ferry_extent *extent, ferry_error *error) {
    if (!can_send(connection)) {
        return FERRY_OK;
    }
    ferry_connection_retain(connection);
    frame.value_bytes = extent->size_bytes;
    bool is_queued = extent->size_bytes > FERRY_MAX_INLINE_BYTES
                         ? send_large(connection, &frame, name, value, extent)
                         : send_in_frame(connection, &frame, name, value);
    // A write to a ring costs too little to be worth putting off.
    if (is_queued && connection->driver.link->region) {
        ferry_connection_flush(connection);
    }
    if (!connection->driver.is_closed) {
        ferry_lock_defer(&connection->driver.service);
    }
    ferry_connection_release(connection);
    return is_queued ? FERRY_OK : ferry_fail_memory(error, "sending a message");
}

void ferry_connection_finish(ferry_connection *connection, const char *reason, uint8_t flags) {
    ferry_value *text = ferry_string_create(reason);
    ferry_extent extent;
    if (can_send(connection) && text && ferry_value_measure(text, &extent, NULL) == FERRY_OK) {
        ferry_frame frame = {
            .type = FERRY_FRAME_GOODBYE, .flags = flags, .value_bytes = extent.size_bytes};
        send_in_frame(connection, &frame, NULL, text);
        ferry_lock_defer(&connection->driver.service);
    }
    ferry_value_release(text);
    connection->is_finishing = true;
}

size_t ferry_connection_unread_bytes(const ferry_connection *connection) {
    const ferry_region *region = connection->driver.link->region;
    return connection->outbox.size_bytes + (region ? ferry_region_unread_bytes(region) : 0);
}
