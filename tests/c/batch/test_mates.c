// Which calls share a padded batch, and what is said of those that cannot share one.
#include "rig.h"

enum {
    CLIENTS = 32,
    CALLS = 1024,
    RUN_TOKENS = 18, // What a run of the simulated model costs, beside its tokens.
};

static void start_padding(size_t batch_size, uint64_t max_batch_elements) {
    ferry_value *zero = INT(0);
    ferry_value *returns = ferry_spec_create(FERRY_DTYPE_INT64, 0, NULL);
    ferry_collate_options collating = {.pad = zero, .max_batch_elements = max_batch_elements};
    ferry_method_options options = {.collating = &collating,
                                    .returns = returns,
                                    .parameters = (const char *[]){"tokens", "task", NULL}};
    assert_ok(ferry_queue_set_batch_size(rig.queue, batch_size, &last_error));
    assert_ok(ferry_server_bind_queue(rig.server, "pad", rig.queue, &options, &last_error));
    ferry_value_release(zero);
    ferry_value_release(returns);
    rig_start();
}

// The first token is the tag.
static ferry_value *tokens_create(int32_t tag, int64_t length) {
    int32_t tokens[1024] = {tag};
    return ferry_tensor_create(FERRY_DTYPE_INT32, 1, &length, tokens);
}

static ferry_future *submit_tokens(int32_t tag, int64_t length) {
    return submit("pad", FERRY_TUPLE(tokens_create(tag, length)));
}

typedef struct taken {
    size_t rows;
    size_t length;
    int32_t tags[CLIENTS];
} taken;

static taken take(int64_t max_wait_ns) {
    ferry_batch *batch = NULL;
    await_arrival();
    assert_ok(ferry_queue_get(rig.queue, max_wait_ns, patiently(), &batch, &last_error));
    const ferry_value *tokens = ferry_value_item(ferry_batch_args(batch), 0);
    taken result = {.rows = ferry_batch_size(batch),
                    .length = (size_t)ferry_tensor_shape(tokens)[1]};
    for (size_t row = 0; row < result.rows; row++) {
        result.tags[row] = ((const int32_t *)ferry_tensor_data(tokens))[row * result.length];
    }
    ferry_value *answer = INT(1);
    assert_ok(ferry_batch_reply(batch, answer, &last_error));
    ferry_value_release(answer);
    ferry_batch_destroy(batch);
    return result;
}

static void assert_nothing_is_due(void) {
    ferry_batch *batch = NULL;
    await_arrival();
    assert_status(ferry_queue_get(rig.queue, FERRY_FOREVER, in_a_moment(), &batch, &last_error),
                  FERRY_DEADLINE_EXCEEDED);
}

static int compare_sizes(const void *left, const void *right) {
    return (*(const size_t *)left > *(const size_t *)right) -
           (*(const size_t *)left < *(const size_t *)right);
}

// Mostly short, with a long tail, and a mean of about 35.
static size_t sentence_length(uint64_t *seed) {
    size_t product = (2 + random_below(seed, 10)) * (2 + random_below(seed, 10));
    return 7 + product * (3 + random_below(seed, 8)) / 10;
}

// Each client sends its next sentence when it has its answer. Time is counted in tokens.
static void test_sentences_are_served_almost_as_if_sorted_beforehand(void **state) {
    static size_t lengths[CALLS + 2 * CLIENTS];
    static size_t waits[LENGTH(lengths)]; // At first, the times of arrival.
    static bool is_done[LENGTH(lengths)];
    static size_t served_lengths[LENGTH(lengths)];
    static size_t served_waits[LENGTH(lengths)];
    start_padding(CLIENTS, 0);
    uint64_t seed = 1;
    size_t sent = 0;
    size_t served = 0;
    size_t oldest = 0;
    size_t now = 0;
    size_t real = 0;
    size_t padded = 0;
    while (served < CALLS) {
        for (; sent < served + CLIENTS; sent++) {
            lengths[sent] = sentence_length(&seed);
            waits[sent] = now;
            ferry_future_release(submit_tokens((int32_t)sent, (int64_t)lengths[sent]));
        }
        taken batch = take(0);
        while (is_done[oldest]) {
            oldest++;
        }
        assert_int_equal(batch.tags[0], oldest);
        for (size_t row = 0; row < batch.rows; row++, served++) {
            is_done[batch.tags[row]] = true;
            served_lengths[served] = lengths[batch.tags[row]];
            served_waits[served] = now - waits[batch.tags[row]];
            real += served_lengths[served];
        }
        padded += batch.rows * batch.length;
        now += RUN_TOKENS + batch.rows * batch.length;
    }
    qsort(served_lengths, served, sizeof(size_t), compare_sizes);
    qsort(served_waits, served, sizeof(size_t), compare_sizes);
    size_t sorted_time = 0;
    for (size_t first = 0; first < served; first += 16) {
        size_t rows = served - first < 16 ? served - first : 16;
        sorted_time += RUN_TOKENS + rows * served_lengths[first + rows - 1];
    }
    assert_in_range(100 * padded / real, 100, 129);
    assert_in_range(100 * sorted_time / now, 85, 100);
    assert_in_range(served_waits[served - 1], 1, 5 * served_waits[served / 2]);
    while (served < sent) {
        served += take(0).rows;
    }
}

