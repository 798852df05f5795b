// Version numbers mean something only within one store, so each local store has a random
// incarnation. A connected reader sends the one that its version came from as an operation's last
// argument, or 0 if it knows none, and gets (result, the store's incarnation).
#include "ferry/model_store.h"

#include "service/service.h"
#include "value/codec.h"
#include "value/path.h"

struct ferry_model_store {
    ferry_service service;
    // A tuple of the version and its weights, or NULL. It never changes, so a reader holds a
    // reference while it copies, and the last to let go frees a version that was replaced.
    ferry_value *latest;
    int64_t version;
    size_t size_bytes;
    size_t cost_bytes;
    // In a connected store, the incarnation of the latest weights, or else of the first answer.
    _Atomic int64_t known_incarnation;
};

enum {
    STATS,
    PUBLISH,
    LATEST,
    POLL
};

static ferry_model_store *store_of(ferry_service *service) {
    return (ferry_model_store *)service;
}

// Adds the incarnation to the job's result, if its caller gave one as argument number `index`.
static ferry_status add_incarnation(ferry_model_store *store, ferry_service_job *job, size_t index,
                                    ferry_error *error) {
    if (ferry_job_arg(job, index)->kind != FERRY_KIND_INT) {
        return FERRY_OK;
    }
    FERRY_TRY(ferry_service_choose_incarnation(&store->service, error));
    job->result = FERRY_TUPLE(job->result, ferry_int_create(store->service.incarnation));
    return job->result ? FERRY_OK : ferry_fail_memory(error, "a result");
}

static ferry_status run_stats(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    ferry_model_store *store = store_of(service);
    job->result =
        FERRY_MAP(ferry_string_create("version"), ferry_int_create(store->version),
                  ferry_string_create("bytes"), ferry_int_create((int64_t)store->size_bytes));
    return add_incarnation(store, job, 0, error);
}

static ferry_status plan_publish(ferry_service *service, ferry_service_job *job,
                                 ferry_error *error) {
    job->cost_bytes = ferry_cost_of(ferry_job_arg(job, 0)) + store_of(service)->cost_bytes;
    return FERRY_OK;
}

// Bytes are copied too, since a view of them would keep the whole message that they came in.
static ferry_value *copy_leaf(const ferry_value *leaf, const void *context) {
    return leaf->kind == FERRY_KIND_BYTES ? ferry_bytes_create(leaf->data, leaf->size)
                                          : ferry_value_copy(leaf);
}

static ferry_status run_publish(ferry_service *service, ferry_service_job *job,
                                ferry_error *error) {
    ferry_model_store *store = store_of(service);
    job->result = ferry_int_create(store->version + 1);
    ferry_value *latest = FERRY_TUPLE(ferry_value_retain(job->result),
                                      ferry_value_map(ferry_job_arg(job, 0), copy_leaf, NULL));
    ferry_extent extent;
    ferry_status status = latest ? ferry_value_measure(latest, &extent, error)
                                 : ferry_fail_memory(error, "a copy of the weights");
    status = status ?: add_incarnation(store, job, 1, error);
    if (status != FERRY_OK) {
        ferry_value_release(latest);
        return status;
    }
    size_t cost_bytes = ferry_cost_of(latest);
    // Under the lock, so that a forked child has one version or the other.
    ferry_lock();
    ferry_value *replaced = store->latest;
    store->latest = latest;
    store->version++;
    store->size_bytes = extent.size_bytes;
    store->cost_bytes = cost_bytes;
    ferry_unlock();
    ferry_value_release(replaced);
    job->wakes_waiters = true;
    return FERRY_OK;
}

// Whatever was published while a reader waited is new to it, even under a number that it saw before
// the store restarted.
static bool has_newer(const ferry_model_store *store, const ferry_service_job *job) {
    int64_t known = ferry_int_get(ferry_job_arg(job, 1));
    return store->latest &&
           (job->was_woken || store->version != ferry_int_get(ferry_job_arg(job, 0)) ||
            (known != 0 && known != ferry_service_incarnation(&store->service)));
}

