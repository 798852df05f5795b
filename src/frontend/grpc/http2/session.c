// nghttp2's side of a session: its settings, and the frames that come and go.
#include "frontend/grpc/http2/session.h"

// Large frames are read straight into their messages.
#define MAX_FRAME_BYTES FERRY_MIB

// The streams' windows do the holding back, so this one only has to be wide.
#define CONNECTION_WINDOW_BYTES ((int32_t)FERRY_GIB)

// Past this, headers are not even read to their end.
#define MAX_SKIPPED_HEADER_BYTES (16 * FERRY_GRPC_MAX_HEADER_BYTES)

void ferry_grpc_session_release(ferry_grpc_session *session) {
    if (--session->references == 0) {
        nghttp2_session_del(session->http2);
        ferry_server_remove_peer(session->server, &session->peer);
        free(session);
    }
}

void ferry_grpc_session_wake(ferry_grpc_session *session) {
    if (session->service) {
        ferry_lock_defer(session->service);
    }
}

static void log_refusal(const ferry_grpc_session *session, const char *reason, size_t size_bytes) {
    ferry_log(session->is_trusted ? FERRY_LOG_WARNING : FERRY_LOG_INFO,
              "closing a gRPC connection: %.*s", (int)size_bytes, reason);
}

static void refuse(ferry_grpc_session *session, uint32_t code, const char *reason) {
    if (session->service && !session->is_refused) {
        session->is_refused = true;
        log_refusal(session, reason, strlen(reason));
        nghttp2_submit_goaway(session->http2, NGHTTP2_FLAG_NONE,
                              nghttp2_session_get_last_proc_stream_id(session->http2), code,
                              (const uint8_t *)reason, strlen(reason));
        ferry_grpc_session_wake(session);
    }
}

void ferry_grpc_session_refuse(ferry_grpc_session *session, const char *reason) {
    refuse(session, NGHTTP2_ENHANCE_YOUR_CALM, reason);
}

void ferry_grpc_session_dismiss(ferry_grpc_session *session, const char *reason) {
    refuse(session, NGHTTP2_NO_ERROR, reason);
}

// After a fatal error nghttp2 must not be used again, not even for a goodbye.
static void give_up(ferry_grpc_session *session, int result) {
    if (session->service && !session->is_refused) {
        const char *reason = nghttp2_strerror(result);
        log_refusal(session, reason, strlen(reason));
    }
    session->is_refused = true;
    session->is_broken = true;
}

void ferry_grpc_session_check(ferry_grpc_session *session, int result) {
    if (result < 0 && nghttp2_is_fatal(result)) {
        give_up(session, result);
    }
    ferry_grpc_session_wake(session);
}

static bool is_listening(const ferry_grpc_session *session) {
    return session->service && !session->is_refused;
}

static ferry_grpc_stream *stream_of(const ferry_grpc_session *session, int32_t id) {
    return session->service ? nghttp2_session_get_stream_user_data(session->http2, id) : NULL;
}

static int on_begin_frame(nghttp2_session *http2, const nghttp2_frame_hd *frame, void *context) {
    ferry_grpc_session *session = context;
    bool is_plain_data = frame->type == NGHTTP2_DATA && !(frame->flags & NGHTTP2_FLAG_PADDED);
    session->data_left_bytes = is_plain_data ? frame->length : 0;
    session->data_stream_id = 0;
    if (frame->type == NGHTTP2_HEADERS) {
        ferry_grpc_head_begin(&session->head);
    }
    return session->service ? 0 : NGHTTP2_ERR_CALLBACK_FAILURE;
}

static int on_header(nghttp2_session *http2, const nghttp2_frame *frame, const uint8_t *name,
                     size_t name_bytes, const uint8_t *value, size_t value_bytes, uint8_t flags,
                     void *context) {
    ferry_grpc_session *session = context;
    ferry_grpc_head_add(&session->head, (ferry_proto_span){name, name_bytes},
                        (ferry_proto_span){value, value_bytes}, session->server->party.token);
    if (session->head.size_bytes > MAX_SKIPPED_HEADER_BYTES) {
        ferry_grpc_session_refuse(session, "headers far over the limit");
        return NGHTTP2_ERR_TEMPORAL_CALLBACK_FAILURE;
    }
    return 0;
}

