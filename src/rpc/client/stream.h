// For a reader of the library's own, which passes items on. Neither reads the connection, so no
// other callback runs inside them.
#ifndef FERRY_RPC_CLIENT_STREAM_H
#define FERRY_RPC_CLIENT_STREAM_H

#include "ferry/stream.h"

bool ferry_stream_has_items(const ferry_stream *self);

// `ferry_stream_on_ready` for a stream that is not ready, and has no callback.
void ferry_stream_await_item(ferry_stream *self,
                             void (*callback)(void *context, ferry_stream *stream), void *context);

#endif
