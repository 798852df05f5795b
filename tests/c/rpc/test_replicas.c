// A client of several servers in this process, and a client of one whose server is replaced.
#include "producer.h"
#include "rig.h"
#include "rpc/client/replicas.h"
#include "value/codec.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct replica {
    ferry_server *server;
    ferry_queue *once;  // Of the method of that name, for the test to answer.
    ferry_queue *again; // Likewise, and idempotent.
    char address[64];
    producer_counts counts;
} replica;

static replica replicas[3];
static ferry_client *client;
static char folder[32];
static char place[64]; // Where servers advertise, or "".
static bool no_shared_memory;

#define eventually(condition)                                                                      \
    for (int64_t end_ns_ = patiently(); !(condition); usleep(500)) {                               \
        assert_true(ferry_now_ns() < end_ns_);                                                     \
    }

static ferry_status who(void *context, const ferry_value *args, const ferry_value *kwargs,
                        ferry_value **out_result, ferry_error *error) {
    *out_result = INT((replica *)context - replicas);
    return FERRY_OK;
}

// Returns 100 times the replica's number, plus the steps before this one.
static ferry_status step(void *context, const ferry_value *args, const ferry_value *kwargs,
                         ferry_value **out_result, ferry_error *error) {
    int64_t count = ferry_int_get(ferry_map_find(kwargs, "state"));
    *out_result = FERRY_TUPLE(INT(100 * ((replica *)context - replicas) + count), INT(count + 1));
    return FERRY_OK;
}

static void start(replica *self, const char *token) {
    ferry_server_options options = {.advertise = *place ? place : NULL, .token = token};
    const char *address = *self->address ? self->address : "127.0.0.1:0";
    assert_ok(ferry_server_create(address, &options, &self->server, &last_error));
    assert_ok(ferry_queue_create(1, &self->once, &last_error));
    assert_ok(ferry_queue_create(8, &self->again, &last_error));
    ferry_method_options again = {.idempotent = true};
    ferry_value *zero = INT(0);
    ferry_method_options stateful = {.state = &(ferry_state_options){.initial = zero}};
    assert_ok(ferry_server_bind(self->server, "who", who, self, NULL, &last_error));
    assert_ok(ferry_server_bind(self->server, "step", step, self, &stateful, &last_error));
    assert_ok(ferry_server_bind_queue(self->server, "once", self->once, NULL, &last_error));
    assert_ok(ferry_server_bind_queue(self->server, "again", self->again, &again, &last_error));
    assert_ok(producer_bind(self->server, "count", &self->counts, NULL, &last_error));
    ferry_value_release(zero);
    assert_ok(ferry_server_start(self->server, &last_error));
    snprintf(self->address, sizeof self->address, "%s", ferry_server_address(self->server));
}

static void end(replica *self) {
    ferry_server_destroy(self->server);
    ferry_queue_release(self->once);
    ferry_queue_release(self->again);
    self->server = NULL;
    self->once = self->again = NULL;
}

static void create_client(const char *address, int64_t connect_timeout_ns) {
    ferry_client_options options = {.no_shared_memory = no_shared_memory,
                                    .connect_timeout_ns = connect_timeout_ns};
    assert_ok(ferry_client_create(address, &options, &client, &last_error));
}

static void list_two(int64_t connect_timeout_ns) {
    char text[2 * sizeof replicas->address];
    snprintf(text, sizeof text, "%s,%s", replicas[0].address, replicas[1].address);
    create_client(text, connect_timeout_ns);
}

// NULL stands for a replica that the client does not have.
static bool is_in_state(int number, const char *state) {
    ferry_value *states;
    assert_ok(ferry_client_replicas(client, &states, &last_error));
    const char *found = ferry_string_get(ferry_map_find(states, replicas[number].address), NULL);
    bool result = found && state ? strcmp(found, state) == 0 : found == state;
    ferry_value_release(states);
    return result;
}

static int setup(void **state) {
    memset(replicas, 0, sizeof replicas);
    strcpy(folder, "/tmp/ferry-XXXXXX");
    *place = '\0';
    client = NULL;
    return mkdtemp(folder) ? 0 : -1;
}

