// A parent and its workers. Here a worker is a server of this process whose calls the test answers,
// and removing one stands for its death.
#include "producer.h"
#include "rig.h"

#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    WORKER_COUNT = 3
};

typedef struct worker {
    char name[8];
    ferry_server *server;
    ferry_queue *plain;      // Of "plain".
    ferry_queue *idempotent; // Of "idempotent".
    ferry_call *stream;      // The latest call of "items".
    counter streams;
    counter cancels;
} worker;

static worker workers[WORKER_COUNT];
static ferry_forwarder *forwarder;

static ferry_status tell_name(void *context, const ferry_value *args, const ferry_value *kwargs,
                              ferry_value **out_result, ferry_error *error) {
    *out_result = TEXT(((worker *)context)->name);
    return FERRY_OK;
}

static ferry_status tell_caller(void *context, const ferry_value *args, const ferry_value *kwargs,
                                ferry_value **out_result, ferry_error *error) {
    ferry_context *calls;
    ferry_status status = ferry_batch_context(ferry_handled_batch(), &calls, error);
    if (status == FERRY_OK) {
        *out_result = INT((int64_t)ferry_context_call(calls, 0)->caller);
        ferry_context_release(calls);
    }
    return status;
}

static ferry_status echo_all(void *context, const ferry_value *args, const ferry_value *kwargs,
                             ferry_value **out_result, ferry_error *error) {
    *out_result =
        FERRY_TUPLE(ferry_value_retain(args), ferry_value_retain(kwargs) ?: ferry_none_create());
    return FERRY_OK;
}

// Returns how many steps came before.
static ferry_status count_steps(void *context, const ferry_value *args, const ferry_value *kwargs,
                                ferry_value **out_result, ferry_error *error) {
    int32_t count = *(int32_t *)ferry_tensor_data(ferry_map_find(kwargs, "state"));
    *out_result = FERRY_TUPLE(INT(count), VECTOR(count + 1));
    return FERRY_OK;
}

enum {
    CALLER_COUNT = 3,
    ROUND_COUNT = 150
};

static atomic_int run_counts[CALLER_COUNT * ROUND_COUNT];
static producer_counts producers;

static ferry_status count_run(void *context, const ferry_value *args, const ferry_value *kwargs,
                              ferry_value **out_result, ferry_error *error) {
    run_counts[ferry_int_get(ferry_value_item(args, 0))]++;
    return echo_handler(context, args, kwargs, out_result, error);
}

static void count_cancel(void *context, ferry_call *call) {
    counter_raise(&((worker *)context)->cancels);
}

static void keep_stream(void *context, ferry_call *call) {
    worker *self = context;
    ferry_call_release(self->stream);
    self->stream = ferry_call_retain(call);
    ferry_call_on_cancel(call, count_cancel, self);
    counter_raise(&self->streams);
}

static ferry_value *describe(const worker *self, const char *key) {
    ferry_value *all = ferry_forwarder_workers(forwarder);
    ferry_value *item = ferry_value_retain(ferry_map_find(ferry_map_find(all, self->name), key));
    ferry_value_release(all);
    return item;
}

// Takes over `expected`.
static void await_item(const worker *self, const char *key, ferry_value *expected) {
    int64_t deadline_ns = patiently();
    ferry_value *item = describe(self, key);
    while (!ferry_value_equal(item, expected) && ferry_now_ns() < deadline_ns) {
        usleep(200);
        ferry_value_release(item);
        item = describe(self, key);
    }
    assert_value(item, expected);
    ferry_value_release(item);
}

