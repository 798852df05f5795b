// Costs that must not grow faster than the work. They are counted in steps, not timed.
#include "base/loop.h"
#include "executor_rig.h"
#include "net/link/hub.h"
#include "value/node.h"

#include <unistd.h>

enum {
    FEW = 64,
    MANY = 2048
};

// Only the main thread's, which does the work of a getter and of a session in this process.
static _Thread_local size_t step_count;

// The compiler calls this in each basic block of the sources that CMakeLists.txt lists.
void __sanitizer_cov_trace_pc(void);  // NOLINT
void __sanitizer_cov_trace_pc(void) { // NOLINT
    step_count++;
}

// `work` resets the count once it has set itself up, and returns it when the work is done. Steps
// for each item may grow with the logarithm of their number.
static void assert_nearly_linear(size_t (*work)(int count)) {
    size_t for_one_of_few = work(FEW) / FEW;
    assert_true(for_one_of_few > 0);
    assert_in_range(work(MANY) / MANY, 1, 3 * for_one_of_few);
}

// Calls of one kind join a batch, and no others. Each is told apart by its row.
static ferry_future *submit_kind(int kind, int row) {
    char text[16];
    snprintf(text, sizeof text, "%d", kind);
    return submit("stack", FERRY_TUPLE(VECTOR(row), TEXT(text)));
}

static void start_stacking(size_t batch_size) {
    assert_ok(ferry_queue_set_batch_size(rig.queue, batch_size, &last_error));
    assert_ok(ferry_server_bind_queue(rig.server, "stack", rig.queue, NULL, &last_error));
    rig_start();
}

static void answer_batch(int64_t max_wait_ns, int first_row) {
    ferry_batch *batch = NULL;
    assert_ok(ferry_queue_get(rig.queue, max_wait_ns, patiently(), &batch, &last_error));
    const int32_t *rows = ferry_tensor_data(ferry_value_item(ferry_batch_args(batch), 0));
    assert_int_equal(rows[0], first_row);
    echo_batch(batch);
}

static size_t drain_groups_of_two(int count) {
    for (int row = 0; row < 2 * count; row++) {
        ferry_future_release(submit_kind(row / 2, row));
    }
    await_arrival();
    step_count = 0;
    for (int row = 0; row < 2 * count; row++) {
        answer_batch(0, row);
    }
    return step_count;
}

static void test_many_groups_leave_oldest_first_in_linear_time(void **state) {
    start_stacking(1);
    assert_nearly_linear(drain_groups_of_two);
}

static size_t take_full_batches_behind_odd_calls(int count) {
    for (int row = 0; row < 3 * count; row++) {
        ferry_future_release(submit_kind(row < count ? row : -1, row));
    }
    await_arrival();
    step_count = 0;
    for (int row = count; row < 3 * count; row += 2) {
        answer_batch(FERRY_FOREVER, row);
    }
    size_t steps = step_count;
    for (int row = 0; row < count; row++) {
        answer_batch(0, row);
    }
    return steps;
}

static void test_full_batch_is_found_without_passing_each_odd_call(void **state) {
    start_stacking(2);
    assert_nearly_linear(take_full_batches_behind_odd_calls);
}

// Lengths come in no order, and few calls are alike.
static size_t drain_padded_calls(int count) {
    static const int32_t zeros[2000];
    for (int64_t row = 0; row < 2 * count; row++) {
        int64_t length = 1 + row * 769 % (int64_t)LENGTH(zeros);
        ferry_value *tokens = ferry_tensor_create(FERRY_DTYPE_INT32, 1, &length, zeros);
        ferry_future_release(submit("pad", FERRY_TUPLE(tokens)));
    }
    await_arrival();
    step_count = 0;
    ferry_value *answer = INT(1);
    for (size_t rows = 0; rows < 2 * (size_t)count;) {
        ferry_batch *batch = rig_next_batch();
        rows += ferry_batch_size(batch);
        assert_ok(ferry_batch_reply(batch, answer, &last_error));
        ferry_batch_destroy(batch);
    }
    ferry_value_release(answer);
    return step_count;
}

static void test_padded_batch_is_chosen_without_passing_each_call(void **state) {
    ferry_value *zero = INT(0);
    ferry_value *returns = ferry_spec_create(FERRY_DTYPE_INT64, 0, NULL);
    ferry_method_options options = {.collating = &(ferry_collate_options){.pad = zero},
                                    .returns = returns};
    assert_ok(ferry_server_bind_queue(rig.server, "pad", rig.queue, &options, &last_error));
    ferry_value_release(zero);
    ferry_value_release(returns);
    start_stacking(4);
    assert_nearly_linear(drain_padded_calls);
}

static bool count_look(ferry_hub_member *member) {
    step_count++;
    return false;
}

static void stay(ferry_hub_member *member) {
}

