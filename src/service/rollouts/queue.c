// The public functions of a rollout queue, local or remote.
#include "service/rollouts/queue.h"

#include "value/codec.h"

ferry_status ferry_rollout_queue_create(size_t capacity, const ferry_rollout_queue_options *options,
                                        ferry_rollout_queue **out_queue, ferry_error *error) {
    if (capacity == 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "capacity must be at least 1");
    }
    size_t max_bytes = options ? options->max_bytes : 0;
    ferry_service *service = NULL;
    FERRY_TRY(ferry_service_create(&ferry_rollout_queue_type, NULL, NULL, &service, error));
    ferry_rollout_queue *queue = (ferry_rollout_queue *)service;
    queue->capacity = FERRY_MIN(capacity, (size_t)INT64_MAX);
    queue->max_bytes = FERRY_MIN(max_bytes ?: FERRY_DEFAULT_ROLLOUT_BYTES, (size_t)INT64_MAX);
    *out_queue = queue;
    return FERRY_OK;
}

ferry_status ferry_rollout_queue_connect(ferry_client *client, const char *name,
                                         ferry_rollout_queue **out_queue, ferry_error *error) {
    ferry_service *service = NULL;
    ferry_status status =
        ferry_service_create(&ferry_rollout_queue_type, client, name, &service, error);
    *out_queue = (ferry_rollout_queue *)service;
    return status;
}

void ferry_rollout_queue_destroy(ferry_rollout_queue *queue) {
    ferry_service_release((ferry_service *)queue);
}

ferry_status ferry_rollout_queue_mount(ferry_rollout_queue *queue, ferry_server *server,
                                       const char *name, ferry_error *error) {
    return ferry_service_mount(&queue->service, server, name, error);
}

static ferry_value *optional_int(const int64_t *number) {
    return number ? ferry_int_create(*number) : ferry_none_create();
}

static ferry_value *known_incarnation(ferry_rollout_queue *queue) {
    return ferry_int_create(atomic_load_explicit(&queue->known_incarnation, memory_order_relaxed));
}

static bool is_parcel(const ferry_value *value) {
    if (!ferry_is_tuple_of(value, 2) || value->items[0]->kind != FERRY_KIND_LIST) {
        return false;
    }
    const ferry_value *encodings = ferry_parcel_encodings(value);
    const ferry_value *labels = value->items[1];
    bool is = labels->kind == FERRY_KIND_TENSOR && labels->dtype == FERRY_DTYPE_INT64 &&
              labels->size == encodings->size * sizeof(ferry_rollout_label);
    for (size_t index = 0; is && index < encodings->size; index++) {
        is = encodings->items[index]->kind == FERRY_KIND_BYTES;
    }
    return is;
}

// Takes over the answer to a put, a get or a close. On FERRY_OK the caller owns its result, if it
// asks.
static ferry_status open_answer(ferry_rollout_queue *queue, ferry_rollout_operation operation,
                                ferry_value *answer, ferry_value **out_result, ferry_error *error) {
    const ferry_value *result = ferry_is_tuple_of(answer, 2) ? answer->items[1] : NULL;
    if (!result || answer->items[0]->kind != FERRY_KIND_INT ||
        !(result->kind == FERRY_KIND_NONE ||
          (operation == FERRY_ROLLOUTS_GET ? is_parcel(result)
                                           : result->kind == FERRY_KIND_BOOL))) {
        return ferry_service_fail_reply(&queue->service, operation, answer, error);
    }
    if (queue->service.client) {
        atomic_store_explicit(&queue->known_incarnation, answer->items[0]->integer,
                              memory_order_relaxed);
    }
    bool has_restarted = result->kind == FERRY_KIND_NONE;
    if (out_result && !has_restarted) {
        *out_result = ferry_value_retain(result);
    }
    ferry_value_release(answer);
    return has_restarted ? ferry_fail(error, FERRY_UNAVAILABLE,
                                      "the rollout queue has restarted, and forgotten the puts and "
                                      "gets since its last save; this call did nothing, and may be "
                                      "repeated")
                         : FERRY_OK;
}

