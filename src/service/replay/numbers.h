// Priorities and ids as users give them: a number, a list of numbers, or a tensor of a real dtype.
#ifndef FERRY_SERVICE_REPLAY_NUMBERS_H
#define FERRY_SERVICE_REPLAY_NUMBERS_H

#include "value/number.h"

typedef struct ferry_number {
    bool is_float;
    int64_t integer; // Unless it is a float.
    double real;
} ferry_number;

// An element of a real tensor, or a plain number whatever `index` is.
ferry_number ferry_number_at(const ferry_value *value, size_t index);

// How many numbers `numbers` holds, if it holds nothing else. Quick.
size_t ferry_numbers_count(const ferry_value *numbers);

// Both check `numbers`, and copy as many as `ferry_numbers_count` says. They check the copy, since
// a peer can rewrite a tensor. `name` is what the user calls them.
ferry_status ferry_numbers_read_priorities(const ferry_value *numbers, const char *name,
                                           double *out_priorities, ferry_error *error);
ferry_status ferry_numbers_read_ids(const ferry_value *numbers, int64_t *out_ids,
                                    ferry_error *error);

#endif