static ferry_status plan_poll(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    const ferry_value *newer_than = ferry_job_arg(job, 0);
    if (newer_than->kind != FERRY_KIND_INT && newer_than->kind != FERRY_KIND_NONE) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "newer_than must be an int, not %s",
                          ferry_phrase_of(newer_than).text);
    }
    const ferry_model_store *store = store_of(service);
    job->cost_bytes = job->is_remote && has_newer(store, job) ? store->cost_bytes : 0;
    return FERRY_OK;
}

static ferry_status plan_latest(ferry_service *service, ferry_service_job *job,
                                ferry_error *error) {
    job->awaited = has_newer(store_of(service), job) ? NULL : "a newer version of the model";
    return plan_poll(service, job, error);
}

static ferry_status run_poll(ferry_service *service, ferry_service_job *job, ferry_error *error) {
    ferry_model_store *store = store_of(service);
    job->result = has_newer(store, job) ? ferry_value_retain(store->latest) : ferry_none_create();
    return add_incarnation(store, job, 1, error);
}

static const ferry_service_operation operations[] = {
    [STATS] = {"stats", "stats() gives the version and its bytes.", FERRY_PARAMETERS("incarnation"),
               0, NULL, run_stats},
    [PUBLISH] = {"publish", "publish(weights) gives their version.",
                 FERRY_PARAMETERS("weights", "incarnation"), 1, plan_publish, run_publish},
    [LATEST] = {"latest", "latest(newer_than=0) waits for (version, weights).",
                FERRY_PARAMETERS("newer_than", "incarnation"), 0, plan_latest, run_poll},
    [POLL] = {"poll", "poll(newer_than=0) gives (version, weights) or None.",
              FERRY_PARAMETERS("newer_than", "incarnation"), 0, plan_poll, run_poll},
};

static void clear(ferry_service *service) {
    ferry_value_release(store_of(service)->latest);
}

static const ferry_service_type type = {.noun = "model store",
                                        .size_bytes = sizeof(ferry_model_store),
                                        .operations = operations,
                                        .operation_count = FERRY_LENGTH(operations),
                                        .clear = clear};

ferry_status ferry_model_store_connect(ferry_client *client, const char *name,
                                       ferry_model_store **out_store, ferry_error *error) {
    ferry_service *service = NULL;
    ferry_status status = ferry_service_create(&type, client, name, &service, error);
    *out_store = store_of(service);
    return status;
}

ferry_status ferry_model_store_create(ferry_model_store **out_store, ferry_error *error) {
    return ferry_model_store_connect(NULL, NULL, out_store, error);
}

void ferry_model_store_destroy(ferry_model_store *store) {
    ferry_service_release((ferry_service *)store);
}

ferry_status ferry_model_store_mount(ferry_model_store *store, ferry_server *server,
                                     const char *name, ferry_error *error) {
    return ferry_service_mount(&store->service, server, name, error);
}

// Runs an operation, and takes over `argument`, which STATS does not have. A connected store sends
// `*incarnation`, or the one that it knows if that is 0, and on FERRY_OK leaves the answer's there.
static ferry_status call(ferry_model_store *store, size_t operation, ferry_value *argument,
                         int64_t *incarnation, int64_t deadline_ns, ferry_value **out_result,
                         ferry_error *error) {
    ferry_service *service = &store->service;
    if (!service->client) {
        return ferry_service_call(service, operation,
                                  operation == STATS ? FERRY_NO_ARGS : FERRY_ARGS(argument),
                                  deadline_ns, out_result, error);
    }
    ferry_value *known = ferry_int_create(*incarnation ?: store->known_incarnation);
    ferry_value *reply = NULL;
    FERRY_TRY(ferry_service_call(
        service, operation, operation == STATS ? FERRY_ARGS(known) : FERRY_ARGS(argument, known),
        deadline_ns, &reply, error));
    if (!ferry_is_tuple_of(reply, 2) || reply->items[1]->kind != FERRY_KIND_INT) {
        return ferry_service_fail_reply(service, operation, reply, error);
    }
    *incarnation = reply->items[1]->integer;
    atomic_compare_exchange_strong(&store->known_incarnation, &(int64_t){0}, *incarnation);
    *out_result = ferry_value_retain(reply->items[0]);
    ferry_value_release(reply);
    return FERRY_OK;
}

