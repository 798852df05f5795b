// Some of a state's rows, as a reset names them: a vector of bools with one for each row, or a
// vector of int64 indices.
#ifndef FERRY_VALUE_COLLATE_ROW_SET_H
#define FERRY_VALUE_COLLATE_ROW_SET_H

#include "value/node.h"

// Makes one, with memory of its own, of a tensor, a list, or a single bool or index. Floats are a
// mask, and have to be 0 or 1. On FERRY_OK the caller owns `*out_set`.
ferry_status ferry_row_set_parse(const ferry_value *rows, ferry_value **out_set,
                                 ferry_error *error);

// Sets the set's entries of `marks`, which has one for each of `rows`. `set` may be any value.
ferry_status ferry_row_set_mark(const ferry_value *set, size_t rows, bool *marks,
                                ferry_error *error);

#endif
