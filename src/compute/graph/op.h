// What an op is, and what the files that define ops share. Nothing in this folder needs the lock.
#ifndef FERRY_COMPUTE_GRAPH_OP_H
#define FERRY_COMPUTE_GRAPH_OP_H

#include "compute/graph/onnx.h"
#include "value/path.h"

// The order is that of `keyword_names` in attributes.c.
typedef enum ferry_keyword {
    FERRY_KEYWORD_AXIS = 1 << 0,
    FERRY_KEYWORD_AXES = 1 << 1,
    FERRY_KEYWORD_SHAPE = 1 << 2,
    FERRY_KEYWORD_KEEPDIMS = 1 << 3,
    FERRY_KEYWORD_DTYPE = 1 << 4,
    FERRY_KEYWORD_START = 1 << 5,
    FERRY_KEYWORD_STOP = 1 << 6,
    FERRY_KEYWORD_STEP = 1 << 7,
} ferry_keyword;

// A shape, or a list of axes.
typedef struct ferry_ints {
    size_t count;
    int64_t items[FERRY_MAX_RANK];
} ferry_ints;

typedef struct ferry_attributes {
    unsigned given;  // Keywords. None counts as not given.
    ferry_ints ints; // "axis", "axes" or "shape": no op takes two of them.
    bool keepdims;
    ferry_dtype dtype;
    int64_t start;
    int64_t stop;
    int64_t step;
} ferry_attributes;

// The dtype in which an op takes its values, given the one that they promote to.
typedef enum ferry_typing {
    FERRY_TYPING_SAME,
    FERRY_TYPING_NO_BOOL,  // The same, but bool is refused.
    FERRY_TYPING_NO_FLOAT, // The same, but floats are refused.
    FERRY_TYPING_COMPARE,  // The same, but ints compare by value however far apart their dtypes.
    FERRY_TYPING_NUMBER,   // Bool becomes int8.
    FERRY_TYPING_FLOAT,    // Others become the narrowest float that holds them.
    FERRY_TYPING_QUOTIENT, // Others become float64.
    FERRY_TYPING_SUM,      // Bool and ints widen to 64 bits.
    FERRY_TYPING_TRUTH,    // Bool.
    FERRY_TYPING_FIRST,    // That of the first operand, whatever the values' is.
} ferry_typing;

typedef struct ferry_op_use ferry_op_use;

typedef struct ferry_op {
    const char *name;
    // A letter for each operand: a Value, a Condition, an Index, or one whose Shape alone counts.
    // "V+" is one value or more.
    const char *roles;
    ferry_typing typing;
    // Sets the result's shape, and its dtype where that is not the values'. It may rewrite the
    // attributes into what `lower` needs.
    ferry_status (*check)(ferry_op_use *use);
    // Gets the operands in the dtypes of their roles, and may return a wider dtype than the
    // result's. One model serves all lengths, so it looks at no operand's shape, only its rank.
    ferry_wire (*lower)(ferry_onnx *onnx, const ferry_op_use *use, const ferry_wire *in);
    const char *type; // ONNX's op, where several ops share `lower`.
    unsigned keywords;
    unsigned required_keywords;
} ferry_op;

// One op on certain operands.
struct ferry_op_use {
    const ferry_op *op;
    size_t count;
    const ferry_value *const *operands; // Tensors, specs and numbers.
    ferry_error *error;
    ferry_attributes attributes;
    ferry_dtype dtype;    // Of the values.
    bool has_mixed_signs; // It compares a uint64 with a signed int, which no dtype holds both of.
    bool may_reduce_nothing; // It needs an element, and only the run can tell whether there is one.
    bool is_long_sum;        // It may add too many floats in a row for float32.
    ferry_dtype result_dtype;
    ferry_ints result_shape;
};

// The families. Each ends with an op that has no name.
extern const ferry_op ferry_creation_ops[];
extern const ferry_op ferry_elementwise_ops[];
extern const ferry_op ferry_gradient_ops[];
extern const ferry_op ferry_indexing_ops[];
extern const ferry_op ferry_layout_ops[];
extern const ferry_op ferry_reduction_ops[];

// use.c

