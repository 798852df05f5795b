// A connection that has opened all its first streams gets many more, with narrow windows.
#include "frontend/grpc/http2/session.h"

enum {
    FIRST_UNSENT_FRAMES = 16 * FERRY_GRPC_FIRST_STREAMS,
    // What the streams add to that and to the flood's burst. Each has its headers, a window, its
    // data or a reset, and its status.
    CROWD_FRAMES = 4 * FERRY_GRPC_MAX_STREAMS
};

// Not before the client has answered the first settings: until then nghttp2 holds it to the limit
// that was sent last, and to no narrower window.
static bool is_full(const ferry_grpc_session *session) {
    return session->streams.count >= FERRY_GRPC_FIRST_STREAMS &&
           nghttp2_session_get_local_settings(
               session->http2, NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS) == FERRY_GRPC_FIRST_STREAMS;
}

// A client takes both settings at once, so it cannot have more streams with the old windows.
static void allow_crowd(ferry_grpc_session *session) {
    static const nghttp2_settings_entry settings[] = {
        {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, FERRY_GRPC_CROWDED_WINDOW_BYTES},
        {NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, FERRY_GRPC_MAX_STREAMS},
    };
    session->is_crowded = true;
    ferry_grpc_flood_widen(&session->flood, CROWD_FRAMES);
    ferry_grpc_session_check(session, nghttp2_submit_settings(session->http2, NGHTTP2_FLAG_NONE,
                                                              settings, FERRY_LENGTH(settings)));
}

void ferry_grpc_crowd_note_frame(ferry_grpc_session *session, const nghttp2_frame_hd *frame) {
    if (!session->is_crowded && is_full(session)) {
        allow_crowd(session);
    } else if (session->is_crowded && frame->type == NGHTTP2_SETTINGS &&
               frame->flags & NGHTTP2_FLAG_ACK) {
        // The settings have narrowed every window, also of a message that was let in.
        FERRY_LIST_EACH (node, &session->streams) {
            ferry_grpc_inbox_widen_window(FERRY_OWNER(node, ferry_grpc_stream, node));
        }
    }
}

size_t ferry_grpc_max_unsent_frames(const ferry_grpc_session *session) {
    return FIRST_UNSENT_FRAMES + (session->is_crowded ? CROWD_FRAMES : 0);
}
