#include "net/driver.h"

#define BEATS_PER_TIMEOUT 6

uint8_t ferry_scratch[FERRY_SCRATCH_BYTES];
bool ferry_scratch_is_in_use;

void ferry_driver_init(ferry_driver *driver, const ferry_driver_ops *ops, ferry_link *link) {
    *driver =
        (ferry_driver){.ops = ops, .references = 1, .link = link, .service.run = ops->service};
    link->on_ready = ops->on_ready;
    link->context = driver;
    ferry_lock_defer(&driver->service);
}

void ferry_driver_release(ferry_driver *driver) {
    if (--driver->references == 0) {
        driver->link->ops->destroy(driver->link);
        driver->ops->destroy(driver);
    }
}

void ferry_driver_close(ferry_driver *driver, const ferry_error *cause) {
    if (driver->is_closed) {
        return;
    }
    driver->is_closed = true;
    ferry_node_unlink(&driver->service.node);
    ferry_timer_stop(&driver->retry_timer);
    ferry_timer_stop(&driver->heartbeat);
    driver->link->ops->close(driver->link);
    ferry_lock_pin();
    driver->ops->on_close(driver, cause);
    ferry_lock_unpin();
}

FERRY_PINNED static void retry(ferry_timer *timer) {
    ferry_driver *driver = FERRY_OWNER(timer, ferry_driver, retry_timer);
    driver->ops->on_ready(driver);
}

void ferry_driver_retry_at(ferry_driver *driver, int64_t time_ns) {
    ferry_timer_start(&driver->retry_timer, time_ns, retry);
}

// Silence is counted in beats, so time in which this process did not run is not held against the
// peer. For the same reason, what has come meanwhile is read first.
FERRY_PINNED static void beat(ferry_timer *timer) {
    ferry_driver *driver = FERRY_OWNER(timer, ferry_driver, heartbeat);
    driver->references++;
    ferry_timer_start(timer, ferry_deadline_after(driver->beat_ns), beat);
    driver->silence_ns += driver->beat_ns;
    driver->ops->on_ready(driver);
    if (driver->silence_ns >= driver->max_silence_ns) {
        ferry_error cause;
        ferry_fail(&cause, FERRY_UNAVAILABLE, "the peer was silent for peer_timeout (%g s)",
                   (double)driver->max_silence_ns / FERRY_SECOND);
        ferry_driver_close(driver, &cause);
    } else {
        driver->ops->on_beat(driver);
    }
    ferry_driver_release(driver);
}

void ferry_driver_start_heartbeat(ferry_driver *driver, int64_t timeout_ns) {
    driver->beat_ns = FERRY_MAX(timeout_ns / BEATS_PER_TIMEOUT, 10 * FERRY_MILLISECOND);
    driver->max_silence_ns = BEATS_PER_TIMEOUT * driver->beat_ns;
    ferry_timer_start(&driver->heartbeat, ferry_deadline_after(driver->beat_ns), beat);
}
