// Every allocation fails once, in turn, in a client of replicas.
#include "sweep.h"

#include <unistd.h>

static char folder[] = "/tmp/ferry-XXXXXX";
static char place[64];

static void advertise(void) {
    rig_create_server(&(ferry_server_options){.advertise = place});
    start_and_connect();
}

static void call_replicas(void) {
    char text[256];
    snprintf(text, sizeof text, "%s, unix:%s/.absent", place, folder);
    ferry_client *client = NULL;
    if (!went_well(ferry_client_create(text, NULL, &client, &last_error))) {
        return;
    }
    went_well(try_echo(client, "ping", SPARED(FERRY_TUPLE(INT(1))), &last_error));
    ferry_value *args = SPARED(FERRY_TUPLE(INT(2)));
    ferry_future *future = NULL;
    ferry_request request = {.method = "ping", .args = args, .deadline_ns = patiently()};
    went_well(ferry_client_submit(client, &request, &future, &last_error));
    expect_result(future, args);
    ferry_value *states = NULL;
    went_well(ferry_client_replicas(client, &states, &last_error));
    ferry_value_release(states);
    ferry_client_destroy(client);
}

static void test_client_of_a_folder_and_a_dead_address(void **state) {
    assert_non_null(mkdtemp(folder));
    snprintf(place, sizeof place, "file://%s/", folder);
    sweep((scenario){advertise, call_replicas, NULL});
    assert_int_equal(rmdir(folder), 0);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        sweep_test(test_client_of_a_folder_and_a_dead_address),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
