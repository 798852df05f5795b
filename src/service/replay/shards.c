#include "service/replay/shards.h"

#include "value/node.h"

ferry_status ferry_shards_sample(ferry_service *service, size_t batch_size, const double *beta,
                                 ferry_open_sample_fn open, int64_t deadline_ns,
                                 ferry_value **out_sample, ferry_error *error) {
    ferry_value *rows = ferry_int_create((int64_t)FERRY_MIN(batch_size, INT64_MAX));
    ferry_value *exponent = beta ? ferry_float_create(*beta) : ferry_none_create();
    ferry_value *reply = NULL;
    FERRY_TRY(ferry_service_call(service, FERRY_REPLAY_SAMPLE, FERRY_ARGS(rows, exponent),
                                 deadline_ns, &reply, error));
    if (service->client) {
        return open(service, reply, out_sample, error);
    }
    *out_sample = reply;
    return FERRY_OK;
}

static ferry_status call_for_count(ferry_service *service, size_t operation,
                                   ferry_service_args args, int64_t deadline_ns, size_t *out_count,
                                   ferry_error *error) {
    ferry_value *reply = NULL;
    ferry_status status = ferry_service_call(service, operation, args, deadline_ns, &reply, error);
    if (status == FERRY_OK && (reply->kind != FERRY_KIND_INT || reply->integer < 0)) {
        return ferry_service_fail_reply(service, operation, reply, error);
    }
    if (out_count) {
        *out_count = (size_t)ferry_int_get(reply);
    }
    ferry_value_release(reply);
    return status;
}

ferry_status ferry_shards_update(ferry_service *service, const ferry_value *ids,
                                 const ferry_value *priorities, int64_t deadline_ns,
                                 size_t *out_count, ferry_error *error) {
    return call_for_count(service, FERRY_REPLAY_UPDATE,
                          FERRY_ARGS(ferry_value_retain(ids), ferry_value_retain(priorities)),
                          deadline_ns, out_count, error);
}

ferry_status ferry_shards_size(ferry_service *service, int64_t deadline_ns, size_t *out_size,
                               ferry_error *error) {
    return call_for_count(service, FERRY_REPLAY_SIZE, FERRY_NO_ARGS, deadline_ns, out_size, error);
}

ferry_status ferry_shards_stats(ferry_service *service, int64_t deadline_ns,
                                ferry_value **out_stats, ferry_error *error) {
    return ferry_service_call(service, FERRY_REPLAY_STATS, FERRY_NO_ARGS, deadline_ns, out_stats,
                              error);
}

ferry_status ferry_shards_choose(ferry_service *service, int64_t deadline_ns,
                                 ferry_service **out_shard, ferry_error *error) {
    atomic_fetch_add_explicit(&service->references, 1, memory_order_relaxed);
    *out_shard = service;
    return FERRY_OK;
}
