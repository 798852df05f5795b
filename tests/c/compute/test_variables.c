// Variables and FIFO queues.
#include "executor_rig.h"

#include <math.h>
#include <pthread.h>

#define REAL(number) ferry_float_create(number)
#define TYPED(dtype, type, ...)                                                                    \
    ferry_tensor_create(FERRY_DTYPE_##dtype, SHAPE(LENGTH(((type[]){__VA_ARGS__}))),               \
                        (type[]){__VA_ARGS__})

static void assign(ferry_handle variable, ferry_value *value) {
    assert_ok(ferry_session_assign(lab.session, variable, value, &last_error));
    ferry_value_release(value);
}

static ferry_handle read_later(ferry_handle variable) {
    ferry_handle ref;
    assert_ok(ferry_session_read(lab.session, variable, &ref, &last_error));
    return ref;
}

static ferry_value *filled_create(int64_t count, int32_t number) {
    ferry_value *tensor = ferry_tensor_create(FERRY_DTYPE_INT32, SHAPE(count), NULL);
    for (int64_t index = 0; index < count; index++) {
        ((int32_t *)ferry_tensor_data(tensor))[index] = number;
    }
    return tensor;
}

static void test_operations_on_a_variable_run_in_program_order(void **state) {
    ferry_handle variable = variable_create(REF(increment(INT(BLOCKS))));
    ferry_handle first = read_later(variable);
    assign(variable, REF(increment(INT(4))));
    ferry_handle second = put(FERRY_LIST(REF(variable)));
    ferry_session_dispose(lab.session, read_later(variable));
    assign_add(variable, REF(variable));
    ferry_handle third = read_later(variable);
    assert_waits(third);
    ferry_session_dispose(lab.session, variable);
    counter_raise(&lab.gate);
    assert_gets(first, SCALAR(BLOCKS + 1));
    assert_gets(second, FERRY_LIST(SCALAR(5)));
    assert_gets(third, SCALAR(10));
}

typedef struct updaters {
    size_t count;
    pthread_t first;
    pthread_t last;
} updaters;

static void note_updater(void *context, const ferry_trace_event *event) {
    updaters *seen = context;
    if (strcmp(event->operation, "assign_add") == 0) {
        seen->last = pthread_self();
        seen->first = seen->count++ == 0 ? seen->last : seen->first;
    }
}

// The thread that frees the backlog has the library's lock, and cannot let go of it.
static void test_backlog_of_small_updates_moves_to_a_worker(void **state) {
    static updaters seen;
    seen = (updaters){0};
    lab_create((ferry_executor_options){.trace = note_updater, .trace_context = &seen});
    lab_start();
    ferry_handle fifo = fifo_create(1);
    ferry_handle variable = variable_create(REF(dequeue(fifo)));
    for (int index = 0; index < 1000; index++) {
        assign_add(variable, INT(1));
    }
    enqueue(fifo, filled_create(4096, 0));
    assert_gets(variable, filled_create(4096, 1000));
    assert_int_equal(lab_stat("pending"), 0);
    assert_false(pthread_equal(seen.first, seen.last));
}

static void test_read_keeps_its_value_through_later_updates(void **state) {
    for (int64_t count = 3; count <= 300000; count *= 100000) {
        ferry_handle initial = put(filled_create(count, 1));
        ferry_handle variable = variable_create(REF(initial));
        assign_add(variable, INT(1));
        ferry_handle before = read_later(variable);
        assign_add(variable, filled_create(count, 2));
        assign_add(variable, SCALAR(3));
        ferry_handle after = read_later(variable);
        assign(variable, INT(9));
        assert_gets(variable, filled_create(count, 9));
        assert_gets(initial, filled_create(count, 1));
        assert_gets(before, filled_create(count, 2));
        assert_gets(after, filled_create(count, 7));
    }
}

static void check_sum(ferry_value *left, ferry_value *right, ferry_value *expected) {
    ferry_handle variable = variable_create(left);
    assign_add(variable, right);
    assert_gets(variable, expected);
}

