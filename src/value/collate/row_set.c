#include "value/collate/row_set.h"

#include "value/number.h"
#include "value/path.h"

typedef enum entry_kind {
    ENTRY_OTHER,
    ENTRY_MASK,
    ENTRY_INDEX,
} entry_kind;

static entry_kind kind_of(const ferry_value *leaf) {
    if (leaf->kind != FERRY_KIND_TENSOR) {
        return leaf->kind == FERRY_KIND_INT  ? ENTRY_INDEX
               : ferry_is_plain_number(leaf) ? ENTRY_MASK
                                             : ENTRY_OTHER;
    }
    if (leaf->dtype >= FERRY_DTYPE_INT8 && leaf->dtype <= FERRY_DTYPE_UINT64) {
        return ENTRY_INDEX;
    }
    return leaf->dtype <= FERRY_DTYPE_FLOAT64 ? ENTRY_MASK : ENTRY_OTHER;
}

// Only the first axis may be longer than 1, so that a column of flags works too.
static bool is_vector(const ferry_value *leaf) {
    return leaf->kind != FERRY_KIND_TENSOR || leaf->rank == 0 ||
           ferry_element_count(leaf) == (size_t)leaf->shape[0];
}

static ferry_status read_entry(const ferry_value *rows, size_t index, ferry_value *set,
                               ferry_error *error) {
    bool is_mask = set->dtype == FERRY_DTYPE_BOOL;
    bool is_listed = ferry_is_sequence(rows);
    const ferry_value *leaf = is_listed ? rows->items[index] : rows;
    if (kind_of(leaf) != (is_mask ? ENTRY_MASK : ENTRY_INDEX) ||
        (is_listed ? ferry_element_count(leaf) != 1 : !is_vector(leaf))) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "rows must be a bool for each row, or the rows' indices, but %s %s",
                          is_listed ? "holds" : "is", ferry_phrase_of(leaf).text);
    }
    double real = leaf->kind == FERRY_KIND_TENSOR ? ferry_real_at(leaf, is_listed ? 0 : index)
                                                  : ferry_real_of(leaf);
    if (is_mask ? real != 0 && real != 1 : real < 0 || real > INT32_MAX) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT, "rows has %g, which is %s", real,
                          is_mask ? "neither 0 nor 1" : "no row's index");
    }
    if (is_mask) {
        set->data[index] = real != 0;
    } else {
        ((int64_t *)set->data)[index] = (int64_t)real;
    }
    return FERRY_OK;
}

ferry_status ferry_row_set_parse(const ferry_value *rows, ferry_value **out_set,
                                 ferry_error *error) {
    size_t count = ferry_is_sequence(rows) ? rows->size : ferry_element_count(rows);
    bool is_mask =
        count > 0 && kind_of(ferry_is_sequence(rows) ? rows->items[0] : rows) == ENTRY_MASK;
    ferry_value *set = ferry_vector_create(is_mask ? FERRY_DTYPE_BOOL : FERRY_DTYPE_INT64, count);
    ferry_status status = set ? FERRY_OK : ferry_fail_memory(error, "a reset");
    for (size_t index = 0; status == FERRY_OK && index < count; index++) {
        status = read_entry(rows, index, set, error);
    }
    if (status != FERRY_OK) {
        ferry_value_release(set);
        return status;
    }
    *out_set = set;
    return FERRY_OK;
}

static int64_t index_at(const ferry_value *set, size_t place) {
    int64_t row;
    memcpy(&row, set->data + place * sizeof row, sizeof row);
    return row;
}

// Whether it counts up from 0, as the indices of all rows do, and further than flags would.
static bool is_every_index(const ferry_value *set) {
    int64_t count = 0;
    while (count < set->shape[0] && index_at(set, (size_t)count) == count) {
        count++;
    }
    return count == set->shape[0] && count > 2;
}

static ferry_status mark_indices(const ferry_value *set, size_t rows, bool *marks,
                                 ferry_error *error) {
    size_t count = (size_t)set->shape[0];
    if (count > 0 && count == rows && !is_every_index(set)) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a reset has an integer for each of the %zu rows, which could be flags "
                          "or indices; give flags as bools",
                          rows);
    }
    for (size_t index = 0; index < count; index++) {
        int64_t row = index_at(set, index);
        if (row < 0 || (uint64_t)row >= rows) {
            return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                              "a reset names row %" PRId64 ", but the sequence has %zu", row, rows);
        }
        marks[row] = true;
    }
    return FERRY_OK;
}

ferry_status ferry_row_set_mark(const ferry_value *set, size_t rows, bool *marks,
                                ferry_error *error) {
    bool has_one_axis = set->kind == FERRY_KIND_TENSOR && set->rank == 1;
    if (has_one_axis && set->dtype == FERRY_DTYPE_INT64) {
        return mark_indices(set, rows, marks, error);
    }
    if (!has_one_axis || set->dtype != FERRY_DTYPE_BOOL || set->size != rows) {
        return ferry_fail(error, FERRY_INVALID_ARGUMENT,
                          "a reset's rows are %s, but the sequence has %zu row%s",
                          ferry_phrase_of(set).text, rows, rows == 1 ? "" : "s");
    }
    for (size_t row = 0; row < rows; row++) {
        marks[row] |= set->data[row] != 0;
    }
    return FERRY_OK;
}
