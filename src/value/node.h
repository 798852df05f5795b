// The inside of a value. Nothing in this folder needs the lock.
#ifndef FERRY_VALUE_NODE_H
#define FERRY_VALUE_NODE_H

#include "base/buffer.h"
#include "ferry/value.h"

// A node is one allocation, with its shape, items or small data behind it.
struct ferry_value {
    atomic_uint references;
    uint8_t kind;
    uint8_t dtype;
    uint8_t rank;
    bool is_borrowed : 1;
    bool is_from_numbers : 1;
    size_t size; // Bytes of data, or a container's count.
    union {
        int64_t integer; // A bool too.
        double real;
        ferry_handle handle;
        ferry_value **items; // A map's are key, item, key, item.
        struct {
            uint8_t *data;
            ferry_buffer *buffer; // Holds `data`, unless that is borrowed or behind the node.
        };
    };
    int64_t shape[];
};

static inline bool ferry_is_container_kind(ferry_kind kind) {
    return kind >= FERRY_KIND_LIST && kind <= FERRY_KIND_MAP;
}

static inline bool ferry_is_container(const ferry_value *value) {
    return ferry_is_container_kind(value->kind);
}

// Accepts NULL.
static inline bool ferry_is_sequence(const ferry_value *value) {
    return value && (value->kind == FERRY_KIND_LIST || value->kind == FERRY_KIND_TUPLE);
}

static inline bool ferry_is_number(const ferry_value *value) {
    return value->kind == FERRY_KIND_INT || value->kind == FERRY_KIND_FLOAT;
}

// A number, or a bool.
static inline bool ferry_is_plain_number(const ferry_value *value) {
    return value->kind >= FERRY_KIND_BOOL && value->kind <= FERRY_KIND_FLOAT;
}

static inline double ferry_real_of(const ferry_value *plain_number) {
    return plain_number->kind == FERRY_KIND_FLOAT ? plain_number->real
                                                  : (double)plain_number->integer;
}

static inline bool ferry_has_shape(const ferry_value *value) {
    return value->kind == FERRY_KIND_TENSOR || value->kind == FERRY_KIND_SPEC;
}

static inline bool ferry_has_data(const ferry_value *value) {
    return value->kind >= FERRY_KIND_STRING && value->kind <= FERRY_KIND_TENSOR;
}

// How many entries of `items` each of a container's items takes.
static inline size_t ferry_item_stride(const ferry_value *container) {
    return container->kind == FERRY_KIND_MAP ? 2 : 1;
}

static inline ferry_value **ferry_item_place(const ferry_value *container, size_t index) {
    return &container->items[(index + 1) * ferry_item_stride(container) - 1];
}

// A container whose `items` are all NULL, for the caller to fill before anybody sees it.
ferry_value *ferry_container_create(ferry_kind kind, size_t count);

// The same with the kind, count and keys of `model`.
ferry_value *ferry_container_create_like(const ferry_value *model);

// Takes over such a container once it is filled. Returns it, or NULL if it or any item is NULL.
ferry_value *ferry_container_finish(ferry_value *container);

// A tensor of one axis, whose elements are left to be written. NULL when memory runs out.
static inline ferry_value *ferry_vector_create(ferry_dtype dtype, size_t length) {
    return ferry_tensor_create(dtype, 1, &(int64_t){(int64_t)length}, NULL);
}

// Whether a tensor of this form can exist, and its bytes.
bool ferry_tensor_measure(ferry_dtype dtype, size_t rank, const int64_t *shape, size_t *out_bytes);

// Whether a spec of this form can exist.
bool ferry_spec_is_possible(ferry_dtype dtype, size_t rank, const int64_t *shape);

// A tensor or bytes whose data lies in `buffer`, which it retains.
ferry_value *ferry_tensor_view(ferry_dtype dtype, size_t rank, const int64_t *shape,
                               const void *data, ferry_buffer *buffer);
ferry_value *ferry_bytes_view(const void *data, size_t size_bytes, ferry_buffer *buffer);

// "a list", "an int" and so on.
const char *ferry_kind_phrase(ferry_kind kind);

// The same nest with each leaf replaced by the new reference that `convert` returns. NULL if that
// returns NULL, or memory runs out.
ferry_value *ferry_value_map(const ferry_value *value,
                             ferry_value *(*convert)(const ferry_value *leaf, const void *context),
                             const void *context);

#endif
