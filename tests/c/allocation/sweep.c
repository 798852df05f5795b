#include "sweep.h"

#include "net/link/tls.h"

#include <inttypes.h>
#include <unistd.h>

// Threads can change how many allocations a run takes, so one run that is too short proves little.
#define SHORT_RUNS_TO_END 3

static int64_t nth; // 0 between sweeps.
static bool has_rig;
static bool has_seen_error;

bool check_outcome(ferry_status status, ferry_status expected, const char *file, int line) {
    if (status == expected) {
        return true;
    }
    has_seen_error = true;
    // A side that cannot even say what went wrong drops the connection.
    bool has_lost_connection =
        status == FERRY_UNAVAILABLE && strstr(last_error.message, "lost the connection");
    if (!has_lost_connection) {
        check_status(status, FERRY_RESOURCE_EXHAUSTED, file, line);
    }
    assert_int_equal(last_error.code, status);
    return false;
}

static void check_recovery(void) {
    // The client may hear only now that the server dropped the connection.
    if (try_echo(rig.client, "ping", FERRY_TUPLE(INT(0)), &last_error) != FERRY_OK) {
        assert_mentions("lost the connection");
    }
    assert_next_call_works();
    ferry_value *stats = ferry_server_stats(rig.server);
    const ferry_value *methods = ferry_map_find(stats, "methods");
    for (size_t index = 0; index < ferry_value_count(methods); index++) {
        if (ferry_int_get(ferry_map_find(ferry_value_item(methods, index), "pending")) != 0) {
            rig_await_pending(ferry_string_get(ferry_map_key(methods, index), NULL), 0);
        }
    }
    ferry_value_release(stats);
}

static void leave_alone(ferry_link *link) {
}

// TLS links share two spare buffers, which would hide both their allocation and a leak. A link that
// is destroyed with unread input takes one with it.
static void free_tls_spares(void) {
    static const ferry_link_ops ops = {.close = leave_alone, .destroy = leave_alone};
    static ferry_tls *tls;
    if (strcmp(rig.transport, "tls") != 0) {
        return;
    }
    if (!tls) {
        assert_ok(ferry_tls_create(&rig_server_tls, true, &tls, &last_error));
    }
    ferry_lock();
    for (int count = 0; count < 2; count++) {
        ferry_link *link = &(ferry_link){.ops = &ops};
        ferry_tls_link_accept(tls, "", 1, &link, NULL);
        ferry_link_discard(link);
    }
    ferry_unlock();
}

// Returns whether an allocation failed.
static bool run_once(scenario steps, int64_t failing) {
    rig_setup(NULL);
    has_rig = true;
    has_seen_error = false;
    steps.prepare();
    free_tls_spares();
    famine_begin(failing);
    steps.run();
    bool has_failed = famine_end();
    assert_true(has_failed || !has_seen_error);
    if (steps.mend) {
        steps.mend();
    }
    check_recovery();
    has_rig = false;
    assert_int_equal(rig_teardown(NULL), 0);
    free_tls_spares();
    return has_failed;
}

static void await_holdings(holdings expected) {
    int64_t deadline_ns = patiently();
    holdings now = famine_holdings();
    while (memcmp(&now, &expected, sizeof now) != 0 && ferry_now_ns() < deadline_ns) {
        usleep(200);
        now = famine_holdings();
    }
    assert_int_equal(now.blocks, expected.blocks);
    assert_int_equal(now.mappings, expected.mappings);
    assert_int_equal(now.descriptors, expected.descriptors);
}

// What stays for good after a call: the loop's table, a spare piece of output, and `tls` above.
static holdings lasting_holdings(void) {
    static holdings lasting;
    if (lasting.descriptors == 0) {
        ferry_core_count(); // The first frees lines that libc made, which were never counted.
        rig_setup_started(NULL);
        assert_next_call_works();
        assert_int_equal(rig_teardown(NULL), 0);
        free_tls_spares();
        lasting = famine_holdings();
        assert_int_equal(lasting.mappings, 0);
    }
    return lasting;
}

void sweep(scenario steps) {
    holdings lasting = lasting_holdings();
    int64_t failures = 0;
    for (int short_runs = 0; short_runs < SHORT_RUNS_TO_END;) {
        nth = failures + 1;
        bool has_failed = run_once(steps, nth);
        await_holdings(lasting);
        failures += has_failed;
        short_runs += !has_failed;
    }
    nth = 0;
    print_message("%" PRId64 " allocations failed in turn\n", failures);
    assert_true(failures > 0);
}

int sweep_teardown(void **state) {
    if (nth > 0) {
        print_message("with allocation %" PRId64 " set to fail\n", nth);
        famine_print_site();
    }
    nth = 0;
    famine_begin(0);
    bool had_rig = has_rig;
    has_rig = false;
    return had_rig ? rig_teardown(state) : 0;
}

void start_and_connect(void) {
    rig_start();
    await_arrival();
}

ferry_future *try_submit(ferry_request request) {
    ferry_future *future = NULL;
    request.deadline_ns = request.deadline_ns ?: patiently();
    went_well(ferry_client_submit(rig.client, &request, &future, &last_error));
    ferry_value_release((ferry_value *)request.args);
    ferry_value_release((ferry_value *)request.kwargs);
    return future;
}

void expect_result(ferry_future *future, ferry_value *expected) {
    ferry_value *result = NULL;
    if (future && went_well(finish(future, &result))) {
        assert_true(ferry_value_equal(result, expected));
    }
    ferry_value_release(result);
    ferry_value_release(expected);
}

void echo(const char *method, ferry_value *args) {
    went_well(try_echo(rig.client, method, args, &last_error));
}