static int on_data(nghttp2_session *http2, uint8_t flags, int32_t id, const uint8_t *data,
                   size_t size_bytes, void *context) {
    ferry_grpc_session *session = context;
    ferry_grpc_stream *stream = is_listening(session) ? stream_of(session, id) : NULL;
    session->data_left_bytes -= FERRY_MIN(size_bytes, session->data_left_bytes);
    session->data_stream_id = id;
    if (stream) {
        ferry_grpc_inbox_receive(stream, data, size_bytes);
    }
    return 0;
}

static int on_frame(nghttp2_session *http2, const nghttp2_frame *frame, void *context) {
    ferry_grpc_session *session = context;
    uint8_t type = frame->hd.type;
    if (!is_listening(session)) {
        return 0;
    }
    if (type == NGHTTP2_SETTINGS) {
        session->is_trusted |= !session->server->party.token;
    } else if (type == NGHTTP2_HEADERS && frame->headers.cat == NGHTTP2_HCAT_REQUEST) {
        ferry_grpc_stream_open(session, frame->hd.stream_id);
    } else if (type == NGHTTP2_PING && frame->hd.flags & NGHTTP2_FLAG_ACK) {
        ferry_grpc_session_take_pong(session, &frame->ping);
    }
    ferry_grpc_crowd_note_frame(session, &frame->hd);
    ferry_grpc_stream *stream = type == NGHTTP2_DATA || type == NGHTTP2_HEADERS
                                    ? stream_of(session, frame->hd.stream_id)
                                    : NULL;
    if (stream) {
        stream->inbox.has_ended |= frame->hd.flags & NGHTTP2_FLAG_END_STREAM;
        ferry_grpc_inbox_resume(stream, false);
    }
    return 0;
}

static bool has_output_room(const ferry_grpc_session *session) {
    return session->output->pieces.count < FERRY_PIECES_PER_WRITE;
}

static int on_send_data(nghttp2_session *http2, nghttp2_frame *frame, const uint8_t *header,
                        size_t size_bytes, nghttp2_data_source *source, void *context) {
    ferry_grpc_session *session = context;
    ferry_grpc_stream *stream = stream_of(session, frame->hd.stream_id);
    if (!stream || !ferry_grpc_stream_write(stream, header, size_bytes)) {
        return NGHTTP2_ERR_CALLBACK_FAILURE;
    }
    return has_output_room(session) ? 0 : NGHTTP2_ERR_PAUSE;
}

static int on_frame_sent(nghttp2_session *http2, const nghttp2_frame *frame, void *context) {
    ferry_grpc_session *session = context;
    int32_t id = frame->hd.stream_id;
    if (frame->hd.type == NGHTTP2_DATA) {
        ferry_grpc_flood_note_answer(&session->flood);
        ferry_grpc_stream *stream = stream_of(session, id);
        if (stream && !stream->replies.first) {
            stream->is_sending = false;
            ferry_grpc_stream_push(stream);
        }
    } else if (frame->hd.type == NGHTTP2_HEADERS && frame->hd.flags & NGHTTP2_FLAG_END_STREAM) {
        ferry_grpc_flood_note_answer(&session->flood);
        if (nghttp2_session_get_stream_remote_close(http2, id) == 0) {
            // The answer is complete, so the client may stop sending.
            return nghttp2_submit_rst_stream(http2, NGHTTP2_FLAG_NONE, id, NGHTTP2_NO_ERROR);
        }
    } else if (frame->hd.type == NGHTTP2_GOAWAY && frame->goaway.last_stream_id == INT32_MAX &&
               frame->goaway.error_code == NGHTTP2_NO_ERROR) {
        ferry_grpc_session_follow_notice(session);
    } else if (frame->hd.type == NGHTTP2_GOAWAY && frame->goaway.error_code != NGHTTP2_NO_ERROR &&
               !session->is_refused) {
        // nghttp2 has found a breach of the protocol.
        const nghttp2_goaway *goaway = &frame->goaway;
        const char *name = nghttp2_http2_strerror(goaway->error_code);
        bool has_text = goaway->opaque_data_len > 0;
        log_refusal(session, has_text ? (const char *)goaway->opaque_data : name,
                    has_text ? goaway->opaque_data_len : strlen(name));
        session->is_refused = true;
    }
    return 0;
}

