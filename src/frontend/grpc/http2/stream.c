// A stream's life, and its output: headers, replies and the status.
#include "frontend/grpc/http2/session.h"

#include <stdio.h>

#define MAX_COPIED_BYTES (2 * FERRY_KIB)

// What a client without the token may have open.
#define MAX_UNTRUSTED_STREAMS 16

#define HEADER(name, value, size_bytes, flags)                                                     \
    ((nghttp2_nv){(uint8_t *)(name), (uint8_t *)(value), sizeof(name) - 1, size_bytes,             \
                  NGHTTP2_NV_FLAG_NO_COPY_NAME | (flags)})
#define CONSTANT(name, value) HEADER(name, value, strlen(value), NGHTTP2_NV_FLAG_NO_COPY_VALUE)

static void submit_headers(ferry_grpc_session *session, int32_t id, uint8_t flags,
                           const nghttp2_nv *headers, size_t count) {
    if (session->service && !session->is_broken) {
        ferry_grpc_session_check(
            session, nghttp2_submit_headers(session->http2, flags, id, NULL, headers, count, NULL));
    }
}

// With an `http_status` it is the whole response, and otherwise its trailers.
static void submit_status(ferry_grpc_session *session, int32_t id, const char *http_status,
                          const ferry_error *status) {
    nghttp2_nv headers[5];
    size_t count = 0;
    if (http_status) {
        headers[count++] = CONSTANT(":status", http_status);
        headers[count++] = CONSTANT("content-type", "application/grpc");
        headers[count++] = CONSTANT("grpc-accept-encoding", "identity");
    }
    char code[16];
    char message[FERRY_GRPC_MESSAGE_CAPACITY];
    if (status->code == FERRY_OK) {
        headers[count++] = CONSTANT("grpc-status", "0");
    } else {
        size_t code_bytes = (size_t)snprintf(code, sizeof code, "%u", (unsigned)status->code);
        headers[count++] = HEADER("grpc-status", code, code_bytes, 0);
        headers[count++] = HEADER("grpc-message", message, ferry_grpc_escape(status, message),
                                  NGHTTP2_NV_FLAG_NO_INDEX);
    }
    submit_headers(session, id, NGHTTP2_FLAG_END_STREAM, headers, count);
}

static ferry_grpc_message *first_reply(const ferry_grpc_stream *stream) {
    return FERRY_OWNER(stream->replies.first, ferry_grpc_message, node);
}

static void drop_first_reply(ferry_grpc_stream *stream) {
    ferry_grpc_message *reply = first_reply(stream);
    ferry_list_pop(&stream->replies);
    ferry_grpc_charge(stream->session, &stream->session->unread_bytes,
                      -ferry_grpc_message_cost(reply));
    if (reply->producer) {
        ferry_grpc_item_leave(reply);
    }
    ferry_buffer_release(reply->buffer);
}

