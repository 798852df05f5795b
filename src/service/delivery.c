// Deliveries: what an operation took out of a service, until its taker confirms it or it goes back.
#include "service/turn.h"

#include "base/loop.h"
#include "value/node.h"

ferry_delivery *ferry_delivery_create(ferry_service *service) {
    ferry_delivery *delivery = calloc(1, sizeof *delivery);
    if (delivery) {
        delivery->service = service;
    }
    return delivery;
}

void ferry_delivery_destroy(ferry_delivery *delivery) {
    if (delivery) {
        ferry_lock();
        bool is_change = delivery->node.list && delivery->service->confirming_wakes;
        ferry_node_unlink(&delivery->node);
        if (is_change) {
            ferry_service_wake_waiters(delivery->service);
            ferry_service_advance(delivery->service);
        }
        ferry_unlock();
        ferry_future_release(delivery->future);
        ferry_value_release(delivery->contents);
        free(delivery);
    }
}

ferry_status ferry_delivery_confirm(ferry_delivery *delivery, ferry_error *error) {
    ferry_status status =
        delivery && delivery->future ? ferry_future_confirm(delivery->future, error) : FERRY_OK;
    ferry_delivery_destroy(delivery);
    return status;
}

void ferry_delivery_give_back(ferry_delivery *delivery) {
    ferry_lock();
    if (delivery && delivery->node.list) {
        ferry_service_queue_return(delivery);
        ferry_service_advance(delivery->service);
    } else {
        ferry_delivery_destroy(delivery);
    }
    ferry_unlock();
}

static void on_settled(void *context, bool is_confirmed) {
    if (is_confirmed) {
        ferry_delivery_destroy(context);
    } else {
        ferry_delivery_give_back(context);
    }
}

void ferry_delivery_open(ferry_service_job *job, ferry_call *call) {
    ferry_delivery *delivery = job->delivery;
    if (!delivery) {
        return;
    }
    delivery->cost_bytes = job->cost_bytes;
    ferry_list_append(&delivery->service->deliveries, &delivery->node);
    if (call && !ferry_call_on_settled(call, on_settled, delivery)) {
        ferry_service_queue_return(delivery);
    }
}

void ferry_service_catch_up(ferry_service *service) {
    ferry_lock();
    if (service->deliveries.first && ferry_loop_is_running()) {
        ferry_loop_catch_up();
    }
    ferry_unlock();
}

ferry_value *ferry_service_list_delivered(ferry_service *service) {
    ferry_lock();
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, service->deliveries.count);
    size_t index = 0;
    for (ferry_node *node = service->deliveries.first; list && node; node = node->next) {
        list->items[index++] =
            ferry_value_retain(FERRY_OWNER(node, ferry_delivery, node)->contents);
    }
    ferry_unlock();
    return list;
}