static int on_stream_close(nghttp2_session *http2, int32_t id, uint32_t code, void *context) {
    ferry_grpc_stream *stream = stream_of(context, id);
    if (stream) {
        ferry_grpc_stream_close(stream);
    }
    return 0;
}

// nghttp2 allocates through these, so that it has the same allocator as the library wherever a
// program replaces that at link time.
static void *allocate(size_t size_bytes, void *unused) {
    return malloc(size_bytes);
}

static void deallocate(void *memory, void *unused) {
    free(memory);
}

static void *allocate_zeros(size_t count, size_t size_bytes, void *unused) {
    return calloc(count, size_bytes);
}

static void *reallocate(void *memory, size_t size_bytes, void *unused) {
    return realloc(memory, size_bytes);
}

static void configure(nghttp2_session_callbacks *callbacks, nghttp2_option *option) {
    nghttp2_session_callbacks_set_on_begin_frame_callback(callbacks, on_begin_frame);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
    nghttp2_session_callbacks_set_send_data_callback(callbacks, on_send_data);
    nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, on_frame_sent);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_stream_close);
    nghttp2_option_set_no_auto_window_update(option, 1);
    nghttp2_option_set_no_closed_streams(option, 1);
#if NGHTTP2_VERSION_NUM >= 0x013200
    nghttp2_option_set_no_rfc9113_leading_and_trailing_ws_validation(option, 1);
#endif
#ifdef FERRY_NGHTTP2_LIMITS_RESETS
    // Its own limit would drop a client whose thousand calls time out together.
    nghttp2_option_set_stream_reset_rate_limit(option, UINT32_MAX, UINT32_MAX);
#endif
}

static bool open_http2(ferry_grpc_session *session) {
    static const nghttp2_settings_entry settings[] = {
        {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, FERRY_GRPC_FIRST_STREAMS},
        {NGHTTP2_SETTINGS_MAX_FRAME_SIZE, MAX_FRAME_BYTES},
        {NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE, FERRY_GRPC_MAX_HEADER_BYTES},
    };
    nghttp2_mem memory = {NULL, allocate, deallocate, allocate_zeros, reallocate};
    nghttp2_session_callbacks *callbacks = NULL;
    nghttp2_option *option = NULL;
    nghttp2_session *http2 = NULL;
    if (nghttp2_session_callbacks_new(&callbacks) == 0 && nghttp2_option_new(&option) == 0) {
        configure(callbacks, option);
        if (nghttp2_session_server_new3(&http2, callbacks, session, option, &memory) == 0) {
            session->http2 = http2;
        }
    }
    nghttp2_option_del(option);
    nghttp2_session_callbacks_del(callbacks);
    return session->http2 &&
           nghttp2_submit_settings(http2, NGHTTP2_FLAG_NONE, settings, FERRY_LENGTH(settings)) == 0;
}

ferry_grpc_session *ferry_grpc_session_create(ferry_server *server, ferry_task *service) {
    ferry_grpc_session *session = malloc(sizeof *session);
    if (!session) {
        return NULL;
    }
    *session = (ferry_grpc_session){.references = 1, .server = server, .service = service};
    ferry_grpc_flood_init(&session->flood);
    ferry_server_add_peer(server, &session->peer);
    if (!open_http2(session)) {
        ferry_grpc_session_release(session);
        return NULL;
    }
    return session;
}

void ferry_grpc_session_close(ferry_grpc_session *session) {
    session->service = NULL;
    while (session->streams.last) {
        ferry_grpc_stream_close(FERRY_OWNER(session->streams.last, ferry_grpc_stream, node));
    }
    ferry_grpc_sequences_clear(session);
    ferry_peer_leave(&session->peer, session->server->is_inherited);
    ferry_grpc_session_release(session);
}

