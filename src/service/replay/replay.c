// The public functions of a replay buffer, local or remote.
#include "service/replay/replay.h"

#include "rpc/client/client.h"
#include "service/replay/shards.h"

static void clear(ferry_service *service) {
    ferry_ring_clear(ferry_ring_of(service));
}

static const ferry_service_type type = {.noun = "replay buffer",
                                        .size_bytes = sizeof(ferry_replay),
                                        .operations = ferry_replay_operations,
                                        .operation_count = FERRY_REPLAY_OPERATION_COUNT,
                                        .put_back = ferry_replay_put_back,
                                        .clear = clear,
                                        .is_buffer = true,
                                        .can_be_sharded = true};

ferry_status ferry_replay_create_with(const ferry_selector_state *state, ferry_replay **out_replay,
                                      ferry_error *error) {
    ferry_service *service = NULL;
    ferry_status status = ferry_service_create(&type, NULL, NULL, &service, error)
                              ?: ferry_ring_init(ferry_ring_of(service), state, error);
    if (status != FERRY_OK) {
        ferry_service_release(service);
        return status;
    }
    *out_replay = (ferry_replay *)service;
    return FERRY_OK;
}

ferry_status ferry_replay_create(size_t capacity, const ferry_replay_options *options,
                                 ferry_replay **out_replay, ferry_error *error) {
    ferry_selector_state state;
    return ferry_selector_state_for(capacity, options, &state, error)
               ?: ferry_replay_create_with(&state, out_replay, error);
}

ferry_status ferry_replay_connect(ferry_client *client, const char *name, ferry_replay **out_replay,
                                  ferry_error *error) {
    ferry_service *service = NULL;
    ferry_status status = ferry_service_create(&type, client, name, &service, error);
    *out_replay = (ferry_replay *)service;
    return status;
}

void ferry_replay_destroy(ferry_replay *replay) {
    ferry_service_release((ferry_service *)replay);
}

ferry_status ferry_replay_mount(ferry_replay *replay, ferry_server *server, const char *name,
                                ferry_error *error) {
    return ferry_service_mount(&replay->service, server, name, error);
}

// The arguments of an add. NULL `priorities` are None.
#define WITH_PRIORITIES(first, priorities)                                                         \
    FERRY_ARGS(ferry_value_retain(first), ferry_value_retain((priorities) ?: ferry_none_create()))

ferry_status ferry_replay_add(ferry_replay *replay, const ferry_value *item,
                              const ferry_value *priority, int64_t deadline_ns,
                              ferry_error *error) {
    return ferry_shards_insert(&replay->service, FERRY_REPLAY_ADD, WITH_PRIORITIES(item, priority),
                               deadline_ns, error);
}

ferry_status ferry_replay_add_batch(ferry_replay *replay, const ferry_value *items,
                                    const ferry_value *priorities, int64_t deadline_ns,
                                    ferry_error *error) {
    return ferry_shards_insert(&replay->service, FERRY_REPLAY_ADD_BATCH,
                               WITH_PRIORITIES(items, priorities), deadline_ns, error);
}

// Opens a server's `reply`, which it takes over, for a tuple of `count` with stacked items first.
static ferry_status open_items(ferry_service *service, size_t operation, ferry_value *reply,
                               size_t count, ferry_value **out_result, ferry_error *error) {
    if (!ferry_is_tuple_of(reply, 2) || !ferry_is_tuple_of(reply->items[0], count) ||
        reply->items[1]->kind != FERRY_KIND_BYTES) {
        return ferry_service_fail_reply(service, operation, reply, error);
    }
    *out_result = ferry_value_retain(reply->items[0]);
    ferry_stack_apply_marks(reply->items[0]->items[0], reply->items[1]);
    ferry_value_release(reply);
    return FERRY_OK;
}

static ferry_status open_sample(ferry_service *service, ferry_value *reply,
                                ferry_value **out_sample, ferry_error *error) {
    return open_items(service, FERRY_REPLAY_SAMPLE, reply, 3, out_sample, error);
}

ferry_status ferry_replay_sample(ferry_replay *replay, size_t batch_size, const double *beta,
                                 int64_t deadline_ns, ferry_value **out_sample,
                                 ferry_error *error) {
    return ferry_shards_sample(&replay->service, batch_size, beta, open_sample, deadline_ns,
                               out_sample, error);
}

ferry_status ferry_replay_begin_take(ferry_replay *replay, size_t max_items, int64_t deadline_ns,
                                     ferry_value **out_taken, ferry_delivery **out_delivery,
                                     ferry_error *error) {
    ferry_service *shard = NULL;
    FERRY_TRY(ferry_shards_choose_filled(&replay->service, deadline_ns, &shard, error));
    ferry_delivery *delivery = NULL;
    const ferry_client *client = shard->client;
    ferry_value *max_bytes =
        client
            ? ferry_int_create((int64_t)FERRY_MIN(client->party.terms.max_message_bytes, INT64_MAX))
            : ferry_none_create();
    ferry_value *rows = ferry_int_create((int64_t)FERRY_MIN(max_items, INT64_MAX));
    ferry_value *reply = NULL;
    ferry_status status =
        ferry_service_take(shard, FERRY_REPLAY_TAKE, FERRY_ARGS(rows, max_bytes), deadline_ns,
                           client ? &reply : out_taken, &delivery, error);
    ferry_service_release(shard);
    if (status == FERRY_OK && client) {
        status = open_items(&replay->service, FERRY_REPLAY_TAKE, reply, 2, out_taken, error);
    }
    if (status == FERRY_OK) {
        *out_delivery = delivery;
    } else {
        ferry_delivery_give_back(delivery);
    }
    return status;
}

ferry_status ferry_replay_take_new(ferry_replay *replay, size_t max_items, int64_t deadline_ns,
                                   ferry_value **out_taken, ferry_error *error) {
    ferry_value *taken = NULL;
    ferry_delivery *delivery = NULL;
    ferry_status status =
        ferry_replay_begin_take(replay, max_items, deadline_ns, &taken, &delivery, error)
            ?: ferry_delivery_confirm(delivery, error);
    if (status == FERRY_OK) {
        *out_taken = taken;
    } else {
        ferry_value_release(taken);
    }
    return status;
}

ferry_status ferry_replay_update_priorities(ferry_replay *replay, const ferry_value *ids,
                                            const ferry_value *priorities, int64_t deadline_ns,
                                            size_t *out_count, ferry_error *error) {
    return ferry_shards_update(&replay->service, ids, priorities, deadline_ns, out_count, error);
}

ferry_status ferry_replay_size(ferry_replay *replay, int64_t deadline_ns, size_t *out_size,
                               ferry_error *error) {
    return ferry_shards_size(&replay->service, deadline_ns, out_size, error);
}

ferry_status ferry_replay_stats(ferry_replay *replay, int64_t deadline_ns, ferry_value **out_stats,
                                ferry_error *error) {
    return ferry_shards_stats(&replay->service, deadline_ns, out_stats, error);
}
