// A replay buffer's deliveries: items that were taken, and may come back.
#include "service/replay/replay.h"

// The places in the tuple that is a delivery's contents.
enum {
    TAKEN_ITEMS,
    TAKEN_PRIORITIES,
    TAKEN_IDS,
    TAKEN_FIRST_SERIAL
};

ferry_status ferry_replay_deliver(ferry_service *service, const ferry_value *items,
                                  const ferry_value *priorities, ferry_delivery **out_delivery,
                                  ferry_error *error) {
    ferry_ring *ring = ferry_ring_of(service);
    FERRY_TRY(ferry_selector_choose_ids(&ring->selector, error));
    ferry_value *ids = ferry_tensor_create(FERRY_DTYPE_INT64, 1, priorities->shape, NULL);
    ferry_value *contents =
        FERRY_TUPLE(ferry_value_retain(items), ferry_value_retain(priorities), ids,
                    ferry_int_create(ferry_selector_oldest(&ring->selector)));
    *out_delivery = contents ? ferry_delivery_create(service) : NULL;
    if (!*out_delivery) {
        ferry_value_release(contents);
        return ferry_fail_memory(error, "a delivery");
    }
    (*out_delivery)->contents = contents;
    size_t rows = (size_t)priorities->shape[0];
    ferry_ring_read_oldest(ring, rows, (int64_t *)ids->data, (double *)priorities->data);
    ferry_ring_remove_oldest(ring, rows);
    return FERRY_OK;
}

// The match cannot fail: the stack has its model's order of keys, and no add that would round its
// ints was let in.
void ferry_replay_put_back(ferry_service *service, const ferry_value *contents) {
    ferry_ring *ring = ferry_ring_of(service);
    size_t rows = 0;
    if (ferry_layout_match(ring->layout, contents->items[TAKEN_ITEMS], true, FERRY_NEVER, &rows,
                           NULL) == FERRY_OK) {
        ferry_ring_prepend(ring, rows, (const int64_t *)contents->items[TAKEN_IDS]->data,
                           (const double *)contents->items[TAKEN_PRIORITIES]->data);
    }
}

int64_t ferry_replay_held_from(ferry_service *service) {
    int64_t serial = ferry_selector_oldest(ferry_selector_of(service));
    ferry_lock();
    FERRY_LIST_EACH (node, &service->deliveries) {
        const ferry_value *contents = FERRY_OWNER(node, ferry_delivery, node)->contents;
        serial = FERRY_MIN(serial, contents->items[TAKEN_FIRST_SERIAL]->integer);
    }
    ferry_unlock();
    return serial;
}
