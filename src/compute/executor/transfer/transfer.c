// The client's side of transfers between sessions. exchange.h describes them.
#include "base/workers.h"
#include "compute/executor/session/session.h"
#include "net/frame.h"

// A transfer waits while so much is ready to leave this process for one session.
#define MAX_DELIVERY_BYTES (4 * FERRY_MIB)

// It keeps the producer's session, and the export in it, until the consumer is done with them.
typedef struct import {
    ferry_node node; // In the consumer's session, if that is in another process.
    ferry_local_waiter waiter;
    ferry_future *future;
    ferry_session *from;
    ferry_handle ticket;
} import;

static void end_import(import *self) {
    ferry_node_unlink(&self->node);
    ferry_future_release(self->future);
    ferry_failure_release(self->waiter.failure);
    ferry_session_dispose(self->from, self->ticket);
    ferry_lock();
    self->from->export_count--;
    ferry_session_release(self->from);
    ferry_unlock();
    free(self);
}

static void on_imported_here(ferry_local_waiter *waiter) {
    end_import(FERRY_OWNER(waiter, import, waiter));
}

static void on_imported(void *self, ferry_future *future) {
    end_import(self);
}

void ferry_session_cancel_imports(ferry_session *session) {
    while (session->imports.first) {
        ferry_future_cancel(FERRY_OWNER(ferry_list_pop(&session->imports), import, node)->future);
    }
}

static ferry_status start_import(ferry_session *from, ferry_handle ref, ferry_session *to,
                                 ferry_handle *out_ref, ferry_error *error) {
    import *self = malloc(sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "a transfer");
    }
    ferry_lock();
    *self = (import){.waiter = {.on_answer = on_imported_here, .source = from->client},
                     .from = ferry_session_retain(from)};
    from->export_count++;
    ferry_unlock();
    ferry_future *future = NULL;
    ferry_status status =
        ferry_session_send(from, FERRY_OPERATION_EXPORT, FERRY_TUPLE(ferry_handle_create(ref)),
                           FERRY_FOREVER, &self->ticket, error);
    if (status == FERRY_OK) {
        // Not as a handle, which the consumer would take for a ref of its own.
        ferry_value *ticket = FERRY_TUPLE(ferry_int_create((int64_t)self->ticket.scope),
                                          ferry_int_create((int64_t)self->ticket.id));
        status = ferry_session_submit(to, FERRY_OPERATION_IMPORT,
                                      FERRY_TUPLE(ferry_value_retain(from->source), ticket),
                                      FERRY_FOREVER, out_ref, &self->waiter, &future, error);
    }
    if (status != FERRY_OK) {
        end_import(self);
    } else if (future) {
        ferry_lock();
        self->future = future;
        ferry_list_append(&to->imports, &self->node);
        ferry_future_on_done(future, on_imported, self, NULL);
        ferry_unlock();
    }
    return status;
}

// A value of this process on its way to a session that expects it.
typedef struct delivery {
    ferry_node node;
    ferry_local_waiter waiter;
    const ferry_workspace *source; // Only until the waiter is answered.
    ferry_session *to;
    uint64_t id;
    size_t size_bytes;
} delivery;

// With a `cause`, `value` is its details.
static ferry_status deliver(const delivery *self, const ferry_value *value,
                            const ferry_error *cause, ferry_error *error) {
    ferry_value *failure =
        cause ? FERRY_TUPLE(ferry_int_create(cause->code),
                            ferry_bytes_create(cause->message, strlen(cause->message)))
              : ferry_none_create();
    ferry_value *operands = FERRY_TUPLE(ferry_int_create((int64_t)self->id),
                                        ferry_value_retain(value) ?: ferry_none_create(), failure);
    return ferry_session_send(self->to, FERRY_OPERATION_DELIVER, operands, FERRY_FOREVER, NULL,
                              error);
}

static ferry_status deliver_answer(const delivery *self, ferry_error *error) {
    const ferry_failure *failure = self->waiter.failure;
    return failure ? deliver(self, failure->details, &failure->error, error)
                   : deliver(self, self->waiter.value, NULL, error);
}

// The consumer is told `cause`, unless that is NULL.
static void end_delivery(delivery *self, const ferry_error *cause) {
    if (cause) {
        deliver(self, NULL, cause, NULL);
    }
    ferry_session_abandon(&self->waiter, NULL);
    ferry_session_release(self->to);
    free(self);
}

