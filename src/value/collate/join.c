// Many values into one batch.
#include "value/assembly.h"
#include "value/collate/collate.h"
#include "value/keys.h"

// NOLINTBEGIN(clang-analyzer-core.*): it cannot tell that `transpose` fills every column.

static ferry_value *join_texts(const ferry_value *const *values, size_t count, size_t rank,
                               const int64_t *shape) {
    ferry_value *joined = ferry_tensor_begin(values[0]->dtype, rank, shape);
    for (size_t index = 0, place = 0; joined && index < count; index++) {
        ferry_tensor_put(joined, place, values[index], 0, ferry_element_count(values[index]));
        place += ferry_element_count(values[index]);
    }
    return ferry_tensor_finish(joined);
}

static ferry_value *join_tensors(const ferry_value *const *values, size_t count,
                                 ferry_collate collate) {
    const ferry_value *first = values[0];
    size_t rank = first->rank + (collate == FERRY_COLLATE_STACK);
    int64_t shape[FERRY_MAX_RANK + 1];
    memcpy(shape + rank - first->rank, first->shape, first->rank * sizeof *shape);
    shape[0] = 0;
    for (size_t index = 0; index < count; index++) {
        shape[0] += collate == FERRY_COLLATE_STACK ? 1 : values[index]->shape[0];
    }
    if (ferry_is_text_dtype(first->dtype)) {
        return join_texts(values, count, rank, shape);
    }
    if (count == 1 && first->buffer) {
        return ferry_tensor_view(first->dtype, rank, shape, first->data, first->buffer);
    }
    ferry_value *joined = ferry_tensor_create(first->dtype, rank, shape, NULL);
    for (size_t index = 0, offset = 0; joined && index < count; index++) {
        memcpy(joined->data + offset, values[index]->data, values[index]->size);
        offset += values[index]->size;
    }
    return joined;
}

static ferry_value *stack_numbers(const ferry_value *const *values, size_t count) {
    ferry_dtype dtype = values[0]->kind == FERRY_KIND_BOOL ? FERRY_DTYPE_BOOL : FERRY_DTYPE_INT64;
    for (size_t index = 0; index < count; index++) {
        if (values[index]->kind == FERRY_KIND_FLOAT) {
            dtype = FERRY_DTYPE_FLOAT64;
        }
    }
    ferry_value *stacked = ferry_tensor_create(dtype, 1, &(int64_t){(int64_t)count}, NULL);
    if (!stacked) {
        return NULL;
    }
    stacked->is_from_numbers = true;
    for (size_t index = 0; index < count; index++) {
        const ferry_value *number = values[index];
        if (dtype == FERRY_DTYPE_BOOL) {
            stacked->data[index] = (uint8_t)number->integer;
        } else if (dtype == FERRY_DTYPE_INT64) {
            ((int64_t *)stacked->data)[index] = number->integer;
        } else {
            ((double *)stacked->data)[index] = ferry_real_of(number);
        }
    }
    return stacked;
}

static ferry_value *list_of(const ferry_value *const *values, size_t count) {
    ferry_value *list = ferry_container_create(FERRY_KIND_LIST, count);
    for (size_t index = 0; list && index < count; index++) {
        list->items[index] = ferry_value_retain(values[index]);
    }
    return list;
}

// Fills `columns` with a run of `count` values for each item of the first container.
static bool transpose(const ferry_value *const *values, size_t count, const ferry_value **columns) {
    for (size_t index = 0; index < count; index++) {
        const ferry_value *value = values[index];
        if (value->kind != FERRY_KIND_MAP) {
            for (size_t item = 0; item < value->size; item++) {
                columns[item * count + index] = value->items[item];
            }
        } else if (ferry_map_align(values[0], value, columns + index, count) != FERRY_OK) {
            return false;
        }
    }
    return true;
}

static ferry_value *join_containers(const ferry_value *const *values, size_t count,
                                    ferry_collate collate) {
    size_t width = values[0]->size;
    const ferry_value **columns = malloc((width * count + 1) * sizeof(ferry_value *));
    ferry_value *joined = columns && transpose(values, count, columns)
                              ? ferry_container_create_like(values[0])
                              : NULL;
    for (size_t item = 0; joined && item < width; item++) {
        const ferry_value **column = columns + item * count;
        ferry_value **place = ferry_item_place(joined, item);
        *place = collate == FERRY_COLLATE_LIST ? list_of(column, count)
                                               : ferry_values_join(column, count, collate);
        if (!*place) {
            ferry_value_release(joined);
            joined = NULL;
        }
    }
    free(columns);
    return joined;
}

ferry_value *ferry_values_join(const ferry_value *const *values, size_t count,
                               ferry_collate collate) {
    const ferry_value *first = values[0];
    if (ferry_is_container(first)) {
        return join_containers(values, count, collate);
    }
    if (first->kind == FERRY_KIND_TENSOR) {
        return join_tensors(values, count, collate);
    }
    if (collate == FERRY_COLLATE_STACK && ferry_is_plain_number(first)) {
        return stack_numbers(values, count);
    }
    return ferry_value_retain(first);
}

// NOLINTEND(clang-analyzer-core.*)
