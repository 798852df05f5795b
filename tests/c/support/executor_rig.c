#include "executor_rig.h"

#include <unistd.h>

executor_rig lab;

static ferry_status compile(void *context, const ferry_model_source *source, void **out_program,
                            ferry_error *error) {
    counter_raise(&lab.compiles);
    *out_program = &lab;
    return FERRY_OK;
}

static ferry_status run(void *context, void *program, const ferry_value *inputs,
                        ferry_cancel *cancel, ferry_value **out_outputs, ferry_error *error) {
    counter_raise(&lab.runs);
    const ferry_value *x = ferry_value_item(inputs, 0);
    int32_t first =
        ferry_tensor_size_bytes(x) >= sizeof first ? *(int32_t *)ferry_tensor_data(x) : 0;
    if (first == RAISES) {
        return ferry_fail(error, FERRY_INTERNAL, "the engine raised");
    }
    if (first == BLOCKS || first == STICKS) {
        counter_raise(&lab.blocked);
        while (counter_get(&lab.gate) == 0) {
            if (first == BLOCKS && ferry_cancel_is_requested(cancel)) {
                counter_raise(&lab.stopped);
                return ferry_fail(error, FERRY_CANCELLED, "the run was cancelled");
            }
            usleep(1000);
        }
    }
    return mock_add(inputs, out_outputs, error);
}

static void release(void *context, void *program) {
    counter_raise(&lab.releases);
}

static void close_engine(void *context) {
    counter_raise(&lab.closes);
}

int lab_setup(void **state) {
    lab = (executor_rig){.is_local = *state != NULL};
    counter *counters[] = {&lab.gate, &lab.blocked,  &lab.stopped, &lab.compiles,
                           &lab.runs, &lab.releases, &lab.closes};
    for (size_t index = 0; index < LENGTH(counters); index++) {
        *counters[index] = (counter)COUNTER_INIT;
    }
    return rig_setup(state);
}

int lab_setup_started(void **state) {
    int result = lab_setup(state);
    lab_create((ferry_executor_options){0});
    lab_start();
    return result;
}

// Every test also shows that closing gives all memory back, and the engine its programs.
int lab_teardown(void **state) {
    counter_raise(&lab.gate);
    ferry_session_release(lab.session);
    int result = rig_teardown(state);
    if (lab.executor) {
        assert_ok(ferry_executor_close(lab.executor, patiently(), &last_error));
        lab_await_stat("bytes", 0);
        ferry_executor_release(lab.executor);
        assert_true(counter_await(&lab.closes, 1));
        assert_int_equal(counter_get(&lab.releases), counter_get(&lab.compiles));
    }
    return result;
}

void lab_create(ferry_executor_options options) {
    ferry_engine_ops ops = {
        .compile = compile, .run = run, .release = release, .close = close_engine};
    assert_ok(ferry_engine_create(&ops, NULL, &options.engine, &last_error));
    assert_ok(ferry_executor_create(&options, &lab.executor, &last_error));
    ferry_engine_release(options.engine);
    rig_create_server(NULL);
    assert_ok(ferry_executor_mount(lab.executor, rig.server, "executor", &last_error));
}

void lab_start(void) {
    rig_start();
    lab.session = lab_open();
}

ferry_session *lab_open(void) {
    ferry_session *session;
    ferry_client_options options = {.no_shared_memory = strcmp(rig.transport, "shm") != 0};
    assert_ok(lab.is_local ? ferry_session_open(lab.executor, &session, &last_error)
                           : ferry_session_connect(rig.address, NULL, &options, patiently(),
                                                   &session, &last_error));
    assert_string_equal(ferry_session_transport(session), lab.is_local ? "local" : rig.transport);
    return session;
}

ferry_handle put(ferry_value *value) {
    ferry_handle ref;
    assert_ok(ferry_session_put(lab.session, value, &ref, &last_error));
    ferry_value_release(value);
    return ref;
}

ferry_handle call_until(ferry_value *function, ferry_value *args, int64_t deadline_ns) {
    ferry_handle ref;
    assert_ok(
        ferry_session_call(lab.session, function, args, NULL, deadline_ns, &ref, &last_error));
    ferry_value_release(function);
    ferry_value_release(args);
    return ref;
}

ferry_handle call(ferry_value *function, ferry_value *args) {
    return call_until(function, args, FERRY_FOREVER);
}

ferry_handle increment(ferry_value *x) {
    return call(increment_create(scalar_spec_create(), 0), FERRY_TUPLE(x));
}

ferry_handle pick(ferry_handle ref, ferry_value *key) {
    assert_ok(ferry_session_select(lab.session, ref, key, &ref, &last_error));
    ferry_value_release(key);
    return ref;
}

ferry_handle variable_create(ferry_value *initial) {
    ferry_handle variable;
    assert_ok(ferry_session_variable(lab.session, initial, "weights", &variable, &last_error));
    ferry_value_release(initial);
    return variable;
}

void assign_add(ferry_handle variable, ferry_value *value) {
    assert_ok(ferry_session_assign_add(lab.session, variable, value, &last_error));
    ferry_value_release(value);
}

ferry_handle fifo_create(size_t capacity) {
    ferry_handle fifo;
    assert_ok(ferry_session_fifo(lab.session, capacity, &fifo, &last_error));
    return fifo;
}

ferry_handle enqueue(ferry_handle fifo, ferry_value *item) {
    ferry_handle ref;
    assert_ok(ferry_session_enqueue(lab.session, fifo, item, FERRY_FOREVER, &ref, &last_error));
    ferry_value_release(item);
    return ref;
}

ferry_handle dequeue(ferry_handle fifo) {
    ferry_handle ref;
    assert_ok(ferry_session_dequeue(lab.session, fifo, FERRY_FOREVER, &ref, &last_error));
    return ref;
}

ferry_status get(ferry_handle ref, ferry_value **out_value) {
    return ferry_session_get(lab.session, ref, patiently(), out_value, NULL, &last_error);
}

void check_gets(ferry_handle ref, ferry_value *expected, const char *file, int line) {
    ferry_value *value = NULL;
    check_status(get(ref, &value), FERRY_OK, file, line);
    check_value(value, expected, file, line);
    ferry_value_release(value);
}

int64_t lab_stat(const char *name) {
    ferry_value *stats;
    assert_ok(ferry_session_stats(lab.session, patiently(), &stats, &last_error));
    const ferry_value *found = ferry_map_find(ferry_map_find(stats, "executor"), name);
    assert_non_null(found);
    int64_t count = ferry_int_get(found);
    ferry_value_release(stats);
    return count;
}

void lab_await_stat(const char *name, int64_t count) {
    for (int64_t deadline_ns = patiently();; usleep(1000)) {
        ferry_value *stats = ferry_executor_stats(lab.executor);
        assert_non_null(ferry_map_find(stats, name));
        int64_t found = ferry_int_get(ferry_map_find(stats, name));
        ferry_value_release(stats);
        if (found == count || ferry_now_ns() > deadline_ns) {
            assert_int_equal(found, count);
            return;
        }
    }
}