static int setup_two(void **state) {
    int result = setup(state);
    start(&replicas[0], NULL);
    start(&replicas[1], NULL);
    list_two(0);
    eventually(is_in_state(0, "serving") && is_in_state(1, "serving"));
    return result;
}

static int teardown(void **state) {
    if (client) {
        ferry_client_close(client);
    }
    ferry_client_destroy(client);
    for (size_t index = 0; index < LENGTH(replicas); index++) {
        end(&replicas[index]);
    }
    return rmdir(folder);
}

static ferry_status try_call(const char *method, ferry_sequence *sequence, int64_t *out_result,
                             ferry_error *error) {
    ferry_value *args = sequence || strcmp(method, "who") == 0 ? NULL : FERRY_TUPLE(VECTOR(7));
    ferry_request request = {
        .method = method, .args = args, .sequence = sequence, .deadline_ns = patiently()};
    ferry_value *result = NULL;
    ferry_status status = ferry_client_call(client, &request, &result, NULL, error);
    *out_result = ferry_int_get(result);
    ferry_value_release(result);
    ferry_value_release(args);
    return status;
}

static int64_t call(const char *method, ferry_sequence *sequence) {
    int64_t result;
    assert_ok(try_call(method, sequence, &result, &last_error));
    return result;
}

static ferry_future *send_one(const char *method, int32_t number) {
    return submit_request(client,
                          (ferry_request){.method = method, .args = FERRY_TUPLE(VECTOR(number))});
}

static ferry_batch *take(ferry_queue *queue) {
    ferry_batch *batch = NULL;
    assert_ok(ferry_queue_get(queue, 0, patiently(), &batch, &last_error));
    return batch;
}

static int64_t pending(int number, const char *method) {
    ferry_value *stats = ferry_server_stats(replicas[number].server);
    const ferry_value *entry = ferry_map_find(ferry_map_find(stats, "methods"), method);
    int64_t count = ferry_int_get(ferry_map_find(entry, "pending"));
    ferry_value_release(stats);
    return count;
}

static void set_ready(int number, bool is_ready) {
    ferry_server_set_ready(replicas[number].server, is_ready);
    eventually(is_in_state(number, is_ready ? "serving" : "not ready"));
}

static void prefer(int number) {
    set_ready(number, true);
    set_ready(1 - number, false);
}

static void cut(int number) {
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "the cable was cut");
    ferry_lock_pin();
    ferry_subchannel_close(&client->replicas->members[number]->subchannel, &cause);
    ferry_lock_unpin();
}

static ferry_status stop(task *self, ferry_error *error) {
    ferry_server_stop(replicas[self->number].server, PATIENCE_NS);
    return FERRY_OK;
}

static void test_calls_one_at_a_time_reach_every_replica(void **state) {
    int counts[2] = {0};
    for (int i = 0; i < 20; i++) {
        counts[call("who", NULL)]++;
    }
    assert_int_equal(counts[0], 10);
    assert_int_equal(counts[1], 10);
}

static void test_call_goes_to_the_replica_with_the_least_outstanding(void **state) {
    ferry_future *futures[6];
    for (int i = 0; i < 4; i++) {
        futures[i] = send_one("once", i);
    }
    eventually(pending(0, "once") == 2 && pending(1, "once") == 2);
    echo_batch(take(replicas[1].once));
    echo_batch(take(replicas[1].once));
    eventually(ferry_future_is_done(futures[0]) + ferry_future_is_done(futures[1]) +
                   ferry_future_is_done(futures[2]) + ferry_future_is_done(futures[3]) ==
               2);
    futures[4] = send_one("once", 4);
    futures[5] = send_one("once", 5);
    for (int i = 0; i < 4; i++) {
        echo_batch(take(replicas[i / 2].once));
    }
    for (int i = 0; i < 6; i++) {
        assert_returns(futures[i], FERRY_TUPLE(VECTOR(i)));
    }
}