// A handler thread takes one call of each client, 10 µs apart by a clock of the test's.
static size_t serve_each_client(int count) {
    static ferry_hub_member members[MANY];
    ferry_lock();
    ferry_hub *hub = ferry_hub_create();
    for (int index = 0; hub && index < count; index++) {
        members[index] = (ferry_hub_member){.poll = count_look, .sweep = stay};
        ferry_hub_join(hub, &members[index]);
    }
    int64_t now_ns = ferry_now_ns();
    step_count = 0;
    for (int index = 0; hub && index < count; index++) {
        ferry_events_poll(now_ns + 10 * FERRY_MICROSECOND * index, true);
    }
    for (int index = 0; hub && index < count; index++) {
        ferry_hub_leave(hub, &members[index]);
    }
    ferry_hub_close(hub);
    ferry_unlock();
    return step_count;
}

static void test_busy_handler_does_not_look_at_every_client_for_each_call(void **state) {
    ferry_lock();
    ferry_status status = ferry_loop_start(&last_error);
    ferry_unlock();
    assert_ok(status);
    assert_nearly_linear(serve_each_client);
}

// Keys of both kinds, in no order.
static ferry_value *key_of(int index) {
    char text[16];
    snprintf(text, sizeof text, "%d", index * 7919 % MANY);
    return index % 2 ? TEXT(text) : INT(-index);
}

static size_t select_each(ferry_kind kind, int count) {
    ferry_value *container = ferry_container_create(kind, (size_t)count);
    for (int index = 0; index < count; index++) {
        container->items[(size_t)index * ferry_item_stride(container)] =
            kind == FERRY_KIND_MAP ? key_of(index) : NULL;
        *ferry_item_place(container, (size_t)index) = INT(index);
    }
    ferry_handle ref = put(container);
    assert_get_fails(pick(ref, TEXT("no such key")), FERRY_NOT_FOUND);
    assert_get_fails(pick(ref, INT(count)), FERRY_NOT_FOUND);
    assert_gets(pick(ref, INT(-1)), INT(count - 1));
    step_count = 0;
    for (int index = count - 1; index >= 0; index--) {
        assert_gets(pick(ref, kind == FERRY_KIND_MAP ? key_of(index) : INT(index)), INT(index));
    }
    return step_count;
}

static size_t select_each_of_a_list(int count) {
    return select_each(FERRY_KIND_LIST, count);
}

static size_t select_each_of_a_map(int count) {
    return select_each(FERRY_KIND_MAP, count);
}

static void test_selecting_every_item_takes_linear_time(void **state) {
    assert_nearly_linear(select_each_of_a_list);
    assert_nearly_linear(select_each_of_a_map);
}

static size_t restore_variables(int count) {
    static char texts[MANY][16];
    static const char *names[MANY];
    static ferry_remote variables[MANY];
    for (int index = 0; index < count; index++) {
        snprintf(texts[index], sizeof texts[index], "%d", count - index);
        names[index] = texts[index];
        variables[index] = (ferry_remote){lab.session, variable_create(VECTOR(index))};
    }
    char path[] = "/tmp/ferry-growth-XXXXXX";
    close(mkstemp(path));
    assert_ok(ferry_checkpoint_save(path, names, variables, (size_t)count, 0, &last_error));
    assign_add(variables[1].ref, INT(5));
    step_count = 0;
    assert_ok(ferry_checkpoint_restore(path, names, variables, (size_t)count, 0, &last_error));
    size_t steps = step_count;
    unlink(path);
    ferry_handle read;
    assert_ok(ferry_session_read(lab.session, variables[1].ref, &read, &last_error));
    assert_gets(read, VECTOR(1));
    return steps;
}

static void test_restoring_many_variables_takes_linear_time(void **state) {
    assert_nearly_linear(restore_variables);
}

static size_t flush_after_each_update(int count) {
    static ferry_handle variables[MANY];
    for (int index = 0; index < count; index++) {
        variables[index] = variable_create(VECTOR(index));
    }
    step_count = 0;
    for (int index = 0; index < count; index++) {
        assign_add(variables[index], INT(1));
        assert_ok(ferry_session_flush(lab.session, patiently(), &last_error));
    }
    return step_count;
}

static void test_flush_passes_over_idle_variables(void **state) {
    assert_nearly_linear(flush_after_each_update);
}

#define local_test(test) {#test, test, lab_setup_started, lab_teardown, &lab}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        rig_test(test_many_groups_leave_oldest_first_in_linear_time),
        rig_test(test_full_batch_is_found_without_passing_each_odd_call),
        rig_test(test_padded_batch_is_chosen_without_passing_each_call),
        cmocka_unit_test(test_busy_handler_does_not_look_at_every_client_for_each_call),
        local_test(test_selecting_every_item_takes_linear_time),
        local_test(test_restoring_many_variables_takes_linear_time),
        local_test(test_flush_passes_over_idle_variables),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
