// The public functions of a replay buffer, local or remote.
#include "service/replay/replay.h"

#include "rpc/client/client.h"

#define DEFAULT_ALPHA 0.6
#define DEFAULT_BETA 0.4

static void destroy(ferry_service *service) {
    ferry_ring_clear(ferry_ring_of(service));
    free(FERRY_OWNER(service, ferry_replay, service));
}

static const ferry_service_type type = {.noun = "replay buffer",
                                        .operations = ferry_replay_operations,
                                        .operation_count = FERRY_REPLAY_OPERATION_COUNT,
                                        .waiting_operation = FERRY_REPLAY_SAMPLE,
                                        .put_back = ferry_replay_put_back,
                                        .destroy = destroy};

static ferry_status hand_out(ferry_status status, ferry_replay *replay, ferry_replay **out_replay) {
    if (status == FERRY_OK) {
        *out_replay = replay;
    } else {
        ferry_replay_destroy(replay);
    }
    return status;
}

ferry_status ferry_replay_create_with(const ferry_ring_state *state, ferry_replay **out_replay,
                                      ferry_error *error) {
    ferry_replay *replay = calloc(1, sizeof *replay);
    if (!replay) {
        return ferry_fail_memory(error, "a replay buffer");
    }
    ferry_status status = ferry_service_init(&replay->service, &type, error)
                              ?: ferry_ring_init(&replay->ring, state, error);
    return hand_out(status, replay, out_replay);
}

ferry_status ferry_replay_create(size_t capacity, const ferry_replay_options *options,
                                 ferry_replay **out_replay, ferry_error *error) {
    static const ferry_replay_options defaults;
    options = options ?: &defaults;
    ferry_ring_state state = {.capacity = capacity,
                              .min_size = options->min_size ?: 1,
                              .alpha = options->alpha ? *options->alpha : DEFAULT_ALPHA,
                              .beta = options->beta ? *options->beta : DEFAULT_BETA,
                              .random = options->seed ? *options->seed : 0};
    ferry_status status =
        options->seed ? FERRY_OK : ferry_random_fill(&state.random, sizeof state.random, error);
    status = status ?: ferry_replay_create_with(&state, out_replay, error);
    if (status == FERRY_OK) {
        ferry_lock(); // A fork on another thread reads it.
        (*out_replay)->ring.is_seeded = options->seed;
        ferry_unlock();
    }
    return status;
}

ferry_status ferry_replay_connect(ferry_client *client, const char *name, ferry_replay **out_replay,
                                  ferry_error *error) {
    ferry_replay *replay = calloc(1, sizeof *replay);
    if (!replay) {
        return ferry_fail_memory(error, "a replay buffer");
    }
    return hand_out(ferry_service_connect(&replay->service, &type, client, name, error), replay,
                    out_replay);
}

void ferry_replay_destroy(ferry_replay *replay) {
    if (replay) {
        ferry_service_release(&replay->service);
    }
}

ferry_status ferry_replay_mount(ferry_replay *replay, ferry_server *server, const char *name,
                                ferry_error *error) {
    return ferry_service_mount(&replay->service, server, name, error);
}

ferry_status ferry_replay_add(ferry_replay *replay, const ferry_value *item,
                              const ferry_value *priority, int64_t deadline_ns,
                              ferry_error *error) {
    return ferry_service_call(&replay->service, FERRY_REPLAY_ADD, item, priority, deadline_ns, NULL,
                              error);
}

ferry_status ferry_replay_add_batch(ferry_replay *replay, const ferry_value *items,
                                    const ferry_value *priorities, int64_t deadline_ns,
                                    ferry_error *error) {
    return ferry_service_call(&replay->service, FERRY_REPLAY_ADD_BATCH, items, priorities,
                              deadline_ns, NULL, error);
}

static bool is_tuple_of(const ferry_value *value, size_t count) {
    return ferry_value_kind(value) == FERRY_KIND_TUPLE && value->size == count;
}

