// Tensors as the dialects carry them.
//
// They have one dtype for strings and bytes, which a layout calls FERRY_DTYPE_BYTES. It carries
// text tensors. A string or bytes is a scalar of it too, and a list of them, or of like lists, has
// axes.
#ifndef FERRY_FRONTEND_GRPC_TENSORS_H
#define FERRY_FRONTEND_GRPC_TENSORS_H

#include "frontend/grpc/decoder.h"

typedef struct ferry_grpc_layout {
    ferry_dtype dtype;
    size_t rank;
    int64_t shape[FERRY_MAX_RANK + 1]; // With room for a batch axis.
} ferry_grpc_layout;

// Whether `value` travels as one tensor, and as which. A number is a bool, int64 or float64 scalar,
// and a spec gives what it specifies. An empty list holds strings only if `is_guess`, which is for
// a result that has no specs.
bool ferry_grpc_layout_of(const ferry_value *value, bool is_guess, ferry_grpc_layout *out_layout);

// Whether `value` is of a kind that no dialect has anything for.
static inline bool ferry_grpc_is_foreign(const ferry_value *value) {
    return value->kind == FERRY_KIND_HANDLE || value->kind == FERRY_KIND_WIDE_INT;
}

// The elements of a number, or of a tensor that holds no text.
ferry_proto_span ferry_grpc_elements_of(const ferry_value *value);

// Such as "[3, -1]".
typedef struct ferry_grpc_shape_text {
    char text[96];
} ferry_grpc_shape_text;
ferry_grpc_shape_text ferry_grpc_format_shape(const ferry_grpc_layout *layout);

// Where a repeated field of numbers lies in a parsed message. It may be packed or not.
typedef struct ferry_grpc_numbers {
    ferry_proto_span message;
    uint32_t number;
    ferry_dtype dtype; // Of 16-bit floats the varints are the bits.
} ferry_grpc_numbers;

// Tells how many bytes the numbers take as elements, and writes those unless `out_elements` is
// NULL.
bool ferry_grpc_read_numbers(ferry_grpc_decoder *decoder, ferry_grpc_numbers numbers,
                             uint8_t *out_elements, size_t *out_bytes);

// Reads a repeated int64 into the rank and shape of `layout`.
bool ferry_grpc_read_shape(ferry_grpc_decoder *decoder, ferry_proto_span message, uint32_t number,
                           ferry_grpc_layout *layout);

// Writes one as packed numbers.
void ferry_grpc_put_shape(ferry_proto_writer *out, uint32_t number, size_t rank,
                          const int64_t *shape);

// Refuses a shape that no tensor has. Gives the bytes of the elements, or the count of strings.
bool ferry_grpc_measure(ferry_grpc_decoder *decoder, const ferry_grpc_layout *layout,
                        size_t *out_size);

// Refuses elements of `given_size` that are not those of `layout`, in the unit above.
bool ferry_grpc_check_size(ferry_grpc_decoder *decoder, const ferry_grpc_layout *layout,
                           size_t given_size);

// A tensor of a layout that was measured. `data` lies in `buffer`, or in anything else if that is
// NULL. With NULL `data` the elements are left for the caller to write.
ferry_value *ferry_grpc_tensor(ferry_grpc_decoder *decoder, const ferry_grpc_layout *layout,
                               const uint8_t *data, ferry_buffer *buffer);

// A method that joins rows takes a scalar only as a number, which these protocols lack. Takes over
// `leaf`, which may be NULL, and returns it as the exchange's method takes it.
ferry_value *ferry_grpc_argument(ferry_grpc_decoder *decoder, ferry_value *leaf);

// The strings of a tensor, in order.
typedef struct ferry_grpc_texts {
    ferry_proto_reader reader;
    uint32_t number; // Of a repeated field, or 0 for strings that each follow a 4-byte length.
    ferry_proto_span last;
} ferry_grpc_texts;

// Sets `last`. False at the end, or where the rest is no string.
bool ferry_grpc_texts_next(ferry_grpc_texts *texts);

// Takes a tensor's strings, and repeats the last if they run out. They make a text tensor if
// `specs` is a spec, and otherwise lists. They are bytes except where `specs`, which may be NULL,
// has strings.
ferry_value *ferry_grpc_texts_take(ferry_grpc_decoder *decoder, ferry_grpc_texts *texts,
                                   const ferry_value *specs, size_t rank, const int64_t *shape);

// The indices of a map's items by key: ints first, strings by code point, and equal keys in their
// order. The caller frees them. NULL when memory runs out.
size_t *ferry_grpc_sort_keys(const ferry_value *map);

#endif