static void create_worker(size_t index) {
    worker *self = &workers[index];
    *self = (worker){.streams = COUNTER_INIT, .cancels = COUNTER_INIT};
    snprintf(self->name, sizeof self->name, "w%zu", index);
    ferry_value *zero = VECTOR(0);
    ferry_error *error = &last_error;
    assert_ok(ferry_server_create("127.0.0.1:0", &(ferry_server_options){.token = "private"},
                                  &self->server, error));
    assert_ok(ferry_server_accept_forwarder(self->server, error));
    assert_ok(ferry_queue_create(4, &self->plain, error));
    assert_ok(ferry_queue_create(4, &self->idempotent, error));
    assert_ok(ferry_server_bind_queue(self->server, "plain", self->plain, NULL, error));
    assert_ok(ferry_server_bind_queue(self->server, "idempotent", self->idempotent,
                                      &(ferry_method_options){.idempotent = true}, error));
    assert_ok(ferry_server_bind(self->server, "name", tell_name, self, NULL, error));
    assert_ok(ferry_server_bind(self->server, "caller", tell_caller, NULL, NULL, error));
    assert_ok(ferry_server_bind(self->server, "echo", echo_all, NULL,
                                &(ferry_method_options){.keeps_keywords = true}, error));
    assert_ok(ferry_server_bind(
        self->server, "count", count_steps, NULL,
        &(ferry_method_options){.state = &(ferry_state_options){.initial = zero}}, error));
    assert_ok(ferry_server_bind_inline(self->server, "items", keep_stream, self,
                                       &(ferry_method_options){.streams = true}, error));
    assert_ok(ferry_server_bind(self->server, "once", count_run, NULL, NULL, error));
    assert_ok(producer_bind(self->server, "produce", &producers, NULL, error));
    ferry_value_release(zero);
}

static void join_worker(worker *self) {
    assert_ok(ferry_server_start(self->server, &last_error));
    assert_ok(ferry_forwarder_add(forwarder, self->name, ferry_server_address(self->server),
                                  &last_error));
    await_item(self, "state", TEXT("serving"));
}

static void add_worker(size_t index) {
    create_worker(index);
    join_worker(&workers[index]);
}

static void lose(const worker *self) {
    assert_ok(ferry_forwarder_remove(forwarder, self->name, &last_error));
}

static void start_parent(size_t worker_count, int64_t wait_timeout_ns) {
    ferry_server_options options = rig_server_options(NULL);
    ferry_server_destroy(rig.server);
    assert_ok(ferry_server_create(rig.address, &options, &rig.server, &last_error));
    assert_ok(ferry_server_forward(
        rig.server,
        &(ferry_forwarder_options){.token = "private", .wait_timeout_ns = wait_timeout_ns},
        &forwarder, &last_error));
    for (size_t index = 0; index < worker_count; index++) {
        add_worker(index);
    }
    rig_start();
}

static int teardown(void **state) {
    int result = rig_teardown(state);
    for (worker *each = workers; each < workers + WORKER_COUNT; each++) {
        ferry_server_destroy(each->server);
        ferry_call_release(each->stream);
        ferry_queue_release(each->plain);
        ferry_queue_release(each->idempotent);
        *each = (worker){0};
    }
    return result;
}

static ferry_batch *next_batch(ferry_queue *queue) {
    ferry_batch *batch = NULL;
    assert_ok(ferry_queue_get(queue, 0, patiently(), &batch, &last_error));
    return batch;
}

static void echo_first(ferry_batch *batch) {
    ferry_batch_reply(batch, ferry_value_item(ferry_batch_args(batch), 0), NULL);
    ferry_batch_destroy(batch);
}

static int64_t figure(const ferry_value *stats, const char *method, const char *key) {
    const ferry_value *item =
        ferry_map_find(ferry_map_find(ferry_map_find(stats, "methods"), method), key);
    assert_non_null(item);
    return ferry_int_get(item);
}

static void await_figure(const worker *self, const char *method, const char *key, int64_t count) {
    for (int64_t deadline_ns = patiently();; usleep(200)) {
        ferry_value *stats = ferry_server_stats(self->server);
        int64_t found = figure(stats, method, key);
        ferry_value_release(stats);
        if (found == count || ferry_now_ns() > deadline_ns) {
            assert_int_equal(found, count);
            return;
        }
    }
}

static ferry_value *ask(const char *method) {
    ferry_value *result = NULL;
    assert_ok(finish(submit(method, NULL), &result));
    return result;
}

static ferry_future *submit_number(const char *method, int32_t number) {
    return submit(method, FERRY_TUPLE(VECTOR(number)));
}