static void test_cancelled_call_leaves_the_rest_of_a_full_batch_due(void **state) {
    start_padding(3, 0);
    ferry_future_release(submit_tokens(0, 1));
    ferry_future *cancelled = submit_tokens(1, 500);
    assert_nothing_is_due();
    ferry_future_release(submit_tokens(2, 1000));
    assert_int_equal(take(FERRY_FOREVER).rows, 1);
    assert_true(ferry_future_cancel(cancelled));
    ferry_future_release(cancelled);
    assert_int_equal(take(FERRY_FOREVER).tags[0], 2);
    ferry_future_release(submit_tokens(3, 1));
    assert_nothing_is_due();
    assert_int_equal(take(0).tags[0], 3);
}

static void test_new_batch_size_applies_to_calls_that_were_due(void **state) {
    start_padding(2, 0);
    for (int32_t tag = 0; tag < 3; tag++) {
        ferry_future_release(submit_tokens(tag, 5));
    }
    await_arrival();
    assert_ok(ferry_queue_set_batch_size(rig.queue, 4, &last_error));
    assert_nothing_is_due();
    assert_ok(ferry_queue_set_batch_size(rig.queue, 3, &last_error));
    assert_int_equal(take(FERRY_FOREVER).rows, 3);
}

static void test_call_above_the_budget_does_not_wait_behind_a_short_one(void **state) {
    start_padding(CLIENTS, 100);
    ferry_future_release(submit_tokens(0, 5));
    assert_nothing_is_due();
    ferry_future_release(submit_tokens(1, 101));
    assert_int_equal(take(FERRY_FOREVER).length, 5);
    assert_int_equal(take(FERRY_FOREVER).length, 101);
}

static ferry_future *submit_task(const char *text, int64_t timeout_ns) {
    return submit_request(rig.client,
                          (ferry_request){.method = "pad",
                                          .args = FERRY_TUPLE(tokens_create(0, 1), TEXT(text)),
                                          .deadline_ns = ferry_deadline_after(timeout_ns)});
}

static void test_calls_that_wait_apart_say_why_at_their_deadlines(void **state) {
    start_padding(2, 0);
    ferry_future *futures[] = {submit_task("a", FERRY_SECOND), submit_task("b", FERRY_SECOND)};
    for (size_t index = 0; index < LENGTH(futures); index++) {
        assert_fails(futures[index], FERRY_DEADLINE_EXCEEDED);
        assert_mentions("waited for a full batch, and calls that differ in the value of task");
    }
}

// The second call ends after the first has been told.
static void test_call_that_was_told_why_it_waits_still_gets_its_result(void **state) {
    start_padding(2, 0);
    ferry_future *told = submit_task("a", 4 * FERRY_SECOND);
    assert_fails(submit_task("b", 2 * FERRY_SECOND + MOMENT_NS), FERRY_DEADLINE_EXCEEDED);
    assert_false(ferry_future_is_done(told));
    assert_int_equal(take(0).rows, 1);
    assert_ok(finish(told, NULL));
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        rig_test(test_sentences_are_served_almost_as_if_sorted_beforehand),
        rig_test(test_cancelled_call_leaves_the_rest_of_a_full_batch_due),
        rig_test(test_new_batch_size_applies_to_calls_that_were_due),
        rig_test(test_call_above_the_budget_does_not_wait_behind_a_short_one),
        rig_test(test_calls_that_wait_apart_say_why_at_their_deadlines),
        rig_test(test_call_that_was_told_why_it_waits_still_gets_its_result),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
