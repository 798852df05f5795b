// A sample from several shards, drawn as from one buffer.
//
// The shards' masses lie end to end, and the batch's strata are laid over that whole. Each shard
// then draws the rows that fell to it, and weighs them against its own least mass. So an item is as
// likely as in one buffer, and one factor for each shard makes the weights those of the batch.
#include "service/replay/shard_set.h"

#include "base/system.h"
#include "service/replay/layout.h"
#include "value/collate/collate.h"
#include "value/keys.h"

#include <float.h>

// Keeps the sum of the shards' masses finite.
static double scaled_mass(const ferry_shard *shard, double greatest) {
    return shard->is_there ? shard->mass / greatest : 0;
}

// Gives each shard the `args` for its share of the rows, unless there is an `*out_awaited`.
static ferry_status share_rows(ferry_shard_set *set, size_t rows, double beta,
                               const char **out_awaited, ferry_error *error) {
    size_t size = 0;
    double greatest = 0;
    FERRY_EACH_SHARD (shard, set) {
        size += shard->is_there ? shard->size : 0;
        greatest = FERRY_MAX(greatest, scaled_mass(shard, 1));
    }
    *out_awaited = size < set->min_size ? "the shards to hold min_size items"
                   : greatest == 0      ? "an item with a priority above 0"
                                        : NULL;
    if (*out_awaited) {
        return FERRY_OK;
    }
    uint64_t bits;
    FERRY_TRY(ferry_random_fill(&bits, sizeof bits, error));
    double offset = (double)(bits >> 11) * 0x1p-53;
    double total = 0;
    FERRY_EACH_SHARD (shard, set) {
        total += scaled_mass(shard, greatest);
    }
    double passed = 0;
    size_t given = 0;
    FERRY_EACH_SHARD (shard, set) {
        passed += scaled_mass(shard, greatest);
        size_t end = FERRY_MIN((size_t)(passed / total * (double)rows + offset), rows);
        if (end > given &&
            !(shard->args = FERRY_TUPLE(ferry_int_create((int64_t)(end - given)),
                                        ferry_float_create(beta), ferry_bool_create(true)))) {
            return ferry_fail_memory(error, "a call's arguments");
        }
        given = end;
    }
    return FERRY_OK;
}

static bool is_numbers(const ferry_value *value, ferry_dtype dtype) {
    return value->kind == FERRY_KIND_TENSOR && value->dtype == dtype && value->rank == 1;
}

// Replaces a column of Python ints with floats, as a buffer does once it gets a float. One that
// floats would round stays, and is refused later.
static void widen(ferry_value **column) {
    size_t rows = (size_t)(*column)->shape[0];
    ferry_value *floats = ferry_vector_create(FERRY_DTYPE_FLOAT64, rows);
    if (!floats) {
        return;
    }
    floats->is_from_numbers = true;
    for (size_t row = 0; row < rows; row++) {
        int64_t integer;
        memcpy(&integer, (*column)->data + row * sizeof integer, sizeof integer);
        if (!ferry_int_has_bits(integer, DBL_MANT_DIG)) {
            ferry_value_release(floats);
            return;
        }
        floats->is_from_numbers &= ferry_int_has_bits(integer, FLT_MANT_DIG);
        ((double *)floats->data)[row] = (double)integer;
    }
    ferry_value_release(*column);
    *column = floats;
}

// Calls `visit` for the places at which both nests have a tensor.
static void pair_tensors(ferry_value **place, const ferry_value *other,
                         void (*visit)(ferry_value **place, const ferry_value *other)) {
    ferry_value *own = *place;
    if (!other || own->kind != other->kind) {
        return;
    }
    if (own->kind == FERRY_KIND_TENSOR) {
        visit(place, other);
    }
    ferry_key_index *keys = NULL;
    for (size_t index = 0; ferry_is_container(own) && own->size == other->size && index < own->size;
         index++) {
        pair_tensors(ferry_item_place(own, index),
                     own->kind == FERRY_KIND_MAP
                         ? ferry_map_look_up(other, ferry_map_key(own, index), &keys)
                         : other->items[index],
                     visit);
    }
    free(keys);
}

static void follow_floats(ferry_value **place, const ferry_value *other) {
    if ((*place)->is_from_numbers && is_numbers(*place, FERRY_DTYPE_INT64) &&
        is_numbers(other, FERRY_DTYPE_FLOAT64)) {
        widen(place);
    }
}

static void copy_mark(ferry_value **place, const ferry_value *other) {
    (*place)->is_from_numbers = other->is_from_numbers;
}

static void share_mark(ferry_value **place, const ferry_value *other) {
    (*place)->is_from_numbers &= other->is_from_numbers;
}

typedef struct parts {
    size_t count;
    ferry_value **samples;
    const ferry_shard **shards;
} parts;

static double least_mass_of(const ferry_shard *shard) {
    return shard->reply->items[1]->real;
}

static ferry_value *weights_of(const ferry_value *sample) {
    return sample->items[sample->size - 1];
}