static void test_arguments_and_keywords_of_any_size_come_back(void **state) {
    start_parent(1, 0);
    for (int64_t size = 1; size <= (int64_t)(4 * MIB); size *= 2048) {
        ferry_value *tensor = ferry_tensor_create(FERRY_DTYPE_UINT8, 1, &size, NULL);
        memset(ferry_tensor_data(tensor), 7, (size_t)size);
        ferry_value *args = FERRY_TUPLE(tensor, TEXT("a"));
        ferry_value *kwargs = FERRY_MAP(TEXT("gain"), INT(2));
        ferry_value *expected = FERRY_TUPLE(ferry_value_retain(args), ferry_value_retain(kwargs));
        assert_returns(
            submit_request(rig.client,
                           (ferry_request){.method = "echo", .args = args, .kwargs = kwargs}),
            expected);
    }
}

static void test_call_goes_to_the_worker_that_has_the_fewest(void **state) {
    start_parent(2, 0);
    ferry_future *held = submit_number("plain", 1);
    ferry_batch *batch = next_batch(workers[0].plain);
    for (int round = 0; round < 3; round++) {
        assert_returns(submit("name", NULL), TEXT("w1"));
    }
    echo_first(batch);
    assert_returns(held, VECTOR(1));
    assert_returns(submit("name", NULL), TEXT("w0"));
    assert_returns(submit("name", NULL), TEXT("w1"));
}

static void test_burst_beyond_the_credit_keeps_its_order(void **state) {
    start_parent(1, 0);
    static ferry_future *futures[3000];
    for (size_t index = 0; index < LENGTH(futures); index++) {
        futures[index] = submit_number("plain", (int32_t)index);
    }
    for (int32_t expected = 0; expected < (int32_t)LENGTH(futures);) {
        ferry_batch *batch = next_batch(workers[0].plain);
        const ferry_value *rows = ferry_value_item(ferry_batch_args(batch), 0);
        for (int64_t row = 0; row < ferry_tensor_shape(rows)[0]; row++) {
            assert_int_equal(((int32_t *)ferry_tensor_data(rows))[row], expected++);
        }
        echo_first(batch);
    }
    for (size_t index = 0; index < LENGTH(futures); index++) {
        assert_returns(futures[index], VECTOR((int32_t)index));
    }
}

static void test_each_client_is_one_caller_on_all_workers(void **state) {
    start_parent(2, 0);
    ferry_value *first = ask("caller");
    assert_returns(submit("caller", NULL), ferry_value_retain(first));
    rig_replace_client((ferry_client_options){0});
    ferry_value *second = ask("caller");
    assert_false(ferry_value_equal(first, second));
    ferry_value_release(first);
    ferry_value_release(second);
}

static void test_errors_keep_their_code_details_and_whether_they_ran(void **state) {
    start_parent(2, 0);
    ferry_future *future = submit_number("idempotent", 1);
    ferry_batch *batch = next_batch(workers[0].idempotent);
    ferry_error cause;
    ferry_fail(&cause, FERRY_UNAVAILABLE, "the database is away");
    ferry_batch_fail(batch, &cause, NULL, NULL);
    ferry_batch_destroy(batch);
    assert_fails(future, FERRY_UNAVAILABLE);
    assert_mentions("the database is away");
    assert_true(last_error.may_have_run);

    future = submit_number("plain", 1);
    batch = next_batch(workers[1].plain);
    ferry_value *details = INT(5);
    ferry_batch_fail(batch, &cause, details, NULL);
    ferry_batch_destroy(batch);
    ferry_value *got = NULL;
    assert_ok(ferry_future_wait(future, patiently(), &last_error));
    assert_status(ferry_future_result(future, NULL, &got, &last_error), FERRY_UNAVAILABLE);
    assert_value(got, details);
    ferry_value_release(got);
    ferry_future_release(future);

    assert_fails(submit("count", NULL), FERRY_FAILED_PRECONDITION);
    assert_false(last_error.may_have_run);
    assert_fails(submit("nane", NULL), FERRY_NOT_FOUND);
    assert_mentions("\"name\"");
    assert_fails(submit("ferry.recall", NULL), FERRY_NOT_FOUND);
}

