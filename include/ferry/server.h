// The server: named methods behind one address.
#ifndef FERRY_SERVER_H
#define FERRY_SERVER_H

#include "ferry/batch.h"
#include "ferry/service.h"
#include "ferry/tls.h"

FERRY_BEGIN_DECLS

// Has one owner, who creates it, binds its methods, starts it, and in the end destroys it.
typedef struct ferry_server ferry_server;

// Who may connect to a server, and how much of its memory they may take.
typedef struct ferry_server_options {
    const char *token;           // What clients must prove. Default: $FERRY_TOKEN. "" is none.
    bool insecure;               // Allows listening beyond loopback for anybody.
    uint64_t max_message_bytes;  // The largest call. Default: 4 GiB.
    uint64_t max_buffered_bytes; // The budget for waiting calls and unread replies. Default: 2 GiB.
    int64_t peer_timeout_ns;     // The silence that ends a client on another host. Default: 30 s.
    const char *advertise;       // "file:///path", which holds the address while the server runs.
    const ferry_tls_options *tls; // Every client must then use TLS. Default: none.
    uint64_t reserved[10];
} ferry_server_options;

// An option whose default depends on what it is applied to.
typedef enum ferry_toggle {
    FERRY_TOGGLE_DEFAULT,
    FERRY_TOGGLE_ON,
    FERRY_TOGGLE_OFF,
} ferry_toggle;

// How one method's calls are checked, batched and described. The server retains the values.
typedef struct ferry_method_options {
    size_t batch_size;     // For `ferry_server_bind`. Default: no batching.
    ferry_collate collate; // For batches. Default: FERRY_COLLATE_STACK.
    int64_t max_wait_ns;   // For `ferry_server_bind`; see `ferry_queue_get`. Default: 0.
    size_t num_threads;    // For `ferry_server_bind`. Default: 1.
    size_t max_pending;    // Waiting or parked calls before more are refused. Default: 65,536.
    // The names of the positional parameters, ending in NULL. Keyword arguments that continue the
    // positional ones are moved there. "" stands for a parameter that has no name.
    const char *const *parameters;
    // Whether other keyword arguments reach the method. By default they are refused.
    bool keeps_keywords;
    const char *doc; // Shown in the list of methods.
    // A tuple with a nest of specs for each argument of one call, where None, a string or bytes
    // stands for any value of that kind. A call that differs is FERRY_INVALID_ARGUMENT, and so is a
    // keyword that `parameters` does not place. A number that fits a scalar's spec becomes a
    // tensor, except under FERRY_COLLATE_CONCAT. Default: no check.
    const ferry_value *signature;
    const ferry_value *returns; // One such nest, for each call's result. Default: no check.
    // Gets the method's context once the server is destroyed, or the method replaced, and its last
    // call has gone, under the library's lock. It does not run if binding fails.
    void (*release)(void *context);
    // What inference clients call a result that is one tensor. Default: "OUTPUT0".
    const char *result_name;
    // Whether the calls of a batch that fails run again in smaller batches, so that only the bad
    // ones fail. Default: only for a pure computation, since a handler may have effects.
    ferry_toggle retry_alone;
    // Whether a pure computation whose rows are not independent runs one call at a time. Default:
    // on.
    ferry_toggle check_rows;
    const ferry_collate_options *collating; // For batches. Default: none of them.
    // The method answers with items (see stream.h), and `returns` is for each of them. Its open
    // calls count against `max_pending` too.
    bool streams;
    const struct ferry_state_options *state; // For sequences; see sequence.h. Default: none.
    // A map from name to spec, or to true for any value, of further parameters that a call may
    // leave out or give as None. They follow `parameters`, and reach the method as keywords. Unless
    // `in_axes` names one, it is not batched. Default: none.
    const ferry_value *keywords;
    bool returns_are_hints; // `returns` describes results, and none is held to it.
    // Running a call twice does no harm, so a client of several replicas sends it once more if its
    // connection is lost.
    bool idempotent;
    bool replaces; // It takes the place of the method of its name, also after start. See below.
    // Whether a model that was loaded from a file runs once on zeros as it is bound, so that no
    // caller waits for the engine's first run. Default: on.
    ferry_toggle warm_up;
    // For a method with a queue. Once a batch has run this long, its callers get
    // FERRY_DEADLINE_EXCEEDED, and the server is not ready until it is answered. Default: no limit.
    int64_t handler_timeout_ns;
    uint64_t reserved[2];
} ferry_method_options;

// Runs on one of its method's threads, and may block. On FERRY_OK the library takes over
// `*out_result`, where NULL means that memory ran out. Otherwise the callers get `error`.
typedef ferry_status (*ferry_handler_fn)(void *context, const ferry_value *args,
                                         const ferry_value *kwargs, ferry_value **out_result,
                                         ferry_error *error);

