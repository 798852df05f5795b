// One client's HTTP/2 session: bytes in, calls, bytes out. It does no I/O.
//
// A session has streams, a stream has requests, and a request has calls. Each holds a reference to
// the one before it. Any of them may end while a method or a cancel hook runs, so hold a reference
// across those.
#ifndef FERRY_FRONTEND_GRPC_HTTP2_SESSION_H
#define FERRY_FRONTEND_GRPC_HTTP2_SESSION_H

#include "frontend/grpc/http2/flood.h"
#include "frontend/grpc/http2/headers.h"
#include "frontend/grpc/http2/message.h"
#include "net/outbox.h"
#include "rpc/server/server.h"

#include <nghttp2/nghttp2.h>

// A connection starts with few streams, each of which may send HTTP/2's usual 64 KiB unasked. Once
// it has opened them all it is crowded, and gets many more, which may each send that much less.
enum {
    FERRY_GRPC_FIRST_STREAMS = 1024,
    FERRY_GRPC_MAX_STREAMS = 65536,
    FERRY_GRPC_CROWDED_WINDOW_BYTES = 1024,
    // Clients queue calls beyond the limit, and would wait for ever behind streams that never end.
    // So those get an error before they fill it.
    FERRY_GRPC_MAX_LASTING_STREAMS = FERRY_GRPC_MAX_STREAMS - FERRY_GRPC_FIRST_STREAMS
};

typedef struct ferry_grpc_session {
    size_t references;
    ferry_server *server;
    nghttp2_session *http2;
    ferry_task *service; // NULL once closed.
    ferry_peer peer;
    bool is_trusted;      // The client has shown the token, or without one that it speaks HTTP/2.
    bool is_refused;      // What it produces next ends with a GOAWAY, and is its last output.
    bool has_last_stream; // A GOAWAY that names it is on its way, so no other may open.
    bool is_broken;       // `http2` is good for nothing but to be deleted.

    ferry_list streams;
    size_t lasting_count; // Those of them that are not for one call.
    bool is_crowded;
    ferry_list waiting;   // Streams whose next message has no room yet.
    ferry_list undecoded; // Requests that wait for a worker.
    bool is_decoding;     // A worker has one more.
    ferry_list sequences;
    ferry_table sequences_by_id;

    // What it takes of the server's budget.
    uint64_t raw_bytes;    // Received, and not decoded.
    uint64_t held_bytes;   // By calls, and by replies that wait for earlier ones.
    uint64_t unread_bytes; // Replies that wait for the client alone.
    uint64_t held_calls;   // Those that wait or run, other than parked ones.
    // The whole lengths of the messages that were let in and are not decoded. A client only claims
    // these, so they count against nobody else.
    uint64_t admitted_bytes;

    // The frame that is coming.
    ferry_grpc_head head;
    size_t data_left_bytes; // Of a DATA frame without padding.
    int32_t data_stream_id; // Its stream if the input ended inside its data, or 0.

    ferry_grpc_flood_gauge flood;
    ferry_outbox *output; // During `produce`.
} ferry_grpc_session;

// A stream's messages on their way in.
typedef struct ferry_grpc_inbox {
    uint8_t prefix[FERRY_GRPC_PREFIX_BYTES];
    size_t prefix_bytes;
    size_t message_bytes;
    ferry_buffer *buffer; // Of a message that was let in and is not whole.
    uint8_t *message;
    size_t filled_bytes;
    // What came while the stream had to wait. Its window bounds this.
    uint8_t *backlog;
    size_t backlog_start;
    size_t backlog_end;
    size_t backlog_capacity;
    bool has_had_message;
    bool has_ended; // The client sends no more.
} ferry_grpc_inbox;

typedef struct ferry_grpc_stream {
    ferry_node node; // Linked while it is open.
    ferry_node in_waiting;
    size_t references;
    ferry_grpc_session *session;
    int32_t id;
    const ferry_grpc_route *route;
    int64_t deadline_ns;
    ferry_timer expiry;

    ferry_grpc_inbox inbox;
    bool awaits_decoding; // Later messages wait, so that calls start in their order.
    bool is_ending;       // It takes no more messages, and its status follows the last reply.
    bool lacks_token;     // Its route is public, and its request small.
    ferry_value *watched; // The request of a FERRY_GRPC_WATCH, as bytes.
    uint64_t answer_hash; // Of the latest answer to that.

    ferry_list requests;  // Those whose replies keep their order.
    ferry_list producers; // Those that are answered with items, and wait for no other.
    ferry_list replies;
    bool has_headers;
    bool is_sending; // nghttp2 has been told of `replies`.
    bool has_trailers;
    ferry_error status;
} ferry_grpc_stream;

// Changes one of the session's tallies and the server's budget. A negative change wraps around.
static inline void ferry_grpc_charge(ferry_grpc_session *session, uint64_t *tally,
                                     uint64_t change) {
    *tally += change;
    session->server->budget.used.bytes += change;
}

static inline uint64_t ferry_grpc_message_cost(const ferry_grpc_message *message) {
    return message->size_bytes + 4 * FERRY_NODE_COST_BYTES;
}

// session.c, for the connection

// It defers `service` whenever `review` and `produce` have new work. NULL when memory runs out.
ferry_grpc_session *ferry_grpc_session_create(ferry_server *server, ferry_task *service);

