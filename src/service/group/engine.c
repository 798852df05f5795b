// An engine aborts, hangs or mixes up data when its ranks differ in what they call. So every
// collective begins with the same step, a gather of envelopes, and all ranks plan the rest from it.
#include "service/group/engine.h"

#include "value/codec.h"

// Up to this many bytes of tensors on all ranks together, one gather beats a reduction a dtype.
#define MAX_GATHERED_BYTES (64 * FERRY_KIB)

typedef struct header {
    uint32_t kind;
    uint32_t detail;
    uint64_t size_bytes; // Of the encoded value, which follows if it fits.
    uint64_t bulk_bytes; // Of the tensors that the value has specs for.
} header;

#define ROOM_BYTES (FERRY_GROUP_ENVELOPE_BYTES - sizeof(header))

typedef struct engine_group {
    ferry_group group;
    ferry_group_engine engine;
    void *context;
} engine_group;

typedef struct progress {
    ferry_exchange exchange;
    size_t rank;
    const ferry_collective *collective;
    ferry_value *sent; // The value, or its outline.
    header header;
    ferry_value *envelopes;
    ferry_value **values; // Of each rank.
    bool is_in_step;      // Whether a failure is the same on every rank.
} progress;

static size_t count_tensor_bytes(const ferry_value *value) {
    size_t size_bytes = ferry_tensor_size_bytes(value);
    for (size_t index = 0; index < ferry_value_count(value); index++) {
        size_bytes += count_tensor_bytes(ferry_value_item(value, index));
    }
    return size_bytes;
}

static ferry_value *outline_leaf(const ferry_value *leaf, const void *unused) {
    return leaf->kind == FERRY_KIND_TENSOR ? ferry_spec_create(leaf->dtype, leaf->rank, leaf->shape)
                                           : ferry_value_retain(leaf);
}

static ferry_status prepare(progress *self) {
    const ferry_collective *collective = self->collective;
    size_t tensor_bytes =
        collective->kind == FERRY_ALL_REDUCE ? count_tensor_bytes(collective->value) : 0;
    bool is_bulk =
        tensor_bytes > FERRY_MAX(ROOM_BYTES, MAX_GATHERED_BYTES / self->exchange.world_size);
    self->sent = is_bulk ? ferry_value_map(collective->value, outline_leaf, NULL)
                         : ferry_value_retain(collective->value);
    self->values = calloc(self->exchange.world_size, sizeof(ferry_value *));
    if (!self->sent || !self->values) {
        return ferry_fail_memory(self->exchange.error, "a collective");
    }
    ferry_extent extent = {0};
    ferry_status status = ferry_value_measure(self->sent, &extent, self->exchange.error);
    self->header = (header){collective->kind, collective->detail, extent.size_bytes,
                            is_bulk ? tensor_bytes : 0};
    return status;
}

// Gathers `stride` bytes of each rank: `prefix` if there is one, the value if it fits, and zeros.
static ferry_status gather(progress *self, const header *prefix, size_t stride,
                           ferry_value **out_gathered) {
    const ferry_exchange *exchange = &self->exchange;
    ferry_value *input = ferry_vector_create(FERRY_DTYPE_UINT8, stride);
    *out_gathered = ferry_vector_create(FERRY_DTYPE_UINT8, stride * exchange->world_size);
    if (!input || !*out_gathered) {
        ferry_value_release(input);
        return ferry_fail_memory(exchange->error, "a gather");
    }
    size_t used = prefix ? sizeof *prefix : 0;
    if (prefix) {
        memcpy(input->data, prefix, used);
    }
    if (self->header.size_bytes <= stride - used) {
        ferry_value_encode(self->sent, input->data + used, NULL);
        used += self->header.size_bytes;
    }
    memset(input->data + used, 0, stride - used);
    ferry_status status = ferry_exchange_all_gather(exchange, input, *out_gathered);
    ferry_value_release(input);
    return status;
}

static const uint8_t *envelope_of(const progress *self, size_t rank) {
    return self->envelopes->data + rank * FERRY_GROUP_ENVELOPE_BYTES;
}

static header header_of(const progress *self, size_t rank) {
    header found;
    memcpy(&found, envelope_of(self, rank), sizeof found);
    return found;
}

// Also finds the size of the largest value.
static ferry_status compare_headers(progress *self, size_t *out_size_bytes) {
    for (size_t rank = 0; rank < self->exchange.world_size; rank++) {
        if (header_of(self, rank).size_bytes == 0) { // Every value has at least one.
            return ferry_fail(self->exchange.error, FERRY_UNAVAILABLE, "rank %zu has exited", rank);
        }
    }
    header first = header_of(self, 0);
    for (size_t rank = 0; rank < self->exchange.world_size; rank++) {
        header other = header_of(self, rank);
        ferry_status status = ferry_collectives_agree(
            &(ferry_collective){first.kind, first.detail, NULL},
            &(ferry_collective){other.kind, other.detail, NULL}, rank, self->exchange.error);
        if (status == FERRY_OK && other.size_bytes > SIZE_MAX / 4 / FERRY_MAX_WORLD_SIZE) {
            status = ferry_fail(self->exchange.error, FERRY_INVALID_ARGUMENT,
                                "rank %zu sent an envelope for %" PRIu64 " bytes", rank,
                                other.size_bytes);
        }
        if (status != FERRY_OK) {
            self->is_in_step = true;
            return status;
        }
        *out_size_bytes = FERRY_MAX(*out_size_bytes, other.size_bytes);
    }
    return FERRY_OK;
}