// Says how much the next frame takes, which `ferry_grpc_stream_write` then moves.
static ssize_t measure_frame(nghttp2_session *http2, int32_t id, uint8_t *unused, size_t capacity,
                             uint32_t *out_flags, nghttp2_data_source *source, void *context) {
    const ferry_grpc_session *session = context;
    if (!session->service) {
        return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
    const ferry_grpc_message *reply = first_reply(source->ptr);
    size_t left_bytes = reply->size_bytes - reply->sent_bytes;
    *out_flags = NGHTTP2_DATA_FLAG_NO_COPY;
    if (left_bytes <= capacity && !reply->node.next) {
        *out_flags |= NGHTTP2_DATA_FLAG_EOF;
    }
    return (ssize_t)FERRY_MIN(left_bytes, capacity);
}

bool ferry_grpc_stream_write(ferry_grpc_stream *stream, const uint8_t *header, size_t size_bytes) {
    ferry_outbox *output = stream->session->output;
    ferry_grpc_message *reply = first_reply(stream);
    size_t copied_bytes = size_bytes <= MAX_COPIED_BYTES ? size_bytes : 0;
    uint8_t *frame =
        ferry_outbox_append(output, FERRY_GRPC_FRAME_HEADER_BYTES + copied_bytes, false);
    if (!frame) {
        return false;
    }
    const uint8_t *data = reply->data + reply->sent_bytes;
    memcpy(mempcpy(frame, header, FERRY_GRPC_FRAME_HEADER_BYTES), data, copied_bytes);
    if (copied_bytes < size_bytes) {
        ferry_outbox_attach(output, data, size_bytes, reply->buffer);
    }
    reply->sent_bytes += size_bytes;
    if (reply->sent_bytes == reply->size_bytes) {
        drop_first_reply(stream);
    }
    return true;
}

// The status is submitted apart from the data, so that it needs no room in the client's window.
void ferry_grpc_stream_push(ferry_grpc_stream *stream) {
    ferry_grpc_session *session = stream->session;
    if (!stream->node.list || stream->is_sending || stream->has_trailers) {
        return;
    }
    if (!stream->replies.first) {
        if (stream->is_ending && !stream->requests.first && !stream->producers.first) {
            stream->has_trailers = true;
            submit_status(session, stream->id, stream->has_headers ? NULL : "200", &stream->status);
        }
        return;
    }
    if (!stream->has_headers) {
        stream->has_headers = true;
        nghttp2_nv headers[] = {CONSTANT(":status", "200"),
                                CONSTANT("content-type", "application/grpc")};
        submit_headers(session, stream->id, NGHTTP2_FLAG_NONE, headers, FERRY_LENGTH(headers));
    }
    if (session->service && !session->is_broken) {
        stream->is_sending = true;
        nghttp2_data_provider provider = {.source.ptr = stream, .read_callback = measure_frame};
        ferry_grpc_session_check(
            session, nghttp2_submit_data(session->http2, NGHTTP2_FLAG_NONE, stream->id, &provider));
    }
}

void ferry_grpc_stream_add_reply(ferry_grpc_stream *stream, ferry_grpc_message *message) {
    ferry_list_append(&stream->replies, &message->node);
    ferry_grpc_charge(stream->session, &stream->session->unread_bytes,
                      ferry_grpc_message_cost(message));
    ferry_grpc_session_wake(stream->session);
}

void ferry_grpc_stream_end(ferry_grpc_stream *stream, const ferry_error *cause) {
    stream->is_ending = true;
    if (cause) {
        stream->status = *cause;
        stream->status.code = cause->code ?: FERRY_UNKNOWN;
    }
    ferry_grpc_inbox_clear(stream);
    ferry_grpc_stream_push(stream);
}

void ferry_grpc_stream_abort(ferry_grpc_stream *stream, const ferry_node *kept,
                             const ferry_error *cause) {
    ferry_grpc_stream_end(stream, cause);
    ferry_grpc_requests_drop(stream, kept);
    ferry_grpc_stream_push(stream);
}

void ferry_grpc_stream_release(ferry_grpc_stream *stream) {
    if (--stream->references == 0) {
        ferry_value_release(stream->watched);
        ferry_grpc_session_release(stream->session);
        free(stream);
    }
}

static bool is_lasting(const ferry_grpc_route *route) {
    return route->form == FERRY_GRPC_STREAM || route->form == FERRY_GRPC_WATCH;
}

void ferry_grpc_stream_close(ferry_grpc_stream *stream) {
    stream->session->lasting_count -= is_lasting(stream->route);
    ferry_node_unlink(&stream->node);
    ferry_timer_stop(&stream->expiry);
    stream->is_ending = true;
    ferry_grpc_inbox_clear(stream);
    ferry_grpc_requests_drop(stream, NULL);
    while (stream->replies.first) {
        drop_first_reply(stream);
    }
    ferry_grpc_stream_release(stream);
}

static void on_expiry(ferry_timer *timer) {
    ferry_grpc_stream *stream = FERRY_OWNER(timer, ferry_grpc_stream, expiry);
    ferry_grpc_session *session = stream->session;
    ferry_error cause;
    ferry_fail(&cause, FERRY_DEADLINE_EXCEEDED, "the call's deadline passed on the server");
    stream->references++;
    ferry_grpc_stream_abort(stream, NULL, &cause);
    // The status cannot pass replies that the client does not take.
    if (stream->replies.first && !session->is_broken) {
        ferry_grpc_session_check(session,
                                 nghttp2_submit_rst_stream(session->http2, NGHTTP2_FLAG_NONE,
                                                           stream->id, NGHTTP2_CANCEL));
    }
    ferry_grpc_stream_release(stream);
}

void ferry_grpc_stream_open(ferry_grpc_session *session, int32_t id) {
    const ferry_grpc_head *head = &session->head;
    // The client takes it for one that never ran, and nghttp2 closes it as it sends the GOAWAY.
    if (session->has_last_stream) {
        return;
    }
    const char *http_status;
    ferry_error cause;
    ferry_status status =
        ferry_grpc_head_check(head, session->server->party.token, &http_status, &cause);
    session->is_trusted |= head->has_right_token && !head->has_wrong_token;
    if (status == FERRY_UNAUTHENTICATED) {
        ferry_log(FERRY_LOG_INFO, "refused a gRPC call %s token",
                  head->has_wrong_token ? "with a wrong" : "without a");
    }
    if (status == FERRY_OK && is_lasting(head->route) &&
        session->lasting_count >= FERRY_GRPC_MAX_LASTING_STREAMS) {
        status = ferry_fail(&cause, FERRY_RESOURCE_EXHAUSTED,
                            "the connection has its limit of %d open streams; keep fewer calls in "
                            "flight, or close some streams",
                            FERRY_GRPC_MAX_LASTING_STREAMS);
    }
    if (status == FERRY_OK && !session->is_trusted &&
        session->streams.count >= MAX_UNTRUSTED_STREAMS) {
        status = ferry_fail(&cause, FERRY_RESOURCE_EXHAUSTED,
                            "a connection without the token may have %d health checks open",
                            MAX_UNTRUSTED_STREAMS);
    }
    ferry_grpc_stream *stream = status == FERRY_OK ? malloc(sizeof *stream) : NULL;
    if (!stream) {
        if (status == FERRY_OK) {
            ferry_fail_memory(&cause, "a stream");
        }
        submit_status(session, id, http_status, &cause);
        return;
    }
    memset(stream, 0, offsetof(ferry_grpc_stream, status.message));
    stream->references = 1;
    stream->session = session;
    stream->id = id;
    stream->route = head->route;
    stream->lacks_token = session->server->party.token && !head->has_right_token;
    stream->deadline_ns = FERRY_FOREVER;
    if (head->timeout_ns != FERRY_FOREVER) {
        stream->deadline_ns = ferry_deadline_after(head->timeout_ns);
        ferry_timer_start(&stream->expiry, stream->deadline_ns, on_expiry);
    }
    session->references++;
    session->lasting_count += is_lasting(stream->route);
    ferry_list_append(&session->streams, &stream->node);
    nghttp2_session_set_stream_user_data(session->http2, id, stream);
}