ferry_status ferry_model_store_publish(ferry_model_store *store, const ferry_value *weights,
                                       int64_t deadline_ns, int64_t *out_version,
                                       ferry_error *error) {
    ferry_value *version = NULL;
    ferry_status status = call(store, PUBLISH, ferry_value_retain(weights), &(int64_t){0},
                               deadline_ns, &version, error);
    if (status == FERRY_OK && ferry_value_kind(version) != FERRY_KIND_INT) {
        return ferry_service_fail_reply(&store->service, PUBLISH, version, error);
    }
    if (out_version) {
        *out_version = ferry_int_get(version);
    }
    ferry_value_release(version);
    return status;
}

static bool is_latest(const ferry_value *value) {
    return ferry_is_tuple_of(value, 2) &&
           ferry_value_kind(ferry_value_item(value, 0)) == FERRY_KIND_INT;
}

ferry_status ferry_model_store_fetch(ferry_model_store *store, int64_t newer_than, bool may_wait,
                                     int64_t *incarnation, int64_t deadline_ns,
                                     ferry_value **out_latest, ferry_error *error) {
    size_t operation = may_wait ? LATEST : POLL;
    int64_t held = *incarnation ?: store->known_incarnation;
    int64_t answered = held;
    ferry_value *latest = NULL;
    FERRY_TRY(call(store, operation, ferry_int_create(newer_than), &answered, deadline_ns, &latest,
                   error));
    if (!is_latest(latest) && !(operation == POLL && ferry_value_kind(latest) == FERRY_KIND_NONE)) {
        return ferry_service_fail_reply(&store->service, operation, latest, error);
    }
    *incarnation = held == 0 || is_latest(latest) ? answered : held;
    // A reader may write to what it gets, and a reply is a copy already.
    *out_latest = store->service.client ? ferry_value_retain(latest) : ferry_value_copy(latest);
    ferry_value_release(latest);
    return *out_latest ? FERRY_OK : ferry_fail_memory(error, "a copy of the weights");
}

static ferry_status fetch_as_one_reader(ferry_model_store *store, int64_t newer_than, bool may_wait,
                                        int64_t deadline_ns, ferry_value **out_latest,
                                        ferry_error *error) {
    int64_t incarnation = 0;
    ferry_status status = ferry_model_store_fetch(store, newer_than, may_wait, &incarnation,
                                                  deadline_ns, out_latest, error);
    if (status == FERRY_OK && is_latest(*out_latest)) {
        store->known_incarnation = incarnation;
    }
    return status;
}

ferry_status ferry_model_store_latest(ferry_model_store *store, int64_t newer_than,
                                      int64_t deadline_ns, ferry_value **out_latest,
                                      ferry_error *error) {
    return fetch_as_one_reader(store, newer_than, true, deadline_ns, out_latest, error);
}

ferry_status ferry_model_store_poll(ferry_model_store *store, int64_t newer_than,
                                    int64_t deadline_ns, ferry_value **out_latest,
                                    ferry_error *error) {
    return fetch_as_one_reader(store, newer_than, false, deadline_ns, out_latest, error);
}

ferry_status ferry_model_store_stats(ferry_model_store *store, int64_t deadline_ns,
                                     ferry_value **out_stats, ferry_error *error) {
    return call(store, STATS, NULL, &(int64_t){0}, deadline_ns, out_stats, error);
}
