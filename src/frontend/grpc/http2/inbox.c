// A stream's input: from data to messages, at the pace that the server's budget allows.
//
// A message is let in as a whole once its length is known, and only then does the window open for
// the rest of it. So half-sent messages can never hold each other up.
#include "frontend/grpc/http2/session.h"

// The most that a stream may send unasked: the window that HTTP/2 starts with.
#define AHEAD_BYTES ((size_t)NGHTTP2_INITIAL_WINDOW_SIZE)

#define MAX_WINDOW_BYTES FERRY_GIB
#define MAX_WATCHED_BYTES (4 * FERRY_KIB)
#define MAX_BYTES_WITHOUT_TOKEN 64

static size_t backlog_bytes(const ferry_grpc_inbox *inbox) {
    return inbox->backlog_end - inbox->backlog_start;
}

static void end_message(ferry_grpc_stream *stream) {
    ferry_grpc_inbox *inbox = &stream->inbox;
    if (inbox->buffer) {
        stream->session->admitted_bytes -= inbox->message_bytes;
        ferry_grpc_charge(stream->session, &stream->session->raw_bytes, -inbox->filled_bytes);
    }
    inbox->buffer = NULL;
    inbox->prefix_bytes = 0;
    inbox->filled_bytes = 0;
}

// Takes the backlog away from the stream. The caller frees it.
static uint8_t *detach_backlog(ferry_grpc_stream *stream) {
    ferry_grpc_inbox *inbox = &stream->inbox;
    uint8_t *backlog = inbox->backlog;
    ferry_grpc_charge(stream->session, &stream->session->raw_bytes, -backlog_bytes(inbox));
    inbox->backlog = NULL;
    inbox->backlog_start = 0;
    inbox->backlog_end = 0;
    return backlog;
}

void ferry_grpc_inbox_clear(ferry_grpc_stream *stream) {
    ferry_node_unlink(&stream->in_waiting);
    ferry_buffer_release(stream->inbox.buffer);
    end_message(stream);
    free(detach_backlog(stream));
}

static ferry_status read_prefix(ferry_grpc_stream *stream, ferry_error *error) {
    ferry_grpc_inbox *inbox = &stream->inbox;
    ferry_grpc_form form = stream->route->form;
    uint32_t length;
    memcpy(&length, inbox->prefix + 1, sizeof length);
    inbox->message_bytes = __builtin_bswap32(length);
    uint64_t max_bytes = stream->session->server->party.terms.max_message_bytes;
    if (inbox->prefix[0] != 0) {
        return ferry_fail(error, FERRY_INTERNAL,
                          "a message has the compression flag %u, but no grpc-encoding",
                          inbox->prefix[0]);
    }
    if (inbox->has_had_message && form != FERRY_GRPC_STREAM) {
        return ferry_fail(error, FERRY_UNIMPLEMENTED, "%s takes one request, not several",
                          stream->route->path);
    }
    if (stream->lacks_token && inbox->message_bytes > MAX_BYTES_WITHOUT_TOKEN) {
        return ferry_fail(error, FERRY_UNAUTHENTICATED,
                          "the server needs a token; " FERRY_GRPC_TOKEN_ADVICE);
    }
    if (inbox->message_bytes > max_bytes) {
        return ferry_fail_oversized(error, inbox->message_bytes, max_bytes, "server");
    }
    if (inbox->message_bytes > MAX_WATCHED_BYTES && form == FERRY_GRPC_WATCH) {
        return ferry_fail(error, FERRY_RESOURCE_EXHAUSTED, "%s takes at most %zu bytes",
                          stream->route->path, MAX_WATCHED_BYTES);
    }
    return FERRY_OK;
}

// The message's end is aligned. A tensor's data tends to come last, and can then be a view.
static ferry_status admit(ferry_grpc_stream *stream, ferry_error *error) {
    ferry_grpc_inbox *inbox = &stream->inbox;
    size_t capacity = ferry_round_up(inbox->message_bytes, FERRY_BUFFER_ALIGNMENT);
    inbox->buffer = ferry_buffer_create(capacity);
    if (!inbox->buffer) {
        return ferry_fail_memory(error, "a request");
    }
    inbox->message = inbox->buffer->data + capacity - inbox->message_bytes;
    stream->session->admitted_bytes += inbox->message_bytes;
    return FERRY_OK;
}

