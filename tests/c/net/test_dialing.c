// Reaching a server: slow lookups, and servers that drop handshakes. The linker replaces
// `getaddrinfo`, so no name gets to a real resolver.
#include "rig.h"

#include "net/frame.h"
#include "net/handshake/handshake.h"

#include <fcntl.h>
#include <netdb.h>
#include <sys/resource.h>
#include <unistd.h>

static counter slow_lookups = COUNTER_INIT;
static counter resolver_gate = COUNTER_INIT;

// Every name is 127.0.0.1, and those that begin with "slow" wait for the gate.
// NOLINTNEXTLINE(bugprone-reserved-identifier): the linker chooses these names.
__typeof__(getaddrinfo) __real_getaddrinfo, __wrap_getaddrinfo;
int __wrap_getaddrinfo(const char *name, const char *port, const struct addrinfo *hints,
                       struct addrinfo **out_list) {
    struct addrinfo numeric = *hints;
    numeric.ai_flags |= AI_NUMERICHOST;
    if (hints->ai_flags & AI_NUMERICHOST) {
        return __real_getaddrinfo(name, port, &numeric, out_list);
    }
    if (strncmp(name, "slow", 4) == 0) {
        counter_raise(&slow_lookups);
        counter_await(&resolver_gate, 1);
    }
    return __real_getaddrinfo("127.0.0.1", port, &numeric, out_list);
}

static int reset_resolver(void **state) {
    slow_lookups.count = 0;
    resolver_gate.count = 0;
    return rig_setup_started(state);
}

static ferry_client *client_by_name(const char *prefix, size_t number) {
    char address[64];
    snprintf(address, sizeof address, "%s%zu.invalid:%u", prefix, number,
             ferry_server_port(rig.server));
    ferry_client *client = NULL;
    ferry_client_create(address, NULL, &client, NULL);
    return client;
}

static ferry_future *submit_echo(ferry_client *client) {
    return submit_request(client, (ferry_request){.method = "echo", .args = FERRY_TUPLE(INT(7))});
}

static void raise_counter(void *context) {
    counter_raise(context);
}

static void test_slow_lookups_hold_up_neither_the_pool_nor_other_names(void **state) {
    ferry_client *clients[16];
    ferry_future *futures[LENGTH(clients)];
    for (size_t i = 0; i < LENGTH(clients); i++) {
        clients[i] = client_by_name("slow", i);
        futures[i] = submit_echo(clients[i]);
    }
    assert_true(counter_await(&slow_lookups, LENGTH(clients)));

    static counter worked = COUNTER_INIT;
    assert_ok(ferry_work_submit(raise_counter, &worked, &last_error));
    assert_true(counter_await(&worked, 1));
    ferry_client *other = client_by_name("quick", 0);
    assert_returns(submit_echo(other), FERRY_TUPLE(INT(7)));
    ferry_client_destroy(other);

    counter_raise(&resolver_gate);
    for (size_t i = 0; i < LENGTH(clients); i++) {
        assert_returns(futures[i], FERRY_TUPLE(INT(7)));
        ferry_client_destroy(clients[i]);
    }
}

static void test_clients_of_one_name_share_a_lookup_and_may_leave_it(void **state) {
    ferry_client *clients[100];
    ferry_future *futures[LENGTH(clients)];
    for (size_t i = 0; i < LENGTH(clients); i++) {
        clients[i] = client_by_name("slow", 0);
        futures[i] = submit_echo(clients[i]);
    }
    assert_next_call_works(); // Its dial starts after all of theirs.
    assert_true(counter_await(&slow_lookups, 1));
    assert_true(ferry_future_cancel(futures[0]));
    ferry_future_release(futures[0]);
    ferry_client_destroy(clients[0]);

    counter_raise(&resolver_gate);
    for (size_t i = 1; i < LENGTH(clients); i++) {
        assert_returns(futures[i], FERRY_TUPLE(INT(7)));
        ferry_client_destroy(clients[i]);
    }
    assert_int_equal(counter_get(&slow_lookups), 1);
}

static ferry_endpoint endpoint_of(const char *text) {
    ferry_address address;
    ferry_endpoints endpoints;
    assert_ok(ferry_address_parse(text, &address, &last_error));
    assert_ok(ferry_address_resolve(&address, false, &endpoints, &last_error));
    return endpoints.items[0];
}

static bool get(int fd, void *bytes, size_t size_bytes) {
    return recv(fd, bytes, size_bytes, MSG_WAITALL) == (ssize_t)size_bytes;
}

static void put(int fd, const void *bytes, size_t size_bytes) {
    assert_int_equal(send(fd, bytes, size_bytes, MSG_NOSIGNAL), size_bytes);
}

static ferry_hello hello_create(void) {
    static const ferry_party tokenless = {
        .terms = {.max_message_bytes = 1024 * MIB, .peer_timeout_ns = PATIENCE_NS}};
    ferry_hello hello;
    assert_ok(ferry_hello_make(&tokenless, true, &hello, &last_error));
    return hello;
}

static char stand_in_address[32];

static int listen_as_stand_in(void) {
    ferry_endpoint endpoint = endpoint_of("127.0.0.1:0");
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_true(fd >= 0);
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
    assert_int_equal(bind(fd, &endpoint.any, endpoint.size_bytes), 0);
    assert_int_equal(listen(fd, SOMAXCONN), 0);
    assert_int_equal(getsockname(fd, &endpoint.any, &endpoint.size_bytes), 0);
    snprintf(stand_in_address, sizeof stand_in_address, "127.0.0.1:%u",
             ntohs(endpoint.v4.sin_port));
    return fd;
}

static ferry_client *client_of_stand_in(void) {
    ferry_client *client = NULL;
    assert_ok(ferry_client_create(stand_in_address, NULL, &client, &last_error));
    return client;
}

