// What a service stands on: calls that complete later, wait lists, per-client state, and workers.
//
// One lock guards the library's state. Inline methods and every callback in this header, except
// work, run under it. So they run one at a time, may use any function that does not wait, and must
// not block. A function that would have to wait there returns FERRY_FAILED_PRECONDITION.
#ifndef FERRY_SERVICE_H
#define FERRY_SERVICE_H

#include "ferry/value.h"

FERRY_BEGIN_DECLS

// A call that has reached an inline method. It is counted by reference, and completes exactly once:
// by a reply, a failure, its deadline, a cancel, its client's leaving or the server's stop.
// Whatever comes second does nothing.
typedef struct ferry_call ferry_call;

// One connection of one client. The server owns it.
typedef struct ferry_peer ferry_peer;

// Parks calls, oldest first, without a thread. A call leaves it by completing. It has one owner.
typedef struct ferry_wait_list ferry_wait_list;

// Takes the library's lock, so that another thread can share a service's state with its inline
// methods. A thread may take it again while it holds it.
FERRY_API void ferry_lock(void);
FERRY_API void ferry_unlock(void);

// If the last reference goes before the call has completed, it fails with FERRY_CANCELLED. Release
// accepts NULL.
FERRY_API ferry_call *ferry_call_retain(ferry_call *call);
FERRY_API void ferry_call_release(ferry_call *call);

// These live as long as the call. `args` is a tuple, `kwargs` a map or NULL.
FERRY_API const ferry_value *ferry_call_args(const ferry_call *call);
FERRY_API const ferry_value *ferry_call_kwargs(const ferry_call *call);
FERRY_API ferry_peer *ferry_call_peer(const ferry_call *call);
FERRY_API int64_t ferry_call_deadline_ns(const ferry_call *call);

// Whether the call has completed, in whichever way. Work for one that has is wasted.
FERRY_API bool ferry_call_is_complete(const ferry_call *call);

// Both return whether they completed the call. `result` may be changed once this returns. It is
// copied under the lock if the caller holds that, so give a large reply from `ferry_work_submit`.
// `details` may be NULL.
FERRY_API bool ferry_call_reply(ferry_call *call, const ferry_value *result);
FERRY_API bool ferry_call_fail(ferry_call *call, const ferry_error *cause,
                               const ferry_value *details);

// Runs `hook` if a deadline, cancel, disconnect or stop completes the call. Replaces an earlier
// hook. Returns false, and never runs `hook`, if the call is already complete.
FERRY_API bool ferry_call_on_cancel(ferry_call *call, void (*hook)(void *context, ferry_call *call),
                                    void *context);

// Makes the call's reply a delivery, for what must not be lost with it. `hook` runs once: with true
// when the client has confirmed the reply, and with false if the call fails or the client gives up
// or goes before that. A client of gRPC or of this process cannot confirm, so its reply counts once
// it is sent. Returns false, and never runs `hook`, if the call is already complete.
FERRY_API bool ferry_call_on_settled(ferry_call *call,
                                     void (*hook)(void *context, bool is_confirmed), void *context);

// On FERRY_OK the caller owns `*out_list`. Fails only when memory runs out.
FERRY_API ferry_status ferry_wait_list_create(ferry_wait_list **out_list, ferry_error *error);

// Fails what is still parked with FERRY_UNAVAILABLE. Accepts NULL.
FERRY_API void ferry_wait_list_destroy(ferry_wait_list *list);

// Keeps a reference to `call` until it completes, and gives its client the call's send credit back.
// A call that is parked elsewhere moves.
FERRY_API void ferry_wait_list_park(ferry_wait_list *list, ferry_call *call);

// Shows `visit` each parked call, oldest first, until it returns false. It may complete or park
// any call, and must not destroy the list.
FERRY_API void ferry_wait_list_visit(ferry_wait_list *list,
                                     bool (*visit)(void *context, ferry_call *call), void *context);

// How many calls are parked.
FERRY_API size_t ferry_wait_list_count(const ferry_wait_list *list);

// Each service has a slot on a peer, named by any address that the service owns. NULL for an empty
// slot.
FERRY_API void *ferry_peer_state(const ferry_peer *peer, const void *service);

// Fills an empty slot. `on_gone` runs once when the peer goes, after its calls were cancelled, and
// never in a forked child. FERRY_UNAVAILABLE if it has gone already.
FERRY_API ferry_status ferry_peer_set_state(ferry_peer *peer, const void *service, void *state,
                                            void (*on_gone)(void *state), ferry_error *error);

// Runs `work` on the process's shared pool, without the lock. FERRY_RESOURCE_EXHAUSTED when 65,536
// pieces wait already. A forked child does not inherit waiting work.
FERRY_API ferry_status ferry_work_submit(void (*work)(void *context), void *context,
                                         ferry_error *error);

FERRY_END_DECLS

#endif