static void test_deadline_and_cancel_reach_the_worker(void **state) {
    start_parent(1, 0);
    int64_t deadline_ns = ferry_deadline_after(1000 * FERRY_SECOND);
    ferry_future *future =
        submit_request(rig.client, (ferry_request){.method = "items", .deadline_ns = deadline_ns});
    assert_true(counter_await(&workers[0].streams, 1));
    int64_t later_ns = ferry_call_deadline_ns(workers[0].stream) - deadline_ns;
    assert_true(later_ns >= 0 && later_ns < PATIENCE_NS);
    assert_true(ferry_future_cancel(future));
    assert_true(counter_await(&workers[0].cancels, 1));
    ferry_future_release(future);
    await_item(&workers[0], "calls", INT(0));
}

static void test_lost_call_that_is_not_idempotent_never_runs_again(void **state) {
    start_parent(3, 0);
    ferry_future *future = submit_number("plain", 1);
    ferry_batch *batch = next_batch(workers[0].plain);
    lose(&workers[0]);
    assert_fails(future, FERRY_UNAVAILABLE);
    assert_mentions("worker w0 was lost");
    assert_true(last_error.may_have_run);
    await_figure(&workers[1], "plain", "calls", 0);
    await_figure(&workers[2], "plain", "calls", 0);
    ferry_batch_destroy(batch);
}

static void test_call_that_kills_workers_leaves_one_and_spares_its_batch_mates(void **state) {
    start_parent(1, 0);
    ferry_future *poison = submit_number("idempotent", 13);
    ferry_future *innocent = submit_number("idempotent", 1);
    await_figure(&workers[0], "idempotent", "pending", 2);
    add_worker(1);
    lose(&workers[0]);
    // The only worker that is left goes on serving, and is not put at risk.
    assert_returns(submit("name", NULL), TEXT("w1"));
    await_figure(&workers[1], "idempotent", "calls", 0);

    add_worker(2);
    ferry_batch *batch = next_batch(workers[2].idempotent);
    assert_value(ferry_batch_args(batch), FERRY_TUPLE(TENSOR(SHAPE(1, 1), 13)));
    assert_returns(submit("name", NULL), TEXT("w1"));
    assert_returns(submit("name", NULL), TEXT("w1"));
    lose(&workers[2]);
    ferry_batch_destroy(batch);
    assert_fails(poison, FERRY_UNAVAILABLE);
    assert_mentions("may be the cause");
    assert_true(last_error.may_have_run);
    await_figure(&workers[1], "idempotent", "calls", 0);

    assert_ok(
        ferry_forwarder_add(forwarder, "w0", ferry_server_address(workers[0].server), &last_error));
    await_figure(&workers[0], "idempotent", "calls", 3);
    echo_first(next_batch(workers[0].idempotent));
    assert_returns(innocent, VECTOR(1));
}

static void test_idempotent_call_survives_the_only_worker(void **state) {
    start_parent(1, 0);
    ferry_future *future = submit_number("idempotent", 1);
    await_figure(&workers[0], "idempotent", "pending", 1);
    lose(&workers[0]);
    add_worker(1);
    echo_first(next_batch(workers[1].idempotent));
    assert_returns(future, VECTOR(1));
}

static void test_parent_without_workers_is_not_ready_and_its_calls_wait(void **state) {
    start_parent(1, 0);
    assert_true(ferry_server_is_ready(rig.server));
    ferry_server_stop(workers[0].server, 0);
    await_item(&workers[0], "state", TEXT("lost"));
    assert_false(ferry_server_is_ready(rig.server));
    ferry_future *future = submit("name", NULL);
    ferry_value *stats = ask(FERRY_METHOD_STATS);
    assert_int_equal(figure(stats, "name", "pending"), 1);
    assert_value(ferry_map_find(stats, "workers"), FERRY_MAP(TEXT("w0"), ferry_none_create()));
    ferry_value_release(stats);
    add_worker(1);
    assert_true(ferry_server_is_ready(rig.server));
    assert_returns(future, TEXT("w1"));
}

static void test_wait_for_a_worker_has_an_end(void **state) {
    start_parent(1, FERRY_MILLISECOND);
    lose(&workers[0]);
    assert_fails(submit("name", NULL), FERRY_UNAVAILABLE);
    assert_mentions("no worker");
    assert_false(last_error.may_have_run);
}

