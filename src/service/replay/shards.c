#include "service/replay/shards.h"

#include "service/replay/shard_set.h"
#include "value/node.h"

ferry_status ferry_shards_sample(ferry_service *service, size_t batch_size, const double *beta,
                                 ferry_open_sample_fn open, int64_t deadline_ns,
                                 ferry_value **out_sample, ferry_error *error) {
    if (ferry_is_sharded(service)) {
        ferry_shard_set set = FERRY_SHARD_SET(service, deadline_ns);
        ferry_status status =
            ferry_shard_set_sample(&set, batch_size, beta, open, out_sample, error);
        ferry_shard_set_clear(&set);
        return status;
    }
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

// Calls every shard that is there, until one has answered. Takes over `args`.
static ferry_status ask_all(ferry_shard_set *set, size_t operation, ferry_value *args,
                            ferry_error *error) {
    ferry_status status;
    do {
        status = ferry_shard_set_open(set, error)
                     ?: ferry_shard_set_ask_all(set, operation, ferry_value_retain(args), error);
    } while (status == FERRY_OK && ferry_shard_set_count_there(set) == 0);
    ferry_value_release(args);
    return status;
}

static ferry_status add_count(ferry_service *service, size_t operation, const ferry_value *reply,
                              size_t *count, ferry_error *error) {
    *count += (size_t)ferry_int_get(reply);
    return reply->kind == FERRY_KIND_INT && reply->integer >= 0
               ? FERRY_OK
               : ferry_service_fail_reply(service, operation, ferry_value_retain(reply), error);
}

// Adds up what the shards count.
static ferry_status ask_for_count(ferry_service *service, size_t operation, ferry_service_args args,
                                  int64_t deadline_ns, size_t *count, ferry_error *error) {
    ferry_shard_set set = FERRY_SHARD_SET(service, deadline_ns);
    ferry_status status =
        ask_all(&set, operation, ferry_tuple_create(args.count, args.items), error);
    FERRY_EACH_SHARD (shard, &set) {
        status = status || !shard->reply
                     ? status
                     : add_count(service, operation, shard->reply, count, error);
    }
    ferry_shard_set_clear(&set);
    return status;
}

static ferry_status call_for_count(ferry_service *service, size_t operation,
                                   ferry_service_args args, int64_t deadline_ns, size_t *out_count,
                                   ferry_error *error) {
    size_t count = 0;
    ferry_value *reply = NULL;
    ferry_status status = ferry_is_sharded(service) ? ask_for_count(service, operation, args, deadline_ns, &count, error)
        : ferry_service_call(service, operation, args, deadline_ns, &reply, error) ?: add_count(service, operation, reply, &count, error);
    ferry_value_release(reply);
    if (out_count) {
        *out_count = count;
    }
    return status;
}

// Every shard gets every id, and skips those of the others. So an id finds its shard through any
// client, and wherever that shard has been loaded.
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

static bool is_summed(const char *key) {
    static const char *const keys[] = {"size", "capacity", "added", "sampled", "steps", "bytes"};
    for (size_t index = 0; index < FERRY_LENGTH(keys); index++) {
        if (strcmp(key, keys[index]) == 0) {
            return true;
        }
    }
    return false;
}

// Counts add up, other numbers give their largest, and the rest is as `first` has it.
static ferry_value *combine(const ferry_shard_set *set, const char *key, const ferry_value *first) {
    uint64_t sum = 0;
    const ferry_value *largest = first;
    FERRY_EACH_SHARD (shard, set) {
        const ferry_value *own = shard->reply ? ferry_map_find(shard->reply, key) : NULL;
        if (own && ferry_is_number(own) && ferry_is_number(first)) {
            sum += (uint64_t)ferry_int_get(own);
            largest = ferry_real_of(own) > ferry_real_of(largest) ? own : largest;
        }
    }
    return is_summed(key) ? ferry_int_create((int64_t)sum) : ferry_value_retain(largest);
}

static bool is_stats(const ferry_value *reply) {
    bool is_valid = reply->kind == FERRY_KIND_MAP;
    for (size_t index = 0; is_valid && index < reply->size; index++) {
        is_valid = ferry_map_key(reply, index)->kind == FERRY_KIND_STRING;
    }
    return is_valid;
}

static ferry_status combine_stats(const ferry_shard_set *set, ferry_value **out_stats,
                                  ferry_error *error) {
    const ferry_value *first = NULL;
    FERRY_EACH_SHARD (shard, set) {
        if (shard->reply && !is_stats(shard->reply)) {
            return ferry_service_fail_reply(set->service, FERRY_REPLAY_STATS,
                                            ferry_value_retain(shard->reply), error);
        }
        first = first ?: shard->reply;
    }
    ferry_value *whole = first ? ferry_container_create_like(first) : NULL;
    for (size_t index = 0; whole && index < whole->size; index++) {
        *ferry_item_place(whole, index) = combine(
            set, (const char *)ferry_map_key(first, index)->data, *ferry_item_place(first, index));
    }
    ferry_value *each = ferry_container_create(FERRY_KIND_MAP, set->count);
    for (size_t index = 0; each && index < set->count; index++) {
        each->items[2 * index] = ferry_string_create(set->shards[index].client->address_text);
        each->items[2 * index + 1] =
            ferry_value_retain(set->shards[index].reply ?: ferry_none_create());
    }
    *out_stats =
        ferry_stats_join(ferry_container_finish(whole),
                         FERRY_MAP(ferry_string_create("shards"), ferry_container_finish(each)));
    return *out_stats ? FERRY_OK : ferry_fail_memory(error, "a result");
}

ferry_status ferry_shards_stats(ferry_service *service, int64_t deadline_ns,
                                ferry_value **out_stats, ferry_error *error) {
    if (!ferry_is_sharded(service)) {
        return ferry_service_call(service, FERRY_REPLAY_STATS, FERRY_NO_ARGS, deadline_ns,
                                  out_stats, error);
    }
    ferry_shard_set set = FERRY_SHARD_SET(service, deadline_ns);
    ferry_status status = ask_all(&set, FERRY_REPLAY_STATS, ferry_tuple_create(0, NULL), error)
                              ?: combine_stats(&set, out_stats, error);
    ferry_shard_set_clear(&set);
    return status;
}

// Another shard gets the insert only if the first cannot have run it.
static ferry_status insert_somewhere(ferry_shard_set *set, size_t operation,
                                     const ferry_value *args, ferry_error *error) {
    for (;;) {
        FERRY_TRY(ferry_shard_set_open(set, error));
        ferry_shard *shard = ferry_shard_set_next(set);
        shard->args = ferry_value_retain(args);
        FERRY_TRY(ferry_shard_set_ask(set, operation, error));
        if (shard->reply || set->loss.may_have_run) {
            return shard->reply ? FERRY_OK : ferry_fail_with(error, &set->loss);
        }
    }
}

ferry_status ferry_shards_insert(ferry_service *service, size_t operation, ferry_service_args args,
                                 int64_t deadline_ns, ferry_error *error) {
    if (!ferry_is_sharded(service)) {
        return ferry_service_call(service, operation, args, deadline_ns, NULL, error);
    }
    ferry_shard_set set = FERRY_SHARD_SET(service, deadline_ns);
    ferry_value *tuple = ferry_tuple_create(args.count, args.items);
    ferry_status status = tuple ? insert_somewhere(&set, operation, tuple, error)
                                : ferry_fail_memory(error, "a call's arguments");
    ferry_value_release(tuple);
    ferry_shard_set_clear(&set);
    return status;
}

// The next shard in turn that has items, or the next of all if none has.
static ferry_status choose_filled(ferry_shard_set *set, ferry_shard **out_shard,
                                  ferry_error *error) {
    do {
        FERRY_TRY(ferry_shard_set_refresh(set, NULL, error) ?: ferry_shard_set_survey(set, error));
    } while (ferry_shard_set_count_there(set) == 0);
    ferry_shard *any = NULL;
    FERRY_EACH_SHARD (shard, set) {
        any = shard->is_there ? shard : any;
        shard->is_there &= shard->size > 0;
    }
    *out_shard = ferry_shard_set_next(set) ?: any;
    return FERRY_OK;
}

// The first shard counts the turns, so that they go round among all processes.
static ferry_status choose_in_turn(ferry_shard_set *set, size_t operation, ferry_shard **out_shard,
                                   ferry_error *error) {
    ferry_shard *first = NULL;
    do {
        FERRY_TRY(ferry_shard_set_open(set, error));
        first = ferry_shard_set_pick(set, 0);
        first->args = ferry_tuple_create(0, NULL);
        FERRY_TRY(first->args ? ferry_shard_set_ask(set, operation, error)
                              : ferry_fail_memory(error, "a call's arguments"));
    } while (!first->reply);
    *out_shard = ferry_shard_set_pick(set, (size_t)ferry_int_get(first->reply));
    return FERRY_OK;
}

// Without a `turn_operation`, it chooses a shard that has items.
static ferry_status choose(ferry_service *service, const size_t *turn_operation,
                           int64_t deadline_ns, ferry_service **out_shard, ferry_error *error) {
    if (!ferry_is_sharded(service)) {
        atomic_fetch_add_explicit(&service->references, 1, memory_order_relaxed);
        *out_shard = service;
        return FERRY_OK;
    }
    ferry_shard_set set = FERRY_SHARD_SET(service, deadline_ns);
    ferry_shard *shard = NULL;
    ferry_status status = turn_operation ? choose_in_turn(&set, *turn_operation, &shard, error)
                                         : choose_filled(&set, &shard, error);
    status = status ?: ferry_shard_connect(&set, shard, out_shard, error);
    ferry_shard_set_clear(&set);
    return status;
}

ferry_status ferry_shards_choose(ferry_service *service, size_t turn_operation, int64_t deadline_ns,
                                 ferry_service **out_shard, ferry_error *error) {
    return choose(service, &turn_operation, deadline_ns, out_shard, error);
}

ferry_status ferry_shards_choose_filled(ferry_service *service, int64_t deadline_ns,
                                        ferry_service **out_shard, ferry_error *error) {
    return choose(service, NULL, deadline_ns, out_shard, error);
}

bool ferry_shards_is_away(const ferry_service *shard) {
    ferry_lock();
    bool is_away = !ferry_shard_is_there(shard->client);
    ferry_unlock();
    return is_away;
}