uint8_t *ferry_grpc_session_target(ferry_grpc_session *session, size_t *capacity) {
    bool is_in_data = session->data_stream_id != 0 && session->data_left_bytes > 0;
    ferry_grpc_stream *stream =
        is_in_data && is_listening(session) ? stream_of(session, session->data_stream_id) : NULL;
    if (!stream || !stream->inbox.buffer) {
        return NULL;
    }
    const ferry_grpc_inbox *inbox = &stream->inbox;
    size_t due_bytes =
        FERRY_MIN(session->data_left_bytes, inbox->message_bytes - inbox->filled_bytes);
    if (due_bytes < *capacity) {
        return NULL;
    }
    *capacity = due_bytes;
    return inbox->message + inbox->filled_bytes;
}

static void widen_window(ferry_grpc_session *session) {
    int32_t window_bytes = nghttp2_session_get_local_window_size(session->http2);
    if (session->is_trusted && window_bytes < CONNECTION_WINDOW_BYTES / 2) {
        ferry_grpc_session_check(
            session, nghttp2_submit_window_update(session->http2, NGHTTP2_FLAG_NONE, 0,
                                                  CONNECTION_WINDOW_BYTES - window_bytes));
    }
}

void ferry_grpc_session_feed(ferry_grpc_session *session, const uint8_t *bytes, size_t size_bytes) {
    if (!ferry_grpc_flood_admit(&session->flood, bytes, size_bytes)) {
        ferry_grpc_session_refuse(session, "a flood of frames that carry no data");
    }
    if (!is_listening(session)) {
        return;
    }
    session->references++;
    session->data_stream_id = 0;
    ssize_t result = nghttp2_session_mem_recv(session->http2, bytes, size_bytes);
    if (result < 0) {
        give_up(session, (int)result);
    } else if (nghttp2_session_get_outbound_queue_size(session->http2) >
               ferry_grpc_max_unsent_frames(session)) {
        ferry_grpc_session_refuse(session, "the client asks for frames that it does not read");
    } else if (is_listening(session)) {
        widen_window(session);
    }
    ferry_grpc_session_wake(session);
    ferry_grpc_session_release(session);
}

bool ferry_grpc_session_has_room(const ferry_grpc_session *session, uint64_t other_bytes) {
    ferry_amount share = ferry_budget_share(&session->server->budget);
    return session->held_calls < share.calls &&
           session->held_bytes + session->unread_bytes + other_bytes < share.bytes;
}

bool ferry_grpc_session_review(ferry_grpc_session *session) {
    session->references++;
    while (is_listening(session) && session->waiting.first &&
           ferry_grpc_session_has_room(session, session->admitted_bytes)) {
        ferry_grpc_inbox_resume(
            FERRY_OWNER(ferry_list_pop(&session->waiting), ferry_grpc_stream, in_waiting), true);
    }
    ferry_grpc_requests_decode_next(session);
    ferry_amount allowed = ferry_budget_share(&session->server->budget);
    ferry_peer_set_congested(
        &session->peer, ferry_budget_is_congested(allowed, &session->peer, session->unread_bytes));
    bool is_short =
        session->waiting.first || session->undecoded.first || session->peer.is_congested;
    ferry_grpc_session_release(session);
    return is_short;
}

void ferry_grpc_session_produce(ferry_grpc_session *session, ferry_outbox *output) {
    session->references++;
    session->output = output;
    while (session->service && !session->is_broken && has_output_room(session)) {
        const uint8_t *frame;
        ssize_t size = nghttp2_session_mem_send(session->http2, &frame);
        if (size == 0) {
            break;
        }
        uint8_t *copy = size > 0 ? ferry_outbox_append(output, (size_t)size, false) : NULL;
        if (copy) {
            memcpy(copy, frame, (size_t)size);
        } else {
            give_up(session, size < 0 ? (int)size : NGHTTP2_ERR_NOMEM);
        }
    }
    session->output = NULL;
    ferry_grpc_session_release(session);
}

bool ferry_grpc_session_is_over(const ferry_grpc_session *session) {
    return !nghttp2_session_want_read(session->http2) &&
           !nghttp2_session_want_write(session->http2);
}

void ferry_grpc_session_ping(ferry_grpc_session *session) {
    if (is_listening(session)) {
        ferry_grpc_session_check(session,
                                 nghttp2_submit_ping(session->http2, NGHTTP2_FLAG_NONE, NULL));
    }
}
