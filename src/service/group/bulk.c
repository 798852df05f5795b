// Large reductions on an engine: one all-reduce for each dtype that the tensors travel in.
#include "service/group/engine.h"

#include "base/loop.h"
#include "value/number.h"
#include "value/pairing.h"

// From here on, packing a tensor with others costs more than a collective of its own.
#define MIN_LONE_BYTES FERRY_MIB

typedef struct leaf {
    const ferry_value *input;
    ferry_value **place; // Of its result.
    size_t length;
    ferry_dtype carrier; // What it travels as.
    bool is_done;
} leaf;

typedef struct plan {
    const ferry_exchange *exchange;
    ferry_reduction op;
    leaf *leaves;
    size_t count;
} plan;

static bool is_supported(const plan *self, ferry_dtype dtype) {
    return self->exchange->engine->dtypes >> dtype & 1;
}

static bool is_min_or_max(const plan *self) {
    return self->op == FERRY_REDUCE_MIN || self->op == FERRY_REDUCE_MAX;
}

static ferry_dtype choose_carrier(const plan *self, ferry_dtype dtype) {
    bool is_half = dtype == FERRY_DTYPE_FLOAT16 || dtype == FERRY_DTYPE_BFLOAT16;
    if (self->op == FERRY_REDUCE_MEAN) {
        // A sum of halves may overflow where their mean does not.
        return is_half ? FERRY_DTYPE_FLOAT32 : ferry_reduced_dtype(dtype, self->op);
    }
    if (is_half && is_min_or_max(self)) {
        return FERRY_DTYPE_FLOAT32; // For `reduce_as_keys`.
    }
    if (dtype == FERRY_DTYPE_BOOL) {
        return FERRY_DTYPE_INT32;
    }
    if (is_supported(self, dtype) || dtype == FERRY_DTYPE_UINT64 ||
        dtype >= FERRY_DTYPE_COMPLEX64) {
        return dtype;
    }
    return is_half                       ? FERRY_DTYPE_FLOAT32
           : dtype == FERRY_DTYPE_UINT32 ? FERRY_DTYPE_INT64
                                         : FERRY_DTYPE_INT32;
}

static size_t count_tensors(const ferry_value *value) {
    size_t count = value->kind == FERRY_KIND_TENSOR;
    for (size_t index = 0; index < ferry_value_count(value); index++) {
        count += count_tensors(ferry_value_item(value, index));
    }
    return count;
}

// Walks in the outline's order, which is the same on every rank. False when memory runs out.
static bool list_leaves(plan *self, const ferry_value *value, ferry_value **place) {
    if (value->kind == FERRY_KIND_TENSOR) {
        self->leaves[self->count++] = (leaf){.input = value,
                                             .place = place,
                                             .length = ferry_element_count(value),
                                             .carrier = choose_carrier(self, value->dtype)};
    }
    size_t count = ferry_value_count(value);
    ferry_pairing paired;
    bool is_listed = ferry_pairing_init(&paired, *place, value, NULL) == FERRY_OK;
    for (size_t index = 0; is_listed && index < count; index++) {
        is_listed =
            list_leaves(self, ferry_pairing_item(&paired, index), ferry_item_place(*place, index));
    }
    ferry_pairing_clear(&paired);
    return is_listed;
}

// For a dtype that the engine lacks, and that fits in none that it has.
static ferry_status reduce_by_gathering(const plan *self, const ferry_value *input,
                                        ferry_value *output, ferry_reduction op) {
    const ferry_exchange *exchange = self->exchange;
    ferry_value *bytes =
        ferry_tensor_create(FERRY_DTYPE_UINT8, 1, &(int64_t){(int64_t)input->size}, input->data);
    ferry_value *all = ferry_vector_create(FERRY_DTYPE_UINT8, input->size * exchange->world_size);
    const void **inputs = calloc(exchange->world_size, sizeof(void *));
    ferry_status status = bytes && all && inputs
                              ? ferry_exchange_all_gather(exchange, bytes, all)
                              : ferry_fail_memory(exchange->error, "a reduction");
    if (status == FERRY_OK) {
        for (size_t rank = 0; rank < exchange->world_size; rank++) {
            inputs[rank] = all->data + rank * input->size;
        }
        ferry_elements_reduce(inputs, exchange->world_size, input->dtype, (size_t)input->shape[0],
                              op, output->data);
    }
    free(inputs);
    ferry_value_release(all);
    ferry_value_release(bytes);
    return status;
}

// Flipping the magnitude of a negative float's bits gives an integer that orders as the floats do,
// and flipping it again gives the float. A NaN gets the key that wins, which is a NaN's too.
#define DEFINE_FLIP(width, infinity)                                                               \
    static void flip_##width(const uint8_t *from, size_t size_bytes, bool is_min, uint8_t *to,     \
                             bool makes_keys) {                                                    \
        const int##width##_t magnitude = INT##width##_MAX;                                         \
        for (size_t at = 0; at < size_bytes; at += sizeof magnitude) {                             \
            int##width##_t bits;                                                                   \
            memcpy(&bits, from + at, sizeof bits);                                                 \
            if (makes_keys && (bits & magnitude) > (infinity)) {                                   \
                bits = is_min ? -1 : magnitude;                                                    \
            }                                                                                      \
            bits ^= bits < 0 ? magnitude : 0;                                                      \
            memcpy(to + at, &bits, sizeof bits);                                                   \
        }                                                                                          \
    }

DEFINE_FLIP(32, 0x7f800000)
DEFINE_FLIP(64, INT64_C(0x7ff0000000000000))

