#include "grpc_client.h"

#include "net/address.h"
#include "proto/wire.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <signal.h>
#include <unistd.h>

enum {
    PREFIX_BYTES = 5,
    MAX_HEADERS = 128
};

void rig_start_grpc(void) {
    assert_ok(ferry_grpc_install(rig.server, &last_error));
    rig_start();
}

static grpc_call *call_of(nghttp2_session *http2, int32_t id) {
    return nghttp2_session_get_stream_user_data(http2, id);
}

static int on_header(nghttp2_session *http2, const nghttp2_frame *frame, const uint8_t *name,
                     size_t name_bytes, const uint8_t *value, size_t value_bytes, uint8_t flags,
                     void *context) {
    grpc_call *call = call_of(http2, frame->hd.stream_id);
    if (strcmp((const char *)name, ":status") == 0) {
        call->http_status = (int)strtol((const char *)value, NULL, 10);
    } else if (strcmp((const char *)name, "grpc-status") == 0) {
        call->status = (int)strtol((const char *)value, NULL, 10);
    } else if (strcmp((const char *)name, "grpc-message") == 0) {
        snprintf(call->message, sizeof call->message, "%s", value);
    }
    return 0;
}

static int on_data(nghttp2_session *http2, uint8_t flags, int32_t id, const uint8_t *data,
                   size_t size_bytes, void *context) {
    grpc_client *client = context;
    grpc_call *call = call_of(http2, id);
    stream *replies = &call->replies;
    if (!replies->bytes || replies->size_bytes + size_bytes > call->capacity_bytes) {
        call->capacity_bytes = 2 * replies->size_bytes + size_bytes;
        uint8_t *grown = realloc(replies->bytes, call->capacity_bytes);
        assert_non_null(grown);
        replies->bytes = grown;
    }
    memcpy(replies->bytes + replies->size_bytes, data, size_bytes);
    replies->size_bytes += size_bytes;
    nghttp2_session_consume_stream(http2, id, size_bytes);
    client->withheld_bytes += size_bytes;
    if (!client->withholds_window) {
        grpc_open_window(client);
    }
    return 0;
}

void grpc_open_window(grpc_client *client) {
    nghttp2_session_consume_connection(client->http2, client->withheld_bytes);
    client->withholds_window = false;
    client->withheld_bytes = 0;
}

static int on_frame(nghttp2_session *http2, const nghttp2_frame *frame, void *context) {
    grpc_client *client = context;
    if (frame->hd.type == NGHTTP2_PING) {
        ++*(frame->hd.flags & NGHTTP2_FLAG_ACK ? &client->pongs : &client->pings);
    } else if (frame->hd.type == NGHTTP2_GOAWAY) {
        client->goaways++;
        client->goaway_code = frame->goaway.error_code;
        client->goaway_last_id = frame->goaway.last_stream_id;
    }
    return 0;
}

static int on_close(nghttp2_session *http2, int32_t id, uint32_t code, void *context) {
    call_of(http2, id)->is_closed = true;
    call_of(http2, id)->reset_code = code;
    return 0;
}

static ssize_t give_data(nghttp2_session *http2, int32_t id, uint8_t *bytes, size_t capacity,
                         uint32_t *out_flags, nghttp2_data_source *source, void *context) {
    grpc_call *call = source->ptr;
    size_t size_bytes = FERRY_MIN(capacity, call->requests.size_bytes - call->sent_bytes);
    if (size_bytes > 0) {
        memcpy(bytes, call->requests.bytes + call->sent_bytes, size_bytes);
    }
    call->sent_bytes += size_bytes;
    if (call->has_ended && call->sent_bytes == call->requests.size_bytes) {
        *out_flags |= NGHTTP2_DATA_FLAG_EOF;
    }
    return size_bytes > 0 || call->has_ended ? (ssize_t)size_bytes : NGHTTP2_ERR_DEFERRED;
}

