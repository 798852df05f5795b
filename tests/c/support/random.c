#include "random.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_ITEMS = 5
};

// SplitMix64.
uint64_t random_next(uint64_t *state) {
    uint64_t bits = *state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ (bits >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ (bits >> 27)) * UINT64_C(0x94d049bb133111eb);
    return bits ^ (bits >> 31);
}

size_t random_below(uint64_t *state, size_t bound) {
    return random_next(state) % bound;
}

void random_fill(uint64_t *state, void *data, size_t size_bytes) {
    uint8_t *bytes = data;
    size_t offset = 0;
    for (; size_bytes - offset >= sizeof(uint64_t); offset += sizeof(uint64_t)) {
        uint64_t word = random_next(state);
        memcpy(bytes + offset, &word, sizeof word);
    }
    for (; offset < size_bytes; offset++) {
        bytes[offset] = (uint8_t)random_next(state);
    }
}

ferry_value *random_block(uint64_t seed, size_t size_bytes) {
    int64_t length = (int64_t)size_bytes;
    ferry_value *block = ferry_tensor_create(FERRY_DTYPE_UINT8, 1, &length, NULL);
    random_fill(&seed, ferry_tensor_data(block), ferry_tensor_size_bytes(block));
    return block;
}

static ferry_value *random_text_tensor(uint64_t *state, ferry_dtype dtype, size_t rank,
                                       const int64_t *shape) {
    static const ferry_text choices[] = {{"", 0}, {"obs", 3}, {"zero\0", 5}, {"\xe2\x98\x83", 3}};
    size_t count = 1;
    for (size_t axis = 0; axis < rank; axis++) {
        count *= (size_t)shape[axis];
    }
    ferry_text *entries = calloc(count + 1, sizeof *entries);
    for (size_t i = 0; entries && i < count; i++) {
        entries[i] = choices[random_below(state, sizeof choices / sizeof *choices)];
    }
    ferry_value *tensor = ferry_text_tensor_create(dtype, rank, shape, entries);
    free(entries);
    return tensor;
}

static ferry_value *random_tensor(uint64_t *state, size_t max_axis) {
    ferry_dtype dtype = (ferry_dtype)random_below(state, FERRY_DTYPE_COUNT);
    int64_t shape[3] = {0};
    size_t rank = random_below(state, 4);
    for (size_t axis = 0; axis < rank; axis++) {
        shape[axis] = (int64_t)random_below(state, max_axis + 1);
    }
    if (ferry_dtype_size(dtype) == 0) {
        return random_text_tensor(state, dtype, rank, shape);
    }
    bool is_scalar = rank == 0 && random_below(state, 2);
    ferry_value *tensor = is_scalar ? ferry_scalar_create(dtype, NULL)
                                    : ferry_tensor_create(dtype, rank, shape, NULL);
    uint8_t *data = ferry_tensor_data(tensor);
    size_t size_bytes = ferry_tensor_size_bytes(tensor);
    random_fill(state, data, size_bytes);
    for (size_t i = 0; dtype == FERRY_DTYPE_BOOL && i < size_bytes; i++) {
        data[i] &= 1;
    }
    return tensor;
}

// The keys differ because each holds its index.
static ferry_value *random_key(uint64_t *state, size_t index) {
    if (random_below(state, 3) == 0) {
        return ferry_int_create(1 - (int64_t)index);
    }
    char text[32];
    snprintf(text, sizeof text, "%c%zu", (char)('a' + random_below(state, 26)), index);
    return ferry_string_create(text);
}

static ferry_value *random_container(uint64_t *state, ferry_kind kind, int depth, size_t max_axis) {
    ferry_value *items[2 * MAX_ITEMS] = {0};
    size_t count = random_below(state, MAX_ITEMS + 1);
    ferry_value **next = items;
    for (size_t i = 0; i < count; i++) {
        if (kind == FERRY_KIND_MAP) {
            *next++ = random_key(state, i);
        }
        *next++ = random_value(state, depth - 1, max_axis);
    }
    if (kind == FERRY_KIND_MAP) {
        ferry_value *map = ferry_map_create(count, items);
        return random_below(state, 8) == 0
                   ? ferry_map_with_metadata(map, random_value(state, depth - 1, max_axis))
                   : map;
    }
    return (kind == FERRY_KIND_LIST ? ferry_list_create : ferry_tuple_create)(count, items);
}

ferry_value *random_value(uint64_t *state, int depth, size_t max_axis) {
    static const char *const texts[] = {"", "obs", "naïve ☃ 🚢", "two\nlines"};
    if (depth > 0 && random_below(state, 3) != 0) {
        ferry_kind kind = (ferry_kind)(FERRY_KIND_LIST + random_below(state, 3));
        return random_container(state, kind, depth, max_axis);
    }
    union {
        uint8_t bytes[200];
        int64_t integer;
        double real;
        ferry_handle handle;
    } bits;
    random_fill(state, &bits, sizeof bits);
    switch (random_below(state, 14)) {
    case 12:
        return ferry_wide_int_create(
            (ferry_wide_int){{bits.handle.id, 0, bits.handle.scope}, bits.integer & 1});
    case 13:
        return ferry_spec_create_named(FERRY_DTYPE_STRING, 2, (int64_t[]){3, 4},
                                       (const char *[]){NULL, texts[bits.integer & 3]});
    case 0:
        return ferry_none_create();
    case 1:
        return ferry_bool_create(bits.integer & 1);
    case 2:
        return ferry_int_create(bits.integer >> random_below(state, 64));
    case 3:
        return ferry_float_create(bits.real);
    case 4:
        return ferry_string_create(texts[random_below(state, sizeof texts / sizeof *texts)]);
    case 5:
        return ferry_bytes_create(bits.bytes, random_below(state, sizeof bits.bytes));
    case 6:
        return ferry_handle_create(bits.handle);
    default:
        return random_tensor(state, max_axis);
    }
}
