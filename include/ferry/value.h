// Values: nests of tensors, scalars and handles.
//
// A value is counted by reference, and only a tensor's elements can change after it is made. Every
// constructor returns a new reference, or NULL when memory runs out or its input is impossible.
// Containers take over their items and turn a NULL item into a NULL result, so a whole nest needs
// one check:
//
//     ferry_value *args = FERRY_TUPLE(ferry_int_create(1), ferry_string_create("two"));
#ifndef FERRY_VALUE_H
#define FERRY_VALUE_H

#include "ferry/status.h"

FERRY_BEGIN_DECLS

// The limits on a tensor's axes, and on the nesting and leaves of a value that is sent or saved.
#define FERRY_MAX_DEPTH 64
#define FERRY_MAX_RANK 32
#define FERRY_MAX_LEAVES 1048576

// Enumerator, name, bytes an element. The order is the wire format's. The last two are those of
// text tensors, whose entries have no fixed size.
#define FERRY_DTYPES(X)                                                                            \
    X(BOOL, "bool", 1)                                                                             \
    X(INT8, "int8", 1)                                                                             \
    X(INT16, "int16", 2)                                                                           \
    X(INT32, "int32", 4)                                                                           \
    X(INT64, "int64", 8)                                                                           \
    X(UINT8, "uint8", 1)                                                                           \
    X(UINT16, "uint16", 2)                                                                         \
    X(UINT32, "uint32", 4)                                                                         \
    X(UINT64, "uint64", 8)                                                                         \
    X(FLOAT16, "float16", 2)                                                                       \
    X(BFLOAT16, "bfloat16", 2)                                                                     \
    X(FLOAT32, "float32", 4)                                                                       \
    X(FLOAT64, "float64", 8)                                                                       \
    X(COMPLEX64, "complex64", 8)                                                                   \
    X(COMPLEX128, "complex128", 16)                                                                \
    X(FLOAT8_E4M3FN, "float8_e4m3fn", 1)                                                           \
    X(FLOAT8_E4M3FNUZ, "float8_e4m3fnuz", 1)                                                       \
    X(FLOAT8_E5M2, "float8_e5m2", 1)                                                               \
    X(FLOAT8_E5M2FNUZ, "float8_e5m2fnuz", 1)                                                       \
    X(FLOAT8_E8M0FNU, "float8_e8m0fnu", 1)                                                         \
    X(FLOAT8_E3M4, "float8_e3m4", 1)                                                               \
    X(FLOAT8_E4M3, "float8_e4m3", 1)                                                               \
    X(FLOAT8_E4M3B11FNUZ, "float8_e4m3b11fnuz", 1)                                                 \
    X(FLOAT8_E5M3FNU, "float8_e5m3fnu", 1)                                                         \
    X(STRING, "str", 0)                                                                            \
    X(BYTES, "bytes", 0)

// FERRY_DTYPE_BOOL and so on, one for each row above.
typedef enum ferry_dtype {
#define FERRY_DTYPE_ENUMERATOR(id, name, size) FERRY_DTYPE_##id,
    FERRY_DTYPES(FERRY_DTYPE_ENUMERATOR)
#undef FERRY_DTYPE_ENUMERATOR
    FERRY_DTYPE_COUNT
} ferry_dtype;

// NumPy's name for `dtype`, and the bytes of one element. "unknown" and 0 for no dtype.
FERRY_API const char *ferry_dtype_name(ferry_dtype dtype);
FERRY_API size_t ferry_dtype_size(ferry_dtype dtype);

// What a value is, and so which functions read it. The order is the wire format's.
typedef enum ferry_kind {
    FERRY_KIND_NONE,
    FERRY_KIND_BOOL,
    FERRY_KIND_INT,
    FERRY_KIND_FLOAT,
    FERRY_KIND_STRING,
    FERRY_KIND_BYTES,
    FERRY_KIND_TENSOR,
    FERRY_KIND_HANDLE,
    FERRY_KIND_LIST,
    FERRY_KIND_TUPLE,
    FERRY_KIND_MAP,
    FERRY_KIND_SPEC,
    FERRY_KIND_WIDE_INT,
} ferry_kind;

// A leaf or a container. Any number of threads may read, retain and release one at once.
typedef struct ferry_value ferry_value;

