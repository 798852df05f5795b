// A gRPC client of the rig's server, on nghttp2. It moves bytes only while a function here runs.
#ifndef FERRY_TESTS_GRPC_CLIENT_H
#define FERRY_TESTS_GRPC_CLIENT_H

#include "plain_dialect.h"
#include "rig.h"

#include <nghttp2/nghttp2.h>

// It belongs to its client.
typedef struct grpc_call {
    struct grpc_client *client;
    struct grpc_call *previous;
    int32_t id;
    stream requests;
    size_t sent_bytes;
    bool has_ended;
    stream replies;
    size_t capacity_bytes;
    size_t read_bytes;
    int http_status;
    int status; // -1 until the trailers come.
    char message[2048];
    bool is_closed;
    uint32_t reset_code;
} grpc_call;

typedef struct grpc_client {
    int fd;
    struct ssl_st *ssl;
    nghttp2_session *http2;
    stream unsent;
    grpc_call *newest;
    bool withholds_window; // So the server can send it 64 KiB in all.
    size_t withheld_bytes;
    bool is_closed;
    int pongs;
    int pings;
    int goaways;
    uint32_t goaway_code;
    int32_t goaway_last_id;
} grpc_client;

// Installs the frontend on `rig.server`, and starts the rig.
void rig_start_grpc(void);

// Neither sends anything yet. The second takes over `fd`, and uses no TLS.
grpc_client *grpc_connect(void);
grpc_client *grpc_adopt(int fd);
void grpc_disconnect(grpc_client *client);

// Further arguments are names and values of headers, which replace the usual ones.
#define grpc_open(client, path, ...)                                                               \
    grpc_open_with(client, path, (const char *[]){NULL, ##__VA_ARGS__, NULL} + 1)
grpc_call *grpc_open_with(grpc_client *client, const char *path, const char *const *headers);

// These queue, and return `call`.
grpc_call *grpc_send(grpc_call *call, plain_request request);
grpc_call *grpc_send_bytes(grpc_call *call, const void *bytes, size_t size_bytes);
grpc_call *grpc_end(grpc_call *call);
grpc_call *grpc_cancel(grpc_call *call);

#define grpc_unary(client, ...)                                                                    \
    grpc_end(grpc_send(grpc_open(client, PLAIN_CALL), (plain_request){__VA_ARGS__}))

// Moves what can be moved, after waiting a little for that. Fails the test at `deadline_ns`.
void grpc_pump(grpc_client *client, int64_t deadline_ns);

#define grpc_await(client, condition)                                                              \
    for (int64_t deadline_ns_ = patiently(); !(condition);) {                                      \
        grpc_pump(client, deadline_ns_);                                                           \
    }

// Sends all that the windows allow, until a round trip opens them no further.
void grpc_settle(grpc_client *client);

// Gives the server the window that was withheld, and all later.
void grpc_open_window(grpc_client *client);

// Bypasses nghttp2, and reads nothing meanwhile. Returns false if the connection is broken.
bool grpc_write_raw(grpc_client *client, const void *bytes, size_t size_bytes);

// Waits for the status, which it also leaves in `last_error`. A reset is FERRY_ABORTED.
ferry_status grpc_finish(grpc_call *call);

// Waits for the next reply. It lives until the client next moves bytes. NULL if none comes.
const uint8_t *grpc_next_reply(grpc_call *call, size_t *out_size_bytes);

// Both wait for the next reply. The first checks that it is the echo of `request`.
void grpc_assert_echo(grpc_call *call, plain_request request);
void grpc_assert_reply(grpc_call *call, const char *bytes);

// One unary call, from start to end.
void grpc_assert_call_works(grpc_client *client);

#endif
