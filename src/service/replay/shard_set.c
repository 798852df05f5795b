#include "service/replay/shard_set.h"

#include "base/loop.h"
#include "base/system.h"
#include "rpc/client/replicas.h"
#include "value/node.h"

#include <float.h>
#include <unistd.h>

// How long a use waits for a dial that is under way, so that the first sample is from all shards
// and not from the quickest. A host that does not answer at all costs this once for each dial.
#define DIAL_GRACE_NS (2 * FERRY_SECOND)

#define FIRST_PAUSE_NS (FERRY_MILLISECOND / 4)
#define MAX_PAUSE_NS (20 * FERRY_MILLISECOND)

// With the lock.
static void drop_shards(ferry_shard_set *set) {
    FERRY_EACH_SHARD (shard, set) {
        ferry_value_release(shard->args);
        ferry_value_release(shard->reply);
        ferry_client_release(shard->client);
    }
    free(set->shards);
    set->shards = NULL;
    set->count = 0;
}

void ferry_shard_set_clear(ferry_shard_set *set) {
    ferry_lock();
    drop_shards(set);
    ferry_unlock();
}

FERRY_LETS_GO static ferry_status list_shards(ferry_shard_set *set, ferry_error *error) {
    ferry_client *client = set->service->client;
    drop_shards(set);
    FERRY_TRY(ferry_replicas_await_list(client, set->deadline_ns, error)
                  ?: ferry_loop_start(error));
    size_t count = ferry_replicas_count(client);
    if (!(set->shards = calloc(count, sizeof *set->shards))) {
        return ferry_fail_memory(error, "a list of shards");
    }
    for (; set->count < count; set->count++) {
        FERRY_TRY(
            ferry_replicas_client(client, set->count, &set->shards[set->count].client, error));
    }
    set->mark = ferry_replicas_version(client);
    return FERRY_OK;
}

static void dial(ferry_client *client, int64_t now_ns) {
    ferry_subchannel *subchannel = &client->subchannel;
    if (!subchannel->connection && !subchannel->dialer && !client->is_closed &&
        !client->loss.code) {
        subchannel->next_dial_ns = FERRY_MAX(subchannel->next_dial_ns, now_ns); // When it begins.
        ferry_subchannel_dial(subchannel, false);
    }
}

// Waits for a dial that had begun by `now_ns`. A wrong token or certificate is no absence.
FERRY_LETS_GO static ferry_status await_dial(const ferry_shard_set *set, ferry_client *client,
                                             int64_t now_ns, ferry_error *error) {
    const ferry_subchannel *subchannel = &client->subchannel;
    int64_t until_ns = FERRY_MIN(subchannel->next_dial_ns + DIAL_GRACE_NS, set->deadline_ns);
    ferry_status status = FERRY_OK;
    while (status == FERRY_OK && subchannel->dialer && subchannel->next_dial_ns <= now_ns &&
           now_ns < until_ns) {
        status = ferry_wait(&client->changed, NULL, until_ns);
    }
    if (status != FERRY_OK && status != FERRY_DEADLINE_EXCEEDED) {
        return ferry_fail_wait(error, status, client->address_text);
    }
    ferry_status refusal = subchannel->connection ? FERRY_OK : subchannel->dial_error.code;
    return refusal == FERRY_OK || refusal == FERRY_UNAVAILABLE ||
                   refusal == FERRY_RESOURCE_EXHAUSTED || refusal == FERRY_DEADLINE_EXCEEDED
               ? FERRY_OK
               : ferry_client_fail_unsent(client, refusal, error);
}

FERRY_LETS_GO static ferry_status look(ferry_shard_set *set, bool *out_has_any,
                                       ferry_error *error) {
    FERRY_TRY(list_shards(set, error));
    int64_t now_ns = ferry_now_ns();
    FERRY_EACH_SHARD (shard, set) {
        ferry_subchannel_poll(&shard->client->subchannel); // An idle client has not seen a loss.
        dial(shard->client, now_ns);
    }
    FERRY_EACH_SHARD (shard, set) {
        FERRY_TRY(await_dial(set, shard->client, now_ns, error));
    }
    FERRY_EACH_SHARD (shard, set) {
        shard->is_there = ferry_shard_is_there(shard->client);
        *out_has_any |= shard->is_there;
        int64_t dialled_ns = shard->is_there ? shard->client->subchannel.next_dial_ns : -1;
        set->mark = ferry_hash_word(set->mark, (uint64_t)dialled_ns);
    }
    return FERRY_OK;
}

static ferry_status fail_away(const ferry_shard_set *set, ferry_status status, ferry_error *error) {
    const ferry_client *first = set->count > 0 ? set->shards[0].client : NULL;
    const ferry_error *why =
        first && first->subchannel.dial_error.code ? &first->subchannel.dial_error : &set->loss;
    return ferry_fail(error, status, "no shard of the %s at %s answered within %s (%s)",
                      set->service->type->noun, set->service->client->address_text,
                      status == FERRY_UNAVAILABLE ? ferry_option("connect_timeout")
                                                  : "the deadline",
                      why->code ? why->message : "still connecting");
}