// Names something that a service keeps. Its two numbers mean what that service says.
typedef struct ferry_handle {
    uint64_t scope;
    uint64_t id;
} ferry_handle;

// Takes one more reference, and returns `value`. The last release frees it, and releases its items.
// Both accept NULL.
FERRY_API ferry_value *ferry_value_retain(const ferry_value *value);
FERRY_API void ferry_value_release(ferry_value *value);

// FERRY_KIND_NONE for NULL.
FERRY_API ferry_kind ferry_value_kind(const ferry_value *value);

// Whether two values have the same structure, order and bits.
FERRY_API bool ferry_value_equal(const ferry_value *left, const ferry_value *right);

// A copy that shares no tensor memory with `value`.
FERRY_API ferry_value *ferry_value_copy(const ferry_value *value);

// Like `ferry_value_retain`, but copies each leaf whose memory is borrowed or can be rewritten by a
// same-host peer. Call it on what you are about to check or keep.
FERRY_API ferry_value *ferry_value_own(const ferry_value *value);

// Scalars.

// Each is a new reference, or NULL when memory runs out.
FERRY_API ferry_value *ferry_none_create(void);
FERRY_API ferry_value *ferry_bool_create(bool flag);
FERRY_API ferry_value *ferry_int_create(int64_t number);
FERRY_API ferry_value *ferry_float_create(double number);
FERRY_API ferry_value *ferry_handle_create(ferry_handle handle);

// These return zero for NULL or another kind, and convert nothing: an int is no float.
FERRY_API bool ferry_bool_get(const ferry_value *value);
FERRY_API int64_t ferry_int_get(const ferry_value *value);
FERRY_API double ferry_float_get(const ferry_value *value);
FERRY_API ferry_handle ferry_handle_get(const ferry_value *value);

// An int of up to 256 bits and a sign, such as the state of a random generator.
typedef struct ferry_wide_int {
    uint64_t magnitude[4]; // The lowest word first.
    bool is_negative;
} ferry_wide_int;

// The value is of FERRY_KIND_INT if the number fits one. The getter reads both kinds.
FERRY_API ferry_value *ferry_wide_int_create(ferry_wide_int number);
FERRY_API ferry_wide_int ferry_wide_int_get(const ferry_value *value);

// Strings (UTF-8) and bytes.

// These copy. Only the first stops at a zero byte.
FERRY_API ferry_value *ferry_string_create(const char *text);
FERRY_API ferry_value *ferry_string_create_sized(const char *text, size_t size_bytes);
FERRY_API ferry_value *ferry_bytes_create(const void *data, size_t size_bytes);

// What these return lives as long as the value, and is NULL for NULL or another kind. A string is
// followed by a zero byte. `out_size_bytes` may be NULL.
FERRY_API const char *ferry_string_get(const ferry_value *value, size_t *out_size_bytes);
FERRY_API const void *ferry_bytes_get(const ferry_value *value, size_t *out_size_bytes);

// Tensors: contiguous, row-major, in the machine's byte order.

// Copies `data`. With NULL `data` the elements are left for the caller to write.
FERRY_API ferry_value *ferry_tensor_create(ferry_dtype dtype, size_t rank, const int64_t *shape,
                                           const void *data);

// Points at `data`, which must outlive the value. The library never keeps a borrowed tensor past
// the function that it was given to.
FERRY_API ferry_value *ferry_tensor_borrow(ferry_dtype dtype, size_t rank, const int64_t *shape,
                                           const void *data);

// For NULL or another kind these return FERRY_DTYPE_COUNT, zero or NULL. So do the last two for a
// text tensor.
FERRY_API ferry_dtype ferry_tensor_dtype(const ferry_value *value);
FERRY_API size_t ferry_tensor_rank(const ferry_value *value);
FERRY_API const int64_t *ferry_tensor_shape(const ferry_value *value);
FERRY_API size_t ferry_tensor_size_bytes(const ferry_value *value);
FERRY_API void *ferry_tensor_data(const ferry_value *value);

// Whether a batch queue or a replay buffer stacked this tensor from plain numbers. Its dtype is
// then bool, int64 or float64, and a binding may narrow it to what its framework makes of such
// numbers.
FERRY_API bool ferry_tensor_is_from_numbers(const ferry_value *value);

