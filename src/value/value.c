// Making, reading and freeing values.
#include "value/node.h"

// Data up to this size lives behind its node. More gets an aligned buffer, which may be pooled.
#define MAX_INLINE_BYTES (4 * FERRY_KIB)

static ferry_value none = {.kind = FERRY_KIND_NONE};

static const struct {
    const char *name;
    size_t size_bytes;
} dtypes[] = {
#define DTYPE_ROW(id, name, size) {name, size},
    FERRY_DTYPES(DTYPE_ROW)
#undef DTYPE_ROW
};

const char *ferry_dtype_name(ferry_dtype dtype) {
    return (size_t)dtype < FERRY_DTYPE_COUNT ? dtypes[dtype].name : "unknown";
}

size_t ferry_dtype_size(ferry_dtype dtype) {
    return (size_t)dtype < FERRY_DTYPE_COUNT ? dtypes[dtype].size_bytes : 0;
}

const char *ferry_kind_phrase(ferry_kind kind) {
    static const char *const phrases[] = {"None",
                                          "a bool",
                                          "an int",
                                          "a float",
                                          "a string",
                                          "bytes",
                                          "a tensor",
                                          "a handle",
                                          "a list",
                                          "a tuple",
                                          "a map",
                                          "a spec",
                                          "an int of over 64 bits"};
    return phrases[kind];
}

static bool is_kind(const ferry_value *value, ferry_kind kind) {
    return value && value->kind == kind;
}

static ferry_value *create(ferry_value model, size_t tail_bytes) {
    ferry_value *value = malloc(sizeof *value + tail_bytes);
    if (value) {
        *value = model;
        atomic_init(&value->references, 1);
    }
    return value;
}

ferry_value *ferry_value_retain(const ferry_value *value) {
    ferry_value *retained = (ferry_value *)value;
    if (value && value != &none) {
        atomic_fetch_add_explicit(&retained->references, 1, memory_order_relaxed);
    }
    return retained;
}

FERRY_HOT void ferry_value_release(ferry_value *value) {
    if (!value || value == &none) {
        return;
    }
    // The only owner has nobody to race with, which saves the locked instruction.
    if (atomic_load_explicit(&value->references, memory_order_acquire) != 1 &&
        atomic_fetch_sub_explicit(&value->references, 1, memory_order_acq_rel) != 1) {
        return;
    }
    if (ferry_is_container(value)) {
        for (size_t index = 0; index < value->size * ferry_item_stride(value); index++) {
            ferry_value_release(value->items[index]);
        }
        if (value->metadata) {
            ferry_value_release(value->metadata);
        }
    } else if (ferry_has_data(value)) {
        ferry_buffer_release(value->buffer);
    }
    free(value);
}

ferry_kind ferry_value_kind(const ferry_value *value) {
    return value ? value->kind : FERRY_KIND_NONE;
}

ferry_value *ferry_none_create(void) {
    return &none;
}

ferry_value *ferry_bool_create(bool flag) {
    return create((ferry_value){.kind = FERRY_KIND_BOOL, .integer = flag}, 0);
}

ferry_value *ferry_int_create(int64_t number) {
    return create((ferry_value){.kind = FERRY_KIND_INT, .integer = number}, 0);
}

ferry_value *ferry_float_create(double number) {
    return create((ferry_value){.kind = FERRY_KIND_FLOAT, .real = number}, 0);
}

ferry_value *ferry_handle_create(ferry_handle handle) {
    return create((ferry_value){.kind = FERRY_KIND_HANDLE, .handle = handle}, 0);
}

bool ferry_bool_get(const ferry_value *value) {
    return is_kind(value, FERRY_KIND_BOOL) && value->integer;
}

int64_t ferry_int_get(const ferry_value *value) {
    return is_kind(value, FERRY_KIND_INT) ? value->integer : 0;
}

double ferry_float_get(const ferry_value *value) {
    return is_kind(value, FERRY_KIND_FLOAT) ? value->real : 0;
}

ferry_handle ferry_handle_get(const ferry_value *value) {
    return is_kind(value, FERRY_KIND_HANDLE) ? value->handle : (ferry_handle){0};
}

// A node with `model`'s data where it is.
__attribute__((always_inline)) static inline ferry_value *
create_over(ferry_value model, const int64_t *shape, size_t inline_bytes) {
    size_t shape_bytes = ferry_round_up(model.rank * sizeof *shape, 16);
    ferry_value *value = create(model, shape_bytes + inline_bytes);
    if (!value) {
        return NULL;
    }
    for (size_t axis = 0; axis < model.rank; axis++) {
        value->shape[axis] = shape[axis];
    }
    if (model.buffer) {
        ferry_buffer_retain(model.buffer);
    } else if (inline_bytes > 0) {
        value->data = (uint8_t *)value->shape + shape_bytes;
    }
    return value;
}

FERRY_HOT ferry_value *ferry_leaf_create(ferry_value model, const int64_t *shape,
                                         const void *data) {
    ferry_value *value = NULL;
    if (model.size <= MAX_INLINE_BYTES) {
        value = create_over(model, shape, model.size + 1);
    } else if (model.size < SIZE_MAX) {
        model.buffer = ferry_buffer_create(model.size + (model.kind == FERRY_KIND_STRING));
        if (model.buffer) {
            model.data = model.buffer->data;
            value = create_over(model, shape, 0);
            ferry_buffer_release(model.buffer);
        }
    }
    if (value && data) {
        memcpy(value->data, data, model.size);
    }
    return value;
}

ferry_value *ferry_string_create(const char *text) {
    return text ? ferry_string_create_sized(text, strlen(text)) : NULL;
}

