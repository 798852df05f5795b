// Every allocation fails once, in turn, in a parent and in its worker.
#include "producer.h"
#include "sweep.h"

#include <unistd.h>

static ferry_server *parent;
static ferry_server *worker;
static ferry_forwarder *forwarder;
static ferry_client *client;
static producer_counts counts;

// Gives the state as the result, and x as the new state.
static ferry_status swap(void *context, const ferry_value *args, const ferry_value *kwargs,
                         ferry_value **out_result, ferry_error *error) {
    *out_result = FERRY_TUPLE(ferry_value_retain(ferry_map_find(kwargs, "state")),
                              ferry_value_retain(ferry_value_item(args, 0)));
    return FERRY_OK;
}

// Each method adds hundreds of allocations to the statistics, so these are few.
static void start_worker(bool has_all) {
    start_and_connect();
    assert_ok(ferry_server_create("127.0.0.1:0", NULL, &parent, &last_error));
    assert_ok(ferry_server_create("127.0.0.1:0", NULL, &worker, &last_error));
    ferry_value *zero = VECTOR(0);
    ferry_method_options options = {.state = &(ferry_state_options){.initial = zero}};
    assert_ok(ferry_server_bind(worker, "swap", swap, NULL, &options, &last_error));
    ferry_value_release(zero);
    if (has_all) {
        assert_ok(ferry_server_bind(worker, "echo", echo_handler, NULL, NULL, &last_error));
        assert_ok(producer_bind(worker, "count", &counts, NULL, &last_error));
    }
    assert_ok(ferry_server_accept_forwarder(worker, &last_error));
    assert_ok(ferry_server_start(worker, &last_error));
}

static void start_small_worker(void) {
    start_worker(false);
}

// A lack of memory may also end the connection to the worker, which is not dialled again.
static bool got_through(ferry_status status) {
    return !(status == FERRY_UNAVAILABLE && strstr(last_error.message, "worker")) &&
           went_well(status);
}

// Until the worker has left the state that begins with `letters`. Returns whether it is lost.
static bool wait_past(const char *letters) {
    for (int64_t deadline_ns = patiently();; usleep(100)) {
        assert_true(ferry_now_ns() < deadline_ns);
        ferry_value *workers = ferry_forwarder_workers(forwarder);
        const char *state =
            ferry_string_get(ferry_map_find(ferry_map_find(workers, "w"), "state"), NULL);
        bool is_past = state && strncmp(state, letters, strlen(letters)) != 0;
        bool is_lost = is_past && strcmp(state, "lost") == 0;
        ferry_value_release(workers);
        if (is_past) {
            return is_lost;
        }
    }
}

static bool attach(void) {
    ferry_forwarder_options options = {.token = "", .wait_timeout_ns = 1};
    return went_well(ferry_server_forward(parent, &options, &forwarder, &last_error)) &&
           went_well(
               ferry_forwarder_add(forwarder, "w", ferry_server_address(worker), &last_error)) &&
           !wait_past("connecting");
}

static void attach_and_drain(void) {
    if (attach()) {
        ferry_value_release(ferry_server_stats(parent));
        went_well(ferry_forwarder_drain(forwarder, "w", &last_error));
        wait_past("draining");
        went_well(ferry_forwarder_remove(forwarder, "w", &last_error));
    }
}

static void end_parent(void) {
    ferry_client_destroy(client);
    ferry_server_destroy(parent);
    ferry_server_destroy(worker);
    client = NULL;
}

static void test_worker_comes_and_goes(void **state) {
    sweep((scenario){start_small_worker, attach_and_drain, end_parent});
}

static void start_parent(void) {
    start_worker(true);
    assert_true(attach());
    assert_ok(ferry_server_start(parent, &last_error));
    assert_ok(ferry_client_create(ferry_server_address(parent), NULL, &client, &last_error));
    assert_ok(ferry_client_connect(client, patiently(), &last_error));
}

static void take_a_step(void) {
    ferry_sequence *sequence;
    if (went_well(ferry_sequence_open(client, &sequence, &last_error))) {
        ferry_value *args = SPARED(FERRY_TUPLE(VECTOR(5)));
        ferry_request request = {.method = "swap", .args = args, .sequence = sequence};
        ferry_value *result = NULL;
        if (got_through(ferry_client_call(client, &request, &result, NULL, &last_error))) {
            assert_value(result, SPARED(VECTOR(0)));
        }
        ferry_value_release(result);
        ferry_value_release(args);
        ferry_sequence_destroy(sequence);
    }
}

static void read_a_stream(void) {
    ferry_value *args = SPARED(producer_args(2, 0, false));
    ferry_stream *stream = NULL;
    went_well(ferry_client_stream(client, &(ferry_request){.method = "count", .args = args},
                                  &stream, &last_error));
    ferry_value_release(args);
    for (int64_t index = 0; stream; index++) {
        ferry_value *item;
        ferry_status status = ferry_stream_next(stream, &item, NULL, &last_error);
        if (!item) {
            assert_true(!got_through(status) || index == 2);
            break;
        }
        assert_value(item, SPARED(producer_item(index, 0)));
        ferry_value_release(item);
    }
    ferry_stream_destroy(stream);
}

static void make_calls(void) {
    got_through(try_echo(client, "echo", SPARED(FERRY_TUPLE(INT(1))), &last_error));
    take_a_step();
    read_a_stream();
}

static void test_calls_steps_and_streams_pass(void **state) {
    sweep((scenario){start_parent, make_calls, end_parent});
    assert_int_equal(counts.open, 0);
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        sweep_test(test_worker_comes_and_goes),
        sweep_test(test_calls_steps_and_streams_pass),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