// Runs under the library's lock, in each connection's order of arrival, and must not block. It
// completes `call`, parks it, or retains it to complete it later.
typedef void (*ferry_inline_fn)(void *context, ferry_call *call);

// `address` is "host:port", "[::1]:port" or "unix:/path". Port 0 picks a free port. On FERRY_OK the
// caller owns `*out_server`, which does not listen yet.
FERRY_API ferry_status ferry_server_create(const char *address, const ferry_server_options *options,
                                           ferry_server **out_server, ferry_error *error);

// Stops the server with no grace, and waits for running handlers. Not from a handler or a callback.
// In a forked child it only frees the child's copy. Accepts NULL.
FERRY_API void ferry_server_destroy(ferry_server *server);

// Three ways to serve a name. Each is FERRY_ALREADY_EXISTS for a name that is taken, and
// FERRY_FAILED_PRECONDITION after start. Names that begin with "ferry." are reserved.
//
// With `replaces` the name must be taken, and is FERRY_NOT_FOUND otherwise. Binding returns at
// once, and later calls go to the new method. They start once the old one has taken all that came
// before, and has a thread to spare. Open streams go on with the old one, and its sequences end.
// After its last call it gets its `release`, and its queue is closed unless that serves another
// method.

// Serves `name` from a queue and threads of its own.
FERRY_API ferry_status ferry_server_bind(ferry_server *server, const char *name,
                                         ferry_handler_fn handler, void *context,
                                         const ferry_method_options *options, ferry_error *error);

// Sends calls of `name` to `queue`, which the server retains and never closes.
FERRY_API ferry_status ferry_server_bind_queue(ferry_server *server, const char *name,
                                               ferry_queue *queue,
                                               const ferry_method_options *options,
                                               ferry_error *error);

// Serves `name` on the thread that read the call.
FERRY_API ferry_status ferry_server_bind_inline(ferry_server *server, const char *name,
                                                ferry_inline_fn method, void *context,
                                                const ferry_method_options *options,
                                                ferry_error *error);

// Waits until the methods that `name` had before have ended their last call or stream, or the
// server has stopped.
FERRY_API ferry_status ferry_server_wait_replaced(ferry_server *server, const char *name,
                                                  int64_t deadline_ns, ferry_error *error);

// Starts to listen, and returns at once. It may be tried again after a failure, but a server that
// has run does not start a second time.
FERRY_API ferry_status ferry_server_start(ferry_server *server, ferry_error *error);

// Tells probes, and clients that have another replica, whether to send calls here. Calls that come
// all the same are served. Safe from any thread, and before start. Default: true.
FERRY_API void ferry_server_set_ready(ferry_server *server, bool is_ready);

// What they are told. False too before start, from a stop on, and while a method is not ready.
FERRY_API bool ferry_server_is_ready(ferry_server *server);

// Frees the address, tells clients to send no more, and releases partial batches. The calls that
// they had sent, and open streams and sequences, get `grace_ns` to finish; the rest fail with
// FERRY_UNAVAILABLE. The grace ends early on an interrupt, and once all that is left waits for a
// replay buffer's items or a model store's next version. May be repeated, and may come before
// start.
FERRY_API void ferry_server_stop(ferry_server *server, int64_t grace_ns);

// Waits until the server has stopped. FERRY_DEADLINE_EXCEEDED, or FERRY_CANCELLED after an
// interrupt, leaves it running.
FERRY_API ferry_status ferry_server_wait(ferry_server *server, int64_t deadline_ns,
                                         ferry_error *error);

// Pauses the queue that serves `name`, as `ferry_queue_pause` does. On FERRY_OK, and only then,
// `ferry_server_resume` must follow. Not from a handler of that method, which would wait for
// itself.
FERRY_API ferry_status ferry_server_pause(ferry_server *server, const char *name,
                                          int64_t deadline_ns, ferry_error *error);
FERRY_API void ferry_server_resume(ferry_server *server, const char *name);

// After start, an address that clients can dial and the port in use (0 for a Unix socket). Before,
// what was given. The string lives as long as the server.
FERRY_API const char *ferry_server_address(ferry_server *server);
FERRY_API uint16_t ferry_server_port(ferry_server *server);

// Whether it listens beyond loopback with no token and no client certificates, as `insecure`
// allows.
FERRY_API bool ferry_server_is_exposed(ferry_server *server);

// A new map with "connections" and "methods", as docs/calls.md lists it. NULL when memory runs out.
FERRY_API ferry_value *ferry_server_stats(ferry_server *server);

// The same with the "buckets" of each histogram, from which quantiles over any interval follow.
FERRY_API ferry_value *ferry_server_histograms(ferry_server *server);

FERRY_END_DECLS

#endif
