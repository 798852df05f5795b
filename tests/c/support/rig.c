#include "rig.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    EXIT_SKIPPED = 77
};

typedef struct test_link {
    const char *name;
    const char *address; // NULL for a Unix socket in a new folder.
    const char *transport;
} test_link;

static const test_link links[] = {
    {"shm", "127.0.0.1:0", "shm"}, {"unix", NULL, "unix"},        {"tcp4", "127.0.0.1:0", "tcp"},
    {"tcp6", "[::1]:0", "tcp"},    {"tls", "127.0.0.1:0", "tls"},
};

test_rig rig;
static const test_link *chosen_link = &links[0];
static char folder[32];

static bool has_ipv6_loopback(void) {
    int fd = socket(AF_INET6, SOCK_STREAM, 0);
    if (fd < 0) {
        return false;
    }
    struct sockaddr_in6 address = {.sin6_family = AF_INET6, .sin6_addr = IN6ADDR_LOOPBACK_INIT};
    bool is_bound = bind(fd, (struct sockaddr *)&address, sizeof address) == 0;
    close(fd);
    return is_bound;
}

const ferry_tls_options rig_server_tls = {.cert_file = TEST_CERT_FILE, .key_file = TEST_KEY_FILE};
const ferry_tls_options rig_client_tls = {.ca_file = TEST_CERT_FILE};

static bool has_tls(void) {
    return strcmp(chosen_link->transport, "tls") == 0;
}

ferry_server_options rig_server_options(const ferry_server_options *options) {
    ferry_server_options completed = options ? *options : (ferry_server_options){0};
    completed.tls = has_tls() ? &rig_server_tls : completed.tls;
    return completed;
}

void rig_init(int argc, char **argv) {
    unsetenv("FERRY_TOKEN");
    setvbuf(stdout, NULL, _IOLBF, 0);
    cmocka_set_skip_filter(getenv("FERRY_SKIP_TESTS"));
    if (argc > 2) {
        cmocka_set_test_filter(argv[2]);
    }
    while (argc > 1 && strcmp(chosen_link->name, argv[1]) != 0) {
        if (++chosen_link == links + LENGTH(links)) {
            fprintf(stderr, "usage: %s [shm|unix|tcp4|tcp6|tls] [pattern]\n", argv[0]);
            exit(EXIT_FAILURE);
        }
    }
    if (strcmp(chosen_link->name, "tcp6") == 0 && !has_ipv6_loopback()) {
        puts("This machine has no IPv6 loopback.");
        exit(EXIT_SKIPPED);
    }
}

int rig_setup(void **state) {
    rig = (test_rig){
        .transport = chosen_link->transport, .entered = COUNTER_INIT, .gate = COUNTER_INIT};
    if (chosen_link->address) {
        snprintf(rig.address, sizeof rig.address, "%s", chosen_link->address);
    } else {
        snprintf(folder, sizeof folder, "/tmp/ferry-test-XXXXXX");
        assert_non_null(mkdtemp(folder));
        snprintf(rig.address, sizeof rig.address, "unix:%s/socket", folder);
    }
    assert_ok(ferry_queue_create(1, &rig.queue, &last_error));
    rig_create_server(NULL);
    return 0;
}

int rig_setup_started(void **state) {
    rig_setup(state);
    rig_start();
    return 0;
}

int rig_teardown(void **state) {
    counter_raise(&rig.gate);
    if (rig.client) {
        ferry_client_close(rig.client);
    }
    ferry_client_destroy(rig.client);
    ferry_server_destroy(rig.server);
    ferry_queue_release(rig.queue);
    // The folder is empty only if the server removed its socket file.
    return chosen_link->address ? 0 : rmdir(folder);
}

ferry_status echo_handler(void *context, const ferry_value *args, const ferry_value *kwargs,
                          ferry_value **out_result, ferry_error *error) {
    *out_result = ferry_value_retain(args);
    return FERRY_OK;
}

static ferry_status hold(void *context, const ferry_value *args, const ferry_value *kwargs,
                         ferry_value **out_result, ferry_error *error) {
    counter_raise(&rig.entered);
    if (!counter_await(&rig.gate, 1)) {
        return ferry_fail(error, FERRY_ABORTED, "the gate never opened");
    }
    return echo_handler(context, args, kwargs, out_result, error);
}

static void ping(void *context, ferry_call *call) {
    ferry_call_reply(call, ferry_call_args(call));
}