// A session has at most one delivery worker, which may wait for send credit.
static void run_deliveries(void *context) {
    ferry_session *session = context;
    ferry_lock();
    while (session->deliveries.first) {
        delivery *next = FERRY_OWNER(ferry_list_pop(&session->deliveries), delivery, node);
        session->delivery_bytes -= next->size_bytes;
        ferry_condition_broadcast(&session->has_delivered);
        ferry_unlock();
        ferry_error cause;
        end_delivery(next, deliver_answer(next, &cause) == FERRY_OK ? NULL : &cause);
        ferry_lock();
    }
    session->has_delivery_worker = false;
    ferry_unlock();
    ferry_session_release(session);
}

// The producer's "the session is closed" would read as if the consumer's were.
static void reword_end(delivery *self) {
    ferry_failure *end = self->source->end;
    if (end && self->waiter.failure == end) {
        ferry_error cause;
        ferry_fail(&cause, FERRY_UNAVAILABLE,
                   "could not fetch a value from a session in the client's process: %s",
                   end->error.message);
        self->waiter.failure = ferry_failure_create(&cause, NULL);
        ferry_failure_release(end);
    }
}

static void on_ready(ferry_local_waiter *waiter) {
    delivery *self = FERRY_OWNER(waiter, delivery, waiter);
    ferry_session *to = self->to;
    reword_end(self);
    self->size_bytes = ferry_value_weight(waiter->value);
    if (self->size_bytes <= FERRY_MAX_INLINE_BYTES && deliver_answer(self, NULL) == FERRY_OK) {
        end_delivery(self, NULL);
        return;
    }
    ferry_error cause;
    if (!to->has_delivery_worker &&
        ferry_work_submit_long(run_deliveries, to, &cause) != FERRY_OK) {
        end_delivery(self, &cause);
        return;
    }
    to->references += !to->has_delivery_worker;
    to->has_delivery_worker = true;
    to->delivery_bytes += self->size_bytes;
    ferry_list_append(&to->deliveries, &self->node);
}

// The delivery worker waits for the executor, and the sender for the delivery worker.
static ferry_status await_delivery_room(ferry_session *to, ferry_error *error) {
    int64_t deadline_ns = ferry_deadline_after(to->send_timeout_ns);
    ferry_status status = FERRY_OK;
    ferry_lock();
    while (status == FERRY_OK && to->delivery_bytes > MAX_DELIVERY_BYTES &&
           ferry_session_check_loss(to, NULL) == FERRY_OK) {
        status = ferry_wait(&to->has_delivered, NULL, deadline_ns);
    }
    ferry_unlock();
    return status == FERRY_OK ? status
                              : ferry_fail_wait(error, status, "earlier values to be sent");
}

static ferry_status start_delivery(ferry_session *from, ferry_handle ref, ferry_session *to,
                                   ferry_handle *out_ref, ferry_error *error) {
    FERRY_TRY(await_delivery_room(to, error));
    delivery *self = malloc(sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "a transfer");
    }
    ferry_status status = ferry_session_send(
        to, FERRY_OPERATION_EXPECT, ferry_tuple_create(0, NULL), FERRY_FOREVER, out_ref, error);
    if (status != FERRY_OK) {
        free(self);
        return status;
    }
    *self = (delivery){.waiter.on_answer = on_ready,
                       .source = from->workspace,
                       .to = ferry_session_retain(to),
                       .id = out_ref->id};
    status = ferry_session_submit(from, FERRY_OPERATION_GET, FERRY_TUPLE(ferry_handle_create(ref)),
                                  FERRY_FOREVER, NULL, &self->waiter, NULL, error);
    if (status != FERRY_OK) {
        ferry_session_dispose(to, *out_ref);
        end_delivery(self, NULL);
    }
    return status;
}

ferry_status ferry_session_transfer(ferry_session *from, ferry_handle ref, ferry_session *to,
                                    ferry_handle *out_ref, ferry_error *error) {
    if (from == to) {
        return ferry_session_send(to, FERRY_OPERATION_PUT, FERRY_TUPLE(ferry_handle_create(ref)),
                                  FERRY_FOREVER, out_ref, error);
    }
    return from->client ? start_import(from, ref, to, out_ref, error)
                        : start_delivery(from, ref, to, out_ref, error);
}
