// Checks of a meter's inputs.
#ifndef FERRY_SERVICE_METER_REALS_H
#define FERRY_SERVICE_METER_REALS_H

#include "value/number.h"

// Refuses all but a tensor of a real dtype. `name` is what the user calls it.
ferry_status ferry_reals_check(const ferry_value *tensor, const char *name, ferry_error *error);

// Refuses a mask that is not a 0 or a 1 for each row. Both accept NULL, which keeps every row.
ferry_status ferry_mask_check(const ferry_value *mask, size_t rows, ferry_error *error);

static inline bool ferry_mask_keeps(const ferry_value *mask, size_t row) {
    return !mask || ferry_real_at(mask, row) != 0;
}

#endif
