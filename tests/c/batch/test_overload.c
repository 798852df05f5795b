// Turns and shedding. The calls are made up, with times that are hours apart, or the clock is.
#include "random.h"
#include "support.h"

#include "batch/entry.h"
#include "batch/queue.h"
#include "value/collate/plan.h"

#define MS FERRY_MILLISECOND
#define HOUR (3600 * FERRY_SECOND)

enum {
    PEERS = 4,
    CALLS = 512,
};

typedef struct fake_call {
    ferry_call call;
    ferry_error error;
} fake_call;

static struct {
    ferry_queue *queue;
    ferry_plan *plan;
    ferry_collate collate;
    ferry_method_stats stats;
    ferry_peer peers[PEERS];
    fake_call calls[CALLS];
    size_t count;
} world;

// The linker sends the library's calls here, so that the clock has room for hours in the past.
// NOLINTBEGIN(bugprone-reserved-identifier)
int __real_clock_gettime(clockid_t clock, struct timespec *out);

int __wrap_clock_gettime(clockid_t clock, struct timespec *out) {
    int result = __real_clock_gettime(clock, out);
    out->tv_sec += 100 * (HOUR / FERRY_SECOND);
    return result;
}
// NOLINTEND(bugprone-reserved-identifier)

static ferry_status reply(ferry_call *call, const ferry_value *result, ferry_error *error) {
    return FERRY_OK;
}

static void fail_call(ferry_call *call, const ferry_error *cause, const ferry_value *details) {
    FERRY_OWNER(call, fake_call, call)->error = *cause;
}

static void ignore(ferry_call *call) {
}

static const ferry_call_ops frontend = {
    .reply = reply, .fail = fail_call, .release_credit = ignore, .destroy = ignore};

static int set_up(void **state) {
    memset(&world, 0, sizeof world);
    world.stats.split.method = "f";
    return ferry_queue_create(1, &world.queue, &last_error);
}

static int tear_down(void **state) {
    ferry_queue_close(world.queue);
    assert_int_equal(world.queue->turns.entry_count, 0);
    assert_null(world.queue->turns.ring.first);
    ferry_queue_release(world.queue);
    ferry_plan_destroy(world.plan);
    return 0;
}

// A call of the client "a" to "d", with a vector of that length. It has no timer.
static fake_call *put_at(char client, int64_t length, int64_t waited_ns, int64_t left_ns) {
    static const int32_t zeros[64];
    assert_in_range(world.count, 0, CALLS - 1);
    fake_call *self = &world.calls[world.count++];
    int64_t now_ns = ferry_now_ns();
    self->call =
        (ferry_call){.frontend = &frontend,
                     .peer = &world.peers[client - 'a'],
                     .stats = &world.stats,
                     .args = FERRY_TUPLE(ferry_tensor_create(FERRY_DTYPE_INT32, 1, &length, zeros)),
                     .arrived_ns = now_ns - waited_ns,
                     .deadline_ns = FERRY_FOREVER};
    ferry_lock();
    ferry_call_open(&self->call);
    self->call.deadline_ns = ferry_time_add(now_ns, left_ns);
    ferry_queue_put(world.queue, &self->call, world.collate, world.plan, false);
    ferry_call_release(&self->call);
    ferry_unlock();
    return self;
}

static void put(const char *clients, int64_t length) {
    for (; *clients; clients++) {
        put_at(*clients, length, 0, FERRY_FOREVER);
    }
}

// The clients of the next batch's calls. Each client's calls of one length are in their order.
static const char *take(int64_t max_wait_ns) {
    static char clients[CALLS];
    ferry_batch *batch = NULL;
    assert_ok(ferry_queue_get(world.queue, max_wait_ns, patiently(), &batch, &last_error));
    for (size_t index = 0; index < batch->part_count; index++) {
        const ferry_entry *entry = batch->parts[index].entry;
        const ferry_call *call = entry->call;
        clients[index] = (char)('a' + (call->peer - world.peers));
        for (const fake_call *older = world.calls; &older->call != call; older++) {
            assert_true(older->call.is_complete || older->call.has_started ||
                        older->call.peer != call->peer ||
                        !ferry_value_equal(older->call.args, call->args));
        }
    }
    clients[batch->part_count] = '\0';
    ferry_batch_destroy(batch);
    return clients;
}