// Checks everything about an op that can be known before it runs. `operands` outlives `*out_use`.
ferry_status ferry_use_check(const char *name, size_t count, const ferry_value *const *operands,
                             const ferry_value *attributes, ferry_op_use *out_use,
                             ferry_error *error);

// Writes the op's nodes. `wires` has the operands, with an id of 0 for a number that is to be
// written as a constant, and is overwritten.
ferry_wire ferry_use_lower(const ferry_op_use *use, ferry_onnx *onnx, ferry_wire *wires);

// FERRY_INVALID_ARGUMENT, with the op's name in front.
#define ferry_use_fail(use, format, ...)                                                           \
    ferry_fail((use)->error, FERRY_INVALID_ARGUMENT, "%s: " format, (use)->op->name, ##__VA_ARGS__)

// An operand in a few words, for a message.
#define FERRY_OPERAND_TEXT(use, index) ferry_phrase_of((use)->operands[index]).text

static inline size_t ferry_use_rank(const ferry_op_use *use, size_t index) {
    return ferry_tensor_rank(use->operands[index]);
}

static inline bool ferry_use_has(const ferry_op_use *use, ferry_keyword keyword) {
    return (use->attributes.given & keyword) != 0;
}

// attributes.c

ferry_status ferry_attributes_parse(ferry_op_use *use, const ferry_value *attributes);

// Makes each axis of the attributes one of 0 to `rank` - 1, and refuses repeats. `out_mask`, which
// gets a bit for each, may be NULL.
ferry_status ferry_attributes_check_axes(ferry_op_use *use, size_t rank, uint64_t *out_mask);

// The same for exactly one axis, which is `fallback` if none was given.
ferry_status ferry_attributes_check_axis(ferry_op_use *use, size_t rank, int64_t fallback);

// dtypes.c

static inline bool ferry_dtype_is_signed(ferry_dtype dtype) {
    return dtype >= FERRY_DTYPE_INT8 && dtype <= FERRY_DTYPE_INT64;
}

static inline bool ferry_dtype_is_unsigned(ferry_dtype dtype) {
    return dtype >= FERRY_DTYPE_UINT8 && dtype <= FERRY_DTYPE_UINT64;
}

static inline bool ferry_dtype_is_float(ferry_dtype dtype) {
    return dtype >= FERRY_DTYPE_FLOAT16 && dtype <= FERRY_DTYPE_FLOAT64;
}

// A tensor's or a spec's dtype, or the one that NumPy gives a number by itself.
ferry_dtype ferry_dtype_of(const ferry_value *value);

// Sets `dtype`, `has_mixed_signs` and `result_dtype`.
ferry_status ferry_use_check_dtypes(ferry_op_use *use);

// The dtype in which `lower` gets an operand.
ferry_dtype ferry_use_dtype(const ferry_op_use *use, size_t index);

// Writes an operand that is a number as the element of a tensor that can stand in for it, and
// returns that tensor's dtype.
ferry_dtype ferry_use_store_number(const ferry_op_use *use, size_t index, void *out_element);

// shapes.c

ferry_ints ferry_shape_of(const ferry_value *operand);

// The number of elements, FERRY_ANY_LENGTH if that is not known, or INT64_MAX if it is no less.
int64_t ferry_shape_size(const ferry_ints *shape);

// Makes `*length` what is known of two lengths that must be equal. False if they are not.
bool ferry_length_merge(int64_t *length, int64_t other);

// Broadcasts `shape` with `other`, in place. False if they do not fit.
bool ferry_shape_broadcast(ferry_ints *shape, const ferry_ints *other);

// Whether `shape` can be broadcast to exactly `target`.
bool ferry_shape_stretches_to(const ferry_ints *shape, const ferry_ints *target);

// As a tuple, such as (2, -1).
ferry_phrase ferry_ints_phrase(const ferry_ints *ints);

// A `check`: the result's shape is the attribute's.
ferry_status ferry_check_shape_attribute(ferry_op_use *use);

// The shape of the matrix product of the operand `first` and the next.
ferry_status ferry_check_product(ferry_op_use *use, size_t first, ferry_ints *out_shape);

#endif