// Frames as large as the server allows, which it reads straight into their messages.
static ssize_t choose_frame_size(nghttp2_session *http2, uint8_t type, int32_t id,
                                 int32_t connection_window, int32_t stream_window,
                                 uint32_t max_bytes, void *context) {
    return max_bytes;
}

grpc_client *grpc_adopt(int fd) {
    grpc_client *client = calloc(1, sizeof *client);
    assert_non_null(client);
    client->fd = fd;
    fcntl(fd, F_SETFL, O_NONBLOCK);
    signal(SIGPIPE, SIG_IGN);
    nghttp2_session_callbacks *callbacks;
    nghttp2_option *option;
    assert_true(nghttp2_session_callbacks_new(&callbacks) == 0);
    assert_true(nghttp2_option_new(&option) == 0);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_frame);
    nghttp2_session_callbacks_set_on_stream_close_callback(callbacks, on_close);
    nghttp2_session_callbacks_set_data_source_read_length_callback(callbacks, choose_frame_size);
    nghttp2_option_set_no_auto_window_update(option, 1);
    nghttp2_option_set_max_send_header_block_length(option, 4 * MIB);
    assert_true(nghttp2_session_client_new2(&client->http2, callbacks, client, option) == 0);
    nghttp2_option_del(option);
    nghttp2_session_callbacks_del(callbacks);
    assert_int_equal(nghttp2_submit_settings(client->http2, NGHTTP2_FLAG_NONE, NULL, 0), 0);
    return client;
}