// An engine's own min or max of floats keeps or loses a NaN by the order of the ranks.
static ferry_status reduce_as_keys(const plan *self, const ferry_value *input,
                                   ferry_value *output) {
    bool is_wide = input->dtype == FERRY_DTYPE_FLOAT64;
    bool is_min = self->op == FERRY_REDUCE_MIN;
    ferry_value *keys = ferry_vector_create(is_wide ? FERRY_DTYPE_INT64 : FERRY_DTYPE_INT32,
                                            (size_t)input->shape[0]);
    if (!keys) {
        return ferry_fail_memory(self->exchange->error, "a reduction");
    }
    (is_wide ? flip_64 : flip_32)(input->data, input->size, is_min, keys->data, true);
    ferry_status status = ferry_exchange_all_reduce(self->exchange, keys, keys, self->op);
    if (status == FERRY_OK) {
        (is_wide ? flip_64 : flip_32)(keys->data, keys->size, is_min, output->data, false);
    }
    ferry_value_release(keys);
    return status;
}

static ferry_status reduce_vector(const plan *self, const ferry_value *input, ferry_value *output) {
    const ferry_exchange *exchange = self->exchange;
    ferry_reduction op = self->op == FERRY_REDUCE_MEAN ? FERRY_REDUCE_SUM : self->op;
    if (input->size == 0) {
        return FERRY_OK;
    }
    if (is_min_or_max(self) &&
        (input->dtype == FERRY_DTYPE_FLOAT32 || input->dtype == FERRY_DTYPE_FLOAT64)) {
        return reduce_as_keys(self, input, output);
    }
    return is_supported(self, input->dtype) ? ferry_exchange_all_reduce(exchange, input, output, op)
                                            : reduce_by_gathering(self, input, output, op);
}

// Makes a leaf's result from its reduced elements. With their `owner` it needs no copy.
static ferry_status finish(const plan *self, leaf *done, uint8_t *elements, ferry_buffer *owner) {
    const ferry_value *input = done->input;
    ferry_dtype dtype = ferry_reduced_dtype(input->dtype, self->op);
    ferry_value *result = owner && dtype == done->carrier
                              ? ferry_tensor_view(dtype, input->rank, input->shape, elements, owner)
                              : ferry_tensor_create(dtype, input->rank, input->shape, NULL);
    if (!result) {
        return ferry_fail_memory(self->exchange->error, "a reduction's result");
    }
    size_t divisor = self->op == FERRY_REDUCE_MEAN ? self->exchange->world_size : 1;
    ferry_elements_convert(elements, done->carrier, done->length, divisor, dtype, result->data);
    ferry_value_release(*done->place);
    *done->place = result;
    done->is_done = true;
    return FERRY_OK;
}

// The engine reads the caller's own tensor, and writes the result.
static ferry_status reduce_directly(const plan *self, leaf *lone) {
    ferry_value *input =
        ferry_tensor_borrow(lone->carrier, 1, &(int64_t){(int64_t)lone->length}, lone->input->data);
    ferry_value *output = ferry_vector_create(lone->carrier, lone->length);
    ferry_status status = input && output ? reduce_vector(self, input, output)
                                          : ferry_fail_memory(self->exchange->error, "a reduction");
    if (status == FERRY_OK) {
        status = finish(self, lone, output->data, output->buffer);
    }
    ferry_value_release(input);
    ferry_value_release(output);
    return status;
}

static bool is_lone(const leaf *candidate) {
    return candidate->input->size >= MIN_LONE_BYTES &&
           candidate->input->dtype == candidate->carrier;
}

static bool is_packed(const leaf *candidate, ferry_dtype carrier) {
    return !candidate->is_done && candidate->carrier == carrier && !is_lone(candidate);
}

static ferry_status reduce_packed(const plan *self, ferry_dtype carrier) {
    const leaf *end = self->leaves + self->count;
    size_t length = 0;
    for (const leaf *each = self->leaves; each < end; each++) {
        length += is_packed(each, carrier) ? each->length : 0;
    }
    ferry_value *pack = ferry_vector_create(carrier, length);
    if (!pack) {
        return ferry_fail_memory(self->exchange->error, "a reduction");
    }
    uint8_t *cursor = pack->data;
    for (const leaf *each = self->leaves; each < end; each++) {
        if (is_packed(each, carrier)) {
            ferry_elements_convert(each->input->data, each->input->dtype, each->length, 1, carrier,
                                   cursor);
            cursor += each->length * ferry_dtype_size(carrier);
        }
    }
    ferry_status status = reduce_vector(self, pack, pack);
    cursor = pack->data;
    for (leaf *each = self->leaves; status == FERRY_OK && each < end; each++) {
        if (is_packed(each, carrier)) {
            status = finish(self, each, cursor, each->length == length ? pack->buffer : NULL);
            cursor += each->length * ferry_dtype_size(carrier);
        }
    }
    ferry_value_release(pack);
    return status;
}

ferry_status ferry_exchange_reduce(const ferry_exchange *exchange, const ferry_value *value,
                                   ferry_reduction op, ferry_value **outline) {
    // Only a process with a loop reuses warm buffers, and fresh pages would add half to the time.
    ferry_lock();
    ferry_loop_start(NULL);
    ferry_unlock();
    plan self = {exchange, op, calloc(count_tensors(value) + 1, sizeof(leaf)), 0};
    ferry_status status = self.leaves && list_leaves(&self, value, outline)
                              ? FERRY_OK
                              : ferry_fail_memory(exchange->error, "a reduction");
    for (size_t index = 0; status == FERRY_OK && index < self.count; index++) {
        leaf *next = &self.leaves[index];
        if (!next->is_done) {
            status =
                is_lone(next) ? reduce_directly(&self, next) : reduce_packed(&self, next->carrier);
        }
    }
    free(self.leaves);
    return status;
}