ferry_value *ferry_string_create_sized(const char *text, size_t size_bytes) {
    ferry_value model = {.kind = FERRY_KIND_STRING, .size = size_bytes, .data = NULL};
    ferry_value *value = ferry_leaf_create(model, NULL, text);
    if (value) {
        value->data[size_bytes] = 0;
    }
    return value;
}

ferry_value *ferry_bytes_create(const void *data, size_t size_bytes) {
    ferry_value model = {.kind = FERRY_KIND_BYTES, .size = size_bytes, .data = NULL};
    return ferry_leaf_create(model, NULL, data);
}

ferry_value *ferry_bytes_view(const void *data, size_t size_bytes, ferry_buffer *buffer) {
    ferry_value model = {
        .kind = FERRY_KIND_BYTES, .size = size_bytes, .data = (uint8_t *)data, .buffer = buffer};
    return create_over(model, NULL, 0);
}

static void *data_of(const ferry_value *value, ferry_kind kind, size_t *out_size_bytes) {
    if (out_size_bytes) {
        *out_size_bytes = is_kind(value, kind) ? value->size : 0;
    }
    return is_kind(value, kind) ? value->data : NULL;
}

const char *ferry_string_get(const ferry_value *value, size_t *out_size_bytes) {
    return data_of(value, FERRY_KIND_STRING, out_size_bytes);
}

const void *ferry_bytes_get(const ferry_value *value, size_t *out_size_bytes) {
    return data_of(value, FERRY_KIND_BYTES, out_size_bytes);
}

FERRY_HOT bool ferry_tensor_measure(ferry_dtype dtype, size_t rank, const int64_t *shape,
                                    size_t *out_bytes) {
    // The other axes of an empty tensor must not overflow either, or its strides would.
    if ((size_t)dtype >= FERRY_DTYPE_COUNT || rank > FERRY_MAX_RANK) {
        return false;
    }
    int64_t bytes = (int64_t)(dtypes[dtype].size_bytes ?: sizeof(uint64_t));
    bool is_empty = false;
    for (size_t axis = 0; axis < rank; axis++) {
        if (shape[axis] == 0) {
            is_empty = true;
        } else if (shape[axis] < 0 || __builtin_mul_overflow(bytes, shape[axis], &bytes)) {
            return false;
        }
    }
    *out_bytes = is_empty ? 0 : (size_t)bytes;
    return true;
}

FERRY_HOT ferry_value *ferry_tensor_create(ferry_dtype dtype, size_t rank, const int64_t *shape,
                                           const void *data) {
    ferry_value model = {.kind = FERRY_KIND_TENSOR, .dtype = dtype, .rank = rank, .data = NULL};
    if (ferry_is_text_dtype(dtype) || !ferry_tensor_measure(dtype, rank, shape, &model.size)) {
        return NULL;
    }
    return ferry_leaf_create(model, shape, data);
}

ferry_value *ferry_tensor_view(ferry_dtype dtype, size_t rank, const int64_t *shape,
                               const void *data, ferry_buffer *buffer) {
    ferry_value model = {.kind = FERRY_KIND_TENSOR, .dtype = dtype, .rank = rank, .data = NULL};
    if (ferry_is_text_dtype(dtype) || !ferry_tensor_measure(dtype, rank, shape, &model.size) ||
        (!data && model.size > 0)) {
        return NULL;
    }
    if (model.size == 0) {
        return ferry_leaf_create(model, shape, NULL);
    }
    model.data = (uint8_t *)data;
    model.buffer = buffer;
    model.is_borrowed = !buffer;
    return create_over(model, shape, 0);
}

ferry_value *ferry_tensor_borrow(ferry_dtype dtype, size_t rank, const int64_t *shape,
                                 const void *data) {
    return ferry_tensor_view(dtype, rank, shape, data, NULL);
}

ferry_value *ferry_scalar_create(ferry_dtype dtype, const void *element) {
    ferry_value *scalar = ferry_tensor_create(dtype, 0, NULL, element);
    if (scalar) {
        scalar->is_scalar = true;
    }
    return scalar;
}

bool ferry_tensor_is_scalar(const ferry_value *value) {
    return value && value->is_scalar;
}

static bool has_shape(const ferry_value *value) {
    return value && ferry_has_shape(value);
}

ferry_dtype ferry_tensor_dtype(const ferry_value *value) {
    return has_shape(value) ? value->dtype : FERRY_DTYPE_COUNT;
}

size_t ferry_tensor_rank(const ferry_value *value) {
    return has_shape(value) ? value->rank : 0;
}

const int64_t *ferry_tensor_shape(const ferry_value *value) {
    return has_shape(value) ? value->shape : NULL;
}

static bool has_elements(const ferry_value *value) {
    return is_kind(value, FERRY_KIND_TENSOR) && !ferry_is_text_dtype(value->dtype);
}

size_t ferry_tensor_size_bytes(const ferry_value *value) {
    return has_elements(value) ? value->size : 0;
}

void *ferry_tensor_data(const ferry_value *value) {
    return has_elements(value) ? value->data : NULL;
}

bool ferry_tensor_is_from_numbers(const ferry_value *value) {
    return value && value->is_from_numbers;
}

FERRY_HOT ferry_value *ferry_container_create(ferry_kind kind, size_t count) {
    ferry_value model = {.kind = (uint8_t)kind, .size = count};
    if (count > UINT32_MAX) {
        return NULL;
    }
    size_t entries = count * ferry_item_stride(&model);
    ferry_value *value = create(model, entries * sizeof(ferry_value *));
    if (value) {
        value->items = (ferry_value **)value->shape;
        value->metadata = NULL;
        for (size_t index = 0; index < entries; index++) {
            value->items[index] = NULL;
        }
    }
    return value;
}