static ferry_status decode_each(progress *self, const uint8_t *bytes, size_t stride) {
    ferry_status status = FERRY_OK;
    for (size_t rank = 0; status == FERRY_OK && rank < self->exchange.world_size; rank++) {
        status = ferry_value_decode(bytes + rank * stride, header_of(self, rank).size_bytes, NULL,
                                    &self->values[rank], self->exchange.error);
    }
    return status;
}

static ferry_status fetch_from_root(progress *self) {
    const ferry_exchange *exchange = &self->exchange;
    size_t root = self->collective->detail;
    ferry_value *buffer = ferry_vector_create(FERRY_DTYPE_UINT8, header_of(self, root).size_bytes);
    if (!buffer) {
        return ferry_fail_memory(exchange->error, "a broadcast");
    }
    if (self->rank == root) {
        ferry_value_encode(self->sent, buffer->data, NULL);
    }
    ferry_status status = ferry_exchange_broadcast(exchange, buffer, root);
    if (status == FERRY_OK) {
        status = ferry_value_decode(buffer->data, buffer->size, buffer->buffer, &self->values[root],
                                    exchange->error);
    }
    ferry_value_release(buffer);
    return status;
}

static ferry_status fetch_values(progress *self, size_t size_bytes) {
    if (size_bytes <= ROOM_BYTES) {
        return decode_each(self, envelope_of(self, 0) + sizeof(header), FERRY_GROUP_ENVELOPE_BYTES);
    }
    if (self->collective->kind == FERRY_BROADCAST) {
        return fetch_from_root(self);
    }
    ferry_value *gathered = NULL;
    ferry_status status = gather(self, NULL, size_bytes, &gathered);
    if (status == FERRY_OK) {
        status = decode_each(self, gathered->data, size_bytes);
    }
    ferry_value_release(gathered);
    return status;
}

static ferry_status combine(progress *self, ferry_value **out_result) {
    const ferry_exchange *exchange = &self->exchange;
    ferry_status status =
        ferry_collective_combine(self->collective, (const ferry_value *const *)self->values,
                                 exchange->world_size, out_result, exchange->error);
    for (size_t rank = 1; status == FERRY_OK && rank < exchange->world_size; rank++) {
        if (header_of(self, rank).bulk_bytes != header_of(self, 0).bulk_bytes) {
            status = ferry_fail(exchange->error, FERRY_INVALID_ARGUMENT,
                                "rank 0 and rank %zu differ in which leaves are specs", rank);
        }
    }
    self->is_in_step = status == FERRY_INVALID_ARGUMENT;
    return status == FERRY_OK && self->header.bulk_bytes > 0
               ? ferry_exchange_reduce(exchange, self->collective->value, self->collective->detail,
                                       out_result)
               : status;
}

static ferry_status run_steps(progress *self, ferry_value **out_result) {
    size_t size_bytes = 0;
    ferry_status status =
        prepare(self) ?: gather(self, &self->header, FERRY_GROUP_ENVELOPE_BYTES, &self->envelopes);
    status = status ?: compare_headers(self, &size_bytes);
    status = status ?: fetch_values(self, size_bytes);
    return status ?: combine(self, out_result);
}

static ferry_status run(ferry_group *group, const ferry_collective *collective, int64_t deadline_ns,
                        ferry_value **out_result, ferry_error *error) {
    engine_group *self = FERRY_OWNER(group, engine_group, group);
    progress current = {
        .exchange = {&self->engine, self->context, group->world_size, deadline_ns, error},
        .rank = group->rank,
        .collective = collective,
    };
    ferry_value *result = NULL;
    ferry_status status = run_steps(&current, &result);
    for (size_t rank = 0; current.values && rank < group->world_size; rank++) {
        ferry_value_release(current.values[rank]);
    }
    free(current.values);
    ferry_value_release(current.envelopes);
    ferry_value_release(current.sent);
    if (status == FERRY_OK) {
        *out_result = result;
        return status;
    }
    ferry_value_release(result);
    if (!current.is_in_step) {
        error->may_have_run = true;
        ferry_fail(&group->failure, FERRY_UNAVAILABLE,
                   "the ranks are out of step since an earlier %s failed: %s",
                   ferry_collective_name(collective), error->message);
    }
    return status;
}

static void destroy(ferry_group *group) {
    engine_group *self = FERRY_OWNER(group, engine_group, group);
    if (self->engine.destroy) {
        self->engine.destroy(self->context);
    }
    free(self);
}

ferry_status ferry_group_create_on(const ferry_group_engine *engine, void *context, size_t rank,
                                   size_t world_size, ferry_group **out_group, ferry_error *error) {
    static const ferry_group_ops ops = {.run = run, .destroy = destroy};
    if (!engine || !engine->all_gather || !engine->broadcast || !engine->all_reduce) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a group's engine needs all_gather, broadcast and all_reduce");
    }
    engine_group *self = calloc(1, sizeof *self);
    if (!self) {
        return ferry_fail_memory(error, "a group");
    }
    ferry_status status = ferry_group_init(&self->group, &ops, rank, world_size, error);
    if (status != FERRY_OK) {
        free(self);
        return status;
    }
    self->engine = *engine;
    self->engine.dtypes |= 1U << FERRY_DTYPE_INT32 | 1U << FERRY_DTYPE_INT64 |
                           1U << FERRY_DTYPE_FLOAT32 | 1U << FERRY_DTYPE_FLOAT64;
    self->context = context;
    *out_group = &self->group;
    return FERRY_OK;
}