void rig_create_server(const ferry_server_options *options) {
    ferry_server_destroy(rig.server);
    rig.server = NULL;
    ferry_server_options completed = rig_server_options(options);
    assert_ok(ferry_server_create(rig.address, &completed, &rig.server, &last_error));
    assert_ok(ferry_server_bind(rig.server, "echo", echo_handler, NULL, NULL, &last_error));
    assert_ok(ferry_server_bind(rig.server, "hold", hold, NULL, NULL, &last_error));
    assert_ok(ferry_server_bind_inline(rig.server, "ping", ping, NULL, NULL, &last_error));
    ferry_method_options one_by_one = {.collate = FERRY_COLLATE_NONE};
    assert_ok(ferry_server_bind_queue(rig.server, "queued", rig.queue, &one_by_one, &last_error));
}

void rig_start(void) {
    assert_ok(ferry_server_start(rig.server, &last_error));
    snprintf(rig.address, sizeof rig.address, "%s", ferry_server_address(rig.server));
    if (!rig.client) {
        rig.client = rig_client_create((ferry_client_options){0});
    }
}

ferry_client *rig_client_create(ferry_client_options options) {
    options.no_shared_memory = strcmp(rig.transport, "shm") != 0;
    options.tls = has_tls() ? &rig_client_tls : options.tls;
    ferry_client *client = NULL;
    assert_ok(ferry_client_create(rig.address, &options, &client, &last_error));
    return client;
}

void rig_replace_client(ferry_client_options options) {
    ferry_client_destroy(rig.client);
    rig.client = rig_client_create(options);
}

// With a NULL `method`, `name` is one of the whole server's numbers.
int64_t rig_stat(const char *method, const char *name) {
    ferry_value *stats = ferry_server_stats(rig.server);
    const ferry_value *map =
        method ? ferry_map_find(ferry_map_find(stats, "methods"), method) : stats;
    const ferry_value *entry = ferry_map_find(map, name);
    assert_non_null(entry);
    int64_t number = ferry_int_get(entry);
    ferry_value_release(stats);
    return number;
}

static void await_stat(const char *method, const char *name, int64_t count) {
    int64_t deadline_ns = patiently();
    while (rig_stat(method, name) != count && ferry_now_ns() < deadline_ns) {
        usleep(500);
    }
    assert_int_equal(rig_stat(method, name), count);
}

void rig_await_pending(const char *method, int64_t count) {
    await_stat(method, "pending", count);
}

void rig_await_connections(int64_t count) {
    await_stat(NULL, "connections", count);
}

ferry_status rig_stop(task *self, ferry_error *error) {
    ferry_server_stop(rig.server, PATIENCE_NS);
    return FERRY_OK;
}

ferry_batch *rig_next_batch(void) {
    ferry_batch *batch = NULL;
    assert_ok(ferry_queue_get(rig.queue, 0, patiently(), &batch, &last_error));
    return batch;
}

void echo_batch(ferry_batch *batch) {
    assert_ok(ferry_batch_reply(batch, ferry_batch_args(batch), &last_error));
    ferry_batch_destroy(batch);
}

ferry_future *submit(const char *method, ferry_value *args) {
    return submit_request(rig.client, (ferry_request){.method = method, .args = args});
}

ferry_future *submit_request(ferry_client *client, ferry_request request) {
    ferry_future *future = NULL;
    ferry_status status = ferry_client_submit(client, &request, &future, &last_error);
    ferry_value_release((ferry_value *)request.args);
    ferry_value_release((ferry_value *)request.kwargs);
    assert_ok(status);
    return future;
}

ferry_status finish(ferry_future *future, ferry_value **out_result) {
    assert_ok(ferry_future_wait(future, patiently(), &last_error));
    ferry_status status = ferry_future_result(future, out_result, NULL, &last_error);
    ferry_future_release(future);
    return status;
}

void check_returns(ferry_future *future, ferry_value *expected, const char *file, int line) {
    ferry_value *result = NULL;
    check_status(finish(future, &result), FERRY_OK, file, line);
    check_value(result, expected, file, line);
    ferry_value_release(result);
}

ferry_status try_echo(ferry_client *client, const char *method, ferry_value *args,
                      ferry_error *error) {
    ferry_request request = {.method = method, .args = args, .deadline_ns = patiently()};
    ferry_value *result = NULL;
    ferry_status status = ferry_client_call(client, &request, &result, NULL, error);
    if (status == FERRY_OK && !(args && ferry_value_equal(result, args))) {
        status = ferry_fail(error, FERRY_DATA_LOSS, "%s returned another value", method);
    }
    ferry_value_release(result);
    ferry_value_release(args);
    return status;
}