static ferry_status deliver(ferry_grpc_stream *stream, const uint8_t *data, ferry_error *error) {
    ferry_proto_span message = {data, stream->inbox.message_bytes};
    if (stream->route->form == FERRY_GRPC_WATCH) {
        stream->watched = ferry_bytes_create(data, message.size_bytes);
        if (!stream->watched) {
            return ferry_fail_memory(error, "a watch");
        }
    }
    ferry_buffer *buffer = stream->inbox.buffer;
    stream->inbox.has_had_message = true;
    end_message(stream);
    if (stream->watched) {
        ferry_grpc_watch_update(stream);
    } else {
        ferry_grpc_request_start(stream, message, buffer);
    }
    ferry_buffer_release(buffer);
    return FERRY_OK;
}

static const uint8_t *advance(ferry_proto_span *input, size_t size_bytes) {
    input->data += size_bytes;
    input->size_bytes -= size_bytes;
    return input->data - size_bytes;
}

// Takes from `input` for the message whose prefix has come.
static ferry_status take_message(ferry_grpc_stream *stream, ferry_proto_span *input, bool is_first,
                                 ferry_error *error) {
    ferry_grpc_session *session = stream->session;
    ferry_grpc_inbox *inbox = &stream->inbox;
    if (!inbox->buffer) {
        if ((session->waiting.first && !is_first) ||
            !ferry_grpc_session_has_room(session, session->admitted_bytes)) {
            ferry_list_append(&session->waiting, &stream->in_waiting);
            return FERRY_OK;
        }
        if (inbox->message_bytes <= input->size_bytes) {
            return deliver(stream, advance(input, inbox->message_bytes), error);
        }
        FERRY_TRY(admit(stream, error));
    }
    size_t size_bytes = FERRY_MIN(input->size_bytes, inbox->message_bytes - inbox->filled_bytes);
    uint8_t *place = inbox->message + inbox->filled_bytes;
    const uint8_t *data = advance(input, size_bytes);
    if (data != place) {
        memcpy(place, data, size_bytes);
    }
    inbox->filled_bytes += size_bytes;
    ferry_grpc_charge(session, &session->raw_bytes, size_bytes);
    return inbox->filled_bytes == inbox->message_bytes ? deliver(stream, inbox->message, error)
                                                       : FERRY_OK;
}

// On a two-way stream, the requests before the bad one still get their replies.
static void reject(ferry_grpc_stream *stream, const ferry_error *cause) {
    bool is_two_way = stream->route->form == FERRY_GRPC_STREAM;
    ferry_grpc_stream_abort(stream, is_two_way ? stream->requests.last : NULL, cause);
}

static bool is_taking(const ferry_grpc_stream *stream) {
    return !stream->is_ending && !stream->awaits_decoding && !stream->in_waiting.list;
}

// Leaves in `input` what the stream cannot take yet.
static void take(ferry_grpc_stream *stream, ferry_proto_span *input, bool is_first) {
    ferry_grpc_inbox *inbox = &stream->inbox;
    ferry_error cause;
    ferry_status status = FERRY_OK;
    while (status == FERRY_OK && is_taking(stream)) {
        if (inbox->prefix_bytes == FERRY_GRPC_PREFIX_BYTES &&
            (!inbox->buffer || input->size_bytes > 0)) {
            status = take_message(stream, input, is_first, &cause);
            is_first = false;
        } else if (input->size_bytes == 0) {
            break;
        } else {
            inbox->prefix[inbox->prefix_bytes++] = *advance(input, 1);
            if (inbox->prefix_bytes == FERRY_GRPC_PREFIX_BYTES) {
                status = read_prefix(stream, &cause);
            }
        }
    }
    if (status != FERRY_OK) {
        reject(stream, &cause);
    }
}

static ferry_status keep(ferry_grpc_stream *stream, ferry_proto_span input, ferry_error *error) {
    ferry_grpc_inbox *inbox = &stream->inbox;
    size_t kept_bytes = backlog_bytes(inbox);
    size_t total_bytes = kept_bytes + input.size_bytes;
    if (total_bytes > 2 * AHEAD_BYTES) {
        return ferry_fail(error, FERRY_INTERNAL, "the client sent more than the stream's window");
    }
    if (!inbox->backlog || input.size_bytes > inbox->backlog_capacity - inbox->backlog_end) {
        size_t capacity = total_bytes + kept_bytes;
        uint8_t *backlog = malloc(capacity);
        if (!backlog) {
            return ferry_fail_memory(error, "a request");
        }
        if (inbox->backlog) {
            memcpy(backlog, inbox->backlog + inbox->backlog_start, kept_bytes);
        }
        free(inbox->backlog);
        inbox->backlog = backlog;
        inbox->backlog_start = 0;
        inbox->backlog_end = kept_bytes;
        inbox->backlog_capacity = capacity;
    }
    memcpy(inbox->backlog + inbox->backlog_end, input.data, input.size_bytes);
    inbox->backlog_end += input.size_bytes;
    ferry_grpc_charge(stream->session, &stream->session->raw_bytes, input.size_bytes);
    return FERRY_OK;
}

