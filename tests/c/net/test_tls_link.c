// The TLS link by itself, over a pair of sockets.
#include "base/loop.h"
#include "net/link/tls.h"
#include "rig.h"

#include <sys/ioctl.h>
#include <sys/socket.h>

static ferry_link *client;
static ferry_link *server;
static int fds[2];
static ferry_link_ops counting_ops;
static int interrupt_count;

static void count_interrupt(ferry_link *link) {
    interrupt_count++;
}

// The lock stays held from here to the teardown, so the loop never sees the links.
FERRY_LOCKS static int connect_pair(void **state) {
    ferry_tls *client_tls = NULL;
    ferry_tls *server_tls = NULL;
    assert_ok(ferry_tls_create(&rig_client_tls, false, &client_tls, &last_error));
    assert_ok(ferry_tls_create(&rig_server_tls, true, &server_tls, &last_error));
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds), 0);
    ferry_lock();
    assert_ok(ferry_loop_start(&last_error));
    assert_ok(ferry_socket_link_create(fds[0], true, &client, &last_error));
    assert_ok(ferry_socket_link_create(fds[1], false, &server, &last_error));
    counting_ops = *client->ops;
    counting_ops.interrupt = count_interrupt;
    client->ops = &counting_ops;
    assert_ok(ferry_tls_link_connect(client_tls, "localhost", &client, &last_error));
    assert_ok(ferry_tls_link_accept(server_tls, "\x16", 1, &server, &last_error));
    ferry_tls_destroy(client_tls);
    ferry_tls_destroy(server_tls);

    bool is_done = false;
    char byte;
    assert_ok(ferry_tls_link_shake(client, &is_done, &last_error));
    assert_int_equal(recv(fds[1], &byte, 1, 0), 1);
    assert_int_equal(server->ops->read(server, &byte, 1, &last_error), 0);
    assert_ok(ferry_tls_link_shake(client, &is_done, &last_error));
    assert_true(is_done);
    assert_int_equal(server->ops->read(server, &byte, 1, &last_error), 0);
    return 0;
}

FERRY_UNLOCKS static int close_pair(void **state) {
    ferry_link_discard(client);
    ferry_link_discard(server);
    ferry_unlock();
    return 0;
}

static void send_zeros(ferry_link *link, size_t size_bytes) {
    static char zeros[60000];
    struct iovec part = {zeros, size_bytes};
    assert_int_equal(link->ops->write(link, &part, 1, &last_error), size_bytes);
}

static void test_input_that_left_the_socket_wakes_a_sleeper_and_the_loop(void **state) {
    char bytes[100];
    send_zeros(server, 100);
    assert_int_equal(client->ops->read(client, bytes, 10, &last_error), 10);
    assert_int_equal(interrupt_count, 1);
    assert_true(client->ops->watch(client, FERRY_INTEREST_ALL, false));
    assert_int_equal(client->ops->read(client, bytes, 100, &last_error), 90);
    assert_int_equal(interrupt_count, 1);
    assert_false(client->ops->watch(client, FERRY_INTEREST_ALL, false));
}

static void test_small_read_takes_little_more_than_a_record(void **state) {
    char hello[64];
    int left_bytes = 0;
    send_zeros(client, 60000);
    assert_int_equal(server->ops->read(server, hello, sizeof hello, &last_error), sizeof hello);
    assert_int_equal(ioctl(fds[1], FIONREAD, &left_bytes), 0);
    assert_true(left_bytes > 60000 - 21 * 1024);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(
            test_input_that_left_the_socket_wakes_a_sleeper_and_the_loop, connect_pair, close_pair),
        cmocka_unit_test_setup_teardown(test_small_read_takes_little_more_than_a_record,
                                        connect_pair, close_pair),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
