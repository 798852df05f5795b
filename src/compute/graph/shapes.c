// Arithmetic on shapes whose lengths may not be known.
#include "compute/graph/op.h"

#include <stdio.h>

ferry_ints ferry_shape_of(const ferry_value *operand) {
    ferry_ints shape = {.count = ferry_tensor_rank(operand)};
    memcpy(shape.items, operand->shape, shape.count * sizeof shape.items[0]);
    return shape;
}

int64_t ferry_shape_size(const ferry_ints *shape) {
    int64_t size = 1;
    bool is_known = true;
    for (size_t axis = 0; axis < shape->count; axis++) {
        if (shape->items[axis] == FERRY_ANY_LENGTH) {
            is_known = false;
        } else if (__builtin_mul_overflow(size, shape->items[axis], &size)) {
            size = INT64_MAX;
        }
    }
    return is_known || size == 0 ? size : FERRY_ANY_LENGTH;
}

bool ferry_length_merge(int64_t *length, int64_t other) {
    if (*length == FERRY_ANY_LENGTH) {
        *length = other;
    }
    return other == FERRY_ANY_LENGTH || other == *length;
}

bool ferry_shape_broadcast(ferry_ints *shape, const ferry_ints *other) {
    if (other->count > shape->count) {
        size_t added = other->count - shape->count;
        memmove(shape->items + added, shape->items, shape->count * sizeof shape->items[0]);
        memcpy(shape->items, other->items, added * sizeof shape->items[0]);
        shape->count = other->count;
    }
    int64_t *lengths = shape->items + (shape->count - other->count);
    for (size_t axis = 0; axis < other->count; axis++) {
        if (lengths[axis] == 1) {
            lengths[axis] = other->items[axis];
        } else if (other->items[axis] != 1 &&
                   !ferry_length_merge(&lengths[axis], other->items[axis])) {
            return false;
        }
    }
    return true;
}

bool ferry_shape_stretches_to(const ferry_ints *shape, const ferry_ints *target) {
    if (shape->count > target->count) {
        return false;
    }
    const int64_t *lengths = target->items + (target->count - shape->count);
    for (size_t axis = 0; axis < shape->count; axis++) {
        int64_t length = shape->items[axis];
        if (length != 1 && !ferry_length_merge(&length, lengths[axis])) {
            return false;
        }
    }
    return true;
}

ferry_phrase ferry_ints_phrase(const ferry_ints *ints) {
    ferry_phrase phrase = {"("};
    size_t size = 1;
    size_t shown = 0;
    for (; shown < ints->count && size + 32 < sizeof phrase.text; shown++) {
        size += (size_t)snprintf(phrase.text + size, sizeof phrase.text - size, "%s%" PRId64,
                                 shown > 0 ? ", " : "", ints->items[shown]);
    }
    const char *ending = shown < ints->count ? ", ...)" : shown == 1 ? ",)" : ")";
    snprintf(phrase.text + size, sizeof phrase.text - size, "%s", ending);
    return phrase;
}

ferry_status ferry_check_shape_attribute(ferry_op_use *use) {
    const ferry_ints *shape = &use->attributes.ints;
    for (size_t axis = 0; axis < shape->count; axis++) {
        if (shape->items[axis] < 0) {
            return ferry_use_fail(use, "the shape %s has a negative length",
                                  ferry_ints_phrase(shape).text);
        }
    }
    use->result_shape = *shape;
    return FERRY_OK;
}

// Removes the last two axes of `shape`, or the only one.
static void drop_matrix(ferry_ints *shape) {
    shape->count -= FERRY_MIN(shape->count, 2);
}

ferry_status ferry_check_product(ferry_op_use *use, size_t first, ferry_ints *out_shape) {
    ferry_ints left = ferry_shape_of(use->operands[first]);
    ferry_ints right = ferry_shape_of(use->operands[first + 1]);
    ferry_ints stack = right;
    *out_shape = left;
    drop_matrix(out_shape);
    drop_matrix(&stack);
    if (left.count == 0 || right.count == 0 ||
        !ferry_length_merge(&left.items[left.count - 1], right.items[stack.count]) ||
        !ferry_shape_broadcast(out_shape, &stack)) {
        return ferry_use_fail(use, "cannot multiply %s by %s", FERRY_OPERAND_TEXT(use, first),
                              FERRY_OPERAND_TEXT(use, first + 1));
    }
    if (left.count > 1) {
        out_shape->items[out_shape->count++] = left.items[left.count - 2];
    }
    if (right.count > 1) {
        out_shape->items[out_shape->count++] = right.items[right.count - 1];
    }
    return FERRY_OK;
}
