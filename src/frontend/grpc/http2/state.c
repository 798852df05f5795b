// What a session tells its client of the server: the answers to watches, and a stop.
//
// A stop takes two GOAWAYs. The first names no last stream, and a ping follows it. The client reads
// them in order, so when the pong comes it has opened all the streams that it will. The second then
// names the last one. A client that does not answer gets that at the end of the grace, and knows
// from it that its later calls have not run.
#include "frontend/grpc/http2/session.h"

// A watcher with this many answers unread gets no more.
#define MAX_UNREAD_ANSWERS 16

static const uint8_t stop_ping[8] = "stop";

static bool is_listening(const ferry_grpc_session *session) {
    return session->service && !session->is_refused;
}

static ferry_status answer(ferry_grpc_stream *stream, ferry_error *error) {
    ferry_server *server = stream->session->server;
    ferry_grpc_exchange exchange = {.methods = &server->methods,
                                    .is_serving = server->state == FERRY_SERVER_RUNNING,
                                    .lacks_token = stream->lacks_token,
                                    .message = {stream->watched->data, stream->watched->size}};
    ferry_grpc_reply written = {0};
    ferry_grpc_message *message;
    ferry_status status = stream->route->decode(&exchange, &written, error);
    if (status != FERRY_OK) {
        ferry_grpc_reply_clear(&written);
        return status;
    }
    FERRY_TRY(ferry_grpc_reply_pack(&written, &message, error));
    uint64_t hash = ferry_hash_bytes(0, message->data, message->size_bytes);
    if (hash == stream->answer_hash) {
        ferry_buffer_release(message->buffer);
        return FERRY_OK;
    }
    stream->answer_hash = hash;
    ferry_grpc_stream_add_reply(stream, message);
    ferry_grpc_stream_push(stream);
    return stream->replies.count < MAX_UNREAD_ANSWERS
               ? FERRY_OK
               : ferry_fail(error, FERRY_UNAVAILABLE, "the watcher does not read its answers");
}

void ferry_grpc_watch_update(ferry_grpc_stream *stream) {
    ferry_error cause;
    ferry_status status = answer(stream, &cause);
    if (status == FERRY_OK && stream->session->server->state != FERRY_SERVER_RUNNING) {
        status = ferry_fail(&cause, FERRY_UNAVAILABLE, "the server is stopping");
    }
    if (status != FERRY_OK) {
        ferry_grpc_stream_end(stream, &cause);
    }
}

// Neither a watch's answer nor the end of a stream runs a method, so the list stays as it is.
void ferry_grpc_session_announce(ferry_grpc_session *session) {
    for (ferry_node *node = session->streams.first; node && session->lasting_count > 0;
         node = node->next) {
        ferry_grpc_stream *stream = FERRY_OWNER(node, ferry_grpc_stream, node);
        if (stream->watched && !stream->is_ending) {
            ferry_grpc_watch_update(stream);
        }
    }
    if (session->server->state != FERRY_SERVER_RUNNING && is_listening(session)) {
        ferry_grpc_session_check(session, nghttp2_submit_shutdown_notice(session->http2));
    }
}

// nghttp2 would send a ping ahead of a GOAWAY that still waits.
void ferry_grpc_session_follow_notice(ferry_grpc_session *session) {
    if (is_listening(session)) {
        ferry_grpc_session_check(session,
                                 nghttp2_submit_ping(session->http2, NGHTTP2_FLAG_NONE, stop_ping));
    }
}

static void name_last_stream(ferry_grpc_session *session) {
    if (!session->has_last_stream) {
        session->has_last_stream = true;
        int32_t id = nghttp2_session_get_last_proc_stream_id(session->http2);
        ferry_grpc_session_check(session, nghttp2_submit_goaway(session->http2, NGHTTP2_FLAG_NONE,
                                                                id, NGHTTP2_NO_ERROR, NULL, 0));
    }
}

void ferry_grpc_session_take_pong(ferry_grpc_session *session, const nghttp2_ping *pong) {
    if (session->server->state != FERRY_SERVER_RUNNING &&
        memcmp(pong->opaque_data, stop_ping, sizeof stop_ping) == 0) {
        name_last_stream(session);
    }
}

bool ferry_grpc_session_has_calls_on_way(const ferry_grpc_session *session) {
    FERRY_LIST_EACH (node, &session->streams) {
        const ferry_grpc_stream *stream = FERRY_OWNER(node, ferry_grpc_stream, node);
        bool awaits_request =
            stream->route->form == FERRY_GRPC_UNARY && !stream->inbox.has_had_message;
        if (!stream->is_ending &&
            (awaits_request || stream->inbox.prefix_bytes > 0 || stream->awaits_decoding)) {
            return true;
        }
    }
    return false;
}

void ferry_grpc_session_say_goodbye(ferry_grpc_session *session) {
    if (!is_listening(session)) {
        return;
    }
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "the server has stopped");
    FERRY_LIST_EACH (node, &session->streams) {
        ferry_grpc_stream *stream = FERRY_OWNER(node, ferry_grpc_stream, node);
        if (!stream->is_ending) {
            ferry_grpc_stream_end(stream, &cause);
        }
    }
    name_last_stream(session);
}
