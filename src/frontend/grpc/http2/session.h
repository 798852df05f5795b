// One client's HTTP/2 session: bytes in, calls, bytes out. It does no I/O.
#ifndef FERRY_FRONTEND_GRPC_HTTP2_SESSION_H
#define FERRY_FRONTEND_GRPC_HTTP2_SESSION_H

#include "frontend/grpc/http2/output.h"
#include "rpc/server/server.h"

typedef struct ferry_grpc_session ferry_grpc_session;

// It defers `service` whenever `review` and `produce` have new work. NULL when memory runs out.
ferry_grpc_session *ferry_grpc_session_create(ferry_server *server, ferry_task *service);

// Cancels its calls, and gives up the creator's reference. Also from a method that it runs.
void ferry_grpc_session_close(ferry_grpc_session *session);

// Where the next `*out_capacity` bytes of input belong, so that they need no copy. NULL if that is
// not known.
uint8_t *ferry_grpc_session_target(ferry_grpc_session *session, size_t *out_capacity);

// These three run under the nested lock. The first two run methods.

void ferry_grpc_session_feed(ferry_grpc_session *session, const uint8_t *bytes, size_t size_bytes);

// Takes the messages that the budget now has room for. Returns whether the session is still short
// of room, which other clients free without an event.
bool ferry_grpc_session_review(ferry_grpc_session *session);

// Adds frames to `output` while it has room.
void ferry_grpc_session_produce(ferry_grpc_session *session, ferry_grpc_output *output);

// Whether the client has shown the token, or without one that it speaks HTTP/2.
bool ferry_grpc_session_is_trusted(const ferry_grpc_session *session);

// Whether both sides have said all that they will.
bool ferry_grpc_session_is_over(const ferry_grpc_session *session);

// Whether it was refused, so that what it produces next is its last word.
bool ferry_grpc_session_is_refused(const ferry_grpc_session *session);

bool ferry_grpc_session_has_unread_replies(const ferry_grpc_session *session);

// Calls that wait or run, other than parked ones.
size_t ferry_grpc_session_call_count(const ferry_grpc_session *session);

void ferry_grpc_session_ping(ferry_grpc_session *session);

// Asks the client to start no more calls, and ends its watches.
void ferry_grpc_session_announce_stop(ferry_grpc_session *session);

// Takes no more messages, and is over once the replies that it owes have gone.
void ferry_grpc_session_say_goodbye(ferry_grpc_session *session);

// Tells the client and the log what it did wrong. Only the first cause counts.
void ferry_grpc_session_refuse(ferry_grpc_session *session, const char *reason);

// The same for a client that may have done nothing wrong, and should connect again with no fuss.
void ferry_grpc_session_dismiss(ferry_grpc_session *session, const char *reason);

#endif
