#include "rpc/server/watchdog.h"

#include "batch/running.h"
#include "rpc/server/method.h"

// It looks no more often than this. A handler that returns at last raises no event either.
#define MIN_PERIOD_NS (10 * FERRY_MILLISECOND)

static void on_due(ferry_timer *timer) {
    ferry_watchdog_check(FERRY_OWNER(timer, ferry_watchdog, timer), ferry_now_ns());
}

static void set_overdue(ferry_watchdog *watchdog, bool is_overdue) {
    if (watchdog->is_overdue != is_overdue) {
        watchdog->is_overdue = is_overdue;
        ferry_readiness *readiness =
            &FERRY_OWNER(watchdog, ferry_method, watchdog)->stats.readiness;
        (is_overdue ? ferry_readiness_hold : ferry_readiness_release)(readiness);
    }
}

void ferry_watchdog_check(ferry_watchdog *watchdog, int64_t now_ns) {
    const ferry_method *method = FERRY_OWNER(watchdog, ferry_method, watchdog);
    if (watchdog->timeout_ns == 0 || !method->queue) {
        return;
    }
    ferry_running running = {0};
    ferry_queue_add_running(method->queue, &method->stats, now_ns, &running);
    int64_t left_ns = watchdog->timeout_ns - running.oldest_ns;
    ferry_timer_start(&watchdog->timer, ferry_time_add(now_ns, FERRY_MAX(left_ns, MIN_PERIOD_NS)),
                      on_due);
    bool was_overdue = watchdog->is_overdue;
    set_overdue(watchdog, left_ns <= 0);
    if (!watchdog->is_overdue) {
        return;
    }
    ferry_error cause;
    ferry_fail(&cause, FERRY_DEADLINE_EXCEEDED, "\"%s\" ran for longer than its %s of %g s",
               method->name, ferry_option("handler_timeout"),
               (double)watchdog->timeout_ns / FERRY_SECOND);
    if (!was_overdue) {
        ferry_log(FERRY_LOG_WARNING, "%s, so the server is not ready until it returns",
                  cause.message);
    }
    ferry_queue_fail_overdue(method->queue, &method->stats, now_ns - watchdog->timeout_ns, &cause);
}

void ferry_watchdog_stop(ferry_watchdog *watchdog) {
    ferry_timer_stop(&watchdog->timer);
    set_overdue(watchdog, false);
}