// Calls an operation whose result is a tuple of `count`, with stacked items first.
static ferry_status call_for_items(ferry_replay *replay, ferry_replay_operation operation,
                                   size_t rows, const ferry_value *second, size_t count,
                                   int64_t deadline_ns, ferry_value **out_result,
                                   ferry_delivery **out_delivery, ferry_error *error) {
    ferry_value *first = ferry_int_create((int64_t)FERRY_MIN(rows, INT64_MAX));
    ferry_value *reply = NULL;
    ferry_status status = first ? ferry_service_take(&replay->service, operation, first, second,
                                                     deadline_ns, &reply, out_delivery, error)
                                : ferry_fail_memory(error, "an argument");
    ferry_value_release(first);
    if (status != FERRY_OK || !replay->service.client) {
        *out_result = reply;
        return status;
    }
    if (!is_tuple_of(reply, 2) || !is_tuple_of(reply->items[0], count) ||
        reply->items[1]->kind != FERRY_KIND_BYTES) {
        return ferry_service_fail_reply(&replay->service, operation, reply, error);
    }
    *out_result = ferry_value_retain(reply->items[0]);
    ferry_stack_apply_marks(reply->items[0]->items[0], reply->items[1]);
    ferry_value_release(reply);
    return FERRY_OK;
}

ferry_status ferry_replay_sample(ferry_replay *replay, size_t batch_size, const double *beta,
                                 int64_t deadline_ns, ferry_value **out_sample,
                                 ferry_error *error) {
    ferry_value *exponent = beta ? ferry_float_create(*beta) : ferry_none_create();
    ferry_status status = exponent
                              ? call_for_items(replay, FERRY_REPLAY_SAMPLE, batch_size, exponent, 3,
                                               deadline_ns, out_sample, NULL, error)
                              : ferry_fail_memory(error, "an argument");
    ferry_value_release(exponent);
    return status;
}

ferry_status ferry_replay_begin_take(ferry_replay *replay, size_t max_items, int64_t deadline_ns,
                                     ferry_value **out_taken, ferry_delivery **out_delivery,
                                     ferry_error *error) {
    ferry_delivery *delivery = NULL;
    const ferry_client *client = replay->service.client;
    ferry_value *max_bytes =
        client
            ? ferry_int_create((int64_t)FERRY_MIN(client->party.terms.max_message_bytes, INT64_MAX))
            : ferry_none_create();
    ferry_status status = max_bytes
                              ? call_for_items(replay, FERRY_REPLAY_TAKE, max_items, max_bytes, 2,
                                               deadline_ns, out_taken, &delivery, error)
                              : ferry_fail_memory(error, "an argument");
    ferry_value_release(max_bytes);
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

static ferry_status call_for_count(ferry_replay *replay, ferry_replay_operation operation,
                                   const ferry_value *first, const ferry_value *second,
                                   int64_t deadline_ns, size_t *out_count, ferry_error *error) {
    ferry_value *reply = NULL;
    ferry_status status =
        ferry_service_call(&replay->service, operation, first, second, deadline_ns, &reply, error);
    if (status == FERRY_OK && (reply->kind != FERRY_KIND_INT || reply->integer < 0)) {
        return ferry_service_fail_reply(&replay->service, operation, reply, error);
    }
    if (out_count) {
        *out_count = (size_t)ferry_int_get(reply);
    }
    ferry_value_release(reply);
    return status;
}

ferry_status ferry_replay_update_priorities(ferry_replay *replay, const ferry_value *ids,
                                            const ferry_value *priorities, int64_t deadline_ns,
                                            size_t *out_count, ferry_error *error) {
    return call_for_count(replay, FERRY_REPLAY_UPDATE, ids, priorities, deadline_ns, out_count,
                          error);
}

ferry_status ferry_replay_size(ferry_replay *replay, int64_t deadline_ns, size_t *out_size,
                               ferry_error *error) {
    return call_for_count(replay, FERRY_REPLAY_SIZE, NULL, NULL, deadline_ns, out_size, error);
}

ferry_status ferry_replay_stats(ferry_replay *replay, int64_t deadline_ns, ferry_value **out_stats,
                                ferry_error *error) {
    return ferry_service_call(&replay->service, FERRY_REPLAY_STATS, NULL, NULL, deadline_ns,
                              out_stats, error);
}