static void test_worker_that_is_not_ready_gets_calls_only_if_none_is(void **state) {
    start_parent(2, 0);
    ferry_server_set_ready(workers[0].server, false);
    await_item(&workers[0], "state", TEXT("not_ready"));
    assert_true(ferry_server_is_ready(rig.server));
    assert_returns(submit("name", NULL), TEXT("w1"));
    assert_returns(submit("name", NULL), TEXT("w1"));
    lose(&workers[1]);
    assert_false(ferry_server_is_ready(rig.server));
    assert_returns(submit("name", NULL), TEXT("w0"));
}

static void test_draining_finishes_what_has_started_and_moves_the_rest(void **state) {
    start_parent(1, 0);
    ferry_future *started = submit_number("plain", 1);
    ferry_batch *batch = next_batch(workers[0].plain);
    ferry_future *waiting = submit_number("plain", 2);
    await_figure(&workers[0], "plain", "pending", 1);
    add_worker(1);
    assert_ok(ferry_forwarder_drain(forwarder, "w0", &last_error));
    echo_first(next_batch(workers[1].plain));
    assert_returns(waiting, VECTOR(2));
    await_item(&workers[0], "state", TEXT("draining"));
    echo_first(batch);
    assert_returns(started, VECTOR(1));
    await_item(&workers[0], "state", TEXT("drained"));
    lose(&workers[0]);

    // The totals keep what it did, and count a call that moved once.
    ferry_value *stats = ask(FERRY_METHOD_STATS);
    assert_int_equal(figure(stats, "plain", "calls"), 2);
    assert_int_equal(figure(stats, "plain", "errors"), 0);
    assert_int_equal(figure(stats, "plain", "rows"), 2);
    const ferry_value *parts = ferry_map_find(stats, "workers");
    assert_int_equal(ferry_value_count(parts), 1);
    assert_int_equal(figure(ferry_map_find(parts, "w1"), "plain", "rows"), 1);
    ferry_value_release(stats);
}

static void test_methods_are_those_of_the_newest_worker(void **state) {
    start_parent(1, 0);
    create_worker(1);
    assert_ok(ferry_server_bind(workers[1].server, "new", tell_name, &workers[1],
                                &(ferry_method_options){.doc = "Is new."}, &last_error));
    join_worker(&workers[1]);
    ferry_client *direct;
    assert_ok(ferry_client_create(ferry_server_address(workers[1].server),
                                  &(ferry_client_options){.token = "private"}, &direct,
                                  &last_error));
    assert_returns(submit_request(direct, (ferry_request){.method = FERRY_METHOD_METHODS}),
                   ask(FERRY_METHOD_METHODS));
    ferry_client_destroy(direct);
    assert_returns(submit("new", NULL), TEXT("w1"));
    assert_returns(submit("new", NULL), TEXT("w1"));
    lose(&workers[1]);
    assert_fails(submit("new", NULL), FERRY_NOT_FOUND);
    assert_returns(submit("name", NULL), TEXT("w0"));
}

static ferry_future *step(ferry_sequence *sequence) {
    return submit_request(rig.client, (ferry_request){.method = "count", .sequence = sequence});
}

static void test_sequence_stays_with_its_worker_and_finds_out_when_that_is_lost(void **state) {
    start_parent(2, 0);
    ferry_sequence *sequences[2];
    for (size_t index = 0; index < 2; index++) {
        assert_ok(ferry_sequence_open(rig.client, &sequences[index], &last_error));
        ferry_future *futures[] = {step(sequences[index]), step(sequences[index])};
        assert_returns(futures[0], INT(0));
        assert_returns(futures[1], INT(1));
        await_figure(&workers[index], "count", "sequences", 1);
    }
    lose(&workers[0]);
    assert_fails(step(sequences[0]), FERRY_FAILED_PRECONDITION);
    assert_fails(step(sequences[0]), FERRY_FAILED_PRECONDITION);
    assert_ok(ferry_sequence_reset(sequences[0], NULL, &last_error));
    assert_returns(step(sequences[0]), INT(0));
    assert_returns(step(sequences[1]), INT(2));
    ferry_sequence_destroy(sequences[0]);
    await_figure(&workers[1], "count", "sequences", 1);
    ferry_client_close(rig.client);
    await_figure(&workers[1], "count", "sequences", 0);
    ferry_sequence_destroy(sequences[1]);
}