void ferry_grpc_inbox_receive(ferry_grpc_stream *stream, const uint8_t *data, size_t size_bytes) {
    ferry_proto_span input = {data, size_bytes};
    ferry_error cause;
    stream->references++;
    take(stream, &input, false);
    if (input.size_bytes > 0 && !stream->is_ending && keep(stream, input, &cause) != FERRY_OK) {
        ferry_grpc_stream_end(stream, &cause);
    }
    ferry_grpc_stream_release(stream);
}

// The backlog is detached meanwhile, since a method may end the stream.
static void take_backlog(ferry_grpc_stream *stream, bool is_first) {
    ferry_grpc_inbox *inbox = &stream->inbox;
    size_t end = inbox->backlog_end;
    ferry_proto_span input = {inbox->backlog ? inbox->backlog + inbox->backlog_start
                                             : inbox->prefix,
                              backlog_bytes(inbox)};
    uint8_t *backlog = detach_backlog(stream);
    take(stream, &input, is_first);
    if (input.size_bytes == 0 || stream->is_ending) {
        free(backlog);
        return;
    }
    inbox->backlog = backlog;
    inbox->backlog_start = end - input.size_bytes;
    inbox->backlog_end = end;
    ferry_grpc_charge(stream->session, &stream->session->raw_bytes, input.size_bytes);
}

void ferry_grpc_inbox_widen_window(ferry_grpc_stream *stream) {
    const ferry_grpc_inbox *inbox = &stream->inbox;
    ferry_grpc_session *session = stream->session;
    size_t due_bytes = inbox->buffer ? inbox->message_bytes - inbox->filled_bytes : 0;
    if (!is_taking(stream) || inbox->has_ended || session->is_broken) {
        return;
    }
    nghttp2_session *http2 = session->http2;
    int64_t wanted_bytes =
        (int64_t)FERRY_MIN(due_bytes, MAX_WINDOW_BYTES) +
        nghttp2_session_get_local_settings(http2, NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE);
    // Below 0 if the settings have narrowed it, which nghttp2's own getter hides.
    int64_t window_bytes =
        (int64_t)nghttp2_session_get_stream_effective_local_window_size(http2, stream->id) -
        nghttp2_session_get_stream_effective_recv_data_length(http2, stream->id);
    if (window_bytes <
        FERRY_MAX(wanted_bytes / 2, (int64_t)FERRY_MIN(due_bytes, MAX_WINDOW_BYTES / 2))) {
        ferry_grpc_session_check(
            session, nghttp2_submit_window_update(session->http2, NGHTTP2_FLAG_NONE, stream->id,
                                                  (int32_t)(wanted_bytes - window_bytes)));
    }
}

static void end_input(ferry_grpc_stream *stream) {
    const ferry_grpc_inbox *inbox = &stream->inbox;
    ferry_error cause;
    if (inbox->prefix_bytes > 0) {
        ferry_fail(&cause, FERRY_INTERNAL, "the stream ended in the middle of a message");
        reject(stream, &cause);
    } else if (!inbox->has_had_message && stream->route->form != FERRY_GRPC_STREAM) {
        ferry_fail(&cause, FERRY_UNIMPLEMENTED, "%s takes one request, and none came",
                   stream->route->path);
        ferry_grpc_stream_end(stream, &cause);
    } else if (stream->route->form != FERRY_GRPC_WATCH) {
        ferry_grpc_stream_end(stream, NULL);
    }
}

void ferry_grpc_inbox_resume(ferry_grpc_stream *stream, bool is_first) {
    stream->references++;
    if (is_taking(stream) && (stream->inbox.backlog || is_first)) {
        take_backlog(stream, is_first);
    }
    if (is_taking(stream) && !stream->session->is_broken) {
        (stream->inbox.has_ended ? end_input : ferry_grpc_inbox_widen_window)(stream);
    }
    ferry_grpc_stream_release(stream);
}