static void test_replica_that_is_not_ready_gets_calls_only_if_none_is(void **state) {
    prefer(1);
    for (int i = 0; i < 5; i++) {
        assert_int_equal(call("who", NULL), 1);
    }
    set_ready(1, false);
    call("who", NULL);
    set_ready(0, true);
    assert_int_equal(call("who", NULL), 0);
}

static void test_call_that_may_have_run_is_not_sent_again(void **state) {
    prefer(0);
    ferry_future *future = send_one("once", 1);
    ferry_batch *batch = take(replicas[0].once);
    cut(0);
    assert_fails(future, FERRY_UNAVAILABLE);
    assert_true(last_error.may_have_run);
    assert_mentions(replicas[0].address);
    ferry_batch_destroy(batch);
}

static void test_idempotent_calls_go_again_once_and_alone(void **state) {
    prefer(0);
    ferry_future *futures[] = {send_one("again", 0), send_one("again", 1)};
    eventually(pending(0, "again") == 2);
    prefer(1);
    cut(0);
    eventually(pending(1, "again") == 2);
    ferry_batch *batch = take(replicas[1].again);
    assert_int_equal(ferry_batch_size(batch), 1);
    echo_batch(batch);
    assert_returns(futures[0], FERRY_TUPLE(VECTOR(0)));
    cut(1);
    assert_fails(futures[1], FERRY_UNAVAILABLE);
    assert_true(last_error.may_have_run);
}

static ferry_status call_again(task *self, ferry_error *error) {
    int64_t unused;
    return try_call("again", NULL, &unused, error);
}

static void test_blocking_idempotent_call_goes_again_once(void **state) {
    for (int losses = 1; losses <= 2; losses++) {
        prefer(0);
        task caller = {.run = call_again};
        task_start(&caller);
        eventually(pending(0, "again") == 1);
        prefer(1);
        cut(0);
        ferry_batch *batch = take(replicas[1].again);
        if (losses == 2) {
            cut(1);
        }
        echo_batch(batch);
        assert_status(task_join(&caller), losses == 1 ? FERRY_OK : FERRY_UNAVAILABLE);
        eventually(pending(0, "again") == 0);
    }
    assert_true(last_error.may_have_run);
}

static void test_call_that_is_sent_again_has_the_input_that_was_submitted(void **state) {
    prefer(0);
    ferry_value *tensor = VECTOR(5);
    ferry_request request = {.method = "again", .args = FERRY_TUPLE(ferry_value_retain(tensor))};
    ferry_future *future = submit_request(client, request);
    *(int32_t *)ferry_tensor_data(tensor) = 6;
    ferry_value_release(tensor);
    prefer(1);
    cut(0);
    echo_batch(take(replicas[1].again));
    assert_returns(future, FERRY_TUPLE(VECTOR(5)));
}

static void test_error_of_a_handler_is_an_answer(void **state) {
    prefer(0);
    ferry_future *future = send_one("again", 1);
    ferry_batch *batch = take(replicas[0].again);
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "the database is away");
    assert_ok(ferry_batch_fail(batch, &cause, NULL, &last_error));
    ferry_batch_destroy(batch);
    assert_fails(future, FERRY_UNAVAILABLE);
    assert_mentions("database");
}

static void test_calls_that_a_stop_never_ran_go_to_another_replica(void **state) {
    prefer(0);
    ferry_future *running = send_one("once", 1);
    ferry_future *waiting = send_one("once", 2);
    ferry_batch *batch = take(replicas[0].once);
    eventually(pending(0, "once") == 1);
    ferry_server_stop(replicas[0].server, 0);
    ferry_batch_destroy(batch);
    echo_batch(take(replicas[1].once));
    assert_returns(waiting, FERRY_TUPLE(VECTOR(2)));
    assert_fails(running, FERRY_UNAVAILABLE);
    assert_true(last_error.may_have_run);
}

static void test_replica_that_returns_gets_calls_again(void **state) {
    end(&replicas[0]);
    for (int i = 0; i < 5; i++) {
        assert_int_equal(call("who", NULL), 1);
    }
    start(&replicas[0], NULL);
    eventually(call("who", NULL) == 0);
}