static ferry_status open_parts(const ferry_shard_set *set, ferry_open_sample_fn open, parts *out,
                               ferry_error *error) {
    FERRY_EACH_SHARD (shard, set) {
        const ferry_value *reply = shard->reply;
        if (!reply) {
            continue;
        }
        bool is_valid = ferry_is_tuple_of(reply, 2) && reply->items[1]->kind == FERRY_KIND_FLOAT &&
                        least_mass_of(shard) > 0;
        if (is_valid) {
            FERRY_TRY(open(set->service, ferry_value_retain(reply->items[0]),
                           &out->samples[out->count], error));
            out->shards[out->count] = shard;
            is_valid = is_numbers(weights_of(out->samples[out->count++]), FERRY_DTYPE_FLOAT32);
        }
        if (!is_valid) {
            return ferry_service_fail_reply(set->service, FERRY_REPLAY_SAMPLE,
                                            ferry_value_retain(reply), error);
        }
    }
    return FERRY_OK;
}

// Gives all parts the same dtypes, or fails.
static ferry_status reconcile(const parts *all, ferry_error *error) {
    ferry_value **samples = all->samples;
    for (size_t index = 1; index < all->count; index++) {
        pair_tensors(&samples[0], samples[index], follow_floats);
    }
    for (size_t index = 0; index < all->count; index++) {
        pair_tensors(&samples[index], samples[0], follow_floats);
        ferry_error cause;
        ferry_status status = ferry_form_add(&(ferry_form){0}, samples[index], FERRY_COLLATE_CONCAT,
                                             NULL, "sample", &cause)
                                  ?: ferry_values_agree(samples[0], samples[index],
                                                        FERRY_COLLATE_CONCAT, "sample", &cause);
        if (status != FERRY_OK) {
            return ferry_fail(
                error, status == FERRY_RESOURCE_EXHAUSTED ? status : FERRY_FAILED_PRECONDITION,
                "the shards at %s and %s hold unlike items: %s",
                all->shards[0]->client->address_text, all->shards[index]->client->address_text,
                cause.message);
        }
    }
    return FERRY_OK;
}

static ferry_status join(const parts *all, double beta, ferry_value **out_sample,
                         ferry_error *error) {
    if (all->count == 1) {
        *out_sample = ferry_value_retain(all->samples[0]);
        return FERRY_OK;
    }
    FERRY_TRY(reconcile(all, error));
    ferry_value *joined = ferry_values_join((const ferry_value *const *)all->samples, all->count,
                                            FERRY_COLLATE_CONCAT);
    if (!joined) {
        return ferry_fail_memory(error, "a sample");
    }
    double least = DBL_MAX;
    for (size_t index = 0; index < all->count; index++) {
        pair_tensors(&joined, all->samples[index], index == 0 ? copy_mark : share_mark);
        least = FERRY_MIN(least, least_mass_of(all->shards[index]));
    }
    float *weight = (float *)weights_of(joined)->data;
    for (size_t index = 0; index < all->count; index++) {
        float factor = ferry_weight_of(least_mass_of(all->shards[index]), least, beta);
        for (int64_t left = weights_of(all->samples[index])->shape[0]; left > 0; left--) {
            *weight++ *= factor;
        }
    }
    *out_sample = joined;
    return FERRY_OK;
}

static ferry_status join_replies(const ferry_shard_set *set, double beta, ferry_open_sample_fn open,
                                 ferry_value **out_sample, ferry_error *error) {
    parts all = {.samples = calloc(set->count, sizeof(ferry_value *)),
                 .shards = calloc(set->count, sizeof(ferry_shard *))};
    ferry_status status = all.samples && all.shards ? open_parts(set, open, &all, error)
                                                          ?: join(&all, beta, out_sample, error)
                                                    : ferry_fail_memory(error, "a sample");
    for (size_t index = 0; index < all.count; index++) {
        ferry_value_release(all.samples[index]);
    }
    free(all.samples);
    free(all.shards);
    return status;
}

ferry_status ferry_shard_set_sample(ferry_shard_set *set, size_t rows, const double *beta,
                                    ferry_open_sample_fn open, ferry_value **out_sample,
                                    ferry_error *error) {
    if (rows == 0) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "batch_size must be an int above 0, not 0");
    }
    FERRY_TRY(ferry_sampling_check_size(rows, 0, error)
                  ?: ferry_check_exponent(beta ? *beta : 0, "beta", error));
    // If a shard leaves with its rows, the others' are no longer in proportion, so all draw again.
    for (const char *awaited = NULL;;) {
        ferry_status status =
            ferry_shard_set_refresh(set, awaited, error) ?: ferry_shard_set_survey(set, error);
        if (status == FERRY_DEADLINE_EXCEEDED && awaited && ferry_shard_set_count_there(set) > 0) {
            return ferry_fail_wait(error, status, awaited);
        }
        double exponent = beta ? *beta : set->beta;
        FERRY_TRY(status ?: share_rows(set, rows, exponent, &awaited, error));
        if (awaited) {
            continue;
        }
        size_t there_count = ferry_shard_set_count_there(set);
        FERRY_TRY(ferry_shard_set_ask(set, FERRY_REPLAY_SAMPLE, error));
        if (ferry_shard_set_count_there(set) == there_count) {
            return join_replies(set, exponent, open, out_sample, error);
        }
    }
}