// `expected` has a word for each batch.
static void assert_batches(int64_t max_wait_ns, const char *expected) {
    char found[CALLS] = "";
    while (strlen(found) < strlen(expected)) {
        size_t size = strlen(found);
        snprintf(found + size, sizeof found - size, "%s%.64s", size ? " " : "", take(max_wait_ns));
    }
    assert_string_equal(found, expected);
}

static void set_batch_size(size_t size) {
    assert_ok(ferry_queue_set_batch_size(world.queue, size, &last_error));
}

static void test_clients_take_turns(void **state) {
    put("aaaaabbbc", 1);
    assert_batches(0, "a b c a b a b a a");
}

static void test_single_calls_keep_their_order_of_arrival(void **state) {
    put("cadb", 1);
    assert_batches(0, "c a");
    put("ac", 1);
    assert_batches(0, "d b a c");
}

static void test_a_newcomer_waits_for_no_further_batch_of_a_greedy_client(void **state) {
    put("aaaa", 1);
    assert_batches(0, "a");
    put("b", 1);
    assert_batches(0, "b a");
}

static void test_newcomers_do_not_starve_a_greedy_client(void **state) {
    put("aaaabc", 1);
    assert_batches(0, "a b");
    put("b", 1);
    assert_batches(0, "c");
    put("c", 1);
    assert_batches(0, "a");
}

static void test_a_batch_is_filled_in_turns(void **state) {
    set_batch_size(4);
    put("aaaaaaaabbbc", 1);
    assert_batches(0, "abca baba aaaa");
}

static void test_turns_hold_across_shapes(void **state) {
    set_batch_size(2);
    for (int64_t length = 1; length < 5; length++) {
        put("aa", length);
    }
    put("bbb", 9);
    assert_batches(0, "aa bb aa b aa aa");
}

static void test_a_split_call_lets_others_between_its_parts(void **state) {
    world.collate = FERRY_COLLATE_CONCAT;
    set_batch_size(4);
    put("a", 14);
    put("b", 1);
    ferry_batch *first = NULL;
    assert_ok(ferry_queue_get(world.queue, 0, patiently(), &first, &last_error));
    assert_batches(0, "ba");
    ferry_batch_destroy(first);
}

static void test_a_call_that_never_fills_a_batch_keeps_no_later_one_waiting(void **state) {
    set_batch_size(2);
    put("b", 7);
    put("aabaaaaaa", 1);
    assert_batches(FERRY_FOREVER, "aa ba aa");
}

static void test_a_congested_client_has_no_turn(void **state) {
    set_batch_size(2);
    put("aaaaaabb", 1);
    world.peers[1].is_congested = true;
    assert_batches(0, "aa aa");
    ferry_lock();
    ferry_peer_set_congested(&world.peers[1], false);
    ferry_unlock();
    assert_batches(0, "ba ba");
}

static void test_padded_calls_take_turns_from_beyond_the_window(void **state) {
    ferry_value *zero = INT(0);
    ferry_value *returns = ferry_spec_create(FERRY_DTYPE_INT64, 0, NULL);
    ferry_method_options options = {
        .batch_size = 4, .collating = &(ferry_collate_options){.pad = zero}, .returns = returns};
    assert_ok(ferry_plan_create(&options, &world.plan, &last_error));
    ferry_value_release(zero);
    ferry_value_release(returns);
    set_batch_size(4);
    for (int index = 0; index < 200; index++) {
        put("a", 3);
    }
    put("b", 60);
    put("c", 3);
    assert_batches(0, "acaa b aaaa");
}

static void test_random_traffic_is_all_served_in_each_clients_order(void **state) {
    uint64_t seed = 19;
    set_batch_size(3);
    ferry_error cause = {.code = FERRY_CANCELLED};
    while (world.count < CALLS || world.stats.pending > 0) {
        size_t action = random_below(&seed, 8);
        if (action < 6 && world.count < CALLS) {
            put_at((char)('a' + random_below(&seed, PEERS) * (action % 2)), 1 + (action > 3), 0,
                   FERRY_FOREVER);
        } else if (action == 6 && world.count > 0) {
            ferry_lock();
            ferry_call_cancel(&world.calls[random_below(&seed, world.count)].call, &cause);
            ferry_unlock();
        } else if (world.stats.pending > 0) {
            take(0);
        }
        assert_int_equal(world.queue->turns.entry_count, world.stats.pending);
    }
}