static void test_sequence_leaves_a_draining_worker_when_it_starts_over(void **state) {
    start_parent(1, 0);
    ferry_sequence *sequence;
    assert_ok(ferry_sequence_open(rig.client, &sequence, &last_error));
    assert_returns(step(sequence), INT(0));
    add_worker(1);
    assert_ok(ferry_forwarder_drain(forwarder, "w0", &last_error));
    assert_returns(step(sequence), INT(1));
    await_item(&workers[0], "state", TEXT("draining"));
    assert_ok(ferry_sequence_reset(sequence, NULL, &last_error));
    assert_returns(step(sequence), INT(0));
    await_item(&workers[0], "state", TEXT("drained"));
    await_figure(&workers[0], "count", "sequences", 0);
    await_figure(&workers[1], "count", "sequences", 1);
    ferry_sequence_destroy(sequence);
}

static ferry_stream *open_stream(void) {
    ferry_stream *stream;
    int64_t count = counter_get(&workers[0].streams);
    assert_ok(
        ferry_client_stream(rig.client, &(ferry_request){.method = "items"}, &stream, &last_error));
    assert_true(counter_await(&workers[0].streams, count + 1));
    return stream;
}

static void send_while_there_is_room(int64_t *count, int64_t limit) {
    while (*count < limit && ferry_call_room(workers[0].stream) > 0) {
        ferry_value *item = INT((*count)++);
        assert_ok(ferry_call_send(workers[0].stream, item, &last_error));
        ferry_value_release(item);
    }
}

static void assert_next_item(ferry_stream *stream, int64_t number) {
    ferry_value *item = NULL;
    assert_ok(ferry_stream_next(stream, &item, NULL, &last_error));
    assert_value(item, INT(number));
    ferry_value_release(item);
}

static void test_reader_that_is_behind_pauses_its_stream_in_the_worker(void **state) {
    start_parent(1, 0);
    ferry_stream *stream = open_stream();
    int64_t sent = 0;
    for (int round = 0; round < 20; round++) {
        send_while_there_is_room(&sent, 2000);
        assert_returns(submit("name", NULL), TEXT("w0"));
    }
    assert_in_range(sent, 16, 200);
    for (int64_t taken = 0; taken < 2000;) {
        send_while_there_is_room(&sent, 2000);
        if (taken < sent) {
            assert_next_item(stream, taken++);
        }
    }
    ferry_call_end(workers[0].stream);
    ferry_value *item = NULL;
    assert_ok(ferry_stream_next(stream, &item, NULL, &last_error));
    assert_null(item);
    ferry_stream_destroy(stream);
}

static void test_stream_ends_on_both_sides_and_never_looks_whole_when_cut(void **state) {
    start_parent(1, 0);
    ferry_stream_destroy(open_stream());
    assert_true(counter_await(&workers[0].cancels, 1));

    ferry_future *plain = submit("items", NULL);
    assert_true(counter_await(&workers[0].streams, 2));
    send_while_there_is_room(&(int64_t){0}, 2);
    ferry_call_end(workers[0].stream);
    assert_returns(plain, FERRY_LIST(INT(0), INT(1)));

    ferry_stream *stream = open_stream();
    send_while_there_is_room(&(int64_t){0}, 1);
    assert_next_item(stream, 0);
    lose(&workers[0]);
    ferry_value *item = NULL;
    assert_status(ferry_stream_next(stream, &item, NULL, &last_error), FERRY_UNAVAILABLE);
    assert_true(last_error.may_have_run);
    ferry_stream_destroy(stream);
}

static atomic_int busy_count;