static void test_assign_add_in_each_kind_of_dtype(void **state) {
    check_sum(TYPED(INT8, int8_t, 127, -3), INT(1), TYPED(INT8, int8_t, -128, -2));
    check_sum(TYPED(UINT16, uint16_t, 255), INT(1), TYPED(UINT16, uint16_t, 256));
    check_sum(INT(INT32_MAX), INT(INT32_MAX),
              ferry_tensor_create(FERRY_DTYPE_INT64, 0, NULL, &(int64_t){2 * (int64_t)INT32_MAX}));
    check_sum(TYPED(FLOAT32, float, 1, 2), TYPED(FLOAT32, float, 0.5F, -4),
              TYPED(FLOAT32, float, 1.5F, -2));
    check_sum(ferry_tensor_create(FERRY_DTYPE_COMPLEX128, SHAPE(1), (double[]){1, 2}), REAL(0.5),
              ferry_tensor_create(FERRY_DTYPE_COMPLEX128, SHAPE(1), (double[]){1.5, 2}));
    // 1 + 2, the smallest subnormal twice, the largest twice, and minus infinity + 1.
    check_sum(TYPED(FLOAT16, uint16_t, 0x3c00, 1, 0x7bff, 0xfc00),
              TYPED(FLOAT16, uint16_t, 0x4000, 1, 0x7bff, 0x3c00),
              TYPED(FLOAT16, uint16_t, 0x4200, 2, 0x7c00, 0xfc00));
    check_sum(TYPED(BFLOAT16, uint16_t, 0x3f80), INT(2), TYPED(BFLOAT16, uint16_t, 0x4040));
}

static void test_failed_update_is_reported_once_by_the_next_read(void **state) {
    ferry_handle variable = variable_create(VECTOR(1, 2));
    ferry_handle earlier = read_later(variable);
    assign(variable, VECTOR(1, 2, 3));
    assign_add(variable, REAL(0.5));
    assign_add(variable, INT(1));
    assert_gets(earlier, VECTOR(1, 2));
    assert_get_fails(variable, FERRY_INVALID_ARGUMENT);
    assert_mentions("\"weights\" is int32[2], so it cannot be updated with int32[3]");
    assert_gets(variable, VECTOR(2, 3));
    assign(variable, REF(increment(INT(RAISES))));
    ferry_session_dispose(lab.session, variable);
    assert_status(ferry_session_flush(lab.session, patiently(), &last_error), FERRY_INTERNAL);
    assign(variable, INT(1));
    assert_status(ferry_session_close(lab.session, patiently(), &last_error), FERRY_NOT_FOUND);
}