static SSL *shake_hands(int fd) {
    SSL_CTX *context = SSL_CTX_new(TLS_client_method());
    SSL *ssl = SSL_new(context);
    SSL_CTX_free(context);
    SSL_set_mode(ssl, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
    SSL_set_alpn_protos(ssl, (const uint8_t *)"\x08grpc-exp\x02h2", 12);
    SSL_set_fd(ssl, fd);
    assert_int_equal(SSL_connect(ssl), 1);
    const uint8_t *protocol;
    unsigned size_bytes;
    SSL_get0_alpn_selected(ssl, &protocol, &size_bytes);
    assert_int_equal(size_bytes, 2);
    assert_memory_equal(protocol, "h2", 2);
    return ssl;
}

grpc_client *grpc_connect(void) {
    ferry_address address;
    ferry_endpoints endpoints;
    assert_ok(ferry_address_parse(rig.address, &address, &last_error));
    assert_ok(ferry_address_resolve(&address, false, &endpoints, &last_error));
    const ferry_endpoint *endpoint = &endpoints.items[0];
    int fd = socket(endpoint->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_true(fd >= 0);
    assert_int_equal(connect(fd, &endpoint->any, endpoint->size_bytes), 0);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    SSL *ssl = strcmp(rig.transport, "tls") == 0 ? shake_hands(fd) : NULL;
    grpc_client *client = grpc_adopt(fd);
    client->ssl = ssl;
    return client;
}

void grpc_disconnect(grpc_client *client) {
    while (client->newest) {
        grpc_call *call = client->newest;
        client->newest = call->previous;
        stream_clear(&call->requests);
        stream_clear(&call->replies);
        free(call);
    }
    nghttp2_session_del(client->http2);
    SSL_free(client->ssl);
    close(client->fd);
    stream_clear(&client->unsent);
    free(client);
}

static nghttp2_nv header_of(const char *name, const char *value) {
    return (nghttp2_nv){(uint8_t *)name, (uint8_t *)value, strlen(name), strlen(value), 0};
}

grpc_call *grpc_open_with(grpc_client *client, const char *path, const char *const *headers) {
    nghttp2_nv all[MAX_HEADERS] = {header_of(":method", "POST"), header_of(":scheme", "http"),
                                   header_of(":path", path), header_of(":authority", "test"),
                                   header_of("content-type", "application/grpc")};
    const size_t usual_count = 5;
    size_t count = usual_count;
    for (; *headers; headers += 2) {
        size_t place = 0;
        while (place < usual_count && strcmp((const char *)all[place].name, headers[0]) != 0) {
            place++;
        }
        all[place < usual_count ? place : count++] = header_of(headers[0], headers[1]);
    }
    grpc_call *call = malloc(sizeof *call);
    assert_non_null(call);
    *call = (grpc_call){.client = client, .previous = client->newest, .status = -1};
    client->newest = call;
    nghttp2_data_provider provider = {.source.ptr = call, .read_callback = give_data};
    call->id = nghttp2_submit_request(client->http2, NULL, all, count, &provider, call);
    assert_true(call->id > 0);
    return call;
}

static grpc_call *resume(grpc_call *call) {
    nghttp2_session_resume_data(call->client->http2, call->id);
    return call;
}

grpc_call *grpc_send(grpc_call *call, plain_request request) {
    stream_add_request(&call->requests, request);
    return resume(call);
}

grpc_call *grpc_send_bytes(grpc_call *call, const void *bytes, size_t size_bytes) {
    stream_add(&call->requests, bytes, size_bytes);
    return resume(call);
}

grpc_call *grpc_end(grpc_call *call) {
    call->has_ended = true;
    return resume(call);
}

grpc_call *grpc_cancel(grpc_call *call) {
    nghttp2_submit_rst_stream(call->client->http2, NGHTTP2_FLAG_NONE, call->id, NGHTTP2_CANCEL);
    return call;
}

// Both return 0 where they would block, and -1 at the end of the connection.
static ssize_t write_some(const grpc_client *client, const void *bytes, size_t size_bytes) {
    if (!client->ssl) {
        ssize_t size = write(client->fd, bytes, size_bytes);
        return size < 0 && errno == EAGAIN ? 0 : size;
    }
    ERR_clear_error();
    int size = SSL_write(client->ssl, bytes, (int)size_bytes);
    return size > 0 ? size : -(SSL_get_error(client->ssl, size) != SSL_ERROR_WANT_WRITE);
}

static ssize_t read_some(const grpc_client *client, void *bytes, size_t capacity) {
    if (!client->ssl) {
        ssize_t size = read(client->fd, bytes, capacity);
        return size > 0 ? size : -(size == 0 || errno != EAGAIN);
    }
    ERR_clear_error();
    int size = SSL_read(client->ssl, bytes, (int)capacity);
    return size > 0 ? size : -(SSL_get_error(client->ssl, size) != SSL_ERROR_WANT_READ);
}

static void flush(grpc_client *client) {
    stream *unsent = &client->unsent;
    for (ssize_t size = 1; size > 0;) {
        const uint8_t *frame;
        while (unsent->size_bytes < 64 * KIB &&
               (size = nghttp2_session_mem_send(client->http2, &frame)) > 0) {
            stream_add(unsent, frame, (size_t)size);
        }
        size = unsent->size_bytes > 0 ? write_some(client, unsent->bytes, unsent->size_bytes) : 0;
        if (size > 0) {
            unsent->size_bytes -= (size_t)size;
            memmove(unsent->bytes, unsent->bytes + size, unsent->size_bytes);
        }
    }
}

void grpc_pump(grpc_client *client, int64_t deadline_ns) {
    assert_true(ferry_now_ns() < deadline_ns);
    flush(client);
    short events = client->unsent.size_bytes > 0 ? POLLIN | POLLOUT : POLLIN;
    poll(&(struct pollfd){.fd = client->is_closed ? -1 : client->fd, .events = events}, 1, 2);
    uint8_t bytes[64 * KIB];
    ssize_t size = 0;
    while (!client->is_closed && (size = read_some(client, bytes, sizeof bytes)) > 0) {
        assert_int_equal(nghttp2_session_mem_recv(client->http2, bytes, (size_t)size), size);
    }
    client->is_closed |= size < 0;
}

static size_t count_sent(const grpc_client *client) {
    size_t sent_bytes = 0;
    for (const grpc_call *call = client->newest; call; call = call->previous) {
        sent_bytes += call->sent_bytes;
    }
    return sent_bytes;
}

// A ping's answer overtakes other frames, so it takes two to know that all earlier ones came.
void grpc_settle(grpc_client *client) {
    for (int still_trips = 0; still_trips < 2 && !client->is_closed;) {
        size_t sent_bytes = count_sent(client);
        flush(client);
        int pongs = client->pongs;
        nghttp2_submit_ping(client->http2, NGHTTP2_FLAG_NONE, NULL);
        grpc_await(client, client->pongs > pongs || client->is_closed);
        still_trips = count_sent(client) == sent_bytes ? still_trips + 1 : 0;
    }
}

bool grpc_write_raw(grpc_client *client, const void *bytes, size_t size_bytes) {
    int64_t deadline_ns = patiently();
    for (size_t offset = 0; offset < size_bytes;) {
        ssize_t size = write_some(client, (const uint8_t *)bytes + offset, size_bytes - offset);
        if (size < 0) {
            return false;
        }
        offset += (size_t)size;
        assert_true(ferry_now_ns() < deadline_ns);
        poll(&(struct pollfd){.fd = client->fd, .events = POLLOUT}, 1, 2);
    }
    return true;
}

static bool is_over(const grpc_call *call) {
    return call->is_closed || call->client->is_closed;
}

ferry_status grpc_finish(grpc_call *call) {
    grpc_await(call->client, is_over(call));
    if (call->status >= 0) {
        return ferry_fail(&last_error, call->status, "%s", call->message);
    }
    return call->is_closed
               ? ferry_fail(&last_error, FERRY_ABORTED, "reset with code %u", call->reset_code)
               : ferry_fail(&last_error, FERRY_UNAVAILABLE, "lost the connection");
}

static bool has_reply(const grpc_call *call, size_t *out_size_bytes) {
    size_t unread_bytes = call->replies.size_bytes - call->read_bytes;
    uint32_t length = 0;
    if (unread_bytes >= PREFIX_BYTES) {
        memcpy(&length, call->replies.bytes + call->read_bytes + 1, sizeof length);
    }
    *out_size_bytes = __builtin_bswap32(length);
    return unread_bytes >= PREFIX_BYTES + *out_size_bytes;
}

const uint8_t *grpc_next_reply(grpc_call *call, size_t *out_size_bytes) {
    grpc_await(call->client, has_reply(call, out_size_bytes) || is_over(call));
    if (!has_reply(call, out_size_bytes)) {
        return NULL;
    }
    call->read_bytes += PREFIX_BYTES + *out_size_bytes;
    return call->replies.bytes + call->read_bytes - *out_size_bytes;
}

static ferry_proto_span expect_reply(grpc_call *call) {
    ferry_proto_span reply;
    reply.data = grpc_next_reply(call, &reply.size_bytes);
    if (!reply.data) {
        assert_ok(grpc_finish(call));
    }
    assert_non_null(reply.data);
    return reply;
}

void grpc_assert_echo(grpc_call *call, plain_request request) {
    ferry_proto_reader reader = {.rest = expect_reply(call)};
    size_t size_bytes = request.zero_bytes ?: request.size_bytes;
    ferry_value *block = random_block(request.seed, size_bytes);
    memset(ferry_tensor_data(block), 0, request.zero_bytes);
    size_t count = 0;
    for (ferry_proto_field field; ferry_proto_next(&reader, &field); count++) {
        assert_int_equal(field.number, PLAIN_RESULT);
        assert_true(ferry_proto_span_equal(
            field.bytes, (ferry_proto_span){ferry_tensor_data(block), size_bytes}));
    }
    ferry_value_release(block);
    assert_null(reader.damage);
    assert_int_equal(count, request.calls ?: 1);
}

void grpc_assert_reply(grpc_call *call, const char *bytes) {
    assert_true(ferry_proto_span_equal(expect_reply(call), ferry_proto_span_of(bytes)));
}

void grpc_assert_call_works(grpc_client *client) {
    plain_request request = {.method = "echo", .size_bytes = 10, .seed = 7};
    grpc_call *call = grpc_end(grpc_send(grpc_open(client, PLAIN_CALL), request));
    grpc_assert_echo(call, request);
    assert_ok(grpc_finish(call));
}