// A step is the one after the last, or fails.
static bool take_step(ferry_client *client, ferry_sequence *sequence, int64_t *count) {
    ferry_value *result = NULL;
    ferry_request request = {.method = "count", .sequence = sequence};
    if (ferry_client_call(client, &request, &result, NULL, NULL) != FERRY_OK) {
        *count = 0;
        return ferry_sequence_reset(sequence, NULL, NULL) == FERRY_OK;
    }
    bool is_next = ferry_int_get(result) == (*count)++;
    ferry_value_release(result);
    return is_next;
}

// Reads up to `wanted` of 40 items. They are in order, and an end means all of them.
static bool read_items(ferry_client *client, int64_t wanted) {
    ferry_value *args = producer_args(40, 0, false);
    ferry_stream *stream = NULL;
    ferry_request request = {.method = "produce", .args = args};
    bool is_right = ferry_client_stream(client, &request, &stream, NULL) == FERRY_OK;
    ferry_value_release(args);
    for (int64_t index = 0; is_right && index < wanted; index++) {
        ferry_value *item = NULL;
        ferry_status status = ferry_stream_next(stream, &item, NULL, NULL);
        if (!item) {
            is_right = status == FERRY_OK ? index == 40 : status == FERRY_UNAVAILABLE;
            break;
        }
        is_right = ferry_int_get(item) == index;
        ferry_value_release(item);
    }
    ferry_stream_destroy(stream);
    return is_right;
}

static bool call_once(ferry_client *client, int id) {
    ferry_error error;
    ferry_status status = try_echo(client, "once", FERRY_TUPLE(INT(id)), &error);
    return status == FERRY_OK ? run_counts[id] == 1
                              : status == FERRY_UNAVAILABLE && error.may_have_run;
}

static ferry_status call_in_every_way(task *self, ferry_error *error) {
    ferry_client *client = self->context;
    ferry_sequence *sequence = NULL;
    ferry_status status = ferry_sequence_open(client, &sequence, error);
    int64_t count = 0;
    for (int round = 0; round < ROUND_COUNT && status == FERRY_OK; round++) {
        ferry_future *future = NULL;
        const char *left = round % 2 ? "idempotent" : FERRY_METHOD_STATS;
        status = ferry_client_submit(client, &(ferry_request){.method = left}, &future, error);
        if (!call_once(client, self->number * ROUND_COUNT + round) ||
            !take_step(client, sequence, &count) || !read_items(client, round % 50)) {
            status = ferry_fail(error, FERRY_INTERNAL, "round %d went wrong", round);
        }
        if (future) {
            ferry_future_cancel(future);
        }
        ferry_future_release(future);
    }
    ferry_client_close(client);
    ferry_sequence_destroy(sequence);
    busy_count--;
    return status;
}

static void test_nothing_runs_twice_or_is_skipped_while_workers_come_and_go(void **state) {
    start_parent(WORKER_COUNT, 0);
    task callers[CALLER_COUNT];
    busy_count = CALLER_COUNT;
    for (int index = 0; index < CALLER_COUNT; index++) {
        callers[index] = (task){.run = call_in_every_way,
                                .context = rig_client_create((ferry_client_options){0}),
                                .number = index};
        task_start(&callers[index]);
    }
    for (size_t turn = 0; busy_count > 0; turn++) {
        const worker *each = &workers[turn % WORKER_COUNT];
        if (turn % 2) {
            assert_ok(ferry_forwarder_drain(forwarder, each->name, &last_error));
            usleep(300);
        }
        lose(each);
        assert_ok(ferry_forwarder_add(forwarder, each->name, ferry_server_address(each->server),
                                      &last_error));
        await_item(each, "state", TEXT("serving"));
    }
    for (int index = 0; index < CALLER_COUNT; index++) {
        assert_ok(task_join(&callers[index]));
        ferry_client_destroy(callers[index].context);
    }
    for (size_t index = 0; index < WORKER_COUNT; index++) {
        await_item(&workers[index], "calls", INT(0));
        await_figure(&workers[index], "count", "sequences", 0);
        await_figure(&workers[index], "produce", "streams", 0);
    }
    for (size_t id = 0; id < LENGTH(run_counts); id++) {
        assert_in_range(run_counts[id], 0, 1);
    }
}

