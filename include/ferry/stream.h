// Streams: calls that are answered with items, one after another, and then with an end or an error.
//
// Each stream has a window of its own. A reader that falls behind leaves its method without room,
// which holds up no other stream and no other call.
#ifndef FERRY_STREAM_H
#define FERRY_STREAM_H

#include "ferry/client.h"
#include "ferry/service.h"

FERRY_BEGIN_DECLS

// The server's side, for a method with the option `streams`. Nothing here waits, so an inline
// method and the hooks may use it all. One thread at a time sends on a call, or ends it.
//
// `ferry_call_fail` ends a stream with an error, which comes after the items before it.
// `ferry_call_reply` sends a last item and ends it. `ferry_call_on_cancel` tells that the reader
// has left, or that a deadline or a stop has cut the stream. A caller that did not ask for a stream
// gets the list of the items at the end, and its call always has room.

// How many more items may be sent now, if they are small. There is one window for items and one for
// bytes, so ask again after each. 0 while the reader is behind, and once the call is complete.
FERRY_API size_t ferry_call_room(ferry_call *call);

// Runs `hook` under the library's lock when there is room again after `ferry_call_room` gave 0. It
// may run at other times too, but never without room, and never inside a function of this header
// that was called with the lock held. Replaces an earlier hook. Returns false, and never runs
// `hook`, if the call is complete or its method does not stream.
FERRY_API bool ferry_call_on_room(ferry_call *call, void (*hook)(void *context, ferry_call *call),
                                  void *context);

// Sends an item of any size. The first needs no asking, and each later one needs that
// `ferry_call_room` was above 0 at some time since the one before. `item` may be changed once this
// returns, and NULL means that memory ran out. Any failure leaves the call complete:
// FERRY_CANCELLED if it was so already, and otherwise the caller gets `error` too. The cancel hook
// may run meanwhile.
FERRY_API ferry_status ferry_call_send(ferry_call *call, const ferry_value *item,
                                       ferry_error *error);

// Ends the stream after its items. Needs no room. Returns whether it completed the call.
FERRY_API bool ferry_call_end(ferry_call *call);

// The client's side. A stream has one owner, and may outlive its client. Several threads may read
// it, and each item goes to one of them.
typedef struct ferry_stream ferry_stream;

// Starts a call as `ferry_client_submit` does, but not with `no_reply` or `confirms_later`. Its
// deadline is for the whole stream. A method that does not stream gives its result as the only
// item. On FERRY_OK the caller owns `*out_stream`. Closing the client or exiting gives it no grace.
FERRY_API ferry_status ferry_client_stream(ferry_client *client, const ferry_request *request,
                                           ferry_stream **out_stream, ferry_error *error);

// Cancels the stream and frees it, once no thread uses it. A callback that has yet to run never
// does. Accepts NULL.
FERRY_API void ferry_stream_destroy(ferry_stream *stream);

// Waits for the next item, which the caller then owns. FERRY_OK with a NULL item is the end, and
// means that no item is missing. A stream that failed or was cut gives the items that had come, and
// then its error each time, with `out_details` as for `ferry_client_call`. An interrupt is
// FERRY_CANCELLED, and leaves the stream running. In a forked child it is FERRY_UNAVAILABLE.
FERRY_API ferry_status ferry_stream_next(ferry_stream *stream, ferry_value **out_item,
                                         ferry_value **out_details, ferry_error *error);

// FERRY_OK once `ferry_stream_next` would not wait. Running out of time here leaves it running.
FERRY_API ferry_status ferry_stream_wait(ferry_stream *stream, int64_t deadline_ns,
                                         ferry_error *error);

// The same without waiting.
FERRY_API bool ferry_stream_is_ready(ferry_stream *stream);

// Runs `callback` once when the stream is ready, or now if it is. It runs under the library's lock,
// and not in a forked child. It may read the stream, call this again, or destroy it.
// FERRY_ALREADY_EXISTS while another callback has yet to run.
FERRY_API ferry_status ferry_stream_on_ready(ferry_stream *stream,
                                             void (*callback)(void *context, ferry_stream *stream),
                                             void *context, ferry_error *error);

// Drops the unread items and tells the server. Reading is FERRY_CANCELLED from then on, unless it
// had reached the end or an error. May be repeated.
FERRY_API void ferry_stream_cancel(ferry_stream *stream);

FERRY_END_DECLS

#endif