FERRY_LETS_GO static ferry_status pause_for(ferry_shard_set *set, const char *awaited,
                                            ferry_error *error) {
    int64_t now_ns = ferry_now_ns();
    if (now_ns >= set->deadline_ns) {
        return awaited && !set->away_since_ns
                   ? ferry_fail_wait(error, FERRY_DEADLINE_EXCEEDED, awaited)
                   : fail_away(set, FERRY_DEADLINE_EXCEEDED, error);
    }
    if (set->away_since_ns &&
        now_ns - set->away_since_ns >= set->service->client->connect_timeout_ns) {
        return fail_away(set, FERRY_UNAVAILABLE, error);
    }
    ferry_condition never = {0};
    ferry_status status =
        ferry_wait(&never, NULL, FERRY_MIN(now_ns + set->pause_ns, set->deadline_ns));
    set->pause_ns = FERRY_MIN(2 * set->pause_ns, MAX_PAUSE_NS);
    if (status != FERRY_OK && status != FERRY_DEADLINE_EXCEEDED) {
        return ferry_fail_wait(error, status, awaited ?: "a shard");
    }
    return ferry_now_ns() < set->deadline_ns ? FERRY_OK : pause_for(set, awaited, error);
}

ferry_status ferry_shard_set_refresh(ferry_shard_set *set, const char *awaited,
                                     ferry_error *error) {
    ferry_status status = FERRY_OK;
    ferry_lock();
    for (bool has_any = false; status == FERRY_OK && !has_any;) {
        status = set->pause_ns ? pause_for(set, awaited, error) : FERRY_OK;
        set->pause_ns = set->pause_ns ?: FIRST_PAUSE_NS;
        set->away_since_ns = set->away_since_ns ?: ferry_now_ns();
        status = status ?: look(set, &has_any, error);
    }
    ferry_unlock();
    return status;
}

// A call that the connection's end has left unsent would wait for the shard to return.
FERRY_LETS_GO static ferry_status await_reply(ferry_shard *shard, ferry_error *error) {
    ferry_future *future = shard->future;
    while (future->client) {
        if (future->queued && !ferry_shard_is_there(shard->client)) {
            ferry_error cause;
            ferry_fail(&cause, FERRY_UNAVAILABLE, "lost the connection to %s",
                       shard->client->address_text);
            ferry_future_give_up(future, &cause);
            break;
        }
        ferry_status status = ferry_future_wait_once(future, ferry_deadline_after(MAX_PAUSE_NS));
        if (status != FERRY_OK && status != FERRY_DEADLINE_EXCEEDED) {
            ferry_fail_wait(error, status, shard->client->address_text);
            error->may_have_run = true;
            return status;
        }
    }
    return ferry_future_result(future, &shard->reply, NULL, error);
}

ferry_status ferry_shard_set_ask(ferry_shard_set *set, size_t operation, ferry_error *error) {
    ferry_request request = {.method = set->service->bindings[operation].remote_name,
                             .deadline_ns = FERRY_MAX(set->deadline_ns, 1)};
    ferry_status status = FERRY_OK;
    set->loss.may_have_run = false;
    FERRY_EACH_SHARD (shard, set) {
        ferry_value_release(shard->reply);
        shard->reply = NULL;
        request.args = shard->args;
        if (status == FERRY_OK && shard->is_there && shard->args) {
            status = ferry_client_submit(shard->client, &request, &shard->future, error);
        }
    }
    ferry_lock();
    FERRY_EACH_SHARD (shard, set) {
        ferry_error cause;
        ferry_status outcome =
            shard->future && status == FERRY_OK ? await_reply(shard, &cause) : FERRY_OK;
        if (outcome == FERRY_UNAVAILABLE) {
            shard->is_there = false;
            set->loss = cause;
        } else if (outcome != FERRY_OK) {
            status = ferry_fail_with(error, &cause);
        }
        if (shard->future) {
            shard->future->is_reported = true;
            ferry_future_cancel(shard->future);
            ferry_future_release(shard->future);
        }
        ferry_value_release(shard->args);
        shard->args = NULL;
        shard->future = NULL;
        set->away_since_ns = shard->reply ? 0 : set->away_since_ns;
    }
    ferry_unlock();
    return status;
}

ferry_status ferry_shard_set_ask_all(ferry_shard_set *set, size_t operation, ferry_value *args,
                                     ferry_error *error) {
    if (!args) {
        return ferry_fail_memory(error, "a call's arguments");
    }
    FERRY_EACH_SHARD (shard, set) {
        shard->args = ferry_value_retain(args);
    }
    ferry_value_release(args);
    return ferry_shard_set_ask(set, operation, error);
}