// Has a call with 8 hours wait them out, and gives the queue batches of an hour to go by.
static void overload_queue(void) {
    ferry_error cause = {.code = FERRY_DEADLINE_EXCEEDED};
    fake_call *missed = put_at('d', 1, 8 * HOUR, 0);
    ferry_lock();
    ferry_call_cancel(&missed->call, &cause);
    for (int index = 0; index < FERRY_OVERLOAD_SAMPLES; index++) {
        ferry_overload_note_batch(&world.queue->overload, HOUR, 1, ferry_now_ns());
    }
    ferry_unlock();
}

static bool was_shed(const fake_call *self) {
    return self->error.code == FERRY_DEADLINE_EXCEEDED && !self->call.has_started &&
           strstr(self->error.message, "\"f\" is overloaded");
}

static void test_a_queue_sheds_late_calls_and_runs_the_rest(void **state) {
    fake_call *late = put_at('a', 1, 7 * HOUR, HOUR);
    fake_call *endless = put_at('a', 1, 70 * HOUR, FERRY_FOREVER);
    fake_call *patient = put_at('a', 1, 70 * HOUR, HOUR / 2);
    fake_call *late_behind = put_at('b', 1, 7 * HOUR, HOUR);
    fake_call *fresh = put_at('b', 1, HOUR, 7 * HOUR);
    overload_queue();
    assert_batches(0, "a b a");
    assert_true(was_shed(late) && was_shed(late_behind));
    assert_true(endless->call.has_started && patient->call.has_started && fresh->call.has_started);
    assert_int_equal(world.stats.shed, 2);
}

static void test_a_queue_sheds_at_once_what_is_too_far_back_in_its_own_lane(void **state) {
    overload_queue();
    put("aaaaaaaaaa", 1);
    assert_true(was_shed(put_at('a', 1, 0, 8 * HOUR)));
    assert_false(put_at('a', 1, 0, FERRY_FOREVER)->call.is_complete);
    assert_false(put_at('b', 1, 0, 8 * HOUR)->call.is_complete);
}

static void test_a_short_lane_is_ahead_only_with_the_calls_that_it_has(void **state) {
    overload_queue();
    put("aaaaaaaaaaaaaaaaaaaabbcd", 1);
    assert_int_equal(ferry_turns_count_ahead(&world.queue->turns, &world.peers[1]), 3 + 2 + 1 + 1);
    assert_false(put_at('b', 1, 0, 17 * HOUR / 2)->call.is_complete);
}

static void test_a_cancel_or_a_wait_for_a_full_batch_is_no_overload(void **state) {
    ferry_error cause = {.code = FERRY_CANCELLED};
    fake_call *cancelled = put_at('a', 1, HOUR, HOUR);
    fake_call *expired = put_at('a', 1, HOUR, 0);
    ferry_lock();
    ferry_call_cancel(&cancelled->call, &cause);
    set_batch_size(4);
    ferry_call_cancel(&expired->call, &cause);
    ferry_unlock();
    assert_int_equal(world.queue->overload.until_ns, 0);
}

// A method with one thread and no batches, under open-loop load, on a clock of its own.

typedef struct scenario {
    double load; // As a share of the capacity.
    int64_t handler_ns;
    int64_t timeout_ns;
    int64_t stall_ns; // What the hundredth run takes on top.
} scenario;

typedef struct outcome {
    size_t sent;
    size_t in_time;
    size_t shed;
    int64_t shed_waited_ns; // In all.
    int64_t last_loss_ns;
} outcome;

enum {
    RUNS = 2000 // How many the method has time for.
};