// Cancels its calls, and gives up the creator's reference. Also from a method that it runs.
void ferry_grpc_session_close(ferry_grpc_session *session);

// The driver's `target`.
uint8_t *ferry_grpc_session_target(ferry_grpc_session *session, size_t *capacity);

// These three run with the lock pinned. The first two run methods.

void ferry_grpc_session_feed(ferry_grpc_session *session, const uint8_t *bytes, size_t size_bytes);

// Takes the messages that the budget now has room for. Returns whether the session is still short
// of room, which other clients free without an event.
bool ferry_grpc_session_review(ferry_grpc_session *session);

// Adds about one write's worth of frames to `output`.
void ferry_grpc_session_produce(ferry_grpc_session *session, ferry_outbox *output);

// Whether both sides have said all that they will.
bool ferry_grpc_session_is_over(const ferry_grpc_session *session);

void ferry_grpc_session_ping(ferry_grpc_session *session);

// Tells the client and the log what it did wrong. Only the first cause counts.
void ferry_grpc_session_refuse(ferry_grpc_session *session, const char *reason);

// The same for a client that may have done nothing wrong, and should connect again with no fuss.
void ferry_grpc_session_dismiss(ferry_grpc_session *session, const char *reason);

// session.c, for the session's parts

void ferry_grpc_session_release(ferry_grpc_session *session);
void ferry_grpc_session_wake(ferry_grpc_session *session);

// Takes the result of submitting a frame.
void ferry_grpc_session_check(ferry_grpc_session *session, int result);

// Whether the session's share of the budget has room beside its calls, replies and `other_bytes`.
bool ferry_grpc_session_has_room(const ferry_grpc_session *session, uint64_t other_bytes);

// state.c

// Answers its watches. For a stop it ends them, and asks the client to start no more calls.
void ferry_grpc_session_announce(ferry_grpc_session *session);

// Answers a watch if it has no answer yet, or another.
void ferry_grpc_watch_update(ferry_grpc_stream *stream);

// For the first GOAWAY of a stop once it is sent, and for each answer to a ping.
void ferry_grpc_session_follow_notice(ferry_grpc_session *session);
void ferry_grpc_session_take_pong(ferry_grpc_session *session, const nghttp2_ping *pong);

// Whether a request is yet to come whole, or to be decoded.
bool ferry_grpc_session_has_calls_on_way(const ferry_grpc_session *session);

// Takes no more messages, and is over once the replies that it owes have gone.
void ferry_grpc_session_say_goodbye(ferry_grpc_session *session);

// crowd.c

// Takes each frame that has come.
void ferry_grpc_crowd_note_frame(ferry_grpc_session *session, const nghttp2_frame_hd *frame);

// More frames than this that wait to be sent mean that the client does not read.
size_t ferry_grpc_max_unsent_frames(const ferry_grpc_session *session);

// stream.c

// Answers a request whose headers have come, or opens a stream for it.
void ferry_grpc_stream_open(ferry_grpc_session *session, int32_t id);
void ferry_grpc_stream_close(ferry_grpc_stream *stream);
void ferry_grpc_stream_release(ferry_grpc_stream *stream);

// Takes no more messages. `cause`, or NULL for success, follows the replies to earlier ones.
void ferry_grpc_stream_end(ferry_grpc_stream *stream, const ferry_error *cause);

// The same, and cancels the producers, and the requests that come after `kept`, or all for NULL.
void ferry_grpc_stream_abort(ferry_grpc_stream *stream, const ferry_node *kept,
                             const ferry_error *cause);

// Takes over `message`.
void ferry_grpc_stream_add_reply(ferry_grpc_stream *stream, ferry_grpc_message *message);

// Gives nghttp2 what is due next.
void ferry_grpc_stream_push(ferry_grpc_stream *stream);

// Adds a DATA frame with `size_bytes` of the next reply to the output. False when memory runs out.
bool ferry_grpc_stream_write(ferry_grpc_stream *stream, const uint8_t *header, size_t size_bytes);

// inbox.c

void ferry_grpc_inbox_receive(ferry_grpc_stream *stream, const uint8_t *data, size_t size_bytes);

// Goes on with the backlog, and then widens the window or ends the stream. With `is_first` it need
// not queue behind other streams.
void ferry_grpc_inbox_resume(ferry_grpc_stream *stream, bool is_first);
void ferry_grpc_inbox_clear(ferry_grpc_stream *stream);

// Lets the client send the rest of a message that was let in, and a little more. Runs no method.
void ferry_grpc_inbox_widen_window(ferry_grpc_stream *stream);

// request.c

// Cancels the stream's producers, and its requests that come after `kept`, or all for NULL.
void ferry_grpc_requests_drop(ferry_grpc_stream *stream, const ferry_node *kept);

// calls.c

// For an item that leaves its stream's replies. Its producer gets the room back.
void ferry_grpc_item_leave(const ferry_grpc_message *item);

// sequences.c

// For a session that has no requests left. Their states go when its peer leaves.
void ferry_grpc_sequences_clear(ferry_grpc_session *session);

// decoding.c

// `buffer` holds `message`, or is NULL if that does not outlive this function.
void ferry_grpc_request_start(ferry_grpc_stream *stream, ferry_proto_span message,
                              ferry_buffer *buffer);

// Hands the next large request to a worker, if there is room for what it may become.
void ferry_grpc_requests_decode_next(ferry_grpc_session *session);

#endif