// The places in the result of "mass".
enum {
    MASS_SIZE,
    MASS_MIN_SIZE,
    MASS_TOTAL,
    MASS_ALPHA,
    MASS_BETA,
    MASS_SAMPLES_PER_INSERT,
    MASS_LENGTH
};

static bool is_mass(const ferry_value *reply) {
    bool is_valid = ferry_is_tuple_of(reply, MASS_LENGTH);
    for (size_t index = 0; is_valid && index < MASS_LENGTH; index++) {
        const ferry_value *item = reply->items[index];
        is_valid = index < MASS_TOTAL
                       ? item->kind == FERRY_KIND_INT &&
                             (uint64_t)item->integer <= FERRY_REPLAY_MAX_CAPACITY
                       : item->kind == FERRY_KIND_FLOAT && item->real >= 0 && item->real <= DBL_MAX;
    }
    return is_valid;
}

static ferry_status check_fit(const ferry_shard *shard, const ferry_shard *first,
                              ferry_error *error) {
    ferry_value *const *own = shard->reply->items;
    if (own[MASS_SAMPLES_PER_INSERT]->real > 0) {
        return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                          "the shard at %s has samples_per_insert, and shards with limiters could "
                          "block each other; remove it, or connect to that address alone",
                          shard->client->address_text);
    }
    for (size_t place = MASS_ALPHA; place <= MASS_BETA; place++) {
        if (own[place]->real != first->reply->items[place]->real) {
            return ferry_fail(error, FERRY_FAILED_PRECONDITION,
                              "shards must have the same %s, but it is %g at %s and %g at %s",
                              place == MASS_ALPHA ? "alpha" : "beta",
                              first->reply->items[place]->real, first->client->address_text,
                              own[place]->real, shard->client->address_text);
        }
    }
    return FERRY_OK;
}

ferry_status ferry_shard_set_survey(ferry_shard_set *set, ferry_error *error) {
    FERRY_TRY(ferry_shard_set_ask_all(set, FERRY_REPLAY_MASS, ferry_tuple_create(0, NULL), error));
    const ferry_shard *first = NULL;
    set->min_size = 1;
    FERRY_EACH_SHARD (shard, set) {
        if (!shard->reply) {
            continue;
        }
        if (!is_mass(shard->reply)) {
            return ferry_service_fail_reply(set->service, FERRY_REPLAY_MASS,
                                            ferry_value_retain(shard->reply), error);
        }
        first = first ?: shard;
        FERRY_TRY(check_fit(shard, first, error));
        ferry_value *const *own = shard->reply->items;
        shard->size = (size_t)own[MASS_SIZE]->integer;
        shard->mass = own[MASS_TOTAL]->real;
        set->min_size = FERRY_MAX(set->min_size, (size_t)own[MASS_MIN_SIZE]->integer);
        set->beta = own[MASS_BETA]->real;
    }
    return FERRY_OK;
}

ferry_status ferry_shard_set_open(ferry_shard_set *set, ferry_error *error) {
    ferry_selector *selector = ferry_selector_of(set->service);
    do {
        FERRY_TRY(ferry_shard_set_refresh(set, NULL, error));
        if (atomic_load(&selector->surveyed_mark) == set->mark) {
            return FERRY_OK;
        }
        FERRY_TRY(ferry_shard_set_survey(set, error));
    } while (ferry_shard_set_count_there(set) == 0);
    atomic_store(&selector->surveyed_mark, set->mark);
    return FERRY_OK;
}

ferry_shard *ferry_shard_set_pick(ferry_shard_set *set, size_t turn) {
    turn %= FERRY_MAX(ferry_shard_set_count_there(set), 1);
    FERRY_EACH_SHARD (shard, set) {
        if (shard->is_there && turn-- == 0) {
            return shard;
        }
    }
    return NULL;
}

// Objects and processes begin at different shards, so that those that add once spread out.
ferry_shard *ferry_shard_set_next(ferry_shard_set *set) {
    static atomic_size_t object_count;
    atomic_size_t *next = &ferry_selector_of(set->service)->next_shard;
    if (atomic_load(next) == 0) {
        atomic_store(next, atomic_fetch_add(&object_count, 1) + 1);
    }
    size_t start = (size_t)(ferry_hash_word(0, (uint64_t)getpid()) >> 33);
    return ferry_shard_set_pick(set, start + atomic_fetch_add(next, 1));
}

ferry_status ferry_shard_connect(const ferry_shard_set *set, const ferry_shard *shard,
                                 ferry_service **out_service, ferry_error *error) {
    const char *method = set->service->bindings[FERRY_REPLAY_STATS].remote_name;
    char *name = strndup(method, (size_t)(strrchr(method, '.') - method));
    ferry_status status =
        name ? ferry_service_create(set->service->type, shard->client, name, out_service, error)
             : ferry_fail_memory(error, "a shard's name");
    free(name);
    if (status == FERRY_OK) {
        ferry_lock();
        shard->client->references++;
        (*out_service)->holds_client = true;
        ferry_unlock();
    }
    return status;
}