static void test_forked_child_leaves_the_parents_calls_alone(void **state) {
    start_parent(1, 0);
    ferry_future *future = submit_number("plain", 1);
    ferry_batch *batch = next_batch(workers[0].plain);
    ferry_stream *stream = open_stream();
    pid_t child = fork_at_rest();
    if (child == 0) {
        ferry_server_destroy(rig.server);
        _exit(0);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    echo_first(batch);
    assert_returns(future, VECTOR(1));
    send_while_there_is_room(&(int64_t){0}, 1);
    assert_next_item(stream, 0);
    ferry_stream_destroy(stream);
}

static void test_bad_workers_and_parents_are_refused(void **state) {
    start_parent(1, 0);
    ferry_forwarder *other;
    assert_status(ferry_server_forward(workers[0].server, NULL, &other, &last_error),
                  FERRY_FAILED_PRECONDITION);
    assert_status(ferry_server_forward(rig.server, NULL, &other, &last_error),
                  FERRY_FAILED_PRECONDITION);
    assert_status(ferry_server_accept_forwarder(rig.server, &last_error),
                  FERRY_FAILED_PRECONDITION);
    assert_status(
        ferry_forwarder_add(forwarder, "w0", ferry_server_address(workers[0].server), &last_error),
        FERRY_ALREADY_EXISTS);
    assert_status(ferry_forwarder_drain(forwarder, "w9", &last_error), FERRY_NOT_FOUND);

    workers[1] = (worker){.name = "w1"};
    assert_ok(ferry_server_create("127.0.0.1:0", &(ferry_server_options){.token = "private"},
                                  &workers[1].server, &last_error));
    assert_ok(ferry_server_start(workers[1].server, &last_error));
    assert_ok(
        ferry_forwarder_add(forwarder, "w1", ferry_server_address(workers[1].server), &last_error));
    await_item(&workers[1], "state", TEXT("lost"));
    assert_returns(submit("name", NULL), TEXT("w0"));

    ferry_client *direct;
    assert_ok(ferry_client_create(ferry_server_address(workers[0].server),
                                  &(ferry_client_options){.token = "private"}, &direct,
                                  &last_error));
    ferry_value *args = FERRY_TUPLE(ferry_bytes_create("short", 5), INT(1), INT(2));
    assert_fails(submit_request(direct, (ferry_request){.method = "ferry.call", .args = args}),
                 FERRY_INVALID_ARGUMENT);
    assert_false(last_error.may_have_run);
    ferry_client_destroy(direct);
}

#define forward_test(test) cmocka_unit_test_setup_teardown(test, rig_setup, teardown)

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        forward_test(test_arguments_and_keywords_of_any_size_come_back),
        forward_test(test_call_goes_to_the_worker_that_has_the_fewest),
        forward_test(test_burst_beyond_the_credit_keeps_its_order),
        forward_test(test_each_client_is_one_caller_on_all_workers),
        forward_test(test_errors_keep_their_code_details_and_whether_they_ran),
        forward_test(test_deadline_and_cancel_reach_the_worker),
        forward_test(test_lost_call_that_is_not_idempotent_never_runs_again),
        forward_test(test_call_that_kills_workers_leaves_one_and_spares_its_batch_mates),
        forward_test(test_idempotent_call_survives_the_only_worker),
        forward_test(test_parent_without_workers_is_not_ready_and_its_calls_wait),
        forward_test(test_wait_for_a_worker_has_an_end),
        forward_test(test_worker_that_is_not_ready_gets_calls_only_if_none_is),
        forward_test(test_draining_finishes_what_has_started_and_moves_the_rest),
        forward_test(test_methods_are_those_of_the_newest_worker),
        forward_test(test_sequence_stays_with_its_worker_and_finds_out_when_that_is_lost),
        forward_test(test_sequence_leaves_a_draining_worker_when_it_starts_over),
        forward_test(test_reader_that_is_behind_pauses_its_stream_in_the_worker),
        forward_test(test_stream_ends_on_both_sides_and_never_looks_whole_when_cut),
        forward_test(test_nothing_runs_twice_or_is_skipped_while_workers_come_and_go),
        forward_test(test_forked_child_leaves_the_parents_calls_alone),
        forward_test(test_bad_workers_and_parents_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