static outcome simulate(scenario given) {
    static ferry_call_times calls[16 * RUNS];
    ferry_overload policy = {0};
    outcome result = {0};
    uint64_t seed = 7;
    size_t first = 0;
    size_t end = 0;
    size_t runs = 0;
    int64_t arrival_ns = 0;
    int64_t started_ns = 0;
    int64_t done_ns = FERRY_FOREVER;
    for (int64_t now_ns = 0; now_ns < RUNS * given.handler_ns;
         now_ns = FERRY_MIN(arrival_ns, done_ns)) {
        for (; first < end && calls[first].deadline_ns <= now_ns; first++) {
            ferry_overload_note_end(&policy, calls[first], now_ns);
            result.last_loss_ns = now_ns;
        }
        if (now_ns == done_ns) {
            ferry_overload_note_batch(&policy, now_ns - started_ns, 1, now_ns);
            done_ns = FERRY_FOREVER;
        } else {
            result.sent++;
            calls[end] = (ferry_call_times){now_ns, ferry_time_add(now_ns, given.timeout_ns)};
            bool sheds = ferry_overload_sheds_new(&policy, calls[end], end - first, now_ns);
            result.shed += sheds;
            result.last_loss_ns = sheds ? now_ns : result.last_loss_ns;
            end += !sheds;
            double gap_ns = (double)given.handler_ns / given.load;
            arrival_ns += (int64_t)(gap_ns * (double)random_below(&seed, 2001) / 1000);
        }
        for (; done_ns == FERRY_FOREVER && first < end; first++) {
            if (ferry_overload_sheds_next(&policy, calls[first], end - first > 1, now_ns)) {
                result.shed++;
                result.shed_waited_ns += now_ns - calls[first].arrived_ns;
                result.last_loss_ns = now_ns;
                continue;
            }
            started_ns = now_ns;
            done_ns = now_ns + given.handler_ns * (int64_t)(85 + random_below(&seed, 31)) / 100 +
                      (++runs == 100 ? given.stall_ns : 0);
            result.in_time += done_ns + MS <= calls[first].deadline_ns; // The reply takes time too.
        }
    }
    return result;
}

static void test_an_overloaded_method_answers_nearly_its_capacity_in_time(void **state) {
    static const int64_t handlers_ns[] = {2 * MS, 10 * MS, 50 * MS, 100 * MS};
    for (size_t index = 0; index < LENGTH(handlers_ns); index++) {
        assert_in_range(simulate((scenario){1.5, handlers_ns[index], 250 * MS, 0}).in_time,
                        RUNS * 9 / 10, RUNS * 21 / 20);
        assert_in_range(simulate((scenario){10, handlers_ns[index], 250 * MS, 0}).in_time,
                        RUNS * 9 / 10, RUNS * 21 / 20);
    }
}

static void test_most_callers_hear_early_under_heavy_overload(void **state) {
    outcome result = simulate((scenario){10, 10 * MS, 250 * MS, 0});
    assert_in_range(result.shed, result.sent * 85 / 100, result.sent);
    assert_in_range(result.shed_waited_ns / (int64_t)result.shed, 0, 25 * MS);
}

static void test_nothing_is_shed_below_capacity_or_without_a_deadline(void **state) {
    outcome below = simulate((scenario){0.9, 10 * MS, 250 * MS, 0});
    assert_int_equal(below.shed, 0);
    assert_int_equal(below.last_loss_ns, 0);
    assert_int_equal(simulate((scenario){10, 10 * MS, FERRY_FOREVER, 0}).shed, 0);
}

static void test_a_method_recovers_from_one_slow_batch(void **state) {
    outcome result = simulate((scenario){0.8, 10 * MS, 250 * MS, 2 * FERRY_SECOND});
    assert_in_range(result.shed, 1, 8);
    // The slow one ends at about 3.3 s.
    assert_in_range(result.last_loss_ns, 3 * FERRY_SECOND, 3600 * MS);
}

static void test_a_handler_that_was_too_slow_for_any_call_is_still_tried(void **state) {
    ferry_overload policy = {0};
    ferry_call_times call = {0, 100 * MS};
    ferry_overload_note_end(&policy, (ferry_call_times){-100 * MS, 0}, 0);
    for (int index = 0; index < FERRY_OVERLOAD_SAMPLES; index++) {
        ferry_overload_note_batch(&policy, FERRY_SECOND, 1, 0);
    }
    assert_true(ferry_overload_sheds_new(&policy, call, 1, 0));
    assert_false(ferry_overload_sheds_new(&policy, call, 0, 0));
    assert_false(ferry_overload_sheds_next(&policy, call, false, 0));
}