static void test_sequences_spread_and_each_stays(void **state) {
    ferry_sequence *sequences[2];
    int64_t firsts[2];
    for (int i = 0; i < 2; i++) {
        assert_ok(ferry_sequence_open(client, &sequences[i], &last_error));
        firsts[i] = call("step", sequences[i]);
        call("who", NULL);
    }
    assert_int_equal(firsts[0] + firsts[1], 100);
    int home = (int)firsts[0] / 100;
    prefer(1 - home);
    for (int i = 1; i < 4; i++) {
        assert_int_equal(call("step", sequences[0]), firsts[0] + i);
    }
    cut(home);
    int64_t unused;
    assert_status(try_call("step", sequences[0], &unused, &last_error), FERRY_FAILED_PRECONDITION);
    assert_int_equal(call("step", sequences[1]), firsts[1] + 1);
    assert_ok(ferry_sequence_reset(sequences[0], NULL, &last_error));
    assert_int_equal(call("step", sequences[0]), firsts[1]);
    ferry_sequence_destroy(sequences[0]);
    ferry_sequence_destroy(sequences[1]);
}

static void test_stream_ends_with_an_error_when_its_replica_is_lost(void **state) {
    prefer(0);
    ferry_value *args = producer_args(-1, 0, false);
    ferry_stream *stream;
    assert_ok(ferry_client_stream(client, &(ferry_request){.method = "count", .args = args},
                                  &stream, &last_error));
    ferry_value_release(args);
    assert_ok(ferry_stream_wait(stream, patiently(), &last_error));
    cut(0);
    ferry_value *item;
    ferry_status status;
    for (int64_t i = 0; (status = ferry_stream_next(stream, &item, NULL, &last_error)) == FERRY_OK;
         i++) {
        assert_value(item, INT(i));
        ferry_value_release(item);
    }
    assert_status(status, FERRY_UNAVAILABLE);
    ferry_stream_destroy(stream);
}

static void test_closing_ends_the_calls_on_every_replica(void **state) {
    ferry_future *futures[] = {send_one("once", 0), send_one("again", 1)};
    assert_int_equal(ferry_client_stop(client, 0), 2);
    assert_fails(futures[0], FERRY_CANCELLED);
    assert_fails(futures[1], FERRY_CANCELLED);
}

