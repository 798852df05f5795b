// What turn.c, service.c and delivery.c share. Functions here expect the library's lock.
#ifndef FERRY_SERVICE_TURN_H
#define FERRY_SERVICE_TURN_H

#include "service/service.h"

// The context is a binding.
void ferry_service_serve(void *context, ferry_call *call);
void ferry_service_close(ferry_service *service);
void ferry_service_on_fork(ferry_fork_hook *hook, ferry_fork_stage stage);

// Serves the queue until the turn is taken or is a thread's.
void ferry_service_advance(ferry_service *service);

// Reports a change to what waits for one. `ferry_service_advance` follows.
void ferry_service_wake_waiters(ferry_service *service);

// Has the delivery put back before any other operation runs. `ferry_service_advance` follows.
void ferry_service_queue_return(ferry_delivery *delivery);

// Lists the delivery of a job that has just run, if it made one. `call` then owns it, unless that
// is NULL. `ferry_service_advance` follows.
void ferry_delivery_open(ferry_service_job *job, ferry_call *call);

#endif