// For batches of 100 ms, and a call with that timeout that was late at time 0.
static ferry_overload overloaded_for(int64_t timeout_ns) {
    ferry_overload policy = {0};
    ferry_overload_note_end(&policy, (ferry_call_times){-timeout_ns, 0}, 0);
    for (int index = 0; index < FERRY_OVERLOAD_SAMPLES; index++) {
        ferry_overload_note_batch(&policy, 100 * MS, 1, 0);
    }
    return policy;
}

static void test_a_call_that_waited_for_one_batch_and_has_time_for_its_own_runs(void **state) {
    ferry_overload policy = overloaded_for(220 * MS);
    ferry_call_times call = {0, 220 * MS};
    assert_false(ferry_overload_sheds_next(&policy, call, true, 100 * MS));
    assert_true(ferry_overload_sheds_next(&policy, call, true, 115 * MS));
}

static void test_shedding_calls_that_would_be_in_time_does_not_keep_itself_going(void **state) {
    ferry_overload policy = overloaded_for(340 * MS);
    for (int64_t now_ns = 200 * MS; now_ns < 10 * FERRY_SECOND; now_ns += 200 * MS) {
        ferry_call_times call = {now_ns - 200 * MS, now_ns + 140 * MS};
        assert_int_equal(ferry_overload_sheds_next(&policy, call, true, now_ns),
                         now_ns < 1340 * MS);
    }
}

static void test_threads_count_towards_the_pace_and_overload_lapses(void **state) {
    ferry_overload policy = {0};
    ferry_overload_note_end(&policy, (ferry_call_times){-100 * MS, 0}, 0);
    for (int index = 0; index < FERRY_OVERLOAD_SAMPLES; index++) {
        ferry_overload_note_batch(&policy, 10 * MS, 4, 0);
    }
    assert_false(ferry_overload_sheds_new(&policy, (ferry_call_times){0, 100 * MS}, 39, 0));
    assert_true(ferry_overload_sheds_new(&policy, (ferry_call_times){0, 100 * MS}, 40, 0));
    ferry_call_times later = {2 * FERRY_SECOND, 2100 * MS};
    assert_false(ferry_overload_sheds_new(&policy, later, 4000, later.arrived_ns));
    ferry_overload_note_batch(&policy, 10 * MS, 4, later.arrived_ns);
    assert_int_equal(policy.until_ns, 0);
}

#define queue_test(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        queue_test(test_clients_take_turns),
        queue_test(test_single_calls_keep_their_order_of_arrival),
        queue_test(test_a_newcomer_waits_for_no_further_batch_of_a_greedy_client),
        queue_test(test_newcomers_do_not_starve_a_greedy_client),
        queue_test(test_a_batch_is_filled_in_turns),
        queue_test(test_turns_hold_across_shapes),
        queue_test(test_a_split_call_lets_others_between_its_parts),
        queue_test(test_a_call_that_never_fills_a_batch_keeps_no_later_one_waiting),
        queue_test(test_a_congested_client_has_no_turn),
        queue_test(test_padded_calls_take_turns_from_beyond_the_window),
        queue_test(test_random_traffic_is_all_served_in_each_clients_order),
        queue_test(test_a_queue_sheds_late_calls_and_runs_the_rest),
        queue_test(test_a_queue_sheds_at_once_what_is_too_far_back_in_its_own_lane),
        queue_test(test_a_short_lane_is_ahead_only_with_the_calls_that_it_has),
        queue_test(test_a_cancel_or_a_wait_for_a_full_batch_is_no_overload),
        cmocka_unit_test(test_an_overloaded_method_answers_nearly_its_capacity_in_time),
        cmocka_unit_test(test_most_callers_hear_early_under_heavy_overload),
        cmocka_unit_test(test_nothing_is_shed_below_capacity_or_without_a_deadline),
        cmocka_unit_test(test_a_method_recovers_from_one_slow_batch),
        cmocka_unit_test(test_a_handler_that_was_too_slow_for_any_call_is_still_tried),
        cmocka_unit_test(test_a_call_that_waited_for_one_batch_and_has_time_for_its_own_runs),
        cmocka_unit_test(test_shedding_calls_that_would_be_in_time_does_not_keep_itself_going),
        cmocka_unit_test(test_threads_count_towards_the_pace_and_overload_lapses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