static void test_flushes_report_failed_updates_in_the_order_of_sending(void **state) {
    ferry_handle older = variable_create(VECTOR(1));
    ferry_handle newer = variable_create(VECTOR(1, 2));
    assert_ok(ferry_session_flush(lab.session, patiently(), &last_error));
    assign_add(older, INT(1));
    assign(newer, VECTOR(1, 2, 3));
    assign(older, VECTOR(1, 2, 3));
    assert_status(ferry_session_flush(lab.session, patiently(), &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("is int32[2]");
    assert_status(ferry_session_flush(lab.session, patiently(), &last_error),
                  FERRY_INVALID_ARGUMENT);
    assert_mentions("is int32[1]");
    assert_ok(ferry_session_flush(lab.session, patiently(), &last_error));
}

static void test_read_sent_earlier_does_not_report_a_later_update(void **state) {
    ferry_handle variable = variable_create(REF(increment(INT(BLOCKS))));
    ferry_handle earlier = read_later(variable);
    ferry_handle failed = increment(INT(RAISES));
    assert_get_fails(failed, FERRY_INTERNAL);
    assign(variable, REF(failed));
    assert_waits(earlier);
    counter_raise(&lab.gate);
    assert_gets(earlier, SCALAR(BLOCKS + 1));
    assert_get_fails(variable, FERRY_INTERNAL);
}

static void test_variable_that_could_not_be_made_fails_each_use(void **state) {
    ferry_handle variable = variable_create(TEXT("text"));
    assign(variable, INT(1));
    for (int attempt = 0; attempt < 2; attempt++) {
        assert_get_fails(variable, FERRY_INVALID_ARGUMENT);
        assert_mentions("must start as a tensor");
    }
    assert_get_fails(read_later(put(INT(1))), FERRY_NOT_FOUND);
    assert_get_fails(dequeue(variable), FERRY_NOT_FOUND);
    assert_get_fails(put(REF(fifo_create(1))), FERRY_INVALID_ARGUMENT);
}

static ferry_status close_session(task *self, ferry_error *error) {
    return ferry_session_close(lab.session, patiently(), error);
}

static void test_closing_waits_for_updates(void **state) {
    ferry_handle variable = variable_create(VECTOR(0));
    // Its error shows that it was tried.
    assign(variable, REF(put(FERRY_LIST(REF(increment(INT(BLOCKS)))))));
    assert_status(ferry_session_flush(lab.session, in_a_moment(), &last_error),
                  FERRY_DEADLINE_EXCEEDED);
    lab_await_stat("pending", 3);
    task closer = {.run = close_session};
    task_start(&closer);
    lab_await_stat("pending", 4);
    counter_raise(&lab.gate);
    assert_status(task_join(&closer), FERRY_INVALID_ARGUMENT);
}

static void test_closing_does_not_wait_for_an_empty_queue(void **state) {
    assign(variable_create(SCALAR(0)), REF(dequeue(fifo_create(1))));
    assert_status(ferry_session_close(lab.session, patiently(), &last_error), FERRY_OUT_OF_RANGE);
}

static void test_ending_waits_frees_a_flush_from_a_disposed_queue(void **state) {
    ferry_handle fifo = fifo_create(1);
    assign(variable_create(SCALAR(0)), REF(dequeue(fifo)));
    ferry_session_dispose(lab.session, fifo);
    assert_ok(ferry_session_end_waits(lab.session, patiently(), &last_error));
    assert_status(ferry_session_flush(lab.session, patiently(), &last_error), FERRY_OUT_OF_RANGE);
}

static void descend(ferry_handle variable, ferry_value *gradient, const ferry_value *optimizer) {
    assert_ok(
        ferry_session_apply_gradient(lab.session, variable, gradient, optimizer, &last_error));
    ferry_value_release(gradient);
}

// Three steps from [1, -2] with the gradients [0.5, 1], [-1, 0.25] and [2, 0].
static void check_descent(ferry_value *optimizer, double first, double second) {
    ferry_handle wide = variable_create(TYPED(FLOAT64, double, 1, -2));
    ferry_handle narrow = variable_create(TYPED(FLOAT32, float, 1, -2));
    const float gradients[][2] = {{0.5F, 1}, {-1, 0.25F}, {2, 0}};
    for (size_t step = 0; step < LENGTH(gradients); step++) {
        descend(wide, TYPED(FLOAT64, double, gradients[step][0], gradients[step][1]), optimizer);
        descend(narrow, TYPED(FLOAT32, float, gradients[step][0], gradients[step][1]), optimizer);
    }
    ferry_value *both;
    assert_ok(get(put(FERRY_TUPLE(REF(wide), REF(narrow))), &both));
    const double *doubles = ferry_tensor_data(ferry_value_item(both, 0));
    const float *floats = ferry_tensor_data(ferry_value_item(both, 1));
    assert_true(fabs(doubles[0] - first) + fabs(doubles[1] - second) < 1e-11);
    assert_true(fabs(floats[0] - first) + fabs(floats[1] - second) < 1e-5);
    ferry_value_release(both);
    ferry_value_release(optimizer);
}

#define OPTIMIZER(kind, ...) FERRY_MAP(TEXT("kind"), TEXT(kind), TEXT("lr"), __VA_ARGS__)

// The expected numbers are what torch.optim.SGD and Adam give in float64.
static void test_optimizers_agree_with_torch(void **state) {
    check_descent(OPTIMIZER("sgd", REAL(0.1)), 0.85, -2.125);
    check_descent(OPTIMIZER("sgd", REAL(0.1), TEXT("momentum"), REAL(0.9), TEXT("dampening"),
                            REAL(0.2), TEXT("weight_decay"), REAL(0.01)),
                  0.85156164736, -2.29862742272);
    check_descent(OPTIMIZER("sgd", REAL(0.1), TEXT("momentum"), REAL(0.9), TEXT("nesterov"),
                            ferry_bool_create(true)),
                  0.71905, -2.41165);
    check_descent(OPTIMIZER("adam", REAL(0.1)), 0.8946447927181, -2.2472651802345);
    check_descent(OPTIMIZER("adam", REAL(0.1), TEXT("beta1"), REAL(0.5), TEXT("beta2"), REAL(0.9),
                            TEXT("eps"), REAL(0.01), TEXT("weight_decay"), REAL(0.1)),
                  0.88140467113885, -2.15164016485);
}

static void test_bad_optimizer_or_dtype_is_refused(void **state) {
    ferry_value *optimizers[] = {
        OPTIMIZER("lion", REAL(1)),
        OPTIMIZER("sgd", REAL(NAN)),
        OPTIMIZER("sgd", REAL(1), TEXT("beta1"), REAL(0.5)),
        OPTIMIZER("sgd", REAL(1), TEXT("nesterov"), ferry_bool_create(true)),
        OPTIMIZER("adam", REAL(1), TEXT("beta2"), INT(1)),
        OPTIMIZER("sgd", REAL(1)),
    };
    for (size_t index = 0; index < LENGTH(optimizers); index++) {
        ferry_handle variable = variable_create(index + 1 < LENGTH(optimizers) ? REAL(1) : INT(1));
        descend(variable, INT(1), optimizers[index]);
        assert_get_fails(variable, FERRY_INVALID_ARGUMENT);
        ferry_value_release(optimizers[index]);
    }
}

static ferry_handle enqueue_many(ferry_handle fifo, ferry_value *items) {
    ferry_handle ref;
    assert_ok(
        ferry_session_enqueue_many(lab.session, fifo, items, FERRY_FOREVER, &ref, &last_error));
    ferry_value_release(items);
    return ref;
}

static void test_items_keep_the_order_in_which_they_were_sent(void **state) {
    ferry_handle fifo = fifo_create(8);
    ferry_handle first = dequeue(fifo);
    ferry_handle second = dequeue(fifo);
    enqueue(fifo, REF(increment(INT(BLOCKS))));
    enqueue_many(fifo, FERRY_LIST(TEXT("a"), TEXT("b")));
    enqueue_many(fifo, FERRY_TUPLE(VECTOR(1, 2), TENSOR(SHAPE(2, 1), 3, 4)));
    assert_waits(first);
    counter_raise(&lab.gate);
    assert_gets(first, SCALAR(BLOCKS + 1));
    assert_gets(second, TEXT("a"));
    assert_gets(dequeue(fifo), TEXT("b"));
    assert_gets(dequeue(fifo), FERRY_TUPLE(SCALAR(1), VECTOR(3)));
    assert_get_fails(enqueue_many(fifo, FERRY_TUPLE(VECTOR(1, 2), VECTOR(3))),
                     FERRY_INVALID_ARGUMENT);
    assert_get_fails(
        enqueue_many(fifo, ferry_tensor_create(FERRY_DTYPE_BOOL, SHAPE(1L << 40, 0), NULL)),
        FERRY_INVALID_ARGUMENT);
    assert_get_fails(dequeue(fifo_create(0)), FERRY_INVALID_ARGUMENT);
}

static void test_full_queue_holds_an_enqueue_until_there_is_room(void **state) {
    ferry_handle fifo = fifo_create(2);
    ferry_handle filled = enqueue_many(fifo, VECTOR(1, 2, 3));
    ferry_handle expired;
    assert_ok(ferry_session_enqueue(lab.session, fifo, ferry_none_create(), in_a_moment(), &expired,
                                    &last_error));
    assert_get_fails(expired, FERRY_DEADLINE_EXCEEDED);
    enqueue(fifo, SCALAR(4));
    assert_waits(filled);
    for (int32_t number = 1; number <= 4; number++) {
        assert_gets(dequeue(fifo), SCALAR(number));
    }
    assert_gets(filled, ferry_none_create());
}

static void test_closed_queue_drains_and_wakes_its_waiters(void **state) {
    ferry_handle full = fifo_create(1);
    ferry_handle empty = fifo_create(1);
    enqueue(full, REF(increment(INT(BLOCKS))));
    ferry_handle producer = enqueue(full, INT(2));
    ferry_handle consumer = dequeue(empty);
    assert_ok(ferry_session_close_fifo(lab.session, full, &last_error));
    assert_ok(ferry_session_close_fifo(lab.session, empty, &last_error));
    counter_raise(&lab.gate);
    assert_get_fails(producer, FERRY_OUT_OF_RANGE);
    assert_get_fails(consumer, FERRY_OUT_OF_RANGE);
    assert_gets(dequeue(full), SCALAR(BLOCKS + 1));
    assert_get_fails(enqueue(full, INT(3)), FERRY_OUT_OF_RANGE);
    assert_get_fails(dequeue(full), FERRY_OUT_OF_RANGE);
}

static void test_no_item_is_lost_to_a_dequeue_that_was_given_up(void **state) {
    ferry_handle fifo = fifo_create(2);
    ferry_handle hasty;
    assert_ok(ferry_session_dequeue(lab.session, fifo, in_a_moment(), &hasty, &last_error));
    assert_get_fails(hasty, FERRY_DEADLINE_EXCEEDED);
    ferry_session_cancel(lab.session, dequeue(fifo));
    ferry_session_dispose(lab.session, dequeue(fifo));
    assert_ok(get(enqueue_many(fifo, VECTOR(1, 2)), NULL));
    ferry_handle undone = dequeue(fifo);
    assert_gets(undone, SCALAR(1));
    ferry_session_cancel(lab.session, undone);
    ferry_session_cancel(lab.session, undone);
    assert_get_fails(undone, FERRY_CANCELLED);
    ferry_handle used = dequeue(fifo);
    assert_gets(increment(REF(used)), SCALAR(2));
    ferry_session_cancel(lab.session, used);
    // A deadline that has passed still gets one try.
    assert_ok(ferry_session_dequeue(lab.session, fifo, ferry_now_ns(), &hasty, &last_error));
    assert_gets(hasty, SCALAR(2));
    assert_waits(dequeue(fifo));
}

static void test_sender_waits_for_room_and_every_update_is_applied(void **state) {
    enum {
        LENGTH_OF_UPDATE = 65536
    };
    lab_create((ferry_executor_options){.max_bytes = 4 << 20});
    lab_start();
    ferry_handle variable = variable_create(filled_create(LENGTH_OF_UPDATE, 0));
    assign_add(variable, REF(increment(INT(BLOCKS))));
    ferry_value *ones = filled_create(LENGTH_OF_UPDATE, 1);
    ferry_session_set_send_timeout(lab.session, 0);
    int32_t count = 0;
    while (ferry_session_assign_add(lab.session, variable, ones, &last_error) == FERRY_OK) {
        assert_true(++count < 12);
    }
    assert_int_equal(last_error.code, FERRY_DEADLINE_EXCEEDED);
    ferry_session_set_send_timeout(lab.session, FERRY_FOREVER);
    counter_raise(&lab.gate);
    for (; count < 100; count++) {
        assign_add(variable, ferry_value_retain(ones));
    }
    ferry_value_release(ones);
    assert_gets(read_later(variable), filled_create(LENGTH_OF_UPDATE, BLOCKS + 101));
}

static void test_released_session_finishes_its_updates(void **state) {
    ferry_handle variable;
    ferry_value *zero = SCALAR(0);
    assert_ok(ferry_session_declare(lab.session, "count", zero, FERRY_IF_EXISTS_ERROR, &variable,
                                    &last_error));
    ferry_value_release(zero);
    assign_add(variable, REF(increment(INT(BLOCKS))));
    assign_add(variable, INT(100));
    assert_true(ferry_session_has_unconfirmed_updates(lab.session));
    ferry_session_release(lab.session);
    lab.session = lab_open();
    assert_status(ferry_sessions_await_released(in_a_moment(), &last_error),
                  FERRY_DEADLINE_EXCEEDED);
    counter_raise(&lab.gate);
    assert_ok(ferry_sessions_await_released(patiently(), &last_error));
    assert_ok(ferry_session_attach(lab.session, "count", &variable, &last_error));
    assert_gets(read_later(variable), SCALAR(BLOCKS + 101));
}

static void test_items_that_were_disposed_of_unread_go_back_in_order(void **state) {
    ferry_handle fifo = fifo_create(3);
    ferry_handle taken[3];
    for (int32_t index = 0; index < 3; index++) {
        enqueue(fifo, SCALAR(index));
        taken[index] = dequeue(fifo);
    }
    assert_gets(taken[2], SCALAR(2));
    for (size_t index = 0; index < 3; index++) {
        ferry_session_dispose(lab.session, taken[index]);
    }
    assert_gets(dequeue(fifo), SCALAR(0));
    assert_gets(dequeue(fifo), SCALAR(1));
    assert_waits(dequeue(fifo));
}

int main(int argc, char **argv) {
    rig_init(argc, argv);
    const struct CMUnitTest tests[] = {
        session_test(test_operations_on_a_variable_run_in_program_order),
        lab_test(test_backlog_of_small_updates_moves_to_a_worker),
        session_test(test_read_keeps_its_value_through_later_updates),
        session_test(test_assign_add_in_each_kind_of_dtype),
        session_test(test_failed_update_is_reported_once_by_the_next_read),
        session_test(test_flushes_report_failed_updates_in_the_order_of_sending),
        session_test(test_read_sent_earlier_does_not_report_a_later_update),
        session_test(test_variable_that_could_not_be_made_fails_each_use),
        session_test(test_closing_waits_for_updates),
        session_test(test_closing_does_not_wait_for_an_empty_queue),
        session_test(test_ending_waits_frees_a_flush_from_a_disposed_queue),
        session_test(test_optimizers_agree_with_torch),
        session_test(test_bad_optimizer_or_dtype_is_refused),
        session_test(test_items_keep_the_order_in_which_they_were_sent),
        session_test(test_full_queue_holds_an_enqueue_until_there_is_room),
        session_test(test_closed_queue_drains_and_wakes_its_waiters),
        session_test(test_no_item_is_lost_to_a_dequeue_that_was_given_up),
        session_test(test_items_that_were_disposed_of_unread_go_back_in_order),
        lab_test(test_sender_waits_for_room_and_every_update_is_applied),
        session_test(test_released_session_finishes_its_updates),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