static void test_child_connects_to_the_replicas_anew(void **state) {
#ifdef __SANITIZE_THREAD__
    skip(); // It cannot start threads after a fork.
#endif
    ferry_future *future = send_one("again", 1);
    pid_t child = fork_at_rest();
    if (child == 0) {
        bool has_seen[2] = {0};
        ferry_status status = FERRY_OK;
        for (int64_t end_ns = patiently();
             status == FERRY_OK && !(has_seen[0] && has_seen[1]) && ferry_now_ns() < end_ns;) {
            int64_t number;
            status = try_call("who", NULL, &number, NULL);
            has_seen[number] = status == FERRY_OK;
        }
        bool is_parents = ferry_future_result(future, NULL, NULL, NULL) == FERRY_UNAVAILABLE;
        _exit(has_seen[0] && has_seen[1] && is_parents ? 0 : 1);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    eventually(pending(0, "again") + pending(1, "again") == 1);
    echo_batch(take(replicas[pending(1, "again")].again));
    assert_returns(future, FERRY_TUPLE(VECTOR(1)));
}

static void test_services_and_sessions_refuse_replicas(void **state) {
    ferry_model_store *store;
    assert_status(ferry_model_store_connect(client, "weights", &store, &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("one address");
    ferry_session *session;
    assert_status(ferry_session_connect(client->address_text, NULL, NULL, in_a_moment(), &session,
                                        &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("one server");
}

static void test_replica_that_refuses_the_client_fails_no_call_until_all_do(void **state) {
    start(&replicas[0], "secret");
    start(&replicas[1], NULL);
    list_two(0);
    eventually(is_in_state(0, "unreachable"));
    assert_int_equal(call("who", NULL), 1);
    end(&replicas[1]);
    start(&replicas[1], "secret");
    int64_t unused;
    assert_status(try_call("who", NULL, &unused, &last_error), FERRY_UNAUTHENTICATED);
}

static void test_call_is_unavailable_when_no_replica_can_be_reached(void **state) {
    for (int i = 0; i < 2; i++) {
        start(&replicas[i], NULL);
        end(&replicas[i]);
    }
    list_two(MOMENT_NS);
    assert_fails(send_one("once", 1), FERRY_UNAVAILABLE);
    assert_false(last_error.may_have_run);
    assert_mentions(replicas[0].address);
    assert_mentions(replicas[1].address);
}

static void test_folder_is_followed_as_servers_come_and_go(void **state) {
    snprintf(place, sizeof place, "file://%s/", folder);
    create_client(place, 0);
    ferry_future *early = send_one("once", 1);
    start(&replicas[0], NULL);
    ferry_batch *batch = take(replicas[0].once);
    start(&replicas[1], NULL);
    eventually(is_in_state(1, "serving"));
    task stopper = {.run = stop, .number = 0};
    task_start(&stopper);
    eventually(is_in_state(0, NULL));
    assert_int_equal(call("who", NULL), 1);
    echo_batch(batch);
    assert_returns(early, FERRY_TUPLE(VECTOR(1)));
    assert_ok(task_join(&stopper));
}

static int64_t connections(int number) {
    ferry_value *stats = ferry_server_stats(replicas[number].server);
    int64_t count = ferry_int_get(ferry_map_find(stats, "connections"));
    ferry_value_release(stats);
    return count;
}

static void test_server_whose_file_is_removed_is_left_after_its_calls(void **state) {
    snprintf(place, sizeof place, "file://%s/one", folder);
    start(&replicas[0], NULL);
    char address[64];
    snprintf(address, sizeof address, "file://%s", folder);
    create_client(address, 0);
    ferry_future *future = send_one("once", 1);
    ferry_batch *batch = take(replicas[0].once);
    assert_int_equal(unlink(place + strlen("file://")), 0);
    eventually(is_in_state(0, NULL));
    echo_batch(batch);
    assert_returns(future, FERRY_TUPLE(VECTOR(1)));
    eventually(connections(0) == 0);
}

static void test_client_of_one_address_moves_on_while_its_sequence_stays(void **state) {
    snprintf(place, sizeof place, "file://%s/address", folder);
    start(&replicas[0], NULL);
    create_client(place, 0);
    ferry_sequence *sequence;
    assert_ok(ferry_sequence_open(client, &sequence, &last_error));
    assert_int_equal(call("step", sequence), 0);
    ferry_future *old = send_one("once", 1);
    ferry_batch *batch = take(replicas[0].once);
    task stopper = {.run = stop, .number = 0};
    task_start(&stopper);
    snprintf(replicas[2].address, sizeof replicas[2].address, "%s", place);
    eventually(is_in_state(2, "stopping"));
    ferry_future *waiting = send_one("once", 2);
    assert_int_equal(call("step", sequence), 1);
    start(&replicas[1], NULL);
    echo_batch(take(replicas[1].once));
    assert_returns(waiting, FERRY_TUPLE(VECTOR(2)));
    assert_int_equal(call("step", sequence), 2);
    assert_ok(ferry_sequence_reset(sequence, NULL, &last_error));
    assert_int_equal(call("step", sequence), 100);
    echo_batch(batch);
    assert_returns(old, FERRY_TUPLE(VECTOR(1)));
    assert_ok(task_join(&stopper));
    ferry_sequence_destroy(sequence);
}

// The next value that this thread encodes waits until the server in that process has stopped.
static _Thread_local pid_t stops_in_encode;

// NOLINTNEXTLINE(bugprone-reserved-identifier): the linker chooses these names.
__typeof__(ferry_value_encode) __real_ferry_value_encode, __wrap_ferry_value_encode;

void __wrap_ferry_value_encode(const ferry_value *value, uint8_t *bytes, ferry_span *spans) {
    if (stops_in_encode) {
        assert_int_equal(kill(stops_in_encode, SIGCONT), 0);
        assert_int_equal(waitpid(stops_in_encode, NULL, 0), stops_in_encode);
        stops_in_encode = 0;
    }
    __real_ferry_value_encode(value, bytes, spans);
}

// Returns a process whose server stops at SIGCONT.
static pid_t start_in_child(void) {
    pid_t child = fork_at_rest();
    if (child == 0) {
        sigset_t signals;
        sigemptyset(&signals);
        sigaddset(&signals, SIGCONT);
        pthread_sigmask(SIG_BLOCK, &signals, NULL);
        start(&replicas[0], NULL);
        sigtimedwait(&signals, NULL, &(struct timespec){.tv_sec = PATIENCE_NS / FERRY_SECOND});
        ferry_server_stop(replicas[0].server, PATIENCE_NS);
        _exit(0);
    }
    return child;
}

static void test_submit_that_stalls_through_a_stop_goes_to_the_successor(void **state) {
#ifdef __SANITIZE_THREAD__
    skip(); // It cannot start threads after a fork.
#endif
    static const char text[2 * FERRY_MAX_INLINE_BYTES] = "the input";
    snprintf(place, sizeof place, "file://%s/address", folder);
    create_client(place, 0);
    for (size_t size_bytes = 16; size_bytes <= sizeof text; size_bytes += sizeof text - 16) {
        pid_t child = start_in_child();
        assert_int_equal(call("who", NULL), 0);
        stops_in_encode = child;
        ferry_value *args = FERRY_TUPLE(VECTOR(7), ferry_bytes_create(text, size_bytes));
        ferry_future *future =
            submit_request(client, (ferry_request){.method = "once", .args = args});
        assert_int_equal(stops_in_encode, 0);
        start(&replicas[1], NULL);
        echo_batch(take(replicas[1].once));
        assert_returns(future, FERRY_TUPLE(VECTOR(7), ferry_bytes_create(text, size_bytes)));
        end(&replicas[1]);
        *replicas[1].address = '\0';
    }
}

#define two_test(test) cmocka_unit_test_setup_teardown(test, setup_two, teardown)
#define bare_test(test) cmocka_unit_test_setup_teardown(test, setup, teardown)

int main(int argc, char **argv) {
    rig_init(argc, argv);
    no_shared_memory = argc > 1 && strcmp(argv[1], "shm") != 0;
    const struct CMUnitTest tests[] = {
        two_test(test_calls_one_at_a_time_reach_every_replica),
        two_test(test_call_goes_to_the_replica_with_the_least_outstanding),
        two_test(test_replica_that_is_not_ready_gets_calls_only_if_none_is),
        two_test(test_call_that_may_have_run_is_not_sent_again),
        two_test(test_idempotent_calls_go_again_once_and_alone),
        two_test(test_blocking_idempotent_call_goes_again_once),
        two_test(test_call_that_is_sent_again_has_the_input_that_was_submitted),
        two_test(test_error_of_a_handler_is_an_answer),
        two_test(test_calls_that_a_stop_never_ran_go_to_another_replica),
        two_test(test_replica_that_returns_gets_calls_again),
        two_test(test_sequences_spread_and_each_stays),
        two_test(test_stream_ends_with_an_error_when_its_replica_is_lost),
        two_test(test_closing_ends_the_calls_on_every_replica),
        two_test(test_child_connects_to_the_replicas_anew),
        two_test(test_services_and_sessions_refuse_replicas),
        bare_test(test_replica_that_refuses_the_client_fails_no_call_until_all_do),
        bare_test(test_call_is_unavailable_when_no_replica_can_be_reached),
        bare_test(test_folder_is_followed_as_servers_come_and_go),
        bare_test(test_server_whose_file_is_removed_is_left_after_its_calls),
        bare_test(test_client_of_one_address_moves_on_while_its_sequence_stays),
        bare_test(test_submit_that_stalls_through_a_stop_goes_to_the_successor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