// A tensor of no axes that stands for its one element, as a NumPy scalar does and an array of no
// axes does not. A row of a batch's result of one axis is one. Only a binding tells them apart.
FERRY_API ferry_value *ferry_scalar_create(ferry_dtype dtype, const void *element);
FERRY_API bool ferry_tensor_is_scalar(const ferry_value *value);

// Text tensors: those of FERRY_DTYPE_STRING and FERRY_DTYPE_BYTES. Each entry has its own length,
// may hold zero bytes, and costs 8 bytes more than its text. Only these functions make and read
// them, and they never change.

// One entry.
typedef struct ferry_text {
    const char *data; // No zero byte follows it.
    size_t size_bytes;
} ferry_text;

// Copies an entry for each element, in row-major order. Strings must be UTF-8, with no surrogates.
FERRY_API ferry_value *ferry_text_tensor_create(ferry_dtype dtype, size_t rank,
                                                const int64_t *shape, const ferry_text *entries);

// Lives as long as the tensor. Its `data` is NULL for another value, or an index past the end.
FERRY_API ferry_text ferry_tensor_text(const ferry_value *tensor, size_t index);

// Specs: a tensor's dtype and shape with no elements, for signatures. `ferry_tensor_dtype`,
// `ferry_tensor_rank` and `ferry_tensor_shape` read a spec too.

// In a spec's shape, a length that any length fits.
#define FERRY_ANY_LENGTH INT64_C(-1)

// Copies `shape`, whose lengths may be FERRY_ANY_LENGTH.
FERRY_API ferry_value *ferry_spec_create(ferry_dtype dtype, size_t rank, const int64_t *shape);

// Also copies `names`, which has an entry for each axis: UTF-8, or NULL or "" for no name. A named
// axis has FERRY_ANY_LENGTH, whatever `shape` says. A method refuses a call whose axes of one name
// differ in length. `names` may be NULL.
FERRY_API ferry_value *ferry_spec_create_named(ferry_dtype dtype, size_t rank, const int64_t *shape,
                                               const char *const *names);

// Lives as long as the spec. NULL for an axis without a name, or another value.
FERRY_API const char *ferry_spec_axis_name(const ferry_value *spec, size_t axis);

// Containers. The constructors take over every reference in the array, on failure too.

// Lists and tuples differ only in their kind, which comparisons and Python keep apart.
FERRY_API ferry_value *ferry_list_create(size_t count, ferry_value *const *items);
FERRY_API ferry_value *ferry_tuple_create(size_t count, ferry_value *const *items);

// `pairs` holds `count` times a key and then its item. Keys are strings or ints, which the caller
// keeps distinct.
FERRY_API ferry_value *ferry_map_create(size_t count, ferry_value *const *pairs);

// The same from one or more arguments, in C.
#define FERRY_LIST(...) ferry_list_create(FERRY_COUNT_(__VA_ARGS__), FERRY_ITEMS_(__VA_ARGS__))
#define FERRY_TUPLE(...) ferry_tuple_create(FERRY_COUNT_(__VA_ARGS__), FERRY_ITEMS_(__VA_ARGS__))
#define FERRY_MAP(...) ferry_map_create(FERRY_COUNT_(__VA_ARGS__) / 2, FERRY_ITEMS_(__VA_ARGS__))
#define FERRY_ITEMS_(...) ((ferry_value *[]){__VA_ARGS__})
#define FERRY_COUNT_(...) (sizeof FERRY_ITEMS_(__VA_ARGS__) / sizeof(ferry_value *))

// What these return lives as long as the container. They return zero or NULL for NULL, another
// kind, or an index or key that is not there.
FERRY_API size_t ferry_value_count(const ferry_value *container);
FERRY_API const ferry_value *ferry_value_item(const ferry_value *container, size_t index);
FERRY_API const ferry_value *ferry_map_key(const ferry_value *map, size_t index);
FERRY_API const ferry_value *ferry_map_find(const ferry_value *map, const char *key);

// A map may carry a value that is none of its items, as a torch `state_dict` has `_metadata`. That
// is sent, saved and copied with the map, and no walk over the leaves sees it. Takes over both.
FERRY_API ferry_value *ferry_map_with_metadata(ferry_value *map, ferry_value *metadata);

// Lives as long as the map. NULL if it has none.
FERRY_API const ferry_value *ferry_map_metadata(const ferry_value *map);

FERRY_END_DECLS

#endif
