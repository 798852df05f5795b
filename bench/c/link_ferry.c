// libferry with its default settings: a float32 vector through an ordinary bound handler.
#include "link.h"

#include <err.h>
#include <ferry/ferry.h>
#include <stdlib.h>
#include <string.h>

static ferry_client *client;
static ferry_value *reply;
static ferry_error failure;

static void require(ferry_status status) {
    if (status != FERRY_OK) {
        errx(EXIT_FAILURE, "%s: %s", ferry_status_name(status), failure.message);
    }
}

static ferry_status echo(void *context, const ferry_value *args, const ferry_value *kwargs,
                         ferry_value **out_result, ferry_error *error) {
    *out_result = ferry_value_retain(ferry_value_item(args, 0));
    return FERRY_OK;
}

static void serve(const char *directory, size_t size_bytes) {
    ferry_server *server = NULL;
    require(ferry_server_create("127.0.0.1:0", NULL, &server, &failure));
    require(ferry_server_bind(server, "echo", echo, NULL, NULL, &failure));
    require(ferry_server_start(server, &failure));
    bench_answer(ferry_server_address(server));
    require(ferry_server_wait(server, FERRY_FOREVER, &failure));
    ferry_server_destroy(server);
}

static void connect_client(const char *address, size_t size_bytes) {
    require(ferry_client_create(address, NULL, &client, &failure));
    require(ferry_client_connect(client, FERRY_FOREVER, &failure));
    if (strcmp(ferry_client_transport(client), "shm") != 0) {
        errx(EXIT_FAILURE, "the client uses %s, not shm", ferry_client_transport(client));
    }
}

static const void *call(const void *request, size_t size_bytes) {
    ferry_value_release(reply);
    int64_t length = (int64_t)(size_bytes / sizeof(float));
    ferry_value *args = FERRY_TUPLE(ferry_tensor_borrow(FERRY_DTYPE_FLOAT32, 1, &length, request));
    require(ferry_client_call(client, &(ferry_request){.method = "echo", .args = args}, &reply,
                              NULL, &failure));
    ferry_value_release(args);
    if (ferry_tensor_size_bytes(reply) != size_bytes) {
        errx(EXIT_FAILURE, "%zu of %zu bytes came back", ferry_tensor_size_bytes(reply),
             size_bytes);
    }
    return ferry_tensor_data(reply);
}

const bench_link bench_link_ferry = {"ferry", serve, connect_client, call};