ferry_status ferry_rollout_queue_put(ferry_rollout_queue *queue, const ferry_value *rollout,
                                     const int64_t *version, int64_t deadline_ns,
                                     ferry_error *error) {
    ferry_value *answer = NULL;
    FERRY_TRY(ferry_service_call(
        &queue->service, FERRY_ROLLOUTS_PUT,
        FERRY_ARGS(ferry_value_retain(rollout), optional_int(version), known_incarnation(queue)),
        deadline_ns, &answer, error));
    return open_answer(queue, FERRY_ROLLOUTS_PUT, answer, NULL, error);
}

static ferry_status decode_parcel(const ferry_value *parcel, ferry_value **out_taken,
                                  ferry_error *error) {
    const ferry_value *encodings = ferry_parcel_encodings(parcel);
    ferry_value *rollouts = ferry_container_create(FERRY_KIND_LIST, encodings->size);
    ferry_value *versions = ferry_container_create(FERRY_KIND_LIST, encodings->size);
    ferry_status status = FERRY_OK;
    for (size_t index = 0; rollouts && versions && status == FERRY_OK && index < encodings->size;
         index++) {
        const ferry_value *encoding = encodings->items[index];
        versions->items[index] = ferry_version_create(ferry_parcel_labels(parcel)[index].version);
        status = ferry_value_decode(encoding->data, encoding->size, NULL, &rollouts->items[index],
                                    error);
    }
    ferry_value *taken =
        FERRY_TUPLE(ferry_container_finish(rollouts), ferry_container_finish(versions));
    if (!taken) {
        return status ?: ferry_fail_memory(error, "rollouts");
    }
    *out_taken = taken;
    return FERRY_OK;
}

// On FERRY_OK `*out_taken` is still NULL if only stale rollouts were dropped.
static ferry_status try_get(ferry_rollout_queue *queue, size_t count,
                            const ferry_rollout_get_options *options, int64_t deadline_ns,
                            ferry_value **out_taken, ferry_delivery **out_delivery,
                            ferry_error *error) {
    ferry_value *answer = NULL;
    ferry_value *parcel = NULL;
    FERRY_TRY(ferry_service_take(
        &queue->service, FERRY_ROLLOUTS_GET,
        FERRY_ARGS(ferry_int_create((int64_t)FERRY_MIN(count, (size_t)INT64_MAX)),
                   optional_int(options->min_version), ferry_bool_create(options->has_delivery),
                   known_incarnation(queue)),
        deadline_ns, &answer, out_delivery, error));
    ferry_status status = open_answer(queue, FERRY_ROLLOUTS_GET, answer, &parcel, error);
    if (parcel && ferry_parcel_encodings(parcel)->size > 0) {
        status = decode_parcel(parcel, out_taken, error);
    }
    ferry_value_release(parcel);
    return status;
}

ferry_status ferry_rollout_queue_get(ferry_rollout_queue *queue, size_t count,
                                     const ferry_rollout_get_options *options, int64_t deadline_ns,
                                     ferry_value **out_taken, ferry_delivery **out_delivery,
                                     ferry_error *error) {
    options = options ?: &(const ferry_rollout_get_options){0};
    ferry_status status = FERRY_OK;
    while (status == FERRY_OK) {
        ferry_value *taken = NULL;
        ferry_delivery *delivery = NULL;
        status = try_get(queue, count, options, deadline_ns, &taken, &delivery, error);
        if (taken) {
            *out_taken = taken;
            *out_delivery = delivery;
            break;
        }
        ferry_delivery_give_back(delivery);
    }
    return status;
}

ferry_status ferry_rollout_queue_close(ferry_rollout_queue *queue, int64_t deadline_ns,
                                       ferry_error *error) {
    ferry_value *answer = NULL;
    FERRY_TRY(ferry_service_call(&queue->service, FERRY_ROLLOUTS_CLOSE,
                                 FERRY_ARGS(known_incarnation(queue)), deadline_ns, &answer,
                                 error));
    return open_answer(queue, FERRY_ROLLOUTS_CLOSE, answer, NULL, error);
}

ferry_status ferry_rollout_queue_stats(ferry_rollout_queue *queue, int64_t deadline_ns,
                                       ferry_value **out_stats, ferry_error *error) {
    return ferry_service_call(&queue->service, FERRY_ROLLOUTS_STATS, FERRY_NO_ARGS, deadline_ns,
                              out_stats, error);
}