static int accept_up_to_the_choice(int listening_fd) {
    int fd = accept(listening_fd, NULL, NULL);
    assert_true(fd >= 0);
    ferry_hello hello;
    assert_true(get(fd, &hello, sizeof hello));
    hello = hello_create();
    put(fd, &hello, sizeof hello);
    assert_true(get(fd, (uint8_t[FERRY_PROOF_BYTES]){0}, FERRY_PROOF_BYTES));
    put(fd, &(ferry_welcome){.is_accepted = true}, sizeof(ferry_welcome));
    assert_true(get(fd, &(uint8_t){0}, 1));
    return fd;
}

static void assert_lost(ferry_future *future, bool may_have_run) {
    assert_fails(future, FERRY_UNAVAILABLE);
    assert_int_equal(last_error.may_have_run, may_have_run);
}

static void test_call_outlives_a_handshake_that_is_dropped_at_its_last_step(void **state) {
    int listening_fd = listen_as_stand_in();
    ferry_client *client = client_of_stand_in();
    ferry_future *future = submit_echo(client);
    close(accept_up_to_the_choice(listening_fd));

    int fd = accept_up_to_the_choice(listening_fd);
    assert_false(ferry_future_is_done(future));
    put(fd, &(uint8_t){FERRY_READY}, 1);
    ferry_frame frame;
    assert_true(get(fd, &frame, sizeof frame));
    assert_int_equal(frame.type, FERRY_FRAME_CALL);
    close(fd);
    assert_lost(future, true);
    ferry_client_destroy(client);
    close(listening_fd);
}

static void test_call_that_was_not_written_to_its_end_never_ran(void **state) {
    int listening_fd = listen_as_stand_in();
    ferry_client *client = client_of_stand_in();
    ferry_future *whole = submit_echo(client);
    int fd = accept_up_to_the_choice(listening_fd);
    put(fd, &(uint8_t){FERRY_READY}, 1);
    assert_true(get(fd, &(ferry_frame){0}, sizeof(ferry_frame)));
    // More than the kernel takes for a peer that does not read.
    ferry_future *cut = submit_request(
        client, (ferry_request){.method = "echo", .args = FERRY_TUPLE(random_block(1, 48 * MIB))});
    close(fd);
    assert_lost(whole, true);
    assert_lost(cut, false);
    ferry_client_destroy(client);
    close(listening_fd);
}

static void test_dials_take_turns_with_each_server_apart(void **state) {
    int listening_fd = listen_as_stand_in();
    ferry_client *clients[300];
    ferry_future *futures[LENGTH(clients)];
    for (size_t i = 0; i < LENGTH(clients); i++) {
        clients[i] = client_of_stand_in();
        futures[i] = submit_echo(clients[i]);
    }
    assert_next_call_works(); // Its dial starts after all of theirs.
    size_t dialing_count = 0;
    int fds[LENGTH(clients)];
    assert_int_equal(fcntl(listening_fd, F_SETFL, O_NONBLOCK), 0);
    while ((fds[dialing_count] = accept(listening_fd, NULL, NULL)) >= 0) {
        assert_true(++dialing_count < LENGTH(clients));
    }

    // The real server takes the place of the silent one.
    close(listening_fd);
    snprintf(rig.address, sizeof rig.address, "%s", stand_in_address);
    rig_create_server(NULL);
    rig_start();
    while (dialing_count > 0) {
        close(fds[--dialing_count]);
    }
    for (size_t i = 0; i < LENGTH(clients); i++) {
        assert_returns(futures[i], FERRY_TUPLE(INT(7)));
        ferry_client_destroy(clients[i]);
    }
}

static int dial_rig(void) {
    ferry_endpoint endpoint = endpoint_of(rig.address);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert_true(fd >= 0);
    assert_int_equal(connect(fd, &endpoint.any, endpoint.size_bytes), 0);
    return fd;
}

static void test_crowd_of_silent_peers_ends_no_proved_handshake_and_shuts_nobody_out(void **state) {
    static int crowd[4200];
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = limit.rlim_max;
    if (limit.rlim_max < 2 * LENGTH(crowd) + 100 || setrlimit(RLIMIT_NOFILE, &limit) != 0) {
        skip();
    }
    int proved = dial_rig();
    ferry_hello hello = hello_create();
    put(proved, &hello, sizeof hello);
    put(proved, (uint8_t[FERRY_PROOF_BYTES]){0}, FERRY_PROOF_BYTES);
    assert_true(get(proved, &hello, sizeof hello));
    assert_true(get(proved, &(ferry_welcome){0}, sizeof(ferry_welcome)));
    for (size_t i = 0; i < LENGTH(crowd); i++) {
        crowd[i] = dial_rig();
    }

    assert_next_call_works();
    put(proved, &(uint8_t){FERRY_CHOICE_SOCKET}, 1);
    assert_true(get(proved, &(uint8_t){0}, 1));
    close(proved);
    for (size_t i = 0; i < LENGTH(crowd); i++) {
        close(crowd[i]);
    }
}

#define resolver_test(test) cmocka_unit_test_setup_teardown(test, reset_resolver, rig_teardown)

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        resolver_test(test_slow_lookups_hold_up_neither_the_pool_nor_other_names),
        resolver_test(test_clients_of_one_name_share_a_lookup_and_may_leave_it),
        cmocka_unit_test(test_call_outlives_a_handshake_that_is_dropped_at_its_last_step),
        cmocka_unit_test(test_call_that_was_not_written_to_its_end_never_ran),
        started_test(test_dials_take_turns_with_each_server_apart),
        started_test(test_crowd_of_silent_peers_ends_no_proved_handshake_and_shuts_nobody_out),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
